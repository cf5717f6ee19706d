"""The weights of the current block: reading them, rescaling them, and putting them into the loaded modules."""

import math
from operator import attrgetter

import torch

from workbench.formats.blocks import stored_types
from workbench.formats.reading import source_format_of
from workbench.models.layers import is_transposed
from workbench.models.weight_loader import WeightLoader
from workbench.planning.layer_plan import LayerPlan
from workbench.storage.lazy import LazyTensor, rows_of

_SPARSE = 0.05
_SPARSE_IF_QUANTIZED = 0.4
"""Rounding to 4 bits makes zeros by itself, and those need not stay."""
_LEAST_ACTIVITY = 0.01
"""A norm may have a tiny weight just where its inputs are huge."""


class BlockWeights:
    """By parameter name, in fp32. A matrix is always outputs by inputs here, however its module keeps it."""

    def __init__(self, loader: WeightLoader) -> None:
        self.changed: dict[str, torch.Tensor] = {}
        """The parameters that differ from the source's, and are not written yet."""
        self._loader, self._skeleton = loader, loader.skeleton
        self._factors: dict[str, list[torch.Tensor]] = {}

    def __contains__(self, parameter: str) -> bool:
        return parameter in self._skeleton.keys

    def read(self, parameter: str, rows: range | None = None) -> torch.Tensor:
        """The current values. Only a parameter that has not changed can be read by `rows`."""
        return self.changed[parameter] if parameter in self.changed else self._from_source(parameter, rows)

    def source(self, parameter: str, rows: range | None = None) -> LazyTensor:
        """As the files have it."""
        return rows_of(self._skeleton.tensor(parameter), rows)

    def held(self, parameter: str) -> torch.Tensor:
        """The tensor in a module that is loaded."""
        return attrgetter(parameter)(self._skeleton.model)

    def multiply(self, parameter: str, factors: torch.Tensor) -> None:
        """Make a change that smoothing makes up for elsewhere, and that therefore is no error."""
        self.changed[parameter] = self.read(parameter).mul_(factors)
        self._factors.setdefault(parameter, []).append(factors)

    def is_smoothed(self, parameter: str) -> bool:
        return parameter in self._factors

    def output_factors(self, parameter: str) -> torch.Tensor | None:
        """What smoothing has multiplied a matrix's rows by."""
        by_row = [factors[:, 0] for factors in self._factors.get(parameter, ()) if factors.dim() == 2]
        return torch.stack(by_row).prod(0) if by_row else None

    def reference(self, parameter: str, rows: range | None = None) -> torch.Tensor:
        """A copy of what smoothing alone would make of the source's values."""
        weight = self._from_source(parameter, rows)
        for factors in self._factors.get(parameter, ()):
            weight.mul_(factors)
        return weight

    def sparse_from(self, plan: LayerPlan) -> float:
        """The share of zeros from which on the source's layer counts as pruned, so that its zeros must stay."""
        if plan.keeps_zeros:
            return 0.0
        checkpoint, key = self._skeleton.checkpoint, f"{plan.layer.key}.weight"
        source_format = source_format_of(checkpoint)
        if source_format and self._skeleton.weights.get(key) is not checkpoint.tensors.get(key):
            return _SPARSE_IF_QUANTIZED if source_format.keeps_pruning else math.inf
        is_quantized = f"{key}_scale" in checkpoint.tensors or key in stored_types(checkpoint.config)
        return _SPARSE_IF_QUANTIZED if is_quantized else _SPARSE

    def likely_activity(self, plan: LayerPlan) -> torch.Tensor | None:
        """The mean square of each of a layer's inputs, were the channels alike before their norm. Their mean is 1."""
        if not (norm := plan.quantization and plan.quantization.input_norm):
            return None
        squares = (self.reference(f"{norm.name}.weight") + norm.offset).square_()
        if f"{norm.name}.bias" in self:
            squares += self.reference(f"{norm.name}.bias").square_()
        return (squares / squares.mean()).nan_to_num_(1.0) + _LEAST_ACTIVITY

    def stored(self, parameter: str, values: torch.Tensor) -> torch.Tensor:
        """`values` in the layout and the dtype that the parameter has in the files."""
        return self._as_in_module(parameter, values).to(self._skeleton.tensor(parameter).dtype)

    def install(self, parameter: str, values: torch.Tensor, rows: range | None = None, exact: bool = False) -> None:
        """Put values into a module that is loaded: as they will be stored, or else `exact`."""
        held = self.held(parameter)[rows.start : rows.stop] if rows else self.held(parameter)
        held.copy_(self._as_in_module(parameter, values) if exact else self.stored(parameter, values))

    def release(self, parameter: str) -> None:
        self.changed.pop(parameter, None)
        self._loader.drop([parameter])

    def _from_source(self, parameter: str, rows: range | None) -> torch.Tensor:
        return self._as_in_module(parameter, self._loader.read(parameter, torch.float32, rows)).contiguous()

    def _as_in_module(self, parameter: str, values: torch.Tensor) -> torch.Tensor:
        """Transposes the matrix of a module that keeps it inputs by outputs, either way."""
        module = self._skeleton.model.get_submodule(parameter.rpartition(".")[0])
        return values.T if values.dim() == 2 and is_transposed(module) else values
