"""What a run has finished, kept in a folder beside its output so that the same call can go on from there.

A run moves from stop to stop, and commits at each. In one shot the stops are the blocks. In a recipe that trains they
are the stages, and the stage under way has a nested store, whose stops are its blocks or its optimizer steps.
"""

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

from workbench.engine.distributed import ProcessGroup
from workbench.errors import Notice, RankError
from workbench.models.devices import compute_dtype
from workbench.planning.estimate import DISK_BYTES_PER_SECOND
from workbench.planning.options import TrainingOptions
from workbench.planning.plan import Plan
from workbench.storage.cache import digest, digest_of_values, library_versions
from workbench.storage.runs import RUNS, UNFINISHED, remove_run
from workbench.storage.staging import beside
from workbench.storage.writer import sync
from workbench.units import counted

_WORTH_SYNCING_SECONDS = 10
"""Work that took less time does not wait for the disk. It survives anything but a restart of the machine."""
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
    """The work from stop `since` to stop `done`. In one shot, the layers outside the blocks are the last stop."""

    since: int
    done: int
    state_at: int | None
    """The stop whose saved state the run would go on from: 0 if it needs none, and None if it could not go on."""
    pieces: int
    """The number of parts in which each batch is run."""
    written: list[str]
    """The tensors that were finished."""
    layers: list[dict[str, Any]]
    notices: list[dict[str, Any]]
    points: list[dict[str, Any]] = field(default_factory=list)
    stage: dict[str, Any] = field(default_factory=dict)
    """The StageResult, if the work was a whole stage."""


class ResumeStore:
    """One rank's commits, and the files that they rely on. The whole work is `total` of `unit`."""

    def __init__(self, folder: Path, total: int, unit: str = "blocks") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.total, self.unit = folder, total, unit
        self.weights = folder / "weights"
        self.states = folder / "states"
        """Holds a folder for each saved state, named for its stop: activations, a trainer's state, or a checkpoint."""
        self.fishers = folder / "fishers"
        self.cuts = folder / "cuts"
        """Holds what the recipe's cuts have decided, and then the cut model. They come before every stop."""
        self.spent = folder / "spent.json"
        """The time and the memory that the run has taken so far."""
        self.avoids_fp16 = folder / "avoids-fp16"
        """An empty file, which is there once an activation has overflowed."""
        self.nested = folder / "nested"
        """Holds what this store's commits do not rely on: other stores, and copies of loaded models."""
        self.entries: list[Commit] = []
        self._trusted: set[int] = set()
        self._stage: ResumeStore | None = None
        self._committed_at = time.monotonic()
        with suppress(OSError, ValueError, TypeError, KeyError):
            while True:
                stored = json.loads(self._file(self.done).read_text(encoding="utf-8"))
                self.entries.append(Commit(**stored["entry"]))
                if stored["boot"] in (None, _boot()):
                    self._trusted.add(self.done)

    @property
    def done(self) -> int:
        return self.entries[-1].done if self.entries else 0

    @property
    def resumable(self) -> int:
        """The last stop from which the run could go on, as long as no file is lost."""
        return max((entry.done for entry in self.entries if entry.state_at is not None), default=0)

    @property
    def holds_work(self) -> bool:
        """Whether it or a stage's store is resumable, be that from this attempt or from an earlier one."""
        stages = (ResumeStore(folder, 0) for folder in self.nested.glob("stage-*"))
        return any(store.resumable for store in (self, *stages)) or self.cut_blocks > 0

    @property
    def cut_blocks(self) -> int:
        """How many blocks the cuts have finished, over all of them."""
        return sum(1 for _ in self.cuts.glob("*/done-[0-9]*"))

    @property
    def finished_work(self) -> str | None:
        """How far the run has got, in words such as "3 of 8 blocks"."""
        if self._stage and self._stage.resumable:
            return self._stage.finished_work
        if self.resumable:
            return f"{min(self.resumable, self.total):,} of {self.total:,} {self.unit}"
        return f"The cuts of {counted(self.cut_blocks, 'block')}" if self.cut_blocks else None

    def for_rank(self, rank: int) -> "ResumeStore":
        """The store of a rank that this process starts."""
        return ResumeStore(self.nested / f"rank-{rank}", self.total, self.unit)

    def for_next_stage(self, total: int, unit: str) -> "ResumeStore":
        self._stage = ResumeStore(self.nested / f"stage-{self.done}", total, unit)
        return self._stage

    def drop_stage(self) -> None:
        """Delete the store of the stage that has just been committed."""
        self._stage = None
        for folder in self.nested.glob("stage-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def rewind(self, world: ProcessGroup, tell: Callable[[Notice], None]) -> None:
        """Go back to the last stop from which every rank can go on."""
        stop = max(set.intersection(*world.all_gather(self._stops())))
        if self.done and not stop:
            cause = "it was killed before it first saved its activations"
            if self.resumable:
                cause = "the machine has restarted before its files were on the disk, or a rank has lost its files"
            tell(Notice("note", f"The stopped run cannot be resumed, and starts over: {cause}."))
        self.go_back_to(stop)

    def go_back_to(self, stop: int) -> None:
        while self.done > stop:
            self._file(self.entries.pop().since).unlink()
        if not stop:
            _make_empty(self.weights)
            _make_empty(self.states)

    def new_state(self, stop: int) -> Path:
        """An empty folder for the state that the run needs to go on from `stop`."""
        return _make_empty(self.states / str(stop))

    def commit(self, entry: Commit, durable: bool = False) -> None:
        """Count the work as finished. A `durable` commit waits for the disk. An entry may replace the last one."""
        took_long = time.monotonic() - self._committed_at >= _WORTH_SYNCING_SECONDS
        durable = entry.state_at is not None and (durable or took_long)
        draft = self.folder / "entry.partial"
        draft.write_text(json.dumps({"boot": None if durable else _boot(), "entry": asdict(entry)}), encoding="utf-8")
        if durable:
            self._sync(entry)
        draft.replace(self._file(entry.since))
        if durable:
            sync(self.folder)
        self.entries = [*(earlier for earlier in self.entries if earlier.since < entry.since), entry]
        self._committed_at = time.monotonic()

    def drop_states_but(self, *stops: int) -> None:
        """Delete the saved states of all other stops. Call it only once every rank has committed."""
        for folder in list(self.states.iterdir()):
            if folder.name not in map(str, stops):
                # The rename makes it vanish in one step, so that half a state is never taken for a whole one.
                shutil.rmtree(folder.rename(self.states / f"dropped-{secrets.token_hex(3)}"))

    def hand_over(self, folder: Path) -> None:
        """Put the finished weights into `folder`. Hard links leave them here too, in case the run still ends early."""
        for path in sorted(self.weights.iterdir()):
            try:
                os.link(path, folder / path.name)
            except OSError:
                self.forget()
                path.rename(folder / path.name)

    def forget(self) -> None:
        """Drop every commit, so that the folder is deleted when the run ends."""
        self.drop_stage()
        shutil.rmtree(self.cuts, ignore_errors=True)
        while self.entries:
            self._file(self.entries.pop().since).unlink(missing_ok=True)  # Rank 0 may have cleared up already.

    def _stops(self) -> set[int]:
        """The stops whose files are all there, and have not been lost in a restart of the machine."""
        whole = (entry for entry in self.entries if entry.state_at == 0 or (self.states / str(entry.state_at)).is_dir())
        return {0, *(entry.done for entry in whole if entry.done in self._trusted and self.weights.is_dir())}

    def _sync(self, entry: Commit) -> None:
        """Flush the files that `entry` relies on."""
        parts = [part for part in self.folder.iterdir() if part not in (self.states, self.nested, self.cuts)]
        parts = [part for part in parts if part.stem != self.spent.stem]  # Another thread keeps replacing it.
        for part in (*parts, *self.states.glob(str(entry.state_at))):
            for path in (*part.rglob("*"), part):
                sync(path)
        sync(self.states)

    def _file(self, since: int) -> Path:
        return self.folder / f"from-{since}.json"


@contextmanager
def open_resume_store(
    output: Path, fingerprint: str, total: int, unit: str, *, rank: int, resume: bool, tell: Callable[[Notice], None]
) -> Iterator[ResumeStore]:
    """The store of the run with this fingerprint. It stays only if the run ends early with some work finished."""
    with _locked_folder(output, f"{fingerprint}.{rank}" if rank else fingerprint) as folder:
        store = ResumeStore(folder, total, unit)
        if not resume:
            store.forget()
            shutil.rmtree(store.nested, ignore_errors=True)
        leftovers = [] if rank else _leftovers(output, folder, tell)
        try:
            yield store
        except BaseException as error:
            if not store.holds_work:
                shutil.rmtree(folder, ignore_errors=True)
            elif not rank and (finished := store.finished_work):
                error.add_note(f"{finished} are finished, and the same call goes on from there. They are in {folder}.")
            raise
        store.forget()
        for path in (folder, *leftovers):
            shutil.rmtree(path, ignore_errors=True)


def discard_resume_store(folder: Path) -> None:
    """Delete a stopped run's store and those of its other ranks, unless a run has taken it up."""
    with suppress(Timeout), _lock(folder):
        for part in (*folder.parent.glob(f"{glob.escape(folder.name)}.*"), folder):
            remove_run(part)


def fingerprint(plan: Plan) -> str:
    """A hash of everything that decides the output's bytes."""
    device = plan.options.device
    arithmetic = [device.type, compute_dtype(device, plan.skeleton.dtype), plan.options.ranks, library_versions()]
    if plan.work.tries_fp16:
        arithmetic.append("fp16 if safe")
    return digest([_work(plan), plan.source_identity, arithmetic])


def require_same_work(plan: Plan, world: ProcessGroup) -> None:
    if world.size == 1:
        return
    start = plan.skeleton if plan.options.is_cut else plan.source
    own = {**_work(plan), "model": digest_of_values(start.checkpoint.tensors, whole=False)}
    first, *others = world.all_gather({what: digest(value) for what, value in own.items()})
    for rank, other in enumerate(others, start=1):
        if differing := [what for what in first if first[what] != other[what]]:
            raise RankError(
                f"Rank {rank} differs from rank 0 in its {' and '.join(differing)}. Give every rank the same call and "
                "the same files, or pass distributed=False for separate runs."
            )


def _work(plan: Plan) -> dict[str, object]:
    options = plan.options
    config = {key: value for key, value in plan.output.config.items() if key != "_name_or_path"}
    return {
        "recipe": [plan.recipe.to_yaml(), options.overrides if isinstance(options, TrainingOptions) else {}],
        "data": [plan.data and plan.data.fingerprint, options.data.batch_size],
        "output": [config, plan.output.specs, options.max_shard_size],
    }


@contextmanager
def _locked_folder(output: Path, name: str) -> Iterator[Path]:
    folder = Path(f"{_prefix(output)}{name}")
    try:
        (lock := _lock(folder)).acquire()
    except Timeout:  # The same call is running elsewhere, towards another folder in workbench-runs.
        folder = Path(f"{folder}-{secrets.token_hex(3)}")
        (lock := _lock(folder)).acquire()
    try:
        yield folder
    finally:
        lock.release()


def _leftovers(output: Path, own: Path, tell: Callable[[Notice], None]) -> list[Path]:
    """The stores that stopped runs with other weights, recipes or data have left for the same output."""
    if output.parent.name == RUNS.name:
        return []
    prefix = _prefix(output)
    folders = sorted(path for path in prefix.parent.glob(f"{glob.escape(prefix.name)}*") if path != own)
    for folder in folders:
        is_of_rank_0 = not folder.suffix.removeprefix(".").isdecimal()
        if is_of_rank_0:
            message = "is from a stopped run with other weights, recipe or data, so it is not used"
            tell(Notice("note", f"{folder.name} {message}. It is deleted once this run has finished."))
    return folders


def _make_empty(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _prefix(output: Path) -> Path:
    """A run that was given no folder gets a new name each time, so its store is found by the fingerprint alone."""
    return output.with_name(UNFINISHED) if output.parent.name == RUNS.name else beside(output, "resume-")


def _lock(folder: Path) -> FileLock:
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / "lock", timeout=0, thread_local=False)


def _boot() -> str:
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else str(round(psutil.boot_time()))
