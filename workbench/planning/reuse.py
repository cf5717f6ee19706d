"""What a run can take from the cache, and the keys that it is under.

A key holds everything that decides a value's bits, so that a run gives the same bytes with the cache as without.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import workbench
from workbench.algorithms.base import Algorithm
from workbench.methods.hessian import Statistic
from workbench.models.devices import arithmetic_of
from workbench.models.skeleton import Skeleton
from workbench.planning.estimate import FP32_BYTES, Workload
from workbench.planning.layer_plan import LayerPlan, Steps, fused_siblings, solved_together
from workbench.planning.output import layer_specs
from workbench.samples import Samples, hash_of
from workbench.storage.cache import digest, library_versions
from workbench.storage.disk_cache import DiskCache
from workbench.units import counted

_WHERE_A_STEP_APPLIES = {"targets", "ignore", "scheme", "config_groups", "kv_cache_scheme", "sparsity"}
"""A layer's plan says what these come to for it."""
_BYTES_PER_SECOND, _SHARE_OF_TIME = 1e9, 0.03
_SHARE_OF_A_HESSIAN = 0.6
"""The rest of it is a mirror image."""

Solve = tuple[list[LayerPlan], str | None]
"""A batch of layers that are solved together, with its key if that is worth keeping."""


@dataclass(frozen=True)
class SharedInput:
    """Layers that read one input, and so share its statistics."""

    first_reader: str
    plans: list[LayerPlan]
    stride: int
    further: list[type[Statistic]]

    @property
    def favours_sinks(self) -> bool:
        return all(plan.favours_sinks for plan in self.plans)


def shared_inputs_of(plans: Sequence[LayerPlan], first_readers: Mapping[str, str], tokens: int) -> list[SharedInput]:
    by_input: dict[str, list[LayerPlan]] = {}
    for plan in plans:
        by_input.setdefault(first_readers.get(plan.layer.name, plan.layer.name), []).append(plan)
    return [
        SharedInput(
            first,
            group,
            min(plan.token_stride(tokens) for plan in group),
            list(dict.fromkeys(kind for plan in group for x in plan.algorithms for kind in x.needs.statistics)),
        )
        for first, group in by_input.items()
    ]


def model_key(skeleton: Skeleton, weights: object, device: torch.device) -> str | None:
    """`weights` is their identity. None for a model with code of its own, which may change unseen."""
    checkpoint, cls = skeleton.checkpoint, type(skeleton.model)
    if not cls.__module__.startswith("transformers."):
        return None
    model = [cls.__name__, checkpoint.config, skeleton.model.config._attn_implementation, weights]
    return digest([model, arithmetic_of(device), library_versions(), _code_identity()])


@cache
def _code_identity() -> str:
    """An install from a repository changes the code and not the version."""
    files = sorted(Path(workbench.__file__).parent.rglob("*.py"))
    return digest([((status := os.stat(file)).st_size, status.st_mtime_ns) for file in files])  # noqa: PTH116


def content_key(batches: Sequence[Samples]) -> str:
    """Other batches of the same samples round in another way."""
    return digest([hash_of(batches), list(map(len, batches))])


class CacheKeys:
    """The keys of a run on one rank. A block's index is None for the layers outside the blocks."""

    def __init__(
        self,
        model: str,
        dtype: torch.dtype,
        steps: Steps,
        work: Workload,
        batches: Sequence[Samples],
        device: torch.device,
    ) -> None:
        self._steps, self._work, self._device = steps, work, device
        self._described: dict[int, str] = {}
        self._solves: dict[int | None, list[Solve]] = {}
        self._base = digest([model, dtype, [x.modifier.written() for x in steps.transforms], content_key(batches)])
        self._by_block: dict[int | None, list[LayerPlan]] = {index: [] for index in (*range(work.blocks), None)}
        for plan in steps.active:
            self._by_block[plan.layer.block].append(plan)
        # Where every expert gets every token, a block's sums are rounded in another order.
        has_experts = any(plan.layer.role == "expert" for plan in steps.layers.values())
        self._shows_experts = [has_experts and any(x.needs_inputs for x in plans) for plans in self._by_block.values()]
        self.has_statistics = not (steps.in_sequence or steps.follows_original)
        """Whether they are the original model's."""
        self.has_layers = self.has_statistics and not steps.smoothings and not steps.calibrates_twice(steps.active)
        """Whether a layer's result depends on no other layer's, and no later pass needs it."""

    def wiring(self, index: int | None) -> str:
        """Which of a block's layers share an input, and how many tokens each expert gets."""
        if index is None:
            has_towers = any(plan.layer.role == "tower" and plan.needs_inputs for plan in self._by_block[None])
            return _key("wiring", self._base, self._shows_experts[:-1], has_towers)
        return _key("wiring", self._base, self._shows_experts[: index + 1])

    def watched(self, index: int | None) -> list[LayerPlan]:
        return [plan for plan in self._by_block[index] if plan.needs_statistics and plan.reader]

    def inputs(self, index: int | None, first_readers: Mapping[str, str]) -> list[SharedInput]:
        return shared_inputs_of(self.watched(index), first_readers, self._work.tokens)

    def statistics(self, index: int | None, shared: SharedInput) -> dict[type[Statistic] | None, str]:
        """The Hessian's key under None, and that of each further statistic."""
        of_input = self.wiring(index), shared.first_reader, shared.stride, shared.favours_sinks
        return {kind: _key("statistics", of_input, kind and kind.__name__) for kind in (None, *shared.further)}

    def static_scales(self, index: int | None) -> str | None:
        """None if the block has none."""
        if not self._has_static_scales(index):
            return None
        schemes = [(plan.layer.name, self._scheme(plan)) for plan in self._by_block[index]]
        return _key("scales", self.wiring(index), schemes, self._steps.cache)

    def solves(self, index: int | None) -> list[Solve]:
        if index not in self._solves:
            self._solves[index] = list(self._find_solves(index))
        return self._solves[index]

    def _find_solves(self, index: int | None) -> Iterator[Solve]:
        strides = {x.layer.name: (x.token_stride(self._work.tokens), x.favours_sinks) for x in self.watched(index)}
        by_width = {(plan.layer.columns, strides[plan.layer.name]) for plan in self.watched(index)}
        # Layers of one width may share a Hessian, which then counts the tokens as the most demanding of them does.
        of_others = strides if len(by_width) > len(dict(by_width)) else None
        base = digest([self.wiring(index), of_others])
        for batch in solved_together(fused_siblings(self._by_block[index]), self._device):
            plans = [plan for siblings in batch for plan in siblings]
            is_kept = self.has_layers and any(plan.needs_statistics for plan in plans)
            yield plans, _key("layers", base, list(map(self._treatment, plans))) if is_kept else None

    def fisher(self, plan: LayerPlan) -> str:
        return _key("fisher", self._base, plan.layer.name)

    def _has_static_scales(self, index: int | None) -> bool:
        of_cache = index is not None and self._steps.cache is not None and self._steps.cache.needs_inputs
        return of_cache or any(x.quantization and x.quantization.calibrates_activations for x in self._by_block[index])

    def _treatment(self, plan: LayerPlan) -> list[Any]:
        quantization, layer = plan.quantization, plan.layer
        of_quantization = quantization and (quantization.label, quantization.input_norm, self._scheme(plan), plan.grid)
        algorithms = [self._algorithm(x) for x in (*plan.pruners, plan.quantizer) if x]
        stored = plan.block_type.name if plan.block_type else None
        if quantization and not stored:
            stored = self._once(quantization.stored, partial(repr, quantization.stored))
        return [layer.name, algorithms, of_quantization, layer_specs(plan), stored, plan.keeps_zeros, plan.reader]

    def _algorithm(self, algorithm: Algorithm) -> str:
        def describe() -> object:
            own = {name: value for name, value in vars(algorithm).items() if name not in ("modifier", "step")}
            return type(algorithm).__name__, algorithm.modifier.model_dump(exclude=_WHERE_A_STEP_APPLIES), own

        return self._once(algorithm, describe)

    def _scheme(self, plan: LayerPlan) -> str:
        """A setting that is written out may override a step's, where the same default would not."""
        scheme = plan.quantization and plan.quantization.scheme
        return self._once(scheme, lambda: [repr(scheme), sorted(plan.args.model_fields_set if plan.args else ())])

    def _once(self, shared: object, describe: Callable[[], object]) -> str:
        """Many layers share one such object, which is slow to describe."""
        if id(shared) not in self._described:
            self._described[id(shared)] = digest(describe())
        return self._described[id(shared)]


def _key(kind: str, *parts: Any) -> str:
    return f"{kind}-{digest(parts)}"


@dataclass(frozen=True)
class Reuse:
    """What the cache has for a run when that begins."""

    found: list[str]
    """The keys."""
    last_pass: int
    """The last block that the samples must still go through. It is -1 for none, and one past all for the head."""
    solved_layers: int
    unsolved_layers: int
    """Both are of the layers that need statistics."""
    has_fishers: bool

    @classmethod
    def of(cls, disk: DiskCache, keys: CacheKeys, steps: Steps, blocks: int) -> "Reuse":
        found, last_pass, solved = list[str](), -1, set[str]()
        for place, index in enumerate((*range(blocks), None)):
            for plans, key in keys.solves(index):
                if key and key in disk:
                    found.append(key)
                    solved.update(plan.layer.name for plan in plans if plan.needs_statistics)
            wanted = _calibration_keys(disk, keys, index, solved)
            found += [key for key in wanted if key in disk]
            runs_twice = index is not None and steps.calibrates_twice(steps.in_block(index))
            if runs_twice or not all(keys.has_statistics and key in disk for key in wanted):
                last_pass = place
        fishers = [keys.fisher(plan) for plan in steps.active if plan.needs_fisher]
        found += [key for key in fishers if key in disk]
        unsolved = sum(plan.needs_statistics for plan in steps.active) - len(solved)
        last_pass = last_pass if keys.has_statistics else blocks
        return cls(found, last_pass, len(solved), unsolved, bool(fishers) and all(key in disk for key in fishers))

    @property
    def words(self) -> str | None:
        """What is reused, if anything."""
        parts = {
            counted(self.solved_layers, "solved layer"): self.solved_layers,
            "the calibration statistics": self.last_pass < 0 and self.unsolved_layers,
            "the backward pass": self.has_fishers,
        }
        return " and ".join(words for words, is_reused in parts.items() if is_reused) or None


def _calibration_keys(disk: DiskCache, keys: CacheKeys, index: int | None, solved: set[str]) -> list[str]:
    wanted = list(filter(None, [keys.static_scales(index)]))
    if unsolved := {plan.layer.name for plan in keys.watched(index)} - solved:
        if not (wiring := keys.wiring(index) in disk and disk.recall(keys.wiring(index))):
            return ["missing"]
        wanted.append(keys.wiring(index))
        for shared in keys.inputs(index, wiring[0][0]["first_readers"]):
            if any(plan.layer.name in unsolved for plan in shared.plans):
                wanted += keys.statistics(index, shared).values()
    return wanted


def worth_keeping(steps: Steps, work: Workload, seconds: float, limit: int) -> set[str]:
    """The kinds of entry that a run of so many seconds writes. Together they fit the cache, and cost it little time."""
    groups = [group for block in work.groups for group in block]
    sizes = {
        "layers": sum(x.nbytes for plan in steps.active if plan.needs_statistics for x in layer_specs(plan).values()),
        "statistics": sum(_SHARE_OF_A_HESSIAN * FP32_BYTES * x.columns**2 for x in groups if x.own_hessian),
    }
    if steps.in_sequence or steps.follows_original:
        sizes = {"fisher": sum(x.fisher_bytes for x in groups)}
    room, kinds = min(limit, _SHARE_OF_TIME * seconds * _BYTES_PER_SECOND), set()
    for kind, size in sizes.items():
        if size <= room:
            room -= size
            kinds.add(kind)
    return kinds
