"""Short names for weights and settings, under which work is cached and resumed."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import torch

import workbench
from workbench.checkpoint.lazy import Tensors
from workbench.checkpoint.shards import weight_files
from workbench.checkpoint.source import Checkpoint
from workbench.checkpoint.writer import flattened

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
