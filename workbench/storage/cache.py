"""Digests of weights and settings, and the small results that are cached under them. Any file may be deleted."""

import hashlib
import json
import os
import secrets
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import workbench
from workbench.errors import WorkbenchWarning
from workbench.storage.lazy import Tensors, flattened
from workbench.storage.shards import weight_files
from workbench.storage.source import Checkpoint

_LIBRARIES = ("torch", "transformers", "compressed-tensors")


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "workbench"
    return Path(os.path.expanduser(os.environ.get("WORKBENCH_CACHE") or usual))  # noqa: PTH111 (It never raises.)


def recall(name: str) -> Any:
    """Returns the cached JSON value, or None if it is missing or unreadable. The caller checks its shape."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads((cache_folder() / f"{name}.json").read_bytes())
    return None


def remember(name: str, value: Any) -> None:
    """Caches a JSON value atomically. If the cache cannot be written, that is only a warning."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{secrets.token_hex(4)}"
        draft.write_text(json.dumps(value), encoding="utf-8")
        draft.replace(folder / f"{name}.json")
    except OSError as error:
        message = f"The result is not cached in {folder} ({error.strerror}). Set WORKBENCH_CACHE to another folder."
        warnings.warn(message, WorkbenchWarning, stacklevel=2)


def library_versions() -> dict[str, str]:
    return {"workbench": workbench.__version__, **{name: version(name) for name in _LIBRARIES}}


def weights_identity(checkpoint: Checkpoint, in_files: bool) -> object:
    """Returns a value that changes whenever the weights do. `in_files` says that the folder still holds them."""
    if in_files and (merge := checkpoint.merge):
        return list(map(_file_identity, [*merge.adapter_files, *_weight_paths(merge.base_folder)]))
    if in_files and checkpoint.folder:
        return list(map(_file_identity, _weight_paths(checkpoint.folder)))
    return digest_of_values(checkpoint.tensors, whole=True)


def _weight_paths(folder: Path) -> list[Path]:
    return [folder / name for name in weight_files(folder)]


def _file_identity(path: Path) -> list[object]:
    """Hashing the file would read it twice. No write, copy or rename leaves all of these as they were."""
    real, status = path.resolve(), path.stat()
    is_named_by_hash = path.is_symlink() and real.parent.name == "blobs"  # As in the Hub's cache.
    changes = [] if is_named_by_hash else [status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    return [real.name, status.st_size, *changes]


def digest_of_values(tensors: Tensors, whole: bool) -> str:
    """Hashes each tensor's name, dtype, shape and values. Without `whole`, only its first row is read."""
    hasher = hashlib.sha256()
    for name, tensor in tensors.items():
        hasher.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        if tensor.nbytes:
            for rows in tensor.slices() if whole else [tensor.rows(0, 1)]:
                hasher.update(flattened(rows).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def weights_fingerprint(checkpoint: Checkpoint) -> str:
    """Returns a quick hash of the weights that, unlike `weights_identity`, is the same for any copy of them."""
    return digest_of_values(dict(sorted(checkpoint.tensors.items())), whole=False)[:20]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]
