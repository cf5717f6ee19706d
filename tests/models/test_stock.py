import pytest
import torch
from transformers import CompressedTensorsConfig

import workbench as wb
from tests.models.formats import quantized_checkpoint
from tests.models.loaded import assert_same, config, device_map, generated, logits, stock, stored
from tests.models.tiers import slow_except
from tests.tiny import tiny_checkpoint

SCHEMES = ["int4-asymmetric", "w8a8-static", "fp8", "nvfp4", "int4-kv-cache"]
ON_DISK = ("int4-kv-cache", ["model.layers.1"])


def unpack(model):
    """What the first forward pass does, which then fails if accelerate has offloaded the model."""
    model.hf_quantizer.compressor.decompress_model(model)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("scheme", slow_except(SCHEMES, "w8a8-static", "int4-kv-cache"))
def test_a_model_that_transformers_loaded_is_saved_compressed(scheme, has_run, tmp_path):
    source = quantized_checkpoint(tmp_path / "source", scheme)
    model = stock(source)
    if has_run:
        logits(model)
    folder = wb.save(model, tmp_path / "saved")
    assert {name: tensor.dtype for name, tensor in stored(folder).items()} == {
        name: tensor.dtype for name, tensor in stored(source).items()
    }
    assert torch.equal(logits(stock(folder)), logits(model))


@pytest.mark.parametrize("is_unpacked", [False, True])
def test_also_from_disk(is_unpacked, tmp_path):
    source = quantized_checkpoint(tmp_path / "source")
    model = stock(source, device_map=device_map("model.layers.1"), offload_folder=tmp_path / "offload")
    if is_unpacked:
        unpack(model)
    assert_same(stored(wb.save(model, tmp_path / "saved")), stored(source))


def test_also_when_transformers_dequantized_it(tmp_path):
    source = quantized_checkpoint(tmp_path / "source")
    model = stock(source, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert torch.equal(logits(stock(wb.save(model, tmp_path / "saved"))), logits(model))


@pytest.mark.parametrize("is_unpacked", [False, True])
@pytest.mark.parametrize(
    ("scheme", "on_disk"), slow_except([("w8a8-static", []), ("int4-kv-cache", []), ON_DISK], ON_DISK)
)
def test_it_takes_another_checkpoint_and_keeps_nothing_of_its_own(scheme, is_unpacked, on_disk, tmp_path):
    source = quantized_checkpoint(tmp_path / "source", scheme)
    model = stock(source, device_map=device_map(*on_disk), offload_folder=tmp_path / "offload")
    if is_unpacked:
        unpack(model)
    other = tiny_checkpoint(tmp_path / "other", dtype=torch.bfloat16, seed=1)
    wb.decompress(other, model=model)
    assert torch.equal(logits(model), logits(stock(other)))
    assert generated(model) == generated(stock(other))
    model.save_pretrained(tmp_path / "saved")
    assert_same(stored(tmp_path / "saved"), stored(other))
    assert "quantization_config" not in config(tmp_path / "saved")


def test_load_state_points_to_wb_load(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"packed form. Load it with wb\.load"):
        wb.load_state(stock(quantized_checkpoint(tmp_path)), tmp_path)
