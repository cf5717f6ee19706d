"""Editing, stopping and the magic, in a real JupyterLab. The tests share its server and its kernel."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.ui.gate import Gate, hold_runs
from tests.ui.lab import browser_page, jupyterlab, open_notebook, run_cell, write_notebook

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]
WIDGET, OTHER_CELL, BAD_MAGIC, MAGIC, LONG_MAGIC, SUMMARIES = range(6)
DOWN = "model.layers.1.mlp.down_proj"
SLIDER_HANDLE = ".wb-slider :is(.noUi-handle, .ui-slider-handle)"  # In ipywidgets 8 and 7.


@pytest.fixture(scope="module")
def lab(model, tmp_path_factory):
    root, home, gate = (tmp_path_factory.mktemp(name) for name in ("notebook", "home", "gate"))
    write_notebook(
        root / "tests.ipynb",
        f"import workbench as wb\n%load_ext workbench\n"
        f"wb.Workbench({model!r}, num_calibration_samples=4, max_seq_length=64, evaluation_tokens=128)",
        "print('The answer is', 6 * 7)",
        f"%%compress {model}\nmy_stage:\n  my_modifiers:\n    GPTQModifier:\n      sheme: W4A16",
        f"%%compress {model} --samples 4 --seq-len 64 --evaluation-tokens 128 -o magic --as small\nw4a16",
        f"%%compress {model} --dataset endless --samples 100000000 -o never\nw4a16",
        f"display(small.recipe, wb.plan({model!r}, 'fp8'), small)",
    )
    hold_runs(home, gate)
    (home / "ipython/profile_default/startup/data.py").write_text(
        "import time\nendless = (time.sleep(0.05) or 'Some text.' for _ in iter(int, 1))\n"
        "from tests.ui.warm import warm_workers\nwarm_workers().start()\n"
    )
    with jupyterlab(root, home, PYTHONPATH=str(REPOSITORY)) as address, browser_page(height=3000) as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        open_notebook(page, address("tests.ipynb"))
        parts = {"root": root, "home": home, "model": model, "address": address, "requested": requested}
        yield SimpleNamespace(page=page, gate=Gate(gate), **parts)


@pytest.fixture
def bench(lab):
    """A new widget."""
    if (old := output(lab, WIDGET).locator(".wb")).count():
        old.evaluate("widget => widget.classList.add('old')")
    run_cell(lab.page, WIDGET)
    widget = output(lab, WIDGET).locator(".wb:not(.old)")
    expect(widget.locator(".wb-plan")).to_contain_text("21 of 23")
    return widget


def output(lab, cell):
    return lab.page.locator(".jp-CodeCell").nth(cell).locator(".jp-OutputArea")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def yaml_of(bench):
    press(bench, "YAML")
    return bench.get_by_label("YAML", exact=True)


def test_a_recipe_is_built_and_reordered(bench):
    steps, legend = bench.locator(".wb-step"), bench.locator(".wb-legend")
    for count, label in enumerate(["WandaPruning (pruning)", "SmoothQuant (smoothing)"], start=2):
        bench.get_by_label("Add a step").select_option(label=label)
        expect(steps).to_have_count(count)
    expect(legend).to_contain_text("smoothquant+wanda+gptq, 50% zeros")
    press(steps.nth(1), "Up")
    expect(legend).to_contain_text("wanda+smoothquant+gptq, 50% zeros")
    steps.first.get_by_label("mask_structure").select_option("2:4")
    steps.last.get_by_label("scheme").select_option("W8A8")
    bench.get_by_label("2. SmoothQuant").uncheck()
    expect(legend).to_contain_text("wanda+gptq, 2:4, int8 channel")
    press(steps.first, "Remove")
    expect(legend).not_to_contain_text("wanda")
    expect(bench.get_by_label("1. SmoothQuant")).not_to_be_checked()


def test_the_yaml_and_the_forms_follow_each_other_and_the_code_is_copied(lab, bench):
    yaml_of(bench).fill("a_stage:\n  b_modifiers:\n    # Mine.\n    SparseGPTModifier:\n      sparsity: 0.3")
    expect(bench.locator(".wb-legend")).to_contain_text("sparsegpt, 30% zeros")
    press(bench, "Steps")
    field = bench.get_by_label("sparsity", exact=True)
    expect(field).to_have_value("0.3")
    field.fill("0.6")
    field.press("Enter")
    expect(yaml_of(bench)).to_have_value(re.compile(r"# Mine\.\s+SparseGPTModifier:\s+sparsity: 0\.6"))

    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(bench, "Copy as code")
    press(bench.locator('[data-form="magic"]'), "Copy")
    expect(bench.locator('[data-form="magic"]')).to_contain_text("Copied")
    assert re.fullmatch(
        r"%%compress .* --samples 4 .*sparsity: 0\.6", lab.page.evaluate("navigator.clipboard.readText()"), re.DOTALL
    )


def test_a_layer_is_overridden_and_a_block_excluded_by_clicking(bench):
    for pattern in (DOWN, "model.layers.2"):
        bench.locator(f'[data-select="{pattern}"]').click()
        expect(bench.get_by_label("Selected layers")).to_have_value(pattern)
        if pattern == DOWN:
            bench.get_by_label("Give a scheme").select_option("W8A16")
            expect(bench.locator(f'[data-select="{DOWN}"]')).to_have_attribute("title", f"{DOWN}: gptq, int8 g128")
    press(bench, "Exclude")
    expect(bench.locator(".wb-plan")).to_contain_text("14 of 23")
    first, second = wb.Recipe.load(yaml_of(bench).input_value()).modifiers
    assert (first.ignore, second.targets, second.scheme) == (("lm_head", DOWN, "model.layers.2"), (DOWN,), "W8A16")


def test_the_widget_takes_the_paper_of_colabs_dark_theme(bench):
    expect(bench).to_have_css("background-color", "rgb(255, 255, 255)")
    bench.evaluate("widget => widget.parentElement.style.setProperty('--colab-primary-surface-color', '#383838')")
    expect(bench).to_have_css("background-color", "rgb(56, 56, 56)")


def test_a_run_is_stopped_then_killed_then_resumed_and_the_notebook_stays_usable(lab, bench):
    progress = bench.locator(".wb-progress")
    press(bench, "Run")
    lab.gate.wait_for(1)
    run_cell(lab.page, OTHER_CELL)
    expect(output(lab, OTHER_CELL)).to_contain_text("The answer is 42")
    press(bench.locator(".wb-run"), "Stop")
    expect(progress).to_contain_text("Stopped after")

    lab.gate.forget()
    press(bench, "Start over")
    psutil.Process(lab.gate.wait_for(1)).kill()
    expect(bench.locator(".wb-run").get_by_role("alert")).to_contain_text("most likely because memory ran out")

    lab.gate.let_through()
    press(bench, "Resume")
    expect(bench.locator(".wb-result")).to_contain_text("Resumed after 1 of 3 blocks")
    expect(bench.locator(".wb-preview")).to_contain_text(re.compile("first difference|answers are the same"))
    expect(bench.get_by_role("alert")).to_have_count(0)

    unlabelled = "x => x.filter(field => !field.labels.length || !field.labels[0].textContent.trim()).length"
    assert bench.locator("input, select, textarea").evaluate_all(unlabelled) == 0
    lab.page.set_viewport_size({"width": 900, "height": 3000})
    lab.page.wait_for_function("[...document.querySelectorAll('.wb')].every(x => x.scrollWidth <= x.clientWidth)")
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url) for url in lab.requested)


def test_a_distillation_step_is_added_and_its_loss_and_kl_are_plotted(lab, bench):
    lab.gate.let_through()
    bench.get_by_label("Add a step").select_option(label="LogitDistillation (training)")
    bench.get_by_label("max_steps").fill("12")
    bench.get_by_label("max_steps").press("Enter")
    expect(bench.locator(".wb-plan")).to_contain_text("1. gptq, in one shot. 2. distill-logits, 12 steps")
    press(bench, "Run")
    expect(bench.locator(".wb-result")).to_contain_text("KL after training")
    expect(bench.locator(".subplot.x4y4 .js-line")).to_have_count(1)
    expect(bench.locator(".subplot.x5y5 .point")).to_have_count(3)
    press(bench, "Copy as code")
    expect(bench.locator('[data-form="python"]')).to_contain_text("wb.train(")


def test_the_size_slider_is_dragged_and_its_fit_becomes_the_recipe(lab, bench):
    press(bench, "Fit a size")
    press(bench, "Weigh the layers")
    bench.get_by_label("Loaded by").select_option(label="Workbench")
    legend, size = bench.locator(".wb-trial .wb-legend"), bench.locator(".wb-fit .wb-tile b").first
    expect(legend).to_contain_text("int5")
    handle, track = bench.locator(SLIDER_HANDLE), bench.locator(".wb-slider .slider").bounding_box()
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
    press(bench, "Use this recipe")
    expect(bench.locator(".wb-trial")).to_have_count(0)
    expect(yaml_of(bench)).to_have_value(re.compile("num_bits: 8"))


def test_runs_are_sorted_and_picked_by_clicking(lab, bench):
    for name in ("w8a16", "fp8"):
        wb.oneshot(lab.model, name, output_dir=lab.root / "workbench-runs" / name, evaluation_tokens=128)
    press(bench, "Runs")
    press(panel := bench.locator(".wb-runs"), "Size")
    expect(panel.locator('[aria-sort="ascending"]')).to_have_text("Size")
    for name in ("w8a16", "fp8"):
        panel.get_by_role("checkbox", name=name).click()
    expect(panel.locator(".wb-diff")).to_contain_text("FP8_DYNAMIC")


def test_the_magic_plots_binds_stops_and_names_a_bad_line(lab, bench):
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
    bench = output(lab, WIDGET).locator(".wb")
    expect(bench.locator(".wb-legend")).to_contain_text("gptq")
    press(bench, "Run")
    expect(bench.locator(".wb-progress")).to_contain_text("Finished in")
    expect(bench.locator(".wb-result")).to_contain_text("KL divergence")
    expect(bench.locator(".js-plotly-plot")).to_have_count(0)
    bench.get_by_label("Selected layers").fill(DOWN)
    bench.get_by_label("Selected layers").press("Enter")
    expect(bench.locator(".wb-portrait")).to_contain_text(DOWN)
