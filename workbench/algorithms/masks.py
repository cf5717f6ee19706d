"""Magnitude pruning and Wanda, which only choose a mask. At best effort the remaining weights are then refitted."""

import math
from abc import abstractmethod
from dataclasses import replace

import torch

from workbench.algorithms.base import Cost, LayerState, Needs, P, Pruner
from workbench.algorithms.gptaq import fitted_to_target
from workbench.methods.pruning import Amount, lowest, magnitude_mask
from workbench.recipe.modifiers import MagnitudePruningModifier, WandaPruningModifier


def masked(layer: LayerState, mask: torch.Tensor) -> LayerState:
    return replace(layer, weight=layer.weight.masked_fill_(mask, 0.0), mask=mask)


class MaskPruner(Pruner[P]):
    """The base of every method that only chooses which weights become zero."""

    reads_hessian = True

    @abstractmethod
    def mask(self, layer: LayerState, zeros: torch.Tensor) -> torch.Tensor:
        """True for each weight that becomes zero, which includes `zeros`."""

    @property
    def refits(self) -> bool:
        return self.level.follows_original

    @property
    def method(self) -> str:
        return f"{self.modifier.method}+refit" if self.refits else self.modifier.method

    @property
    def needs(self) -> Needs:
        return Needs(teacher=self.refits)

    @property
    def cost(self) -> Cost:
        return Cost(hessian_products=25, weight_copies=6) if self.refits else Cost()

    def prune(self, layer: LayerState) -> LayerState:
        zeros = self.pruned_already(layer)
        if layer.hessian is None and self.reads_hessian:
            layer = layer.falling_back(self.modifier.method, "magnitude")
            layer = masked(layer, magnitude_mask(layer.weight, self.amount, zeros))
        else:
            layer = masked(layer, self.mask(layer, zeros))
        return fitted_to_target(layer) if self.refits else layer


class Magnitude(MaskPruner[MagnitudePruningModifier]):
    reads_hessian = False

    @property
    def needs(self) -> Needs:
        return Needs(inputs=self.refits, teacher=self.refits, whole_layer=self.refits or not self.amount.pattern)

    def mask(self, layer: LayerState, zeros: torch.Tensor) -> torch.Tensor:
        return magnitude_mask(layer.weight, self.amount, zeros)


class Wanda(MaskPruner[WandaPruningModifier]):
    @property
    def needs(self) -> Needs:
        return Needs(teacher=self.refits, whole_layer=self.refits)

    def mask(self, layer: LayerState, zeros: torch.Tensor) -> torch.Tensor:
        assert layer.hessian is not None
        return wanda_mask(layer.weight, layer.hessian, self.amount, zeros)


def wanda_mask(weight: torch.Tensor, hessian: torch.Tensor, amount: Amount, zeros: torch.Tensor) -> torch.Tensor:
    """In each row, the least products of a weight's size and its input's. Sun et al. (2023), arXiv:2306.11695."""
    scores = weight.abs().mul_(hessian.diagonal().sqrt()).masked_fill_(zeros, -1.0)
    # Were every row's count rounded down, the layer would have fewer zeros than was asked for.
    span = scores.shape[1]
    return zeros | lowest(scores, replace(amount, sparsity=math.ceil(amount.sparsity * span - 1e-6) / span), span)
