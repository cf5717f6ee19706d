"""The checkpoint that a plan will write: every tensor's shape, and the config that tells readers what they are."""

from dataclasses import asdict, dataclass
from typing import Any

from workbench.checkpoint.dense import dense_config
from workbench.checkpoint.lazy import Spec
from workbench.checkpoint.packing import activation_specs, weight_specs
from workbench.checkpoint.reshaped import RESHAPED, Reshaping, as_held
from workbench.engine.planning.readers.spelling import spell
from workbench.engine.planning.readers.stock import expands_on_load, needs_bfloat16, stock_obstacles
from workbench.engine.planning.selection import Selection
from workbench.engine.planning.steps import LayerPlan, Steps
from workbench.engine.planning.survey import Survey
from workbench.models.classes import untied
from workbench.models.skeleton import Skeleton


@dataclass(frozen=True)
class Output:
    specs: dict[str, Spec]
    config: dict[str, Any]
    stacks: dict[str, Reshaping]
    """The tensors that keep all their experts in them, because none of those is quantized."""


def lay_out(selection: Selection, steps: Steps, survey: Survey) -> Output:
    skeleton = survey.skeleton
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
        if key in plans and (quantization := plans[key].quantization):
            found = layer_specs(plans[key])
            stored |= _with_source_scales(found, skeleton) if quantization.method == "kept" else found
        else:
            stored[key] = spec
    if steps.cache:
        for module, kind in ((module, kind) for module in steps.cache.modules for kind in "kv"):
            found = activation_specs(steps.cache.args.stored(), kind, skeleton.dtype, steps.cache.heads)
            found = {f"{skeleton.key_of(module)}.{name}": spec for name, spec in found.items()}
            stored |= _with_source_scales(found, skeleton) if steps.cache.kept else found
    if steps.cache or any(plan.quantization for plan in plans.values()):
        config = {**config, "quantization_config": spell(steps, survey, stored)}
        config["quantization_config"] |= {"dequantize": True} if expands_on_load(steps, skeleton) else {}
    if (
        selection.runtime == "transformers"
        and needs_bfloat16(steps, skeleton)
        and not any(stock_obstacles(steps, skeleton))
    ):
        config = _in_bfloat16(config)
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


def _with_source_scales(specs: dict[str, Spec], skeleton: Skeleton) -> dict[str, Spec]:
    """Scales that are kept keep their dtype too, which need not be the one that the source's config names."""
    source = skeleton.checkpoint.tensors
    return specs | {
        key: Spec(spec.shape, source[key].dtype)
        for key, spec in specs.items()
        if key.endswith("_scale") and key in source and min(spec.dtype.itemsize, source[key].dtype.itemsize) > 1
    }


def _in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _in_bfloat16(config["text_config"])} if config.get("text_config") else {}
    return {**{key: value for key, value in config.items() if key != "torch_dtype"}, **inner, "dtype": "bfloat16"}
