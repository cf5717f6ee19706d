"""What each of transformers' Auto classes calls a model's layers."""

import copy
from typing import Any

import torch

from workbench.models.keys import module_keys
from workbench.models.layers import Layer
from workbench.models.skeleton import Skeleton


def auto_names(skeleton: Skeleton, layers: list[Layer]) -> dict[str, dict[str, str]]:
    """By the class, and by our name for the layer. A class that lacks a layer has no entry for it."""
    import transformers

    model, config = skeleton.model, skeleton.model.config
    found = {type(model).__name__: {layer.name: layer.name for layer in layers}}
    if model.base_model is not model:
        prefix = f"{model.base_model_prefix}."
        inside = (layer.name for layer in layers if layer.name.startswith(prefix))
        found[type(model.base_model).__name__] = {name: name.removeprefix(prefix) for name in inside}
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in mapping and (other := mapping[type(config)]).__name__ not in found:
            found[other.__name__] = _names_in(other, config, layers)
    return found


def _names_in(model_class: Any, config: Any, layers: list[Layer]) -> dict[str, str]:
    is_of_text = model_class.config_class is config.sub_configs.get("text_config")
    try:
        with torch.device("meta"):
            model = model_class._from_config(copy.deepcopy(config.get_text_config() if is_of_text else config))
    except Exception:  # A class that cannot be built from this config reads no checkpoint of it.
        return {}
    names, state = module_keys(model, (f"{layer.key}.weight" for layer in layers)), model.state_dict()
    renamed = ((layer.name, names[f"{layer.key}.weight"]) for layer in layers)
    return {ours: theirs.removesuffix(".weight") for ours, theirs in renamed if theirs in state}
