"""Tiny random-weight models, built offline."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tokenizer import tiny_tokenizer

SIZES = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
}


def tiny_model(family="llama", dtype=torch.float32, seed=0, **config):
    """Norm weights and biases are random too, so that a step that mishandles them changes the output."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        given = {**SIZES, **FAMILIES.get(family, {}), **config}
        if given["head_dim"] is None:  # Some configs derive it, and take no other.
            del given["head_dim"]
        settings = AutoConfig.for_model(family, **given)
        model = AutoModelForCausalLM.from_config(settings, dtype=dtype)
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.data += 0.15 * torch.randn_like(parameter)
    return model.eval()


def tiny_checkpoint(folder, family="llama", **config):
    tiny_model(family, **config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def token_rows(count=8, length=48, seed=0):
    """Pre-tokenized calibration rows."""
    ids = torch.randint(6, 262, (count, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row} for row in ids.tolist()]


def tiny_qwen3_5(folder):
    """A block of linear attention, one of full attention, and a vision tower. Two Auto classes load it."""
    text = SIZES | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_key_head_dim": 16}
    text |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text["rope_parameters"] = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
