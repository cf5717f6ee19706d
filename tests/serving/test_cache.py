"""The cache's size, against the tensors that transformers and mlx-lm really keep."""

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    QuantizedCache,
)

import workbench as wb
from tests.tasks import models
from tests.tiny import tiny_model, tiny_qwen3_5

MIXED = ["sliding_attention", "full_attention"]
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
SHARED = {"num_hidden_layers": 4, "layer_types": MIXED * 2, "num_kv_shared_layers": 2, "sliding_window": 32}
SHARED |= {"vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 8}
SHARED |= {"activation_sparsity_pattern": [0.0] * 4}
KINDS = {
    "multi-head": ("llama", {"num_key_value_heads": 4}, "2 layers of multi-head attention"),
    "grouped": ("llama", {}, "2 layers of grouped attention"),
    "multi-query": ("gpt_bigcode", {"multi_query": True, "head_dim": None}, "2 layers of multi-query attention"),
    "sliding": ("mistral", {"sliding_window": 32}, "2 layers of grouped attention over 32 tokens"),
    "latent": ("deepseek_v3", LATENT | {"head_dim": None, "num_key_value_heads": 4}, "2 layers of latent attention"),
    "linear": ("qwen3_5_text", LINEAR, "1 layer of grouped attention; 1 layer with a state"),
    "mixed": ("gemma3_text", {"sliding_window": 32, "layer_types": MIXED}, "over 32 tokens; 1 layer of grouped"),
    "chunked": (
        "llama4_text",
        {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "num_local_experts": 2, "intermediate_size_mlp": 64},
        "1 layer of grouped attention over 32 tokens",
    ),
    "shared": ("gemma3n_text", SHARED, "1 layer of grouped attention over 32 tokens; 1 layer of grouped attention"),
    "mamba": ("mamba2", {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16}, "2 layers with a state"),
    "experts": ("mixtral", {}, "2 layers of grouped attention"),
}


def held(thing):
    """The bytes of every tensor that can be reached from a cache."""
    if isinstance(thing, torch.Tensor):
        return thing.nbytes
    if isinstance(thing, list | tuple):
        return sum(map(held, thing))
    return sum(map(held, (thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})).values()))


@torch.no_grad()
def real_bytes(model, tokens, **more):
    return held(model(torch.randint(6, 262, (1, tokens)), use_cache=True, **more).cache)


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_is_that_of_transformers(kind):
    family, config, words = KINDS[kind]
    model = tiny_model(family, torch.bfloat16, **config)
    for context in (20, 200):
        serving = wb.serving(model, context=context, runtime="transformers")
        assert serving.cache_bytes == pytest.approx(real_bytes(model, context), rel=0.02)
    assert serving.kv_bytes_per_token == (real_bytes(model, 24) - real_bytes(model, 20)) / 4
    assert words in serving.attention


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_an_encoder_decoder_caches_its_source_too(family, tmp_path):
    ids = torch.randint(6, 100, (1, 30))
    if family == "t5":
        config = AutoConfig.for_model("t5", vocab_size=128, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
        model, source = AutoModelForSeq2SeqLM.from_config(config).eval(), ids
    else:
        models.whisper(tmp_path)
        model = AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path)
        source = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    with torch.no_grad():
        cache = model(source, decoder_input_ids=ids, use_cache=True).cache
    assert wb.serving(model, context=30, runtime="transformers").cache_bytes == pytest.approx(held(cache), rel=0.02)


def test_a_vision_model_has_its_text_models_cache(tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(tiny_qwen3_5(tmp_path))
    serving = wb.serving(tmp_path, context=100, runtime="transformers")
    assert serving.cache_bytes == pytest.approx(real_bytes(model, 100), rel=0.02)
    assert serving.weight_bytes == sum(parameter.nbytes for parameter in model.parameters())


def test_a_server_keeps_only_the_latent_of_a_class_that_caches_every_head():
    expanding = tiny_model("llama", torch.bfloat16, kv_lora_rank=24, qk_rope_head_dim=8)
    assert wb.serving(expanding, runtime="transformers").kv_bytes_per_token == 2 * 2 * (16 + 16) * 2
    assert wb.serving(expanding).kv_bytes_per_token == 2 * (24 + 8) * 2


def test_an_encoder_has_no_cache(tmp_path):
    models.embedder(tmp_path)
    serving = wb.serving(tmp_path, "2GB")
    assert (serving.kv_bytes_per_token, serving.cache_bytes, serving.fits, serving.sequences) == (0, 0, True, None)
    assert ("KV cache", "none") in serving.facts()


def test_an_fp8_cache_is_that_of_transformers():
    model = tiny_model(dtype=torch.bfloat16)
    real = real_bytes(model, 200, cache=QuantizedCache("fp8", model.config))
    serving = wb.serving(model, context=200, runtime="transformers", kv_cache_dtype="fp8")
    assert serving.cache_bytes == pytest.approx(real, rel=0.02) and real < 0.6 * real_bytes(model, 200)
    with pytest.raises(wb.WorkbenchError, match="since it has sliding windows"):
        wb.serving(tiny_model("mistral", sliding_window=32), runtime="transformers", kv_cache_dtype="fp8")


def test_a_model_whose_cache_cannot_be_found_gives_the_rest():
    model = tiny_model("jetmoe", head_dim=None, kv_channels=16, num_local_experts=4)
    serving = wb.serving(model, runtime="transformers")
    assert serving.kv_bytes_per_token is None and ("KV cache", "not known") in serving.facts()
    assert serving.weight_bytes == sum(parameter.nbytes for parameter in model.parameters())
    with pytest.raises(wb.WorkbenchError, match=r"JetMoeForCausalLM is not known.*Leave out memory"):
        wb.serving(model, "24GB")


def test_looking_at_a_cache_changes_neither_the_model_nor_the_random_state():
    model, before = tiny_model("mixtral", hidden_size=48), torch.get_rng_state()
    settings = model.config.to_dict(), model.config._attn_implementation, model.config._experts_implementation
    wb.serving(model)
    assert (model.config.to_dict(), model.config._attn_implementation, model.config._experts_implementation) == settings
    assert torch.equal(torch.get_rng_state(), before)
