"""The quantization that a source has already, and how much of it the output keeps."""

from typing import Any

from pydantic import ValidationError

from workbench.algorithms.base import NEAREST
from workbench.errors import some
from workbench.formats.blocks import stored_types
from workbench.formats.compressed_tensors.config import quantization_config
from workbench.formats.compressed_tensors.layers import QuantizedLayer
from workbench.formats.reading import quantized_layers, source_format_of, source_weights
from workbench.models.skeleton import Skeleton
from workbench.planning import schemes
from workbench.planning.layer_plan import LayerPlan, Quantization, Steps, StepsBuilder
from workbench.planning.quantization import for_layer, quantize_cache, share
from workbench.planning.readers import obstacles, output_model
from workbench.planning.selection import Selection
from workbench.recipe.schemes import QuantizationArgs, Scheme

_OF_THE_GRID = QuantizationArgs.model_fields.keys() - {"actorder", "observer", "observer_kwargs"}
_FATES = {
    "replaced": "are quantized in the source already, and are rounded a second time. The original would do better",
    "changed": "are quantized in the source, and are rounded to the same scheme again after they change",
    "reordered": "have reordered groups in the source, which today's readers reject, so they are rounded again",
    "converted": "are quantized in the source, but transformers splits or joins them, so their scheme is not kept",
    "dense": "have a scheme in the source that Workbench does not write, so they are saved dense",
    "unloaded": "are quantized in the source, but transformers does not load them, so they are saved dense",
}


def inherit(selection: Selection, steps: StepsBuilder, skeleton: Skeleton) -> None:
    """A layer keeps its scheme unless the recipe gives it another, and its very codes unless the recipe changes it."""
    config, source_format = quantization_config(skeleton.checkpoint.config), source_format_of(skeleton.checkpoint)
    if config is None:
        if source_format and not selection.target:
            _inherit_translated(selection, steps, skeleton)
        elif source_format or stored_types(skeleton.checkpoint.config):
            selection.warn(None, "The source is quantized already, so its errors stay. Its original would do better.")
        return
    stored = quantized_layers(skeleton.checkpoint)
    if steps.tied:
        embedding, head = (steps[layer] for layer in steps.tied)
        is_untouched = not any(plan.algorithms or plan.quantization for plan in (embedding, head))
        if is_untouched and embedding.layer.key in stored and head.layer.key not in stored:
            share(steps, *steps.tied)
    fates: dict[str, list[str]] = {}
    for plan in list(steps.layers.values()):
        layer = stored.get(plan.layer.key)
        if plan.tied_to and plan.layer.role == "head":
            continue
        if group := layer.group if layer else _activations_only(plan, config):
            fates.setdefault(_inherit(plan, group, layer, steps), []).append(plan.layer.name)
    if converted := [key for key in stored if f"{key}.weight" not in skeleton.weights]:
        fates["converted"] = converted
    _tell(selection, fates)
    if config.get("kv_cache_scheme") and steps.cache is None:
        tensors = skeleton.checkpoint.tensors
        kept = not (steps.smoothings or steps.transforms) and any(key.endswith(".k_scale") for key in tensors)
        try:
            steps.cache = quantize_cache(skeleton.model, _args(config["kv_cache_scheme"]), kept)
        except (schemes.Misfit, ValidationError):
            selection.warn(None, "The source's kv_cache_scheme is not one that Workbench writes, and is left out.")


def _inherit_translated(selection: Selection, steps: StepsBuilder, skeleton: Skeleton) -> None:
    """The layers of another tool's format keep their scheme where the output can hold it, and its runtime load it."""
    weights = source_weights(skeleton.checkpoint)
    stored = {key: layer for weight in weights for key, layer in weight.translate().items()}
    names = {weight.name for weight in weights}
    are_stacks_quantized = any(len(weight.dense.shape) > 2 for weight in weights)
    fates: dict[str, list[str]] = {}
    for plan in list(steps.layers.values()):
        key = f"{plan.layer.key}.weight"
        if plan.tied_to and plan.layer.role == "head":
            continue
        if layer := stored.get(plan.layer.key):
            fate = _inherit(plan, layer.group, layer, steps)
        elif key in names or (are_stacks_quantized and plan.layer.role == "expert"):
            fate = "replaced" if plan.quantization else "dense"
        else:
            continue
        fates.setdefault(fate, []).append(plan.layer.name)
    if converted := [name for name in names - skeleton.weights.keys() if name.endswith(".weight")]:
        fates["converted"] = sorted(name.removesuffix(".weight") for name in converted)
    if unloaded := [key.removesuffix(".weight") for key in skeleton.extra_keys if key in names]:
        fates["unloaded"] = unloaded
    dropped = _drop_unloadable(selection, steps, skeleton, [*fates.get("kept", ()), *fates.get("changed", ())])
    _tell(selection, {fate: [name for name in layers if name not in dropped] for fate, layers in fates.items()})


def _drop_unloadable(selection: Selection, steps: StepsBuilder, skeleton: Skeleton, inherited: list[str]) -> set[str]:
    """Leave dense those of the inherited layers that would keep the runtime from loading the output. Returns them."""

    def kind(name: str) -> tuple[str, str | None]:
        plan = steps.layers[name]
        return plan.layer.role, plan.quantization.label if plan.quantization else None

    left = list(inherited)
    while left:
        model = output_model(Steps(steps.layers, cache=steps.cache), skeleton, selection.runtime)
        obstacle = next((each for each in obstacles(model, selection.runtime) if each.is_certain), None)
        if obstacle is None:
            break
        culprit = kind(obstacle.layer) if obstacle.layer in left and obstacle.layer else None
        dropped = [name for name in left if culprit in (None, kind(name))]
        for name in dropped:
            steps.update(steps.layers[name].layer, quantization=None)
        left = [name for name in left if steps.layers[name].quantization]
        selection.warn(None, f"{some(dropped)} are quantized in the source, but are saved dense. {obstacle.what}.")
    return set(inherited) - set(left)


def _tell(selection: Selection, fates: dict[str, list[str]]) -> None:
    for fate, words in _FATES.items():
        if fates.get(fate):
            selection.warn(None, f"{some(fates[fate])} {words}.")


def _inherit(plan: LayerPlan, group: dict[str, Any], layer: QuantizedLayer | None, steps: StepsBuilder) -> str:
    if plan.quantization:
        return "replaced" if layer else "kept"
    try:
        scheme = Scheme(**{kind: _args(group[kind]) for kind in schemes.KINDS if group.get(kind)})
        schemes.check(scheme, [plan.layer])
    except (schemes.Misfit, ValidationError):
        return "dense"
    # Smoothing reaches the neighbours of the layers that it serves too.
    changed = plan.algorithms or (bool(steps.smoothings) and plan.layer.block is not None)
    fate = "changed" if changed else "reordered" if layer and "weight_g_idx" in layer.parts else "kept"
    stored, label = schemes.stored_scheme(scheme), schemes.label(scheme)
    quantization = Quantization(None, None if fate == "kept" else NEAREST, scheme, stored, label)
    steps.update(plan.layer, quantization=for_layer(quantization, plan))
    return fate


def _activations_only(plan: LayerPlan, config: dict[str, Any]) -> dict[str, Any] | None:
    address = plan.layer.address
    if plan.layer.role == "embedding" or address.best_match(config.get("ignore") or ()):
        return None
    groups = [group for group in config["config_groups"].values() if address.best_match(group["targets"])]
    closest: dict[str, Any] = max(groups, key=lambda group: address.best_match(group["targets"]), default={})
    return closest if not closest.get("weights") and any(closest.get(kind) for kind in schemes.KINDS) else None


def _args(written: dict[str, Any]) -> QuantizationArgs:
    return QuantizationArgs(**{key: value for key, value in written.items() if key in _OF_THE_GRID})
