"""Roughly how long a plan will take: its arithmetic and the data that it moves, at the pace of this machine."""

import time
from functools import cache

import torch

from workbench.engine.options import Options
from workbench.engine.planning.forecast import Forecast
from workbench.engine.planning.steps import Steps
from workbench.engine.planning.workload import BACKWARD_TOKENS, Workload

_START_SECONDS = 5
_COLUMN_SECONDS = 20e-6
"""What a solver spends on a column beside the arithmetic, on any device."""
_ROUNDED_PER_SECOND, _SEARCHED_PER_SECOND = 3e7, 2e7
"""Weights from reading to writing: rounded to their range by each of a few threads, or with a search on a CPU."""
_USEFUL_THREADS = 3
DISK_BYTES_PER_SECOND = 5e8
_COPIED_BYTES_PER_SECOND = 4e9
"""From the system's cache of a file, or between RAM and a device."""
_SHARE_OF_PEAK = 0.75
_FP32_FLOPS_PER_PROCESSOR = 2e11
_HALF_FLOPS_PER_PROCESSOR = {(9, 0): 3.5e12, (8, 0): 1.8e12, (12, 0): 1e12}
_HALF_FLOPS_OF_OTHERS = 7e11
"""Guesses, by compute capability: for an H100, an A100 and an RTX 5090, and for such as a T4."""
_ROUNDED_ON_A_GPU_PER_SECOND = 1e9
_PROBE_SIZE = 640
_AIMING_PASSES, _BACKWARD_PASSES = 5.2, 4.5
"""What effort="best" costs for each token of those two, in forward passes."""


def duration(work: Workload, steps: Steps, options: Options, found: Forecast) -> float:
    fp32, native = flops(options.device, 4), flops(options.device, 2 if work.tries_fp16 else work.itemsize)
    groups = [group for block in work.groups for group in block]
    rounding_pace = _ROUNDED_PER_SECOND * min(torch.get_num_threads(), _USEFUL_THREADS)
    on_cuda = options.device.type == "cuda"
    rounding_pace = _ROUNDED_ON_A_GPU_PER_SECOND if on_cuda else rounding_pace
    passes = 1.0 + (steps.in_sequence or any(group.runs_twice for group in groups))
    if steps.follows_original:
        passes = (_AIMING_PASSES if any(group.aims for group in groups) else 3) + bool(steps.smoothings)
        tuned = sum(max((group.tuning_rows for group in block), default=0) for block in work.groups) / work.blocks
        passes += 3 * tuned * work.row_tokens / options.ranks / max(work.tokens, 1)
    if any(group.coupled_rows for group in groups):
        passes += _BACKWARD_PASSES * min(BACKWARD_TOKENS / options.ranks / max(work.tokens, 1), 1)
    attention = work.row_tokens * work.width * (2 if work.score_heads else 1)  # A fused kernel skips the masked half.
    forward = 2 * work.blocks * (work.block_weights + attention) * (passes * work.tokens + 2 * work.held_out)
    seconds = _START_SECONDS + _traffic_seconds(work, found, passes, options.device)
    seconds += (forward + 4 * work.held_out * work.width * work.vocabulary) / native
    for group in groups:
        weights, square = group.rows * group.columns, group.columns**2
        seconds += 1.2 * work.tokens / group.stride * square * group.own_hessian / (native if on_cuda else fp32)
        solving = 2 * group.solver_passes * group.rows * square + 1.5 * group.solvers * square * group.columns
        pace = _SEARCHED_PER_SECOND if group.has_hessian and options.device.type == "cpu" else rounding_pace
        own = solving / fp32 + weights / pace + group.solvers * group.columns * _COLUMN_SECONDS
        seconds += own / options.ranks
    return seconds


def _traffic_seconds(work: Workload, found: Forecast, passes: float, device: torch.device) -> float:
    """Of the output, the weights, and the activations that do not stay where the work is done."""
    weights = (
        2 * work.blocks * work.block_weights * (1 + bool(work.held_out and (device.type == "cpu" or not work.tokens)))
    )
    spilled, in_ram = (work.blocks * (1 + passes) * size for size in (found.rows_spilled, found.rows_in_ram))
    copied = weights + (spilled + in_ram) * (device.type != "cpu")
    return (found.output_bytes + spilled) / DISK_BYTES_PER_SECOND + copied / _COPIED_BYTES_PER_SECOND


@cache
def flops(device: torch.device, itemsize: int) -> float:
    """Timed on a CPU. A GPU is judged by its generation and its size, since using it here would take its memory."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        generation = (9, 0) if 9 <= gpu.major < 12 else (gpu.major, gpu.minor)
        in_half = _HALF_FLOPS_PER_PROCESSOR.get(generation, _HALF_FLOPS_OF_OTHERS)
        return gpu.multi_processor_count * (in_half if itemsize == 2 else _FP32_FLOPS_PER_PROCESSOR)
    matrix = torch.ones(
        _PROBE_SIZE, _PROBE_SIZE, dtype=torch.bfloat16 if itemsize == 2 and device.type == "cpu" else None
    )
    times = []
    for _ in range(15):  # The quickest counts, since the machine may be busy for a moment.
        began = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - began)
    return _SHARE_OF_PEAK * 2 * _PROBE_SIZE**3 / min(times)
