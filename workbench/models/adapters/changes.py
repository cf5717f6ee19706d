"""What an adapter does to one tensor, computed by rows. Each sum and rounding is that of peft's merge on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import torch

from workbench.formats.reshaping import split_rows, stacked
from workbench.storage.lazy import STEP_WEIGHTS, LazyTensor, Spec, in_memory, in_steps

_TILE_ROWS = 32
"""The last bit of a product may depend on its number of rows, so it is always taken in the same tiles."""
_NORM_WEIGHTS = 1 << 24
"""The most of a table that is held at once for the norms of its columns."""

Read = Callable[[LazyTensor], torch.Tensor]


def factor_reader() -> Read:
    """A reader of factors in fp32, which keeps only those of the last few layers."""
    return lru_cache(maxsize=4)(lambda factor: factor.read().float())


class Misfit(ValueError):
    """A change was made for a tensor of another shape. The message describes the change."""


@dataclass(frozen=True)
class LowRank:
    """weight + scale * B @ A. With DoRA's `magnitude`, each output is then scaled to that norm."""

    a: LazyTensor
    b: LazyTensor
    scale: float
    magnitude: LazyTensor | None = None
    is_transposed: bool = False
    """Whether the weight is inputs by outputs, as in an embedding or a Conv1D."""
    is_rounded: bool = False
    """Whether the product is rounded to the weight's dtype before it is added."""
    dtype: torch.dtype = torch.float32
    """That in which the adapter is held. peft widens one that it loads from a file."""

    def __call__(self, weight: LazyTensor, read: Read) -> LazyTensor:
        is_convolution = len(self.a.shape) > 2
        count = weight.shape[0] if len(weight.shape) == 3 and not is_convolution else 1
        self._require_fit(weight, count)
        if is_convolution:
            return LazyTensor(weight.shape, weight.dtype, partial(self._convolution_rows, weight, read))
        if len(weight.shape) == 2:
            return self._matrix(weight, read)
        return stacked("", [self._matrix(part, read, e, count) for e, part in enumerate(split_rows(weight, count))])

    def _require_fit(self, weight: Spec, count: int) -> None:
        a, b = self.a.shape, self.b.shape
        shape = (a[1], b[0]) if self.is_transposed else (b[0], *a[1:])
        has_ranks = a[0] == b[1] and a[0] % count == 0 and self.b.numel == b[0] * b[1]
        has_norms = self.magnitude is None or (self.magnitude.numel == b[0] and count == 1)
        if not (has_ranks and has_norms and weight.shape in (shape, (count, *shape))):
            magnitudes = f" and {self.magnitude.numel} magnitudes" if self.magnitude else ""
            raise Misfit(f"factors of {list(b)} and {list(a)}{magnitudes}")

    def _convolution_rows(self, weight: LazyTensor, read: Read, start: int, stop: int) -> torch.Tensor:
        merged = self._matrix(in_memory(weight.read().flatten(1)), read).read()
        return merged.view(weight.height, weight.width)[start:stop]

    def _matrix(self, weight: LazyTensor, read: Read, expert: int = 0, experts: int = 1) -> LazyTensor:
        def summed(start: int, stop: int, columns: slice = slice(None)) -> torch.Tensor:
            # The experts' ranks follow one another in A, and alternate in B.
            a, b = read(self.a).flatten(1).chunk(experts)[expert], read(self.b).flatten(1)[:, expert::experts]
            left, right = (a.T, b.T) if self.is_transposed else (b, a)
            product = _product_rows(left, right[:, columns], start, stop).mul_(self.scale).to(self.dtype)
            is_rounded = self.is_rounded and self.magnitude is None
            return weight.rows(start, stop)[:, columns] + (product.to(weight.dtype) if is_rounded else product)

        column_norms = cache(partial(_column_norms, weight, summed))

        def merged(start: int, stop: int) -> torch.Tensor:
            rows = summed(start, stop)
            if self.magnitude is None:
                return rows
            magnitude = read(self.magnitude).flatten().to(self.dtype)
            if self.is_transposed:
                return magnitude / column_norms() * rows
            return (magnitude[start:stop] / torch.linalg.norm(rows, dim=1))[:, None] * rows

        return in_steps(weight, merged, weight.width)


def _product_rows(left: torch.Tensor, right: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    rows = right.new_empty(stop - start, right.shape[1])
    with torch.autocast("cpu", enabled=False):
        for tile in range(start - start % _TILE_ROWS, stop, _TILE_ROWS):
            first = max(min(tile, len(left) - _TILE_ROWS), 0)  # The last tile reaches back, so that it is a full one.
            low, high = max(tile, start), min(tile + _TILE_ROWS, stop)
            product = left[first : first + _TILE_ROWS].contiguous() @ right
            rows[low - start : high - start] = product[low - first : high - first]
    return rows


def _column_norms(spec: Spec, rows: Callable[[int, int, slice], torch.Tensor]) -> torch.Tensor:
    """Each column is summed in one piece, since adding up the sums of slices would round differently."""
    width, step = max(_NORM_WEIGHTS // spec.height, 1), max(STEP_WEIGHTS // spec.width, 1)
    norms = []
    for first in range(0, spec.width, width):
        spans = ((start, min(start + step, spec.height)) for start in range(0, spec.height, step))
        band = torch.cat([rows(start, stop, slice(first, first + width)) for start, stop in spans])
        norms.append(torch.linalg.norm(band.T, dim=1))
    return torch.cat(norms)


@dataclass(frozen=True)
class Shift:
    """bias + scale * the bias of B."""

    bias: LazyTensor
    scale: float
    dtype: torch.dtype = torch.float32

    def __call__(self, bias: LazyTensor, read: Read) -> LazyTensor:
        if bias.shape != self.bias.shape:
            raise Misfit(f"a bias of {list(self.bias.shape)}")
        return in_steps(bias, lambda *span: bias.rows(*span) + self.bias.rows(*span).to(self.dtype) * self.scale, 1)


@dataclass(frozen=True)
class NewRows:
    """The rows of trained tokens, in the place of a table's own."""

    indices: tuple[int, ...]
    values: LazyTensor

    def __call__(self, table: LazyTensor, read: Read) -> LazyTensor:
        last = max(self.indices, default=0)
        if len(table.shape) != 2 or self.values.shape != (len(self.indices), table.width) or last >= table.height:
            raise Misfit(f"rows of {list(self.values.shape)} for {len(self.indices)} tokens up to {last}")
        indices = torch.tensor(self.indices, dtype=torch.long, device="cpu")

        def rows(start: int, stop: int) -> torch.Tensor:
            inside = (indices >= start) & (indices < stop)
            if not inside.any():
                return table.rows(start, stop)
            return table.rows(start, stop).index_copy(
                0, indices[inside] - start, read(self.values)[inside].to(table.dtype)
            )

        return LazyTensor(table.shape, table.dtype, rows)


Change = LowRank | Shift | NewRows


def cast(tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    if tensor.dtype == dtype or not tensor.dtype.is_floating_point:
        return tensor
    return replace(tensor, dtype=dtype, rows=lambda start, stop: tensor.rows(start, stop).to(dtype), send=None)
