"""Reading a skeleton's weights onto a device, for as long as they are needed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from workbench.backends import is_on_every_device
from workbench.errors import CheckpointError
from workbench.models.skeleton import Skeleton
from workbench.storage.lazy import LazyTensor, in_memory, rows_of
from workbench.storage.writer import Background


class Prefetch:
    """For CUDA, weights wait in pinned memory, from where they are sent without stopping the host. For any other
    device they are read and dropped: that leaves them in the system's cache, and costs the process no memory."""

    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        self._skeleton, self._device = skeleton, device
        self._waiting: dict[str, torch.Tensor] = {}

    @contextmanager
    def reading(self, parameters: Sequence[str]) -> Iterator[None]:
        self._waiting = {}
        with Background() as background:
            # A loaded model's tensors are at hand, or else behind hooks that only its own thread may call.
            if self._skeleton.checkpoint.is_in_files:
                background.do(self._read, parameters)
            yield

    def take(self, parameter: str) -> torch.Tensor | None:
        """On the device, in its stored dtype; None if it was not read ahead."""
        waiting = self._waiting.pop(parameter, None)
        return None if waiting is None else waiting.to(self._device, non_blocking=True)

    def _read(self, parameters: Sequence[str]) -> None:
        for parameter in parameters:
            if pins_for(self._device):
                self._waiting[parameter] = _pinned(self._skeleton.tensor(parameter), self._device)
            elif stored := self._skeleton.checkpoint.tensors.get(self._skeleton.keys[parameter]):
                for _ in stored.slices():
                    pass


def pins_for(device: torch.device) -> bool:
    return device.type == "cuda"


def _pinned(stored: LazyTensor, device: torch.device) -> torch.Tensor:
    # A new thread would otherwise start a context on the first GPU.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        copy = torch.empty(stored.shape, dtype=stored.dtype, pin_memory=device.type == "cuda")
    return stored.copy_to(copy)


class WeightLoader:
    """Weights cross to an accelerator as they are stored, and are decoded and widened there.

    Those that are kept cross once, however often they are read. A CPU keeps none, since the system caches the files.
    """

    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        self.skeleton, self.device = skeleton, device
        self._prefetch = Prefetch(skeleton, device)
        self._kept: dict[LazyTensor, torch.Tensor] = {}

    def inside(self, modules: Iterable[str]) -> list[str]:
        """The names of the modules' stored parameters and buffers."""
        model, keys = self.skeleton.model, self.skeleton.keys
        names = (f"{module}.{inner}" for module in modules for inner in model.get_submodule(module).state_dict())
        return [name for name in names if name in keys]

    @contextmanager
    def prefetching(self, modules: Iterable[str]) -> Iterator[None]:
        with self._prefetch.reading(self.inside(modules)):
            yield

    @contextmanager
    def keeping(self, parameters: Iterable[str]) -> Iterator[None]:
        added = []
        try:
            for parameter in parameters if self.device.type != "cpu" else ():
                if (stored := self.skeleton.tensor(parameter)) not in self._kept:
                    self._kept[stored] = self.read(
                        parameter, stored.dtype if is_on_every_device(stored.dtype) else torch.float32
                    )
                    added.append(parameter)
            yield
        finally:
            self.drop(added)

    def drop(self, parameters: Iterable[str]) -> None:
        for parameter in parameters:
            self._kept.pop(self.skeleton.tensor(parameter), None)

    def kept(self, parameter: str) -> torch.Tensor | None:
        """Do not write to it."""
        return self._kept.get(self.skeleton.tensor(parameter))

    def tensor(self, parameter: str) -> LazyTensor:
        """From the device if it is kept there, and else from the checkpoint."""
        kept = self.kept(parameter)
        return self.skeleton.tensor(parameter) if kept is None else in_memory(kept)

    def read(self, parameter: str, dtype: torch.dtype, rows: range | None = None) -> torch.Tensor:
        """A copy on the device, of all its rows or of some."""
        if (kept := self.kept(parameter)) is not None:
            return (kept if rows is None else kept[rows.start : rows.stop]).to(dtype, copy=True)
        if rows is None and (sent := self._prefetch.take(parameter)) is not None:
            return self._checked(parameter, sent.to(dtype))
        stored = rows_of(self.skeleton.tensor(parameter), rows)
        return self._checked(parameter, stored.copy_to(torch.empty(stored.shape, dtype=dtype, device=self.device)))

    def _checked(self, parameter: str, values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point() and parameter.endswith("weight") and not _finite(values):
            raise CheckpointError(
                f"{self.skeleton.keys[parameter]} in {self.skeleton.checkpoint.name} has NaN or infinite values. "
                "The source is damaged: use another copy."
            )
        return values


def _finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


Load = Callable[[str], AbstractContextManager[nn.Module]]


class ModuleLoader:
    """Fills and empties the modules of a skeleton, which it has to itself."""

    def __init__(self, skeleton: Skeleton, device: torch.device, dtype: torch.dtype) -> None:
        self.skeleton, self.device, self.dtype = skeleton, device, dtype
        self.loader = WeightLoader(skeleton, device)
        self._head_rows: int | None = None
        self._compute_buffers()
        self._show_device()

    @contextmanager
    def loaded(
        self, name: str, dtype: torch.dtype | None = None, but: Collection[str] = (), read_only: bool = False
    ) -> Iterator[nn.Module]:
        """A module and everything in it, filled with copies of its weights. `read_only` saves copying kept ones."""
        module = self.skeleton.model.get_submodule(name)
        empty = {f"{name}.{inner}": tensor for inner, tensor in module.state_dict(keep_vars=True).items()}
        try:
            for parameter in empty:
                if parameter not in but:
                    self.fill(parameter, dtype, read_only)
            yield module
        finally:
            for parameter, tensor in empty.items():
                self._put(parameter, tensor)

    @contextmanager
    def abridged(self, head_rows: int) -> Iterator[Load]:
        """A model that is wired as this one is, from a few of its weights. Yields what to use in place of `loaded`.

        Each block has the weights of the first one that has their names and shapes, and the head has its first rows.
        """
        firsts: dict[object, str] = {}
        held: dict[str, torch.Tensor] = {}

        @contextmanager
        def load(name: str) -> Iterator[nn.Module]:
            lenders = {}
            for parameter in self.loader.inside([name]):
                kind = parameter.removeprefix(name), self.skeleton.tensor(parameter).shape, self._dtype_of(parameter)
                lenders[parameter] = firsts.setdefault(kind, parameter)
            for unused in held.keys() - lenders.values():
                del held[unused]
            with self.loaded(name, but=lenders) as block:
                for parameter, lender in lenders.items():
                    if lender not in held:
                        held[lender] = self.loader.read(lender, self._dtype_of(lender))
                    self._put(parameter, held[lender])
                yield block

        self._head_rows = head_rows
        try:
            yield load
        finally:
            self._head_rows = None
            held.clear()

    @contextmanager
    def loaded_by_turns(self, name: str) -> Iterator[None]:
        """As `loaded`, but each Linear reads its weight whenever it is called. Other uses of that weight give NaN."""
        inside = self.skeleton.model.get_submodule(name).named_modules(prefix=name)
        linears = {inner: module for inner, module in inside if type(module) is nn.Linear}
        linears = {inner: module for inner, module in linears.items() if f"{inner}.weight" in self.skeleton.keys}

        def forward(inner: str, inputs: torch.Tensor) -> torch.Tensor:
            weight = self.loader.read(f"{inner}.weight", inputs.dtype)
            return nn.functional.linear(inputs, weight, linears[inner].bias)

        with self.loaded(name, but={f"{inner}.weight" for inner in linears}):
            try:
                for inner, module in linears.items():
                    self._without_weight(inner)
                    module.forward = partial(forward, inner)  # type: ignore[method-assign]
                yield
            finally:
                for module in linears.values():
                    vars(module).pop("forward", None)

    def fill(self, parameter: str, dtype: torch.dtype | None = None, read_only: bool = False) -> None:
        if parameter in self.skeleton.keys:
            dtype, kept = self._dtype_of(parameter, dtype), self.loader.kept(parameter)
            self._put(
                parameter, kept.to(dtype) if read_only and kept is not None else self.loader.read(parameter, dtype)
            )

    def _dtype_of(self, parameter: str, dtype: torch.dtype | None = None) -> torch.dtype:
        if not (stored := self.skeleton.tensor(parameter).dtype).is_floating_point:
            return stored
        return torch.float32 if any(part in parameter for part in self._kept_in_fp32()) else dtype or self.dtype

    def _kept_in_fp32(self) -> list[str]:
        """Parts of names, as `from_pretrained` has them."""
        model = self.skeleton.model
        in_half = model._keep_in_fp32_modules if self.dtype == torch.float16 else ()
        return [*(model._keep_in_fp32_modules_strict or ()), *(in_half or ())]

    def fill_all(self, parameters: Iterable[str]) -> None:
        """For good. Those that are tied become one tensor."""
        skeleton, filled = self.skeleton, dict[str, str]()
        for parameter in parameters:
            key = skeleton.keys[parameter]
            if (first := filled.setdefault(skeleton.ties.get(key, key), parameter)) == parameter:
                self.fill(parameter)
            else:
                self._put(parameter, attrgetter(first)(skeleton.model))

    def stream_embedding(self, name: str) -> None:
        """Make an embedding read only the rows that each call looks up."""
        module, stored = self._without_weight(name)
        module.padding_idx = None
        placeholder, lookup = module.weight, partial(type(module).forward, module)

        def forward(ids: torch.Tensor) -> torch.Tensor:
            if (table := self.loader.kept(f"{name}.weight")) is not None:
                rows, places = table[ids.flatten()], torch.arange(ids.numel(), device=self.device).view(ids.shape)
            else:
                wanted, places = ids.cpu().unique(return_inverse=True)
                rows = torch.cat([stored.rows(index, index + 1) for index in wanted.tolist()])
            self._put(f"{name}.weight", rows.to(self.device).to(self.dtype))
            try:
                return lookup(places.to(self.device))
            finally:
                self._put(f"{name}.weight", placeholder)

        module.forward = forward

    def stream_head(self, name: str) -> None:
        """Make a Linear read and apply its weight a slice at a time."""
        module, stored = self._without_weight(name)

        def forward(hidden: torch.Tensor) -> torch.Tensor:
            height = min(self._head_rows or stored.height, stored.height)
            logits = _BySlices.apply(hidden, rows_of(self.loader.tensor(f"{name}.weight"), range(height)))
            if height < stored.height:
                logits = nn.functional.pad(logits, (0, stored.height - height))
            return logits if module.bias is None else logits.add_(module.bias)

        module.forward = forward

    def _without_weight(self, name: str) -> tuple[Any, LazyTensor]:
        stored = self.skeleton.tensor(f"{name}.weight")
        self._put_placeholder(f"{name}.weight", stored.shape)
        return self.skeleton.model.get_submodule(name), stored

    def _put_placeholder(self, parameter: str, shape: Sequence[int]) -> None:
        """Code that asks it for its device or dtype gets the truth; code that computes with it gets NaN."""
        self._put(parameter, torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(shape))

    def _show_device(self) -> None:
        """A model's `device` is that of its first parameter, which may be in a tower that is never filled."""
        for prefix, module in self.skeleton.model.named_modules():
            if hasattr(type(module), "device"):
                for name, first in islice(module.named_parameters(prefix), 1):
                    if first.is_meta and first.is_floating_point():
                        self._put_placeholder(name, first.shape)

    def _put(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        module = self.skeleton.model.get_submodule(owner)
        if leaf not in module._parameters:
            module._buffers[leaf] = tensor
        else:  # Some of transformers' conversions ask the model for its parameters.
            module._parameters[leaf] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)

    def _compute_buffers(self) -> None:
        """Buffers that no file holds, such as rotary frequencies, come from the model's own initialiser."""
        model = self.skeleton.model
        for module, name in _initialise(model, model):
            buffer = module._buffers[name]
            module._buffers[name] = buffer.to(self.device, self.dtype if _is_half(buffer) else buffer.dtype)


class _BySlices(torch.autograd.Function):
    """A product with a stored matrix. The backward pass reads it again, where autograd would keep all its slices."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, stored: LazyTensor) -> torch.Tensor:
        context.stored, logits = stored, hidden.new_empty(*hidden.shape[:-1], stored.height)
        for start, stop in stored.spans_on(hidden.device):
            logits[..., start:stop] = hidden @ stored.rows_on(start, stop, hidden.device).to(hidden).T
        return logits

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (gradient,), stored = gradients, context.stored
        total = gradient.new_zeros(*gradient.shape[:-1], stored.width, dtype=torch.float32)
        for start, stop in stored.spans_on(gradient.device):
            total += gradient[..., start:stop] @ stored.rows_on(start, stop, gradient.device).to(gradient)
        return total.to(gradient.dtype), None


def _initialise(module: Any, owner: Any) -> list[tuple[Any, str]]:
    """Returns the computed buffers within `module`. One that its own module leaves at zero may be set from above."""
    owner = module if hasattr(module, "_init_weights") else owner
    found = [buffer for child in module.children() for buffer in _initialise(child, owner)]
    for name in module._non_persistent_buffers_set:
        if module._buffers.get(name) is not None:
            module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
            found.append((module, name))
    if not all(holder._buffers[name].any() for holder, name in found):
        with torch.no_grad():
            owner._init_weights(module)
    return found


def _is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)
