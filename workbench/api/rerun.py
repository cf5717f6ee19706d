"""Repeating a run from its record."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.api.load import load
from workbench.api.oneshot import oneshot, plan
from workbench.api.record import DATA_KEYWORDS, Record, RunSettings, read_record
from workbench.api.result import Result
from workbench.api.train import train
from workbench.data.report import DataReport
from workbench.data.sources import BUILT_IN
from workbench.engine.events import Listener
from workbench.errors import CheckpointError, DataError, ModelError, Notice, some
from workbench.planning.model_info import open_model_info
from workbench.planning.options import launched_ranks
from workbench.recipe.recipe import Recipe
from workbench.storage.adapter import StoredAdapter, WithBase, with_base
from workbench.storage.cache import library_versions, weights_fingerprint
from workbench.storage.manifest import hashes_of, read_manifest
from workbench.storage.runs import new_run_folder
from workbench.storage.shards import weight_files
from workbench.storage.side_files import CONFIG, INDEX, RECIPE, is_local, is_shard_or_index, is_tokenizer_file
from workbench.storage.source import Checkpoint, as_path, open_checkpoint, open_files


def rerun(
    folder: str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,
    dataset: Any = None,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Result:
    """Repeat the run that wrote `folder`. The result's `.is_identical` says whether the bytes are the same.

    The model and the rows are checked against the record's fingerprints before any work.

    Args:
        output_dir: left out, a new folder in ./workbench-runs.
        model, dataset: where they have moved, or were Python objects.
        keywords: those of `oneshot` or `train`, which override the record's, as `base_model` does for an adapter's
            base. It has none for `overwrite`, `trust_remote_code`, `preprocessing_func` or `raw_kwargs`.
    """
    folder = as_path(folder).absolute()
    record, expected = read_record(folder), _hashes(folder)
    if output_dir is not None and as_path(output_dir).resolve() == folder.resolve():
        raise CheckpointError(f"{folder} is the run to repeat, which is never replaced. Choose another folder.")
    recipe, settings = _recipe(folder), record.settings or _settings_from_files(record, folder)
    keywords = _keywords(record, settings, folder, dataset, keywords)
    if model is None:
        model = _recorded_model(record, settings)
        keywords.setdefault("revision", record.source.revision)
    model = with_base(model, keywords.pop("base_model", None))
    revision, trusts = keywords.get("revision"), keywords.get("trust_remote_code", False)
    model = _on_recorded_base(model, record, revision)
    if settings.loaded_dtype and not isinstance(model, nn.Module):
        model = load(model, dtype=settings.loaded_dtype, revision=revision, trust_remote_code=trusts)

    info = open_model_info(model, revision, trusts)
    _require_same_weights(record, info.skeleton.checkpoint)
    to_plan = dict(keywords)
    if isinstance(keywords.get("dataset"), Iterator):
        to_plan["dataset"], keywords["dataset"] = tee(keywords["dataset"])
    _require_same_data(record, plan(info, recipe, **to_plan).data)

    with _threads(settings.threads):
        keywords.setdefault("cache", False)  # Reading the first run's results back would prove nothing.
        call = train if record.stages else oneshot
        result = call(model, recipe, output_dir=output_dir or new_run_folder(), on_event=on_event, **keywords)
    if result is not None:
        actual = _hashes(result.folder)
        differing = sorted(name for name in expected | actual if expected.get(name) != actual.get(name))
        result.is_identical = not differing
        result.notices = (*result.notices, _verdict(record, folder, differing))
    return result


def _require_same_weights(record: Record, source: Checkpoint) -> None:
    if record.source.fingerprint not in (None, weights_fingerprint(source)):
        raise ModelError(
            f"The weights of {source.name} are not those that this run compressed: they were changed before the run "
            "or since. Name the model as it was with model= (--model)."
        )


def _require_same_data(record: Record, data: DataReport | None) -> None:
    if record.data and record.data.fingerprint != (data.fingerprint if data else ""):
        raise DataError(
            f"{data.source if data else 'The data'} does not give the rows that this run had from "
            f"{record.data.source}. Name the data as it was with dataset= (--dataset)."
        )


def _hashes(folder: Path) -> dict[str, str]:
    """The hashes of the files that decide what the model computes, from the record if it lists them."""
    listed = read_manifest(folder).files
    names = listed or [path.name for path in folder.iterdir() if path.is_file()]
    wanted = [name for name in names if name == CONFIG or is_shard_or_index(name) or is_tokenizer_file(name)]
    return {name: listed[name] for name in wanted} if listed else hashes_of({name: folder / name for name in wanted})


def _recipe(folder: Path) -> Recipe:
    recipe, written = Recipe.load(folder / RECIPE), read_manifest(folder).files.get(RECIPE)
    if written not in (None, hashes_of({RECIPE: folder / RECIPE})[RECIPE]):
        raise CheckpointError(f"{folder / RECIPE} has been edited. Restore it, or run it as a new recipe.")
    return recipe


def _settings_from_files(record: Record, folder: Path) -> RunSettings:
    """The first release recorded no settings. These are the ones that its data report and its shards imply."""
    shards = [(folder / name).stat().st_size for name in weight_files(folder) if not name.endswith(INDEX)]
    keywords: dict[str, Any] = {"device": record.device, "evaluate": record.quality is not None}
    keywords |= {"max_shard_size": max(shards), "shuffle_calibration_samples": False}
    if "sparsity_config" in (open_checkpoint(folder).config.get("quantization_config") or {}):
        keywords["sparse_format"] = "bitmask"
    if (data := record.data) and data.rows_used:
        keywords["max_seq_length"] = data.max_seq_length
        keywords |= {} if record.stages else {"num_calibration_samples": data.rows_used}
    return RunSettings(
        keywords=keywords,
        unrecorded=["dataset"] if data and data.source != BUILT_IN.label else [],
        teacher=None if record.measured_against in (None, record.source.name) else "named",
    )


def _keywords(
    record: Record, settings: RunSettings, folder: Path, dataset: Any, given: dict[str, Any]
) -> dict[str, Any]:
    """The keywords of the recorded call, overridden by those that are `given`."""
    keywords: dict[str, Any] = dict(settings.keywords)
    if launched_ranks() > 1:
        keywords.pop("device", None)
    if settings.teacher:
        keywords["distill_teacher"] = record.measured_against if settings.teacher == "named" else settings.teacher
    if settings.is_tokenizer_given and "processor" not in given:
        keywords["tokenizer"] = folder
    if dataset is not None:
        return keywords | {"dataset": dataset} | given

    names = [settings.dataset] if isinstance(settings.dataset, str) else settings.dataset or []
    missing = [name for name in settings.unrecorded if name != "model" and name not in given]
    gone = [name for name in names if _is_gone(name)]
    if not missing and not gone:
        return keywords | {"dataset": settings.dataset} | given
    if not record.data or not record.data.fingerprint:  # The data only measured quality, which the built-in set can do.
        return {name: value for name, value in keywords.items() if name not in DATA_KEYWORDS} | given
    if gone or "dataset" in missing:
        cause = f"{gone[0]} is not found" if gone else f"The record does not say where {record.data.source} is"
        raise DataError(f"{cause}. Name the run's data with dataset= (--dataset).")
    raise DataError(f"The run was given {' and '.join(missing)}, which no record holds. Pass the same to wb.rerun.")


def _recorded_model(record: Record, settings: RunSettings) -> str:
    name = record.source.name
    if record.source.is_changed:
        raise ModelError(f"The run's model was changed after it was loaded from {name}. Pass it as model=.")
    if "model" in settings.unrecorded or _is_gone(name):
        raise ModelError(f"The run's model, {name}, is not found. Name it with model= (--model).")
    return name


def _on_recorded_base(model: Any, record: Record, revision: str | None) -> Any:
    """An adapter gets the base that the run had, unless that has gone. Its config may then name one that is there."""
    base = record.source.base_model
    if not base or _is_gone(base) or not isinstance(model, str | os.PathLike):
        return model
    is_adapter = isinstance(open_files(model, revision=revision), StoredAdapter)
    return WithBase(model, base, record.source.base_revision) if is_adapter else model


def _is_gone(name: str) -> bool:
    return is_local(name) and not os.path.exists(name)  # noqa: PTH110 (It never raises.)


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(max(count // launched_ranks(), 1) if count else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _verdict(record: Record, folder: Path, differing: list[str]) -> Notice:
    if not differing:
        return Notice("note", f"The weights, config and tokenizer are those of {folder.name}, byte for byte.")
    now = library_versions()
    changed = [f"{name} {then}" for name, then in record.versions.items() if now.get(name) != then]
    if changed:
        cause = f"That run had other versions: {', '.join(changed)}."
    elif record.settings is None:
        cause = "Its record lists no settings, so pass wb.rerun the keywords that it had."
    else:
        cause = "Another processor or GPU rounds differently, and the weights may have been changed after the run."
    return Notice("warning", f"These files differ from those of {folder.name}: {some(differing)}. {cause}")
