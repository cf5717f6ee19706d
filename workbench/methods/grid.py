"""The values that quantized numbers can take.

A value is a code times a step. Codes count from the zero point, or else an offset is added to the product.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

ScaleKind = Literal["plain", "relative", "power"]

# Mantissa bits, the least normal exponent and the largest value of E2M1, E2M3 and E4M3.
_FLOATS = {4: (1, 0, 6.0), 6: (3, 0, 7.5), 8: (3, -6, 448.0)}
_FP32_EXPONENT = 0x7F800000


@dataclass(frozen=True)
class Grid:
    bits: int
    floating: bool = False
    symmetric: bool = True
    tile: tuple[int | None, int | None] = (1, None)
    """The rows and columns that share a scale; None is all of them."""
    scale_dtype: torch.dtype = torch.float32
    scale_kind: ScaleKind = "plain"
    """"relative" scales are FP8 multiples of one global scale (NVFP4); "power" scales are powers of two (MX)."""
    signed: bool = False
    """Scales may be negative, so that a tile's largest value gets the extra code below zero."""
    levels: tuple[int, ...] = ()
    """The only codes that there are, in rising order, if they are not evenly spaced."""

    @classmethod
    def of(cls, args: Any, dtype: torch.dtype, signed: bool = False) -> "Grid":
        """The grid of compressed-tensors' `QuantizationArgs`, for a tensor in `dtype`."""
        tiles: dict[str, Any] = {"tensor": (None, None), "block": tuple(args.block_structure or ())}
        tile = tiles.get(args.strategy, (1, args.group_size if args.strategy.endswith("group") else None))
        kinds: dict[Any, ScaleKind] = {torch.float8_e4m3fn: "relative", torch.uint8: "power"}
        kind = kinds.get(args.scale_dtype, "plain")
        return cls(args.num_bits, args.type == "float", args.symmetric, tile, dtype, kind, signed)

    @property
    def low(self) -> float:
        return -self.high if self.floating else -(2.0 ** (self.bits - 1))

    @property
    def high(self) -> float:
        return _FLOATS[self.bits][2] if self.floating else 2.0 ** (self.bits - 1) - 1

    @property
    def spacing(self) -> tuple[float, float]:
        """Floats lie apart by the second times their power of two, which is at least the first. Zeros for integers."""
        return (2.0 ** _FLOATS[self.bits][1], 2.0 ** -_FLOATS[self.bits][0]) if self.floating else (0.0, 0.0)

    def snap_(self, values: torch.Tensor, zero_point: torch.Tensor | None = None) -> torch.Tensor:
        """Move fp32 values, given in steps, to the nearest code, in place."""
        if zero_point is not None:
            return values.round_().add_(zero_point).clamp_(self.low, self.high).sub_(zero_point)
        if self.levels:
            halves = values.clamp_(self.low, self.high).mul_(2).floor_().sub_(2 * self.low)
            return values.copy_(nearest_levels(self.levels, values.device)[halves.nan_to_num_().long()])
        if not self.floating:
            return values.round_().clamp_(self.low, self.high)
        least, fineness = self.spacing
        binade = (values.clamp_(self.low, self.high).view(torch.int32) & _FP32_EXPONENT).view(torch.float32)
        spacing = binade.clamp_(min=least).mul_(fineness)
        return values.div_(spacing).round_().mul_(spacing)

    def tiles(self, matrix: torch.Tensor) -> torch.Tensor:
        """(rows, columns) as (tile rows, tile height, tile columns, tile width), padded with zeros."""
        rows, columns = matrix.shape
        height, width = self.tile[0] or rows, self.tile[1] or columns
        if rows % height or columns % width:
            matrix = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height))
        return matrix.reshape(math.ceil(rows / height), height, math.ceil(columns / width), width)


@cache
def nearest_levels(levels: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The nearest level for each half step from the lowest on. The levels are whole, so no border lies inside one."""
    codes = torch.tensor(levels, dtype=torch.float32, device="cpu")
    middles = levels[0] + 0.25 + torch.arange(2 * (levels[-1] - levels[0]) + 1, device="cpu") / 2
    return codes[(middles[:, None] - codes).abs().argmin(1)].to(device)


SUPERBLOCK = 256


@dataclass(frozen=True)
class BlockGrid(Grid):
    """A grid of GGUF or MLX. A tile is a short block of a row, and zero need not be among its values."""

    has_offset: bool = False
    """Codes begin at 0, and each block has an offset beside its scale."""
    multiples: tuple[int, int] | None = None
    """For the K-quants, whose scales and offsets are whole multiples of their superblock's units: the range."""
    block_order: tuple[int, ...] = ()
    """The order in which a file holds a row's blocks, if it is another. It decides which share a superblock."""

    @property
    def width(self) -> int:
        return self.tile[1] or 0

    @property
    def low(self) -> float:
        return self.levels[0] if self.levels else 0.0 if self.has_offset else super().low

    @property
    def high(self) -> float:
        return self.levels[-1] if self.levels else 2.0**self.bits - 1 if self.has_offset else super().high


@dataclass(frozen=True)
class Scales:
    """One fp32 entry for each tile, already rounded to what can be stored."""

    grid: Grid
    scale: torch.Tensor
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    offset: torch.Tensor | None = None
    units: torch.Tensor | None = None
    """For the K-quants, what each tile's scale and offset are multiples of, stacked on a first axis."""

    @property
    def step(self) -> torch.Tensor:
        return self.scale if self.global_scale is None else self.scale / self.global_scale

    def by_row(self, rows: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The steps and zero points with a line for each row of the matrix."""
        height = self.grid.tile[0] or rows
        zero_point = None if self.zero_point is None else self.zero_point.repeat_interleave(height, 0)[:rows]
        return self.step.repeat_interleave(height, 0)[:rows], zero_point


def untiled(tiles: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The inverse of `Grid.tiles`."""
    return tiles.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def round_to_grid(weight: torch.Tensor, scales: Scales) -> torch.Tensor:
    """Round to nearest. Zero is on every grid but a `BlockGrid`, so zeros stay."""
    step = scales.step[:, None, :, None]
    if scales.offset is not None:
        offset = scales.offset[:, None, :, None]
        codes = scales.grid.snap_((scales.grid.tiles(weight) - offset).div_(step))
        return untiled(codes.mul_(step).add_(offset), weight.shape)
    zero_point = None if scales.zero_point is None else scales.zero_point[:, None, :, None]
    rounded = scales.grid.snap_(scales.grid.tiles(weight) / step, zero_point).mul_(step)
    return untiled(rounded, weight.shape)
