"""The model families that can be written for llama.cpp and MLX, which each have their own code for every family.

Here a tensor has the name that the family's text-only class saves it under.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.errors import ModelError

EMBEDDING, HEAD = "token_embd", "output"

_OUTSIDE = {"model.embed_tokens": EMBEDDING, "model.norm": "output_norm", "lm_head": HEAD}
_LLAMA = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.*.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_MIXTRAL = {
    "block_sparse_moe.gate": "ffn_gate_inp",
    **{f"block_sparse_moe.experts.*.w{n}": f"ffn_{part}_exps" for n, part in enumerate(("gate", "down", "up"), 1)},
}
_GEMMA = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_QWEN3_5 = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_GPT2 = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_GPT2_OUTSIDE = {
    "transformer.wte": EMBEDDING,
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": HEAD,
}

_SILU = {"hidden_act": "silu"}
_QWEN = _SILU | {"attention_bias": False, "use_sliding_window": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_GELU = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "use_bidirectional_attention": False}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SHARED_EXPERT = _EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_WINDOW = {"attention.sliding_window": "sliding_window", "final_logit_softcapping": "final_logit_softcapping"}
_LINEAR_ATTENTION = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


@dataclass(frozen=True)
class Family:
    title: str
    architecture: str
    """Its name in GGUF."""
    in_blocks: Mapping[str, str] = field(default_factory=dict)
    """GGUF's name for each module of a block, where it differs from a Llama's. A star is the number of an expert."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The config's setting for each of GGUF's keys, beside those that all families have."""
    assumes: Mapping[str, Any] = field(default_factory=lambda: _SILU)
    """The settings of which the runtimes know only one value."""
    pairs_rotated: bool = False
    """Whether llama.cpp rotates neighbouring channels of queries and keys, where transformers rotates the halves."""
    norms_from_zero: bool = False
    """Whether transformers adds 1 to the weights of its norms, which GGUF holds with that 1 added."""
    full_attention: tuple[str, str, int] | None = None
    """For a family with two kinds of block: GGUF's key for their period, the other kind, and the usual period."""
    outside: Mapping[str, str] = field(default_factory=lambda: _OUTSIDE)
    blocks: str = "model.layers"

    def gguf_name(self, name: str) -> str | None:
        """GGUF's name for a tensor or a module. All the experts of a projection have the same."""
        stem, part = _parted(name)
        if inside := re.fullmatch(rf"{re.escape(self.blocks)}\.(\d+)\.(.*)", stem):
            known = (_LLAMA | dict(self.in_blocks)).get(re.sub(r"\.\d+\.", ".*.", inside[2]))
            return known and f"blk.{inside[1]}.{known}{part}"
        return self.outside[stem] + part if stem in self.outside else None

    def own_name(self, gguf_name: str) -> str | None:
        """The inverse of `gguf_name`, with a star for the number of an expert."""
        block = re.fullmatch(r"blk\.(\d+)\.(.*)", gguf_name)
        names = [*_LLAMA.items(), *self.in_blocks.items()] if block else self.outside.items()
        ours, theirs = {theirs: ours for ours, theirs in names}, block[2] if block else gguf_name
        stem, part = (theirs, "") if theirs in ours else _parted(theirs)
        if stem not in ours:
            return None
        return f"{self.blocks}.{block[1]}.{ours[stem]}{part}" if block else ours[stem] + part

    def is_transposed(self, name: str) -> bool:
        """Whether the model holds this weight as inputs by outputs, as GPT-2 does."""
        return self.architecture == "gpt2" and bool(re.search(r"\.c_\w+\.weight$", name))


def _parted(name: str) -> tuple[str, str]:
    stem = name.removesuffix(".weight").removesuffix(".bias")
    return stem, name[len(stem) :]


_PERIODIC = "attention.sliding_window_pattern", "sliding_attention"
_HYBRID = "full_attention_interval", "linear_attention", 4

FAMILIES = {
    "llama": Family("Llama", "llama", pairs_rotated=True),
    "mistral": Family("Mistral", "llama", pairs_rotated=True),
    "mixtral": Family(
        "Mixtral",
        "llama",
        _MIXTRAL,
        {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
        pairs_rotated=True,
    ),
    "smollm3": Family(
        "SmolLM3", "smollm3", assumes=_QWEN | {"mlp_bias": False, "no_rope_layer_interval": 4}, pairs_rotated=True
    ),
    "qwen2": Family("Qwen2", "qwen2", assumes=_SILU | {"use_sliding_window": False}),
    "qwen2_moe": Family(
        "Qwen2-MoE",
        "qwen2moe",
        settings=_SHARED_EXPERT,
        assumes=_SILU
        | _ALL_SPARSE
        | {"use_sliding_window": False, "qkv_bias": True, "norm_topk_prob": False, "tie_word_embeddings": False},
    ),
    "qwen3": Family("Qwen3", "qwen3", assumes=_QWEN),
    "qwen3_moe": Family(
        "Qwen3-MoE", "qwen3moe", settings=_EXPERTS, assumes=_QWEN | _ALL_SPARSE | {"norm_topk_prob": True}
    ),
    "qwen3_5_text": Family(
        "Qwen3.5", "qwen35", _QWEN3_5, _LINEAR_ATTENTION, _QWEN, norms_from_zero=True, full_attention=_HYBRID
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3.5-MoE",
        "qwen35moe",
        _QWEN3_5,
        _LINEAR_ATTENTION | _SHARED_EXPERT,
        _QWEN,
        norms_from_zero=True,
        full_attention=_HYBRID,
    ),
    "gemma2": Family(
        "Gemma 2",
        "gemma2",
        _GEMMA,
        _WINDOW | {"attn_logit_softcapping": "attn_logit_softcapping"},
        _GELU | {"tie_word_embeddings": True},
        norms_from_zero=True,
        full_attention=(*_PERIODIC, 2),
    ),
    "gemma3_text": Family(
        "Gemma 3",
        "gemma3",
        _GEMMA,
        _WINDOW,
        _GELU | {"attn_logit_softcapping": None},
        norms_from_zero=True,
        full_attention=(*_PERIODIC, 6),
    ),
    "phi3": Family("Phi-3", "phi3", {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}),
    "granite": Family(
        "Granite",
        "granite",
        settings={
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        pairs_rotated=True,
    ),
    "gpt2": Family(
        "GPT-2",
        "gpt2",
        _GPT2,
        assumes={
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
            "tie_word_embeddings": True,
        },
        outside=_GPT2_OUTSIDE,
        blocks="transformer.h",
    ),
}
"""By the `model_type` of the text model."""
TITLES = ", ".join(family.title for family in FAMILIES.values())
_WITH_TOWER = ("gemma3", "qwen3_5", "qwen3_5_moe")
_OTHER_RUNTIME = "Use a recipe for transformers or vLLM, such as w4a16."


def family_of(config: Any, runtime: str) -> Family:
    """The family of a transformers config. Raises ModelError unless the runtime would compute the same model."""
    text = config.get_text_config()
    is_known = text is config or config.model_type in _WITH_TOWER
    if not is_known or text.model_type not in FAMILIES or not type(text).__module__.startswith("transformers."):
        raise ModelError(
            f"Workbench cannot write {config.model_type} models for {runtime}. It writes {TITLES}. {_OTHER_RUNTIME}"
        )
    family = FAMILIES[text.model_type]
    for setting, value in family.assumes.items():
        if (getattr(text, setting, value) or None) != (value or None):
            raise unsupported(text, setting, runtime)
    if family.full_attention and text.layer_types != layer_types(family, period_of(text), text.num_hidden_layers):
        raise unsupported(text, "layer_types", runtime)
    if any(rotates != bool(n % 4) for n, rotates in enumerate(getattr(text, "no_rope_layers", ()), 1)):
        raise unsupported(text, "no_rope_layers", runtime)
    return family


def unsupported(config: Any, setting: str, runtime: str) -> ModelError:
    value = f"{setting}={getattr(config, setting)!r}"[:200]
    return ModelError(f"{runtime} would not compute this {config.model_type} model's {value}. {_OTHER_RUNTIME}")


def period_of(config: Any) -> int:
    """One block in so many has full attention."""
    return int([*config.layer_types, "full_attention"].index("full_attention")) + 1


def layer_types(family: Family, period: int, blocks: int) -> list[str]:
    assert family.full_attention
    return [family.full_attention[1] if number % period else "full_attention" for number in range(1, blocks + 1)]


def text_name(name: str, model_type: str) -> str:
    """From what the loaded model calls a tensor or a module, also where it has a tower."""
    name = name.replace("model.language_model.", "model.")
    return name.replace(".mlp.", ".block_sparse_moe.") if model_type == "mixtral" else name


def text_config(model_type: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of a family's text-only model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return {**settings, "model_type": model_type, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]}
