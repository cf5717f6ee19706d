"""A tiny random-weight model of any class, from its default config with the sizes turned down."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch

MOST_PARAMETERS = 30_000_000
VOCABULARY = 272
BLOCKS = 4

_DEPTH = r"(num_hidden|num|n|decoder|encoder|num_decoder|num_encoder)_layers|n_layer|num_blocks|depth"
# The upper limit of each setting. The first pattern that matches its whole name applies.
_LIMITS = {
    _DEPTH: BLOCKS,
    r"(.*_)?vocab(_size.*)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"(.*_)?(kv|key_value)(_n)?_heads|linear_num_key_heads": 2,
    r"(.*_)?heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|head_size|headdim|d_head)|dim_head|d_kv|kv_channels|query_pre_attn_scalar": 16,
    r".*(intermediate|ffn|_ff|d_inner|feed_forward|mlp_dim).*|dff": 96,
    r"(.*_)?(hidden_size|embed_dim|embedding_size|embedding_dim)(_global)?|d_model|n_embd|emb_dim": 64,
    r"word_embed_proj_dim|lru_width|(vision|projector)_(in|out)put_dim": 64,
    r".*rank|hidden_size_per_layer_input": 16,
    r"num_experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k": 2,
    r".*shared_experts|n_groups?|mamba_n_?groups|topk_group|num_expert_group": 1,
    r".*_experts|zero_expert_num": 4,
    r".*state_size|mamba_d_state|.*chunk_size|.*window(_size|_len)?|index_topk": 16,
    r"(latent|base)_channels|codebook_(size|dim)|num_embeddings|projection_dim|adapter_(in_dim|out_dim|input_size)": 64,
    r"n_layers_per_attn_res_block": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_nextn_predict_layers": 0,
}
_WITHOUT_DEFAULT = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_MIXED = ["sliding_attention", "full_attention"] * 2
_SHARED_KV = {"layer_types": _MIXED, "num_kv_shared_layers": 2, "global_head_dim": 32}
_THREE_AXES = {"rope_parameters": {"mrope_section": [2, 3, 3]}}
_THREE_HALF_AXES = {"rope_parameters": {"mrope_section": [2, 1, 1]}}
_COMPASS = {
    "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_MOLMO = {"adapter_config": {"vision_feature_layer": [3, 1]}}
# Overrides by model type: sizes that must agree, and settings that make four blocks behave like the full model.
_EXTRA: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 144, "audio_token_offset": 208},
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 270}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"] * 2, "n_group": 1, "topk_group": 1}},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "emu3": {"vocabulary_map": {"<image>": 270, "<|extra_200|>": 271}},
    "ernie4_5_vl_moe": {
        "text_config": {"rope_parameters": {"mrope_section": [3, 3, 2]}, "moe_intermediate_size": [96, 64]}
    },
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "gemma3n_text": {"layer_types": _MIXED, "num_kv_shared_layers": 2},
    "gemma4": {"text_config": _SHARED_KV},
    "gemma4_text": {
        **_SHARED_KV,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1, 2]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "hunyuan_vl": {"text_config": {"rope_parameters": {"mrope_section": [2, 2, 2, 2]}}},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", *["indexed_attention"] * 3],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1, 3],
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mllama": {"cross_attention_layers": [1]},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_spark": {"audio_config": {"hidden_sizes": [64] * 4}, "text_config": {"qk_scale_factor": 1.0}},
    "qwen2_5_omni_thinker": {"text_config": _THREE_AXES},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 32]},
    "rwkv": {"rescale_every": 2},
    "step3p7": {"text_config": {"sliding_window": 16}},
    "xlm": {"causal": True},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "mamba_headdim": 32,
        "hybrid_layer_ids": [1, 3],
    },
    **{
        kind: {"text_config": _THREE_AXES}
        for kind in ("cosmos3_edge", "glm46v", "glm4v", "glm_ocr", "paddleocr_vl", "qwen2_vl", "qwen2_5_vl")
    },
    **{kind: {"text_config": _THREE_HALF_AXES} for kind in ("glm4v_moe", "hy_v4_vl")},
}


class Unshrinkable(Exception):
    """No small config was found from which the class can be built."""


class Unrunnable(Exception):
    """The class was built, but transformers cannot run it on token ids alone."""


def small_model(kind: str, model_class: Any, seed: int = 0) -> Any:
    """Build a model and check that it runs. Norms and biases are random too, so mishandling them shows."""
    failures: list[Exception] = []
    for config in _configs(kind, model_class, failures):
        try:
            with torch.device("meta"):
                empty = model_class._from_config(copy.deepcopy(config))
            if (size := sum(t.numel() for t in (*empty.parameters(), *empty.buffers()))) > MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                model = model_class._from_config(config, dtype=torch.float32).eval()
                _randomise(model)
        except Exception as error:
            failures.append(Unshrinkable(describe(error)))
            continue
        try:
            with torch.no_grad():
                if not model(input_ids=torch.arange(6, 54).view(2, 24), use_cache=False).logits.isfinite().all():
                    raise ValueError("its logits are not finite")
        except Exception as error:
            failures.append(Unrunnable(describe(error)))
        else:
            return model
    raise next((failure for failure in failures if isinstance(failure, Unrunnable)), failures[0])


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def _randomise(model: Any) -> None:
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif parameter.is_floating_point() and not 0 < parameter.abs().max() < 100:  # Zero, or never initialised.
            parameter.data.normal_(std=0.02)


def _configs(kind: str, model_class: Any, failures: list[Exception]) -> Iterator[Any]:
    """Yield a small config that keeps each kind of block, then one that derives its own kinds."""
    config_class, extra = model_class.config_class, _EXTRA.get(kind, {})
    for keep_kinds in (True, False):
        try:
            try:
                default = config_class()
            except Exception:  # Some have parts without a default.
                default = config_class(**copy.deepcopy(extra))
            config = config_class(**_merged(_shrunk(default.to_dict(), keep_kinds), copy.deepcopy(extra)))
        except Exception as error:
            failures.append(Unshrinkable(describe(error)))
        else:
            yield config


def _merged(settings: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    nested = (name for name, value in extra.items() if isinstance(value, dict) and isinstance(settings.get(name), dict))
    return settings | extra | {name: _merged(settings[name], extra[name]) for name in nested}


def _shrunk(settings: dict[str, Any], keep_kinds: bool) -> dict[str, Any]:
    depths = {value for name, value in settings.items() if re.fullmatch(_DEPTH, str(name)) and type(value) is int}
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            small[name] = {key: _shrunk(part, keep_kinds) for key, part in value.items() if int(key) < BLOCKS}
            if not small[name]:  # The config derives it.
                del small[name]
        elif isinstance(value, dict):
            small[name] = value if "rope" in str(name) else _shrunk(value, keep_kinds)
        elif isinstance(value, list) and len(value) in depths and len(value) > BLOCKS:
            if keep_kinds:
                small[name] = [_limited(name, entry) for entry in _each_kind(value)]
        elif re.search(r"token_(id|index)$", str(name)):
            small[name] = value if value is None or (type(value) is int and value < 6) else _special_token(name)
        elif value is None and name in _WITHOUT_DEFAULT:
            small[name] = _WITHOUT_DEFAULT[name]
        else:
            small[name] = _limited(name, value)
    if small.get("kv_lora_rank"):  # Latent attention has a key for each head, and rotates only a part of it.
        small |= {name: 4 for name in ("num_key_value_heads",) if name in small}
        small.pop("qk_head_dim", None)
        if settings.get("head_dim") == settings.get("qk_rope_head_dim"):
            small.pop("head_dim", None)
    elif settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small | {name: True for name in ("is_decoder",) if name in small}


def _special_token(name: str) -> int:
    return {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], VOCABULARY - 1 - sum(name.encode()) % 9)


def _limited(name: str, value: Any) -> Any:
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, str(name))), None)
    return min(value, limit) if limit is not None and type(value) is int else value


def _each_kind(entries: list[Any]) -> list[Any]:
    """Shorten a per-block list, making room for kinds of block that first appear later."""
    first = entries[:BLOCKS]
    others = [entry for index, entry in enumerate(entries) if index >= BLOCKS and entry not in entries[:index]]
    others = others[: BLOCKS // 2]
    return first[: BLOCKS - len(others)] + others
