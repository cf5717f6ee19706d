"""What config.json says of a checkpoint in any format: its dtype, its ties and how it is quantized."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch

from workbench.errors import CheckpointError
from workbench.storage.lazy import Tensors
from workbench.storage.source import Checkpoint

Config = dict[str, Any]

WIDE_FLOATS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
"""The dtypes that hold dense weights, as opposed to codes."""

_SECTIONS = ("quantization_config", "compression_config")
_EMBEDDING = re.compile(r"(^|\.)(\w*embed_(tokens|in|positions)\w*|\w*embeddings?|wte|wpe|shared)$")
_SCALES = re.compile(r"(_scale_inv|[._]scale|absmax|quant_map|\.SCB)$")
TIES = "tied_tensors"
"""The entry of a plain module's config.json that gives, for each name that is not stored, the one that is."""


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype in WIDE_FLOATS.values()


def quantization_section(config: Mapping[str, Any]) -> Config | None:
    """Return the `quantization_config`, wherever it is kept, with a `quant_method`. Its values are not copied."""
    sections = (part[key] for part in _with_text_config(config) for key in _SECTIONS if part.get(key))
    section = next(sections, None)
    if section is None:
        return None
    if not isinstance(section, dict):
        raise malformed("it is not an object")
    section = dict(section)
    # Early versions of compressed-tensors nested the section, and named no method.
    if isinstance(section.get("quantization_config"), dict):
        section |= section.pop("quantization_config")
    has_groups = "config_groups" in section or "sparsity_config" in section
    # Early versions of transformers named no method for bitsandbytes.
    is_bitsandbytes = section.get("load_in_4bit") or section.get("load_in_8bit")
    likely = "compressed-tensors" if has_groups else "bitsandbytes" if is_bitsandbytes else None
    return section | {"quant_method": section.get("quant_method", likely)}


def malformed(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The quantization_config in config.json is malformed ({reason}). Restore the original file."
    )


def dense_config(config: Mapping[str, Any]) -> Config:
    """Return a copy of the config that says nothing of compression."""
    dense = copy.deepcopy(dict(config))
    for part in _with_text_config(dense):
        for key in (*_SECTIONS, "sparsity_config"):
            part.pop(key, None)
    return dense


def model_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the dtype that transformers would load the model in."""
    for part in _with_text_config(checkpoint.config):
        for key in ("dtype", "torch_dtype"):
            if declared := WIDE_FLOATS.get(str(part.get(key))):
                return declared
    stored = (tensor.dtype for name, tensor in checkpoint.tensors.items() if not _SCALES.search(name))
    return next((dtype for dtype in stored if dtype in WIDE_FLOATS.values()), torch.float32)


def ties_by_files(model_type: object) -> bool:
    """Return whether the class ties whatever its config says, so that only a stored tensor that differs unties it.

    In such a config.json, `tie_word_embeddings` says whether the decoder's output is scaled, and must not be changed.
    """
    return model_type in ("t5", "mt5", "umt5", "longt5", "udop", "pop2piano")


def is_tied(config: Mapping[str, Any]) -> bool | None:
    """Return whether the head shares the embedding's weight, or None if that is left to the model's class."""
    if ties_by_files(config.get("model_type")):
        return None
    for part in _with_text_config(config):
        if "tie_word_embeddings" in part:
            return bool(part["tie_word_embeddings"])
    return None


def is_embedding(key: str) -> bool:
    """Return whether a layer's name is that of an embedding. The files do not record classes."""
    return bool(_EMBEDDING.search(key))


def without_tied_head(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Drop a head that is the embedding's very tensor, which a pytorch_model.bin lists under both names."""
    if not is_tied(config):
        return tensors
    embeddings = [tensor for name, tensor in tensors.items() if is_embedding(name.removesuffix(".weight"))]
    heads = [name for name in tensors if name.endswith("lm_head.weight") and tensors[name] in embeddings]
    return {name: tensor for name, tensor in tensors.items() if name not in heads}


def _with_text_config(config: Any) -> list[Any]:
    return [config, config["text_config"]] if isinstance(config.get("text_config"), dict) else [config]
