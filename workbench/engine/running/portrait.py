"""A finished layer's weights before and after, small enough to send to a view."""

import torch

from workbench.checkpoint.lazy import LazyTensor
from workbench.engine.events import LayerPortrait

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
