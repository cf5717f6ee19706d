"""Keeps the state's model info and plan current, from a background thread."""

import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import workbench as wb
from workbench.errors import DataError, RecipeError, WorkbenchError
from workbench.processes import as_failure
from workbench.ui.editor import preset_of
from workbench.ui.failures import error_status
from workbench.ui.jobs import LatestRequest, Publish
from workbench.ui.libraries import libraries
from workbench.ui.state import SETTINGS, Fault, Problem, Settings, State, Status

_PAINT_SECONDS = 0.5
"""Lets the widget reach the browser before torch's import competes with it."""
_CAPACITY_SECONDS = 5
"""How long a reading of the free memory is kept."""


class Planner:
    """Plans again whenever a setting changes."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._requests = LatestRequest(state)
        self._info: Any = None
        self._info_key: object = None
        self._capacities_due = 0.0
        self._choices: tuple[object, dict[str, list[str]]] = None, {}
        state.on_change(lambda: state.update(info=None, plan=None, selected=""), "model")
        state.on_change(self._read_cache_again, "job")
        state.watch(self._replan, *SETTINGS)

    def refresh(self) -> None:
        """Read the model and the data again."""
        self._info_key, self._choices = None, (None, {})
        self._capacities_due = 0.0
        self._replan()

    def wait(self) -> None:
        self._requests.wait()

    def close(self) -> None:
        self._requests.cancel()

    def _replan(self) -> None:
        state = self._state
        with state.lock:
            if not state.has_model and not state.dataset and preset_of(state.recipe_text):  # There is nothing to read.
                self._requests.cancel()
                state.update(plan=None, problem=None, plan_status=Status())
                return
            self._requests.submit(partial(self._plan, state.settings(), state.has_model))
            state.plan_status = Status("working", "Reading the model's layout…" if state.has_model else "")

    def _read_cache_again(self) -> None:
        """A job that has ended may have filled it. A copy of the plan has not looked yet."""
        state = self._state

        def look(publish: Publish) -> None:
            with libraries():
                _ = plan.seconds
            publish(plan=plan)

        with state.lock:
            if not state.job and state.plan and state.plan_status.level == "done" and state.plan.disk_cache:
                plan = replace(state.plan)
                self._requests.submit(look)

    def _plan(self, settings: Settings, has_model: bool, publish: Publish) -> None:
        if "torch" not in sys.modules:
            time.sleep(_PAINT_SECONDS)
        fault: Fault = "model"
        try:
            with libraries():
                self._measure_capacities()
                info = self._model_info(settings) if has_model else None
                publish(info=info)
                fault = "plan"
                recipe = wb.Recipe.load(settings.recipe_text)
                plan = wb.plan(info, recipe, **settings.keywords()) if info else None
                if plan:
                    _ = plan.seconds  # The first reading times the processor and reads the cache. No panel waits.
        except Exception as error:
            if isinstance(error, RecipeError):
                fault = "recipe"
            elif isinstance(error, DataError):
                fault = "data"
            elif fault == "model":
                publish(info=None)
            problem = Problem(fault, error if isinstance(error, WorkbenchError) else as_failure(error))
            publish(plan=None, problem=problem, plan_status=error_status(error))
        else:
            publish(plan=plan, problem=None, plan_status=Status("done" if has_model else "idle"))
        publish(data_choices=self._data_choices(settings))

    def _data_choices(self, settings: Settings) -> dict[str, list[str]]:
        keywords = {"dataset": settings.dataset.strip(), **settings.only("dataset_config_name", "splits", "raw_kwargs")}
        if keywords["dataset"] and self._choices[0] != keywords:
            self._choices = keywords, {}
            with libraries(), suppress(WorkbenchError):  # The plan has said what is wrong.
                from workbench.data.options import DataOptions
                from workbench.data.sources import choices_for

                self._choices = keywords, choices_for(DataOptions(**keywords))
        return self._choices[1] if keywords["dataset"] else {}

    def _model_info(self, settings: Settings) -> Any:
        keywords = settings.only("revision", "base_model", "trust_remote_code")
        if self._info_key != (settings.model, keywords):
            self._info = wb.inspect(settings.model, **keywords)
            self._info_key = (settings.model, keywords)
        return self._info

    def _measure_capacities(self) -> None:
        from workbench.models.devices import capacities

        if time.monotonic() >= self._capacities_due:
            self._state.capacities = tuple(capacities())
            self._capacities_due = time.monotonic() + _CAPACITY_SECONDS
