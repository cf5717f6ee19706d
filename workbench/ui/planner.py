"""Keeps the state's survey, plan and shard layout in step with its settings, from background threads."""

import sys
import time
from functools import partial
from typing import Any

import workbench as wb
from workbench.errors import DataError, RecipeError, WorkbenchError
from workbench.ui.failures import as_failure
from workbench.ui.latest import Latest, Publish
from workbench.ui.libraries import libraries
from workbench.ui.recipe_text import preset_of
from workbench.ui.state import SETTINGS, STORAGE, Fault, Problem, Settings, State, Status

_PAINT_SECONDS = 0.5
"""Lets the widget reach the browser before torch's import competes with it."""
_CAPACITY_SECONDS = 5


class Planner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._plans, self._layouts = Latest(state), Latest(state)
        self._surveyed: tuple[object, Any] = (None, None)
        self._capacities_due = 0.0
        state.observe(lambda _: state.update(survey=None, plan=None, selected=""), "model")
        state.watch(self._replan, *SETTINGS)
        state.watch(self._lay_out, "runs", "max_shard_size", "storage")

    def refresh(self) -> None:
        """Read the model and the data again."""
        self._surveyed, self._capacities_due = (None, None), 0.0
        self._replan()

    def wait(self) -> None:
        self._plans.wait()

    def close(self) -> None:
        self._plans.cancel()
        self._layouts.cancel()

    def wait_for_shards(self) -> None:
        self._layouts.wait()

    def _replan(self) -> None:
        state = self._state
        with state.lock:
            if not state.has_model and preset_of(state.recipe_text):
                self._plans.cancel()
                state.update(plan=None, problem=None, plan_status=Status())
                return
            self._plans.request(partial(self._plan, state.settings(), state.has_model))
            state.plan_status = Status("working", "Reading the model's layout…" if state.has_model else "")

    def _plan(self, settings: Settings, has_model: bool, publish: Publish) -> None:
        if "torch" not in sys.modules:
            time.sleep(_PAINT_SECONDS)
        fault: Fault = "model"
        try:
            with libraries():
                self._measure_capacities()
                survey = self._survey(settings) if has_model else None
                publish(survey=survey)
                fault = "plan"
                recipe = wb.Recipe.load(settings.recipe_text)
                plan = wb.plan(survey, recipe, **settings.keywords()) if survey else None
                _ = plan and plan.seconds  # Timing the processor is no work for a panel.
        except Exception as error:
            fault = "recipe" if isinstance(error, RecipeError) else "data" if isinstance(error, DataError) else fault
            failure = as_failure(error)
            problem = Problem(fault, error if isinstance(error, WorkbenchError) else failure)
            if fault == "model":
                publish(survey=None)
            publish(plan=None, problem=problem, plan_status=Status("error", str(failure), failure.details))
        else:
            publish(plan=plan, problem=None, plan_status=Status("done" if has_model else "idle"))

    def _survey(self, settings: Settings) -> Any:
        keywords = settings.only("revision", "trust_remote_code")
        if self._surveyed[0] != (settings.model, keywords):
            self._surveyed = (settings.model, keywords), wb.inspect(settings.model, **keywords)
        return self._surveyed[1]

    def _measure_capacities(self) -> None:
        from workbench.models.capacity import capacities

        if time.monotonic() >= self._capacities_due:
            self._state.capacities = tuple(capacities())
            self._capacities_due = time.monotonic() + _CAPACITY_SECONDS

    def _lay_out(self) -> None:
        state = self._state
        if not state.runs:
            return
        result, keywords = state.runs[-1], {"max_shard_size": state.max_shard_size, **STORAGE[state.storage]}

        def work(publish: Publish) -> None:
            try:
                publish(shards=tuple(result.shards(**keywords)), shards_status=Status("done"))
            except Exception as error:
                failure = as_failure(error)
                publish(shards=(), shards_status=Status("error", str(failure), failure.details))

        with state.lock:
            self._layouts.request(work)
            state.shards_status = Status("working", "Laying out the files…")
