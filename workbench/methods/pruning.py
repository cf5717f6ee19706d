"""Choosing which weights become zero. Every function adds to `zeros`, the weights that are pruned already."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.methods.factor import Factor

_COMPARED_IN_PAIRS = 8


@dataclass(frozen=True)
class Amount:
    sparsity: float
    pattern: tuple[int, int] | None = None
    """So many zeros in every so many neighbouring weights."""


def magnitude_mask(weight: torch.Tensor, amount: Amount, zeros: torch.Tensor) -> torch.Tensor:
    """The smallest weights of the layer."""
    scores = weight.abs().masked_fill_(zeros, -1.0)
    return zeros | lowest(scores, amount, span=scores.numel())


def wanda_mask(weight: torch.Tensor, hessian: torch.Tensor, amount: Amount, zeros: torch.Tensor) -> torch.Tensor:
    """In each row, the least products of a weight's size and its input's. Sun et al. (2023), arXiv:2306.11695."""
    scores = weight.abs().mul_(hessian.diagonal().sqrt()).masked_fill_(zeros, -1.0)
    return zeros | lowest(scores, amount, span=scores.shape[1])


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
    """The pruned weights and their mask. Frantar and Alistarh, "SparseGPT" (2023), arXiv:2301.00774."""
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
    _refit_(W, original, factor.H, mask, refit_steps)
    back = factor.order.argsort()
    return W[back].T.contiguous(), mask[back].T.contiguous()


def refitted(target: torch.Tensor, factor: Factor, mask: torch.Tensor, steps: int) -> torch.Tensor:
    """The weights that are zero at `mask` and whose outputs are nearest to those of `target`."""
    original, zeros = (matrix.T[factor.order].contiguous() for matrix in (target, mask))
    W = original.masked_fill(zeros, 0.0)
    _refit_(W, original, factor.H, zeros, steps)
    return W[factor.order.argsort()].T.contiguous()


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


def _refit_(W: torch.Tensor, original: torch.Tensor, H: torch.Tensor, mask: torch.Tensor, steps: int) -> None:
    """The sweep lets only later columns make up for a loss. Preconditioned conjugate gradients let all of them."""
    if not steps:
        return
    freedom = ~mask / H.diagonal()[:, None]
    residual = H @ (original - W)
    direction, energy = torch.zeros_like(W), torch.ones_like(W[0])
    for _ in range(steps):
        gradient = residual * freedom
        previous, energy = energy, (gradient * residual).sum(0)
        direction = gradient.addcmul_(direction, energy / previous.clamp(min=1e-30))
        response = H @ direction
        length = energy / (direction * response).sum(0).clamp(min=1e-30)
        W.addcmul_(direction, length)
        residual.addcmul_(response, length, value=-1)


def lowest(scores: torch.Tensor, amount: Amount, span: int) -> torch.Tensor:
    """Marks the lowest scores in each run of `span`, or in each group of the amount's pattern."""
    count, span = amount.pattern or (round(amount.sparsity * span), span)
    runs = scores.reshape(-1, span)
    if span <= _COMPARED_IN_PAIRS:  # Far quicker than topk on so many short runs.
        members = runs.T.contiguous()
        ranks = torch.zeros_like(members, dtype=torch.uint8)
        for later in range(1, span):
            is_above = members[:later] > members[later]
            ranks[:later] += is_above
            ranks[later] += later - is_above.sum(0, dtype=torch.uint8)
        return (ranks < count).T.reshape(scores.shape)
    if len(runs) > 1 or not count:
        chosen = runs.topk(count, dim=1, largest=False, sorted=False).indices
        return torch.zeros_like(runs, dtype=torch.bool).scatter_(1, chosen, True).view(scores.shape)
    # A threshold needs far less memory than the indices of half a layer. Ties are broken by position.
    # On CUDA, kthvalue gives one long run a single block of threads, and is twenty times slower than a sort.
    threshold = runs.kthvalue(count).values if runs.is_cpu else runs.sort().values[:, count - 1]
    below, tied = runs < threshold, runs == threshold
    return (below | tied & (tied.cumsum(1, dtype=torch.int32) <= count - below.sum())).view(scores.shape)
