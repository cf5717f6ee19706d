"""Tuning how weights round, and the ranges of their tiles, by the signs of a loss's gradients.

Cheng et al., "Optimize Weight Rounding via Signed Gradient Descent" (2023), arXiv:2309.05516.
"""

from collections.abc import Callable, Sequence

import torch

from workbench.methods.grid import Grid, Scales, untiled
from workbench.methods.scales import global_scale, spanning_scale, storable_scale

Feedback = Callable[[list[torch.Tensor]], tuple[torch.Tensor, Sequence[torch.Tensor]]]
"""From the layers' rounded weights to the loss on some rows, and its gradient for each."""

_LEAST_RANGE = 0.05


class Tunable:
    """An fp32 matrix with an offset for each weight, and a multiple for each end of each tile's range."""

    def __init__(
        self, weight: torch.Tensor, grid: Grid, zeros: torch.Tensor | None, largest: torch.Tensor | None
    ) -> None:
        self._shape, self._grid, self._zeros, self._tiles = weight.shape, grid, zeros, grid.tiles(weight)
        self._shared = None if largest is None else global_scale(largest, grid)
        low, high = self._tiles.amin((1, 3), keepdim=True), self._tiles.amax((1, 3), keepdim=True)
        self._ends = torch.stack([low.clamp(max=0), high.clamp(min=0)])
        self.settings = (torch.zeros_like(self._tiles), torch.ones_like(self._ends))

    def rounded(self) -> tuple[torch.Tensor, Scales]:
        """Gradients pass through each rounding as if it were not there."""
        grid, (offsets, multiples) = self._grid, self.settings
        low, high = self._ends * multiples
        exact = spanning_scale(low, high, grid)
        scale, zero_point = storable_scale(low.detach(), high.detach(), grid, self._shared)
        step = _passing(exact, scale if self._shared is None else scale / self._shared)
        point = torch.zeros_like(step) if grid.symmetric else _passing(grid.low - low / step, zero_point)
        codes = (self._tiles / step + offsets).clamp(grid.low - point, grid.high - point)
        values = _passing(codes, grid.snap_(codes.detach().clone())) * step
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
    layers: Sequence[Tunable], feedback: Feedback, iterations: int, rate: float | None
) -> list[tuple[torch.Tensor, Scales]]:
    """The rounding that had the least loss. The rate starts at 1 / iterations unless given, and falls to zero."""
    best, least = [layer.settings for layer in layers], None
    for iteration in range(iterations):
        loss, gradients = feedback([layer.rounded()[0] for layer in layers])
        least = torch.full_like(loss, torch.inf) if least is None else least
        is_better, least = loss < least, torch.fmin(loss, least)
        for number, (layer, gradient) in enumerate(zip(layers, gradients, strict=True)):
            now, kept = layer.settings, best[number]
            best[number] = (torch.where(is_better, now[0], kept[0]), torch.where(is_better, now[1], kept[1]))
            layer.descend(gradient, (rate or 1 / iterations) * (1 - iteration / iterations))
    for layer, settings in zip(layers, best, strict=True):
        layer.settings = (settings[0].detach(), settings[1].detach())
    return [layer.rounded() for layer in layers]


def _passing(exact: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    return rounded + (exact - exact.detach())
