"""Keeping the state's model info, plan and shard layout current, from background threads."""

import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import workbench as wb
from workbench.errors import DataError, RecipeError, WorkbenchError
from workbench.ui import libraries
from workbench.ui.editor import preset_of
from workbench.ui.failures import as_failure
from workbench.ui.state import SETTINGS, STORAGE, Fault, Problem, Settings, State, Status

Publish = Callable[..., None]


class Latest:
    """Runs one request at a time, skips those that a newer one has overtaken, and drops what they still publish."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._wanted: object = None
        self._working = threading.Lock()
        self._settled = threading.Event()
        self._settled.set()

    def request(self, work: Callable[[Publish], None]) -> None:
        """`work` gets a function that sets traits of the state."""
        with self._state.lock:
            self._wanted = ticket = object()
            self._settled.clear()
        threading.Thread(target=self._serve, args=(ticket, work), daemon=True).start()

    def cancel(self) -> None:
        with self._state.lock:
            self._wanted = None
            self._settled.set()

    def wait(self) -> None:
        libraries.load()
        self._settled.wait()

    def _serve(self, ticket: object, work: Callable[[Publish], None]) -> None:
        def publish(**values: Any) -> None:
            with self._state.lock:
                if ticket is self._wanted:
                    self._state.update(**values)

        try:
            with self._working:
                if ticket is self._wanted:
                    work(publish)
        finally:
            with self._state.lock:
                if ticket is self._wanted:
                    self._settled.set()


_PAINT_SECONDS = 0.5
"""Lets the widget reach the browser before torch's import competes with it."""
_CAPACITY_SECONDS = 5


class Planner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._plans, self._layouts = Latest(state), Latest(state)
        self._surveyed: tuple[object, Any] = (None, None)
        self._capacities_due = 0.0
        state.observe(lambda _: state.update(info=None, plan=None, selected=""), "model")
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
            with libraries.libraries():
                self._measure_capacities()
                info = self._info(settings) if has_model else None
                publish(info=info)
                fault = "plan"
                recipe = wb.Recipe.load(settings.recipe_text)
                plan = wb.plan(info, recipe, **settings.keywords()) if info else None
                _ = plan and plan.seconds  # Timing the processor is no work for a panel.
        except Exception as error:
            fault = "recipe" if isinstance(error, RecipeError) else "data" if isinstance(error, DataError) else fault
            failure = as_failure(error)
            problem = Problem(fault, error if isinstance(error, WorkbenchError) else failure)
            if fault == "model":
                publish(info=None)
            publish(plan=None, problem=problem, plan_status=Status("error", str(failure), failure.details))
        else:
            publish(plan=plan, problem=None, plan_status=Status("done" if has_model else "idle"))

    def _info(self, settings: Settings) -> Any:
        keywords = settings.only("revision", "trust_remote_code")
        if self._surveyed[0] != (settings.model, keywords):
            self._surveyed = (settings.model, keywords), wb.inspect(settings.model, **keywords)
        return self._surveyed[1]

    def _measure_capacities(self) -> None:
        from workbench.models.devices import capacities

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
