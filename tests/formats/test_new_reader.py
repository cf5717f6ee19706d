"""A new reader is one class and one entry in READERS, after which every call that opens a checkpoint can use it."""

import pytest
import torch

import workbench as wb
from tests.formats.samples import assert_same, config_of, linears, plain, stored
from tests.runs import run
from workbench.formats import reading
from workbench.formats.interface import Reader
from workbench.storage.lazy import LazyTensor


class ScaledFp8(Reader):
    """FP8 weights, each with one scale in `weight_scale_inv`."""

    quant_methods = ("scaled-fp8",)

    def decode(self, contents):
        def scaled(codes, scale):
            return LazyTensor(
                codes.shape, contents.dtype, lambda *span: codes.rows(*span).to(contents.dtype) * scale.read()
            )

        tensors = dict(contents.tensors)
        for name in contents.tensors:
            if scale := tensors.pop(f"{name}_scale_inv", None):
                tensors[name] = scaled(tensors[name], scale)
        return tensors


def test_a_registered_reader_serves_decompress_verify_load_and_oneshot(tmp_path, monkeypatch):
    sample = plain()
    sample.config["quantization_config"] = {"quant_method": "scaled-fp8"}
    for name in (f"{key}.weight" for key in linears(sample)):
        sample.tensors[name] = (sample.tensors[name] * 4).to(torch.float8_e4m3fn)
        sample.tensors[f"{name}_scale_inv"] = torch.tensor(0.25)
        sample.effective[name] = sample.tensors[name].bfloat16() / 4
    source = sample.save(tmp_path / "source")
    with pytest.raises(wb.WorkbenchError, match=r"quantized with scaled-fp8; only compressed-tensors, .* can be read"):
        wb.load(source)

    monkeypatch.setattr(reading, "READERS", (ScaledFp8(), *reading.READERS))
    assert wb.verify(source).problems == []
    folder = wb.decompress(source, tmp_path / "dense")
    assert_same(stored(folder), sample.effective)
    assert config_of(folder) == plain().config
    assert_same(stored(wb.save(wb.load(source), tmp_path / "saved")), sample.effective)
    recipe = wb.QuantizationModifier(scheme="W4A16")
    direct, indirect = (run(path, recipe, tmp_path / f"of-{path.name}", evaluate=False) for path in (source, folder))
    assert_same(stored(direct.folder), stored(indirect.folder))
