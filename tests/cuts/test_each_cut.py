"""What each cut chooses, and that stock transformers loads the source with just those parts gone."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import workbench as wb
from benchmarks.cuts import plainly_cut
from benchmarks.masking import require_as_masked
from tests.runs import distance, logits, run, stock, stock_kl
from tests.tiny import tiny_checkpoint, tiny_model, token_rows
from tests.tokenizer import tiny_tokenizer
from workbench.algorithms.cuts import mlp_tuning
from workbench.errors import RecipeError
from workbench.methods.neurons import refit

MIXTURES = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]
ROWS = torch.tensor([row["input_ids"] for row in token_rows(16)])


def config_of(result):
    return json.loads((result.folder / "config.json").read_text())


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", MIXTURES)
def test_reap_gives_the_source_with_those_experts_masked(four_blocks, out, family):
    result = run(four_blocks(family), wb.REAPPruningModifier(sparsity=0.25), out)
    require_as_masked(four_blocks(family), result, AutoModelForCausalLM)
    assert len(result.cuts[0].removed) == 2 * (4 if family in ("mixtral", "gpt_oss") else 3)
    assert distance(logits(stock(out)), logits(stock(four_blocks(family)))) > 0.01
    if family == "deepseek_v3":
        assert [int(name[-1]) // 4 for name in result.cuts[0].removed] == [0, 1] * 3


@torch.no_grad()
def test_reap_removes_the_experts_of_least_saliency_and_reports_it(four_blocks, out, tmp_path):
    recipe = f"a_stage:\n  b_modifiers:\n    REAPPruningModifier: {{sparsity: 0.25, report_path: {tmp_path}/r.json}}"
    result, model, seen = run(four_blocks("mixtral"), recipe, out), stock(four_blocks("mixtral")), []
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    model(ROWS)
    hidden, chosen, gates = seen
    wanted = []
    for number in range(8):
        tokens, places = (chosen == number).nonzero(as_tuple=True)
        gate, up = (hidden[tokens] @ experts.gate_up_proj[number].T).chunk(2, -1)
        outputs = (torch.nn.functional.silu(gate) * up) @ experts.down_proj[number].T
        wanted.append(float((outputs.norm(dim=-1) * gates[tokens, places]).mean()))
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["saliency"][0] == pytest.approx(wanted, rel=1e-3) and sum(report["count"][0]) == 2 * ROWS.numel()
    assert {int(name[-1]) for name in result.cuts[0].removed[:2]} == set(torch.tensor(wanted).argsort()[:2].tolist())
    measured = wb.importance(four_blocks("mixtral"), dataset=ROWS, device="cpu", on_event=[].append)
    assert list(measured.experts.values())[:8] == pytest.approx(wanted, rel=1e-3)


def test_named_experts_go_or_stay(four_blocks, tmp_path):
    first = run(four_blocks("mixtral"), wb.REAPPruningModifier(sparsity=0.125), tmp_path / "a").cuts[0]
    best = max((name for name in first.scores if ".1.mlp" in name), key=first.scores.get)
    step = wb.REAPPruningModifier(sparsity=0.125, drop=[best], ignore=[first.removed[0]])
    removed = run(four_blocks("mixtral"), step, tmp_path / "b").cuts[0].removed
    assert best in removed and first.removed[0] not in removed and len(removed) == 4


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "gemma2", *MIXTURES])
@pytest.mark.parametrize("step", [wb.DepthPruningModifier(sparsity=0.25), wb.WidthPruningModifier(sparsity=0.25)])
def test_blocks_and_neurons_go_as_if_masked(four_blocks, out, family, step):
    planned = wb.plan(four_blocks(family), step, dataset=ROWS, device="cpu")
    result = run(four_blocks(family), step, out)
    require_as_masked(four_blocks(family), result, AutoModelForCausalLM)
    assert type(stock(out)) is type(stock(four_blocks(family)))
    assert result.output_bytes < result.source_bytes == planned.source_bytes
    assert planned.output_bytes == result.output_bytes


def test_the_lists_of_a_config_follow_the_blocks(four_blocks, tmp_path):
    kinds = config_of(run(four_blocks("gpt_oss"), wb.DepthPruningModifier(drop=[1]), tmp_path / "a"))["layer_types"]
    assert kinds == ["sliding_attention", "sliding_attention", "full_attention"]
    step = wb.DepthPruningModifier(drop="model.layers.0")
    assert config_of(run(four_blocks("qwen3_moe"), step, tmp_path / "b"))["mlp_only_layers"] == [1]
    assert config_of(run(four_blocks("deepseek_v3"), step, tmp_path / "c"))["first_k_dense_replace"] == 0


@torch.no_grad()
def test_the_block_that_does_least_goes_unless_it_is_spared(tmp_path):
    model = tiny_model(num_hidden_layers=4)
    for layer in (model.model.layers[1].mlp.down_proj, model.model.layers[1].self_attn.o_proj):
        layer.weight *= 0.01
    source = saved(model, tmp_path / "source")
    result = run(source, wb.DepthPruningModifier(sparsity=0.25, general_text=0), tmp_path / "a")
    assert result.cuts[0].removed == ["model.layers.1"] and distance(logits(stock(result.folder)), logits(model)) < 0.03
    measured = wb.importance(source, dataset=ROWS, device="cpu", on_event=[].append)
    assert measured.blocks == pytest.approx(result.cuts[0].scores) and "model.layers.1 (" in str(measured)
    step = wb.DepthPruningModifier(sparsity=0.25, ignore=["model.layers.1"])
    assert run(source, step, tmp_path / "b").cuts[0].removed in (["model.layers.2"], ["model.layers.3"])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_block_before_a_gap_makes_up_for_one_that_repeats_it(out, tmp_path, family):
    model = tiny_model(family, num_hidden_layers=3, initializer_range=0.04)
    model.model.layers[2].load_state_dict(model.model.layers[1].state_dict())
    model.model.layers[2].self_attn.o_proj.weight.data.zero_()
    run(saved(model, tmp_path / "source"), wb.DepthPruningModifier(drop=[2]), out, dataset=token_rows(96))
    original = logits(model)
    del model.model.layers[2]
    assert distance(logits(stock(out)), original) < 0.7 * distance(logits(model), original)


def test_the_refit_beats_ranking_by_activations(out, tmp_path):
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=4)
    run(source, wb.WidthPruningModifier(sparsity=0.25), out, dataset=token_rows(96))
    original, plain, ours = logits(stock(source)), stock(source), stock(out)
    plainly_cut(plain, "width", ours.config, ROWS)
    assert distance(logits(ours), original) < 0.95 * distance(logits(plain), original)


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "gemma2"])
def test_with_enough_tokens_the_kept_neurons_are_tuned_and_that_helps(four_blocks, tmp_path, family, monkeypatch):
    source, step = four_blocks(family), wb.WidthPruningModifier(sparsity=0.5, general_text=0)
    rows = {"dataset": token_rows(100, 128), "num_calibration_samples": 100}
    tuned = run(source, step, tmp_path / "a", **rows)
    monkeypatch.setattr(mlp_tuning.Examples, "are_enough", False)
    refitted = run(source, step, tmp_path / "b", **rows)
    require_as_masked(source, refitted, AutoModelForCausalLM)
    assert stock_kl(tuned.folder, source, ROWS) < 0.97 * stock_kl(refitted.folder, source, ROWS)


def test_general_text_keeps_what_narrow_data_would_lose(four_blocks, tmp_path):
    narrow = [{"input_ids": [10 + (7 * x + row) % 5 for x in range(64)]} for row in range(48)]
    text = wb.inspect(four_blocks()).tokenizer("The river rose in the night, and we left the town.").input_ids
    kl = {}
    for share in (0, 0.25):
        step = wb.WidthPruningModifier(sparsity=0.5, general_text=share)
        result = run(four_blocks(), step, tmp_path / str(share).replace(".", "-"), dataset=narrow)
        kl[share] = stock_kl(result.folder, four_blocks(), torch.tensor([text]))
        assert ("built-in text" in str(result)) == bool(share)
    assert kl[0.25] < 0.9 * kl[0]


def test_one_of_two_equal_neurons_goes_and_the_other_takes_its_weights():
    generator = torch.Generator().manual_seed(0)
    inputs, weight = torch.randn(4000, 8, generator=generator), torch.randn(5, 8, generator=generator).sign()
    inputs[:, 6] = inputs[:, 2] = 3 * inputs[:, 2]
    kept, fitted = refit(weight, inputs.T @ inputs, None, len(inputs), 7)
    assert len({2, 6} & set(kept.tolist())) == 1 and distance(inputs[:, kept] @ fitted.T, inputs @ weight.T) < 0.05


def test_shared_experts_can_keep_their_width(four_blocks, out):
    result = run(four_blocks("deepseek_v3"), wb.WidthPruningModifier(sparsity=0.5, ignore=["re:.*experts.*"]), out)
    assert (config_of(result)["intermediate_size"], config_of(result)["moe_intermediate_size"]) == (64, 32)
    before, after = (load_file(x / "model.safetensors") for x in (four_blocks("deepseek_v3"), out))
    assert all(before[key].equal(after[key]) for key in before if "experts" in key)


@pytest.mark.parametrize(
    ("family", "recipe", "words"),
    [
        ("llama", wb.REAPPruningModifier(sparsity=0.25), "has no experts.*WidthPruningModifier"),
        ("mixtral", wb.REAPPruningModifier(sparsity=0.9), "router needs 2.*at most 0.75"),
        ("mixtral", wb.REAPPruningModifier(sparsity=0.05), "removes none.*at least 0.125"),
        ("mixtral", wb.REAPPruningModifier(drop=["lm_head"]), "is no expert.*experts.0"),
        ("llama", wb.DepthPruningModifier(drop=[4]), "no block. They are 0 to 3"),
        ("llama", wb.DepthPruningModifier(drop=[0, 1, 2, 3]), "Drop from 1 to 3"),
        ("llama", wb.DepthPruningModifier(drop=[1], ignore=["model.layers.1"]), "both drop and ignore"),
        ("llama", wb.DepthPruningModifier(sparsity=0.25, drop=[1, 2]), "drop names 2"),
        ("llama", wb.WidthPruningModifier(sparsity=0.2, multiple_of=128), "must stay a multiple of 128"),
        ("llama", wb.WidthPruningModifier(sparsity=0.2, ignore=["re:.*1.mlp.*"]), "one width"),
        ("llama", wb.DepthPruningModifier(drop=[1]) + wb.DepthPruningModifier(drop=[2]), "each kind of cut once"),
    ],
)
def test_the_plan_refuses_what_cannot_be_cut(four_blocks, family, recipe, words):
    with pytest.raises(RecipeError, match=words):
        wb.plan(four_blocks(family), recipe, dataset=ROWS)


def test_a_report_replaces_no_other_file(four_blocks, tmp_path):
    (other := tmp_path / "settings.json").write_text("{}")
    with pytest.raises(RecipeError, match="is no earlier report"):
        wb.plan(four_blocks("mixtral"), wb.REAPPruningModifier(sparsity=0.25, report_path=str(other)), dataset=ROWS)
