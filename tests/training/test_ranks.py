"""Two gloo processes on loopback, against one process with twice their batch; and a GPU against the CPU."""

import pytest

import workbench as wb
from tests.runs import distance, launch, logits, run, stock, train, weights_of
from tests.tiny import tiny_checkpoint
from tests.training.on_ranks import CASES, RECIPE, stop_at_five


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny_checkpoint(folder / "source")
    launch("tests.training.on_ranks", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_launched_ranks_give_the_result_of_one_process(launched, tmp_path, out, case):
    alone, shared = train(launched / "source", RECIPE, out, **CASES[case]), wb.Result(launched / case)
    assert list(shared.history.loss.dropna()) == pytest.approx(list(alone.history.loss.dropna()), rel=1e-2)
    start = run(launched / "source", RECIPE.part([0, 1]), tmp_path / "start").folder
    found, wanted, before = (logits(stock(folder)) for folder in (shared.folder, out, start))
    assert distance(found, wanted) < 0.1 * distance(before, wanted)


@pytest.mark.slow
def test_launched_ranks_leave_nothing_else(launched):
    assert {path.name for path in launched.iterdir()} == {*CASES, "source", "never-last-good"}


@pytest.mark.slow
def test_ranks_that_the_call_starts_resume_to_the_same_bytes(launched, tmp_path, out):
    start = run(launched / "source", RECIPE.part([0, 1]), tmp_path / "start").folder
    keywords = {"device": ["cpu", "cpu"], "per_device_train_batch_size": 2, "save_steps": 2, **CASES["whole"]}
    keywords |= {"distill_teacher": stock(launched / "source")}
    with pytest.raises(KeyboardInterrupt):
        train(start, RECIPE.part([2]), out, on_event=stop_at_five, **keywords)
    assert "Resumed after 4 of 10 steps" in repr(train(start, RECIPE.part([2]), out, **keywords))
    train(start, RECIPE.part([2]), tmp_path / "unstopped", **keywords)
    assert weights_of(out) == weights_of(tmp_path / "unstopped")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_trains_as_the_cpu_does(dense, tmp_path, case, precision):
    on_cpu = train(dense, RECIPE, tmp_path / "cpu", **CASES[case]).history.kl.dropna()
    on_gpu = train(dense, RECIPE, tmp_path / "gpu", device="cuda", mixed_precision=precision, **CASES[case])
    assert list(on_gpu.history.kl.dropna()) == pytest.approx(list(on_cpu), rel=0.1) and on_gpu.peak_device_bytes
