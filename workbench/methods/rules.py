"""The function behind each modifier that treats one layer, or one pair, by itself. docs/contributing.md adds one.

Matrices are outputs by inputs, in fp32, and must not be changed. `hessian` sums the products of a layer's inputs.
"""

from collections.abc import Sequence
from functools import singledispatch

import torch

from workbench.methods import pruning, smoothing
from workbench.methods.grid import Grid, Scales
from workbench.methods.hessian import InputStatistics
from workbench.methods.pruning import Amount
from workbench.recipe.modifiers import (
    AWQModifier,
    LogarithmicEqualizationModifier,
    Modifier,
    SmoothQuantModifier,
    WandaPruningModifier,
)

Consumers = Sequence[tuple[torch.Tensor, Grid | None]]
"""The weights that read a producer's outputs, each with the grid that it will be put on."""


@singledispatch
def mask(
    modifier: Modifier, weight: torch.Tensor, hessian: torch.Tensor, amount: Amount, zeros: torch.Tensor
) -> torch.Tensor:
    """True for each weight that becomes zero, which includes `zeros`."""
    raise NotImplementedError(f"{type(modifier).__name__} has no function registered with mask.")


@singledispatch
def factors(modifier: Modifier, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor) -> torch.Tensor:
    """What to divide each of the consumers' inputs by. Inputs that share an entry of `channels` need one factor."""
    raise NotImplementedError(f"{type(modifier).__name__} has no function registered with factors.")


@singledispatch
def rounded(modifier: Modifier, weight: torch.Tensor, hessian: torch.Tensor, scales: Scales) -> torch.Tensor:
    """The weights on the grid of `scales`. The engine sets pruned ones back to zero."""
    raise NotImplementedError(f"{type(modifier).__name__} has no function registered with rounded.")


@mask.register
def _wanda(
    modifier: WandaPruningModifier, weight: torch.Tensor, hessian: torch.Tensor, amount: Amount, zeros: torch.Tensor
) -> torch.Tensor:
    return pruning.wanda_mask(weight, hessian, amount, zeros)


@factors.register
def _smoothquant(
    modifier: SmoothQuantModifier, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor
) -> torch.Tensor:
    return smoothing.smoothquant(inputs, [weight for weight, _ in consumers], channels, modifier.smoothing_strength)


@factors.register
def _logarithmic(
    modifier: LogarithmicEqualizationModifier, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor
) -> torch.Tensor:
    return smoothing.logarithmic_equalization(inputs, channels)


@factors.register
def _awq(modifier: AWQModifier, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor) -> torch.Tensor:
    with_weights = (True, False) if modifier.duo_scaling == "both" else (modifier.duo_scaling,)
    layers = [(weight, grid) for weight, grid in consumers if grid]
    return smoothing.awq(inputs, layers, channels, modifier.n_grid, with_weights)
