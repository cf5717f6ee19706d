"""Calibration passes through a block, and the statistics that they gather."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.algorithms.gptaq import Residual
from workbench.engine.activations import ActivationCache, ActivationStream
from workbench.engine.distributed import ProcessGroup
from workbench.engine.reporter import Reporter
from workbench.errors import ModelError, Notice
from workbench.methods.fisher import OutputFisher
from workbench.methods.grid import Grid
from workbench.methods.hessian import InputStatistics, ValueRange
from workbench.methods.scales import find_scales, global_scale, search_for
from workbench.models.devices import release_cache
from workbench.models.experts import counting_routes
from workbench.models.runner import SequentialRunner, overflow_error
from workbench.models.wiring import every_expert, observe_inputs, shared_inputs
from workbench.planning.layer_plan import CacheQuantization, LayerPlan
from workbench.planning.plan import Plan
from workbench.planning.reuse import SharedInput, shared_inputs_of
from workbench.recipe.schemes import QuantizationArgs


def new_statistics(run: Plan, shared: SharedInput) -> InputStatistics:
    width = shared.plans[0].layer.columns
    return InputStatistics(
        width, run.options.device, shared.stride, shared.further, is_shrunk=True, favours_sinks=shared.favours_sinks
    )


def statistics_for(run: Plan, plans: Sequence[LayerPlan], first_readers: dict[str, str]) -> dict[str, InputStatistics]:
    """By layer. Layers with one input share one object, which gathers what any of their algorithms needs."""
    by_layer: dict[str, InputStatistics] = {}
    for shared in shared_inputs_of(plans, first_readers, run.work.tokens * run.options.ranks):
        by_layer |= dict.fromkeys((plan.layer.name for plan in shared.plans), new_statistics(run, shared))
    return by_layer


@contextmanager
def watching_inputs(model: nn.Module, plans: Sequence[LayerPlan], inputs: dict[str, InputStatistics]) -> Iterator[None]:
    groups: dict[InputStatistics, list[LayerPlan]] = {}
    for plan in plans:
        groups.setdefault(inputs[plan.layer.name], []).append(plan)
    with ExitStack() as hooks:
        for statistics, group in groups.items():
            count = partial(_count, statistics)
            hooks.enter_context(model.get_submodule(group[0].reader or "").register_forward_pre_hook(count))
        yield


def _count(statistics: InputStatistics, _: nn.Module, args: tuple[Any, ...]) -> None:
    statistics.add(args[0])


class StaticScales:
    """The activation and KV-cache scales that some layers and attention modules need."""

    def __init__(self, plans: Sequence[LayerPlan], cache: CacheQuantization | None, attention: Sequence[str]) -> None:
        self._wanted: dict[tuple[str, str], QuantizationArgs] = {}
        for plan in plans:
            if plan.quantization and plan.quantization.calibrates_activations:
                scheme = plan.quantization.scheme
                for kind, args in (("input", scheme.input_activations), ("output", scheme.output_activations)):
                    if args and args.dynamic is not True:
                        self._wanted[plan.layer.name, kind] = args
        if cache and cache.needs_inputs:
            self._wanted |= {(name, kind): cache.args for name in attention for kind in "kv"}
        self._ranges = {key: ValueRange("mse" in (args.observer or "")) for key, args in self._wanted.items()}

    def __bool__(self) -> bool:
        return bool(self._wanted)

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, kind in self._wanted:
                module = model.get_submodule(name)
                if kind == "input":
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._see_input, name)))
                elif kind == "output":
                    hooks.enter_context(module.register_forward_hook(partial(self._see_output, name)))
                elif kind == "k":
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(self._see_cache, name), with_kwargs=True)
                    )
            yield

    def pool(self, world: ProcessGroup) -> None:
        for seen in self._ranges.values():
            seen.pool(world.all_gather)

    def tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        """Each module's name with some of its tensors, by the last part of theirs."""
        for (name, kind), args in self._wanted.items():
            seen = self._ranges[name, kind].weighted_values()
            if seen is None or not seen[0].isfinite().all():
                fault = "never reaches" if seen is None else "gives NaN or infinite values in"
                raise ModelError(
                    f"Calibration text {fault} {name}, so {kind}_scale cannot be set. "
                    "Ignore that module, or use a scheme with dynamic scales."
                )
            (values, counts), grid = seen, Grid.of(args.stored(), dtype)
            if args.dynamic == "local":
                yield name, {f"{kind}_global_scale": global_scale(values.abs().max(), grid)}
                continue
            scales = find_scales(values, grid, search_for(args.observer, args.observer_kwargs, grid, False), counts)
            zero_point = {} if scales.zero_point is None else {f"{kind}_zero_point": scales.zero_point}
            yield name, {f"{kind}_scale": scales.scale, **zero_point}

    def see(self, name: str, kind: str, values: torch.Tensor) -> None:
        by_head = self._wanted[name, kind].strategy == "attn_head"
        self._ranges[name, kind].add(values.transpose(0, 1).flatten(1) if by_head else values.reshape(1, -1))

    def _see_input(self, name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        self.see(name, "input", args[0])

    def _see_output(self, name: str, _: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
        self.see(name, "output", output)

    def _see_cache(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        from compressed_tensors.modeling.cache_kwargs import get_kv_cache_kwarg_name

        return args, {**kwargs, get_kv_cache_kwarg_name(module): _WatchedCache(self, name)}


@dataclass
class Calibration:
    """What a pass has shown of some layers."""

    inputs: dict[str, InputStatistics] = field(default_factory=dict)
    routed: dict[str, int] = field(default_factory=dict)
    """Tokens by expert."""
    scales: StaticScales = field(default_factory=lambda: StaticScales((), None, ()))
    residuals: dict[str, Residual] = field(default_factory=dict)
    fishers: dict[str, OutputFisher] = field(default_factory=dict)

    def release(self, layer: str) -> None:
        for by_layer in (self.inputs, self.residuals, self.fishers):
            by_layer.pop(layer, None)

    def pool(self, world: ProcessGroup) -> None:
        """Take in what the other ranks have seen."""
        if world.size == 1:
            return
        for statistics in dict.fromkeys(self.inputs.values()):
            statistics.pool(world.all_reduce_, world.all_gather)
        for residual in dict.fromkeys(self.residuals.values()):
            world.all_reduce_(residual.products)
        everyones = world.all_gather(self.routed)
        self.routed = {name: sum(other.get(name, 0) for other in everyones) for own in everyones for name in own}
        self.scales.pool(world)


class _WatchedCache:
    """Stands in for the cache of an attention module, and keeps nothing."""

    def __init__(self, scales: StaticScales, name: str) -> None:
        self._see = partial(scales.see, name)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._see("k", keys)
        self._see("v", values)
        return keys, values


T = TypeVar("T")

NO_SCALES = partial(StaticScales, (), None, ())


class Calibrator:
    """Runs the calibration passes, with smaller batches whenever the device runs out of memory.

    `stream` has the samples' activations. `original` has them as the original model does, if the plan needs both.
    """

    def __init__(
        self, plan: Plan, runner: SequentialRunner, folder: Path, reporter: Reporter, world: ProcessGroup
    ) -> None:
        self.plan, self.runner, self.reporter, self.world = plan, runner, reporter, world
        steps, inputs = plan.steps, plan.batches(world.rank, world.size)
        names = ["", "original-"][: 1 + steps.follows_original]
        room = plan.forecast.activations_on_device // len(names), plan.forecast.activations_in_ram // len(names)
        in_place = not plan.work.rereads_activations
        self.streams = [
            ActivationStream(runner, inputs, ActivationCache(folder, *room, name), in_place) for name in names
        ]
        self.stream, self.original = self.streams[0], self.streams[1] if steps.follows_original else None
        self.can_recompute = not (steps.in_sequence or steps.follows_original)
        """Whether the samples go through the source's weights alone, so that any activations can be recomputed."""
        self.saved_at = 0
        """The last block whose activations are all on the disk."""

    def observe(
        self,
        run: Callable[[], Iterable[object]],
        block: str | None = None,
        watched: Sequence[LayerPlan] = (),
        first_readers: dict[str, str] | None = None,
        new_scales: Callable[[], StaticScales] = NO_SCALES,
    ) -> Calibration:
        """Returns what all ranks see of `watched` while `run` is iterated."""
        model, at = self.runner.model, self.stream.at
        module = model.get_submodule(block) if block else torch.nn.Module()

        def attempt() -> Calibration:
            self._recompute(at)
            scales, inputs = new_scales(), statistics_for(self.plan, watched, first_readers or {})
            wanted = self._shows_every_expert(at) if self.can_recompute else bool(watched or scales)
            with (
                every_expert(module, wanted),
                watching_inputs(model, watched, inputs),
                counting_routes(module, block or "") as routed,
                scales.watching(model),
            ):
                for _ in run():
                    self.reporter.tick()
            return Calibration(inputs, routed, scales)

        seen = self.shrinking_to_fit(attempt)
        if not all(self.world.all_gather(all(stream.is_finite for stream in self.streams))):
            raise overflow_error(self.runner)
        seen.pool(self.world)
        return seen

    def catch_up(self, block: int) -> None:
        """In a run that resumes, bring the activations from where they were saved to this block."""
        if self.stream.at < block:
            self.shrinking_to_fit(partial(self._recompute, block))

    def let_go(self) -> None:
        """Drop the activations, which no later block should need. `catch_up` would compute them again."""
        self.stream.go_back_to(0)
        self.saved_at = 0

    def save(self) -> None:
        for stream in self.streams:
            stream.cache.save(stream.at)
        self.saved_at = self.stream.at

    @property
    def unsaved_bytes(self) -> int:
        return sum(stream.cache.unsaved_bytes(stream.at) for stream in self.streams)

    def _recompute(self, block: int) -> None:
        stream, module_loader = self.stream, self.runner.module_loader
        if stream.is_overwritten:
            stream.go_back_to(self.saved_at)
        while (index := stream.at) < block:
            with (
                module_loader.loaded(self.plan.blocks[index]) as module,
                every_expert(module, self._shows_every_expert(index)),
            ):
                for _ in stream.through(index, keep=True):
                    self.reporter.tick()
            stream.move_on()

    def _shows_every_expert(self, index: int) -> bool:
        """Whether each expert gets every token. All passes through a block must agree, or they would round apart."""
        return any(plan.needs_inputs for plan in self.plan.steps.in_block(index))

    def shrinking_to_fit(self, attempt: Callable[[], T]) -> T:
        """A pass that runs out of memory starts again, with less on the device."""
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

    def first_readers(self, index: int) -> dict[str, str]:
        """For each layer of a loaded block, in the order in which they run, the first one that has the same input."""
        name = self.plan.blocks[index]
        block = self.runner.model.get_submodule(name)
        groups = shared_inputs(block, observe_inputs(block, partial(self.runner.peek, index, self.runner.probe(index))))
        return {f"{name}.{member}": f"{name}.{group[0]}" for group in groups for member in group}

    def _shrink(self) -> str | None:
        if any([stream.cache.leave_device() for stream in self.streams]):  # noqa: C419 (All of them leave.)
            return "the calibration rows no longer stay on it"
        change, *_ = [stream.halve() for stream in self.streams]
        return change
