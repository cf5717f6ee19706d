"""A GPU without bf16 units, played by the CPU: fp16 where that is safe, and fp32 where it is not."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.runs import run, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench.models.devices import RepeatedKeys
from workbench.models.runner import SequentialRunner

RARE_TOKEN = 270


@pytest.fixture
def dtypes(monkeypatch):
    """Those in which the calibration rows have gone through blocks."""
    found, call = [], SequentialRunner.run_on_device

    def watched(self, index, batch):
        found.extend([batch.hidden.dtype] * (batch.ids.shape == (16, 48)))
        return call(self, index, batch)

    monkeypatch.setattr(SequentialRunner, "run_on_device", watched)
    monkeypatch.setattr("workbench.planning.estimate.is_before_ampere", lambda device: True)
    for units in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, units, lambda: False)
    return found


def source_with(folder, change, dtype=torch.bfloat16):
    file = tiny_checkpoint(folder, dtype=dtype, tie_word_embeddings=False) / "model.safetensors"
    change(tensors := load_file(file))
    save_file(tensors, file, {"format": "pt"})
    return folder


def in_fp32(monkeypatch, *arguments, **keywords):
    with monkeypatch.context() as patch:
        patch.setattr("workbench.planning.estimate.is_before_ampere", lambda device: False)
        return run(*arguments, **keywords)


def test_a_model_with_small_activations_runs_in_fp16(tmp_path, monkeypatch, dtypes):
    source = source_with(tmp_path / "source", lambda tensors: None)
    found = run(source, "w4a16", tmp_path / "out")
    assert dtypes == [torch.float16] * 2 and "float16 is safe" in repr(found)
    wanted = in_fp32(monkeypatch, source, "w4a16", tmp_path / "fp32")
    assert list(found.layers.error) == pytest.approx(list(wanted.layers.error), rel=0.05)


@pytest.mark.parametrize(
    ("weight", "factor"),
    [("model.layers.1.mlp.down_proj.weight", 2.0**14), ("model.embed_tokens.weight", 2.0**-23)],
    ids=["too near the limit", "too small"],
)
def test_a_model_that_fp16_would_spoil_runs_in_fp32(tmp_path, monkeypatch, dtypes, weight, factor):
    def change(tensors):
        tensors[weight].mul_(factor)
        tensors["model.layers.0.input_layernorm.weight"].mul_(2.0**13 if factor < 1 else 1)

    source = source_with(tmp_path / "source", change)
    found = run(source, "w4a16", tmp_path / "out")
    assert dtypes == [torch.float32] * 2 and "float16 is not safe" in repr(found)
    assert weights_of(found.folder) == weights_of(in_fp32(monkeypatch, source, "w4a16", tmp_path / "fp32").folder)


def test_an_overflow_that_the_check_missed_starts_the_run_over_in_fp32(tmp_path, monkeypatch, dtypes):
    source = source_with(tmp_path / "source", lambda x: x["model.embed_tokens.weight"][RARE_TOKEN].fill_(1e6))
    rows = token_rows(16)
    rows[9]["input_ids"][5] = RARE_TOKEN
    data = {"dataset": rows, "shuffle_calibration_samples": False}
    found = run(source, "w4a16", tmp_path / "out", **data)
    assert dtypes == [torch.float16, torch.float32, torch.float32] and "started over in float32" in repr(found)
    wanted = in_fp32(monkeypatch, source, "w4a16", tmp_path / "fp32", **data)
    assert weights_of(found.folder) == weights_of(wanted.folder) and found.layers.equals(wanted.layers)


def test_gradients_are_never_taken_in_fp16(tmp_path, dtypes):
    source = source_with(tmp_path / "source", lambda tensors: None)
    assert [wb.plan(source, x, read_data=False).work.tries_fp16 for x in ("w4a16", "w3a16")] == [True, False]


@pytest.mark.parametrize("recipe", ["w4a16", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["as on a GPU", "as on a CPU"])
def test_a_source_that_overflows_in_its_own_dtype_is_refused(tmp_path, monkeypatch, recipe, dtype):
    monkeypatch.setattr("workbench.models.runner.compute_dtype", lambda device, stored: dtype)
    source = source_with(
        tmp_path / "source", lambda x: x["model.layers.1.mlp.down_proj.weight"].mul_(1e5), torch.float16
    )
    with pytest.raises(wb.WorkbenchError, match=r"infinite activations in float16\. Convert it to bfloat16"):
        run(source, recipe, tmp_path / "out", evaluate=recipe == "fp8")
    assert not (tmp_path / "out").exists()


def test_repeated_keys_give_what_grouped_queries_give():
    query, key, value = (
        torch.randn(2, heads, 9, 8, generator=torch.Generator().manual_seed(heads)) for heads in (6, 2, 2)
    )
    attend, shapes = torch.nn.functional.scaled_dot_product_attention, []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            shapes.extend([(args[1].shape[1], kwargs["enable_gqa"])] if function is attend else [])
            return function(*args, **kwargs or {})

    with Watch(), RepeatedKeys():
        found = attend(query, key, value, is_causal=True, enable_gqa=True)
    assert shapes == [(6, False)]
    torch.testing.assert_close(found, attend(query, key, value, is_causal=True, enable_gqa=True))
