"""Choosing a mask and the remaining weights together, by the alternating direction method of multipliers.

The penalty grows until the mask stands still, as in Meng et al., "ALPS" (2024), arXiv:2406.07831.
"""

from dataclasses import dataclass

import torch

from workbench.methods import coupling as couplings
from workbench.methods.products import rough_products
from workbench.methods.pruning import Amount, lowest

_MASK_STEPS, _WEIGHT_STEPS = 20, 4
_FIRST_PENALTY, _LAST_PENALTY, _WEIGHT_PENALTY = 0.1, 2.0, 0.3
_OVERSHOOT = 1.5


@dataclass(frozen=True)
class Spectrum:
    """A dampened matrix as S V diag(values) Vᵀ S, where S holds the roots of its diagonal."""

    sizes: torch.Tensor
    values: torch.Tensor
    V: torch.Tensor

    @classmethod
    def of(cls, matrix: torch.Tensor, dampening: float, shrinkage: float) -> "Spectrum":
        M = matrix / matrix.diagonal().mean()
        M.diagonal().mul_(1 + shrinkage).add_(max(dampening, 1e-6))
        sizes = M.diagonal().sqrt()
        values, V = torch.linalg.eigh(M.div_(sizes).div_(sizes[:, None]))
        return cls(sizes, values.clamp_(min=0), V)


def admm(
    weight: torch.Tensor,
    inputs: Spectrum,
    coupling: couplings.Coupling | None,
    amount: Amount,
    zeros: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The pruned weights and their mask, which holds `zeros`."""
    outputs = [Spectrum.of(G, couplings.DAMPENING, couplings.SHRINKAGE) for G in coupling or ()]
    sizes, curvature = inputs.sizes, inputs.values
    if coupling:
        # Each square is scaled to a mean of 1, but a mask for the whole layer compares them.
        rows = torch.cat([x.sizes * G.diagonal().mean().sqrt() for x, G in zip(outputs, coupling, strict=True)])
        sizes, curvature = (
            (rows / rows.mean())[:, None] * sizes,
            torch.cat([x.values for x in outputs])[:, None] * curvature,
        )

    def turned(matrix: torch.Tensor, back: bool) -> torch.Tensor:
        matrix = matrix @ (inputs.V.T if back else inputs.V)
        if not outputs:
            return matrix
        parts = matrix.split([len(x.V) for x in outputs])
        return torch.cat([(x.V if back else x.V.T) @ part for x, part in zip(outputs, parts, strict=True)])

    X = weight * sizes
    mask = lowest(X.abs().masked_fill_(zeros, -1.0), amount, X.numel()) | zeros
    Z, dual = X.clone(), torch.zeros_like(X)
    for step in range(_MASK_STEPS + _WEIGHT_STEPS):
        penalty = _WEIGHT_PENALTY
        if step < _MASK_STEPS:
            penalty = _FIRST_PENALTY * (_LAST_PENALTY / _FIRST_PENALTY) ** (step / (_MASK_STEPS - 1))
        with rough_products(X.device):
            free = turned(turned((Z - X).mul_(penalty).sub_(dual), False).div_(curvature + penalty), True).add_(X)
        free = Z.lerp_(free, _OVERSHOOT).add_(dual, alpha=1 / penalty)
        if step < _MASK_STEPS:
            mask = lowest(free.abs().masked_fill_(zeros, -1.0), amount, X.numel()) | zeros
        dual = (free * mask).mul_(penalty)
        Z = free.masked_fill_(mask, 0.0)
    return Z.div_(sizes), mask
