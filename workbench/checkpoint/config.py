"""What a config.json says about compression, in one spelling whichever version of compressed-tensors wrote it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from workbench.checkpoint.plain_experts import PLAIN_EXPERTS
from workbench.checkpoint.source import Checkpoint
from workbench.errors import CheckpointError

Config = dict[str, Any]

TIES = "tied_tensors"
"""The entry of a plain module's config.json that gives, for each name that is not stored, the one that is."""

_KEYS = ("quantization_config", "compression_config")
_METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
_WIDE_FLOATS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_REMEDY = "Use the model that it was made from."


def quantization_config(config: Mapping[str, Any]) -> Config | None:
    """A copy of the compressed-tensors section, with `config_groups` always there and presets written out."""
    found = next((part[key] for part in _parts(config) for key in _KEYS if part.get(key)), None)
    if found is None:
        return None
    if not isinstance(found, dict):
        raise malformed("it is not an object")
    found = copy.deepcopy(found)
    if isinstance(found.get("quantization_config"), dict):
        found |= found.pop("quantization_config")
    is_ours = "config_groups" in found or "sparsity_config" in found
    method = found.get("quant_method", _METHODS[0] if is_ours else "an unnamed method")
    if method not in _METHODS:
        raise CheckpointError(f"This model is quantized with {method}; only compressed-tensors can be read. {_REMEDY}")
    try:
        groups = {name: _group(name, group) for name, group in (found.get("config_groups") or {}).items()}
        groups.pop(PLAIN_EXPERTS, None)
        found |= {"quant_method": _METHODS[0], "config_groups": groups}
        _refuse_unreadable(found)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise malformed(f"{type(error).__name__}: {error}") from None
    return found


def dense_config(config: Mapping[str, Any]) -> Config:
    """A copy of the config without compression."""
    plain = copy.deepcopy(dict(config))
    for part in _parts(plain):
        for key in (*_KEYS, "sparsity_config"):
            part.pop(key, None)
    return plain


def model_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The dtype that transformers would load the model in."""
    named = (str(part.get(key)) for part in _parts(checkpoint.config) for key in ("dtype", "torch_dtype"))
    declared = [_WIDE_FLOATS[name] for name in named if name in _WIDE_FLOATS]
    stored = [tensor.dtype for tensor in checkpoint.tensors.values() if is_wide_float(tensor.dtype)]
    return [*declared, *stored, torch.float32][0]


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype in _WIDE_FLOATS.values()


def is_tied(config: Mapping[str, Any]) -> bool | None:
    """Whether the head is the embedding table; None if that is left to the model class."""
    return next((bool(part["tie_word_embeddings"]) for part in _parts(config) if "tie_word_embeddings" in part), None)


def is_settled(quantization: Config) -> bool:
    """Whether readers take float weights as they are, rather than round them to their grid on every use."""
    return quantization.get("quantization_status") in ("compressed", "decompressed")


def malformed(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The quantization_config in config.json is malformed ({reason}). Restore the original file."
    )


def _parts(config: Any) -> list[Any]:
    return [config, config["text_config"]] if isinstance(config.get("text_config"), dict) else [config]


def _group(name: str, group: Any) -> Config:
    if isinstance(group, list):
        from compressed_tensors.quantization import preset_name_to_scheme

        group = preset_name_to_scheme(name, group).model_dump(mode="json")
    _require_names(group["targets"], f"the targets of {name}")
    if weights := group.get("weights"):
        size = weights.get("group_size") or 0
        weights["strategy"] = weights.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
        if isinstance(weights.get("block_structure"), str):
            weights["block_structure"] = [int(side) for side in weights["block_structure"].split("x")]
        group["weights"] = weights = {"num_bits": 8, "type": "int", "symmetric": True, **weights}
        sizes = {"group": [size], "tensor_group": [size], "block": weights.get("block_structure") or [0]}
        if not all(type(n) is int and n > 0 for n in (weights["num_bits"], *sizes.get(weights["strategy"], ()))):
            raise ValueError(f"the bits, group size or block of {name} are not positive whole numbers")
    return dict(group)


def _require_names(names: Any, what: str) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{what} are not a list of names")


def _refuse_unreadable(found: Config) -> None:
    sparsity = found.get("sparsity_config") or {}
    for names in (found.get("ignore"), sparsity.get("targets"), sparsity.get("ignore")):
        _require_names(names or [], "ignore or targets")
    if "marlin-24" in (part.get("format") for part in (found, *found["config_groups"].values())):
        raise CheckpointError(f"This model is stored as marlin-24, a kernel's layout that has no reader. {_REMEDY}")
    for name, transform in ((found.get("transform_config") or {}).get("config_groups") or {}).items():
        if any(place["location"] not in ("weight_input", "weight_output") for place in transform["apply"]):
            raise CheckpointError(
                f"This model applies the transform {name!r} to its activations as it runs (an online transform), "
                f"so its weights mean nothing alone. {_REMEDY}"
            )
