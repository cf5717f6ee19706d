"""The calibration rows on their way through the blocks.

Their states are written to disk after each block, which is what a run resumes from. The device and then RAM keep as
many of them as there is room for, and the rest are read back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from workbench.checkpoint import safetensors_file
from workbench.checkpoint.lazy import Spec
from workbench.checkpoint.writer import flattened
from workbench.models.background import Background
from workbench.models.passing import Passed
from workbench.models.walk import Batch, Walk


@dataclass(frozen=True)
class _State:
    at: int
    hidden: torch.Tensor
    passed: Passed


@dataclass(frozen=True)
class Piece:
    """Some rows of the batch with this number."""

    number: int
    start: int
    stop: int


class Stream:
    def __init__(
        self, walk: Walk, ids: Sequence[torch.Tensor], folder: Path, device_bytes: int, ram_bytes: int, name: str = ""
    ) -> None:
        self.at = 0
        """The block before which the rows stand."""
        self.pieces = 1
        self._walk, self._ids, self._folder, self._name = walk, ids, folder, name
        self._ram_bytes, self._room = ram_bytes, {"device": device_bytes, "ram": ram_bytes}
        self._places: dict[int, str | None] = {}
        self._held: dict[int, _State] = {}
        self._calls: dict[Piece, Any] = {}
        self._calls_by_shape: dict[torch.Size, Any] = {}

    def twin(self, name: str) -> "Stream":
        """The same rows, for other weights. It has as much room again."""
        return Stream(self._walk, self._ids, self._folder, self._room["device"], self._ram_bytes, name)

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
        state = self._state(at, piece.number)
        hidden = state.hidden if len(ids) == len(whole) else state.hidden[piece.start : piece.stop]
        return Batch(ids, hidden, self._calls[piece], dict(state.passed))

    def through(self, index: int, keep: bool) -> Iterator[None]:
        """Run a loaded block on each batch. With `keep`, its outputs become the rows once `move_on` is called."""
        if keep:
            (self._folder / str(index + 1)).mkdir(exist_ok=True)
        outputs = []
        with Background() as writing:
            for piece in self.cut():
                batch = self.batch(piece)
                outputs.append(self._walk.run_on_device(index, batch))
                if piece.stop == len(self._ids[piece.number]):
                    if keep:
                        state = _State(index + 1, torch.cat(outputs) if len(outputs) > 1 else outputs[0], batch.passed)
                        writing.do(self._keep, piece.number, state)
                    outputs = []
                yield

    def move_on(self) -> None:
        self.at += 1

    def leave_device(self) -> bool:
        """Whether any rows were on it."""
        if was_there := "device" in self._places.values():
            self._held, self._places, self._room = {}, {}, {"ram": self._ram_bytes}
        return was_there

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

    def _state(self, at: int, number: int) -> _State:
        if (held := self._held.get(number)) and held.at == at:
            return held
        file = self._file(at, number)
        passed = torch.load(file.with_suffix(".pt"), weights_only=True) if file.with_suffix(".pt").exists() else {}
        return _State(at, safetensors_file.read(file)["hidden"].read(), passed)

    def _keep(self, number: int, state: _State) -> None:
        hidden, file = state.hidden.cpu().contiguous(), self._file(state.at, number)
        safetensors_file.create(file, {"hidden": Spec(tuple(hidden.shape), hidden.dtype)})
        with file.open("ab") as opened:
            opened.write(flattened(hidden).view(torch.uint8).numpy().data)
        if state.passed:
            with file.with_suffix(".pt").open("wb") as opened:
                torch.save(state.passed, opened)
        if number not in self._places:
            size = sum(leaf.nbytes for leaf in tree_flatten([hidden, state.passed])[0] if torch.is_tensor(leaf))
            self._places[number] = place = next((name for name, room in self._room.items() if room >= size), None)
            if place:
                self._room[place] -= size
        if place := self._places[number]:
            self._held[number] = state if place == "device" else _State(state.at, hidden, state.passed)

    def _file(self, at: int, number: int) -> Path:
        return self._folder / str(at) / f"{self._name}{number}.safetensors"


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.dtype == second.dtype and first.equal(second)
    return first is second or (isinstance(first, int | float | str) and first == second)
