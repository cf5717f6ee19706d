"""Putting a skeleton's weights on the device for as long as they are needed."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.lazy import LazyTensor, rows_of
from workbench.errors import CheckpointError
from workbench.models.prefetch import Prefetch
from workbench.models.skeleton import Skeleton


class Residency:
    """Fills and empties the modules of a skeleton, which it has to itself."""

    def __init__(self, skeleton: Skeleton, device: torch.device, dtype: torch.dtype) -> None:
        self.skeleton, self.device, self.dtype = skeleton, device, dtype
        self._prefetch = Prefetch(skeleton, device)
        self.prefetching = self._prefetch.reading
        self._compute_buffers()

    @contextmanager
    def loaded(self, name: str, dtype: torch.dtype | None = None, but: Collection[str] = ()) -> Iterator[nn.Module]:
        """A module and everything in it, filled with copies of its weights."""
        module = self.skeleton.model.get_submodule(name)
        empty = {f"{name}.{inner}": tensor for inner, tensor in module.state_dict(keep_vars=True).items()}
        try:
            for parameter in empty:
                if parameter not in but:
                    self.fill(parameter, dtype)
            yield module
        finally:
            for parameter, tensor in empty.items():
                self._put(parameter, tensor)

    @contextmanager
    def loaded_by_turns(self, name: str) -> Iterator[None]:
        """As `loaded`, but each Linear reads its weight whenever it is called. Other uses of that weight give NaN."""
        inside = self.skeleton.model.get_submodule(name).named_modules(prefix=name)
        linears = {inner: module for inner, module in inside if type(module) is nn.Linear}
        linears = {inner: module for inner, module in linears.items() if f"{inner}.weight" in self.skeleton.keys}

        def forward(inner: str, inputs: torch.Tensor) -> torch.Tensor:
            weight = read_weight(self.skeleton, f"{inner}.weight", self.device, inputs.dtype)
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

    def fill(self, parameter: str, dtype: torch.dtype | None = None) -> None:
        if parameter not in self.skeleton.keys:
            return
        stored = self.skeleton.tensor(parameter)
        if not stored.dtype.is_floating_point:
            dtype = stored.dtype
        elif any(part in parameter for part in self._kept_in_fp32()):
            dtype = torch.float32
        if (sent := self._prefetch.take(parameter)) is not None:
            self._put(parameter, _checked(self.skeleton, parameter, sent.to(dtype or self.dtype)))
        else:
            self._put(parameter, read_weight(self.skeleton, parameter, self.device, dtype or self.dtype))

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

    def stream_table(self, name: str) -> None:
        """Make an embedding read only the rows that each call looks up."""
        module, stored = self._without_weight(name)
        module.padding_idx = None
        placeholder, lookup = module.weight, module.forward

        def forward(ids: torch.Tensor) -> torch.Tensor:
            wanted, places = ids.cpu().unique(return_inverse=True)
            rows = torch.cat([stored.rows(index, index + 1) for index in wanted.tolist()])
            self._put(f"{name}.weight", rows.to(self.device, self.dtype))
            try:
                return lookup(places.to(self.device))
            finally:
                self._put(f"{name}.weight", placeholder)

        module.forward = forward

    def stream_head(self, name: str) -> None:
        """Make a Linear read and apply its weight a slice at a time."""
        module, stored = self._without_weight(name)

        def forward(hidden: torch.Tensor) -> torch.Tensor:
            logits = _BySlices.apply(hidden, stored)
            return logits if module.bias is None else logits.add_(module.bias)

        module.forward = forward

    def _without_weight(self, name: str) -> tuple[Any, LazyTensor]:
        """Code that asks the weight for its device or dtype gets the truth; code that computes with it gets NaN."""
        stored = self.skeleton.tensor(f"{name}.weight")
        self._put(
            f"{name}.weight", torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(stored.shape)
        )
        return self.skeleton.model.get_submodule(name), stored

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
        for start, stop in stored.spans():
            logits[..., start:stop] = hidden @ stored.rows(start, stop).to(hidden).T
        return logits

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (gradient,), stored = gradients, context.stored
        total = gradient.new_zeros(*gradient.shape[:-1], stored.width, dtype=torch.float32)
        for start, stop in stored.spans():
            total += gradient[..., start:stop] @ stored.rows(start, stop).to(gradient)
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


def read_weight(
    skeleton: Skeleton, parameter: str, device: torch.device, dtype: torch.dtype, rows: range | None = None
) -> torch.Tensor:
    """A copy on the device, made slice by slice."""
    stored = rows_of(skeleton.tensor(parameter), rows)
    return _checked(skeleton, parameter, stored.copy_to(torch.empty(stored.shape, dtype=dtype, device=device)))


def _checked(skeleton: Skeleton, parameter: str, values: torch.Tensor) -> torch.Tensor:
    if values.is_floating_point() and parameter.endswith("weight") and not _finite(values):
        raise CheckpointError(
            f"{skeleton.keys[parameter]} in {skeleton.checkpoint.name} has NaN or infinite values. "
            "The source is damaged: use another copy."
        )
    return values


def _is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())
