"""The plots and the magic, in a real JupyterLab."""

import json

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.ui.browser import (
    BAD_MAGIC,
    DOWN,
    LONG_MAGIC,
    MAGIC,
    SECOND_VIEW,
    SUMMARIES,
    WIDGET,
    enter,
    expect_layers,
    expect_more_memory,
    new_widget,
    output,
    press,
    reload,
    run_to_its_end,
)
from tests.ui.lab import run_cell

pytestmark = pytest.mark.slow

MAGIC_REPEATS = 14


def picture(scope):
    return scope.locator(".wb-plots svg[role=img]").evaluate_all("plots => plots.map(plot => plot.innerHTML)")


def test_the_plots_go_on_after_a_reload_and_every_view_has_the_same_picture(lab, lab_bench):
    press(lab_bench, "Run")
    expect_layers(lab_bench, 1)
    reload(lab)
    bench = output(lab, WIDGET).locator(".wb")
    expect_layers(bench, 1)
    expect_more_memory(bench)
    lab.gate.let_through(1)
    expect(bench.locator(".wb-doing")).to_contain_text("3 of 3")
    expect_layers(bench, 2)
    lab.gate.let_through(2)
    expect(bench.locator(".wb-doing")).to_contain_text("Run 1 Finished in")
    expect_layers(bench, 3)
    expect(bench.locator('[data-series="RAM forecast"]')).to_be_attached()
    drawn = picture(bench)

    run_cell(lab.page, SECOND_VIEW)
    expect_layers(second := output(lab, SECOND_VIEW), 3)
    assert picture(second) == drawn
    press(bench := new_widget(lab), "Runs")
    expect_layers(bench, 3)
    assert picture(bench) == drawn

    lab.gate.forget()
    press(bench, "Run")
    expect(bench.locator(".wb-doing")).to_contain_text("Run 2 Compressing 2 of 3")
    expect_layers(bench, 1)


def test_a_plot_hides_a_kind_zooms_and_names_a_point(lab, lab_bench):
    lab.gate.let_through()
    run_to_its_end(lab_bench, "Run 1")
    plot = lab_bench.locator('[data-plot="error"]')
    press(lab_bench.locator(".wb-kinds"), "q_proj")
    expect(plot.locator("[data-series]")).to_have_count(6)

    point = plot.locator('[data-series="up_proj"]').bounding_box()
    lab.page.mouse.move(point["x"] + 3, point["y"] + point["height"] / 2)
    expect(plot.locator("output")).to_contain_text("model.layers.0.")
    before, box = picture(lab_bench), plot.locator("svg[role=img]").bounding_box()
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + box["width"] - 20, box["y"] + box["height"] - 20, steps=3)
    lab.page.mouse.up()
    assert picture(lab_bench) != before
    lab.page.mouse.dblclick(box["x"] + 5, box["y"] + 5)
    assert picture(lab_bench) == before


def test_a_distillation_step_is_added_and_its_loss_and_kl_are_plotted(lab, lab_bench):
    lab.gate.let_through()
    lab_bench.get_by_label("Add a step").select_option(label="LogitDistillation (training)")
    enter(lab_bench, "max_steps", "12")
    expect(lab_bench.locator(".wb-plan")).to_contain_text("1. gptq, in one shot. 2. distill-logits, 12 steps")
    press(lab_bench, "Run")
    expect(lab_bench.locator(".wb-result")).to_contain_text("KL after training")
    expect(lab_bench.locator('[data-series="Training loss"]')).to_have_attribute("data-count", "12")
    expect(lab_bench.locator('[data-series="Held-out KL from the teacher"]')).to_have_attribute("data-count", "3")
    press(lab_bench, "Recipe", "Copy as code")
    expect(lab_bench.locator('[data-form="python"]')).to_contain_text("wb.train(")


def test_the_magic_plots_binds_stops_and_names_a_bad_line(lab, lab_bench):
    lab.gate.let_through()
    run_cell(lab.page, BAD_MAGIC)
    expect(output(lab, BAD_MAGIC)).to_contain_text("4 | sheme: W4A16")
    run_cell(lab.page, LONG_MAGIC)
    expect(output(lab, LONG_MAGIC)).to_contain_text("preparing the data")
    lab.page.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(output(lab, LONG_MAGIC)).to_contain_text("Stopped.")
    for _ in range(MAGIC_REPEATS):
        output(lab, MAGIC).locator(".wb").evaluate_all("views => views.forEach(x => x.classList.add('old'))")
        run_cell(lab.page, MAGIC)
        expect(view := output(lab, MAGIC).locator(".wb:not(.old)")).to_contain_text("Finished in")
        expect_layers(view, 3)
    run_cell(lab.page, SUMMARIES)
    expect(output(lab, SUMMARIES)).to_contain_text(wb.Result(lab.root / "magic").quality.figures()[0].with_interval)
    expect(lab.page.locator(".jp-Notebook")).not_to_contain_text("Traceback")
    assert not list(lab.root.glob("*never*"))


def test_where_plots_cannot_draw_progress_and_the_result_still_show(lab, lab_bench):
    (config := lab.home / "config" / "labconfig").mkdir(parents=True)
    (config / "page_config.json").write_text(json.dumps({"disabledExtensions": {"anywidget": True}}))
    lab.gate.let_through()
    try:
        lab.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
        reload(lab)
        bench = new_widget(lab)
        run_to_its_end(bench, "Run 1")
        expect(bench.locator(".wb-result")).to_contain_text("KL divergence")
        expect(bench.locator(".wb-plots")).to_have_count(0)
        press(bench, "Recipe")
        enter(bench, "Selected layers", DOWN)
        expect(bench.locator(".wb-plan .wb-portrait")).to_contain_text(DOWN)

        run_to_its_end(bench, "Run 2")
        bench.get_by_label("Selected run").select_option(label="Run 1")
        expect(bench.get_by_label("Name")).to_have_value("Run 1")
    finally:
        (config / "page_config.json").unlink()
        reload(lab)
