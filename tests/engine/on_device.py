"""Recipes that are run on a device and on the CPU, for the stand-in and for a real GPU alike."""

import pytest
from torch.utils._python_dispatch import _disable_current_modes as natively

import workbench as wb
from tests.runs import group, run
from tests.tiny import tiny_checkpoint, tiny_model, token_rows
from workbench.engine.events import Progress
from workbench.models.devices import device_bytes

BLOCK_BYTES = sum(parameter.nbytes for parameter in tiny_model().model.layers[0].parameters())
ROWS_BYTES = 16 * 48 * 64 * 4
"""The calibration rows' hidden states, which stay on the device between blocks."""
STATIC = {"strategy": "tensor", "symmetric": False, "observer": "mse"}
CASES = {
    "gptq": ("llama", wb.GPTQModifier(scheme="W4A16", targets="re:.*(gate|up|o)_proj")),
    "experts": ("mixtral", wb.AWQModifier(n_grid=2) + wb.QuantizationModifier(scheme="W4A16_ASYM")),
    "pruning": ("llama", wb.SparseGPTModifier(sparsity=0.3) + wb.WandaPruningModifier(mask_structure="2:4")),
    "batched experts": ("mixtral", wb.GPTQModifier(scheme="W4A16", targets="re:.*w[13]$")),
    "rotation": ("llama", wb.SpinQuantModifier() + wb.QuantizationModifier(scheme="W4A16")),
    "best": ("llama", wb.GPTQModifier(scheme="W4A16", effort="best", targets="re:.*1.self_attn.o_proj")),
    "joint": (
        "llama",
        wb.SparseGPTModifier(mask_structure="2:4", effort="best", targets="re:.*v_proj")
        + wb.GPTQModifier(scheme="W4A16", effort="best", targets="re:.*v_proj"),
    ),
    "autoround": ("llama", wb.AutoRoundModifier(scheme="W4A16", iters=2, targets="re:.*down_proj")),
    "no data": ("llama", wb.MagnitudePruningModifier(sparsity=0.5) + wb.QuantizationModifier(scheme="MXFP4A16")),
    "nvfp4": ("llama", wb.QuantizationModifier(scheme="NVFP4", ignore=[])),
    "static scales": (
        "llama",
        wb.SmoothQuantModifier()
        + wb.QuantizationModifier(
            config_groups=group(weights={"strategy": "channel"}, input_activations=STATIC),
            kv_cache_scheme={"type": "float", "strategy": "attn_head"},
        ),
    ),
}


def compare(folder, case, device):
    """Each side's errors and KL, and the device's memory as each block began and after the run."""
    family, recipe = CASES[case]
    source, held = tiny_checkpoint(folder / "source", family, num_hidden_layers=3), []

    def watch(event):
        if isinstance(event, Progress) and event.phase == "compress" and event.detail:
            held.append(device_bytes(device))

    data = {"dataset": token_rows(18), "num_calibration_samples": 16, "evaluate": True}
    before = device_bytes(device)
    results = [run(source, recipe, folder / "device", device=device, on_event=watch, **data)]
    after = device_bytes(device)
    with natively():
        results.append(run(source, recipe, folder / "cpu", **data))
    plan = wb.plan(source, recipe, **data)
    more = max(sum(map(len, plan.calibration_rows)) / (16 * 48), 1)  # The best effort adds built-in text.
    return {
        "copies of the rows": more * (1 + plan.steps.follows_original) * (1 + plan.work.rereads_activations),
        "errors": [float(result.layers.error.mean()) for result in results],
        "kl": [result.quality.kl for result in results],
        "held": [amount - before for amount in held],
        "left": after - before,
        "peak": results[0].peak_device_bytes,
    }


def assert_as_on_the_cpu(found):
    assert found["errors"][0] == pytest.approx(found["errors"][1], rel=0.03)
    assert found["kl"][0] == pytest.approx(found["kl"][1], rel=0.5), "on so few tokens, one tipped rounding shows"
    first, second, third = found["held"]
    rows = ROWS_BYTES * found["copies of the rows"]
    assert max(first, second - rows, third - rows, found["left"]) < BLOCK_BYTES / 2
    assert found["peak"] > 0
