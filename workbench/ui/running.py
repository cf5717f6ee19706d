"""The jobs of one run: compressing the model, previewing its answers, and saving it."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import traitlets
from traitlets import Bool, Dict, Tuple, Unicode

from workbench.api.answers import NEW_TOKENS
from workbench.errors import CheckpointError, WorkbenchError
from workbench.processes import Stopped, Worker
from workbench.storage.runs import new_run_folder, others, remove_run, set_name
from workbench.storage.side_files import RECORD
from workbench.ui import tasks
from workbench.ui.failures import error_status
from workbench.ui.files import (
    ModelFiles,
    discard_partial,
    locate,
    located_tasks,
    output_folder,
    short_name,
    with_located_base,
)
from workbench.ui.jobs import Job, LatestRequest, Publish, Scheduler
from workbench.ui.libraries import libraries
from workbench.ui.run_log import RunLog
from workbench.ui.runs import Details, Run, RunList, discard_store
from workbench.ui.state import Status, whole_number
from workbench.units import SHARD_SIZE

STORAGE: dict[str, dict[str, Any]] = {
    "compressed": {"save_compressed": True, "sparse_format": None},
    "bitmask": {"save_compressed": True, "sparse_format": "bitmask"},
    "dense": {"save_compressed": False, "sparse_format": None},
}
"""The keywords of `Result.save` for each way to store the weights."""
EXPORTS = {"gguf": "GGUF", "mlx": "MLX"}
"""The title of each `format` of `wb.export`."""


class Runner(Job):
    """Compresses the model as a run of the store, and goes on to its preview."""

    needs_fresh_worker = True  # The memory plot must show this run's memory alone.

    def __init__(self, scheduler: Scheduler, runs: RunList, preview: "Preview") -> None:
        super().__init__(scheduler)
        self.runs, self._store, self._preview = runs, runs.store, preview
        self._teacher: tuple[Any, ModelFiles] | None = None

    @property
    def going(self) -> Run | None:
        """This workbench's run if it has one going, or else another's, as after its cell has been run again."""
        running = self._store.running
        return next((run for run in running if run.owner is self.scheduler), running[-1] if running else None)

    @property
    def scheduler_on_show(self) -> Scheduler:
        """The one whose work the bar shows, and Stop ends."""
        going = self.going
        if not self.state.job and going and going.owner:
            return going.owner
        return self.scheduler

    @property
    def queued(self) -> list[Run]:
        """This workbench's runs that wait for their turn."""
        return [run for run in self._own_runs() if run.state == "queued"]

    @property
    def stopped(self) -> Run | None:
        """The run that can be resumed and has the settings as they stand."""
        settings = self.state.settings()
        return next((run for run in self._resumable() if run.settings == settings), None)

    def run(self) -> None:
        """Start a run. One with these settings that another workbench has started is taken up instead."""
        if not self.state.has_model:
            raise WorkbenchError("There is no model to compress. Type a Hub id or a folder, or set `.model`.")
        with self.lock:
            self.scheduler.require_idle()
            self._store.scan()
            is_loaded = not isinstance(self.state.model, str)  # It may have changed since another run copied it.
            if same := next((run for run in self._store.running if run.settings == self.state.settings()), None):
                if is_loaded:
                    raise WorkbenchError(f"{same.name} is compressing this model already. Wait for it, or stop it.")
                self._show(same)
            elif (stopped := self.stopped) and stopped.owner is not self.scheduler:
                self.begin(self._new_run() if is_loaded else stopped)
            else:
                self.start_over()

    def start_over(self) -> None:
        """Start a run, in place of a stopped one with these settings. Those with other settings stay."""
        with self.lock:
            self.scheduler.require_idle()
            stopped = self.stopped
            for run in list(self._store.runs.values()):
                if run is stopped or (run.state in ("stopped", "failed") and not run.resume_point):
                    self._store.drop(run)
            self.begin(self._new_run(stopped.name if stopped else ""), discarded=stopped)

    def resume(self, run: Run | None = None) -> None:
        """Go on with that run, or else the selected one, or the latest that can. It keeps its own settings."""
        with self.lock:
            self.scheduler.require_idle()
            self._store.scan()
            resumable = self._resumable()
            if not resumable:
                raise WorkbenchError("There is no stopped run to resume. Press Run, or call `.run()`.")
            self.begin(next((x for x in (run, self.runs.run, self.stopped) if x in resumable), resumable[-1]))

    def close(self) -> None:
        """Remove the copies of loaded models, and the stopped runs that only such a copy could resume."""
        self._teacher = None
        for run in self._own_runs():
            if run.state != "done" and not (run.resume_point and run.settings and isinstance(run.settings.model, str)):
                self._store.delete(run)
            elif run.state == "queued":
                self._store.change(run.folder, state="stopped")
            elif run.state == "done":
                self._discard_original(run)
                self._store.change(run.folder, owner=None, settings=None)

    def _new_run(self, name: str = "") -> Run:
        return Run(
            new_run_folder(root=self._store.root), name or self._store.new_name(), settings=self.state.settings()
        )

    def _own_runs(self) -> list[Run]:
        return [run for run in self._store.runs.values() if run.owner is self.scheduler]

    def _resumable(self) -> list[Run]:
        return [run for run in self._store.runs.values() if run.resume_point and run.state in ("stopped", "failed")]

    def _show(self, run: Run) -> None:
        self.runs.select(run.folder)
        self.state.update(recipe_view="steps" if self.state.recipe_view == "fit" else self.state.recipe_view)
        self.state.update(run_view="result", tab="Runs")

    def begin(self, run: Run, discarded: Run | None = None, shows: bool = True) -> None:
        """Start or resume a run. With `shows`, its plots come into view."""
        log = RunLog()
        self._start("", partial(self._run, run, log, discarded))
        self._store.put(replace(run, state="running", log=log, owner=self.scheduler, error=Status()))
        if shows:
            self._show(run)
        elif self.state.tab != "Runs" or self.state.run_view == "result":
            self.runs.select(run.folder)

    def _run(self, run: Run, log: RunLog, discarded: Run | None, worker: Worker) -> None:
        with self.lock:  # The run is in the store once `begin` lets go of it.
            folder = run.folder
        try:
            if discarded and discarded.resume_point:
                discard_store(Path(discarded.resume_point.folder))
            self._compress(run, log, worker)
        except Exception as error:
            if not (folder / RECORD).is_file():  # Or else the end came too late to undo the work.
                self._end_early(run, error)
                raise
        self._finish(folder)
        if worker.is_alive and not self.queued:
            self._preview.answer_in(self._store.runs[folder], worker)

    def _compress(self, run: Run, log: RunLog, worker: Worker) -> None:
        assert run.settings
        store, keywords = self._store, with_located_base(run.settings.keywords())
        original = run.original or ModelFiles(run.settings.model, store.root)
        store.change(run.folder, original=original)
        if (teacher := keywords.get("distill_teacher")) is not None:
            keywords["distill_teacher"] = self._teacher_source(teacher)

        if "tasks" in keywords:
            keywords["tasks"] = located_tasks(keywords["tasks"])

        def take(message: Any) -> None:
            nonlocal log
            if (updated := log.after(message)) is not log:
                store.change(run.folder, log=(log := updated))

        keywords |= {"model": original.source, "recipe": run.settings.recipe_text, "output_dir": run.folder}
        worker.call(tasks.compress, take, **keywords)

    def _end_early(self, before: Run, error: Exception) -> None:
        """`before` is the run as it was before this attempt."""
        store, folder = self._store, before.folder
        discard_partial(folder)
        run = store.runs[folder]
        assert run.log
        log = before.log if before.log and not run.log.resume_point else run.log
        point = log.resume_point if log.resume_point and Path(log.resume_point.folder).is_dir() else None
        if point is None and run.original:
            run.original.discard()
        remove_run(folder)
        with self.lock:
            for other in self._resumable():
                if point and other.resume_point and other.resume_point.folder == point.folder:
                    store.drop(other)
            log.outcome = "stopped" if isinstance(error, Stopped) else "failed"
            status = Status() if isinstance(error, Stopped) else error_status(error)
            store.change(folder, state=log.outcome, log=log, resume_point=point, error=status)
            store.refresh()

    def _finish(self, folder: Path) -> None:
        store = self._store
        for earlier in self._own_runs():
            if earlier.state == "done":
                self._discard_original(earlier)
        with self.lock:
            run = store.runs[folder]
            with suppress(CheckpointError):  # The checkpoint is whole without its name.
                set_name(folder, run.name, store.root)
            assert run.log
            run.log.outcome = "done"
            store.put(replace(run, state="done", resume_point=None), is_latest=True)
            store.refresh()
            self.status, self.state.job = Status("done"), self._preview

    def _discard_original(self, run: Run) -> None:
        if run.original:
            run.original.discard()
            self._store.change(run.folder, original=None)

    def _teacher_source(self, teacher: Any) -> str:
        """A loaded teacher is copied only once, so that a run that resumes finds the same files."""
        if self._teacher is None or self._teacher[0] is not teacher:
            self._teacher = teacher, ModelFiles(teacher, self._store.root)
        return self._teacher[1].source


class _JobOnRun(Job):
    """Acts on the selected run. Its status is about `subject`, and is shown only with that run."""

    subject = traitlets.Any(None, help="The folder of the run that it last worked on.")

    def __init__(self, scheduler: Scheduler, runs: RunList) -> None:
        super().__init__(scheduler)
        self.runs = runs

    def require_run(self) -> Run:
        """Return the selected run, or raise unless the job could start on it now."""
        self.scheduler.require_idle()
        return self.runs.finished()

    @property
    def is_about_selection(self) -> bool:
        return self.runs.run is not None and self.runs.run.folder == self.subject


class Preview(_JobOnRun):
    """Has a run and its original answer the prompts. The answers go into the store."""

    prompts = Tuple(("Hello my name is",))
    chat = Bool(False)
    new_tokens = Unicode(str(NEW_TOKENS))
    attachments = Dict(help="The path or the bytes of the image and of the recording that go with every prompt.")

    @property
    def answers(self) -> tuple[Any, ...]:
        """Those of the selected run."""
        return self.runs.store.answers.get(self.runs.run.folder, ()) if self.runs.run else ()

    def keywords(self) -> dict[str, Any]:
        """Return the fields as keywords of `wb.preview`."""
        keywords = {"prompts": [prompt for prompt in self.prompts if prompt.strip()], "chat": self.chat}
        media = getattr(self.runs.details, "media", ())
        keywords |= {kind: value for kind, value in self.attachments.items() if kind in media and value}
        if (new_tokens := whole_number(self.new_tokens, "New tokens")) is not None:
            return {**keywords, "max_new_tokens": new_tokens}
        return keywords

    def generate(self) -> None:
        with self.lock:
            self._start("", partial(self.answer_in, run := self.require_run()), subject=run.folder)

    def answer_in(self, run: Run, worker: Worker) -> None:
        """Do the job's work, in the thread of a job that has the worker already."""
        store = self.runs.store

        def show(status: Status, answers: list[Any]) -> None:
            with self.lock:
                self.update(subject=run.folder, status=status)
                store.answers = store.answers | {run.folder: tuple(answers)}

        self.update(subject=run.folder, status=Status("working", "Opening the models…"))
        settings = run.settings or self.state.settings()
        keywords = settings.only("device", "max_memory", "trust_remote_code") | self.keywords()
        keywords |= {"folder": run.folder, **self._original_of(run, worker)}
        answers = worker.call(tasks.preview, lambda update: show(Status("working", update[0]), update[1]), **keywords)
        show(Status("done"), answers)

    def _original_of(self, run: Run, worker: Worker) -> dict[str, Any]:
        """Return the keywords of `tasks.preview` for the model that the run was made from."""
        store, model = self.runs.store, self.state.settings().model
        if run.original and run.settings:
            return {"base": run.original.source, **with_located_base(run.settings.only("revision", "base_model"))}
        if not (run.folder / RECORD).is_file():
            return {"base": others(store.root)[str(run.folder)]}

        def search(*folders: str) -> dict[str, Any] | None:
            typed = with_located_base(self.state.settings().only("base_model"))
            return worker.call(tasks.find_original, lambda _: None, run=run.folder, folders=folders, **typed)

        copies = [other.original.source for other in store.runs.values() if other.original]
        found = search(*copies, *[locate(model)] if isinstance(model, str) else [])
        if not found and not isinstance(model, str):
            copy = ModelFiles(model, store.root)
            if found := search(copy.source):
                store.change(run.folder, original=copy, owner=self.scheduler)
            else:
                copy.discard()
        if not found:
            raise WorkbenchError(
                f"The model that {run.name} was made from has moved or changed, or was a loaded one. "
                "Put that model's folder in Model, or give this workbench the loaded model, and try again."
            )
        return found


class Saver(_JobOnRun):
    """Saves a run to a folder of the user's, and verifies the files."""

    folder = Unicode()
    max_shard_size = Unicode(SHARD_SIZE)
    storage = Unicode("compressed", help="A key of STORAGE or of EXPORTS.")
    overwrite = Bool(False)
    shards = traitlets.Any(Status(), help="The files that saving would write, or the Status of finding that out.")
    verification = traitlets.Any(None)

    def __init__(self, scheduler: Scheduler, runs: RunList) -> None:
        super().__init__(scheduler, runs)
        self.layouts = LatestRequest(self)
        self._suggested_folder = ""
        runs.on_change(self._suggest_folder, "run", "details")
        runs.on_change(self._lay_out, "details")
        # Leave to replace one run's copy is no leave to replace it by another run.
        runs.on_change(lambda: self.update(overwrite=False), "selection")
        self.on_change(self._lay_out, "max_shard_size", "storage")

    def save(self) -> None:
        with self.lock:
            run = self.require_run()
            keywords = {"run": run.folder, "overwrite": self.overwrite, **self._file_options()}
            work = partial(self._save, run.name, self.folder.strip(), keywords)
            self._start(f"Saving {run.name}…", work, verification=None, subject=run.folder)

    def _save(self, run_name: str, name: str, keywords: dict[str, Any], worker: Worker) -> None:
        with output_folder(name, worker) as folder:
            self.verification = worker.call(tasks.save, self._show_progress, folder=folder, **keywords)
        if not self.verification.ok:
            raise WorkbenchError(f"The files in {name} failed verification.")
        self.status = Status("done", f"Saved {run_name} to {name} and verified it.")

    def _file_options(self) -> dict[str, Any]:
        return {"max_shard_size": self.max_shard_size, **STORAGE.get(self.storage, {"format": self.storage})}

    def _suggest_folder(self) -> None:
        run, result = self.runs.run, self.runs.result_on_show
        if run and self.folder in ("", self._suggested_folder):
            source = result.source if result else "model"
            name = re.sub(r"\W+", "-", run.name.lower()).strip("-")
            self.folder = self._suggested_folder = f"{short_name(source)}-{name or 'compressed'}"

    def _lay_out(self) -> None:
        run, keywords = self.runs.run, self._file_options()
        self.layouts.cancel()
        self.shards = Status("working", "Laying out the files…")
        if run is None or not isinstance(self.runs.details, Details):
            return

        def work(publish: Publish) -> None:
            try:
                with libraries():
                    from workbench.api.export import export_layout
                    from workbench.engine.saving import shard_layout

                publish(shards=tuple((export_layout if "format" in keywords else shard_layout)(run.folder, **keywords)))
            except Exception as error:
                publish(shards=error_status(error))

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
