"""Telling a listener what a run does and how much memory it takes. The default listener is a progress bar."""

import json
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from pydantic import TypeAdapter

from workbench.engine.events import (
    Event,
    LayerPortrait,
    LayerResult,
    Listener,
    MemorySample,
    Phase,
    Planned,
    Progress,
    ResumePoint,
    StageStart,
    TrainingPoint,
)
from workbench.engine.resume import Commit, ResumeStore
from workbench.errors import Notice
from workbench.models.devices import device_bytes


def listening(on_event: Listener | None) -> AbstractContextManager[Listener]:
    return nullcontext(on_event) if on_event else progress_bar()


def evaluating(listener: Listener) -> Callable[..., None]:
    """Returns a function that tells the listener how many steps of an evaluation are done, of how many, and of what."""
    began = time.monotonic()
    return lambda done, total, detail="": listener(Progress("evaluate", done, total, detail, time.monotonic() - began))


@contextmanager
def progress_bar() -> Iterator[Listener]:
    """A listener that draws one bar on stderr, or in the notebook, and prints each warning as it comes."""
    from tqdm.auto import tqdm

    layout = "{desc:<9}{percentage:3.0f}% {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
    with tqdm(total=1, desc="prepare", bar_format=layout, leave=False, mininterval=0.5) as bar:

        def draw(event: Event) -> None:
            if isinstance(event, Progress) and not bar.disable:  # TQDM_DISABLE leaves a bar without its state.
                if (event.phase, event.total) != (bar.desc, bar.total) or event.done < bar.n:
                    bar.set_description_str(event.phase, refresh=False)
                    bar.reset(event.total)
                bar.update(event.done - bar.n)
            elif isinstance(event, Notice) and event.level == "warning":
                bar.write(str(event), file=sys.stderr)

        yield draw


_SAMPLE_SECONDS = 0.05
_REPORT_SECONDS = 0.25


@dataclass(frozen=True)
class Spent:
    """What a run has cost, over all its attempts."""

    seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: int = 0
    peak_device_bytes: int | None = None


class Reporter:
    """Passes a run's events to its listener, and keeps those that go into the run record.

    Memory is sampled from a thread, but a user's listener is only ever called from the run's own. One that has a true
    `feeds_plots` gets each sample at once, and the forecast too. Without a listener, as on every rank but rank 0,
    layers and notices wait in an outbox.
    """

    def __init__(self, listener: Listener | None, device: torch.device) -> None:
        self.layers: list[LayerResult] = []
        self.points: list[TrainingPoint] = []
        self.notices: list[Notice] = []
        self._phase_seconds: dict[str, float] = {}
        self._peak_bytes = 0
        self._peak_device_bytes = device_bytes(device)
        self._on_disk = self._earlier = Spent()
        self._spent_file: Path | None = None
        self._can_resume = False
        self._writing = threading.Lock()
        self._outbox: list[Event] = []
        self._stage = ""
        self._resume_folder: Path | None = None
        self._listener, self._device = listener or self._hold, device
        self._feeds_plots = getattr(listener, "feeds_plots", False) is True
        self._process = psutil.Process()
        self._began = self._stage_began = time.monotonic()
        self._latest: Progress | None = None
        self._unreported: deque[MemorySample] = deque()
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._keep([self._sample()])
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._sampler.join()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def spent(self) -> Spent:
        """The cost so far, with that of the attempts that this one has resumed. Only the current stage is timed."""
        earlier, phases = self._earlier, Counter(dict(self._phase_seconds))
        phases.update(earlier.phase_seconds)
        in_stage = time.monotonic() - self._stage_began + earlier.stage_seconds.get(self._stage, 0)
        on_device = self._peak_device_bytes
        return Spent(
            earlier.seconds + self.seconds,
            dict(phases),
            {self._stage: in_stage},
            max(earlier.peak_bytes, self._peak_bytes),
            None if on_device is None else max(earlier.peak_device_bytes or 0, on_device),
        )

    @contextmanager
    def counting_in(self, store: ResumeStore) -> Iterator[None]:
        """Keep the cost in the store as the run goes, since a run that is killed cannot write it at its end."""
        with suppress(OSError, ValueError):
            self._on_disk = TypeAdapter(Spent).validate_json(store.spent.read_bytes())
        self._spent_file = store.spent
        try:
            yield
        finally:
            self._write_spent()
            with self._writing:
                self._spent_file = None

    def planned(self, event: Planned) -> None:
        if self._feeds_plots:
            self._listener(event)

    def start_stage(self, start: StageStart, resume_folder: Path) -> None:
        """From here on, `layers` and `points` are those of this stage, and resume points name the run's folder."""
        self.layers, self.points, self._outbox = [], [], []
        self._stage, self._resume_folder, self._stage_began = start.name, resume_folder, time.monotonic()
        self._listener(start)

    def progress(self, phase: Phase, done: int, total: int, detail: str = "") -> None:
        last, self._latest = self._latest, Progress(phase, done, total, detail, self.seconds)
        if last:
            passed = self._latest.seconds - last.seconds
            self._phase_seconds[last.phase] = self._phase_seconds.get(last.phase, 0) + passed
        self._sample()
        self._listener(self._latest)
        self.tick()

    def layer(self, result: LayerResult, portrait: LayerPortrait) -> None:
        self.layers.append(result)
        self._listener(portrait)
        self._listener(result)
        self._sample()  # A small model's layer can come and go between two of the thread's samples.
        self.tick()

    def notice(self, notice: Notice) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
            self._listener(notice)

    def point(self, point: TrainingPoint) -> None:
        point = replace(point, stage=self._stage)
        self.points.append(point)
        self._listener(point)

    def resume_point(self, folder: Path, done: int, total: int, unit: str = "blocks") -> None:
        self._can_resume = True
        self._write_spent()
        self._listener(ResumePoint(str(self._resume_folder or folder), done, total, unit, self._earlier.seconds))

    def to_commit(self, earlier: Sequence[Commit] = ()) -> dict[str, Any]:
        """The fields of a Commit that hold what has been reported since the `earlier` ones."""
        layers = self.layers[sum(len(commit.layers) for commit in earlier) :]
        points = self.points[sum(len(commit.points) for commit in earlier) :]
        return {
            "layers": [asdict(layer) for layer in layers],
            "notices": [asdict(notice) for notice in self.notices],
            "points": [asdict(point) for point in points],
        }

    def replay(self, commit: Commit) -> None:
        """Report again what an earlier attempt committed."""
        self._earlier = self._on_disk
        self.deliver([LayerResult(**layer) for layer in commit.layers])
        self.deliver([Notice(**notice) for notice in commit.notices])
        for point in commit.points:
            self.point(TrainingPoint(**point))
        self._outbox.clear()

    def restore(self, store: ResumeStore, total: int) -> None:
        """Replay all of a store's commits, and say that the run goes on after them."""
        for commit in store.entries:
            self.replay(commit)
        done = min(store.done, total)
        self.notice(Notice("note", f"Resumed after {done:,} of {total:,} {store.unit}."))
        self.resume_point(store.folder, done, total, store.unit)

    def resumed(self, notice: Notice, folder: Path, done: int, total: int, unit: str) -> None:
        """Say that the run goes on from work that has no commit."""
        self._earlier = self._on_disk
        self.notice(notice)
        self.resume_point(folder, done, total, unit)

    def take_outbox(self) -> list[Event]:
        events, self._outbox = self._outbox, []
        return events

    def deliver(self, events: Sequence[Event]) -> None:
        """Report the layers and notices of another rank or an earlier attempt."""
        for event in events:
            if isinstance(event, Notice):
                self.notice(event)
                continue
            if isinstance(event, LayerResult):
                self.layers.append(event)
            self._listener(event)

    def tick(self) -> None:
        """Report the memory samples that have gathered."""
        while self._unreported:
            self._listener(self._unreported.popleft())

    def _hold(self, event: Event) -> None:
        if isinstance(event, LayerResult | LayerPortrait | Notice):
            self._outbox.append(event)

    def _watch(self) -> None:
        recent, written = [], 0.0
        while not self._ended.wait(_SAMPLE_SECONDS):
            recent.append(self._sample())
            if len(recent) * _SAMPLE_SECONDS >= _REPORT_SECONDS:
                self._keep(recent)
                recent = []
            if self.seconds >= written + 1:
                self._write_spent()
                written = self.seconds

    def _write_spent(self) -> None:
        """Until its first resume point, a run does not know whether the cost in the file is its own."""
        with self._writing, suppress(OSError):
            if self._spent_file and self._can_resume:
                (draft := self._spent_file.with_suffix(".partial")).write_text(json.dumps(asdict(self.spent)), "utf-8")
                draft.replace(self._spent_file)

    def _keep(self, recent: list[tuple[int, int]]) -> None:
        ram, on_device = map(max, zip(*recent, strict=True))
        sample = MemorySample(ram, None if self._peak_device_bytes is None else on_device, self.seconds)
        if self._feeds_plots:
            self._listener(sample)
        else:
            self._unreported.append(sample)

    def _sample(self) -> tuple[int, int]:
        ram, on_device = self._process.memory_info().rss, device_bytes(self._device) or 0
        self._peak_bytes = max(self._peak_bytes, ram)
        if self._peak_device_bytes is not None:
            self._peak_device_bytes = max(self._peak_device_bytes, on_device)
        return ram, on_device
