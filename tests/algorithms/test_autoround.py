import pytest

import workbench as wb
from tests.runs import distance, group, has_pattern, logits, run, stock, stock_weights
from tests.tiny import tiny_checkpoint, token_rows
from workbench.models.runner import SequentialRunner

PEERS_FORM = """
quant_stage:
  quant_modifiers:
    AutoRoundModifier:
      targets: [Linear]
      ignore: [lm_head]
      scheme: W4A16
      iters: 7
      batch_size: 3
      lr: null
      enable_torch_compile: true
      device_ids: null
      disable_opt_rtn: false
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"scheme": "W4A16"}),
        ("llama", {"scheme": "NVFP4A16"}),
        ("llama", {"config_groups": group(weights={"num_bits": 3, "strategy": "channel", "symmetric": False})}),
        ("gpt2", {"scheme": "W4A16"}),
        ("mixtral", {"scheme": "W4A16"}),
    ],
)
def test_tuning_beats_plain_rounding(tmp_path, family, settings):
    source, gaps = tiny_checkpoint(tmp_path / "source", family), []
    packs = family == "llama" and settings.get("scheme") != "NVFP4A16"  # transformers expands FP4 to bf16 alone.
    for iters in (0, 30):
        recipe = wb.AutoRoundModifier(**settings, ignore=["lm_head"], iters=iters)
        result = run(source, recipe, tmp_path / str(iters), dataset=token_rows(64), save_compressed=packs)
        gaps.append(distance(logits(stock(result.folder)), logits(stock(source))))
    assert gaps[1] < 0.97 * gaps[0] and set(result.layers.method) == {"autoround"}


def test_it_takes_the_steps_and_the_rows_that_it_is_told(llama, out, monkeypatch):
    import torch

    rows, output = [], SequentialRunner.output

    def counted(runner, index, batch):
        rows.append(len(batch.samples.ids) * torch.is_grad_enabled())
        return output(runner, index, batch)

    monkeypatch.setattr(SequentialRunner, "output", counted)
    run(llama, PEERS_FORM, out, dataset=token_rows(18), num_calibration_samples=18)
    assert sum(rows) == 2 * 7 * 3


def test_zeros_stay_and_static_scales_are_set(llama, out):
    tuner = wb.AutoRoundModifier(scheme="FP8", ignore=["lm_head"], iters=4)
    result = run(llama, wb.SparseGPTModifier(mask_structure="2:4") + tuner, out)
    weights = stock_weights(out)
    assert all(has_pattern(weights[f"{name}.weight"].float(), 2, 4) for name in result.layers.name)
    assert "activations left unrounded" in repr(result)


def test_what_it_cannot_tune_is_named(llama):
    warnings = " ".join(wb.plan(llama, wb.AutoRoundModifier(scheme="W4A16", ignore=[], observer="mse")).warnings)
    assert "lm_head outside them are rounded to nearest" in warnings and "observer mse is not used" in warnings
    with pytest.raises(wb.WorkbenchError, match="no grid to round to"):
        wb.AutoRoundModifier()
