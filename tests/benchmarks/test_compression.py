"""The benchmark's bookkeeping, with stand-ins for the processes that compress."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import workbench as wb
from benchmarks import cases, compression, measure, peer, plot


@pytest.fixture
def bench(write_model, prose, tmp_path, monkeypatch):
    """Runs the benchmark. `bench.errors` maps an output folder's name to what its process raises."""
    base, other = write_model("base"), write_model("other", seed=1)

    def process(command, env):
        output = Path(command[-1])
        run.commands[output.name] = [str(word) for word in command]
        if "WORKBENCH_CACHE" in env:
            run.caches[output.name] = env["WORKBENCH_CACHE"]
        if output.name in run.errors:
            raise run.errors[output.name]
        shutil.copytree(other, output)
        seconds = 30 if "benchmarks.peer" in command else 10
        return measure.Measurement(seconds, seconds, 2**30, "a log line\nllmcompressor 1.2\n")

    def run(*flags):
        common = ["--model", base, "--calibration", prose, "--text", prose, "--samples", 2, "--windows", 1]
        compression.main([str(word) for word in [*common, "--keep", tmp_path / "kept", *flags]])

    run.commands, run.errors, run.caches = {}, {}, {}
    run.saved = lambda: json.loads((tmp_path / "kept" / "compression.json").read_text())
    monkeypatch.setattr(measure, "run", process)
    monkeypatch.setattr(cases.Case, "peer_python", Path(sys.executable))
    return run


def test_every_case_has_a_peer_recipe_and_a_preset():
    assert peer.RECIPES.keys() == cases.CASES.keys()
    recipes = [*(case.preset for case in cases.CASES.values()), *cases.SECOND_RECIPES.values()]
    assert all(wb.Recipe.load(recipe).modifiers for recipe in recipes)


def test_the_standard_workload_has_its_runs_their_ratios_and_a_plot(bench, capsys):
    bench("--cases", "gptq")
    assert list(bench.commands) == ["gptq-peer", *(f"gptq-{side}" for side in cases.SIDES)]
    assert list(bench.caches) == ["gptq-ours", "gptq-ours-again", "gptq-ours-one-layer"]
    assert len(set(bench.caches.values())) == 1
    assert "--effort best" in " ".join(bench.commands["gptq-ours-best"])
    assert "--dataset" in bench.commands["gptq-ours"]
    assert "--dataset" not in bench.commands["gptq-ours-built-in"]
    assert bench.saved()["runs"][0]["label"] == "llmcompressor 1.2"
    ratios = [line.split("|")[3:-1] for line in capsys.readouterr().out.splitlines() if re.search(r"\dx +\|", line)]
    assert [[cell.strip() for cell in row] for row in ratios] == [["3.00x", "1.00x", "1.00x", "1.00x"]] * 7
    (axes,) = plot.draw(bench.saved()).axes
    assert [label.get_text() for label in axes.texts] == ["llmcompressor 1.2", "default", "fast", "best", "max"]


@pytest.mark.parametrize(("bf16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_the_peer_gets_the_dtype_that_is_fast_here(bench, monkeypatch, bf16, dtype):
    monkeypatch.setattr(measure, "machine", lambda: measure.Machine("A CPU", 2, bf16, None))
    bench("--cases", "awq", "--only", "peer")
    assert list(bench.commands) == ["awq-peer"]
    assert dtype in bench.commands["awq-peer"]


def test_a_stopped_benchmark_keeps_its_finished_runs(bench):
    bench.errors["w8a8-ours"] = KeyboardInterrupt()
    with pytest.raises(SystemExit, match="130"):
        bench("--cases", "awq", "w8a8", "--only", "ours")
    (finished,) = bench.saved()["runs"]
    assert finished["case"] == "awq" and finished["kl"]["prose"] > 0


def test_a_failed_run_fails_the_benchmark_but_not_the_other_runs(bench):
    bench.errors["awq-peer"] = measure.BenchmarkError("out of memory")
    with pytest.raises(SystemExit, match="1"):
        bench("--cases", "awq")
    assert bench.saved()["failures"] == {"awq-peer": "out of memory"}
    assert [run["side"] for run in bench.saved()["runs"]] == ["ours"]


def test_a_kept_checkpoint_is_never_overwritten(bench, tmp_path, capsys):
    (tmp_path / "kept" / "awq-ours").mkdir(parents=True)
    with pytest.raises(SystemExit, match="2"):
        bench("--cases", "awq")
    assert "already exists" in capsys.readouterr().err
    assert not bench.commands
