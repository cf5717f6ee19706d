"""Where the calibration rows' activations wait between blocks: on the device, else in RAM, else on the disk."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from workbench.checkpoint import safetensors_file
from workbench.checkpoint.lazy import Spec
from workbench.checkpoint.writer import flattened
from workbench.models.background import Background
from workbench.models.passing import Passed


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
    """Under another name first, so that a kill leaves no half of a file that the journal counts on."""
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
