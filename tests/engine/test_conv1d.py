"""GPT-2's layers, which hold their weights transposed and which transformers cannot load packed."""

import json

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from benchmarks.judging import blockwise_logits
from tests.models.tiers import slow_except
from tests.runs import PROMPT, distance, has_pattern, logits, run, stock
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.mark.parametrize("scheme", slow_except(["W4A16_ASYM", "NVFP4A16", "W8A8", "FP8"], "W4A16_ASYM"))
def test_the_default_form_holds_the_weights_of_the_packed_one(gpt2, scheme, tmp_path, out):
    recipe = wb.GPTQModifier(scheme=scheme)
    result = run(gpt2, recipe, out, runtime="workbench")
    assert any("activations" in warning for warning in result.warnings) == ("A16" not in scheme)
    wanted = logits(stock(run(gpt2, recipe, tmp_path / "dense").folder))
    assert torch.equal(logits(result.model), wanted)
    assert torch.equal(logits(stock(wb.decompress(out, tmp_path / "plain"))), wanted)
    assert 0 < distance(wanted, logits(stock(gpt2))) < (0.3 if "4" in scheme else 0.1)


def test_in_place_then_saved_then_compressed_again(gpt2, tmp_path, out):
    model = stock(gpt2)
    run(model, "w4a16", out, runtime="workbench")
    saved, again = (load_file(f / "model.safetensors") for f in (out, wb.save(model, tmp_path / "again")))
    assert saved["transformer.h.0.mlp.c_fc.weight_shape"].tolist() == [256, 64]
    assert saved.keys() == again.keys() and all(torch.equal(saved[key], again[key]) for key in saved)
    pruning = wb.MagnitudePruningModifier(mask_structure="2:4", targets=["transformer.h.1"])
    first, second = run(out, pruning, tmp_path / "pruned", dataset=None).model.transformer.h
    assert torch.equal(first.mlp.c_fc.weight, model.transformer.h[0].mlp.c_fc.weight)
    assert has_pattern(second.mlp.c_fc.weight.T, 2, 4)


@pytest.mark.parametrize("entry", [{"absent.weight": {"transposed": True, "experts": 0}}, {"a": 1}, ["a"]])
def test_a_broken_list_of_reshaped_weights(gpt2, entry, out):
    run(gpt2, wb.QuantizationModifier(scheme="W8A16"), out, dataset=None, runtime="workbench")
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["reshaped_weights"] = entry
    (out / "config.json").write_text(json.dumps(config))
    with pytest.raises(wb.WorkbenchError, match="reshaped_weights"):
        wb.load(out)


@pytest.mark.hub
def test_distilgpt2(out):
    """Solving is slow at this width, so only one block gets all three methods."""
    rest = [r"re:.*\.h\.[1-5]$"]
    recipe = [
        wb.AWQModifier(n_grid=2, ignore=rest),
        wb.SparseGPTModifier(sparsity=0.1, ignore=rest),
        wb.QuantizationModifier(scheme="W4A16"),
        wb.GPTQModifier(targets=["transformer.h.0"]),
    ]
    result = run("distilbert/distilgpt2", recipe, out, dataset=None, num_calibration_samples=2, max_seq_length=256)
    assert len(result.layers) == 24 and result.layers.method[0] == "awq+sparsegpt+gptq"
    assert result.layers.error.max() < 0.2
    wanted = logits(stock(out))
    assert torch.equal(logits(result.model), wanted) and distance(blockwise_logits(out, PROMPT), wanted) < 1e-4
