"""The layers that vLLM or SGLang serves as one matrix, which then has one scheme and one global scale."""

from collections.abc import Iterable
from functools import cache

from workbench.models.layers import Layer

_QKV = ("q_proj", "k_proj", "v_proj")
_LATENT = ("q_a_proj", "kv_a_proj_with_mqa")
_FUSIONS = (
    ("qkv_proj", _QKV),
    ("qkv_proj", ("query", "key", "value")),
    ("merged_qkv", ("wq", "wk", "wv")),
    ("qkvb_proj", (*_QKV, "b_proj")),
    ("in_proj_qkvgfab", (*_QKV, "b_proj", "f_a_proj")),
    ("fused_qkvbfg_a_proj", (*_QKV, "b_proj", "f_a_proj", "g_a_proj")),
    ("qkv_gate_proj", (*_QKV, "output_gate_proj")),
    ("kv_proj", ("key_proj", "value_proj")),
    ("fused_qkv_a_proj", _LATENT),
    ("fused_qkv_a_proj_with_mqa", _LATENT),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
    ("fused_wkv_wgate", ("wkv", "wgate")),
    ("wk_weights_proj", ("wk", "weights_proj")),
    ("index_qkv_proj", ("index_q_proj", "index_k_proj")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("w13", ("w1", "w3")),
    ("fc13", ("fc1", "fc3")),
)
"""What a server calls the matrix, and its parts."""


def fused_with(leaf: str) -> str | None:
    """One name for all the layers of a module that some server fuses with this one."""
    return _first_names().get(leaf)


def fused_names(layers: Iterable[Layer]) -> dict[str, list[str]]:
    """For each layer that is fused, the last parts of the names that servers give the whole."""
    modules: dict[tuple[str, int], dict[str, str]] = {}
    for layer in layers:
        parent = modules.setdefault((layer.name.rpartition(".")[0], layer.columns), {})
        parent |= {name.rpartition(".")[2]: layer.name for name in layer.address.names}
    found: dict[str, list[str]] = {}
    for leaves in modules.values():
        for whole, parts in _fusions_among(frozenset(leaves)):
            for part in parts:
                found.setdefault(leaves[part], []).append(whole)
    return found


@cache
def _fusions_among(leaves: frozenset[str]) -> list[tuple[str, tuple[str, ...]]]:
    return [(whole, parts) for whole, parts in _FUSIONS if leaves.issuperset(parts) and whole not in leaves]


@cache
def _first_names() -> dict[str, str]:
    found: dict[str, str] = {}
    for _, parts in _FUSIONS:
        found |= dict.fromkeys(parts, next((found[part] for part in parts if part in found), parts[0]))
    return found
