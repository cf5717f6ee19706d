import json
from itertools import product

import pytest
import torch

import workbench as wb
from tests.models.tiers import slow_except
from tests.runs import distance, logits, run, stock, stock_kl
from tests.tiny import tiny_checkpoint, tiny_model, token_rows
from workbench.errors import BudgetError

DATA = {"dataset": token_rows(32), "device": "cpu"}
KINDS = {
    "tied": {},
    "untied": {"tie_word_embeddings": False},
    "experts": {"family": "mixtral", "num_hidden_layers": 1},
    "conv1d": {"family": "gpt2", "head_dim": None},
}


def sensitivity(model, **keywords):
    return wb.sensitivity(model, **{**DATA, "on_event": [].append, **keywords})


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    return {kind: tiny_checkpoint(root / kind, **config) for kind, config in KINDS.items()}


@pytest.mark.parametrize("runtime", ["vllm", "transformers"])
def test_a_runtime_that_loads_no_fit_is_refused(models, runtime):
    with pytest.raises(wb.WorkbenchError, match=r"Conv1D.*runtime='workbench'"):
        wb.fit(models["conv1d"], bits=5, runtime=runtime, **DATA)


@pytest.mark.parametrize(
    ("kind", "runtime"),
    slow_except(
        [*product(["tied", "untied", "experts"], ["vllm", "transformers", "workbench"]), ("conv1d", "workbench")],
        ("tied", "transformers"),
    ),
)
def test_the_files_fit_and_their_runtime_reads_them(models, kind, runtime):
    fit = sensitivity(models[kind]).curve(runtime).at(bits=5.5)
    assert fit.bits <= 5.5 and wb.Recipe.load(fit.recipe.to_yaml()) == fit.recipe
    result = run(models[kind], fit.recipe, "out", **DATA)
    assert 0.98 * fit.bytes < result.output_bytes <= fit.bytes
    assert dict(zip(result.layers.name, result.layers.bits, strict=True)).items() >= {
        (layer.name, candidate.bits) for layer, candidate in fit.schemes.items()
    }
    reader = stock(wb.decompress("out", "dense") if runtime == "workbench" else "out")
    assert distance(logits(reader), logits(wb.load("out"))) < 1e-4
    assert runtime != "vllm" or not [message for message in result.warnings if "vLLM" in message]


@pytest.mark.slow
def test_the_prediction_follows_the_measurement_and_a_fit_beats_a_uniform_recipe(models):
    model, measured = models["untied"], []
    held_out = torch.tensor([row["input_ids"] for row in token_rows(32, seed=1)])
    uniform = run(model, "w4a16", "uniform", **DATA)
    curve = sensitivity(model).curve("workbench", effort="default")
    for share in (0.5, 0.7, 1):
        fit = curve.at(int(share * uniform.output_bytes))
        run(model, fit.recipe, f"at-{share}", **DATA)
        measured.append(stock_kl(wb.decompress(f"at-{share}", f"dense-{share}"), model, held_out))
        assert fit.kl == pytest.approx(measured[-1], rel=0.3)
    assert measured == sorted(measured, reverse=True) and measured[-1] < stock_kl("uniform", model) / 4


def test_a_layer_counts_by_its_effect_on_the_predictions_and_not_by_its_own_error():
    model = tiny_model()
    model.model.layers[0].self_attn.o_proj.weight.data /= 100
    kl = sensitivity(model).layers["int4 channel"]
    assert kl["model.layers.0.self_attn.v_proj"] < kl["model.layers.1.self_attn.v_proj"] / 100


def test_vllm_gets_its_own_widths_a_dense_embedding_and_one_scheme_for_fused_siblings(models):
    curve = sensitivity(models["tied"]).curve("vllm")
    for size, _ in curve.points[::20]:
        schemes = {layer.name: candidate for layer, candidate in curve.at(size).schemes.items()}
        assert {x.bits for x in schemes.values()} <= {4, 8} and "model.embed_tokens" not in schemes
        for name in filter(lambda name: name.endswith(("k_proj", "v_proj", "up_proj")), schemes):
            first = "gate_proj" if name.endswith("up_proj") else "q_proj"
            assert schemes[name] == schemes[f"{name.rpartition('.')[0]}.{first}"]


def test_widths_and_a_dense_embedding_narrow_the_choice(models):
    narrowed = {"runtime": "workbench", "widths": [3, 6], "quantize_table": False}
    layers = run(models["tied"], wb.fit(models["tied"], bits=5, **narrowed, **DATA), "out", **DATA).layers
    assert set(layers.bits) == {3, 6} and "model.embed_tokens" not in set(layers.name)


def test_an_impossible_budget_is_refused_before_any_work_with_a_size_that_can_be_met(models):
    events = []
    with pytest.raises(BudgetError, match="smallest possible size") as refused:
        wb.fit(models["tied"], "1kB", cache=False, on_event=events.append, **DATA)
    smallest = refused.value.smallest
    assert not events and f"{smallest:,} bytes" in str(refused.value)
    assert run(models["tied"], wb.fit(models["tied"], smallest, **DATA), "out", **DATA).output_bytes <= smallest
    with pytest.raises(BudgetError):
        wb.fit(models["tied"], smallest - 1, **DATA)


def test_a_budget_that_needs_no_compression_is_pointed_out(models):
    with pytest.warns(wb.WorkbenchWarning, match="fits as it is"):
        assert wb.fit(sensitivity(models["tied"]), "1GB").modifiers


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Give either a size"),
        ({"size": "1MB", "bits": 4}, "Give either a size"),
        ({"size": "much"}, "much"),
        ({"bits": float("nan")}, "must be a number"),
        ({"bits": 5, "runtime": "vlm"}, "vllm"),
        ({"bits": 5, "effort": "most"}, "'best'"),
        ({"bits": 5, "widths": [3]}, r"vllm loads: \[4, 8\]"),
        ({"bits": 5, "max_shard_size": "1MB"}, "cannot change a fit"),
    ],
)
def test_mistakes_are_named(models, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.fit(models["tied"], **keywords)


def test_a_quantized_model_is_sent_back_to_its_original(models):
    with pytest.raises(wb.WorkbenchError, match="Fit its original"):
        wb.fit(run(models["tied"], "w8a16", "out").folder, bits=5)


def test_the_cache_goes_by_the_weights_and_the_data_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(cache := tmp_path / "cache"))
    model = tiny_model(num_hidden_layers=1)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def works(**keywords):
        sensitivity(model, on_event=(events := []).append, **keywords)
        return bool(events)

    assert works() and not works() and works(cache=False)
    (file,) = cache.iterdir()
    for damaged in ("{", json.dumps({"model.embed_tokens": {"int4 channel": "x"}})):
        file.write_text(damaged)
        assert works() and not works()
    assert works(dataset=token_rows(32, seed=1))
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    assert works() and sorted(path.name for path in tmp_path.iterdir()) == ["cache"]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(models, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "file/cache"))
    with pytest.warns(wb.WorkbenchWarning, match="Set WORKBENCH_CACHE"):
        assert len(sensitivity(models["tied"]).layers) == 15
