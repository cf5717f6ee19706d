"""One safetensors file: a length, a JSON header, and the tensors' bytes with nothing between them."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.errors import CheckpointError, some
from workbench.storage.lazy import Spec, Tensors, in_file

DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_METADATA = '"__metadata__":{"format":"pt"}'
_MAX_HEADER_BYTES = 100_000_000
EMPTY_BYTES = 8 + len(_METADATA) + 2 + 7
"""The most that a file takes besides its tensors and their entries: length, metadata, braces and padding."""


def read(path: Path) -> Tensors:
    """Return the file's tensors in the order of their bytes. Raises ValueError with what is wrong if it is damaged."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError("does not start with a safetensors header")
        if 8 + length > size:
            raise ValueError("is truncated inside its header")
        entries = _parse(file.read(length))
    tensors, end = {}, 0
    for start, stop, name, spec in sorted(entries, key=lambda entry: entry[:2]):
        if stop - start != spec.nbytes:
            raise ValueError(f"gives {name} {stop - start:,} bytes where its shape needs {spec.nbytes:,}")
        if start != end:
            raise ValueError(f"has {'an overlap' if start < end else 'a gap'} before {name}")
        tensors[name], end = in_file(path, 8 + length + start, spec), stop
    if size != (needed := 8 + length + end):
        raise ValueError(f"is {'truncated' if size < needed else 'too long'}: {size:,} bytes instead of {needed:,}")
    return tensors


def spec_of(name: str, dtype: str, shape: list[int]) -> Spec:
    if dtype not in DTYPES:
        raise CheckpointError(f"{name} has the dtype {dtype}, which cannot be read. Use the model's 16-bit release.")
    return Spec(tuple(shape), DTYPES[dtype])


def entry_bytes(name: str, spec: Spec, max_shard_size: int) -> int:
    """Return the most that a tensor adds to the header of a file within the limit."""
    return len(_entry(name, spec, max_shard_size, max_shard_size)) + 1


def layout(specs: Mapping[str, Spec]) -> tuple[bytes, dict[str, int]]:
    """Return a file's header, and where each tensor starts. Wide dtypes come first, which aligns all of them."""
    entries, starts, end = [_METADATA], {}, 0
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        entries.append(_entry(name, spec, end, end + spec.nbytes))
        starts[name], end = end, end + spec.nbytes
    text = ("{" + ",".join(entries) + "}").encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def create(path: Path, specs: Mapping[str, Spec]) -> dict[str, int]:
    """Write the header, and return where each tensor's bytes go."""
    header, offsets = layout(specs)
    path.write_bytes(header)
    return offsets


def _entry(name: str, spec: Spec, start: int, stop: int) -> str:
    if spec.dtype not in _DTYPE_NAMES:
        raise CheckpointError(f"safetensors cannot hold {name}, of {spec.dtype}. Pass safe_serialization=False.")
    entry = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": (start, stop)}
    return json.dumps({name: entry}, separators=(",", ":"))[1:-1]


def _parse(text: bytes) -> list[tuple[int, int, str, Spec]]:
    try:
        header = json.loads(text, object_pairs_hook=_without_doubles)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError("has a header that is not a JSON object")
    header.pop("__metadata__", None)
    return [_parse_entry(name, entry) for name, entry in header.items()]


def _parse_entry(name: str, entry: Any) -> tuple[int, int, str, Spec]:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} if all(
            type(number) is int and number >= 0 for number in (*shape, start, stop)
        ):
            return start, stop, name, spec_of(name, dtype, shape)
    raise ValueError(f"has a malformed header entry for {name}")


def _without_doubles(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    by_name = dict(pairs)
    if len(by_name) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        raise ValueError(f"lists {some(name for name in counts if counts[name] > 1)} twice")
    return by_name
