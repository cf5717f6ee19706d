"""The runs of one folder, which all the workbenches of a kernel share, and the run that each of them has selected."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import traitlets
from traitlets import Dict, Instance, Int

import workbench as wb
from workbench.engine.events import ResumePoint
from workbench.errors import Notice, WorkbenchError, suggest
from workbench.storage import runs as disk
from workbench.storage.side_files import RECORD
from workbench.ui.failures import error_status
from workbench.ui.files import ModelFiles
from workbench.ui.jobs import LatestRequest, Publish, Scheduler
from workbench.ui.libraries import libraries
from workbench.ui.run_log import RunLog
from workbench.ui.state import Observable, Settings, State, Status

TICK_SECONDS = 1.0
"""How often a run's progress and plots are brought up to date."""


@dataclass(frozen=True, eq=False)
class Run:
    """One row of the run list. Only a run that this kernel has started has the fields from `owner` on."""

    folder: Path
    """Where its checkpoint is, or will be."""
    name: str
    state: Literal["queued", "running", "stopped", "failed", "done"] = "done"
    log: RunLog | None = None
    """None until the events of a run from the disk have been read."""
    owner: Scheduler | None = None
    settings: Settings | None = None
    original: ModelFiles | None = None
    resume_point: ResumePoint | None = None
    """Set while it can be resumed."""
    error: Status = field(default_factory=Status)


@dataclass(frozen=True, eq=False)
class Listing:
    """The figures of the finished runs. `table` is a Comparison, or None without any."""

    table: Any
    problems: list[str]
    unfinished_bytes: int

    def entry(self, folder: Path) -> Any:
        entries = () if self.table is None else self.table.entries.values()
        return next((entry for entry in entries if entry.folder == folder), None)


class RunStore(Observable):
    """What is in `root`, and the runs on their way there. A run thus outlives the widget that started it."""

    runs: "Dict[Path, Run]" = Dict(help="Each Run by its folder, oldest first.")
    answers: "Dict[Path, tuple[Any, ...]]" = Dict(help="The Answers that each run last gave, by its folder.")
    listing = Instance(Listing, allow_none=True)
    tick = Int(help="It counts up while a run is going.")

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._listings = LatestRequest(self)
        self._is_ticking = False
        self._measured: dict[Path, Any] = {}

    @property
    def running(self) -> list[Run]:
        return [run for run in self.runs.values() if run.state == "running"]

    def scan(self) -> None:
        """Bring the list up to date with the disk. It reads no record, and so needs no torch."""
        with self.lock:
            elsewhere = [Path(folder) for folder in disk.others(self.root) if Path(folder).is_dir()]
            kept = sorted(disk.kept_runs(self.root), key=_finished_at)
            names = {folder: disk.name_of(folder, self.root) for folder in (*elsewhere, *kept)}
            runs = {}
            for folder, run in self.runs.items():
                if run.state == "done" and folder in names:
                    runs[folder] = run if run.name == names[folder] else replace(run, name=names[folder])
                elif run.state != "done" and not _is_gone(run):
                    runs[folder] = run
                elif run.original:
                    run.original.discard()
            self.runs = runs | {folder: Run(folder, name) for folder, name in names.items() if folder not in runs}

    def refresh(self) -> None:
        """Scan, and read the runs' figures in the background."""
        with self.lock:
            self.scan()
            self._listings.submit(self._read_listing)

    def show_measured(self, qualities: dict[Path, Any]) -> None:
        """List these runs with this Quality in place of the recorded one, for as long as the kernel lasts."""
        with self.lock:
            self._measured = self._measured | qualities
            self.refresh()

    def wait(self) -> None:
        self._listings.wait()

    def new_name(self) -> str:
        numbers = [int(found[1]) for run in self.runs.values() if (found := re.fullmatch(r"Run (\d+)", run.name))]
        return f"Run {max([len(self.runs), *numbers]) + 1}"

    def put(self, run: Run, is_latest: bool = False) -> None:
        with self.lock:
            kept = {folder: other for folder, other in self.runs.items() if not (is_latest and folder == run.folder)}
            self.runs = kept | {run.folder: run}
            if run.state == "running" and not self._is_ticking:
                self._is_ticking = True
                threading.Thread(target=self._keep_ticking, daemon=True).start()

    def change(self, folder: Path, **fields: Any) -> None:
        with self.lock:
            if run := self.runs.get(folder):
                self.put(replace(run, **fields))

    def drop(self, run: Run) -> None:
        """Take a run that never finished off the list. Its resume store stays."""
        with self.lock:
            self.runs = {folder: other for folder, other in self.runs.items() if folder != run.folder}
        if run.original:
            run.original.discard()

    def rename(self, run: Run, name: str) -> None:
        with self.lock:
            name = disk.checked_name(name, [other.name for other in self.runs.values() if other.folder != run.folder])
            if run.state == "done":
                disk.set_name(run.folder, name, self.root)
            self.change(run.folder, name=name)
            self.refresh()

    def is_elsewhere(self, run: Run) -> bool:
        """Return whether it is a checkpoint that has only joined the list."""
        return str(run.folder) in disk.others(self.root)

    def delete(self, run: Run) -> list[Notice]:
        """Delete a run that is not going. A checkpoint from elsewhere only leaves the list."""
        try:
            if run.state != "done":
                if run.resume_point:
                    discard_store(Path(run.resume_point.folder))
                self.drop(run)
            elif self.is_elsewhere(run):
                others = disk.others(self.root)
                disk.set_others(
                    {folder: base for folder, base in others.items() if folder != str(run.folder)}, self.root
                )
                disk.forget_notes(run.folder, self.root)
            else:
                return disk.delete_run(run.folder)
            return []
        finally:
            self.refresh()

    def delete_unfinished(self) -> None:
        for folder in disk.unfinished_runs(self.root):
            if not folder.suffix:
                discard_store(folder)
        self.refresh()

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self.lock:
                if not self.running:
                    self._is_ticking = False
                    return
                self.tick += 1

    def _read_listing(self, publish: Publish) -> None:
        table, problems = None, list[str]()
        try:
            others = disk.others(self.root)
            present = {folder: base for folder, base in others.items() if Path(folder).exists()}
            if present != others:
                disk.set_others(present, self.root)
            if present or disk.kept_runs(self.root):
                with libraries():
                    from workbench.api.compare import tabulate
                    from workbench.api.entries import kept_entries

                    entries, problems = kept_entries(self.root)
                    entries = [replace(x, quality=self._measured.get(x.folder, x.quality)) for x in entries]
                    table = tabulate(entries, None, {}, None) if entries else None
        except Exception as error:
            problems = [error_status(error).message]
        publish(listing=Listing(table, problems, sum(map(disk.used_bytes, disk.unfinished_runs(self.root)))))


@cache
def store_at(root: Path) -> RunStore:
    return RunStore(root)


def discard_store(folder: Path) -> None:
    with libraries():
        from workbench.engine.resume import discard_resume_store

    discard_resume_store(folder)


def _finished_at(folder: Path) -> float:
    with suppress(OSError):
        return (folder / RECORD).stat().st_mtime
    return 0.0


def _is_gone(run: Run) -> bool:
    """A stopped run is, once its finished blocks have been deleted, or used by another run."""
    has_ended = run.state in ("stopped", "failed")
    return has_ended and run.resume_point is not None and not Path(run.resume_point.folder).is_dir()


@dataclass(frozen=True, eq=False)
class Details:
    """What is read of a finished run when it is selected. `result` is None for a checkpoint without a run record."""

    result: Any
    loaded_bytes: int
    """What the compressed model takes when it is loaded whole."""
    free_bytes: int
    """The memory that there is to load models into."""
    media: frozenset[str] = frozenset()
    """Those of "image" and "audio" that a prompt can have."""
    writes_text: bool = True


class RunList(Observable):
    """One workbench's view of the store. Whatever acts on a run acts on `run`, the selected one."""

    run = Instance(Run, allow_none=True)
    details = traitlets.Any(None, help="The Details of the selected run, or the Status that says why there are none.")
    selection = Instance(tuple, (), help="The folder and the state of `run`. Unlike that, it outlasts a new name.")

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state
        self.store = store_at(disk.located())
        self._requests = LatestRequest(self)
        self._results: dict[Path, Any] = {}
        self._unwatch: list[Callable[[], None]] = []
        self._is_open = False
        self.store.scan()
        self.on_change(self._open_selected, "selection")
        self.watch_store(self._follow_store, "runs")

    @property
    def result_on_show(self) -> Any:
        """The selected run's Result, once it has been read. Unlike `result`, this never waits for the disk."""
        details = self.details
        return details.result if isinstance(details, Details) else None

    def watch_store(self, draw: Callable[[], object], *names: str) -> None:
        """Like `store.watch`, but only until this workbench is closed."""

        def react(_: object) -> None:
            draw()

        with self.lock:
            self.store.observe(react, list(names))
            self._unwatch.append(partial(self.store.unobserve, react, list(names)))
            draw()

    def open(self) -> None:
        """Read the disk again. Until the first call no record is read, so that the plan comes first."""
        with self.lock:
            was_open, self._is_open = self._is_open, True
            self.store.refresh()
            if not was_open:
                self._open_selected()

    def wait(self) -> None:
        self.store.wait()
        self._requests.wait()

    def close(self) -> None:
        with self.lock:
            self._requests.cancel()
            while self._unwatch:
                self._unwatch.pop()()

    def find(self, run: Any) -> Run:
        """Return the run that is given by its name, its folder or its Result."""
        self.store.scan()
        runs, given = self.store.runs.values(), str(getattr(run, "folder", run))
        folder = Path(os.path.realpath(os.path.expanduser(given)))  # noqa: PTH111 (These never raise.)
        named = [each for each in runs if each.name == given]
        if found := named or [each for each in runs if each.folder.resolve() == folder or each.folder.name == given]:
            return found[0]
        hint = suggest(given, (each.name for each in runs))
        raise WorkbenchError(f"{given!r} is not a run in {self.store.root.name}.{hint}")

    def select(self, folder: Path) -> None:
        with self.lock:
            if run := self.store.runs.get(folder):
                self.update(run=run, selection=(folder, run.state))

    def finished(self) -> Run:
        """Return the selected run, or raise unless it has a checkpoint."""
        self.store.scan()
        if self.run is None:
            raise WorkbenchError("Nothing has been compressed yet. Press Run, or call `.run()` and `.wait()`.")
        if self.run.state != "done":
            raise WorkbenchError(f"{self.run.name} has not finished. Select another run, or set `.selected_run`.")
        return self.run

    def result(self, run: Run) -> Any:
        """Return the Result of a finished run, or None for a checkpoint without a run record."""
        if run.folder not in self._results and (run.folder / RECORD).is_file():
            keywords = (run.settings or self.state.settings()).only("device", "trust_remote_code")
            with libraries():
                self._results.setdefault(run.folder, wb.Result(run.folder, **keywords))
        return self._results.get(run.folder)

    def log(self, run: Run) -> RunLog:
        """Return a run's events. Where none were kept, its record has those of its layers and its training."""
        if run.log:
            return run.log
        log = RunLog.stored(run.folder, self.store.root)
        if not log.layers and not log.points and (run.folder / RECORD).is_file():
            with libraries(), suppress(WorkbenchError):
                from workbench.api.record import read_record

                record = read_record(run.folder)
                log = RunLog([*record.layers, *record.history])
        log.outcome = "done"
        self.store.change(run.folder, log=log)
        return log

    def _follow_store(self) -> None:
        """A run that is going is selected first, and otherwise the latest."""
        runs = self.store.runs
        self._results = {folder: result for folder, result in self._results.items() if folder in runs}
        if self.run and self.run.folder in runs:
            self.select(self.run.folder)
        elif runs:
            self.select((self.store.running or list(runs.values()))[-1].folder)
        else:
            self.update(run=None, selection=())

    def _open_selected(self) -> None:
        run, keywords = self.run, self.state.settings().only("device", "max_memory")
        self._requests.cancel()
        self.details = None
        if not self._is_open or run is None or run.state != "done":
            return

        def work(publish: Publish) -> None:
            try:
                result = self.result(run)
                self.log(run)
                with libraries():
                    from workbench.api.preview import free_for_models, prompting_of
                    from workbench.formats.writing import plain_bytes
                    from workbench.storage.source import open_checkpoint

                    sizes = plain_bytes(open_checkpoint(run.folder)), free_for_models(**keywords)
                    prompting = prompting_of(run.folder)
                publish(details=Details(result, *sizes, *prompting))
            except Exception as error:
                publish(details=error_status(error))

        self._requests.submit(work)
