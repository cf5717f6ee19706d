"""The fused loops for CPUs. Numba compiles them on first use, with no compiler installed, and keeps the result."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import numpy as np
import torch

from workbench.methods.grid import BlockGrid, Grid, nearest_levels
from workbench.methods.kernels.columns import Columns

_CACHED_ROWS, _TRIED_ROWS = 256, 192
_WORK_FOR_A_THREAD = 1 << 23
_NO_NUMBERS, _NO_MARKS = np.empty((0, 0), np.float32), np.empty((0, 0), np.bool_)


def _compiled(**options: Any) -> Callable[[Callable[..., None]], Any]:
    def decorate(function: Callable[..., None]) -> Any:
        jit = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
        try:
            return jit(cache=True)
        except RuntimeError:  # No folder can be written to.
            return jit()

    return decorate


def round_columns_(targets: torch.Tensor, pull: torch.Tensor, columns: Columns, revisit: bool) -> None:
    """As `kernels.columns.round_columns_`."""
    grid, (count, width, rows) = columns.grid, targets.shape
    for number in range(count):
        points = _NO_NUMBERS if columns.zero_points is None else columns.zero_points[number].numpy()
        zeros = _NO_MARKS if columns.zeros is None else columns.zeros[number].numpy()
        arrays = [
            x[number].numpy() for x in (targets, columns.rounded, pull.contiguous(), columns.steps, columns.tiles)
        ]
        limits = np.array([grid.low, grid.high, *grid.spacing], np.float32)
        work = partial(_round_rows, *arrays, points, zeros, limits, _table(grid), revisit)
        _shared_out(work, rows, width * width // 2)


def trial_losses(
    targets: torch.Tensor, pull: torch.Tensor | None, weights: torch.Tensor, tried: torch.Tensor, grid: BlockGrid
) -> torch.Tensor:
    """As `block_scales.plain_losses`."""
    (_, width, rows), count = targets.shape, tried.shape[2]
    losses = torch.empty(tried.shape[1:])
    pull = torch.empty(len(targets), 0, 0) if pull is None else pull
    arrays = [x.contiguous().numpy() for x in (targets, pull, weights.expand_as(targets), tried)]
    work = partial(_try_rows, *arrays, np.array([grid.low, grid.high], np.float32), _table(grid), losses.numpy())
    _shared_out(work, rows, len(targets) * count * width * (8 + pull.shape[1] // 2))
    return losses


def _table(grid: Grid) -> Any:
    return nearest_levels(grid.levels, torch.device("cpu")).numpy() if grid.levels else np.empty(0, np.float32)


def least_squares_choice(
    tiles: torch.Tensor, weights: torch.Tensor, steps: torch.Tensor, zero_points: torch.Tensor, grid: Grid
) -> torch.Tensor:
    """For integer grids: which of (rows, tiles, candidates) steps rounds (rows, tiles, width) values best.

    The squared errors count by `weights`, of shape (tiles, width).
    """
    chosen = torch.zeros(tiles.shape[:2], dtype=torch.int64)
    arrays = [x.contiguous().numpy() for x in (tiles, weights, steps, grid.low - zero_points, grid.high - zero_points)]
    _shared_out(partial(_choose_rows, *arrays, chosen.numpy()), len(tiles), 4 * weights.numel() * steps.shape[2])
    return chosen


def _shared_out(work: Callable[[int, int], None], rows: int, cost_of_a_row: int) -> None:
    """Rows do not depend on each other, so the result is the same with any number of threads."""
    threads = min(torch.get_num_threads(), rows * cost_of_a_row // _WORK_FOR_A_THREAD)
    if threads < 2:
        work(0, rows)
        return
    ends = [rows * number // threads for number in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, ends, ends[1:]))


@numba.njit(inline="always")
def _half_steps(code: Any, low: Any, count: int) -> Any:
    """The place of a code in `nearest_levels`. NaN has one too."""
    return min(np.uint32(np.int32(np.floor(code + code) - (low + low))), np.uint32(count - 1))


@_compiled()
def _round_rows(
    targets: Any, rounded: Any, pull: Any, steps: Any, tiles: Any, points: Any, zeros: Any, limits: Any,
    table: Any, revisit: bool, first: int, last: int,
) -> None:  # fmt: skip
    low, high, least_binade, fineness = limits[0], limits[1], limits[2], limits[3]
    codes, binades = np.empty(_CACHED_ROWS, np.float32), np.empty(_CACHED_ROWS, np.float32)
    code_bits, binade_bits = codes.view(np.int32), binades.view(np.int32)
    for start in range(first, last, _CACHED_ROWS):
        stop = min(start + _CACHED_ROWS, last)
        count = stop - start
        for k in range(len(targets)):
            target, result, step = targets[k, start:stop], rounded[k, start:stop], steps[tiles[k], start:stop]
            if len(points):
                point = points[tiles[k], start:stop]
                for r in range(count):
                    codes[r] = min(max(np.rint(target[r] / step[r]), low - point[r]), high - point[r])
            else:
                for r in range(count):
                    codes[r] = min(max(target[r] / step[r], low), high)
            if fineness:
                for r in range(count):
                    binade_bits[r] = code_bits[r] & 0x7F800000
                for r in range(count):
                    spacing = max(binades[r], least_binade) * fineness
                    codes[r] = np.rint(codes[r] / spacing) * spacing * step[r]
            elif len(table):
                for r in range(count):
                    codes[r] = table[_half_steps(codes[r], low, len(table))] * step[r]
            else:
                for r in range(count):
                    codes[r] = np.rint(codes[r]) * step[r]
            if len(zeros):
                zero = zeros[k, start:stop]
                for r in range(count):
                    codes[r] = np.float32(0) if zero[r] else codes[r]
            for r in range(count):
                target[r] = codes[r] - result[r] if revisit else target[r] - codes[r]
                result[r] = codes[r]
            for j in range(k + 1, len(targets)):
                later, share = targets[j, start:stop], pull[k, j]
                for r in range(count):
                    later[r] -= share * target[r]


@_compiled(fastmath={"reassoc", "contract", "nsz", "nnan"})
def _choose_rows(
    tiles: Any, weights: Any, steps: Any, lows: Any, highs: Any, chosen: Any, first: int, last: int
) -> None:
    for row in range(first, last):
        for tile in range(tiles.shape[1]):
            values, weight, least = tiles[row, tile], weights[tile], np.float32(0)
            for candidate in range(steps.shape[2]):
                step, low, high = steps[row, tile, candidate], lows[row, tile, candidate], highs[row, tile, candidate]
                inverse, loss = np.float32(1) / step, np.float32(0)
                for j in range(len(values)):
                    error = min(max(np.rint(values[j] * inverse), low), high) * step - values[j]
                    loss += error * error * weight[j]
                if not candidate or loss < least:
                    least, chosen[row, tile] = loss, candidate


@_compiled(fastmath={"contract", "nsz"})
def _try_rows(
    targets: Any, pull: Any, weights: Any, tried: Any, limits: Any, table: Any, losses: Any, first: int, last: int
) -> None:
    low, high, width = limits[0], limits[1], targets.shape[1]
    held = np.empty((width, _TRIED_ROWS), np.float32)
    errors, inverse = np.empty(_TRIED_ROWS, np.float32), np.empty(_TRIED_ROWS, np.float32)
    for block in range(len(targets)):
        for start in range(first, last, _TRIED_ROWS):
            stop = min(start + _TRIED_ROWS, last)
            count = stop - start
            for candidate in range(tried.shape[2]):
                step, offset = tried[0, block, candidate, start:stop], tried[1, block, candidate, start:stop]
                loss = losses[block, candidate, start:stop]
                for r in range(count):
                    inverse[r], loss[r] = np.float32(1) / step[r], 0
                for k in range(width):
                    target, line = targets[block, k, start:stop], held[k]
                    for r in range(count):
                        line[r] = (target[r] - offset[r]) * inverse[r]
                for k in range(width):
                    line, weight = held[k], weights[block, k, start:stop]
                    if len(table):
                        for r in range(count):
                            errors[r] = line[r] - table[_half_steps(min(max(line[r], low), high), low, len(table))]
                    else:
                        for r in range(count):
                            errors[r] = line[r] - np.rint(min(max(line[r], low), high))
                    for r in range(count):
                        loss[r] += weight[r] * errors[r] * errors[r]
                    for j in range(k + 1, pull.shape[1]):
                        later, share = held[j], pull[block, k, j]
                        for r in range(count):
                            later[r] -= share * errors[r]
                for r in range(count):
                    loss[r] *= step[r] * step[r]
