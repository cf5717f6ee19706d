"""The run that `benchmarks.gpu` watches. Its last line is JSON, and says when each phase began and ended."""

import json
import sys
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import workbench as wb
from workbench.engine.calibration import Calibrator
from workbench.engine.events import Progress
from workbench.engine.layers import LayerCompressor

_HELD_OUT_SAMPLES = 8


def main(model: str, preset: str, output: str, device: str, samples: str, length: str) -> None:
    vocabulary = json.loads(Path(model, "config.json").read_bytes())["vocab_size"]
    shape = int(samples) + _HELD_OUT_SAMPLES, int(length)
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    keywords = {"dataset": [{"input_ids": row} for row in ids.tolist()], "device": device, "cache": False}
    keywords |= {"num_calibration_samples": int(samples), "max_seq_length": int(length)}
    changes: list[tuple[float, str]] = []
    parts: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def watch(event: object) -> None:
        if isinstance(event, Progress) and not (changes and changes[-1][1] == event.phase):
            changes.append((time.time(), event.phase))

    def timed(name: str, function: Any) -> Any:
        def call(*arguments: Any, **more: Any) -> Any:
            began = time.time()
            returned = function(*arguments, **more)
            torch.get_device_module(torch.device(device)).synchronize()
            parts[name].append((began, time.time()))
            return returned

        return call

    wb.Recipe.load(preset)  # It imports the last of the libraries.
    oneshot, began = wb.oneshot, time.time()
    with (
        patch.object(Calibrator, "observe", timed("  of which forward passes and Hessians", Calibrator.observe)),
        patch.object(
            LayerCompressor, "compress", timed("  of which solving, packing and writing", LayerCompressor.compress)
        ),
    ):
        result = oneshot(model, preset, output_dir=output, on_event=watch, **keywords)
    changes.append((ended := time.time(), ""))

    phases: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for (start, phase), (stop, _) in pairwise(changes):
        phases[phase].append((start, stop))
        phases |= parts if phase == "compress" else {}
    plan = wb.plan(model, preset, **keywords)
    report = {
        "phases": phases | {"the run": [(began, ended)]},
        "kl": result.quality.kl,
        "notices": [notice.message for notice in result.notices],
        "peak_device_bytes": None if device == "cpu" else torch.accelerator.max_memory_allocated(),
        "forecast_device_bytes": plan.peak_device_bytes,
        "forecast_seconds": plan.seconds,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
