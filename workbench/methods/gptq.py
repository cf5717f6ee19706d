"""GPTQ with fixed scales, followed by coordinate descent.

Matrices are transposed here, and come in batches: (batch, columns, rows), with the columns in sweep order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from workbench.methods.fisher import OutputFisher, in_stages
from workbench.methods.grid import Scales
from workbench.methods.hessian import ROUNDING_LEVELLING, ROUNDING_SHRINKAGE, Factor, factorise
from workbench.methods.kernels.choice import BLOCK, round_wide_block_
from workbench.methods.kernels.columns import Columns, subtract_product_

WIDE_BLOCK = 4 * BLOCK
"""Products over fewer columns are bound by memory traffic."""


@dataclass(frozen=True)
class Stack:
    """(rows, columns) matrices that share an input and a grid, and are rounded as one."""

    weights: Sequence[torch.Tensor]
    scales: Sequence[Scales]
    zeros: Sequence[torch.Tensor | None]
    """The weights that must stay 0."""
    factor: Factor
    fishers: Sequence[OutputFisher | None] = ()


def activation_order(hessian: torch.Tensor) -> torch.Tensor:
    return hessian.diagonal().argsort(descending=True, stable=True)


def rounding_factor(hessian: torch.Tensor, dampening: float, by_activation: bool = True) -> Factor | None:
    order = activation_order(hessian) if by_activation else torch.arange(len(hessian), device=hessian.device)
    return rounding_factor_in(order, hessian, dampening)


def rounding_factor_in(order: torch.Tensor, hessian: torch.Tensor, dampening: float) -> Factor | None:
    return factorise(hessian, dampening, order, ROUNDING_SHRINKAGE, ROUNDING_LEVELLING)


def gptq(stacks: Sequence[Stack], descent_passes: int, stages: int = 1) -> list[list[torch.Tensor]]:
    """Round stacks of one shape and grid as a batch. Only a stack that is alone in it may have output Fishers."""
    H, U = batched([stack.factor.H for stack in stacks]), batched([stack.factor.U for stack in stacks])
    W = batched([side_by_side(stack.weights)[stack.factor.order] for stack in stacks])
    columns = _columns(stacks, torch.empty_like(W))
    heights = [len(weight) for weight in stacks[0].weights]

    def round_rows(rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        tensors = {name: getattr(columns, name) for name in ("steps", "zero_points", "zeros", "rounded")}
        some = replace(columns, **{name: x[..., rows] for name, x in tensors.items() if x is not None})
        _round_(targets[None], H, U, some, descent_passes)
        return some.rounded[0]

    if any(stacks[0].fishers):
        (stack,), Q = stacks, columns.rounded
        in_stages(W[0], Q[0], heights, stack.fishers, round_rows, stages)
    else:
        _round_(W, H, U, columns, descent_passes)
    del W
    return [unstacked(Q, stack) for Q, stack in zip(columns.rounded, stacks, strict=True)]


def unstacked(Q: torch.Tensor, stack: Stack) -> list[torch.Tensor]:
    """The stack's matrices, from their transposes side by side in sweep order."""
    return [part.T.contiguous() for part in Q[stack.factor.order.argsort()].split(list(map(len, stack.weights)), dim=1)]


def _round_(W: torch.Tensor, H: torch.Tensor, U: torch.Tensor, columns: Columns, descent_passes: int) -> None:
    """`W` is used up."""
    columns.rounded.copy_(W)
    _sweep_(U, columns)
    W.sub_(columns.rounded)
    for _ in range(descent_passes):
        descend_(W, H, columns)


def _sweep_(U: torch.Tensor, columns: Columns) -> None:
    """Round `columns.rounded` in place, and let the later columns make up for each error."""
    Q = columns.rounded
    for start in range(0, Q.shape[1], WIDE_BLOCK):
        span, later = slice(start, start + WIDE_BLOCK), slice(start + WIDE_BLOCK, None)
        errors = Q[:, span].clone(memory_format=torch.contiguous_format)
        round_wide_block_(errors, U[:, span, span], columns.part(span), revisit=False)
        subtract_product_(Q[:, later], U[:, span, later].mT, errors)


def descend_(residual: torch.Tensor, H: torch.Tensor, columns: Columns) -> None:
    """The sweep rounds each column before it knows how the later ones will round. Revisit each against all others."""
    diagonal = H.diagonal(dim1=1, dim2=2)
    for start in range(0, residual.shape[1], WIDE_BLOCK):
        span = slice(start, start + WIDE_BLOCK)
        part, pull = columns.part(span), H[:, span, span] / diagonal[:, None, span]
        moves = (H[:, span] @ residual).div_(diagonal[:, span, None]).add_(part.rounded)
        round_wide_block_(moves, pull, part, revisit=True)
        residual[:, span] -= moves


def _columns(stacks: Sequence[Stack], rounded: torch.Tensor) -> Columns:
    grid, steps, points, zeros = stacks[0].scales[0].grid, [], [], []
    has_zeros = any(mask is not None for stack in stacks for mask in stack.zeros)
    for stack in stacks:
        by_row = [found.by_row(len(weight)) for weight, found in zip(stack.weights, stack.scales, strict=True)]
        steps.append(side_by_side([step for step, _ in by_row]))
        if not grid.symmetric:
            points.append(side_by_side([point for _, point in by_row if point is not None]))
        if has_zeros:
            pairs = zip(stack.weights, stack.zeros, strict=True)
            masks = [torch.zeros_like(weight, dtype=torch.bool) if mask is None else mask for weight, mask in pairs]
            zeros.append(side_by_side(masks)[stack.factor.order])
    tiles = batched([stack.factor.order for stack in stacks]) // (grid.tile[1] or rounded.shape[1])
    zero_points = batched(points) if points else None
    return Columns(grid, batched(steps), zero_points, tiles, batched(zeros) if zeros else None, rounded)


def side_by_side(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([matrix.T for matrix in matrices], dim=1).contiguous()


def batched(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0].contiguous()[None] if len(tensors) == 1 else torch.stack(list(tensors))
