"""vLLM and SGLang fuse layers, rename them and split them among ranks. An output must allow for that."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.runs import group, run
from tests.tiny import tiny_checkpoint, tiny_qwen3_5
from workbench.formats.compressed_tensors.targets import UNRESOLVED, Resolver

QKV = [f"model.layers.0.self_attn.{leaf}_proj" for leaf in "qkv"]
FUSED = "model.layers.0.self_attn.qkv_proj"


def resolver(ignore=(), **targets):
    return Resolver({"ignore": list(ignore), "config_groups": {x: {"targets": found} for x, found in targets.items()}})


def quantization_of(source, recipe, **keywords):
    return wb.plan(source, recipe, read_data=False, **keywords).output.config["quantization_config"]


def matches(patterns, name):
    return any(re.match(x[3:], name) if x.startswith("re:") else x == name for x in patterns)


def test_sglang_tries_the_class_before_a_fused_layers_parts_and_vllm_after():
    found = resolver(four=["Linear"], eight=QKV)
    assert (found.vllm(FUSED, QKV, True), found.sglang(FUSED, QKV, True)) == ("eight", "four")


def test_sglang_fails_on_a_layer_that_nothing_names_and_both_on_one_that_is_half_ignored():
    assert [getattr(resolver(four=["other"]), x)(FUSED, QKV, True) for x in ("vllm", "sglang")] == [None, UNRESOLVED]
    half = resolver(QKV[:1], four=["Linear"])
    assert half.vllm(FUSED, QKV, True) == half.sglang(FUSED, QKV, True) == UNRESOLVED


def test_a_second_scheme_names_the_fused_layer_under_any_prefix(tmp_path):
    recipe = wb.QuantizationModifier(
        scheme={"W4A16": ["Linear"], "W8A16": ["re:.*0.self_attn.[qkv]_proj"]}, ignore=["lm_head"]
    )
    targets = quantization_of(tiny_checkpoint(tmp_path), recipe)["config_groups"]["group_1"]["targets"]
    for prefix in ("model.", "language_model.model.", ""):
        assert [matches(targets, f"{prefix}layers.{block}.self_attn.qkv_proj") for block in (0, 1, 10)] == [
            True,
            False,
            False,
        ]


def test_every_layer_that_no_group_names_is_ignored(tmp_path):
    source = tiny_checkpoint(tmp_path, "mixtral")
    ignore = quantization_of(source, wb.QuantizationModifier(scheme="W8A16", targets="re:.*o_proj"))["ignore"]
    served = ["block_sparse_moe.experts.0.gate_proj", "block_sparse_moe.gate", "self_attn.k_proj"]
    assert all(matches(ignore, f"model.layers.1.{name}") for name in served) and len(ignore) < 30


def test_experts_of_a_model_with_a_tower_keep_their_scheme_under_a_servers_prefix(tmp_path):
    recipe = wb.QuantizationModifier(scheme={"W8A16": ["re:.*self_attn.*proj"], "W4A16": ["re:.*experts.*"]})
    groups = quantization_of(tiny_checkpoint(tmp_path, "qwen3_moe"), recipe)["config_groups"].values()
    name = "language_model.model.layers.1.mlp.experts.0.down_proj"
    assert [
        x["weights"]["num_bits"] for x in groups if any(t != "Linear" and matches([t], name) for t in x["targets"])
    ] == [4]


@pytest.mark.parametrize("prefix", ["mtp.layers.0", "model.layers.2"])
def test_layers_that_are_carried_over_are_ignored(tmp_path, prefix):
    file = tiny_checkpoint(tmp_path / "source") / "model.safetensors"
    save_file(load_file(file) | {f"{prefix}.self_attn.q_proj.weight": torch.ones(64, 64)}, file, {"format": "pt"})
    plan = wb.plan(file.parent, "w8a16")
    ignore = plan.output.config["quantization_config"]["ignore"]
    assert matches(ignore, f"{prefix}.self_attn.qkv_proj") and not matches(ignore, FUSED) and "vllm" in plan.runtimes


def test_the_fused_siblings_of_linear_attention_share_their_global_scales(tmp_path):
    folder = run(tiny_qwen3_5(tmp_path / "source"), wb.QuantizationModifier(scheme="NVFP4A16"), tmp_path / "out").folder
    tensors = load_file(folder / "model.safetensors")
    scales = {key.split(".")[-2]: float(x) for key, x in tensors.items() if key.endswith("weight_global_scale")}
    assert scales["in_proj_qkv"] == scales["in_proj_z"] != scales["in_proj_b"] == scales["in_proj_a"]


def test_groups_divide_each_ranks_share(tmp_path):
    sizes = {"hidden_size": 512, "head_dim": 64, "num_attention_heads": 8, "intermediate_size": 768}
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=1, **sizes)

    def planned(recipe="w8a16", **keywords):
        plan = wb.plan(source, recipe, read_data=False, **keywords)
        return set(plan.layers.scheme.dropna()), plan.tensor_parallel_sizes

    assert planned("w4a16") == ({"int4 g128"}, [1, 2])
    assert planned("w4a16", tensor_parallel_size=4) == ({"int4 g64"}, [1, 2, 4])
    assert planned(wb.GPTQModifier(scheme="W4A16", tensor_parallel_size=8)) == ({"int4 g32"}, [1, 2, 4, 8])
    written = wb.QuantizationModifier(config_groups=group(weights={"num_bits": 4, "group_size": 128}))
    with pytest.raises(wb.WorkbenchError, match=r"each of 4 ranks gets 192 inputs of \S+down_proj, which 128 does not"):
        planned(written, tensor_parallel_size=4)
    with pytest.raises(wb.WorkbenchError, match="3 ranks cannot share the model's 8 attention heads"):
        planned(tensor_parallel_size=3)
    with pytest.raises(wb.WorkbenchError, match="whole number"):
        planned(tensor_parallel_size="2")
