"""The example of docs/contributing.md, and a method of each other family, in a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.runs import has_pattern, run, stock, stock_weights
from tests.tiny import token_rows

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"
OTHERS = """
import torch
from workbench.algorithms.base import Smoother
from workbench.algorithms.masks import MaskPruner
from workbench.methods.pruning import lowest
from workbench.recipe.modifiers import PruningModifier, SmoothingModifier

class HalvingModifier(SmoothingModifier):
    method = "halving"

class Halving(Smoother):
    def factors(self, inputs, consumers, channels):
        return torch.full((inputs.width,), 2.0)

class RelativePruningModifier(PruningModifier):
    method = "relative"

class Relative(MaskPruner):
    def mask(self, layer, zeros):
        return zeros | lowest(layer.weight.abs() / layer.weight.abs().sum(0), self.amount, layer.weight.shape[1])
"""
OTHER_LINES = '"HalvingModifier": "others:Halving", "RelativePruningModifier": "others:Relative",'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("new-methods")


@pytest.fixture(scope="module")
def report(llama, folder):
    for name in ("workbench", "recipes", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    code, line = re.findall(r"```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL)[:2]
    (folder / code.split()[1]).write_text(code)
    (folder / "workbench/algorithms/others.py").write_text(OTHERS)
    catalogue = folder / "workbench/recipe/catalogue.py"
    catalogue.write_text(catalogue.read_text().replace("_ALGORITHMS = {", f"_ALGORITHMS = {{{line}{OTHER_LINES}"))

    command = [sys.executable, "-m", "tests.algorithms.with_new_methods", llama, folder]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_plans_forecasts_and_the_widget_know_it(report):
    assert report["planned"] == ["", "mean-preserving"]
    assert report["seconds"][1] > 10 * report["seconds"][0]
    assert report["in the widget"] == "sparsegpt+mean-preserving"


def test_it_resumes_to_the_same_bytes(report):
    assert report["blocks after the stop"] == [1] and report["same bytes"]


def test_its_own_statistic_reaches_it(report, llama, folder, out):
    model, ids = stock(llama).model, torch.tensor([sample["input_ids"] for sample in token_rows(16)])
    mean = model.layers[0].input_layernorm(model.embed_tokens(ids)).detach().mean((0, 1))
    nearest = run(llama, wb.QuantizationModifier(scheme="W4A16", weight_observer="mse"), out).folder
    original, *rounded = (stock_weights(x)[Q_PROJ] for x in (llama, nearest, folder / "whole"))
    plain, preserved = (((weight - original) @ mean).norm() for weight in rounded)
    assert preserved < 0.6 * plain


def test_methods_of_each_family_compose(report, llama, folder):
    assert report["composed"] == "halving+relative+mean-preserving"
    before, after = (stock_weights(x)[Q_PROJ] for x in (llama, folder / "composed"))
    assert has_pattern(after, 2, 4) and torch.allclose(after, before * 2 * (after != 0), atol=2e-2)
