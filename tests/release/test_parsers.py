import json

import pytest

import workbench as wb
from tests.release import fuzz


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", fuzz.PARSERS)
def test_the_inputs_are_read_before_they_are_damaged(name):
    parser = fuzz.PARSERS[name]
    assert [error for text in parser.good_inputs for error in parser.read(text)] == []


@pytest.mark.parametrize("name", fuzz.PARSERS)
def test_only_our_own_errors_come_out(name):
    fuzz.batch(name, 40, is_seeded=True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"notices": [{"level": "note"}]}, "notices.0.message"),
        ({"original": {"name": "tiny", "revision": []}}, "original.revision"),
        ({"quality": 7}, "quality"),
        ({"seconds": float("nan")}, "seconds"),
        ({"peak_bytes": 10**400}, "18 digits"),
        ({"device": "\ud800"}, "JSON"),
    ],
)
def test_a_damaged_record_is_refused_by_its_field(change, named):
    record = json.loads((fuzz.STORED / "workbench.json").read_text()) | change
    with pytest.raises(wb.WorkbenchError, match=f"is damaged .*{named}"):
        wb.Result(fuzz.stored_with("workbench.json", json.dumps(record)))


@pytest.mark.parametrize(("change", "said"), [({"key": {}}, "no such layer"), ({"sparsity": 10**400}, "no readable")])
def test_a_damaged_layer_of_the_record_is_a_problem_for_verify(change, said):
    record = json.loads((fuzz.STORED / "workbench.json").read_text())
    record["plan"]["layers"][1] |= change
    (problem,) = wb.verify(fuzz.stored_with("workbench.json", json.dumps(record)), architecture=False).problems
    assert said in problem


def test_an_original_with_a_name_too_long_for_a_file_is_compared():
    record = json.loads((fuzz.STORED / "workbench.json").read_text()) | {"original": {"name": "x" * 300}}
    table = wb.compare([fuzz.stored_with("workbench.json", json.dumps(record))], measure=False)
    assert set(table.original) == {"x" * 300}
