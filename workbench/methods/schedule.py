"""How the share of zeros grows during a training. Zhu and Gupta, "To prune, or not to prune", arXiv:1710.01878."""

from dataclasses import dataclass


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
