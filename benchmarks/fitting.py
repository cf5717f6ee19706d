"""What a fitted recipe gains over a uniform one, and how well its size and KL are predicted."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import workbench as wb
from benchmarks import measure, ours, texts
from benchmarks.cases import MODEL
from benchmarks.compression import model_folder
from benchmarks.measure import BenchmarkError, positive
from benchmarks.score import WINDOWS, Scorer, weight_bytes

SHARES = (0.6, 0.7068, 0.8, 0.9, 1.0)
"""Budgets, as shares of the uniform checkpoint. For SmolLM2 the second is 80 MB."""


def fits(args: argparse.Namespace, scratch: Path) -> list[list[str]]:
    """Return the table: a header, a row for the uniform recipe, and a row for each fit."""
    data, model = args.calibration or texts.fetch_calibration(scratch), model_folder(args.model)
    scorer = Scorer(str(model), args.text or texts.fetch_tests(scratch), args.windows)
    kept = args.keep or scratch

    def compress(recipe: str, name: str) -> measure.Measurement:
        return ours.compress(model, recipe, kept / name, samples=args.samples, device="cpu", dataset=data)

    uniform = compress("w4a16", "uniform")
    size = weight_bytes(kept / "uniform")
    command = [sys.executable, "-m", "workbench", "fit", model, "--size", size, "--dataset", data, "--device", "cpu"]
    command += ["--no-shuffle"]
    fitting = measure.run([*command, "--samples", args.samples, "--seq-len", texts.WINDOW], env={"HF_HUB_OFFLINE": "1"})
    print(
        f"w4a16: {uniform.seconds:.1f} s, {measure.mebibytes(uniform.peak_bytes)}. workbench fit: {fitting.seconds:.1f}"
        f" s, {measure.mebibytes(fitting.peak_bytes)}: {fitting.seconds / uniform.seconds:.2f} times as long.",
        flush=True,
    )
    sensitivity = wb.sensitivity(
        model,
        dataset=data,
        num_calibration_samples=args.samples,
        max_seq_length=texts.WINDOW,
        device="cpu",
        shuffle_calibration_samples=False,
    )
    baseline = scorer.kl(kept / "uniform")
    rows = [["recipe", "budget", "bytes", "predicted KL", *(f"KL {text}" for text in baseline)]]
    rows.append(["w4a16", "", f"{size:,}", "", *(f"{kl:.4f}" for kl in baseline.values())])
    cases = [("transformers", False, size), *(("workbench", True, int(share * size)) for share in args.shares)]
    for runtime, quantize_table, budget in cases:
        fit = sensitivity.curve(runtime, quantize_table=quantize_table, effort=args.effort).at(budget)
        name = f"{runtime}-{budget}"
        compress(str(fit.recipe.save(kept / f"{name}.yaml")), name)
        scores = scorer.kl(wb.decompress(kept / name, scratch / "dense") if quantize_table else kept / name)
        shutil.rmtree(scratch / "dense", ignore_errors=True)
        sizes = [f"{budget:,}", f"{weight_bytes(kept / name):,}"]
        measured = [f"{kl:.4f} ({kl / baseline[text]:.2f}x)" for text, kl in scores.items()]
        label = "embedding quantized" if quantize_table else "embedding dense"
        rows.append([label, *sizes, f"{fit.kl:.4f}", *measured])
        print(*rows[-1], sep=", ", file=sys.stderr, flush=True)
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fitting", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a Hub id or a folder")
    add("--shares", type=float, nargs="+", default=SHARES, metavar="X", help="budgets, as shares of w4a16's size")
    add("--effort", choices=("best", "default"), default="best", help="of the fitted recipes")
    add("--samples", type=positive, default=64, metavar="N", help="calibration rows")
    add("--calibration", type=Path, metavar="FILE", help="a .txt file (default: WikiText-2's validation split)")
    add("--text", type=Path, nargs="+", action="extend", metavar="FILE", help="default: WikiText-2's and GSM8K's tests")
    add("--windows", type=positive, default=WINDOWS, metavar="N", help="rows scored in each text")
    add("--keep", type=Path, metavar="DIR", help="keep the recipes and checkpoints there")
    args = parser.parse_args(argv)
    print(measure.machine())
    try:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["WORKBENCH_CACHE"] = scratch  # An empty cache makes the fit measure the sensitivity.
            header, *rows = fits(args, Path(scratch))
    except (BenchmarkError, OSError, wb.WorkbenchError) as error:
        parser.exit(2, f"{error}\n")
    measure.print_table(header, rows)


if __name__ == "__main__":
    main()
