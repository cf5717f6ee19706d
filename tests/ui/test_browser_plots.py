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
    SUMMARIES,
    WIDGET,
    output,
    press,
)
from tests.ui.lab import open_notebook, run_cell

pytestmark = pytest.mark.slow


def test_a_distillation_step_is_added_and_its_loss_and_kl_are_plotted(lab, lab_bench):
    lab.gate.let_through()
    lab_bench.get_by_label("Add a step").select_option(label="LogitDistillation (training)")
    lab_bench.get_by_label("max_steps").fill("12")
    lab_bench.get_by_label("max_steps").press("Enter")
    expect(lab_bench.locator(".wb-plan")).to_contain_text("1. gptq, in one shot. 2. distill-logits, 12 steps")
    press(lab_bench, "Run")
    expect(lab_bench.locator(".wb-result")).to_contain_text("KL after training")
    expect(lab_bench.locator(".subplot.x4y4 .js-line")).to_have_count(1)
    expect(lab_bench.locator(".subplot.x5y5 .point")).to_have_count(3)
    press(lab_bench, "Copy as code")
    expect(lab_bench.locator('[data-form="python"]')).to_contain_text("wb.train(")


def test_the_magic_plots_binds_stops_and_names_a_bad_line(lab, lab_bench):
    lab.gate.let_through()
    run_cell(lab.page, BAD_MAGIC)
    expect(output(lab, BAD_MAGIC)).to_contain_text("4 | sheme: W4A16")
    run_cell(lab.page, LONG_MAGIC)
    expect(output(lab, LONG_MAGIC)).to_contain_text("preparing the data")
    lab.page.evaluate("jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(output(lab, LONG_MAGIC)).to_contain_text("Stopped.")
    run_cell(lab.page, MAGIC)
    expect(output(lab, MAGIC).locator(".subplot.x2y2 .point")).to_have_count(21)
    run_cell(lab.page, SUMMARIES)
    expect(output(lab, SUMMARIES)).to_contain_text(f"{wb.Result(lab.root / 'magic').quality.kl:.4f}")
    expect(lab.page.locator(".jp-Notebook")).not_to_contain_text("Traceback")
    assert not list(lab.root.glob("*never*"))


def test_where_plots_cannot_draw_progress_and_the_result_still_show(lab):
    (config := lab.home / "config" / "labconfig").mkdir(parents=True)
    (config / "page_config.json").write_text(json.dumps({"disabledExtensions": {"anywidget": True}}))
    lab.gate.let_through()
    lab.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    lab.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    open_notebook(lab.page, lab.address("tests.ipynb"))
    run_cell(lab.page, WIDGET)
    lab_bench = output(lab, WIDGET).locator(".wb")
    expect(lab_bench.locator(".wb-legend")).to_contain_text("gptq")
    press(lab_bench, "Run")
    expect(lab_bench.locator(".wb-progress")).to_contain_text("Finished in")
    expect(lab_bench.locator(".wb-result")).to_contain_text("KL divergence")
    expect(lab_bench.locator(".js-plotly-plot")).to_have_count(0)
    lab_bench.get_by_label("Selected layers").fill(DOWN)
    lab_bench.get_by_label("Selected layers").press("Enter")
    expect(lab_bench.locator(".wb-portrait")).to_contain_text(DOWN)
