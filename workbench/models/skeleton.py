"""A model without its weights, built from a checkpoint's config and checked against its tensors."""

import copy
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.errors import CheckpointError, ModelError, some
from workbench.formats.compressed_tensors.config import Reshaping
from workbench.formats.dense import dense_config, dense_tensors
from workbench.models.experts import unfuse
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.source import Checkpoint


def load_config(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    """The config of the model without its compression."""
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


def as_transformers_reads(settings: dict[str, Any]) -> dict[str, Any]:
    """`AutoConfig` goes by `model_type`, with one exception: alternating attention makes a Mistral a Ministral."""
    if settings.get("model_type") != "mistral" or "layer_types" not in settings:
        return settings
    classes = [name.replace("Mistral", "Ministral") for name in settings.get("architectures") or ()]
    return settings | {"model_type": "ministral", "architectures": classes or None}


def config_from(config_class: Any, settings: dict[str, Any]) -> Any:
    """config.json has a spelling of its own for infinities."""
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(settings)))


def model_class(config: Any, trust_remote_code: bool = False) -> Any:
    """The class that generates text with this config; for a vision-language model, the one with its tower."""
    import transformers

    remote = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    if trust_remote_code and remote:
        from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

        return add_generation_mixin_to_remote_model(_remote_class(remote, config.name_or_path))
    classes, saved_as = _generating_classes(config), (config.architectures or [""])[0]
    other_task = getattr(transformers, saved_as, None) not in (None, *classes) and "For" in saved_as
    if not classes or other_task or _has_encoder(config):
        raise _not_causal(saved_as or config.model_type)
    # The causal class of a model with a tower may take only the config of its language part.
    return max(classes, key=lambda found: (found.__name__ == saved_as, found.config_class is type(config)))


def require_decoder(model: Any) -> None:
    """A loaded model may be of any class, such as one of the user's own."""
    is_stock = type(model).__module__.startswith("transformers.")
    if _has_encoder(model.config) or (is_stock and not model.can_generate() and not _generating_classes(model.config)):
        raise _not_causal(type(model).__name__)


def _generating_classes(config: Any) -> list[Any]:
    import transformers

    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    # The language part of some multimodal models is listed only under the config of the whole.
    saved_as = (config.architectures or [""])[0]
    if not classes and saved_as.endswith("ForCausalLM") and hasattr(transformers, saved_as):
        return [
            found for found in [getattr(transformers, saved_as)] if getattr(found, "config_class", None) is type(config)
        ]
    return classes


def _has_encoder(config: Any) -> bool:
    """BERT and its kin have a causal class too, which is causal only if the config says so."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return getattr(config, "is_encoder_decoder", False) or (
        type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_causal
    )


def _not_causal(name: str) -> ModelError:
    return ModelError(
        f"{name} is not a causal language model. Encoder and encoder-decoder models cannot be compressed."
    )


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """A config.json for the same model with a head of its own."""
    inner = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return {**config, **inner, "tie_word_embeddings": False}


def _remote_class(reference: str, folder: object) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    return get_class_from_dynamic_module(reference, str(folder))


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
