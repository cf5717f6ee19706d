"""The calibration rows on their way through the blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from workbench.engine.running.activation_cache import ActivationCache, Activations
from workbench.models.background import Background
from workbench.models.walk import Batch, Walk


@dataclass(frozen=True)
class Piece:
    """Some rows of the batch with this number."""

    number: int
    start: int
    stop: int


class Stream:
    """`in_place` lets a block's outputs take the memory of its inputs, which then cannot be read again."""

    def __init__(self, walk: Walk, ids: Sequence[torch.Tensor], cache: ActivationCache, in_place: bool = False) -> None:
        self.at = 0
        """The block before which the rows stand."""
        self.pieces = 1
        self.cache = cache
        self.is_overwritten = False
        """Whether a pass has replaced some of the activations at that block with those at the next."""
        self.is_finite = True
        """Whether the outputs of the last pass were."""
        self._walk, self._ids, self._in_place = walk, ids, in_place
        self._calls: dict[Piece, Any] = {}
        self._calls_by_shape: dict[torch.Size, Any] = {}

    def cut(self, most_rows: int | None = None) -> list[Piece]:
        """What is run at once. With `most_rows`, pieces are of a size that adds up to that, if the model allows."""
        found = []
        for number, ids in enumerate(self._ids):
            height = -(-len(ids) // self.pieces)
            while most_rows and most_rows % height and self._walk.splits_by_row:
                height -= 1
            found += [Piece(number, start, min(start + height, len(ids))) for start in range(0, len(ids), height)]
        return found

    def batches(self) -> Iterator[Batch]:
        return map(self.batch, self.cut())

    def batch(self, piece: Piece, ahead: bool = False) -> Batch:
        """With `ahead`, as the last pass that kept its outputs left it."""
        at, whole = self.at + ahead, self._ids[piece.number]
        ids = whole[piece.start : piece.stop]
        if not at or piece not in self._calls:
            started = self._walk.start(ids)
            self._calls[piece] = self._shared(ids.shape, started.calls)
            if not at:
                return started
        state = self.cache.get(at, piece.number)
        hidden = state.hidden if len(ids) == len(whole) else state.hidden[piece.start : piece.stop]
        return Batch(ids, hidden, self._calls[piece], dict(state.passed))

    def through(self, index: int, keep: bool) -> Iterator[None]:
        """Run a loaded block on each batch. With `keep`, its outputs become the rows once `move_on` is called."""
        outputs, unstarted = [], (piece for piece in self.cut() if not index or piece not in self._calls)
        tokens = sum(self._ids[piece.number][piece.start : piece.stop].numel() for piece in unstarted)
        total = torch.zeros((), device=self._walk.device)
        with self._walk.keeping_table(tokens), Background() as writing:
            for piece in self.cut():
                batch = self.batch(piece)
                outputs.append(self._walk.run_on_device(index, batch))
                total += outputs[-1].sum(dtype=torch.float32)
                if piece.stop == len(self._ids[piece.number]):
                    if keep:
                        hidden = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
                        self.is_overwritten |= self._in_place and self.cache.discard(index, piece.number)
                        self.cache.put(index + 1, piece.number, Activations(hidden, batch.passed), writing)
                    outputs = []
                yield
        self.is_finite = bool(total.isfinite())

    def move_on(self) -> None:
        self._discard(self.at)
        self.at, self.is_overwritten = self.at + 1, False

    def go_back_to(self, block: int) -> None:
        """To the first one, or to one whose activations are saved."""
        self._discard(self.at)
        self._discard(self.at + 1)
        self.at, self.is_overwritten = block, False

    def halve(self) -> str | None:
        """Run fewer rows at once, and say how many; None if that cannot be done."""
        tallest = max(map(len, self._ids), default=1)
        if self.pieces >= tallest or not self._walk.splits_by_row:
            return None
        self.pieces, self._calls = 2 * self.pieces, {}
        return f"batches now have at most {-(-tallest // self.pieces)} of {tallest} rows"

    def _shared(self, shape: torch.Size, calls: Any) -> Any:
        """Masks and rotary tables are the same for batches of one shape, and would otherwise be held for each."""
        known = self._calls_by_shape.setdefault(shape, calls)
        (leaves, layout), (known_leaves, known_layout) = tree_flatten(calls), tree_flatten(known)
        pairs = {(id(a), id(b)): (a, b) for a, b in zip(leaves, known_leaves, strict=False)}
        return known if layout == known_layout and all(_equal(*pair) for pair in pairs.values()) else calls

    def _discard(self, block: int) -> None:
        for number in range(len(self._ids)):
            self.cache.discard(block, number)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.dtype == second.dtype and first.equal(second)
    return first is second or (isinstance(first, int | float | str) and first == second)
