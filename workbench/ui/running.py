"""The jobs of one run: compressing the model, previewing its answers, and saving it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import traitlets
from traitlets import Bool, Instance, Tuple, Unicode

import workbench as wb
from workbench.api.answers import NEW_TOKENS
from workbench.engine.events import ResumePoint
from workbench.errors import WorkbenchError
from workbench.processes import Stopped, Worker
from workbench.storage.runs import new_run_folder, remove_run
from workbench.ui import tasks
from workbench.ui.code import output_name
from workbench.ui.failures import error_status
from workbench.ui.files import ModelFiles, discard_partial, locate, output_folder
from workbench.ui.jobs import Job, LatestRequest, Publish, Scheduler
from workbench.ui.libraries import libraries
from workbench.ui.run_log import RunLog
from workbench.ui.state import Settings, Status, whole_number
from workbench.units import SHARD_SIZE

STORAGE: dict[str, dict[str, Any]] = {
    "compressed": {"save_compressed": True, "sparse_format": None},
    "bitmask": {"save_compressed": True, "sparse_format": "bitmask"},
    "dense": {"save_compressed": False, "sparse_format": None},
}
"""The keywords of `Result.save` for each way to store the weights."""


@dataclass(frozen=True, eq=False)
class FinishedRun:
    """A Result, with what only the workbench that made it knows."""

    result: Any
    settings: Settings
    original: ModelFiles
    """The copy of a loaded model is kept for the latest run only."""
    plan: Any
    """None if the run was over before its plan was ready."""
    loaded_bytes: int
    """What the compressed model takes when it is loaded whole."""
    free_bytes: int
    """The memory that there is to load models into."""

    def is_from(self, model: Any) -> bool:
        if isinstance(model, str):
            return self.original.source == locate(model.strip())
        return self.settings.model is model


@dataclass(frozen=True)
class UnfinishedRun:
    """A run that ended early, and can be resumed."""

    settings: Settings
    original: ModelFiles
    point: ResumePoint


class Runner(Job):
    """Compresses the model, adds the run to the state, and goes on to its preview."""

    log = Instance(RunLog, allow_none=True, help="The events of the latest run, finished or not.")
    unfinished = Instance(UnfinishedRun, allow_none=True)
    needs_fresh_worker = True  # The memory plot must show this run's memory alone.

    def __init__(self, scheduler: Scheduler, preview: "Preview") -> None:
        super().__init__(scheduler)
        self._preview = preview
        self._settings: Settings | None = None
        self._teacher: tuple[Any, ModelFiles] | None = None
        self.state.on_change(self._share_plan, "plan_status")

    @property
    def can_resume(self) -> bool:
        return self.unfinished is not None and self.unfinished.settings == self.state.settings()

    def run(self, resume: bool = False) -> None:
        """Without `resume`, this workbench's unfinished run is deleted. The engine still resumes those of others."""
        if resume and not self.can_resume:
            raise WorkbenchError("There is no stopped run with these settings to resume. Press Run, or call `.run()`.")
        if not self.state.has_model:
            raise WorkbenchError("There is no model to compress. Type a Hub id or a folder, or set `.model`.")
        with self.lock:
            settings, log = self.state.settings(), RunLog()
            self._start("", partial(self._run, settings, log, resume), log=log)
            self._settings = settings
            self._share_plan()

    def forget_unfinished(self) -> None:
        """Stop offering to resume, after the resume store has been deleted."""
        if self.unfinished:
            self.unfinished.original.discard()
        self.unfinished = None

    def close(self) -> None:
        """Remove the copies of loaded models, and an unfinished run that only such a copy could resume."""
        self._discard_originals()
        self._teacher = None
        if self.unfinished and not isinstance(self.unfinished.settings.model, str):
            self._delete_unfinished()

    def _share_plan(self) -> None:
        """A run does not wait for its plan, so its plots get the forecast whenever that is ready."""
        state = self.state
        if self.log and state.plan_status.level == "done" and state.settings() == self._settings:
            self.log.plan = state.plan

    def _run(self, settings: Settings, log: RunLog, resume: bool, worker: Worker) -> None:
        try:
            run = self._compress(settings, log, resume, worker)
        except Exception as error:
            log.end("stopped" if isinstance(error, Stopped) else "failed")
            raise
        log.end("done")
        self.status = Status("done")
        self._discard_originals()
        self.state.update(runs=(*self.state.runs, run), job=self._preview)
        self._preview.answer_in(worker)

    def _compress(self, settings: Settings, log: RunLog, resume: bool, worker: Worker) -> FinishedRun:
        folder = new_run_folder().absolute()
        keywords = settings.keywords()
        if not resume:
            self._delete_unfinished()
        original = self.unfinished.original if self.unfinished else ModelFiles(settings.model, folder.parent)
        try:
            if (teacher := keywords.get("distill_teacher")) is not None:
                keywords["distill_teacher"] = self._teacher_source(teacher, folder.parent)
            keywords |= {"model": original.source, "recipe": settings.recipe_text, "output_dir": folder}
            worker.call(tasks.compress, log.add, **keywords)
        except Exception:
            discard_partial(folder)
            if log.resume_point:
                self.unfinished = UnfinishedRun(settings, original, log.resume_point)
            if not self.unfinished or not Path(self.unfinished.point.folder).is_dir():
                self._delete_unfinished()
                original.discard()
            remove_run(folder)
            raise
        self.unfinished = None
        with libraries():
            from workbench.api.preview import free_for_models

            result = wb.Result(folder, **settings.only("device", "trust_remote_code"))
            free_bytes = free_for_models(**settings.only("device", "max_memory"))
            return FinishedRun(result, settings, original, log.plan, result.loaded_bytes, free_bytes)

    def _teacher_source(self, teacher: Any, scratch_parent: Path) -> str:
        """A loaded teacher is copied only once, so that a run that resumes finds the same files."""
        if self._teacher is None or self._teacher[0] is not teacher:
            self._teacher = teacher, ModelFiles(teacher, scratch_parent)
        return self._teacher[1].source

    def _delete_unfinished(self) -> None:
        if self.unfinished:
            with libraries():
                from workbench.engine.resume import discard_resume_store

            discard_resume_store(Path(self.unfinished.point.folder))
        self.forget_unfinished()

    def _discard_originals(self) -> None:
        for run in self.state.runs:
            run.original.discard()


class _JobOnLatestRun(Job):
    def require_run(self) -> None:
        """Raise unless the job could start now."""
        self.scheduler.require_idle()
        if not self.state.runs:
            raise WorkbenchError("Nothing has been compressed yet. Press Run, or call `.run()` and `.wait()`.")


class Preview(_JobOnLatestRun):
    """Has the original and the latest run answer the prompts."""

    prompts = Tuple(("Hello my name is",))
    chat = Bool(False)
    new_tokens = Unicode(str(NEW_TOKENS))
    answers = Tuple()

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self.state.on_change(lambda: self.update(answers=()), "runs")

    def keywords(self) -> dict[str, Any]:
        """Return the fields as keywords of `wb.preview`."""
        keywords = {"prompts": [prompt for prompt in self.prompts if prompt.strip()], "chat": self.chat}
        if (new_tokens := whole_number(self.new_tokens, "New tokens")) is not None:
            return {**keywords, "max_new_tokens": new_tokens}
        return keywords

    def generate(self) -> None:
        self.require_run()
        self._start("", self.answer_in)

    def answer_in(self, worker: Worker) -> None:
        """Do the job's work, in the thread of a job that has the worker already."""

        def show(update: tuple[str, list[Any]]) -> None:
            doing, answers = update
            self.update(status=Status("working", doing), answers=tuple(answers))

        show(("Opening the models…", []))
        run = self.state.runs[-1]
        keywords = run.settings.only("device", "max_memory", "trust_remote_code", "revision") | self.keywords()
        answers = worker.call(tasks.preview, show, folder=run.result.folder, base=run.original.source, **keywords)
        self.update(answers=tuple(answers), status=Status("done"))


class Saver(_JobOnLatestRun):
    """Saves the latest run to a folder of the user's, and verifies the files."""

    folder = Unicode()
    max_shard_size = Unicode(SHARD_SIZE)
    storage = Unicode("compressed", help="A key of STORAGE.")
    overwrite = Bool(False)
    shards = traitlets.Any((), help="The files that saving would write, or the Status of finding that out.")
    verification = traitlets.Any(None)

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self.layouts = LatestRequest(self)
        self._suggested_folder = ""
        self.state.on_change(self._take_latest_run, "runs")
        self.on_change(self._lay_out, "max_shard_size", "storage")

    def save(self) -> None:
        with self.lock:
            self.require_run()
            keywords = {"run": self.state.runs[-1].result.folder, "overwrite": self.overwrite, **self._file_options()}
            self._start("Saving…", partial(self._save, self.folder.strip(), keywords), verification=None)

    def _save(self, name: str, keywords: dict[str, Any], worker: Worker) -> None:
        with output_folder(name, worker) as folder:
            self.verification = worker.call(tasks.save, self._show_progress, folder=folder, **keywords)
        if not self.verification.ok:
            raise WorkbenchError(f"The files in {name} failed verification.")
        self.status = Status("done", f"Saved to {name} and verified.")

    def _file_options(self) -> dict[str, Any]:
        return {"max_shard_size": self.max_shard_size, **STORAGE[self.storage]}

    def _take_latest_run(self) -> None:
        self.update(verification=None, status=Status())
        if self.state.runs and self.folder in ("", self._suggested_folder):
            self.folder = self._suggested_folder = output_name(self.state.runs[-1].settings)
        self._lay_out()

    def _lay_out(self) -> None:
        if not self.state.runs:
            return
        result, keywords = self.state.runs[-1].result, self._file_options()

        def work(publish: Publish) -> None:
            try:
                publish(shards=tuple(result.shards(**keywords)))
            except Exception as error:
                publish(shards=error_status(error))

        self.shards = Status("working", "Laying out the files…")
        self.layouts.submit(work)


def storage_named(save_compressed: bool, sparse_format: str | None) -> str:
    """Return the key of STORAGE that these keywords of `Result.save` stand for."""
    for name, keywords in STORAGE.items():
        if keywords == {"save_compressed": save_compressed, "sparse_format": sparse_format}:
            return name
    raise WorkbenchError(
        f"sparse_format={sparse_format!r} with save_compressed={save_compressed!r} is not a way to store weights. "
        "Give sparse_format='bitmask', or save_compressed=False, or neither."
    )
