"""The hashes of the files that Workbench wrote into a folder, and of the checkpoints that the folder was made from.

A run keeps them in its record. Any other output keeps them in a hidden file, where the hashes of the weights are made
from CRCs, since SHA-256 would take as long as writing them.
"""

import hashlib
import json
import os
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.storage.side_files import (
    MANIFEST,
    RECORD,
    Files,
    content_of,
    is_shard_or_index,
    read_json,
    write_json,
)

_THREADS, _PIECE, _READ = 8, 32 << 20, 1 << 20
_CHECKSUM = "checksum"
MANIFEST_KEYS = ("files", _CHECKSUM)
"""The keys of a record that stop being true when it is copied beside other files."""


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


def _manifest_file(folder: Path) -> str:
    """Return the name of the file that holds the folder's manifest, or that will hold it."""
    return MANIFEST if (folder / MANIFEST).exists() or not (folder / RECORD).exists() else RECORD


def read_manifest(folder: Path) -> Manifest:
    return parse_manifest(folder / _manifest_file(folder))


def parse_manifest(file: bytes | Path) -> Manifest:
    try:
        content = json.loads(content_of(file))
        stated = content.pop(_CHECKSUM, None)
        files = {name: str(value) for name, value in content.get("files", {}).items()}
        return Manifest(files, frozenset(map(str, content.get("ancestors", ()))), stated == _checksum(content))
    except (OSError, ValueError, RecursionError, TypeError, AttributeError):
        return Manifest()


def write_manifest(folder: Path, ancestors: Collection[str]) -> None:
    """Hash the folder's files. Call it last, when every other file is finished."""
    name = _manifest_file(folder)
    files = [other for other in all_files(folder) if other != name]
    record = read_json(folder / name) if name == RECORD else {}
    write_json(folder / name, with_manifest(record, _hashes_in(folder, files), ancestors))


def with_manifest(record: Mapping[str, Any], hashes: dict[str, str], ancestors: Collection[str]) -> dict[str, Any]:
    content = {key: value for key, value in record.items() if key not in MANIFEST_KEYS}
    content |= {"ancestors": sorted(set(ancestors) - {Manifest(hashes).weights}), "files": hashes}
    return content | {_CHECKSUM: _checksum(content)}


def unchanged_files(folder: Path, names: Iterable[str]) -> set[str]:
    """Return those of `names` that Workbench wrote and that nobody has changed since."""
    manifest, own = read_manifest(folder), _manifest_file(folder)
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

    names = sorted(files)
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(sha256, names), strict=True))


def all_files(folder: Path, inside: str = "") -> Iterator[str]:
    """Yield the names of the files at any depth, hidden or not. A link counts as a file, whatever it leads to."""
    for path in sorted((folder / inside).iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from all_files(folder, f"{inside}{path.name}/")
        else:
            yield inside + path.name


def _hashes_in(folder: Path, names: Collection[str]) -> dict[str, str]:
    is_run = _manifest_file(folder) == RECORD
    quick = {name: _quick_hash(folder / name) for name in names if not is_run and is_shard_or_index(name)}
    return hashes_of({name: folder / name for name in names if name not in quick}) | quick


def _quick_hash(file: Path) -> str:
    """Return a hash of the CRC-32 of each piece. Threads can share the pieces, but not one SHA-256."""

    def crc(start: int) -> int:
        with file.open("rb") as stream:
            stream.seek(start)
            value = 0
            for _ in range(_PIECE // _READ):
                value = zlib.crc32(stream.read(_READ), value)
            if sys.platform == "linux":  # Reusing pages is twice as quick as filling the page cache with new ones.
                os.posix_fadvise(stream.fileno(), start, _PIECE, os.POSIX_FADV_DONTNEED)
        return value

    size = file.stat().st_size
    with ThreadPoolExecutor(_THREADS) as pool:
        return _checksum([size, *pool.map(crc, range(0, size, _PIECE))])


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
