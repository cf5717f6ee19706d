"""The widget before a run: its fields, its plan and its messages."""

import json
import re

import pytest
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.tiny import tiny_checkpoint
from tests.ui.screen import control, markup, section, settle, text, view
from workbench.models import devices
from workbench.recipe.sources import presets
from workbench.units import format_count, format_size

HOSTILE = "<img src=x onerror=alert(1)>"


def test_the_plan_follows_the_preset(new_bench, model):
    bench = new_bench(model)
    four_bits = bench.plan.output_bytes
    control(bench, "Preset").value = "w8a16"
    assert bench.recipe == wb.Recipe.load("w8a16")
    assert "W8A16" in control(view(bench, "YAML"), "YAML").value
    assert bench.plan.output_bytes == wb.plan(model, "w8a16").output_bytes > four_bits
    assert f"Size {format_size(bench.plan.output_bytes)}" in text(section(bench, "plan"))


@pytest.mark.slow
def test_every_preset_can_be_picked_and_planned(new_bench, model):
    bench = new_bench(model)
    for name in presets():
        control(bench, "Preset").value = name
        assert bench.plan.recipe == wb.Recipe.load(name)
        assert control(bench, "Preset").value == name


def test_editing_the_yaml_leaves_the_preset_and_changes_the_plan(new_bench, model):
    bench = new_bench(model)
    editor = control(view(bench, "YAML"), "YAML")
    editor.value = editor.value.replace("[lm_head]", "[lm_head, 're:.*down_proj']")
    assert (bench.plan.layers["method"] == "gptq").sum() == 18
    assert "Layers changed 18 of" in text(section(bench, "plan"))
    assert control(bench, "Preset").label == "Your own recipe"


def test_the_last_of_many_quick_edits_is_the_one_planned(new_bench, model):
    bench = view(new_bench(model), "Model and data")
    for rows in range(1, 13):
        control(bench, "Rows").value = str(rows)
    assert bench.plan.data.rows_used == 12
    assert "in 12 rows" in text(view(bench, "Recipe"))


def test_python_sets_the_controls(new_bench, model, here):
    (here / "notes.txt").write_text("Words of my own, to calibrate on. " * 400)
    bench = new_bench()
    bench.model, bench.dataset, bench.max_seq_length = model, here / "notes.txt", 32
    bench.recipe = wb.GPTQModifier(scheme="W8A16", ignore=["lm_head"])
    assert control(bench, "Model").value == model
    assert "W8A16" in control(view(bench, "YAML"), "YAML").value
    assert control(view(bench, "Model and data"), "Tokens per row").value == "32"
    assert "Words of my own" in bench.plan.data.example
    assert "Words of my own" in text(section(bench, "data"))


def test_without_a_model_there_is_nothing_to_run(new_bench, model):
    bench = new_bench()
    assert bench.plan is None
    assert "Name a model" in text(bench)
    assert control(bench, "Run").disabled
    with pytest.raises(wb.WorkbenchError, match="no model"):
        bench.run()
    with pytest.raises(wb.WorkbenchError, match="Nothing has been compressed"):
        bench.save("out")
    control(bench, "Model").value = model
    assert bench.plan and not control(bench, "Run").disabled


@pytest.mark.parametrize(
    ("label", "mistake", "message"),
    [
        ("Model", "./nowhere", "There is no folder nowhere"),
        ("Calibration data", "./nothing.txt", "nothing.txt"),
        ("Rows", "many", "Rows: 'many' is not a whole number"),
        ("Tokens per row", "-4", "“Tokens per row” (-4) must be a whole number"),
        ("YAML", "my_stage:\n  quant_modifiers:\n    GPTQModifer:\n      scheme: W4A16", "line 3: "),
    ],
)
def test_a_mistake_is_a_message_until_it_is_corrected(new_bench, model, label, mistake, message):
    bench = new_bench(model)
    field = control(view(bench, "YAML" if label == "YAML" else "Model and data"), label)
    correct, field.value = field.value, mistake
    with pytest.raises(wb.WorkbenchError):
        _ = bench.plan
    assert message in text(bench)
    assert "Traceback" not in text(bench) and "Correct the" in text(section(bench, "bar"))
    assert control(bench, "Run").disabled

    field.value = correct
    assert bench.plan
    assert 'role="alert"' not in markup(bench)
    assert not control(bench, "Run").disabled


def test_read_again_finds_a_model_that_has_since_appeared(new_bench, here):
    bench = new_bench("./later")
    with pytest.raises(wb.WorkbenchError):
        _ = bench.plan
    tiny_checkpoint(here / "later")
    control(view(bench, "Model and data"), "Read again").click()
    assert bench.plan


def test_data_that_cannot_reach_the_worker_is_refused_with_the_remedy(new_bench, model):
    with pytest.raises(wb.WorkbenchError, match="Write it to a file"):
        new_bench(model, dataset=["some text"])


def test_two_workbenches_are_independent(new_bench, model):
    first, second = new_bench(model), new_bench(model)
    control(second, "Preset").value = "fp8"
    assert (first.plan.recipe, second.plan.recipe) == (wb.Recipe.load("w4a16"), wb.Recipe.load("fp8"))


@pytest.mark.parametrize("place", ["name", "missing name", "data", "recipe"])
def test_what_the_user_brings_stays_text(new_bench, model, here, place):
    bench = new_bench(model)
    if place == "name":
        bench.model = tiny_checkpoint(here / HOSTILE)
        view(bench, "Copy as code")
    elif place == "missing name":
        bench.model = HOSTILE
    elif place == "data":
        (here / "page.txt").write_text(f"{HOSTILE} " * 400)
        bench.dataset = "page.txt"
        view(bench, "Model and data")
    else:
        control(view(bench, "YAML"), "YAML").value = f"my_stage:\n  quant_modifiers:\n    {HOSTILE}: {{}}"
    settle(bench)
    assert HOSTILE in text(bench)
    assert "<img" not in markup(bench)


def test_the_model_is_described_without_its_weights(new_bench, here):
    folder = tiny_checkpoint(here / "tied")
    parameters = AutoModelForCausalLM.from_pretrained(folder).num_parameters()
    bench = view(new_bench(folder), "Model and data")
    assert bench.plan and wb.inspect(folder).parameters == parameters
    shown = text(section(bench, "model"))
    assert f"Parameters {format_count(parameters)} in float32" in shown
    assert "Tied lm_head is model.embed_tokens Compression none" in shown
    assert f"mlp.down_proj {format_size(2 * 64 * 128 * 4)}" in shown
    assert re.search(r"RAM: [\d.]+ GB free of", shown)

    bench.model = wb.oneshot(folder, "w8a16", evaluate=False, on_event=[].append).folder
    settle(bench)
    assert "Compression 14 layers: int8" in text(section(bench, "model"))
    assert wb.inspect(bench.model).parameters == parameters


def test_a_run_that_needs_more_than_is_free_is_warned_of(new_bench, model, monkeypatch):
    monkeypatch.setattr(devices, "capacities", lambda: [devices.Capacity("cpu", "RAM", 10**8, 10**9)])
    bench = new_bench(model)
    short = format_size(bench.plan.peak_bytes - 10**8)
    assert "of 100.0 MB free" in text(bench) and f"needs about {short} more RAM than is free" in text(bench)


def test_the_further_data_settings_reach_the_plan_and_its_rows_show(new_bench, model, here):
    rows = [{"a": "no", "b": "Word " * (1 + number)} for number in range(30)]
    (here / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    bench = view(new_bench(model, dataset="rows.jsonl"), "Model and data")
    settle(bench)
    assert "Choose one with “Text column”" in text(bench) and "preprocessing_func" not in text(bench)
    assert control(bench, "Text column").options == ("Automatic", "a", "b", "Other…")
    control(bench, "Text column").value = "b"
    control(bench, "Shuffle").value = False
    assert len(set(bench.plan.data.lengths)) == 8
    assert "Word" in text(section(bench, "data")) and "Rows by length" in text(section(bench, "data"))
    bench.configure(concatenate_data=True)
    assert control(bench, "Join the rows").value and set(bench.plan.data.lengths) == {64}


def test_the_splits_are_offered_and_wait_unused_while_there_is_no_file(new_bench, model, here):
    (here / "data").mkdir()
    for split in ("train", "test"):
        (here / f"data/{split}.csv").write_text("id,words\n" + f"1,Words to {split} on\n" * 20)
    bench = view(new_bench(model, dataset="data", text_column="words"), "Model and data")
    settle(bench)
    assert control(bench, "Split").options == ("Automatic", "test", "train", "Other…")
    control(bench, "Split").value = "test"
    assert "to test on" in bench.plan.data.example
    control(bench, "Split").value = "Other…"
    control(bench, "Other split").value = "train[:3]"
    assert bench.plan.data.rows_used == 3

    control(bench, "Calibration data").value = ""
    assert "built-in" in bench.plan.data.source and not control(bench, "Run").disabled
    assert "text_column" not in bench.code()
    control(bench, "Calibration data").value = "data"
    assert bench.plan.data.rows_used == 3 and control(bench, "Text column").value == "words"


def test_every_presets_legend_is_in_plain_words(new_bench, model):
    for scheme in ("FP8", "FP8_DYNAMIC", "W8A8"):
        bench = new_bench(model, wb.QuantizationModifier(scheme=scheme))
        assert bench.plan and "Strategy" not in markup(bench)
    bench.recipe = "QuantizationModifier: {config_groups: {a: {weights: {num_bits: 8}}}}"
    assert bench.plan and "rtn, int8 tensor" in text(bench)


def test_an_edit_of_the_recipe_reads_neither_model_nor_data_again(new_bench, model):
    bench = new_bench(model)
    first = bench.plan
    bench.steps.set(0, scheme="W8A16")
    assert bench.plan is not first and bench.plan.skeleton is first.skeleton and bench.plan.samples is first.samples
