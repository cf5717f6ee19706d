"""A model without its weights, built from a checkpoint's config and checked against its tensors."""

import copy
import threading
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from workbench.errors import CheckpointError, ModelError, some
from workbench.formats.config import dense_config, is_wide_float, ties_by_files
from workbench.formats.reading import dense_tensors
from workbench.formats.reshaping import Reshaping
from workbench.models.experts import unfuse
from workbench.models.offload import missing_names
from workbench.models.sharing import believed_ties
from workbench.models.tasks import Task, remote_auto_class, task_class, task_of
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.source import Checkpoint

_CODE_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.int32)
_BUILDING = threading.RLock()
"""transformers sets torch's default dtype while it builds a model. Two threads at once would leave it set."""


@dataclass(frozen=True)
class Skeleton:
    """A model on the meta device, with its experts unfused, beside the lazy tensors that can fill it.

    Here and throughout, a "name" is what the model calls a tensor or a module, and a "key" is what the files call it.
    """

    checkpoint: Checkpoint
    model: Any
    dtype: torch.dtype
    weights: Tensors
    """The checkpoint's tensors by key, decompressed and with a matrix for each expert."""
    keys: dict[str, str]
    """The key of each parameter and stored buffer, by name."""
    ties: dict[str, str]
    """For each key that need not be stored, the key whose tensor it shares."""
    extra_keys: tuple[str, ...]
    """The tensors that the model class does not load."""
    stacks: dict[str, Reshaping]
    """The tensors that transformers loads only with all their experts in them. `weights` has their matrices."""

    @cached_property
    def task(self) -> Task:
        """Raises if the model is for none that is known."""
        return task_of(self.model, self.checkpoint.folder)

    def tensor(self, name: str) -> LazyTensor:
        """The stored values of a parameter or a buffer."""
        key = self.keys[name]
        return self.weights[key if key in self.weights else self.ties[key]]

    def key_of(self, module: str) -> str:
        """What the files call a module."""
        for name in self.model.get_submodule(module).state_dict():
            key = self.keys.get(f"{module}.{name}", "")
            if key.endswith(f".{name}"):
                return key.removesuffix(f".{name}")
        return module


def build_skeleton(checkpoint: Checkpoint, trust_remote_code: bool = False, like: Any = None) -> Skeleton:
    """Build a skeleton without reading any weight. With `like`, a loaded model, it is of that model's class."""
    weights = dense_tensors(checkpoint)
    dtype = _main_dtype(weights)
    if like is None:
        config = load_config(checkpoint, trust_remote_code)
        cls = model_class(config, trust_remote_code)
    else:
        settings = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
        config = config_from(type(like.config), as_transformers_reads(settings))
        cls = type(like)
    if cls.__name__.endswith("ForBlockDiffusion"):
        raise ModelError(
            f"{cls.__name__} is a diffusion model: it denoises blocks of text and does not predict the next token. "
            "Such models cannot be compressed."
        )
    model = empty_model(cls, config, checkpoint.name, dtype=dtype).eval().requires_grad_(False)
    if hasattr(model, "pooler") and not any("pooler." in key for key in weights):
        model.pooler = None  # No embedding is made from it, so such models are often saved without it.
    if type(model).__name__.endswith("ForSequenceClassification") and config.get_text_config().pad_token_id is None:
        config.get_text_config().pad_token_id = -1  # Without one it refuses batches, though ours have no padding.
    unfused = unfuse(model, weights)

    state = model.state_dict()
    keys = {name: key for key, name in unfused.names.items() if name in state}
    ties = {}
    for target, source in model.all_tied_weights_keys.items():
        if source not in keys:
            target, source = source, target
        if source in keys:
            ties[keys.setdefault(target, target)] = keys[source]
    ties = believed_ties(model, ties, unfused.weights)
    extra_keys = tuple(key for key, name in unfused.names.items() if name not in state)
    skeleton = Skeleton(checkpoint, model, dtype, unfused.weights, keys, ties, extra_keys, unfused.stacks)
    _check_tensors(skeleton, state)
    return skeleton


def empty_model(cls: Any, config: Any, source: str, **options: Any) -> Any:
    """A model on the meta device. `source` names the checkpoint in the error."""
    try:
        with _BUILDING, torch.device("meta"):
            return cls._from_config(config, **options)
    except Exception as error:  # A model's constructor may raise anything at a config that it dislikes.
        raise ModelError(f"{cls.__name__} cannot be built from the config of {source}: {error}") from error


def _main_dtype(weights: Tensors) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for tensor in weights.values():
        if is_wide_float(tensor.dtype):
            counts[tensor.dtype] += tensor.height * tensor.width
    return counts.most_common(1)[0][0] if counts else torch.float32


def _check_tensors(skeleton: Skeleton, state: dict[str, torch.Tensor]) -> None:
    source = skeleton.checkpoint.name
    if missing := missing_names(skeleton.model, state, skeleton.keys):
        raise CheckpointError(
            f"{source} lacks {some(missing)}, which {type(skeleton.model).__name__} needs. "
            "Check that its config.json belongs to these weights, and that every shard is there."
        )
    for name, key in skeleton.keys.items():
        stored, wanted = skeleton.tensor(name), state[name]
        if wanted.is_floating_point() and stored.dtype in _CODE_DTYPES and name.endswith("weight"):
            raise CheckpointError(
                f"{key} in {source} holds {stored.dtype} codes, but config.json has no quantization_config that "
                "describes them. Use the model's 16-bit release."
            )
        if stored.shape != tuple(wanted.shape):
            raise CheckpointError(
                f"{key} in {source} has shape {list(stored.shape)}, but its config.json makes it {list(wanted.shape)}. "
                "Check that the config belongs to these weights."
            )


def load_config(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    """The transformers config of the model without its compression."""
    from transformers import CONFIG_MAPPING

    settings = as_transformers_reads(dense_config(checkpoint.config))
    kind = settings.get("model_type")
    if not kind:
        raise CheckpointError(
            f"{checkpoint.name} has no config.json with a model_type, so it is no transformers model."
        )
    if trust_remote_code and "AutoConfig" in settings.get("auto_map", {}):
        config_class = _remote_class(settings["auto_map"]["AutoConfig"], checkpoint.folder)
    elif kind in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[kind]
    elif "auto_map" in settings:
        raise ModelError(f"{checkpoint.name} brings its own code. Read it, then pass trust_remote_code=True.")
    else:
        raise ModelError(f"transformers does not know {checkpoint.name}'s model_type {kind!r}. Try a newer release.")
    try:
        config = config_from(config_class, settings)
    except Exception as error:  # Each config class validates in its own way.
        raise CheckpointError(f"The config.json of {checkpoint.name} is not valid for {kind}: {error}") from None
    config.name_or_path = str(checkpoint.folder or checkpoint.name)
    return config


def config_from(config_class: Any, settings: dict[str, Any]) -> Any:
    """A config from the contents of a config.json, which has a spelling of its own for infinities."""
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(settings)))


def as_transformers_reads(settings: dict[str, Any]) -> dict[str, Any]:
    """A config.json as `AutoConfig` takes it, which reads a Mistral with alternating attention as a Ministral."""
    if settings.get("model_type") != "mistral" or "layer_types" not in settings:
        return settings
    classes = [name.replace("Mistral", "Ministral") for name in settings.get("architectures") or ()]
    return settings | {"model_type": "ministral", "architectures": classes or None}


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """A config.json for the same model with a head of its own."""
    if ties_by_files(config.get("model_type")):
        return config
    inner = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return {**config, **inner, "tie_word_embeddings": False}


def model_class(config: Any, trust_remote_code: bool = False) -> Any:
    """The class that a checkpoint with this config, from `load_config`, is for."""
    folder = Path(config.name_or_path)
    if not (trust_remote_code and (auto := remote_auto_class(config, folder))):
        return task_class(config, folder)
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    return add_generation_mixin_to_remote_model(_remote_class(config.auto_map[auto], config.name_or_path))


def _remote_class(reference: str, folder: object) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    return get_class_from_dynamic_module(reference, str(folder))
