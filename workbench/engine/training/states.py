"""A training's state on the disk. A file appears whole or not at all, and holds a tied tensor once."""

import pickle
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoint.writer import sync
from workbench.engine.running.team import Team
from workbench.errors import CheckpointError


class States:
    """The leader writes, and every rank reads."""

    def __init__(self, folder: Path, team: Team) -> None:
        self._folder, self._team = folder, team

    def write(self, name: str, state: dict[str, Any]) -> None:
        if self._team.leads:
            draft = self._folder / "state.partial"
            with draft.open("wb") as file:
                try:
                    torch.save(state, file)
                except RuntimeError as error:  # torch's word for a write that failed.
                    raise CheckpointError(f"Cannot write {draft}: {error}. Is the disk full?") from error
            sync(draft)
            draft.replace(self._folder / f"{name}.pt")
            sync(self._folder)
        self._team.from_all(None)

    def read(self, name: str) -> dict[str, Any] | None:
        """None if there is none. It is mapped, so what is not used takes no memory."""
        if not (path := self._folder / f"{name}.pt").exists():
            return None
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        except (RuntimeError, OSError, pickle.UnpicklingError) as error:
            raise CheckpointError(f"{path} is damaged. Pass resume=False (--no-resume) to start over.") from error

    def keep_only(self, *names: str) -> None:
        for path in self._folder.glob("*.pt") if self._team.leads else ():
            if path.stem not in names:
                path.unlink()


def random_state(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state()] + (
        [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    )


def set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0].clone())
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1].clone(), device)


def seeded_state(seed: int, device: torch.device) -> list[torch.Tensor]:
    """`torch.manual_seed` would reach every GPU's generator."""
    places = dict.fromkeys([torch.device("cpu"), device])
    return [torch.Generator(place).manual_seed(seed % 2**63).get_state() for place in places]
