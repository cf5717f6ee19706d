"""The block loop, and the commit after each block from which a stopped run resumes."""

from contextlib import nullcontext, suppress
from dataclasses import asdict, replace

from workbench.engine.block import BlockCompressor
from workbench.engine.calibration import Calibration, Calibrator
from workbench.engine.distributed import ProcessGroup
from workbench.engine.fisher import OutputFishers
from workbench.engine.layers import LayerCompressor
from workbench.engine.reporter import Reporter
from workbench.engine.resume import Commit, ResumeStore, SaveSchedule
from workbench.engine.shards import Shards
from workbench.errors import Notice, some
from workbench.methods.kernels.choice import kernel_for
from workbench.models.devices import release_heap
from workbench.models.runner import SequentialRunner
from workbench.models.weight_loader import WeightLoader
from workbench.planning.plan import Plan
from workbench.quality.evaluate import HeldOut


class Loop:
    """Writes the shards and config.json into rank 0's resume store. A plan that needs no data needs no `runner`."""

    def __init__(
        self,
        plan: Plan,
        runner: SequentialRunner | None,
        resume_store: ResumeStore,
        reporter: Reporter,
        world: ProcessGroup,
        held_out: HeldOut | None,
    ) -> None:
        self._schedule = SaveSchedule()
        self._plan, self._resume_store, self._reporter, self._world = plan, resume_store, reporter, world
        written = {key for entry in resume_store.entries for key in entry.written} if resume_store.entries else None
        self._shards = Shards(plan, resume_store.weights if world.is_main else None, written)
        self._calibrator = self._blocks = self._fishers = None
        if runner and plan.steps.needs_data:
            self._calibrator = Calibrator(plan, runner, resume_store.states, reporter, world)
            self._fishers = OutputFishers(self._calibrator, resume_store.fishers)
            self._blocks = BlockCompressor(self._calibrator, self._shards, self._fishers, held_out)
        if any(layer.quantizer and layer.quantizer.uses_kernel for layer in plan.steps.active):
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
        if self._world.is_main:
            self._close()

    def _run(self) -> None:
        blocks, resume_store, world = self._plan.blocks, self._resume_store, self._world
        calibrated = self._plan.steps.calibrated_blocks(len(blocks))
        if world.is_main:
            self._shards.carry_over()
        if not resume_store.done and self._fishers:
            self._fishers.measure()
        while (index := resume_store.done) < len(blocks):
            self._reporter.progress("compress", index, len(blocks), blocks[index])
            if self._blocks and index < calibrated:
                self._blocks.compress(index)
                self._commit(index + 1)
            else:
                # Without data, each rank takes a block of its own.
                if index + world.rank < len(blocks):
                    self._compress_without_data(index + world.rank)
                self._commit(min(index + world.size, len(blocks)))
        if resume_store.done == len(blocks):
            if self._blocks:
                self._blocks.compress_outside()
            elif world.is_main:
                self._compress_without_data(None)
            self._commit(len(blocks) + 1)
        self._reporter.progress("compress", len(blocks), len(blocks))

    def _compress_without_data(self, index: int | None) -> None:
        loader = WeightLoader(self._plan.skeleton, self._plan.options.device)
        layers = LayerCompressor(self._plan, loader, self._shards, self._reporter, ProcessGroup())
        layers.compress(self._plan.steps.in_block(index), Calibration())

    def _check_kernel(self) -> None:
        if fault := kernel_for(self._plan.options.device).fault:
            message = f"The fused column sweep is not used ({fault}). Plain torch does the same, more slowly."
            self._reporter.notice(Notice("note", message))

    def _commit(self, done: int) -> None:
        resume_store, reporter, calibrator = self._resume_store, self._reporter, self._calibrator
        for writes, events in self._world.gather((self._shards.take_outbox(), reporter.take_outbox())):
            self._shards.deliver(writes)
            reporter.deliver(events)
        recorded = sum(len(entry.layers) for entry in resume_store.entries)
        layers, notices = ([asdict(x) for x in found] for found in (reporter.layers[recorded:], reporter.notices))
        entry = Commit(resume_store.done, done, 0, 1, self._shards.take_written(), layers, notices)
        if calibrator and calibrator.stream.at == done:
            self._commit_with_activations(entry, calibrator)
            needed = [calibrator.saved_at, done]
        else:
            resume_store.commit(entry)
            needed = []
        self._world.all_gather(None)
        resume_store.drop_states_but(*needed)
        reporter.resume_point(resume_store.folder, min(done, len(self._plan.blocks)), len(self._plan.blocks))
        release_heap()

    def _commit_with_activations(self, entry: Commit, calibrator: Calibrator) -> None:
        """Activations are saved only as often as costs next to nothing. The ranks do so at the same blocks."""
        size = calibrator.unsaved_bytes
        is_late = self._schedule.is_due(size)
        saves = all(self._world.all_gather(is_late or not size))
        with self._schedule.saving(size) if saves and is_late else nullcontext():
            if saves:
                calibrator.save()
            state_at = calibrator.saved_at if saves or calibrator.can_recompute else None
            self._resume_store.commit(
                replace(entry, state_at=state_at, pieces=calibrator.stream.pieces), saves and is_late
            )

    def _save_for_resuming(self) -> None:
        """A run that is stopped, and not killed, keeps its last block even if its activations cannot be recomputed."""
        resume_store, calibrator = self._resume_store, self._calibrator
        if (
            calibrator
            and resume_store.resumable < resume_store.done
            and all(x.at == resume_store.done for x in calibrator.streams)
        ):
            calibrator.save()
            resume_store.commit(replace(resume_store.entries[-1], state_at=calibrator.saved_at))

    def _restore(self) -> None:
        if not self._resume_store.entries:
            return
        last = self._resume_store.entries[-1]
        if calibrator := self._calibrator:
            calibrator.saved_at = last.state_at or 0
            for stream in calibrator.streams:
                stream.at, stream.pieces = calibrator.saved_at, last.pieces
        self._reporter.restore(self._resume_store, len(self._plan.blocks))

    def _close(self) -> None:
        reporter, order = self._reporter, {name: place for place, name in enumerate(self._plan.steps.layers)}
        reporter.progress("save", 0, 1)
        reporter.layers.sort(key=lambda layer: (layer.block is None, order[layer.name]))
        for notice in self._shards.close():
            reporter.notice(notice)
        if odd := [layer for layer in reporter.layers if layer.note]:
            message = f"{some(layer.name for layer in odd)} did not go as planned; result.layers has each one's note."
            reporter.notice(Notice("warning", f"{message} The first: {odd[0].note}"))
