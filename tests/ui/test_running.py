"""Runs that do not simply finish, and runs of loaded models. Each has a worker process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.ui.gate import PATIENCE_SECONDS, has_ended, until
from tests.ui.screen import control, plotted, section, text, view


def test_a_loaded_model_is_stopped_then_resumed_and_never_changed(new_bench, model, gate, here):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    weights = {name: tensor.clone() for name, tensor in loaded.state_dict().items()}
    config, attributes = loaded.config.to_dict(), set(vars(loaded))
    bench = new_bench(loaded)
    control(bench, "Run").click()
    worker = gate.wait_for(1)
    assert worker != os.getpid()
    assert list(here.glob("workbench-runs/*partial"))
    with pytest.raises(wb.WorkbenchError, match="busy"):
        bench.run()

    control(bench, "Stop").click()
    bench.wait(PATIENCE_SECONDS)
    assert has_ended(worker)
    assert not list(here.glob("workbench-runs/*partial")) and "1 of 3 blocks are finished" in text(bench)
    assert not bench.runs and "Run 1 Stopped after" in text(bench)
    with pytest.raises(wb.WorkbenchError, match="Run 1 has not finished"):
        bench.save("out")
    first_part = plotted(bench)["memory"]

    gate.let_through()
    control(bench, "Resume").click()
    bench.wait(PATIENCE_SECONDS)
    (result,) = bench.runs
    assert "Resumed after 1 of 3 blocks." in text(bench)
    memory = plotted(bench)["memory"]
    assert memory[:2] == first_part[:2] and memory == sorted(memory, key=lambda row: row[0])
    assert result.name == "Run 1" and result.seconds == pytest.approx(memory[-1][0], abs=2)
    assert bench.portrait("model.layers.0.mlp.up_proj").before
    assert len(result.layers) == 21 and result.quality.kl > 0
    assert bench.answers[0].original and bench.answers[0].compressed
    torch.testing.assert_close(loaded.state_dict(), weights, rtol=0, atol=0)
    assert (loaded.config.to_dict(), set(vars(loaded))) == (config, attributes)

    bench.close()
    assert sorted(path.name for path in (here / "workbench-runs").iterdir()) == [".notes", result.folder.name]


@pytest.mark.slow
def test_a_killed_worker_is_reported_and_the_run_can_start_over(new_bench, model, gate, here):
    bench = new_bench(model)
    bench.run()
    psutil.Process(gate.wait_for(1)).kill()
    with pytest.raises(wb.WorkbenchError, match="killed"):
        bench.wait(PATIENCE_SECONDS)
    assert "most likely because memory ran out" in text(section(bench, "run"))
    (kept,) = here.glob("workbench-runs/*")
    assert kept.name.startswith("unfinished-")

    gate.let_through()
    control(bench, "Start over…").click()
    assert kept.exists() and "Its 1 of 3 finished blocks are deleted" in text(bench)
    control(bench, "Start over").click()
    bench.wait(PATIENCE_SECONDS)
    assert "Resumed" not in text(bench) and list(here.glob("workbench-runs/[!.]*")) == [bench.runs[0].folder]


@pytest.mark.slow
def test_the_run_list_deletes_an_unfinished_run(new_bench, model, gate, here):
    bench = new_bench(model, "fp8")
    bench.run()
    gate.wait_for(1)
    bench.stop()
    bench.wait(PATIENCE_SECONDS)
    assert bench.comparison is None and "and unfinished ones" in text(bench) and control(bench, "Resume")
    control(bench, "Delete unfinished runs…").click()
    control(bench, "Cancel").click()
    assert list(here.glob("workbench-runs/unfinished-*"))
    control(bench, "Delete unfinished runs…").click()
    control(bench, "Delete").click()
    assert not list(here.glob("workbench-runs/*")) and "Resume goes on" not in text(bench)
    with pytest.raises(wb.WorkbenchError, match="no stopped run"):
        bench.resume()


@pytest.mark.slow
def test_a_stopped_run_outlives_another_and_resumes_with_its_own_settings(new_bench, model, gate):
    bench = new_bench(model, "fp8", evaluate=False)
    bench.run()
    gate.wait_for(1)
    bench.stop()
    bench.wait(PATIENCE_SECONDS)
    gate.let_through()
    bench.recipe = "w8a16"
    bench.run()
    bench.wait(PATIENCE_SECONDS)
    bench.selected_run = "Run 1"
    control(bench, "Resume it").click()
    bench.wait(PATIENCE_SECONDS)
    assert [run.name for run in bench.runs] == ["Run 2", "Run 1"]
    assert bench.result.recipe == wb.Recipe.load("fp8") and "Resumed after 1 of 3" in text(bench)


@pytest.mark.slow
def test_another_workbench_takes_up_a_run_that_is_going(new_bench, model, gate):
    first = new_bench(model, "fp8", evaluate=False)
    first.run()
    worker = gate.wait_for(1)
    second = new_bench(model, "fp8", evaluate=False)
    second.run()
    assert second.selected_run == "Run 1" and "Run 2" not in text(second)
    until(lambda: len(plotted(second)["layers"]) == 7)
    second.stop()
    second.wait(PATIENCE_SECONDS)
    assert has_ended(worker)

    gate.let_through()
    second.run()
    second.wait(PATIENCE_SECONDS)
    first.wait()
    assert [run.name for run in first.runs] == ["Run 1"] and "Resumed after 1 of 3" in text(first)
    assert plotted(first) == plotted(second) and first.answers == second.answers != []


@pytest.mark.slow
def test_an_earlier_run_of_a_loaded_model_answers_only_beside_that_model(new_bench, model):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    first = new_bench(loaded, "fp8", evaluate=False)
    first.run()
    first.wait(PATIENCE_SECONDS)
    answer = first.answers[0].original
    first.close()

    bench = view(new_bench(loaded), "Runs", "Answers")
    bench.generate("Hello my name is")
    bench.wait(PATIENCE_SECONDS)
    assert bench.answers[0].original == answer
    bench.close()

    loaded.model.norm.weight.data += 1
    bench = new_bench(loaded)
    bench.generate("Hello")
    with pytest.raises(wb.WorkbenchError, match="has moved or changed"):
        bench.wait(PATIENCE_SECONDS)


@pytest.mark.slow
def test_a_loaded_model_that_has_changed_is_not_resumed_from_its_old_copy(new_bench, model, gate):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    first, second = (new_bench(loaded, "fp8", evaluate=False) for _ in range(2))
    first.run()
    gate.wait_for(1)
    with pytest.raises(wb.WorkbenchError, match="Run 1 is compressing this model already"):
        second.run()
    first.stop()
    first.wait(PATIENCE_SECONDS)
    gate.let_through()
    loaded.model.norm.weight.data.fill_(7)
    second.run()
    second.wait(PATIENCE_SECONDS)
    assert (second.result.model.model.norm.weight == 7).all()


@pytest.mark.slow
def test_the_folder_of_runs_may_be_a_link_to_another_disk(new_bench, model, here, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (here / "workbench-runs").symlink_to(disk)
    bench = new_bench(model, "fp8", evaluate=False)
    bench.run()
    bench.wait(PATIENCE_SECONDS)
    assert [run.name for run in wb.runs()] == ["Run 1"] and list(disk.glob(".notes/*/events.jsonl"))
    assert "fp8" in text(section(bench, "runs"))
    bench.generate("Hello", max_new_tokens=0)
    with pytest.raises(wb.WorkbenchError, match="whole number"):
        bench.wait(PATIENCE_SECONDS)
    assert bench.answers[0].compressed, "a refused prompt leaves the earlier answers"
    bench.delete_run(bench.result)
    assert not list(disk.iterdir())


def test_a_mistake_found_by_the_run_is_a_message(new_bench, model, here):
    bench = new_bench(model)
    assert bench.plan
    (here / "workbench-runs").write_text("A file is in the way.")
    bench.run()
    with pytest.raises(wb.WorkbenchError, match="Cannot write"):
        bench.wait(PATIENCE_SECONDS)
    assert "Cannot write" in text(section(bench, "run"))
    assert "Traceback" not in text(bench)


@pytest.mark.slow
def test_the_worker_ends_with_its_kernel_and_leaves_only_its_finished_blocks(model, gate, here, tmp_path):
    script = f"""
import workbench as wb
from tests.ui.gate import Gate, tasks
tasks.compress = Gate({str(tmp_path / "gate")!r}).task
bench = wb.Workbench({model!r}, "fp8", evaluate=False)
bench.run()
bench.wait()
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as kernel:
        try:
            worker = gate.wait_for(1)
            assert list(here.iterdir())
        finally:
            kernel.kill()
    until(lambda: has_ended(worker))
    assert [path.name[:10] for path in here.glob("workbench-runs/*")] == ["unfinished"]


def test_the_plan_shows_what_a_run_has_cached_until_that_is_cleared(new_bench, model, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("WORKBENCH_CACHE_SIZE")
    bench = new_bench(model)
    bench.run()
    bench.wait(PATIENCE_SECONDS)
    view(bench, "Recipe")
    until(lambda: "has 21 solved layers" in text(bench))

    view(bench, "Model and data")
    control(bench, "Clear cache").click()
    assert "Deleted" in text(bench) and wb.cache().bytes == 0 and "solved" not in repr(bench.plan)
    control(bench, "Use the cache").value = False
    assert "not used" in repr(bench.plan)
