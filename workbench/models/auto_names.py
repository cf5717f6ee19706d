"""What each of transformers' Auto classes calls a model's layers."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from workbench.models.keys import module_keys
from workbench.models.layers import Layer
from workbench.models.skeleton import Skeleton


@dataclass(frozen=True)
class Naming:
    names: dict[str, str] = field(default_factory=dict)
    """By our name for the layer. A class that lacks a layer has no entry for it."""
    others: list[str] = field(default_factory=list)
    """Its Linear modules that are none of our layers, such as a pooler."""


def auto_names(skeleton: Skeleton, layers: list[Layer]) -> dict[str, Naming]:
    """By the class: the skeleton's own, and the base, causal and image-text classes of its config."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING

    model, config = skeleton.model, skeleton.model.config
    found = {type(model).__name__: _naming(model, {layer.name: layer.name for layer in layers})}
    for mapping in (MODEL_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in mapping and isinstance(other := mapping[type(config)], type) and other.__name__ not in found:
            found[other.__name__] = _naming_in(other, config, layers)
    return found


def _naming_in(model_class: Any, config: Any, layers: list[Layer]) -> Naming:
    is_of_text = model_class.config_class is config.sub_configs.get("text_config")
    try:
        with torch.device("meta"):
            model = model_class._from_config(copy.deepcopy(config.get_text_config() if is_of_text else config))
    except Exception:  # A class that cannot be built from this config reads no checkpoint of it.
        return Naming()
    layers = [layer for layer in layers if layer.role != "expert"]
    names, state = module_keys(model, (f"{layer.key}.weight" for layer in layers)), model.state_dict()
    renamed = ((layer.name, names[f"{layer.key}.weight"]) for layer in layers)
    return _naming(model, {ours: theirs.removesuffix(".weight") for ours, theirs in renamed if theirs in state})


def _naming(model: nn.Module, names: dict[str, str]) -> Naming:
    known = set(names.values())
    linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return Naming(names, [name for name in linears if name not in known])
