"""The memory and the disk that a plan will take, from shapes alone."""

import math
from dataclasses import dataclass

import torch

from workbench.checkpoint.lazy import Spec
from workbench.checkpoint.writer import stored_bytes
from workbench.engine.options import Options
from workbench.engine.planning.output import Output, layer_specs
from workbench.engine.planning.steps import LayerPlan, Steps, fused_siblings
from workbench.errors import WorkbenchError
from workbench.models.devices import compute_dtype
from workbench.models.skeleton import Skeleton
from workbench.units import format_size

LIBRARY_BYTES = 560_000_000
"""Python with torch, transformers, compressed-tensors and a tokenizer loaded."""
_SOLVER_COPIES = 5
_ROUNDING_COPIES = 4
_FP32 = 4


@dataclass(frozen=True)
class Forecast:
    output_bytes: int
    ram_bytes: int
    device_bytes: int | None


def forecast(
    steps: Steps, skeleton: Skeleton, blocks: list[str], output: Output, options: Options, tokens: int, batch: int
) -> Forecast:
    """For `tokens` of calibration, of which `batch` pass at a time."""
    config = skeleton.model.config.get_text_config()
    itemsize = compute_dtype(options.device, skeleton.dtype).itemsize
    block = itemsize * max(sum(p.numel() for p in skeleton.model.get_submodule(name).parameters()) for name in blocks)
    groups = fused_siblings(steps.active)
    stack = max((sum(plan.layer.rows * plan.layer.columns for plan in group) for group in groups), default=0)
    work = _ROUNDING_COPIES * _FP32 * stack
    if steps.needs_data:
        widest = max((plan.layer.columns for plan in steps.active), default=config.hidden_size)
        hessians: dict[int | None, int] = {}
        for first, *_ in groups:
            hessians[first.layer.block] = hessians.get(first.layer.block, 0) + _FP32 * first.layer.columns**2
        solving = _FP32 * (_SOLVER_COPIES * stack + 3 * widest**2)
        work = block + max(hessians.values(), default=0) + max(solving, 6 * _FP32 * batch * widest)
    if options.evaluate:
        work = max(work, block + 5 * _FP32 * 128 * config.vocab_size)
    ram = LIBRARY_BYTES + tokens * config.hidden_size * itemsize
    on_cpu = options.device.type == "cpu"
    size = stored_bytes(_as_saved(steps, output, options), options.max_shard_size)
    return Forecast(size, ram + work * on_cpu, None if on_cpu else work)


def check_limits(found: Forecast, options: Options) -> None:
    limits = (("RAM", found.ram_bytes, options.max_ram), ("GPU memory", found.device_bytes, options.max_device_memory))
    for kind, needed, limit in limits:
        if needed and limit and needed > limit:
            raise WorkbenchError(
                f"This run needs about {format_size(needed)} of {kind}, over max_memory's {format_size(limit)}. "
                "Raise the limit, use fewer or shorter calibration rows, or pick a recipe that needs no data."
            )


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
