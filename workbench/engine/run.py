"""A rank's part in a run: agree with the others, find what is finished already, and go through the blocks."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.data.options import DataOptions
from workbench.engine.distributed import ProcessGroup
from workbench.engine.fingerprint import fingerprint, require_same_work
from workbench.engine.loop import Loop
from workbench.engine.ranks import started_group
from workbench.engine.reporter import Reporter
from workbench.engine.resume import ResumeStore, leftovers, open_resume_store
from workbench.engine.rotating import rotated
from workbench.engine.saving import save
from workbench.errors import ActivationOverflow, Notice, WorkbenchError, with_notes_of
from workbench.models.devices import exact_products, release_cache
from workbench.models.loaded import side_files_of
from workbench.models.runner import fp16_if_safe, runner_for
from workbench.planning.estimate import require_disk, require_memory
from workbench.planning.model_info import open_model_info
from workbench.planning.options import Options
from workbench.planning.plan import Plan, make_plan
from workbench.quality.evaluate import HeldOut
from workbench.storage.runs import used_bytes
from workbench.storage.side_files import side_files, write_files
from workbench.storage.source import Checkpoint

_CHECKED_ROWS = 2


@contextmanager
def working(device: torch.device) -> Iterator[None]:
    """torch as the solvers need it, and afterwards as it was."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), exact_products():
            yield
    except torch.OutOfMemoryError as error:
        failure = WorkbenchError(
            f"{device} ran out of memory, with batches as small as they go. Free it of other work, use shorter "
            "calibration rows, or run on a larger device or with device='cpu'."
        )
        raise with_notes_of(error, failure) from error
    finally:
        release_cache(device)


@contextmanager
def compressed(
    plan: Plan, model: Any, output: Path, reporter: Reporter, world: ProcessGroup, scratch: Path | None = None
) -> Iterator[tuple[ResumeStore, HeldOut | None]]:
    """The journal, whose weights are finished on the leader, and the original's held-out rows if quality is measured.

    If the run ends early, here or in the caller's block, the journal stays. A leader with several devices starts
    their ranks, which read a loaded model from a copy in `scratch`.
    """
    options = plan.options
    release_cache(options.device)
    require_memory(plan.forecast, options)
    with ExitStack() as stack:
        if scratch and len(options.devices) > 1:
            world = stack.enter_context(_own_group(plan, model, output, scratch))
        require_same_work(plan, world)
        world.connect(options.device)
        identity = fingerprint(plan, world, in_files=not isinstance(model, nn.Module))
        resume_store = stack.enter_context(open_resume_store(output, identity, world.rank))
        rewind(resume_store, options.resume, reporter, world)
        require_disk(plan.forecast, world.is_main, resume_store.folder, used_bytes(resume_store.folder))
        others = leftovers(output, resume_store.folder, reporter.notice) if world.is_main else []
        try:
            original = _compress(plan, rotated(plan, reporter.notice), resume_store, reporter, world)
            yield resume_store, original
            world.all_gather(None)
        except BaseException as error:
            if resume_store.resumable and world.is_main:
                done = f"{min(resume_store.resumable, len(plan.blocks))} of {len(plan.blocks)} blocks"
                error.add_note(
                    f"{done} are finished, and the same call goes on from there. They are in {resume_store.folder}."
                )
            raise
        resume_store.forget()
    for folder in others:
        shutil.rmtree(folder, ignore_errors=True)


def _compress(
    plan: Plan, start: Plan, resume_store: ResumeStore, reporter: Reporter, world: ProcessGroup
) -> HeldOut | None:
    """`start` is `plan`, for the model as it is after any rotation."""
    if plan.work.tries_fp16 and not resume_store.avoids_fp16.exists():
        with suppress(ActivationOverflow):
            return _go_through(plan, start, resume_store, reporter, world, tries_fp16=True)
        reporter.notice(Notice("note", "An activation overflowed in float16, so the run started over in float32."))
        reporter.layers.clear()
        resume_store.go_back_to(0)
        resume_store.avoids_fp16.touch()
    return _go_through(plan, start, resume_store, reporter, world, tries_fp16=False)


def _go_through(
    plan: Plan, start: Plan, resume_store: ResumeStore, reporter: Reporter, world: ProcessGroup, tries_fp16: bool
) -> HeldOut | None:
    device, rows, runner, original = plan.options.device, plan.rows, None, None
    if tries_fp16 and rows:
        runner = fp16_if_safe(
            start.skeleton, device, [*rows.calibration[:_CHECKED_ROWS], *rows.held_out[:_CHECKED_ROWS]]
        )
        safety = "is safe" if runner.module_loader.dtype == torch.float16 else "is not safe, so it runs in float32"
        reporter.notice(
            Notice("note", f"{device} has no bfloat16 units. A check found that for this model float16 {safety}.")
        )
    elif plan.steps.needs_data:
        runner = runner_for(start.skeleton, device)
    if world.is_main and rows and rows.held_out:
        original = HeldOut.of(runner if runner and start is plan else runner_for(plan.skeleton, device), rows.held_out)
    goes_along = original and original.runner is runner and original.can_go_along
    Loop(start, runner, resume_store, reporter, world, original if goes_along else None).run()
    return original


def rewind(resume_store: ResumeStore, resume: bool, reporter: Reporter, world: ProcessGroup) -> None:
    """To the last stop from which every rank can go on."""
    stop = max(set.intersection(*world.all_gather(resume_store.stops() if resume else {0})))
    if resume and resume_store.done and not stop:
        causes = "the machine has restarted before its files were on the disk, or a rank has lost its files"
        causes = causes if resume_store.resumable else "it was killed before it first saved its activations"
        reporter.notice(Notice("note", f"The stopped run cannot be resumed, and starts over: {causes}."))
    resume_store.go_back_to(stop)


def put_side_files(model: Any, checkpoint: Checkpoint, folder: Path) -> None:
    """Those of the source, which is a loaded model or else the files of `checkpoint`."""
    write_files(folder, side_files_of(model) if isinstance(model, nn.Module) else side_files(checkpoint.folder))


def follow(plan: Plan, model: Any, output: Path, world: ProcessGroup) -> None:
    with (
        Reporter(None, plan.options.device) as reporter,
        working(plan.options.device),
        compressed(plan, model, output, reporter, world),
    ):
        pass


@contextmanager
def _own_group(plan: Plan, model: Any, output: Path, scratch: Path) -> Iterator[ProcessGroup]:
    options, is_loaded = plan.options, isinstance(model, nn.Module)
    source = save(model, scratch / ".source") if is_loaded else plan.skeleton.checkpoint.folder
    assert source
    # The rows are passed on as they are, since the data may be an iterator or hold what cannot be pickled.
    data = DataOptions(batch_size=options.data.batch_size)
    each = [replace(options, data=data, device=device, teacher=None) for device in options.devices[1:]]
    with started_group([partial(_join, source, is_loaded, plan.recipe, x, plan.rows, output) for x in each]) as world:
        yield world
    shutil.rmtree(scratch / ".source", ignore_errors=True)


def _join(
    source: Path,
    is_copy: bool,
    recipe: Any,
    options: Options,
    rows: Any,
    output: Path,
    join: Callable[[], ProcessGroup],
) -> None:
    plan = make_plan(open_model_info(source, None, options.trust_remote_code), recipe, options, rows=rows)
    # A copy's files are new each time, so it is known by its values, as a loaded model is.
    follow(plan, plan.skeleton.model if is_copy else source, output, join())
