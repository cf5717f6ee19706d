"""Taking statistics, scales and solved layers from the cache in place of computing them, and putting them there."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

import torch
from pydantic import TypeAdapter

from workbench.engine.calibration import Calibration, new_statistics
from workbench.engine.events import LayerPortrait, LayerResult
from workbench.engine.reporter import Reporter
from workbench.engine.shards import Shards
from workbench.errors import Notice
from workbench.methods.hessian import InputStatistics
from workbench.planning.layer_plan import LayerPlan
from workbench.planning.plan import Plan
from workbench.planning.reuse import CacheKeys, Reuse, SharedInput, worth_keeping
from workbench.storage.disk_cache import DiskCache, Miss

ModuleTensors = Sequence[tuple[str, Mapping[str, torch.Tensor]]]
"""Each module's name with some of its tensors, by the last part of theirs."""
Finished = Callable[[LayerResult, LayerPortrait], None]

_RESULT, _PORTRAIT = TypeAdapter(LayerResult), TypeAdapter(LayerPortrait)


class RunCache:
    """One run's use of the cache. A block's index is None for the layers outside the blocks."""

    def __init__(self, plan: Plan, disk: DiskCache, keys: CacheKeys, reporter: Reporter) -> None:
        self.disk, self.keys, self._plan, self._reporter = disk, keys, plan, reporter
        self.reuse = Reuse.of(disk, keys, plan.steps, len(plan.blocks))
        self.kept_kinds = worth_keeping(plan.steps, plan.work, plan.uncached_seconds, disk.limit)
        self._solves: dict[str, str] = {}
        """The key of each batch of the current block that is yet to be solved, by its first layer."""
        for key in self.reuse.found:
            disk.claim(key)
        if self.reuse.words:
            reporter.notice(Notice("note", f"The run takes {self.reuse.words} from the cache."))

    def write_solved(self, index: int | None, shards: Shards) -> list[LayerPlan]:
        """Write the layers that the cache has, and return the block's others."""
        self._solves, done = {}, set[str]()
        for plans, key in self.keys.solves(index):
            if key and key in self.disk and self._replay(key, shards):
                done.update(plan.layer.name for plan in plans)
            elif key and "layers" in self.kept_kinds:
                self._solves[plans[0].layer.name] = key
        return [plan for plan in self._plan.steps.in_block(index) if plan.layer.name not in done]

    @contextmanager
    def keeping_solved(self, first: LayerPlan, shards: Shards) -> Iterator[Finished]:
        """Keep what the batch that begins with this layer writes. Yields a function that reports each layer."""
        if not (key := self._solves.pop(first.layer.name, None)):
            yield self._reporter.layer
            return
        with self.disk.writing(key) as add, shards.recording(add):

            def finished(result: LayerResult, portrait: LayerPortrait) -> None:
                add({"result": asdict(result), "portrait": asdict(portrait)}, {})
                self._reporter.layer(result, portrait)

            yield finished

    def calibration(self, index: int | None, plans: Sequence[LayerPlan]) -> tuple[Calibration, ModuleTensors] | None:
        """The statistics of some of a block's layers, and all its static scales. None if anything is missing."""
        if not self.keys.has_statistics:
            return None
        wanted, seen = {plan.layer.name for plan in plans if plan.needs_statistics and plan.reader}, Calibration()
        with suppress(Miss):
            if wanted:
                ((wiring, _),) = self.disk.read(self.keys.wiring(index))
                seen.routed = wiring["routed"]
                for shared in self.keys.inputs(index, wiring["first_readers"]):
                    if names := [plan.layer.name for plan in shared.plans if plan.layer.name in wanted]:
                        seen.inputs |= dict.fromkeys(names, self._statistics(index, shared))
            key = self.keys.static_scales(index)
            is_later = index is not None and self._plan.steps.calibrates_twice(self._plan.steps.in_block(index))
            return seen, list(self.disk.read(key)) if key and not is_later else []
        return None

    def keep_calibration(
        self, index: int | None, seen: Calibration, first_readers: Mapping[str, str], scales: ModuleTensors
    ) -> None:
        """`seen` is of all the block's layers, before any algorithm has changed it."""
        if not self.keys.has_statistics:
            return
        if scales and (scales_key := self.keys.static_scales(index)):
            with self.disk.writing(scales_key) as add:
                for module, tensors in scales:
                    add(module, tensors)
        if "statistics" not in self.kept_kinds or not seen.inputs:
            return
        self.disk.keep(self.keys.wiring(index), {"first_readers": first_readers, "routed": seen.routed})
        for shared in self.keys.inputs(index, first_readers):
            statistics = seen.inputs[shared.plans[0].layer.name]
            for kind, key in self.keys.statistics(index, shared).items():
                with self.disk.writing(key) as add:
                    for part in statistics.parts(kind):
                        add(statistics.tokens, {"values": part})

    def _statistics(self, index: int | None, shared: SharedInput) -> InputStatistics:
        statistics = new_statistics(self._plan, shared)
        for kind, key in self.keys.statistics(index, shared).items():
            for part, (tokens, stored) in zip(statistics.parts(kind), self.disk.read(key), strict=True):
                part.copy_(stored["values"])
                statistics.tokens = tokens
        return statistics

    def _replay(self, key: str, shards: Shards) -> bool:
        """If the entry turns out to be damaged, the solve overwrites what has been written of it."""
        finished = []
        with suppress(Miss):
            for about, tensors in self.disk.read(key):
                if "result" in about:
                    finished.append(
                        (_RESULT.validate_python(about["result"]), _PORTRAIT.validate_python(about["portrait"]))
                    )
                else:
                    shards.replay(about, tensors)
            for result, portrait in finished:
                self._reporter.layer(result, portrait)
            return True
        return False
