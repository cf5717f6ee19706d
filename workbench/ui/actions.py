"""What the buttons that need the child process do."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.display import Summary
from workbench.engine.events import Progress
from workbench.engine.runs import new_run_folder, remove_run
from workbench.errors import CheckpointError, WorkbenchError
from workbench.ui import tasks
from workbench.ui.child import Child
from workbench.ui.code import output_name
from workbench.ui.jobs import Jobs
from workbench.ui.libraries import libraries
from workbench.ui.original import ModelInFiles, located, short_name
from workbench.ui.run_log import RunLog
from workbench.ui.state import STORAGE, Settings, State, Status, Unfinished, whole_number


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
            from workbench.engine.preview import free_for_models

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
                from workbench.engine.running.journal import discard_journal

            discard_journal(Path(unfinished.point.folder))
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
        from workbench.checkpoint.staging import discard_abandoned

    with suppress(CheckpointError):  # What ended the work is the error to show.
        discard_abandoned(folder)
