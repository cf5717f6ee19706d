"""One pytorch_model.bin: a zip of a pickle and raw storages. Only `weights_only` unpickling ever touches it."""

import errno
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.errors import CheckpointError
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_file, in_memory

EMPTY_BYTES = 2048
"""An upper bound on what a file takes besides its tensors and their entries."""


def read(path: Path) -> Tensors:
    """Return the file's tensors, with one object for tied names. Raises ValueError if it is damaged."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    if not is_zip:
        # The format from before torch 1.6 does not say where its storages lie, so it is loaded whole.
        loaded = _load(path, "cpu")
        distinct = {_identity(tensor, tensor.data_ptr()): in_memory(tensor) for tensor in loaded.values()}
        return {name: distinct[_identity(tensor, tensor.data_ptr())] for name, tensor in loaded.items()}
    loaded = _load(path, "meta")
    distinct = {_identity(tensor, _offset(tensor)): _lazy(path, name, tensor) for name, tensor in loaded.items()}
    return {name: distinct[_identity(tensor, _offset(tensor))] for name, tensor in loaded.items()}


def entry_bytes(name: str, spec: Spec, max_shard_size: int) -> int:
    """Return more than a tensor adds besides its bytes: two zip headers, padding, and its part of the pickle."""
    return 480 + len(name.encode()) + 20 * len(spec.shape)


def create(path: Path, specs: Mapping[str, Spec]) -> dict[str, int]:
    """Write the file with holes for the tensors' bytes, and return where the holes are."""
    # These tensors are never touched, so they take address space and no memory.
    blanks = {name: torch.empty(spec.shape, dtype=spec.dtype, device="cpu") for name, spec in specs.items()}
    try:
        with torch.serialization.skip_data():
            torch.save(blanks, path)
    except RuntimeError as error:
        # torch drops the system's reason. Nothing else stops a write to a folder that was just made.
        raise OSError(errno.ENOSPC, "torch ran out of room", path.name) from error
    return {name: _offset(tensor) for name, tensor in _load(path, "meta").items()}


def _load(path: Path, device: str) -> dict[str, torch.Tensor]:
    try:
        content = torch.load(path, map_location=device, weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{path} holds Python objects besides tensors, and loading those could run code. "
                "Save the model's state_dict() alone, or use safetensors."
            ) from None
        raise ValueError("is truncated, or is not a PyTorch file") from None
    if not isinstance(content, Mapping) or not all(_is_entry(*entry) for entry in content.items()):
        raise CheckpointError(f"{path} is not a flat dict of tensors. Save the model's state_dict() in its place.")
    return dict(content)


def _is_entry(name: Any, tensor: Any) -> bool:
    return isinstance(name, str) and isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided


def _offset(tensor: Any) -> int:
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None and tensor.numel():
        raise ValueError("holds meta tensors, which have no values")
    return (start or 0) + tensor.storage_offset() * tensor.dtype.itemsize


def _identity(tensor: torch.Tensor, address: int) -> tuple[Any, ...]:
    return address, tensor.shape, tensor.stride(), tensor.dtype


def _lazy(path: Path, name: str, tensor: torch.Tensor) -> LazyTensor:
    spec, offset, strides = Spec(tuple(tensor.shape), tensor.dtype), _offset(tensor), tensor.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, strides, strict=True))
    if tensor.numel() and offset + extent * spec.dtype.itemsize > path.stat().st_size:
        raise ValueError(f"is truncated inside {name}")
    if tensor.is_contiguous():
        return in_file(path, offset, spec)
    storage = in_file(path, offset, Spec((extent,), spec.dtype))
    kept: dict[str, LazyTensor] = {}

    def rows(start: int, stop: int) -> torch.Tensor:
        """Any row may lie all over the storage, so that is kept from the first slice that is read until the last."""
        whole = kept.pop("whole", None) or in_memory(storage.read().as_strided(spec.shape, strides))
        if stop < spec.height:
            kept["whole"] = whole
        return whole.rows(start, stop).contiguous()

    return LazyTensor(spec.shape, spec.dtype, rows)
