"""Reading a skeleton's weights onto a device, for as long as they are needed.

`WeightLoader` returns tensors, and `ModuleLoader` puts them into the skeleton's modules so that those can run.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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

LoadBlock = Callable[[str], AbstractContextManager[nn.Module]]
"""Fills the block of this name for the length of a `with`."""


class WeightLoader:
    """Reads weights by name. They cross to an accelerator as they are stored, and are decoded and widened there."""

    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        self.skeleton = skeleton
        self.device = device
        self._kept: dict[LazyTensor, torch.Tensor] = {}
        self._prefetched: dict[str, torch.Tensor] = {}

    def inside(self, modules: Iterable[str]) -> list[str]:
        """The names of the modules' stored parameters and buffers."""
        model, keys = self.skeleton.model, self.skeleton.keys
        names = (f"{module}.{inner}" for module in modules for inner in model.get_submodule(module).state_dict())
        return [name for name in names if name in keys]

    def read(self, parameter: str, dtype: torch.dtype, rows: range | None = None) -> torch.Tensor:
        """A copy of a parameter on the device, with all its rows or some. Raises if a weight is not finite."""
        if (kept := self.kept(parameter)) is not None:
            return (kept if rows is None else kept[rows.start : rows.stop]).to(dtype, copy=True)
        if rows is None and parameter in self._prefetched:
            values = self._prefetched.pop(parameter).to(self.device, non_blocking=True).to(dtype)
        else:
            stored = rows_of(self.skeleton.tensor(parameter), rows)
            values = stored.copy_to(torch.empty(stored.shape, dtype=dtype, device=self.device))
        is_weight = values.is_floating_point() and parameter.endswith("weight")
        if is_weight and values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            raise CheckpointError(
                f"{self.skeleton.keys[parameter]} in {self.skeleton.checkpoint.name} has NaN or infinite values. "
                "The source is damaged: use another copy."
            )
        return values

    def tensor(self, parameter: str) -> LazyTensor:
        """A lazy tensor that reads from the device if the parameter is kept there, and else from the checkpoint."""
        kept = self.kept(parameter)
        return self.skeleton.tensor(parameter) if kept is None else in_memory(kept)

    @contextmanager
    def keeping(self, parameters: Iterable[str]) -> Iterator[None]:
        """Keep these on an accelerator, so that they cross to it once. On a CPU the system's file cache does that."""
        added = []
        try:
            for parameter in parameters if self.device.type != "cpu" else ():
                stored = self.skeleton.tensor(parameter)
                if stored not in self._kept:
                    dtype = stored.dtype if is_on_every_device(stored.dtype) else torch.float32
                    self._kept[stored] = self.read(parameter, dtype)
                    added.append(parameter)
            yield
        finally:
            self.drop(added)

    def kept(self, parameter: str) -> torch.Tensor | None:
        """The copy that `keeping` holds, if there is one. Do not write to it."""
        return self._kept.get(self.skeleton.tensor(parameter))

    def drop(self, parameters: Iterable[str]) -> None:
        """Free these before their `keeping` ends."""
        for parameter in parameters:
            self._kept.pop(self.skeleton.tensor(parameter), None)

    @contextmanager
    def prefetching(self, modules: Iterable[str]) -> Iterator[None]:
        """Read the modules' weights in a background thread, so that they are at hand after the `with`."""
        self._prefetched = {}
        with Background() as background:
            # A loaded model's tensors are in memory, or else behind hooks that only its own thread may call.
            if self.skeleton.checkpoint.is_in_files:
                background.do(self._prefetch, self.inside(modules))
            yield

    def _prefetch(self, parameters: list[str]) -> None:
        for parameter in parameters:
            if _has_pinned_memory(self.device):
                self._prefetched[parameter] = _pinned(self.skeleton.tensor(parameter), self.device)
            elif stored := self.skeleton.checkpoint.tensors.get(self.skeleton.keys[parameter]):
                for _ in stored.slices():  # This fills the system's file cache, and costs the process no memory.
                    pass


def _has_pinned_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def _pinned(stored: LazyTensor, device: torch.device) -> torch.Tensor:
    with torch.cuda.device(device):  # A new thread would otherwise start a context on the first GPU.
        copy = torch.empty(stored.shape, dtype=stored.dtype, pin_memory=True)
    return stored.copy_to(copy)


class ModuleLoader:
    """Fills and empties the modules of a skeleton, which nothing else may use meanwhile."""

    def __init__(self, skeleton: Skeleton, device: torch.device, dtype: torch.dtype) -> None:
        self.skeleton = skeleton
        self.device = device
        self.dtype = dtype
        self.loader = WeightLoader(skeleton, device)
        self._head_rows: int | None = None

        model = skeleton.model
        for module, name in _initialise_buffers(model, model):
            buffer = module._buffers[name]
            is_half = buffer.dtype in (torch.bfloat16, torch.float16)
            module._buffers[name] = buffer.to(device, dtype if is_half else buffer.dtype)
        if (
            hasattr(model, "final_logits_bias") and "final_logits_bias" not in skeleton.keys
        ):  # BART's files may lack it.
            model.final_logits_bias = torch.zeros_like(model.final_logits_bias, device=device, dtype=dtype)
        # A model's `device` is that of its first parameter, which may be in a tower that is never filled.
        for prefix, module in model.named_modules():
            if hasattr(type(module), "device"):
                for name, first in islice(module.named_parameters(prefix), 1):
                    if first.is_meta and first.is_floating_point():
                        self._put_placeholder(name)

    @contextmanager
    def loaded(
        self, name: str, dtype: torch.dtype | None = None, skip: Collection[str] = (), read_only: bool = False
    ) -> Iterator[nn.Module]:
        """Fill a module with copies of its weights, except those in `skip`. `read_only` saves copying kept ones."""
        module = self.skeleton.model.get_submodule(name)
        empty = {f"{name}.{inner}": tensor for inner, tensor in module.state_dict(keep_vars=True).items()}
        try:
            for parameter in empty:
                if parameter not in skip:
                    self.fill(parameter, dtype, read_only)
            yield module
        finally:
            for parameter, tensor in empty.items():
                self._put(parameter, tensor)

    @contextmanager
    def loaded_by_turns(self, name: str) -> Iterator[None]:
        """Like `loaded`, but each Linear reads its weight anew at each call. Other uses of that weight give NaN."""
        linears = {
            f"{inner}.weight": module
            for inner, module in self.skeleton.model.get_submodule(name).named_modules(prefix=name)
            if type(module) is nn.Linear and f"{inner}.weight" in self.skeleton.keys
        }

        def forward(weight: str, inputs: torch.Tensor) -> torch.Tensor:
            return nn.functional.linear(inputs, self.loader.read(weight, inputs.dtype), linears[weight].bias)

        forwards = {module: partial(forward, weight) for weight, module in linears.items()}
        with self.loaded(name, skip=linears), replacing_forwards(forwards):
            for weight in linears:
                self._put_placeholder(weight)
            yield

    @contextmanager
    def abridged(self, head_rows: int) -> Iterator[LoadBlock]:
        """Imitate the model with a few of its weights. Yields a function to use in place of `loaded`.

        Each block borrows the weights of the first one that has their names and shapes, and the head has only its
        first rows. The results mean nothing, but the wiring is the model's.
        """
        first_of_kind: dict[object, str] = {}
        held: dict[str, torch.Tensor] = {}

        @contextmanager
        def load(name: str) -> Iterator[nn.Module]:
            lenders = {}
            for parameter in self.loader.inside([name]):
                kind = parameter.removeprefix(name), self.skeleton.tensor(parameter).shape, self._dtype_of(parameter)
                lenders[parameter] = first_of_kind.setdefault(kind, parameter)
            for unused in held.keys() - lenders.values():
                del held[unused]
            with self.loaded(name, skip=lenders) as block:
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

    def fill(self, parameter: str, dtype: torch.dtype | None = None, read_only: bool = False) -> None:
        """Give one parameter or buffer its values, if the files have it."""
        if parameter not in self.skeleton.keys:
            return
        dtype = self._dtype_of(parameter, dtype)
        kept = self.loader.kept(parameter) if read_only else None
        self._put(parameter, self.loader.read(parameter, dtype) if kept is None else kept.to(dtype))

    def fill_all(self, parameters: Iterable[str]) -> None:
        """Fill these for good. Those that are tied become one tensor."""
        first_of_key: dict[str, str] = {}
        for parameter in parameters:
            key = self.skeleton.keys[parameter]
            first = first_of_key.setdefault(self.skeleton.ties.get(key, key), parameter)
            if first == parameter:
                self.fill(parameter)
            else:
                self._put(parameter, attrgetter(first)(self.skeleton.model))

    def stream_embedding(self, name: str) -> None:
        """Make an embedding read only the rows that each call looks up."""
        module, weight = self.skeleton.model.get_submodule(name), f"{name}.weight"
        stored = self.skeleton.tensor(weight)
        self._put_placeholder(weight)
        placeholder = module.weight
        module.padding_idx = None

        def forward(ids: torch.Tensor) -> torch.Tensor:
            if (kept := self.loader.kept(weight)) is not None:
                rows = kept[ids.flatten()]
                positions = torch.arange(ids.numel(), device=self.device).view(ids.shape)
            else:
                tokens, positions = ids.cpu().unique(return_inverse=True)
                rows = torch.cat([stored.rows(token, token + 1) for token in tokens.tolist()])
            self._put(weight, rows.to(self.device).to(self.dtype))
            try:
                return type(module).forward(module, positions.to(self.device))  # A subclass may scale its rows.
            finally:
                self._put(weight, placeholder)

        module.forward = forward

    def stream_head(self, name: str) -> None:
        """Make a Linear read and apply its weight a slice at a time."""
        module, weight = self.skeleton.model.get_submodule(name), f"{name}.weight"
        vocabulary = self.skeleton.tensor(weight).height
        self._put_placeholder(weight)

        def forward(hidden: torch.Tensor) -> torch.Tensor:
            height = min(self._head_rows or vocabulary, vocabulary)
            logits = _SlicedLinear.apply(hidden, rows_of(self.loader.tensor(weight), range(height)))
            if height < vocabulary:
                logits = nn.functional.pad(logits, (0, vocabulary - height))
            return logits if module.bias is None else logits.add_(module.bias)

        module.forward = forward

    def _dtype_of(self, parameter: str, dtype: torch.dtype | None = None) -> torch.dtype:
        """The dtype that `from_pretrained` would give it, since a model may keep some modules in fp32."""
        stored = self.skeleton.tensor(parameter).dtype
        if not stored.is_floating_point:
            return stored
        model = self.skeleton.model
        in_fp32 = list(model._keep_in_fp32_modules_strict or ())
        if self.dtype == torch.float16:
            in_fp32 += model._keep_in_fp32_modules or ()
        return torch.float32 if any(part in parameter for part in in_fp32) else dtype or self.dtype

    def _put_placeholder(self, parameter: str) -> None:
        """A placeholder has the right shape, device and dtype, takes no memory, and makes any result NaN."""
        shape = attrgetter(parameter)(self.skeleton.model).shape
        self._put(parameter, torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(shape))

    def _put(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        module = self.skeleton.model.get_submodule(owner)
        if leaf not in module._parameters:
            module._buffers[leaf] = tensor
        else:  # Some of transformers' conversions ask the model for its parameters.
            module._parameters[leaf] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


@contextmanager
def replacing_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Within this, each of these modules calls the given function in place of its `forward`."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            if own is None:
                del module.forward
            else:
                module.forward = own


class _SlicedLinear(torch.autograd.Function):
    """A product with a stored matrix. The backward pass reads it again, where autograd would keep all its slices."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, stored: LazyTensor) -> torch.Tensor:
        context.stored = stored
        logits = hidden.new_empty(*hidden.shape[:-1], stored.height)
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


def _initialise_buffers(module: Any, owner: Any) -> list[tuple[Any, str]]:
    """Compute the buffers that no file holds, such as rotary frequencies, with the model's own initialiser.

    Returns each one within `module`, as its holder and its name. One that stays zero may be set from further out.
    """
    owner = module if hasattr(module, "_init_weights") else owner
    buffers = [buffer for child in module.children() for buffer in _initialise_buffers(child, owner)]
    for name in module._non_persistent_buffers_set:
        if module._buffers.get(name) is not None:
            module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
            buffers.append((module, name))
    if not all(holder._buffers[name].any() for holder, name in buffers):
        with torch.no_grad():
            owner._init_weights(module)
    return buffers
