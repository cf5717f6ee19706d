"""The examples of the README and the manual run, on tiny models."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import workbench as wb
from tests.runs import has_pattern, launch, stock_weights
from tests.stand_in_hub import TOKEN, running_hub
from tests.tiny import tiny_checkpoint
from tests.ui.conftest import here, shell  # noqa: F401
from workbench import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAND_INS = {
    r"HuggingFaceTB/SmolLM2-135M-Instruct|owner/name": "./tiny",
    "distilbert/distilgpt2": "./gpt2",
    "open_platypus": "chats.jsonl",
    r"cuda:\d": "cpu",
    "120MB": "150kB",
    r"(?<=max.steps[= ])\d+": "2",
}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples take for granted."""
    root, short = tmp_path_factory.mktemp("manual"), {"max_position_embeddings": 128}
    tiny_checkpoint(root / "tiny", **short)
    tiny_checkpoint(root / "gpt2", "gpt2", head_dim=None, **short)
    tiny_checkpoint(root / "path/to/mixtral", "mixtral", num_hidden_layers=1, **short)
    (root / "corpus.txt").write_text("".join(f"Line {n} of a long text. " for n in range(800)))
    turns = ([{"role": "user", "content": f"What is {n} + {n}? " * 4}] for n in range(40))
    (root / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    return root


@pytest.fixture
def hub(monkeypatch):
    with running_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


def run_command(line):
    """Make's targets and the benchmarks take minutes or more, so they only have to exist."""
    match shlex.split(line, comments=True):
        case ["workbench", *words]:
            assert cli.main(words) == 0, line
        case ["torchrun", "--nproc-per-node", _, "-m", module, *words]:
            launch(module, *words, cwd=Path.cwd())
        case ["make", *words]:
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        case ["python", "-m", module, *_]:
            assert find_spec(module)
        case _:
            pytest.fail(f"No way to run {line!r}.")


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x) and x.stem != "contributing"], ids=lambda x: x.stem)
def test_the_examples_run(page, files, shell, hub):  # noqa: F811
    shutil.copytree(files, ".", dirs_exist_ok=True)
    shell.user_ns |= {"wb": wb, "model": "./tiny"}
    for language, code in blocks(page):
        for pattern, stand_in in STAND_INS.items():
            code = re.sub(pattern, stand_in, code)
        if language == "python" or code.startswith("%%"):
            shell.run_cell(code).raise_error()
        elif language == "yaml":
            assert wb.plan("./tiny", code).layers.method.any()
        elif language == "sh":
            for line in code.splitlines():
                run_command(line)
    for bench in (found for found in list(shell.user_ns.values()) if isinstance(found, wb.Workbench)):
        bench.close()

    if page.stem == "llm-compressor":
        trained, base = shell.user_ns["model"].state_dict(), shell.user_ns["base"].state_dict()
        assert all(torch.equal(trained[name], base[name]) for name in trained)
        for weights in (trained, stock_weights("streamed")):
            assert has_pattern(weights["model.layers.1.mlp.up_proj.weight"], 2, 4)
        assert b"sparse-24-bitmask" in Path("sparse/config.json").read_bytes()
        assert "model.safetensors" in hub.files["me/sparse", "main"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_link_is_dead(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = ["", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)]
        assert target.exists() and anchor in anchors, f"{path}#{anchor}"


FURTHER_METHODS = {
    "workbench/recipe/smoothing.py": "class HalvingModifier(SmoothingModifier):\n    method = 'halving'",
    "workbench/recipe/quantization.py": (
        "class ShrinkingModifier(QuantizingModifier):\n    family = 'quantization'\n    method = 'shrinking'"
    ),
    "workbench/methods/rules.py": """
from workbench.methods.grid import round_to_grid
from workbench.recipe import quantization as q, smoothing as s
factors.register(s.HalvingModifier, lambda _, inputs, consumers, channels: torch.full_like(inputs.peak, 2))
rounded.register(q.ShrinkingModifier, lambda _, weight, hessian, scales: round_to_grid(weight / 4, scales))
""",
}


def test_a_method_is_one_class_and_one_function(files, tmp_path):
    """The guide's own, and one of each other family, in a copy of the package."""
    for folder in ("workbench", "recipes"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    guide = [(code.split()[1], code) for kind, code in blocks(ROOT / "docs/contributing.md") if kind == "python"]
    for file, code in [*guide, *FURTHER_METHODS.items()]:
        (tmp_path / file).write_text(f"{(tmp_path / file).read_text()}\n{code}\n")
    recipe = "{HalvingModifier: {}, RelativePruningModifier: {mask_structure: 2:4}, ShrinkingModifier: {scheme: W8A16}}"
    command = [
        sys.executable,
        "-m",
        "workbench",
        "compress",
        files / "tiny",
        "-r",
        recipe,
        "--samples",
        "4",
        "-o",
        "out",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "halving+relative+shrinking" in done.stdout, done.stderr
    before, after = (
        stock_weights(x)["model.layers.0.self_attn.q_proj.weight"] for x in (files / "tiny", tmp_path / "out")
    )
    assert has_pattern(after, 2, 4) and torch.allclose(after, before / 2 * (after != 0), atol=5e-3)
