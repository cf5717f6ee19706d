"""What vLLM and SGLang have kernels for, as read in vLLM 0.36 and SGLang 1.0."""

from collections.abc import Iterator
from typing import Any

from workbench.engine.budget.runtimes import RUNTIMES, TITLES
from workbench.engine.planning.readers.obstacle import Obstacle
from workbench.engine.planning.steps import LayerPlan, Steps, by_scheme, fused_siblings, names_of
from workbench.errors import some

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_FP4 = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_Verdict = tuple[str, bool]
"""A reason, and whether it holds on every GPU."""


def server_obstacles(steps: Steps, runtime: str, is_packed: bool) -> Iterator[Obstacle]:
    title = TITLES[runtime]
    if steps.cache and (steps.cache.args.type != "float" or steps.cache.args.num_bits != 8):
        yield Obstacle(f"{title} has no KV cache of integers, or of fewer than 8 bits", "Use FP8 in kv_cache_scheme")
    if not is_packed:
        return
    yield from _unlike(title, steps)
    unserved: dict[_Verdict, list[LayerPlan]] = {}
    for plans in by_scheme(steps):
        for plan in {plan.layer.role == "expert": plan for plan in reversed(plans)}.values():
            if verdict := _unserved(plan, runtime):
                unserved.setdefault(verdict, []).append(plan)
    for (reason, is_certain), plans in unserved.items():
        labels = some(dict.fromkeys(plan.quantization.label for plan in plans if plan.quantization))
        what = f"{title} {'cannot' if is_certain else 'may not'} load {labels}: {reason}"
        yield Obstacle(what, "", plans[0], "scheme", is_certain)
    quantized = [plan for plan in steps.layers.values() if plan.quantization]
    for plan in (plan for plan in quantized if plan.tied_to):
        yield Obstacle(
            f"{title} cannot load {plan.layer.name} quantized while it is the head too", "", plan, "keep_tied"
        )
    if runtime == "sglang" and (tables := [plan for plan in quantized if plan.layer.role == "embedding"]):
        yield Obstacle(f"{title} cannot load the quantized table {names_of(tables)}", "", tables[0], "targets")
    if reshaped := [plan for plan in quantized if plan.layer.reshaped]:
        is_stacked = reshaped[0].layer.stacked
        what = "cannot load this model's experts" if is_stacked else "is not known to load Conv1D layers"
        yield Obstacle(f"{title} {what} packed", "", reshaped[0], "scheme", is_certain=is_stacked)


def _unlike(title: str, steps: Steps) -> Iterator[Obstacle]:
    plans = list(steps.layers.values())
    experts: dict[int | None, list[LayerPlan]] = {}
    for plan in (plan for plan in plans if plan.layer.role == "expert"):
        experts.setdefault(plan.layer.block, []).append(plan)
    for siblings in (*fused_siblings(plans), *experts.values()):
        if len({plan.quantization and plan.quantization.label for plan in siblings}) > 1:
            what = f"{title} fuses {names_of(siblings)}, and cannot load them under different schemes"
            yield Obstacle(what, "Give them one", next(plan for plan in siblings if plan.quantization), "targets")
            return


def _unserved(plan: LayerPlan, runtime: str) -> _Verdict | None:
    assert plan.quantization
    scheme, is_vllm = plan.quantization.stored, runtime == "vllm"
    weights, inputs = scheme.weights, scheme.input_activations
    if weights is None or scheme.output_activations:
        return "its kernels quantize weights, or weights and inputs", weights is None or not is_vllm
    if scheme.format not in (*_FORMATS, *_FP4):
        return f"it has no kernels for {scheme.format} on most GPUs", not is_vllm
    if weights.scale_dtype:
        return None
    if weights.type == "float":
        return _unserved_fp8(weights)
    if weights.strategy == "block":
        return "its block kernels are for FP8", True
    if inputs is None or scheme.format == "pack-quantized":
        if weights.num_bits not in RUNTIMES[runtime]:
            return "its usual integer kernels are for 4 and 8 bits", not is_vllm
        if weights.strategy == "tensor" or (weights.group_size or 32) < 32:
            return "its kernels for packed integers take a scale for each channel, or for groups of 32, 64 or 128", True
        return ("only some of its kernels quantize the inputs of packed integers", not is_vllm) if inputs else None
    if inputs.num_bits < 8 or inputs.type != "int" or weights.num_bits < 8:
        return "its usual kernels for integer activations take 8 bits on both sides", not is_vllm
    if not weights.symmetric or weights.group_size:
        return "its W8A8 kernels take symmetric weights, with a scale for each channel or one for all", True
    if plan.layer.role == "expert" and not is_vllm:
        return "it has no GPU kernel for W8A8 experts", True
    return None


def _unserved_fp8(weights: Any) -> _Verdict | None:
    if weights.strategy == "group":
        return "its FP8 kernels take a scale for each channel, each block or the whole matrix", True
    if weights.strategy == "block" and list(weights.block_structure) != [128, 128]:
        return "its block kernels are for 128x128", False
    return None
