"""From a block's statistics to its finished tensors: smooth, prune, round, write."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from workbench.engine.events import LayerPortrait
from workbench.engine.planning.plan import Plan
from workbench.engine.planning.slabs import shares_scale, slab_height
from workbench.engine.planning.steps import LayerPlan, fused_siblings
from workbench.engine.running.calibration import Observations
from workbench.engine.running.output import Shards
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.smoothing import Smoother
from workbench.engine.running.solving import Solver
from workbench.engine.running.team import Team
from workbench.engine.running.weights import Weights


class Finisher:
    """Every rank of `team` smooths, and they share out the solves. With `install`, the block is loaded, and gets the
    finished weights too."""

    def __init__(
        self, plan: Plan, shards: Shards, reporter: Reporter, team: Team, seen: Observations, install: bool = False
    ) -> None:
        self._plan, self._shards, self._reporter, self._team = plan, shards, reporter, team
        self._seen, self._install = seen, install
        self._weights = Weights(plan.skeleton, plan.options.device)
        self._solver = Solver(self._weights, seen.inputs)

    def smooth(self, smoother: Smoother, index: int, plans: Sequence[LayerPlan]) -> None:
        for step in self._plan.steps.smoothings:
            self._solver.prune(plans, before_step=step.step)
            smoother.smooth(step, index, self._weights, self._seen.inputs)

    def solve(self, plans: Sequence[LayerPlan]) -> None:
        groups = fused_siblings(list(plans))
        owners = _share_out(groups, self._team.size)
        for siblings, owner in zip(groups, owners, strict=True):
            if owner == self._team.rank:
                self._solve(siblings)
            for plan in siblings:
                self._weights.release(plan)
                self._seen.inputs.pop(plan.layer.name, None)
        for parameter, values in self._weights.changed.items():
            if self._install:
                self._weights.install(parameter, values)
            if self._team.leads:
                self._shards.parameter(parameter, self._weights.stored(parameter, values))
        for siblings, owner in zip(groups, owners, strict=True):
            for plan in siblings if self._install else ():
                self._team.share_(self._weights.held(plan.weight), owner)

    def _solve(self, siblings: list[LayerPlan]) -> None:
        height = slab_height(siblings, self._plan.steps, self._plan.options.device)
        if height is None:
            portraits = self._finish(siblings, self._weights)
        else:
            self._solver.extremes = {x.layer.name: self._extremes(x, height) for x in siblings if shares_scale(x)}
            portraits = []
            for plan in siblings:
                first, *_ = [self._finish([plan], self._weights.slab(rows)) for rows in _slabs(plan, height)]
                portraits += first
            self._solver.extremes = {}
        for plan, portrait in zip(siblings, portraits, strict=True):
            routed = self._seen.routed.get(plan.layer.name.rpartition(".")[0])
            self._reporter.layer(replace(self._solver.result(plan), routed_tokens=routed), portrait)
        self._solver.use(self._weights)

    def _finish(self, plans: list[LayerPlan], weights: Weights) -> list[LayerPortrait]:
        self._solver.use(weights)
        self._solver.prune(plans)
        scales = self._solver.quantize(plans)
        for plan in plans:
            if plan.weight in weights.changed and self._install:
                weights.install(plan.weight, weights[plan.weight])
            if plan.layer.name in scales:
                self._shards.quantized(plan, weights[plan.weight], scales[plan.layer.name], weights.rows)
            elif plan.weight in weights.changed:
                self._shards.parameter(plan.weight, weights.stored(plan.weight, weights[plan.weight]), weights.rows)
            self._solver.measure(plan)
        self._reporter.tick()
        return [weights.portrait(plan) for plan in plans]

    def _extremes(self, plan: LayerPlan, height: int) -> torch.Tensor:
        ends = torch.stack([torch.stack(self._weights.slab(x)[plan.weight].aminmax()) for x in _slabs(plan, height)])
        return torch.stack(ends.aminmax())[None]


def _slabs(plan: LayerPlan, height: int) -> list[range]:
    return [range(start, min(start + height, plan.layer.rows)) for start in range(0, plan.layer.rows, height)]


def _share_out(groups: list[list[LayerPlan]], ranks: int) -> list[int]:
    """The rank for each group: the dearest first, each to the rank with the least so far."""
    costs = [sum(plan.layer.rows * plan.layer.columns**2 for plan in siblings) for siblings in groups]
    loads, owners = [0] * ranks, [0] * len(groups)
    for number in sorted(range(len(groups)), key=lambda number: -costs[number]):
        owners[number] = rank = loads.index(min(loads))
        loads[rank] += costs[number]
    return owners
