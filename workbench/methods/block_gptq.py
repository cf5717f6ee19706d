"""GPTQ on a `BlockGrid`, which chooses each block's scale only when the sweep gets there.

By then the block has made up for the errors before it. Every candidate scale gets a sweep over the block, and the one
that costs the layer's outputs least is kept. The layouts are those of `methods.gptq` and `methods.block_scales`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from workbench.methods.block_scales import as_scales, best_of, candidates, storable
from workbench.methods.effort import EffortLevel
from workbench.methods.fisher import in_stages
from workbench.methods.gptq import WIDE_BLOCK, Stack, batched, descend_, rounding_factor_in, side_by_side, unstacked
from workbench.methods.grid import BlockGrid, Grid, Scales
from workbench.methods.hessian import Factor
from workbench.methods.kernels.choice import round_wide_block_
from workbench.methods.kernels.columns import Columns, subtract_product_


def as_block_grid(grid: Grid, columns: int) -> BlockGrid | None:
    """The same values as a grid of blocks, if they can be that and have few enough bits to gain by it."""
    height, width = grid.tile
    is_plain = grid.signed and grid.symmetric and not grid.floating and grid.scale_kind == "plain"
    if not (is_plain and 2 <= grid.bits <= 6 and height == 1 and width) or columns % width or WIDE_BLOCK % width:
        return None
    return BlockGrid(grid.bits, tile=grid.tile, scale_dtype=grid.scale_dtype)


def block_factor(hessian: torch.Tensor, dampening: float, by_activation: bool, width: int) -> Factor | None:
    """`by_activation` puts the most active blocks first, and within each its most active columns."""
    activity = hessian.diagonal().view(-1, width) * by_activation
    blocks = activity.sum(1).argsort(descending=True, stable=True)
    order = blocks[:, None] * width + activity.argsort(dim=1, descending=True, stable=True)[blocks]
    return rounding_factor_in(order.flatten(), hessian, dampening)


def block_gptq(stacks: Sequence[Stack], effort: EffortLevel) -> list[list[tuple[torch.Tensor, Scales]]]:
    """Like `gptq`, but it also returns new scales. Of the stacks' own, it keeps only the K-quants' units."""
    grid = stacks[0].scales[0].grid
    assert isinstance(grid, BlockGrid)
    factors = [stack.factor for stack in stacks]
    H, U, stiffness = (batched([getattr(factor, name) for factor in factors]) for name in ("H", "U", "stiffness"))
    sweep = _Sweep(grid, H, U, stiffness, effort)
    W = batched([side_by_side(stack.weights)[stack.factor.order] for stack in stacks])
    orders = [factor.order[:: grid.width] // grid.width for factor in factors]
    found, units = W.new_empty(2, len(W), len(orders[0]), W.shape[2]), None
    if grid.multiples:
        by_stack = [torch.cat([x.units for x in stack.scales if x.units is not None], 1).mT for stack in stacks]
        units = torch.stack([each[:, order] for each, order in zip(by_stack, orders, strict=True)], 1)

    def round_rows(rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        rounded, found[..., rows] = sweep.run(targets[None], None if units is None else units[..., rows])
        return rounded[0]

    if any(stacks[0].fishers):
        Q = torch.empty_like(W)
        in_stages(
            W[0], Q[0], [len(weight) for weight in stacks[0].weights], stacks[0].fishers, round_rows, effort.stages
        )
    else:
        Q, found = sweep.run(W, units)
    del W
    results = []
    for stack, rounded, chosen, order in zip(stacks, Q, found.unbind(1), orders, strict=True):
        parts = chosen[:, order.argsort(), None].split([len(weight) for weight in stack.weights], -1)
        scales = [
            replace(as_scales(grid, x, None), units=old.units) for x, old in zip(parts, stack.scales, strict=True)
        ]
        results.append(list(zip(unstacked(rounded, stack), scales, strict=True)))
    return results


@dataclass(frozen=True)
class _Sweep:
    grid: BlockGrid
    H: torch.Tensor
    U: torch.Tensor
    stiffness: torch.Tensor
    effort: EffortLevel

    def run(self, W: torch.Tensor, units: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the rounded weights, and their scales and offsets as (2, batch, blocks, rows). `W` is used up."""
        (count, length, rows), width = W.shape, self.grid.width
        found = W.new_empty(2, count, length // width, rows)
        tiles = (torch.arange(length, device=W.device) // width).repeat(count, 1)
        columns = Columns(self.grid, found[0], None, tiles, None, W.clone())  # These values lack their offsets.
        for start in range(0, length, WIDE_BLOCK):
            self._round_blocks_(columns, slice(start, min(start + WIDE_BLOCK, length)), found, units)
        W.sub_(columns.rounded).view(count, -1, width, rows).sub_(found[1, :, :, None])
        for _ in range(self.effort.descent_passes):
            descend_(W, self.H, columns)
        columns.rounded.view(count, -1, width, rows).add_(found[1, :, :, None])
        return columns.rounded, found

    def _round_blocks_(self, columns: Columns, span: slice, found: torch.Tensor, units: torch.Tensor | None) -> None:
        grid, U, Q = self.grid, self.U, columns.rounded
        errors = Q[:, span].clone(memory_format=torch.contiguous_format)
        for start in range(0, errors.shape[1], grid.width):
            own = slice(span.start + start, span.start + start + grid.width)
            block, targets = own.start // grid.width, errors[:, start : start + grid.width]
            tried = candidates(targets, grid, self.effort.block_candidates)
            tried = storable(tried, grid, None if units is None else units[:, :, block, None])
            found[:, :, block, None] = chosen = best_of(
                tried, targets, U[:, own, own], self.stiffness[:, own, None], grid
            )
            round_wide_block_(targets.sub_(chosen[1]), U[:, own, own], columns.part(own), revisit=False)
            subtract_product_(errors[:, start + grid.width :], U[:, own, own.stop : span.stop].mT, targets)
        subtract_product_(Q[:, span.stop :], U[:, span, span.stop :].mT, errors)
