"""Time, peak RAM and peak GPU memory of the main presets on a random-weight model. Needs CUDA, but no network."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import ours, synthetic
from benchmarks.measure import BenchmarkError, machine, mebibytes, positive, print_table
from benchmarks.texts import WINDOW

PRESETS = ("w4a16", "w3a16", "fp8", "sparse-2of4")
HEADER = ("preset", "whole process", "compression alone", "peak RAM", "peak GPU memory")


def measure_preset(preset: str, model: Path, samples: int, output: Path) -> list[str]:
    """A row of the table. Calibration is on the built-in set."""
    used = ours.compress(model, preset, output, samples=samples, device="cuda")
    record = json.loads((output / "workbench.json").read_text(encoding="utf-8"))
    shutil.rmtree(output)
    if not record["peak_device_bytes"]:
        raise BenchmarkError(f"{preset} ran without using the GPU.")
    if slow := [notice["message"] for notice in record["notices"] if "fused column sweep" in notice["message"]]:
        raise BenchmarkError(slow[0])
    times = [f"{used.seconds:.1f} s", f"{record['seconds']:.1f} s"]
    return [preset, *times, mebibytes(used.peak_bytes), mebibytes(record["peak_device_bytes"])]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--presets", nargs="+", default=PRESETS, metavar="PRESET")
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="1b")
    parser.add_argument("--blocks", type=positive, help="depth, instead of the shape's own")
    parser.add_argument("--samples", type=positive, default=64, help=f"calibration rows of {WINDOW} tokens")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.exit(2, f"This benchmark needs a CUDA device, and torch {torch.__version__} finds none.\n")

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        size = synthetic.write(args.shape, model, blocks=args.blocks)
        print(f"{machine()}\nShape {args.shape}, {mebibytes(size)} in bf16, {args.samples} x {WINDOW} tokens\n")
        try:
            for preset in args.presets:
                print(f"Running {preset}", file=sys.stderr)
                rows.append(measure_preset(preset, model, args.samples, Path(scratch, "output")))
        except BenchmarkError as error:
            parser.exit(1, f"{error}\n")
        finally:
            print_table(HEADER, rows)


if __name__ == "__main__":
    main()
