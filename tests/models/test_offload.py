"""Saving and filling models whose tensors are offloaded, or mapped from files."""

import mmap
import os

import psutil
import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from torch import nn

import workbench as wb
from tests.models.formats import quantized_checkpoint
from tests.models.loaded import TOKENS, assert_same, device_map, placed, stored, values
from tests.tiny import tiny_checkpoint, tiny_model
from workbench.models.offload import Slot


@pytest.mark.parametrize("place", ["cpu", "disk", "mapped"])
def test_a_cast_after_offloading_is_what_gets_saved(place, tmp_path):
    model = placed(tiny_model(), place, tmp_path / "place").half()
    expected = {name: tensor.half() for name, tensor in stored(tiny_checkpoint(tmp_path / "source")).items()}
    assert_same(stored(wb.save(model, tmp_path / "saved")), expected)


@pytest.mark.parametrize("place", ["disk", "mapped"])
def test_offload_files_that_are_gone_are_named(place, tmp_path):
    model = placed(tiny_model(), place, tmp_path / "place")
    (tmp_path / "place").rename(tmp_path / "moved")
    with pytest.raises(wb.WorkbenchError, match=str(tmp_path / "place")):
        wb.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_an_interruption_says_which_blocks_changed(tmp_path, monkeypatch):
    write = Slot.write

    def interrupted(slot, tensor):
        if slot.name == "model.layers.0.mlp.up_proj.weight":
            raise KeyboardInterrupt
        write(slot, tensor)

    monkeypatch.setattr(Slot, "write", interrupted)
    model = tiny_model(seed=1)
    with pytest.raises(KeyboardInterrupt) as caught:
        wb.decompress(tiny_checkpoint(tmp_path), model=model)
    assert ": model.embed_tokens, model.layers.0. The rest is as it was" in caught.value.__notes__[0]
    assert_same(values(model.model.layers[1]), values(tiny_model(seed=1).model.layers[1]))


def resident_bytes(path):
    return sum(mapping.rss for mapping in psutil.Process().memory_maps() if mapping.path == str(path))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux takes pages back")
def test_saving_does_not_keep_mapped_weights_in_memory_and_loses_no_change(tmp_path):
    original = torch.arange(2.0**23).view(-1, 1024)
    with (path := tmp_path / "weights").open("w+b") as file:
        file.write(original.numpy().data)
        os.fsync(file.fileno())
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    net, expected = nn.Module(), original.clone()
    net.register_buffer("table", torch.frombuffer(mapping, dtype=torch.float32).view_as(original))
    net.table[100] = expected[100] = -1

    folder = wb.save(net, tmp_path / "saved")
    assert resident_bytes(path) < original.nbytes / 2
    assert torch.equal(stored(folder)["table"], expected)
    assert torch.equal(net.table, expected)
    wb.save(net, tmp_path / "in-use")
    assert resident_bytes(path) == original.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["whole", "offloaded", "spread"])
def test_a_model_that_runs_on_a_gpu(how, tmp_path):
    source = quantized_checkpoint(tmp_path / "source", "w8a8-static")
    model = tiny_model(dtype=torch.bfloat16, seed=1)
    if how == "spread":
        places = device_map("model.layers.1") | {"model.layers.0": 0}
        model = dispatch_model(model, places, offload_dir=tmp_path / "offload")
    else:
        model = model.cuda() if how == "whole" else cpu_offload(model, "cuda")
    wb.decompress(source, model=model)
    with torch.no_grad():
        assert torch.equal(model(TOKENS.cuda()).logits, wb.load(source, device_map="cuda")(TOKENS.cuda()).logits)
    assert_same(stored(wb.save(model, tmp_path / "saved")), stored(source))
