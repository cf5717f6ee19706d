"""A GPU without bf16 units, played by the CPU: fp16 where that is safe, and fp32 where it is not."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.models.tiers import slow_except
from tests.runs import run, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench.models.attention import RepeatedKeys
from workbench.models.runner import SequentialRunner

RARE_TOKEN = 270


@pytest.fixture
def dtypes(monkeypatch):
    """The dtypes in which the calibration samples have gone through blocks."""
    seen, call = [], SequentialRunner.run_on_device

    def watched(self, index, batch):
        seen.extend([batch.hidden.dtype] * (batch.samples.ids.shape == (16, 48)))
        return call(self, index, batch)

    monkeypatch.setattr(SequentialRunner, "run_on_device", watched)
    monkeypatch.setattr("workbench.planning.estimate.is_before_ampere", lambda device: True)
    for units in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, units, lambda: False)
    return seen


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
    result = run(source, "w4a16", tmp_path / "out")
    assert dtypes == [torch.float16] * 2 and "float16 is safe" in repr(result)
    reference = in_fp32(monkeypatch, source, "w4a16", tmp_path / "fp32")
    assert list(result.layers.error) == pytest.approx(list(reference.layers.error), rel=0.05)


@pytest.mark.parametrize(
    ("weight", "factor"),
    [
        pytest.param("model.layers.1.mlp.down_proj.weight", 2.0**14, id="too near the limit"),
        pytest.param("model.embed_tokens.weight", 2.0**-23, id="too small", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_fp16_would_spoil_runs_in_fp32(tmp_path, monkeypatch, dtypes, weight, factor):
    def change(tensors):
        tensors[weight].mul_(factor)
        tensors["model.layers.0.input_layernorm.weight"].mul_(2.0**13 if factor < 1 else 1)

    source = source_with(tmp_path / "source", change)
    result = run(source, "w4a16", tmp_path / "out")
    assert dtypes == [torch.float32] * 2 and "float16 is not safe" in repr(result)
    assert weights_of(result.folder) == weights_of(in_fp32(monkeypatch, source, "w4a16", tmp_path / "fp32").folder)


def test_an_overflow_that_the_check_missed_starts_the_run_over_in_fp32(tmp_path, monkeypatch, dtypes):
    source = source_with(tmp_path / "source", lambda x: x["model.embed_tokens.weight"][RARE_TOKEN].fill_(1e6))
    samples = token_rows(16)
    samples[9]["input_ids"][5] = RARE_TOKEN
    data = {"dataset": samples, "shuffle_calibration_samples": False}
    result = run(source, "w4a16", tmp_path / "out", **data)
    assert dtypes == [torch.float16, torch.float32, torch.float32] and "started over in float32" in repr(result)
    reference = in_fp32(monkeypatch, source, "w4a16", tmp_path / "fp32", **data)
    assert weights_of(result.folder) == weights_of(reference.folder) and result.layers.equals(reference.layers)


def test_gradients_are_never_taken_in_fp16(tmp_path, dtypes):
    source = source_with(tmp_path / "source", lambda tensors: None)
    assert [wb.plan(source, x, read_data=False).work.tries_fp16 for x in ("w4a16", "w3a16")] == [True, False]


@pytest.mark.parametrize("recipe", slow_except(["w4a16", "fp8"], "w4a16"))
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
        repeated = attend(query, key, value, is_causal=True, enable_gqa=True)
    assert shapes == [(6, False)]
    torch.testing.assert_close(repeated, attend(query, key, value, is_causal=True, enable_gqa=True))
