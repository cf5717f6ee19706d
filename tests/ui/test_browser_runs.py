"""Making and using runs, in a real JupyterLab."""

import re

import psutil
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.ui.browser import OTHER_CELL, output, press
from tests.ui.lab import run_cell

pytestmark = pytest.mark.slow


def test_a_run_is_stopped_then_killed_then_resumed_and_the_notebook_stays_usable(lab, lab_bench):
    progress = lab_bench.locator(".wb-progress")
    press(lab_bench, "Run")
    lab.gate.wait_for(1)
    run_cell(lab.page, OTHER_CELL)
    expect(output(lab, OTHER_CELL)).to_contain_text("The answer is 42")
    press(lab_bench.locator(".wb-run"), "Stop")
    expect(progress).to_contain_text("Stopped after")

    lab.gate.forget()
    press(lab_bench, "Start over")
    psutil.Process(lab.gate.wait_for(1)).kill()
    expect(lab_bench.locator(".wb-run").get_by_role("alert")).to_contain_text("most likely because memory ran out")

    lab.gate.let_through()
    press(lab_bench, "Resume")
    expect(lab_bench.locator(".wb-result")).to_contain_text("Resumed after 1 of 3 blocks")
    expect(lab_bench.locator(".wb-preview")).to_contain_text(re.compile("first difference|answers are the same"))
    expect(lab_bench.get_by_role("alert")).to_have_count(0)

    unlabelled = "x => x.filter(field => !field.labels.length || !field.labels[0].textContent.trim()).length"
    assert lab_bench.locator("input, select, textarea").evaluate_all(unlabelled) == 0
    lab.page.set_viewport_size({"width": 900, "height": 3000})
    lab.page.wait_for_function("[...document.querySelectorAll('.wb')].every(x => x.scrollWidth <= x.clientWidth)")
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url) for url in lab.requested)


def test_runs_are_sorted_and_picked_by_clicking(lab, lab_bench):
    for name in ("w8a16", "fp8"):
        wb.oneshot(lab.model, name, output_dir=lab.root / "workbench-runs" / name, evaluation_tokens=128)
    press(lab_bench, "Runs")
    press(panel := lab_bench.locator(".wb-runs"), "Size")
    expect(panel.locator('[aria-sort="ascending"]')).to_have_text("Size")
    for name in ("w8a16", "fp8"):
        panel.get_by_role("checkbox", name=name).click()
    expect(panel.locator(".wb-diff")).to_contain_text("FP8_DYNAMIC")
