"""Asymmetric calibration: fit a layer to the original model's activations, to make up for the layers before it.

As in Li et al., "GPTAQ" (2025), arXiv:2504.02692, and Zhang et al., "Qronos" (2025), arXiv:2505.11695. It is no step of
a recipe, but runs before the algorithms that declare `Needs.teacher`.
"""

from dataclasses import replace

import torch

from workbench.algorithms.base import LayerState
from workbench.methods.effort import EFFORT_LEVELS
from workbench.methods.gptq import activation_order
from workbench.methods.hessian import PRUNING_SHRINKAGE, Factor, add_product_, as_factor, factorise, rough_products
from workbench.methods.pruning import refitted

_REFIT_DAMPENING = 0.01
_RIDGE, _RIDGE_BY_INPUT, _SHARE = 0.01, 0.2, 0.5
"""These hold the weights near the original ones, or the fit would serve the calibration text alone."""


class Residual:
    """The sum over tokens of a layer's inputs times the gap between the original model's activations and ours.

    The gap is taken in the residual stream if the layer's outputs are added to it, and otherwise at the layer's inputs.
    """

    def __init__(self, inputs: int, outputs: int | None, device: torch.device) -> None:
        """`outputs` is None where the inputs are compared."""
        self.of_outputs = outputs is not None
        self.products = torch.zeros(inputs, outputs or inputs, device=device)

    def add(self, inputs: torch.Tensor, gap: torch.Tensor) -> None:
        """Both are matrices with a row for each token."""
        factor = as_factor(inputs, may_round=True) if inputs.is_cpu else inputs.float()
        with rough_products(inputs.device, inputs.dtype):
            add_product_(self.products, factor.T, gap.to(factor.dtype))


def ridge_factor(hessian: torch.Tensor) -> torch.Tensor:
    H, diagonal = hessian.clone(), hessian.diagonal()
    H.diagonal().add_(_RIDGE * diagonal.mean() + _RIDGE_BY_INPUT * diagonal)
    return torch.linalg.cholesky_ex(H)[0]


def corrected(weight: torch.Tensor, residual: Residual, lower: torch.Tensor) -> torch.Tensor:
    """Weights that close some of the gap, by ridge regression. `lower` is `ridge_factor` of the inputs' Hessian."""
    gap = residual.products if residual.of_outputs else residual.products @ weight.T
    # These two solves are cholesky_solve, which MPS lacks in torch 2.11.
    change = torch.linalg.solve_triangular(
        lower.T, torch.linalg.solve_triangular(lower, gap, upper=False), upper=True
    ).T
    return weight + torch.where(change.isfinite().all(), _SHARE * change, 0.0)


def with_corrected_target(layer: LayerState, residual: Residual) -> LayerState:
    lower = layer.from_hessian("ridge", ridge_factor)
    if lower is None:
        return layer
    return replace(layer, target=corrected(layer.target(), residual, lower).clone, is_off_target=True)


def fitted_to_target(layer: LayerState) -> LayerState:
    """Returns the layer with the weights that are nearest to its target and keep its zeros."""
    layer, zeros = replace(layer, is_off_target=False), layer.zeros()
    if zeros is None:
        return replace(layer, weight=layer.target())
    factor = layer.from_hessian("refit", _refit_factor)
    if factor is None:
        return layer.falling_back("refit", "no refit")
    weight = refitted(layer.target(), factor, zeros, EFFORT_LEVELS["best"].refit_steps)
    return replace(layer, weight=weight, mask=zeros)


def _refit_factor(hessian: torch.Tensor) -> Factor | None:
    return factorise(hessian, _REFIT_DAMPENING, activation_order(hessian), PRUNING_SHRINKAGE)
