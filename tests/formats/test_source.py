import json
from datetime import date

import pytest
import torch

from tests.formats.samples import assert_same, plain
from workbench.errors import CheckpointError
from workbench.storage.source import open_checkpoint


def read(folder):
    return {name: tensor.read() for name, tensor in open_checkpoint(folder).tensors.items()}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_with_ties_views_and_strides(tmp_path, zipped):
    buffer = torch.arange(48.0).view(6, 8)
    tensors = {"whole": buffer, "tied": buffer, "rows": buffer[2:4], "columns": buffer[:, 3:5], "turned": buffer.t()}
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_same(read(tmp_path), tensors)
    found = open_checkpoint(tmp_path).tensors
    assert found["tied"] is found["whole"]
    assert torch.equal(found["turned"].rows(2, 5), buffer.t()[2:5])


@pytest.mark.parametrize(
    ("content", "message"),
    [({"saved": date(2020, 1, 1)}, "could run code"), ({"model": {"weight": torch.ones(1)}}, "not a flat dict")],
)
def test_a_pickle_of_anything_but_tensors_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


def test_a_truncated_pickle_is_refused(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save(plain().tensors, path)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(CheckpointError, match="truncated"):
        open_checkpoint(tmp_path)


def test_safetensors_are_preferred_to_a_pickle(tmp_path):
    folder = plain().save(tmp_path / "model")
    torch.save({"other": torch.ones(1)}, folder / "pytorch_model.bin")
    assert_same(read(folder), plain().tensors)


@pytest.mark.parametrize("shard", ["../model.safetensors", "sub\\model.safetensors", "..", ""])
def test_a_shard_name_never_leaves_its_folder(tmp_path, shard):
    folder = plain().save(tmp_path / "outer") / "inner"
    folder.mkdir()
    index = {"weight_map": dict.fromkeys(plain().tensors, shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match="not a file in its folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "{}", "has no weights"),
        ("adapter_config.json", "{}", "is an adapter"),
        ("model.gguf", "", "GGUF"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors", "", "truncated"),
        ("model.safetensors", "<html>Not found</html>", "does not start with a safetensors header"),
    ],
)
def test_a_folder_of_something_else_is_named_for_what_it_is(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


def test_a_wrong_path_gets_the_right_one(tmp_path):
    folder = plain().save(tmp_path / "model")
    with pytest.raises(CheckpointError, match=f"Did you mean '{folder}'"):
        open_checkpoint(tmp_path / "modle")
    with pytest.raises(CheckpointError, match=f"Pass the checkpoint's folder, {folder}"):
        open_checkpoint(folder / "model.safetensors")


def test_a_shard_that_changes_after_opening_is_an_error_and_not_noise(tmp_path):
    folder = plain().save(tmp_path / "model")
    tensor = open_checkpoint(folder).tensors["model.norm.weight"]
    (folder / "model.safetensors").write_bytes(b"short")
    with pytest.raises(CheckpointError, match="ends early"):
        tensor.read()
    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="moved or deleted"):
        tensor.read()
