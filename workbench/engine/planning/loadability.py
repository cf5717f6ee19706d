"""Whether stock transformers will load what a plan writes, and which form it would load instead."""

from collections.abc import Iterator
from typing import Any

from workbench.engine.planning.output import by_scheme, expands_on_load, packs_table
from workbench.engine.planning.steps import LayerPlan, Steps, names_of
from workbench.errors import Notice
from workbench.models.experts import Experts
from workbench.models.skeleton import Skeleton

_DENSE = "For a form that it loads, pass save_compressed=False or use wb.decompress. wb.load opens this one."
_PLAIN = "wb.decompress makes a form that it loads, without the rounding of activations. wb.load opens this one."
_Obstacle = tuple[str, LayerPlan | None]


def transformers_notices(steps: Steps, skeleton: Skeleton, save_compressed: bool) -> Iterator[Notice]:
    quantized = [plan for plan in steps.layers.values() if plan.quantization]
    if not quantized and not steps.cache:
        return
    # The experts that transformers fuses as it loads them.
    experts = [plan for plan in steps.layers.values() if plan.layer.role == "expert" and not plan.layer.stacked]
    replaced = _replaces_experts(skeleton)
    # Dense weights keep a quantization_config for their activations, under which it expects packed experts.
    dense_fails = bool(experts or replaced) and bool(steps.cache or any(map(_rounds_activations, quantized)))
    if not save_compressed:
        obstacles: list[_Obstacle] = [("dense experts beside quantized activations", None)] * dense_fails
    else:
        obstacles = [*_layers(steps, quantized, replaced), *_experts(steps, experts)]
    for what, plan in obstacles:
        step = plan.quantization.step if plan and plan.quantization else None
        message = f"transformers cannot load {what}. {_PLAIN if dense_fails else _DENSE}"
        yield Notice("warning", message, step, None if step is None else "scheme")
    if any(map(_rounds_activations, experts)):
        yield Notice("note", "transformers does not quantize activations inside experts, so neither does our preview.")


def _layers(steps: Steps, quantized: list[LayerPlan], replaced: bool) -> Iterator[_Obstacle]:
    if not expands_on_load(steps):
        if tables := list(filter(packs_table, quantized)):
            hint = ", as it does an 8-bit table" * (not tables[0].tied_to)
            yield f"the packed table {names_of(tables)} beside other schemes{hint}", tables[0]
        if steps.initialiser_needs_weights:
            yield "this model packed, unless it has one scheme for weights alone: its initialiser reads weights", None
    if reshaped := [plan for plan in quantized if plan.layer.reshaped]:
        kind = "Conv1D layers" if reshaped[0].layer.transposed else "this model's experts"
        yield f"{kind} packed ({names_of(reshaped)})", reshaped[0]
    elif replaced:
        yield "this model's experts beside quantized layers", None


def _experts(steps: Steps, experts: list[LayerPlan]) -> Iterator[_Obstacle]:
    first = next((plan for plan in experts if plan.quantization), None)
    if first is None or first.quantization is None:
        # It decodes even plain experts by the first scheme, and only its FP8 decoder passes over them.
        main = next((plans[0].quantization for plans in by_scheme(steps)), None)
        if experts and not (main and _is_fp8(main.stored.weights)):
            yield "unquantized experts beside quantized layers, unless those are FP8", None
        return
    scheme, label = first.quantization.stored, first.quantization.label
    if any(not plan.quantization or plan.quantization.stored != scheme for plan in experts):
        yield "experts that differ in their schemes", first
    elif not (
        (scheme.format == "pack-quantized" and scheme.weights.symmetric)
        or (_is_fp8(scheme.weights) and scheme.weights.strategy in ("tensor", "channel"))
    ):
        read = "symmetric packed integers (W4A16, W8A16) and FP8 by tensor or channel"
        yield f"experts stored as {label}; it reads {read}", first
    elif any(args and args.dynamic is not True for args in (scheme.input_activations, scheme.output_activations)):
        yield "the activation scales of experts: it reports them as unexpected keys, and runs without them", first


def _replaces_experts(skeleton: Skeleton) -> bool:
    """transformers gives some classes other experts as soon as anything is quantized."""
    if not skeleton.stacks:
        return False
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as patched

    kinds = {module.replaces for module in skeleton.model.modules() if isinstance(module, Experts)}
    return any("compressed-tensors" in patched[kind]["quantization_methods"] for kind in kinds & patched.keys())


def _rounds_activations(plan: LayerPlan) -> bool:
    found = plan.quantization
    return bool(found and (found.scheme.input_activations or found.scheme.output_activations))


def _is_fp8(weights: Any) -> bool:
    return bool(weights and weights.type == "float" and weights.num_bits == 8)
