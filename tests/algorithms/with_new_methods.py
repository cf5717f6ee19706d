"""Run by test_new_method.py in a copy of the package that has three more methods. It prints what it finds, as JSON."""

import json
import sys
from pathlib import Path

import workbench as wb
from tests.runs import finish, in_block, run, stop, weights_of
from tests.tiny import token_rows

YAML = "MeanPreservingModifier: {scheme: W4A16, passes: %d}"


def main(source, folder):
    plans = [wb.plan(source, YAML % passes, dataset=token_rows(16), device="cpu") for passes in (1, 10**6)]
    stop(in_block(1), source, YAML % 8, folder / "resumed")
    resumed, blocks = finish(source, YAML % 8, folder / "resumed")
    whole = run(source, wb.MeanPreservingModifier(scheme="W4A16", passes=8), folder / "whole")

    pruning = wb.RelativePruningModifier(mask_structure="2:4")
    composed = run(
        source, wb.HalvingModifier() + pruning + wb.MeanPreservingModifier(scheme="W8A16"), folder / "composed"
    )

    bench = wb.Workbench(source, "sparse-50")
    bench.steps.add("MeanPreservingModifier", scheme="W4A16")
    in_widget = bench.plan.layers.method[1]
    bench.close()
    return {
        "planned": sorted(set(plans[0].layers.method)),
        "seconds": [plan.seconds for plan in plans],
        "blocks after the stop": blocks,
        "same bytes": weights_of(resumed.folder) == weights_of(whole.folder),
        "composed": composed.layers.method[0],
        "in the widget": in_widget,
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), Path(sys.argv[2]))))
