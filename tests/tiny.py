"""Tiny random-weight models, built offline."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
