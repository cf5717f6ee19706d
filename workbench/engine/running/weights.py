"""The weights of the block in hand, in fp32, as the steps change them."""

from operator import attrgetter

import torch

from workbench.checkpoint.lazy import rows_of
from workbench.engine.events import LayerPortrait
from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.portrait import portrait
from workbench.models.layers import is_transposed
from workbench.models.weight_loader import WeightLoader

_SPARSE = 0.05
_SPARSE_IF_QUANTIZED = 0.4
"""Rounding to 4 bits makes zeros by itself, and those need not stay."""


class Weights:
    """By parameter name. A matrix is always outputs by inputs here, however its module keeps it."""

    def __init__(self, loader: WeightLoader, rows: range | None = None) -> None:
        self.rows = rows
        """The only ones that this holds of any matrix; None for all."""
        self.changed: dict[str, torch.Tensor] = {}
        self.pruned: dict[str, torch.Tensor] = {}
        """The masks that this run's steps made, by layer."""
        self._loader, self._skeleton = loader, loader.skeleton
        self._factors: dict[str, list[torch.Tensor]] = {}
        self._aims: dict[str, torch.Tensor] = {}

    def __getitem__(self, parameter: str) -> torch.Tensor:
        return self.changed[parameter] if parameter in self.changed else self._source(parameter)

    def __contains__(self, parameter: str) -> bool:
        return parameter in self._skeleton.keys

    def slab(self, rows: range) -> "Weights":
        return Weights(self._loader, rows)

    def held(self, parameter: str) -> torch.Tensor:
        """The tensor in a module that is loaded."""
        return attrgetter(parameter)(self._skeleton.model)

    def multiply(self, parameter: str, factors: torch.Tensor) -> None:
        """A change that smoothing makes up for elsewhere, and that therefore is no error."""
        self.changed[parameter] = self[parameter].mul_(factors)
        self._factors.setdefault(parameter, []).append(factors)

    def output_factors(self, parameter: str) -> torch.Tensor | None:
        """What smoothing has multiplied a matrix's rows by."""
        by_row = [factors[:, 0] for factors in self._factors.get(parameter, ()) if factors.dim() == 2]
        return torch.stack(by_row).prod(0) if by_row else None

    def aim(self, parameter: str, target: torch.Tensor) -> None:
        self._aims[parameter] = target

    def reference(self, parameter: str) -> torch.Tensor:
        """A copy of what the weights should come near to: their aim, or else what smoothing alone would make them."""
        if parameter in self._aims:
            return self._aims[parameter].clone()
        weight = self._source(parameter)
        for factors in self._factors.get(parameter, ()):
            weight.mul_(factors)
        return weight

    def zeros(self, plan: LayerPlan, of_source: bool = True) -> torch.Tensor | None:
        """The weights that must stay zero: those that this run pruned, and those of a source that is sparse."""
        if plan.layer.name in self.pruned:
            return self.pruned[plan.layer.name]
        if not of_source and not plan.keeps_zeros:
            return None
        zeros, key = self[plan.weight] == 0, f"{plan.layer.key}.weight_scale"
        least = _SPARSE_IF_QUANTIZED if key in self._skeleton.checkpoint.tensors else _SPARSE
        count = int(zeros.count_nonzero())
        return zeros if count and (plan.keeps_zeros or count >= least * zeros.numel()) else None

    def stored(self, parameter: str, values: torch.Tensor) -> torch.Tensor:
        """In the layout and the dtype that the parameter has in the files."""
        return self._turned(parameter, values).to(self._skeleton.tensor(parameter).dtype)

    def install(self, parameter: str, values: torch.Tensor, exact: bool = False) -> None:
        """Put values into a module that is loaded: as they will be stored, or else `exact`."""
        held = self.held(parameter)[self.rows.start : self.rows.stop] if self.rows else self.held(parameter)
        held.copy_(self._turned(parameter, values) if exact else self.stored(parameter, values))

    def portrait(self, plan: LayerPlan) -> LayerPortrait:
        source = rows_of(self._skeleton.tensor(plan.weight), self.rows)
        return portrait(plan.layer.name, source, self[plan.weight], plan.layer.transposed)

    def release(self, plan: LayerPlan) -> None:
        self.changed.pop(plan.weight, None)
        self._aims.pop(plan.weight, None)
        self.pruned.pop(plan.layer.name, None)
        self._loader.drop([plan.weight])

    def _source(self, parameter: str) -> torch.Tensor:
        return self._turned(parameter, self._loader.read(parameter, torch.float32, self.rows)).contiguous()

    def _turned(self, parameter: str, values: torch.Tensor) -> torch.Tensor:
        module = self._skeleton.model.get_submodule(parameter.rpartition(".")[0])
        return values.T if values.dim() == 2 and is_transposed(module) else values
