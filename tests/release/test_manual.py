"""The examples of the README and the manual run, on tiny models, and their links lead somewhere."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path

import pytest
import soundfile
import torch
from huggingface_hub import constants

import workbench as wb
from tests.runs import has_pattern, launch, stock_weights
from tests.stand_in_hub import TOKEN, running_hub
from tests.tasks import models
from tests.tiny import tiny_checkpoint
from tests.ui.conftest import here, shell  # noqa: F401
from workbench import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
USER_PAGES = [page for page in PAGES if page.stem not in ("architecture", "contributing")]
QUICK_PAGES = ("checkpoints",)
STAND_INS = {
    r"HuggingFaceTB/SmolLM2-135M-Instruct|owner/name": "./tiny",
    "distilbert/distilgpt2": "./gpt2",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "./llava",
    "openai/whisper-tiny": "./whisper",
    "sentence-transformers/all-MiniLM-L6-v2": "./embedder",
    "open_platypus": "chats.jsonl",
    r"cuda:\d": "cpu",
    "120MB": "150kB",
    r"(?<=max.steps[= ])\d+": "2",
}
LONG_COMMAND = r"(?:make |python -m benchmarks\.)[^`\n]*"


def examples(page):
    """Each fenced block, as its language and its code."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with_examples():
    for page in filter(examples, USER_PAGES):
        yield pytest.param(page, id=page.stem, marks=() if page.stem in QUICK_PAGES else pytest.mark.slow)


def long_commands():
    """The make targets and benchmarks that the pages show, in a block or within a sentence."""
    text = "\n".join(page.read_text() for page in USER_PAGES)
    lines = re.findall(rf"(?:^|(?<=`)){LONG_COMMAND}", text, re.MULTILINE)
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in lines})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The models and data files that the examples take for granted."""
    root, short = tmp_path_factory.mktemp("manual"), {"max_position_embeddings": 128}
    tiny_checkpoint(root / "tiny", **short)
    tiny_checkpoint(root / "gpt2", "gpt2", head_dim=None, **short)
    tiny_checkpoint(root / "path/to/mixtral", "mixtral", num_hidden_layers=1, **short)
    models.vision_model(root / "llava", "llava")
    models.whisper(root / "whisper")
    models.embedder(root / "embedder")
    for name in ("photos", "recordings"):
        (root / name).mkdir()
    for number, row in enumerate(models.picture_rows(6)):
        row["image"].save(root / f"photos/{number}.jpg")
        soundfile.write(root / f"recordings/{number}.wav", models.sound(number), 16000)
        (root / f"recordings/{number}.txt").write_text(row["answer"])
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
    match shlex.split(line, comments=True):
        case ["workbench", *words]:
            assert cli.main(words) == 0, line
        case ["torchrun", "--nproc-per-node", _, "-m", module, *words]:
            launch(module, *words, cwd=Path.cwd())
        case _:
            assert re.fullmatch(LONG_COMMAND, line), f"No test runs {line!r}."


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_run(page, files, shell, hub):  # noqa: F811
    shutil.copytree(files, ".", dirs_exist_ok=True)
    shell.user_ns |= {"wb": wb, "model": "./tiny"}
    for language, code in examples(page):
        for pattern, stand_in in STAND_INS.items():
            code = re.sub(pattern, stand_in, code)
        if language == "python" or code.startswith("%%"):
            shell.run_cell(code).raise_error()
        elif language == "yaml":
            assert (plan := wb.plan("./tiny", code)).layers.method.any() or plan.cuts
        elif language == "sh":
            for line in code.splitlines():
                run_command(line)
    for value in list(shell.user_ns.values()):
        if isinstance(value, wb.Workbench):
            value.close()

    if page.stem == "llm-compressor":
        trained, base = shell.user_ns["model"].state_dict(), shell.user_ns["base"].state_dict()
        assert all(torch.equal(trained[name], base[name]) for name in trained)
        for weights in (trained, stock_weights("streamed")):
            assert has_pattern(weights["model.layers.1.mlp.up_proj.weight"], 2, 4)
        assert b"sparse-24-bitmask" in Path("sparse/config.json").read_bytes()
        assert "model.safetensors" in hub.files["me/sparse", "main"]


class Parsed(BaseException):
    """Ends a program as soon as it has parsed its command line."""


def python_calls(command):
    """The arguments of each `python -m` that the command would run. Make is only asked for them."""
    lines = [command]
    if command.startswith("make "):
        # The ARGS of a `make test` that runs this would be inherited.
        asked = ["make", "ARGS=", *shlex.split(command)[1:], "--dry-run", "PYTHON=python"]
        lines = subprocess.run(asked, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    calls = (re.search(r"(?:^| )python -m (.*)", line) for line in lines)
    return [shlex.split(call[1]) for call in calls if call]


def check_call(module, arguments):
    """Our own programs must accept their arguments. Another tool must be installed, and its test files must exist."""
    if not module.startswith(("benchmarks.", "workbench")):
        assert find_spec(module), module
        assert all((ROOT / word).exists() for word in arguments if word.startswith("tests/")), arguments
        return
    parse = ArgumentParser.parse_known_args

    def parse_and_stop(*given):
        _, unknown = parse(*given)
        assert not unknown, f"{module} does not take {unknown}."
        raise Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(ArgumentParser, "parse_known_args", parse_and_stop)
        patch.setattr(sys, "argv", [module, *arguments])
        patch.delitem(sys.modules, module + ".__main__" * (module == "workbench"), raising=False)
        runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize("command", long_commands())
def test_a_long_command_starts(command):
    """These take minutes or hours, so each is followed only until its programs have accepted their arguments."""
    calls = python_calls(command)
    assert calls
    for module, *arguments in calls:
        check_call(module, arguments)


@pytest.mark.parametrize("command", ["make bench 'ARGS=--cases none'", "make bench ARGS=--none", "make docs"])
def test_a_wrong_command_is_noticed(command):
    with pytest.raises((AssertionError, SystemExit)):
        test_a_long_command_starts(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_link_is_dead(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = ["", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)]
        assert target.exists() and anchor in anchors, f"{path}#{anchor}"
