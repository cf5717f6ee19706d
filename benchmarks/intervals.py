"""How often the KL's interval covers a whole text's KL, and how often two runs that differ by noise are told apart."""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

import workbench as wb
from benchmarks import measure, texts
from benchmarks.cases import MODEL
from benchmarks.measure import BenchmarkError, positive
from workbench.quality.figures import Quality
from workbench.quality.intervals import mean_interval


def on_rows(quality: Quality, rows: list[int]) -> Quality:
    """What measuring on these of its rows alone would have given."""
    sums, counts = (tuple(values[row] for row in rows) for values in (quality.row_damage, quality.row_counts))
    figures = {"kl": sum(sums) / sum(counts), "kl_interval": mean_interval(sums, counts), "tokens": sum(counts)}
    return replace(quality, **figures, rows=len(rows), row_damage=sums, row_counts=counts)


def rates(first: Quality, second: Quality, rows: int, seed: int = 0) -> tuple[int, int, int]:
    """Returns the number of disjoint draws, those whose interval covers the KL, and those that tell the runs apart."""
    order = random.Random(seed).sample(range(first.rows), first.rows)
    draws = [order[start : start + rows] for start in range(0, first.rows - rows + 1, rows)]
    pairs = [(on_rows(first, draw), on_rows(second, draw)) for draw in draws]
    covered = sum(one.kl_interval[0] <= first.kl <= one.kl_interval[1] for one, _ in pairs)
    return len(draws), covered, sum(one.against(other).verdict != "cannot tell" for one, other in pairs)


def measured(args: argparse.Namespace, scratch: Path) -> list[Quality]:
    """Two `w4a16` runs that differ in the seed that draws their calibration rows, each on the whole text."""
    count, text = args.draws * args.rows, args.text or texts.fetch_calibration(scratch)
    ids = AutoTokenizer.from_pretrained(args.model)(texts.read(text), verbose=False)["input_ids"]
    if len(ids) < count * args.length:
        raise BenchmarkError(f"{text} has {len(ids):,} tokens, too few for {count:,} rows of {args.length}.")
    rows = [{"input_ids": ids[start : start + args.length]} for start in range(0, count * args.length, args.length)]
    everything = {"num_calibration_samples": count, "evaluation_tokens": count * args.length}
    qualities = []
    for seed in (1, 2):
        draw = {"seed": seed, "shuffle_calibration_samples": True, "num_calibration_samples": args.samples}
        result = wb.oneshot(args.model, "w4a16", output_dir=scratch / str(seed), evaluate=False, **draw)
        qualities.append(wb.evaluate(result, dataset=rows, max_seq_length=args.length, **everything))
    return qualities


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.intervals", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a Hub id or a folder")
    add("--text", type=Path, metavar="FILE", help="a long .txt file (default: WikiText-2's validation split)")
    add("--draws", type=positive, default=200, metavar="N", help="disjoint draws")
    add("--rows", type=positive, default=8, metavar="N", help="rows in a draw")
    add("--length", type=positive, default=128, metavar="N", help="tokens in a row")
    add("--samples", type=positive, default=64, metavar="N", help="calibration rows, from the built-in set")
    args = parser.parse_args(argv)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            first, second = measured(args, Path(scratch))
    except (BenchmarkError, OSError, wb.WorkbenchError) as error:
        parser.exit(2, f"{error}\n")
    print(f"On the whole text the runs have {first.headline} and {second.headline}; {first.against(second)}.")
    table = []
    for rows in dict.fromkeys([max(args.rows // 2, 2), args.rows, 2 * args.rows, 4 * args.rows]):
        draws, covered, different = rates(first, second, rows)
        table += [[str(rows), str(draws), f"{covered / draws:.1%}", f"{different / draws:.1%}"]] if draws else []
    measure.print_table(["rows in a draw", "draws", "covered", "called different"], table)


if __name__ == "__main__":
    main()
