import subprocess
import zipfile

import pytest
import torch

from benchmarks import gpu, gpu_check


def test_it_fails_without_cuda(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "needs a CUDA device" in capsys.readouterr().err


@pytest.mark.slow
def test_the_phases_of_a_real_run_add_up_to_it(capsys):
    gpu.main(["--device", "cpu", "--shape", "tiny", "--blocks", "1", "--samples", "4", "--seq-len", "32"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.count(" s ") and "|" in line]
    seconds = {name.strip(): float(time.split()[0]) for _, name, time, *_ in rows}
    phases = [seconds[name] for name in ("prepare", "compress", "save", "evaluate", "verify")]
    assert sum(phases) <= seconds["the run"] + 0.3 < seconds["the process, with its imports"]
    assert seconds["of which solving, packing and writing"] <= seconds["compress"]


@pytest.mark.parametrize("statuses", [(1, 0), (0, 1), (0, 0)])
def test_the_check_fails_if_the_tests_or_the_benchmark_do(statuses, monkeypatch):
    commands, remaining = [], list(statuses)

    def run(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, remaining.pop(0))

    monkeypatch.setattr(subprocess, "run", run)
    assert gpu_check.check(rehearse=False, options=[]) == max(statuses)
    assert any(word.endswith("test_devices.py") for word in commands[0]) and "benchmarks.gpu" in commands[1]


def test_the_busy_share_counts_the_samples_of_a_phase_alone():
    samples = [(1, 0.0), (2, 1.0), (3, 0.5), (4, 0.0), (5, 0.9)]
    assert gpu.busy_share(samples, [(1, 3), (4.5, 6)]) == pytest.approx(0.8)
    assert gpu.busy_share(samples, [(5.5, 6)]) is None


def test_only_the_wheels_that_the_machine_lacks_are_unpacked(tmp_path):
    for name in ("pydantic_core", "not_installed"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    gpu_check.unpack_missing(tmp_path, tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["not_installed"]
