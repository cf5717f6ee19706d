"""`wb.Workbench`: the panels around one state and its jobs, and a Python equivalent for each of their controls."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import anywidget
import ipywidgets as widgets

import workbench as wb
from workbench.errors import Notice, WorkbenchError, warn
from workbench.planning.runtimes import require_runtime
from workbench.ui import libraries
from workbench.ui.checkpoints import CheckpointTools
from workbench.ui.code import FORMS
from workbench.ui.comparing import Comparer
from workbench.ui.controls import Question, close_all, columns, descendants, pages, styled, stylesheet
from workbench.ui.cutting import Cutter
from workbench.ui.editor import LayerSelection, RecipeEditor
from workbench.ui.fitting import Fitter
from workbench.ui.jobs import Scheduler
from workbench.ui.panels.bar import bar
from workbench.ui.panels.checkpoints import checkpoint_page
from workbench.ui.panels.compare import compare_page
from workbench.ui.panels.fit import fit_view
from workbench.ui.panels.inputs import data_panel, model_panel
from workbench.ui.panels.layer_map import layer_map_view
from workbench.ui.panels.plan import plan_panel
from workbench.ui.panels.recipe import recipe_panel
from workbench.ui.panels.runs import runs_page
from workbench.ui.panels.serving import serving_page
from workbench.ui.planner import Planner
from workbench.ui.queueing import RunQueue
from workbench.ui.running import EXPORTS, Preview, Runner, Saver, storage_named
from workbench.ui.runs import RunList
from workbench.ui.serving import ServingFit
from workbench.ui.state import SETTINGS, State, whole_number
from workbench.units import SHARD_SIZE

if TYPE_CHECKING:
    from workbench.api.answers import Answers
    from workbench.api.bench import Speed
    from workbench.api.comparison import Comparison
    from workbench.api.importance import Importance
    from workbench.api.result import Result
    from workbench.api.serving import Serving
    from workbench.budget.search import Fit
    from workbench.engine.events import LayerPortrait
    from workbench.planning.plan import Plan
    from workbench.recipe.recipe import Recipe


class _Behaviours(anywidget.AnyWidget):
    """Sends the kernel the `data-` attributes of what is clicked in the panels' plain HTML, and guards their keys."""

    _esm = files("workbench.ui").joinpath("behaviours.js").read_text(encoding="utf-8")


class Workbench(widgets.VBox):
    """Compress a model in a notebook: pick a recipe, see the plan, run it, compare answers and save.

    `model` is a Hub id, a folder or a loaded model, which is never changed. `options` are further keywords of
    `wb.plan`, such as `device`, `revision` or `text_column`, and hold for every run.

    The methods that start work, such as `run`, `sweep` and `save`, return at once, like their buttons, and `wait`
    blocks until it is over. `result`, `portrait`, `generate`, `answers`, `save` and `export` are about the selected
    run.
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
        self._runs = RunList(self._state)
        self._preview = Preview(self._scheduler, self._runs)
        self._runner = Runner(self._scheduler, self._runs, self._preview)
        self._queue = RunQueue(self._runner)
        self._saver = Saver(self._scheduler, self._runs)
        self._comparer = Comparer(self._scheduler, self._runs, self._preview)
        self._fitter = Fitter(self._scheduler, self.steps)
        self._cutter = Cutter(self._scheduler, self.steps)
        self._serving = ServingFit(self._scheduler, self._runs)
        self._question = Question()
        self._views_opened = 0

        self._state.options = options
        self.model = model
        self.recipe = recipe
        self.dataset = dataset
        self.num_calibration_samples = num_calibration_samples
        self.max_seq_length = max_seq_length
        if isinstance(recipe, str) and recipe == "w4a16":
            self.steps.follow_runtime()
        self._state.observe(self._follow_runtime, "options")

        self._draw()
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
        """Read the model, the data and the runs again, after they have changed."""
        self._planner.refresh()
        self._fitter.forget()
        self._runs.store.refresh()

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

    def drop(self, part: str | int) -> None:
        """Have the recipe remove a block, by its number or name, or an expert."""
        self._planner.wait()
        self._cutter.wish(part, "drop")

    def spare(self, part: str | int) -> None:
        """Have a cut with a sparsity leave a block or an expert in."""
        self._planner.wait()
        self._cutter.wish(part, "ignore")

    def weigh_parts(self) -> None:
        """Measure how much each block and expert matters, for the map and for `importance`."""
        self._cutter.measure()

    @property
    def importance(self) -> "Importance | None":
        return self._cutter.importance

    def try_cuts(self, size: int | str | None = None, **budget: Any) -> None:
        """Make the recipe a fit with a cut, if that beats fewer bits within a budget of `wb.fit`'s."""
        self._fitter.try_cuts(budget | ({} if size is None else {"size": size}))

    def portrait(self, layer: str) -> "LayerPortrait":
        """Histograms of a layer's weights before and after the selected run, and a patch of its mask."""
        run = self._runs.run or self._runs.finished()
        if portrait := self._runs.log(run).portraits.get(layer):
            return portrait
        raise WorkbenchError(f"{run.name} has no picture of {layer!r}. See `.plan.layers` for the layers' names.")

    @property
    def plan(self) -> "Plan | None":
        """The plan for the settings as they stand, or None without a model. Waits for it; raises what prevents it."""
        self._planner.wait()
        if problem := self._state.problem:
            raise problem.error
        return self._state.plan

    @property
    def runs(self) -> "list[Result]":
        """The finished runs in ./workbench-runs, oldest first. This workbench's own come last."""
        libraries.load()  # A cell may be polling for a run, which needs them to finish.
        (store := self._runs.store).scan()
        results = []
        for run in sorted(store.runs.values(), key=lambda run: run.owner is self._scheduler):
            try:
                if run.state == "done" and not store.is_elsewhere(run):
                    results.append(self._runs.result(run))
            except WorkbenchError as error:
                warn([Notice("warning", f"{run.name} is left out: {error}")])
        return results

    @property
    def selected_run(self) -> str | None:
        """The name of the selected run. Set it to a name, a folder or a Result."""
        self._runs.store.scan()
        return self._runs.run.name if self._runs.run else None

    @selected_run.setter
    def selected_run(self, run: "Result | str | os.PathLike[str]") -> None:
        self._runs.select(self._runs.find(run).folder)

    @property
    def result(self) -> "Result | None":
        """The selected run, or None if it is another tool's checkpoint. Raises WorkbenchError unless it is finished."""
        return self._runs.result(self._runs.finished())

    @property
    def comparison(self) -> "Comparison | None":
        """The table of the Compare tab; None while there are no runs."""
        self._runs.open()
        self._runs.wait()
        return self._comparer.table

    def add_run(self, checkpoint: str | os.PathLike[str]) -> None:
        """List a checkpoint from elsewhere among the runs, and measure it."""
        self._comparer.add(os.fspath(checkpoint))

    def rename_run(self, run: "Result | str | os.PathLike[str]", name: str) -> None:
        """Give another name to a run, which is given by its name, its folder or its Result."""
        self._runs.store.rename(self._runs.find(run), name)

    def delete_run(self, run: "Result | str | os.PathLike[str]") -> None:
        """Delete a run, given by its name, its folder or its Result. One from elsewhere only leaves the list."""
        with self._state.lock:
            if (found := self._runs.find(run)).state == "queued":
                self._runs.store.delete(found)
                return
        self._runner.scheduler_on_show.require_idle()
        warn(self._runs.store.delete(found))

    def delete_unfinished_runs(self) -> None:
        """Delete the finished blocks of every stopped run, also of those from earlier kernels."""
        self._runner.scheduler_on_show.require_idle()
        self._runs.store.delete_unfinished()

    def weigh(self) -> None:
        """Find each layer's sensitivity, which the size slider needs."""
        self._fitter.measure()
        self._state.update(tab="Recipe", recipe_view="fit")

    def fit(
        self,
        size: int | str | None = None,
        *,
        bits: float | None = None,
        memory: int | str | None = None,
        context: int | None = None,
        kv_cache_dtype: str | None = None,
        runtime: str | None = None,
        quantize_table: bool | None = None,
        effort: Literal["max", "best", "default"] | None = None,
    ) -> "Fit":
        """Make the recipe the one that loses least within a budget. Blocks while the layers are weighed."""
        fitter = self._fitter
        require_runtime(runtime or fitter.runtime)
        if effort not in (None, "max", "best", "default"):
            raise WorkbenchError(f"effort={effort!r} is not on offer here. Use 'max', 'best' or 'default'.")
        choices = {"runtime": runtime, "quantize_table": quantize_table, "effort": effort}
        fitter.update(**{name: value for name, value in choices.items() if value is not None})
        if fitter.sensitivity is None:
            if self._state.job is not fitter:
                fitter.measure()
            self.wait()
        fitter.wait()
        if fitter.curve is None:
            raise WorkbenchError(fitter.status.message or "The layers are not weighed yet. Call `.weigh()`.")
        fitter.adopt(
            fit := fitter.curve.at(size, bits=bits, memory=memory, context=context, kv_cache_dtype=kv_cache_dtype)
        )
        return fit

    def serving(
        self, memory: int | str | None = None, context: int | None = None, *, of_run: bool = False, **keywords: Any
    ) -> "Serving":
        """What the plan, or the selected run, needs of a card. The keywords of `wb.serving` fill in the Serving tab."""
        return self._serving.judge(None if of_run else self.plan, memory=memory, context=context, **keywords)

    def bench(self, program: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        """Time the selected run and its original in llama.cpp or vLLM. `keywords` are those of `wb.bench`."""
        self._serving.measure(program, **keywords)

    @property
    def speed(self) -> "Speed | None":
        """What `bench` has measured of the selected run."""
        return self._serving.speed

    @property
    def answers(self) -> "list[Answers]":
        """For each prompt on show: `.prompt`, `.original`, `.compressed` and the scores of its `.tokens`."""
        return list(self._preview.answers)

    def run(self) -> None:
        """Compress the model, then have both models answer the prompts."""
        self._runner.run()

    def queue(self) -> None:
        """Run the settings as they stand, once the work in progress and the runs queued before it are over."""
        self._queue.add()

    def sweep(self, recipes: Any = None) -> None:
        """Queue the runs of a list or a grid of recipes, as `wb.sweep` takes them. With none, the queue goes on."""
        if recipes is None:
            self._queue.go_on()
        else:
            self._queue.sweep(recipes)

    def measure(self, dataset: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        """Measure every run for the Compare tab. `keywords` are those of `wb.compare`, such as `tasks`."""
        self._comparer.measure(**keywords, **({} if dataset is None else {"dataset": dataset}))

    def report(self, path: str | os.PathLike[str] = "report.html", **keywords: Any) -> None:
        """Write a report on the runs of the selected run's original. `keywords` are those of `wb.report`."""
        self._comparer.report(path=Path(path).expanduser().absolute(), **keywords)

    def resume(self) -> None:
        """Go on with a run that was stopped or killed: the selected one, or else the latest."""
        self._runner.resume()

    def generate(self, prompts: str | Sequence[str], *, chat: bool = False, max_new_tokens: int | None = None) -> None:
        """Have the selected run and its original answer one prompt or several."""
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
        """Save the selected run, and verify the saved files."""
        self._saver.require_run()
        self._saver.update(
            storage=storage_named(save_compressed, sparse_format),
            folder=os.fspath(folder),
            max_shard_size=max_shard_size if isinstance(max_shard_size, str) else f"{max_shard_size}B",
            overwrite=overwrite,
        )
        self._saver.save()

    def export(self, output: str | os.PathLike[str], format: str = "gguf", *, overwrite: bool = False) -> None:
        """Write the selected run as "gguf" or "mlx" with its weights as they are, and verify the files."""
        if format not in EXPORTS:
            raise WorkbenchError(f"format={format!r} is no format to export to. Pass 'gguf' or 'mlx'.")
        self._saver.require_run()
        self._saver.update(storage=format, folder=os.fspath(output), overwrite=overwrite)
        self._saver.save()

    def stop(self) -> None:
        """End the work that the bar shows, if there is any."""
        self._runner.scheduler_on_show.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the work in progress is over. Raises WorkbenchError if it failed, but not if it was stopped."""
        self._runner.scheduler_on_show.wait(timeout)
        self._runs.wait()

    def close(self) -> None:
        """Stop this workbench's own work and remove the widget. The folders of finished runs stay."""
        if self.comm is not None:  # The garbage collector calls this again, in any thread and under any lock.
            self._scheduler.close()
            self._runs.close()
            self._runner.close()
            self._planner.close()
            self._serving.close()
            self._saver.layouts.cancel()
            for part in (*self.children, self.layout):
                close_all(part)
        super().close()

    def _follow_runtime(self, change: Any) -> None:
        if change.old.get("runtime") != change.new.get("runtime"):
            self.steps.follow_runtime()

    def _select(self, layers: str) -> LayerSelection:
        self._planner.wait()
        self.selected = layers
        return self._selection

    def _draw(self) -> None:
        state, runs, question, fitter = self._state, self._runs, self._question, self._fitter

        def recipe_page() -> widgets.Widget:
            recipe = recipe_panel(state, self.steps, lambda: fit_view(fitter, runs, question))
            plan = plan_panel(state, fitter, layer_map_view(self._selection, fitter, self._cutter, runs, question))
            return columns(recipe, plan, "wb-recipe-page")

        builders = {
            "Recipe": recipe_page,
            "Model and data": lambda: columns(model_panel(state, self.refresh), data_panel(state)),
            "Runs": lambda: runs_page(self._runner, self._preview, self._saver, self.steps, question),
            "Compare": lambda: compare_page(self._comparer, self._queue),
            "Serving": lambda: serving_page(self._serving),
            "Open a checkpoint": lambda: checkpoint_page(CheckpointTools(self._scheduler, runs)),
        }
        if self._runner.going:
            state.tab = "Runs"
        state.watch(lambda: runs.open() if state.tab in ("Runs", "Compare", "Serving") else None, "tab")
        # A question is about what was on show when it was asked.
        state.on_change(question.dismiss, *SETTINGS, "tab", "job", "selected")
        runs.on_change(question.dismiss, "selection")
        fitter.on_change(question.dismiss, "trial")

        listener = _Behaviours()
        listener.on_msg(lambda _, message, __: self._follow(message))
        hidden = widgets.Box(layout={"display": "none"})
        hidden.children = (listener,)  # ipywidgets 7 draws nothing around a box that is made with a child that fails.
        top = bar(self._runner, self._queue, fitter, question, list(builders))
        self.children = [stylesheet(), top, styled(pages(state, "tab", builders), "wb-page"), hidden]
        styled(self, "wb")

    def _follow(self, message: dict[str, str]) -> None:
        """Act on what behaviours.js sends."""
        match message:
            case {"select": layers}:
                self.selected = layers
            case {"cut": name}:
                with suppress(WorkbenchError):  # The plan shows what is wrong with a recipe that cannot be edited.
                    self._cutter.cycle(name)
            case {"sort": column}:
                self._comparer.sort(column)
            case {"run": folder}:
                self._runs.select(Path(folder))
            case {"tab": title}:
                self._state.tab = title
            case {"history": "undo"}:
                self.steps.undo()
            case {"history": "redo"}:
                self.steps.redo()
            case {"opened": _}:
                self._views_opened += 1
                if self._views_opened > 1:  # A page misses the changes that are made while it is reloading.
                    with self._state.lock:
                        for widget in descendants(self):
                            widget.send_state()

    def __repr__(self) -> str:
        model = self._state.model
        return f"Workbench({model!r})" if isinstance(model, str) else f"Workbench(<{type(model).__name__}>)"
