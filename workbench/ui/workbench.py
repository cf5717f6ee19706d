"""`wb.Workbench`: the panels around one state, and a Python equivalent for each of their controls."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import anywidget
import ipywidgets as widgets

import workbench as wb
from workbench.errors import WorkbenchError
from workbench.planning.runtimes import require_runtime
from workbench.ui import libraries
from workbench.ui.actions import Actions, Shelf, Sizing
from workbench.ui.code import FORMS
from workbench.ui.controls import close_all, row, show, styled, stylesheet
from workbench.ui.editor import RecipeEditor, Selected
from workbench.ui.panels.plan import data_panel, fit_view, model_panel, plan_panel
from workbench.ui.panels.recipe import recipe_panel
from workbench.ui.panels.runs import checkpoint_panel, preview_panel, result_panel, run_panel, runs_panel, save_panel
from workbench.ui.planner import Planner
from workbench.ui.state import State, storage_named, whole_number
from workbench.units import SHARD_SIZE

if TYPE_CHECKING:
    from workbench.api.answers import Answers
    from workbench.api.compare import Comparison
    from workbench.api.result import Result
    from workbench.budget.search import Fit
    from workbench.engine.events import LayerPortrait
    from workbench.planning.plan import Plan
    from workbench.recipe.recipe import Recipe


class Clicks(anywidget.AnyWidget):
    _esm = files("workbench.ui").joinpath("clicks.js").read_text(encoding="utf-8")


def clicks(state: State) -> widgets.Box:
    listener = Clicks()
    listener.on_msg(lambda _, content, __: follow(state, content))
    box = widgets.Box(layout={"display": "none"})
    box.children = (listener,)  # ipywidgets 7 draws nothing around a box that starts with a child that cannot load.
    return box


def follow(state: State, clicked: dict[str, str]) -> None:
    match clicked:
        case {"select": layers}:
            state.selected = layers
        case {"sort": column}:
            state.sorted_by = column, state.sorted_by != (column, True)
        case {"pick": name}:
            others = tuple(other for other in state.picked if other != name)
            state.picked = others if name in state.picked else (*others[-1:], name)


class Workbench(widgets.VBox):
    """Compress a model in a notebook: pick a recipe, see the plan, run it, compare answers and save.

    `model` is a Hub id, a folder or a loaded model, which is never changed. `options` are further keywords of
    `wb.plan`, such as `device`, `revision` or `text_column`, and hold for every run.

    `run`, `generate`, `save`, `weigh` and `add_run` return at once, like their buttons.
    `wait` blocks until the work is over.
    """

    def __init__(
        self,
        model: Any = None,
        recipe: Any = "w4a16",
        *,
        dataset: str | os.PathLike[str] | None = None,
        num_calibration_samples: int | None = None,
        max_seq_length: int | None = None,
        **options: Any,
    ) -> None:
        libraries.schedule_loading()
        super().__init__()
        self._state = state = State(options=options)
        self._actions = actions = Actions(state)
        self.steps = RecipeEditor(state)
        """Add, remove, move, switch and set the recipe's steps."""
        self._selected = Selected(state, self.steps)
        self._sizing, self._shelf = Sizing(state, actions.jobs, self.steps), Shelf(state, actions.jobs)
        self.model, self.recipe, self.dataset = model, recipe, dataset
        self.num_calibration_samples, self.max_seq_length = num_calibration_samples, max_seq_length

        outcome = widgets.VBox()

        def draw_outcome() -> None:
            if state.runs and not outcome.children:
                outcome.children = [result_panel(state), preview_panel(state, actions), save_panel(state, actions)]
            show(outcome, state.runs and state.activity != "run")

        state.watch(draw_outcome, "runs", "activity")
        self.children = [
            stylesheet(),
            styled(row(model_panel(state, self.refresh), data_panel(state)), "wb-setup"),
            recipe_panel(state, self.steps),
            plan_panel(state, self._selected, fit_view(state, self._sizing, actions.jobs)),
            run_panel(state, actions),
            outcome,
            runs_panel(state, self._shelf, actions.jobs),
            checkpoint_panel(state, actions),
            clicks(state),
        ]
        styled(self, "wb")
        self._planner = Planner(state)

    @property
    def model(self) -> Any:
        return self._state.model if self._state.has_model else None

    @model.setter
    def model(self, model: Any) -> None:
        self._state.model = os.fspath(model) if isinstance(model, os.PathLike) else "" if model is None else model

    @property
    def recipe(self) -> "Recipe":
        """The recipe in the editor. Set it to anything that `Recipe.load` takes."""
        self._planner.wait()
        return wb.Recipe.load(self._state.recipe_text)

    @recipe.setter
    def recipe(self, recipe: Any) -> None:
        self.steps.load(recipe)

    @property
    def dataset(self) -> str | None:
        """A file, a folder or a Hub dataset; None for the built-in set."""
        return self._state.dataset or None

    @dataset.setter
    def dataset(self, dataset: str | os.PathLike[str] | None) -> None:
        if not isinstance(dataset, str | os.PathLike | None):
            raise WorkbenchError(
                f"The widget takes its data as a path or a Hub id, not as a {type(dataset).__name__}. "
                "Write it to a file, or pass it to wb.oneshot or %%compress."
            )
        self._state.dataset = os.fspath(dataset or "")

    @property
    def num_calibration_samples(self) -> int | None:
        return whole_number(self._state.rows, "Rows")

    @num_calibration_samples.setter
    def num_calibration_samples(self, count: int | None) -> None:
        self._state.rows = "" if count is None else str(count)

    @property
    def max_seq_length(self) -> int | None:
        return whole_number(self._state.length, "Tokens per row")

    @max_seq_length.setter
    def max_seq_length(self, length: int | None) -> None:
        self._state.length = "" if length is None else str(length)

    def configure(self, **options: Any) -> None:
        """Change the further keywords of `wb.plan`. None removes one."""
        for name in ("dataset", "num_calibration_samples", "max_seq_length"):
            if name in options:
                setattr(self, name, options.pop(name))
        self._state.set_options(**options)

    def refresh(self) -> None:
        """Read the model and the data again, after they have changed."""
        self._planner.refresh()
        self._sizing.forget()

    def code(self, form: Literal["python", "magic", "shell"] = "python") -> str:
        """Code that does what Run would."""
        if form not in FORMS:
            raise WorkbenchError(f"There is no form {form!r}. Use {', '.join(map(repr, FORMS))}.")
        return FORMS[form](self._state.settings())

    @property
    def selected(self) -> list[str]:
        """The names of the selected layers. Set it to a layer's name, a block's or a `re:` pattern."""
        self._planner.wait()
        return [layer.name for layer in self._selected.layers()]

    @selected.setter
    def selected(self, layers: str | None) -> None:
        self._state.selected = layers or ""

    def exclude(self, layers: str) -> None:
        """Have every step leave these layers alone."""
        self._select(layers).exclude()

    def override(self, layers: str, scheme: str) -> None:
        """Give these layers another scheme, such as "W8A16"."""
        self._select(layers).give(scheme)

    def reset(self, layers: str) -> None:
        """Treat these layers like the rest again."""
        self._select(layers).reset()

    def portrait(self, layer: str) -> "LayerPortrait":
        """Histograms of a layer's weights before and after the latest run, and a patch of its mask."""
        if not self._state.log or not (finished := self._state.log.finished(layer)):
            raise WorkbenchError(f"{layer!r} is not a layer that the latest run has finished. See `.plan.layers`.")
        return finished[0]

    @property
    def plan(self) -> "Plan | None":
        """The plan for the settings as they stand, or None without a model. Waits for it; raises what prevents it."""
        self._planner.wait()
        if problem := self._state.problem:
            raise problem.error
        return self._state.plan

    @property
    def runs(self) -> "list[Result]":
        """The runs that ./workbench-runs kept when this workbench was made, and then its own."""
        libraries.load()  # A cell may be polling for a run, which needs them to finish.
        return self._shelf.results()

    @property
    def comparison(self) -> "Comparison | None":
        """The table of the Runs panel; None while there are no runs."""
        self._shelf.refresh()
        self._shelf.wait()
        return self._shelf.table

    def add_run(self, checkpoint: str | os.PathLike[str]) -> None:
        """List a checkpoint from elsewhere among the runs, and measure it."""
        self._shelf.add(os.fspath(checkpoint))

    def delete_run(self, run: "Result | str | os.PathLike[str]") -> None:
        """Delete a run, given as a Result or its folder. A checkpoint from elsewhere only leaves the list."""
        self._shelf.delete([Path(run if isinstance(run, str | os.PathLike) else run.folder).resolve()])

    def weigh(self) -> None:
        """Find each layer's sensitivity, which the size slider needs."""
        self._sizing.weigh()

    def fit(
        self,
        size: int | str | None = None,
        *,
        bits: float | None = None,
        runtime: str | None = None,
        quantize_table: bool | None = None,
        effort: Literal["best", "default"] | None = None,
    ) -> "Fit":
        """Make the recipe the one that loses least within a budget. Blocks while the layers are weighed."""
        state, given = self._state, {"runtime": runtime, "quantize_table": quantize_table, "fit_effort": effort}
        require_runtime(runtime or state.runtime)
        if effort not in (None, "best", "default"):
            raise WorkbenchError(f"effort={effort!r} is not on offer here. Use 'best' or 'default'.")
        state.update(**{name: value for name, value in given.items() if value is not None})
        if state.sensitivity is None:
            if state.activity != "fit":
                self.weigh()
            self.wait()
        self._sizing.wait()
        self._sizing.try_size(size, bits)
        found = state.trial
        self._sizing.adopt()
        return found

    @property
    def answers(self) -> "list[Answers]":
        """For each prompt on show: `.prompt`, `.original`, `.compressed` and the scores of its `.tokens`."""
        return list(self._state.answers)

    def run(self) -> None:
        """Compress the model, then have both models answer the prompts."""
        self._actions.run()

    def resume(self) -> None:
        """Go on with the run that was stopped or killed, from its last finished block."""
        self._actions.run(resume=True)

    def generate(self, prompts: str | Sequence[str], *, chat: bool = False, max_new_tokens: int | None = None) -> None:
        """Have the original and the latest result answer one prompt or several."""
        self._actions.require_result()
        self._state.update(prompts=(prompts,) if isinstance(prompts, str) else tuple(prompts) or ("",), chat=chat)
        if max_new_tokens is not None:
            self._state.new_tokens = str(max_new_tokens)
        self._actions.answer()

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        max_shard_size: int | str = SHARD_SIZE,
        save_compressed: bool = True,
        sparse_format: str | None = None,
    ) -> None:
        """Save the latest result, and verify the saved files."""
        self._actions.require_result()
        self._state.update(
            storage=storage_named(save_compressed, sparse_format),
            folder=os.fspath(folder),
            max_shard_size=str(max_shard_size),
            overwrite=overwrite,
        )
        self._actions.save()

    def stop(self) -> None:
        """End the work in progress, if there is any."""
        self._actions.jobs.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the work in progress is over. Raises WorkbenchError if it failed, but not if it was stopped."""
        self._actions.jobs.wait(timeout)

    def close(self) -> None:
        """Stop all work and remove the widget. The folders of finished runs stay."""
        self._actions.close()
        if self.comm is not None:
            self._planner.close()
            for part in (*self.children, self.layout):
                close_all(part)
        super().close()

    def _select(self, layers: str) -> Selected:
        self._planner.wait()
        self.selected = layers
        return self._selected

    def __repr__(self) -> str:
        model = self._state.model
        return f"Workbench({model!r})" if isinstance(model, str) else f"Workbench(<{type(model).__name__}>)"
