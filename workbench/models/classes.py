"""From a checkpoint's config to transformers' config object and model class."""

import copy
from typing import Any

from workbench.checkpoint.dense import dense_config
from workbench.checkpoint.source import Checkpoint
from workbench.errors import CheckpointError, ModelError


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
