"""Choosing the scale and the offset of each block of a `BlockGrid`, by trying many that a file can hold.

Blocks come as (blocks, width, rows). Scales and offsets come stacked on a first axis, as (2, blocks, candidates, rows).
"""

from functools import cache

import torch

from workbench.methods.grid import SUPERBLOCK, BlockGrid, Scales
from workbench.methods.kernels.choice import fused_search, round_wide_block_
from workbench.methods.kernels.columns import Columns

_LEAST_SCALE = 2.0**-24
"""The least positive number in float16. No scale is zero, since codes are found by dividing."""
_CLIPPED = {2: 0.48, 3: 0.3, 4: 0.15, 5: 0.08, 6: 0.04, 8: 0.01}
"""By bits, the largest share of a block's range that a candidate gives up."""
_WIDENED, _WIDENED_WITH_OFFSET = 0.2, 0.06
"""A wider range is coarser, but its codes may happen to lie nearer to so few weights."""
_EMPHASIS = 0.5
_VALUES_AT_ONCE, _TRIED_AT_ONCE = 1 << 19, 1 << 26


def block_scales(values: torch.Tensor, grid: BlockGrid, count: int, importance: torch.Tensor | None = None) -> Scales:
    """The scales with which rounding to nearest changes a matrix least. `importance` weighs its columns."""
    weights = (values.new_ones(values.shape[1]) if importance is None else importance).view(-1, grid.width, 1)
    height = max(_VALUES_AT_ONCE // values.shape[1], 192) if values.is_cpu else len(values)
    found, units = zip(*(_searched(rows, grid, count, weights) for rows in values.split(height)), strict=True)
    return as_scales(grid, torch.cat(found, -1), torch.cat(units, -1) if grid.multiples else None)


def as_scales(grid: BlockGrid, found: torch.Tensor, units: torch.Tensor | None) -> Scales:
    """From the layout of this module, with one candidate."""
    scale, offset = found[:, :, 0].mT.contiguous()
    by_row = None if units is None else units[:, :, 0].mT.contiguous()
    return Scales(grid, scale, offset=offset if grid.has_offset else None, units=by_row)


def _searched(
    values: torch.Tensor, grid: BlockGrid, count: int, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    blocks = values.T.contiguous().view(-1, grid.width, len(values))
    # Plain least squares clips the largest weights, which shrinks every layer's outputs alike, and that adds up.
    squares = blocks.square()
    weights = squares.div_(squares.mean(1, keepdim=True)).nan_to_num_().mul_(_EMPHASIS).add_(1).mul_(weights)
    found = best_of(storable(candidates(blocks, grid, count), grid), blocks, None, weights, grid)
    if count > 1:
        refitted = storable(_least_squares(blocks, found, weights, grid), grid)
        found = best_of(torch.cat([found, refitted], 2), blocks, None, weights, grid)
    if not grid.multiples:
        return found, None
    units = units_for(found, grid)
    if count == 1:
        return storable(found, grid, units), units
    nudges = [(0, 0), (1, 0), (-1, 0), *([(a, b) for a in (0, 1, -1) for b in (1, -1)] * grid.has_offset)]
    near = found + units * torch.tensor(nudges, device=values.device).T[:, None, :, None]
    tried = storable(torch.cat([near, candidates(blocks, grid, count)], 2), grid, units)
    return best_of(tried, blocks, None, weights, grid), units


def candidates(blocks: torch.Tensor, grid: BlockGrid, count: int) -> torch.Tensor:
    """Scales and offsets that cover about each block's range. The first covers it exactly."""
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    first, second = _shares(grid.bits, grid.has_offset, count, blocks.device)
    if not grid.has_offset:
        scale = torch.where(high > -low, high, low) * (first / torch.where(second > 0, grid.low, grid.high))
        return torch.stack([scale, torch.zeros_like(scale)])
    if grid.multiples:  # These offsets are never positive.
        low.clamp_(max=0)
    middle, half = (high + low) / 2, (high - low) / 2
    return torch.stack([half * ((first + second) / grid.high), middle - half * first])


@cache
def _shares(bits: int, has_offset: bool, count: int, device: torch.device) -> torch.Tensor:
    """With an offset, how far down and up the codes reach. Without, how far they reach, and at which end."""
    turns = torch.arange(count, dtype=torch.float64, device="cpu")
    # The fractions of these numbers' multiples fill a square, or a line, evenly however many are taken.
    strides = turns.new_tensor([[0.7548776662], [0.5698402910]] if has_offset else [[0.6180339887]])
    widened = _WIDENED_WITH_OFFSET if has_offset else _WIDENED
    shares = 1 + widened - (_CLIPPED[bits] + widened) * ((turns * strides + 0.5) % 1)
    if not has_offset:
        shares = torch.stack([shares[0], 1 - turns % 2])
    shares[:, 0] = 1
    return shares[:, :, None].to(device, torch.float32)


def storable(wanted: torch.Tensor, grid: BlockGrid, units: torch.Tensor | None = None) -> torch.Tensor:
    """The nearest that a file holds. The K-quants hold multiples of `units`; before those are known, anything goes."""
    if units is None or grid.multiples is None:
        held = wanted.clone() if grid.multiples else wanted.to(grid.scale_dtype).float()
        held[0].masked_fill_(held[0].abs() < _LEAST_SCALE, _LEAST_SCALE)
        return held
    whole = (wanted / units).round_().clamp_(*grid.multiples)
    whole[0].masked_fill_(whole[0] == 0, 1)
    return whole.mul_(units)


def units_for(found: torch.Tensor, grid: BlockGrid) -> torch.Tensor:
    """For each block, the units in which the largest scale and the largest offset of its superblock just fit."""
    assert grid.multiples
    order = torch.tensor(grid.block_order or range(found.shape[1]), device=found.device)
    together = found[:, order].unflatten(1, (-1, SUPERBLOCK // grid.width))
    low, high = together.amin(2), together.amax(2)
    units = (torch.where(high > -low, high, low) / max(grid.multiples, key=abs)).half().float()
    units[0].masked_fill_(units[0] == 0, _LEAST_SCALE)
    units[1].clamp_(max=-_LEAST_SCALE)
    return units.repeat_interleave(SUPERBLOCK // grid.width, 1)[:, order.argsort()]


def best_of(
    tried: torch.Tensor, blocks: torch.Tensor, pull: torch.Tensor | None, weights: torch.Tensor, grid: BlockGrid
) -> torch.Tensor:
    """The candidate with the least of `plain_losses`."""
    if tried.shape[2] == 1:
        return tried
    losses = (fused_search(blocks.device, "trial_losses") or plain_losses)(blocks, pull, weights, tried, grid)
    return tried.gather(2, losses.min(1, keepdim=True).indices.expand(2, -1, -1, -1))


def plain_losses(
    blocks: torch.Tensor, pull: torch.Tensor | None, weights: torch.Tensor, tried: torch.Tensor, grid: BlockGrid
) -> torch.Tensor:
    """The sum of each candidate's squared errors, which count by `weights`. Those broadcast against `blocks`.

    With `pull`, the errors are those of GPTQ's sweep over the block. Without, they are those of rounding to nearest.
    """
    losses = []
    for steps, offsets in tried.split(max(_TRIED_AT_ONCE // blocks.numel(), 1), 2):
        errors, line = (blocks[:, :, None] - offsets[:, None]).flatten(2), steps.flatten(1)[:, None].contiguous()
        if pull is None:
            errors -= grid.snap_(errors / line).mul_(line)
        else:
            tiles = torch.zeros(errors.shape[:2], dtype=torch.int64, device=errors.device)
            round_wide_block_(errors, pull, Columns(grid, line, None, tiles, None, torch.empty_like(errors)), False)
        losses.append(errors.square_().unflatten(2, steps.shape[1:]).mul_(weights[:, :, None]).sum(1))
    return torch.cat(losses, 1)


def _least_squares(blocks: torch.Tensor, found: torch.Tensor, weights: torch.Tensor, grid: BlockGrid) -> torch.Tensor:
    """The scale and the offset that suit best the codes which `found` gives."""
    codes, total = grid.snap_((blocks - found[1]).div_(found[0])), weights.sum(1, keepdim=True)

    def mean_of(values: torch.Tensor) -> torch.Tensor:
        return (values * weights).sum(1, keepdim=True) / total

    mean_code, mean = (mean_of(codes), mean_of(blocks)) if grid.has_offset else (0.0, torch.zeros_like(total))
    codes -= mean_code
    scale = mean_of(codes * blocks) / mean_of(codes.square_())
    fitted = torch.stack([scale, mean - scale * mean_code])
    return torch.where(fitted.isfinite().all(0), fitted, found)
