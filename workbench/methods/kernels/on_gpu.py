"""The column sweep as one Triton kernel. Each program keeps some rows of all the columns in its registers."""

from typing import Any

import torch
import triton
import triton.language as tl

from workbench.methods.kernels.columns import Columns

ROWS = 64
OPTIONS = {"enable_fp_fusion": False}
"""A product fused with the next sum would not be the number that is stored."""


def round_columns_(targets: torch.Tensor, pull: torch.Tensor, columns: Columns, revisit: bool) -> None:
    """As `kernels.columns.round_columns_`."""
    count, _, rows = targets.shape
    with torch.cuda.device_of(targets):
        sweep[(triton.cdiv(rows, ROWS), count)](**arguments(targets, pull, columns, revisit), **OPTIONS)


def arguments(targets: torch.Tensor, pull: torch.Tensor, columns: Columns, revisit: bool) -> dict[str, Any]:
    grid, (_, width, rows) = columns.grid, targets.shape
    # A tensor that is not there is never read, so any other can stand in its place.
    points = columns.steps if columns.zero_points is None else columns.zero_points
    zeros = columns.rounded if columns.zeros is None else columns.zeros.view(torch.uint8)
    tensors = {"targets": targets, "rounded": columns.rounded, "pull": pull, "tiles": columns.tiles}
    tensors |= {"steps": columns.steps, "points": points, "zeros": zeros}
    assert all(tensor[0].is_contiguous() for name, tensor in tensors.items() if name != "pull")
    assert width == 1 or pull.stride(2) == 1
    return {
        **tensors,
        **{f"{name}_stride": tensor.stride(0) for name, tensor in tensors.items()},
        "pull_line": pull.stride(1),
        "width": width,
        "rows": rows,
        "low": grid.low,
        "high": grid.high,
        **dict(zip(("least_binade", "fineness"), grid.spacing, strict=True)),
        "FLOATING": grid.floating,
        "POINTS": columns.zero_points is not None,
        "ZEROS": columns.zeros is not None,
        "REVISIT": revisit,
        "WIDTH": triton.next_power_of_2(width),
        "ROWS": ROWS,
    }


@triton.jit
def _nearest_whole(values: tl.tensor) -> tl.tensor:
    """From 2^23 on, fp32 has only whole numbers, so the sum rounds as torch does: halves go to the even one."""
    return (values + 12582912.0) - 12582912.0


@triton.jit(do_not_specialize=["width", "rows"])
def sweep(  # type: ignore[no-untyped-def]  # Triton would take annotations for the types of the compiled arguments.
    targets, rounded, pull, tiles, steps, points, zeros,
    targets_stride, rounded_stride, pull_stride, tiles_stride, steps_stride, points_stride, zeros_stride,
    pull_line, width, rows, low, high, least_binade, fineness,
    FLOATING: tl.constexpr, POINTS: tl.constexpr, ZEROS: tl.constexpr, REVISIT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, WIDTH)
    is_row = row < rows
    inside = (column < width)[:, None] & is_row[None, :]
    places = column[:, None] * rows + row[None, :]
    held = tl.load(targets + matrix * targets_stride + places, mask=inside, other=0.0)
    before = tl.load(rounded + matrix * rounded_stride + places, mask=inside, other=0.0)
    after = before
    for k in range(width):
        is_k = (column == k)[:, None]
        target = tl.sum(tl.where(is_k, held, 0.0), axis=0)
        line = tl.load(tiles + matrix * tiles_stride + k) * rows + row
        step = tl.load(steps + matrix * steps_stride + line, mask=is_row, other=1.0)
        code = tl.math.div_rn(target, step)
        if POINTS:
            point = tl.load(points + matrix * points_stride + line, mask=is_row, other=0.0)
            code = tl.minimum(tl.maximum(code, low - point), high - point)
        else:
            code = tl.minimum(tl.maximum(code, low), high)
        if FLOATING:
            binade = (code.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            spacing = tl.maximum(binade, least_binade) * fineness
            code = _nearest_whole(tl.math.div_rn(code, spacing)) * spacing
        else:
            code = _nearest_whole(code)
        value = code * step
        if ZEROS:
            is_zero = tl.load(zeros + matrix * zeros_stride + k * rows + row, mask=is_row, other=0) != 0
            value = tl.where(is_zero, 0.0, value)
        change = value - tl.sum(tl.where(is_k, before, 0.0), axis=0) if REVISIT else target - value
        later = (column > k) & (column < width)
        shares = tl.load(pull + matrix * pull_stride + k * pull_line + column, mask=later, other=0.0)
        held = tl.where(is_k, change[None, :], held - shares[:, None] * change[None, :])
        after = tl.where(is_k, value[None, :], after)
    tl.store(targets + matrix * targets_stride + places, held, mask=inside)
    tl.store(rounded + matrix * rounded_stride + places, after, mask=inside)
