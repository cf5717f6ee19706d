"""AutoRound: tune how weights round, and the ranges of their groups, by the signs of the block's gradients.

Cheng et al., "Optimize Weight Rounding via Signed Gradient Descent" (2023), arXiv:2309.05516.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from workbench.algorithms.base import BlockLoss, BlockTuner, Cost, LayerState
from workbench.errors import Notice
from workbench.methods.grid import Grid, Scales, untiled
from workbench.methods.scales import global_scale, spanning_scale, storable_scale
from workbench.recipe.modifiers import AutoRoundModifier
from workbench.recipe.schemes import Scheme

_LEAST_RANGE = 0.05


class AutoRound(BlockTuner[AutoRoundModifier]):
    @property
    def cost(self) -> Cost:
        return Cost(tuning_samples=self.modifier.iters * self.modifier.batch_size)

    def notices(self, scheme: Scheme) -> Iterator[Notice]:
        if scheme.weights and "mse" in (observer := scheme.weights.observer or ""):
            yield Notice("warning", f"AutoRound tunes the ranges itself, so the observer {observer} is not used.")
        if scheme.input_activations:
            yield Notice("note", "AutoRound tunes the weights with the activations left unrounded.")

    def tune(self, layers: Sequence[LayerState], block_loss: Callable[[int], BlockLoss]) -> list[LayerState]:
        tunables = [Tunable(x.weight, x.grid, x.zeros(), x.largest) for x in layers if x.grid]
        results = autoround(tunables, block_loss(self.modifier.batch_size), self.modifier.iters, self.modifier.lr)
        return [
            replace(layer, weight=weight.contiguous(), scales=scales)
            for layer, (weight, scales) in zip(layers, results, strict=True)
        ]


class Tunable:
    """An fp32 matrix with an offset for each weight, and a multiple for each end of each group's range."""

    def __init__(
        self, weight: torch.Tensor, grid: Grid, zeros: torch.Tensor | None, largest: torch.Tensor | None
    ) -> None:
        self._shape, self._grid, self._zeros, self._tiles = weight.shape, grid, zeros, grid.tiles(weight)
        self._shared = None if largest is None else global_scale(largest, grid)
        low, high = self._tiles.amin((1, 3), keepdim=True), self._tiles.amax((1, 3), keepdim=True)
        self._ends = torch.stack([low.clamp(max=0), high.clamp(min=0)])
        self.settings = (torch.zeros_like(self._tiles), torch.ones_like(self._ends))

    def rounded(self) -> tuple[torch.Tensor, Scales]:
        """Returns the rounded weights and their scales. Gradients pass each rounding straight through."""
        grid, (offsets, multiples) = self._grid, self.settings
        low, high = self._ends * multiples
        exact = spanning_scale(low, high, grid)
        scale, zero_point = storable_scale(low.detach(), high.detach(), grid, self._shared)
        step = _straight_through(exact, scale if self._shared is None else scale / self._shared)
        point = torch.zeros_like(step) if grid.symmetric else _straight_through(grid.low - low / step, zero_point)
        codes = (self._tiles / step + offsets).clamp(grid.low - point, grid.high - point)
        values = _straight_through(codes, grid.snap_(codes.detach().clone())) * step
        matrix = untiled(values, self._shape)
        scales = Scales(grid, scale[:, 0, :, 0], None if grid.symmetric else zero_point[:, 0, :, 0], self._shared)
        return matrix if self._zeros is None else matrix.masked_fill(self._zeros, 0.0), scales

    def descend(self, gradient: torch.Tensor, rate: float) -> None:
        with torch.enable_grad():
            self.settings = tuple(setting.requires_grad_() for setting in self.settings)  # type: ignore[assignment]
            slopes = torch.autograd.grad(self.rounded()[0], self.settings, gradient)
        offsets, multiples = (
            setting.detach() - rate * slope.nan_to_num().sign()
            for setting, slope in zip(self.settings, slopes, strict=True)
        )
        self.settings = (offsets.clamp_(-0.5, 0.5), multiples.clamp_(_LEAST_RANGE, 1.0))


def autoround(
    layers: Sequence[Tunable], block_loss: BlockLoss, iterations: int, rate: float | None
) -> list[tuple[torch.Tensor, Scales]]:
    """The rounding that had the least loss. The rate starts at 1 / iterations unless given, and falls to zero."""
    best, least = [layer.settings for layer in layers], None
    for iteration in range(iterations):
        loss, gradients = block_loss([layer.rounded()[0] for layer in layers])
        least = torch.full_like(loss, torch.inf) if least is None else least
        is_better, least = loss < least, torch.fmin(loss, least)
        for number, (layer, gradient) in enumerate(zip(layers, gradients, strict=True)):
            now, kept = layer.settings, best[number]
            best[number] = (torch.where(is_better, now[0], kept[0]), torch.where(is_better, now[1], kept[1]))
            layer.descend(gradient, (rate or 1 / iterations) * (1 - iteration / iterations))
    for layer, settings in zip(layers, best, strict=True):
        layer.settings = (settings[0].detach(), settings[1].detach())
    return [layer.rounded() for layer in layers]


def _straight_through(exact: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    return rounded + (exact - exact.detach())
