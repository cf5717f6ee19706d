import shutil
from dataclasses import replace
from pathlib import Path

import numpy
import pytest

import workbench as wb
from tests.runs import run
from tests.tiny import tiny_checkpoint
from workbench.api.comparison import Comparison
from workbench.api.entries import read_entry

OWN = {"dataset": None, "num_calibration_samples": 4, "max_seq_length": 32, "evaluate": True, "evaluation_tokens": 128}
QUIET = {"on_event": [].append, "device": "cpu"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("compare") / "tiny", tie_word_embeddings=False)


@pytest.fixture(scope="module")
def results(model):
    return {name: run(model, name, model.parent / name, **OWN) for name in ("w4a16", "w8a16", "sparse-50")}


@pytest.fixture
def foreign(results):
    """As another tool would leave it."""
    return Path(shutil.copytree(results["w4a16"].folder, "theirs", ignore=shutil.ignore_patterns("workbench.json")))


def test_the_table_has_the_recorded_figures_a_baseline_and_a_frontier(results):
    events = []
    table = wb.compare(results.values(), on_event=events.append)
    rows = table.set_index("name")
    assert list(rows.index) == ["original", "w8a16", "w4a16", "sparse-50"] and not events
    assert list(rows.frontier) == [False, True, True, False] and table.is_comparable
    for name, result in results.items():
        figures = [result.output_bytes, result.quality.kl, result.quality.perplexity, result.seconds, result.peak_bytes]
        assert list(rows.loc[name, ["bytes", "kl", "perplexity", "seconds", "peak_bytes"]]) == figures
    baseline = [result.source_bytes, 0, result.quality.base_perplexity]
    assert list(rows.loc["original", ["bytes", "kl", "perplexity"]]) == baseline
    assert table.sort_values("bytes").name.iloc[0] == "w4a16" and "<svg" in table._repr_html_()


def test_another_tools_checkpoint_joins_and_all_are_measured_on_one_text_once(results, foreign):
    given, events = [results["w4a16"], foreign], []
    assert not wb.compare(given, measure=False).is_comparable
    rows = wb.compare(given, **QUIET).set_index("name")
    assert rows.kl["theirs"] == pytest.approx(rows.kl["w4a16"]) and rows.kl["theirs"] > 0
    assert wb.compare(given, on_event=events.append).is_comparable and not events


def test_a_checkpoint_without_a_record_needs_its_original_named(model, foreign):
    with pytest.raises(wb.WorkbenchError, match="Name the original with base="):
        wb.compare([foreign])
    text = ["A text of the user's own, " * 20]
    table = wb.compare([foreign], model, text, **QUIET)
    assert table.kl[1] == pytest.approx(wb.evaluate(foreign, model, dataset=text, device="cpu").kl)


def test_two_runs_differ_in_their_recipes_their_layers_and_their_answers(results):
    table = wb.compare(results.values(), **QUIET)
    difference = table.difference("w4a16", results["w8a16"])
    assert {"-W4A16", "+W8A16"} <= {line[0] + line[-5:] for line in difference.lines}
    assert len(difference.layers) == 14 and "14 layers" in difference._repr_html_()
    assert not table.difference("w4a16", "w4a16").lines
    answers = table.answers("Hello", ["w4a16"], max_new_tokens=6)
    assert list(answers) == ["original", "w4a16"]
    assert answers.w4a16["Hello"] == results["w4a16"].generate("Hello", 6)
    with pytest.raises(wb.WorkbenchError, match="w8a16"):
        table.difference("w4a16", "w8a61")


def test_kept_runs_reopen_and_are_deleted_but_no_other_folder_is(model, results):
    with pytest.raises(wb.WorkbenchError, match="nothing to compare"):
        wb.compare()
    kept, damaged = (run(model, "w8a16", None, **OWN) for _ in range(2))
    (damaged.folder / "workbench.json").write_text("{}")
    with pytest.warns(wb.WorkbenchWarning, match="is left out"):
        assert list(wb.compare(**QUIET).name) == ["original", kept.folder.name]
        (found,) = wb.runs()
    saved = found.save("saved")
    found.delete()
    assert not kept.folder.exists() and wb.verify(saved)
    with pytest.raises(wb.WorkbenchError, match="no other folder is deleted"):
        results["w4a16"].delete()
    assert wb.verify(results["w4a16"].folder)


def test_a_name_is_escaped(results):
    table = wb.compare([results["w4a16"].save("<img src=x>")], **QUIET)
    assert "&lt;img" in table._repr_html_() and "<img" not in table._repr_html_()


def test_the_frontier_keeps_a_run_that_the_rows_cannot_tell_from_a_better_one(results):
    entry, noise = read_entry(results["w4a16"]), numpy.random.default_rng(0).normal(0, 0.02, 12)

    def variant(name, size, means):
        rows = {"row_damage": tuple(100 * means), "row_counts": (100,) * 12, "kl": means.mean(), "tokens": 1200}
        return replace(entry, name=name, folder=Path(name), bytes=size, quality=replace(entry.quality, **rows))

    means = numpy.linspace(0.1, 0.25, 12)
    close = means + noise - noise.mean() + 0.003
    entries = [("best", 100, means), ("close", 100, close), ("worse", 100, means * 1.1), ("same", 200, means)]
    table = Comparison.of([[variant(*each) for each in entries]], {})
    rows = table.set_index("name")
    assert rows.kl[["best", "close"]].tolist() == pytest.approx([0.175, 0.178])
    assert set(rows.index[rows.frontier]) == {"best", "close"}
    assert rows.verdict[["close", "worse"]].tolist() == ["cannot tell", "worse"] and rows.against["close"] == "best"
    assert f"about {rows.more_tokens['close']:,} more tokens would tell" in table.text()
    assert table.paired("best", "worse").verdict == "better" and "Quality worse" in " ".join(
        repr(table.difference("best", "worse")).split()
    )


def test_the_same_tokens_in_other_rows_are_not_paired(model, results):
    longer = run(model, "w8a16", "longer", **OWN | {"max_seq_length": 64})
    assert not wb.compare([results["w4a16"], longer], measure=False).is_comparable
    one, other = (
        wb.evaluate(longer, dataset=[{"input_ids": list(range(x, x + size))} for x in range(10, 74, size)], **QUIET)
        for size in (16, 32)
    )
    assert not one.has_same_rows(other) and one.against(other).interval is None
