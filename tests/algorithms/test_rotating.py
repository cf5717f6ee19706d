import json

import pytest
import torch

import workbench as wb
from tests.runs import distance, logits, run, stock, stock_weights
from tests.tiny import tiny_checkpoint, tiny_model, token_rows
from tests.tokenizer import tiny_tokenizer
from workbench.algorithms.rotation import Rotation


@pytest.mark.parametrize("size", [2, 64, 96, 576, 1024])
@pytest.mark.parametrize("seed", [None, 3])
def test_a_rotation_is_a_hadamard_matrix(size, seed):
    matrix = Rotation(size, seed)(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size))
    torch.testing.assert_close(matrix.abs(), torch.full_like(matrix, size**-0.5))
    torch.testing.assert_close(Rotation(size, seed, keeps_mean=True)(torch.ones(1, size)), torch.ones(1, size))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("llama", "qwen2", "qwen3", "phi3", "gemma", "gpt2", "opt", "mixtral", "gpt_oss")),
        ("llama", {"rotations": ["r1"], "transform_type": "random-hadamard"}),
        ("llama", {"transform_block_size": 8}),
        ("gemma3_text", {"rotations": ["R2"]}),
    ],
)
def test_the_weights_change_and_the_output_does_not(tmp_path, family, settings):
    source = tiny_checkpoint(tmp_path / "source", family)
    result = run(source, wb.SpinQuantModifier(**settings), tmp_path / "out")
    assert distance(logits(stock(result.folder)), logits(stock(source))) < 1e-4
    before, after = stock_weights(source), stock_weights(result.folder)
    turned = [f"{name}.weight" for name in result.layers.name if f"{name}.weight" in before]
    assert turned and all(distance(after[name], before[name]) > 0.5 for name in turned)
    assert set(result.layers.method) == {"spinquant"}


def test_r2_keeps_the_tie_and_r1_says_what_it_adds(llama, tmp_path):
    both, values = wb.SpinQuantModifier(), wb.SpinQuantModifier(rotations="R2")
    assert "table of its own" in " ".join(wb.plan(llama, both).warnings)
    for name, recipe in (("both", both), ("values", values)):
        result = run(llama, recipe, tmp_path / name)
        assert json.loads((result.folder / "config.json").read_text())["tie_word_embeddings"] == (recipe is values)
    assert {name.rpartition(".")[2] for name in result.layers.name} == {"v_proj", "o_proj"}


def test_rotating_spreads_an_outlier_before_rounding(tmp_path):
    model = tiny_model()
    for block in model.model.layers:
        block.mlp.up_proj.weight.data[:, 3] *= 12
    model.save_pretrained(source := tmp_path / "source")
    tiny_tokenizer().save_pretrained(source)
    rounding, keywords = wb.QuantizationModifier(scheme="W4A16"), {"dataset": token_rows(18), "evaluate": True}
    plain = run(source, rounding, tmp_path / "plain", **keywords)
    turned = run(source, wb.SpinQuantModifier() + rounding, tmp_path / "turned", **keywords)
    assert turned.quality.kl < 0.7 * plain.quality.kl


def test_a_loaded_model_is_rotated_in_place_under_every_later_step(llama, out):
    model = stock(llama)
    recipe = wb.SpinQuantModifier() + wb.SmoothQuantModifier() + wb.GPTQModifier(scheme="W8A16", effort="best")
    run(model, recipe, out)
    assert distance(logits(model), logits(stock(out))) < 1e-5
    assert distance(logits(model), logits(stock(llama))) < 0.03


def test_a_model_that_a_rotation_would_change_is_refused(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "gemma3_text")
    with pytest.raises(wb.WorkbenchError, match=r"Gemma3ForCausalLM.*would change its output.*\[R2\]"):
        run(source, wb.SpinQuantModifier(), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("SpinQuantModifier: {rotations: [R1, R4]}", "R4 cannot be folded"),
        ("SpinQuantModifier: {learnable: true}", "learnable is not available"),
        ("SpinQuantModifier: {ignore: [lm_head]}", "left a layer out"),
        ("SpinQuantModifier: {transform_type: random-matrix}", "transform_type"),
        ("SpinQuantModifier: {transform_block_size: 32}", "R2 turns 16 channels"),
        ("GPTQModifier: {scheme: W4A16}, SpinQuantModifier: {}", "Make it the first step"),
        ("SpinQuantModifier: {}, ConstantPruningModifier: {}", "fills in the zeros"),
    ],
)
def test_what_cannot_be_done_is_refused_by_the_plan(llama, steps, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.plan(llama, f"a_stage:\n  modifiers: {{{steps}}}\n")
