"""Weights that an optimizer moves while their zeros stay zero and their values stay on a grid.

A module's own parameter always holds what would be saved, so the model needs no wrappers and no hooks.
"""

from dataclasses import dataclass, replace

import torch

from workbench.methods.grid import Scales, round_to_grid, untiled
from workbench.methods.pruning import Amount, lowest, magnitude_mask


@dataclass(frozen=True)
class Knob:
    """A tensor for the optimizer."""

    tensor: torch.Tensor
    size: float
    """Of the weights that it stands for: the root of their mean square."""
    is_relative: bool = False
    """Whether a change of it changes them by that share of themselves."""


class Trainable:
    """An fp32 parameter. `zeros` is outputs by inputs, which a `transposed` parameter is not."""

    scales: Scales | None = None

    def __init__(self, held: torch.Tensor, transposed: bool = False, zeros: torch.Tensor | None = None) -> None:
        self.held, self.zeros, self._transposed = held, zeros, transposed
        self.knobs = [Knob(held, float(held.detach().norm()) / max(held.numel(), 1) ** 0.5)]

    @property
    def values(self) -> torch.Tensor:
        """A view of the weights in effect, as outputs by inputs."""
        return self._turned(self.held.detach())

    def take_gradient(self) -> None:
        """From the parameter to the knobs."""
        if self.zeros is not None and self.held.grad is not None:
            self._turned(self.held.grad).masked_fill_(self.zeros, 0.0)

    def settle(self) -> None:
        """From the knobs to the parameter. Momentum can move a weight that has no gradient."""
        if self.zeros is not None:
            self._free().masked_fill_(self.zeros, 0.0)

    def prune(self, share: float, last: Amount) -> None:
        """Add the smallest weights to the zeros. On the way to a pattern, only those that the pattern would take."""
        weights = self._free()
        zeros = torch.zeros_like(weights, dtype=torch.bool) if self.zeros is None else self.zeros
        if last.pattern and share < last.sparsity:
            scores = weights.abs().masked_fill_(~magnitude_mask(weights, last, zeros), torch.inf)
            self.zeros = zeros | lowest(scores.masked_fill_(zeros, -1.0), Amount(share), scores.numel())
        else:
            self.zeros = magnitude_mask(weights, replace(last, sparsity=share), zeros)
        self.settle()

    def state(self) -> list[torch.Tensor | None]:
        return [self.zeros, *(knob.tensor.detach() for knob in self.knobs)]

    def load(self, state: list[torch.Tensor | None]) -> None:
        zeros, *values = state
        self.zeros = None if zeros is None else zeros.to(self.held.device, copy=True)
        for knob, saved in zip(self.knobs, values, strict=True):
            assert saved is not None
            knob.tensor.detach().copy_(saved)
        self.settle()

    def _free(self) -> torch.Tensor:
        return self.values

    def _turned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.T if self._transposed else tensor


class Rounded(Trainable):
    """Its codes are those nearest to unrounded weights, which get the gradient as if there were no rounding.

    Plain scales are trained too. They multiply the codes afterwards, so that a new scale does not change a code.
    """

    def __init__(
        self, held: torch.Tensor, transposed: bool, zeros: torch.Tensor | None, unrounded: torch.Tensor, scales: Scales
    ) -> None:
        super().__init__(held, transposed, zeros)
        size, self._first = self.knobs[0].size, scales
        self._unrounded, self._gains = unrounded.contiguous(), torch.zeros_like(scales.scale)
        self.knobs = [Knob(self._unrounded.requires_grad_(), size)]
        if scales.grid.scale_kind == "plain":
            self.knobs.append(Knob(self._gains.requires_grad_(), size, is_relative=True))
        self.settle()

    def take_gradient(self) -> None:
        super().take_gradient()
        if self.held.grad is None:
            return
        gradient, self.held.grad = self._turned(self.held.grad).contiguous(), None
        self._unrounded.grad = gradient
        if self._gains.requires_grad:
            self._gains.grad = self._first.grid.tiles(gradient * self.values).sum((1, 3))

    def settle(self) -> None:
        super().settle()
        first, grid, (rows, columns) = self._first, self._first.grid, self._unrounded.shape
        self.scales, rounded = first, round_to_grid(self._free(), first)
        if self._gains.requires_grad:
            scale = (first.scale * self._gains.detach().exp()).to(grid.scale_dtype).float()
            self.scales = replace(first, scale=torch.where(scale == 0, first.scale, scale))
            gains = (self.scales.scale / first.scale)[:, None, :, None]
            rounded = untiled(grid.tiles(rounded).mul_(gains), (rows, columns))
        self.values.copy_(rounded)

    def _free(self) -> torch.Tensor:
        return self._unrounded.detach()
