import errno
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import workbench as wb
from tests.formats.samples import Sample, assert_same, files_of, plain, quantized, stored
from workbench.engine.saving import repack
from workbench.errors import CheckpointError
from workbench.storage.staging import discard_abandoned, staged

WRITTEN = [".workbench-files.json", "config.json", "model.safetensors"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def small(value):
    return Sample({"value": value}, {f"{name}.weight": torch.full((150,), value) for name in "ab"}, {})


@pytest.fixture
def source(tmp_path):
    return quantized("int4").save(tmp_path / "source")


@pytest.fixture(scope="module")
def killed(tmp_path_factory, pytestconfig):
    root = tmp_path_factory.mktemp("killed")
    arguments = [small(1.0).save(root / "source"), repack(small(2.0).save(root / "older"), root / "old"), root]
    subprocess.run([sys.executable, "-m", "tests.formats.killed", *arguments], check=True, cwd=pytestconfig.rootpath)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("case", ["new", "replace", "replace-in-two-steps"])
def test_a_kill_at_any_step_leaves_the_old_output_or_the_new_one(killed, case):
    def state(attempt):
        return files_of(attempt / "out") if (attempt / "out").exists() else None

    *attempts, last = sorted((killed / case).iterdir())
    before, after = None if case == "new" else files_of(killed / "old"), state(last)
    assert_same(stored(last / "out"), small(1.0).tensors)
    assert names(last) == ["out"]

    states = [state(attempt) for attempt in attempts]
    may_be_absent = case != "replace" or sys.platform != "linux"
    assert before in states and after in states
    assert all(found in (before, after) or (found is None and may_be_absent) for found in states)
    for attempt in attempts:
        discard_abandoned(attempt / "out")
        assert state(attempt) in (before, after)
        assert names(attempt) in ([], ["out"])


def test_the_next_save_clears_what_a_killed_one_left(tmp_path, source):
    (tmp_path / ".out.workbench-partial").mkdir()
    (tmp_path / ".out.workbench-partial" / "model-00001-of-00009.safetensors").touch()
    (tmp_path / ".out.workbench-lock").touch()
    assert names(wb.decompress(source, tmp_path / "out")) == WRITTEN
    assert names(tmp_path) == ["out", "source"]


@contextmanager
def room_for(size):
    """The system refuses to let any file grow beyond `size`, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [100, 50_000, 200_000])
@pytest.mark.parametrize("safe", [True, False])
def test_a_full_disk_leaves_the_old_output(tmp_path, source, size, safe, tmp_path_factory):
    output = repack(small(2.0).save(tmp_path_factory.mktemp("old") / "model"), tmp_path / "out")
    before = files_of(output)
    with pytest.raises(CheckpointError, match="Free some space"), room_for(size):
        repack(source, output, overwrite=True, save_compressed=False, safe_serialization=safe)
    assert files_of(output) == before
    assert names(tmp_path) == ["out", "source"]


def test_a_full_disk_leaves_no_new_folder(tmp_path, source):
    with pytest.raises(CheckpointError, match="Free some space"), room_for(50_000):
        wb.decompress(source, tmp_path / "new" / "deep" / "out")
    assert names(tmp_path) == ["source"]


def test_a_disk_that_turns_out_full_only_when_flushed(tmp_path, source, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="No space left"):
        wb.decompress(source, tmp_path / "out")
    assert names(tmp_path) == ["source"]


def test_an_interrupt_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "out", overwrite=False) as folder:
        (folder / "config.json").touch()
        raise KeyboardInterrupt
    assert names(tmp_path) == []


def test_replacing_needs_overwrite_and_keeps_nothing_stale(tmp_path, source):
    (plain().save(tmp_path / "old") / "tokenizer.json").write_text("{}")
    output = repack(tmp_path / "old", tmp_path / "out", max_shard_size="100kB")
    assert {"tokenizer.json", "model.safetensors.index.json"} < set(names(output))
    before = files_of(output)
    with pytest.raises(CheckpointError, match="overwrite=True"):
        wb.decompress(source, output)
    assert files_of(output) == before
    assert names(wb.decompress(source, output, overwrite=True)) == WRITTEN


@pytest.mark.parametrize("foreign", ["thesis.tex", "notes/config.json", "optimizer.pt", ".git/HEAD"])
def test_a_folder_with_other_files_is_never_replaced(tmp_path, source, foreign):
    output = wb.decompress(source, tmp_path / "out")
    (output / foreign).parent.mkdir(exist_ok=True)
    (output / foreign).write_text("mine")
    before = files_of(output)
    with pytest.raises(CheckpointError, match=f"its own and unchanged.*{foreign}"):
        wb.decompress(source, output, overwrite=True)
    assert files_of(output) == before


@pytest.mark.parametrize("way", ["itself", "a link to it", "its parent", "what its files link to"])
def test_the_source_is_never_replaced(tmp_path, source, way):
    before, output, other = files_of(source), source, tmp_path / "other"
    if way == "a link to it":
        (output := other).symlink_to(source)
    elif way == "its parent":
        output = tmp_path
    elif way == "what its files link to":
        other.mkdir()
        for path in source.iterdir():
            (other / path.name).symlink_to(path)
        source = other
    with pytest.raises(CheckpointError, match="holds the source"):
        wb.decompress(source, output, overwrite=True)
    assert files_of(source) == before


def test_a_tokenizer_that_was_saved_first_stays_where_the_source_has_none(tmp_path, source):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "tokenizer.json").write_text("mine")
    assert (wb.decompress(source, tmp_path / "out") / "tokenizer.json").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.gguf", "Q4.GGUF", "model.safetensors", "model.onnx", "model.tar.gz"])
def test_a_folder_is_not_named_like_a_file_of_another_format(tmp_path, source, name):
    with pytest.raises(CheckpointError, match="without that suffix"):
        wb.decompress(source, tmp_path / name)
    assert names(wb.decompress(source, tmp_path / "model-v1.5")) == WRITTEN
    assert names(tmp_path) == ["model-v1.5", "source"]


def test_a_file_and_the_current_folder_are_no_outputs(tmp_path, source, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path / "here")
    for output, message in [(".", "the current folder"), ("../file", "is a file"), ("../file/out", "Cannot write")]:
        with pytest.raises(CheckpointError, match=message):
            wb.decompress(source, output, overwrite=True)


def test_a_second_writer_is_refused_and_leaves_the_first_alone(tmp_path, source):
    with staged(tmp_path / "out", overwrite=False) as folder:
        (folder / "config.json").touch()
        with pytest.raises(CheckpointError, match="Another run is writing"):
            wb.decompress(source, tmp_path / "out")
        discard_abandoned(tmp_path / "out")
    assert names(tmp_path / "out") == ["config.json"]


def test_files_that_appear_meanwhile_cost_neither_them_nor_the_result(tmp_path):
    output = tmp_path / "out"
    with pytest.raises(CheckpointError, match="changed meanwhile") as raised, staged(output, overwrite=True) as folder:
        (folder / "config.json").touch()
        output.mkdir()
        (output / "thesis.tex").touch()
    (rescued,) = tmp_path.glob("out-*")
    assert str(rescued) in str(raised.value)
    assert (names(output), names(rescued)) == (["thesis.tex"], ["config.json"])
