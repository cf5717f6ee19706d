"""The memory, disk and time that a plan will take, from shapes alone, and refusing a run that cannot fit."""

import shutil
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from workbench.algorithms.base import Cost
from workbench.data.prepare import Data
from workbench.errors import CheckpointError, WorkbenchError
from workbench.formats.writing import format_for
from workbench.methods.fisher import WIDEST
from workbench.models.attention import holds_scores
from workbench.models.devices import capacity, compute_dtype, is_before_ampere
from workbench.models.layers import tower_modules
from workbench.planning.cutting import WEIGHING_TOKENS, Cutting
from workbench.planning.layer_plan import LayerPlan, Steps, batch_size, chunk_height, fused_siblings
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options
from workbench.planning.output import Output, layer_specs
from workbench.quality.evaluate import BATCH_TOKENS, LOGIT_TOKENS, MOST_BYTES_ON_A_DEVICE, loads_one_layer_at_a_time
from workbench.storage.lazy import Spec
from workbench.storage.writer import stored_bytes
from workbench.units import format_size

BACKWARD_TOKENS, BACKWARD_BATCH_TOKENS = 8192, 512
"""How many tokens the backward pass of effort="best" takes in one trip through the model, and at once."""
LOGITS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Group:
    """Layers that are solved together."""

    rows: int
    columns: int
    held_weights: int
    """All of them, or those of a chunk of rows."""
    weight_copies: int
    has_hessian: bool
    own_hessian: bool
    """False for all but the first of the experts that read a block's hidden states."""
    statistics_bytes: int
    """Of the statistics that its algorithms ask for beside the Hessian."""
    solvers: int
    hessian_products: float
    """Their arithmetic, in products of the weights with the Hessian."""
    rounding_passes: float
    together: int
    """How many such groups are solved at once."""
    stride: int
    """Its Hessian counts one token in so many."""
    needs_teacher: bool
    fisher_rows: int
    tuning_samples: int
    runs_twice: bool
    """Its block runs again once it is finished, for static scales."""

    @property
    def fisher_bytes(self) -> int:
        """As the squares of its output Fishers are stored."""
        return 2 * self.fisher_rows * min(self.fisher_rows, WIDEST)


@dataclass(frozen=True)
class Workload:
    groups: list[list[Group]]
    """By block, and last those outside the blocks."""
    blocks: int
    block_weights: int
    """Of the largest."""
    width: int
    widest: int
    vocabulary: int
    itemsize: int
    """Of the dtype that forward passes run in."""
    tries_fp16: bool
    """Whether they run in fp16 instead, if a check at the start of the run finds that safe. Gradients would vanish."""
    score_heads: int
    """The heads of an attention that holds a score for each pair of tokens, or 0 if it does not."""
    tokens: int
    """This rank's share of the calibration."""
    batch: int
    held_out: int
    sample_tokens: int
    """Of an average calibration row."""
    longest_sample: int
    """Of the calibration rows."""
    longest_held_out: int
    rereads_activations: bool
    """Whether the rows pass through a block more than once, so that its inputs are held beside its outputs."""
    encoder_positions: int
    """Of this rank's calibration rows. An encoder's output goes along through its decoder."""
    tower_bytes: int
    """What the towers hold while they see a sample. It is 0 if the rows are text."""
    tower_flops: int
    """Of showing them every sample once."""


def workload(
    info: ModelInfo,
    steps: Steps,
    options: Options,
    tokens: int,
    sample_tokens: int,
    batch: int,
    held_out: int,
    longest: tuple[int, int],
    data: Data | None,
) -> Workload:
    """`longest` are the tokens of the longest calibration row, and of the longest held-out one."""
    config = info.skeleton.model.config.get_text_config()
    by_block: dict[int | None, list[Group]] = {index: [] for index in (*range(len(info.blocks)), None)}
    shared: set[int | None] = set()
    for siblings in fused_siblings(steps.active):
        layer = siblings[0].layer
        reads_hidden = layer.role == "expert" and layer.columns == config.hidden_size
        by_block[layer.block].append(_group(siblings, steps, options, tokens, reads_hidden and layer.block in shared))
        shared |= {layer.block} if reads_hidden else set()
    tokens = -(-tokens // options.ranks)
    is_forward_only = steps.needs_data and not steps.follows_original and not any(x.needs_fisher for x in steps.active)
    itemsize = compute_dtype(options.device, info.skeleton.dtype).itemsize
    encoded = [x.extras.encoder_positions for x in (data.calibration if data else ()) if x.extras]
    with_media = [x.extras.tower_positions for x in (data.samples if data else ()) if x.extras and x.has_media]
    towers = tower_modules(info.skeleton.model) if with_media else ()
    tower_weights = sum(x.numel() for module in towers for x in module.parameters(recurse=False))
    tower_widest = max((layer.columns for layer in info.layers if layer.role == "tower"), default=0)
    return Workload(
        groups=list(by_block.values()),
        blocks=len(info.blocks),
        block_weights=info.block_weights,
        width=config.hidden_size,
        widest=max((layer.columns for layer in info.layers if layer.block is not None), default=config.hidden_size),
        vocabulary=config.vocab_size,
        itemsize=itemsize,
        tries_fp16=info.skeleton.dtype == torch.bfloat16 and is_before_ampere(options.device) and is_forward_only,
        score_heads=getattr(config, "num_attention_heads", 0) * holds_scores(info.skeleton.model, options.device),
        tokens=tokens,
        batch=max([min(max(batch, longest[0]), tokens), *encoded]),
        longest_sample=longest[0],
        longest_held_out=longest[1],
        held_out=held_out,
        sample_tokens=sample_tokens,
        rereads_activations=steps.in_sequence or steps.follows_original or steps.calibrates_twice(steps.active),
        encoder_positions=sum(encoded) // options.ranks,
        tower_bytes=itemsize * (tower_weights + 4 * tower_widest * max(with_media, default=0)),
        tower_flops=2 * tower_weights * sum(with_media) // options.ranks,
    )


def _group(siblings: list[LayerPlan], steps: Steps, options: Options, tokens: int, shares_hessian: bool) -> Group:
    first = siblings[0]
    rows, columns = sum(plan.layer.rows for plan in siblings), first.layer.columns
    height = chunk_height(siblings, steps, options.device)
    has_hessian = first.needs_statistics and bool(first.reader)
    costs = [algorithm.cost for algorithm in first.algorithms]
    statistics = {kind for algorithm in first.algorithms for kind in algorithm.needs.statistics}
    has_static_scales = bool(first.quantization and first.quantization.calibrates_activations)
    return Group(
        rows=rows,
        columns=columns,
        held_weights=columns * (rows if height is None else min(height, max(plan.layer.rows for plan in siblings))),
        weight_copies=max(cost.weight_copies for cost in [Cost(), *costs]),
        has_hessian=has_hessian,
        own_hessian=has_hessian and not shares_hessian,
        statistics_bytes=sum(kind(columns, torch.device("meta")).values.nbytes for kind in statistics),
        solvers=sum(cost.hessian_products > 0 for cost in costs),
        hessian_products=sum(cost.hessian_products for cost in costs),
        rounding_passes=max(cost.rounding_passes for cost in [Cost(), *costs]) * _search_passes(first),
        together=batch_size(siblings, options.device),
        stride=first.token_stride(tokens * options.ranks),
        needs_teacher=first.needs_teacher,
        fisher_rows=rows * first.needs_fisher,
        tuning_samples=sum(cost.tuning_samples for cost in costs),
        runs_twice=has_static_scales and bool(first.smoothers or first.pruners),
    )


def _search_passes(plan: LayerPlan) -> float:
    """What searching the scales of GGUF or MLX multiplies the work of rounding by."""
    if not plan.block_type:
        return 1
    if plan.needs_statistics:
        return 5 if plan.efforts & {"best", "max"} else 2.5
    return 1.5 if plan.bits == 8 else 4


Stage = Literal[
    "cutting", "transforming", "backward", "calibrating", "solving", "tuning", "rounding", "training", "measuring"
]

LIBRARY_BYTES = 460_000_000
"""Python with torch, transformers and compressed-tensors loaded."""
FP32_BYTES = 4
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
    activations_on_device: int
    activations_in_ram: int
    activations_spilled: int
    """Those that are written to the disk after each block."""
    activations_on_disk: int
    """At the peak, with those that are saved for resuming."""
    ram_bytes: int
    device_bytes: int | None
    cut_activations: tuple[int, int] = (0, 0)
    """The room that the rows have during the cuts: on the device, and in RAM."""
    cut_seconds: float = 0.0


def forecast(work: Workload, steps: Steps, output: Output, options: Options) -> Forecast:
    stages = _stages(work, steps, options.device)
    dearest = max(stages, key=stages.__getitem__)
    on_cpu, hidden = options.device.type == "cpu", work.width * work.itemsize
    base = LIBRARY_BYTES + RUNNING_BYTES * bool(work.tokens or work.held_out) + 16 * work.tokens
    base += _KERNEL_BYTES * any(x.quantizer and (x.needs_statistics or x.block_type) for x in steps.layers.values())
    compressing = max(size for stage, size in stages.items() if stage != "measuring") * on_cpu
    if options.device.type == "cuda":
        base += _CUDA_BYTES + 2 * work.block_weights * work.itemsize * bool(work.tokens)  # Pinned, in powers of two.
    least_ram = base + max(compressing, stages["measuring"] if on_cpu else 2 * work.held_out * hidden)
    least_on_device = 0 if on_cpu else stages[dearest]

    at_a_block = (work.tokens + work.encoder_positions) * hidden * (1 + steps.follows_original)
    rows = at_a_block * (1 + work.rereads_activations)
    fishers = sum(x.fisher_bytes for groups in work.groups for x in groups)
    fishers += FP32_BYTES * work.tokens * 2 * sum(x.fisher_rows > 0 for groups in work.groups for x in groups)
    backward_pass = fishers and fishers + work.blocks * min(work.tokens, BACKWARD_TOKENS) * hidden
    on_device = 0
    if rows and not on_cpu:
        on_device = min(rows, _room(capacity(options.device).free_bytes, options.max_device_memory, least_on_device))
    in_ram = min(rows - on_device, _room(free_ram(options), options.max_ram, base + compressing))
    spilled = rows - on_device - in_ram
    # The activations that were saved last stay until the next are whole, beside those that have no room in memory.
    on_disk = 2 * at_a_block + min(spilled, at_a_block) * (spilled < rows)

    blocks = output.blocks
    size = blocks.bytes if blocks else stored_bytes(_as_saved(steps, output, options), options.max_shard_size)
    packed_first = sum(spec.nbytes for spec in output.specs.values()) * (options.is_repacked or bool(blocks))
    return Forecast(
        output_bytes=size,
        disk_bytes=size + packed_first + max(backward_pass, fishers + on_disk) * options.ranks_here,
        least_ram=least_ram,
        least_on_device=least_on_device,
        dearest=dearest,
        activations_on_device=on_device,
        activations_in_ram=in_ram,
        activations_spilled=spilled,
        activations_on_disk=on_disk,
        ram_bytes=max(least_ram, base + compressing + in_ram),
        device_bytes=None if on_cpu else least_on_device + on_device,
    )


def with_cutting(needs: Forecast, work: Workload, cutting: Cutting, options: Options) -> Forecast:
    """Raises the forecast of the other steps to what the cuts before them need. `work` is that of the uncut model."""
    on_cpu, device = options.device.type == "cpu", options.device
    per_token = work.itemsize * (3 * work.widest + 6 * work.width) + 2 * FP32_BYTES * (work.widest + work.width)
    cuts = cutting.planned
    held = work.block_weights * work.itemsize + max(cut.working_bytes() for cut in cuts) + work.tower_bytes
    held += work.batch * per_token + _scores(work, work.batch, work.longest_sample)
    if weighed := min(work.tokens, WEIGHING_TOKENS) * any(cut.weighed_layers() for cut in cuts):
        tokens = max(BACKWARD_BATCH_TOKENS, work.longest_sample)
        backward = work.block_weights * work.itemsize + 3 * tokens * per_token + 2 * _scores(work, tokens, tokens)
        head = work.vocabulary * work.width * work.itemsize + 4 * FP32_BYTES * LOGITS_AT_ONCE
        held = max(held, 2 * FP32_BYTES * weighed * work.width + max(backward, head))
    base = LIBRARY_BYTES + RUNNING_BYTES + 16 * work.tokens + _CUDA_BYTES * (device.type == "cuda")
    ram, on_device = (base + held, 0) if on_cpu else (base + work.block_weights * work.itemsize, held)

    rows = 2 * (work.tokens + work.encoder_positions) * work.width * work.itemsize
    there = 0 if on_cpu else min(rows, _room(capacity(device).free_bytes, options.max_device_memory, on_device))
    in_ram = min(rows - there, _room(free_ram(options), options.max_ram, ram))
    # The cut model waits on the disk, beside the weights that were refitted for it.
    on_disk = 2 * (rows - there - in_ram) + 2 * cutting.info.stored_bytes
    on_disk = max(on_disk, work.blocks * weighed * work.width * work.itemsize)
    in_all = sum(work.tokens * cut.passes + cut.survey_tokens() for cut in cuts) + _BACKWARD_PASSES * weighed
    forward = 2 * work.blocks * work.block_weights * in_all / flops(device, work.itemsize)
    is_dearest = ram > needs.least_ram if on_cpu else on_device > needs.least_on_device
    return replace(
        needs,
        disk_bytes=needs.disk_bytes + on_disk,
        least_ram=max(needs.least_ram, ram),
        least_on_device=max(needs.least_on_device, on_device),
        dearest="cutting" if is_dearest else needs.dearest,
        ram_bytes=max(needs.ram_bytes, ram + in_ram),
        device_bytes=None if needs.device_bytes is None else max(needs.device_bytes, on_device + there),
        cut_activations=(there, in_ram),
        cut_seconds=1.2 * forward + on_disk / DISK_BYTES_PER_SECOND,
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
    embedding = work.itemsize * work.vocabulary * work.width * on_accelerator
    stored = block * on_accelerator * bool(work.tokens)  # An accelerator keeps the block as the files have it.
    along = min(work.held_out * work.width * work.itemsize, MOST_BYTES_ON_A_DEVICE) * on_accelerator
    kept += stored + along
    scores = _scores(work, work.batch, work.longest_sample)
    if steps.transforms:
        stages["transforming"] = FP32_BYTES * (work.block_weights + 4 * work.width * work.widest)
    if steps.smoothings:
        kept += 2 * FP32_BYTES * work.block_weights  # The changed weights, and the block that checks them.
    for groups in work.groups:
        hessians = [(FP32_BYTES * group.columns**2 + group.statistics_bytes) * group.own_hessian for group in groups]
        if any(
            group.needs_teacher for group in groups
        ):  # One stage at a time, with its residual; experts are one stage.
            staged = [2 * size for size, group in zip(hessians, groups, strict=True) if group.together > 1]
            hessians = [max(2 * max(hessians), sum(staged)), *[0] * (len(groups) - 1)]
        if fisher_rows := sum(group.fisher_rows for group in groups):
            tokens = max(BACKWARD_BATCH_TOKENS, work.longest_sample)
            backward = block + FP32_BYTES * fisher_rows * min(fisher_rows, WIDEST) + 3 * tokens * per_token
            backward += 2 * _scores(work, tokens, work.longest_sample)
            gradients = 2 * FP32_BYTES * min(work.tokens, BACKWARD_TOKENS) * work.width
            logits = 4 * FP32_BYTES * min(LOGITS_AT_ONCE, BACKWARD_BATCH_TOKENS * work.vocabulary)
            stages["backward"] = max(stages.get("backward", 0), gradients + max(backward, logits + embedding))
        if any(group.tuning_samples for group in groups):
            tuning = (
                kept + sum(hessians) + _TUNING_COPIES * FP32_BYTES * work.block_weights + 3 * work.batch * per_token
            )
            stages["tuning"] = max(stages.get("tuning", 0), tuning + 2 * scores)
        if work.tokens:
            is_copied = work.rereads_activations or work.itemsize == FP32_BYTES
            passing = block + stored * is_copied + along + embedding * (work.tokens > work.vocabulary) + sum(hessians)
            passing += scores + work.batch * (per_token + FP32_BYTES * work.widest * (work.itemsize < FP32_BYTES))
            stages["calibrating"] = max(stages["calibrating"], passing + work.tower_bytes)
        for number, group in enumerate(groups):
            stage: Stage = "solving" if group.has_hessian else "rounding"
            waiting = sum(hessians if group.needs_teacher else hessians[number:])
            stages[stage] = max(stages[stage], kept + waiting + _solving(group) * min(group.together, len(groups)))
    if work.held_out:
        logits = 5 * FP32_BYTES * min(work.held_out, LOGIT_TOKENS) * work.vocabulary
        resident = work.itemsize * work.width * work.widest if loads_one_layer_at_a_time(block, device) else block
        states = 2 * (along if on_accelerator else work.held_out * work.width * work.itemsize)
        tokens = min(work.held_out, max(BATCH_TOKENS, work.longest_held_out))
        passing = resident + work.tower_bytes + tokens * per_token + _scores(work, tokens, work.longest_held_out)
        stages["measuring"] = max(block, states + max(passing, logits + 2 * embedding))
    return stages


def _scores(work: Workload, tokens: int, length: int) -> int:
    """Eager attention has up to four copies of them at once, two of which may be in fp32, and a mask."""
    each = max(4 * work.itemsize, work.itemsize + 2 * FP32_BYTES)
    return tokens * length * (work.score_heads * each + work.itemsize) if work.score_heads else 0


def _solving(group: Group) -> int:
    """Beside the Hessians. Factoring takes three more of their size, of which the solver keeps two."""
    weights, square = FP32_BYTES * group.held_weights, FP32_BYTES * group.columns**2
    if not group.solvers:
        return group.weight_copies * weights
    return max(3 * square + weights, 2 * square + group.weight_copies * (1 + group.needs_teacher) * weights)


def saved_specs(plan: LayerPlan, options: Options) -> dict[str, Spec]:
    """A layer's tensors in the format that was asked for. Bitmasks count only the zeros that the recipe makes."""
    return layer_specs(plan, format_for(options.save_compressed, options.sparse_format))


def _as_saved(steps: Steps, output: Output, options: Options) -> dict[str, Spec]:
    specs = dict(output.specs)
    if options.sparse_format or not options.save_compressed:
        for plan in (plan for plan in steps.active if plan.quantization or plan.pruners):
            if all([specs.pop(key, None) for key in layer_specs(plan)]):  # noqa: C419 (Stacked experts have no keys.)
                specs |= saved_specs(plan, options)
    return specs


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
_ASYMMETRIC_PASSES, _BACKWARD_PASSES = 4.2, 4.5
"""What effort="best" costs for each token of those two, in forward passes."""


def duration(work: Workload, steps: Steps, options: Options, needs: Forecast, unsolved: float = 1.0) -> float:
    """`unsolved` is the share of the calibrated layers that the cache does not have."""
    fp32, native = flops(options.device, 4), flops(options.device, 2 if work.tries_fp16 else work.itemsize)
    groups = [group for block in work.groups for group in block]
    rounding_pace = _ROUNDED_PER_SECOND * min(torch.get_num_threads(), _USEFUL_THREADS)
    on_cuda = options.device.type == "cuda"
    rounding_pace = _ROUNDED_ON_A_GPU_PER_SECOND if on_cuda else rounding_pace
    passes = 1.0 + (steps.in_sequence or any(group.runs_twice for group in groups))
    if steps.follows_original:
        passes = (_ASYMMETRIC_PASSES if any(group.needs_teacher for group in groups) else 3) + bool(steps.smoothings)
        tuned = sum(max((group.tuning_samples for group in block), default=0) for block in work.groups) / work.blocks
        passes += 3 * tuned * work.sample_tokens / options.ranks / max(work.tokens, 1)
    if any(group.fisher_rows for group in groups):
        passes += _BACKWARD_PASSES
    attention = (
        work.sample_tokens * work.width * (2 if work.score_heads else 1)
    )  # A fused kernel skips the masked half.
    forward = 2 * work.blocks * (work.block_weights + attention) * (passes * work.tokens + 2 * work.held_out)
    forward += work.tower_flops + work.blocks * work.block_weights * passes * work.encoder_positions
    seconds = _START_SECONDS + needs.cut_seconds + _traffic_seconds(work, needs, passes, options.device)
    seconds += (forward + 4 * work.held_out * work.width * work.vocabulary) / native
    for group in groups:
        weights, square = group.rows * group.columns, group.columns**2
        seconds += 1.2 * work.tokens / group.stride * square * group.own_hessian / (native if on_cuda else fp32)
        solving = 2 * group.hessian_products * group.rows * square + 1.5 * group.solvers * square * group.columns
        pace = _SEARCHED_PER_SECOND if group.has_hessian and options.device.type == "cpu" else rounding_pace
        own = solving / fp32 + group.rounding_passes * weights / pace + group.solvers * group.columns * _COLUMN_SECONDS
        seconds += own * (unsolved if group.has_hessian else 1) / options.ranks
    return seconds


def _traffic_seconds(work: Workload, needs: Forecast, passes: float, device: torch.device) -> float:
    """Of the output, the weights, and the activations that do not stay where the work is done."""
    weights = (
        2 * work.blocks * work.block_weights * (1 + bool(work.held_out and (device.type == "cpu" or not work.tokens)))
    )
    spilled, in_ram = (
        work.blocks * (1 + passes) * size for size in (needs.activations_spilled, needs.activations_in_ram)
    )
    copied = weights + (spilled + in_ram) * (device.type != "cpu")
    return (needs.output_bytes + spilled) / DISK_BYTES_PER_SECOND + copied / _COPIED_BYTES_PER_SECOND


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


_REMEDIES = {
    "cutting": "use shorter calibration rows, or leave the cuts out",
    "transforming": "remove SpinQuantModifier",
    "backward": "use the default effort",
    "tuning": "use GPTQModifier in place of AutoRoundModifier",
    "training": "use shorter or fewer rows at once, gradient_checkpointing=True, optim='adafactor' or blockwise=True",
    "calibrating": "use shorter calibration rows or a smaller batch_size, or pick a recipe that needs no data",
    "solving": "pick a recipe that needs no data, such as fp8 or w8a16",
    "measuring": "use shorter rows, or pass evaluate=False",
    "rounding": "use scales by channel or group, and N:M or Wanda for pruning, which work on a few rows at a time",
}


def check_limits(needs: Forecast, options: Options) -> None:
    """Against `max_memory`."""
    limits = (
        ("RAM", needs.least_ram, options.max_ram),
        ("GPU memory", needs.least_on_device, options.max_device_memory),
    )
    for kind, needed, limit in limits:
        if limit and needed > limit:
            raise _refusal(needs, needed, kind, f"over max_memory's {format_size(limit)}", "Raise the limit")


def require_memory(needs: Forecast, options: Options) -> None:
    """Against what is free now, within the container's limit."""
    limits = [("RAM", needs.least_ram, free_ram(options))]
    if needs.device_bytes is not None:
        limits.append((f"memory on {options.device}", needs.least_on_device, capacity(options.device).free_bytes))
    for kind, needed, free in limits:
        if needed > free:
            raise _refusal(needs, needed, kind, f"and can have {format_size(free)}", "Free some")


def require_disk(needs: Forecast, is_main: bool, folder: Path, used: int) -> None:
    """`used` is what an earlier attempt has written there."""
    needed, free = (needs.disk_bytes if is_main else needs.activations_on_disk) - used, shutil.disk_usage(folder).free
    if needed > free:
        raise CheckpointError(
            f"This run needs {format_size(needed)} in {folder.parent}, whose disk has {format_size(free)} free. "
            "Free some space, or choose another disk."
        )


def _refusal(needs: Forecast, needed: int, kind: str, limit: str, first_remedy: str) -> WorkbenchError:
    is_fixed_cost = kind == "RAM" and needed < 1.2 * LIBRARY_BYTES
    remedy = (
        ": Python and its libraries take nearly all of that" if is_fixed_cost else f", or {_REMEDIES[needs.dearest]}"
    )
    return WorkbenchError(f"This run needs about {format_size(needed)} of {kind}, {limit}. {first_remedy}{remedy}.")
