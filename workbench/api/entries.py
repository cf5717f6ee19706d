"""What is known of each checkpoint that is compared, read from its folder."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.api.record import Record, read_record
from workbench.api.result import Result
from workbench.engine.outputs import Original
from workbench.errors import CheckpointError, WorkbenchError
from workbench.formats.writing import plain_bytes
from workbench.models.adapters.opening import open_source
from workbench.planning.model_info import inspect
from workbench.quality.figures import Quality
from workbench.recipe.recipe import Recipe
from workbench.storage.runs import RUNS, kept_runs, name_of, others, used_bytes
from workbench.storage.shards import weight_bytes
from workbench.storage.side_files import RECIPE, RECORD
from workbench.storage.source import Checkpoint, as_path


@dataclass(frozen=True)
class Entry:
    """What is known about one checkpoint. Without a run record, that is only its size and its formats."""

    folder: Path
    name: str
    bytes: int
    disk_bytes: int
    description: str
    recipe_text: str
    original: Original | None
    original_bytes: int | None = None
    quality: Quality | None = None
    """It was measured against `original`."""
    seconds: float | None = None
    peak_bytes: int | None = None
    layers: dict[str, str] = field(default_factory=dict)
    """The method and the scheme of each layer."""


def read_entry(run: Any, root: Path = RUNS) -> Entry:
    """Reads the entry of a Result, a folder or a Hub id."""
    if not isinstance(run, Result | str | os.PathLike):
        raise WorkbenchError(f"Only results and folders can be compared, not a {type(run).__name__}. Save it first.")
    checkpoint = open_source(run.folder if isinstance(run, Result) else run)
    folder = checkpoint.folders[0]
    name, disk_size, recipe_text = name_of(folder, root), used_bytes(folder), _recipe_text(folder)
    if checkpoint.merge:
        return Entry(folder, name, plain_bytes(checkpoint), disk_size, "a merged adapter", "", original=None)
    size = weight_bytes(folder)
    if not (folder / RECORD).is_file():
        description = "; ".join(inspect(folder).compression) or "not quantized"
        return Entry(folder, name, size, disk_size, description, recipe_text, original=None)

    result, record = Result(folder), read_record(folder)
    # The original is the first model of a chain of runs, so it may not be this run's source.
    source = None if record.source.is_changed else record.source.name
    original = record.original or (Original(source) if source else None)
    has_own_quality = not original or original.name == (record.measured_against or source)
    return Entry(
        folder,
        name,
        size,
        disk_size,
        _description(record),
        recipe_text,
        original=original and Original.named(original.name, original.revision, original.base_model),
        original_bytes=result.source_bytes if original and original.name == source else None,
        quality=result.quality if has_own_quality else None,
        seconds=result.seconds,
        peak_bytes=result.peak_bytes,
        layers={layer.name: ", ".join(filter(None, (layer.method, layer.scheme))) for layer in record.layers},
    )


def kept_entries(root: Path = RUNS) -> tuple[list[Entry], list[str]]:
    """Returns the entries of ./workbench-runs, and a sentence for each run there that cannot be read."""
    entries, problems = [], []
    for folder, base in {**dict.fromkeys(map(str, kept_runs(root)), ""), **others(root)}.items():
        try:
            entry = replace(read_entry(as_path(folder), root), folder=Path(folder))  # As listed, not as resolved.
            entries.append(entry if entry.original or not base else against(entry, Original.named(base)))
        except WorkbenchError as error:
            problems.append(f"{folder} is left out: {error}")
    return entries, problems


def against(entry: Entry, original: Original) -> Entry:
    """Returns the entry with this original, and without any figures that it had against another."""
    if not entry.original or entry.original.identity != original.identity:
        entry = replace(entry, original=original, original_bytes=None, quality=None)
    # A checkpoint unpacks to the size of its original.
    return replace(entry, original_bytes=entry.original_bytes or plain_bytes(open_source(entry.folder)))


def _description(record: Record) -> str:
    """Names the commonest method, the sparsity and the schemes."""
    layers = record.layers
    methods = Counter(layer.method for layer in layers).most_common(1)
    schemes = list(dict.fromkeys(layer.scheme for layer in layers if layer.scheme))
    if len(schemes) > 2:
        low, *_, high = sorted(layer.bits for layer in layers if layer.scheme)
        bits = f"{low} to {high}" if high > low else low
        schemes = [f"{len(schemes)} schemes of {bits} bits"]
    zeros = {layer.pattern or f"{layer.sparsity:.0%} zeros" for layer in record.plan.layers if layer.sparsity}
    cuts = [cut.description.partition(", ")[0] for cut in record.cuts]
    return ", ".join([*cuts, *(method for method, _ in methods), *(zeros if len(zeros) == 1 else ()), *schemes])


def _recipe_text(folder: Path) -> str:
    """Returns the recipe in our own spelling if it parses, so that recipes differ only where their meanings do."""
    with suppress(WorkbenchError):
        return Recipe.load(folder / RECIPE).to_yaml()
    with suppress(OSError):
        return (folder / RECIPE).read_text(encoding="utf-8", errors="replace")
    return ""


def open_original(original: Original, trust_remote_code: bool) -> Checkpoint:
    try:
        return open_source(original.source, revision=original.revision, trust_remote_code=trust_remote_code)
    except WorkbenchError as error:
        raise CheckpointError(f"The original cannot be opened: {error} Name it with base=.") from error
