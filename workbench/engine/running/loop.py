"""The block loop: read, calibrate, smooth, prune, round, write, free."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.engine.planning.plan import Plan
from workbench.engine.planning.steps import LayerPlan, fused_siblings
from workbench.engine.running.calibration import StaticScales, watching_inputs
from workbench.engine.running.output import Shards
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.smoothing import Smoother
from workbench.engine.running.solving import Solver
from workbench.engine.running.weights import Weights
from workbench.errors import Notice, some
from workbench.methods.statistics import InputStatistics
from workbench.models.experts import counting_routes
from workbench.models.walk import Batch, Walk
from workbench.models.wiring import every_expert, observe_inputs, shared_inputs


def compress(plan: Plan, walk: Walk | None, folder: Path, reporter: Reporter) -> None:
    """Write the plan's shards and config.json into `folder`. A plan that needs no data needs no `walk`."""
    loop = _Loop(plan, walk if plan.steps.needs_data else None, folder, reporter)
    for index, name in enumerate(plan.blocks):
        reporter.progress("compress", index, len(plan.blocks), name)
        loop.visit(index)
    loop.visit_outside()
    reporter.progress("compress", len(plan.blocks), len(plan.blocks))
    reporter.progress("save", 0, 1)
    for notice in loop.shards.close():
        reporter.notice(notice)
    if odd := [layer for layer in reporter.layers if layer.note]:
        message = f"{some(layer.name for layer in odd)} did not go as planned; result.layers has each one's note."
        reporter.notice(Notice("warning", f"{message} The first: {odd[0].note}"))


class _Loop:
    def __init__(self, plan: Plan, walk: Walk | None, folder: Path, reporter: Reporter) -> None:
        self._plan, self._walk, self._reporter = plan, walk, reporter
        self._model, self._steps, self._device = plan.skeleton.model, plan.steps, plan.options.device
        self._smoother = Smoother(walk, plan.steps, reporter.notice) if walk and plan.steps.smoothings else None
        self.shards = Shards(plan, folder)
        self.shards.carry_over()
        self._batches = [walk.start(ids) for ids in plan.batches()] if walk else []
        self._routed: dict[str, int] = {}
        self._probe = walk.probe() if walk else None
        watched = [layer.layer.block for layer in plan.steps.active if layer.needs_inputs]
        to_the_end = None in watched or (plan.steps.cache and plan.steps.cache.needs_inputs) or plan.steps.smoothings
        self._last_watched = len(plan.blocks) if to_the_end else max(filter(None, watched), default=0)

    def visit(self, index: int) -> None:
        walk, name = self._walk, self._plan.blocks[index]
        plans = [plan for plan in self._steps.active if plan.layer.block == index]
        if walk is None or index > self._last_watched:
            self._solve(index, plans, {})
            return
        cache = self._steps.cache
        attention = [module for module in cache.modules if module.startswith(f"{name}.")] if cache else []
        scales = StaticScales(plans, cache, attention)
        # Static scales are for the activations of the finished block, which rounding alone hardly moves.
        scales_later = bool(scales) and any(plan.smoothings or plan.prunings for plan in plans)
        in_sequence = self._plan.steps.in_sequence and any(plan.rounds or plan.prunings for plan in plans)
        run = partial(walk.run, index)

        with walk.residency.loaded(name) as block, every_expert(block):
            watched = [plan for plan in plans if plan.needs_statistics]
            leaders = self._leaders(index) if len(watched) > 1 else {}
            outputs = []
            with (
                watching_inputs(self._model, watched, leaders, self._device) as inputs,
                counting_routes(block, name) as self._routed,
                nullcontext() if scales_later else scales.watching(self._model),
            ):
                for batch in self._batches if watched or not (in_sequence or scales_later) or scales else ():
                    output = run(batch)
                    if not in_sequence and scales_later:
                        outputs.append(output)
                    elif not in_sequence:
                        batch.hidden = output
                    self._reporter.tick()
            self._solve(index, plans, inputs, install=in_sequence or scales_later)
            with scales.watching(self._model) if scales_later else nullcontext():
                for number, batch in enumerate(self._batches if in_sequence or scales_later else ()):
                    output = walk.peek(index, batch) if outputs else run(batch)
                    batch.hidden = outputs[number] if outputs else output
                    self._reporter.tick()
        self._write_scales(scales)

    def visit_outside(self) -> None:
        """The head, the embeddings and whatever else lies outside the blocks."""
        plans = [plan for plan in self._steps.active if plan.layer.block is None]
        scales = StaticScales(plans, None, ())
        watched = [plan for plan in plans if plan.needs_statistics and plan.layer.role != "embedding"]
        with watching_inputs(self._model, watched, {}, self._device) as inputs, scales.watching(self._model):
            if self._walk and (watched or scales):
                needs_logits = any(p.quantization and p.quantization.scheme.output_activations for p in plans)
                run: Callable[[Batch], object] = self._walk.logits if needs_logits else self._walk.run_outside
                for batch in self._batches:
                    run(batch)
        self._batches = []
        self._solve(None, plans, inputs)
        self._write_scales(scales)

    def _leaders(self, index: int) -> dict[str, str]:
        """For each layer of a loaded block, the first one that has the same input."""
        assert self._walk and self._probe
        name = self._plan.blocks[index]
        block = self._model.get_submodule(name)
        groups = shared_inputs(block, observe_inputs(block, partial(self._walk.peek, index, self._probe)))
        return {f"{name}.{member}": f"{name}.{group[0]}" for group in groups for member in group}

    def _solve(
        self, index: int | None, plans: Sequence[LayerPlan], inputs: dict[str, InputStatistics], install: bool = False
    ) -> None:
        weights = Weights(self._plan.skeleton, self._device)
        solver = Solver(weights, inputs)
        if self._smoother and index is not None:
            for step in self._steps.smoothings:
                solver.prune(plans, before_step=step.step)
                self._smoother.smooth(step, index, weights, inputs)
        for siblings in fused_siblings(list(plans)):
            solver.prune(siblings)
            scales = solver.quantize(siblings)
            for plan in siblings:
                if plan.weight in weights.changed:
                    self._write(plan.weight, weights, install, plain=plan.layer.name not in scales)
                if plan.layer.name in scales:
                    self.shards.quantized(plan, weights[plan.weight], scales[plan.layer.name])
                routed = self._routed.get(plan.layer.name.rpartition(".")[0])
                self._reporter.layer(replace(solver.result(plan), routed_tokens=routed), weights.portrait(plan))
                weights.release(plan)
        for parameter in weights.changed:
            self._write(parameter, weights, install, plain=True)

    def _write(self, parameter: str, weights: Weights, install: bool, plain: bool) -> None:
        if install:
            weights.install(parameter, weights[parameter])
        if plain:
            self.shards.parameter(parameter, weights.stored(parameter, weights[parameter]))

    def _write_scales(self, scales: StaticScales) -> None:
        for module, tensors in scales.tensors(self._plan.skeleton.dtype):
            self.shards.parts(module, tensors)
