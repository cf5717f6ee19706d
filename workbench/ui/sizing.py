"""Fitting the recipe to a size: the layers' sensitivity, the curve that follows from it, and the slider's place."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import workbench as wb
from workbench.engine.events import Event, Progress
from workbench.engine.runs import RUNS
from workbench.errors import WorkbenchError
from workbench.ui import tasks
from workbench.ui.child import Child
from workbench.ui.editor import RecipeEditor
from workbench.ui.failures import as_failure
from workbench.ui.jobs import Jobs
from workbench.ui.latest import Latest, Publish
from workbench.ui.libraries import libraries
from workbench.ui.original import ModelInFiles
from workbench.ui.state import Settings, State, Status

_FIRST_BITS = 4.5


class Sizing:
    def __init__(self, state: State, jobs: Jobs, editor: RecipeEditor) -> None:
        self._state, self._jobs, self._editor = state, jobs, editor
        self._curves = Latest(state)
        self._weighed: Settings | None = None
        state.observe(lambda _: self._forget_if_stale(), ["model", "dataset", "rows", "length", "options"])
        state.observe(lambda _: self._trace(), ["sensitivity", "runtime", "quantize_table", "fit_effort"])
        state.observe(lambda _: state.update(trial=None), "recipe_text")

    def weigh(self) -> None:
        state = self._state
        if not state.has_model:
            raise WorkbenchError("There is no model to weigh. Type a Hub id or a folder, or set `.model`.")
        with state.lock:
            self._jobs.require_idle()
            state.fit_status = Status("working", "Opening the model…")
            self._jobs.start("fit", partial(self._weigh, state.settings()))

    def forget(self) -> None:
        self._weighed = None
        self._state.update(sensitivity=None, fit_status=Status())

    def try_size(self, size: int | str | None = None, bits: float | None = None) -> None:
        """Show the fit on the map. The recipe stays as it is."""
        if self._state.curve is None:
            raise WorkbenchError(self._state.fit_status.message or "The layers are not weighed yet. Call `.weigh()`.")
        self._state.trial = self._state.curve.at(size, bits=bits)

    def adopt(self) -> None:
        self._editor.load(self._state.trial.recipe)
        self._state.trial = None

    def wait(self) -> None:
        self._curves.wait()

    def _weigh(self, settings: Settings, child: Child) -> None:
        state, original = self._state, ModelInFiles(settings.model, RUNS.absolute())

        def show(event: Event) -> None:
            if isinstance(event, Progress):
                state.fit_status = Status("working", f"Weighing the layers: {event.done / event.total:.0%}")

        try:
            estimates, data = child.call(tasks.weigh, show, model=original.source, **_keywords(settings))
        finally:
            original.discard()
        with libraries():
            from workbench.engine.fit import Sensitivity

            survey = wb.inspect(settings.model, **settings.only("revision", "trust_remote_code"))
        with state.lock:
            self._weighed = settings
            state.sensitivity = Sensitivity(survey, estimates, data)
            self._forget_if_stale()

    def _forget_if_stale(self) -> None:
        if self._weighed and _inputs(self._weighed) != _inputs(self._state.settings()):
            self.forget()

    def _trace(self) -> None:
        state = self._state
        found, earlier = state.sensitivity, state.trial
        choices = {"runtime": state.runtime, "quantize_table": state.quantize_table, "effort": state.fit_effort}

        def work(publish: Publish) -> None:
            try:
                with libraries():
                    curve = found.curve(**choices)
                (least, _), *_, (most, _) = curve.points
                size = earlier.bytes if earlier else curve.menu.bytes_at(_FIRST_BITS)
                publish(curve=curve, trial=curve.at(min(max(size, least), most)), fit_status=Status("done"))
            except Exception as error:
                failure = as_failure(error)
                publish(fit_status=Status("error", str(failure), failure.details))

        self._curves.cancel()
        state.update(trial=None, curve=None)
        if found is not None:
            state.fit_status = Status("working", "Finding the best recipe for every size…")
            self._curves.request(work)


def _keywords(settings: Settings) -> Mapping[str, Any]:
    with libraries():
        from workbench.engine.fit import weighing_keywords

    return weighing_keywords(settings.keywords())


def _inputs(settings: Settings) -> Settings:
    """Without what cannot change a sensitivity."""
    idle = ("device", "max_memory", "evaluate", "evaluation_tokens", "effort", "runtime", "tensor_parallel_size")
    return replace(settings, recipe_text="", options={k: x for k, x in settings.options.items() if k not in idle})
