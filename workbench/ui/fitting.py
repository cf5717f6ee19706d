"""The job behind the size slider: it measures each layer's sensitivity, and finds the best recipe for every size."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import traitlets
from traitlets import Bool, Unicode

import workbench as wb
from workbench.engine.events import Event, Progress
from workbench.errors import RecipeError, WorkbenchError
from workbench.planning.runtimes import RUNTIMES
from workbench.processes import Worker
from workbench.storage.runs import RUNS
from workbench.ui import tasks
from workbench.ui.editor import RecipeEditor
from workbench.ui.failures import error_status
from workbench.ui.files import ModelFiles, with_located_base
from workbench.ui.jobs import Job, LatestRequest, Publish, Scheduler
from workbench.ui.libraries import libraries
from workbench.ui.overrides import excluded, is_exception
from workbench.ui.state import Settings, Status, whole_number
from workbench.units import counted, parse_size

_USUAL_RUNTIME = "vllm"
_FIRST_BITS = 4.5
"""Where the slider starts."""
_IRRELEVANT = (
    "device",
    "max_memory",
    "cache",
    "evaluate",
    "evaluation_tokens",
    "effort",
    "runtime",
    "tensor_parallel_size",
)
"""The options that cannot change a sensitivity."""


class Fitter(Job):
    """The sensitivity is measured in the worker. The curve follows from it and the three choices, in a thread."""

    runtime = Unicode(_USUAL_RUNTIME)
    quantize_table = Bool(True)
    effort = Unicode("best")
    budget = Unicode(help="A size or the bits for each weight, as it was typed.")
    memory = Unicode(help="A card's memory, which takes the budget's place.")
    context = Unicode(help="With `memory`, the tokens of a sequence.")
    sensitivity = traitlets.Any(None)
    curve = traitlets.Any(None)
    trial = traitlets.Any(None, help="The Fit on show while this view is open. The map has it in place of the plan.")

    def __init__(self, scheduler: Scheduler, editor: RecipeEditor) -> None:
        super().__init__(scheduler)
        self._editor = editor
        self._curves = LatestRequest(self)
        self._measured_with: Settings | None = None
        self._size: int | None = None
        self.state.on_change(self._forget_if_stale, "model", "dataset", "samples", "length", "options")
        self._followed: str | None = None
        self.state.on_change(self._follow_runtime, "options", "recipe_text")
        self.state.on_change(self.leave, "recipe_text")
        self.state.on_change(self._find_trial, "recipe_view")
        self.on_change(lambda: self._keep_only("budget"), "budget")
        self.on_change(lambda: self._keep_only("memory"), "memory")
        self.on_change(self._find_trial, "curve", "budget", "memory", "context")
        self.on_change(self._find_curve, "sensitivity", "runtime", "quantize_table", "effort")

    def measure(self) -> None:
        if not self.state.has_model:
            raise WorkbenchError("There is no model to weigh. Type a Hub id or a folder, or set `.model`.")
        self._start("Opening the model…", partial(self._measure, self.state.settings()))

    def try_cuts(self, budget: dict[str, Any] | None = None) -> None:
        """Make the recipe a fit with a cut, if one beats fewer bits. `budget` is by default the one on show."""
        if not (budget := budget or self._typed_budget() or (self.trial and {"size": self.trial.bytes})):
            raise WorkbenchError("There is no budget. Type one, or weigh the layers and move the slider.")
        choices = {"runtime": self.runtime, "quantize_table": self.quantize_table, "effort": self.effort}
        self._start("Opening the model…", partial(self._try_cuts, self.state.settings(), budget | choices))

    def _try_cuts(self, settings: Settings, keywords: dict[str, Any], worker: Worker) -> None:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._show_progress(f"Trying cuts: {event.phase}, {event.done} of {event.total}…")

        text, cut = call_on_model(worker, tasks.fit_with_cuts, show, settings, **keywords)
        with self.lock:
            if cut:
                self._editor.load(text)
                if "runtime" in self.state.options:
                    self.state.set_options(runtime=keywords["runtime"])
            outcome = f"The recipe now has a cut: {cut}." if cut else "No cut beats fewer bits within this budget."
            self.status = Status("done", outcome)

    def forget(self) -> None:
        self._measured_with = None
        self.update(sensitivity=None, status=Status())

    def wait(self) -> None:
        """Block until the curve is ready."""
        self._curves.wait()

    def slide_to(self, size: int) -> None:
        with self.lock:
            self._size, self.budget, self.memory = size, "", ""
            self._find_trial()

    def adopt(self, fit: Any) -> None:
        self._editor.load(fit.recipe)
        if "runtime" in self.state.options:
            self.state.set_options(runtime=fit.space.runtime)
        self.leave()

    def leave(self) -> None:
        """Show the recipe's own plan again."""
        if self.state.recipe_view == "fit":
            self.state.recipe_view = "steps"

    def losses(self) -> str:
        """Say what the recipe does that the fit would not. It is empty if the fit only changes the schemes."""
        try:
            draft = self._editor.draft
        except RecipeError:
            return ""
        steps = [step for step in draft.steps if step.enabled]
        parts = [f"its {step.kind.removesuffix('Modifier')} step" for step in steps if step.family != "quantization"]
        plans = self.state.plan.steps.layers if self.state.plan else {}
        fitted = [layer.name for layer in self.trial.schemes if layer.block is not None] if self.trial else []
        if spared := sum(name in plans and not plans[name].active for name in fitted):
            parts.append(f"the exclusion of {counted(spared, 'layer')}")
        elif excluded(draft):
            parts.append("its exclusions")
        if any(step.settings.get("kv_cache_scheme") for step in steps):
            parts.append("the quantization of the KV cache")
        if any(map(is_exception, steps)):
            parts.append("the schemes that you gave on the map")
        return f"The fit replaces the whole recipe, and drops {' and '.join(parts)}." if parts else ""

    def _follow_runtime(self) -> None:
        if (runtime := self._editor.runtime) != self._followed:
            self._followed, self.runtime = runtime, runtime if runtime in RUNTIMES else _USUAL_RUNTIME

    def _keep_only(self, typed: str) -> None:
        """Of the budget and the memory, the one that was typed last holds."""
        if getattr(self, typed).strip():
            self.update(**{other: "" for other in ("budget", "memory") if other != typed})

    def _typed_budget(self) -> dict[str, Any] | None:
        """Return the fields as keywords of `Curve.at`, or None if the slider decides."""
        if self.memory.strip():
            return {"memory": self.memory.strip(), "context": whole_number(self.context, "Context")}
        return _read_budget(self.budget) if self.budget.strip() else None

    def _find_trial(self) -> None:
        curve = self.curve
        if curve is None or self.state.recipe_view != "fit":
            self.trial = None
            return
        (smallest, _), *_, (largest, _) = curve.points
        size = min(max(self._size or curve.space.bytes_at(_FIRST_BITS), smallest), largest)
        try:
            trial = curve.at(**self._typed_budget() or {"size": size})
        except WorkbenchError as error:
            self.update(trial=None, status=error_status(error))
        else:
            self.update(trial=trial, status=Status("done"))

    def _measure(self, settings: Settings, worker: Worker) -> None:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._show_progress(f"Weighing the layers: {event.done / event.total:.0%}")

        estimates, data = call_on_model(worker, tasks.sensitivity, show, settings)
        with libraries():
            from workbench.api.fit import Sensitivity

            info = wb.inspect(settings.model, **settings.only("revision", "base_model", "trust_remote_code"))
        with self.lock:
            self._measured_with = settings
            self.sensitivity = Sensitivity(info, estimates, data)
            self._forget_if_stale()

    def _forget_if_stale(self) -> None:
        if self._measured_with and _relevant(self._measured_with) != _relevant(self.state.settings()):
            self.forget()

    def _find_curve(self) -> None:
        sensitivity = self.sensitivity
        choices = {"runtime": self.runtime, "quantize_table": self.quantize_table, "effort": self.effort}

        def work(publish: Publish) -> None:
            try:
                with libraries():
                    curve = sensitivity.curve(**choices)
                    _observe_cache(curve)
                _ = curve.points  # The first reading takes a while, which a panel must not wait for.
                publish(status=Status("done"), curve=curve)
            except Exception as error:
                publish(status=error_status(error))

        self._curves.cancel()
        self.curve = None
        if sensitivity is not None:
            self._show_progress("Finding the best recipe for every size…")
            self._curves.submit(work)


def call_on_model(worker: Worker, task: Any, show: Any, settings: Settings, **more: Any) -> Any:
    """Have the worker run a task on the model, with those of the settings that `wb.sensitivity` takes."""
    with libraries():
        from workbench.api.fit import sensitivity_keywords

    keywords = with_located_base(sensitivity_keywords(settings.keywords()))
    original = ModelFiles(settings.model, RUNS.absolute())
    try:
        return worker.call(task, show, model=original.source, **keywords, **more)
    finally:
        original.discard()


def _observe_cache(curve: Any) -> None:
    """The first budget in memory builds a model, which the thread of a field's callback must not. Later ones do not."""
    from workbench.planning.serving_memory import ServingMemory

    with suppress(WorkbenchError):
        ServingMemory.of(curve.space.info.skeleton, curve.space.runtime)


def _read_budget(text: str) -> dict[str, Any]:
    """Return a typed budget as the keyword of `Curve.at`."""
    if bits := re.fullmatch(r"\s*(\d{1,9}(?:[.,]\d{1,9})?)[ -]*(?:bits?|bpw)\s*", text, re.IGNORECASE | re.ASCII):
        return {"bits": float(bits[1].replace(",", "."))}
    try:
        return {"size": parse_size(text)}
    except WorkbenchError:
        raise WorkbenchError(f"Budget: write a size such as 4GB, or 4.5 bits, in place of {text!r}.") from None


def _relevant(settings: Settings) -> Settings:
    """Return the settings without those that cannot change a sensitivity."""
    options = {name: value for name, value in settings.options.items() if name not in _IRRELEVANT}
    return replace(settings, recipe_text="", options=options)
