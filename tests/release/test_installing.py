"""From a wheel and from a git URL, each in a new environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.tiny import tiny_checkpoint
from tests.ui.lab import jupyterlab
from workbench.recipe.sources import presets

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
MAGIC = """get_ipython().run_line_magic("load_ext", "workbench")
get_ipython().run_cell_magic("compress", "tiny --samples 4 -o by-magic --as made", "w8a8")
print(made.data.source, made.quality.kl < 1)"""


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def home(request, tmp_path_factory):
    """It holds the environment and a model. The git URL gives the last commit."""
    home, source = tmp_path_factory.mktemp(request.param), f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=home)
        (source,) = home.glob("*.whl")
    venv.create(home / "venv", with_pip=True)
    for wanted in (re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0], source):
        call(home / "venv/bin/pip", "install", "--no-compile", wanted, cwd=home)
    tiny_checkpoint(home / "tiny")
    return home


def test_the_command_has_the_presets_and_the_built_in_set(home):
    command = home / "venv/bin/workbench"
    offered = "".join(call(command, "compress", "--help", cwd=home).split())
    assert ",".join(presets()) in offered
    assert "built-in" in call(command, "compress", "tiny", "-r", "w4a16", "--samples", "4", "-o", "out", cwd=home)
    call(command, "verify", "out", cwd=home)


def test_the_magic_and_the_widget_work(home):
    assert re.search("built-in.* True", call(home / "venv/bin/ipython", "--no-banner", "-c", MAGIC, cwd=home))
    widget = "import workbench as wb; b = wb.Workbench('tiny', 'fp8'); b.run(); b.wait(); print(wb.__file__, b.runs)"
    assert re.match(rf"{home}/venv/.*Compressed", call(home / "venv/bin/python", "-c", widget, cwd=home))


def test_lab_brings_the_lessons_and_keeps_the_users_changes(home, monkeypatch):
    monkeypatch.chdir(home)
    (changed := home / "workbench-lessons/notebooks/magic.ipynb").parent.mkdir(parents=True)
    changed.write_text("mine")
    with jupyterlab(None, home / "jupyter", home / "venv/bin/python") as address:
        listing = address("workbench-lessons/notebooks").replace("/lab/tree/", "/api/contents/")
        with build_opener(ProxyHandler({})).open(listing) as answer:
            names = {entry["name"] for entry in json.load(answer)["content"]}
    assert names == {path.name for path in ROOT.glob("notebooks/*.ipynb")}
    assert changed.read_text() == "mine" and (home / "workbench-lessons/docs/training.md").is_file()
