"""Runs and measures the workbench the way a user starts it: through its command line."""

import sys
from pathlib import Path

from benchmarks import measure
from benchmarks.texts import WINDOW


def compress(
    model: Path,
    recipe: str,
    output: Path,
    *,
    samples: int,
    device: str,
    dataset: Path | None = None,
    effort: str | None = None,
    cache: Path | None = None,
) -> measure.Measurement:
    """`model` is a folder, so nothing waits for the network. Without `dataset`, the built-in set calibrates."""
    command: list[str | int | Path] = [sys.executable, "-m", "workbench", "compress", model, "--recipe", recipe]
    if dataset:
        command += ["--dataset", dataset, "--no-shuffle"]  # The peer gets the first rows too.
    if effort:
        command += ["--effort", effort]
    command += ["--samples", samples, "--seq-len", WINDOW, "--device", device, "--no-evaluate", "-o", output]
    return measure.run(command, env={"HF_HUB_OFFLINE": "1", **({"WORKBENCH_CACHE": str(cache)} if cache else {})})
