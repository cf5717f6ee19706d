"""Least-squares fits of a layer's weights, and choosing the inputs that it can best do without.

The choice is that of Optimal Brain Surgeon (Hassibi and Stork, 1992), for whole columns.
"""

import math

import torch

_DAMPENING = 0.1
_ROUNDS, _POOL = 16, 3
"""Columns leave in so many rounds. Each looks closely at this many times as many as it removes."""


def refit(
    weight: torch.Tensor, gram: torch.Tensor, products: torch.Tensor | None, tokens: int, keep: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the `keep` columns whose loss costs least after a refit, in order, and their refitted weights.

    `gram` is XᵀX over so many `tokens`, and is overwritten. `products` is DᵀX, for outputs D that the layer should add
    to its own. The fewer tokens there are, the nearer the weights stay to what they were.
    """
    columns, activity = len(gram), gram.diagonal()
    typical = float(activity.clamp(max=activity.quantile(0.99)).mean())
    if not 0 < typical < math.inf or not bool(activity.isfinite().all()):
        gram.zero_()
        products, typical = None, 1.0
    # A neuron that these tokens leave silent may well fire on other text, so every one counts as somewhat active.
    activity += typical * (_DAMPENING + 2 * columns / (tokens + columns))
    scale = activity.sqrt()
    gram.div_(scale).div_(scale[:, None])
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weight = weight.float() * scale
    if products is not None:
        weight += (products / scale) @ inverse

    is_kept = torch.ones(columns, dtype=torch.bool, device=weight.device)
    to_remove = columns - (columns if keep is None else keep)
    step = math.ceil(to_remove / _ROUNDS)
    while to_remove:
        costs = (weight.square().sum(0) / inverse.diagonal()).masked_fill_(~is_kept, math.inf)
        count = min(step, to_remove)
        pool = costs.topk(min(_POOL * count, int(is_kept.sum())), largest=False).indices
        gone = pool[_cheapest_in_turn(weight[:, pool], inverse[pool][:, pool], count)]
        shift = torch.linalg.solve(inverse[gone][:, gone], inverse[gone])
        weight.addmm_(weight[:, gone], shift, alpha=-1)
        inverse.addmm_(inverse[:, gone], shift, alpha=-1)
        is_kept[gone] = False
        to_remove -= count
    kept = is_kept.nonzero()[:, 0]
    return kept, weight[:, kept] / scale[kept]


def _cheapest_in_turn(weight: torch.Tensor, inverse: torch.Tensor, count: int) -> torch.Tensor:
    """Two neurons that do the same are each cheap until the other has gone, so they leave one by one."""
    is_left, chosen = torch.ones(len(inverse), dtype=torch.bool, device=weight.device), []
    for _ in range(count):
        costs = (weight.square().sum(0) / inverse.diagonal()).masked_fill_(~is_left, math.inf)
        chosen.append(column := int(costs.argmin()))
        is_left[column], shift = False, inverse[column] / inverse[column, column]
        weight.addr_(weight[:, column].clone(), shift, alpha=-1)
        inverse.addr_(inverse[:, column].clone(), shift, alpha=-1)
    return torch.tensor(chosen, device=weight.device)
