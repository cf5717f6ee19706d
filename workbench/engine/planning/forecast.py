"""The memory and the disk that a plan will take, from shapes alone."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from workbench.checkpoint.lazy import Spec
from workbench.checkpoint.writer import stored_bytes
from workbench.engine.options import Options
from workbench.engine.planning.output import Output, layer_specs
from workbench.engine.planning.steps import LayerPlan, Steps
from workbench.engine.planning.workload import BACKWARD_BATCH_TOKENS, BACKWARD_TOKENS, LOGITS_AT_ONCE, Group, Workload
from workbench.methods.coupling import WIDEST
from workbench.models.capacity import capacity
from workbench.quality.evaluate import LOGIT_TOKENS
from workbench.quality.held_out import BATCH_TOKENS, MOST_BYTES_ON_A_DEVICE, is_read_by_turns

Stage = Literal["rotating", "weighing", "calibrating", "solving", "tuning", "rounding", "training", "measuring"]

LIBRARY_BYTES = 460_000_000
"""Python with torch, transformers and compressed-tensors loaded."""
FP32_BYTES = 4
_SOLVER_COPIES, _ROUNDING_COPIES = 6, 4
"""Of the weights in hand, at the peak of the work on them."""
RUNNING_BYTES = 60_000_000
"""What a run on text adds to that: a tokenizer, and the workspaces of matrix products."""
_KERNEL_BYTES = 110_000_000
"""What the compiler of the fused loops adds."""
_CUDA_BYTES = 1_500_000_000
"""What its libraries add."""
_TUNING_COPIES = 6
"""Of a block's weights: they, their offsets and the best offsets so far, their rounded values, and two gradients."""
_SHARE_FOR_ROWS = 0.5
"""Of the memory that the work leaves free. The rest is the margin for the forecast's error, and for other programs."""


@dataclass(frozen=True)
class Forecast:
    """For one rank. The calibration rows take what room there is: on the device, then in RAM, or else on disk."""

    output_bytes: int
    disk_bytes: int
    """At the peak, with the output."""
    least_ram: int
    least_on_device: int
    dearest: Stage
    rows_on_device: int
    rows_in_ram: int
    rows_spilled: int
    """Those that are written to the disk after each block."""
    rows_on_disk: int
    """At the peak, with those that are saved for resuming."""
    ram_bytes: int
    device_bytes: int | None


def forecast(work: Workload, steps: Steps, output: Output, options: Options) -> Forecast:
    stages = _stages(work, steps, options.device)
    dearest = max(stages, key=stages.__getitem__)
    on_cpu, hidden = options.device.type == "cpu", work.width * work.itemsize
    base = LIBRARY_BYTES + RUNNING_BYTES * bool(work.tokens or work.held_out) + 16 * work.tokens
    base += _KERNEL_BYTES * any(plan.rounds and plan.needs_statistics for plan in steps.layers.values())
    compressing = max(size for stage, size in stages.items() if stage != "measuring") * on_cpu
    if options.device.type == "cuda":
        base += _CUDA_BYTES + 2 * work.block_weights * work.itemsize * bool(work.tokens)  # Pinned, in powers of two.
    least_ram = base + max(compressing, stages["measuring"] if on_cpu else 2 * work.held_out * hidden)
    least_on_device = 0 if on_cpu else stages[dearest]

    at_a_block = work.tokens * hidden * (1 + steps.follows_original)
    rows = at_a_block * (1 + work.rereads_rows)
    couplings = sum(2 * x.coupled_rows * min(x.coupled_rows, WIDEST) for groups in work.groups for x in groups)
    weighing = couplings and couplings + work.blocks * min(work.tokens, BACKWARD_TOKENS) * hidden
    on_device = 0
    if rows and not on_cpu:
        on_device = min(rows, _room(capacity(options.device).free_bytes, options.max_device_memory, least_on_device))
    in_ram = min(rows - on_device, _room(free_ram(options), options.max_ram, base + compressing))
    spilled = rows - on_device - in_ram
    # The activations that were saved last stay until the next are whole, beside those that have no room in memory.
    on_disk = 2 * at_a_block + min(spilled, at_a_block) * (spilled < rows)

    size = stored_bytes(_as_saved(steps, output, options), options.max_shard_size)
    packed_first = sum(spec.nbytes for spec in output.specs.values()) * options.is_repacked
    return Forecast(
        output_bytes=size,
        disk_bytes=size + packed_first + max(weighing, couplings + on_disk) * options.ranks_here,
        least_ram=least_ram,
        least_on_device=least_on_device,
        dearest=dearest,
        rows_on_device=on_device,
        rows_in_ram=in_ram,
        rows_spilled=spilled,
        rows_on_disk=on_disk,
        ram_bytes=max(least_ram, base + compressing + in_ram),
        device_bytes=None if on_cpu else least_on_device + on_device,
    )


def free_ram(options: Options) -> int:
    """This rank's share. The process has its libraries already, so they count as free."""
    return capacity(torch.device("cpu")).free_bytes // options.ranks_here + LIBRARY_BYTES


def _room(free: int, limit: int | None, needed: int) -> int:
    return max(int(_SHARE_FOR_ROWS * (min(free, limit or free) - needed)), 0)


def _stages(work: Workload, steps: Steps, device: torch.device) -> dict[Stage, int]:
    """The most that each kind of work holds on its device."""
    block = work.block_weights * work.itemsize
    per_token = work.itemsize * (3 * work.widest + 6 * work.width)
    stages: dict[Stage, int] = {"calibrating": 0, "solving": 0, "rounding": 0, "measuring": 0}
    kept = block * (steps.in_sequence or any(group.runs_twice for groups in work.groups for group in groups))
    if steps.follows_original:
        kept = 2 * block
    on_accelerator = device.type != "cpu"
    table = work.itemsize * work.vocabulary * work.width * on_accelerator
    stored = block * on_accelerator * bool(work.tokens)  # An accelerator keeps the block as the files have it.
    along = min(work.held_out * work.width * work.itemsize, MOST_BYTES_ON_A_DEVICE) * on_accelerator
    kept += stored + along
    scores = _scores(work, work.batch, work.longest_row)
    if steps.rotating:
        stages["rotating"] = FP32_BYTES * (work.block_weights + 4 * work.width * work.widest)
    if steps.smoothings:
        kept += 2 * FP32_BYTES * work.block_weights  # The changed weights, and the block that checks them.
    for groups in work.groups:
        hessians = [FP32_BYTES * group.columns**2 * group.own_hessian for group in groups]
        if any(group.aims for group in groups):  # One stage at a time, with its drift; experts are one stage.
            staged = [2 * size for size, group in zip(hessians, groups, strict=True) if group.together > 1]
            hessians = [max(2 * max(hessians), sum(staged)), *[0] * (len(groups) - 1)]
        if coupled := sum(group.coupled_rows for group in groups):
            tokens = max(BACKWARD_BATCH_TOKENS, work.longest_row)
            backward = block + FP32_BYTES * coupled * min(coupled, WIDEST) + 3 * tokens * per_token
            backward += 2 * _scores(work, tokens, work.longest_row)
            gradients = 2 * FP32_BYTES * min(work.tokens, BACKWARD_TOKENS) * work.width
            logits = 4 * FP32_BYTES * min(LOGITS_AT_ONCE, BACKWARD_BATCH_TOKENS * work.vocabulary)
            stages["weighing"] = max(stages.get("weighing", 0), gradients + max(backward, logits + table))
        if any(group.tuning_rows for group in groups):
            tuning = (
                kept + sum(hessians) + _TUNING_COPIES * FP32_BYTES * work.block_weights + 3 * work.batch * per_token
            )
            stages["tuning"] = max(stages.get("tuning", 0), tuning + 2 * scores)
        if work.tokens:
            is_copied = work.rereads_rows or work.itemsize == FP32_BYTES
            passing = block + stored * is_copied + along + table * (work.tokens > work.vocabulary) + sum(hessians)
            passing += scores + work.batch * (per_token + FP32_BYTES * work.widest * (work.itemsize < FP32_BYTES))
            stages["calibrating"] = max(stages["calibrating"], passing)
        for number, group in enumerate(groups):
            stage: Stage = "solving" if group.has_hessian else "rounding"
            waiting = sum(hessians if group.aims else hessians[number:])
            stages[stage] = max(stages[stage], kept + waiting + _finishing(group) * min(group.together, len(groups)))
    if work.held_out:
        logits = 5 * FP32_BYTES * min(work.held_out, LOGIT_TOKENS) * work.vocabulary
        resident = work.itemsize * work.width * work.widest if is_read_by_turns(block, device) else block
        states = 2 * (along if on_accelerator else work.held_out * work.width * work.itemsize)
        tokens = min(work.held_out, max(BATCH_TOKENS, work.longest_held_out))
        passing = resident + tokens * per_token + _scores(work, tokens, work.longest_held_out)
        stages["measuring"] = max(block, states + max(passing, logits + 2 * table))
    return stages


def _scores(work: Workload, tokens: int, length: int) -> int:
    """Eager attention has up to four copies of them at once, two of which may be in fp32, and a mask."""
    each = max(4 * work.itemsize, work.itemsize + 2 * FP32_BYTES)
    return tokens * length * (work.score_heads * each + work.itemsize) if work.score_heads else 0


def _finishing(group: Group) -> int:
    """Beside the Hessians. Factoring takes three more of their size, of which the solver keeps two."""
    weights, square = FP32_BYTES * group.weights_in_hand, FP32_BYTES * group.columns**2
    if not group.solvers:
        return _ROUNDING_COPIES * weights
    return max(3 * square + weights, 2 * square + _SOLVER_COPIES * (1 + group.aims) * weights)


def saved_specs(plan: LayerPlan, options: Options) -> dict[str, Spec]:
    """A layer's tensors in the form that was asked for. Bitmasks count only the zeros that the recipe makes."""
    layer, key = plan.layer, f"{plan.layer.key}.weight"
    if not options.save_compressed:
        return {key: Spec((layer.rows, layer.columns), layer.dtype)}
    specs = layer_specs(plan)
    if options.sparse_format and plan.sparsity and key in specs:
        kept = round(layer.rows * layer.columns * (1 - plan.sparsity))
        specs[key] = Spec((kept,), specs[key].dtype)
        specs[f"{layer.key}.bitmask"] = Spec((layer.rows, math.ceil(layer.columns / 8)), torch.uint8)
        if plan.pattern != (2, 4):
            specs[f"{layer.key}.row_offsets"] = Spec((layer.rows,), torch.int64)
    return specs


def _as_saved(steps: Steps, output: Output, options: Options) -> dict[str, Spec]:
    specs = dict(output.specs)
    if options.sparse_format or not options.save_compressed:
        for plan in (plan for plan in steps.active if plan.quantization or plan.prunings):
            if all([specs.pop(key, None) for key in layer_specs(plan)]):  # noqa: C419 (Stacked experts have no keys.)
                specs |= saved_specs(plan, options)
    return specs
