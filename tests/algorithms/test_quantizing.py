import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.runs import PACKED_PRESETS, PROMPT, distance, group, logits, run, stock, stock_weights
from tests.tiny import tiny_checkpoint, token_rows
from workbench.recipe.schemes import scheme_names

Q = "model.layers.0.self_attn.q_proj"
GRIDS = {
    "int2": {"num_bits": 2, "strategy": "group", "group_size": 16},
    "int3-asym": {"num_bits": 3, "symmetric": False, "strategy": "group", "group_size": 32},
    "int4-tensor": {"num_bits": 4, "strategy": "tensor"},
    "int4-mse": {"num_bits": 4, "strategy": "channel", "observer": "mse"},
    "int4-imatrix": {"num_bits": 4, "strategy": "group", "group_size": 32, "observer": "imatrix_mse"},
    "int5-channel-asym": {"num_bits": 5, "symmetric": False, "strategy": "channel"},
    "int6-block": {"num_bits": 6, "strategy": "block", "block_structure": [16, 32]},
    "int7-in-order": {"num_bits": 7, "strategy": "channel", "actorder": None},
    "int8-tensor-asym": {"num_bits": 8, "symmetric": False, "strategy": "tensor"},
    "fp8-tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    "fp8-block": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
}


def assert_served_as_previewed(result, original, limit):
    dtype = torch.bfloat16 if any(name in result.layers.scheme[0] for name in ("nvfp", "mxfp")) else torch.float32
    served = logits(stock(result.folder, dtype))
    assert distance(logits(wb.load(result.folder, dtype=dtype)), served) < 1e-5
    assert 0 < distance(served, logits(stock(original))) < limit


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [name for name in scheme_names() if name != "UNQUANTIZED"])
def test_every_preset_scheme_with_gptq(llama, out, scheme):
    result = run(llama, wb.GPTQModifier(scheme=scheme), out)
    assert set(result.layers.method) == {"gptq"}
    assert_served_as_previewed(result, llama, 0.9 if scheme.startswith("W2") else 0.6)


@pytest.mark.parametrize("grid", GRIDS)
def test_gptq_beats_rounding_on_every_grid(llama, tmp_path, grid):
    groups = group(weights=GRIDS[grid])
    rounded = run(llama, wb.QuantizationModifier(config_groups=groups), tmp_path / "rtn")
    solved = run(llama, wb.GPTQModifier(config_groups=groups), tmp_path / "gptq")
    assert_served_as_previewed(solved, llama, 0.9)
    seen = []
    model = stock(llama)
    layer = model.get_submodule(Q)
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.no_grad():
        model(torch.tensor([row["input_ids"] for row in token_rows(16)]))
        errors = [
            distance(seen[0] @ stock_weights(result.folder)[f"{Q}.weight"].T, seen[0] @ layer.weight.T)
            for result in (solved, rounded)
        ]
    assert errors[0] < errors[1]
    counted = seen[0].clone()
    counted[:, 0] *= (48 / 32) ** 0.5  # A row's first token counts as a 32nd of it.
    wanted = distance(counted @ stock_weights(solved.folder)[f"{Q}.weight"].T, counted @ layer.weight.detach().T)
    assert solved.layers.set_index("name").error[Q] == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in PACKED_PRESETS if "distill" not in name])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_presets_in_bf16(tmp_path, family, preset):
    source = tiny_checkpoint(tmp_path / "source", family, dtype=torch.bfloat16)
    result = run(source, preset, tmp_path / "out")
    ours = logits(wb.load(result.folder))
    assert 0 < distance(ours, logits(stock(source))) < 0.8
    assert result.output_bytes == wb.plan(source, preset, read_data=False).output_bytes
    if not any("transformers cannot load" in warning for warning in result.warnings):
        assert distance(ours, logits(stock(result.folder, torch.bfloat16))) < 0.03


def test_each_expert_sees_every_token_and_keeps_its_key(mixtral, out):
    result = run(mixtral, "w4a16", out)
    assert set(result.layers.tokens) == {16 * 48}
    saved = load_file(out / "model.safetensors")
    assert "model.layers.1.block_sparse_moe.experts.3.w2.weight_packed" in saved
    assert saved["model.layers.1.block_sparse_moe.gate.weight"].dtype == torch.float32


def test_static_scales_span_what_the_layer_saw(llama, out):
    inputs = {"num_bits": 8, "strategy": "tensor", "symmetric": False}
    run(llama, wb.QuantizationModifier(config_groups=group(weights={}, input_activations=inputs)), out)
    model, seen = stock(llama), []
    model.get_submodule("model.layers.1.mlp.down_proj").register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.no_grad():
        model(torch.tensor([row["input_ids"] for row in token_rows(16)]))
    scale = load_file(out / "model.safetensors")["model.layers.1.mlp.down_proj.input_scale"]
    assert float(scale) == pytest.approx(float(seen[0].max() - seen[0].min()) / 255, rel=1e-4)


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_cache_scales_span_the_keys_and_values(llama, out, strategy):
    run(llama, wb.QuantizationModifier(kv_cache_scheme={"type": "float", "strategy": strategy}), out)
    with torch.no_grad():
        cache = stock(llama)(torch.tensor([row["input_ids"] for row in token_rows(16)])).past_key_values.layers[1]
    saved = load_file(out / "model.safetensors")
    for kind, seen in (("k", cache.keys), ("v", cache.values)):
        largest = seen.abs().amax((0, 2, 3) if strategy == "attn_head" else (0, 1, 2, 3))
        torch.testing.assert_close(saved[f"model.layers.1.self_attn.{kind}_scale"].flatten(), largest.flatten() / 448)
    assert distance(logits(wb.load(out)), logits(stock(out))) < 1e-5


def test_output_activations_and_the_mse_observer(llama, out):
    static = {"num_bits": 8, "strategy": "tensor", "observer": "mse"}
    groups = group(weights={"strategy": "channel"}, input_activations=static, output_activations=static)
    assert_served_as_previewed(run(llama, wb.QuantizationModifier(config_groups=groups), out), llama, 0.15)


def test_several_groups_in_one_recipe(llama, out):
    recipe = wb.GPTQModifier(scheme={"W4A16": ["Linear"], "FP8_DYNAMIC": ["re:.*down_proj"]}, ignore=["lm_head"])
    result = run(llama, recipe, out)
    assert result.layers.groupby("bits").size().to_dict() == {4: 12, 8: 2}
    assert_served_as_previewed(result, llama, 0.3)


def test_fused_siblings_share_a_global_scale(llama, out):
    run(llama, "nvfp4", out)
    saved = load_file(out / "model.safetensors")
    scales = [saved[f"model.layers.0.self_attn.{name}_proj.weight_global_scale"].item() for name in "qkvo"]
    assert scales[0] == scales[1] == scales[2] != scales[3]


@pytest.mark.parametrize("signed", [True, False])
def test_signed_scales_can_be_switched_off(llama, out, signed):
    run(llama, wb.GPTQModifier(scheme="W4A16", signed_scales=signed), out)
    assert bool((load_file(out / "model.safetensors")[f"{Q}.weight_scale"] < 0).any()) == signed
    assert ("negative" in (out / "README.md").read_text()) == signed


def test_a_quantized_head_is_parted_from_its_table(llama, out):
    result = run(llama, wb.GPTQModifier(scheme="W8A16", ignore=[]), out)
    assert result.layers.set_index("name").tokens["lm_head"] == 16 * 48
    before, after = stock_weights(llama), stock_weights(out)
    assert torch.equal(after["model.embed_tokens.weight"], before["model.embed_tokens.weight"])
    assert 0 < distance(after["lm_head.weight"], before["lm_head.weight"]) < 0.02
    assert stock(out).config.tie_word_embeddings is False


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_table(llama, out, bits):
    groups = group(["Linear", "Embedding"], weights={"num_bits": bits, "strategy": "group", "group_size": 32})
    result = run(llama, wb.QuantizationModifier(config_groups=groups), out)
    assert "model.embed_tokens" in set(result.layers.name)
    assert_served_as_previewed(result, llama, 0.4)


def test_batch_size_changes_nothing_but_rounding(llama, tmp_path):
    rows = [{"input_ids": row["input_ids"][: 20 + 7 * (index % 3)]} for index, row in enumerate(token_rows(24))]
    results = [run(llama, "w4a16", tmp_path / str(size), dataset=rows, batch_size=size) for size in (1, 8)]
    assert set(results[1].layers.tokens) == {sum(len(row["input_ids"]) for row in rows)}
    assert list(results[0].layers.error) == pytest.approx(list(results[1].layers.error), rel=0.02)


def test_a_singular_hessian_gets_more_dampening_and_says_so(llama, tmp_path, monkeypatch):
    recipe, rows = wb.GPTQModifier(scheme="W4A16", dampening_frac=0), [{"input_ids": PROMPT[0, :4]}]
    assert not run(llama, recipe, tmp_path / "shrunk", dataset=rows).layers.note.any()
    monkeypatch.setattr("workbench.methods.gptq.ROUNDING_SHRINKAGE", 0)
    result = run(llama, recipe, tmp_path / "out", dataset=rows)
    assert (result.layers.dampening > 0).all()
    assert result.layers.note.str.contains("Dampening was raised").all()
    assert any("did not go as planned" in warning for warning in result.warnings)


def test_falling_back_to_rounding_is_in_the_result(llama, tmp_path):
    model = stock(llama)
    model.model.layers[0].post_attention_layernorm.weight.data.zero_()
    layers = run(model, "w4a16", tmp_path / "out").layers.set_index("name")
    dead = layers.index.str.startswith("model.layers.0.mlp")
    assert set(layers.method[dead]) == {"rtn"} and set(layers.method[~dead]) == {"gptq"}
    assert layers.note[dead].str.contains("rtn instead of gptq").all()
