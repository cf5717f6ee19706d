"""Cuts beside other steps, and in everything that a run can do."""

import json

import pytest
import torch

import workbench as wb
from tests.runs import PROMPT, distance, finish, logits, run, stock, stock_kl, stop, train, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench.cli import main
from workbench.engine.events import Progress
from workbench.errors import BudgetError

DEPTH, WIDTH = wb.DepthPruningModifier(sparsity=0.25), wb.WidthPruningModifier(sparsity=0.3)
ALL = WIDTH + DEPTH + wb.REAPPruningModifier(sparsity=0.25)
GPTQ = wb.GPTQModifier(config_groups={"a": {"weights": {"num_bits": 4, "group_size": 32}}}, ignore=["lm_head"])
QUIET = {"on_event": [].append, "device": "cpu"}


def test_all_cuts_and_a_quantizer_give_what_one_run_after_another_does(four_blocks, tmp_path):
    together = run(four_blocks("mixtral"), ALL + GPTQ, tmp_path / "together")
    source = four_blocks("mixtral")
    for number, step in enumerate([*ALL.modifiers[:0:-1], wb.WidthPruningModifier(sparsity=0.25), GPTQ]):
        source = run(source, step, tmp_path / str(number)).folder
    assert [cut.method for cut in together.cuts] == ["reap", "depth", "width"]
    assert weights_of(together.folder)["model.safetensors"] == weights_of(source)["model.safetensors"]
    config = wb.load(together.folder).config
    assert (config.num_local_experts, config.num_hidden_layers, config.intermediate_size) == (6, 3, 96)
    assert wb.verify(together.folder) and wb.Result(together.folder).cuts == together.cuts


@pytest.mark.parametrize(
    ("later", "width"),
    [
        (wb.Recipe.load("fp8"), 88),
        (wb.Recipe.load("w4a16"), 64),
        (wb.Recipe.load("nvfp4"), 96),
        (wb.SmoothQuantModifier() + wb.SparseGPTModifier(sparsity=0.5, mask_structure="2:4") + GPTQ, 96),
        (wb.SpinQuantModifier() + GPTQ, 96),
        (wb.AWQModifier(scheme="W8A16", ignore=["lm_head"]), 64),
    ],
)
def test_the_width_suits_the_later_steps(four_blocks, out, tmp_path, later, width):
    recipe = DEPTH + WIDTH + later
    planned, result = wb.plan(four_blocks(), recipe, dataset=token_rows(16)), run(four_blocks(), recipe, out)
    assert stock(out, torch.bfloat16).config.intermediate_size == width
    assert planned.output_bytes == result.output_bytes and len(result.layers) >= 3 * 7
    assert f"intermediate_size 128 to {width}" in " ".join(str(planned).split())
    cut = run(four_blocks(), DEPTH + wb.WidthPruningModifier(sparsity=1 - width / 128), tmp_path / "cut").folder
    assert distance(logits(stock(out, torch.bfloat16)), logits(stock(cut))) < 0.8


def test_quality_is_against_the_uncut_model_and_leads_with_text(four_blocks, out):
    rows = token_rows(24, 32)
    result = run(four_blocks(), DEPTH + WIDTH, out, dataset=rows, evaluate=True, evaluation_tokens=128)
    again = wb.evaluate(result, dataset=PROMPT, **QUIET)
    assert again.kl == pytest.approx(stock_kl(out, four_blocks(), PROMPT), rel=0.1)
    assert result.quality.kl == pytest.approx(again.kl, rel=0.5)

    tokenizer = wb.inspect(out).tokenizer
    ids = tokenizer(result.sample.prompt, return_tensors="pt").input_ids
    for folder, text in ((out, result.sample.compressed), (four_blocks(), result.sample.original)):
        written = stock(folder).generate(ids, max_new_tokens=20, do_sample=False)[0]
        assert tokenizer.decode(written, skip_special_tokens=True) == result.sample.prompt + text
    assert [label for label, _ in wb.Result(out).summary().facts[:2]] == ["KL divergence", "It writes"]
    assert "4 to 3 blocks" in (out / "README.md").read_text()


def test_serving_fit_has_the_new_shape_before_the_run(four_blocks, out):
    planned, result = (
        wb.plan(four_blocks(), DEPTH + WIDTH, dataset=token_rows()),
        run(four_blocks(), DEPTH + WIDTH, out),
    )
    before, after, uncut = (wb.serving(x, memory="4GB", context=128) for x in (planned, result, four_blocks()))
    assert (before.weight_bytes, before.kv_bytes_per_token) == (after.weight_bytes, after.kv_bytes_per_token)
    assert after.kv_bytes_per_token == 0.75 * uncut.kv_bytes_per_token


@pytest.mark.parametrize(("phase", "done"), [("cut", 2), ("cut", 10), ("compress", 2)])
def test_a_stopped_run_resumes_to_the_same_bytes(four_blocks, tmp_path, phase, done):
    source, recipe = four_blocks("mixtral"), ALL + GPTQ
    stop(lambda x: isinstance(x, Progress) and (x.phase, x.done) == (phase, done), source, recipe, tmp_path / "a")
    resumed, _ = finish(source, recipe, tmp_path / "a")
    whole = run(source, recipe, tmp_path / "b")
    assert "Resumed" in str(resumed) and resumed.cuts == whole.cuts
    assert weights_of(resumed.folder)["model.safetensors"] == weights_of(whole.folder)["model.safetensors"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_loaded_model_is_cut_in_place_and_saves(four_blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, from_files = stock(four_blocks()), run(four_blocks(), DEPTH + WIDTH + GPTQ, "files")
    run(model, DEPTH + WIDTH + GPTQ, None)
    assert len(model.model.layers) == model.config.num_hidden_layers == 3
    model.save_pretrained("saved")
    for each in (model, stock("saved")):
        assert distance(logits(each), logits(stock(from_files.folder))) < 1e-4
    assert model.generate(PROMPT[:1], max_new_tokens=2, min_new_tokens=2).shape[1] == PROMPT.shape[1] + 2


def test_distillation_in_the_same_run_has_the_uncut_teacher(four_blocks, tmp_path):
    cuts = wb.DepthPruningModifier(drop=[2]) + wb.WidthPruningModifier(sparsity=0.125)
    cut = run(four_blocks(), cuts, tmp_path / "a", dataset=token_rows(64, 24))
    recipe = cuts + wb.LogitDistillationModifier(general_text=0)
    recipe += wb.QuantizationModifier(config_groups={"a": {"weights": {"strategy": "channel"}}})
    taught = train(four_blocks(), recipe, tmp_path / "b", max_steps=100, dataset=token_rows(500, 24), evaluate=True)
    assert len(taught.cuts) == 2 and stock(taught.folder).config.num_hidden_layers == 3
    assert stock_kl(taught.folder, four_blocks()) < 0.95 * stock_kl(cut.folder, four_blocks())
    rows = torch.tensor([row["input_ids"] for row in token_rows(64, 24, seed=9)])
    assert taught.quality.kl == pytest.approx(stock_kl(taught.folder, four_blocks(), rows), rel=0.3)


def test_a_later_run_distils_from_the_model_before_the_cut(four_blocks, tmp_path):
    cut = run(four_blocks(), DEPTH, tmp_path / "a").folder
    taught = train(cut, wb.LogitDistillationModifier(), tmp_path / "b", max_steps=60, dataset=token_rows(300, 24))
    assert "rows of built-in text" in str(taught)
    assert stock_kl(taught.folder, four_blocks()) < 0.9 * stock_kl(cut, four_blocks())


def test_a_quantized_source_is_cut_from_its_decoded_weights(four_blocks, tmp_path):
    packed = run(four_blocks(), GPTQ, tmp_path / "packed")
    result = run(packed.folder, DEPTH, tmp_path / "a")
    wanted = run(wb.decompress(packed.folder, tmp_path / "dense"), DEPTH, tmp_path / "b")
    assert "leaves its weights decoded" in " ".join(str(result).split())
    assert distance(logits(stock(result.folder)), logits(stock(wanted.folder))) < 1e-5


@pytest.mark.slow
def test_two_ranks_cut_as_one_does(four_blocks, tmp_path):
    alone = run(four_blocks(), DEPTH + WIDTH + GPTQ, tmp_path / "a")
    shared = run(four_blocks(), DEPTH + WIDTH + GPTQ, tmp_path / "b", device=["cpu", "cpu"])
    assert shared.cuts[0].removed == alone.cuts[0].removed
    assert distance(logits(stock(shared.folder)), logits(stock(alone.folder))) < 0.2


def test_a_fit_cuts_only_where_that_beats_fewer_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=4)
    keywords = {"dataset": token_rows(24, 32), "effort": "default", "cuts": True, **QUIET}
    assert [step.family for step in wb.fit(source, bits=6, **keywords).modifiers] == ["quantization"]

    model = stock(source)
    for block in model.model.layers[1:3]:
        block.mlp.down_proj.weight.data *= 1e-3
        block.self_attn.o_proj.weight.data *= 1e-3
    model.save_pretrained(source)
    with pytest.raises(BudgetError) as refusal:
        wb.fit(source, 1, dataset=token_rows(), **QUIET)
    recipe = wb.fit(source, size := refusal.value.smallest, **keywords)
    assert recipe.modifiers[0].drop == (1, 2) and run(source, recipe, "fitted").output_bytes <= size
    with pytest.raises(BudgetError, match="half of its experts, neurons or blocks is not enough"):
        wb.fit(source, 1, **keywords)


def test_the_command_line_weighs_and_cuts(four_blocks, tmp_path, capsys):
    data = ["--samples", "4", "--seq-len", "32"]
    assert not main(["importance", str(four_blocks()), "--json", *data])
    assert list(json.loads(capsys.readouterr().out)["blocks"]) == [f"model.layers.{x}" for x in range(4)]
    (recipe := tmp_path / "cut.yaml").write_text(wb.Recipe([DEPTH]).to_yaml())
    assert not main(["compress", str(four_blocks()), "--recipe", str(recipe), "-o", str(tmp_path / "cut"), *data])
    assert "4 to 3 blocks" in capsys.readouterr().out and stock(tmp_path / "cut").config.num_hidden_layers == 3
