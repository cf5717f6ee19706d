"""The weights of the current block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

import torch

from workbench.engine.calibration import Observations
from workbench.engine.events import LayerPortrait, LayerResult
from workbench.methods.fisher import OutputFisher, rescaled
from workbench.methods.hessian import Factor, output_energy
from workbench.models.layers import is_transposed
from workbench.models.weight_loader import WeightLoader
from workbench.planning.layer_plan import LayerPlan
from workbench.storage.lazy import LazyTensor, rows_of

_BINS = 61
_BANDS, _BAND_WEIGHTS = 8, 8192
_PATCH_ROWS, _PATCH_COLUMNS = 24, 48
_BEYOND = 0.002
"""The share of weights that may lie beyond the range. A few outliers would squeeze the rest into one bin."""


def portrait(name: str, source: LazyTensor, finished: torch.Tensor, transposed: bool) -> LayerPortrait:
    """`finished` is outputs by inputs. Both histograms count the same evenly spaced bands of the stored rows."""
    as_stored = finished.T if transposed else finished
    height = max(_BAND_WEIGHTS // source.width, 1)
    starts = range(0, source.height, max(source.height // _BANDS, height))
    bands = [(start, min(start + height, source.height)) for start in starts]
    before = torch.cat([source.rows(start, stop) for start, stop in bands]).float().flatten()
    after = torch.cat([as_stored[start:stop] for start, stop in bands]).float().flatten()
    beyond = max(int(_BEYOND * len(before)), 1)
    limit = max(float(values.abs().topk(beyond).values[-1]) for values in (before, after)) or 1.0

    def counts(values: torch.Tensor) -> tuple[int, ...]:
        return tuple(values.clamp(-limit, limit).histc(_BINS, -limit, limit).long().tolist())

    patch = (finished[:_PATCH_ROWS, :_PATCH_COLUMNS] != 0).tolist()
    mask = tuple("".join("01"[kept] for kept in row) for row in patch)
    return LayerPortrait(name, limit, counts(before), counts(after), mask)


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


@dataclass
class _Account:
    dampening: float | None = None
    instead: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kept: int = 0
    """Weights that are not zero."""
    change: float = 0.0
    whole: float = 0.0
    """The energies of the change in the output, and of the output."""


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def instead(self, plan: LayerPlan, planned: str, done: str, reason: str) -> None:
        account = self._account(plan)
        account.instead[planned] = done
        account.notes.append(f"{done} instead of {planned}: {reason}.")

    def dampened(self, plan: LayerPlan, planned: float, used: float) -> None:
        self._account(plan).dampening = used
        if used != planned:
            self._account(plan).notes.append(f"Dampening was raised from {planned:g} until the Hessian factored.")

    def measure(
        self, plan: LayerPlan, weight: torch.Tensor, reference: torch.Tensor | None, hessian: torch.Tensor | None
    ) -> None:
        """Count some finished rows. `reference`, which is used up, is what they should have been, if they changed."""
        account = self._account(plan)
        account.kept += int(weight.count_nonzero())
        if reference is not None:
            account.whole += output_energy(reference, hessian)
            account.change += output_energy(reference.sub_(weight), hessian)

    def result(self, plan: LayerPlan, seen: Observations) -> LayerResult:
        """For a layer whose rows are all measured."""
        name, account = plan.layer.name, self._account(plan)
        statistics = seen.inputs.get(name)
        return LayerResult(
            name=name,
            block=plan.layer.block,
            method="+".join(account.instead.get(method, method) for method in plan.methods),
            scheme=plan.quantization.label if plan.quantization else None,
            bits=plan.bits,
            sparsity=1 - account.kept / (plan.layer.rows * plan.layer.columns),
            error=(account.change / max(account.whole, 1e-30)) ** 0.5,
            tokens=statistics.tokens if statistics else 0,
            dampening=account.dampening,
            note=" ".join(dict.fromkeys(account.notes)),
            routed_tokens=seen.routed.get(name.rpartition(".")[0]),
        )

    def _account(self, plan: LayerPlan) -> _Account:
        return self._accounts.setdefault(plan.layer.name, _Account())


T = TypeVar("T")


class InHand:
    """The caller replaces `weights` and `seen` as it goes on to other slabs and layers."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.seen, self.ledger = weights, Observations(), Ledger()
        self._derived: tuple[object, Any] = (None, None)

    def hessian(self, plan: LayerPlan) -> torch.Tensor | None:
        statistics = self.seen.inputs.get(plan.layer.name)
        return statistics.hessian if statistics and statistics.is_usable else None

    def fisher(self, plan: LayerPlan) -> OutputFisher | None:
        found, factors = self.seen.fishers.get(plan.layer.name), self.weights.output_factors(plan.weight)
        return rescaled(found, factors) if found and factors is not None else found

    def derive(self, plan: LayerPlan, recipe: object, derive: Callable[[torch.Tensor], T]) -> T | None:
        """Something made from the layer's Hessian, if it has one. The last one is kept, for the next layer or slab."""
        hessian, key = self.hessian(plan), (self.seen.inputs.get(plan.layer.name), recipe)
        if self._derived[0] != key:
            self.forget()
            self._derived = key, None if hessian is None else derive(hessian)
        return self._derived[1]

    def forget(self) -> None:
        """Free what was derived from the last Hessian."""
        self._derived = (None, None)

    def note_factor(
        self, plans: list[LayerPlan], factor: Factor | None, dampening: float, planned: str, otherwise: str
    ) -> None:
        """Layers whose Hessian has no factor get the method `otherwise`."""
        for plan in plans:
            if factor:
                self.ledger.dampened(plan, dampening, factor.dampening)
            elif self.hessian(plan) is None:
                self.ledger.instead(plan, planned, otherwise, self.why_blind(plan))
            else:
                self.ledger.instead(plan, planned, otherwise, "its Hessian will not factor at any dampening")

    def why_blind(self, plan: LayerPlan) -> str:
        statistics = self.seen.inputs.get(plan.layer.name)
        return "its inputs were all zero or not finite" if statistics and statistics.tokens else "it saw no inputs"
