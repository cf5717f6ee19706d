"""The maths that the pruning methods and training share: masks, refitting the remaining weights, and schedules."""

from dataclasses import dataclass

import torch

from workbench.methods.hessian import Factor

_COMPARED_IN_PAIRS = 8


@dataclass(frozen=True)
class Amount:
    sparsity: float
    pattern: tuple[int, int] | None = None
    """So many zeros in every so many neighbouring weights."""


def zeros_to_keep(weight: torch.Tensor, sparse_from: float) -> torch.Tensor | None:
    """The zeros of a matrix in which they make up at least that share. Fewer are taken to be there by chance."""
    zeros = weight == 0
    count = int(zeros.count_nonzero())
    return zeros if count and count >= sparse_from * zeros.numel() else None


def magnitude_mask(weight: torch.Tensor, amount: Amount, zeros: torch.Tensor) -> torch.Tensor:
    """Marks the smallest weights of the layer, among them `zeros`, which are pruned already."""
    scores = weight.abs().masked_fill_(zeros, -1.0)
    return zeros | lowest(scores, amount, span=scores.numel())


def refitted(target: torch.Tensor, factor: Factor, mask: torch.Tensor, steps: int) -> torch.Tensor:
    """The weights that are zero at `mask` and whose outputs are nearest to those of `target`."""
    original, zeros = (matrix.T[factor.order].contiguous() for matrix in (target, mask))
    W = original.masked_fill(zeros, 0.0)
    refit_(W, original, factor.H, zeros, steps)
    return W[factor.order.argsort()].T.contiguous()


def refit_(W: torch.Tensor, original: torch.Tensor, H: torch.Tensor, mask: torch.Tensor, steps: int) -> None:
    """Move the unmasked weights so that the outputs near those of `original`, by preconditioned conjugate gradients.

    The matrices are transposed.
    """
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


@dataclass(frozen=True)
class Schedule:
    """How gradual pruning raises the sparsity. Times are steps, and a step's sparsity is set before it runs."""

    start: int
    end: int
    every: int
    first: float
    exponent: float
    eases_out: bool
    stairs: tuple[tuple[int, float], ...] = ()
    """If there are any, the sparsity from each of these steps on, in place of a curve."""

    def changes_at(self, step: int) -> bool:
        if self.stairs:
            return step in (self.start, self.end, *(since for since, _ in self.stairs))
        return step == self.end or (self.start <= step < self.end and (step - self.start) % self.every == 0)

    def sparsity(self, step: int, last: float) -> float:
        if step >= self.end:
            return last
        if self.stairs:
            return min(max([self.first, *(share for since, share in self.stairs if since <= step)]), last)
        first, part = min(self.first, last), (step - self.start) / (self.end - self.start)
        return first + (last - first) * (1 - (1 - part) ** self.exponent if self.eases_out else part**self.exponent)
