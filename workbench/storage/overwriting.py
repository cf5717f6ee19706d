"""Deciding whether an existing folder may be replaced by a new output, and which of its files must be kept."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import CheckpointError, some
from workbench.storage.manifest import all_files, hashes_of, read_manifest, unchanged_files
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    GENERATION_CONFIG,
    RECIPE,
    Files,
    is_processor_file,
    is_tokenizer_file,
    is_usual_side_file,
    tokenizer_fingerprint,
)

_LEFT_BY_TOOLS = frozenset({".ipynb_checkpoints", ".DS_Store", "__pycache__", ".gitattributes"})
_MODEL_CODE = ("modeling_", "configuration_", "tokenization_", "processing_", "image_processing_")


@dataclass(frozen=True)
class Replacement:
    """What is about to be written."""

    overwrite: bool
    sources: Sequence[Path]
    """The folders that it is made from."""
    ancestors: Collection[str]
    """The hashes of the weights that those were made from."""
    side_files: Files
    """Every file but the weights and config.json. One whose content is not known yet is empty."""


def check_output(output: Path, new: Replacement) -> list[str]:
    """Raise unless `output` may be replaced without loss. Returns the user's files, which the new folder must keep."""
    if not output.exists():
        return []
    _check_place(output, new)
    names, manifest = list(all_files(output)), read_manifest(output)
    if not new.overwrite and (written := [name for name in names if name in manifest.files]):
        raise CheckpointError(
            f"{output} already exists and holds {some(written)}. "
            "Pass overwrite=True (--overwrite) to replace it, or choose another folder."
        )
    ours = unchanged_files(output, names)
    theirs = [name for name in names if name not in ours]
    rivals: Files = {name: output / name for name in theirs if name in new.side_files and (output / name).is_file()}
    # A file that we would write with the very same content is no loss.
    present, coming = hashes_of(rivals), hashes_of({name: new.side_files[name] for name in rivals})
    theirs = [name for name in theirs if name not in rivals or present[name] != coming[name]]
    in_the_way = _in_the_way(output, [name for name in theirs if _LEFT_BY_TOOLS.isdisjoint(name.split("/"))], new)
    if in_the_way:
        raise CheckpointError(
            f"{output} holds files that Workbench cannot show to be its own and unchanged ({some(in_the_way)}), so it "
            "is never replaced, even with overwrite=True. Move them away or delete them, or choose another folder."
        )
    return theirs


def _check_place(output: Path, new: Replacement) -> None:
    if not output.is_dir():
        raise CheckpointError(f"{output} is a file. Choose another name for the output folder.")
    if any(_holds(output, source) for source in new.sources):
        raise CheckpointError(f"{output} holds the source model, which is never replaced. Choose another folder.")
    if read_manifest(output).weights in new.ancestors:
        raise CheckpointError(
            f"{output} holds a model that this one was made from, which is never replaced. Choose another folder."
        )
    if os.path.ismount(output) or output.samefile(os.curdir):
        what = "a mount point" if os.path.ismount(output) else "the current folder"
        raise CheckpointError(f"{output} is {what}, so it cannot be replaced whole. Name a new folder inside it.")


def _holds(output: Path, source: Path) -> bool:
    """Return whether the source lies in the output, or has links to files that do."""
    places = [path.resolve() for path in (source, *source.glob("*")) if path.is_file() or path == source]
    return any(folder.exists() and folder.samefile(output) for place in places for folder in (place, *place.parents))


def _in_the_way(output: Path, theirs: list[str], new: Replacement) -> list[str]:
    """Return the user's files that cannot stay, because ours would replace them or a loader would prefer them."""
    tokenizer: Files = {name: output / name for name in theirs if is_tokenizer_file(name)}
    if tokenizer and any(map(is_tokenizer_file, new.side_files)):
        own = tokenizer_fingerprint(new.side_files)
        if own is None or own != tokenizer_fingerprint(new.side_files | tokenizer):
            return sorted(tokenizer)
    others = (name for name in theirs if name not in tokenizer)
    return [name for name in others if name in new.side_files or not _may_stay(name, new.side_files)]


def _may_stay(name: str, ours: Files) -> bool:
    """Return whether the file belongs beside a model, and changes nothing of how ours loads."""
    if name == GENERATION_CONFIG or name.startswith("custom_generate/"):
        return False
    if is_processor_file(name):
        return not any(map(is_processor_file, ours))
    is_code = name.startswith(_MODEL_CODE) and name.endswith(".py")
    return is_usual_side_file(name) or name in (CARD, BASE_CARD, RECIPE) or is_code
