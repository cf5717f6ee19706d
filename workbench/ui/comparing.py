"""The jobs of the Compare tab: measuring the runs, holding two against each other, and writing a report."""

from functools import partial
from pathlib import Path
from typing import Any

import traitlets
from traitlets import Bool, Dict, Tuple, Unicode

from workbench.engine.events import Event, Progress
from workbench.errors import WorkbenchError
from workbench.processes import Worker
from workbench.storage import runs as disk
from workbench.ui import tasks
from workbench.ui.checkpoints import checkpoint_source
from workbench.ui.files import locate
from workbench.ui.jobs import Job, Scheduler
from workbench.ui.running import Preview
from workbench.ui.runs import RunList
from workbench.ui.state import Status, typed_list, whole_number


class Comparer(Job):
    """Measures the runs on one text, and holds the selected run against another."""

    sorted_by = Tuple(("kl", True), help="A column of the table, and whether it ascends.")
    rival = traitlets.Any(None, help="The folder of the other run.")
    answers = Dict(help="For both runs and their original, by name: each prompt with its answer.")
    tool = Unicode("sweep", help="The form that is on show.")
    dataset, tokens, tasks, scoring, task_rows = (Unicode() for _ in range(5))
    path, memory, context, max_kl = (Unicode() for _ in range(4))
    include_rows, overwrite = Bool(False), Bool(False)
    written = traitlets.Any(None, help="The Summary of the last report.")

    def __init__(self, scheduler: Scheduler, runs: RunList, preview: Preview) -> None:
        super().__init__(scheduler)
        self.runs, self.preview, self._store = runs, preview, runs.store
        runs.on_change(lambda: self.update(answers={}), "run")
        self.on_change(lambda: self.update(answers={}), "rival")

    @property
    def table(self) -> Any:
        """The Comparison on show, if there is one."""
        return self._store.listing.table if self._store.listing else None

    @property
    def pair(self) -> list[str]:
        """The table's names for the selected run and its rival, as far as it has them."""
        names = {} if self.table is None else {entry.folder: name for name, entry in self.table.entries.items()}
        folders = dict.fromkeys([self.runs.run and self.runs.run.folder, self.rival])
        return [names[folder] for folder in folders if folder in names]

    def sort(self, column: str) -> None:
        """Sort by a column. A second call turns the order round."""
        self.sorted_by = column, self.sorted_by != (column, True)

    def add(self, checkpoint: str) -> None:
        """List and measure a checkpoint from elsewhere. Its original is the one in its record, or else the model."""
        source, store = checkpoint_source(checkpoint), self._store
        model = self.state.settings().model
        base = locate(model) if isinstance(model, str) else ""
        keywords = self._measuring()

        def work(worker: Worker) -> None:
            folder = worker.call(tasks.find_checkpoint, lambda _: None, source=source, has_base=bool(base))
            if Path(folder) not in map(Path.resolve, disk.kept_runs(store.root)):
                disk.set_others(disk.others(store.root) | {folder: base}, store.root)
            store.refresh()
            self._measure(worker, keywords)

        self._start("Opening the checkpoint…", work)

    def measure(self, **given: Any) -> None:
        """Measure all runs on one text, and on the tasks. `given` are keywords of `wb.compare`, over the fields."""
        self._start("Measuring…", partial(self._measure, keywords=self._measuring() | given))

    def report(self, **given: Any) -> None:
        """Write a report on the runs that share the selected one's original. `given` are keywords of `wb.report`."""
        self.scheduler.require_idle()
        selected = self.runs.finished().folder
        try:
            max_kl = float(self.max_kl) if self.max_kl.strip() else None
        except ValueError:
            raise WorkbenchError(f"max_kl={self.max_kl!r} is not a number. Write one such as 0.1.") from None
        keywords = {"path": self.path.strip() or "report.html", "memory": self.memory.strip() or None, "max_kl": max_kl}
        keywords |= {"context": whole_number(self.context, "Context"), **self._measuring()}
        keywords |= {"include_rows": self.include_rows, "overwrite": self.overwrite, **given}
        failed = [run.name for run in self._store.runs.values() if run.state == "failed"]

        def work(worker: Worker) -> None:
            arguments = {"root": self._store.root, "selected": selected, "failed": failed, **keywords}
            self.written, qualities = worker.call(tasks.write_report, self._show_measuring, **arguments)
            self._store.show_measured(qualities)
            self.status = Status("done")

        self._start("Gathering the evidence…", work, written=None, tool="report")

    def compare_answers(self) -> None:
        """Have both runs and their original answer the preview's prompts."""
        keywords = self.preview.keywords() | self.state.settings().only("device", "trust_remote_code")
        sources = self.table.sources(pair := self.pair)

        def show(update: tuple[str, list[str]]) -> None:
            name, texts = update
            if self.pair == pair:
                self.answers = self.answers | {name: list(zip(keywords["prompts"], texts, strict=True))}

        def work(worker: Worker) -> None:
            worker.call(tasks.answer_in_turn, show, sources=sources, **keywords)
            self.status = Status("done")

        self._start("Generating, one model at a time…", work, answers={})

    def _measuring(self) -> dict[str, Any]:
        """Return the fields as keywords of `wb.compare`."""
        of_tasks = {"scoring": self.scoring or None, "limit": whole_number(self.task_rows, "Rows of a task")}
        keywords = {
            "dataset": self.dataset.strip(),
            "evaluation_tokens": whole_number(self.tokens, "Held-out tokens"),
            "tasks": [{"source": task, **of_tasks} for task in typed_list(self.tasks)],
        }
        given = {name: value for name, value in keywords.items() if value or value == 0}
        return given | self.state.settings().only("device", "trust_remote_code")

    def _measure(self, worker: Worker, keywords: dict[str, Any]) -> None:
        try:
            self._store.show_measured(
                worker.call(tasks.measure, self._show_measuring, root=self._store.root, **keywords)
            )
        finally:
            self._store.refresh()
        self.status = Status("done")

    def _show_measuring(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._show_progress(f"Measuring {event.detail}: {event.done:,} of {event.total:,}…")
