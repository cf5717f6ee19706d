"""Where a default GPTQ run on the CPU spends its time, and how near each phase comes to the machine's matrix rate.

A phase's work is the least arithmetic that it needs, so whatever else it does counts against it.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch

import workbench as wb
from benchmarks import texts
from benchmarks.cases import MODEL
from benchmarks.measure import machine, positive, print_table
from workbench.engine.calibration import Calibrator
from workbench.engine.commits import BlockCommits
from workbench.engine.layers import LayerCompressor
from workbench.methods.hessian import InputStatistics
from workbench.models.devices import compute_dtype

_RESUMING = "saving for a resume"
_TIMED = {
    "passes": (Calibrator, "observe"),
    "Hessians": (InputStatistics, "add"),
    "solves": (LayerCompressor, "compress"),
    _RESUMING: (BlockCommits, "_commit_with_activations"),
}


def matrix_rate(dtype: torch.dtype, size: int = 3000) -> float:
    """The best of several large products, in operations per second."""
    matrix, times = torch.randn(size, size).to(dtype), []
    for _ in range(12):
        began = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def operations(plan: Any) -> dict[str, float]:
    work, groups = plan.work, [group for block in plan.work.groups for group in block]
    causal_attention = 2 * work.blocks * work.sample_tokens * work.width
    return {
        "forward passes": work.tokens * (2 * sum(x.rows * x.columns for x in groups) + causal_attention),
        "Hessians": work.tokens * sum(x.columns**2 / x.stride for x in groups if x.own_hessian),
        # A factor and its inverse, the sweep, and one pass of descent.
        "solves": sum(2 * x.columns**3 / 3 + 3 * x.rows * x.columns**2 for x in groups),
    }


@contextmanager
def timing() -> Iterator[Counter[str]]:
    seconds: Counter[str] = Counter()

    def timed(name: str, function: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            returned = function(*arguments, **keywords)
            seconds[name] += time.perf_counter() - began
            return returned

        return call

    with ExitStack() as patches:
        for name, (owner, method) in _TIMED.items():
            patches.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        yield seconds
    seconds["forward passes"] = seconds.pop("passes") - seconds["Hessians"]


def bytes_written() -> int:
    """By this process. Only Linux counts them."""
    return psutil.Process().io_counters().write_chars if psutil.LINUX else 0


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.phases", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--samples", type=positive, default=64, metavar="N", help=f"samples of {texts.WINDOW} tokens")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="default: the built-in set")
    args = parser.parse_args(argv)
    data = {"dataset": args.calibration, "num_calibration_samples": args.samples, "max_seq_length": texts.WINDOW}
    keywords = {**data, "device": "cpu", "evaluate": False, "cache": False, "shuffle_calibration_samples": False}
    plan = wb.plan(args.model, "w4a16", **keywords)
    native, fp32 = matrix_rate(compute_dtype(torch.device("cpu"), plan.skeleton.dtype)), matrix_rate(torch.float32)
    with tempfile.TemporaryDirectory() as scratch, timing() as seconds:
        began, before = time.perf_counter(), bytes_written()
        wb.oneshot(args.model, "w4a16", output_dir=Path(scratch, "output"), **keywords)
        whole, written = time.perf_counter() - began, bytes_written() - before

    print(f"{machine()}\nMatrix rate: {native / 1e9:.0f} GFLOPS as the model runs, {fp32 / 1e9:.0f} in fp32\n")
    rows = []
    for phase, count in operations(plan).items():
        share = count / seconds[phase] / (fp32 if phase == "solves" else native)
        rows.append([phase, f"{seconds[phase]:.1f} s", f"{count / 1e12:.2f} TFLOP", f"{share:.0%}"])
    rows.append([_RESUMING, f"{seconds[_RESUMING]:.2f} s", "", ""])
    rows.append(["the rest, without imports", f"{whole - seconds.total():.1f} s", "", ""])
    print_table(["phase", "time", "work", "share of the matrix rate"], rows)
    if written:
        print(f"\nWritten in {whole:.1f} s: {written / 1e6:.1f} MB, {written / plan.output_bytes:.2f}x the checkpoint")


if __name__ == "__main__":
    main()
