"""Compressing one block: its calibration passes, and the order in which its layers are solved."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from workbench.engine.activations import AroundRun
from workbench.engine.asymmetric import calibrated_groups
from workbench.engine.calibration import NO_SCALES, Calibration, Calibrator, StaticScales
from workbench.engine.distributed import ProcessGroup
from workbench.engine.layers import LayerCompressor
from workbench.engine.output_fishers import OutputFishers
from workbench.engine.reuse import ModuleTensors, RunCache
from workbench.engine.shards import Shards
from workbench.engine.smoothing import smooth_block
from workbench.engine.sublayer import FirstSublayer
from workbench.engine.tuning import BlockError
from workbench.planning.layer_plan import LayerPlan
from workbench.quality.evaluate import HeldOut

_BATCHES_FOR_EQUALIZING = 4


class BlockCompressor:
    """For a plan that needs data. `held_out` goes through each block while that is still the original."""

    def __init__(
        self,
        calibrator: Calibrator,
        shards: Shards,
        fishers: OutputFishers,
        held_out: HeldOut | None,
        cache: RunCache | None,
    ) -> None:
        self._calibrator, self._shards, self._fishers, self._held_out = calibrator, shards, fishers, held_out
        self._plan, self._runner, self._steps = calibrator.plan, calibrator.runner, calibrator.plan.steps
        self._cache = cache
        self._last_pass = cache.reuse.last_pass if cache else len(self._plan.blocks)
        """Beyond this block, the cache has all that the samples would show."""

    def compress(self, index: int) -> None:
        """Usually one pass gives all statistics and the next block's inputs. A last one is for what must wait."""
        steps, calibrator = self._steps, self._calibrator
        plans, recalled = self._from_cache(index)
        if recalled and index > self._last_pass:
            calibrator.let_go()
            layers = self._layer_compressor(calibrator.world, install=False)
            self._smooth(index, plans, recalled[0], layers)
            layers.compress(plans, recalled[0])
            self._write_scales(recalled[1])
            return

        is_asymmetric, advances = steps.follows_original, steps.is_read_after(index, len(self._plan.blocks))
        is_sequential = is_asymmetric or (steps.in_sequence and any(x.quantizer or x.pruners for x in plans))
        scales_last = is_asymmetric or steps.calibrates_twice(steps.in_block(index))
        stays_loaded = scales_last or (advances and is_sequential)

        with self._loaded(index) as unload:
            first_readers = calibrator.first_readers(index) if is_asymmetric else {}
            watched = () if recalled or (is_asymmetric and not steps.smoothings) else steps.in_block(index)
            if is_asymmetric and watched and all(x.smoother.is_implied for x in steps.smoothings):
                passed = self._short_pass(index, [plan for plan in watched if plan.smoothers], first_readers)
            else:
                passed = self._pass(index, watched, advances and not is_sequential, not (recalled or scales_last))
            seen, scales = recalled or passed
            if not stays_loaded:
                unload()

            layers = self._layer_compressor(calibrator.world, install=stays_loaded)
            self._smooth(index, plans, seen, layers)
            groups: Iterable[tuple[list[LayerPlan], Calibration]] = [(plans, seen)]
            around: AroundRun = nullcontext
            if is_asymmetric:
                seen.inputs.clear()
                sublayer = FirstSublayer(calibrator, index, first_readers)
                groups = calibrated_groups(calibrator, index, layers.weights, first_readers, self._fishers, sublayer)
                around = sublayer.reusing_last
            for group, seen in groups:
                if any(plan.is_tuned for plan in group):
                    layers.tune(group, seen, partial(BlockError, calibrator, layers.weights, index))
                layers.compress(group, seen)

            _, last_scales = self._pass(index, (), advances and is_sequential, scales_last, around, is_original=False)
        for stream in calibrator.streams if advances else ():
            stream.move_on()
        self._write_scales(last_scales if scales_last else scales)

    def compress_outside(self) -> None:
        """The head, the embeddings and whatever else lies outside the blocks. Rank 0 solves them all."""
        plans, recalled = self._from_cache(None)
        seen, scales = recalled or self._pass_outside()
        if self._calibrator.world.is_main:
            self._layer_compressor(ProcessGroup(), install=False).compress(plans, seen)
        self._write_scales(scales)

    def _from_cache(self, index: int | None) -> tuple[list[LayerPlan], tuple[Calibration, ModuleTensors] | None]:
        """The layers that are left once the cache's are written, and what a pass would show, if the cache has that."""
        if not self._cache:
            return self._steps.in_block(index), None
        plans = self._cache.write_solved(index, self._shards)
        recalled = self._cache.calibration(index, plans)
        if not recalled and index is not None and index > self._last_pass:  # An entry has been lost meanwhile.
            self._last_pass = len(self._plan.blocks)
        return plans, recalled

    def _smooth(self, index: int, plans: list[LayerPlan], seen: Calibration, layers: LayerCompressor) -> None:
        if self._steps.smoothings:
            layers.smooth(plans, seen, partial(smooth_block, self._calibrator, index, seen.inputs))

    def _pass_outside(self) -> tuple[Calibration, ModuleTensors]:
        calibrator, runner, plans = self._calibrator, self._runner, self._steps.in_block(None)
        watched = [plan for plan in plans if plan.needs_statistics and plan.reader]
        scales = partial(StaticScales, plans, None, ())
        if not (watched or scales()):
            return Calibration(), []
        calibrator.catch_up(len(self._plan.blocks))
        needs_logits = any(plan.quantization and plan.quantization.scheme.output_activations for plan in plans)
        for_towers = any(plan.layer.role == "tower" and plan.needs_inputs for plan in plans)
        run = partial(runner.run_outside, with_towers=for_towers, with_head=needs_logits)
        with runner.keeping_head() if needs_logits else nullcontext(), runner.keeping_towers(for_towers):
            seen = calibrator.observe(lambda: map(run, calibrator.stream.batches()), None, watched, {}, scales)
        return self._finished(None, seen, {}, is_original=True)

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

    def _pass(
        self,
        index: int,
        plans: Sequence[LayerPlan],
        advance: bool,
        for_scales: bool,
        around: AroundRun = nullcontext,
        is_original: bool = True,
    ) -> tuple[Calibration, ModuleTensors]:
        """For the statistics of `plans`, the next block's inputs, or static scales. If none is wanted, nothing runs."""
        calibrator, name, cache = self._calibrator, self._plan.blocks[index], self._steps.cache
        attention = [module for module in cache.modules if module.startswith(f"{name}.")] if cache else []
        scales = partial(StaticScales, self._steps.in_block(index), cache, attention) if for_scales else NO_SCALES
        watched = [plan for plan in plans if plan.needs_statistics]
        if not (watched or advance or scales()):
            return Calibration(), []
        first_readers = calibrator.first_readers(index) if watched else {}
        run = partial(calibrator.stream.through, index, advance, nullcontext if scales() else around)
        seen = calibrator.observe(run, name, watched, first_readers, scales)
        return self._finished(index, seen, first_readers, is_original)

    def _short_pass(
        self, index: int, plans: Sequence[LayerPlan], first_readers: dict[str, str]
    ) -> tuple[Calibration, ModuleTensors]:
        """Equalizing needs only a rough idea of the inputs, and the solves will have passes of their own."""
        stream = self._calibrator.stream

        def run() -> Iterator[object]:
            early = (piece for piece in stream.cut() if piece.number < _BATCHES_FOR_EQUALIZING)
            return (self._runner.run_on_device(index, stream.batch(piece)) for piece in early)

        return self._calibrator.observe(run, self._plan.blocks[index], plans, first_readers), []

    def _finished(
        self, index: int | None, seen: Calibration, first_readers: dict[str, str], is_original: bool
    ) -> tuple[Calibration, ModuleTensors]:
        scales = list(seen.scales.tensors(self._plan.skeleton.dtype)) if self._calibrator.world.is_main else []
        if self._calibrator.stream.pieces > 1:  # Smaller batches round in another way.
            self._cache, self._last_pass = None, len(self._plan.blocks)
        if self._cache and is_original:
            self._cache.keep_calibration(index, seen, first_readers, scales)
        return seen, scales

    def _layer_compressor(self, world: ProcessGroup, install: bool) -> LayerCompressor:
        loader, reporter = self._runner.module_loader.loader, self._calibrator.reporter
        return LayerCompressor(self._plan, loader, self._shards, reporter, world, install, self._cache)

    def _write_scales(self, scales: ModuleTensors) -> None:
        for module, tensors in scales:
            self._shards.parts(module, tensors)
