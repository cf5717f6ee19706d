"""What is known of a checkpoint that is compared, from its folder alone."""

import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.checkpoint.names import RECIPE, RECORD
from workbench.checkpoint.shards import weight_bytes
from workbench.checkpoint.source import open_checkpoint
from workbench.engine.original import Original
from workbench.engine.planning.survey import inspect
from workbench.engine.record import Record, read_record
from workbench.engine.result import Result
from workbench.engine.runs import used_bytes
from workbench.errors import WorkbenchError
from workbench.quality.evaluate import Quality
from workbench.recipe.recipe import Recipe


@dataclass(frozen=True)
class Entry:
    folder: Path
    bytes: int
    disk_bytes: int
    description: str
    recipe_text: str
    original: Original | None
    original_bytes: int | None = None
    quality: Quality | None = None
    """Against `original`."""
    seconds: float | None = None
    peak_bytes: int | None = None
    layers: dict[str, str] = field(default_factory=dict)
    """What was done to each, where a run record says."""


def read_entry(run: Any) -> Entry:
    """Of a Result, a folder or a Hub id."""
    if not isinstance(run, Result | str | os.PathLike):
        raise WorkbenchError(f"Only results and folders can be compared, not a {type(run).__name__}. Save it first.")
    checkpoint = open_checkpoint(run.folder if isinstance(run, Result) else run)
    folder = checkpoint.folder
    assert folder
    known = folder, weight_bytes(folder), used_bytes(folder)
    if not (folder / RECORD).is_file():
        description = "; ".join(inspect(folder).compression) or "not quantized"
        return Entry(*known, description, _recipe_text(folder), None)

    result, record = Result(folder), read_record(folder)
    source = None if record.source.is_changed else record.source.name
    found = record.original or (Original(source) if source else None)
    layers = {layer.name: ", ".join(filter(None, (layer.method, layer.scheme))) for layer in record.layers}
    return Entry(
        *known,
        description=_description(record),
        recipe_text=_recipe_text(folder),
        original=found and Original.named(found.name, found.revision),
        original_bytes=result.source_bytes if found and found.name == source else None,
        quality=result.quality if not found or found.name == (record.measured_against or source) else None,
        seconds=result.seconds,
        peak_bytes=result.peak_bytes,
        layers=layers,
    )


def are_alike(first: Quality, second: Quality) -> bool:
    """Whether both were measured on the same text. The original's perplexity tells texts apart that share a name."""
    is_same_size = (first.text, first.tokens) == (second.text, second.tokens)
    return is_same_size and math.isclose(first.base_perplexity, second.base_perplexity, rel_tol=2e-3)


def _description(record: Record) -> str:
    layers = record.layers
    methods = Counter(layer.method for layer in layers).most_common(1)
    schemes = list(dict.fromkeys(layer.scheme for layer in layers if layer.scheme))
    if len(schemes) > 2:
        low, *_, high = sorted(layer.bits for layer in layers if layer.scheme)
        schemes = [f"{len(schemes)} schemes of {low} " + f"to {high} " * (high > low) + "bits"]
    zeros = {x.pattern or f"{x.sparsity:.0%} zeros" for x in record.plan.layers if x.sparsity}
    return ", ".join([*(method for method, _ in methods), *(zeros if len(zeros) == 1 else ()), *schemes])


def _recipe_text(folder: Path) -> str:
    """In our own spelling if it can be read, so that recipes differ only where their meanings do."""
    with suppress(WorkbenchError):
        return Recipe.load(folder / RECIPE).to_yaml()
    with suppress(OSError):
        return (folder / RECIPE).read_text(encoding="utf-8", errors="replace")
    return ""
