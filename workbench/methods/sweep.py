"""The error-compensating column sweep that GPTQ and SparseGPT share.

Frantar et al., "GPTQ" (2022), arXiv:2210.17323. `W` is transposed here, (columns, rows), so a column is contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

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


def factorise(hessian: torch.Tensor, dampening: float, order: torch.Tensor) -> Factor | None:
    """Tries more dampening as long as the Hessian will not factor; None if nothing helps."""
    H = hessian[order[:, None], order]
    H /= H.diagonal().mean()
    diagonal = H.diagonal().masked_fill(H.diagonal() == 0, 1.0)  # A dead input costs nothing, but must factor.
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


def sweep_(W: torch.Tensor, U: torch.Tensor, decide: Callable[[int, torch.Tensor], torch.Tensor], block: int) -> None:
    """Replace each column j by `decide(j, W[j])`, and let the later ones make up for the change.

    When `decide` is called, the columns from j to the end of its block are up to date.
    """
    for start in range(0, len(W), block):
        stop = min(start + block, len(W))
        errors = torch.empty_like(W[start:stop])
        for j, column, error in zip(range(start, stop), W[start:stop].unbind(), errors.unbind(), strict=True):
            decided = decide(j, column)
            torch.sub(column, decided, out=error)
            column.copy_(decided)
            W[j + 1 : stop].addr_(U[j, j + 1 : stop], error, alpha=-1)
        W[stop:].addmm_(U[start:stop, stop:].T, errors, alpha=-1)
