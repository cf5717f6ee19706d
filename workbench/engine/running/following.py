"""Finishing a block stage by stage beside the original, so that each stage sees what those before it have lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from workbench.engine.planning.steps import LayerPlan, fused_siblings
from workbench.engine.planning.survey import general_kind
from workbench.engine.running.calibration import Observations, new_statistics
from workbench.engine.running.couplings import Couplings
from workbench.engine.running.finishing import Finisher
from workbench.engine.running.passes import Passes
from workbench.engine.running.tuning import tune
from workbench.methods.aiming import Drift
from workbench.models.experts import counting_routes
from workbench.models.wiring import OUTPUT, Sum, every_expert, find_sum, inputs_of


def follow_original(
    passes: Passes, finisher: Finisher, index: int, leaders: dict[str, str], couplings: Couplings
) -> None:
    """The block is loaded, and is left with its finished weights."""
    assert passes.original
    plans, weights = passes.plan.steps.in_block(index), finisher.weights
    for plan in plans:
        if plan.weight in weights.changed:
            weights.install(plan.weight, weights.reference(plan.weight), exact=True)
    passes.observe(partial(passes.original.through, index, True))

    originals: dict[torch.Tensor, torch.Tensor] = {}
    for stage in _stages(plans, leaders):
        watch = _Watch(passes, index, stage, leaders, originals)
        seen = passes.shrinking_to_fit(watch.run)
        seen.pool(passes.team)
        seen.couplings = couplings.of(index, stage)
        originals |= {held: held.data.clone() for held in (weights.held(plan.weight) for plan in stage)}
        if any(plan.tunes for plan in stage):
            finisher.tune(stage, seen, partial(tune, passes, weights, index))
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
        passes: Passes,
        index: int,
        stage: list[LayerPlan],
        leaders: dict[str, str],
        originals: dict[torch.Tensor, torch.Tensor],
    ) -> None:
        self._passes, self._index, self._leaders, self._originals = passes, index, leaders, originals
        self._name = passes.plan.blocks[index]
        self._block = passes.walk.model.get_submodule(self._name)
        self._watched = [plan for plan in stage if plan.needs_statistics]
        self._readers: dict[str, list[LayerPlan]] = {}
        """By the name, within the block, of the layer whose input they share."""
        for plan in self._watched:
            leader = leaders.get(plan.layer.name, plan.layer.name)
            self._readers.setdefault(leader.removeprefix(f"{self._name}."), []).append(plan)
        self._aimed = [leader for leader, plans in self._readers.items() if any(plan.aims for plan in plans)]
        self._sums: dict[str, Sum] = {}
        if len(self._watched) == 1 and self._aimed and self._watched[0].layer.role != "expert":
            found = find_sum(self._block, self._watched[0].layer.kind, partial(passes.walk.peek, index, passes.probe))
            self._sums = {self._aimed[0]: found} if found else {}

    def run(self) -> Observations:
        passes, walk, points = self._passes, self._passes.walk, [found.point for found in self._sums.values()]
        assert passes.original
        seen = Observations(new_statistics(passes.plan, self._watched, self._leaders))
        layers = {leader: self._readers[leader][0].layer for leader in self._aimed}
        drifts = {name: Drift(x.columns, x.rows if self._sums else None, walk.device) for name, x in layers.items()}
        for piece in passes.stream.cut() if self._watched else ():
            batch, wanted = passes.stream.batch(piece), {}
            with every_expert(self._block):
                if points == [OUTPUT]:
                    wanted = {OUTPUT: passes.original.batch(piece, ahead=True).hidden.to(walk.device).flatten(0, -2)}
                elif self._aimed:
                    with _swapped(self._originals):
                        run = partial(walk.output, self._index, passes.original.batch(piece))
                        wanted = inputs_of(self._block, points or self._aimed, run)
                with counting_routes(self._block, self._name) as routed:
                    found = inputs_of(self._block, [*self._readers, *points], partial(walk.output, self._index, batch))
            seen.routed = {expert: seen.routed.get(expert, 0) + count for expert, count in routed.items()}
            for leader in self._readers.keys() & found.keys():
                inputs, (point, weight) = found[leader], self._sums.get(leader, (leader, 1.0))
                seen.inputs[self._readers[leader][0].layer.name].add(inputs, ranges=False)
                # Where a router chooses the tokens, the two models' are not the same ones.
                if leader in drifts and point in wanted and len(inputs) == len(wanted[point]) == batch.ids.numel():
                    drifts[leader].add(inputs, (wanted[point].float() - found[point]).div_(weight))
            passes.reporter.tick()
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
