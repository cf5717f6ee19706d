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
from workbench.storage.lazy import Tensors
from workbench.storage.shards import weight_files
from workbench.storage.source import Checkpoint
from workbench.storage.writer import flattened


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "workbench"
    return Path(os.path.expanduser(os.environ.get("WORKBENCH_CACHE") or usual))  # noqa: PTH111 (It never raises.)


def recall(name: str) -> Any:
    """None if it is not there or cannot be read. The caller checks its shape."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads((cache_folder() / f"{name}.json").read_bytes())
    return None


def remember(name: str, value: Any) -> None:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (draft := folder / f".{secrets.token_hex(4)}").write_text(json.dumps(value), encoding="utf-8")
        draft.replace(folder / f"{name}.json")
    except OSError as error:
        message = f"The result is not cached in {folder} ({error.strerror}). Set WORKBENCH_CACHE to another folder."
        warnings.warn(message, WorkbenchWarning, stacklevel=2)


_LIBRARIES = ("torch", "transformers", "compressed-tensors")


def library_versions() -> dict[str, str]:
    return {"workbench": workbench.__version__, **{name: version(name) for name in _LIBRARIES}}


def weights_identity(checkpoint: Checkpoint, in_files: bool) -> object:
    return (
        _files(checkpoint.folder)
        if in_files and checkpoint.folder
        else digest_of_values(checkpoint.tensors, whole=True)
    )


def _files(folder: Path) -> list[object]:
    """Hashing them would read them twice. No write, copy or rename leaves all of these as they were."""
    found: list[object] = []
    for path in (folder / name for name in weight_files(folder)):
        real, status = path.resolve(), path.stat()
        is_named_by_hash = path.is_symlink() and real.parent.name == "blobs"
        changes = [] if is_named_by_hash else [status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
        found.append([real.name, status.st_size, *changes])
    return found


def digest_of_values(tensors: Tensors, whole: bool) -> str:
    """Without `whole`, of each tensor's first row."""
    found = hashlib.sha256()
    for name, tensor in tensors.items():
        found.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        for rows in () if not tensor.nbytes else tensor.slices() if whole else [tensor.rows(0, 1)]:
            found.update(flattened(rows).view(torch.uint8).numpy().data)
    return found.hexdigest()


def weights_fingerprint(checkpoint: Checkpoint) -> str:
    """Of each tensor's name, shape and first row. Unlike `weights_identity`, it is the same for any copy."""
    return digest_of_values(dict(sorted(checkpoint.tensors.items())), whole=False)[:20]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]
