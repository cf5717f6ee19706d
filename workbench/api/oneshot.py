"""Planning a recipe and running it in one shot. The widget, the magic and the command line all come through here."""

import os
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from workbench.api.load import updated
from workbench.api.record import described_by, inputs_of_run, write_card, write_record
from workbench.api.result import Result
from workbench.data.report import DataReport
from workbench.engine.distributed import ProcessGroup, launched_group
from workbench.engine.events import Listener
from workbench.engine.outputs import new_output
from workbench.engine.reporter import Reporter, listening
from workbench.engine.resume import ResumeStore
from workbench.engine.run import compressed, follow, working
from workbench.engine.saving import write_checkpoint
from workbench.errors import Notice, warn
from workbench.models.runner import runner_for
from workbench.models.skeleton import build_skeleton
from workbench.planning.model_info import ModelInfo, inspect, open_model_info
from workbench.planning.options import Options, parse_options, parse_training_options
from workbench.planning.plan import Plan, chosen_recipe, make_plan
from workbench.planning.resolve import refuse_training
from workbench.quality.evaluate import HeldOut, Quality, measure_quality
from workbench.quality.verify import verify
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import is_training
from workbench.storage.runs import new_run_folder, remove_written
from workbench.storage.side_files import RECORD
from workbench.storage.source import as_path, open_checkpoint
from workbench.training.plan import make_course


def plan(model: Any, recipe: Any, *, read_data: bool = True, **keywords: Any) -> Plan:
    """What `oneshot` would do with the same arguments, or `train` if the recipe or a keyword is one for training.

    Reads no weights, and no data unless `read_data`. `model` may also be what `inspect` returns.
    """
    recipe = Recipe.load(recipe)
    keywords = {name: value for name, value in keywords.items() if name not in ("output_dir", "on_event")}
    trains = is_training(recipe, keywords)
    options = (parse_training_options if trains else parse_options)(keywords)
    recipe = chosen_recipe(recipe, options)
    if not isinstance(model, ModelInfo):
        model = inspect(model, revision=options.revision, trust_remote_code=options.trust_remote_code)
    return (make_course if trains else make_plan)(model, recipe, options, read_data)


def oneshot(
    model: Any,
    recipe: Any,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Result:
    """Apply `recipe` to a Hub id, a folder or a loaded model, and write a verified checkpoint.

    An id or a folder is streamed block by block. A loaded model is compressed in place. If a run ends
    early, the same call goes on from its last finished block.

    Under `torchrun` or `accelerate launch` the ranks share the run, and rank 0 writes it. A rank on a machine that
    cannot see the output gets None.

    Args:
        recipe: a preset's name, a path, YAML text, a Recipe, a modifier or a list of modifiers.
        output_dir: left out, a streamed run goes to ./workbench-runs, and a loaded model's files go with the Result.
        on_event: called with each event of the run, in place of the progress bar.
        keywords: `dataset`, `num_calibration_samples`, `max_seq_length`, `batch_size` and the other settings of the
            data; `evaluate`, `overwrite`, `max_shard_size`, `save_compressed`, `sparse_format`, `device`,
            `max_memory`, `resume`, `distributed`, `stage`, `effort`, `runtime`, `tensor_parallel_size`, `revision`
            and `trust_remote_code`.
    """
    options = parse_options(keywords)
    refuse_training(recipe := chosen_recipe(recipe, options))
    in_place = isinstance(model, nn.Module)
    output = (new_run_folder(hidden=in_place) if output_dir is None else as_path(output_dir)).absolute()
    with launched_group() if options.launched > 1 else nullcontext(ProcessGroup()) as world:
        data = None
        try:
            if world.is_main:
                data = _lead(model, recipe, options, output, world, on_event)
            else:
                follow(
                    make_plan(open_model_info(model, options.revision, options.trust_remote_code), recipe, options),
                    model,
                    output,
                    world,
                )
        except BaseException as error:
            if in_place:
                error.add_note("No block of the model has changed.")
            raise
        result: Any = None
        if folder := _leaders_output(output, world):
            result = Result(folder, device=options.asked_device, trust_remote_code=options.trust_remote_code)
            result.data = data or result.data  # With its first row, which no file holds.
            if in_place:
                result.model = updated(model, folder)
        elif in_place:
            warn([Notice("warning", f"Rank {world.rank} cannot see the output, so its model stays as it was.")])
        world.all_gather(None)
    if in_place and output_dir is None and world.is_main:
        weakref.finalize(result, remove_written, output)
    return result


def _lead(
    model: Any, recipe: Recipe, options: Options, output: Path, world: ProcessGroup, on_event: Listener | None
) -> DataReport | None:
    with (
        listening(on_event) as listener,
        Reporter(listener, options.device) as reporter,
        working(options.device),
    ):
        reporter.progress("prepare", 0, 1)
        info = open_model_info(model, options.revision, options.trust_remote_code)
        inputs = inputs_of_run(model, info.skeleton.checkpoint, options)
        with new_output(output, inputs, overwrite=options.overwrite, to_come=described_by(inputs)) as folder:
            plan = make_plan(info, recipe, options)
            for notice in plan.notices:
                reporter.notice(notice)
            with compressed(plan, model, output, reporter, world, scratch=folder) as (resume_store, original):
                _put_weights(plan, resume_store, folder, reporter)
                quality = _measure(plan, original, folder, reporter) if original else None
                reporter.progress("verify", 0, 1)
                write_card(folder, plan, quality)
                write_record(folder, plan, inputs, reporter, quality)
                if not (verification := verify(folder)):
                    resume_store.forget()
                verification.require()
                reporter.progress("verify", 1, 1)
    return plan.data


def _leaders_output(output: Path, world: ProcessGroup) -> Path | None:
    """None on another machine, which may well have an older run at the same path."""

    def record(folder: Path) -> bytes | None:
        return (folder / RECORD).read_bytes() if (folder / RECORD).is_file() else None

    folder, written = world.all_gather((output, record(output)))[0]
    return Path(folder) if record(folder) == written else None


def _put_weights(plan: Plan, resume_store: ResumeStore, folder: Path, reporter: Reporter) -> None:
    options = plan.options
    if options.is_repacked:
        for notice in write_checkpoint(
            open_checkpoint(resume_store.weights),
            folder,
            max_shard_size=options.max_shard_size,
            save_compressed=options.save_compressed,
            sparse_format=options.sparse_format,
        ):
            reporter.notice(notice)
    else:
        resume_store.hand_over(folder)


def _measure(plan: Plan, original: HeldOut, folder: Path, reporter: Reporter) -> Quality:
    """From the saved files, so that the figure is that of what the user gets."""
    assert plan.rows
    saved = build_skeleton(open_checkpoint(folder), like=plan.skeleton.model)
    progress = partial(reporter.progress, "evaluate")
    text = plan.rows.report.held_out_source
    return measure_quality(runner_for(saved, plan.options.device), original, text, progress)
