"""What the buttons do: running and saving, listing and comparing runs, and fitting a size."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.display import Summary
from workbench.engine.events import Event, Progress
from workbench.errors import CheckpointError, WorkbenchError
from workbench.storage import runs
from workbench.storage.runs import RUNS, new_run_folder, remove_run
from workbench.ui import tasks
from workbench.ui.child import Child
from workbench.ui.code import ModelInFiles, located, output_name, short_name
from workbench.ui.editor import RecipeEditor
from workbench.ui.failures import as_failure
from workbench.ui.jobs import Jobs
from workbench.ui.libraries import libraries
from workbench.ui.planner import Latest, Publish
from workbench.ui.state import STORAGE, Listing, RunLog, Settings, State, Status, Unfinished, whole_number


class Actions:
    def __init__(self, state: State) -> None:
        self._state = state
        self.jobs = Jobs(state)
        self._original: ModelInFiles | None = None
        self._stopped_original: ModelInFiles | None = None
        self._teacher: tuple[Any, ModelInFiles] | None = None
        self._running: Settings | None = None
        self._finished: Settings | None = None
        self._suggested_folder = ""
        state.watch(self._share_plan, "plan_status")

    def run(self, resume: bool = False) -> None:
        """Without `resume`, what this workbench left unfinished is deleted. The engine still finds what others left."""
        state = self._state
        if resume and not state.can_resume:
            raise WorkbenchError("There is no stopped run with these settings to resume. Press Run, or call `.run()`.")
        if not state.has_model:
            raise WorkbenchError("There is no model to compress. Type a Hub id or a folder, or set `.model`.")
        with state.lock:
            self.jobs.require_idle()
            self._running, log = state.settings(), RunLog()
            state.update(log=log, run_status=Status("working"))
            self._share_plan()
            self.jobs.start("run", partial(self._run, self._running, log, resume))

    def answer(self) -> None:
        self.require_result()
        self.jobs.start("answer", self._answer)

    def save(self) -> None:
        state = self._state
        with state.lock:
            self.require_result()
            keywords = {"max_shard_size": state.max_shard_size, "overwrite": state.overwrite, **STORAGE[state.storage]}
            state.update(verification=None, save_status=Status("working", "Saving…"))
            self.jobs.start("save", partial(self._save, state.folder.strip(), keywords))

    def inspect(self) -> None:
        self._open("Reading the headers…", self._inspect)

    def verify(self) -> None:
        self._open("Verifying…", self._verify)

    def decompress(self) -> None:
        self._open("Decompressing…", self._decompress)

    def rerun(self, model: str, dataset: str) -> None:
        """Either may be blank, and is then the one that the checkpoint's record names."""
        given = {name: located(text.strip()) for name, text in (("model", model), ("dataset", dataset)) if text.strip()}
        self._open("Repeating the run…", partial(self._rerun, given))

    def close(self) -> None:
        self.jobs.close()
        self._keep_original(None)
        self._teacher = None
        if self._state.unfinished and not isinstance(self._state.unfinished.settings.model, str):
            self._drop_unfinished()  # Nothing else could resume it, since it is of this workbench's copy.

    def require_result(self) -> None:
        self.jobs.require_idle()
        if not self._state.runs:
            raise WorkbenchError("Nothing has been compressed yet. Press Run, or call `.run()` and `.wait()`.")

    def _share_plan(self) -> None:
        """A run does not wait for its plan, so its plots get the forecast whenever that is ready."""
        state = self._state
        if state.plan_status.level == "done" and state.settings() == self._running:
            state.log.plan = state.plan

    def _run(self, settings: Settings, log: RunLog, resume: bool, child: Child) -> None:
        state, folder, keywords = self._state, new_run_folder().absolute(), settings.keywords()
        if not resume:
            self._drop_unfinished()
        original = self._stopped_original or ModelInFiles(settings.model, folder.parent)
        try:
            if (teacher := keywords.get("distill_teacher")) is not None:
                keywords["distill_teacher"] = self._teacher_in_files(teacher, folder.parent)
            keywords |= {"model": original.source, "recipe": settings.recipe_text, "output_dir": folder}
            child.call(tasks.compress, log.add, **keywords)
        except Exception:
            _discard_partial(folder)
            if log.resume_point:
                state.unfinished = Unfinished(settings, log.resume_point)
            if state.unfinished and Path(state.unfinished.point.folder).is_dir():
                self._stopped_original = original
            else:
                self._drop_unfinished()
                original.discard()
            remove_run(folder)
            raise
        self._stopped_original = state.unfinished = None
        with libraries():
            from workbench.api.preview import free_for_models

            result = wb.Result(folder, **settings.only("device", "trust_remote_code"))
            free = free_for_models(**settings.only("device", "max_memory"))
            state.update(loaded_bytes=result.loaded_bytes, free_bytes=free)
        log.end("done")
        self._finished = settings
        self._keep_original(original)
        self._suggest_folder(settings)
        state.update(verification=None, save_status=Status(), answers=(), run_status=Status("done"))
        state.update(runs=(*state.runs, result), activity="answer")
        self._answer(child)

    def _teacher_in_files(self, teacher: Any, scratch: Path) -> str:
        """A loaded one is copied once, so that a run that resumes finds the same files."""
        if self._teacher is None or self._teacher[0] is not teacher:
            self._teacher = teacher, ModelInFiles(os.fspath(teacher) if isinstance(teacher, Path) else teacher, scratch)
        return self._teacher[1].source

    def _drop_unfinished(self) -> None:
        if unfinished := self._state.unfinished:
            with libraries():
                from workbench.engine.resume import discard_resume_store

            discard_resume_store(Path(unfinished.point.folder))
        if self._stopped_original:
            self._stopped_original.discard()
        self._stopped_original = self._state.unfinished = None

    def _keep_original(self, original: ModelInFiles | None) -> None:
        if self._original:
            self._original.discard()
        self._original = original

    def _suggest_folder(self, settings: Settings) -> None:
        if self._state.folder in ("", self._suggested_folder):
            self._state.folder = self._suggested_folder = output_name(settings)

    def _answer(self, child: Child) -> None:
        state = self._state
        assert self._original and self._finished

        def show(update: tuple[str, list[Any]]) -> None:
            state.update(answer_status=Status("working", update[0]), answers=tuple(update[1]))

        state.update(answer_status=Status("working", "Opening the models…"), answers=())
        keywords = self._finished.only("device", "max_memory", "trust_remote_code", "revision")
        if (new_tokens := whole_number(state.new_tokens, "New tokens")) is not None:
            keywords["max_new_tokens"] = new_tokens
        keywords |= {"prompts": [prompt for prompt in state.prompts if prompt.strip()], "chat": state.chat}
        answers = child.call(tasks.preview, show, folder=state.runs[-1].folder, base=self._original.source, **keywords)
        state.update(answers=tuple(answers), answer_status=Status("done"))

    def _save(self, name: str, keywords: dict[str, Any], child: Child) -> None:
        state = self._state

        def show(message: str) -> None:
            state.save_status = Status("working", message)

        with _output(name, child) as folder:
            state.verification = child.call(tasks.save, show, run=state.runs[-1].folder, folder=folder, **keywords)
        if not state.verification.ok:
            raise WorkbenchError(f"The files in {name} failed verification.")
        state.save_status = Status("done", f"Saved to {name} and verified.")

    def _open(self, doing: str, work: Callable[[str, Child], str]) -> None:
        state, name = self._state, self._state.checkpoint.strip()

        def job(child: Child) -> None:
            if not name:
                raise WorkbenchError("Name a checkpoint: a folder or a Hub id.")
            state.checkpoint_status = Status("done", work(located(name), child))

        with state.lock:
            self.jobs.require_idle()
            state.update(findings=(), checkpoint_status=Status("working", doing))
            self.jobs.start("checkpoint", job)

    def _add_finding(self, summary: Any) -> None:
        self._state.findings = (*self._state.findings, summary)

    def _inspect(self, source: str, child: Child) -> str:
        child.call(tasks.inspect, self._add_finding, source=source, **self._state.settings().only("trust_remote_code"))
        return ""

    def _verify(self, source: str, child: Child) -> str:
        if not child.call(tasks.verify, self._add_finding, source=source):
            raise WorkbenchError("The checkpoint failed verification.")
        return "The checkpoint is sound."

    def _rerun(self, given: dict[str, str], source: str, child: Child) -> str:
        def show(update: Any) -> None:
            if isinstance(update, Progress):
                doing = f"Repeating the run: {update.phase}, {update.done} of {update.total}…"
                self._state.checkpoint_status = Status("working", doing)
            elif isinstance(update, Summary):
                self._add_finding(update)

        keywords = given | self._state.settings().only("trust_remote_code")
        with _output(str(new_run_folder()), child) as folder:
            is_identical = child.call(tasks.rerun, show, source=source, folder=folder, **keywords)
        return f"Repeated in {folder.name}, with {'the same' if is_identical else 'other'} bytes."

    def _decompress(self, source: str, child: Child) -> str:
        name = self._state.dense_folder.strip() or f"{short_name(source)}-dense"
        with _output(name, child) as folder:
            keywords = {"source": source, "folder": folder, "overwrite": self._state.dense_overwrite}
            if not child.call(tasks.decompress, self._add_finding, **keywords):
                raise WorkbenchError(f"The files in {name} failed verification.")
        return f"Decompressed to {name} and verified."


@contextmanager
def _output(name: str, child: Child) -> Iterator[Path]:
    """A folder for the child to write."""
    if not name:
        raise WorkbenchError("Name a folder to save to.")
    folder = Path(name).expanduser().absolute()
    try:
        yield folder
    except Exception:
        if not child.alive:
            _discard_partial(folder)
        raise


def _discard_partial(folder: Path) -> None:
    """Remove what a killed child leaves beside the folder that it was writing."""
    with libraries():
        from workbench.storage.staging import discard_abandoned

    with suppress(CheckpointError):  # What ended the work is the error to show.
        discard_abandoned(folder)


class Shelf:
    """It reads the disk only once `refresh` has been called, and from then on after every run."""

    def __init__(self, state: State, jobs: Jobs) -> None:
        self._state, self._jobs, self._listings = state, jobs, Latest(state)
        self._earlier, self._is_open = runs.kept_runs(), False
        state.observe(lambda _: self.refresh() if self._is_open else None, "runs")
        state.observe(lambda _: state.update(run_answers={}), "picked")

    def results(self) -> list[Any]:
        """Those that were there when the workbench was made, and its own."""
        own, earlier = [x for x in self._state.runs if x.folder.is_dir()], [x for x in self._earlier if x.is_dir()]
        if not earlier:
            return own
        with libraries():
            from workbench.api.result import opened

        return [*opened(earlier), *own]

    @property
    def table(self) -> Any:
        """The Comparison on show, if there is one."""
        return self._state.listing.table if self._state.listing else None

    def refresh(self) -> None:
        self._is_open = True
        self._listings.request(self._list)

    def wait(self) -> None:
        self._listings.wait()

    def add(self, checkpoint: str) -> None:
        """A checkpoint from elsewhere. Unless its own record names its original, that is the workbench's model."""
        state = self._state
        if not checkpoint.strip():
            raise WorkbenchError("Name a checkpoint: a folder or a Hub id.")
        base = located(state.model.strip()) if isinstance(state.model, str) and state.has_model else ""

        def work(child: Child) -> str:
            folder = child.call(tasks.admit, lambda _: None, source=located(checkpoint.strip()), has_base=bool(base))
            runs.set_others(runs.others() | {folder: base})
            self.refresh()
            return self._measure(child)

        self._start("Opening the checkpoint…", work)

    def measure(self) -> None:
        self._start("Measuring…", self._measure)

    def answer(self) -> None:
        """The picked runs and their original answer the prompts."""
        state = self._state
        prompts = [prompt for prompt in state.prompts if prompt.strip()]
        keywords: dict[str, Any] = state.settings().only("device", "trust_remote_code")
        keywords |= {"sources": self.table.sources(state.picked), "prompts": prompts, "chat": state.chat}
        if (new_tokens := whole_number(state.new_tokens, "New tokens")) is not None:
            keywords["max_new_tokens"] = new_tokens

        def show(answers: tuple[str, list[str]]) -> None:
            state.run_answers = state.run_answers | {answers[0]: list(zip(prompts, answers[1], strict=True))}

        state.run_answers = {}
        self._start("Generating, one model at a time…", lambda child: child.call(tasks.answer, show, **keywords) or "")

    def delete(self, folders: list[Path]) -> None:
        """A checkpoint from elsewhere only leaves the list."""
        state = self._state
        self._jobs.require_idle()
        try:
            for folder in folders:
                if str(folder) in (listed := runs.others()):
                    runs.set_others({name: base for name, base in listed.items() if name != str(folder)})
                    continue
                with libraries():
                    for notice in runs.delete_run(folder):
                        state.compare_status = Status("done", notice.message)
        finally:
            if state.runs and not state.runs[-1].folder.is_dir():
                # The panels for the latest run cannot go back to an earlier one, whose original may be gone.
                self._earlier += [result.folder for result in state.runs]
                state.update(runs=(), answers=())
            self.refresh()

    def delete_unfinished(self) -> None:
        self._jobs.require_idle()
        with libraries():
            from workbench.engine.resume import discard_resume_store

        for folder in (folder for folder in runs.unfinished_runs() if not folder.suffix):
            discard_resume_store(folder)
        self._state.unfinished = None
        self.refresh()

    def _start(self, doing: str, work: Callable[[Child], str]) -> None:
        state = self._state
        with state.lock:
            self._jobs.require_idle()
            state.compare_status = Status("working", doing)
            self._jobs.start("compare", lambda child: state.update(compare_status=Status("done", work(child))))

    def _measure(self, child: Child) -> str:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._state.compare_status = Status("working", f"Measuring {event.detail}…")

        try:
            child.call(
                tasks.measure, show, where=Path.cwd(), **self._state.settings().only("device", "trust_remote_code")
            )
        finally:
            self.refresh()
        return ""

    def _list(self, publish: Publish) -> None:
        try:
            if len(present := {x: base for x, base in runs.others().items() if Path(x).exists()}) < len(runs.others()):
                runs.set_others(present)
            with libraries():
                from workbench.api.compare import kept_entries, tabulate

                entries, problems = kept_entries()
                table = tabulate(entries, None, {}, None) if entries else None
        except Exception as error:
            table, problems = None, [str(as_failure(error))]
        picked = tuple(name for name in self._state.picked if table is not None and name in table.entries)
        unfinished = sum(map(runs.used_bytes, runs.unfinished_runs()))
        publish(listing=Listing(table, problems, unfinished), picked=picked)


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
            from workbench.api.fit import Sensitivity

            info = wb.inspect(settings.model, **settings.only("revision", "trust_remote_code"))
        with state.lock:
            self._weighed = settings
            state.sensitivity = Sensitivity(info, estimates, data)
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
        from workbench.api.fit import weighing_keywords

    return weighing_keywords(settings.keywords())


def _inputs(settings: Settings) -> Settings:
    """Without what cannot change a sensitivity."""
    idle = ("device", "max_memory", "evaluate", "evaluation_tokens", "effort", "runtime", "tensor_parallel_size")
    return replace(settings, recipe_text="", options={k: x for k, x in settings.options.items() if k not in idle})
