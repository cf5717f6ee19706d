"""The job behind the size slider: it measures each layer's sensitivity, and finds the best recipe for every size."""

from dataclasses import replace
from functools import partial

import traitlets
from traitlets import Bool, Unicode

import workbench as wb
from workbench.engine.events import Event, Progress
from workbench.errors import WorkbenchError
from workbench.processes import Worker
from workbench.storage.runs import RUNS
from workbench.ui import tasks
from workbench.ui.editor import RecipeEditor
from workbench.ui.failures import error_status
from workbench.ui.files import ModelFiles
from workbench.ui.jobs import Job, LatestRequest, Publish, Scheduler
from workbench.ui.libraries import libraries
from workbench.ui.state import Settings, Status

_FIRST_BITS = 4.5
"""Where the slider starts."""
_IRRELEVANT = ("device", "max_memory", "evaluate", "evaluation_tokens", "effort", "runtime", "tensor_parallel_size")
"""The options that cannot change a sensitivity."""


class Fitter(Job):
    """The sensitivity is measured in the worker. The curve follows from it and the three choices, in a thread."""

    runtime = Unicode("vllm")
    quantize_table = Bool(True)
    effort = Unicode("best")
    sensitivity = traitlets.Any(None)
    curve = traitlets.Any(None)
    trial = traitlets.Any(None, help="The Fit at the slider, which the layer map shows in place of the plan.")

    def __init__(self, scheduler: Scheduler, editor: RecipeEditor) -> None:
        super().__init__(scheduler)
        self._editor = editor
        self._curves = LatestRequest(self)
        self._measured_with: Settings | None = None
        self.state.on_change(self._forget_if_stale, "model", "dataset", "samples", "length", "options")
        self.state.on_change(self.drop_trial, "recipe_text")
        self.on_change(self._find_curve, "sensitivity", "runtime", "quantize_table", "effort")

    def measure(self) -> None:
        if not self.state.has_model:
            raise WorkbenchError("There is no model to weigh. Type a Hub id or a folder, or set `.model`.")
        self._start("Opening the model…", partial(self._measure, self.state.settings()))

    def forget(self) -> None:
        self._measured_with = None
        self.update(sensitivity=None, status=Status())

    def wait(self) -> None:
        """Block until the curve is ready."""
        self._curves.wait()

    def try_size(self, size: int | str | None = None, bits: float | None = None) -> None:
        """Show a fit on the layer map. The recipe stays as it is."""
        if self.curve is None:
            raise WorkbenchError(self.status.message or "The layers are not weighed yet. Call `.weigh()`.")
        self.trial = self.curve.at(size, bits=bits)

    def adopt_trial(self) -> None:
        self._editor.load(self.trial.recipe)
        self.drop_trial()

    def drop_trial(self) -> None:
        self.trial = None

    def _measure(self, settings: Settings, worker: Worker) -> None:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._show_progress(f"Weighing the layers: {event.done / event.total:.0%}")

        with libraries():
            from workbench.api.fit import Sensitivity, sensitivity_keywords

        keywords = sensitivity_keywords(settings.keywords())
        original = ModelFiles(settings.model, RUNS.absolute())
        try:
            estimates, data = worker.call(tasks.sensitivity, show, model=original.source, **keywords)
        finally:
            original.discard()
        with libraries():
            info = wb.inspect(settings.model, **settings.only("revision", "trust_remote_code"))
        with self.lock:
            self._measured_with = settings
            self.sensitivity = Sensitivity(info, estimates, data)
            self._forget_if_stale()

    def _forget_if_stale(self) -> None:
        if self._measured_with and _relevant(self._measured_with) != _relevant(self.state.settings()):
            self.forget()

    def _find_curve(self) -> None:
        sensitivity, earlier_trial = self.sensitivity, self.trial
        choices = {"runtime": self.runtime, "quantize_table": self.quantize_table, "effort": self.effort}

        def work(publish: Publish) -> None:
            try:
                with libraries():
                    curve = sensitivity.curve(**choices)
                (smallest, _), *_, (largest, _) = curve.points
                size = earlier_trial.bytes if earlier_trial else curve.space.bytes_at(_FIRST_BITS)
                trial = curve.at(min(max(size, smallest), largest))
                publish(curve=curve, trial=trial, status=Status("done"))
            except Exception as error:
                publish(status=error_status(error))

        self._curves.cancel()
        self.update(trial=None, curve=None)
        if sensitivity is not None:
            self._show_progress("Finding the best recipe for every size…")
            self._curves.submit(work)


def _relevant(settings: Settings) -> Settings:
    """Return the settings without those that cannot change a sensitivity."""
    options = {name: value for name, value in settings.options.items() if name not in _IRRELEVANT}
    return replace(settings, recipe_text="", options=options)
