"""KL against time, from the JSON file of `benchmarks.compression`. Each job is a row, and each text a column."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cases import CASES, SECOND_RECIPES

_OURS, _PEER = "#1a73b5", "#c2571a"


def draw(results: dict[str, Any]) -> Figure:
    runs = [run for run in results["runs"] if run["side"] not in ("ours-built-in", *SECOND_RECIPES)]
    jobs, texts = list(dict.fromkeys(run["case"] for run in runs)), list(runs[0]["kl"])
    figure = Figure(figsize=(4.4 * len(texts), 2.4 * len(jobs)), layout="constrained")
    for job, row in zip(jobs, figure.subplots(len(jobs), len(texts), squeeze=False), strict=True):
        of_job = [run for run in runs if run["case"] == job]
        for text, axes in zip(texts, row, strict=True):
            for run in of_job:
                point, colour = (run["seconds"], run["kl"][text]), _PEER if run["side"] == "peer" else _OURS
                axes.plot(*point, "s" if run["side"] == "peer" else "o", color=colour)
                name = run["label"] if run["side"] == "peer" else run["side"].partition("-")[2] or "default"
                above = 6 if run["side"] != "ours" else -13
                axes.annotate(name, point, (0, above), textcoords="offset points", ha="center", color=colour, size=9)
            axes.set_title(f"{CASES[job].title}: {text}", size=10, loc="left")
            axes.set_xlim(0, 1.2 * max(run["seconds"] for run in runs))
            axes.set_ylim(0, 1.25 * max(run["kl"][text] for run in of_job) or 1)
            axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds, whole process", size=10)
    figure.supylabel("KL from the original, nats per token", size=10)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="a .png or .svg file")
    args = parser.parse_args(argv)
    draw(json.loads(args.results.read_text(encoding="utf-8"))).savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
