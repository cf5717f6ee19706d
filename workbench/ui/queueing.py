"""Runs that wait for their turn, added one by one or as a sweep."""

import os
import re
from dataclasses import replace
from typing import Any

from traitlets import Unicode

from workbench.errors import RecipeError, WorkbenchError
from workbench.storage.runs import new_run_folder, numbered_name
from workbench.ui.failures import error_status
from workbench.ui.libraries import libraries
from workbench.ui.running import Runner
from workbench.ui.runs import Run
from workbench.ui.state import Observable, Settings, typed_list

_FIELDS = {"dataset": "dataset", "num_calibration_samples": "samples", "max_seq_length": "length"}
"""The settings that are no options, by their keywords."""


class RunQueue(Observable):
    """The next run begins when any work of this workbench ends, also if that fails. Stop holds the queue up."""

    recipes = Unicode(help="Presets and files, as typed. Left empty, the recipe in the editor.")
    grid = Unicode(help="Settings with their values, as typed.")

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner, self.state, self._store = runner, runner.state, runner.runs.store
        runner.scheduler.after_job = self.go_on

    def add(self) -> None:
        """Queue a run with the settings as they stand."""
        with self.lock:
            self._require_model()
            self._put(self._store.new_name(), self.state.settings())
            self.go_on()

    def sweep_as_typed(self) -> None:
        with libraries():
            from workbench.recipe.grid import typed_sweep

        recipes, axes = typed_list(self.recipes), re.split(r"[;\s]+(?=\w+\s*=)", self.grid.strip("; "))
        if not recipes and not any(axes):
            raise WorkbenchError("There is nothing to sweep. Name some presets, or a setting with its values.")
        self.sweep(typed_sweep(recipes or [self.state.recipe_text], list(filter(None, axes))))

    def sweep(self, recipes: Any) -> None:
        """Queue what `wb.sweep` would run. Those that this kernel has run or queued are not run again."""
        self._require_model()
        settings, runs = self.state.settings(), list[tuple[str, Settings, RecipeError | None]]()
        with libraries():
            from workbench.recipe.grid import variants_of

            for variant in variants_of(recipes):
                try:
                    runs.append((variant.name, _with(settings, variant.recipe().to_yaml(), variant.keywords), None))
                except RecipeError as error:
                    runs.append((variant.name, settings, error))
        with self.lock:
            self._store.scan()
            for name, settings, mistake in runs:
                same = next((run for run in self._store.runs.values() if run.settings == settings), None)
                if mistake:
                    self._put(name, None, state="failed", error=error_status(mistake))
                elif same is None or not isinstance(settings.model, str):  # A loaded one may have changed.
                    self._put(name, settings)
                elif same.state in ("stopped", "failed"):
                    self._store.change(same.folder, state="queued", owner=self.runner.scheduler)
            self.state.tab = "Compare"
            self.go_on()

    def go_on(self) -> None:
        """Begin the first of the queued runs, unless this workbench is busy."""
        with self.lock:
            if not self.state.job and (queued := self.runner.queued):
                self.runner.begin(queued[0], shows=False)

    def _put(self, name: str, settings: Settings | None, **fields: Any) -> None:
        name = numbered_name(name, [run.name for run in self._store.runs.values()])
        folder = new_run_folder(root=self._store.root)
        self._store.put(replace(Run(folder, name, "queued", owner=self.runner.scheduler, settings=settings), **fields))

    def _require_model(self) -> None:
        if not self.state.has_model:
            raise WorkbenchError("There is no model to compress. Type a Hub id or a folder, or set `.model`.")


def _with(settings: Settings, recipe_text: str, keywords: dict[str, Any]) -> Settings:
    if not isinstance(keywords.get("dataset", ""), str | os.PathLike | None):
        raise RecipeError("The widget takes its data as a path or a Hub id. Write it to a file, or use wb.sweep.")
    fields: Any = {_FIELDS[name]: "" if x is None else str(x) for name, x in keywords.items() if name in _FIELDS}
    options = {name: value for name, value in keywords.items() if name not in _FIELDS}
    return replace(settings, recipe_text=recipe_text, options={**settings.options, **options}, **fields)
