"""What a user does in the tests' JupyterLab, and what should then be on show."""

from playwright.sync_api import expect

from tests.ui.lab import open_notebook, run_cell

WIDGET, OTHER_CELL, BAD_MAGIC, MAGIC, LONG_MAGIC, SUMMARIES, SECOND_VIEW = range(7)
DOWN = "model.layers.1.mlp.down_proj"
SLIDER_HANDLE = ".wb-slider :is(.noUi-handle, .ui-slider-handle)"  # In ipywidgets 8 and 7.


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
