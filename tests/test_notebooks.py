"""Each lesson runs from top to bottom, on a tiny model."""

import json
import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

from tests.tiny import tiny_checkpoint

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSONS = {
    "notebooks/quickstart.ipynb": ("print(bench.plan)", "gptq, int4"),
    "notebooks/prune-quantize-decompress.ipynb": ("", "have at least 2 zeros"),
    "notebooks/prune-distil-quantize.ipynb": (
        "print(*result.stages.name, mended.layers.bits[1])",
        "training quantization 4",
    ),
    "notebooks/fit-a-size.ipynb": ("print(table.is_comparable, len(table))", "True 3"),
    "notebooks/fine-tune-to-report.ipynb": (
        "print(len(table), 'order numbers' in open('report.html').read())",
        "5 True",
    ),
    "notebooks/big-models.ipynb": ("", "over max_memory's 200.0 MB"),
    "notebooks/magic.ipynb": ("", "(True, "),
    "notebooks/colab.ipynb": ("assert bench.plan", "install --quiet git+file:///repository"),
    "binder/demo.ipynb": ("bench.wait(); print(bench.answers)", "Agreement"),
}
"""A cell to add, and what the output has to say."""
STAND_INS = {MODEL: "./tiny", r"REPOSITORY = \"": r"REPOSITORY = \"file:///repository", "%pip": "!echo"}
STAND_INS |= {"STEPS, ROWS = 40, 200": "STEPS, ROWS = 2, 4"}
FRESH_START = """
import os
os.chdir({folder!r})
if "bench" in globals():
    bench.close()
get_ipython().extension_manager.loaded.discard("workbench")
get_ipython().magics_manager.magics["cell"].pop("compress", None)
%reset -f
"""
"""A lesson finds neither the names nor the magic of the one before it."""


def test_no_notebook_is_left_out_or_has_a_dead_link():
    notebooks = [path for folder in ("notebooks", "binder") for path in (ROOT / folder).glob("*.ipynb")]
    assert {path.relative_to(ROOT).as_posix() for path in notebooks} == set(LESSONS)
    links = [path.parent / link for path in notebooks for link in re.findall(r"\]\(([^)]*)\)", path.read_text())]
    assert links and all(link.exists() for link in links)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel serves all the lessons, since most of a lesson's time would go to imports."""
    home = tmp_path_factory.mktemp("kernel")
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=300, store_widget_state=False)
    with client.setup_kernel(cwd=home, env=os.environ | {"IPYTHONDIR": str(home)}):
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_runs(name, client, tmp_path):
    tiny_checkpoint(tmp_path / "tiny")
    source, (last_cell, expected) = (ROOT / name).read_text(), LESSONS[name]
    assert MODEL in source
    for words, stand_in in STAND_INS.items():
        source = source.replace(words, stand_in)
    notebook = nbformat.reads(source, 4)
    first_cell = FRESH_START.format(folder=str(tmp_path))
    notebook.cells = [nbformat.v4.new_code_cell(first_cell), *notebook.cells, nbformat.v4.new_code_cell(last_cell)]
    client.nb = notebook
    for index, cell in enumerate(notebook.cells):
        client.execute_cell(cell, index)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert expected in json.dumps(outputs) and "UsageError" not in json.dumps(outputs)

    if "decompress" in name:
        exported = HTMLExporter().from_notebook_node(notebook)[0]
        for title in ("Recipe", "Plan for ./tiny", f"Compressed {tmp_path / 'tiny'}"):
            assert f"<strong>{title}</strong>" in exported
            assert any(output.get("data", {}).get("text/plain", "").startswith(title) for output in outputs)


def test_binder_pins_the_torch_that_is_tested_and_opens_the_demo():
    pinned = re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0]
    assert f"{pinned}+cpu" in (ROOT / "binder/requirements.txt").read_text()
    assert MODEL in (ROOT / "binder/postBuild").read_text()
    workspace = json.loads((ROOT / "binder/workspace.json").read_text())["data"]
    assert workspace[workspace["layout-restorer:data"]["main"]["current"]]["data"]["path"] in LESSONS


def test_binder_installs_a_notebook_that_is_locked_with_its_jupyterlab():
    (install,) = re.findall(r"pip install (.*)", (ROOT / "binder/postBuild").read_text())
    assert "--constraint constraints.txt" in install and "notebook" in install.split()
    assert re.search(r"^notebook==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
