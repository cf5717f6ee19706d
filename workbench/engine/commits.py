"""Committing each finished block to the resume store, and taking up a stopped run from its last commit."""

from contextlib import nullcontext
from dataclasses import replace

from workbench.engine.calibration import Calibrator
from workbench.engine.distributed import ProcessGroup
from workbench.engine.reporter import Reporter
from workbench.engine.resume import Commit, ResumeStore, SaveSchedule
from workbench.engine.shards import Shards
from workbench.models.devices import release_heap


class BlockCommits:
    """`calibrator` is None in a run without data, which has no activations to save."""

    def __init__(
        self,
        store: ResumeStore,
        blocks: int,
        shards: Shards,
        calibrator: Calibrator | None,
        reporter: Reporter,
        world: ProcessGroup,
    ) -> None:
        self._store, self._blocks, self._shards = store, blocks, shards
        self._calibrator, self._reporter, self._world = calibrator, reporter, world
        self._schedule = SaveSchedule()

    def restore(self) -> None:
        """Report the blocks that an earlier attempt finished, and go back to the activations that it saved last."""
        if not self._store.entries:
            return
        last = self._store.entries[-1]
        if calibrator := self._calibrator:
            calibrator.saved_at = last.state_at or 0
            for stream in calibrator.streams:
                stream.at, stream.pieces = calibrator.saved_at, last.pieces
        self._reporter.restore(self._store, self._blocks)

    def commit(self, done: int) -> None:
        """Gather what all ranks have made on rank 0, and record that `done` blocks are finished."""
        store, reporter, calibrator = self._store, self._reporter, self._calibrator
        for writes, events in self._world.gather((self._shards.take_outbox(), reporter.take_outbox())):
            self._shards.deliver(writes)
            reporter.deliver(events)
        commit = Commit(store.done, done, 0, 1, self._shards.take_written(), **reporter.to_commit(store.entries))
        if calibrator and calibrator.stream.at == done:
            self._commit_with_activations(commit, calibrator)
            needed = [calibrator.saved_at, done]
        else:
            store.commit(commit)
            needed = []
        self._world.all_gather(None)
        store.drop_states_but(*needed)
        reporter.resume_point(store.folder, min(done, self._blocks), self._blocks)
        release_heap()

    def save_on_stop(self) -> None:
        """A run that is stopped, and not killed, keeps its last block even if its activations cannot be recomputed."""
        store, calibrator = self._store, self._calibrator
        if calibrator and store.resumable < store.done and all(x.at == store.done for x in calibrator.streams):
            calibrator.save()
            store.commit(replace(store.entries[-1], state_at=calibrator.saved_at))

    def _commit_with_activations(self, commit: Commit, calibrator: Calibrator) -> None:
        """Activations are saved only as often as costs next to nothing. The ranks do so at the same blocks."""
        size = calibrator.unsaved_bytes
        is_late = self._schedule.is_due(size)
        saves = all(self._world.all_gather(is_late or not size))
        is_durable = saves and is_late
        with self._schedule.saving(size) if is_durable else nullcontext():
            if saves:
                calibrator.save()
            state_at = calibrator.saved_at if saves or calibrator.can_recompute else None
            self._store.commit(replace(commit, state_at=state_at, pieces=calibrator.stream.pieces), is_durable)
