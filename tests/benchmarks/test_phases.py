from benchmarks import phases
from tests.tiny import tiny_checkpoint


def test_every_phase_gets_a_time_and_a_share(tmp_path, prose, monkeypatch, capsys):
    monkeypatch.setattr(phases, "matrix_rate", lambda dtype: 1e6)
    phases.main(["--model", str(tiny_checkpoint(tmp_path / "model")), "--samples", "2", "--calibration", str(prose)])
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    *rows, resuming, _ = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[2:])
    assert resuming[0] == "the journal and saved activations"
    assert [row[0] for row in rows] == ["forward passes", "Hessians", "solves"]
    assert all(float(row[3].removesuffix("%")) > 0 for row in rows)
