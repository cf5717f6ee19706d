"""Each phase's time in a default run on a random-weight model, beside the share of it in which the GPU was busy.

It needs no network. The run has a process of its own, and the driver says how busy the GPU is.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure, synthetic
from benchmarks.measure import BenchmarkError, machine, mebibytes, positive, print_table

Span = tuple[float, float]
Sample = tuple[float, float]
"""A moment, and the share of the time just before it in which a kernel was running."""


@contextmanager
def utilization(device: torch.device) -> Iterator[list[Sample]]:
    """The list fills as time goes by, and stays empty for a device that is not CUDA's."""
    samples: list[Sample] = []
    if device.type != "cuda":
        yield samples
        return
    command = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}", "--loop-ms=100"]
    command += ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        lines = ((time.time(), float(line) / 100) for line in driver.stdout or ())
        (reader := threading.Thread(target=samples.extend, args=[lines])).start()
        try:
            yield samples
        finally:
            driver.terminate()
            reader.join()


def busy_share(samples: Sequence[Sample], spans: Sequence[Span]) -> float | None:
    """None if no sample falls into the spans."""
    within = [share for moment, share in samples if any(start < moment <= stop for start, stop in spans)]
    return sum(within) / len(within) if within else None


def measure_preset(preset: str, model: Path, args: argparse.Namespace, output: Path) -> None:
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_run",
        model,
        preset,
        output,
        args.device,
        args.samples,
        args.seq_len,
    ]
    with utilization(torch.device(args.device)) as samples:
        began = time.time()
        used = measure.run(command, env={"HF_HUB_OFFLINE": "1"})
        ended = time.time()
    report: dict[str, Any] = json.loads(used.stdout.splitlines()[-1])
    shutil.rmtree(output)
    if args.device != "cpu" and (slow := [x for x in report["notices"] if "fused column sweep" in x]):
        raise BenchmarkError(slow[0])

    rows = []
    for phase, spans in (report["phases"] | {"the process, with its imports": [(began, ended)]}).items():
        share = busy_share(samples, spans)
        seconds = sum(stop - start for start, stop in spans)
        rows.append([phase, f"{seconds:.1f} s", "" if share is None else f"{share:.0%}"])
    print_table([preset, "time", "GPU busy"], rows)
    memory = f"Peak RAM {mebibytes(used.peak_bytes)}"
    if report["peak_device_bytes"]:
        memory += f"; peak GPU memory {mebibytes(report['peak_device_bytes'])}"
        memory += f", forecast {mebibytes(report['forecast_device_bytes'])}"
    print(f"{memory}; time forecast {report['forecast_seconds']:.0f} s; KL {report['kl']:.4f}\n", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--presets", nargs="+", default=["w4a16"], metavar="PRESET")
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="8b")
    parser.add_argument("--blocks", type=positive, help="depth, instead of the shape's own")
    parser.add_argument("--samples", type=positive, default=512, help="calibration samples")
    parser.add_argument("--seq-len", type=positive, default=2048, help="tokens in each")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args(argv)
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.exit(2, f"This benchmark needs a CUDA device, and torch {torch.__version__} finds none.\n")

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        size = synthetic.write(args.shape, model, blocks=args.blocks, device=args.device)
        print(f"{machine()}, torch {torch.__version__}")
        print(f"Shape {args.shape}, {mebibytes(size)} in bf16, {args.samples} x {args.seq_len} tokens\n", flush=True)
        try:
            for preset in args.presets:
                measure_preset(preset, model, args, Path(scratch, "output"))
        except BenchmarkError as error:
            parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
