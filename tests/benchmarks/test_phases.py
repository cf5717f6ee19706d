from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from benchmarks import phases
from tests.runs import stock
from tests.tiny import token_rows


def test_the_work_of_the_forward_passes_is_what_torch_counts(llama):
    samples = token_rows(4, 48)
    plan = wb.plan(llama, "w4a16", dataset=samples, evaluate=False, device="cpu")
    model = stock(llama)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.model(torch.tensor([sample["input_ids"] for sample in samples]))
    counts = counter.get_flop_counts()["Global"]
    causal_half = counts[torch.ops.aten.bmm] / 2
    assert phases.operations(plan)["forward passes"] == pytest.approx(counts[torch.ops.aten.mm] + causal_half, rel=0.01)


def test_every_phase_is_timed(llama, out):
    with phases.timing() as seconds:
        wb.oneshot(llama, "w4a16", dataset=token_rows(4), evaluate=False, device="cpu", output_dir=out)
    assert set(+seconds) == {"forward passes", "Hessians", "solves", "saving for a resume"}


def test_a_share_is_the_work_over_the_time_and_the_matrix_rate(llama, prose, monkeypatch, capsys):
    monkeypatch.setattr(phases, "matrix_rate", lambda dtype: 4e12)
    monkeypatch.setattr(phases, "operations", lambda plan: {"solves": 2e12})
    monkeypatch.setattr(phases, "timing", lambda: nullcontext(Counter(solves=2.0)))
    phases.main(["--model", str(llama), "--samples", "2", "--calibration", str(prose)])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "solves" in line)
    assert [cell.strip() for cell in row.split("|")[1:-1]] == ["solves", "2.0 s", "2.00 TFLOP", "25%"]
