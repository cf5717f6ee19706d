"""What a run leaves beside the weights: its recipe and its record."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from workbench.checkpoint.names import RUN_FILES
from workbench.checkpoint.side_files import read_json, write_json
from workbench.engine.planning.plan import Plan
from workbench.engine.planning.teacher import original_of
from workbench.engine.running.fingerprint import library_versions
from workbench.engine.running.reporter import Reporter
from workbench.errors import CheckpointError
from workbench.quality.evaluate import Quality

FORMAT_VERSION = 1
RECORD, RECIPE = RUN_FILES


@dataclass(frozen=True)
class StageResult:
    """One leg of a recipe that trains."""

    name: str
    description: str
    seconds: float
    quality: Quality | None


def write_record(
    folder: Path, plan: Plan, reporter: Reporter, quality: Quality | None, stages: Sequence[StageResult] = ()
) -> None:
    """Replaces the source's own record, whose recipes are kept in the new one."""
    record = {
        "format_version": FORMAT_VERSION,
        "versions": library_versions(),
        "source": {"name": plan.skeleton.checkpoint.name, "bytes": plan.source_bytes, "recipes": _earlier(folder)},
        "original": _original(plan),
        "device": plan.device,
        "ranks": plan.options.ranks,
        "plan": {"output_bytes": plan.output_bytes, "peak_bytes": plan.peak_bytes, "layers": plan.layer_records()},
        "data": asdict(plan.data) if plan.data else None,
        "layers": [asdict(layer) for layer in reporter.layers],
        "notices": [asdict(notice) for notice in reporter.notices],
        "quality": asdict(quality) if quality else None,
        "stages": [asdict(stage) for stage in stages],
        "history": [asdict(point) for point in reporter.points],
        "seconds": reporter.seconds,
        "phase_seconds": reporter.phase_seconds,
        "peak_bytes": reporter.peak_bytes,
        "peak_device_bytes": reporter.peak_device_bytes,
    }
    write_json(folder / RECORD, record)
    (folder / RECIPE).write_text(plan.recipe.to_yaml(), encoding="utf-8")


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise CheckpointError(f"{folder} has no {RECORD}, so it is not the output of a run. Open it with wb.load.")
    record = read_json(folder / RECORD)
    if record.get("format_version") != FORMAT_VERSION:
        raise CheckpointError(
            f"{folder / RECORD} has format version {record.get('format_version')}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade Workbench. The weights open with wb.load either way."
        )
    return record


def _original(plan: Plan) -> dict[str, Any] | None:
    """The last model on the way here that was not compressed; None if that is this one."""
    source = plan.skeleton.checkpoint
    is_compressed = any(layer.prunings or layer.quantization for layer in plan.steps.active) or plan.steps.cache
    return original_of(source) or ({"name": source.name, "revision": plan.options.revision} if is_compressed else None)


def _earlier(folder: Path) -> list[str]:
    """The recipes that made the source, first to last, from the side files that were copied from it."""
    try:
        before = read_record(folder)["source"]["recipes"]
    except (CheckpointError, KeyError, TypeError):
        before = []
    path = folder / RECIPE
    return [*before, path.read_text(encoding="utf-8", errors="replace")] if path.is_file() else before
