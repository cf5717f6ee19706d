"""bitsandbytes: NF4 and FP4 in blocks that run on from row to row, and the rows of int8 of LLM.int8."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from workbench.errors import CheckpointError
from workbench.formats.codes import look_up_nibbles
from workbench.formats.config import WIDE_FLOATS, Config
from workbench.formats.interface import Contents
from workbench.formats.quantized.base import SourceFormat, SourceWeight, damaged, part
from workbench.storage.lazy import LazyTensor, Shapeless, Spec, Tensors, computed, in_steps, viewed

_STATE = ".quant_state.bitsandbytes__"
_SMALL_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_LONGEST_STATE = 1 << 16


class BitsAndBytes(SourceFormat):
    quant_methods = ("bitsandbytes",)

    def find(self, contents: Contents, section: Config) -> Iterator[SourceWeight]:
        tensors = contents.tensors
        states = {name.partition(_STATE)[0]: name for name in tensors if _STATE in name}
        for name, tensor in tensors.items():
            key, _, last = name.rpartition(".")
            if _STATE in name:
                yield _four_bits(contents, name.partition(_STATE)[0], name)
            elif last == "SCB":
                yield _eight_bits(contents, key)
            elif last == "absmax" and key not in states:
                raise damaged(f"{key} is quantized, but {key}.quant_state is missing")
            elif last == "weight" and tensor.dtype.itemsize == 1 and name not in states:
                part(tensors, f"{key}.SCB" if tensor.dtype == torch.int8 else f"{name}.quant_state")


@dataclass(frozen=True)
class _State:
    """The settings of one 4-bit weight, which are stored as JSON in a tensor of bytes."""

    spec: Spec
    block: int
    nested_block: int | None
    """How many of the blocks' scales share a scale of their own, if they are quantized too."""
    offset: float


def _four_bits(contents: Contents, name: str, state_name: str) -> SourceWeight:
    tensors, kind = contents.tensors, state_name.partition(_STATE)[2]
    if kind not in ("nf4", "fp4"):
        raise damaged(f"{name} is of the type {kind!r}, not nf4 or fp4")
    codes, stored = part(tensors, name), tensors[state_name]
    if stored.dtype != torch.uint8 or stored.numel > _LONGEST_STATE:
        raise damaged(f"{state_name} is not a short text")
    try:
        text = stored.read().numpy().tobytes()
    except CheckpointError:  # Only the headers are at hand.
        dense: LazyTensor = Shapeless((2 * codes.nbytes, 1), contents.dtype, lambda *_: stored.read())
    else:
        dense = _decoded(tensors, name, kind, _parse_state(state_name, text), contents.dtype)
    parts = (name, state_name, *(f"{name}.{last}" for last in _SMALL_PARTS))
    nesting = " with nested scales" if f"{name}.nested_absmax" in tensors else ""
    return SourceWeight(name, dense, parts, 4, f"bitsandbytes {kind}{nesting}")


def _parse_state(name: str, text: bytes) -> _State:
    try:
        state: dict[str, Any] = json.loads(text)
        spec = Spec(tuple(state["shape"]), WIDE_FLOATS[state["dtype"]])
        block, nested = state["blocksize"], state.get("nested_blocksize")
        sizes = (*spec.shape, block, *([] if nested is None else [nested]))
        if not all(type(size) is int and size > 0 for size in sizes) or block % 2 or block > 4096:
            raise ValueError("its sizes are impossible")
        return _State(spec, block, nested, float(state["nested_offset"]) if nested else 0.0)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise damaged(f"{name} is malformed ({type(error).__name__}: {error})") from None


def _decoded(tensors: Tensors, name: str, kind: str, state: _State, dtype: torch.dtype) -> LazyTensor:
    spec, block, stored = state.spec, state.block, tensors[name]
    if stored.nbytes != math.ceil(spec.numel / 2):
        raise damaged(f"{name} has {stored.nbytes:,} bytes, which do not hold {list(spec.shape)} at 4 bits")
    codes = viewed(stored, Spec((stored.nbytes,), torch.uint8))  # `quant_storage` may call the bytes another dtype.
    levels, scales = _levels(tensors, name, kind), _block_scales(tensors, name, state)

    def rows(start: int, stop: int) -> torch.Tensor:
        first, last = start * spec.width // block, math.ceil(stop * spec.width / block)
        pairs = codes.rows(first * block // 2, min(last * block // 2, codes.height)).flatten()
        if missing := (last - first) * block // 2 - len(pairs):
            pairs = torch.nn.functional.pad(pairs, (0, missing))
        values = look_up_nibbles(pairs.view(-1, block // 2), levels.read(), high_first=True)
        values = values.mul_(scales.rows(first, last)).flatten()[start * spec.width - first * block :]
        return values[: (stop - start) * spec.width].view(-1, spec.width).to(spec.dtype)

    return in_steps(Spec(spec.shape, dtype), rows, spec.width)


def _levels(tensors: Tensors, name: str, kind: str) -> LazyTensor:
    """The kernels give FP4's second zero its sign, which the stored table does not."""
    stored = part(tensors, f"{name}.quant_map", (16,), floats=True)
    if kind == "nf4":
        return stored
    return computed(stored, lambda: stored.read().copysign(7.5 - torch.arange(16, device="cpu")).to(stored.dtype))


def _block_scales(tensors: Tensors, name: str, state: _State) -> LazyTensor:
    count, nested = math.ceil(state.spec.numel / state.block), state.nested_block
    absmax = part(tensors, f"{name}.absmax", (count,), floats=not nested)
    if not nested:
        return absmax
    levels = part(tensors, f"{name}.nested_quant_map", (256,), floats=True)
    outer = part(tensors, f"{name}.nested_absmax", (math.ceil(count / nested),), floats=True)
    if absmax.dtype != torch.uint8:
        raise damaged(f"{name}.absmax holds {absmax.dtype}, not the bytes of nested scales")

    def rows(start: int, stop: int) -> torch.Tensor:
        index = torch.arange(start, stop, device="cpu") // nested - start // nested
        scales = outer.rows(start // nested, math.ceil(stop / nested)).float()[index]
        return (levels.read().float()[absmax.rows(start, stop).long()] * scales).add_(state.offset)

    return LazyTensor((count,), torch.float32, rows)


def _eight_bits(contents: Contents, key: str) -> SourceWeight:
    name, tensors = f"{key}.weight", contents.tensors
    codes = part(tensors, name)
    if codes.dtype != torch.int8 or len(codes.shape) != 2:
        raise damaged(f"{name} is {codes.dtype} {list(codes.shape)}, but {key}.SCB is for a matrix of int8")
    largest = part(tensors, f"{key}.SCB", codes.shape[:1], floats=True)
    layout = tensors.get(f"{key}.weight_format")

    def rows(start: int, stop: int) -> torch.Tensor:
        if layout and layout.read().any():
            raise CheckpointError(
                f"{name} is stored in the tiles of a GPU kernel, as {key}.weight_format says, and only rows can be "
                "read. Use the model that it was made from."
            )
        return codes.rows(start, stop).float().mul_(largest.rows(start, stop)).mul_(1 / 127)

    dense = in_steps(Spec(codes.shape, contents.dtype), rows, codes.width)
    return SourceWeight(name, dense, (name, f"{key}.SCB", f"{key}.weight_format"), 8, "bitsandbytes int8")
