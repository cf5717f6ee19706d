"""`wb.evaluate`: a checkpoint against its original, on held-out rows and on tasks."""

import os
from dataclasses import fields, replace
from functools import cache
from typing import Any

import torch

from workbench.api.accuracy import measure_tasks, read_tasks, require_answerable
from workbench.api.entries import open_original, read_entry
from workbench.api.result import Result
from workbench.data.options import DataOptions
from workbench.data.prepare import prepare
from workbench.engine.events import Listener
from workbench.engine.outputs import original_of
from workbench.engine.reporter import evaluating, listening
from workbench.errors import DataError, ModelError, WorkbenchError, suggest
from workbench.models.devices import exact_products, pick_device
from workbench.models.runner import runner_for
from workbench.planning.model_info import ModelInfo, open_model_info
from workbench.quality.evaluate import HeldOut, data_needs, measure_quality
from workbench.quality.figures import Quality
from workbench.storage.adapter import with_base


def evaluate(
    folder: str | os.PathLike[str] | Any,
    base: Any = None,
    dataset: Any = None,
    *,
    tasks: Any = None,
    device: Any = "auto",
    trust_remote_code: bool = False,
    base_model: str | os.PathLike[str] | None = None,
    on_event: Listener | None = None,
    **data_keywords: Any,
) -> Quality:
    """Compare a checkpoint with the model that it was made from, on `dataset` or the built-in held-out text.

    Args:
        folder: a Result, a folder, a Hub id or a loaded model.
        base: the original. Left out, the one that the run record names.
        tasks: files of prompts and answers, `wb.Task`s or lm-eval's names, for the accuracy before and after.
        base_model: if `base` is an adapter whose own base has moved, that model.
        on_event: called with each event, in place of the progress bar.
    """
    known = [each.name for each in fields(DataOptions)]
    for name in data_keywords.keys() - known:
        raise WorkbenchError(f"There is no keyword {name!r}.{suggest(name, known) or ' Remove it.'}")
    tasks, options = read_tasks(tasks), DataOptions(dataset=dataset, **data_keywords)
    torch_device = pick_device(device)
    compressed = open_model_info(folder.folder if isinstance(folder, Result) else folder, None, trust_remote_code)
    base = (
        _recorded_original(compressed, base_model, trust_remote_code) if base is None else with_base(base, base_model)
    )
    original = open_model_info(base, None, trust_remote_code)
    _require_same_kind(compressed, original)
    require_answerable(tasks, original, device)

    def of_either(name: str) -> Any:
        return cache(
            lambda: next((x for info in (original, compressed) if (x := getattr(info, name)) is not None), None)
        )

    needs = data_needs(original.skeleton, calibration=False, held_out=True)
    data = prepare(options, needs, of_either("tokenizer"), of_either("processor"))
    if not data.held_out and needs.form.kind == "speech":
        raise DataError(data.notices[0].message)
    if not data.held_out:
        raise DataError("There is no text to measure on. Pass a dataset, and a tokenizer if the model has none.")

    with listening(on_event) as listener:
        progress = evaluating(listener)
        with torch.no_grad(), exact_products():
            held_out = HeldOut.of(runner_for(original.skeleton, torch_device, data.held_out), data.held_out)
            runner = runner_for(compressed.skeleton, torch_device, data.held_out)
            quality = measure_quality(runner, held_out, data.report.held_out_source, progress, data.tokenizer)
        del held_out, runner
        checkpoints = compressed.skeleton.checkpoint, original.skeleton.checkpoint
        loading = {"device": device, "trust_remote_code": trust_remote_code}
        return replace(quality, tasks=measure_tasks(tasks, *checkpoints, progress=progress, **loading))


def _recorded_original(compressed: ModelInfo, base_model: Any, trust_remote_code: bool) -> Any:
    checkpoint = compressed.skeleton.checkpoint
    original = read_entry(checkpoint.source).original if checkpoint.is_in_files else original_of(checkpoint)
    if original is None:
        raise ModelError(
            f"{checkpoint.name} does not say what it was made from. Name the original with base= (--base)."
        )
    return open_original(replace(original, base_model=base_model or original.base_model), trust_remote_code).source


def _require_same_kind(compressed: ModelInfo, original: ModelInfo) -> None:
    skeletons = compressed.skeleton, original.skeleton
    name, base = (each.checkpoint.name for each in skeletons)
    if len({each.model.config.get_text_config().vocab_size for each in skeletons}) > 1:
        raise ModelError(f"{name} and {base} differ in vocabulary. Give its original as base.")
    task, base_task = (each.task.title for each in skeletons)
    if task != base_task:
        raise ModelError(f"{name} is for {task}, and {base} for {base_task}. Give its original as base.")
