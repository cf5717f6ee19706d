"""SmoothQuant, two kinds of equalization and AWQ: the factors by which a module's outputs are scaled down.

`channels` maps each input of the consumers to the producer's channel, and results have one factor for each such input.
`engine.smoothing` applies the factors.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import normalize

from workbench.algorithms.base import Consumers, M, Needs, Smoother
from workbench.methods.grid import Grid, round_to_grid, untiled
from workbench.methods.hessian import InputStatistics, Statistic
from workbench.methods.scales import find_scales
from workbench.recipe.modifiers import AWQModifier, GPTQModifier, LogarithmicEqualizationModifier, SmoothQuantModifier

_LIMIT = 1e4
"""No factor strays further from 1, so that smoothed weights stay within the range of fp16."""
_BY_ACTIVITY, _BY_SIZE, _EQUALIZING_LIMIT = 0.1, 0.7, 8.0


class Magnitudes(Statistic):
    """The sum of each input channel's magnitudes."""

    def add(self, inputs: torch.Tensor) -> None:
        self.values += inputs.abs().sum(0, dtype=torch.float32)

    def divide_channels(self, factors: torch.Tensor) -> None:
        self.values /= factors


class Peaks(Magnitudes):
    """The largest of each input channel's magnitudes."""

    def add(self, inputs: torch.Tensor) -> None:
        self.values = torch.maximum(self.values, inputs.abs().amax(0).float())

    def pool(self, all_reduce_: Callable[[torch.Tensor], None], all_gather: Callable[[Any], list[Any]]) -> None:
        self.values.copy_(torch.stack(all_gather(self.values.cpu())).amax(0))


class _ByPeaks(Smoother[M]):
    @property
    def needs(self) -> Needs:
        return Needs(statistics=(Peaks,))


class SmoothQuant(_ByPeaks[SmoothQuantModifier]):
    """Xiao et al., "SmoothQuant" (2022), arXiv:2211.10438."""

    def factors(self, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor) -> torch.Tensor:
        columns = torch.stack([weight.abs().amax(0) for weight, _ in consumers]).amax(0)
        activations, weights = _pooled(inputs[Peaks], channels, "amax"), _pooled(columns, channels, "amax")
        strength = self.modifier.smoothing_strength
        return _usable(activations**strength / weights ** (1 - strength))


class LogarithmicEqualization(_ByPeaks[LogarithmicEqualizationModifier]):
    """Li et al., "FPTQ" (2023), arXiv:2308.15987."""

    def factors(self, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor) -> torch.Tensor:
        peaks = _pooled(inputs[Peaks], channels, "amax")
        return _usable(peaks / torch.log2(2 + peaks))


class WeightEqualization(Smoother[GPTQModifier]):
    """Evens out the weights' columns, whose largest would otherwise set the steps of all that share their scales.

    Columns that meet large inputs are left somewhat larger, and so get finer steps. It is for GPTQ, which makes up for
    most of the errors that AWQ's stronger factors guard against. After Nagel et al. (2019), arXiv:1906.04721.
    """

    is_implied = True

    @property
    def method(self) -> str:
        return "equalization"

    @property
    def needs(self) -> Needs:
        return Needs(every_token=False)

    def factors(self, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor) -> torch.Tensor:
        # The largest weights of a group decide its step, so a column's fourth powers say more than its squares.
        sums = (normalize(weight, dim=1).square_().square_().sum(0) for weight, _ in consumers)
        sizes = _pooled(torch.stack(list(sums)).sum(0), channels, "mean") ** 0.25
        activity = _pooled(inputs.hessian.diagonal(), channels, "mean")
        factors = _usable((activity / activity.mean() + 0.01) ** _BY_ACTIVITY / sizes**_BY_SIZE)
        return (factors / factors.sort().values[len(factors) // 2]).clamp(1 / _EQUALIZING_LIMIT, _EQUALIZING_LIMIT)


class AWQ(Smoother[AWQModifier]):
    """The factors under which rounding changes the layers' outputs least. Lin et al. (2023), arXiv:2306.00978.

    The Hessian gives that change exactly, so no candidate costs a forward pass.
    """

    needs_grid = True

    @property
    def needs(self) -> Needs:
        return Needs(statistics=(Magnitudes,))

    def factors(self, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor) -> torch.Tensor:
        layers = [(weight, grid) for weight, grid in consumers if grid]
        activity = _pooled(inputs[Magnitudes] / max(inputs.tokens, 1), channels, "mean").clamp(min=1e-4)
        size = _pooled(torch.cat([_relative_sizes(*layer) for layer in layers]).mean(0), channels, "mean") + 1e-4

        def loss(factors: torch.Tensor) -> torch.Tensor:
            total = factors.new_zeros(())
            for weight, grid in layers:
                scaled = weight * factors
                change = round_to_grid(scaled, find_scales(scaled, grid)).div_(factors).sub_(weight)
                total += (change @ inputs.hessian).mul_(change).sum()
            return total

        candidates = list(self._candidates(activity, size))
        losses = torch.stack([loss(factors) for factors in candidates])
        return candidates[int(losses.nan_to_num(torch.inf).argmin())]

    def _candidates(self, activity: torch.Tensor, size: torch.Tensor) -> Iterator[torch.Tensor]:
        yield torch.ones_like(activity)
        duo_scaling, count = self.modifier.duo_scaling, self.modifier.n_grid
        for uses_weights in (True, False) if duo_scaling == "both" else (duo_scaling,):
            for index in range(0 if uses_weights else 1, count):
                strength = index / count
                factors = activity**strength / (size ** (1 - strength) if uses_weights else 1.0)
                yield _usable(factors / (factors.max() * factors.min()).sqrt())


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
