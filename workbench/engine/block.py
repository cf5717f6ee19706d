"""Compressing one block: calibration passes, and the order in which its layers are solved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch

from workbench.engine.calibration import NO_SCALES, Calibrator, Observations, StaticScales, new_statistics
from workbench.engine.distributed import ProcessGroup
from workbench.engine.fisher import OutputFishers
from workbench.engine.layers import Finisher
from workbench.engine.shards import Shards
from workbench.engine.smoothing import Smoother
from workbench.engine.tuning import tune
from workbench.methods.gptaq import Residual
from workbench.models.experts import counting_routes
from workbench.models.wiring import OUTPUT, Sum, every_expert, find_sum, inputs_of
from workbench.planning.layer_plan import LayerPlan, fused_siblings
from workbench.planning.model_info import general_kind
from workbench.quality.evaluate import HeldOut


def follow_original(
    calibrator: Calibrator, finisher: Finisher, index: int, leaders: dict[str, str], fishers: OutputFishers
) -> None:
    """The block is loaded, and is left with its finished weights."""
    assert calibrator.original
    plans, weights = calibrator.plan.steps.in_block(index), finisher.weights
    for plan in plans:
        if plan.weight in weights.changed:
            weights.install(plan.weight, weights.reference(plan.weight), exact=True)
    calibrator.observe(partial(calibrator.original.through, index, True))

    originals: dict[torch.Tensor, torch.Tensor] = {}
    for stage in _stages(plans, leaders):
        watch = _Watch(calibrator, index, stage, leaders, originals)
        seen = calibrator.shrinking_to_fit(watch.run)
        seen.pool(calibrator.world)
        seen.fishers = fishers.of(index, stage)
        originals |= {held: held.data.clone() for held in (weights.held(plan.weight) for plan in stage)}
        if any(plan.tunes for plan in stage):
            finisher.tune(stage, seen, partial(tune, calibrator, weights, index))
        finisher.solve(stage, seen)


def _stages(plans: list[LayerPlan], leaders: dict[str, str]) -> list[list[LayerPlan]]:
    """Layers that share an input, in the order in which they run. Experts go side by side, and tuned layers last."""
    kinds: dict[str, str] = {}
    turn = {name: number for number, name in enumerate(leaders)}
    stages: dict[str, list[LayerPlan]] = {}
    tuned: list[LayerPlan] = []
    for siblings in sorted(fused_siblings(plans), key=lambda found: turn.get(found[0].layer.name, len(turn))):
        layer = siblings[0].layer
        kind = kinds.setdefault(leaders.get(layer.name, layer.name), general_kind(layer))
        (tuned if any(plan.tunes for plan in siblings) else stages.setdefault(kind, [])).extend(siblings)
    return [*stages.values(), *filter(None, [tuned])]


class _Watch:
    """A pass as far as one stage: for its Hessians, and for how far the rows have drifted from the original's."""

    def __init__(
        self,
        calibrator: Calibrator,
        index: int,
        stage: list[LayerPlan],
        leaders: dict[str, str],
        originals: dict[torch.Tensor, torch.Tensor],
    ) -> None:
        self._calibrator, self._index, self._leaders, self._originals = calibrator, index, leaders, originals
        self._name = calibrator.plan.blocks[index]
        self._block = calibrator.runner.model.get_submodule(self._name)
        self._watched = [plan for plan in stage if plan.needs_statistics]
        self._readers: dict[str, list[LayerPlan]] = {}
        """By the name, within the block, of the layer whose input they share."""
        for plan in self._watched:
            leader = leaders.get(plan.layer.name, plan.layer.name)
            self._readers.setdefault(leader.removeprefix(f"{self._name}."), []).append(plan)
        self._aimed = [leader for leader, plans in self._readers.items() if any(plan.aims for plan in plans)]
        self._sums: dict[str, Sum] = {}
        if len(self._watched) == 1 and self._aimed and self._watched[0].layer.role != "expert":
            found = find_sum(
                self._block, self._watched[0].layer.kind, partial(calibrator.runner.peek, index, calibrator.probe)
            )
            self._sums = {self._aimed[0]: found} if found else {}

    def run(self) -> Observations:
        calibrator, runner, points = (
            self._calibrator,
            self._calibrator.runner,
            [found.point for found in self._sums.values()],
        )
        assert calibrator.original
        seen = Observations(new_statistics(calibrator.plan, self._watched, self._leaders))
        layers = {leader: self._readers[leader][0].layer for leader in self._aimed}
        drifts = {
            name: Residual(x.columns, x.rows if self._sums else None, runner.device) for name, x in layers.items()
        }
        for piece in calibrator.stream.cut() if self._watched else ():
            batch, wanted = calibrator.stream.batch(piece), {}
            with every_expert(self._block):
                if points == [OUTPUT]:
                    wanted = {
                        OUTPUT: calibrator.original.batch(piece, ahead=True).hidden.to(runner.device).flatten(0, -2)
                    }
                elif self._aimed:
                    with _swapped(self._originals):
                        run = partial(runner.output, self._index, calibrator.original.batch(piece))
                        wanted = inputs_of(self._block, points or self._aimed, run)
                with counting_routes(self._block, self._name) as routed:
                    found = inputs_of(
                        self._block, [*self._readers, *points], partial(runner.output, self._index, batch)
                    )
            seen.routed = {expert: seen.routed.get(expert, 0) + count for expert, count in routed.items()}
            for leader in self._readers.keys() & found.keys():
                inputs, (point, weight) = found[leader], self._sums.get(leader, (leader, 1.0))
                seen.inputs[self._readers[leader][0].layer.name].add(inputs, ranges=False)
                # Where a router chooses the tokens, the two models' are not the same ones.
                if leader in drifts and point in wanted and len(inputs) == len(wanted[point]) == batch.ids.numel():
                    drifts[leader].add(inputs, (wanted[point].float() - found[point]).div_(weight))
            calibrator.reporter.tick()
        seen.drifts = {plan.layer.name: drifts[x] for x in drifts for plan in self._readers[x] if plan.aims}
        return seen


@contextmanager
def _swapped(others: dict[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Within this, each parameter has its other values."""
    own = {parameter: parameter.data for parameter in others}
    try:
        for parameter, values in others.items():
            parameter.data = values
        yield
    finally:
        for parameter, values in own.items():
            parameter.data = values


class Visitor:
    """For a plan that needs data."""

    def __init__(
        self, calibrator: Calibrator, shards: Shards, fishers: OutputFishers, held_out: HeldOut | None
    ) -> None:
        """`held_out` goes through each block while that is still the original."""
        self._calibrator, self._shards, self._fishers, self._held_out = calibrator, shards, fishers, held_out
        self._plan, self._runner, self._steps = calibrator.plan, calibrator.runner, calibrator.plan.steps
        self._smoother = None
        if self._steps.smoothings:
            self._smoother = Smoother(self._runner, self._steps, calibrator.reporter.notice, calibrator.world)

    def block(self, index: int) -> None:
        blocks, module_loader, loader = self._plan.blocks, self._runner.module_loader, self._runner.module_loader.loader
        goes_on = self._steps.needs_rows_after(index, len(blocks))
        self._calibrator.catch_up(index)
        with loader.keeping(loader.inside([blocks[index]])), ExitStack() as loaded:
            loaded.enter_context(module_loader.loaded(blocks[index], read_only=not self._plan.work.rereads_rows))
            with loader.prefetching(blocks[index + 1 : index + 2]):
                if self._held_out and self._held_out.at == index:
                    self._held_out.through_next_block()
                if self._calibrator.original:
                    scales = self._beside_original(index, goes_on)
                else:
                    scales = self._at_once(index, goes_on, unload=loaded.close)
        for stream in self._calibrator.streams if goes_on else ():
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
        leaders = self._calibrator.leaders(index)
        if self._smoother:
            finisher.smooth(self._smoother, index, plans, self._pass(index, False, NO_SCALES, plans))
        follow_original(self._calibrator, finisher, index, leaders, self._fishers)
        return self._pass(index, goes_on, self._scales(index)).scales

    def _pass(
        self, index: int, keep: bool, scales: Callable[[], StaticScales], plans: Sequence[LayerPlan] = ()
    ) -> Observations:
        """For the statistics of `plans`, for `scales`, or to `keep` the rows. If none is wanted, nothing runs."""
        calibrator, watched = self._calibrator, [plan for plan in plans if plan.needs_statistics]
        if not (watched or keep or scales()):
            return Observations()
        leaders = calibrator.leaders(index) if len(watched) > 1 else {}
        run = partial(calibrator.stream.through, index, keep)
        return calibrator.observe(run, self._plan.blocks[index], watched, leaders, scales)

    def _scales(self, index: int) -> Callable[[], StaticScales]:
        cache, within = self._steps.cache, f"{self._plan.blocks[index]}."
        attention = [module for module in cache.modules if module.startswith(within)] if cache else []
        return partial(StaticScales, self._steps.in_block(index), cache, attention)

    def _finisher(self, install: bool) -> Finisher:
        calibrator = self._calibrator
        return Finisher(
            self._plan, self._runner.module_loader.loader, self._shards, calibrator.reporter, calibrator.world, install
        )

    def outside(self) -> None:
        """The head, the embeddings and whatever else lies outside the blocks. The leader solves them all."""
        calibrator, plans = self._calibrator, self._steps.in_block(None)
        watched = [plan for plan in plans if plan.needs_statistics and plan.reader]
        scales = partial(StaticScales, plans, None, ())
        seen = Observations()
        if watched or scales():
            calibrator.catch_up(len(self._plan.blocks))
            needs_logits = any(map(_quantizes_outputs, plans))
            run = self._runner.logits if needs_logits else self._runner.run_outside
            with self._runner.keeping_head() if needs_logits else nullcontext():
                seen = calibrator.observe(lambda: map(run, calibrator.stream.batches()), None, watched, {}, scales)
        if calibrator.world.is_main:
            Finisher(
                self._plan, self._runner.module_loader.loader, self._shards, calibrator.reporter, ProcessGroup()
            ).solve(plans, seen)
        self._write_scales(seen.scales)

    def _write_scales(self, scales: StaticScales) -> None:
        for module, tensors in scales.tensors(self._plan.skeleton.dtype) if self._calibrator.world.is_main else ():
            self._shards.parts(module, tensors)


def _quantizes_outputs(plan: LayerPlan) -> bool:
    return bool(plan.quantization and plan.quantization.scheme.output_activations)
