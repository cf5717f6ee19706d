"""Editing a recipe, in a real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.ui.browser import DOWN, SLIDER_HANDLE, enter, press, yaml_of
from workbench.recipe.sources import presets

pytestmark = pytest.mark.slow


def select(bench, name):
    bench.locator(f'[data-select="{name}"]').click()
    expect(bench.get_by_label("Selected layers")).to_have_value(name)


def expect_treatment(bench, layer, pattern):
    expect(bench.locator(f'[data-select="{layer}"]')).to_have_attribute("title", re.compile(f"^{layer}: {pattern}$"))


def test_a_recipe_is_built_and_reordered(lab_bench):
    steps, legend = lab_bench.locator(".wb-step"), lab_bench.locator(".wb-legend")
    for count, label in enumerate(["WandaPruning (pruning)", "SmoothQuant (smoothing)"], start=2):
        lab_bench.get_by_label("Add a step").select_option(label=label)
        expect(steps).to_have_count(count)
    expect(legend).to_contain_text("smoothquant+wanda+gptq, 50% zeros")
    press(steps.nth(1), "Up")
    expect(legend).to_contain_text("wanda+smoothquant+gptq, 50% zeros")
    press(steps.first, "Settings")
    steps.first.get_by_label("mask_structure").select_option("2:4")
    press(steps.last, "Settings")
    steps.last.get_by_label("scheme").select_option("W8A8")
    lab_bench.get_by_label("2. SmoothQuant").uncheck()
    expect(legend).to_contain_text("wanda+gptq, 2:4, int8 channel")
    press(steps.first, "Remove")
    expect(legend).not_to_contain_text("wanda")
    expect(lab_bench.get_by_label("1. SmoothQuant")).not_to_be_checked()


def test_the_yaml_and_the_forms_follow_each_other_and_the_code_is_copied(lab, lab_bench):
    yaml_of(lab_bench).fill("a_stage:\n  b_modifiers:\n    # Mine.\n    SparseGPTModifier:\n      sparsity: 0.3")
    expect(lab_bench.locator(".wb-legend")).to_contain_text("sparsegpt, 30% zeros")
    press(lab_bench, "Steps")
    field = lab_bench.get_by_label("sparsity", exact=True)
    expect(field).to_have_value("0.3")
    field.fill("0.6")
    field.press("Enter")
    expect(yaml_of(lab_bench)).to_have_value(re.compile(r"# Mine\.\s+SparseGPTModifier:\s+sparsity: 0\.6"))

    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(lab_bench, "Copy as code")
    press(lab_bench.locator('[data-form="magic"]'), "Copy")
    expect(lab_bench.locator('[data-form="magic"]')).to_contain_text("Copied")
    assert re.fullmatch(
        r"%%compress .* --samples 4 .*sparsity: 0\.6", lab.page.evaluate("navigator.clipboard.readText()"), re.DOTALL
    )


def test_a_layer_is_overridden_and_a_block_excluded_by_clicking(lab_bench):
    for pattern in (DOWN, "model.layers.2"):
        select(lab_bench, pattern)
        if pattern == DOWN:
            lab_bench.get_by_label("Give a scheme").select_option("W8A16")
            expect(lab_bench.locator(f'[data-select="{DOWN}"]')).to_have_attribute("title", f"{DOWN}: gptq, int8 g128")
    press(lab_bench, "Exclude")
    expect(lab_bench.locator(".wb-plan")).to_contain_text("14 of 23")
    first, second = wb.Recipe.load(yaml_of(lab_bench).input_value()).modifiers
    assert (first.ignore, second.targets, second.scheme) == (("lm_head", DOWN, "model.layers.2"), (DOWN,), "W8A16")


def test_exceptions_on_a_pruning_recipe_hold_and_are_taken_back(lab_bench):
    lab_bench.get_by_label("Preset").select_option(index=list(presets()).index("sparse-2of4-w4a16"))
    expect_treatment(lab_bench, DOWN, usual := "sparsegpt+.*, 2:4, int4.*")
    select(lab_bench, "model.layers.1")
    press(lab_bench, "Exclude")
    expect_treatment(lab_bench, DOWN, "left alone")
    lab_bench.get_by_label("Add a step").select_option(label="MagnitudePruning (pruning)")
    expect(lab_bench.locator(".wb-legend")).to_contain_text("magnitude")
    expect_treatment(lab_bench, DOWN, "left alone")
    press(lab_bench, "Undo")

    select(lab_bench, DOWN)
    lab_bench.get_by_label("Give a scheme").select_option("W8A16")
    expect_treatment(lab_bench, DOWN, "gptq, int8 g128")
    select(lab_bench, "model.layers.1")
    press(lab_bench, "Reset")
    expect_treatment(lab_bench, DOWN, usual)
    expect(lab_bench.get_by_label("Preset")).to_have_value(re.compile("SPARSE-2OF4-W4A16"))

    lab_bench.get_by_label("Give a scheme").select_option("W8A16")
    expect_treatment(lab_bench, DOWN, ".*2:4, int8.*")
    press(lab_bench.locator(".wb-step").last, "Remove")
    expect_treatment(lab_bench, DOWN, usual)


def test_pasted_yaml_is_undone_and_redone_and_its_error_is_marked_on_its_line(lab, lab_bench):
    yaml = yaml_of(lab_bench)
    before, pasted = yaml.input_value(), "# Long.\n" * 30 + "GPTQModifier:\n  sheme: W4A16"
    yaml.click()
    lab.page.keyboard.press("Control+a")
    lab.page.keyboard.insert_text(pasted)
    expect(mark := lab_bench.locator(".wb-gutter mark")).to_have_attribute("data-line", "32")
    lines = (mark.bounding_box()["y"] - yaml.bounding_box()["y"]) / mark.bounding_box()["height"]
    assert int(lines) == 31 and yaml.evaluate("x => x.scrollHeight <= x.clientHeight && !x.scrollTop")
    press(lab_bench, "Undo")
    expect(yaml).to_have_value(before)
    press(lab_bench, "Redo")
    expect(yaml).to_have_value(pasted)
    yaml.press("Control+z")
    expect(yaml).to_have_value(before)


def test_keys_stay_in_their_controls(lab, lab_bench):
    cells = lab.page.locator(".jp-CodeCell").count()
    expect(lab_bench.locator(".wb-script")).to_be_attached()
    lab_bench.get_by_label("Add a step").press("m")
    expect(lab_bench.get_by_label("1. MagnitudePruning")).to_be_checked()
    for key in "ddbxm":
        lab_bench.get_by_role("button", name="Steps").press(key)
        lab_bench.get_by_label("2. GPTQ").press(key)
    yaml_of(lab_bench).press("Shift+Enter")
    press(lab_bench, "Steps")
    expect(lab_bench.locator(".wb-step:visible")).to_have_count(2)
    assert lab.page.locator(".jp-CodeCell").count() == cells


def test_the_size_slider_is_dragged_and_its_fit_becomes_the_recipe(lab, lab_bench):
    lab_bench.get_by_label("Add a step").select_option(label="WandaPruning (pruning)")
    expect(lab_bench.locator(".wb-legend")).to_contain_text("wanda")
    press(lab_bench, "Fit a size")
    press(lab_bench, "Weigh the layers")
    expect(lab_bench.locator(".wb-trial")).to_be_visible()
    lab_bench.get_by_label("Loaded by").select_option(label="Workbench")
    legend, size = lab_bench.locator(".wb-trial .wb-legend"), lab_bench.locator(".wb-plan .wb-tile b").first
    expect(legend).to_contain_text("int5")
    handle, track = lab_bench.locator(SLIDER_HANDLE), lab_bench.locator(".wb-slider .slider").bounding_box()
    handle.hover()
    lab.page.mouse.down()
    lab.page.mouse.move(track["x"] - 20, track["y"], steps=4)
    expect(legend).not_to_contain_text(re.compile("int[3-8]"))
    smallest = size.text_content()
    lab.page.mouse.move(track["x"] + track["width"] + 20, track["y"], steps=4)
    expect(legend).to_contain_text("int8")
    expect(legend).not_to_contain_text(re.compile("int[2-6]"))
    lab.page.mouse.up()
    expect(size).not_to_have_text(smallest)

    enter(lab_bench, "Budget", "8.6 bits")
    select(lab_bench, "model.layers.1")
    expect(lab_bench.locator(".wb-layers > .wb-html:visible").last).to_contain_text(re.compile("weights: gptq, int8"))
    press(lab_bench, "Use this recipe")
    expect(lab_bench.get_by_role("alertdialog")).to_contain_text("drops its WandaPruning step")
    press(lab_bench, "Cancel", "Exclude", "Replace the recipe")
    expect_treatment(lab_bench, DOWN, "left alone")
    expect_treatment(lab_bench, "model.layers.0.mlp.down_proj", "gptq, int8.*")
    expect(lab_bench.locator(".wb-trial")).to_have_count(0)
    expect(yaml_of(lab_bench)).to_have_value(re.compile("num_bits: 8"))


def test_choosing_where_it_runs_leaves_that_runtimes_presets(lab_bench):
    lab_bench.get_by_label("Loaded by").select_option(label="llama.cpp, Ollama")
    expect(lab_bench.locator(".wb-legend")).to_contain_text("Q5_0")
    expect(lab_bench.get_by_label("Preset")).to_contain_text("IQ4_XS")
    expect(lab_bench.get_by_label("Preset")).not_to_contain_text("W4A16")
