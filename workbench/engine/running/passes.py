"""Passes of the calibration rows through a block, which take less of the device whenever it runs out of memory."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from workbench.engine.planning.plan import Plan
from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.calibration import Observations, StaticScales, new_statistics, watching_inputs
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.stream import Stream
from workbench.engine.running.team import Team
from workbench.errors import Notice
from workbench.models.devices import release_cache
from workbench.models.experts import counting_routes
from workbench.models.walk import Walk
from workbench.models.wiring import every_expert, observe_inputs, shared_inputs

T = TypeVar("T")

NO_SCALES = partial(StaticScales, (), None, ())


class Passes:
    """`original` holds the rows as the original model has them, if the plan needs those beside its own."""

    def __init__(self, plan: Plan, walk: Walk, folder: Path, reporter: Reporter, team: Team) -> None:
        self.plan, self.walk, self.reporter, self.team, self.probe = plan, walk, reporter, team, walk.probe()
        twins = plan.steps.follows_original
        room = plan.forecast.rows_on_device // (1 + twins), plan.forecast.rows_in_ram // (1 + twins)
        self.stream = Stream(walk, plan.batches(team.rank, team.size), folder, *room)
        self.original = self.stream.twin("original-") if twins else None
        self.streams = [self.stream, *filter(None, [self.original])]

    def observe(
        self,
        run: Callable[[], Iterable[object]],
        block: str | None = None,
        watched: Sequence[LayerPlan] = (),
        leaders: dict[str, str] | None = None,
        new_scales: Callable[[], StaticScales] = NO_SCALES,
    ) -> Observations:
        """What all ranks see in one pass."""
        model = self.walk.model
        module = model.get_submodule(block) if block else torch.nn.Module()

        def attempt() -> Observations:
            scales, inputs = new_scales(), new_statistics(self.plan, watched, leaders or {})
            with (
                every_expert(module, wanted=bool(watched or scales)),
                watching_inputs(model, watched, inputs),
                counting_routes(module, block or "") as routed,
                scales.watching(model),
            ):
                for _ in run():
                    self.reporter.tick()
            return Observations(inputs, routed, scales)

        seen = self.shrinking_to_fit(attempt)
        seen.pool(self.team)
        return seen

    def shrinking_to_fit(self, attempt: Callable[[], T]) -> T:
        """A pass changes nothing until it is over, so it can start again."""
        device = self.plan.options.device
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                if (change := self._shrink()) is None:
                    raise
            gc.collect()
            release_cache(device)
            self.reporter.notice(Notice("note", f"{device} ran out of memory, so {change}."))

    def leaders(self, index: int) -> dict[str, str]:
        """For each layer of a loaded block, in the order in which they run, the first one that has the same input."""
        name = self.plan.blocks[index]
        block = self.walk.model.get_submodule(name)
        groups = shared_inputs(block, observe_inputs(block, partial(self.walk.peek, index, self.probe)))
        return {f"{name}.{member}": f"{name}.{group[0]}" for group in groups for member in group}

    def _shrink(self) -> str | None:
        if any([stream.leave_device() for stream in self.streams]):  # noqa: C419 (All of them leave.)
            return "the calibration rows no longer stay on it"
        change, *_ = [stream.halve() for stream in self.streams]
        return change
