"""`wb.Workbench`: the panels around one state and its jobs, and a Python equivalent for each of their controls."""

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
from workbench.ui.checkpoints import CheckpointTools, RunList
from workbench.ui.code import FORMS
from workbench.ui.controls import close_all, show, styled, stylesheet
from workbench.ui.editor import RecipeEditor
from workbench.ui.fitting import Fitter
from workbench.ui.jobs import Scheduler
from workbench.ui.layout import columns, screen
from workbench.ui.overrides import LayerSelection
from workbench.ui.panels.checkpoints import checkpoint_panel, run_list_panel
from workbench.ui.panels.inputs import data_panel, model_panel
from workbench.ui.panels.plan import plan_panel
from workbench.ui.panels.preview import preview_panel
from workbench.ui.panels.recipe import recipe_panel
from workbench.ui.panels.run import result_panel, run_panel, save_panel
from workbench.ui.planner import Planner
from workbench.ui.running import Preview, Runner, Saver, storage_named
from workbench.ui.state import State, whole_number
from workbench.units import SHARD_SIZE

if TYPE_CHECKING:
    from workbench.api.answers import Answers
    from workbench.api.compare import Comparison
    from workbench.api.result import Result
    from workbench.budget.search import Fit
    from workbench.engine.events import LayerPortrait
    from workbench.planning.plan import Plan
    from workbench.recipe.recipe import Recipe


class _Clicks(anywidget.AnyWidget):
    """Sends the kernel the `data-` attributes of what is clicked in the panels' plain HTML."""

    _esm = files("workbench.ui").joinpath("clicks.js").read_text(encoding="utf-8")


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
        self._state = State()
        self.steps = RecipeEditor(self._state)
        """Add, remove, move, switch and set the recipe's steps."""
        self._selection = LayerSelection(self._state, self.steps)

        self._scheduler = Scheduler(self._state)
        self._preview = Preview(self._scheduler)
        self._runner = Runner(self._scheduler, self._preview)
        self._saver = Saver(self._scheduler)
        self._fitter = Fitter(self._scheduler, self.steps)
        self._run_list = RunList(self._scheduler, self._runner, self._preview)

        self._state.options = options
        self.model = model
        self.recipe = recipe
        self.dataset = dataset
        self.num_calibration_samples = num_calibration_samples
        self.max_seq_length = max_seq_length

        pages = {
            "Recipe": columns(
                recipe_panel(self._state, self.steps), plan_panel(self._state, self._selection, self._fitter)
            ),
            "Model and data": columns(model_panel(self._state, self.refresh), data_panel(self._state)),
            "Runs": columns(run_list_panel(self._run_list), self._latest_run_panels()),
            "Tools": checkpoint_panel(CheckpointTools(self._scheduler)),
        }
        self.children = [stylesheet(), *screen(self._state, run_panel(self._runner), pages), self._click_listener()]
        styled(self, "wb")
        self._planner = Planner(self._state)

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
        return whole_number(self._state.samples, "Rows")

    @num_calibration_samples.setter
    def num_calibration_samples(self, count: int | None) -> None:
        self._state.samples = "" if count is None else str(count)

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
        self._fitter.forget()

    def code(self, form: Literal["python", "magic", "shell"] = "python") -> str:
        """Code that does what Run would."""
        if form not in FORMS:
            raise WorkbenchError(f"There is no form {form!r}. Use {', '.join(map(repr, FORMS))}.")
        return FORMS[form](self._state.settings())

    @property
    def selected(self) -> list[str]:
        """The names of the selected layers. Set it to a layer's name, a block's or a `re:` pattern."""
        self._planner.wait()
        return [layer.name for layer in self._selection.layers()]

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
        log = self._runner.log
        if not log or not (finished := log.finished(layer)):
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
        return self._run_list.results()

    @property
    def comparison(self) -> "Comparison | None":
        """The table of the Runs panel; None while there are no runs."""
        self._run_list.refresh()
        self._run_list.wait()
        return self._run_list.table

    def add_run(self, checkpoint: str | os.PathLike[str]) -> None:
        """List a checkpoint from elsewhere among the runs, and measure it."""
        self._run_list.add(os.fspath(checkpoint))

    def delete_run(self, run: "Result | str | os.PathLike[str]") -> None:
        """Delete a run, given as a Result or its folder. A checkpoint from elsewhere only leaves the list."""
        self._run_list.delete([Path(run if isinstance(run, str | os.PathLike) else run.folder).resolve()])

    def weigh(self) -> None:
        """Find each layer's sensitivity, which the size slider needs."""
        self._fitter.measure()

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
        fitter = self._fitter
        require_runtime(runtime or fitter.runtime)
        if effort not in (None, "best", "default"):
            raise WorkbenchError(f"effort={effort!r} is not on offer here. Use 'best' or 'default'.")
        choices = {"runtime": runtime, "quantize_table": quantize_table, "effort": effort}
        fitter.update(**{name: value for name, value in choices.items() if value is not None})
        if fitter.sensitivity is None:
            if self._state.job is not fitter:
                fitter.measure()
            self.wait()
        fitter.wait()
        fitter.try_size(size, bits)
        fit = fitter.trial
        fitter.adopt_trial()
        return fit

    @property
    def answers(self) -> "list[Answers]":
        """For each prompt on show: `.prompt`, `.original`, `.compressed` and the scores of its `.tokens`."""
        return list(self._preview.answers)

    def run(self) -> None:
        """Compress the model, then have both models answer the prompts."""
        self._runner.run()

    def resume(self) -> None:
        """Go on with the run that was stopped or killed, from its last finished block."""
        self._runner.run(resume=True)

    def generate(self, prompts: str | Sequence[str], *, chat: bool = False, max_new_tokens: int | None = None) -> None:
        """Have the original and the latest result answer one prompt or several."""
        self._preview.require_run()
        self._preview.update(prompts=(prompts,) if isinstance(prompts, str) else tuple(prompts) or ("",), chat=chat)
        if max_new_tokens is not None:
            self._preview.new_tokens = str(max_new_tokens)
        self._preview.generate()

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
        self._saver.require_run()
        self._saver.update(
            storage=storage_named(save_compressed, sparse_format),
            folder=os.fspath(folder),
            max_shard_size=str(max_shard_size),
            overwrite=overwrite,
        )
        self._saver.save()

    def stop(self) -> None:
        """End the work in progress, if there is any."""
        self._scheduler.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the work in progress is over. Raises WorkbenchError if it failed, but not if it was stopped."""
        self._scheduler.wait(timeout)

    def close(self) -> None:
        """Stop all work and remove the widget. The folders of finished runs stay."""
        self._scheduler.close()
        self._runner.close()
        if self.comm is not None:
            self._planner.close()
            self._saver.layouts.cancel()
            for part in (*self.children, self.layout):
                close_all(part)
        super().close()

    def _select(self, layers: str) -> LayerSelection:
        self._planner.wait()
        self.selected = layers
        return self._selection

    def _latest_run_panels(self) -> widgets.VBox:
        """They are built after the first run, and hidden during another."""
        state, box = self._state, widgets.VBox()

        def draw() -> None:
            if state.runs and not box.children:
                box.children = [result_panel(state), preview_panel(self._preview), save_panel(self._saver)]
            show(box, state.runs and state.job is not self._runner)

        state.watch(draw, "runs", "job")
        return box

    def _click_listener(self) -> widgets.Box:
        def follow(_: object, clicked: dict[str, str], __: object) -> None:
            match clicked:
                case {"select": layers}:
                    self.selected = layers
                case {"sort": column}:
                    self._run_list.sort(column)
                case {"pick": name}:
                    self._run_list.pick(name)

        listener = _Clicks()
        listener.on_msg(follow)
        box = widgets.Box(layout={"display": "none"})
        box.children = (listener,)  # ipywidgets 7 draws nothing around a box that is made with a child that fails.
        return box

    def __repr__(self) -> str:
        model = self._state.model
        return f"Workbench({model!r})" if isinstance(model, str) else f"Workbench(<{type(model).__name__}>)"
