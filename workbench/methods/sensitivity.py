"""What rounding a layer to each of several grids would add to the model's KL, from a sample of its rows.

To second order that is the mean of <Δ, M>² / 2 for each token, where Δ is the change of the weights and M a gradient of
the surprise at tokens that the model draws itself. GPTQ leaves Δ = E U, in which the entries of E are its rounding
errors and nearly independent. So the KL is the sum of E² times the mean of (M Uᵀ)², entry by entry, which a few
gradients give with little noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from workbench.methods.effort import SPENDING
from workbench.methods.factor import Factor
from workbench.methods.gptq import Stack, gptq, rounding_factor
from workbench.methods.grid import Grid, Scales, round_to_grid
from workbench.methods.scales import find_scales, search_for
from workbench.recipe.schemes import SearchSettings

GRADIENTS = 16
"""How many are kept of each layer. Further batches are added to them, which leaves their mean squares right."""


@dataclass(frozen=True)
class Sample:
    rows: torch.Tensor
    stands_for: torch.Tensor
    """How many of the layer's rows each of these counts as."""
    gradients: torch.Tensor
    """(GRADIENTS, rows, columns)"""

    @classmethod
    def draw(cls, importance: torch.Tensor, count: int, columns: int) -> "Sample":
        """About `count` rows. Half the chances go by `importance`, which is only a guess, and half evenly."""
        shares = (importance.cpu().double() / float(importance.sum())).nan_to_num_(1 / len(importance))
        chances = (count / 2 * (shares + 1 / len(shares))).clamp_(max=1)
        if count >= len(shares):
            chances.fill_(1)
        # Evenly spaced along the rows in order of their chances, so that every kind of row has its share.
        order = chances.argsort(stable=True)
        passed = (chances[order].cumsum(0) + 0.5).floor()
        rows = order[passed.diff(prepend=passed.new_zeros(1)) > 0].sort().values
        gradients = torch.zeros(GRADIENTS, len(rows), columns, device=importance.device)
        return cls(rows.to(importance.device), (1 / chances[rows]).float().to(importance.device), gradients)

    def add(self, batch: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        """`gradients` are those at the outputs of the sampled rows."""
        self.gradients[batch % GRADIENTS].addmm_(gradients.flatten(0, -2).T.float(), inputs.flatten(0, -2).float())


def divergences(
    W: torch.Tensor, gradients: torch.Tensor, grids: Sequence[Grid], hessian: torch.Tensor | None, dampening: float
) -> list[torch.Tensor]:
    """For each grid, the KL that each row of `W` adds over all tokens. Without a Hessian it is rounded to nearest."""
    factor = None if hessian is None else rounding_factor(hessian, dampening)
    curvature = torch.zeros_like(W)
    for M in gradients:
        curvature += (M[:, factor.order] @ factor.U.T if factor else M).square()
    errors: dict[Grid, torch.Tensor] = {}
    for bits in dict.fromkeys(grid.bits for grid in grids):
        alike = [grid for grid in grids if grid.bits == bits]
        if factor and hessian is not None:
            found = _gptq_errors(W, alike, factor, hessian.diagonal() / hessian.diagonal().mean())
        else:
            found = [W - round_to_grid(W, find_scales(W, grid)) for grid in alike]
        errors |= {grid: E.square().mul_(curvature).sum(1) / 2 for grid, E in zip(alike, found, strict=True)}
    return [errors[grid] for grid in grids]


def _gptq_errors(
    W: torch.Tensor, grids: Sequence[Grid], factor: Factor, importance: torch.Tensor
) -> list[torch.Tensor]:
    """E for grids that differ only in their groups. They share one sweep, with each scale repeated as needed."""
    widths = [grid.tile[1] or W.shape[1] for grid in grids]
    finest, scales = replace(grids[0], tile=(1, math.gcd(*widths))), []
    for grid, width in zip(grids, widths, strict=True):
        search = search_for(None, SearchSettings(), grid, True, SPENDING["default"].scale_candidates)
        scale = find_scales(W, grid, search, importance).scale
        scales.append(Scales(finest, scale.repeat_interleave(width // math.gcd(*widths), 1)))
    zeros = W == 0
    stack = Stack([W] * len(grids), scales, [zeros if zeros.any() else None] * len(grids), factor)
    (rounded,) = gptq([stack], SPENDING["default"].descent_passes)
    changes = torch.cat([W - Q for Q in rounded])[:, factor.order]
    return list(torch.linalg.solve_triangular(factor.U, changes, upper=True, left=False).split(len(W)))
