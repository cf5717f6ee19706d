"""Putting a checkpoint's integer codes into the blocks of GGUF or MLX, where no weight changes by it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from workbench.formats import mlx
from workbench.formats.blocks import BlockFormat, BlockType, stored_types
from workbench.formats.compressed_tensors.layers import QuantizedLayer, Storage
from workbench.formats.reading import block_format_of, quantized_layers, source_weights
from workbench.methods.grid import Grid, Scales
from workbench.storage.lazy import LazyTensor, Tensors, in_steps
from workbench.storage.source import Checkpoint

_DEAD = 2.0**-40
"""A group of zeros is given a scale far below this, only so that it can be divided by."""


@dataclass(frozen=True, eq=False)
class Codes:
    """A layer in which each weight is a scale times a whole number from 0 on, plus an offset."""

    bits: int
    group: int
    is_centred: bool
    """Whether the offset is always that of the middle code, so that the codes can be signed instead."""
    read: Callable[[], torch.Tensor]
    """Returns the scales and the offsets, as (2, rows, groups)."""


def codes_of(checkpoint: Checkpoint) -> dict[str, Codes | int]:
    """Each quantized layer, by its key. Of one that holds something else, such as floats, it gives only the bits."""
    found: dict[str, Codes | int] = {}
    layers = quantized_layers(checkpoint)
    for weight in source_weights(checkpoint):
        found[weight.name.removesuffix(".weight")] = weight.bits
        layers |= weight.translate()
    found |= {key: _of_packed(layer) or int(layer.args["num_bits"]) for key, layer in layers.items()}
    is_mlx = isinstance(block_format_of(checkpoint), mlx.Mlx)
    for key, name in stored_types(checkpoint.config).items():
        layer = key.removesuffix(".weight")
        found[layer] = (
            _of_mlx(mlx.TYPES[name], checkpoint.tensors, layer) if is_mlx else int(re.findall(r"\d|$", name)[0] or 4)
        )
    return found


def _of_packed(layer: QuantizedLayer) -> Codes | None:
    args, (height, group) = layer.args, layer.group_shape
    if args["type"] != "int" or layer.storage is Storage.CODEBOOK or layer.shape[1] % group:
        return None
    if "weight_global_scale" in layer.parts or "weight_g_idx" in layer.scales(torch.float32):
        return None
    grid = Grid(args["num_bits"], tile=(height, group))

    def read() -> torch.Tensor:
        scale, zero_point = layer.scales_on(grid).by_row(layer.shape[0])
        scale = scale.masked_fill(scale.abs() < _DEAD, 0)
        return torch.stack([scale, scale * (grid.low - (0 if zero_point is None else zero_point))])

    return Codes(grid.bits, group, args["symmetric"], read)


def _of_mlx(kind: BlockType, tensors: Tensors, layer: str) -> Codes:
    def read() -> torch.Tensor:
        return torch.stack([tensors[f"{layer}.{part}"].read().float() for part in ("scales", "biases")])

    return Codes(kind.grid.bits, kind.width, False, read)


def exact_type(codes: Codes, output_format: BlockFormat, dtype: torch.dtype) -> BlockType | None:
    """The smallest type that holds every weight as it is. `dtype` is that of the model."""
    found = codes.read()
    for kind in _roomy_types(codes, output_format, dtype):
        held = found if kind.grid.has_offset else found[0]
        if held.to(kind.grid.scale_dtype).float().equal(held):
            return kind
    return None


def _roomy_types(codes: Codes, output_format: BlockFormat, dtype: torch.dtype) -> Iterator[BlockType]:
    plain = [kind for kind in output_format.types.values() if not kind.grid.levels and not kind.grid.multiples]
    roomy = [kind for kind in plain if kind.grid.bits >= codes.bits and codes.group % kind.width == 0]
    for kind in (kind for kind in roomy if kind.grid.has_offset or codes.is_centred):
        yield from (kind.with_grid(scale_dtype=each) for each in output_format.scale_dtypes(dtype))


def recoded(weight: LazyTensor, codes: Codes, kind: BlockType) -> Tensors:
    """The layer's lazy parts. `weight` is its exact decoding, in float32."""

    def scales(start: int, stop: int) -> Scales:
        scale, offset = _last_read(codes)[:, start:stop].repeat_interleave(codes.group // kind.width, 2)
        return Scales(kind.grid, scale, offset=offset if kind.grid.has_offset else None)

    def rows(part: str, start: int, stop: int) -> torch.Tensor:
        return kind.pack(weight.rows(start, stop), scales(start, stop))[part]

    return {part: in_steps(spec, partial(rows, part), weight.width) for part, spec in kind.specs(*weight.shape).items()}


@lru_cache(maxsize=1)
def _last_read(codes: Codes) -> torch.Tensor:
    return codes.read()
