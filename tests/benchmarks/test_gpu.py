import json

import pytest
import torch

from benchmarks import gpu, measure, ours

SMALL = ["--shape", "tiny", "--blocks", "1", "--presets", "fp8"]


def pretend_gpu(monkeypatch, peak_device_bytes, notices=()):
    def compress(model, recipe, output, **options):
        output.mkdir()
        record = {"seconds": 2, "peak_device_bytes": peak_device_bytes, "notices": [{"message": x} for x in notices]}
        (output / "workbench.json").write_text(json.dumps(record))
        return measure.Measurement(5, 5, 2**30, "")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(ours, "compress", compress)


def test_it_fails_without_cuda(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "needs a CUDA device" in capsys.readouterr().err


def test_it_reports_both_memories(monkeypatch, capsys):
    pretend_gpu(monkeypatch, 2**29)
    gpu.main(SMALL)
    row = capsys.readouterr().out.splitlines()[-1]
    assert [cell.strip() for cell in row.split("|")[1:-1]] == ["fp8", "5.0 s", "2.0 s", "1,024 MiB", "512 MiB"]


@pytest.mark.parametrize(
    ("peak", "notices", "cause"),
    [(0, (), "without using the GPU"), (1, ["The fused column sweep is not used"], "fused")],
)
def test_a_run_that_stayed_on_the_cpu_or_off_the_kernel_is_a_failure(monkeypatch, capsys, peak, notices, cause):
    pretend_gpu(monkeypatch, peak, notices)
    with pytest.raises(SystemExit, match="1"):
        gpu.main(SMALL)
    assert cause in capsys.readouterr().err
