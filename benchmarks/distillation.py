"""What distillation wins back for the best 2:4 model in a fixed time, scored by stock transformers."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import measure, ours, texts
from benchmarks.cases import MODEL
from benchmarks.compression import model_folder
from benchmarks.measure import BenchmarkError, positive
from benchmarks.score import WINDOWS, Scorer

RECIPE = """
LogitDistillationModifier: {ignore: [lm_head]}
OutputDistillationModifier: {comparison: relative, orig_scale: 0, distill_scale: 5}
"""


def distil(args: argparse.Namespace, scratch: Path) -> list[list[str]]:
    """Return the table: a header, the pruned model, the distilled model and the change."""
    data, model = args.calibration or texts.fetch_calibration(scratch), model_folder(args.model)
    scorer = Scorer(str(model), args.text or texts.fetch_tests(scratch), args.windows)
    pruned, output = args.pruned or scratch / "pruned", args.keep or scratch / "distilled"
    if not pruned.exists():
        ours.compress(model, "sparse-2of4", pruned, samples=args.samples, device="cpu", dataset=data, effort="best")
    command = [sys.executable, "-m", "workbench", "train", pruned, "--recipe", args.recipe, "--teacher", model]
    command += ["--dataset", data, "--seq-len", args.seq_len, "--max-steps", args.steps, "--device", "cpu"]
    used = measure.run([*command, "--no-shuffle", "--no-evaluate", "-o", output], env={"HF_HUB_OFFLINE": "1"})
    before, after = scorer.kl(pruned), scorer.kl(output)
    cost = [f"{used.seconds:.0f} s", measure.mebibytes(used.peak_bytes)]
    return [
        ["model", "time", "peak RSS", *(f"KL {text}" for text in before)],
        ["2:4, best", "", "", *(f"{kl:.4f}" for kl in before.values())],
        [f"after {args.steps} x {args.seq_len} tokens", *cost, *(f"{kl:.4f}" for kl in after.values())],
        ["change", "", "", *(f"{after[text] / before[text] - 1:+.1%}" for text in before)],
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distillation", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a Hub id or a folder")
    add("--pruned", type=Path, metavar="DIR", help="the 2:4 model, which is made there if it is not")
    add("--recipe", default=RECIPE, help="a file or YAML text")
    add("--steps", type=positive, default=550, help="the default takes 15 minutes on two cores with bf16 units")
    add("--seq-len", type=positive, default=256, metavar="N", help="tokens in a step")
    add("--samples", type=positive, default=64, metavar="N", help="calibration rows for pruning")
    add("--calibration", type=Path, metavar="FILE", help="a .txt file (default: WikiText-2's validation split)")
    add("--text", type=Path, nargs="+", action="extend", metavar="FILE", help="default: WikiText-2's and GSM8K's tests")
    add("--windows", type=positive, default=WINDOWS, metavar="N", help="rows scored in each text")
    add("--keep", type=Path, metavar="DIR", help="keep the distilled checkpoint there")
    args = parser.parse_args(argv)
    print(measure.machine())
    try:
        with tempfile.TemporaryDirectory() as scratch:
            header, *rows = distil(args, Path(scratch))
    except (BenchmarkError, OSError) as error:
        parser.exit(2, f"{error}\n")
    measure.print_table(header, rows)


if __name__ == "__main__":
    main()
