"""The type that llama-quantize gives each tensor under the name of a mix. Following it gives files of its sizes."""

from typing import Any

from workbench.storage.families import EMBEDDING, HEAD
from workbench.storage.gguf.model import kind_of

_OF_MIX = {"Q5_K_M": "Q5_K", "Q4_K_M": "Q4_K", "Q3_K_M": "Q3_K"}
_IQ4 = ("IQ4_NL", "IQ4_XS")
_BLOCKS_OF_70B = 80


def type_in_mix(mix: str, gguf_name: str, config: Any, is_head: bool, is_calibrated: bool) -> str:
    """`is_head` is also true of an embedding that is tied to the head. The type's blocks may not fit the layer."""
    usual, kind = _OF_MIX.get(mix, mix), kind_of(gguf_name)
    if kind in (HEAD, EMBEDDING):
        return ("Q8_0" if mix == "Q8_0" else "Q6_K") if is_head else usual
    block, blocks = int(gguf_name.split(".")[1]), config.num_hidden_layers
    is_early = block < blocks // 8
    gets_more = mix in ("Q4_K_M", "Q5_K_M") and (is_early or block >= 7 * blocks // 8 or (block - blocks // 8) % 3 == 2)
    has_eight_experts = 8 in (getattr(config, name, 0) for name in ("num_local_experts", "num_experts"))

    if kind in ("attn_v", "attn_qkv", "attn_k") and has_eight_experts:
        return "Q8_0"
    if kind in ("attn_v", "attn_qkv"):
        shared_by = config.num_attention_heads // (getattr(config, "num_key_value_heads", None) or 10**9)
        chosen = {"Q2_K": "Q4_K" if shared_by >= 4 else "Q3_K", "Q3_K_M": "Q5_K" if block < 2 else "Q4_K"}
        chosen |= dict.fromkeys(_IQ4, "Q5_K") if shared_by >= 4 else {}
        found = "Q6_K" if gets_more else chosen.get(mix, usual)
        return "Q5_K" if blocks == _BLOCKS_OF_70B and shared_by > 1 and found in ("Q3_K", "Q4_K") else found
    if kind.startswith("ffn_down"):
        chosen = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if block < blocks // 16 else "Q4_K"}
        if is_early:
            chosen |= {"Q4_0": "Q4_1"} if is_calibrated else dict.fromkeys(_IQ4, "Q5_K")
        return "Q6_K" if gets_more else chosen.get(mix, usual)
    if kind == "attn_output" and has_eight_experts:
        return "Q5_K" if mix in ("Q2_K", "Q3_K_M", "Q4_K_M", *_IQ4) else usual
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K"}.get(mix, usual) if kind == "attn_output" else usual
