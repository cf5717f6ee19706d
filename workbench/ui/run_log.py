"""The events of one run, gathered for the progress bar and the plots."""

import threading
from typing import Any, Literal

from workbench.engine.events import (
    Event,
    LayerPortrait,
    LayerResult,
    MemorySample,
    Phase,
    Progress,
    ResumePoint,
    StageStart,
    TrainingPoint,
)

Outcome = Literal["done", "stopped", "failed"]

PHASE_NAMES: dict[Phase, str] = {
    "prepare": "Prepare",
    "weigh": "Weigh",
    "compress": "Compress",
    "train": "Train",
    "save": "Write",
    "evaluate": "Measure",
    "verify": "Verify",
}


class RunLog:
    """One thread adds events and others read. Lists only grow or are replaced, so a reader needs no lock."""

    def __init__(self, plan: Any = None) -> None:
        self.plan = plan
        self.progress: Progress | None = None
        self.phase_starts: dict[Phase, Progress] = {}
        self.memory: list[MemorySample] = []
        self.layers: list[LayerResult] = []
        self.portraits: dict[str, LayerPortrait] = {}
        self.stage: StageStart | None = None
        self.points: list[TrainingPoint] = []
        self.resume_point: ResumePoint | None = None
        self.outcome: Outcome | None = None
        self.ended = threading.Event()

    def add(self, event: Event) -> None:
        match event:
            case Progress():
                self.phase_starts.setdefault(event.phase, event)
                self.progress = event
            case MemorySample():
                self.memory.append(event)
            case LayerResult():
                if self.stage:  # A later stage reports the same layers again.
                    self.layers = [layer for layer in self.layers if layer.name != event.name]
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

    def finished(self, name: str) -> tuple[LayerPortrait, LayerResult] | None:
        """Return the portrait and the result of a layer, if it is done."""
        result = next((layer for layer in self.layers if layer.name == name), None)
        return (self.portraits[name], result) if result and name in self.portraits else None

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.ended.set()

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
