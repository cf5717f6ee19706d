import pytest

from tests.tiny import tiny_checkpoint

_DEEPSEEK = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_DEEPSEEK |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
_SHAPES = {
    "llama": {"mlp_bias": True},
    "gpt2": {"n_inner": 128},
    "phi3": {},
    "gemma2": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "mlp_only_layers": [2]},
    "deepseek_v3": _DEEPSEEK | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 8},
}


@pytest.fixture(scope="session")
def four_blocks(tmp_path_factory):
    """Returns the folder of a family's model."""
    root = tmp_path_factory.mktemp("uncut")

    def folder(family="llama"):
        if not (root / family).exists():
            tiny_checkpoint(root / family, family, num_hidden_layers=4, **_SHAPES[family])
        return root / family

    return folder
