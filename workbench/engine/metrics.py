"""What is reported of a compressed layer: its error, its sparsity, and histograms of its weights."""

from collections.abc import Mapping

import torch

from workbench.algorithms.base import Deviations, LayerState
from workbench.engine.events import LayerPortrait, LayerResult
from workbench.methods.hessian import InputStatistics, output_energy
from workbench.planning.layer_plan import LayerPlan
from workbench.storage.lazy import LazyTensor

_BINS = 61
_BANDS, _BAND_WEIGHTS = 8, 8192
_PATCH_ROWS, _PATCH_COLUMNS = 24, 48
_BEYOND = 0.002
"""The share of weights that may lie beyond the range. A few outliers would squeeze the rest into one bin."""


class LayerMetrics:
    """Sums over a layer's chunks of rows."""

    portrait: LayerPortrait
    """Of the first chunk."""

    def __init__(self, plan: LayerPlan) -> None:
        self._plan = plan
        self._deviations: list[Deviations] = []
        self._nonzeros = 0
        self._error_energy = self._output_energy = 0.0

    def add(self, layer: LayerState, source: LazyTensor, is_lossy: bool = True) -> None:
        """Count some finished rows, which the files had as `source`."""
        if not self._deviations:
            self.portrait = _portrait(self._plan.layer.name, source, layer.weight, self._plan.layer.transposed)
        self._deviations.append(layer.deviations)
        self._nonzeros += int(layer.weight.count_nonzero())
        if is_lossy:
            target = layer.target()
            self._output_energy += output_energy(target, layer.hessian)
            self._error_energy += output_energy(target.sub_(layer.weight), layer.hessian)

    def result(self, inputs: InputStatistics | None, routed_tokens: Mapping[str, int]) -> LayerResult:
        """`routed_tokens` are by expert."""
        plan, layer = self._plan, self._plan.layer
        fallbacks = {planned: used for chunk in self._deviations for planned, used in chunk.fallbacks.items()}
        return LayerResult(
            name=layer.name,
            block=layer.block,
            method="+".join(fallbacks.get(method, method) for method in plan.methods),
            scheme=plan.quantization.label if plan.quantization else None,
            bits=plan.bits,
            sparsity=1 - self._nonzeros / (layer.rows * layer.columns),
            error=(self._error_energy / max(self._output_energy, 1e-30)) ** 0.5,
            tokens=inputs.tokens if inputs else 0,
            dampening=self._deviations[-1].dampening,
            note=" ".join(dict.fromkeys(note for chunk in self._deviations for note in chunk.notes)),
            routed_tokens=routed_tokens.get(layer.name.rpartition(".")[0]),
        )


def _portrait(name: str, source: LazyTensor, finished: torch.Tensor, transposed: bool) -> LayerPortrait:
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
