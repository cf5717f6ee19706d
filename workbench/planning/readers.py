"""What stock transformers, vLLM 0.36 and SGLang 1.0 read rightly, and why they would not read a checkpoint."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from workbench.errors import Notice, some
from workbench.models.conversion import split_weights
from workbench.models.experts import Experts
from workbench.models.loading import needs_weights
from workbench.models.skeleton import Skeleton
from workbench.planning.layer_plan import LayerPlan, Steps, by_scheme, fused_siblings, names_of
from workbench.planning.runtimes import RUNTIMES, TITLES
from workbench.recipe.schemes import QuantizationArgs, Scheme, named_scheme


@dataclass(frozen=True)
class Obstacle:
    what: str
    remedy: str = ""
    plan: LayerPlan | None = None
    setting: str | None = None
    """The one to change, in the step that quantizes `plan`."""
    is_certain: bool = True
    """False where it depends on the GPU, or is not known."""

    def warning(self, consequence: str = "") -> Notice:
        step = self.plan.quantization.step if self.plan and self.plan.quantization else None
        message = " ".join(f"{part}." for part in (self.what, consequence or self.remedy) if part)
        return Notice("warning", message, step, None if step is None else self.setting)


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


_USUAL_GROUP, _FINEST_GROUP = 128, 32


def stock_obstacles(steps: Steps, skeleton: Skeleton) -> Iterator[Obstacle]:
    """To the packed form."""
    quantized = [plan for plan in steps.layers.values() if plan.quantization]
    if quantized or steps.cache:
        for what, plan in (*_layers(steps, skeleton, quantized), *_experts(steps)):
            yield Obstacle(f"transformers cannot load {what}", "", plan, "scheme")


def expands_on_load(steps: Steps, skeleton: Skeleton) -> bool:
    """transformers reads some files only by expanding everything as it loads, under one scheme of weights alone."""
    groups = by_scheme(steps)
    if len(groups) != 1 or steps.cache or rounds_activations(groups[0][0]):
        return False
    return _can_expand(groups[0], skeleton) and (
        any(map(_packs_table, groups[0]))
        or _decodes_to_other_dtype(steps, skeleton)
        or _is_initialised(steps, skeleton)
    )


def needs_bfloat16(steps: Steps, skeleton: Skeleton) -> bool:
    """Whether transformers runs the checkpoint only if its config asks for that dtype."""
    return _decodes_to_other_dtype(steps, skeleton) and not expands_on_load(steps, skeleton)


def for_experts(scheme: Scheme, stored: Any) -> Scheme | None:
    """The nearest scheme of the same bits in which transformers reads experts; None if it reads this one."""
    weights = scheme.weights
    if weights is None or _reads_experts_as(stored):
        return None
    if _is_fp8(weights):
        return named_scheme("FP8_DYNAMIC")
    size = max(weights.group_size or _USUAL_GROUP, _FINEST_GROUP)
    return Scheme(weights=QuantizationArgs(num_bits=weights.num_bits, strategy="group", group_size=size))


def rounds_activations(plan: LayerPlan) -> bool:
    found = plan.quantization
    return bool(found and (found.scheme.input_activations or found.scheme.output_activations))


def replaces_experts(skeleton: Skeleton) -> bool:
    """transformers gives some classes other experts as soon as anything is quantized."""
    if not skeleton.stacks:
        return False
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as patched

    kinds = {module.replaces for module in skeleton.model.modules() if isinstance(module, Experts)}
    return any("compressed-tensors" in patched[kind]["quantization_methods"] for kind in kinds & patched.keys())


def _layers(steps: Steps, skeleton: Skeleton, quantized: list[LayerPlan]) -> Iterator[tuple[str, LayerPlan | None]]:
    if not expands_on_load(steps, skeleton):
        if tables := list(filter(_packs_table, quantized)):
            hint = ", as it does an 8-bit table" * (not tables[0].tied_to)
            yield f"the packed table {names_of(tables)} beside other schemes{hint}", tables[0]
        if _is_initialised(steps, skeleton):
            yield "this model packed in this way, since its initialiser reads weights", None
    if reshaped := [plan for plan in quantized if plan.layer.reshaped]:
        kind = "Conv1D layers" if reshaped[0].layer.transposed else "this model's experts"
        yield f"{kind} packed ({names_of(reshaped)})", reshaped[0]
    elif replaces_experts(skeleton):
        yield "this model's experts beside quantized layers", None
    if skeleton.model.config.model_type == "ctrl" and skeleton.dtype != torch.float32:
        yield "CTRL packed in 16 bits, since its positions then stay in float32", None
    for part in split_weights(skeleton.model):
        if not any(re.search(f"{part}$", f"{plan.layer.name}.weight") for plan in quantized):
            yield f"this model packed while {part} is not, since it splits that from a larger weight", None


def _experts(steps: Steps) -> Iterator[tuple[str, LayerPlan | None]]:
    """Of those that transformers fuses as it loads them, a tower's too."""
    experts = [plan for plan in steps.layers.values() if Experts.__name__ in plan.layer.address.ancestor_classes]
    experts = [plan for plan in experts if not plan.layer.stacked]
    first = next((plan for plan in experts if plan.quantization), None)
    if first is None or first.quantization is None:
        return
    if len({plan.quantization and plan.quantization.label for plan in experts}) > 1:
        yield "experts that differ in their schemes", first
    elif not _reads_experts_as(first.quantization.stored):
        read = "symmetric packed integers (W4A16, W8A16) and FP8 by tensor or channel, without calibrated scales"
        yield f"experts stored as {first.quantization.label}; it reads {read}", first


def _reads_experts_as(stored: Any) -> bool:
    if any(args and args.dynamic is not True for args in (stored.input_activations, stored.output_activations)):
        return False
    if _is_fp8(stored.weights):
        return stored.weights.strategy in ("tensor", "channel")
    return bool(stored.format == "pack-quantized" and stored.weights.symmetric)


def _can_expand(plans: list[LayerPlan], skeleton: Skeleton) -> bool:
    """It cannot both split and expand, and it takes a module whose name ends in "weight" for the parameter."""
    return not (split_weights(skeleton.model) or any("weight." in f"{plan.layer.name}." for plan in plans))


def _packs_table(plan: LayerPlan) -> bool:
    found = plan.quantization
    return plan.layer.role == "embedding" and found is not None and "pack" in found.stored.format


def _decodes_to_other_dtype(steps: Steps, skeleton: Skeleton) -> bool:
    """compressed-tensors decodes the FP4 and MX formats to bfloat16, whatever the model runs in."""
    grids = (plan.quantization.scheme.weights for plan in steps.layers.values() if plan.quantization)
    return skeleton.dtype != torch.bfloat16 and any(weights and weights.scale_dtype for weights in grids)


def _is_initialised(steps: Steps, skeleton: Skeleton) -> bool:
    """Whether the class's initialiser reads a weight that is packed. Experts and Conv1D layers keep theirs."""
    plain = [plan for plan in steps.layers.values() if plan.layer.role != "expert" and not plan.layer.reshaped]
    packed = tuple(plan.layer.name for plan in plain if plan.quantization and "pack" in plan.quantization.stored.format)
    if packed not in steps.initialiser_reads:
        steps.initialiser_reads[packed] = needs_weights(skeleton.model, packed)
    return steps.initialiser_reads[packed]


def _is_fp8(weights: Any) -> bool:
    return bool(weights and weights.type == "float" and weights.num_bits == 8)
