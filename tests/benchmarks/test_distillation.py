import contextlib
import io

import pytest

from benchmarks import distillation, measure
from tests.tiny import tiny_checkpoint
from workbench import cli


@pytest.mark.slow
def test_the_model_is_pruned_then_distilled_and_both_are_scored(tmp_path, prose, monkeypatch, capsys):
    def in_this_process(command, env):
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main([str(word) for word in command[3:]]) == 0
        return measure.Measurement(7, 7, 2**20, "")

    monkeypatch.setattr(measure, "run", in_this_process)
    (other := tmp_path / "other.txt").write_text(prose.read_text("utf-8")[-2000:], "utf-8")
    flags = ["--model", tiny_checkpoint(tmp_path / "base"), "--calibration", prose, "--text", other]
    flags += ["--windows", 1, "--samples", 1]
    distillation.main([str(word) for word in [*flags, "--steps", 5, "--seq-len", 512]])
    *_, after, change = ([cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines())
    assert after[1:4] == ["after 5 x 512 tokens", "7 s", "1 MiB"]
    assert -100 < float(change[4].removesuffix("%")) < 0
