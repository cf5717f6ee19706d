"""One visit to a block: pass the calibration rows through it, and finish its layers."""

import gc
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch

from workbench.engine.planning.plan import Plan
from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.calibration import Observations, StaticScales, watching_inputs
from workbench.engine.running.finishing import Finisher
from workbench.engine.running.output import Shards
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.smoothing import Smoother
from workbench.engine.running.stream import Stream
from workbench.engine.running.team import Team
from workbench.errors import Notice
from workbench.models.devices import release_cache
from workbench.models.experts import counting_routes
from workbench.models.walk import Walk
from workbench.models.wiring import every_expert, observe_inputs, shared_inputs

T = TypeVar("T")


class Visitor:
    """For a plan that needs data."""

    def __init__(self, plan: Plan, walk: Walk, stream: Stream, shards: Shards, reporter: Reporter, team: Team) -> None:
        self._plan, self._walk, self._stream = plan, walk, stream
        self._shards, self._reporter, self._team = shards, reporter, team
        self._model, self._steps, self._probe = plan.skeleton.model, plan.steps, walk.probe()
        self._smoother = Smoother(walk, plan.steps, reporter.notice, team) if plan.steps.smoothings else None

    def block(self, index: int) -> None:
        name, plans, cache = self._plan.blocks[index], self._steps.in_block(index), self._steps.cache
        attention = [module for module in cache.modules if module.startswith(f"{name}.")] if cache else []
        new_scales = partial(StaticScales, plans, cache, attention)
        # Static scales are for the activations of the finished block, which rounding alone hardly moves.
        scales_later = bool(new_scales()) and any(plan.smoothings or plan.prunings for plan in plans)
        in_sequence = self._steps.in_sequence and any(plan.rounds or plan.prunings for plan in plans)
        again = in_sequence or scales_later

        with ExitStack() as loaded:
            loaded.enter_context(every_expert(loaded.enter_context(self._walk.residency.loaded(name))))
            watched = [plan for plan in plans if plan.needs_statistics]
            leaders = self._leaders(index) if len(watched) > 1 else {}
            scales = partial(StaticScales, (), None, ()) if scales_later else new_scales
            first_pass = partial(self._stream.through, index, keep=not in_sequence)
            is_needed = watched or not in_sequence or scales()
            seen = self._observe(first_pass if is_needed else tuple, name, watched, leaders, scales)
            if not again:
                loaded.close()
            finisher = Finisher(self._plan, self._shards, self._reporter, self._team, seen, install=again)
            if self._smoother:
                finisher.smooth(self._smoother, index, plans)
            finisher.solve(plans)
            if again:
                second_pass = partial(self._stream.through, index, keep=in_sequence)
                later = self._observe(second_pass, name, [], {}, new_scales if scales_later else scales)
                seen = later if scales_later else seen
        self._stream.move_on()
        self._write_scales(seen.scales)

    def outside(self) -> None:
        """The head, the embeddings and whatever else lies outside the blocks. The leader solves them all."""
        plans = self._steps.in_block(None)
        watched = [plan for plan in plans if plan.needs_statistics and plan.layer.role != "embedding"]
        scales = partial(StaticScales, plans, None, ())
        needs_logits = any(plan.quantization and plan.quantization.scheme.output_activations for plan in plans)
        run = self._walk.logits if needs_logits else self._walk.run_outside

        def last_pass() -> Iterable[object]:
            return map(run, self._stream.batches() if watched or scales() else ())

        seen = self._observe(last_pass, None, watched, {}, scales)
        if self._team.leads:
            Finisher(self._plan, self._shards, self._reporter, Team(), seen).solve(plans)
        self._write_scales(seen.scales)

    def _observe(
        self,
        run: Callable[[], Iterable[object]],
        block: str | None,
        watched: list[LayerPlan],
        leaders: dict[str, str],
        new_scales: Callable[[], StaticScales],
    ) -> Observations:
        """What all ranks see in one pass."""

        def attempt() -> Observations:
            scales = new_scales()
            with (
                watching_inputs(self._model, watched, leaders, self._plan.options.device) as inputs,
                counting_routes(
                    self._model.get_submodule(block) if block else torch.nn.Module(), block or ""
                ) as routed,
                scales.watching(self._model),
            ):
                for _ in run():
                    self._reporter.tick()
            return Observations(inputs, routed, scales)

        seen = self._shrinking_to_fit(attempt)
        seen.pool(self._team)
        return seen

    def _shrinking_to_fit(self, attempt: Callable[[], T]) -> T:
        """A pass changes nothing until it is over, so it can start again."""
        device = self._plan.options.device
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                if (change := self._stream.shrink()) is None:
                    raise
            gc.collect()
            release_cache(device)
            self._reporter.notice(Notice("note", f"{device} ran out of memory, so {change}."))

    def _leaders(self, index: int) -> dict[str, str]:
        """For each layer of a loaded block, the first one that has the same input."""
        name = self._plan.blocks[index]
        block = self._model.get_submodule(name)
        groups = shared_inputs(block, observe_inputs(block, partial(self._walk.peek, index, self._probe)))
        return {f"{name}.{member}": f"{name}.{group[0]}" for group in groups for member in group}

    def _write_scales(self, scales: StaticScales) -> None:
        for module, tensors in scales.tensors(self._plan.skeleton.dtype) if self._team.leads else ():
            self._shards.parts(module, tensors)
