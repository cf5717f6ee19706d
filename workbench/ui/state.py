"""Everything that one workbench knows. Panels observe it and keep no copy."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from traitlets import Any as Anything
from traitlets import Bool, Bunch, Dict, HasTraits, Instance, Tuple, Unicode

from workbench.api.answers import NEW_TOKENS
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
from workbench.errors import DataError, WorkbenchError
from workbench.units import SHARD_SIZE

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
    """One thread adds and others read. Lists only grow or are replaced, so a reader needs no lock."""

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
        """That layer, if it is done."""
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
        """In the current phase, at its pace so far. None until one of its units is done."""
        now = self.progress
        if now is None or now.done <= (first := self.phase_starts.get(now.phase, now)).done:
            return None
        pace = (now.seconds - first.seconds) / (now.done - first.done)
        return max(pace * (now.total - now.done) - (self.seconds - now.seconds), 0.0)


Activity = Literal["run", "answer", "save", "checkpoint", "fit", "compare"]
Fault = Literal["model", "data", "recipe", "plan"]

SETTINGS = ("model", "recipe_text", "dataset", "rows", "length", "options")
"""The traits that a plan depends on."""

STORAGE: dict[str, dict[str, Any]] = {
    "compressed": {"save_compressed": True, "sparse_format": None},
    "bitmask": {"save_compressed": True, "sparse_format": "bitmask"},
    "dense": {"save_compressed": False, "sparse_format": None},
}
"""The keywords of `Result.save` for each way to store the weights."""


@dataclass(frozen=True)
class Status:
    """How a piece of work stands. `details` is a traceback or a log, shown folded."""

    level: Literal["idle", "working", "done", "stopped", "error"] = "idle"
    message: str = ""
    details: str = ""


@dataclass(frozen=True)
class Problem:
    """What stands in the way of a plan, and the panel in which to correct it."""

    fault: Fault
    error: WorkbenchError


@dataclass(frozen=True)
class Settings:
    """What to plan or run, as the fields stood at one moment."""

    model: Any
    recipe_text: str
    dataset: str
    rows: str
    length: str
    options: Mapping[str, Any]

    def keywords(self) -> dict[str, Any]:
        """For `plan` and `oneshot`."""
        data = {
            "dataset": self.dataset.strip() or None,
            "num_calibration_samples": whole_number(self.rows, "Rows"),
            "max_seq_length": whole_number(self.length, "Tokens per row"),
        }
        return {**{name: value for name, value in data.items() if value is not None}, **self.options}

    def only(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}


@dataclass(frozen=True)
class Unfinished:
    """A run that ended early, with some blocks done."""

    settings: Settings
    point: ResumePoint


@dataclass(frozen=True, eq=False)
class Listing:
    """What is kept on the disk. `table` is a Comparison, or None without runs."""

    table: Any
    problems: list[str]
    unfinished_bytes: int


class State(HasTraits):
    """Any thread may set a trait. Observers run one at a time, so the last to draw has seen the last change."""

    model = Anything("", help="A Hub id, a folder or a loaded model.")
    recipe_text = Unicode()
    dataset = Unicode()
    rows = Unicode()
    length = Unicode()
    options = Dict(help="Further keywords of `plan`. Replace the dict to change one.")

    recipe_view = Unicode("steps")
    info = Anything(None)
    capacities = Tuple()
    plan = Anything(None, help="The Plan; the previous one while `plan_status` is working.")
    plan_status = Instance(Status, ())
    problem = Instance(Problem, allow_none=True)
    selected = Unicode(help="A layer's name, a block's or a pattern.")

    runtime = Unicode("vllm")
    quantize_table = Bool(True)
    fit_effort = Unicode("best")
    sensitivity = Anything(None)
    curve = Anything(None)
    trial = Anything(None, help="The Fit at the slider, which the map shows in place of the plan.")
    fit_status = Instance(Status, ())

    activity = Anything(None, help="The Activity that the child process is busy with.")
    log = Anything(None, help="The RunLog of the latest run, finished or not.")
    run_status = Instance(Status, ())
    runs = Tuple()
    unfinished = Instance(Unfinished, allow_none=True)
    loaded_bytes = Anything(None, help="What the latest run's model takes when it is loaded whole.")
    free_bytes = Anything(None, help="What there is to load models into.")

    prompts = Tuple(("Hello my name is",))
    chat = Bool(False)
    new_tokens = Unicode(str(NEW_TOKENS))
    answers = Tuple()
    answer_status = Instance(Status, ())

    folder = Unicode()
    max_shard_size = Unicode(SHARD_SIZE)
    storage = Unicode("compressed")
    overwrite = Bool(False)
    shards = Tuple()
    shards_status = Instance(Status, ())
    verification = Anything(None)
    save_status = Instance(Status, ())

    listing = Instance(Listing, allow_none=True)
    sorted_by = Tuple(("kl", True), help="A column of the listing, and whether it ascends.")
    picked = Tuple(help="The names of up to two runs.")
    run_answers = Dict()
    compare_status = Instance(Status, ())

    checkpoint = Unicode()
    dense_folder = Unicode()
    dense_overwrite = Bool(False)
    findings = Tuple(help="Summaries of the checkpoint.")
    checkpoint_status = Instance(Status, ())

    def __init__(self, **values: Any) -> None:
        self.lock = threading.RLock()
        super().__init__(**values)

    @property
    def has_model(self) -> bool:
        return not isinstance(self.model, str) or bool(self.model.strip())

    @property
    def can_resume(self) -> bool:
        return self.unfinished is not None and self.unfinished.settings == self.settings()

    def settings(self) -> Settings:
        model = self.model.strip() if isinstance(self.model, str) else self.model
        return Settings(model, self.recipe_text, self.dataset, self.rows, self.length, self.options)

    def set_options(self, **changes: Any) -> None:
        """None removes a keyword."""
        self.options = {name: value for name, value in {**self.options, **changes}.items() if value is not None}

    def error_of(self, fault: Fault) -> WorkbenchError | None:
        return self.problem.error if self.problem and self.problem.fault == fault else None

    def update(self, **values: Any) -> None:
        with self.lock:
            for name, value in values.items():
                setattr(self, name, value)

    def watch(self, draw: Callable[[], None], *names: str) -> None:
        """Call `draw` now, and whenever one of the traits changes."""
        self.observe(lambda _: draw(), list(names))
        draw()

    def notify_change(self, change: Bunch) -> None:
        with self.lock:
            super().notify_change(change)


def whole_number(text: str, label: str) -> int | None:
    """The number in a field; None if it is empty."""
    if not text.strip():
        return None
    try:
        return int(text)
    except ValueError:
        raise DataError(f"{label}: {text!r} is not a whole number. Leave it empty for the default.") from None


def storage_named(save_compressed: bool, sparse_format: str | None) -> str:
    for name, keywords in STORAGE.items():
        if keywords == {"save_compressed": save_compressed, "sparse_format": sparse_format}:
            return name
    raise WorkbenchError(
        f"sparse_format={sparse_format!r} with save_compressed={save_compressed!r} is not a way to store weights. "
        "Give sparse_format='bitmask', or save_compressed=False, or neither."
    )
