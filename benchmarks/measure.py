"""What every benchmark needs: a command's time and memory, the machine's description, and a table."""

import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STOPWATCH = Path(__file__).with_name("stopwatch.py")
BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


class BenchmarkError(Exception):
    """A benchmark cannot go on; the message says why."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    stdout: str


def run(command: Sequence[str | int | Path], env: Mapping[str, str] | None = None) -> Measurement:
    """Run a command in a fresh process and measure it from start to exit.

    `env` adds to this process's environment. The repository is on the command's `PYTHONPATH`, so any interpreter
    can run `-m benchmarks.NAME`. Workbench's cache is empty unless `env` names one. A failure raises
    BenchmarkError with the end of the command's output.
    """
    words = [str(word) for word in command]
    environment = {**os.environ, **(env or {})}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "usage.json")
        environment["WORKBENCH_CACHE"] = (env or {}).get("WORKBENCH_CACHE", folder)
        with subprocess.Popen(
            [sys.executable, "-I", "-S", STOPWATCH, report, *words],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            try:
                stdout, stderr = process.communicate()
            finally:
                process.terminate()
        if process.returncode:
            last_lines = "\n".join(stdout.splitlines()[-10:] + stderr.splitlines()[-30:])
            raise BenchmarkError(f"`{shlex.join(words)}` ended with status {process.returncode}:\n{last_lines}")
        return Measurement(**json.loads(report.read_text()), stdout=stdout)


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    bf16: bool
    gpu: str | None

    def __str__(self) -> str:
        units = "with" if self.bf16 else "without"
        return f"{self.cpu}, {self.cores} cores, {units} bf16 units, {self.gpu or 'no GPU'}"


def machine() -> Machine:
    """Describe this machine, counting the logical cores that this process may use."""
    if sys.platform == "darwin":
        cpu = _first_line("sysctl", "-n", "machdep.cpu.brand_string")
        bf16 = _first_line("sysctl", "-n", "hw.optional.arm.FEAT_BF16") == "1"
        cores = os.cpu_count() or 1
    else:
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
        cpu = fields.get("model name")
        bf16 = not BF16_FLAGS.isdisjoint(fields.get("flags", fields.get("Features", "")).split())
        cores = len(os.sched_getaffinity(0))
    gpu = _first_line("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    return Machine(cpu or platform.machine(), cores, bf16, gpu)


def _first_line(*command: str) -> str | None:
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return output.partition("\n")[0].strip() or None


def positive(text: str) -> int:
    """An argparse type for counts."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table whose columns also line up in a terminal."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)
