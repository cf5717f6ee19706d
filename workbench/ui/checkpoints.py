"""The jobs on checkpoints that are on the disk already: comparing runs, and the tools for any one checkpoint."""

from pathlib import Path
from typing import Any

import traitlets
from traitlets import Dict, Tuple

from workbench.display import Summary
from workbench.engine.events import Event, Progress
from workbench.errors import WorkbenchError
from workbench.processes import Worker
from workbench.storage import runs as disk
from workbench.ui import tasks
from workbench.ui.files import locate, output_folder, short_name
from workbench.ui.jobs import Job, Scheduler
from workbench.ui.running import Preview
from workbench.ui.runs import RunList
from workbench.ui.state import Status


class Comparer(Job):
    """Measures the runs on one text, and holds the selected run against another."""

    sorted_by = Tuple(("kl", True), help="A column of the table, and whether it ascends.")
    rival = traitlets.Any(None, help="The folder of the other run.")
    answers = Dict(help="For both runs and their original, by name: each prompt with its answer.")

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
        source, store = _source(checkpoint), self._store
        model = self.state.settings().model
        base = locate(model) if isinstance(model, str) else ""

        def work(worker: Worker) -> None:
            folder = worker.call(tasks.find_checkpoint, lambda _: None, source=source, has_base=bool(base))
            if Path(folder) not in map(Path.resolve, disk.kept_runs(store.root)):
                disk.set_others(disk.others(store.root) | {folder: base}, store.root)
            store.refresh()
            self._measure(worker)

        self._start("Opening the checkpoint…", work)

    def measure(self) -> None:
        """Measure all runs on one text."""
        self._start("Measuring…", self._measure)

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

    def _measure(self, worker: Worker) -> None:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._show_progress(f"Measuring {event.detail}…")

        keywords = self.state.settings().only("device", "trust_remote_code")
        try:
            worker.call(tasks.measure, show, root=self._store.root, **keywords)
        finally:
            self._store.refresh()
        self.status = Status("done")


class CheckpointTools(Job):
    """Inspects, verifies, decompresses or repeats a checkpoint, which each method takes as a folder or a Hub id."""

    summaries = Tuple(help="What the latest tool has to say.")

    def __init__(self, scheduler: Scheduler, runs: RunList) -> None:
        super().__init__(scheduler)
        self._store = runs.store

    def inspect(self, checkpoint: str, base_model: str = "") -> None:
        def work(worker: Worker) -> None:
            worker.call(tasks.inspect, self._show, source=_source(checkpoint), **self._keywords(base_model=base_model))
            self.status = Status("done")

        self._start("Reading the headers…", work, summaries=())

    def verify(self, checkpoint: str) -> None:
        def work(worker: Worker) -> None:
            if not worker.call(tasks.verify, self._show, source=_source(checkpoint)):
                raise WorkbenchError("The checkpoint failed verification.")
            self.status = Status("done", "The checkpoint is sound.")

        self._start("Verifying…", work, summaries=())

    def decompress(self, checkpoint: str, to: str, overwrite: bool, base_model: str = "") -> None:
        keywords = self._keywords(base_model=base_model) | {"overwrite": overwrite}

        def work(worker: Worker) -> None:
            source = _source(checkpoint)
            name = to.strip() or f"{short_name(source)}-dense"
            with output_folder(name, worker) as folder:
                if not worker.call(tasks.decompress, self._show, source=source, folder=folder, **keywords):
                    raise WorkbenchError(f"The files in {name} failed verification.")
            self.status = Status("done", f"Decompressed to {name} and verified.")

        self._start("Decompressing…", work, summaries=())

    def rerun(self, checkpoint: str, model: str, dataset: str, base_model: str = "") -> None:
        """A blank `model`, `dataset` or `base_model` stands for the one in the checkpoint's record."""
        keywords = self._keywords(model=model, dataset=dataset, base_model=base_model)

        def work(worker: Worker) -> None:
            source = _source(checkpoint)
            with output_folder(str(disk.new_run_folder(root=self._store.root)), worker) as folder:
                is_identical = worker.call(tasks.rerun, self._show, source=source, folder=folder, **keywords)
            disk.set_name(folder, name := self._store.new_name(), self._store.root)
            self._store.refresh()
            outcome = "the same bytes" if is_identical else "other bytes"
            self.status = Status("done", f"Repeated as {name}, with {outcome}.")

        self._start("Repeating the run…", work, summaries=())

    def _keywords(self, **typed: str) -> dict[str, Any]:
        places = {name: locate(text.strip()) for name, text in typed.items() if text.strip()}
        return places | self.state.settings().only("trust_remote_code")

    def _show(self, update: Summary | Event) -> None:
        if isinstance(update, Summary):
            self.summaries = (*self.summaries, update)
        elif isinstance(update, Progress):
            self._show_progress(f"Repeating the run: {update.phase}, {update.done} of {update.total}…")


def _source(checkpoint: str) -> str:
    if not checkpoint.strip():
        raise WorkbenchError("Name a checkpoint: a folder or a Hub id.")
    return locate(checkpoint.strip())
