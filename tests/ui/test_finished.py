"""The result, the answers and saving, on one finished run that the tests share."""

import contextlib
import json
import os
import shutil

import pytest

import workbench as wb
from tests.runs import stock_weights
from tests.ui.gate import PATIENCE_SECONDS, until
from tests.ui.screen import control, markup, section, text, view
from workbench.units import earned, format_size, with_interval

DATA = {"num_calibration_samples": 8, "max_seq_length": 64, "evaluation_tokens": 128}


@pytest.fixture(scope="module")
def bench(model, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("notebook")):
        bench = wb.Workbench(model, **DATA)
        bench.run()
        bench.wait(PATIENCE_SECONDS)
    yield bench
    bench.close()


@pytest.fixture(autouse=True)
def on_its_result(bench):
    bench.selected_run = "Run 1"
    view(bench, "Runs", "Result")


def test_the_widget_writes_what_oneshot_writes(bench, model, tmp_path):
    direct = wb.oneshot(model, "w4a16", output_dir=tmp_path / "direct", **DATA)
    (result,) = bench.runs
    assert (result.folder / "model.safetensors").read_bytes() == (direct.folder / "model.safetensors").read_bytes()
    assert f"KL divergence {earned(direct.quality.kl, direct.quality.kl_interval)}" in text(section(bench, "result"))


def test_several_prompts_are_answered_and_scored(bench, model):
    bench.generate(["Once upon", "A second one"], chat=True, max_new_tokens=6)
    bench.wait(PATIENCE_SECONDS)
    direct = wb.preview(bench.runs[0].folder, model, ["Once upon", "A second one"], chat=True, max_new_tokens=6)
    assert [(x.original, x.compressed) for x in bench.answers] == [(x.original, x.compressed) for x in direct]
    assert control(view(bench, "Answers"), "Prompt 2").value == "A second one"
    assert markup(section(view(bench, "Token by token"), "preview")).count('role="tooltip"') == 12
    control(section(view(bench, "Side by side"), "preview"), "Remove").click()
    assert control(bench, "Prompt").value == "A second one"


@pytest.mark.slow
def test_it_says_beforehand_when_a_model_will_not_fit(bench, new_bench, model, monkeypatch):
    assert "Neither model" not in text(view(bench, "Answers")) and control(bench, "Generate")
    monkeypatch.setattr("workbench.api.preview.free_for_models", lambda: 1000)
    cramped = new_bench(model, "fp8", evaluate=False)
    cramped.run()
    until(lambda: cramped.runs)
    until(lambda: "Neither model can answer here" in text(view(cramped, "Answers")))
    assert control(cramped, "Score")


def test_a_selected_layer_shows_its_weights(bench, model):
    name = "model.layers.1.mlp.up_proj"
    bench.selected = name
    assert f"{name} gptq, int4" in text(section(bench, "run")) and "Weights before" in text(section(bench, "run"))
    portrait = bench.portrait(name)
    before, after = (stock_weights(folder)[f"{name}.weight"] for folder in (model, bench.runs[0].folder))
    edge = portrait.limit
    for counts, weight in ((portrait.before, before), (portrait.after, after)):
        assert list(counts) == pytest.approx(weight.clamp(-edge, edge).histc(len(counts), -edge, edge).tolist(), abs=2)
    assert [[bit == "1" for bit in row] for row in portrait.mask] == (after[:24, :48] != 0).tolist()


def test_enter_in_the_prompt_generates(bench):
    field = control(view(bench, "Answers"), "Prompt")
    field.value = "<b>Typed</b>"
    field._handle_custom_msg({"event": "submit"}, [])
    bench.wait(PATIENCE_SECONDS)
    assert bench.answers[0].prompt == "<b>Typed</b>"
    assert "&lt;b&gt;Typed&lt;/b&gt;" in markup(section(bench, "preview"))


@pytest.mark.parametrize(("storage", "size"), [("compressed", "5GB"), ("compressed", "60kB"), ("dense", "100kB")])
@pytest.mark.filterwarnings("ignore:A tensor that does not fit")
def test_the_shards_shown_beforehand_are_those_that_get_written(bench, tmp_path, storage, size):
    view(bench, "Save as")
    control(bench, "Largest shard").value, control(bench, "Format").value = size, storage
    until(lambda: "Laying out" not in text(section(bench, "save")))
    shown = text(section(bench, "save"))
    folder = bench.runs[0].save(tmp_path / "out", size, storage == "compressed")
    files = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
    assert {x.name: x.bytes for x in bench.runs[0].shards(size, storage == "compressed")} == files
    assert all(f"{name} {format_size(size)}" in shown for name, size in files.items())


def test_the_card_states_the_recipe_the_calibration_and_the_quality(bench):
    result = bench.runs[0]
    card = (result.folder / "README.md").read_text()
    assert result.recipe.to_yaml() in card and "8 rows of 64 tokens" in card
    assert f"KL divergence: {with_interval(result.quality.kl, result.quality.kl_interval)}" in card
    assert with_interval(result.quality.top1, result.quality.top1_interval, percent=True) in card


@pytest.mark.slow
def test_a_checkpoints_run_is_repeated(bench):
    control(view(bench, "Open a checkpoint"), "Checkpoint").value = str(bench.runs[0].folder)
    control(bench, "Rerun").click()
    bench.wait(PATIENCE_SECONDS)
    assert "Repeated as Run 2, with the same bytes" in text(section(bench, "checkpoint"))
    bench.delete_run("Run 2")


def test_a_damaged_checkpoint_is_reported(bench, tmp_path):
    folder = shutil.copytree(bench.runs[0].folder, tmp_path / "copy")
    os.truncate(folder / "model.safetensors", 30_000)
    control(view(bench, "Open a checkpoint"), "Checkpoint").value = str(folder)
    control(bench, "Verify").click()
    with pytest.raises(wb.WorkbenchError, match="failed verification"):
        bench.wait(PATIENCE_SECONDS)
    assert "model.safetensors" in text(section(bench, "checkpoint"))


def test_saving_follows_the_controls(bench, tmp_path):
    bench.save(tmp_path / "first")
    bench.wait(PATIENCE_SECONDS)
    control(view(bench, "Save as"), "Folder").value = str(folder := tmp_path / "<img src=x>")
    control(bench, "Largest shard").value = "100kB"
    control(bench, "Format").value = "dense"
    control(bench, "Save Run 1").click()
    bench.wait(PATIENCE_SECONDS)
    assert f"Saved Run 1 to {folder} and verified it." in text(section(bench, "save"))
    assert "<img" not in markup(bench)
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(names.values())) > 1
    assert not any(name.endswith("weight_packed") for name in names)


@pytest.mark.slow
def test_a_checkpoint_is_replaced_only_on_request(bench, tmp_path):
    bench.save(tmp_path / "out", max_shard_size="100kB")
    bench.wait(PATIENCE_SECONDS)
    bench.save(tmp_path / "out")
    with pytest.raises(wb.WorkbenchError):
        bench.wait(PATIENCE_SECONDS)
    assert "Tick “Overwrite” to replace it" in text(view(bench, "Save as")) and "verified" not in text(
        section(bench, "save")
    )
    assert not (tmp_path / "out" / "model.safetensors").exists()

    control(bench, "Overwrite").value = True
    control(bench, "Save Run 1").click()
    bench.wait(PATIENCE_SECONDS)
    assert (tmp_path / "out" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("folder", "size", "message"),
    [(" ", "5GB", "Name a folder"), ("out", "big", "not a size"), ("out", "20", "no unit")],
)
def test_a_mistake_in_saving_is_a_message(bench, here, folder, size, message):
    bench.save(folder, max_shard_size=size)
    with pytest.raises(wb.WorkbenchError, match=message):
        bench.wait(PATIENCE_SECONDS)
    assert message in text(section(view(bench, "Save as"), "save"))
    assert not list(here.iterdir())
