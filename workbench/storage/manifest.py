"""The hashes of the files that Workbench wrote into a folder, which decide what may be overwritten."""

import hashlib
import json
import os
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from workbench.errors import CheckpointError, some
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    GENERATION_CONFIG,
    MANIFEST,
    RECIPE,
    RECORD,
    Files,
    content_of,
    is_processor_file,
    is_shard_or_index,
    is_tokenizer_file,
    is_usual_side_file,
    read_json,
    tokenizer_fingerprint,
    write_json,
)

# The hash of each file that Workbench wrote into a folder, and of the checkpoints that the folder was made from.
#
# A run keeps them in its record. Any other output keeps them in a hidden file, where the weights' hashes are made from
# CRCs, since SHA-256 would take as long as writing them.


_THREADS, _PIECE, _READ = 8, 32 << 20, 1 << 20
_CHECKSUM = "checksum"
MANIFEST_KEYS = ("files", _CHECKSUM)
"""Those that stop being true when the record is copied beside other files."""


@dataclass(frozen=True)
class Manifest:
    """The defaults are those of a folder that has none."""

    files: dict[str, str] = field(default_factory=dict)
    """The hash of each, by name."""
    ancestors: frozenset[str] = frozenset()
    """The `weights` of every output of ours that went into this one, however many steps ago."""
    is_unchanged: bool = False
    """Whether the file that holds the manifest is itself as it was written."""

    @property
    def weights(self) -> str | None:
        """One hash for all the weight files."""
        hashes = sorted(value for name, value in self.files.items() if is_shard_or_index(name))
        return _checksum(hashes) if hashes else None


def manifest_file(folder: Path) -> str:
    return MANIFEST if (folder / MANIFEST).exists() or not (folder / RECORD).exists() else RECORD


def read_manifest(folder: Path) -> Manifest:
    return parse_manifest(folder / manifest_file(folder))


def parse_manifest(file: bytes | Path) -> Manifest:
    try:
        content = json.loads(content_of(file))
        stated = content.pop(_CHECKSUM, None)
        files = {name: str(value) for name, value in content.get("files", {}).items()}
        return Manifest(files, frozenset(map(str, content.get("ancestors", ()))), stated == _checksum(content))
    except (OSError, ValueError, RecursionError, TypeError, AttributeError):
        return Manifest()


def write_manifest(folder: Path, ancestors: Collection[str]) -> None:
    """Call it last, when every other file is finished."""
    name = manifest_file(folder)
    files = [other for other in all_files(folder) if other != name]
    record = read_json(folder / name) if name == RECORD else {}
    write_json(folder / name, with_manifest(record, _hashes_in(folder, files), ancestors))


def with_manifest(record: Mapping[str, Any], hashes: dict[str, str], ancestors: Collection[str]) -> dict[str, Any]:
    content = {key: value for key, value in record.items() if key not in MANIFEST_KEYS}
    content |= {"ancestors": sorted(set(ancestors) - {Manifest(hashes).weights}), "files": hashes}
    return content | {_CHECKSUM: _checksum(content)}


def unchanged_files(folder: Path, names: Iterable[str]) -> set[str]:
    """Those of `names` that Workbench wrote and that nobody has changed since."""
    manifest, own = read_manifest(folder), manifest_file(folder)
    present = [name for name in names if (folder / name).is_file() and not (folder / name).is_symlink()]
    hashes = _hashes_in(folder, [name for name in present if name in manifest.files])
    unchanged = {name for name, value in hashes.items() if value == manifest.files[name]}
    return unchanged | ({own} if manifest.is_unchanged and own in present else set())


def hashes_of(files: Files) -> dict[str, str]:
    def sha256(name: str) -> str:
        if isinstance(file := files[name], bytes):
            return hashlib.sha256(file).hexdigest()
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names := sorted(files), pool.map(sha256, names), strict=True))


def all_files(folder: Path, inside: str = "") -> Iterator[str]:
    """At any depth, hidden or not. A link counts as a file, whatever it leads to."""
    for path in sorted((folder / inside).iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from all_files(folder, f"{inside}{path.name}/")
        else:
            yield inside + path.name


def _hashes_in(folder: Path, names: Collection[str]) -> dict[str, str]:
    is_run = manifest_file(folder) == RECORD
    quick = {name: _quick_hash(folder / name) for name in names if not is_run and is_shard_or_index(name)}
    return hashes_of({name: folder / name for name in names if name not in quick}) | quick


def _quick_hash(file: Path) -> str:
    """Of the CRC-32 of each piece. Threads share the pieces, as they cannot share one SHA-256."""

    def crc(start: int) -> int:
        with file.open("rb") as stream:
            stream.seek(start)
            found = reduce(lambda value, _: zlib.crc32(stream.read(_READ), value), range(_PIECE // _READ), 0)
            if sys.platform == "linux":  # Reusing pages is twice as quick as filling the page cache with new ones.
                os.posix_fadvise(stream.fileno(), start, _PIECE, os.POSIX_FADV_DONTNEED)
        return found

    size = file.stat().st_size
    with ThreadPoolExecutor(_THREADS) as pool:
        return _checksum([size, *pool.map(crc, range(0, size, _PIECE))])


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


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
    found, wanted = hashes_of(rivals), hashes_of({name: new.side_files[name] for name in rivals})
    theirs = [name for name in theirs if name not in rivals or found[name] != wanted[name]]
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
    """Links count: a source may be a folder of links to files in the output."""
    places = [path.resolve() for path in (source, *source.glob("*")) if path.is_file() or path == source]
    return any(folder.exists() and folder.samefile(output) for place in places for folder in (place, *place.parents))


def _in_the_way(output: Path, theirs: list[str], new: Replacement) -> list[str]:
    """Those of the user's files that cannot stay: ours would replace them, or a loader would read them over ours."""
    tokenizer: Files = {name: output / name for name in theirs if is_tokenizer_file(name)}
    if tokenizer and any(map(is_tokenizer_file, new.side_files)):
        own = tokenizer_fingerprint(new.side_files)
        if own is None or own != tokenizer_fingerprint(new.side_files | tokenizer):
            return sorted(tokenizer)
    others = (name for name in theirs if name not in tokenizer)
    return [name for name in others if name in new.side_files or not _may_stay(name, new.side_files)]


def _may_stay(name: str, ours: Files) -> bool:
    """Whether it belongs beside a model, and changes nothing of how ours loads."""
    if name == GENERATION_CONFIG or name.startswith("custom_generate/"):
        return False
    if is_processor_file(name):
        return not any(map(is_processor_file, ours))
    is_code = name.startswith(_MODEL_CODE) and name.endswith(".py")
    return is_usual_side_file(name) or name in (CARD, BASE_CARD, RECIPE) or is_code
