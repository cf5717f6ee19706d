"""Two gloo processes on loopback, against one process."""

import json

import psutil
import pytest
from safetensors.torch import load_file

import workbench as wb
from tests.engine.on_ranks import CASES
from tests.runs import distance, launch, logits, run, stock, weights_of
from tests.tiny import tiny_checkpoint, tiny_model
from workbench.engine.events import Progress

TWO = ["cpu", "cpu"]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for family in ("llama", "mixtral"):
        tiny_checkpoint(folder / family, family, num_hidden_layers=3)
    launch("tests.engine.on_ranks", folder)
    return folder


def assert_as_one_process(shared, alone, source):
    """Sums in another order tip a few roundings, so the two differ far less than either does from the source."""
    assert json.loads((shared.folder / "workbench.json").read_text())["ranks"] == 2
    columns = ["name", "method", "tokens", "routed_tokens"]
    assert shared.layers[columns].equals(alone.layers[columns])
    assert list(shared.layers.error) == pytest.approx(list(alone.layers.error), rel=0.05)
    found, wanted, original = (logits(stock(folder)) for folder in (shared.folder, alone.folder, source))
    assert distance(found, original) == pytest.approx(distance(wanted, original), rel=0.15)
    ours, theirs = (load_file(result.folder / "model.safetensors") for result in (shared, alone))
    if static := [key for key in ours if key.endswith(("input_scale", "k_scale", "v_scale"))]:
        assert [float(ours[key]) for key in static] == pytest.approx([float(theirs[key]) for key in static], rel=0.03)
    else:  # Rounded activations make any difference as large as their own noise.
        assert distance(found, wanted) < 0.7 * distance(original, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_launched_ranks_give_the_result_of_one_process(launched, out, case):
    family, recipe, keywords = CASES[case]
    alone = run(launched / family, recipe, out, **keywords)
    assert_as_one_process(wb.Result(launched / case), alone, launched / family)
    if case == "no data":
        assert weights_of(launched / case) == weights_of(out)


@pytest.mark.slow
def test_launched_ranks_leave_nothing_else_and_can_work_apart(launched):
    assert {path.name for path in launched.iterdir()} == {*CASES, "llama", "mixtral", "alone-0", "alone-1"}


@pytest.mark.slow
def test_a_rank_that_dies_ends_the_run_with_its_cause_and_the_run_resumes(launched, tmp_path):
    def kill(event):
        if isinstance(event, Progress) and event.detail.endswith(".2"):
            (rank,) = set(psutil.Process().children()) - earlier_children
            rank.kill()

    earlier_children = set(psutil.Process().children())
    source, out = launched / "llama", tmp_path / "out"
    with pytest.raises(wb.WorkbenchError, match=r"(?s)Rank 1 was killed.*2 of 3 blocks are finished"):
        run(source, "w4a16", out, device=TWO, on_event=kill)
    assert "Resumed after 2 of 3" in repr(run(source, "w4a16", out, device=TWO))
    assert weights_of(out) == weights_of(launched / "gptq")
    assert list(tmp_path.iterdir()) == [out]


def test_a_loaded_model_is_shared_out_and_changed_in_place(tmp_path):
    model, source = tiny_model(), tiny_checkpoint(tmp_path / "source")
    shared = run(model, "w4a16", tmp_path / "shared", device=TWO)
    assert_as_one_process(shared, run(source, "w4a16", tmp_path / "alone"), source)
    assert distance(logits(model), logits(stock(shared.folder))) < 1e-5
    assert not list(shared.folder.glob(".*"))


@pytest.mark.slow
def test_another_ranks_error_is_quoted(tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = float("nan")
    model.save_pretrained(tmp_path / "source")
    with pytest.raises(wb.WorkbenchError, match=r"Rank 1 failed: model\.layers\.1\.mlp\.up_proj.*NaN"):
        run(tmp_path / "source", "fp8", tmp_path / "out", device="cpu,cpu")
