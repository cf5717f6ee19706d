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
from workbench.engine.distributed import Team, launched_team
from workbench.engine.events import Listener
from workbench.engine.outputs import new_output
from workbench.engine.reporter import Reporter, listening
from workbench.engine.resume import Journal
from workbench.engine.run import compressed, follow, working
from workbench.engine.saving import write_checkpoint
from workbench.errors import Notice, warn
from workbench.models.runner import walk_of
from workbench.models.skeleton import build_skeleton
from workbench.planning.model_info import Survey, inspect, open_survey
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
    if not isinstance(model, Survey):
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
    with launched_team() if options.launched > 1 else nullcontext(Team()) as team:
        data = None
        try:
            if team.leads:
                data = _lead(model, recipe, options, output, team, on_event)
            else:
                follow(
                    make_plan(open_survey(model, options.revision, options.trust_remote_code), recipe, options),
                    model,
                    output,
                    team,
                )
        except BaseException as error:
            if in_place:
                error.add_note("No block of the model has changed.")
            raise
        result: Any = None
        if folder := _leaders_output(output, team):
            result = Result(folder, device=options.asked_device, trust_remote_code=options.trust_remote_code)
            result.data = data or result.data  # With its first row, which no file holds.
            if in_place:
                result.model = updated(model, folder)
        elif in_place:
            warn([Notice("warning", f"Rank {team.rank} cannot see the output, so its model stays as it was.")])
        team.from_all(None)
    if in_place and output_dir is None and team.leads:
        weakref.finalize(result, remove_written, output)
    return result


def _lead(
    model: Any, recipe: Recipe, options: Options, output: Path, team: Team, on_event: Listener | None
) -> DataReport | None:
    with (
        listening(on_event) as listener,
        Reporter(listener, options.device) as reporter,
        working(options.device),
    ):
        reporter.progress("prepare", 0, 1)
        survey = open_survey(model, options.revision, options.trust_remote_code)
        inputs = inputs_of_run(model, survey.skeleton.checkpoint, options)
        with new_output(output, inputs, overwrite=options.overwrite, to_come=described_by(inputs)) as folder:
            plan = make_plan(survey, recipe, options)
            for notice in plan.notices:
                reporter.notice(notice)
            with compressed(plan, model, output, reporter, team, scratch=folder) as (journal, original):
                _put_weights(plan, journal, folder, reporter)
                quality = _measure(plan, original, folder, reporter) if original else None
                reporter.progress("verify", 0, 1)
                write_card(folder, plan, quality)
                write_record(folder, plan, inputs, reporter, quality)
                if not (verification := verify(folder)):
                    journal.forget()
                verification.require()
                reporter.progress("verify", 1, 1)
    return plan.data


def _leaders_output(output: Path, team: Team) -> Path | None:
    """None on another machine, which may well have an older run at the same path."""

    def record(folder: Path) -> bytes | None:
        return (folder / RECORD).read_bytes() if (folder / RECORD).is_file() else None

    folder, written = team.from_all((output, record(output)))[0]
    return Path(folder) if record(folder) == written else None


def _put_weights(plan: Plan, journal: Journal, folder: Path, reporter: Reporter) -> None:
    options = plan.options
    if options.is_repacked:
        for notice in write_checkpoint(
            open_checkpoint(journal.weights),
            folder,
            max_shard_size=options.max_shard_size,
            save_compressed=options.save_compressed,
            sparse_format=options.sparse_format,
        ):
            reporter.notice(notice)
    else:
        journal.hand_over(folder)


def _measure(plan: Plan, original: HeldOut, folder: Path, reporter: Reporter) -> Quality:
    """From the saved files, so that the figure is that of what the user gets."""
    assert plan.rows
    saved = build_skeleton(open_checkpoint(folder), like=plan.skeleton.model)
    progress = partial(reporter.progress, "evaluate")
    text = plan.rows.report.held_out_source
    return measure_quality(walk_of(saved, plan.options.device), original, text, progress)
