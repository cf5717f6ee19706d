"""Finding the biases of zeros that early versions of AutoGPTQ gave to every layer, also where the model has none."""

import json
from functools import lru_cache

import torch

from workbench.errors import CheckpointError
from workbench.formats.config import dense_config
from workbench.formats.interface import Contents


def spurious_biases(contents: Contents, keys: list[str]) -> set[str]:
    """Return the names of those among the biases of the quantized layers. A real bias can be zero too, and stays."""
    names, tensors = [f"{key}.bias" for key in keys], contents.tensors
    if not all(name in tensors for name in names):
        return set()
    try:
        zero = [name for name in names if not tensors[name].read().any()]
    except CheckpointError:  # Only the headers are at hand, so these count as tensors that the class does not load.
        return set()
    real = _kinds_of_bias(json.dumps(dense_config(contents.config))) if zero else None
    return set() if real is None else {name for name in zero if _kind(name) not in real}


@lru_cache(maxsize=4)
def _kinds_of_bias(config: str) -> frozenset[str] | None:
    """Return those that the model's class has, or None if transformers cannot build that."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    settings = json.loads(config)
    try:
        config_class = CONFIG_MAPPING[settings["model_type"]]
        with torch.device("meta"):
            model = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]._from_config(config_class.from_dict(settings))
    except Exception:  # A class may raise anything at a config that it dislikes. Building the skeleton reports that.
        return None
    return frozenset(_kind(name) for name in model.state_dict() if name.endswith(".bias"))


def _kind(name: str) -> str:
    """The layer's own name, which is the same in the files and in the class whatever stands before it."""
    return name.split(".")[-2]
