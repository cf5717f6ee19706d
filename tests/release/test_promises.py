"""Released names keep working, and what users have stored keeps opening."""

import json
import shutil

import pytest
import torch

import workbench as wb
from tests.release.fuzz import STORED
from tests.release.public_names import PINNED, REFERENCE, documented, public_names
from tests.runs import run, stock
from tests.tiny import tiny_checkpoint


def test_the_public_names_are_the_pinned_ones():
    assert list(public_names()) == PINNED.read_text().splitlines()


def test_the_reference_has_every_name_and_its_members_exist(tmp_path):
    assert [name for name in wb.__all__ if f"`wb.{name}" not in REFERENCE.read_text()] == []
    model = tiny_checkpoint(tmp_path / "tiny")
    for value in (wb.Recipe.load("fp8"), wb.plan(model, "fp8"), run(model, "fp8", tmp_path / "out")):
        assert [name for name in documented(type(value).__name__) if not hasattr(value, name)] == []


@pytest.mark.parametrize("reader", ["transformers", "load", "decompress"])
def test_the_stored_checkpoint_gives_the_logits_that_it_gave(reader, tmp_path):
    folder = wb.decompress(STORED, tmp_path / "dense") if reader == "decompress" else STORED
    model = wb.load(folder, dtype="float32") if reader == "load" else stock(folder)
    with torch.no_grad():
        logits = model(torch.arange(6, 14)[None]).logits[0, -1, :4]
    assert logits.tolist() == pytest.approx([0.0009, -0.2489, -0.7166, -0.2455], abs=5e-3)


def test_the_stored_record_and_recipe_open_whole():
    result, record = wb.Result(STORED), json.loads((STORED / "workbench.json").read_text())
    assert wb.verify(STORED) and record["format_version"] == 1
    assert vars(result.quality).items() >= record["quality"].items() and result.quality.task == "generation"
    assert {name: getattr(result.data, name) for name in record["data"]} == record["data"]
    assert [vars(notice) for notice in result.notices] == record["notices"]
    for table in ("layers", "history"):
        assert json.loads(getattr(result, table).to_json(orient="records", double_precision=15)) == [
            pytest.approx(row) for row in record[table]
        ]
    assert list(result.stages.name) == ["pruning", "training", "quantization"]
    assert (result.output_bytes, result.seconds) == (25_648, record["seconds"])
    assert result.recipe.to_yaml() == (STORED / "recipe.yaml").read_text()


def test_todays_record_has_every_field_of_the_stored_one(tmp_path):
    result = run(tiny_checkpoint(tmp_path / "tiny"), "w4a16", tmp_path / "out", evaluate=True, evaluation_tokens=48)
    then, now = (json.loads((folder / "workbench.json").read_text()) for folder in (STORED, result.folder))
    for part in (lambda x: x, lambda x: x["layers"][0], lambda x: x["plan"]["layers"][0], lambda x: x["data"]):
        assert part(then).keys() <= part(now).keys()


def test_a_record_from_a_later_release_asks_for_an_upgrade_and_spares_the_weights(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "later")
    (folder / "workbench.json").write_text('{"format_version": 2}')
    with pytest.raises(wb.WorkbenchError, match="Upgrade Workbench"):
        wb.Result(folder)
    assert wb.load(folder).config.num_hidden_layers == 1
