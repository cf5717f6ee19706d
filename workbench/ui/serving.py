"""The job behind the Serving tab: what the plan and the selected run need of a card, and that run's speed."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import traitlets
from traitlets import Dict, Unicode

import workbench as wb
from workbench.engine.events import Event, Progress
from workbench.planning.runtimes import require_runtime
from workbench.processes import Worker
from workbench.storage.runs import others, scratch_folder
from workbench.ui import serving_tasks
from workbench.ui.failures import error_status
from workbench.ui.files import locate
from workbench.ui.jobs import Job, LatestRequest, Publish, Scheduler
from workbench.ui.libraries import libraries
from workbench.ui.runs import Run, RunList
from workbench.ui.state import Status, whole_number

LABELS = {
    "memory": "Card memory",
    "context": "Context",
    "kv_cache_dtype": "Cache type",
    "tensor_parallel_size": "GPUs",
    "runtime": "Served by",
}
"""The label of each keyword of `wb.serving` that has a control. The traits have the keywords' names."""
_COUNTS = ("context", "tensor_parallel_size")


class ServingFit(Job):
    """The figures follow from the fields, in a thread, once the tab is open. Speed is measured in the worker."""

    memory = Unicode()
    context = Unicode()
    kv_cache_dtype = Unicode()
    tensor_parallel_size = Unicode()
    runtime = Unicode()
    program = Unicode(help="llama-bench, or the interpreter that has vLLM.")
    of_plan = traitlets.Any(None, help="The plan's Serving, or the Status that says why there is none.")
    of_run = traitlets.Any(None, help="The same for the selected run. Both are None while there is nothing to judge.")
    speeds: Any = Dict(help="The Speed of each run that has been measured, by its folder.")

    def __init__(self, scheduler: Scheduler, runs: RunList) -> None:
        super().__init__(scheduler)
        self.runs = runs
        self._of_plan, self._of_run = LatestRequest(self), LatestRequest(self)
        self._is_open = False
        self._inspected: tuple[object, Any] = None, None
        self.on_change(self._judge_both, *LABELS)
        self.state.on_change(self._judge_plan, "plan")
        runs.on_change(self._judge_run, "selection")
        runs.on_change(self._forget_status, "selection")

    @property
    def speed(self) -> Any:
        """That of the selected run, or None until it has been measured."""
        return self.speeds.get(self.runs.run.folder) if self.runs.run else None

    def open(self) -> None:
        """Keep the figures current from now on."""
        with self.lock:
            if not self._is_open:
                self._is_open = True
                self._judge_both()

    def close(self) -> None:
        with self.lock:
            self._is_open = False
            self._of_plan.cancel()
            self._of_run.cancel()

    def wait(self) -> None:
        """Block until the figures are on show."""
        self._of_plan.wait()
        self._of_run.wait()

    def judge(self, plan: Any = None, **fields: Any) -> Any:
        """Fill in the fields, and return the Serving of the plan, or without one of the selected run.

        `fields` are keywords of `wb.serving`. None leaves a field as it is, and "" empties it.
        """
        given = {name: value for name, value in fields.items() if value is not None}
        if given.get("runtime"):
            require_runtime(given["runtime"])
        self.update(**{name: str(value) for name, value in given.items()})
        keywords, run = self._keywords(), None if plan else self.runs.finished()
        with libraries():
            return wb.serving(self._info_of(run) if run else plan, **keywords)

    def measure(self, program: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        """Time the selected run and its original. `keywords` are those of `wb.bench`."""
        with self.lock:
            run, typed = self.runs.finished(), {} if program is None else {"program": os.fspath(program)}
            self._start("Opening the models…", partial(self._measure, run, keywords), **typed)

    def _measure(self, run: Run, keywords: dict[str, Any], worker: Worker) -> None:
        def show(event: Event) -> None:
            if isinstance(event, Progress) and event.detail:
                self._show_progress(f"Timing {event.detail}: {event.done / event.total:.0%}")

        root, settings = self.runs.store.root, run.settings or self.state.settings()
        # The record of a run on a loaded model names a copy, and another tool's checkpoint has no record.
        is_copied = run.original and not isinstance(settings.model, str)
        base = run.original.source if run.original and is_copied else others(root).get(str(run.folder))
        own = {"base": base or None, "program": locate(self.program.strip()) if self.program.strip() else None}
        own |= {"runtime": self.runtime or None, **settings.only("trust_remote_code")}
        try:
            speed = worker.call(serving_tasks.bench, show, root=root, run=run.folder, **own | keywords)
        finally:
            if not worker.is_alive:
                with scratch_folder("bench"):  # Making one removes that of the killed worker, which may be large.
                    pass
        self.update(speeds=self.speeds | {run.folder: speed}, status=Status("done"))

    def _keywords(self) -> dict[str, Any]:
        texts = {name: getattr(self, name).strip() for name in LABELS}
        return {name: whole_number(x, LABELS[name]) if name in _COUNTS else x or None for name, x in texts.items()}

    def _info_of(self, run: Run) -> Any:
        """It is kept while the run stays selected, since the headers of a large model take seconds to read."""
        if self._inspected[0] != run.folder:
            settings = run.settings or self.state.settings()
            self._inspected = run.folder, wb.inspect(run.folder, **settings.only("trust_remote_code"))
        return self._inspected[1]

    def _judge_both(self) -> None:
        self._judge_plan()
        self._judge_run()

    def _judge_plan(self) -> None:
        plan = self.state.plan
        self._request(self._of_plan, "of_plan", (lambda: plan) if plan else None)

    def _judge_run(self) -> None:
        run = self.runs.run
        if not run or run.folder != self._inspected[0]:
            self.of_run = None
        self._request(self._of_run, "of_run", partial(self._info_of, run) if run and run.state == "done" else None)

    def _request(self, requests: LatestRequest, trait: str, subject: Callable[[], Any] | None) -> None:
        def work(publish: Publish) -> None:
            assert subject
            try:
                keywords = self._keywords()
                with libraries():
                    outcome = wb.serving(subject(), **keywords)
            except Exception as error:
                outcome = error_status(error)
            publish(**{trait: outcome})

        if subject and self._is_open:
            requests.submit(work)
        else:
            requests.cancel()
            self.update(**{trait: None})

    def _forget_status(self) -> None:
        """An error is about the run that was selected."""
        if self.state.job is not self:
            self.status = Status()
