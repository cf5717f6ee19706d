"""The block loop."""

from contextlib import suppress

from workbench.engine.block import BlockCompressor
from workbench.engine.calibration import Calibration, Calibrator
from workbench.engine.commits import BlockCommits
from workbench.engine.distributed import ProcessGroup
from workbench.engine.layers import LayerCompressor
from workbench.engine.output_fishers import OutputFishers
from workbench.engine.reporter import Reporter
from workbench.engine.resume import ResumeStore
from workbench.engine.reuse import RunCache
from workbench.engine.shards import Shards
from workbench.errors import Notice, some
from workbench.methods.kernels.choice import kernel_for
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
        store: ResumeStore,
        reporter: Reporter,
        world: ProcessGroup,
        held_out: HeldOut | None,
        cache: RunCache | None,
    ) -> None:
        self._plan, self._store, self._reporter, self._world = plan, store, reporter, world
        written = {key for entry in store.entries for key in entry.written} if store.entries else None
        self._shards = Shards(plan, store.weights if world.is_main else None, written)
        calibrator = self._blocks = self._fishers = None
        if runner and plan.steps.needs_data:
            calibrator = Calibrator(plan, runner, store.states, reporter, world)
            self._fishers = OutputFishers(calibrator, store.fishers, cache)
            self._blocks = BlockCompressor(calibrator, self._shards, self._fishers, held_out, cache)
        is_solved = cache and not cache.reuse.unsolved_layers
        if not is_solved and any(layer.quantizer and layer.quantizer.uses_kernel for layer in plan.steps.active):
            self._check_kernel()
        self._commits = BlockCommits(store, len(plan.blocks), self._shards, calibrator, reporter, world)
        self._commits.restore()

    def run(self) -> None:
        try:
            with self._shards.in_background():
                self._compress_blocks()
        except BaseException:
            with suppress(OSError, RuntimeError):  # The disk or the device may be what has failed.
                self._commits.save_on_stop()
            raise
        if self._world.is_main:
            self._close()

    def _compress_blocks(self) -> None:
        blocks, store, world = self._plan.blocks, self._store, self._world
        calibrated = self._plan.steps.calibrated_blocks(len(blocks))
        if world.is_main:
            self._shards.carry_over()
        if not store.done and self._fishers:
            self._fishers.measure()
        while (index := store.done) < len(blocks):
            self._reporter.progress("compress", index, len(blocks), blocks[index])
            if self._blocks and index < calibrated:
                self._blocks.compress(index)
                self._commits.commit(index + 1)
            else:
                # Without data, each rank takes a block of its own.
                if index + world.rank < len(blocks):
                    self._compress_without_data(index + world.rank)
                self._commits.commit(min(index + world.size, len(blocks)))
        if store.done == len(blocks):
            if self._blocks:
                self._blocks.compress_outside()
            elif world.is_main:
                self._compress_without_data(None)
            self._commits.commit(len(blocks) + 1)
        self._reporter.progress("compress", len(blocks), len(blocks))

    def _compress_without_data(self, index: int | None) -> None:
        loader = WeightLoader(self._plan.skeleton, self._plan.options.device)
        layers = LayerCompressor(self._plan, loader, self._shards, self._reporter, ProcessGroup())
        layers.compress(self._plan.steps.in_block(index), Calibration())

    def _check_kernel(self) -> None:
        if fault := kernel_for(self._plan.options.device).fault:
            message = f"The fused column sweep is not used ({fault}). Plain torch does the same, more slowly."
            self._reporter.notice(Notice("note", message))

    def _close(self) -> None:
        reporter, order = self._reporter, {name: place for place, name in enumerate(self._plan.steps.layers)}
        reporter.progress("save", 0, 1)
        reporter.layers.sort(key=lambda layer: (layer.block is None, order[layer.name]))
        for notice in self._shards.close():
            reporter.notice(notice)
        if odd := [layer for layer in reporter.layers if layer.note]:
            message = f"{some(layer.name for layer in odd)} did not go as planned; result.layers has each one's note."
            reporter.notice(Notice("warning", f"{message} The first: {odd[0].note}"))
