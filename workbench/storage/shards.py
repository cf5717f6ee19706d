"""Reading the weight files of a folder, and checking them against their index."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from workbench.errors import CheckpointError, some
from workbench.storage import pickle_file, safetensors_file
from workbench.storage.lazy import Tensors
from workbench.storage.side_files import (
    ENTRY_POINTS,
    GGUF_FILE,
    INDEX,
    PICKLE,
    SAFETENSORS,
    gguf_parts,
    is_gguf,
    is_shard_or_index,
    read_json,
)

_AGAIN = "Download, copy or save the checkpoint again."
_BESIDE_A_GGUF = re.compile(r"mmproj|(^|[/.])imatrix[._]", re.IGNORECASE)
"""A vision tower and an importance matrix are GGUF files too."""


def entry_point(names: Iterable[str], where: object) -> str:
    """Return the file through which a checkpoint's weights are opened: its only shard, or its index."""
    names = set(names)
    for name in ENTRY_POINTS:
        if name in names:
            return name
    models = (name for name in names if is_gguf(name) and not _BESIDE_A_GGUF.search(name))
    if files := sorted({gguf_parts(Path(name))[0].as_posix() for name in models}):
        if len(files) > 1 and GGUF_FILE not in files:
            raise CheckpointError(
                f"{where} holds several GGUF files: {some(files, 8)}. Name one, as in {where}/{files[0]}."
            )
        return GGUF_FILE if GGUF_FILE in files else files[0]
    if any(is_shard_or_index(name) for name in names):
        raise CheckpointError(f"{where} has shards but not their index ({SAFETENSORS}{INDEX}). {_AGAIN}")
    raise CheckpointError(
        f"{where} has no weights: no {SAFETENSORS}, {PICKLE} or index of shards. "
        "Pass a folder that `save_pretrained` wrote."
    )


def weight_files(folder: Path) -> list[str]:
    """Return the entry point, followed by its shards if it is an index. For a GGUF file, these are whole paths."""
    if folder.is_file():
        return [str(part.absolute()) for part in gguf_parts(folder)]
    entry = entry_point((path.name for path in folder.iterdir()), folder)
    if is_gguf(entry):
        return [part.name for part in gguf_parts(Path(entry))]
    return [entry, *sorted(set(read_index(folder / entry).values()))] if entry.endswith(INDEX) else [entry]


def weight_bytes(folder: Path) -> int:
    """Return the size of the shards, with their headers."""
    try:
        return sum((folder / name).stat().st_size for name in weight_files(folder) if not name.endswith(INDEX))
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}. {_AGAIN}") from None


def read_index(path: Path) -> dict[str, str]:
    """Return the name of each tensor's shard."""
    shard_of = read_json(path).get("weight_map")
    if not shard_of or not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
        raise CheckpointError(f"{path} has no weight_map from tensors to shards. {_AGAIN}")
    for name in set(shard_of.values()):
        if name in ("", "..") or not name.isprintable() or PureWindowsPath(name).name != name:
            raise CheckpointError(f"{path} names the shard {name!r}, which is not a file in its folder. {_AGAIN}")
    return shard_of


def read_weights(folder: Path) -> Tensors:
    entry, *shards = weight_files(folder)
    if not shards:
        return read_shard(folder / entry)
    tensors: Tensors = {}
    stored_in: dict[str, str] = {}
    for shard in shards:
        for name, tensor in read_shard(folder / shard).items():
            if name in tensors:
                raise CheckpointError(f"{name} is stored twice in {folder}: in {stored_in[name]} and {shard}. {_AGAIN}")
            tensors[name], stored_in[name] = tensor, shard
    listed_in = read_index(folder / entry)
    if missing := [f"{name} ({shard})" for name, shard in listed_in.items() if stored_in.get(name) != shard]:
        raise CheckpointError(f"{folder / entry} lists tensors that their shards lack: {some(missing)}. {_AGAIN}")
    if unlisted := [name for name in stored_in if name not in listed_in]:
        raise CheckpointError(f"{folder / entry} leaves out tensors that the shards hold: {some(unlisted)}. {_AGAIN}")
    return tensors


def read_shard(path: Path) -> Tensors:
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        return (safetensors_file if path.suffix == ".safetensors" else pickle_file).read(path)
    except FileNotFoundError:
        raise CheckpointError(f"The shard {path} is missing. {_AGAIN}") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from None
    except ValueError as error:
        raise CheckpointError(f"{path} {error}. {_AGAIN}") from None
