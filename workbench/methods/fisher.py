"""How errors in a layer's outputs add up in the model's loss, and letting some outputs make up for others.

The loss is taken to be tr(G Δ H Δᵀ) for a change Δ of the weights, where G sums the products of the gradients at the
layer's outputs. Tseng et al., "Model-Preserving Adaptive Rounding" (2025), arXiv:2505.22988.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from workbench.methods.hessian import factorise

OutputFisher = Sequence[torch.Tensor]
"""The squares along the diagonal of G. Outputs in different squares count as independent."""

DAMPENING, SHRINKAGE = 0.1, 0.3
"""G comes from few tokens, so it is trusted less than H."""
WIDEST = 1024
_LEAST_WEIGHT, _WEIGHT_POWER = 0.2, 0.75
"""A few tokens have most of the gradient, and a Hessian of those alone would not hold for other text."""


def square_sizes(outputs: int) -> list[int]:
    count = -(-outputs // WIDEST)
    return [outputs * (number + 1) // count - outputs * number // count for number in range(count)]


def token_factors(squares: torch.Tensor) -> torch.Tensor:
    """What to multiply each token's inputs by, so that a Hessian counts the tokens by their effect on the loss.

    `squares` are those of the gradients' sizes, as (samples, tokens). Kim et al., "GuidedQuant" (2025),
    arXiv:2505.07004.
    """
    return _shares(squares).add_(_LEAST_WEIGHT).pow_(_WEIGHT_POWER / 2)


def evened(gradients: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    """With sizes that are nearer to each other, since H counts those already and G needs many directions."""
    return gradients * _shares(squares).add_(1e-3).pow_(-0.25).to(gradients.dtype)[..., None]


def _shares(squares: torch.Tensor) -> torch.Tensor:
    return (squares / squares.mean(-1, keepdim=True)).nan_to_num_(1.0, 1.0)


def rescaled(fisher: OutputFisher, factors: torch.Tensor) -> OutputFisher:
    """For the same layer once its outputs are multiplied by `factors`."""
    parts = factors.split([len(square) for square in fisher])
    return [square / part / part[:, None] for square, part in zip(fisher, parts, strict=True)]


def in_stages(
    W: torch.Tensor,
    Q: torch.Tensor,
    heights: Sequence[int],
    fishers: Sequence[OutputFisher | None],
    decide: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    stages: int,
) -> None:
    """Fill `Q` with `decide(rows, targets)`, a share of the rows at a time. Later rows make up for earlier ones.

    `W`, which is used up, and `Q` are transposed: matrices of `heights` rows stand side by side in them.
    """
    free, coupled = [torch.empty(0, dtype=torch.int64, device=W.device)], []
    for first, height, fisher in zip(accumulate(heights, initial=0), heights, fishers, strict=False):
        sizes = [len(square) for square in fisher] if fisher else [height]
        for number, rows in enumerate(torch.arange(first, first + height, device=W.device).split(sizes)):
            G = fisher[number] if fisher else None
            factor = None if G is None else factorise(G, DAMPENING, G.diagonal().argsort(descending=True), SHRINKAGE)
            if factor:
                coupled.append((rows[factor.order], factor.U))
            else:
                free.append(rows)

    # Picking rows is far quicker than picking columns, so each buffer holds the other's transpose for now.
    targets = Q.view(Q.shape[::-1]).copy_(W.T)
    by_row = W.view(W.shape[::-1])
    for stage in range(stages):
        spans = [slice(len(rows) * stage // stages, len(rows) * (stage + 1) // stages) for rows, _ in coupled]
        due = torch.cat([*free, *(rows[span] for (rows, _), span in zip(coupled, spans, strict=True))])
        free = [due[:0]]
        if len(due):
            by_row[due] = decide(due, targets[due].T.contiguous()).T
        for (rows, U), span in zip(coupled, spans, strict=True):
            errors = targets[rows[span]] - by_row[rows[span]]
            pull = torch.linalg.solve_triangular(U[span, span], U[span, span.stop :], upper=True)
            targets[rows[span.stop :]] -= pull.T @ errors
    Q.copy_(by_row.T)
