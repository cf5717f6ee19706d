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
from workbench.models.passing import Passed
from workbench.models.walk import Batch, Walk


@dataclass(frozen=True)
class _State:
    at: int
    hidden: torch.Tensor
    passed: Passed


class Stream:
    def __init__(
        self, walk: Walk, ids: Sequence[torch.Tensor], folder: Path, device_bytes: int, ram_bytes: int
    ) -> None:
        self.at = 0
        """The block before which the rows stand."""
        self.pieces = 1
        self._walk, self._ids, self._folder = walk, ids, folder
        self._ram_bytes, self._room = ram_bytes, {"device": device_bytes, "ram": ram_bytes}
        self._places: dict[int, str | None] = {}
        self._held: dict[int, _State] = {}
        self._calls: dict[tuple[int, int], Any] = {}
        self._calls_by_shape: dict[torch.Size, Any] = {}

    def batches(self) -> Iterator[Batch]:
        return (batch for number in range(len(self._ids)) for batch in self._pieces(number))

    def through(self, index: int, keep: bool) -> Iterator[None]:
        """Run a loaded block on each batch. With `keep`, its outputs become the rows once `move_on` is called."""
        if keep:
            (self._folder / str(index + 1)).mkdir(exist_ok=True)
        for number in range(len(self._ids)):
            outputs = [(self._walk.run_on_device(index, batch), batch.passed) for batch in self._pieces(number)]
            if keep:
                hidden = torch.cat([hidden for hidden, _ in outputs]) if len(outputs) > 1 else outputs[0][0]
                self._keep(number, _State(index + 1, hidden, outputs[0][1]))
            yield

    def move_on(self) -> None:
        self.at += 1

    def shrink(self) -> str | None:
        """Take less of the device, and say how; None if that cannot be done."""
        if "device" in self._places.values():
            self._held, self._places, self._room = {}, {}, {"ram": self._ram_bytes}
            return "the calibration rows no longer stay on it"
        tallest = max(map(len, self._ids), default=1)
        if self.pieces >= tallest or not self._walk.splits_by_row:
            return None
        self.pieces, self._calls = 2 * self.pieces, {}
        return f"batches now have at most {-(-tallest // self.pieces)} of {tallest} rows"

    def _pieces(self, number: int) -> Iterator[Batch]:
        whole = self._ids[number]
        state = self._state(number) if self.at else None
        height = -(-len(whole) // self.pieces)
        for start in range(0, len(whole), height):
            ids = whole[start : start + height]
            if state is None or (number, start) not in self._calls:
                started = self._walk.start(ids)
                self._calls[number, start] = self._shared(ids.shape, started.calls)
            if state is None:
                yield started
            else:
                hidden = state.hidden if height == len(whole) else state.hidden[start : start + height]
                yield Batch(ids, hidden, self._calls[number, start], dict(state.passed))

    def _shared(self, shape: torch.Size, calls: Any) -> Any:
        """Masks and rotary tables are the same for batches of one shape, and would otherwise be held for each."""
        known = self._calls_by_shape.setdefault(shape, calls)
        (leaves, layout), (known_leaves, known_layout) = tree_flatten(calls), tree_flatten(known)
        pairs = {(id(a), id(b)): (a, b) for a, b in zip(leaves, known_leaves, strict=False)}
        return known if layout == known_layout and all(_equal(*pair) for pair in pairs.values()) else calls

    def _state(self, number: int) -> _State:
        if number in self._held and self._held[number].at == self.at:
            return self._held[number]
        file = self._file(self.at, number)
        passed = torch.load(file.with_suffix(".pt"), weights_only=True) if file.with_suffix(".pt").exists() else {}
        return _State(self.at, safetensors_file.read(file)["hidden"].read(), passed)

    def _keep(self, number: int, state: _State) -> None:
        hidden, file = state.hidden.cpu().contiguous(), self._file(state.at, number)
        safetensors_file.create(file, {"hidden": Spec(tuple(hidden.shape), hidden.dtype)})
        with file.open("ab") as opened:
            opened.write(hidden.view(-1).view(torch.uint8).numpy().data)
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
        return self._folder / str(at) / f"{number}.safetensors"


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.dtype == second.dtype and first.equal(second)
    return first is second or (isinstance(first, int | float | str) and first == second)
