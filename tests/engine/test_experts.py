"""Experts in each form that files hold them in, and the tokens that are routed to them."""

import json

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.runs import distance, has_pattern, logits, run, stock
from tests.tiny import tiny_checkpoint, tiny_model, token_rows


def test_routed_tokens_are_those_of_the_models_own_router(mixtral, out):
    result = run(mixtral, "w4a16", out)
    ids = torch.tensor([row["input_ids"] for row in token_rows(16)])
    scores = stock(mixtral)(ids, output_router_logits=True).router_logits
    wanted = torch.cat([block.topk(2).indices.flatten().bincount(minlength=4) for block in scores])
    assert list(result.experts.routed_tokens) == wanted.tolist()
    assert list(result.experts.name[:2]) == ["model.layers.0.mlp.experts.0", "model.layers.0.mlp.experts.1"]
    assert result.layers.routed_tokens.isna().eq(~result.layers.name.str.contains("experts")).all()
    assert f"{wanted.min()} to {wanted.max()}" in repr(result)
    router = "model.layers.0.block_sparse_moe.gate.weight"
    assert torch.equal(*(load_file(folder / "model.safetensors")[router] for folder in (mixtral, out)))

    record = json.loads((out / "workbench.json").read_text())
    assert record["layers"][-1]["routed_tokens"] == wanted[-1]
    for layer in record["layers"]:
        del layer["routed_tokens"]
    (out / "workbench.json").write_text(json.dumps(record))
    assert wb.Result(out).experts.empty and "Tokens routed" not in repr(wb.Result(out))


def test_fused_experts_are_split_where_transformers_fuses_them_again(mixtral, tmp_path, out):
    tiny_model("mixtral").save_pretrained(source := tmp_path / "fused", save_original_format=False)
    assert load_file(source / "model.safetensors")["model.layers.0.mlp.experts.down_proj"].dim() == 3
    result = run(source, "w4a16", out)
    assert len(result.experts) == 8 and not any("transformers" in warning for warning in result.warnings)
    assert torch.equal(logits(stock(out)), logits(stock(run(mixtral, "w4a16", tmp_path / "apart").folder)))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),
        pytest.param("granitemoe", {"num_local_experts": 4}, marks=pytest.mark.slow),
        ("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 64}),
    ],
)
def test_experts_that_load_only_fused(family, config, tmp_path, out):
    source = tiny_checkpoint(tmp_path / "source", family, **config)
    recipe = wb.SparseGPTModifier(sparsity=0.02) + wb.GPTQModifier(scheme="W8A16")
    plan = wb.plan(source, recipe, read_data=False, runtime="workbench")
    assert plan.runtimes == ["workbench"]
    result = run(source, recipe, out, runtime="workbench")
    assert result.output_bytes == plan.output_bytes < 0.4 * result.source_bytes
    assert set(result.layers.method) == {"sparsegpt+gptq"} and (result.layers.tokens == 16 * 48).all()
    per_token = result.model.config.num_experts_per_tok
    assert list(result.experts.groupby("block").routed_tokens.sum()) == [16 * 48 * per_token] * 2

    dense = run(source, recipe, tmp_path / "dense")
    assert torch.equal(logits(stock(dense.folder)), logits(result.model))
    assert 0 < distance(logits(result.model), logits(stock(source))) < 0.2
    saved, again = (load_file(f / "model.safetensors") for f in (out, wb.save(result.model, tmp_path / "again")))
    assert saved.keys() == again.keys() and all(torch.equal(saved[key], again[key]) for key in saved)


def test_fused_experts_that_are_only_pruned_stay_fused(tmp_path, out):
    source = tiny_checkpoint(tmp_path / "source", "gpt_oss")
    run(source, wb.SparseGPTModifier(mask_structure="2:4", ignore=[r"re:.*experts\.0\."]), out)
    before, after = (stock(folder).model.layers[1].mlp.experts.gate_up_proj for folder in (source, out))
    assert torch.equal(after[0], before[0]) and has_pattern(after[1:].mT, 2, 4)
    assert distance(after[3].detach(), before[3].detach()) < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A8", "FP8"])
def test_experts_that_the_plan_keeps_from_transformers_really_fail_there_and_load_dense(mixtral, scheme, tmp_path, out):
    result = run(mixtral, wb.QuantizationModifier(scheme=scheme), out, runtime="workbench")
    assert "transformers cannot load experts" in repr(result)
    with pytest.raises((RuntimeError, AssertionError)):
        stock(out)
    assert distance(logits(stock(result.save(tmp_path / "dense", save_compressed=False))), logits(result.model)) < 1e-6


def test_experts_out_of_reach_are_warned_of(tmp_path):
    source = tiny_checkpoint(tmp_path, "jetmoe", num_local_experts=4, kv_channels=16)
    assert any("input_linear.weight" in w and "stay as they are" in w for w in wb.plan(source, "fp8").warnings)
