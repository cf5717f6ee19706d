"""A run's events: recorded to a file as they happen, and gathered for the progress bar and the plots."""

import json
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from workbench.engine.events import (
    Event,
    LayerPortrait,
    LayerResult,
    MemorySample,
    Phase,
    Planned,
    Progress,
    ResumePoint,
    StageStart,
    TrainingPoint,
)
from workbench.storage.runs import RUNS, notes_of

Outcome = Literal["done", "stopped", "failed"]

PHASE_NAMES: dict[Phase, str] = {
    "prepare": "Prepare",
    "cut": "Cut",
    "weigh": "Weigh",
    "compress": "Compress",
    "train": "Train",
    "save": "Write",
    "evaluate": "Measure",
    "verify": "Verify",
}
_EVENTS = "events.jsonl"


@dataclass(frozen=True)
class Resumed:
    """Parts two attempts at a run. The times of the events that follow count from `seconds`."""

    seconds: float


Logged = Event | Resumed
_STORED = {
    kind.__name__: kind
    for kind in (Progress, Planned, MemorySample, LayerResult, LayerPortrait, StageStart, TrainingPoint, Resumed)
}
_adapter = cache(TypeAdapter)


class RunLog:
    """One thread at a time adds events and others read. Its lists only grow, so a reader needs no lock."""

    def __init__(self, events: Iterable[Logged] = ()) -> None:
        self.planned: Planned | None = None
        self.progress: Progress | None = None
        self.phase_starts: dict[Phase, Progress] = {}
        """Those of the current stage."""
        self.phase_changes: list[Progress] = []
        self.memory: list[MemorySample] = []
        self.layers: list[LayerResult] = []
        """A later stage reports the same layers again, and the last report holds."""
        self.portraits: dict[str, LayerPortrait] = {}
        self.stage: StageStart | None = None
        self.points: list[TrainingPoint] = []
        self.resume_point: ResumePoint | None = None
        self.outcome: Outcome | None = None
        self._offset = 0.0
        for event in events:
            self.add(event)

    @classmethod
    def stored(cls, folder: Path, root: Path) -> "RunLog":
        """Return the events that were kept for a finished run. There are none if no notebook made it."""
        return cls(_read(notes_of(folder, root) / _EVENTS))

    def after(self, message: Logged | list[Logged]) -> "RunLog":
        """Take in what a Recorder reports. A list of events replaces all the earlier ones, in a new log."""
        if isinstance(message, list):
            return RunLog(message)
        self.add(message)
        return self

    def add(self, event: Logged) -> None:
        match event:
            case Progress():
                event = replace(event, seconds=event.seconds + self._offset)
                if not self.progress or self.progress.phase != event.phase:
                    self.phase_changes.append(event)
                self.phase_starts.setdefault(event.phase, event)
                self.progress = event
            case Planned():
                self.planned = event
            case MemorySample():
                self.memory.append(replace(event, seconds=event.seconds + self._offset))
            case LayerResult():
                self.layers.append(event)
            case LayerPortrait():
                self.portraits[event.name] = event
            case ResumePoint():
                self.resume_point = event
            case StageStart():
                self.stage = event
                self.phase_starts = {phase: start for phase, start in self.phase_starts.items() if phase == "prepare"}
                self.progress = self.phase_starts.get("prepare")
            case TrainingPoint():
                self.points.append(event)
            case Resumed():  # The run reports again the layers and the training points that it keeps.
                self._offset = max(event.seconds, self.seconds)
                self.layers, self.points, self.phase_starts, self.progress, self.stage = [], [], {}, None, None

    def layer(self, name: str) -> LayerResult | None:
        """Return the result of a layer, if it is done."""
        return next((layer for layer in reversed(self.layers) if layer.name == name), None)

    @property
    def seconds(self) -> float:
        """The time of the latest event."""
        return max((event.seconds for event in (self.progress, *self.memory[-1:]) if event), default=0.0)

    @property
    def seconds_left(self) -> float | None:
        """The time left in the current phase, at its pace so far. None until one of its units is done."""
        now = self.progress
        if now is None:
            return None
        first = self.phase_starts.get(now.phase, now)
        if now.done <= first.done:
            return None
        pace = (now.seconds - first.seconds) / (now.done - first.done)
        return max(pace * (now.total - now.done) - (self.seconds - now.seconds), 0.0)


class Recorder:
    """A run's listener, which passes its events on and keeps them.

    They go into the resume store as the run works, so that whoever resumes it has them too. A run does not fail
    because they cannot be written.
    """

    feeds_plots = True

    def __init__(self, report: Callable[[Logged | list[Logged]], None]) -> None:
        self._report = report
        self._events: list[Logged] = []
        self._written = 0
        self._file: Path | None = None
        self._lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, ResumePoint) and self._file is None:
                self._file = Path(event.folder) / _EVENTS
                if event.earlier_seconds:
                    self._events[:0] = [*_read(self._file), Resumed(event.earlier_seconds)]
                    self._report(list(self._events))
            self._events.append(event)
            if self._file and not isinstance(event, LayerPortrait | LayerResult):
                _write(self._file, self._events[self._written :], append=bool(self._written))
                self._written = len(self._events)
            self._report(event)

    def keep_for(self, folder: Path) -> None:
        """Keep the events of a finished run, if it is one that the run list shows."""
        if folder.parent.name == RUNS.name and not folder.name.startswith("."):
            with suppress(OSError):
                (notes := notes_of(folder)).mkdir(parents=True, exist_ok=True)
                _write(notes / _EVENTS, self._events, append=False)


def _write(path: Path, events: Iterable[Logged], append: bool) -> None:
    lines = (json.dumps([type(x).__name__, vars(x)]) + "\n" for x in events if type(x).__name__ in _STORED)
    # Mode "a" would make the file anew, in a store that the run is deleting.
    with suppress(OSError), path.open("r+" if append else "w", encoding="utf-8") as file:
        file.seek(0, os.SEEK_END)
        file.writelines(lines)


def _read(path: Path) -> list[Any]:
    """A killed run may leave half a line, which is skipped."""
    events = []
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                kind, fields = json.loads(line)
                events.append(_adapter(_STORED[kind]).validate_python(fields))
    return events
