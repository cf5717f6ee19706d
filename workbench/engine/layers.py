"""From a block's statistics to its finished tensors: smooth, prune, round, write."""

from collections.abc import Callable, Iterator, Sequence

import torch

from workbench.engine.calibration import Observations
from workbench.engine.distributed import ProcessGroup
from workbench.engine.events import LayerPortrait
from workbench.engine.pruning import Pruner
from workbench.engine.reporter import Reporter
from workbench.engine.rounding import Rounder
from workbench.engine.shards import Shards
from workbench.engine.smoothing import Smoother
from workbench.engine.weights import InHand, Weights
from workbench.methods.autoround import Tunable
from workbench.methods.grid import Scales
from workbench.models.weight_loader import WeightLoader
from workbench.planning.layer_plan import LayerPlan, batch_size, chunk_height, fused_siblings, shares_scale
from workbench.planning.plan import Plan

Groups = list[list[LayerPlan]]
"""Each holds layers that are served as one matrix."""
Tune = Callable[[list[LayerPlan], list[Tunable]], list[tuple[torch.Tensor, Scales]]]


class Finisher:
    """Every rank of `world` smooths and tunes, and they share out the solves. With `install`, the block is loaded, and
    gets the finished weights too."""

    def __init__(
        self,
        plan: Plan,
        loader: WeightLoader,
        shards: Shards,
        reporter: Reporter,
        world: ProcessGroup,
        install: bool = False,
    ) -> None:
        self._plan, self._shards, self._reporter, self._world, self._install = plan, shards, reporter, world, install
        self._loader, self.weights = loader, Weights(loader)
        self._hand = InHand(self.weights)
        self._pruner = Pruner(self._hand)
        self._rounder = Rounder(self._hand, self._pruner.joint)

    def smooth(self, smoother: Smoother, index: int, plans: Sequence[LayerPlan], seen: Observations) -> None:
        """Also writes what smoothing changes outside `plans`, such as norms."""
        self._hand.seen, weights = seen, self.weights
        for step in self._plan.steps.smoothings:
            self._pruner.prune(plans, before_step=step.step)
            smoother.smooth(step, index, weights, seen.inputs)
        for parameter in [name for name in weights.changed if all(name != plan.weight for plan in plans)]:
            values = weights.changed.pop(parameter)
            if self._install:
                weights.install(parameter, values)
            if self._world.is_main:
                self._shards.parameter(parameter, weights.stored(parameter, values))

    def tune(self, plans: Sequence[LayerPlan], seen: Observations, tune: Tune) -> None:
        """Put those of `plans` that ask for it on their grids by `tune`, ahead of `solve`."""
        self._hand.seen, weights, tuned, layers = seen, self.weights, [], []
        for siblings in fused_siblings(list(plans)):
            self._pruner.prepare(siblings)
            largest = self._rounder.largest(siblings)
            for plan in siblings:
                if plan.tunes and plan.grid:
                    tuned.append(plan)
                    layers.append(Tunable(weights[plan.weight], plan.grid, weights.zeros(plan), largest))
        for plan, (rounded, scales) in zip(tuned, tune(tuned, layers), strict=True):
            weights.changed[plan.weight], self._rounder.tuned[plan.layer.name] = rounded.contiguous(), scales

    def solve(self, plans: Sequence[LayerPlan], seen: Observations) -> None:
        """`seen` is used up."""
        self._hand.seen, groups = seen, fused_siblings(list(plans))
        owners = _share_out(groups, self._world.size)
        self._release([siblings for siblings, owner in zip(groups, owners, strict=True) if owner != self._world.rank])
        for batch in self._batches([x for x, owner in zip(groups, owners, strict=True) if owner == self._world.rank]):
            self._solve(batch)
            self._release(batch)
        self._hand.forget()
        for siblings, owner in zip(groups, owners, strict=True):
            for plan in siblings if self._install else ():
                self._world.broadcast_(self.weights.held(plan.weight), owner)

    def _batches(self, groups: Groups) -> Iterator[Groups]:
        """Experts of one shape go together, and everything else alone."""
        alike: dict[object, Groups] = {}
        for siblings in groups:
            layer = siblings[0].layer
            shape = (len(siblings), layer.rows, layer.columns) if layer.role == "expert" else layer.name
            alike.setdefault(shape, []).append(siblings)
        for found in alike.values():
            size = batch_size(found[0], self._plan.options.device)
            yield from (found[start : start + size] for start in range(0, len(found), size))

    def _solve(self, batch: Groups) -> None:
        plans = [plan for siblings in batch for plan in siblings]
        height = chunk_height(batch[0], self._plan.steps, self._plan.options.device)
        if height is None:
            with self._loader.keeping(plan.weight for plan in plans):
                portraits = self._finish(batch, self.weights)
        else:
            self._rounder.extremes = {x.layer.name: self._extremes(x, height) for x in plans if shares_scale(x)}
            portraits = []
            for plan in plans:
                first, *_ = [self._finish([[plan]], self.weights.slab(rows)) for rows in _slabs(plan, height)]
                portraits += first
            self._rounder.extremes = {}
        for plan, portrait in zip(plans, portraits, strict=True):
            self._reporter.layer(self._hand.ledger.result(plan, self._hand.seen), portrait)
        self._hand.weights = self.weights

    def _finish(self, batch: Groups, weights: Weights) -> list[LayerPortrait]:
        plans, self._hand.weights = [plan for siblings in batch for plan in siblings], weights
        self._pruner.prepare(plans)
        scales = self._rounder.quantize(batch)
        for plan in plans:
            weight = weights[plan.weight]
            if plan.weight in weights.changed and self._install:
                weights.install(plan.weight, weight)
            if plan.layer.name in scales:
                self._shards.quantized(plan, weight, scales[plan.layer.name], weights.rows)
            elif plan.weight in weights.changed:
                self._shards.parameter(plan.weight, weights.stored(plan.weight, weight), weights.rows)
            reference = weights.reference(plan.weight) if plan.rounds or plan.prunings else None
            self._hand.ledger.measure(plan, weight, reference, self._hand.hessian(plan))
        self._reporter.tick()
        return [weights.portrait(plan) for plan in plans]

    def _release(self, groups: Groups) -> None:
        for plan in (plan for siblings in groups for plan in siblings):
            self.weights.release(plan)
            self._hand.seen.release(plan.layer.name)

    def _extremes(self, plan: LayerPlan, height: int) -> torch.Tensor:
        ends = torch.stack([torch.stack(self.weights.slab(x)[plan.weight].aminmax()) for x in _slabs(plan, height)])
        return torch.stack(ends.aminmax())[None]


def _slabs(plan: LayerPlan, height: int) -> list[range]:
    return [range(start, min(start + height, plan.layer.rows)) for start in range(0, plan.layer.rows, height)]


def _share_out(groups: Groups, ranks: int) -> list[int]:
    """The rank for each group: the dearest first, each to the rank with the least so far."""
    costs = [sum(plan.layer.rows * plan.layer.columns**2 for plan in siblings) for siblings in groups]
    loads, owners = [0] * ranks, [0] * len(groups)
    for number in sorted(range(len(groups)), key=lambda number: -costs[number]):
        owners[number] = rank = loads.index(min(loads))
        loads[rank] += costs[number]
    return owners
