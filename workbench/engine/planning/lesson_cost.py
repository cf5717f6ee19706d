"""The memory, the disk and the time that a training will take, whole or block by block."""

from dataclasses import dataclass

import torch

from workbench.engine.options import Options
from workbench.engine.planning.duration import flops
from workbench.engine.planning.forecast import FP32_BYTES, LIBRARY_BYTES, RUNNING_BYTES
from workbench.engine.planning.lesson import Lesson
from workbench.engine.planning.plan import Plan
from workbench.engine.planning.teacher import Teacher
from workbench.models.devices import compute_dtype

_OPTIMIZER_BYTES = {"adamw": 8, "sgd": 4, "adafactor": 0}
_KEPT_WIDEST, _KEPT_WIDTHS = 4, 12
"""For each token, a block keeps so many of its widest activations, and of its hidden states, for the backward pass."""
_SECONDS_PER_WEIGHT = 4e-9
"""Of one update on a CPU."""


@dataclass(frozen=True)
class Cost:
    """For one rank."""

    ram_bytes: int
    device_bytes: int
    """0 on the CPU."""
    disk_bytes: int
    seconds: float


def cost_of(lesson: Lesson, plan: Plan, weights: int, teacher: Teacher, row_tokens: int) -> Cost:
    """`plan` is that of all the one-shot steps, and `weights` counts the model's."""
    options, work, device = plan.options, plan.work, plan.options.device
    itemsize = FP32_BYTES if precision_of(options) == "no" else 2
    tokens = row_tokens * lesson.settings.per_device_train_batch_size
    each_step = tokens * lesson.settings.gradient_accumulation_steps
    kept = tokens * itemsize * (_KEPT_WIDEST * work.widest + _KEPT_WIDTHS * work.width)
    layers = [x for x in plan.steps.layers.values() if x.layer.block == 0 or not lesson.blockwise]
    rounded = sum(x.layer.rows * x.layer.columns for x in layers if x.grid)
    largest = max((x.layer.rows * x.layer.columns for x in layers), default=0)

    in_hand = work.block_weights if lesson.blockwise else weights
    state = FP32_BYTES + _OPTIMIZER_BYTES[lesson.optimizer]
    # With each weight go its gradient and its mask, and copies for 16-bit products and for the ranks' exchange.
    each = state + FP32_BYTES + 1 + 2 * (itemsize < FP32_BYTES) + FP32_BYTES * (options.ranks > 1)
    held = in_hand * each + FP32_BYTES * rounded + kept + 2 * FP32_BYTES * largest
    if lesson.blockwise:
        rows = lesson.steps * each_step * work.width * FP32_BYTES
        disk, passes = 4 * rows * options.ranks_here, 10 * work.blocks * work.block_weights
    else:
        taught = teacher.survey.parameters * lesson.distills
        held += taught * compute_dtype(device, teacher.survey.skeleton.dtype).itemsize
        held += work.blocks * (tokens * work.width * FP32_BYTES if options.gradient_checkpointing else kept)
        held += (2 + lesson.distills) * FP32_BYTES * tokens * work.vocabulary
        disk, passes = (
            2 * weights * (state + FP32_BYTES),
            (6 + 2 * options.gradient_checkpointing) * weights + 2 * taught,
        )
    on_cpu, base = device.type == "cpu", LIBRARY_BYTES + RUNNING_BYTES
    seconds = lesson.steps * (
        1.2 * each_step * passes / flops(device, itemsize) + on_cpu * weights * _SECONDS_PER_WEIGHT
    )
    return Cost(base + (held if on_cpu else FP32_BYTES * largest), held * (not on_cpu), disk, seconds)


def precision_of(options: Options) -> str:
    """As accelerate names it. Left to choose, bf16 where the hardware multiplies it natively."""
    is_native = compute_dtype(options.device, torch.bfloat16) == torch.bfloat16 and options.device.type != "mps"
    return options.mixed_precision or ("bf16" if is_native else "no")
