"""What a run has finished, kept in a folder beside its output so that the same call can go on from there."""

import glob
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from workbench.errors import Notice
from workbench.planning.estimate import DISK_BYTES_PER_SECOND
from workbench.storage.runs import RUNS, UNFINISHED, remove_run
from workbench.storage.staging import beside
from workbench.storage.writer import sync

_WORTH_SYNCING_SECONDS = 10
"""Quicker blocks do not wait for the disk. They survive anything but a restart of the machine."""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class SaveSchedule:
    """Says when to save a large state, such as activations or an optimizer's, so that saving costs little time.

    `size` is the state's size in bytes. It may be left out for a state that always has the same size.
    """

    MIN_INTERVAL_SECONDS = 60
    MAX_SHARE_OF_TIME = 0.025

    def __init__(self) -> None:
        self._saved_at = time.monotonic()
        self._bytes_per_second: float = DISK_BYTES_PER_SECOND

    def is_due(self, size: int = 1) -> bool:
        expected_seconds = size / self._bytes_per_second
        interval = max(self.MIN_INTERVAL_SECONDS, expected_seconds / self.MAX_SHARE_OF_TIME)
        return time.monotonic() - self._saved_at >= interval

    @contextmanager
    def saving(self, size: int = 1) -> Iterator[None]:
        """Times the save within it, and starts the next interval."""
        began = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        if size:
            self._bytes_per_second = size / max(self._saved_at - began, 1e-3)


@dataclass(frozen=True)
class Commit:
    """Work from stop `since` to stop `done`. Each block is a stop, and what lies outside the blocks is the last."""

    since: int
    done: int
    rows_at: int | None
    """The block whose saved activations the run would go on from, or 0 for the rows' tokens. None if it could not."""
    pieces: int
    """How many parts each batch is run in."""
    written: list[str]
    layers: list[dict[str, Any]]
    notices: list[dict[str, Any]]
    points: list[dict[str, Any]] = field(default_factory=list)
    """Of a training block by block."""


class ResumeStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self.weights, self.rows = folder, folder / "weights", folder / "rows"
        self.fishers = folder / "couplings"
        self.avoids_fp16 = folder / "avoids-fp16"
        """An empty file, which is there once an activation has overflowed."""
        self.entries: list[Commit] = []
        self._trusted: set[int] = set()
        self._committed = time.monotonic()
        with suppress(OSError, ValueError, TypeError, KeyError):
            while True:
                stored = json.loads(self._file(self.done).read_text(encoding="utf-8"))
                self.entries.append(Commit(**stored["entry"]))
                self._trusted |= {self.done} if stored["boot"] in (None, _boot()) else set()

    @property
    def done(self) -> int:
        return self.entries[-1].done if self.entries else 0

    @property
    def resumable(self) -> int:
        """The last stop from which the run could go on, as long as no file is lost."""
        return max((entry.done for entry in self.entries if entry.rows_at is not None), default=0)

    def stops(self) -> set[int]:
        """Those from which the run could go on."""
        whole = (entry for entry in self.entries if entry.rows_at == 0 or (self.rows / str(entry.rows_at)).is_dir())
        return {0, *(entry.done for entry in whole if entry.done in self._trusted and self.weights.is_dir())}

    def go_back_to(self, stop: int) -> None:
        while self.done > stop:
            self._file(self.entries.pop().since).unlink()
        if not stop:
            for part in (self.weights, self.rows):
                shutil.rmtree(part, ignore_errors=True)
                part.mkdir()

    def commit(self, entry: Commit, durable: bool = False) -> None:
        """The rename is the moment from which the work counts. An entry may replace the last one."""
        durable = entry.rows_at is not None and (
            durable or time.monotonic() - self._committed >= _WORTH_SYNCING_SECONDS
        )
        draft = self.folder / "entry.partial"
        draft.write_text(json.dumps({"boot": None if durable else _boot(), "entry": asdict(entry)}), encoding="utf-8")
        for path in self.folder.rglob("*") if durable else ():
            if path.parent.parent != self.rows or path.parent.name == str(entry.rows_at):
                sync(path)
        draft.replace(self._file(entry.since))
        if durable:
            sync(self.folder)
        self.entries = [*(earlier for earlier in self.entries if earlier.since < entry.since), entry]
        self._committed = time.monotonic()

    def drop_rows_but(self, *blocks: int) -> None:
        """Once every rank has committed."""
        for folder in list(self.rows.iterdir()):
            if folder.name not in map(str, blocks):
                shutil.rmtree(folder.rename(self.rows / f"dropped-{secrets.token_hex(3)}"))  # Gone in one step.

    def hand_over(self, folder: Path) -> None:
        """Put the finished weights into `folder`. Links leave them here too, in case the run still ends early."""
        for path in sorted(self.weights.iterdir()):
            try:
                os.link(path, folder / path.name)
            except OSError:
                self.forget()
                path.rename(folder / path.name)

    def forget(self) -> None:
        """The folder then goes when the run ends."""
        while self.entries:
            self._file(self.entries.pop().since).unlink(missing_ok=True)  # The leader may have cleared up already.

    def _file(self, since: int) -> Path:
        return self.folder / f"from-{since}.json"


@contextmanager
def open_resume_store(output: Path, fingerprint: str, rank: int) -> Iterator[ResumeStore]:
    """The folder stays only if it holds finished work when the run ends."""
    with work_folder(output, fingerprint + f".{rank}" * bool(rank)) as folder:
        resume_store = ResumeStore(folder)
        try:
            yield resume_store
        finally:
            if not resume_store.resumable:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def work_folder(output: Path, fingerprint: str) -> Iterator[Path]:
    """Where the run with this fingerprint keeps its unfinished work. No other run has it meanwhile."""
    folder = Path(f"{_prefix(output)}{fingerprint}")
    try:
        (lock := _lock(folder)).acquire()
    except Timeout:  # The same call is running elsewhere, towards another folder in workbench-runs.
        folder = Path(f"{folder}-{secrets.token_hex(3)}")
        (lock := _lock(folder)).acquire()
    try:
        yield folder
    finally:
        lock.release()


def leftovers(output: Path, own: Path, tell: Callable[[Notice], None]) -> list[Path]:
    """What stopped runs with other weights, recipes or data have left for the same output. The caller deletes them."""
    if output.parent.name == RUNS.name:
        return []
    prefix = _prefix(output)
    found = sorted(path for path in prefix.parent.glob(f"{glob.escape(prefix.name)}*") if path != own)
    for folder in (folder for folder in found if not folder.suffix.removeprefix(".").isdecimal()):
        message = "is from a stopped run with other weights, recipe or data, so it is not used"
        tell(Notice("note", f"{folder.name} {message}. It is deleted once this run has finished."))
    return found


def discard_resume_store(folder: Path) -> None:
    """With those of its other ranks, unless a run has taken it up."""
    with suppress(Timeout), _lock(folder):
        for part in (*folder.parent.glob(f"{glob.escape(folder.name)}.*"), folder):
            remove_run(part)


def _prefix(output: Path) -> Path:
    """A run that was given no folder gets a new name each time, so there the fingerprint alone finds it."""
    return output.with_name(UNFINISHED) if output.parent.name == RUNS.name else beside(output, "resume-")


def _lock(folder: Path) -> FileLock:
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / "lock", timeout=0, thread_local=False)


def _boot() -> str:
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else str(round(psutil.boot_time()))
