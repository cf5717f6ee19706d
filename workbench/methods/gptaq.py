"""Aiming a layer at what the original model has in its place, so that it makes up for the layers before it.

As in Li et al., "GPTAQ" (2025), arXiv:2504.02692, and Zhang et al., "Qronos" (2025), arXiv:2505.11695.
"""

import torch

from workbench.methods.hessian import rough_products

_RIDGE, _RIDGE_BY_INPUT, _SHARE = 0.01, 0.2, 0.5
"""These hold the weights near the original ones, or the fit would serve the calibration text alone."""


class Residual:
    """The sum over tokens of a layer's inputs times how far something lies from the original model's.

    That is the sum which the layer's outputs are added to, if there is one, and otherwise the inputs themselves.
    """

    def __init__(self, inputs: int, outputs: int | None, device: torch.device) -> None:
        """`outputs` is None for the drift of the inputs."""
        self.of_outputs = outputs is not None
        self.products = torch.zeros(inputs, outputs or inputs, device=device)

    def add(self, inputs: torch.Tensor, gap: torch.Tensor) -> None:
        """Both are matrices with a row for each token."""
        with rough_products(inputs.device, inputs.dtype):
            self.products.addmm_(inputs.float().T, gap)


def ridge_factor(hessian: torch.Tensor) -> torch.Tensor:
    H, diagonal = hessian.clone(), hessian.diagonal()
    H.diagonal().add_(_RIDGE * diagonal.mean() + _RIDGE_BY_INPUT * diagonal)
    return torch.linalg.cholesky_ex(H)[0]


def aimed(weight: torch.Tensor, drift: Residual, lower: torch.Tensor) -> torch.Tensor:
    """Weights that close some of the gap, by ridge regression. `lower` is `ridge_factor` of the inputs' Hessian."""
    gap = drift.products if drift.of_outputs else drift.products @ weight.T
    # These two solves are cholesky_solve, which MPS lacks in torch 2.11.
    change = torch.linalg.solve_triangular(
        lower.T, torch.linalg.solve_triangular(lower, gap, upper=False), upper=True
    ).T
    return weight + torch.where(change.isfinite().all(), _SHARE * change, 0.0)
