"""The checkpoint that a plan will write: every tensor's shape, and the config that tells readers what they are."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from workbench.checkpoint.dense import dense_config
from workbench.checkpoint.lazy import Spec
from workbench.checkpoint.packing import activation_specs, weight_specs
from workbench.checkpoint.reshaped import RESHAPED, Reshaping, as_held
from workbench.engine.planning.selection import Selection
from workbench.engine.planning.steps import LayerPlan, Steps
from workbench.models.classes import untied
from workbench.models.skeleton import Skeleton


@dataclass(frozen=True)
class Output:
    specs: dict[str, Spec]
    config: dict[str, Any]
    stacks: dict[str, Reshaping]
    """The tensors that keep all their experts in them, because none of those is quantized."""


def lay_out(selection: Selection, steps: Steps, skeleton: Skeleton) -> Output:
    config = dense_config(skeleton.checkpoint.config)
    plans = {f"{plan.layer.key}.weight": plan for plan in steps.layers.values()}
    reshaped = _reshaped(steps, skeleton)
    stacks = {key: shape for key, shape in skeleton.stacks.items() if key not in reshaped}
    specs = {key: Spec(tensor.shape, tensor.dtype) for key, tensor in as_held(skeleton.weights, stacks).items()}
    tied = (key for pair in skeleton.ties.items() for key in pair if key in plans and not plans[key].tied_to)
    changed = [plans[key].layer.name for key in tied if plans[key].changes or plans[key].quantization]
    if changed:
        specs |= {key: specs[shared] for key, shared in skeleton.ties.items()}
        config = untied(config)
        selection.note(None, f"{changed[0]} changes, so the head and the embedding table are no longer one tensor.")
    else:
        specs = {key: spec for key, spec in specs.items() if key not in skeleton.ties}

    stored: dict[str, Spec] = {}
    for key, spec in specs.items():
        stored |= layer_specs(plans[key]) if key in plans and plans[key].quantization else {key: spec}
    if steps.cache:
        for module, kind in ((module, kind) for module in steps.cache.modules for kind in "kv"):
            found = activation_specs(steps.cache.args.stored(), kind, skeleton.dtype, steps.cache.heads)
            stored |= {f"{skeleton.key_of(module)}.{name}": spec for name, spec in found.items()}
    if steps.cache or any(plan.quantization for plan in plans.values()):
        config = {**config, "quantization_config": _quantization_config(steps, skeleton)}
    if reshaped:
        config["quantization_config"][RESHAPED] = {key: asdict(shape) for key, shape in reshaped.items()}
    return Output(stored, config, stacks)


def _reshaped(steps: Steps, skeleton: Skeleton) -> dict[str, Reshaping]:
    """The tensors that are stored in another shape than the model's, because they are quantized."""
    layers = {f"{plan.layer.key}.weight": plan.layer for plan in steps.layers.values() if plan.quantization}
    found = {key: shape for key, shape in skeleton.stacks.items() if not layers.keys().isdisjoint(shape.matrices(key))}
    return found | {key: Reshaping(transposed=True) for key, layer in layers.items() if layer.transposed}


def layer_specs(plan: LayerPlan) -> dict[str, Spec]:
    """What stands in the files for a layer's weight, by key."""
    layer = plan.layer
    specs = {"weight": Spec((layer.rows, layer.columns), layer.dtype)}
    if plan.quantization:
        scheme = plan.quantization.stored
        specs = weight_specs(scheme, layer.rows, layer.columns, layer.dtype) if scheme.weights else specs
        specs |= activation_specs(scheme.input_activations, "input", layer.dtype)
        specs |= activation_specs(scheme.output_activations, "output", layer.dtype)
    return {f"{layer.key}.{name}": spec for name, spec in specs.items()}


def by_scheme(steps: Steps) -> list[list[LayerPlan]]:
    """The quantized layers, grouped by how they are stored, the largest group first."""
    groups: dict[str, list[LayerPlan]] = {}
    quantized = [(plan, plan.quantization.stored) for plan in steps.layers.values() if plan.quantization]
    spelled = {key: repr(stored) for key, stored in {id(stored): stored for _, stored in quantized}.items()}
    for plan, stored in quantized:
        groups.setdefault(spelled[id(stored)], []).append(plan)
    return sorted(groups.values(), key=len, reverse=True)


def packs_table(plan: LayerPlan) -> bool:
    found = plan.quantization
    return plan.layer.role == "embedding" and found is not None and "pack" in found.stored.format


def expands_on_load(steps: Steps) -> bool:
    """transformers reads some files only by expanding everything as it loads, under one scheme of weights alone."""
    groups = by_scheme(steps)
    if len(groups) != 1 or steps.cache or not (steps.initialiser_needs_weights or any(map(packs_table, groups[0]))):
        return False
    assert groups[0][0].quantization
    scheme = groups[0][0].quantization.scheme
    return not scheme.input_activations and not scheme.output_activations


def _quantization_config(steps: Steps, skeleton: Skeleton) -> dict[str, Any]:
    import compressed_tensors

    groups = by_scheme(steps)
    plain = [plan for plan in steps.layers.values() if not plan.quantization and plan.layer.role != "embedding"]
    # Readers take the closest match, so the main scheme can claim every Linear that nothing else names.
    by_class = bool(groups) and len(groups[0]) >= len(plain)
    written = {}
    for number, plans in enumerate(groups):
        assert plans[0].quantization
        targets = _targets(plans, by_class and not number, len(groups))
        written[f"group_{number}"] = {**plans[0].quantization.stored.model_dump(mode="json"), "targets": targets}
    formats = Counter(group["format"] for group in written.values() if group["format"] != "dense")
    ignore = [name for plan in plain for name in plan.layer.address.names] + _routers(skeleton) if by_class else []
    return {
        "quant_method": "compressed-tensors",
        "format": next(iter(formats), "dense") if len(formats) < 2 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": written,
        "ignore": list(dict.fromkeys(ignore)),
        "kv_cache_scheme": steps.cache.args.stored().model_dump(mode="json") if steps.cache else None,
        "version": compressed_tensors.__version__,
        **({"dequantize": True} if expands_on_load(steps) else {}),
    }


def _targets(plans: list[LayerPlan], by_class: bool, schemes: int) -> list[str]:
    # To vLLM the head is no Linear.
    named = [plan.layer for plan in plans if not by_class or plan.layer.role in ("embedding", "head")]
    names = [name for layer in named if layer.role != "expert" for name in layer.address.names]
    # transformers takes the experts' scheme from the group that has a pattern with "experts" in it.
    experts = [plan.layer for plan in plans if plan.layer.role == "expert" and (schemes > 1 or not by_class)]
    spellings = "|".join(re.escape(name) for layer in experts for name in layer.address.names)
    if by_class and experts:
        spellings = "|".join(re.escape(name) for name in experts[0].address.names)
    return ["Linear"] * by_class + names + [f"re:(?:{spellings})$"] * bool(experts)


def _routers(skeleton: Skeleton) -> list[str]:
    """transformers gives routers classes of their own, but to vLLM they are Linear."""
    modules = dict(skeleton.model.named_modules())
    siblings = [name for name in modules if f"{name.rpartition('.')[0]}.experts" in modules]
    routers = [
        name for name in siblings if f"{name}.weight" in skeleton.keys and "Linear" not in type(modules[name]).__name__
    ]
    return [spelling for name in routers for spelling in (name, skeleton.key_of(name))]
