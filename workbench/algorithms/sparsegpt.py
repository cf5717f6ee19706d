"""SparseGPT: prune column by column, and let the remaining weights make up for each loss.

Frantar and Alistarh, "SparseGPT" (2023), arXiv:2301.00774. At best effort, `admm` takes its place.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from workbench.algorithms.admm import AdmmPruner
from workbench.algorithms.base import Cost, LayerState, Needs, Pruner
from workbench.algorithms.masks import masked
from workbench.methods.effort import EFFORT_LEVELS
from workbench.methods.hessian import PRUNING_SHRINKAGE, Factor, factorise
from workbench.methods.pruning import Amount, magnitude_mask, refit_
from workbench.recipe.modifiers import SparseGPTModifier


def pruner_for(modifier: SparseGPTModifier, step: int, amount: Amount) -> Pruner:
    return (AdmmPruner if EFFORT_LEVELS[modifier.effort].follows_original else SparseGPT)(modifier, step, amount)


class SparseGPT(Pruner[SparseGPTModifier]):
    @property
    def needs(self) -> Needs:
        return Needs(whole_layer=not self.amount.pattern)

    @property
    def cost(self) -> Cost:
        return Cost(hessian_products=7, weight_copies=6)

    def prune(self, layer: LayerState) -> LayerState:
        dampening, zeros = self.modifier.dampening_frac, self.pruned_already(layer)
        factor = layer.from_hessian(("sparsegpt", dampening, self.amount), self._factorise)
        if factor is None:
            return masked(
                layer.falling_back(self.method, "magnitude"), magnitude_mask(layer.weight, self.amount, zeros)
            )
        refit_steps = self.level.refit_steps
        weight, mask = sparsegpt(layer.weight, factor, self.amount, zeros, self.modifier.block_size, refit_steps)
        return masked(replace(layer.dampened(dampening, factor), weight=weight), mask)

    def _factorise(self, hessian: torch.Tensor) -> Factor | None:
        return factorise(hessian, self.modifier.dampening_frac, pruning_order(hessian, self.amount), PRUNING_SHRINKAGE)


def pruning_order(hessian: torch.Tensor, amount: Amount) -> torch.Tensor:
    """The order in which SparseGPT visits columns: the most active first, with each N:M group kept together."""
    if amount.pattern is None:
        return torch.arange(len(hessian), device=hessian.device)
    span = amount.pattern[1]
    groups = hessian.diagonal().view(-1, span).sum(1).argsort(descending=True, stable=True)
    return (groups[:, None] * span + torch.arange(span, device=hessian.device)).flatten()


def sparsegpt(
    weight: torch.Tensor, factor: Factor, amount: Amount, zeros: torch.Tensor, block: int, refit_steps: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the pruned weights and their mask. After the sweep, a refit lets earlier columns make up as well."""
    original = weight.T[factor.order].contiguous()
    W, mask = original.clone(), zeros.T[factor.order].contiguous()
    span = amount.pattern[1] if amount.pattern else block
    # Blocks add zeros in proportion to the weights that they have left, and together add exactly what is missing.
    left = torch.cat([mask.new_zeros(1, dtype=torch.long), (~mask).sum(1).cumsum(0)]).tolist()
    missing = max(round(amount.sparsity * W.numel()) - (W.numel() - left[-1]), 0)

    def prune(j: int, column: torch.Tensor) -> torch.Tensor:
        if j % span == 0:
            stop = min(j + span, len(W))
            costs = W[j:stop].square().mul_(factor.stiffness[j:stop, None])
            if amount.pattern:
                costs.masked_fill_(mask[j:stop], -1.0)
                mask[j:stop].scatter_(0, costs.topk(amount.pattern[0], dim=0, largest=False).indices, True)
            elif missing:
                count = missing * left[stop] // left[-1] - missing * left[j] // left[-1]
                chosen = costs.masked_fill_(mask[j:stop], torch.inf).view(-1).topk(count, largest=False, sorted=False)
                mask[j:stop].view(-1)[chosen.indices] = True
        return column.masked_fill(mask[j], 0.0)

    _sweep_(W, factor.U, prune, span * max(32 // span, 1))
    refit_(W, original, factor.H, mask, refit_steps)
    back = factor.order.argsort()
    return W[back].T.contiguous(), mask[back].T.contiguous()


def _sweep_(W: torch.Tensor, U: torch.Tensor, decide: Callable[[int, torch.Tensor], torch.Tensor], block: int) -> None:
    """Replace each column j by `decide(j, W[j])`, and let the later ones make up for the change.

    `W` is transposed. When `decide` is called, the columns from j to the end of its block are up to date.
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
