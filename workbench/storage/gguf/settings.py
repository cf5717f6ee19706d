"""A transformers config as GGUF's keys, and back. Here the keys lack the architecture's name in front."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from workbench.storage.families import FAMILIES, Family, layer_types, period_of, text_config, unsupported

Factors = dict[str, torch.Tensor]
"""The tensors by which rotary frequencies are divided, by GGUF's name."""
FACTORS = LLAMA3, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"

_RUNTIME = "llama.cpp"
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_GPT2 = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_FRACTIONS = ("scale", "epsilon", "softcapping")
_BLOCKS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""llama.cpp knows these by their depth, and scales their attention by another width than that of a head."""
_HEADS_FILL_WIDTH = ("qwen2", "qwen2moe", "phi3")
_SCALINGS = {"llama3": ("llama", "granite"), "longrope": ("phi3",)}
"""The architectures for which llama.cpp reads the factors of such a scaling."""
_PLAIN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_ORIGINAL = "rope.scaling.original_context_length"


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def to_keys(config: Any, family: Family) -> tuple[dict[str, Any], Factors]:
    """Raises ModelError for a setting that GGUF cannot state."""
    architecture, width = family.architecture, head_width(config)
    keys = {
        key: float(value) if key.endswith(_FRACTIONS) else value
        for key, setting in _settings(family).items()
        if (value := getattr(config, setting, None)) is not None
    }
    if architecture == "gpt2":
        return {"feed_forward_length": 4 * config.n_embd} | keys, {}
    keys |= {"attention.key_length": width, "attention.value_length": width}
    if architecture in _HEADS_FILL_WIDTH and width * config.num_attention_heads != config.hidden_size:
        raise unsupported(config, "head_dim", _RUNTIME)
    if architecture in _BLOCKS_OF_27B and config.query_pre_attn_scalar != _attention_width(architecture, keys):
        raise unsupported(config, "query_pre_attn_scalar", _RUNTIME)
    if architecture == "gemma2":  # Without its caps, llama.cpp would take the usual ones.
        for cap in (cap for cap in ("attn_logit_softcapping", "final_logit_softcapping") if cap not in keys):
            raise unsupported(config, cap, _RUNTIME)
    if family.full_attention:
        keys[family.full_attention[0]] = period_of(config)
    if "ssm.state_size" in keys:
        if config.linear_value_head_dim != config.linear_key_head_dim:
            raise unsupported(config, "linear_value_head_dim", _RUNTIME)
        keys["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
    rope, factors = _rope_keys(config, architecture)
    return keys | rope, factors


def _settings(family: Family) -> dict[str, str]:
    return _GPT2 if family.architecture == "gpt2" else _COMMON | dict(family.settings)


def _attention_width(architecture: str, keys: Mapping[str, Any]) -> int:
    if keys["block_count"] == _BLOCKS_OF_27B[architecture]:
        return int(keys["embedding_length"] // keys["attention.head_count"])
    return int(keys["attention.key_length"])


def _rope_keys(config: Any, architecture: str) -> tuple[dict[str, Any], Factors]:
    rope, local = config.rope_parameters, config.rope_parameters.get("sliding_attention")
    rope = rope.get("full_attention", rope)
    kind, rotated = rope["rope_type"], int(head_width(config) * rope.get("partial_rotary_factor", 1))
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    is_plain_yarn = kind == "yarn" and all(rope.get(key) in (None, usual) for key, usual in _PLAIN_YARN.items())
    # A dynamic scaling changes nothing within the context length.
    is_known = kind in ("default", "dynamic", "linear") or is_plain_yarn or architecture in _SCALINGS.get(kind, ())
    if not is_known or (local and local["rope_type"] != "default"):
        raise unsupported(config, "rope_parameters", _RUNTIME)
    if local:
        keys["rope.freq_base_swa"] = float(local["rope_theta"])
    if architecture.startswith("qwen35"):
        keys["rope.dimension_sections"] = [*rope.get("mrope_section", [11, 11, 10]), 0][:4]
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        keys[_ORIGINAL] = rope["original_max_position_embeddings"]
    if kind == "longrope":
        growth = rope.get("factor") or config.max_position_embeddings / keys[_ORIGINAL]
        usual = math.sqrt(1 + math.log(max(growth, 1)) / math.log(keys[_ORIGINAL]))
        keys["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
        return keys, {LONG: _vector(rope["long_factor"]), SHORT: _vector(rope["short_factor"])}
    return keys, {LLAMA3: _llama3_factors(rope, rotated)} if kind == "llama3" else {}


def _vector(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _llama3_factors(rope: Mapping[str, Any], rotated: int) -> torch.Tensor:
    """Slow rotations are stretched by the whole factor, quick ones not at all, and those between by a blend."""
    turns = rope["original_max_position_embeddings"] / (2 * np.pi * rope["rope_theta"] ** (np.r_[:rotated:2] / rotated))
    return _vector(1 / np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]))


def model_type_of(architecture: str, keys: Mapping[str, Any]) -> str | None:
    if architecture == "llama" and keys.get("expert_count"):
        return "mixtral"
    return next((name for name, family in FAMILIES.items() if family.architecture == architecture), None)


def to_config(model_type: str, keys: Mapping[str, Any], factors: Factors) -> dict[str, Any]:
    """The config.json that the keys stand for. Raises KeyError if one that matters is missing."""
    family = FAMILIES[model_type]
    # The shortest decimal that gives the same float32 is the one that was written.
    keys = {key: float(str(np.float32(value))) if type(value) is float else value for key, value in keys.items()}
    if model_type != "gpt2":
        keys.setdefault("attention.head_count_kv", keys["attention.head_count"])
        keys.setdefault("attention.key_length", keys["embedding_length"] // keys["attention.head_count"])
    keys["block_count"] -= keys.get("nextn_predict_layers", 0)
    config = dict(family.assumes) | {setting: keys[key] for key, setting in _settings(family).items() if key in keys}
    if model_type == "gpt2":
        return text_config(model_type, config)

    config |= {"head_dim": keys["attention.key_length"], "rope_parameters": _rope(keys, factors)}
    if family.full_attention:
        key, _, usual = family.full_attention
        config["layer_types"] = layer_types(family, keys.get(key, usual), keys["block_count"])
    if family.architecture in _BLOCKS_OF_27B:
        config["query_pre_attn_scalar"] = _attention_width(family.architecture, keys)
    if model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    if "ssm.inner_size" in keys:
        config["linear_value_head_dim"] = keys["ssm.inner_size"] // keys["ssm.time_step_rank"]
    if model_type == "phi3":
        config["original_max_position_embeddings"] = keys.get(_ORIGINAL, keys["context_length"])
    return text_config(model_type, config)


def _rope(keys: Mapping[str, Any], factors: Factors) -> dict[str, Any]:
    width, kind = keys["attention.key_length"], keys.get("rope.scaling.type")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    rotated = keys.get("rope.dimension_count", width)
    if rotated != width or "rope.dimension_sections" in keys:
        rope["partial_rotary_factor"] = rotated / width
    if "rope.dimension_sections" in keys:
        rope |= {"mrope_section": keys["rope.dimension_sections"][:3], "mrope_interleaved": True}
    original = {"original_max_position_embeddings": keys.get(_ORIGINAL, keys["context_length"])}
    if LLAMA3 in factors:
        usual = rope | _LLAMA3 | {"rope_type": "llama3", "factor": float(factors[LLAMA3].max())}
        if torch.allclose(_llama3_factors(usual, rotated), factors[LLAMA3], rtol=1e-4):
            return usual
        factors = dict.fromkeys((LONG, SHORT), factors[LLAMA3])  # This scaling takes any factors.
    if factors:
        rope |= {"long_factor": factors[LONG].tolist(), "short_factor": factors[SHORT].tolist(), **original}
        rope["factor"] = keys["context_length"] / rope["original_max_position_embeddings"]
        return rope | {"rope_type": "longrope", "attention_factor": keys.get("rope.scaling.attn_factor", 1.0)}
    if kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": keys["rope.scaling.factor"]} | (original if kind == "yarn" else {})
    return rope
