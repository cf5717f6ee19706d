"""Passes of the calibration rows through a block, which take less of the device whenever it runs out of memory."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from workbench.engine.planning.plan import Plan
from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.activation_cache import ActivationCache
from workbench.engine.running.calibration import Observations, StaticScales, new_statistics, watching_inputs
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.stream import Stream
from workbench.engine.running.team import Team
from workbench.errors import Notice
from workbench.models.devices import release_cache
from workbench.models.experts import counting_routes
from workbench.models.walk import Walk, overflow_error
from workbench.models.wiring import every_expert, observe_inputs, shared_inputs

T = TypeVar("T")

NO_SCALES = partial(StaticScales, (), None, ())


class Passes:
    """`original` holds the rows as the original model has them, if the plan needs those beside its own."""

    def __init__(self, plan: Plan, walk: Walk, folder: Path, reporter: Reporter, team: Team) -> None:
        self.plan, self.walk, self.reporter, self.team, self.probe = plan, walk, reporter, team, walk.probe()
        steps, ids = plan.steps, plan.batches(team.rank, team.size)
        names = ["", "original-"][: 1 + steps.follows_original]
        room = plan.forecast.rows_on_device // len(names), plan.forecast.rows_in_ram // len(names)
        in_place = not plan.work.rereads_rows
        self.streams = [Stream(walk, ids, ActivationCache(folder, *room, name), in_place) for name in names]
        self.stream, self.original = self.streams[0], self.streams[1] if steps.follows_original else None
        self.can_recompute = not (steps.in_sequence or steps.follows_original)
        """Whether the rows go through the source's weights alone, so that any block's activations can be had again."""
        self.saved_at = 0
        """The last block whose activations are all on the disk."""

    def observe(
        self,
        run: Callable[[], Iterable[object]],
        block: str | None = None,
        watched: Sequence[LayerPlan] = (),
        leaders: dict[str, str] | None = None,
        new_scales: Callable[[], StaticScales] = NO_SCALES,
    ) -> Observations:
        """What all ranks see in one pass."""
        model, at = self.walk.model, self.stream.at
        module = model.get_submodule(block) if block else torch.nn.Module()

        def attempt() -> Observations:
            self._recompute(at)
            scales, inputs = new_scales(), new_statistics(self.plan, watched, leaders or {})
            wanted = self._shows_every_expert(at) if self.can_recompute else bool(watched or scales)
            with (
                every_expert(module, wanted),
                watching_inputs(model, watched, inputs),
                counting_routes(module, block or "") as routed,
                scales.watching(model),
            ):
                for _ in run():
                    self.reporter.tick()
            return Observations(inputs, routed, scales)

        seen = self.shrinking_to_fit(attempt)
        if not all(self.team.from_all(all(stream.is_finite for stream in self.streams))):
            raise overflow_error(self.walk)
        seen.pool(self.team)
        return seen

    def catch_up(self, block: int) -> None:
        """In a run that resumes, bring the rows from where they were saved to this block."""
        if self.stream.at < block:
            self.shrinking_to_fit(partial(self._recompute, block))

    def save(self) -> None:
        for stream in self.streams:
            stream.cache.save(stream.at)
        self.saved_at = self.stream.at

    @property
    def unsaved_bytes(self) -> int:
        return sum(stream.cache.unsaved_bytes(stream.at) for stream in self.streams)

    def _recompute(self, block: int) -> None:
        stream, residency = self.stream, self.walk.residency
        if stream.is_overwritten:
            stream.go_back_to(self.saved_at)
        while (index := stream.at) < block:
            with (
                residency.loaded(self.plan.blocks[index]) as module,
                every_expert(module, self._shows_every_expert(index)),
            ):
                for _ in stream.through(index, keep=True):
                    self.reporter.tick()
            stream.move_on()

    def _shows_every_expert(self, index: int) -> bool:
        """The same in every pass through a block, since products of other sizes round differently."""
        return any(plan.needs_inputs for plan in self.plan.steps.in_block(index))

    def shrinking_to_fit(self, attempt: Callable[[], T]) -> T:
        """A pass that fails starts again."""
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
        if any([stream.cache.leave_device() for stream in self.streams]):  # noqa: C419 (All of them leave.)
            return "the calibration rows no longer stay on it"
        change, *_ = [stream.halve() for stream in self.streams]
        return change
