"""Compressing a model in one shot. The widgets, the magic and the command line all come through here."""

import os
import shutil
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.side_files import copy_side_files
from workbench.checkpoint.source import as_path, open_checkpoint
from workbench.checkpoint.staging import staged
from workbench.engine.card import write_card
from workbench.engine.events import Listener
from workbench.engine.loading import load_into
from workbench.engine.options import Options, parse_options
from workbench.engine.planning.plan import Plan, make_plan, one_shot_recipe
from workbench.engine.planning.survey import Survey
from workbench.engine.record import write_record
from workbench.engine.repack import write_checkpoint
from workbench.engine.result import Result
from workbench.engine.running.loop import compress
from workbench.engine.running.progress_bar import progress_bar
from workbench.engine.running.reporter import Reporter
from workbench.engine.runs import new_run_folder, remove_run
from workbench.errors import CheckpointError
from workbench.models.devices import exact_products, release_cache
from workbench.models.live import source_folders, write_side_files
from workbench.models.opening import open_model
from workbench.models.skeleton import build_skeleton
from workbench.models.walk import Walk
from workbench.quality.evaluate import Quality, compare, walk_of
from workbench.quality.verify import verify
from workbench.recipe.recipe import Recipe
from workbench.units import format_size


def oneshot(
    model: Any,
    recipe: Any,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Result:
    """Apply `recipe` to a Hub id, a folder or a loaded model, and write a verified checkpoint.

    An id or a folder is streamed block by block. A loaded model is compressed in place.

    Args:
        recipe: a preset's name, a path, YAML text, a Recipe, a modifier or a list of modifiers.
        output_dir: left out, a streamed run goes to ./workbench-runs, and a loaded model's files go with the Result.
        on_event: called with each event of the run, in place of the progress bar.
        keywords: `dataset`, `num_calibration_samples`, `max_seq_length`, `batch_size` and the other settings of the
            data; `evaluate`, `overwrite`, `max_shard_size`, `save_compressed`, `sparse_format`, `device`,
            `max_memory`, `stage`, `revision` and `trust_remote_code`.
    """
    options = parse_options(keywords)
    recipe = one_shot_recipe(recipe, options)
    in_place = isinstance(model, nn.Module)
    output = (new_run_folder(hidden=in_place) if output_dir is None else as_path(output_dir)).absolute()
    try:
        with (
            nullcontext(on_event) if on_event else progress_bar() as listener,
            Reporter(listener, options.device) as reporter,
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            exact_products(),
        ):
            _run(model, recipe, options, output, reporter)
    except BaseException as error:
        if in_place:
            error.add_note("No block of the model has changed.")
        raise
    finally:
        release_cache(options.device)

    result = Result(output, device=keywords.get("device", "auto"), trust_remote_code=options.trust_remote_code)
    if in_place:
        result.model = _updated(model, output)
        if output_dir is None:
            weakref.finalize(result, remove_run, output)
    return result


def _run(model: Any, recipe: Recipe, options: Options, output: Path, reporter: Reporter) -> None:
    reporter.progress("prepare", 0, 1)
    skeleton = open_model(model, options.revision, options.trust_remote_code)
    in_place, origin = isinstance(model, nn.Module), skeleton.checkpoint.folder
    sources = source_folders(model) if in_place else [origin] if origin else []
    with staged(output, overwrite=options.overwrite, sources=sources) as folder:
        plan = make_plan(Survey(skeleton, options.trust_remote_code), recipe, options)
        _require_space(plan, folder, output)
        for notice in plan.notices:
            reporter.notice(notice)
        held_out = plan.rows.held_out if plan.rows else ()
        walk = walk_of(skeleton, options.device) if plan.steps.needs_data or held_out else None
        _write_weights(plan, walk, folder, reporter)
        if in_place:
            write_side_files(model, folder)
        else:
            copy_side_files(origin, folder)

        quality = _measure(plan, walk, folder, reporter) if walk and held_out else None
        reporter.progress("verify", 0, 1)
        write_card(folder, plan, quality)
        write_record(folder, plan, reporter, quality)
        verify(folder).require()
        reporter.progress("verify", 1, 1)


def _require_space(plan: Plan, folder: Path, output: Path) -> None:
    needed, free = plan.output_bytes, shutil.disk_usage(folder).free
    if _is_repacked(plan.options):
        needed += sum(spec.nbytes for spec in plan.output.specs.values())
    if needed > free:
        raise CheckpointError(
            f"{output} needs {format_size(needed)}, and its disk has {format_size(free)} free. "
            "Free some space, or choose another disk."
        )


def _is_repacked(options: Options) -> bool:
    return bool(options.sparse_format) or not options.save_compressed


def _write_weights(plan: Plan, walk: Walk | None, folder: Path, reporter: Reporter) -> None:
    """The loop writes the packed form, whose sizes are known beforehand. The other forms are made from that."""
    options = plan.options
    if not _is_repacked(options):
        compress(plan, walk, folder, reporter)
        return
    (packed := folder / ".packed").mkdir()
    compress(plan, walk, packed, reporter)
    for notice in write_checkpoint(
        open_checkpoint(packed),
        folder,
        max_shard_size=options.max_shard_size,
        save_compressed=options.save_compressed,
        sparse_format=options.sparse_format,
    ):
        reporter.notice(notice)
    shutil.rmtree(packed)


def _measure(plan: Plan, original: Walk, folder: Path, reporter: Reporter) -> Quality:
    """From the saved files, so that the figure is that of what the user gets."""
    assert plan.rows
    saved = build_skeleton(open_checkpoint(folder), like=plan.skeleton.model)
    progress = partial(reporter.progress, "evaluate")
    text = plan.rows.report.held_out_source
    return compare(walk_of(saved, plan.options.device), original, plan.rows.held_out, text, progress)


def _updated(model: nn.Module, folder: Path) -> nn.Module:
    try:
        return load_into(model, folder)
    except BaseException as error:
        error.add_note(
            f"Every block is compressed in {folder}, but any of the model's own may be old or new. "
            f"wb.decompress({str(folder)!r}, model=model) finishes the job."
        )
        raise
