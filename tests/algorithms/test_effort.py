"""What more effort buys, judged by stock transformers on rows that calibration has not seen."""

from contextlib import nullcontext

import pytest
import torch

import workbench as wb
from tests.runs import distance, group, has_pattern, logits, run, stock, stock_weights, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from tests.tokenizer import tiny_tokenizer
from workbench.engine import output_fishers as fisher
from workbench.engine.events import Progress
from workbench.engine.sublayer import FirstSublayer
from workbench.models.runner import SequentialRunner

ROWS = token_rows(48)
INT3 = group(weights={"num_bits": 3, "strategy": "group", "group_size": 32})
GPTQ = wb.GPTQModifier(config_groups=INT3, ignore=["lm_head"])
TWO_OF_FOUR = {"mask_structure": "2:4"}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=3)


def gap(source, result):
    return distance(logits(stock(result.folder)), logits(stock(source)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "method"),
    [
        (GPTQ, "gptq"),
        (wb.SparseGPTModifier(**TWO_OF_FOUR), "admm"),
        (wb.SparseGPTModifier(sparsity=0.4), "admm"),
        (wb.WandaPruningModifier(sparsity=0.5), "wanda+refit"),
        (wb.MagnitudePruningModifier(**TWO_OF_FOUR), "magnitude+refit"),
        (wb.SparseGPTModifier(**TWO_OF_FOUR) + GPTQ, "admm+joint"),
        (wb.SparseGPTModifier(sparsity=0.5) + wb.GPTQModifier(scheme="W4A16_ASYM"), "admm+joint"),
        (wb.SparseGPTModifier(**TWO_OF_FOUR) + wb.GPTQModifier(scheme="W4A16", actorder="weight"), "admm+gptq"),
        (wb.SparseGPTModifier(**TWO_OF_FOUR) + wb.SmoothQuantModifier() + GPTQ, "admm+smoothquant+gptq"),
        (wb.SmoothQuantModifier() + GPTQ, "smoothquant+gptq"),
        (wb.WandaPruningModifier(sparsity=0.3) + wb.SmoothQuantModifier() + GPTQ, "wanda+refit+smoothquant+gptq"),
    ],
)
def test_best_is_nearer_to_the_original_and_keeps_the_amounts(deep, tmp_path, recipe, method):
    default, best = (run(deep, recipe, tmp_path / x, dataset=ROWS, effort=x) for x in ("default", "best"))
    assert gap(deep, best) < 0.97 * gap(deep, default)
    assert set(best.layers.method) == {method} and "effort: best" in (best.folder / "recipe.yaml").read_text()
    planned, weights = wb.plan(deep, recipe, read_data=False).layers.set_index("name"), stock_weights(best.folder)
    for name in best.layers.name:
        assert (weights[f"{name}.weight"] == 0).float().mean() >= planned.sparsity[name] - 0.005
        assert planned.pattern[name] != "2:4" or has_pattern(weights[f"{name}.weight"], 2, 4)
    assert [path.name for path in sorted(tmp_path.iterdir())] == ["best", "default"]


def test_a_refit_keeps_the_mask_that_the_step_names(deep, tmp_path):
    recipe = wb.MagnitudePruningModifier(sparsity=0.5)
    plain, refitted = (stock_weights(run(deep, recipe, tmp_path / x, effort=x).folder) for x in ("default", "best"))
    assert all(torch.equal(plain[name] == 0, refitted[name] == 0) for name in plain)


def test_best_keeps_the_zeros_of_a_sparse_source(deep, tmp_path):
    sparse = run(deep, "sparse-2of4", tmp_path / "sparse").folder
    before, after = stock_weights(sparse), stock_weights(run(sparse, GPTQ, tmp_path / "out", effort="best").folder)
    assert not any(after[name][before[name] == 0].any() for name in before)


def test_fast_reads_fewer_rows_and_still_beats_plain_rounding(deep, tmp_path):
    fast = run(deep, GPTQ, tmp_path / "fast", dataset=ROWS, effort="fast")
    plain = run(deep, wb.QuantizationModifier(config_groups=INT3, ignore=["lm_head"]), tmp_path / "plain")
    assert set(fast.layers.tokens) == {48 * 48 // 3} and "one in 3 of the rows" in repr(fast)
    assert gap(deep, fast) < 0.9 * gap(deep, plain)


@pytest.mark.parametrize(
    ("recipe", "rows"),
    [
        (GPTQ, 32),
        (GPTQ.changed(effort="best"), 32),
        (wb.SmoothQuantModifier() + GPTQ, 64),
        (wb.WandaPruningModifier(sparsity=0.5) + GPTQ, 64),
    ],
)
def test_only_rounding_leaves_out_rows_that_its_hessians_do_not_need(deep, recipe, rows):
    plan = wb.plan(deep, recipe, dataset=token_rows(64, 256), evaluate=False)
    assert len(plan.calibration_rows) == rows and ("one in 2 of the rows" in repr(plan)) == (rows == 32)
    few = wb.plan(deep, recipe, dataset=ROWS, evaluate=False).calibration_rows
    assert own_rows(few, ROWS) == len(ROWS)


def own_rows(used, given):
    return sum({"input_ids": sample.ids.tolist()} in given for sample in used)


@pytest.mark.parametrize(("count", "length", "own", "general"), [(64, 256, 28, 4), (14, 48, 14, 2)])
def test_at_the_best_effort_an_eighth_is_general_text_and_displaces_only_sampled_rows(
    deep, count, length, own, general
):
    rows = token_rows(count, length)
    plan = wb.plan(deep, GPTQ, dataset=rows, effort="best", evaluate=False)
    assert (own_rows(plan.calibration_rows, rows), len(plan.calibration_rows)) == (own, own + general)
    assert f"of the {sum(map(len, plan.calibration_rows)):,} tokens are built-in text" in repr(plan)
    assert "built-in" not in repr(wb.plan(deep, GPTQ, dataset=rows, evaluate=False))


@pytest.mark.parametrize(
    "recipe", [GPTQ, wb.GPTQModifier(scheme="W4A16_ASYM"), "mlx_3bit", wb.SparseGPTModifier(**TWO_OF_FOUR) + GPTQ]
)
def test_max_adds_general_text_and_so_holds_on_text_unlike_the_rows(deep, tmp_path, recipe):
    digits = [" ".join(str(7919 * row * place % 1009) for place in range(40)) for row in range(1, 25)]
    usual, most = (run(deep, recipe, tmp_path / x, dataset=digits, effort=x) for x in ("default", "max"))
    assert most.layers.tokens.max() > 1.8 * usual.layers.tokens.max() and "built-in text" in repr(most)
    prose = torch.tensor([tiny_tokenizer()("The lighthouse keeper wrote down each ship that passed. " * 2).input_ids])
    wanted = logits(stock(deep), prose)
    gaps = [distance(logits(wb.load(result.folder).float(), prose), wanted) for result in (most, usual)]
    assert gaps[0] < gaps[1]


def test_the_sweep_of_max_leaves_weights_that_stock_transformers_reads_exactly(deep, tmp_path):
    packed, dense = (run(deep, GPTQ, tmp_path / str(x), effort="max", save_compressed=x) for x in (True, False))
    assert distance(logits(stock(packed.folder)), logits(stock(dense.folder))) < 1e-5
    assert gap(deep, packed) < gap(deep, run(deep, GPTQ, tmp_path / "default"))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2", "gpt_neox"])
def test_reusing_the_attentions_outputs_changes_no_byte(tmp_path, family, monkeypatch):
    source, calls = tiny_checkpoint(tmp_path / "source", family), []
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k)
    )
    reused, fewer = run(source, GPTQ, tmp_path / "reused", effort="best", save_compressed=False), len(calls)
    monkeypatch.setattr(FirstSublayer, "reusing", lambda *_: nullcontext())
    assert weights_of(run(source, GPTQ, tmp_path / "plain", effort="best", save_compressed=False).folder) == weights_of(
        reused.folder
    )
    assert fewer < len(calls) - fewer


def test_each_token_counts_by_its_own_gradient_over_several_trips(deep, out, monkeypatch):
    monkeypatch.setattr(fisher, "BACKWARD_TOKENS", 500)
    rows = [*token_rows(10), *token_rows(9, 30, seed=1), *token_rows(10, seed=2)]
    found, factors = [], fisher.OutputFishers.factors
    monkeypatch.setattr(fisher.OutputFishers, "factors", lambda *args: found.append(factors(*args)) or found[-1])
    run(deep, GPTQ, out, dataset=rows, effort="best")
    in_trips = list(found)
    found.clear()
    monkeypatch.setattr(fisher, "BACKWARD_TOKENS", 5000)
    run(deep, GPTQ, out, dataset=rows, effort="best", overwrite=True)
    assert len(found) == 3 * 4 * 3 and all(each.std() > 0.05 for each in found)
    torch.testing.assert_close(in_trips, found, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_a_named_observer_gets_its_scales(deep, tmp_path, effort):
    from safetensors.torch import load_file

    named = {"config_groups": INT3, "ignore": ["lm_head"], "observer": "minmax"}
    results = [
        run(deep, wb.GPTQModifier(**named, effort=effort, actorder=None), tmp_path / "gptq"),
        run(deep, wb.QuantizationModifier(**named), tmp_path / "rtn"),
    ]
    key = "model.layers.0.self_attn.q_proj.weight_scale"
    assert torch.equal(*(load_file(result.folder / "model.safetensors")[key] for result in results))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt2", "gemma3_text", "gpt_neox"])
def test_best_on_other_wirings(tmp_path, family):
    source = tiny_checkpoint(tmp_path / "source", family)
    keywords = {"dataset": ROWS, "save_compressed": False}
    default, best = (run(source, GPTQ, tmp_path / x, effort=x, **keywords) for x in ("default", "best"))
    assert gap(source, best) < gap(source, default)
    assert not best.layers.note.any() and best.layers.routed_tokens.any() == (family == "mixtral")


def test_the_output_fishers_are_those_of_the_whole_models_gradients(deep, out, monkeypatch):
    found, of = {}, fisher.OutputFishers.of
    monkeypatch.setattr(fisher.OutputFishers, "of", lambda *args: found.update(given := of(*args)) or given)
    run(deep, GPTQ, out, dataset=ROWS, effort="best")

    model, name, outputs = stock(deep), "model.layers.0.mlp.down_proj", []
    model.get_submodule(name).register_forward_hook(lambda _, __, output: outputs.append(output))
    scores = model(torch.tensor([row["input_ids"] for row in ROWS])).logits.flatten(0, 1)
    drawn = torch.multinomial(scores.softmax(-1), 1, generator=torch.Generator().manual_seed(1))[:, 0]
    loss = torch.nn.functional.cross_entropy(scores, drawn, reduction="sum")
    gradient = torch.autograd.grad(loss, outputs)[0]
    squares = gradient.square().sum(-1, keepdim=True)
    gradient = (gradient / (squares / squares.mean(1, keepdim=True)) ** 0.25).flatten(0, 1)
    wanted = gradient.T @ gradient
    assert distance(found[name][0], wanted) < 0.4 < distance(wanted.diagonal().diag(), wanted)


def test_a_model_without_gradients_is_still_compressed(deep, out, monkeypatch):
    output = SequentialRunner.output
    monkeypatch.setattr(SequentialRunner, "output", lambda *args: output(*args).detach())
    assert "give no gradients" in repr(run(deep, GPTQ, out, effort="best"))


@pytest.mark.parametrize(
    "recipe", [GPTQ.model_copy(update={"effort": "best"}), wb.AutoRoundModifier(scheme="W4A16", iters=3)]
)
def test_a_stopped_run_resumes_to_the_same_bytes(deep, tmp_path, recipe):
    def stop(event):
        if isinstance(event, Progress) and (event.phase, event.done) == ("compress", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(deep, recipe, tmp_path / "stopped", on_event=stop)
    events = []
    resumed = run(deep, recipe, tmp_path / "stopped", on_event=events.append)
    assert "Resumed after 2" in repr(resumed) and all(getattr(event, "phase", "") != "weigh" for event in events)
    assert weights_of(resumed.folder) == weights_of(run(deep, recipe, tmp_path / "whole").folder)


def test_an_effort_that_nothing_can_take_is_refused(deep):
    with pytest.raises(wb.WorkbenchError, match="No step of this recipe has an effort"):
        wb.plan(deep, "fp8", effort="best")
    with pytest.raises(wb.WorkbenchError, match="effort"):
        wb.plan(deep, "w4a16", effort="utmost")
