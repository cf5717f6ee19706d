"""Compressing the layers of a block, given their statistics: smooth, prune, quantize and write."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from workbench.algorithms.base import BlockLoss, BlockTuner, FactorCache, LayerState, Quantizer
from workbench.algorithms.gptaq import fitted_to_target, with_corrected_target
from workbench.engine.calibration import Calibration
from workbench.engine.distributed import ProcessGroup
from workbench.engine.metrics import LayerMetrics
from workbench.engine.reporter import Reporter
from workbench.engine.reuse import RunCache
from workbench.engine.shards import Shards
from workbench.engine.weights import BlockWeights
from workbench.methods.fisher import rescaled
from workbench.models.weight_loader import WeightLoader
from workbench.planning.layer_plan import (
    LayerPlan,
    Smoothing,
    chunk_height,
    fused_siblings,
    shares_scale,
    solved_together,
)
from workbench.planning.plan import Plan

Groups = list[list[LayerPlan]]
"""Each holds layers that are served as one matrix."""
States = dict[str, LayerState]
"""By the layer's name."""


class LayerCompressor:
    """Every rank smooths and tunes, and they share out the other solves.

    With `install`, the block is loaded, and gets the compressed weights too.
    """

    def __init__(
        self,
        plan: Plan,
        loader: WeightLoader,
        shards: Shards,
        reporter: Reporter,
        world: ProcessGroup,
        install: bool = False,
        cache: RunCache | None = None,
    ) -> None:
        self._plan, self._shards, self._reporter, self._world, self._install = plan, shards, reporter, world, install
        self._loader, self.weights, self._cache = loader, BlockWeights(loader), cache
        self._factors = FactorCache()
        self._begun: States = {}
        """The layers that were pruned ahead of smoothing, or tuned."""

    def compress(self, plans: Sequence[LayerPlan], seen: Calibration) -> None:
        """Each layer's statistics leave `seen` as soon as it is written."""
        groups = fused_siblings(list(plans))
        owners = _share_out(groups, self._world.size)
        own = [siblings for siblings, owner in zip(groups, owners, strict=True) if owner == self._world.rank]
        self._release([x for x, owner in zip(groups, owners, strict=True) if owner != self._world.rank], seen)
        for batch in solved_together(own, self._plan.options.device):
            cache, report = self._cache, self._reporter.layer
            with cache.keeping_solved(batch[0][0], self._shards) if cache else nullcontext(report) as finished:
                for name, measured in self._solve(batch, seen).items():
                    finished(measured.result(seen.inputs.get(name), seen.routed), measured.portrait)
            self._release(batch, seen)
        self._factors.clear()
        for siblings, owner in zip(groups, owners, strict=True):
            for plan in siblings if self._install else ():
                self._world.broadcast_(self.weights.held(plan.weight), owner)

    def smooth(
        self, plans: Sequence[LayerPlan], seen: Calibration, apply: Callable[[Smoothing, BlockWeights], None]
    ) -> None:
        """Run the smoothing steps, each after the pruning that the recipe has before it."""
        for smoothing in self._plan.steps.smoothings:
            for plan in (plan for plan in plans if plan.pruners and plan.pruners[0].step < smoothing.smoother.step):
                layer = self._pruned(plan, self._take(plan, seen), before=smoothing.smoother.step)
                self._put_back(plan, layer)
            self._factors.clear()  # Smoothing changes the Hessians.
            apply(smoothing, self.weights)

        # Norms, biases and layers that no step targets are finished now.
        for parameter in [name for name in self.weights.changed if all(name != plan.weight for plan in plans)]:
            values = self.weights.changed.pop(parameter)
            if self._install:
                self.weights.install(parameter, values)
            if self._world.is_main:
                self._shards.parameter(parameter, self.weights.stored(parameter, values))

    def tune(
        self, plans: Sequence[LayerPlan], seen: Calibration, block_loss: Callable[[list[LayerPlan], int], BlockLoss]
    ) -> None:
        """Ahead of `compress`, run each `BlockTuner`, with the layers of those before it already rounded."""
        layers: States = {}
        for siblings in fused_siblings(list(plans)):
            layers |= self._pruned_group([siblings], seen)
        by_name = {plan.layer.name: plan for plan in plans}
        for tuner, names in _by_quantizer(plans).items():
            if isinstance(tuner, BlockTuner):
                loss = partial(block_loss, [by_name[name] for name in names])
                layers.update(zip(names, tuner.tune([layers[name] for name in names], loss), strict=True))
                for name in names:
                    self.weights.install(by_name[name].weight, layers[name].weight)
        for plan in plans:
            self._put_back(plan, layers[plan.layer.name])

    def _solve(self, batch: Groups, seen: Calibration) -> dict[str, LayerMetrics]:
        metrics = {plan.layer.name: LayerMetrics(plan) for siblings in batch for plan in siblings}
        for chunk, rows, layers in self._pruned_chunks(batch, seen):
            for quantizer, names in _by_quantizer(chunk).items():
                layers.update(zip(names, quantizer.solve([layers[name] for name in names]), strict=True))
            for plan in chunk:
                self._write(plan, layers.pop(plan.layer.name), rows, metrics[plan.layer.name])
            self._reporter.tick()
        return metrics

    def _pruned_chunks(
        self, batch: Groups, seen: Calibration
    ) -> Iterator[tuple[list[LayerPlan], range | None, States]]:
        """The whole batch, ready to be quantized; or if it is too large, one layer's chunk of rows at a time."""
        plans = [plan for siblings in batch for plan in siblings]
        height = chunk_height(batch[0], self._plan.steps, self._plan.options.device)
        if height is None:
            with self._loader.keeping(plan.weight for plan in plans):
                yield plans, None, self._pruned_group(batch, seen)
            return

        extremes = {plan.layer.name: self._extremes(plan, height) for plan in plans if shares_scale(plan)}
        largest = torch.cat(list(extremes.values())).abs().max() if extremes else None
        for plan in plans:
            for rows in _row_chunks(plan, height):
                layer = replace(
                    self._take(plan, seen, rows),
                    extremes=extremes.get(plan.layer.name),
                    largest=largest if _has_global_scale(plan) else None,
                )
                layers = {plan.layer.name: self._pruned(plan, layer)}
                del layer
                yield [plan], rows, layers

    def _pruned_group(self, groups: Groups, seen: Calibration) -> States:
        """Each loop goes over all the layers, so that those with one input use one factor of its Hessian."""
        plans = {plan.layer.name: plan for siblings in groups for plan in siblings}
        layers = {name: self._take(plan, seen) for name, plan in plans.items()}
        for name in (name for name in plans if name in seen.residuals):
            layers[name] = with_corrected_target(layers[name], seen.residuals.pop(name))
        for name, plan in plans.items():
            layers[name] = self._pruned(plan, layers[name])
        for name in (name for name in plans if layers[name].is_off_target):
            layers[name] = fitted_to_target(layers[name])

        for siblings in groups:
            sharing = [plan.layer.name for plan in siblings if _has_global_scale(plan)]
            if sharing and layers[sharing[0]].largest is None:
                largest = torch.stack([layers[name].weight.abs().max() for name in sharing]).max()
                layers |= {name: replace(layers[name], largest=largest) for name in sharing}
        return layers

    def _pruned(self, plan: LayerPlan, layer: LayerState, before: int | None = None) -> LayerState:
        """Run those of the layer's pruners that are still due, or only the ones before that step of the recipe."""
        for pruner in plan.pruners[layer.pruners_run :]:
            if before is None or pruner.step < before:
                layer = replace(pruner.prune(layer), pruners_run=layer.pruners_run + 1)
        return layer

    def _take(self, plan: LayerPlan, seen: Calibration, rows: range | None = None) -> LayerState:
        """The layer as it is now. From here on the state alone holds its weights, so that they are freed early."""
        name, weights = plan.layer.name, self.weights
        weight = weights.read(plan.weight, rows)
        weights.changed.pop(plan.weight, None)
        layer = self._begun.pop(name, None) or LayerState(
            weight=weight,
            target=partial(weights.reference, plan.weight, rows),
            likely_activity=weights.likely_activity(plan),
            grid=plan.grid,
            args=plan.args,
            sparse_from=weights.sparse_from(plan),
            factors=self._factors,
        )
        fisher, factors = seen.fishers.get(name), weights.output_factors(plan.weight)
        if fisher and factors is not None:
            fisher = rescaled(fisher, factors)
        return replace(layer, weight=weight, inputs=seen.inputs.get(name), fisher=fisher)

    def _put_back(self, plan: LayerPlan, layer: LayerState) -> None:
        self.weights.changed[plan.weight] = layer.weight
        self._begun[plan.layer.name] = replace(layer, inputs=None, fisher=None)

    def _write(self, plan: LayerPlan, layer: LayerState, rows: range | None, metrics: LayerMetrics) -> None:
        is_lossy = bool(plan.quantizer or plan.pruners)
        if is_lossy or self.weights.is_smoothed(plan.weight):
            if self._install:
                self.weights.install(plan.weight, layer.weight, rows)
            if layer.scales:
                self._shards.quantized(plan, layer.weight, layer.scales, rows)
            else:
                self._shards.parameter(plan.weight, self.weights.stored(plan.weight, layer.weight), rows)
        metrics.add(layer, self.weights.source(plan.weight, rows), is_lossy)

    def _release(self, groups: Groups, seen: Calibration) -> None:
        for plan in (plan for siblings in groups for plan in siblings):
            self._begun.pop(plan.layer.name, None)
            self.weights.release(plan.weight)
            seen.release(plan.layer.name)

    def _extremes(self, plan: LayerPlan, height: int) -> torch.Tensor:
        """The layer's least and greatest weight, as one row."""
        chunks = (self.weights.read(plan.weight, rows) for rows in _row_chunks(plan, height))
        ends = torch.stack([torch.stack(chunk.aminmax()) for chunk in chunks])
        return torch.stack(ends.aminmax())[None]


def _by_quantizer(plans: Sequence[LayerPlan]) -> dict[Quantizer, list[str]]:
    names: dict[Quantizer, list[str]] = defaultdict(list)
    for plan in plans:
        if plan.quantizer:
            names[plan.quantizer].append(plan.layer.name)
    return names


def _has_global_scale(plan: LayerPlan) -> bool:
    return bool(plan.quantizer and (grid := plan.grid) and grid.scale_kind == "relative")


def _row_chunks(plan: LayerPlan, height: int) -> list[range]:
    return [range(start, min(start + height, plan.layer.rows)) for start in range(0, plan.layer.rows, height)]


def _share_out(groups: Groups, ranks: int) -> list[int]:
    """The rank for each group: the dearest first, each to the rank with the least so far."""
    costs = [sum(plan.layer.rows * plan.layer.columns**2 for plan in siblings) for siblings in groups]
    loads, owners = [0] * ranks, [0] * len(groups)
    for number in sorted(range(len(groups)), key=lambda number: -costs[number]):
        owners[number] = rank = loads.index(min(loads))
        loads[rank] += costs[number]
    return owners
