"""The engine on a device other than the CPU: a stand-in everywhere, and a real GPU where there is one."""

import json
import subprocess
import sys

import pytest
import torch

from tests.engine.running.on_device import CASES, compare
from tests.runs import distance, logits, run, stock
from tests.tiny import tiny_checkpoint, tiny_model

BLOCK_BYTES = sum(parameter.nbytes for parameter in tiny_model().model.layers[0].parameters())
ROWS_BYTES = 16 * 48 * 64 * 4
"""The calibration rows' hidden states, which stay on the device between blocks."""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory, pytestconfig):
    command = [sys.executable, "-m", "tests.engine.running.on_device", tmp_path_factory.mktemp("stand-in")]
    process = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_as_on_the_cpu(found):
    assert found["errors"][0] == pytest.approx(found["errors"][1], rel=0.03)
    assert found["kl"][0] == pytest.approx(found["kl"][1], rel=0.3)
    first, second, third = found["held"]
    rows = ROWS_BYTES * found["copies of the rows"]
    assert max(first, second - rows, third - rows, found["left"]) < BLOCK_BYTES / 2
    assert found["peak"] > 0


@pytest.mark.parametrize("case", CASES)
def test_the_stand_in_mixes_no_devices_and_frees_each_block(stand_in, case):
    assert_as_on_the_cpu(stand_in[case])
    assert (stand_in[case]["held"][1] >= ROWS_BYTES) == (case not in ("no data", "rotation"))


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
