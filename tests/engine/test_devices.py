"""The engine on a real GPU."""

import pytest
import torch
from torch import distributed
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.engine.on_device import CASES, assert_as_on_the_cpu, compare
from tests.runs import BLOCK_PRESETS, PACKED_PRESETS, distance, in_block, logits, run, stock, stock_kl, stop, weights_of
from tests.tiny import tiny_checkpoint
from workbench.engine.calibration import Calibrator
from workbench.engine.distributed import local_group
from workbench.formats.reading import dense_tensors
from workbench.methods.hessian import InputStatistics, sums_in_fp32
from workbench.storage.source import open_checkpoint


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_results_of_the_cpu_and_frees_each_block(tmp_path, case):
    device = torch.device("cuda", 0)
    compare(tmp_path / "warm-up", case, device)  # cuBLAS keeps a workspace from its first use on.
    assert_as_on_the_cpu(compare(tmp_path, case, device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_on_the_gpu_is_compressed_in_place(tmp_path, dtype):
    model = stock(tiny_checkpoint(tmp_path / "source", dtype=dtype), dtype).cuda()
    result = run(model, "sparse-2of4-w4a16", tmp_path / "out", device="auto")
    assert result.peak_device_bytes and model.device.type == "cuda"
    assert distance(logits(model), logits(stock(result.folder, dtype))) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("preset", [name for name in PACKED_PRESETS if "distill" not in name])
def test_a_preset_in_bf16_loses_what_it_does_on_the_cpu_and_decodes_to_the_same_bits(tmp_path, preset):
    source = tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16)
    on_gpu, on_cpu = (run(source, preset, tmp_path / device, device=device).folder for device in ("cuda", "cpu"))
    dtype = torch.bfloat16 if "fp4" in preset else torch.float32
    assert stock_kl(on_gpu, source, dtype=dtype) == pytest.approx(stock_kl(on_cpu, source, dtype=dtype), rel=0.3)
    for tensor in dense_tensors(open_checkpoint(on_gpu)).values():
        assert tensor.rows_on(0, tensor.height, torch.device("cuda", 0)).cpu().equal(tensor.rows(0, tensor.height))


@pytest.mark.gpu
@pytest.mark.parametrize("preset", BLOCK_PRESETS)
def test_gguf_and_mlx_lose_what_they_do_on_the_cpu(tmp_path, preset):
    source = tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16, intermediate_size=256)
    on_gpu, on_cpu = (
        run(source, preset, tmp_path / device, device=device, evaluate=True) for device in ("cuda", "cpu")
    )
    assert on_gpu.quality.kl == pytest.approx(on_cpu.quality.kl, rel=0.3, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_hessian_of_16_bit_inputs_is_summed_in_fp32(dtype):
    inputs = torch.randn(3, 700, 4400, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    statistics = InputStatistics(4400, inputs.device)
    for batch in inputs:
        statistics.add(batch)
    assert sums_in_fp32(inputs.device, dtype)
    exact = inputs.flatten(0, 1).double()
    assert distance(statistics.hessian, exact.T @ exact) < 1e-5


@pytest.mark.gpu
def test_a_stopped_run_on_a_gpu_resumes_to_the_same_bytes(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16, num_hidden_layers=3)
    stop(in_block(2), source, "w4a16", tmp_path / "out", device="cuda")
    resumed, whole = (run(source, "w4a16", tmp_path / name, device="cuda") for name in ("out", "whole"))
    assert "Resumed after 2 of 3" in repr(resumed) and weights_of(resumed.folder) == weights_of(whole.folder)


@pytest.mark.gpu
def test_a_gpu_without_bf16_or_flash_attention_runs_in_fp16_with_memory_efficient_attention(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16)
    usual = run(source, "w4a16", tmp_path / "usual", device="cuda")
    for module in ("models.devices", "planning.estimate"):
        monkeypatch.setattr(f"workbench.{module}.is_before_ampere", lambda device: True)
    observe = Calibrator.observe

    def without_other_kernels(*arguments):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return observe(*arguments)

    monkeypatch.setattr(Calibrator, "observe", without_other_kernels)
    older = run(source, "w4a16", tmp_path / "older", device="cuda")
    assert "float16 is safe" in repr(older)
    assert list(older.layers.error) == pytest.approx(list(usual.layers.error), rel=0.05)


@pytest.mark.gpu
def test_tensors_on_a_gpu_of_their_own_travel_by_nccl(tmp_path):
    world, values = local_group(str(tmp_path / "ranks"), 0, 1), torch.arange(6.0, device="cuda").view(2, 3)
    world.connect(values.device)
    assert isinstance(world._nccl, distributed.ProcessGroupNCCL)
    world.all_reduce_(values.T)
    world.broadcast_(values)
    world.leave()
    assert values.flatten().tolist() == list(range(6))
