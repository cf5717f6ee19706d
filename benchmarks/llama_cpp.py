"""The programs of llama.cpp, which `make` installs for the tests and the benchmarks."""

import re
import subprocess
from pathlib import Path

from benchmarks.measure import ROOT, BenchmarkError

PROGRAMS = ROOT / ".venv-peers" / "llama.cpp" / "bin"


def command(name: str, *words: object) -> list[str]:
    if not (program := PROGRAMS / f"llama-{name}").exists():
        raise BenchmarkError(f"{program} is missing. Run `make .venv-peers/llama.cpp/.installed`.")
    return [str(word) for word in (program, *words)]


def run(name: str, *words: object) -> str:
    """Return what the program prints."""
    done = subprocess.run(
        command(name, *words), capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise BenchmarkError(f"llama-{name} failed:\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def perplexity(model: Path, text: Path, logits: Path, windows: int, *more: str) -> str:
    return run(
        "perplexity", "-m", model, "-f", text, "-c", 512, "--chunks", windows, "--kl-divergence-base", logits, *more
    )


def kl(model: Path, text: Path, logits: Path, windows: int) -> float:
    """The KL from the model whose `logits` an earlier call of `perplexity` has saved."""
    return float(re.findall(r"Mean +KLD: +([\d.]+)", perplexity(model, text, logits, windows, "--kl-divergence"))[0])
