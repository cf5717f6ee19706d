"""Taking one option for each item, so that the losses add up to the least for every total size.

This is the multiple-choice knapsack, solved by dynamic programming over the choices that no other beats in both size
and loss. Nemhauser and Ullmann, "Discrete Dynamic Programming and Capital Allocation" (1969).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_STATES = 8192
"""Beyond so many unbeaten choices, only the best in each such part of the range of sizes goes on."""

Options = Sequence[tuple[int, float]]
"""Sizes and losses."""


class Frontier:
    """`sizes` rise and `losses` fall from place to place."""

    def __init__(self, items: Sequence[Options]) -> None:
        self.sizes: NDArray[np.int64] = np.zeros(1, np.int64)
        self.losses: NDArray[np.float64] = np.zeros(1)
        self._steps: list[tuple[int, int, NDArray[np.intp]]] = []
        # Large items come last, so that the range stays narrow, and its parts fine, for as long as possible.
        for item in sorted(range(len(items)), key=lambda item: max(items[item])[0]):
            sizes, losses = (np.array(column) for column in zip(*items[item], strict=True))
            sizes, losses = (sizes[:, None] + self.sizes).ravel(), (losses[:, None] + self.losses).ravel()
            kept = _unbeaten(sizes, losses)
            if len(kept) > _STATES and len(self._steps) + 1 < len(items):
                kept = kept[_thinned(sizes[kept])]
            self._steps.append((item, len(self.sizes), kept))
            self.sizes, self.losses = sizes[kept], losses[kept]

    def place_for(self, size: int) -> int:
        """That of the least loss within `size`; -1 if nothing is so small."""
        return int(np.searchsorted(self.sizes, min(size, int(self.sizes[-1])), side="right")) - 1

    def choices(self, place: int) -> list[int]:
        """The option of each item."""
        chosen = [0] * len(self._steps)
        for item, earlier, kept in reversed(self._steps):
            chosen[item], place = divmod(int(kept[place]), earlier)
        return chosen


def _unbeaten(sizes: NDArray[np.int64], losses: NDArray[np.float64]) -> NDArray[np.intp]:
    order = sizes.argsort(kind="stable")
    least = np.minimum.accumulate(losses[order])
    order = order[np.append(True, least[1:] < least[:-1])]
    return order[np.append(np.diff(sizes[order]) > 0, True)]


def _thinned(sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The smallest stays too, so that no size that could be met is lost."""
    parts = np.ceil((sizes - sizes[0]) / (sizes[-1] - sizes[0]) * _STATES)
    return np.append(np.diff(parts) > 0, True)
