"""The queue, and the Compare tab's sweep, tasks and report."""

import json

import pytest

import workbench as wb
from tests.ui.gate import PATIENCE_SECONDS, until
from tests.ui.screen import control, markup, section, text, view

pytestmark = pytest.mark.slow


def states(bench):
    return {run.name: run.state for run in bench._runs.store.runs.values()}


def test_a_queue_outlasts_a_failure_waits_after_stop_and_fills_the_chart(new_bench, model, gate):
    bench = new_bench(model, "w8a16", evaluation_tokens=512)
    too_wide = wb.GPTQModifier(config_groups={"a": {"weights": {"num_bits": 4, "group_size": 48}}})
    recipes = {"typo": "w4a61", "too wide": too_wide, "four": "w4a16", "spare": "fp8"}
    bench.sweep(recipes)
    gate.wait_for(1)
    assert states(bench) == {"typo": "failed", "too wide": "failed", "four": "running", "spare": "queued"}
    assert "Running: four. Queued: spare. Failed: typo; too wide." in text(section(bench, "compare"))
    assert bench.plan
    control(bench, "Queue").click()
    bench.recipe = "fp8"  # The queued run keeps the settings that it was given.
    bench.delete_run("spare")

    bench.stop()
    bench.wait(PATIENCE_SECONDS)
    assert states(bench) == {"typo": "failed", "too wide": "failed", "four": "stopped", "Run 5": "queued"}
    assert control(bench, "Run the queue")
    gate.let_through()
    bench.sweep(["w4a16"])
    until(lambda: markup(section(bench, "compare")).count('class="wb-interval"') >= 1)
    bench.wait(PATIENCE_SECONDS)
    assert list(bench.comparison.name) == ["original", "Run 5", "four"]
    assert markup(section(bench, "compare")).count('class="wb-interval"') == 2
    assert "Resumed after 1 of 3" in str(bench.runs[0]) and "int8" in str(bench.runs[1])
    bench.sweep(["w4a16"])
    assert len(bench.runs) == 2 and "queued" not in states(bench).values() and not bench._state.job


def test_the_forms_sweep_measure_and_report(new_bench, model, here):
    rows = [{"prompt": f"<b>{n}</b> is", "choices": [f"x{n}", f"y{n}"], "answer": f"x{n}"} for n in range(30)]
    (here / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    bench = view(new_bench(model, "w4a16", evaluation_tokens=512), "Compare")
    control(bench, "Queue the runs").click()
    assert "There is nothing to sweep" in text(section(bench, "compare"))
    control(bench, "Grid").value = "num_bits = 2, 8; group_size=32"
    control(bench, "Queue the runs").click()
    bench.wait(PATIENCE_SECONDS)
    assert list(bench.comparison.verdict[1:]) == ["better", "worse"]

    control(view(bench, "Text and tasks"), "Tasks").value = "quiz.jsonl"
    control(bench, "Rows of a task").value = "20"
    control(bench, "Measure all runs").click()
    bench.wait(PATIENCE_SECONDS)
    (task,) = wb.evaluate(bench.result, tasks=wb.Task("quiz.jsonl", limit=20), evaluation_tokens=64).tasks.values()
    assert bench.comparison.set_index("name")[f"{task.name} accuracy"][bench.selected_run] == task.accuracy
    shown = section(view(bench, "Runs", "Result"), "result")
    assert "Where it changed most" in text(shown) and task.summary().title in text(shown)
    assert bench.result.quality.figures()[0].ends in text(shown)

    control(view(bench, "Compare", "Report"), "Most KL").value = "much"
    control(bench, "Write the report").click()
    assert "is not a number" in text(section(bench, "compare"))
    control(bench, "Most KL").value = "0.01"
    control(bench, "Write the report").click()
    bench.wait(PATIENCE_SECONDS)
    page = (here / "report.html").read_text()
    assert "Recommended num_bits=8" in text(section(bench, "compare")) and "num_bits=8 is the best so far" in page
    assert "20 rows" in page and "&lt;b&gt;" not in page
