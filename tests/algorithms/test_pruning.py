import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.runs import distance, group, has_pattern, logits, run, stock, stock_weights
from tests.tiny import tiny_checkpoint

PRUNERS = [wb.SparseGPTModifier, wb.WandaPruningModifier, wb.MagnitudePruningModifier]


def matrices(folder):
    return {name: weight for name, weight in stock_weights(folder).items() if name.endswith("_proj.weight")}


def zeros(weight):
    return float((weight == 0).float().mean())


@pytest.mark.parametrize("pruner", PRUNERS)
@pytest.mark.parametrize("pattern", [(2, 4), (1, 4), (5, 8)])
def test_patterns(llama, out, pruner, pattern):
    run(llama, pruner(mask_structure="{}:{}".format(*pattern)), out)
    for weight in matrices(out).values():
        assert has_pattern(weight, *pattern) and zeros(weight) == pattern[0] / pattern[1]


@pytest.mark.parametrize("pruner", PRUNERS)
def test_a_sparsity_for_each_layer(llama, out, pruner):
    result = run(llama, pruner(sparsity={"re:.*q_proj": 0.25, "re:.*down_proj": 0.75}), out)
    for name, weight in matrices(out).items():
        assert zeros(weight) == (0.25 if "q_proj" in name else 0.75 if "down_proj" in name else 0)
    assert sorted(result.layers.sparsity) == [0.25, 0.25, 0.75, 0.75]


def test_making_up_for_pruned_weights_pays(llama, tmp_path):
    errors = [run(llama, pruner(sparsity=0.5), tmp_path / pruner.method).layers.error for pruner in PRUNERS[:2]]
    assert (errors[0] < errors[1]).all()


@pytest.mark.parametrize("pruner", PRUNERS)
def test_adding_to_the_mask_of_a_source(llama, tmp_path, pruner):
    first = run(llama, wb.MagnitudePruningModifier(mask_structure="2:4"), tmp_path / "first")
    second = run(first.folder, pruner(sparsity=0.75), tmp_path / "second")
    before = matrices(first.folder)
    for name, weight in matrices(second.folder).items():
        assert zeros(weight) == 0.75 and not weight[before[name] == 0].any()


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "FP8_DYNAMIC", "W8A8", "NVFP4A16"])
@pytest.mark.parametrize("smoother", [wb.SmoothQuantModifier, wb.AWQModifier])
def test_zeros_survive_every_later_step(llama, tmp_path, scheme, smoother):
    pruning = wb.SparseGPTModifier(mask_structure="2:4")
    alone = matrices(run(llama, pruning, tmp_path / "pruned").folder)
    result = run(llama, pruning + smoother() + wb.GPTQModifier(scheme=scheme), tmp_path / "all")
    assert set(result.layers.method) == {f"sparsegpt+{smoother.method}+gptq"}
    composed = wb.load(result.folder).state_dict()
    for name in (name for name in alone if name.startswith("model.layers.0")):
        assert not composed[name][alone[name] == 0].any()
    assert all(has_pattern(composed[name], 2, 4) for name in alone)


def test_gptq_keeps_the_zeros_of_a_sparse_source(llama, tmp_path):
    sparse = run(llama, "sparse-2of4", tmp_path / "sparse")
    groups = group(weights={"num_bits": 8, "symmetric": False, "strategy": "channel"})
    result = run(sparse.folder, wb.GPTQModifier(config_groups=groups), tmp_path / "both")
    assert all(has_pattern(weight, 2, 4) for weight in matrices(result.folder).values())


def test_pruning_written_after_quantization_runs_first(llama, tmp_path):
    steps = [wb.GPTQModifier(scheme="W4A16"), wb.SparseGPTModifier(mask_structure="2:4")]
    late, early = run(llama, steps, tmp_path / "late"), run(llama, steps[::-1], tmp_path / "early")
    assert any("runs first" in notice.message for notice in late.notices)
    assert torch.equal(logits(stock(late.folder)), logits(stock(early.folder)))


def test_sequential_update_changes_only_the_later_blocks(llama, tmp_path):
    plain, sequential = (
        matrices(run(llama, wb.SparseGPTModifier(sparsity=0.5, sequential_update=on), tmp_path / str(on)).folder)
        for on in (False, True)
    )
    assert {name.split(".")[2] for name in plain if not torch.equal(plain[name], sequential[name])} == {"1"}


def test_transposed_layers_are_pruned_along_their_inputs(tmp_path):
    source = tiny_checkpoint(tmp_path / "gpt2", "gpt2")
    result = run(source, wb.SmoothQuantModifier() + wb.SparseGPTModifier(mask_structure="2:4"), tmp_path / "out")
    model = stock(result.folder)
    assert has_pattern(model.transformer.h[1].mlp.c_fc.weight.T, 2, 4)
    assert distance(logits(model), logits(stock(source))) < 0.6


def test_a_quantized_source_keeps_the_codes_that_the_recipe_leaves_alone(llama, tmp_path):
    first = run(llama, wb.GPTQModifier(scheme="W4A16_ASYM"), tmp_path / "first")
    recipe = wb.MagnitudePruningModifier(mask_structure="2:4", targets=["model.layers.1"])
    second = run(first.folder, recipe, tmp_path / "second")
    assert second.layers.groupby("block").method.unique().map(list).to_dict() == {0: ["kept"], 1: ["magnitude+rtn"]}
    before = matrices(first.folder)
    for name, weight in matrices(second.folder).items():
        assert has_pattern(weight, 2, 4) if ".1." in name else torch.equal(weight, before[name])


@pytest.mark.parametrize("scheme", ["FP8", "NVFP4", "MXFP4", "W8A8"])
def test_a_source_keeps_its_activation_and_cache_scales(llama, tmp_path, scheme):
    recipe = wb.QuantizationModifier(scheme=scheme, kv_cache_scheme={"type": "float", "strategy": "tensor"})
    first = run(llama, recipe, tmp_path / "first")
    second = run(first.folder, wb.ConstantPruningModifier(), tmp_path / "second")
    saved = [load_file(result.folder / "model.safetensors") for result in (first, second)]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    assert torch.equal(*(logits(stock(result.folder, torch.bfloat16)) for result in (first, second)))


def test_integer_layers_beside_fp4_keep_the_scales_of_a_source_whose_config_names_bfloat16(llama, tmp_path):
    recipe = [
        wb.QuantizationModifier(scheme="NVFP4A16", targets=["re:.*mlp.*"]),
        wb.QuantizationModifier(scheme="W8A16", targets=["re:.*self_attn.*"]),
    ]
    first = run(llama, recipe, tmp_path / "first")
    second = run(first.folder, wb.ConstantPruningModifier(), tmp_path / "second")
    saved = [load_file(result.folder / "model.safetensors") for result in (first, second)]
    assert saved[0]["model.layers.0.self_attn.q_proj.weight_scale"].dtype == torch.float32
    torch.testing.assert_close(*saved, rtol=0, atol=0)
