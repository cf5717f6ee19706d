"""What a run leaves beside the weights: its recipe and its record."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError
from torch import nn

from workbench.checkpoint.names import RECIPE, RECORD
from workbench.checkpoint.side_files import read_json, write_json
from workbench.checkpoint.source import Checkpoint
from workbench.checkpoint.tokenizer_files import tokenizer_fingerprint
from workbench.data.report import DataReport
from workbench.engine.events import LayerResult, TrainingPoint
from workbench.engine.identity import library_versions, weights_fingerprint
from workbench.engine.options import Options
from workbench.engine.original import Original, original_of
from workbench.engine.outputs import FORMAT_VERSION, Inputs
from workbench.engine.planning.course import Course
from workbench.engine.planning.plan import Plan
from workbench.engine.private import local_notes, located, published
from workbench.engine.running.reporter import Reporter
from workbench.engine.settings import RunSettings, settings_of
from workbench.errors import CheckpointError, Notice
from workbench.models.changes import is_its_folder
from workbench.quality.evaluate import Quality


@dataclass(frozen=True)
class StageResult:
    """One leg of a recipe that trains."""

    name: str
    description: str
    seconds: float
    quality: Quality | None


@dataclass(frozen=True)
class SourceModel:
    name: str
    bytes: int
    recipes: list[str]
    revision: str | None = None
    """The commit of a model from the Hub."""
    fingerprint: str | None = None
    is_changed: bool = False
    """Whether it was a loaded model whose weights were no longer those under its name."""


@dataclass(frozen=True)
class PlannedLayer:
    sparsity: float
    pattern: str | None


@dataclass(frozen=True)
class RecordedPlan:
    layers: list[PlannedLayer]


@dataclass(frozen=True)
class Record:
    """The part of a run record that is read back. A field that is added later needs a default."""

    source: SourceModel
    device: str
    plan: RecordedPlan
    data: DataReport | None
    layers: list[LayerResult]
    notices: list[Notice]
    quality: Quality | None
    seconds: FiniteFloat
    peak_bytes: int
    peak_device_bytes: int | None
    original: Original | None = None
    measured_against: str | None = None
    """The teacher of a training. Any other run is measured against its source."""
    stages: Sequence[StageResult] = ()
    history: Sequence[TrainingPoint] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    settings: RunSettings | None = None
    left_out: Sequence[str] = ()
    """The files beside the source that were not copied. Like local paths, they are known only where the run was."""


_RECORD, _MOST_DIGITS = TypeAdapter(Record), 18


def inputs_of_run(model: Any, source: Checkpoint, options: Options) -> Inputs:
    """`source` is the checkpoint of `model`, which may be a loaded one."""
    inputs = Inputs.of_model(model, source.record) if isinstance(model, nn.Module) else Inputs.of_folder(source.folder)
    return inputs.with_tokenizer(options.data.given_tokenizer)


def write_record(
    folder: Path,
    plan: Plan,
    inputs: Inputs,
    reporter: Reporter,
    quality: Quality | None,
    stages: Sequence[StageResult] = (),
) -> None:
    """Replaces the source's own record, whose recipes are kept in the new one."""
    source = _source(plan, folder)
    record = {
        "format_version": FORMAT_VERSION,
        "run_id": secrets.token_hex(8),
        "versions": library_versions(),
        "source": asdict(source),
        "settings": settings_of(plan).model_dump(),
        "original": asdict(original) if (original := _original(plan, source)) else None,
        "tokenizer": tokenizer_fingerprint(inputs.files),
        "device": plan.device,
        "ranks": plan.options.ranks,
        "plan": {"output_bytes": plan.output_bytes, "peak_bytes": plan.peak_bytes, "layers": plan.layer_records()},
        "data": asdict(plan.data) if plan.data else None,
        "layers": [asdict(layer) for layer in reporter.layers],
        "notices": [asdict(notice) for notice in reporter.notices],
        "quality": asdict(quality) if quality else None,
        "measured_against": plan.teacher.name if isinstance(plan, Course) else None,
        "stages": [asdict(stage) for stage in stages],
        "history": [asdict(point) for point in reporter.points],
        "seconds": reporter.seconds,
        "phase_seconds": reporter.phase_seconds,
        "peak_bytes": reporter.peak_bytes,
        "peak_device_bytes": reporter.peak_device_bytes,
    }
    write_json(folder / RECORD, published(record, inputs.left_out))
    (folder / RECIPE).write_text(plan.recipe.to_yaml(), encoding="utf-8")


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    if not path.is_file():
        raise CheckpointError(f"{folder} has no {RECORD}, so it is not the output of a run. Open it with wb.load.")
    content, either_way = read_json(path), "The weights open with wb.load either way."
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}. Upgrade Workbench. "
            + either_way
        )
    try:
        content = located(json.loads(path.read_bytes(), parse_int=_count))
        return _RECORD.validate_json(json.dumps(content | {"left_out": local_notes(content).left_out}), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        fault = str(error)
    raise CheckpointError(f"{path} is damaged ({fault}). Restore it, or delete it. {either_way}")


def _count(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"a whole number has over {_MOST_DIGITS} digits")
    return int(digits)


def _source(plan: Plan, folder: Path) -> SourceModel:
    source = plan.skeleton.checkpoint
    commit = source.folder.name if source.folder and source.folder.parent.name == "snapshots" else None
    is_changed = source.model is not None and not is_its_folder(source.model, source)
    return SourceModel(
        source.name, plan.source_bytes, _earlier(folder), commit, weights_fingerprint(source), is_changed
    )


def _original(plan: Plan, source: SourceModel) -> Original | None:
    """The last model on the way here that was not compressed; None if that is this one, or is in no files."""
    is_compressed = any(layer.prunings or layer.quantization for layer in plan.steps.active) or plan.steps.cache
    own = Original(source.name, plan.options.revision) if is_compressed and not source.is_changed else None
    return original_of(plan.skeleton.checkpoint) or own


def _earlier(folder: Path) -> list[str]:
    """The recipes that made the source, first to last, from the side files that were copied from it."""
    try:
        before = read_record(folder).source.recipes
    except CheckpointError:
        before = []
    path = folder / RECIPE
    return [*before, path.read_text(encoding="utf-8", errors="replace")] if path.is_file() else before
