"""Reading and writing the container: metadata, and tensors whose rows are numbers or blocks of bytes."""

import math
import mmap
import re
import struct
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from workbench.errors import CheckpointError
from workbench.storage.lazy import LazyTensor, Spec, flattened, in_file
from workbench.storage.side_files import gguf_parts
from workbench.storage.values import require_finite

Metadata = dict[str, Any]
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ARCHITECTURE = "general.architecture"
_AGAIN = "Download or copy it again."
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


@dataclass(frozen=True)
class Entry:
    """A tensor of the file. Unless its type is one of FLOATS, each of its rows is bytes."""

    type: str
    parts: Sequence[LazyTensor]
    """One matrix for each expert, or else the tensor itself."""
    is_stack: bool = False

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        """In weights."""
        shape = (len(self.parts),) * self.is_stack + self.parts[0].shape
        return shape if self.type in FLOATS else gguf.quant_shape_from_byte_shape(shape, _type(self.type))


def _type(name: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[name]


def read_gguf(path: Path, texts: Container[str] = ()) -> tuple[Metadata, dict[str, Entry]]:
    """Read the header of a file, or of all its parts. A list of strings is given as its length, unless in `texts`."""
    headers = [_read_part(part, texts) for part in gguf_parts(path)]
    return headers[0][0], {name: entry for _, entries in headers for name, entry in entries.items()}


def _read_part(path: Path, texts: Container[str]) -> tuple[Metadata, dict[str, Entry]]:
    # The reader of the gguf package makes an array of every token, which takes many seconds.
    from transformers.integrations.gguf import reader

    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} is not a GGUF file. If it is a Git LFS pointer, run `git lfs pull`.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                metadata, count, end = _read_metadata(reader, content, path, texts)
                table, end = reader._read_tensor_table(content, count, end)
                size = len(content)
        start = end + -end % metadata.get("general.alignment", _ALIGNMENT)
        return metadata, {name: _entry(path, size, name, shape, kind, start + at) for name, shape, kind, at in table}
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check that it is there and is yours.") from None
    except (ValueError, TypeError, ArithmeticError, struct.error) as error:
        raise CheckpointError(f"The header of {path} cannot be read ({error}). {_AGAIN}") from None


def _read_metadata(reader: Any, content: mmap.mmap, path: Path, texts: Container[str]) -> tuple[Metadata, int, int]:
    """transformers insists on an architecture, which only the first part of a split file has."""
    version, tensors, keys = struct.unpack_from("<IQQ", content, 4)
    if version not in (2, 3):
        raise CheckpointError(f"{path} is GGUF version {version}, or big-endian. Only 2 and 3 can be read.")
    metadata, end = {}, 24
    for _ in range(keys):
        key, end = reader._read_string(content, end)
        metadata[key], end = reader._read_value(content, end + 4, *struct.unpack_from("<I", content, end), key in texts)
    return metadata, tensors, end


def _entry(path: Path, size: int, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> Entry:
    if type_id not in set(gguf.GGMLQuantizationType):
        raise CheckpointError(f"{name} in {path} has the unknown type {type_id}. Use a file of another type.")
    kind = gguf.GGMLQuantizationType(type_id)
    if not shape or not math.prod(shape):
        raise ValueError(f"{name} is empty")
    is_stack = bool(re.search(r"_exps\.weight$", name)) and len(shape) == 3
    stored = shape if kind.name in FLOATS else gguf.quant_shape_to_byte_shape(shape, kind)
    spec, count = Spec(stored[is_stack:], FLOATS.get(kind.name, torch.uint8)), shape[0] if is_stack else 1
    if offset + count * spec.nbytes > size:
        raise CheckpointError(f"{path} ends early, before the end of {name}. {_AGAIN}")
    return Entry(kind.name, [in_file(path, offset + index * spec.nbytes, spec) for index in range(count)], is_stack)


def write_gguf(path: Path, metadata: Metadata, entries: Mapping[str, Entry]) -> None:
    """Whole numbers are written as uint32, or in a list as int32, and other numbers as float32."""
    writer = gguf.GGUFWriter(path, metadata[ARCHITECTURE])
    for key, value in metadata.items():
        if key != ARCHITECTURE:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, entry in entries.items():
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.nbytes, _type(entry.type))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The package takes each tensor whole, and one stack of experts can be larger than the memory.
    with path.open("ab") as file:
        for name, entry in entries.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            for rows in (flattened(rows) for part in entry.parts for rows in part.slices()):
                require_finite(name, rows)
                file.write(rows.view(torch.uint8).numpy().data)
        file.write(bytes(-file.tell() % _ALIGNMENT))


def file_bytes(metadata: Metadata, entries: Mapping[str, Entry]) -> int:
    """The size of what `write_gguf` writes."""
    header = 24 + sum(_bytes_of(key) + 4 + _bytes_of(value) for key, value in metadata.items())
    header += sum(_bytes_of(name) + 16 + 8 * len(entry.shape) for name, entry in entries.items())
    return sum(size + -size % _ALIGNMENT for size in (header, *(entry.nbytes for entry in entries.values())))


def _bytes_of(value: Any) -> int:
    if isinstance(value, list):
        is_text = isinstance(value[0], str)
        return 12 + (8 * len(value) + len("".join(value).encode()) if is_text else len(value) * _bytes_of(value[0]))
    return 8 + len(value.encode()) if isinstance(value, str) else 1 if isinstance(value, bool) else 4
