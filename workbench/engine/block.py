"""Compressing one block: its calibration passes, and the order in which its layers are solved."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from workbench.engine.asymmetric import calibrated_groups
from workbench.engine.calibration import NO_SCALES, Calibration, Calibrator, StaticScales
from workbench.engine.distributed import ProcessGroup
from workbench.engine.fisher import OutputFishers
from workbench.engine.layers import LayerCompressor
from workbench.engine.shards import Shards
from workbench.engine.smoothing import smooth_block
from workbench.engine.tuning import BlockError
from workbench.planning.layer_plan import LayerPlan
from workbench.quality.evaluate import HeldOut


class BlockCompressor:
    """For a plan that needs data. `held_out` goes through each block while that is still the original."""

    def __init__(
        self, calibrator: Calibrator, shards: Shards, fishers: OutputFishers, held_out: HeldOut | None
    ) -> None:
        self._calibrator, self._shards, self._fishers, self._held_out = calibrator, shards, fishers, held_out
        self._plan, self._runner, self._steps = calibrator.plan, calibrator.runner, calibrator.plan.steps

    def compress(self, index: int) -> None:
        """Usually one pass gives all statistics and the next block's inputs. A last one is for what must wait."""
        steps, calibrator, plans = self._steps, self._calibrator, self._steps.in_block(index)
        is_asymmetric, advances = steps.follows_original, steps.is_read_after(index, len(self._plan.blocks))
        is_sequential = is_asymmetric or (steps.in_sequence and any(x.quantizer or x.pruners for x in plans))
        scales_last = is_asymmetric or steps.calibrates_twice(plans)
        stays_loaded = scales_last or (advances and is_sequential)

        with self._loaded(index) as unload:
            first_readers = calibrator.first_readers(index) if is_asymmetric else {}
            watched = () if is_asymmetric and not steps.smoothings else plans
            seen = self._pass(index, watched, advance=advances and not is_sequential, for_scales=not scales_last)
            scales = seen.scales
            if not stays_loaded:
                unload()

            layers = self._layer_compressor(calibrator.world, install=stays_loaded)
            if steps.smoothings:
                layers.smooth(plans, seen, partial(smooth_block, calibrator, index, seen.inputs))
            groups: Iterable[tuple[list[LayerPlan], Calibration]] = [(plans, seen)]
            if is_asymmetric:
                seen.inputs.clear()
                groups = calibrated_groups(calibrator, index, layers.weights, first_readers, self._fishers)
            for group, seen in groups:
                if any(plan.is_tuned for plan in group):
                    layers.tune(group, seen, partial(BlockError, calibrator, layers.weights, index))
                layers.compress(group, seen)

            last = self._pass(index, (), advance=advances and is_sequential, for_scales=scales_last)
        for stream in calibrator.streams if advances else ():
            stream.move_on()
        self._write_scales(last.scales if scales_last else scales)

    def compress_outside(self) -> None:
        """The head, the embeddings and whatever else lies outside the blocks. Rank 0 solves them all."""
        calibrator, runner, plans = self._calibrator, self._runner, self._steps.in_block(None)
        watched = [plan for plan in plans if plan.needs_statistics and plan.reader]
        scales = partial(StaticScales, plans, None, ())
        seen = Calibration()
        if watched or scales():
            calibrator.catch_up(len(self._plan.blocks))
            needs_logits = any(plan.quantization and plan.quantization.scheme.output_activations for plan in plans)
            for_towers = any(plan.layer.role == "tower" and plan.needs_inputs for plan in plans)
            run = partial(runner.run_outside, with_towers=for_towers, with_head=needs_logits)
            with runner.keeping_head() if needs_logits else nullcontext(), runner.keeping_towers(for_towers):
                seen = calibrator.observe(lambda: map(run, calibrator.stream.batches()), None, watched, {}, scales)
        if calibrator.world.is_main:
            self._layer_compressor(ProcessGroup(), install=False).compress(plans, seen)
        self._write_scales(seen.scales)

    @contextmanager
    def _loaded(self, index: int) -> Iterator[Callable[[], None]]:
        """Load a block and prefetch the next. Yields a function that unloads the modules early."""
        blocks, modules = self._plan.blocks, self._runner.module_loader
        self._calibrator.catch_up(index)
        with modules.loader.keeping(modules.loader.inside([blocks[index]])), ExitStack() as loaded:
            loaded.enter_context(modules.loaded(blocks[index], read_only=not self._plan.work.rereads_activations))
            with modules.loader.prefetching(blocks[index + 1 : index + 2]):
                if self._held_out and self._held_out.next_block == index:
                    self._held_out.through_next_block()
                yield loaded.close

    def _pass(self, index: int, plans: Sequence[LayerPlan], advance: bool, for_scales: bool) -> Calibration:
        """For the statistics of `plans`, the next block's inputs, or static scales. If none is wanted, nothing runs."""
        calibrator, name, cache = self._calibrator, self._plan.blocks[index], self._steps.cache
        attention = [module for module in cache.modules if module.startswith(f"{name}.")] if cache else []
        scales = partial(StaticScales, self._steps.in_block(index), cache, attention) if for_scales else NO_SCALES
        watched = [plan for plan in plans if plan.needs_statistics]
        if not (watched or advance or scales()):
            return Calibration()
        first_readers = calibrator.first_readers(index) if len(watched) > 1 else {}
        return calibrator.observe(
            partial(calibrator.stream.through, index, advance), name, watched, first_readers, scales
        )

    def _layer_compressor(self, world: ProcessGroup, install: bool) -> LayerCompressor:
        loader = self._runner.module_loader.loader
        return LayerCompressor(self._plan, loader, self._shards, self._calibrator.reporter, world, install)

    def _write_scales(self, scales: StaticScales) -> None:
        for module, tensors in scales.tensors(self._plan.skeleton.dtype) if self._calibrator.world.is_main else ():
            self._shards.parts(module, tensors)
