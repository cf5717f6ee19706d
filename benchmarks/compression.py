"""Compress one model with llmcompressor and with the workbench, and compare time, memory, size and KL.

Each side runs on the CPU in a fresh process, on the same rows of tokens. (On Apple silicon the peer picks the GPU
by itself.) Calibration and test texts come from the Hub unless files are given.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks import measure, ours, texts
from benchmarks.cases import CASES, MODEL, SECOND_RECIPES, SIDES
from benchmarks.measure import BenchmarkError, positive
from benchmarks.results import Results, Run
from benchmarks.score import WINDOWS, Scorer, weight_bytes


@dataclass(frozen=True)
class Workload:
    """`rows` holds the start of `calibration` already tokenized, which is how the peer takes it."""

    model: Path
    calibration: Path
    rows: Path
    samples: int
    peer_dtype: str
    scorer: Scorer

    def run(self, case: str, side: str, output: Path) -> Run:
        if side == "peer":
            command = [CASES[case].peer_python, "-m", "benchmarks.peer", case, self.model, self.rows, self.peer_dtype]
            used = measure.run([*command, output], env={"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""})
            label = used.stdout.splitlines()[-1]
        else:
            dataset = None if side == "ours-built-in" else self.calibration
            preset, label = SECOND_RECIPES.get(side, CASES[case].preset), SIDES[side]
            effort = {"ours-fast": "fast", "ours-best": "best", "ours-max": "max"}.get(side)
            cache = self.rows.with_name(f"cache-{case}") if side in ("ours", *SECOND_RECIPES) else None
            used = ours.compress(
                self.model,
                preset,
                output,
                samples=self.samples,
                device="cpu",
                dataset=dataset,
                effort=effort,
                cache=cache,
            )
        size, kl = weight_bytes(output), self.scorer.kl(output)
        return Run(case, side, label, used.seconds, used.cpu_seconds, used.peak_bytes, size, kl)


def schedule(cases: list[str], only: list[str] | None, folder: Path) -> list[tuple[str, str, Path]]:
    """Return each run's case, side and output folder, after checking that it can start."""
    runs = []
    for name in dict.fromkeys(cases):
        case = CASES[name]
        sides = [side for side in ("peer", *case.sides) if only is None or side in only]
        if "peer" in sides and not case.peer_python.exists():
            raise BenchmarkError(f"{case.peer_python} is missing. Use `make bench`, or pass --only ours.")
        if "ours" not in sides and SECOND_RECIPES.keys() & set(sides):
            raise BenchmarkError("A second recipe needs a first. Add ours to --only.")
        runs += [(name, side, folder / f"{name}-{side}") for side in sides]
    for *_, output in runs:
        if output.exists():
            raise BenchmarkError(f"{output} already exists. Remove it, or give --keep another folder.")
    return runs


def prepare(args: argparse.Namespace, peer_dtype: str, scratch: Path) -> Workload:
    """Download and tokenize everything, so that no timed process waits for the network."""
    calibration = args.calibration or texts.fetch_calibration(scratch)
    if calibration.suffix != ".txt":
        raise BenchmarkError("--calibration must be a .txt file, so that both sides cut it into the same rows.")
    tests = args.text or texts.fetch_tests(scratch)
    model = model_folder(args.model)
    rows = scratch / "rows.json"
    rows.write_text(json.dumps(texts.first_samples(calibration, AutoTokenizer.from_pretrained(model), args.samples)))
    return Workload(model, calibration, rows, args.samples, peer_dtype, Scorer(str(model), tests, args.windows))


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"]))
    except Exception as error:  # The Hub's client and its HTTP library each raise their own kinds.
        raise BenchmarkError(f"Cannot get {model} from the Hub ({error}).\nPass --model FOLDER.") from error


def compare(args: argparse.Namespace, scratch: Path) -> Results:
    """Run both sides of each case. A failure is recorded, and does not stop the other runs."""
    runs = schedule(args.cases, args.only, args.keep or scratch)
    machine = measure.machine()
    work = prepare(args, "bfloat16" if machine.bf16 else "float32", scratch)
    results = Results(machine, args.model, work.calibration.name, args.samples, args.windows, work.peer_dtype)
    report = args.json or (args.keep or measure.ROOT / "build") / "compression.json"
    for folder in filter(None, [args.keep, report.parent]):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        for number, (case, side, output) in enumerate(runs, 1):
            print(f"[{number}/{len(runs)}] {case}, {side}", file=sys.stderr)
            try:
                results.runs.append(work.run(case, side, output))
            except BenchmarkError as error:
                results.failures[output.name] = str(error)
                print(error, file=sys.stderr)
            results.save(report)
    finally:
        results.show()
    print(f"\nSaved to {report}")
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compression", description=__doc__)
    add = parser.add_argument
    routine = [name for name, case in CASES.items() if case.is_routine]
    add("--cases", nargs="+", choices=CASES, default=routine, help="default: all but gptq2 and autoround")
    add("--only", nargs="+", choices=["peer", *SIDES], help="of each case's runs; 'ours' is the default effort")
    add("--model", default=MODEL, help="a Hub id or a folder; the peer's int4 groups are 64 wide whatever the model")
    add("--samples", type=positive, default=64, metavar="N", help=f"calibration rows of {texts.WINDOW} tokens")
    add("--calibration", type=Path, metavar="FILE", help="a .txt file (default: WikiText-2's validation split)")
    add("--text", type=Path, nargs="+", action="extend", metavar="FILE", help="default: WikiText-2's and GSM8K's tests")
    add("--windows", type=positive, default=WINDOWS, metavar="N", help="rows scored in each text")
    add("--keep", type=Path, metavar="DIR", help="keep the checkpoints, as DIR/CASE-SIDE")
    add("--json", type=Path, metavar="FILE", help="default: compression.json in --keep's folder, or in build/")
    args = parser.parse_args(argv)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            results = compare(args, Path(scratch))
    except (BenchmarkError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The finished runs are in the JSON file.\n")
    if results.failures:
        parser.exit(1, f"Failed: {', '.join(results.failures)}\n")


if __name__ == "__main__":
    main()
