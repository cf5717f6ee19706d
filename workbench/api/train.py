"""Running a recipe that trains. The widgets, the magic and the command line all come through here."""

import os
import secrets
import shutil
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from workbench.api.load import updated
from workbench.api.record import described_by, inputs_of_run, write_card, write_record
from workbench.api.result import Result
from workbench.engine.distributed import ProcessGroup, launched_group
from workbench.engine.events import Listener
from workbench.engine.fingerprint import fingerprint, require_same_work
from workbench.engine.outputs import Inputs, new_output
from workbench.engine.reporter import Reporter, listening
from workbench.engine.resume import leftovers, work_folder
from workbench.engine.saving import save, write_checkpoint
from workbench.errors import Notice, RankError, TrainingError
from workbench.models.offload import slots_of, unwrapped
from workbench.models.source import ModelSource
from workbench.planning.estimate import require_disk, require_memory
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options, parse_training_options
from workbench.planning.plan import chosen_recipe
from workbench.quality.verify import verify
from workbench.storage.cache import digest, weights_identity
from workbench.storage.runs import new_run_folder, remove_written, used_bytes
from workbench.storage.source import Checkpoint, as_path, open_checkpoint
from workbench.training.plan import Course, make_course, precision_of
from workbench.training.stages import CourseRun


def train(
    model: Any,
    recipe: Any,
    distill_teacher: Any = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Result:
    """Run `recipe` on a Hub id, a folder or a loaded model, stage by stage, and write a verified checkpoint.

    Zeros stay zero and quantized layers stay on their grids. A loaded model gets the new weights once all is done.
    If a run ends early, the same call goes on from its last saved state, to the same result.

    Args:
        recipe: as for `oneshot`. If no stage of it says that it trains, the last one does.
        distill_teacher: a Hub id, a folder or a loaded model, which is never changed. Left out, the model that
            `model` was compressed from, or else `model` as it is given.
        keywords: those of `oneshot`; `max_steps`, `learning_rate`, `blockwise` and the other settings of a step that
            trains, which go before the recipe's; `mixed_precision`, `gradient_checkpointing` and `save_steps`.
    """
    options = parse_training_options({**keywords, "distill_teacher": distill_teacher})
    recipe = chosen_recipe(recipe, options)
    in_place = isinstance(model, nn.Module) and not _shares_weights(model, distill_teacher)
    output = (new_run_folder(hidden=in_place) if output_dir is None else as_path(output_dir)).absolute()
    with (
        launched_group() if options.launched > 1 else nullcontext(ProcessGroup()) as world,
        listening(on_event) if world.is_main else nullcontext() as listener,
        Reporter(listener, options.device) as reporter,
    ):
        reporter.progress("prepare", 0, 1)
        source = ModelSource(model, options.revision, options.trust_remote_code)
        course = make_course(ModelInfo(source.open(), options.trust_remote_code), recipe, options)
        for notice in course.notices:
            reporter.notice(notice)
        if isinstance(model, nn.Module) and not in_place:
            message = "The model and its teacher share their weights, so both stay as they are. Use result.model."
            reporter.notice(Notice("warning", message))
        output = world.all_gather(output)[0]
        _run(course, source, output, reporter, world)
        world.all_gather(None)
        result = Result(output, device=options.asked_device, trust_remote_code=options.trust_remote_code)
        result.data = course.data  # With its first row, which no file holds.
        if in_place:
            result.model = updated(model, output)
        world.all_gather(None)
    if in_place and output_dir is None and world.is_main:
        weakref.finalize(result, remove_written, output)
    return result


def _run(course: Course, source: ModelSource, output: Path, reporter: Reporter, world: ProcessGroup) -> None:
    options, found = course.options, course.teacher
    teacher = source if found.source is None else ModelSource(found.source, found.revision, options.trust_remote_code)
    require_memory(course.forecast, options)
    require_same_work(course, world)
    course.lessons.update(world.all_gather(course.lessons)[0])  # Each rank has chosen by the memory that it finds free.
    with ExitStack() as stack:
        if world.is_main:
            inputs = inputs_of_run(source.source, course.skeleton.checkpoint, options).also_from(teacher.folders())
            writing = partial(new_output, inputs=inputs, to_come=described_by(inputs))
            draft = stack.enter_context(writing(output, overwrite=options.overwrite))
            folder = stack.enter_context(_workspace(course, source, teacher, output, reporter))
        folder = world.all_gather(folder if world.is_main else None)[0]
        if not all(world.all_gather(folder.is_dir())):
            raise RankError(f"Some rank cannot see {folder.parent}. To train on several machines, use a common disk.")
        student = _in_files(source, folder / "model", options)
        teacher = student if teacher is source else _in_files(teacher, folder / "teacher", options)
        run = CourseRun(course, student, teacher, folder, reporter, world)
        last = run.run()
        if run.diverged is None:
            return _finish(course, inputs, run, last, draft, reporter) if world.is_main else None
        rescue = output.with_name(f"{output.name}-last-good")
        rescue = world.all_gather(
            rescue.with_name(f"{rescue.name}-{secrets.token_hex(3)}") if rescue.exists() else rescue
        )[0]
        message = f"The loss or its gradient stopped being finite at step {run.diverged:,}, so training ended there."
        if world.is_main:
            reporter.notice(Notice("warning", message))
            with writing(rescue, overwrite=False) as other:
                _finish(course, inputs, run, last, other, reporter)
        world.all_gather(None)
        remedy = "Lower learning_rate, or use mixed_precision='no'."
        raise TrainingError(f"{message} The last good state is saved in {rescue}. {remedy}", rescue)


@contextmanager
def _workspace(
    course: Course, source: ModelSource, teacher: ModelSource, output: Path, reporter: Reporter
) -> Iterator[Path]:
    """It stays if the run ends early with some work finished."""
    identity = course_fingerprint(course, not source.is_loaded, teacher.open().checkpoint, not teacher.is_loaded)
    with work_folder(output, identity) as folder:
        for path in (path for path in folder.iterdir() if path.name != "lock" and not course.options.resume):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        others = leftovers(output, folder, reporter.notice)
        try:
            require_disk(course.forecast, True, folder, used_bytes(folder))
            yield folder
        except BaseException as error:
            if (point := reporter.last_resume_point) and not isinstance(error, TrainingError):
                done = f"{point.done:,} of {point.total:,} {point.unit} are finished"
                error.add_note(f"{done}, and the same call goes on from there. They are in {folder}.")
            else:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        for path in (folder, *others):
            shutil.rmtree(path, ignore_errors=True)


def _in_files(model: ModelSource, folder: Path, options: Options) -> ModelSource:
    """The ranks that we start cannot read a loaded model."""
    if len(options.devices) == 1 or not model.is_loaded:
        return model
    return ModelSource(folder if folder.exists() else save(model.source, folder), None, model.trust_remote_code)


def _finish(course: Course, inputs: Inputs, run: CourseRun, last: Path, folder: Path, reporter: Reporter) -> None:
    options, quality = course.options, run.stages[-1].quality
    reporter.progress("verify", 0, 1)
    for notice in write_checkpoint(
        open_checkpoint(last),
        folder,
        max_shard_size=options.max_shard_size,
        save_compressed=options.save_compressed,
        sparse_format=options.sparse_format,
        link=True,
    ):
        reporter.notice(notice)
    write_card(folder, course, quality, run.stages)
    write_record(folder, course, inputs, reporter, quality, run.stages)
    verify(folder).require()
    reporter.progress("verify", 1, 1)


def _shares_weights(model: nn.Module, teacher: Any) -> bool:
    if not isinstance(teacher, nn.Module):
        return False
    own, other = (
        {mark for slot in slots_of(unwrapped(x)).values() if not slot.file for mark in slot.identities()}
        for x in (model, teacher)
    )
    return model is teacher or not own.isdisjoint(other)


def course_fingerprint(course: Course, in_files: bool, teacher: Checkpoint, teacher_in_files: bool) -> str:
    options = course.options
    lessons = [replace(lesson, frozen=frozenset()) for lesson in course.lessons.values()]  # A set has no fixed order.
    rows = [course.calibration and course.calibration.report.fingerprint, options.data.evaluation_tokens]
    held_out = [row.tolist() for row in course.rows.held_out] if course.rows else None
    training = [
        lessons,
        rows,
        held_out,
        options.ranks,
        precision_of(options),
        weights_identity(teacher, teacher_in_files),
    ]
    return digest([fingerprint(course, ProcessGroup(), in_files), training])
