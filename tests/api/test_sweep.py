import json
import shutil

import pytest
import torch

import workbench as wb
from tests.runs import in_block, run, stock
from tests.tiny import token_rows
from workbench import cli
from workbench.engine.events import LayerResult, Progress
from workbench.errors import Notice
from workbench.recipe.grid import typed_sweep, variants_of
from workbench.storage.cache import cache_folder

SMALL = {"dataset": token_rows(24), "num_calibration_samples": 8, "evaluation_tokens": 384, "device": "cpu"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(model, recipes, **keywords):
    """The table, and the runs that were begun."""
    events = []
    table = wb.sweep(model, recipes, **SMALL | {"on_event": events.append} | keywords)
    notes = [event.message for event in events if isinstance(event, Notice)]
    return table, [note.partition(": ")[2] for note in notes if note.startswith("Run ")]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_grid_gives_what_its_recipes_give_alone(llama, tmp_path):
    table, begun = sweep(llama, {"num_bits": [4, 8], "group_size": [32, -1]})
    assert begun == [f"num_bits={bits}, group_size={size}" for bits in (4, 8) for size in (32, -1)]
    assert table.is_comparable and sorted(table.name[1:]) == sorted(begun) == sorted(run.name for run in wb.runs())
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    alone = run(llama, wb.GPTQModifier(config_groups={"a": group}, ignore=["lm_head"]), tmp_path / "alone", **SMALL)
    assert weights(alone.folder) == weights(table.entries[begun[0]].folder)
    assert table.paired(begun[2], begun[0]).verdict == "better"


@pytest.mark.parametrize("output_dir", [None, "runs"])
def test_a_stopped_sweep_goes_on_where_it_was(llama, output_dir):
    recipes, seen = ["w8a16", "w4a16", "fp8"], []

    def stop_in_the_second(event):
        seen.append(event)
        if in_block(1)(event) and event.method == "gptq":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        sweep(llama, recipes, on_event=stop_in_the_second, output_dir=output_dir)
    assert "finished 1 of 3 runs" in stop.value.__notes__[-1]
    table, begun = sweep(llama, recipes, output_dir=output_dir)
    assert begun == ["w4a16", "fp8"] and len(table) == 4
    assert "Resumed after 1 of 2 blocks" in str(wb.Result(table.entries["w4a16"].folder))
    assert sweep(llama, recipes, output_dir=output_dir)[1] == []
    assert sweep(llama, ["w4a16"], output_dir=output_dir, dataset=token_rows(24, seed=1))[1] == ["w4a16"]


def test_a_failure_stops_no_other_run(llama):
    def break_fp8(event):
        if isinstance(event, LayerResult) and "fp8" in event.scheme.lower():
            raise RuntimeError("The disk is on fire.")

    with pytest.warns(wb.WorkbenchWarning, match="failed") as caught:
        table, _ = sweep(llama, ["w4a61", "fp8", "w8a16"], on_event=break_fp8)
    assert list(table.name) == ["original", "w8a16"] and len(caught) == 2
    assert "Did you mean 'w4a16'" in table.failures["w4a61"] and "on fire" in table.failures["fp8"]
    assert "fp8 failed" in table.text() and "fp8 failed" in table._repr_html_()
    with pytest.warns(wb.WorkbenchWarning), pytest.raises(wb.WorkbenchError, match=r"Every run.*w4a61"):
        sweep(llama, ["w4a61"])


def test_a_run_that_brought_the_process_down_goes_last(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))

    def die(event):
        if isinstance(event, Progress):
            shutil.copytree(cache_folder(), tmp_path / "as a kill leaves it")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(llama, ["fp8", "w8a16"], on_event=die)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "as a kill leaves it"))
    assert sweep(llama, ["fp8", "w8a16"])[1] == ["w8a16", "fp8"]


def test_a_loaded_model_and_an_iterator_serve_every_run(llama):
    model = stock(llama)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    recipes = {"rounded": "w8a16", "solved": [wb.GPTQModifier(scheme="W4A16")]}
    table, _ = sweep(model, recipes, dataset=iter(token_rows(24)))
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert list(table.verdict[1:]) == ["better", "worse"] and wb.Result(table.folder[2]).data.rows_used == 8


def test_runs_that_hold_out_other_rows_are_compared_on_the_built_in_text(llama):
    table, _ = sweep(llama, {"num_calibration_samples": [4, 16]})
    assert table.is_comparable
    assert all("built-in" in text for text in table["text"])


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        ({"shceme": ["W4A16"]}, "cannot vary 'shceme'. Did you mean 'scheme'"),
        ([], "takes 1 to 256 runs"),
        ({"seed": range(1000), "group_size": range(1000)}, "this one has 1,000,000"),
    ],
)
def test_a_wrong_grid_is_refused_at_once(recipes, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.sweep("no/model", recipes)


def test_a_typed_grid_changes_only_the_steps_that_have_the_setting():
    grid = typed_sweep(["sparse-2of4-w4a16", "w8a8"], ["scheme=W8A16", "mask_structure= 4:8 ,"])
    first, second = variants_of(grid)
    pruning, quantizing = first.recipe().modifiers
    assert (first.name, pruning.mask_structure, quantizing.scheme) == ("sparse-2of4-w4a16", "4:8", "W8A16")
    with pytest.raises(wb.WorkbenchError, match="No step of this recipe takes mask_structure"):
        second.recipe()


def test_the_command_prints_json_and_fails_if_a_run_did(llama, capsys):
    words = ["sweep", str(llama), "-r", "w8a16", "nothing", "--evaluation-tokens", "1024", "--json"]
    assert cli.main(words) == 1
    printed = json.loads(capsys.readouterr().out)
    (result,), row = wb.runs(), printed["runs"][1]
    assert list(printed["failures"]) == ["nothing"] and row["kl"] == result.quality.kl
    assert row["quality"]["kl_interval"] == [row["kl_low"], row["kl_high"]] == list(result.quality.kl_interval)
