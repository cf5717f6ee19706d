"""Activations reach the disk only once saving them costs next to nothing, and a run still resumes to the same bytes."""

import itertools
import time
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.runs import finish, in_block, run, stop, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench.engine import activations as activation_cache
from workbench.engine import resume
from workbench.engine.block import BlockCompressor
from workbench.engine.commits import BlockCommits
from workbench.models.runner import SequentialRunner

BLOCKS = 6
IN_SEQUENCE = wb.GPTQModifier(scheme="W4A16", sequential_update=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("saving") / "source", num_hidden_layers=BLOCKS)


@pytest.fixture
def saved(monkeypatch):
    """The block of each file of activations that is written."""
    blocks, write = [], activation_cache._write
    monkeypatch.setattr(
        activation_cache, "_write", lambda file, x: blocks.append(int(file.parent.name)) or write(file, x)
    )
    return blocks


def let_blocks_take(monkeypatch, seconds):
    """By the save schedule's clock, which stands still otherwise."""
    clock, block = SimpleNamespace(now=time.monotonic()), BlockCompressor.compress

    def slow(self, index):
        block(self, index)
        clock.now += seconds

    monkeypatch.setattr(BlockCompressor, "compress", slow)
    monkeypatch.setattr(resume, "time", SimpleNamespace(monotonic=lambda: clock.now))


def kill_in(block, monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(BlockCommits, "save_on_stop", lambda self: None)
        stop(in_block(block), *arguments)


@pytest.mark.parametrize("recipe", ["w4a16", IN_SEQUENCE], ids=["at once", "in sequence"])
@pytest.mark.parametrize(("seconds", "blocks"), [(9, []), (25, [3]), (60, [1, 2, 3, 4, 5])])
def test_they_are_saved_at_most_once_a_minute(source, out, monkeypatch, saved, recipe, seconds, blocks):
    let_blocks_take(monkeypatch, seconds)
    run(source, recipe, out)
    assert saved == blocks


def test_they_are_saved_less_often_where_that_would_take_more_than_its_share(source, out, monkeypatch, saved):
    let_blocks_take(monkeypatch, 60)
    size = 16 * 48 * 64 * 4
    monkeypatch.setattr(resume, "DISK_BYTES_PER_SECOND", size / (0.03 * 4 * 60))  # Three per cent of four blocks.
    run(source, "w4a16", out)
    assert saved == [5]


@pytest.mark.parametrize(
    ("recipe", "seconds", "worked_on"),
    [("w4a16", 0, [5]), ("w4a16", 25, [5]), (IN_SEQUENCE, 25, [3, 4, 5]), (IN_SEQUENCE, 0, list(range(BLOCKS)))],
    ids=["from the tokens", "from saved activations", "in sequence, from saved activations", "in sequence, anew"],
)
def test_a_killed_run_recomputes_what_it_has_not_saved(source, tmp_path, monkeypatch, recipe, seconds, worked_on):
    whole = run(source, recipe, tmp_path / "whole")
    let_blocks_take(monkeypatch, seconds)
    kill_in(5, monkeypatch, source, recipe, tmp_path / "out")
    resumed, found = finish(source, recipe, tmp_path / "out")
    assert found == worked_on and weights_of(resumed.folder) == weights_of(whole.folder)
    assert resumed.layers.equals(whole.layers)


@pytest.mark.parametrize("recipe", [IN_SEQUENCE, "w3a16"], ids=["in sequence", "beside the original"])
def test_a_run_that_is_stopped_saves_what_it_could_not_recompute(tmp_path, recipe):
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=3)
    whole = run(source, recipe, tmp_path / "whole")
    stop(in_block(2), source, recipe, tmp_path / "out")
    resumed, worked_on = finish(source, recipe, tmp_path / "out")
    assert worked_on[-1:] == [2] and "Resumed after 2 of 3" in repr(resumed)
    assert weights_of(resumed.folder) == weights_of(whole.folder)


def test_a_pass_that_runs_out_of_memory_halfway_recomputes_the_inputs_that_it_has_replaced(
    source, tmp_path, monkeypatch
):
    data, call, calls = {"dataset": token_rows(16), "batch_size": 4}, SequentialRunner.run_on_device, itertools.count()
    usual = run(source, "w4a16", tmp_path / "usual", **data)

    def failing_once(self, index, batch):
        if index == 3 and batch.samples.ids.shape == (4, 48) and next(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return call(self, index, batch)

    monkeypatch.setattr(SequentialRunner, "run_on_device", failing_once)
    shrunk = run(source, "w4a16", tmp_path / "shrunk", **data)
    assert "at most 2 of 4 rows" in repr(shrunk) and set(shrunk.layers.tokens) == {16 * 48}
    assert list(shrunk.layers.error) == pytest.approx(list(usual.layers.error), rel=0.02)
