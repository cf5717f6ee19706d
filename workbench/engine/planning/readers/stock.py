"""What stock transformers reads rightly, and the nearest thing that it does read."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from workbench.engine.planning.readers.obstacle import Obstacle
from workbench.engine.planning.steps import LayerPlan, Steps, by_scheme, names_of
from workbench.models.experts import Experts
from workbench.models.initialiser import needs_weights
from workbench.models.keys import split_weights
from workbench.models.skeleton import Skeleton
from workbench.recipe.schemes import QuantizationArgs, Scheme, named_scheme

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
