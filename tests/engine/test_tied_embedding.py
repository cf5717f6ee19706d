import json

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.models.tiers import slow_except
from tests.runs import distance, group, logits, run, stock, stock_kl, train
from tests.tiny import tiny_checkpoint, token_rows

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
EMBEDDING = "model.embed_tokens"


def tied(step=wb.GPTQModifier, targets=("Linear", "Embedding")):
    return step(config_groups=group(targets, weights=INT4), keep_tied=True)


def is_stored_once(folder):
    is_tied = json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    names = load_file(folder / "model.safetensors")
    return is_tied and f"{EMBEDDING}.weight_packed" in names and not any("lm_head" in name for name in names)


@pytest.mark.parametrize("step", slow_except([wb.GPTQModifier, wb.QuantizationModifier], wb.GPTQModifier))
def test_the_embedding_is_quantized_for_both_its_uses_and_stored_once(llama, tmp_path, step):
    result = run(llama, tied(step), tmp_path / "out")
    assert is_stored_once(result.folder) and any("vLLM" in message for message in result.warnings)
    loaded = wb.load(result.folder)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert len(loaded.lm_head.weight[7, :32].unique()) <= 16
    for folder in (result.folder, wb.decompress(result.folder, tmp_path / "dense")):
        assert distance(logits(stock(folder)), logits(loaded)) < 1e-4
    assert is_stored_once(wb.save(loaded, tmp_path / "again"))


def test_a_later_recipe_keeps_the_tie_and_the_codes(llama, tmp_path):
    first = run(llama, tied(targets=["Embedding"]), tmp_path / "first").folder
    second = run(first, "w4a16", tmp_path / "second", runtime="workbench").folder
    assert is_stored_once(second)
    assert torch.equal(*(load_file(x / "model.safetensors")[f"{EMBEDDING}.weight_packed"] for x in (first, second)))


@pytest.mark.slow
def test_it_trains_through_its_rounding(llama, tmp_path):
    rounded = run(llama, tied(wb.QuantizationModifier), tmp_path / "rounded").folder
    settings = {"dataset": token_rows(256, 24), "max_steps": 60, "learning_rate": None}
    trained = train(rounded, wb.LogitDistillationModifier(), tmp_path / "trained", **settings).folder
    assert is_stored_once(trained) and stock_kl(trained, llama) < stock_kl(rounded, llama)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (tied(targets=["Linear"]), f"needs {EMBEDDING} among the targets"),
        (wb.MagnitudePruningModifier(sparsity=0.5, targets=["lm_head"]) + tied(), "another step changes lm_head"),
    ],
)
def test_a_tie_that_cannot_hold_is_refused(llama, recipe, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.plan(llama, recipe)


def test_a_model_without_a_tie_gets_a_note(tmp_path):
    plan = wb.plan(tiny_checkpoint(tmp_path / "untied", tie_word_embeddings=False), tied())
    assert "keep_tied has no effect" in str(plan)
