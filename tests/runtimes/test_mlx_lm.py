"""mlx-lm itself reads what we write, and writes what we read."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

import workbench as wb
from tests.runs import PROMPT, distance, group, logits, run, stock, token_rows
from tests.runtimes.families import AWKWARD, MODELS, checkpoint, rounded, tokenizer, with_tower

pytestmark = pytest.mark.slow
mx = pytest.importorskip("mlx.core", reason="`make test` installs MLX")
mlx_lm = pytest.importorskip("mlx_lm")
ROW = PROMPT[:1]


def predicted(folder):
    model, _ = mlx_lm.load(str(folder))
    return torch.from_numpy(np.array(model(mx.array(ROW.tolist())).astype(mx.float32)))


def own_logits(folder):
    return logits(wb.load(folder, dtype="float32"), ROW)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_its_logits_dense_and_with_mixed_widths(family, name, tmp_path):
    source = family(name)
    if name == "phi3":  # mlx-lm takes the long factors at any length.
        rope = MODELS[name][2]["rope_parameters"]
        source = checkpoint(tmp_path / "source", name, rope_parameters=rope | {"long_factor": rope["short_factor"]})
    original, dense = logits(stock(source), ROW), wb.export(source, tmp_path / "dense", "mlx")
    assert distance(predicted(dense), original) < 1e-3
    assert distance(own_logits(dense), original) < 1e-5

    scheme = {
        "MLX_4BIT": ["Linear"],
        "MLX_6BIT_G32": ["Embedding"],
        "MLX_3BIT_G128": [r"re:.*(layers|h)\.1\..*(down_proj|w2|c_fc)"],
    }
    scheme |= {} if wb.inspect(source).ties else {"MLX_5BIT": ["lm_head"]}
    result = run(source, rounded(scheme), tmp_path / "run")
    assert set(result.layers.scheme) == set(scheme)
    found = predicted(result.folder)
    assert distance(found, own_logits(result.folder)) < 1e-3 < distance(found, original)
    assert mlx_lm.load(str(result.folder))[1].eos_token_ids == {2, 6}
    assert wb.inspect(result.folder).tokenizer(AWKWARD).input_ids == tokenizer(MODELS[name][1])(AWKWARD).input_ids


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_model_with_a_tower_gives_its_text_model(name, tmp_path):
    source = with_tower(tmp_path / "source", name)
    result = run(source, "mlx_8bit", tmp_path / "run")
    assert distance(predicted(result.folder), logits(stock(source, auto=AutoModelForImageTextToText), ROW)) < 0.05


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_each_preset_keeps_the_models_dtype(bits, tmp_path):
    source = checkpoint(tmp_path / "source", "qwen3", torch.bfloat16)
    result = run(source, f"mlx_{bits}bit", tmp_path / "run")
    model, _ = mlx_lm.load(str(result.folder))
    table, own = model.model.embed_tokens, wb.load(result.folder, dtype="float32").model.embed_tokens.weight
    assert (table.bits, table.scales.dtype) == (bits, mx.bfloat16)
    theirs = mx.dequantize(table.weight, table.scales.astype(mx.float32), table.biases.astype(mx.float32), 64, bits)
    assert torch.equal(torch.from_numpy(np.array(theirs)), own)


@pytest.mark.parametrize("name", ["llama3", "mixtral", "qwen3_5"])
def test_what_mlx_lm_converts_is_read(family, name, tmp_path):
    wb.export(family(name), tmp_path / "dense", "mlx")
    mlx_lm.convert(str(tmp_path / "dense"), str(theirs := tmp_path / "theirs"), quantize=True)
    assert wb.verify(theirs).problems == []
    assert distance(own_logits(theirs), predicted(theirs)) < 1e-3
    ours, rows = run(family(name), rounded("MLX_4BIT"), tmp_path / "ours"), token_rows(4, seed=3)
    if name == "llama3":
        assert wb.evaluate(ours.folder, family(name), rows).kl < wb.evaluate(theirs, family(name), rows).kl


@pytest.mark.filterwarnings("ignore:The scales are exact only")
@pytest.mark.parametrize("symmetric", [True, False])
def test_an_export_has_the_logits_of_its_source(symmetric, tmp_path):
    source = checkpoint(tmp_path / "source", "llama2", torch.bfloat16)
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": symmetric}
    packed = run(source, wb.GPTQModifier(config_groups=group(weights=weights), ignore=["lm_head"]), tmp_path / "packed")
    exported = wb.export(packed, tmp_path / "mlx", "mlx")
    assert torch.equal(own_logits(exported), own_logits(packed.folder))
    assert distance(predicted(exported), logits(stock(packed.folder), ROW)) < 0.08


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe"])
def test_a_cut_model_is_an_ordinary_one(name, tmp_path):
    source = checkpoint(tmp_path / "source", name, num_hidden_layers=3)
    cuts = wb.DepthPruningModifier(drop=[1]) + wb.WidthPruningModifier(sparsity=0.25, multiple_of=64)
    if "moe" in name:
        cuts += wb.REAPPruningModifier(sparsity=0.25)
    result, dense = (
        run(source, cuts + wb.Recipe.load("mlx_8bit"), tmp_path / "run"),
        run(source, cuts, tmp_path / "dense"),
    )
    assert distance(predicted(result.folder), logits(stock(dense.folder), ROW)) < 0.1
