"""The column sweep as one Triton kernel. Each program keeps some rows of all the columns in its registers."""

from typing import Any

import torch
import triton
import triton.language as tl

from workbench.methods.grid import nearest_levels
from workbench.methods.kernels.columns import Columns

WIDTH, ROWS = 128, 16
"""With fewer columns to a launch, the GPU would wait for the host."""
OPTIONS = {"enable_fp_fusion": False, "num_warps": 2}
"""A product fused with the next sum would not be the number that is stored."""
_TENSORS = ["targets", "rounded", "pull", "tiles", "steps", "points", "zeros"]
_NUMBERS = [*(f"{name}_stride" for name in _TENSORS), "pull_line", "width", "rows"]
_FLAGS = ["has_points", "has_zeros", "has_levels", "revisit"]


def round_columns_(targets: torch.Tensor, pull: torch.Tensor, columns: Columns, revisit: bool) -> None:
    """As `kernels.columns.round_columns_`."""
    count, _, rows = targets.shape
    with torch.cuda.device_of(targets):
        sweep[(triton.cdiv(rows, ROWS), count)](**arguments(targets, pull, columns, revisit), **OPTIONS)


def arguments(targets: torch.Tensor, pull: torch.Tensor, columns: Columns, revisit: bool) -> dict[str, Any]:
    grid, (_, width, rows) = columns.grid, targets.shape
    # A tensor that is not there is never read, so any other can stand in its place.
    points = columns.steps if columns.zero_points is None else columns.zero_points
    zeros = (columns.steps if columns.zeros is None else columns.zeros).view(torch.uint8)
    tensors = [targets, columns.rounded, pull, columns.tiles, columns.steps, points, zeros]
    assert width == 1 or (pull.stride(2) == 1 and targets.stride(1) == columns.rounded.stride(1) == rows)
    numbers = [*(tensor.stride(0) for tensor in tensors), pull.stride(1), width, rows]
    flags = [int(columns.zero_points is not None), int(columns.zeros is not None), int(bool(grid.levels)), int(revisit)]
    return {
        **dict(zip(_TENSORS + _NUMBERS + _FLAGS, tensors + numbers + flags, strict=True)),
        "table": nearest_levels(grid.levels, targets.device) if grid.levels else columns.steps,
        "low": float(grid.low),
        "high": float(grid.high),
        **dict(zip(("least_binade", "fineness"), grid.spacing, strict=True)),
        "WIDTH": WIDTH,
        "ROWS": ROWS,
    }


@triton.jit
def _nearest_whole(values: tl.tensor) -> tl.tensor:
    """From 2^23 on, fp32 has only whole numbers, so the sum rounds as torch does: halves go to the even one."""
    return (values + 12582912.0) - 12582912.0


# One compiled form serves every grid and shape, since compiling another takes longer than it would save.
@triton.jit(do_not_specialize=_NUMBERS + _FLAGS, do_not_specialize_on_alignment=[*_TENSORS, "table"])
def sweep(  # type: ignore[no-untyped-def]  # Triton would take annotations for the types of the compiled arguments.
    targets, rounded, pull, tiles, steps, points, zeros,
    targets_stride, rounded_stride, pull_stride, tiles_stride, steps_stride, points_stride, zeros_stride,
    pull_line, width, rows, has_points, has_zeros, has_levels, revisit, table, low, high, least_binade, fineness,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH)
    is_row, is_revisited = row < rows, row < rows * revisit
    inside = (column < width)[:, None] & is_row[None, :]
    places = column[:, None] * rows + row[None, :]
    held = tl.load(targets + matrix * targets_stride + places, mask=inside, other=0.0)
    for k in range(width):
        is_k = (column == k)[:, None]
        line = tl.load(tiles + matrix * tiles_stride + k) * rows + row
        step = tl.load(steps + matrix * steps_stride + line, mask=is_row, other=1.0)
        point = tl.load(points + matrix * points_stride + line, mask=row < rows * has_points, other=0.0)
        is_zero = tl.load(zeros + matrix * zeros_stride + k * rows + row, mask=row < rows * has_zeros, other=0) != 0
        result = rounded + matrix * rounded_stride + k * rows + row
        before = tl.load(result, mask=is_revisited, other=0.0)
        later = (column > k) & (column < width)
        shares = tl.load(pull + matrix * pull_stride + k * pull_line + column, mask=later, other=0.0)

        target = tl.sum(tl.where(is_k, held, 0.0), axis=0)
        code = tl.minimum(tl.maximum(tl.math.div_rn(target, step), low - point), high - point)
        binade = (code.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        spacing = tl.maximum(binade, least_binade) * fineness
        spacing = tl.where(spacing > 0, spacing, 1.0)  # Whole numbers have no fineness.
        half_steps = (tl.floor(code + code) - (low + low)).to(tl.int32)
        level = tl.load(table + half_steps, mask=row < rows * has_levels, other=0.0)
        code = tl.where(row < rows * has_levels, level, _nearest_whole(tl.math.div_rn(code, spacing)) * spacing)
        value = tl.where(is_zero, 0.0, code * step)
        change = tl.where(is_revisited, value - before, target - value)
        held = tl.where(is_k, change[None, :], held - shares[:, None] * change[None, :])
        tl.debug_barrier()  # Every thread has read `before`.
        tl.store(result, value, mask=is_row)
    tl.store(targets + matrix * targets_stride + places, held, mask=inside)
