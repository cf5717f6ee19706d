"""The calibration samples' activations between blocks: on the device, else in RAM, else on the disk."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from workbench.models.runner import Batch, SequentialRunner
from workbench.models.side_channels import Passed
from workbench.samples import Samples
from workbench.storage import safetensors_file
from workbench.storage.lazy import Spec
from workbench.storage.writer import Background, flattened


@dataclass(frozen=True)
class Activations:
    """What one batch brings to a block."""

    hidden: torch.Tensor
    passed: Passed

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves([self.hidden, self.passed]) if torch.is_tensor(leaf))


@dataclass
class _Held:
    activations: Activations
    place: str
    is_saved: bool = False


class ActivationCache:
    """By the block that they enter, and the batch's number. Files lie in a folder for each block."""

    def __init__(self, folder: Path, device_bytes: int, ram_bytes: int, name: str = "") -> None:
        self._folder, self._name = folder, name
        self._room = {"device": device_bytes, "ram": ram_bytes}
        self._held: dict[tuple[int, int], _Held] = {}

    def get(self, block: int, number: int) -> Activations:
        if held := self._held.get((block, number)):
            return held.activations
        file = self._file(block, number)
        passed = torch.load(file.with_suffix(".pt"), weights_only=True) if file.with_suffix(".pt").exists() else {}
        return Activations(safetensors_file.read(file)["hidden"].read(), passed)

    def put(self, block: int, number: int, activations: Activations, writing: Background) -> None:
        """Only this thread touches the device, since MPS aborts the process if two do."""
        self.discard(block, number)
        place = next((name for name, room in self._room.items() if room >= activations.nbytes), None)
        if place != "device":
            activations = replace(activations, hidden=activations.hidden.cpu())
        if place:
            self._room[place] -= activations.nbytes
            self._held[block, number] = _Held(activations, place)
        else:
            writing.do(_write, self._file(block, number), activations)

    def discard(self, block: int, number: int) -> bool:
        """From memory. Returns whether that was the only copy."""
        if held := self._held.pop((block, number), None):
            self._room[held.place] += held.activations.nbytes
        return bool(held and not held.is_saved)

    def delete(self, block: int, number: int) -> None:
        """From the disk."""
        for file in (self._file(block, number), self._file(block, number).with_suffix(".pt")):
            file.unlink(missing_ok=True)

    def unsaved_bytes(self, block: int) -> int:
        return sum(held.activations.nbytes for (at, _), held in self._held.items() if at == block and not held.is_saved)

    def save(self, block: int) -> None:
        """Afterwards all that enters this block is in its folder."""
        unsaved = {number: held for (at, number), held in self._held.items() if at == block and not held.is_saved}
        (self._folder / str(block)).mkdir(exist_ok=True)
        with Background() as writing:
            for number, held in unsaved.items():
                writing.do(
                    _write, self._file(block, number), replace(held.activations, hidden=held.activations.hidden.cpu())
                )
        for held in unsaved.values():
            held.is_saved = True

    def leave_device(self) -> bool:
        """For good. Returns whether anything was on it."""
        there = [(key, held.activations) for key, held in self._held.items() if held.place == "device"]
        for key, _ in there:
            self.discard(*key)
        self._room["device"] = 0
        with Background() as writing:
            for key, activations in there:
                self.put(*key, activations, writing)
        return bool(there)

    def _file(self, block: int, number: int) -> Path:
        return self._folder / str(block) / f"{self._name}{number}.safetensors"


def _write(file: Path, activations: Activations) -> None:
    """Under another name first, so that a kill leaves no half of a file that the resume store counts on."""
    hidden, draft = activations.hidden, file.with_suffix(".partial")
    file.parent.mkdir(exist_ok=True)
    if activations.passed:
        with draft.open("wb") as opened:
            torch.save(activations.passed, opened)
        draft.replace(file.with_suffix(".pt"))
    safetensors_file.create(draft, {"hidden": Spec(tuple(hidden.shape), hidden.dtype)})
    with draft.open("ab") as opened:
        opened.write(flattened(hidden).view(torch.uint8).numpy().data)
    draft.replace(file)


@dataclass(frozen=True)
class BatchSlice:
    """Some rows of the batch with this number."""

    number: int
    start: int
    stop: int


AroundRun = Callable[[BatchSlice], AbstractContextManager[object]]


class ActivationStream:
    """`in_place` lets a block's outputs take the memory of its inputs, which then cannot be read again."""

    def __init__(
        self, runner: SequentialRunner, inputs: Sequence[Samples], cache: ActivationCache, in_place: bool = False
    ) -> None:
        self.at = 0
        """The block before which the rows stand."""
        self.pieces = 1
        self.cache = cache
        self.is_overwritten = False
        """Whether a pass has replaced some of the activations at that block with those at the next."""
        self.is_finite = True
        """Whether the outputs of the last pass were."""
        self._runner, self._inputs, self._in_place = runner, inputs, in_place
        self._calls: dict[BatchSlice, Any] = {}
        self._past_towers: set[int] = set()
        """The batches whose input to the first block is cached, so that a further pass need not run a tower."""
        self._calls_by_shape: dict[torch.Size, Any] = {}

    def cut(self, most_samples: int | None = None) -> list[BatchSlice]:
        """What is run at once. With `most_samples`, pieces are of a size that adds up to that, if the model allows."""
        found = []
        for number, ids in enumerate(each.ids for each in self._inputs):
            height = -(-len(ids) // self.pieces)
            while most_samples and most_samples % height and self._runner.splits_by_sample:
                height -= 1
            found += [BatchSlice(number, start, min(start + height, len(ids))) for start in range(0, len(ids), height)]
        return found

    def batches(self) -> Iterator[Batch]:
        return map(self.batch, self.cut())

    def batch(self, piece: BatchSlice, ahead: bool = False) -> Batch:
        """With `ahead`, as the last pass that kept its outputs left it."""
        at, whole = self.at + ahead, self._inputs[piece.number]
        samples = whole.part(piece.start, piece.stop)
        if piece not in self._calls or not (at or piece.number in self._past_towers):
            started = self._runner.start(samples)
            self._calls[piece] = self._shared(samples.ids.shape, started.calls)
            if not at:
                if samples.has_media and not self._in_place:
                    with Background() as writing:
                        self.cache.put(0, piece.number, Activations(started.hidden, started.passed), writing)
                    self._past_towers.add(piece.number)
                return started
        state = self.cache.get(at, piece.number)
        hidden = state.hidden if len(samples) == len(whole) else state.hidden[piece.start : piece.stop]
        return Batch(samples, hidden, self._calls[piece], dict(state.passed))

    def through(self, index: int, keep: bool, around: AroundRun = nullcontext) -> Iterator[None]:
        """Run a loaded block on each batch. With `keep`, its outputs become the rows once `move_on` is called."""
        pieces = (piece for piece in self.cut() if not index or piece not in self._calls)
        outputs, unstarted = [], [self._inputs[piece.number].part(piece.start, piece.stop) for piece in pieces]
        total = torch.zeros((), device=self._runner.device)
        with (
            self._runner.keeping_embedding(sum(each.ids.numel() for each in unstarted)),
            self._runner.keeping_towers(any(each.has_media for each in unstarted)),
            Background() as writing,
        ):
            for piece in self.cut():
                batch = self.batch(piece)
                with around(piece):
                    outputs.append(self._runner.run_on_device(index, batch))
                total += outputs[-1].sum(dtype=torch.float32)
                if piece.stop == len(self._inputs[piece.number]):
                    if keep:
                        hidden = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
                        self.is_overwritten |= self._in_place and self.cache.discard(index, piece.number)
                        self.cache.put(index + 1, piece.number, Activations(hidden, batch.passed), writing)
                    outputs = []
                yield
        self.is_finite = bool(total.isfinite())

    def move_on(self, deletes_files: bool = False) -> None:
        """The files of the block that it leaves stay by default, for the resume store."""
        self._discard(self.at)
        for number in range(len(self._inputs)) if deletes_files else ():
            self.cache.delete(self.at, number)
        self.at, self.is_overwritten = self.at + 1, False

    def go_back_to(self, block: int) -> None:
        """To the first one, or to one whose activations are saved."""
        self._discard(self.at)
        self._discard(self.at + 1)
        self.at, self.is_overwritten = block, False

    def halve(self) -> str | None:
        """Run fewer rows at once, and say how many; None if that cannot be done."""
        tallest = max(map(len, self._inputs), default=1)
        if self.pieces >= tallest or not self._runner.splits_by_sample:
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
        self._past_towers.clear()
        for number in range(len(self._inputs)):
            self.cache.discard(block, number)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.dtype == second.dtype and first.equal(second)
    return first is second or (isinstance(first, int | float | str) and first == second)
