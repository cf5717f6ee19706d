"""Describing a planned output to its format, and asking the format which runtimes load it."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

from workbench.formats.interface import Format, Obstacle
from workbench.formats.output_model import Architecture, Names, OutputLayer, OutputModel, Runtime
from workbench.formats.reading import WORKING_FORMAT
from workbench.formats.reshaping import Reshaping
from workbench.models.conversion import split_weights
from workbench.models.experts import Experts
from workbench.models.loading import initialiser_reads_weights
from workbench.models.skeleton import Skeleton
from workbench.planning.layer_plan import LayerPlan, Steps, fused_siblings
from workbench.planning.model_info import ModelInfo
from workbench.planning.runtimes import RUNTIMES, TITLES
from workbench.recipe.schemes import QuantizationArgs, Scheme, named_scheme

_USUAL_GROUP, _FINEST_GROUP = 128, 32


def obstacles(model: OutputModel, runtime: str, output_format: Format = WORKING_FORMAT) -> Iterator[Obstacle]:
    """Yield the reasons why a runtime would not load the model in a format. Workbench loads all that it writes."""
    if runtime != "workbench":
        yield from output_format.obstacles(model, runtime_named(runtime))


def for_experts(scheme: Scheme, stored: Any) -> Scheme | None:
    """Return the nearest scheme of the same bits in which transformers loads experts, or None if it loads this one."""
    weights = scheme.weights
    if weights is None or WORKING_FORMAT.loads_experts(stored):
        return None
    if weights.type == "float" and weights.num_bits == 8:
        return named_scheme("FP8_DYNAMIC")
    size = max(weights.group_size or _USUAL_GROUP, _FINEST_GROUP)
    return Scheme(weights=QuantizationArgs(num_bits=weights.num_bits, strategy="group", group_size=size))


def runtime_named(name: str) -> Runtime:
    return Runtime(name, TITLES[name], RUNTIMES[name])


def output_model(steps: Steps, skeleton: Skeleton, runtime: str) -> OutputModel:
    """Describe the model that the steps will make, for the named runtime."""
    by_name = {name: _output_layer(plan) for name, plan in steps.layers.items()}
    layers = list(by_name.values())
    siblings = [[by_name[plan.layer.name] for plan in plans] for plans in fused_siblings(list(steps.layers.values()))]
    kv_cache = steps.cache.args.stored() if steps.cache else None
    return OutputModel(layers, siblings, kv_cache, _reshaped(layers, skeleton), architecture_of(skeleton), runtime)


def _output_layer(plan: LayerPlan) -> OutputLayer:
    layer, quantization = plan.layer, plan.quantization
    return OutputLayer(
        name=layer.name,
        key=layer.key,
        block=layer.block,
        role=layer.role,
        is_embedding=layer.is_embedding,
        is_in_experts=Experts.__name__ in layer.address.ancestor_classes,
        transposed=layer.transposed,
        stacked=layer.stacked,
        is_tied=plan.tied_to is not None,
        scheme=quantization.stored if quantization else None,
        label=quantization.label if quantization else None,
    )


def _reshaped(layers: list[OutputLayer], skeleton: Skeleton) -> dict[str, Reshaping]:
    quantized = {f"{layer.key}.weight": layer for layer in layers if layer.scheme is not None}
    stacks = {key: shape for key, shape in skeleton.stacks.items() if quantized.keys() & shape.matrices(key)}
    return stacks | {key: Reshaping(transposed=True) for key, layer in quantized.items() if layer.transposed}


def architecture_of(skeleton: Skeleton) -> Architecture:
    return Architecture(
        model_type=skeleton.model.config.model_type,
        dtype=skeleton.dtype,
        split_weights=split_weights(skeleton.model),
        replaces_experts=_replaces_experts(skeleton),
        initialiser_reads=cache(partial(initialiser_reads_weights, skeleton.model)),
        bypassing_loader=skeleton.task.bypassing_loader,
    )


def _replaces_experts(skeleton: Skeleton) -> bool:
    if not skeleton.stacks:
        return False
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as patched

    kinds = {module.replaces for module in skeleton.model.modules() if isinstance(module, Experts)}
    return any("compressed-tensors" in patched[kind]["quantization_methods"] for kind in kinds & patched.keys())


def names_in_runtimes(info: ModelInfo) -> Names:
    return Names(
        by_class={auto_class: naming.names for auto_class, naming in info.namings.items()},
        others_by_class={auto_class: naming.others for auto_class, naming in info.namings.items()},
        fused=info.fused_names,
        routers=_routers(info.skeleton),
        unloaded=_unloaded(info.skeleton),
    )


def _routers(skeleton: Skeleton) -> list[str]:
    """Return the name and the key of each module beside a block's experts that has a weight but is no Linear."""
    modules = dict(skeleton.model.named_modules())
    routers = []
    for name, module in modules.items():
        is_beside_experts = f"{name.rpartition('.')[0]}.experts" in modules
        if is_beside_experts and f"{name}.weight" in skeleton.keys and "Linear" not in type(module).__name__:
            routers += [name, skeleton.key_of(name)]
    return routers


def _unloaded(skeleton: Skeleton) -> Mapping[str, str | None]:
    matrices = [key.removesuffix(".weight") for key in skeleton.extra_keys if len(skeleton.weights[key].shape) > 1]
    if not matrices:
        return {}
    loaded = {module for key in skeleton.keys.values() for module in _modules_above(key)}
    return {name: next((module for module in _modules_above(name) if module not in loaded), None) for name in matrices}


def _modules_above(key: str) -> Iterator[str]:
    """Yield the outermost first."""
    return (key[:end] for end, letter in enumerate(key) if letter == ".")
