import json

import pytest

import workbench as wb
from tests.release import fuzz


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", fuzz.PARSERS)
def test_only_our_own_errors_come_out(name):
    fuzz.batch(name, 40, is_seeded=True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"notices": [{"level": "note"}]}, "notices.0.message"),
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
