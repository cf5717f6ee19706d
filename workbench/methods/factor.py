"""The factor of a Hessian by which the column sweeps of GPTQ and SparseGPT make up for their errors.

Frantar et al., "GPTQ" (2022), arXiv:2210.17323.
"""

from dataclasses import dataclass

import torch

ROUNDING_SHRINKAGE, PRUNING_SHRINKAGE = 0.15, 0.05
"""How far the inputs' correlations are discounted. The mean of a Hessian's diagonal is set by a few huge inputs, so
dampening by that alone is too much for the quiet inputs and far too little for those few."""
_RETRIES = (0.01, 0.1, 1.0, 10.0)


@dataclass(frozen=True)
class Factor:
    """A dampened Hessian with its columns in sweep order."""

    order: torch.Tensor
    H: torch.Tensor
    U: torch.Tensor
    """Row j says how later columns make up for an error in column j: H⁻¹'s upper Cholesky factor, of unit diagonal."""
    stiffness: torch.Tensor
    """What a unit of squared error in each column costs once the later ones have made up for it."""
    dampening: float


def factorise(hessian: torch.Tensor, dampening: float, order: torch.Tensor, shrinkage: float = 0.0) -> Factor | None:
    """Each entry of the diagonal grows by `dampening` times their mean, and by `shrinkage` times itself.

    Tries more dampening as long as the Hessian will not factor; None if nothing helps.
    """
    H = hessian[order[:, None], order]
    H /= H.diagonal().mean()
    diagonal = torch.where(H.diagonal() == 0, 1.0, H.diagonal() * (1 + shrinkage))  # A dead input must factor too.
    for amount in (dampening, *(more for more in _RETRIES if more > dampening)):
        H.diagonal().copy_(diagonal + amount)
        # Factoring H backwards gives H = R Rᵀ with R upper, so R⁻¹ is the factor of H⁻¹, without forming H⁻¹.
        lower, failed = torch.linalg.cholesky_ex(H.flip(0, 1))
        R = lower.flip(0, 1)
        del lower
        if failed or not R.diagonal().isfinite().all():
            continue
        U, stiffness = torch.diag(R.diagonal()), R.diagonal().square()
        torch.linalg.solve_triangular(R, U, upper=True, left=False, out=U)
        del R
        if U.sum().isfinite():
            return Factor(order, H, U, stiffness, amount)
    return None
