"""Least-squares fits of a layer's weights, and choosing the inputs that it can best do without.

An input's cost is what the model loses without it, times the share of it that a refit cannot rebuild from the others,
as in Optimal Brain Surgeon (Hassibi and Stork, 1992).
"""

import math

import torch

_DAMPENING = 0.1
_ROUNDS, _POOL = 16, 3
"""Columns leave in so many rounds. Each looks closely at this many times as many as it removes."""
_SHARE_OF_SIZE = 0.1
"""Gradients on a few tokens miss a rare neuron, so its size counts for this much beside them."""


def refit(
    weight: torch.Tensor,
    gram: torch.Tensor,
    products: torch.Tensor | None,
    tokens: int,
    keep: int | None = None,
    losses: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the `keep` columns whose loss costs least after a refit, in order, and their refitted weights.

    `gram` is XᵀX over so many `tokens`, and is overwritten. `products` is DᵀX, for outputs D that the layer should add
    to its own. The fewer tokens there are, the nearer the weights stay to what they were. `losses` are in proportion
    to the KL without each column alone.
    """
    columns, activity, weight = len(gram), gram.diagonal(), weight.float()
    typical = float(activity.clamp(max=activity.quantile(0.99)).mean())
    if not 0 < typical < math.inf or not bool(activity.isfinite().all()):
        gram.zero_()
        products, typical = None, 1.0
    # A neuron that these tokens leave silent may well fire on other text, so every one counts as somewhat active.
    activity += typical * (_DAMPENING + 2 * columns / (tokens + columns))
    costs, scale = activity * weight.square().sum(0), activity.sqrt()
    if losses is not None and bool(losses.isfinite().all()) and losses.median() > 0 and costs.median() > 0:
        costs = losses / losses.median() + _SHARE_OF_SIZE * costs / costs.median()
    gram.div_(scale).div_(scale[:, None])

    kept = torch.arange(columns, device=gram.device) if keep is None else _dearest(gram, costs, keep)
    wanted = (weight * scale) @ gram[:, kept] + (0 if products is None else (products / scale)[:, kept])
    return kept, torch.cholesky_solve(wanted.T, torch.linalg.cholesky(gram[kept][:, kept])).T / scale[kept]


def _dearest(correlations: torch.Tensor, costs: torch.Tensor, keep: int) -> torch.Tensor:
    """One over the diagonal of their inverse is the share of each column that the others do not explain."""
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(correlations))
    is_kept, to_remove = torch.ones_like(costs, dtype=torch.bool), len(costs) - keep
    step = math.ceil(to_remove / _ROUNDS)
    while to_remove:
        count, now = min(step, to_remove), (costs / inverse.diagonal()).masked_fill_(~is_kept, math.inf)
        pool = now.topk(min(_POOL * count, int(is_kept.sum())), largest=False).indices
        gone = pool[_cheapest_in_turn(costs[pool], inverse[pool][:, pool], count)]
        inverse.addmm_(inverse[:, gone], torch.linalg.solve(inverse[gone][:, gone], inverse[gone]), alpha=-1)
        is_kept[gone] = False
        to_remove -= count
    return is_kept.nonzero()[:, 0]


def _cheapest_in_turn(costs: torch.Tensor, inverse: torch.Tensor, count: int) -> torch.Tensor:
    """Two neurons that do the same are each cheap until the other has gone, so they leave one by one."""
    is_left, chosen = torch.ones_like(costs, dtype=torch.bool), []
    for _ in range(count):
        chosen.append(column := int((costs / inverse.diagonal()).masked_fill_(~is_left, math.inf).argmin()))
        is_left[column] = False
        inverse.addr_(inverse[:, column].clone(), inverse[column] / inverse[column, column], alpha=-1)
    return torch.tensor(chosen, device=costs.device)
