"""Architectures that differ in what their blocks take, return and are called."""

import pytest

import workbench as wb
from tests.runs import distance, logits, run, stock
from tests.tiny import tiny_checkpoint

FAMILIES = {
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3_moe": {},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "phi": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "bloom": {},
    "opt": {"word_embed_proj_dim": 32},
    "starcoder2": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_recipe(tmp_path, family):
    source = tiny_checkpoint(tmp_path / "source", family, **FAMILIES[family])
    result = run(source, wb.AWQModifier(n_grid=4) + wb.GPTQModifier(scheme="W8A16"), tmp_path / "out", evaluate=True)
    assert result.layers.method.str.endswith("gptq").all() and (result.layers.tokens == 16 * 48).all()
    assert 0 < distance(logits(stock(result.folder)), logits(stock(source))) < 0.05
    assert result.quality.kl < 0.002
