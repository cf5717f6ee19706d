"""The fixtures of the tests in a real JupyterLab, which share its server and its kernel."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.ui.gate import Gate, hold_runs
from tests.ui.lab import browser_page, jupyterlab, open_notebook, run_cell, write_notebook

REPOSITORY = Path(__file__).parents[2]
WIDGET, OTHER_CELL, BAD_MAGIC, MAGIC, LONG_MAGIC, SUMMARIES = range(6)
DOWN = "model.layers.1.mlp.down_proj"
SLIDER_HANDLE = ".wb-slider :is(.noUi-handle, .ui-slider-handle)"  # In ipywidgets 8 and 7.


@pytest.fixture(scope="session")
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
def lab_bench(lab):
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
