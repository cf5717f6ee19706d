"""The tools for any one checkpoint that is on the disk already."""

from typing import Any

from traitlets import Tuple

from workbench.display import Summary
from workbench.engine.events import Event, Progress
from workbench.errors import WorkbenchError
from workbench.processes import Worker
from workbench.storage import runs as disk
from workbench.ui import tasks
from workbench.ui.files import locate, output_folder, short_name
from workbench.ui.jobs import Job, Scheduler
from workbench.ui.runs import RunList
from workbench.ui.state import Status


class CheckpointTools(Job):
    """Inspects, verifies, decompresses or repeats a checkpoint, which each method takes as a folder or a Hub id."""

    summaries = Tuple(help="What the latest tool has to say.")

    def __init__(self, scheduler: Scheduler, runs: RunList) -> None:
        super().__init__(scheduler)
        self._store = runs.store

    def inspect(self, checkpoint: str, base_model: str = "") -> None:
        def work(worker: Worker) -> None:
            worker.call(
                tasks.inspect, self._show, source=checkpoint_source(checkpoint), **self._keywords(base_model=base_model)
            )
            self.status = Status("done")

        self._start("Reading the headers…", work, summaries=())

    def verify(self, checkpoint: str) -> None:
        def work(worker: Worker) -> None:
            if not worker.call(tasks.verify, self._show, source=checkpoint_source(checkpoint)):
                raise WorkbenchError("The checkpoint failed verification.")
            self.status = Status("done", "The checkpoint is sound.")

        self._start("Verifying…", work, summaries=())

    def decompress(self, checkpoint: str, to: str, overwrite: bool, base_model: str = "") -> None:
        keywords = self._keywords(base_model=base_model) | {"overwrite": overwrite}

        def work(worker: Worker) -> None:
            source = checkpoint_source(checkpoint)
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
            source = checkpoint_source(checkpoint)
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


def checkpoint_source(checkpoint: str) -> str:
    if not checkpoint.strip():
        raise WorkbenchError("Name a checkpoint: a folder or a Hub id.")
    return locate(checkpoint.strip())
