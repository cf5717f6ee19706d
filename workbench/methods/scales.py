"""Choosing each tile's scale: from its range, or by trying fractions of that range."""

from dataclasses import dataclass

import torch

from workbench.methods.block_scales import block_scales
from workbench.methods.grid import BlockGrid, Grid, Scales
from workbench.methods.kernels.choice import fused_search
from workbench.recipe.schemes import SearchSettings

_FP8 = Grid(8, floating=True)
_CACHED_VALUES = 1 << 18
"""On a CPU the search is bound by memory traffic, so it finishes this many values before it touches the next."""


@dataclass(frozen=True)
class Search:
    """Multiples of a tile's range to try. The one with the least sum of `|error| ** norm` is kept."""

    multiples: tuple[float, ...] = (1.0,)
    norm: float = 2.0
    weighted: bool = False
    """Weigh each error by how active its input is."""
    patience: int | None = None


MINMAX = Search()


def search_for(
    observer: str | None, settings: SearchSettings, grid: Grid, calibrated: bool, candidates: int = 16
) -> Search:
    """What an observer's name means. With no name it is the tuned search if there is data, or else the plain range."""
    if observer is None:
        return Search(_tuned_multiples(grid, candidates), weighted=True) if calibrated else MINMAX
    if observer.endswith("minmax"):
        return MINMAX
    weighted = observer == "imatrix_mse"
    shrink, fineness, norm = (0.95, 20.0, 3.0) if weighted else (0.2, 100.0, 2.4)
    fineness = settings.grid or fineness
    count = max(int((settings.maxshrink or shrink) * fineness), 1)
    multiples = tuple(1 - index / fineness for index in range(count))
    return Search(multiples, settings.norm or norm, weighted, settings.patience or 5)


def _tuned_multiples(grid: Grid, count: int) -> tuple[float, ...]:
    if grid.scale_kind == "power":
        return (1.0, 0.5, 2.0)
    if grid.floating and grid.bits == 8:
        return (1.0,)
    if grid.bits >= 7:
        return (1.0, 0.94, 0.88, 0.8)
    if grid.floating:
        # FP4's codes are far apart at the top, so mapping the largest value to 4 instead of 6 often wins.
        first, last = 1.55, 0.8
    else:
        first, last = 1.08, {2: 0.3, 3: 0.45, 4: 0.62}.get(grid.bits, 0.75)
        last *= 1.0 if grid.tile[0] == 1 and grid.tile[1] else 0.5
    return tuple(first + (last - first) * index / (count - 1) for index in range(count))


def global_scale(largest: torch.Tensor, grid: Grid, headroom: float = 1.0) -> torch.Tensor:
    """The factor that takes the scale of the largest value, times `headroom`, to the top of FP8's range."""
    return (_FP8.high * grid.high / (largest.float() * headroom)).nan_to_num(1.0, 1.0).reshape(1)


def find_scales(
    values: torch.Tensor,
    grid: Grid,
    search: Search = MINMAX,
    importance: torch.Tensor | None = None,
    largest: torch.Tensor | None = None,
) -> Scales:
    """Scales for an fp32 matrix.

    `importance` weighs the errors and broadcasts against `values`. `largest` is the greatest magnitude among all the
    matrices that share a global scale with this one.
    """
    if isinstance(grid, BlockGrid):
        return block_scales(values, grid, len(search.multiples), importance)
    shared = None
    if grid.scale_kind == "relative":
        shared = global_scale(values.abs().max() if largest is None else largest, grid, max(search.multiples))
    tiles = grid.tiles(values)
    is_plain = search.norm == 2 and not search.patience and not grid.floating and grid.tile[0] == 1
    if is_plain and len(search.multiples) > 1 and importance is not None and (choose := fused_search(values.device)):
        scales, zero_points = (
            found[:, :, 0, :, 0].permute(1, 2, 0) for found in _candidates(tiles, grid, search, None)
        )
        offsets = torch.zeros_like(scales) if grid.symmetric else zero_points
        best = choose(tiles[:, 0], grid.tiles(importance[None])[0, 0], scales, offsets, grid)[..., None]
        return Scales(
            grid, scales.gather(2, best)[..., 0], None if grid.symmetric else zero_points.gather(2, best)[..., 0]
        )
    weights = None if importance is None else grid.tiles(importance.expand_as(values))
    count = max(_CACHED_VALUES // tiles[0].numel(), 1) if values.is_cpu else len(tiles)
    parts = [
        _best(tiles[at : at + count], None if weights is None else weights[at : at + count], grid, search, shared)
        for at in range(0, len(tiles), count)
    ]
    scale, zero_point = (torch.cat(found)[:, 0, :, 0] for found in zip(*parts, strict=True))
    return Scales(grid, scale, None if grid.symmetric else zero_point, shared)


def _candidates(
    tiles: torch.Tensor, grid: Grid, search: Search, shared: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = tiles.amin((1, 3), keepdim=True).clamp_(max=0), tiles.amax((1, 3), keepdim=True).clamp_(min=0)
    multiples = torch.tensor(search.multiples, device=tiles.device).view(-1, 1, 1, 1, 1)
    return storable_scale(low * multiples, high * multiples, grid, shared)


def _best(
    tiles: torch.Tensor, weights: torch.Tensor | None, grid: Grid, search: Search, shared: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    scales, zero_points = _candidates(tiles, grid, search, shared)
    if len(scales) == 1:
        return scales[0], zero_points[0]
    steps = scales if shared is None else scales / shared
    losses = torch.full_like(steps, torch.inf)
    exact, error = torch.empty_like(tiles), torch.empty_like(tiles)
    has_ended = tiles.new_zeros((), dtype=torch.bool)
    for index, step in enumerate(steps):
        torch.mul(tiles, step.reciprocal(), out=exact)
        grid.snap_(error.copy_(exact), None if grid.symmetric else zero_points[index]).sub_(exact)
        powers = error.square_() if search.norm == 2 else error.abs_().pow_(search.norm)
        weighted = powers if weights is None else powers.mul_(weights)
        losses[index] = weighted.sum((1, 3), keepdim=True) * step.abs() ** search.norm
        if search.patience:
            losses[index].masked_fill_(has_ended, torch.inf)
            has_ended = has_ended | (index - losses.argmin(0).max() >= search.patience)
            if tiles.is_cpu and has_ended:  # Asking a GPU would make it wait.
                break
    best = losses.argmin(0, keepdim=True)
    return scales.gather(0, best)[0], zero_points.gather(0, best)[0]


def spanning_scale(low: torch.Tensor, high: torch.Tensor, grid: Grid) -> torch.Tensor:
    """For a range that holds zero."""
    if not grid.symmetric:
        return (high - low) / (grid.high - grid.low)
    if grid.signed:
        return torch.where(high > -low, high, low) / grid.low
    return torch.maximum(-low, high) / ((grid.high - grid.low) / 2)


def storable_scale(
    low: torch.Tensor, high: torch.Tensor, grid: Grid, shared: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`spanning_scale` as the files can hold it, and its zero point."""
    scale = spanning_scale(low, high, grid)
    if grid.scale_kind == "power":
        scale = (torch.maximum(-low, high) / grid.high).log2().sub(0.2).ceil().clamp(-120, 120).exp2()
    elif shared is not None:
        scale = _FP8.snap_((scale * shared).clamp(min=2.0**-9).float())
    else:
        least = max(torch.finfo(grid.scale_dtype).tiny * torch.finfo(grid.scale_dtype).eps, 2.0**-60)
        scale = torch.where(scale.abs() < least, least, scale).to(grid.scale_dtype).float()
    return scale, (grid.low - low / scale).round().clamp(grid.low, grid.high)
