"""Bringing the checkpoints of one original to figures that can be compared: those of one text."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from workbench.checkpoint.source import open_checkpoint
from workbench.engine.cache import recall, remember
from workbench.engine.comparing.entries import Entry, are_alike
from workbench.engine.identity import digest, library_versions, weights_identity
from workbench.engine.original import Original
from workbench.errors import CheckpointError, WorkbenchError
from workbench.quality.evaluate import Quality, evaluate

PLACING = ("device", "trust_remote_code")
"""The keywords that do not change the text."""


def on_one_text(
    entries: Sequence[Entry], keywords: Mapping[str, Any], on_measure: Callable[[Entry], None] | None
) -> list[Entry]:
    """Recorded figures stand if they agree in their text. Without `on_measure`, nothing new is measured."""
    is_usual_text = all(key in PLACING for key in keywords)
    first = entries[0].quality
    if is_usual_text and first and all(x.quality and are_alike(x.quality, first) for x in entries):
        return list(entries)
    found: dict[Path, Quality | None] = {}
    for entry in sorted(entries, key=lambda entry: entry.quality is not None):
        reference = next(filter(None, found.values()), None)
        if reference and entry.quality and are_alike(entry.quality, reference):
            found[entry.folder] = entry.quality
        elif entry.original:
            found[entry.folder] = _measured(entry, entry.original, keywords, is_usual_text, on_measure)
    return [replace(entry, quality=found.get(entry.folder) or entry.quality) for entry in entries]


def _measured(
    entry: Entry,
    original: Original,
    keywords: Mapping[str, Any],
    is_cached: bool,
    on_measure: Callable[[Entry], None] | None,
) -> Quality | None:
    folders: list[Path | str] = [entry.folder, *([original.name] if original.is_folder else [])]
    files = [(weights_identity(found, True), found.config) for found in map(open_checkpoint, folders)]
    name = f"quality-{digest([files, asdict(original), library_versions()])}"
    with suppress(ValidationError):
        return TypeAdapter(Quality).validate_python(recall(name) if is_cached else None)
    if on_measure is None:
        return None
    on_measure(entry)
    quality = evaluate(entry.folder, files_of(original), **keywords)
    if is_cached:
        remember(name, asdict(quality))
    return quality


def files_of(original: Original) -> Path:
    try:
        folder = open_checkpoint(original.name, revision=original.revision).folder
    except WorkbenchError as error:
        raise CheckpointError(f"The original cannot be opened: {error} Name it with base=.") from error
    assert folder
    return folder
