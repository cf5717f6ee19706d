"""One visit to a block: pass the calibration rows through it, and finish its layers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.calibration import Observations, StaticScales
from workbench.engine.running.couplings import Couplings
from workbench.engine.running.finishing import Finisher
from workbench.engine.running.following import follow_original
from workbench.engine.running.output import Shards
from workbench.engine.running.passes import NO_SCALES, Passes
from workbench.engine.running.smoothing import Smoother
from workbench.engine.running.team import Team
from workbench.quality.held_out import HeldOut


class Visitor:
    """For a plan that needs data."""

    def __init__(self, passes: Passes, shards: Shards, couplings: Couplings, held_out: HeldOut | None) -> None:
        """`held_out` goes through each block while that is still the original."""
        self._passes, self._shards, self._couplings, self._held_out = passes, shards, couplings, held_out
        self._plan, self._walk, self._steps = passes.plan, passes.walk, passes.plan.steps
        self._smoother = None
        if self._steps.smoothings:
            self._smoother = Smoother(self._walk, self._steps, passes.reporter.notice, passes.team)

    def block(self, index: int) -> None:
        blocks, residency, loader = self._plan.blocks, self._walk.residency, self._walk.residency.loader
        goes_on = self._steps.needs_rows_after(index, len(blocks))
        self._passes.catch_up(index)
        with loader.keeping(loader.inside([blocks[index]])), ExitStack() as loaded:
            loaded.enter_context(residency.loaded(blocks[index], read_only=not self._plan.work.rereads_rows))
            with loader.prefetching(blocks[index + 1 : index + 2]):
                if self._held_out and self._held_out.at == index:
                    self._held_out.through_next_block()
                if self._passes.original:
                    scales = self._beside_original(index, goes_on)
                else:
                    scales = self._at_once(index, goes_on, unload=loaded.close)
        for stream in self._passes.streams if goes_on else ():
            stream.move_on()
        self._write_scales(scales)

    def _at_once(self, index: int, goes_on: bool, unload: Callable[[], None]) -> StaticScales:
        """One pass gives all statistics. A second is for what has to see the finished block."""
        plans, scales = self._steps.in_block(index), self._scales(index)
        rows_later = goes_on and self._steps.in_sequence and any(plan.rounds or plan.prunings for plan in plans)
        scales_later = self._steps.calibrates_twice(plans)
        early, late = (NO_SCALES, scales) if scales_later else (scales, NO_SCALES)

        seen = self._pass(index, goes_on and not rows_later, early, plans)
        if not (again := rows_later or scales_later):
            unload()
        finisher = self._finisher(install=again)
        if self._smoother:
            finisher.smooth(self._smoother, index, plans, seen)
        finisher.solve(plans, seen)
        later = self._pass(index, rows_later, late)
        return later.scales if scales_later else seen.scales

    def _beside_original(self, index: int, goes_on: bool) -> StaticScales:
        plans, finisher = self._steps.in_block(index), self._finisher(install=True)
        leaders = self._passes.leaders(index)
        if self._smoother:
            finisher.smooth(self._smoother, index, plans, self._pass(index, False, NO_SCALES, plans))
        follow_original(self._passes, finisher, index, leaders, self._couplings)
        return self._pass(index, goes_on, self._scales(index)).scales

    def _pass(
        self, index: int, keep: bool, scales: Callable[[], StaticScales], plans: Sequence[LayerPlan] = ()
    ) -> Observations:
        """For the statistics of `plans`, for `scales`, or to `keep` the rows. If none is wanted, nothing runs."""
        passes, watched = self._passes, [plan for plan in plans if plan.needs_statistics]
        if not (watched or keep or scales()):
            return Observations()
        leaders = passes.leaders(index) if len(watched) > 1 else {}
        run = partial(passes.stream.through, index, keep)
        return passes.observe(run, self._plan.blocks[index], watched, leaders, scales)

    def _scales(self, index: int) -> Callable[[], StaticScales]:
        cache, within = self._steps.cache, f"{self._plan.blocks[index]}."
        attention = [module for module in cache.modules if module.startswith(within)] if cache else []
        return partial(StaticScales, self._steps.in_block(index), cache, attention)

    def _finisher(self, install: bool) -> Finisher:
        passes = self._passes
        return Finisher(self._plan, self._walk.residency.loader, self._shards, passes.reporter, passes.team, install)

    def outside(self) -> None:
        """The head, the embeddings and whatever else lies outside the blocks. The leader solves them all."""
        passes, plans = self._passes, self._steps.in_block(None)
        watched = [plan for plan in plans if plan.needs_statistics and plan.reader]
        scales = partial(StaticScales, plans, None, ())
        seen = Observations()
        if watched or scales():
            passes.catch_up(len(self._plan.blocks))
            needs_logits = any(map(_quantizes_outputs, plans))
            run = self._walk.logits if needs_logits else self._walk.run_outside
            with self._walk.keeping_head() if needs_logits else nullcontext():
                seen = passes.observe(lambda: map(run, passes.stream.batches()), None, watched, {}, scales)
        if passes.team.leads:
            Finisher(self._plan, self._walk.residency.loader, self._shards, passes.reporter, Team()).solve(plans, seen)
        self._write_scales(seen.scales)

    def _write_scales(self, scales: StaticScales) -> None:
        for module, tensors in scales.tensors(self._plan.skeleton.dtype) if self._passes.team.leads else ():
            self._shards.parts(module, tensors)


def _quantizes_outputs(plan: LayerPlan) -> bool:
    return bool(plan.quantization and plan.quantization.scheme.output_activations)
