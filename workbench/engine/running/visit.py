"""One visit to a block: pass the calibration rows through it, and finish its layers."""

from collections.abc import Iterable
from contextlib import ExitStack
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


class Visitor:
    """For a plan that needs data."""

    def __init__(self, passes: Passes, shards: Shards, couplings: Couplings) -> None:
        self._passes, self._shards, self._couplings = passes, shards, couplings
        self._plan, self._walk, self._steps = passes.plan, passes.walk, passes.plan.steps
        self._smoother = None
        if self._steps.smoothings:
            self._smoother = Smoother(self._walk, self._steps, passes.reporter.notice, passes.team)

    def block(self, index: int) -> None:
        passes, name, cache = self._passes, self._plan.blocks[index], self._steps.cache
        plans = self._steps.in_block(index)
        attention = [module for module in cache.modules if module.startswith(f"{name}.")] if cache else []
        scales = partial(StaticScales, plans, cache, attention)
        goes_on = self._steps.needs_rows_after(index, len(self._plan.blocks))
        in_sequence = self._steps.in_sequence and any(plan.rounds or plan.prunings for plan in plans)
        # Static scales are for the activations of the finished block, which rounding alone hardly moves.
        scales_later = bool(passes.original or any(plan.smoothings or plan.prunings for plan in plans))
        rows_later = bool(passes.original or in_sequence)
        again = (rows_later and goes_on) or (scales_later and bool(scales()))
        finisher = Finisher(self._plan, self._shards, passes.reporter, passes.team, again or bool(passes.original))

        with ExitStack() as loaded:
            loaded.enter_context(self._walk.residency.loaded(name))
            loaded.enter_context(self._walk.residency.prefetching(self._plan.blocks[index + 1 : index + 2]))
            watched = [plan for plan in plans if plan.needs_statistics and (self._smoother or not passes.original)]
            leaders = passes.leaders(index) if len(watched) > 1 or passes.original else {}
            keep, early_scales, seen = goes_on and not rows_later, NO_SCALES if scales_later else scales, Observations()
            if watched or keep or early_scales():
                first_pass = partial(passes.stream.through, index, keep)
                seen = passes.observe(first_pass, name, watched, leaders, early_scales)
            if not again and not passes.original:
                loaded.close()
            if self._smoother:
                finisher.smooth(self._smoother, index, plans, seen)
            if passes.original:
                seen = Observations()
                follow_original(passes, finisher, index, leaders, self._couplings)
            else:
                finisher.solve(plans, seen)
            if again:
                second_pass = partial(passes.stream.through, index, goes_on and rows_later)
                later = passes.observe(second_pass, name, new_scales=scales if scales_later else NO_SCALES)
                seen = later if scales_later else seen
        for stream in passes.streams if goes_on else ():
            stream.move_on()
        self._write_scales(seen.scales)

    def outside(self) -> None:
        """The head, the embeddings and whatever else lies outside the blocks. The leader solves them all."""
        passes, plans = self._passes, self._steps.in_block(None)
        watched = [plan for plan in plans if plan.needs_statistics and plan.reader]
        scales = partial(StaticScales, plans, None, ())
        run = self._walk.logits if any(map(_quantizes_outputs, plans)) else self._walk.run_outside

        def last_pass() -> Iterable[object]:
            return map(run, passes.stream.batches() if watched or scales() else ())

        seen = passes.observe(last_pass, None, watched, {}, scales)
        if passes.team.leads:
            Finisher(self._plan, self._shards, passes.reporter, Team()).solve(plans, seen)
        self._write_scales(seen.scales)

    def _write_scales(self, scales: StaticScales) -> None:
        for module, tensors in scales.tensors(self._plan.skeleton.dtype) if self._passes.team.leads else ():
            self._shards.parts(module, tensors)


def _quantizes_outputs(plan: LayerPlan) -> bool:
    return bool(plan.quantization and plan.quantization.scheme.output_activations)
