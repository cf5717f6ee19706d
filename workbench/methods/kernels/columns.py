"""Rounding a few neighbouring columns one after the other, in plain torch."""

from dataclasses import dataclass

import torch

from workbench.methods.grid import Grid


@dataclass(frozen=True)
class Columns:
    """A batch of transposed matrices on one grid. All tensors are fp32 unless noted, with contiguous last axes."""

    grid: Grid
    steps: torch.Tensor
    """(batch, tiles, rows)"""
    zero_points: torch.Tensor | None
    """Like `steps`."""
    tiles: torch.Tensor
    """(batch, columns) int64: the line of `steps` that each column uses."""
    zeros: torch.Tensor | None
    """(batch, columns, rows) bool: the weights that stay zero."""
    rounded: torch.Tensor
    """(batch, columns, rows): the result."""

    def part(self, span: slice) -> "Columns":
        zeros = None if self.zeros is None else self.zeros[:, span]
        return Columns(self.grid, self.steps, self.zero_points, self.tiles[:, span], zeros, self.rounded[:, span])


def round_columns_(targets: torch.Tensor, pull: torch.Tensor, columns: Columns, revisit: bool) -> None:
    """Round each column k of `targets` into `columns.rounded`, and take `pull[k, j]` times a change from each later j.

    The change is what rounding took off the target; on a `revisit`, it is how far the rounded column has moved.
    It takes the target's place.
    """
    lines = columns.tiles[:, :, None].expand_as(targets)
    steps = columns.steps.gather(1, lines)
    points = None if columns.zero_points is None else columns.zero_points.gather(1, lines)
    for k in range(targets.shape[1]):
        target, before, step = targets[:, k], columns.rounded[:, k], steps[:, k]
        rounded = columns.grid.snap_(target / step, None if points is None else points[:, k]).mul_(step)
        if columns.zeros is not None:
            rounded.masked_fill_(columns.zeros[:, k], 0.0)
        target.copy_(rounded - before if revisit else target - rounded)
        before.copy_(rounded)
        targets[:, k + 1 :].addcmul_(pull[:, k, k + 1 :, None], target[:, None], value=-1)


def subtract_product_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if len(total) == 1:
        total[0].addmm_(left[0], right[0], alpha=-1)
    elif total.numel():
        total.baddbmm_(left, right, alpha=-1)
