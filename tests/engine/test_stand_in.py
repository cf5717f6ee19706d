"""The engine on a stand-in accelerator, which refuses what MPS refuses and counts what crosses to and from it."""

import json
import subprocess
import sys

import pytest

from tests.engine.on_device import CASES, ROWS_BYTES, assert_as_on_the_cpu
from tests.runs import BLOCK_PRESETS, PACKED_PRESETS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory, pytestconfig):
    command = [sys.executable, "-m", "tests.engine.on_stand_in", tmp_path_factory.mktemp("stand-in")]
    process = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("case", CASES)
def test_no_devices_are_mixed_and_each_block_is_freed(found, case):
    assert_as_on_the_cpu(found["cases"][case])
    assert (found["cases"][case]["held"][1] >= ROWS_BYTES) == (case not in ("no data", "rotation"))


@pytest.mark.parametrize("preset", [*PACKED_PRESETS, *BLOCK_PRESETS, "plain sweep"])
def test_every_preset_loses_what_it_does_on_the_cpu_and_is_decoded_to_the_same_bits(found, preset):
    result = found["presets"].get(preset) or found[preset]
    # The device computes in bf16, which alone is worth some KL.
    assert result["kl"][0] == pytest.approx(result["kl"][1], rel=0.3, abs=1e-4) and result["decodes"]


def test_cuts_lose_what_they_do_on_the_cpu(found):
    for on_device, on_cpu in found["cuts"]:
        assert on_device == pytest.approx(on_cpu, rel=0.3) and on_cpu > 0


def test_a_fit_estimates_what_it_does_on_the_cpu(found):
    on_device, on_cpu = found["fit"]
    assert on_device == pytest.approx(on_cpu, rel=0.3) and on_cpu > 0


@pytest.mark.parametrize("case", ["whole", "blocks"])
def test_training_goes_as_on_the_cpu(found, case):
    on_device, on_cpu = found["training"][case]
    assert on_device == pytest.approx(on_cpu, rel=0.1) and len(on_cpu) > 1


def test_a_default_run_with_quality_moves_less_than_three_times_the_model(found):
    traffic = found["traffic"]
    assert traffic["model"] < traffic["up"] + traffic["down"] <= 3 * traffic["model"]
    assert traffic["down"] < 0.5 * traffic["model"], "little but the packed weights comes back"


def test_the_host_waits_for_the_device_by_layer_and_never_by_batch(found):
    few_batches, many_batches = found["traffic"]["syncs in a block"]
    assert few_batches == many_batches <= 20 * 7
