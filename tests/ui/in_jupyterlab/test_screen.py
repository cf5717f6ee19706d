"""The screen as a whole, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.ui.browser import enter, press, run_to_its_end
from workbench.recipe.sources import presets

pytestmark = pytest.mark.slow

TABS = ("Model and data", "Runs", "Compare", "Serving", "Open a checkpoint", "Recipe")


def expect_in_view(bench, *selectors):
    for selector in selectors:
        expect(bench.locator(selector).last).to_be_in_viewport(ratio=0.99)


def test_the_main_loop_is_on_one_screen_of_1280_by_720(lab, lab_bench):
    lab.gate.let_through()
    assert lab.page.viewport_size == {"width": 1280, "height": 720}
    lab.page.locator(".jp-CodeCell").first.evaluate("cell => cell.scrollIntoView()")
    expect_in_view(lab_bench, ".wb-bar", ".wb-step", ".wb-map", ".wb-layers > .wb-small", ".wb-plan .wb-tiles")
    lab_bench.get_by_label("Preset").select_option(index=list(presets()).index("sparse-2of4-w4a16"))
    expect(lab_bench.locator(".wb-legend")).to_contain_text("2:4")
    expect_in_view(lab_bench, ".wb-step", ".wb-map", ".wb-layers > .wb-small")
    run_to_its_end(lab_bench, "Run 1")
    expect_in_view(lab_bench, ".wb-bar", ".wb-result .wb-tiles", ".wb-plots")
    for tab in TABS:
        press(lab_bench, tab)
        expect_in_view(lab_bench, ".wb-bar", ".wb-page")


def test_nothing_is_cut_off_in_a_narrow_notebook_or_of_a_long_id(lab, lab_bench):
    enter(lab_bench, "Model", "./mistralai/Mistral-Small-3.2-24B-Instruct-2506-and-then-some")
    expect(lab_bench.locator(".wb-forecast")).to_have_text("Correct the model to run")
    assert lab_bench.get_by_label("Model", exact=True).evaluate("x => x.scrollWidth <= x.clientWidth")
    lab.page.set_viewport_size({"width": 900, "height": 720})
    try:
        for tab in TABS:
            press(lab_bench, tab)
            lab.page.wait_for_function(
                "[...document.querySelectorAll('.wb')].every(x => x.scrollWidth <= x.clientWidth)"
            )
    finally:
        lab.page.set_viewport_size({"width": 1280, "height": 720})


def test_the_widget_takes_the_paper_of_colabs_dark_theme(lab_bench):
    expect(lab_bench).to_have_css("background-color", "rgb(255, 255, 255)")
    lab_bench.evaluate("widget => widget.parentElement.style.setProperty('--colab-primary-surface-color', '#383838')")
    expect(lab_bench).to_have_css("background-color", "rgb(56, 56, 56)")
