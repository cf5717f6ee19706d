"""The block loop: visit each block, gather what the ranks made of it, and note it in the journal."""

from dataclasses import asdict

from workbench.engine.planning.plan import Plan
from workbench.engine.running.calibration import Observations
from workbench.engine.running.couplings import Couplings
from workbench.engine.running.finishing import Finisher
from workbench.engine.running.journal import Commit, Journal
from workbench.engine.running.output import Shards
from workbench.engine.running.passes import Passes
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.team import Team
from workbench.engine.running.visit import Visitor
from workbench.errors import Notice, some
from workbench.methods.kernels.choice import kernel_for
from workbench.models.devices import release_heap
from workbench.models.walk import Walk


class Loop:
    """Writes the plan's shards and config.json into the leader's journal. A plan that needs no data needs no `walk`."""

    def __init__(self, plan: Plan, walk: Walk | None, journal: Journal, reporter: Reporter, team: Team) -> None:
        self._plan, self._journal, self._reporter, self._team = plan, journal, reporter, team
        written = {key for entry in journal.entries for key in entry.written} if journal.entries else None
        self._shards = Shards(plan, journal.weights if team.leads else None, written)
        self._passes = self._visitor = self._couplings = None
        if walk and plan.steps.needs_data:
            self._passes = Passes(plan, walk, journal.rows, reporter, team)
            self._couplings = Couplings(self._passes, journal.couplings)
            self._visitor = Visitor(self._passes, self._shards, self._couplings)
        if any(layer.quantization and layer.quantization.solver for layer in plan.steps.active):
            self._check_kernel()
        self._restore()

    def run(self) -> None:
        blocks, journal, team = self._plan.blocks, self._journal, self._team
        calibrated = self._plan.steps.calibrated_blocks(len(blocks))
        if not journal.done and team.leads:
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
        if team.leads:
            self._close()

    def _finish_alone(self, index: int | None) -> None:
        finisher = Finisher(self._plan, self._shards, self._reporter, Team())
        finisher.solve(self._plan.steps.in_block(index), Observations())

    def _check_kernel(self) -> None:
        if fault := kernel_for(self._plan.options.device).fault:
            message = f"The fused column sweep is not used ({fault}). Plain torch does the same, more slowly."
            self._reporter.notice(Notice("note", message))

    def _commit(self, done: int) -> None:
        journal, reporter, stream = self._journal, self._reporter, self._passes and self._passes.stream
        for writes, events in self._team.to_leader((self._shards.take_outbox(), reporter.take_outbox())):
            self._shards.deliver(writes)
            reporter.deliver(events)
        recorded = sum(len(entry.layers) for entry in journal.entries)
        layers, notices = ([asdict(x) for x in found] for found in (reporter.layers[recorded:], reporter.notices))
        place = (stream.at, stream.pieces) if stream else (0, 1)
        journal.commit(Commit(journal.done, done, *place, self._shards.take_written(), layers, notices))
        self._team.from_all(None)
        journal.drop_earlier_rows()
        reporter.resume_point(journal.folder, min(done, len(self._plan.blocks)), len(self._plan.blocks))
        release_heap()

    def _restore(self) -> None:
        if not self._journal.entries:
            return
        last = self._journal.entries[-1]
        for stream in self._passes.streams if self._passes else ():
            stream.at, stream.pieces = last.rows_at, last.pieces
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
