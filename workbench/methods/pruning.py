"""Choosing which weights become zero. Every function adds to `zeros`, the weights that are pruned already."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.methods import fisher as fishers
from workbench.methods.grid import Scales, round_to_grid
from workbench.methods.hessian import Factor, rough_products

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


# Choosing a mask and the remaining weights together, by the alternating direction method of multipliers.
#
# The penalty grows until the mask stands still, as in Meng et al., "ALPS" (2024), arXiv:2406.07831.


_MASK_PENALTIES = [0.1 * 20 ** (step / 19) for step in range(20)]
_WEIGHT_PENALTIES = [0.3] * 4
_JOINT_PENALTIES = [0.15 * 10 ** (step / 39) for step in range(40)]


@dataclass(frozen=True)
class Spectrum:
    """A dampened matrix as S V diag(values) Vᵀ S, where S holds the roots of its diagonal."""

    sizes: torch.Tensor
    values: torch.Tensor
    V: torch.Tensor

    @classmethod
    def of(cls, matrix: torch.Tensor, dampening: float, shrinkage: float) -> "Spectrum":
        M = matrix / matrix.diagonal().mean()
        M.diagonal().mul_(1 + shrinkage).add_(max(dampening, 1e-6))
        sizes = M.diagonal().sqrt()
        M.div_(sizes).div_(sizes[:, None])
        values, V = torch.linalg.eigh(M if M.is_cuda else M.cpu())  # Not every backend has it.
        return cls(sizes, values.clamp_(min=0).to(M.device), V.to(M.device))


class Admm:
    """Brings a matrix near `target` while it has `amount` of zeros, `zeros` among them.

    It works on weights times `_sizes`, for which every weight alone matters as much as any other.
    """

    def __init__(
        self,
        target: torch.Tensor,
        inputs: Spectrum,
        fisher: fishers.OutputFisher | None,
        amount: Amount,
        zeros: torch.Tensor,
    ) -> None:
        self._inputs, self._amount, self._zeros = inputs, amount, zeros
        self._outputs = [Spectrum.of(G, fishers.DAMPENING, fishers.SHRINKAGE) for G in fisher or ()]
        self._sizes, self._curvature = inputs.sizes, inputs.values
        if fisher:
            # Each square is scaled to a mean of 1, but a mask for the whole layer compares them.
            pairs = zip(self._outputs, fisher, strict=True)
            rows = torch.cat([square.sizes * G.diagonal().mean().sqrt() for square, G in pairs])
            self._sizes = (rows / rows.mean())[:, None] * inputs.sizes
            self._curvature = torch.cat([square.values for square in self._outputs])[:, None] * inputs.values
        self._target = target * self._sizes

    def prune(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and their mask."""
        Z, dual = self._target, torch.zeros_like(self._target)
        for step, penalty in enumerate(_MASK_PENALTIES + _WEIGHT_PENALTIES):
            free = self._free(Z, dual, penalty)
            if step < len(_MASK_PENALTIES):
                mask = self._mask(free.abs())
            Z = free.masked_fill(mask, 0.0)
            dual = free.sub_(Z).mul_(penalty)
        return Z.div_(self._sizes), mask

    def prune_and_round(self, pruned: torch.Tensor, scales: Scales) -> torch.Tensor:
        """Go on from `prune`, with a grid as well. A weight then stays if its rounded value is worth keeping."""
        Z = pruned * self._sizes
        dual = self._turned(self._turned(self._target - Z).mul_(self._curvature), back=True)
        for penalty in _JOINT_PENALTIES:
            free = self._free(Z, dual, penalty)
            rounded = round_to_grid(free / self._sizes, scales)
            Z = rounded * self._sizes
            mask = self._mask((2 * free).sub_(Z).mul_(Z))
            dual = free.sub_(Z.masked_fill_(mask, 0.0)).mul_(penalty)
        return rounded.masked_fill_(mask, 0.0)

    def _free(self, Z: torch.Tensor, dual: torch.Tensor, penalty: float) -> torch.Tensor:
        """The weights that trade the loss against their distance from `Z`, moved by what `dual` has gathered."""
        pull = self._turned((Z - self._target).mul_(penalty).sub_(dual)).div_(self._curvature + penalty)
        return self._turned(pull, back=True).add_(self._target).add_(dual, alpha=1 / penalty)

    def _mask(self, worth: torch.Tensor) -> torch.Tensor:
        return lowest(worth.masked_fill_(self._zeros, -torch.inf), self._amount, worth.numel()) | self._zeros

    def _turned(self, matrix: torch.Tensor, back: bool = False) -> torch.Tensor:
        """Into the eigenvectors of both sides, or back."""
        with rough_products(matrix.device):
            matrix = matrix @ (self._inputs.V.T if back else self._inputs.V)
            if not self._outputs:
                return matrix
            parts = zip(self._outputs, matrix.split([len(square.V) for square in self._outputs]), strict=True)
            return torch.cat([(square.V if back else square.V.T) @ part for square, part in parts])


@dataclass(frozen=True)
class Schedule:
    """Times are steps, and a step's sparsity is set before its forward pass."""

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
