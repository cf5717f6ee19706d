"""Tasks in every call, the recommendation and the report."""

import json
import re
import shlex
from html import unescape
from pathlib import Path

import numpy
import pytest

import workbench as wb
from tests.formats.samples import files_of
from tests.runs import run
from tests.tiny import tiny_checkpoint
from tests.ui.lab import browser_page
from workbench import cli
from workbench.api.recommendation import Candidate, recommend
from workbench.quality.accuracy import TaskResult
from workbench.quality.figures import Quality
from workbench.quality.intervals import mean_interval

MARKER = "zq7secret"
ATTACK = "<img src=x onerror=document.title=1>"
QUIET = {"on_event": [].append, "device": "cpu"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A model, rows, and a task whose right answers are the model's own."""
    home = tmp_path_factory.mktemp(MARKER)
    model = tiny_checkpoint(home / "tiny", tie_word_embeddings=False)
    rows = [{"text": f"{MARKER} {number:02} {MARKER} {MARKER}."} for number in range(40)]
    (home / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    choices = [{"prompt": f"{MARKER}{ATTACK} {n}", "choices": [f"x{n}", f"y{n}"], "answer": f"x{n}"} for n in range(60)]
    (home / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in choices))
    return model.parent


@pytest.fixture(scope="module")
def results(home):
    keywords = {"dataset": home / "rows.jsonl", "num_calibration_samples": 8, "evaluate": True}
    recipes = {"w8a16": "w8a16", "w4a16": "w4a16", ATTACK: "MagnitudePruningModifier: {sparsity: 0.9}"}
    return {
        name: run(home / "tiny", x, home / name, tasks=[home / "quiz.jsonl"], **keywords) for name, x in recipes.items()
    }


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(report):
    return " ".join(unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", Path(report).read_text(), flags=re.S)).split())


def test_a_run_an_evaluation_and_a_comparison_agree_on_a_task(home, results, capsys):
    result, quiz = results[ATTACK], home / "quiz.jsonl"
    (task,) = result.quality.tasks.values()
    assert task.rows == 60 and len(task.flips) == task.lost + task.gained > 0
    assert wb.evaluate(result, tasks=[quiz], **QUIET).tasks == {task.name: task}
    table = wb.compare(results.values(), tasks=quiz, **QUIET)
    assert table.set_index("name")[f"{task.name} accuracy"][["original", ATTACK]].tolist() == [
        task.base_accuracy,
        task.accuracy,
    ]
    assert (
        table.difference("w8a16", ATTACK).tasks[task.name].base_scores
        == results["w8a16"].quality.tasks[task.name].scores
    )
    assert cli.main(["evaluate", str(result.folder), "--task", str(quiz), "--task-rows", "10", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tasks"][task.name]["scores"] == list(task.scores[:10])


def test_the_checkpoint_has_the_figures_and_only_this_machine_the_text(results, monkeypatch, tmp_path):
    result = results[ATTACK]
    assert result.quality.changes and MARKER in wb.Result(result.folder)._repr_html_()
    record = json.loads((result.folder / "workbench.json").read_text())
    assert "changes" not in record["quality"] and not any(
        MARKER.encode() in x for x in files_of(result.folder).values()
    )
    card = unescape((result.folder / "README.md").read_text())
    assert all(f"{name}: {value}" in card for name, value in result.quality.facts())
    assert f"KV cache: {dict(wb.serving(result).facts())['KV cache']}" in card
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    again = wb.Result(result.folder).quality
    assert again == result.quality.without_text() and not again.changes


def test_a_wrong_task_is_refused_before_the_run_and_a_failing_one_costs_no_checkpoint(llama, out):
    events = []
    with pytest.raises(wb.WorkbenchError, match=r"missing\.csv"):
        wb.oneshot(llama, "w4a16", output_dir=out, tasks=["missing.csv"], on_event=events.append)
    assert not events and not out.exists()
    task = wb.Task([{"prompt": "a", "answer": "b"}], scoring=lambda answer, expected: 1 / 0, max_new_tokens=1)
    with pytest.warns(wb.WorkbenchWarning, match="division by zero"):
        result = run(llama, "w8a16", out, tasks=task, evaluate=True)
    assert wb.verify(out) and result.quality.tasks == {} and "tasks could not be measured" in result.warnings[-1]


@pytest.fixture(scope="module")
def report(home, results):
    return wb.report(results.values(), home / "out/report.html", memory="24GB", context=256, prompts=[ATTACK], **QUIET)


def test_the_report_has_every_part_with_the_runs_own_figures(report, results):
    text = text_of(report)
    assert f"{report.recommendation.name} is the best so far" in text
    assert " ".join(report.recommendation.reasons) in text
    for name, result in results.items():
        assert result.quality.figures()[0].with_interval in text and " ".join(result.recipe.to_yaml().split()) in text
        assert result.layers.nlargest(1, "error").name.item() in text
        assert all(value in text for _, value in wb.serving(result, "24GB", 256).facts())
        assert all(dict(task.summary().facts)["Change"] in text for task in result.quality.tasks.values())
        assert f"workbench rerun {shlex.quote(name)}" in text
    assert " ".join(results["w8a16"].generate(ATTACK).split()) in text
    assert json.loads(cli.flags.as_json(report.to_dict()))["recommendation"]["name"] == report.recommendation.name


def test_rows_go_in_only_on_request(report, results):
    assert MARKER not in text_of(report) and "changed most" not in text_of(report)
    quoting = wb.report(results.values(), include_rows=True, prompts=[], **QUIET)
    assert f"{MARKER}{ATTACK}" in text_of(quoting) and "changed most" in text_of(quoting)
    assert "<img" not in quoting.path.read_text()


@pytest.mark.slow
def test_a_browser_shows_it_without_a_request_and_text_stays_text(report):
    with browser_page() as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(report.path.as_uri())
        assert requested == [report.path.as_uri()] and page.title() == "Compressing tiny"
        assert page.locator("img, script").count() == 0 and page.get_by_text(ATTACK).count() > 3
        assert page.locator(".wb-interval").count() == 3
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_its_command_repeats_the_run(home, results, monkeypatch, capsys):
    monkeypatch.chdir(home)
    assert cli.main(["report", "w4a16", "--no-samples", "-o", "one.html", "--json"]) == 0
    (command,) = re.findall(
        r'<pre class="command">(.*?)</pre>', Path(json.loads(capsys.readouterr().out)["path"]).read_text()
    )
    assert cli.main(shlex.split(unescape(command))[1:]) == 0


def test_only_an_earlier_report_is_replaced(results):
    Path("mine.html").write_text("Mine")
    for path, message in (("mine.html", "is no report"), ("notes.txt", "not the name of an HTML file")):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.report(results.values(), path)
    assert Path("mine.html").read_text() == "Mine"
    wb.report(results["w8a16"], "mine.html", overwrite=True, prompts=[], **QUIET)
    assert wb.report(results.values(), "mine.html", memory="1MB", prompts=[], **QUIET).recommendation.name is None
    assert "No run will do" in text_of("mine.html")


def candidate(size, kl, lost=None, rows=1000, right=800, fits=None):
    """Every row of the KL has some noise of its own. The original gets `right` rows of the task right."""
    sums = tuple(100 * kl * numpy.random.default_rng(size).normal(1, 0.05, 16))
    scores = [[1.0] * count + [0.0] * (rows - count) for count in (right - (lost or 0), right)]
    tasks = {} if lost is None else {"quiz": TaskResult.of("quiz", "exact", *scores, "x")}
    figures = {"row_damage": sums, "row_counts": (100,) * 16, "kl_interval": mean_interval(sums, [100] * 16)}
    return Candidate(size, Quality(sum(sums) / 1600, 1, 1, 1, 1600, "", fingerprint="x", tasks=tasks, **figures), fits)


@pytest.mark.parametrize(
    ("small", "large", "limits", "chosen", "words"),
    [
        ({"kl": 0.1}, {"kl": 0.01}, {}, "large", "nearest to the original"),
        ({"kl": 0.101}, {"kl": 0.1}, {}, "small", "cannot tell them apart"),
        ({"kl": 0.1, "fits": True}, {"kl": 0.01, "fits": False}, {}, "small", "estimated to fit"),
        ({"kl": 0.1}, {"kl": 0.01}, {"max_kl": 0.2}, "small", "smallest run"),
        ({"kl": 0.1}, {"kl": 0.01}, {"max_kl": 0.001}, None, "ruled out"),
        ({"kl": 0.1, "lost": 3}, {"kl": 0.01, "lost": 0}, {}, "small", "at most 2 points"),
        ({"kl": 0.1, "lost": 80}, {"kl": 0.01, "lost": 0}, {}, "large", "at most 2 points"),
        ({"kl": 0.1, "lost": 80}, {"kl": 0.01, "lost": 0}, {"max_drop": 0.15}, "small", "at most 15 points"),
        ({"kl": 3, "lost": 0}, {"kl": 0.01, "lost": 0}, {}, "large", "smallest run"),
        ({"kl": 0.1, "lost": 0, "right": 0}, {"kl": 0.01, "lost": 0, "right": 0}, {}, "large", "too little"),
        (*({"kl": kl, "lost": 0, "rows": 20, "right": 15} for kl in (0.1, 0.01)), {}, "large", "More rows"),
    ],
)
def test_the_recommendation_follows_the_evidence(small, large, limits, chosen, words):
    found = recommend({"small": candidate(1, **small), "large": candidate(2, **large)}, **limits)
    assert found.name == chosen and words in " ".join(found.reasons)
    assert set(found.others) == {"small", "large"} - {chosen}
