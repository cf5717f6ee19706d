"""Measuring speed: with the real llama-bench, and with a stand-in for vLLM whose speed is known."""

import json
import os
import shutil

import pytest
import torch

import workbench as wb
from benchmarks.llama_cpp import PROGRAMS
from tests.runs import run
from tests.runtimes.families import checkpoint
from tests.serving.stand_in_vllm import have_ended
from tests.tiny import tiny_checkpoint, tiny_model
from tests.ui.gate import until
from workbench import cli
from workbench.api.bench import Rate
from workbench.engine.events import Progress

QUICK = {"prompt_tokens": 8, "new_tokens": 4, "repeats": 2, "on_event": [].append}


@pytest.fixture(autouse=True)
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("workbench-runs/.bench-*"))


@pytest.fixture(scope="module")
def packed(llama, tmp_path_factory):
    return run(llama, wb.QuantizationModifier(scheme="W8A16"), tmp_path_factory.mktemp("packed") / "packed")


@pytest.mark.slow
def test_llama_bench_times_a_gguf_and_its_original(tmp_path, monkeypatch, capsys):
    source = checkpoint(tmp_path / "source", "llama3")
    result, events = run(source, "q8_0", tmp_path / "a, b; $(c)"), []
    speed = wb.bench(result, program=PROGRAMS, options={"threads": 1}, **QUICK | {"on_event": events.append})
    assert (speed.runtime, speed.base) == ("llama.cpp", "source") and "1 thread" in speed.device
    for rate in (speed.prompt, speed.generation, speed.base_prompt, speed.base_generation):
        assert len(rate.samples) == 2 and min(rate.samples) > 0
    assert [event.done for event in events] == list(range(events[0].total + 1))

    monkeypatch.setenv("PATH", f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")
    words = ["--no-base", "--repeats", "1", "--prompt-tokens", "4", "--new-tokens", "2", "--option", "threads=1"]
    assert cli.main(["bench", str(result.folder / "model.gguf"), *words, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["generation"]["mean"] > 0 and printed["base_prompt"] is printed["prompt"]["spread"] is None
    for options, message in [({"threads": "1,2"}, "a single value"), ({"thraeds": 1}, "invalid parameter.*thraeds")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.bench(result, False, options=options, **QUICK | {"repeats": 1})


def test_vllm_times_a_checkpoint_and_its_original(packed, python, llama):
    speed = wb.bench(packed, program=python, **QUICK)
    assert speed.prompt.samples == pytest.approx([1000, 1000]), "the first round only warms up"
    assert (speed.generation.mean, speed.base_generation.mean) == pytest.approx((1000, 250))
    assert "1,000 ± 0 tokens a second, 4.00 times the original's 250 ± 0" in repr(speed)
    assert json.loads(json.dumps(speed.to_dict()))["prompt_speedup"] == pytest.approx(4)
    assert speed.base == llama.name and ("Measured with", "vLLM 0.0.1 on a card") in speed.facts()
    assert wb.bench(packed, tiny_model(), program=python, **QUICK).generation_speedup == pytest.approx(4)
    assert wb.bench(packed, False, program=python, on_event=[].append).prompt_tokens == 511


def test_an_original_that_is_gone_or_too_large_leaves_the_models_own_figures(python, packed, tmp_path):
    speed = wb.bench(packed, program=python, options={"most_cost": 0.002}, **QUICK)
    assert speed.base_prompt is None and "original was not measured. vLLM failed (MemoryError: the card" in repr(speed)
    with pytest.raises(wb.WorkbenchError, match="the card is full"):
        wb.bench(packed, program=python, options={"most_cost": 0}, **QUICK)
    result = run(source := tiny_checkpoint(tmp_path / "source"), "fp8", tmp_path / "out")
    shutil.rmtree(source)
    assert "cannot be opened" in repr(wb.bench(result, program=python, **QUICK))


def test_the_spread_is_shown():
    assert str(Rate((10.0, 12.0, 14.0))) == "12.0 ± 2.0" and str(Rate((1234.5,))) == "1,234"


def test_an_interrupt_ends_the_program_and_its_children(packed, python, tmp_path):
    def interrupt(event):
        if isinstance(event, Progress) and event.done:
            assert not have_ended(tmp_path / "ids")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wb.bench(packed, program=python, options={"hang": str(tmp_path / "ids")}, on_event=interrupt)
    until(lambda: have_ended(tmp_path / "ids"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "vLLM is not installed here. Install it"),
        ({"program": "no-such-python"}, "no-such-python is no Python interpreter that has vLLM"),
        ({"runtime": "llama.cpp"}, "llama-bench is not on PATH. Install llama.cpp"),
        ({"runtime": "mlx"}, "Use 'llama.cpp' or 'vllm'"),
        ({"repeats": 0}, "whole number above 0"),
        ({"options": {"dtype": torch.float16}}, "plain values"),
    ],
)
def test_what_is_missing_is_named(packed, keywords, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.bench(packed, **keywords)
