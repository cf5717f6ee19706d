"""Measure saving and decompressing a synthetic model, beside transformers and compressed-tensors.

Each run is a fresh process on the CPU, with its input in the page cache. Every output is compared with the first of
its case, weight by weight. The 1b model needs about 10 GB of scratch space, and the peers about 6 GB of memory.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from benchmarks import checkpoint_inputs, measure, synthetic
from benchmarks.measure import ROOT, BenchmarkError, mebibytes, positive, print_table
from workbench.storage.source import open_checkpoint

PEER = "compressed-tensors"
PRUNING_PEER = ROOT / ".venv-peers" / "pruning" / "bin" / "python"
MOST_ADDED_BYTES, MOST_PEAK_BYTES = 200 * 10**6, 2**30
INPUT_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Side:
    job: str
    package: str = "compression-workbench"
    python: Path = Path(sys.executable)

    def label(self) -> str:
        script = f"from importlib.metadata import version; print(version({self.package!r}))"
        return f"{self.package} {measure.run([self.python, '-c', script]).stdout.strip()}, {self.job}"


@dataclass(frozen=True)
class Case:
    """The first side is Workbench. Without a `preset`, the input is the dense model."""

    title: str
    sides: tuple[Side, ...]
    preset: str | None = None
    two_of_four: bool = False
    least_speed_up: float = 0


CASES = {
    "save": Case("save, offloaded to disk", (Side("save"), Side("save_pretrained", "transformers"))),
    "bitmask": Case(
        "decompress 2:4 + FP8",
        (Side("decompress"), *(Side(job, PEER, PRUNING_PEER) for job in ("from_pretrained", "model_compressor"))),
        preset="FP8_DYNAMIC",
        two_of_four=True,
        least_speed_up=6,
    ),
    "w4a16": Case(
        "decompress W4A16",
        (Side("decompress"), *(Side(job, PEER) for job in ("from_pretrained", "convert_checkpoint"))),
        preset="W4A16",
        least_speed_up=2,
    ),
}


@dataclass(frozen=True)
class Run:
    """`work_seconds` and `added_bytes` leave out imports, and loading the model that is to be saved."""

    case: str
    label: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    work_seconds: float
    added_bytes: int


def run_case(name: str, base: Path, scratch: Path, repeats: int) -> Iterator[Run]:
    """Yield each side's fastest run, with the most memory that any of its runs took."""
    case, source, expected = CASES[name], base, base
    if case.preset:
        source, expected = scratch / "input", scratch / "expected"
        options = {"two_of_four": case.two_of_four, "max_shard_size": INPUT_SHARD_BYTES}
        checkpoint_inputs.write(base, source, case.preset, **options)
    for side in case.sides:
        label, runs, output = side.label(), [], scratch / "output"
        print(f"{case.title}: {label}", file=sys.stderr)
        for _ in range(repeats):
            shutil.rmtree(output, ignore_errors=True)
            os.sync()  # Otherwise this run would wait for an earlier run's writes.
            command = [side.python, "-m", "benchmarks.checkpoint_jobs", side.job, source, output, base]
            used = measure.run(command, env={"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""})
            inner = json.loads(used.stdout.splitlines()[-1])
            runs.append(asdict(Run(name, label, used.seconds, used.cpu_seconds, used.peak_bytes, **inner)))
        if expected.exists():
            require_same(output, expected, label)
        else:
            output.rename(expected)
        memory = {field: max(run[field] for run in runs) for field in ("peak_bytes", "added_bytes")}
        yield Run(**min(runs, key=lambda run: run["seconds"]) | memory)


def require_same(output: Path, expected: Path, label: str) -> None:
    """Compare the weights, allowing for rounding, because `model_compressor` always computes in fp16."""

    def is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
        return torch.equal(first, second) or torch.allclose(first.float(), second.float(), rtol=2**-7, atol=1e-7)

    written, wanted = open_checkpoint(output).tensors, open_checkpoint(expected).tensors
    for name, tensor in wanted.items():
        if name not in written or not all(
            is_close(written[name].rows(*span), tensor.rows(*span)) for span in tensor.spans()
        ):
            raise BenchmarkError(f"{label} did not write the expected {name}, so its figures mean nothing.")


def verdicts(runs: list[Run]) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each measure, its figure, its target and whether that is met. `runs` are of one case, ours first."""
    (ours, *peers), case = runs, CASES[runs[0].case]
    if not case.preset:
        added = f"{ours.added_bytes / 1e6:.0f} MB"
        yield f"{case.title}: added RSS", added, "under 200 MB", ours.added_bytes < MOST_ADDED_BYTES
        return
    yield f"{case.title}: peak RSS", mebibytes(ours.peak_bytes), "under 1 GiB", ours.peak_bytes < MOST_PEAK_BYTES
    for peer in peers:
        ratio, least = peer.seconds / ours.seconds, case.least_speed_up
        yield f"{case.title}: speed-up over {peer.label}", f"{ratio:.1f}x", f"at least {least}x", ratio >= least


def show(runs: list[Run]) -> None:
    def figures(run: Run) -> list[str]:
        times = (f"{seconds:.1f} s" for seconds in (run.seconds, run.work_seconds, run.cpu_seconds))
        return [CASES[run.case].title, run.label, *times, mebibytes(run.peak_bytes), mebibytes(run.added_bytes)]

    print_table(["case", "run", "process", "work alone", "CPU time", "peak RSS", "added RSS"], map(figures, runs))
    print("\nSpeed-ups are of the whole process. Only ours waits until its files are on the disk.\n")
    by_case = ([run for run in runs if run.case == name] for name in dict.fromkeys(run.case for run in runs))
    rows = ([*texts, "met" if met else "MISSED"] for of_case in by_case for *texts, met in verdicts(of_case))
    print_table(["measure", "result", "target", ""], rows)


def compare(args: argparse.Namespace, scratch: Path) -> dict[str, str]:
    """Run every case, and return the reasons for those that failed."""
    if "bitmask" in args.cases and not PRUNING_PEER.exists():
        raise BenchmarkError(f"{PRUNING_PEER} is missing. Use `make bench-checkpoints`, or leave out the bitmask case.")
    args.json.parent.mkdir(parents=True, exist_ok=True)
    size = synthetic.write(args.shape, scratch / "base", blocks=args.blocks)
    machine, runs, failures = measure.machine(), [], {}
    for name in dict.fromkeys(args.cases):
        try:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                runs.extend(run_case(name, scratch / "base", Path(folder), args.repeats))
        except BenchmarkError as error:
            failures[name] = str(error)
            print(error, file=sys.stderr)
        report = {"machine": asdict(machine), "model_bytes": size, "runs": list(map(asdict, runs))}
        args.json.write_text(json.dumps(report | {"failures": failures}, indent=2) + "\n", encoding="utf-8")
    print(f"\nThe synthetic {args.shape} model, {size:,} bytes in bf16; the fastest of {args.repeats} runs")
    print(f"On the CPU of: {machine}\n")
    show(runs)
    print(f"\nSaved to {args.json}")
    return failures


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--shape", choices=synthetic.SHAPES, default="1b", help="default: 1b, which the targets are for")
    add("--blocks", type=positive, metavar="N", help="depth, instead of the shape's own")
    add("--repeats", type=positive, default=2, metavar="N", help="runs of each side (default: 2)")
    add("--scratch", type=Path, default=ROOT / "build", metavar="DIR", help="on the disk to measure (default: build/)")
    add("--json", type=Path, default=ROOT / "build" / "checkpoints.json", metavar="FILE")
    args = parser.parse_args(argv)
    try:
        args.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            failures = compare(args, Path(scratch).resolve())
    except (BenchmarkError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The finished cases are in the JSON file.\n")
    if failures:
        parser.exit(1, f"Failed: {', '.join(failures)}\n")


if __name__ == "__main__":
    main()
