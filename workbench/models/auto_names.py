"""What each of transformers' Auto classes calls a model's layers."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from workbench.models.keys import module_keys
from workbench.models.layers import Layer
from workbench.models.skeleton import Skeleton

_SAME_TASK = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText")
_NEW_HEAD = ("AutoModelForSequenceClassification", "AutoModelForTokenClassification", "AutoModelForQuestionAnswering")


@dataclass(frozen=True)
class Naming:
    names: dict[str, str] = field(default_factory=dict)
    """By our name for the layer. A class that lacks a layer has no entry for it."""
    others: list[str] = field(default_factory=list)
    """Its Linear modules that are none of our layers, such as a pooler or a classifier's new head."""


def auto_names(skeleton: Skeleton, layers: list[Layer]) -> dict[str, Naming]:
    """By the class: the skeleton's own, and those that the Auto classes give for its config."""
    import transformers

    model, config = skeleton.model, skeleton.model.config
    found = {type(model).__name__: _naming(model, {layer.name: layer.name for layer in layers})}
    for auto in (*_SAME_TASK, *_NEW_HEAD):
        mapping = getattr(transformers, auto)._model_mapping
        if type(config) in mapping and isinstance(other := mapping[type(config)], type) and other.__name__ not in found:
            found[other.__name__] = _naming_in(other, config, layers, auto in _NEW_HEAD)
    return found


def _naming_in(model_class: Any, config: Any, layers: list[Layer], has_new_head: bool) -> Naming:
    is_of_text = model_class.config_class is config.sub_configs.get("text_config")
    try:
        with torch.device("meta"):
            model = model_class._from_config(copy.deepcopy(config.get_text_config() if is_of_text else config))
    except Exception:  # A class that cannot be built from this config reads no checkpoint of it.
        return Naming()
    layers = [layer for layer in layers if layer.role != "expert"]
    names, state = module_keys(model, (f"{layer.key}.weight" for layer in layers)), model.state_dict()
    renamed = ((layer.name, names[f"{layer.key}.weight"]) for layer in layers)
    naming = _naming(model, {ours: theirs.removesuffix(".weight") for ours, theirs in renamed if theirs in state})
    if has_new_head and not naming.names:  # Its body has another prefix, so it finds none of the source's weights.
        return Naming()
    return naming


def _naming(model: nn.Module, names: dict[str, str]) -> Naming:
    known = set(names.values())
    linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return Naming(names, [name for name in linears if name not in known])
