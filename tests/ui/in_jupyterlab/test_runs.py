"""Making and using runs, in a real JupyterLab."""

import re

import psutil
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.ui.browser import OTHER_CELL, enter, expect_layers, new_widget, output, press, run_to_its_end
from tests.ui.lab import run_cell

pytestmark = pytest.mark.slow


def test_a_run_is_stopped_then_killed_then_resumed_and_the_notebook_stays_usable(lab, lab_bench):
    progress = lab_bench.locator(".wb-progress")
    press(lab_bench, "Run")
    lab.gate.wait_for(1)
    run_cell(lab.page, OTHER_CELL)
    expect(output(lab, OTHER_CELL)).to_contain_text("The answer is 42")
    press(lab_bench, "Stop")
    expect(progress).to_contain_text("Stopped after")

    lab.gate.forget()
    press(lab_bench, "Start over…", "Start over")
    worker = psutil.Process(lab.gate.wait_for(1))
    expect(progress).to_contain_text("2 of 3")
    expect(progress.locator(".wb-quiet")).to_have_text(re.compile(r"^([6-9] s|\d\d s|\d+ min)"))
    worker.kill()
    expect(lab_bench.locator(".wb-run").get_by_role("alert")).to_contain_text("most likely because memory ran out")

    lab.gate.let_through()
    press(lab_bench, "Resume")
    expect(lab_bench.locator(".wb-result")).to_contain_text("Resumed after 1 of 3 blocks")
    assert wb.Result(next(lab.root.glob("workbench-runs/2*"))).seconds > 4, "the time before the kill counts"
    press(lab_bench, "Answers")
    expect(lab_bench.locator(".wb-preview")).to_contain_text(re.compile("first difference|answers are the same"))
    expect(lab_bench.get_by_role("alert")).to_have_count(0)

    unlabelled = "x => x.filter(field => !field.labels.length || !field.labels[0].textContent.trim()).length"
    assert lab_bench.locator("input, select, textarea").evaluate_all(unlabelled) == 0
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url) for url in lab.requested)


def test_a_cell_that_is_run_again_shows_the_run_with_stop(lab, lab_bench):
    press(lab_bench, "Run")
    lab.gate.wait_for(1)
    bench = new_widget(lab)
    expect(bench.locator(".wb-doing")).to_contain_text("Run 1 Compressing 2 of 3")
    expect_layers(bench, 1)
    expect(bench.get_by_role("button", name="Run", exact=True)).to_be_hidden()
    press(bench, "Stop")
    expect(bench.get_by_role("option", name="Run 1")).to_contain_text("Stopped at 1 of 3 blocks")

    press(bench, "Delete unfinished runs…")
    expect(bench.get_by_role("alertdialog")).to_contain_text("None of them can be resumed")
    assert list(lab.root.glob("workbench-runs/unfinished-*"))
    press(bench, "Delete")
    expect(bench).to_contain_text("There are no runs yet")
    assert not list(lab.root.glob("workbench-runs/unfinished-*"))


def test_the_selected_run_is_the_one_that_is_used_also_in_a_new_kernel(lab, lab_bench):
    lab.gate.let_through()
    wb.oneshot(lab.model, "w8a16", output_dir=lab.root / "workbench-runs" / "kept", evaluation_tokens=128)
    run_to_its_end(lab_bench, "Run 2")
    enter(lab_bench, "Name", name := "<b>Four</b> bits")
    expect(lab_bench.locator(".wb-doing")).to_contain_text(name)
    press(lab_bench, "Recipe")
    lab_bench.get_by_label("Preset").select_option(label="FP8: FP8 weights and activations")
    expect(lab_bench.locator(".wb-legend")).to_contain_text("fp8")
    run_to_its_end(lab_bench, "Run 3")

    def save_four_bits(bench, folder):
        bench.get_by_role("listbox").get_by_role("option", name=name).click()
        press(bench, "Save as")
        enter(bench, "Folder", folder)
        press(bench, f"Save {name}")
        expect(bench).to_contain_text(f"Saved {name} to {folder}")
        assert wb.Result(lab.root / folder).recipe == wb.Recipe.load("w4a16")

    save_four_bits(lab_bench, "first")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    press(bench := new_widget(lab), "Runs")
    expect(bench.get_by_label("Name")).to_have_value("Run 3")
    press(bench, "Delete…", "Delete")
    expect(bench.get_by_label("Name")).to_have_value(name)
    expect_layers(bench, 3)
    expect(bench.locator('[data-series="RAM"]')).to_be_attached()
    press(bench, "Answers", "Generate")
    expect(bench.locator('[data-model="compressed"]')).to_contain_text(f"{name}Hello my name is")
    save_four_bits(bench, "second")

    press(bench, "Compare", "Size")
    expect(bench.locator('[aria-sort="ascending"]')).to_have_text("Size")
    bench.get_by_role("row", name="kept").click()
    bench.get_by_label("kept against").select_option(label=name)
    expect(bench.locator(".wb-diff")).to_contain_text("W8A16")
    expect(bench.locator(".wb-chart")).to_contain_text(name)
