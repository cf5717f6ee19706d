"""The fixtures of the tests in a real JupyterLab, which share its server and its kernel."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.ui.gate import Gate, hold_runs
from tests.ui.lab import browser_page, jupyterlab, open_notebook, run_cell, write_notebook

REPOSITORY = Path(__file__).parents[2]
WIDGET, OTHER_CELL, BAD_MAGIC, MAGIC, LONG_MAGIC, SUMMARIES, SECOND_VIEW = range(7)
DOWN = "model.layers.1.mlp.down_proj"
SLIDER_HANDLE = ".wb-slider :is(.noUi-handle, .ui-slider-handle)"  # In ipywidgets 8 and 7.


@pytest.fixture(scope="session")
def lab(model, tmp_path_factory):
    root, home, gate = (tmp_path_factory.mktemp(name) for name in ("notebook", "home", "gate"))
    write_notebook(
        root / "tests.ipynb",
        f"made.append(bench := wb.Workbench({model!r}, **small_data))\nbench",
        "print('The answer is', 6 * 7)",
        f"%%compress {model}\nmy_stage:\n  my_modifiers:\n    GPTQModifier:\n      sheme: W4A16",
        f"%%compress {model} --samples 4 --seq-len 64 --evaluation-tokens 128 -o magic --overwrite --as small\nw4a16",
        f"%%compress {model} --dataset endless --samples 100000000 -o never\nw4a16",
        f"display(small.recipe, wb.plan({model!r}, 'fp8'), small)",
        "bench",
    )
    hold_runs(home, gate)
    (home / "ipython/profile_default/startup/data.py").write_text(
        "import shutil, time, workbench as wb\nget_ipython().run_line_magic('load_ext', 'workbench')\n"
        "made, small_data = [], dict(num_calibration_samples=4, max_seq_length=64, evaluation_tokens=128)\n"
        "endless = (time.sleep(0.05) or 'Some text.' for _ in iter(int, 1))\n"
        "from tests.ui.warm import warm_workers\nwarm_workers().start()\n"
    )
    with jupyterlab(root, home, PYTHONPATH=str(REPOSITORY)) as address, browser_page() as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        open_notebook(page, address("tests.ipynb"))
        parts = {"root": root, "home": home, "model": model, "address": address, "requested": requested}
        yield SimpleNamespace(page=page, gate=Gate(gate), **parts)


@pytest.fixture
def lab_bench(lab):
    """A new widget, in a folder without runs."""
    in_kernel(lab, "while made: made.pop().close()\nshutil.rmtree('workbench-runs', ignore_errors=True)")
    lab.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    lab.gate.forget()
    return new_widget(lab)


def new_widget(lab):
    """Run the widget's cell, and wait for its plan."""
    output(lab, WIDGET).locator(".wb").evaluate_all("widgets => widgets.forEach(x => x.classList.add('old'))")
    run_cell(lab.page, WIDGET)
    widget = output(lab, WIDGET).locator(".wb:not(.old)")
    expect(widget.locator(".wb-forecast")).to_contain_text("in about")
    return widget


def in_kernel(lab, code):
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    reply = lab.page.evaluate(f"async code => (await {kernel}.requestExecute({{code}}).done).content", code)
    assert reply["status"] == "ok", reply


def reload(lab):
    lab.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    open_notebook(lab.page, lab.address("tests.ipynb"))


def output(lab, cell):
    return lab.page.locator(".jp-CodeCell").nth(cell).locator(".jp-OutputArea")


def press(scope, *names):
    for name in names:
        scope.get_by_role("button", name=name, exact=True).click()


def enter(scope, label, text):
    (field := scope.get_by_label(label, exact=True)).fill(text)
    field.press("Enter")


def run_to_its_end(bench, name):
    """The run's answers follow it, and Run comes back after those."""
    press(bench, "Run")
    expect(bench.locator(".wb-doing")).to_contain_text(f"{name} Finished in")


def expect_layers(scope, blocks):
    """Both plots have a point for each of the seven layers of so many blocks."""
    for plot in ("error", "sparsity"):
        expect(scope.locator(f'[data-plot="{plot}"] [data-count="{blocks}"] > .wb-points')).to_have_count(7)
    expect(scope.locator(".wb-kinds")).to_contain_text("down_proj")


def expect_more_memory(scope):
    expect(line := scope.locator('[data-series="RAM"]')).to_be_attached()
    expect(line).not_to_have_attribute("data-count", line.get_attribute("data-count"))


def yaml_of(bench):
    press(bench, "YAML")
    return bench.get_by_label("YAML", exact=True)
