"""Factors by which a producer's output channels are divided and its consumers' inputs multiplied.

`channels` maps each input of the consumers to the producer's channel, and results have one factor per such input.
"""

from collections.abc import Sequence

import torch

from workbench.methods.grid import Grid, round_to_grid, untiled
from workbench.methods.hessian import InputStatistics
from workbench.methods.scales import find_scales

_LIMIT = 1e4
"""No factor strays further from 1, so that smoothed weights stay within the range of fp16."""


def smoothquant(
    inputs: InputStatistics, weights: Sequence[torch.Tensor], channels: torch.Tensor, strength: float
) -> torch.Tensor:
    """Xiao et al., "SmoothQuant" (2022), arXiv:2211.10438."""
    columns = torch.stack([weight.abs().amax(0).float() for weight in weights]).amax(0)
    return _usable(
        _pooled(inputs.peak, channels, "amax") ** strength / _pooled(columns, channels, "amax") ** (1 - strength)
    )


def logarithmic_equalization(inputs: InputStatistics, channels: torch.Tensor) -> torch.Tensor:
    """Li et al., "FPTQ" (2023), arXiv:2308.15987."""
    peak = _pooled(inputs.peak, channels, "amax")
    return _usable(peak / torch.log2(2 + peak))


def awq(
    inputs: InputStatistics,
    layers: Sequence[tuple[torch.Tensor, Grid]],
    channels: torch.Tensor,
    strengths: int,
    with_weights: Sequence[bool],
) -> torch.Tensor:
    """The factors under which rounding changes the layers' outputs least. Lin et al. (2023), arXiv:2306.00978.

    The Hessian gives that change exactly, so no candidate costs a forward pass.
    """
    activity = _pooled(inputs.mean_magnitude, channels, "mean").clamp(min=1e-4)
    size = _pooled(torch.cat([_relative_sizes(*layer) for layer in layers]).mean(0), channels, "mean") + 1e-4
    candidates = [torch.ones_like(activity)]
    for duo in with_weights:
        for ratio in (index / strengths for index in range(0 if duo else 1, strengths)):
            factors = activity**ratio / (size ** (1 - ratio) if duo else 1.0)
            candidates.append(_usable(factors / (factors.max() * factors.min()).sqrt()))

    def loss(factors: torch.Tensor) -> torch.Tensor:
        total = factors.new_zeros(())
        for weight, grid in layers:
            scaled = weight * factors
            change = round_to_grid(scaled, find_scales(scaled, grid)).div_(factors).sub_(weight)
            total += (change @ inputs.hessian).mul_(change).sum()
        return total

    return candidates[int(torch.stack([loss(factors) for factors in candidates]).nan_to_num(torch.inf).argmin())]


def _relative_sizes(weight: torch.Tensor, grid: Grid) -> torch.Tensor:
    tiles = grid.tiles(weight.abs())
    relative = tiles / tiles.amax((1, 3), keepdim=True).clamp(min=1e-12)
    return untiled(relative, weight.shape)


def _pooled(values: torch.Tensor, channels: torch.Tensor, how: str) -> torch.Tensor:
    """Inputs that are fed by one channel must get one factor, so they get one value."""
    pooled = values.new_zeros(int(channels.max()) + 1).scatter_reduce_(0, channels, values, how, include_self=False)
    return pooled[channels]


def _usable(factors: torch.Tensor) -> torch.Tensor:
    """A dead input, or a column of zeros, is left as it is."""
    return torch.where(factors.isfinite() & (factors > 0), factors, 1.0).clamp(1 / _LIMIT, _LIMIT)
