"""The jobs on checkpoints that are on the disk already: the run list, and the tools for any one checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from traitlets import Dict, Instance, Tuple

from workbench.display import Summary
from workbench.engine.events import Event, Progress
from workbench.errors import WorkbenchError
from workbench.processes import Worker
from workbench.storage import runs
from workbench.ui import tasks
from workbench.ui.failures import error_status
from workbench.ui.files import locate, output_folder, short_name
from workbench.ui.jobs import Job, LatestRequest, Publish, Scheduler
from workbench.ui.libraries import libraries
from workbench.ui.running import Preview, Runner
from workbench.ui.state import Status


@dataclass(frozen=True, eq=False)
class Listing:
    """What is kept on the disk. `table` is a Comparison, or None without runs."""

    table: Any
    problems: list[str]
    unfinished_bytes: int


class RunList(Job):
    """Lists, measures, compares and deletes runs. It reads the disk from the first `refresh` on, and after each run."""

    listing = Instance(Listing, allow_none=True)
    sorted_by = Tuple(("kl", True), help="A column of the table, and whether it ascends.")
    picked = Tuple(help="The names of up to two runs.")
    answers = Dict(help="For the picked runs and their original, by name: each prompt with its answer.")

    def __init__(self, scheduler: Scheduler, runner: Runner, preview: Preview) -> None:
        super().__init__(scheduler)
        self.preview = preview
        self._runner = runner
        self._listings = LatestRequest(self)
        self._earlier_folders = runs.kept_runs()
        self._is_open = False
        self.state.on_change(lambda: self.refresh() if self._is_open else None, "runs")
        self.on_change(lambda: self.update(answers={}), "picked")

    @property
    def table(self) -> Any:
        """The Comparison on show, if there is one."""
        return self.listing.table if self.listing else None

    def results(self) -> list[Any]:
        """Return the runs that were there when the workbench was made, and then its own."""
        own = [run.result for run in self.state.runs if run.result.folder.is_dir()]
        earlier = [folder for folder in self._earlier_folders if folder.is_dir()]
        if not earlier:
            return own
        with libraries():
            from workbench.api.result import opened

        return [*opened(earlier), *own]

    def refresh(self) -> None:
        self._is_open = True
        self._listings.submit(self._read_listing)

    def wait(self) -> None:
        self._listings.wait()

    def sort(self, column: str) -> None:
        """Sort by a column. A second call turns the order round."""
        self.sorted_by = column, self.sorted_by != (column, True)

    def pick(self, name: str) -> None:
        """Pick a run, or drop it if it is picked. A third takes the place of the first."""
        others = tuple(other for other in self.picked if other != name)
        self.picked = others if name in self.picked else (*others[-1:], name)

    def add(self, checkpoint: str) -> None:
        """List and measure a checkpoint from elsewhere. Its original is the one in its record, or else the model."""
        source = _source(checkpoint)
        model = self.state.settings().model
        base = locate(model) if isinstance(model, str) else ""

        def work(worker: Worker) -> None:
            folder = worker.call(tasks.find_checkpoint, lambda _: None, source=source, has_base=bool(base))
            runs.set_others(runs.others() | {folder: base})
            self.refresh()
            self._measure(worker)

        self._start("Opening the checkpoint…", work)

    def measure(self) -> None:
        """Measure all runs on one text."""
        self._start("Measuring…", self._measure)

    def compare_answers(self) -> None:
        """Have the picked runs and their original answer the preview's prompts."""
        keywords = self.preview.keywords() | self.state.settings().only("device", "trust_remote_code")
        sources = self.table.sources(self.picked)

        def show(update: tuple[str, list[str]]) -> None:
            name, texts = update
            self.answers = self.answers | {name: list(zip(keywords["prompts"], texts, strict=True))}

        def work(worker: Worker) -> None:
            worker.call(tasks.answer_in_turn, show, sources=sources, **keywords)
            self.status = Status("done")

        self._start("Generating, one model at a time…", work, answers={})

    def delete(self, folders: list[Path]) -> None:
        """Delete runs. A checkpoint from elsewhere only leaves the list."""
        self.scheduler.require_idle()
        try:
            for folder in folders:
                self._delete(folder)
        finally:
            own_folders = [run.result.folder for run in self.state.runs]
            if own_folders and not own_folders[-1].is_dir():
                # The panels for the latest run cannot go back to an earlier one, whose original may be gone.
                self._earlier_folders += own_folders
                self.state.runs[-1].original.discard()
                self.state.runs = ()
            self.refresh()

    def delete_unfinished(self) -> None:
        self.scheduler.require_idle()
        with libraries():
            from workbench.engine.resume import discard_resume_store

        for folder in runs.unfinished_runs():
            if not folder.suffix:
                discard_resume_store(folder)
        self._runner.forget_unfinished()
        self.refresh()

    def _delete(self, folder: Path) -> None:
        others = runs.others()
        if str(folder) in others:
            del others[str(folder)]
            runs.set_others(others)
            return
        with libraries():
            for notice in runs.delete_run(folder):
                self.status = Status("done", notice.message)

    def _measure(self, worker: Worker) -> None:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._show_progress(f"Measuring {event.detail}…")

        keywords = self.state.settings().only("device", "trust_remote_code")
        try:
            worker.call(tasks.measure, show, working_folder=Path.cwd(), **keywords)
        finally:
            self.refresh()
        self.status = Status("done")

    def _read_listing(self, publish: Publish) -> None:
        try:
            others = runs.others()
            present = {folder: base for folder, base in others.items() if Path(folder).exists()}
            if present != others:
                runs.set_others(present)
            with libraries():
                from workbench.api.compare import kept_entries, tabulate

                entries, problems = kept_entries()
                table = tabulate(entries, None, {}, None) if entries else None
        except Exception as error:
            table, problems = None, [error_status(error).message]
        picked = tuple(name for name in self.picked if table is not None and name in table.entries)
        unfinished_bytes = sum(map(runs.used_bytes, runs.unfinished_runs()))
        publish(listing=Listing(table, problems, unfinished_bytes), picked=picked)


class CheckpointTools(Job):
    """Inspects, verifies, decompresses or repeats a checkpoint, which each method takes as a folder or a Hub id."""

    summaries = Tuple(help="What the latest tool has to say.")

    def inspect(self, checkpoint: str) -> None:
        def work(worker: Worker) -> None:
            worker.call(tasks.inspect, self._show, source=_source(checkpoint), **self._trust())
            self.status = Status("done")

        self._start("Reading the headers…", work, summaries=())

    def verify(self, checkpoint: str) -> None:
        def work(worker: Worker) -> None:
            if not worker.call(tasks.verify, self._show, source=_source(checkpoint)):
                raise WorkbenchError("The checkpoint failed verification.")
            self.status = Status("done", "The checkpoint is sound.")

        self._start("Verifying…", work, summaries=())

    def decompress(self, checkpoint: str, to: str, overwrite: bool) -> None:
        def work(worker: Worker) -> None:
            source = _source(checkpoint)
            name = to.strip() or f"{short_name(source)}-dense"
            with output_folder(name, worker) as folder:
                if not worker.call(tasks.decompress, self._show, source=source, folder=folder, overwrite=overwrite):
                    raise WorkbenchError(f"The files in {name} failed verification.")
            self.status = Status("done", f"Decompressed to {name} and verified.")

        self._start("Decompressing…", work, summaries=())

    def rerun(self, checkpoint: str, model: str, dataset: str) -> None:
        """A blank `model` or `dataset` stands for the one in the checkpoint's record."""
        given = {"model": model.strip(), "dataset": dataset.strip()}
        keywords = {name: locate(text) for name, text in given.items() if text} | self._trust()

        def work(worker: Worker) -> None:
            source = _source(checkpoint)
            with output_folder(str(runs.new_run_folder()), worker) as folder:
                is_identical = worker.call(tasks.rerun, self._show, source=source, folder=folder, **keywords)
            outcome = "the same bytes" if is_identical else "other bytes"
            self.status = Status("done", f"Repeated in {folder.name}, with {outcome}.")

        self._start("Repeating the run…", work, summaries=())

    def _trust(self) -> dict[str, Any]:
        return self.state.settings().only("trust_remote_code")

    def _show(self, update: Summary | Event) -> None:
        if isinstance(update, Summary):
            self.summaries = (*self.summaries, update)
        elif isinstance(update, Progress):
            self._show_progress(f"Repeating the run: {update.phase}, {update.done} of {update.total}…")


def _source(checkpoint: str) -> str:
    if not checkpoint.strip():
        raise WorkbenchError("Name a checkpoint: a folder or a Hub id.")
    return locate(checkpoint.strip())
