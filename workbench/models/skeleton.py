"""A model without its weights, held against the tensors of a checkpoint."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.dense import dense_tensors
from workbench.checkpoint.lazy import LazyTensor, Tensors
from workbench.checkpoint.reshaped import Reshaping
from workbench.checkpoint.source import Checkpoint
from workbench.errors import CheckpointError, ModelError, some
from workbench.models.classes import as_transformers_reads, config_from, load_config, model_class
from workbench.models.unfusing import unfuse

_CODES = (torch.int8, torch.uint8, torch.int16, torch.int32)


@dataclass(frozen=True)
class Skeleton:
    """`model` is on the meta device, with its experts unfused. Names are the model's; keys are the files'."""

    checkpoint: Checkpoint
    model: Any
    dtype: torch.dtype
    weights: Tensors
    """The checkpoint's tensors, decompressed and with a matrix for each expert, by key."""
    keys: dict[str, str]
    """The key of each parameter and stored buffer, by name."""
    ties: dict[str, str]
    """For each key that need not be stored, the key whose tensor it shares."""
    extra_keys: tuple[str, ...]
    """Tensors that the model class does not load."""
    stacks: dict[str, Reshaping]
    """The tensors that transformers loads only with all their experts in them. `weights` has their matrices."""

    def tensor(self, name: str) -> LazyTensor:
        key = self.keys[name]
        return self.weights[key if key in self.weights else self.ties[key]]

    def key_of(self, module: str) -> str:
        """What a module is called in the files."""
        for name in self.model.get_submodule(module).state_dict():
            key = self.keys.get(f"{module}.{name}", "")
            if key.endswith(f".{name}"):
                return key.removesuffix(f".{name}")
        return module


def build_skeleton(checkpoint: Checkpoint, trust_remote_code: bool = False, like: Any = None) -> Skeleton:
    """Reads no weights. `like` is a loaded model whose class is used, whatever that is."""
    weights = dense_tensors(checkpoint)
    dtype = _main_dtype(weights)
    model = _empty_model(checkpoint, dtype, trust_remote_code, like)
    layout = unfuse(model, weights)
    state, names = model.state_dict(), layout.names
    keys = {name: key for key, name in names.items() if name in state}
    ties = {}
    for target, source in model.all_tied_weights_keys.items():
        if source not in keys:
            target, source = source, target
        if source in keys:
            ties[keys.setdefault(target, target)] = keys[source]
    extra_keys = tuple(key for key, name in names.items() if name not in state)
    skeleton = Skeleton(checkpoint, model, dtype, layout.weights, keys, ties, extra_keys, layout.stacks)
    _check_tensors(skeleton, state)
    return skeleton


def _main_dtype(weights: Tensors) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for tensor in weights.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            counts[tensor.dtype] += tensor.height * tensor.width
    return counts.most_common(1)[0][0] if counts else torch.float32


def _empty_model(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool, like: Any) -> Any:
    if like is None:
        config = load_config(checkpoint, trust_remote_code)
        found = model_class(config, trust_remote_code)
    else:
        settings = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        config, found = config_from(type(like.config), as_transformers_reads(settings)), type(like)
    try:
        with torch.device("meta"):
            model: nn.Module = found._from_config(config, dtype=dtype)
    except Exception as error:  # A model's constructor may raise anything at a config that it dislikes.
        raise ModelError(f"{found.__name__} cannot be built from the config of {checkpoint.name}: {error}") from error
    return model.eval().requires_grad_(False)


def _check_tensors(skeleton: Skeleton, state: dict[str, torch.Tensor]) -> None:
    model, name = skeleton.model, skeleton.checkpoint.name
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [key for key in state if key not in skeleton.keys and not any(re.search(p, key) for p in optional)]
    if missing:
        raise CheckpointError(
            f"{name} lacks {some(missing)}, which {type(model).__name__} needs. "
            "Check that its config.json belongs to these weights, and that every shard is there."
        )
    for parameter, key in skeleton.keys.items():
        stored = skeleton.tensor(parameter)
        if state[parameter].is_floating_point() and stored.dtype in _CODES and parameter.endswith("weight"):
            raise CheckpointError(
                f"{key} in {name} holds {stored.dtype} codes, but config.json has no quantization_config that "
                "describes them. Use the model's 16-bit release."
            )
        if (found := stored.shape) != (wanted := tuple(state[parameter].shape)):
            raise CheckpointError(
                f"{key} in {name} has shape {list(found)}, but its config.json makes it {list(wanted)}. "
                "Check that the config belongs to these weights."
            )
