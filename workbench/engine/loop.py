"""The block loop: visit each block, gather what the ranks made of it, and note it in the journal."""

import time
from contextlib import suppress
from dataclasses import asdict, replace

from workbench.engine.block import Visitor
from workbench.engine.calibration import Observations, Passes
from workbench.engine.distributed import Team
from workbench.engine.fisher import Couplings
from workbench.engine.layers import Finisher
from workbench.engine.reporter import Reporter
from workbench.engine.resume import Commit, Journal
from workbench.engine.shards import Shards
from workbench.errors import Notice, some
from workbench.methods.kernels.choice import kernel_for
from workbench.models.devices import release_heap
from workbench.models.runner import Walk
from workbench.models.weight_loader import WeightLoader
from workbench.planning.estimate import DISK_BYTES_PER_SECOND
from workbench.planning.plan import Plan
from workbench.quality.evaluate import HeldOut

_LEAST_SAVING_INTERVAL = 60
_SHARE_FOR_SAVING = 0.025
"""Of a run's time."""


class Loop:
    """Writes the plan's shards and config.json into the leader's journal. A plan that needs no data needs no `walk`."""

    def __init__(
        self, plan: Plan, walk: Walk | None, journal: Journal, reporter: Reporter, team: Team, held_out: HeldOut | None
    ) -> None:
        self._saved, self._saving_pace = time.monotonic(), DISK_BYTES_PER_SECOND
        self._plan, self._journal, self._reporter, self._team = plan, journal, reporter, team
        written = {key for entry in journal.entries for key in entry.written} if journal.entries else None
        self._shards = Shards(plan, journal.weights if team.leads else None, written)
        self._passes = self._visitor = self._couplings = None
        if walk and plan.steps.needs_data:
            self._passes = Passes(plan, walk, journal.rows, reporter, team)
            self._couplings = Couplings(self._passes, journal.couplings)
            self._visitor = Visitor(self._passes, self._shards, self._couplings, held_out)
        if any(layer.quantization and layer.quantization.solver for layer in plan.steps.active):
            self._check_kernel()
        self._restore()

    def run(self) -> None:
        try:
            with self._shards.in_background():
                self._run()
        except BaseException:
            with suppress(OSError, RuntimeError):  # The disk or the device may be what has failed.
                self._save_for_resuming()
            raise
        if self._team.leads:
            self._close()

    def _run(self) -> None:
        blocks, journal, team = self._plan.blocks, self._journal, self._team
        calibrated = self._plan.steps.calibrated_blocks(len(blocks))
        if team.leads:
            self._shards.carry_over()
        if not journal.done and self._couplings:
            self._couplings.measure()
        while (index := journal.done) < len(blocks):
            self._reporter.progress("compress", index, len(blocks), blocks[index])
            if self._visitor and index < calibrated:
                self._visitor.block(index)
                self._commit(index + 1)
            else:
                # Without data, each rank takes a block of its own.
                if index + team.rank < len(blocks):
                    self._finish_alone(index + team.rank)
                self._commit(min(index + team.size, len(blocks)))
        if journal.done == len(blocks):
            if self._visitor:
                self._visitor.outside()
            elif team.leads:
                self._finish_alone(None)
            self._commit(len(blocks) + 1)
        self._reporter.progress("compress", len(blocks), len(blocks))

    def _finish_alone(self, index: int | None) -> None:
        loader = WeightLoader(self._plan.skeleton, self._plan.options.device)
        finisher = Finisher(self._plan, loader, self._shards, self._reporter, Team())
        finisher.solve(self._plan.steps.in_block(index), Observations())

    def _check_kernel(self) -> None:
        if fault := kernel_for(self._plan.options.device).fault:
            message = f"The fused column sweep is not used ({fault}). Plain torch does the same, more slowly."
            self._reporter.notice(Notice("note", message))

    def _commit(self, done: int) -> None:
        journal, reporter, passes = self._journal, self._reporter, self._passes
        for writes, events in self._team.to_leader((self._shards.take_outbox(), reporter.take_outbox())):
            self._shards.deliver(writes)
            reporter.deliver(events)
        recorded = sum(len(entry.layers) for entry in journal.entries)
        layers, notices = ([asdict(x) for x in found] for found in (reporter.layers[recorded:], reporter.notices))
        entry = Commit(journal.done, done, 0, 1, self._shards.take_written(), layers, notices)
        if passes and passes.stream.at == done:
            self._commit_with_rows(entry, passes)
            needed = [passes.saved_at, done]
        else:
            journal.commit(entry)
            needed = []
        self._team.from_all(None)
        journal.drop_rows_but(*needed)
        reporter.resume_point(journal.folder, min(done, len(self._plan.blocks)), len(self._plan.blocks))
        release_heap()

    def _commit_with_rows(self, entry: Commit, passes: Passes) -> None:
        """Activations are saved only as often as costs next to nothing. The ranks do so at the same blocks."""
        began, size = time.monotonic(), passes.unsaved_bytes
        interval = max(_LEAST_SAVING_INTERVAL, size / self._saving_pace / _SHARE_FOR_SAVING)
        is_late = began - self._saved >= interval
        if is_due := all(self._team.from_all(is_late or not size)):
            passes.save()
        rows_at = passes.saved_at if is_due or passes.can_recompute else None
        self._journal.commit(replace(entry, rows_at=rows_at, pieces=passes.stream.pieces), is_due and is_late)
        if is_due and is_late:
            self._saved = time.monotonic()
            self._saving_pace = size / max(self._saved - began, 1e-3) or self._saving_pace

    def _save_for_resuming(self) -> None:
        """A run that is stopped, and not killed, keeps its last block even if its activations cannot be recomputed."""
        journal, passes = self._journal, self._passes
        if passes and journal.resumable < journal.done and all(x.at == journal.done for x in passes.streams):
            passes.save()
            journal.commit(replace(journal.entries[-1], rows_at=passes.saved_at))

    def _restore(self) -> None:
        if not self._journal.entries:
            return
        last = self._journal.entries[-1]
        if passes := self._passes:
            passes.saved_at = last.rows_at or 0
            for stream in passes.streams:
                stream.at, stream.pieces = passes.saved_at, last.pieces
        self._reporter.restore(self._journal, len(self._plan.blocks))

    def _close(self) -> None:
        reporter, order = self._reporter, {name: place for place, name in enumerate(self._plan.steps.layers)}
        reporter.progress("save", 0, 1)
        reporter.layers.sort(key=lambda layer: (layer.block is None, order[layer.name]))
        for notice in self._shards.close():
            reporter.notice(notice)
        if odd := [layer for layer in reporter.layers if layer.note]:
            message = f"{some(layer.name for layer in odd)} did not go as planned; result.layers has each one's note."
            reporter.notice(Notice("warning", f"{message} The first: {odd[0].note}"))
