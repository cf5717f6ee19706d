"""Building a recipe with the steps' forms, the layer map, files and copied code."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ipywidgets as widgets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

import workbench as wb
from tests.tiny import tiny_checkpoint
from tests.ui.screen import cards, control, markup, section, settle, text, view, visible
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft
from workbench.ui.overrides import Overrides

DOWN, EVERY_DOWN, BLOCK = "model.layers.1.mlp.down_proj", r"re:.*\.down_proj$", "model.layers.1"


def kinds(bench):
    return [type(step).__name__.removesuffix("Modifier") for step in bench.recipe.modifiers]


def beside(bench, card, name):
    """The text under one field."""
    settle(bench)
    settings = (x for x in visible(cards(bench)[card]) if "wb-setting" in x._dom_classes and x.schema.name == name)
    return text(next(settings))


def treatments(plan):
    return {name: layer.description for name, layer in plan.steps.layers.items()}


def test_steps_are_added_where_they_run_then_moved_switched_and_removed(new_bench, model):
    bench = new_bench(model)
    for kind in ("WandaPruningModifier", "SmoothQuantModifier"):
        control(bench, "Add a step").value = kind
    assert kinds(bench) == ["SmoothQuant", "WandaPruning", "GPTQ"]
    control(cards(bench)[0], "Down").click()
    assert set(bench.plan.layers["method"]) == {"", "wanda+smoothquant+gptq"}
    control(cards(bench)[0], "sparsity").value = "0.25"
    control(bench, "1. WandaPruning").value = False
    assert kinds(bench) == ["SmoothQuant", "GPTQ"] and len(cards(bench)) == 3
    control(bench, "1. WandaPruning").value = True
    assert bench.plan.layers["sparsity"].max() == 0.25
    control(cards(bench)[2], "Remove").click()
    assert kinds(bench) == ["WandaPruning", "SmoothQuant"]
    control(bench, "Undo").click()
    assert kinds(bench)[-1] == "GPTQ"


def test_of_several_steps_only_a_new_one_has_its_form_open_and_the_rest_say_what_they_do(new_bench, model):
    bench = new_bench(model)
    bench.steps.set(0, ignore=["lm_head", "mlp.dwn"])
    bench.steps.add("WandaPruningModifier")
    assert bench.plan
    labels = [getattr(part, "description", None) for part in visible(section(bench, "recipe"))]
    assert "sparsity" in labels and "scheme" not in labels
    assert "scheme: W4A16" in text(bench) and "'mlp.dwn' under ignore matches nothing" in text(bench)


def test_every_kind_of_field_reaches_the_recipe_and_follows_it(new_bench, model):
    bench = new_bench(model)
    (card,) = cards(bench)
    control(card, "All settings").value = True
    control(card, "scheme").label = "Other…"
    control(card, "Other scheme").value = "{W8A16: [Linear]}"
    control(card, "ignore").value = "lm_head, re:.*[qk]_proj"
    control(card, "actorder").label = "null"
    control(card, "kv_cache_scheme").value = "num_bits: 8\ntype: float"
    control(card, "targets").value = ""
    assert bench.recipe.modifiers[0].written() == {
        "scheme": {"W8A16": ["Linear"]},
        "ignore": ["lm_head", "re:.*[qk]_proj"],
        "actorder": None,
        "kv_cache_scheme": {"num_bits": 8, "type": "float"},
    }
    bench.recipe = wb.GPTQModifier(scheme="FP8", dampening_frac=0.2)
    assert [control(card, name).value for name in ("scheme", "dampening_frac", "ignore")] == ["FP8", "0.2", ""]
    assert control(card, "actorder").label == "Default: weight"


def test_a_new_modifier_needs_no_code_in_the_widget(new_bench, monkeypatch):
    class NovelModifier(wb.SmoothQuantModifier):
        """Does something new."""

        turns: int = Field(default=1, examples=[2])
        """How often it goes round."""

    monkeypatch.setitem(MODIFIERS, "NovelModifier", NovelModifier)
    bench = new_bench()
    control(bench, "Add a step").label = "Novel (smoothing)"
    control(cards(bench)[0], "turns").value = "3"
    assert "Does something new." in text(cards(bench)[0]) and "How often it goes round." in text(cards(bench)[0])
    assert bench.steps[0].settings == {"turns": 3}


def test_an_exception_is_rounded_by_a_new_quantization_method_too(new_bench, model, monkeypatch):
    class NovelModifier(wb.GPTQModifier):
        """Rounds in a new way."""

    monkeypatch.setitem(MODIFIERS, "NovelModifier", NovelModifier)
    bench = new_bench(model, "NovelModifier:\n  scheme: W4A16\n  dampening_frac: 0.2")
    bench.override(DOWN, "W8A16")
    assert bench.steps[1].kind == "NovelModifier"
    assert bench.steps[1].settings == {"scheme": "W8A16", "targets": [DOWN], "dampening_frac": 0.2}


def test_warnings_and_errors_stand_beside_their_fields(new_bench, model):
    bench = new_bench(model, "w8a8")
    bench.steps.switch(0, False)
    control(cards(bench)[1], "ignore").value = "lm_head, mlp.dwn"
    assert "'mlp.dwn' under ignore matches nothing" in beside(bench, 1, "ignore")
    bench.steps.switch(0, True)
    control(cards(bench)[0], "smoothing_strength").value = "7"
    assert "smoothing_strength" in beside(bench, 0, "smoothing_strength")
    assert 'role="alert"' in markup(cards(bench)[0]) and "matches nothing" not in text(bench)
    assert control(cards(bench)[0], "smoothing_strength").value == "7" and control(bench, "Run").disabled


def test_yaml_that_is_half_typed_is_left_as_it_is(new_bench, model):
    bench = new_bench(model)
    control(view(bench, "YAML"), "YAML").value = half = "my_stage:\n  my_modifiers: ["
    assert not cards(view(bench, "Steps"))
    with pytest.raises(wb.WorkbenchError):
        bench.steps.add("GPTQModifier")
    assert repr(bench.steps) == half


def test_a_file_keeps_comments_and_steps_that_are_off_and_is_replaced_only_on_request(new_bench, model, here):
    first = new_bench(model, "w8a8")
    first.steps.switch(0, False)
    control(view(first, "File"), "Save recipe").click()
    first.steps.remove(0)
    control(first, "Save recipe").click()
    assert "recipe.yaml exists" in text(first)

    second = view(new_bench(model), "File")
    control(second, "Load recipe").click()
    second.steps.switch(0, True)
    assert second.recipe == wb.Recipe.load("w8a8") and "# Higher moves more" in repr(second.steps)
    control(second, "Recipe file").value = "recipes.yaml"
    control(second, "Load recipe").click()
    assert "Did you mean 'recipe.yaml'" in text(second) and second.recipe == wb.Recipe.load("w8a8")


def test_the_map_follows_an_override_and_a_reset(new_bench, model):
    bench = new_bench(model)
    before = treatments(bench.plan)
    control(bench, "Selected layers").value = DOWN
    control(bench, "Give a scheme").value = "W8A16"
    assert treatments(bench.plan) == {**before, DOWN: "gptq, int8 g128"}
    assert f'title="{DOWN}: gptq, int8 g128"' in markup(section(bench, "plan"))
    control(bench, "Reset").click()
    assert control(bench, "Preset").value == "w4a16"
    control(bench, "Selected layers").value = "model.layers.1.mlp.dawn_proj"
    assert f"Did you mean '{DOWN}'" in text(bench) and control(bench, "Exclude").disabled


@pytest.mark.parametrize("how", ["on the map", "by hand"])
def test_a_scheme_leaves_a_spared_layer_unpruned(new_bench, model, how):
    bench = new_bench(model, "sparse-2of4-w4a16")
    if how == "by hand":
        bench.steps.set(0, ignore=["lm_head", EVERY_DOWN])
    else:
        bench.exclude(BLOCK)
    before = repr(bench.steps), treatments(bench.plan)
    bench.override(EVERY_DOWN, "W8A16")
    assert treatments(bench.plan)[DOWN] == "gptq, int8 g128"
    bench.steps.remove(-1)
    assert (repr(bench.steps), treatments(bench.plan)) == before


@pytest.mark.parametrize(
    "recipe",
    [
        "w4a16",
        wb.GPTQModifier(scheme="W4A16"),
        wb.WandaPruningModifier(sparsity=0.5, targets=[EVERY_DOWN]) + wb.GPTQModifier(scheme="W4A16"),
        wb.WandaPruningModifier(sparsity=0.5, ignore=[DOWN]) + wb.GPTQModifier(scheme="W4A16"),
        "a_stage: {a_modifiers: {WandaPruningModifier: {sparsity: 0.5, targets: ['re:.*down_proj']}}}\n"
        "b_stage: {b_modifiers: {GPTQModifier: {scheme: W4A16}}}",
    ],
    ids=range(5),
)
def test_reset_puts_back_what_exclude_changed(new_bench, model, recipe):
    bench = new_bench(model, recipe)
    before = bench.recipe
    bench.exclude(EVERY_DOWN)
    assert treatments(bench.plan)[DOWN] == "left alone"
    bench.reset(EVERY_DOWN)
    assert bench.recipe == before and "layer map" not in repr(bench.steps)


def test_exceptions_hold_for_steps_that_come_later_and_survive_a_file(new_bench, model, here):
    first = new_bench(model)
    first.exclude("model.layers.0")
    first.override(DOWN, "W8A16")
    bench = new_bench(model, first.steps.save("mine.yaml"))
    assert bench.plan
    bench.steps.add("WandaPruningModifier", sparsity=0.5)
    assert treatments(bench.plan)["model.layers.0.mlp.up_proj"] == "left alone"
    assert treatments(bench.plan)[DOWN] == "wanda+gptq, 50% zeros, int8 g128"
    bench.steps.switch(-1, False)
    assert treatments(bench.plan)[DOWN] == treatments(bench.plan)["model.layers.1.mlp.up_proj"]
    bench.steps.switch(-1, True)
    bench.steps.set(-1, targets=["model.layers.2"])
    assert "int4" in treatments(bench.plan)[DOWN] and "int8" in treatments(bench.plan)["model.layers.2.mlp.up_proj"]

    bench.steps.unset(0, "ignore")
    bench.steps.set(1, dampening_frac=0.1)
    assert treatments(bench.plan)["model.layers.0.mlp.up_proj"] == "wanda, 50% zeros", "the user's own edit holds"


@pytest.mark.parametrize(("change", "treatment"), [("exclude", "left alone"), ("W8A16", "gptq, int8 g64")])
def test_a_new_exception_holds_where_the_user_had_deleted_an_old_one(new_bench, model, change, treatment):
    bench = new_bench(model)
    bench.exclude(BLOCK)
    bench.steps.set(0, ignore=["lm_head"])
    assert "int4" in treatments(bench.plan)[DOWN]
    bench.exclude(BLOCK) if change == "exclude" else bench.override(BLOCK, change)
    assert treatments(bench.plan)[DOWN] == treatment


def test_an_exception_is_rounded_before_the_training_that_follows_the_rounding(new_bench, model):
    bench = new_bench(model)
    bench.steps.add("LogitDistillationModifier")
    bench.override(EVERY_DOWN, "W8A16")
    assert [stage.trains for stage in bench.plan.stages] == [False, True]


@pytest.mark.parametrize(
    "settings",
    [
        {"scheme": "W4A16"},
        {"scheme": {"W4A16": ["Linear"]}, "ignore": ["lm_head"]},
        {"config_groups": {"all": {"weights": {"num_bits": 4, "strategy": "channel"}}}},
        {"scheme": "W4A16", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    ],
    ids=str,
)
def test_every_layer_can_be_given_another_scheme_and_the_cache_keeps_its_own(new_bench, model, settings):
    bench = new_bench(model, wb.GPTQModifier(**settings))
    before = bench.recipe
    bench.override("re:.*_proj", "W8A16")
    assert "int8" in treatments(bench.plan)[DOWN] and treatments(bench.plan)["lm_head"] == "left alone"
    assert bool(bench.plan.steps.cache) == ("kv_cache_scheme" in settings)
    bench.reset("re:.*_proj")
    assert bench.recipe == before


def test_reset_lets_a_step_reach_what_the_user_had_it_ignore(new_bench, model):
    bench = new_bench(model)
    bench.reset("lm_head")
    assert "int4" in treatments(bench.plan)["lm_head"]


def test_undo_and_redo_cover_typing_pasting_and_the_controls(new_bench, model):
    bench = view(new_bench(model), "YAML")
    yaml, texts = control(bench, "YAML"), [repr(bench.steps)]
    for letter in "\n# Mine":
        yaml.value += letter
    texts.append(yaml.value)
    yaml.value = "FP8 is pasted: ["
    texts.append(yaml.value)
    control(bench, "Preset").value = "w8a16"
    texts.append(yaml.value)
    for earlier in reversed(texts[:-1]):
        control(bench, "Undo").click()
        assert yaml.value == earlier
    assert control(bench, "Undo").disabled
    for later in texts[1:]:
        bench.steps.redo()
        assert yaml.value == later
    assert control(bench, "Redo").disabled


def test_the_yaml_has_line_numbers_and_a_mark_on_its_error(new_bench, model):
    bench = view(new_bench(model, "a_stage:\n  a_modifiers:\n    GPTQModifier:\n      sheme: W4A16"), "YAML")
    settle(bench)
    assert ">1\n2\n3\n4</pre>" in markup(bench) and 'data-line="4"' in markup(bench)
    bench.recipe = "w4a16"
    assert bench.plan and "data-line" not in markup(bench)


@pytest.mark.parametrize(
    ("name", "content"),
    [("rows.csv", "text,label\nOne,1\n"), ("config.json", '{"model_type": "llama"}'), ("empty.yaml", "")],
)
def test_a_file_that_is_no_recipe_is_refused_and_the_recipe_stays(new_bench, here, name, content):
    (here / name).write_text(content)
    bench = view(new_bench(), "File")
    control(bench, "Recipe file").value = name
    control(bench, "Load recipe").click()
    assert f"{name} is not a recipe" in text(bench) and control(bench, "Preset").value == "w4a16"


def test_experts_share_a_cell_that_selects_them_all(new_bench, here):
    bench = new_bench(tiny_checkpoint(here / "moe", "mixtral"), "w8a16")
    assert bench.plan
    pattern = next(
        x.split('"')[0] for x in markup(bench).split('data-select="') if x.startswith(r"re:model\.layers\.1")
    )
    bench.exclude(pattern)
    assert len(bench.selected) == 4 and {treatments(bench.plan)[name] for name in bench.selected} == {"left alone"}


def test_an_exception_passes_a_rotation_by_and_keeps_the_tuner(new_bench, model):
    bench = new_bench(model, wb.SpinQuantModifier() + wb.AutoRoundModifier(scheme="W4A16", ignore=["lm_head"]))
    assert bench.plan
    bench.selected = DOWN
    control(bench, "Give a scheme").value = "W8A16"
    assert treatments(bench.plan)[DOWN] == "spinquant+autoround, int8 g128"
    bench.exclude(DOWN)
    assert treatments(bench.plan)[DOWN] == "spinquant"


RECIPES = [
    "w4a16",
    "w8a8",
    "w4a16-awq",
    "sparse-2of4-w4a16",
    "sparse-50",
    [wb.GPTQModifier(scheme="W4A16")],
    [wb.QuantizationModifier(scheme="W4A16", ignore=["lm_head"]), wb.GPTQModifier()],
    [wb.QuantizationModifier(config_groups={"all": {"weights": {"num_bits": 4, "strategy": "channel"}}})],
]


@pytest.fixture(scope="module")
def info(model):
    return wb.inspect(model)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([DOWN, EVERY_DOWN, BLOCK]), st.sampled_from(["exclude", "reset", "W8A16", "FP8_DYNAMIC"])
        ),
        min_size=1,
        max_size=4,
    )
)
def test_any_sequence_of_overrides_changes_the_selected_layers_and_no_others(info, recipe, changes):
    def planned(draft):
        return treatments(wb.plan(info, draft.text(), read_data=False))

    start = draft = Draft.read(wb.Recipe.load(recipe).to_yaml())
    usual = now = planned(draft)
    for pattern, change in changes:
        overrides = Overrides(draft, info.layers, pattern)
        draft = Draft.read((getattr(overrides, change)() if change.islower() else overrides.give(change)).text())
        before, now = now, planned(draft)
        for layer in info.layers:
            treatment = now[layer.name]
            if not layer.address.match(pattern):
                assert treatment.replace(" g64", " g128") == before[layer.name].replace(" g64", " g128")
            elif change == "reset":
                assert treatment == usual[layer.name]
            else:
                assert {"exclude": "left alone", "W8A16": "int8 g", "FP8_DYNAMIC": "fp8 channel"}[change] in treatment
                assert change == "exclude" or ("sparsegpt" in treatment) == ("sparsegpt" in before[layer.name])
    assert Overrides(draft, info.layers, "re:.*layers.*").reset().text() == start.text()


@pytest.mark.slow
def test_the_copied_code_writes_the_same_files_in_all_three_forms(new_bench, model, shell, here):
    bench = new_bench(model, evaluate=False, shuffle_calibration_samples=True)
    bench.override(EVERY_DOWN, "W8A16")
    assert all(" ".join(bench.code(form).split()) in text(view(bench, "Copy as code")) for form in ("python", "shell"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    written = []
    for form in ("python", "magic", "shell"):
        if form == "shell":
            subprocess.run(["sh", "-c", bench.code(form)], check=True, env=os.environ | {"PATH": path})
        else:
            shell.run_cell(bench.code(form)).raise_error()
        result = wb.Result((here / "tiny-compressed").rename(here / form))
        assert (result.recipe, result.quality) == (bench.recipe, None)
        assert result.data == replace(bench.plan.data, example="")
        written.append((result.folder / "model.safetensors").read_bytes())
    assert len(set(written)) == 1


def test_copied_code_names_what_no_flag_can_say_and_holds_no_token(new_bench):
    bench = new_bench(raw_kwargs={"token": "secret"})
    assert all("secret" not in bench.code(form) and "raw_kwargs" in bench.code(form) for form in ("python", "shell"))


def test_closing_leaves_no_widget_behind(new_bench, model, monkeypatch):
    made = []
    monkeypatch.setattr(widgets.Widget, "_widget_construction_callback", made.append)
    bench = new_bench(model)
    for is_open in (True, False):
        control(cards(bench)[0], "All settings").value = is_open
    assert bench.plan
    view(bench, "YAML", "Fit a size", "Model and data", "Runs", "Compare", "Open a checkpoint")
    bench.close()
    assert bench in made and not [widget for widget in made if widget.comm is not None]
