"""What all parts of one workbench share: the settings, their plan, and what is on show."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import traitlets
from traitlets import Bunch, Dict, HasTraits, Instance, Tuple, Unicode

from workbench.errors import DataError, WorkbenchError

SETTINGS = ("model", "recipe_text", "dataset", "samples", "length", "options")
"""The traits that a plan depends on."""
DATASET_OPTIONS = ("dataset_config_name", "splits", "text_column")
"""The options that describe the user's own data. They wait unused while that field is empty."""

Fault = Literal["model", "data", "recipe", "plan"]


@dataclass(frozen=True)
class Status:
    """How a piece of work stands. `details` is a traceback or a log, which is shown folded."""

    level: Literal["idle", "working", "done", "stopped", "error"] = "idle"
    message: str = ""
    details: str = ""


@dataclass(frozen=True)
class Problem:
    """The error that prevents a plan, and the panel in which to correct it."""

    fault: Fault
    error: WorkbenchError


@dataclass(frozen=True)
class Settings:
    """What to plan or run, as the fields stood at one moment."""

    model: Any
    recipe_text: str
    dataset: str
    samples: str
    length: str
    options: Mapping[str, Any]

    @property
    def has_own_data(self) -> bool:
        return bool(self.dataset.strip()) or "dataset_path" in self.options

    def keywords(self) -> dict[str, Any]:
        """Return the keywords for `plan` and `oneshot`."""
        data = {
            "dataset": self.dataset.strip() or None,
            "num_calibration_samples": whole_number(self.samples, "Rows"),
            "max_seq_length": whole_number(self.length, "Tokens per row"),
        }
        unused = () if self.has_own_data else DATASET_OPTIONS
        return _without_none(data) | {name: value for name, value in self.options.items() if name not in unused}

    def only(self, *names: str) -> dict[str, Any]:
        """Return those of the named options that are set."""
        return {name: value for name, value in self.options.items() if name in names}


class Observable(HasTraits):
    """Traits that any thread may set. Observers run under `lock`, so the last to draw has seen the last change."""

    lock = threading.RLock()
    """One for all the workbenches of a kernel, since they share their runs."""

    def update(self, **values: Any) -> None:
        """Set several traits, with no other thread's change between them."""
        with self.lock:
            for name, value in values.items():
                setattr(self, name, value)

    def on_change(self, react: Callable[[], object], *names: str) -> None:
        """Call `react` whenever one of the traits changes."""
        self.observe(lambda _: react(), list(names))

    def watch(self, draw: Callable[[], object], *names: str) -> None:
        """Call `draw` now, and whenever one of the traits changes."""
        with self.lock:
            self.on_change(draw, *names)
            draw()

    def notify_change(self, change: Bunch) -> None:
        with self.lock:
            super().notify_change(change)


class State(Observable):
    """The settings and what follows from them. Fields hold text as it was typed, also while that is not valid."""

    model = traitlets.Any("", help="A Hub id, a folder or a loaded model.")
    recipe_text = Unicode()
    dataset = Unicode()
    samples = Unicode()
    length = Unicode()
    options = Dict(help="Further keywords of `plan`. Replace the dict to change one.")

    info = traitlets.Any(None, help="The ModelInfo.")
    capacities = Tuple(help="The memory of each device.")
    data_choices = Dict(help="The data's configurations, splits and columns, by keyword.")
    plan = traitlets.Any(None, help="The Plan; the previous one while `plan_status` is working.")
    plan_status = Instance(Status, ())
    problem = Instance(Problem, allow_none=True)

    tab = Unicode("Recipe", help="The title of the tab on show.")
    recipe_view = Unicode("steps")
    run_view = Unicode("result")
    selected = Unicode(help="A layer's name, a block's or a pattern.")
    job = traitlets.Any(None, help="The Job that the worker is busy with.")

    @property
    def has_model(self) -> bool:
        return not isinstance(self.model, str) or bool(self.model.strip())

    def settings(self) -> Settings:
        model = self.model.strip() if isinstance(self.model, str) else self.model
        return Settings(model, self.recipe_text, self.dataset, self.samples, self.length, self.options)

    def set_options(self, **changes: Any) -> None:
        """Change some of the options. None removes one."""
        self.options = _without_none({**self.options, **changes})

    def error_of(self, fault: Fault) -> WorkbenchError | None:
        return self.problem.error if self.problem and self.problem.fault == fault else None


def whole_number(text: str, label: str) -> int | None:
    """Return the number in the field with that label, or None if it is empty."""
    if not text.strip():
        return None
    try:
        return int(text)
    except ValueError:
        raise DataError(f"{label}: {text!r} is not a whole number. Leave it empty for the default.") from None


def typed_list(text: str) -> list[str]:
    """Return the names in a field, which commas or semicolons part. A path that exists may hold either."""
    parts = [text] if os.path.exists(text.strip()) else re.split("[,;]", text)  # noqa: PTH110 (It never raises.)
    return [part.strip() for part in parts if part.strip()]


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
