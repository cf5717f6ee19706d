"""One rank's part in a one-shot pass: start any other ranks, choose the dtype, and run the block loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from workbench.data.prepare import Data
from workbench.engine.distributed import ProcessGroup
from workbench.engine.events import LayerResult, TrainingPoint
from workbench.engine.loop import Loop
from workbench.engine.ranks import started_group
from workbench.engine.reporter import Reporter
from workbench.engine.resume import ResumeStore, require_same_work
from workbench.engine.reuse import RunCache
from workbench.engine.saving import save
from workbench.engine.smoothing import with_mappings
from workbench.errors import ActivationOverflow, Notice, WorkbenchError, with_notes_of
from workbench.models.devices import exact_products, release_cache
from workbench.models.runner import SequentialRunner, fp16_if_safe, runner_for
from workbench.models.skeleton import Skeleton
from workbench.models.source import ModelSource
from workbench.planning.estimate import require_memory
from workbench.planning.layer_plan import Steps
from workbench.planning.model_info import open_model_info
from workbench.planning.options import Options
from workbench.planning.plan import Plan, make_plan
from workbench.planning.reuse import content_key
from workbench.quality.continuation import Continuation
from workbench.quality.evaluate import HeldOut, measure_quality
from workbench.quality.figures import Quality
from workbench.recipe.recipe import Recipe
from workbench.storage.adapter import WithBase
from workbench.storage.cache import digest
from workbench.storage.disk_cache import trim_cache

_FP16_CHECK_SAMPLES = 2


@dataclass(frozen=True)
class StageResult:
    """One stage of a recipe that trains, and the quality after it."""

    name: str
    description: str
    seconds: float
    quality: Quality | None


@dataclass(frozen=True)
class Outcome:
    """What the work of a run leaves on rank 0 to be published."""

    weights: Path
    """A folder with the packed weights and config.json."""
    layers: Sequence[LayerResult]
    steps: Steps | None = None
    """The steps as they ran. Only the weights show which layers a transform or a smoothing step reaches."""
    original: HeldOut | None = None
    """The held-out samples in the original model, if the quality is still to be measured."""
    stages: Sequence[StageResult] = ()
    history: Sequence[TrainingPoint] = ()
    diverged_at: int | None = None
    """The optimizer step at which a training met a loss that is not finite."""
    sample: Continuation | None = None


def compress(plan: Plan, model: ModelSource, store: ResumeStore, reporter: Reporter, world: ProcessGroup) -> Outcome:
    """Carry out `plan`, going on from what `store` holds. The finished weights are in the store of rank 0."""
    device = plan.options.device
    release_cache(device)
    require_memory(plan.forecast, plan.options)
    with working(device), _all_ranks(plan, model, store, world) as world:
        world.connect(device)
        store.rewind(world, reporter.notice)
        outcome = _run_loop(plan, store, reporter, world)
        world.all_gather(None)
    return outcome


def _run_loop(plan: Plan, store: ResumeStore, reporter: Reporter, world: ProcessGroup) -> Outcome:
    """Runs in float16 if the plan tries that, and starts over in float32 if an activation overflows."""
    device, samples = plan.options.device, plan.samples
    start = _transformed(plan, reporter.notice)

    def attempt(runner: SequentialRunner | None) -> Outcome:
        original = None
        if world.is_main and samples and samples.held_out:
            is_original = runner and start is plan and not plan.cutting
            reference = runner if runner and is_original else runner_for(plan.source, device, samples.held_out)
            original = HeldOut.of(reference, samples.held_out)
            if plan.disk_cache and plan.source_key:
                rows = content_key(original.inputs)
                original.use_cache(plan.disk_cache, digest([plan.source_key, reference.module_loader.dtype, rows]))
        goes_along = original and original.runner is runner and original.runs_with_calibration
        steps = with_mappings(start.steps, runner, reporter.notice) if runner else start.steps
        keys = plan.cache_keys(runner.module_loader.dtype) if runner else None
        cache = RunCache(plan, plan.disk_cache, keys, reporter) if keys and plan.disk_cache else None
        along = original if goes_along else None
        Loop(replace(start, steps=steps), runner, store, reporter, world, along, cache).run()
        if plan.disk_cache:
            trim_cache()
        return Outcome(store.weights, reporter.layers, steps, original)

    if plan.work.tries_fp16 and samples and not store.avoids_fp16.exists():
        with suppress(ActivationOverflow):
            return attempt(_fp16_runner(start.skeleton, samples, device, reporter))
        reporter.notice(Notice("note", "An activation overflowed in float16, so the run started over in float32."))
        reporter.layers.clear()
        store.go_back_to(0)
        store.avoids_fp16.touch()
    return attempt(runner_for(start.skeleton, device, samples.samples) if samples and plan.steps.needs_data else None)


def _transformed(plan: Plan, tell: Callable[[Notice], None]) -> Plan:
    """Returns the plan for the transformed model. Its layers name only the transforms that really changed them."""
    for transform in plan.steps.transforms:
        before, plans = plan.skeleton, plan.steps.layers.values()
        after = transform.apply(before, [x.layer for x in plans], plan.options.device, tell)
        unchanged = [
            replace(x, transforms=tuple(other for other in x.transforms if other is not transform))
            for x in plans
            if after.tensor(x.weight) is before.tensor(x.weight)
        ]
        plan = replace(plan, skeleton=after, steps=plan.steps.with_layers(unchanged))
    return plan


def _fp16_runner(skeleton: Skeleton, samples: Data, device: torch.device, reporter: Reporter) -> SequentialRunner:
    checked = [*samples.calibration[:_FP16_CHECK_SAMPLES], *samples.held_out[:_FP16_CHECK_SAMPLES]]
    checked += [sample for sample in samples.samples if sample.has_media][:1]
    runner = fp16_if_safe(skeleton, device, checked)
    safety = "is safe" if runner.module_loader.dtype == torch.float16 else "is not safe, so it runs in float32"
    message = f"{device} has no bfloat16 units. A check found that for this model float16 {safety}."
    reporter.notice(Notice("note", message))
    return runner


def measure(plan: Plan, saved: Skeleton, original: HeldOut, reporter: Reporter) -> Quality:
    """The quality of a saved checkpoint on the plan's held-out text."""
    assert plan.samples
    device = plan.options.device
    with working(device):
        progress = partial(reporter.progress, "evaluate")
        runner = runner_for(saved, device, plan.samples.held_out)
        return measure_quality(runner, original, plan.samples.report.held_out_source, progress, plan.samples.tokenizer)


@contextmanager
def working(device: torch.device) -> Iterator[None]:
    """Sets torch up for the solvers, with no gradients and exact matrix products, and puts it back afterwards."""
    message = (
        f"{device} ran out of memory, with batches as small as they go. Free it of other work, use shorter "
        "calibration rows, or run on a larger device or with device='cpu'."
    )
    with out_of_memory_as(message, device), torch.no_grad(), torch.random.fork_rng(devices=[]), exact_products():
        yield


@contextmanager
def out_of_memory_as(message: str, device: torch.device) -> Iterator[None]:
    """Turns torch's error into one with `message`. The device's cache is released however the work ends."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise with_notes_of(error, WorkbenchError(message)) from error
    finally:
        release_cache(device)


def saved_copy(model: nn.Module, store: ResumeStore, name: str = "model") -> Path:
    """A loaded model as a checkpoint, which the ranks that the call starts can read."""
    folder = store.nested / name
    return folder if folder.exists() else save(model, folder)


@contextmanager
def _all_ranks(plan: Plan, model: ModelSource, store: ResumeStore, world: ProcessGroup) -> Iterator[ProcessGroup]:
    """`world`, or a new group with a process for each device if the call names several."""
    if len(plan.options.devices) <= world.size:
        yield world
        return
    source = saved_copy(model.source, store) if model.is_loaded else plan.skeleton.checkpoint.source
    assert source
    others = [
        partial(_run_other_rank, source, plan.recipe, options, plan.samples, store.for_rank(rank))
        for rank, options in plan.options.for_other_ranks().items()
    ]
    with started_group(others) as world:
        require_same_work(plan, world)
        yield world


def _run_other_rank(
    source: Path | WithBase,
    recipe: Recipe,
    options: Options,
    samples: Data | None,
    store: ResumeStore,
    join: Callable[[], ProcessGroup],
) -> None:
    plan = make_plan(open_model_info(source, None, options.trust_remote_code), recipe, options, samples=samples)
    world = join()
    require_same_work(plan, world)
    with Reporter(None, options.device) as reporter:
        compress(plan, ModelSource(source), store, reporter, world)
