"""Runs everything that `test_stand_in` asserts on, in the one process that has the stand-in device."""

import json
import sys
import threading
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.engine.on_device import CASES, compare, natively
from tests.runs import BLOCK_PRESETS, PACKED_PRESETS, run, train
from tests.second_device import DEVICE, SecondDevice, traffic
from tests.tiny import tiny_checkpoint, token_rows
from tests.training.on_ranks import CASES as TRAININGS
from tests.training.on_ranks import RECIPE
from workbench.engine.events import Progress
from workbench.formats.reading import dense_tensors
from workbench.methods.kernels import choice, on_cpu
from workbench.storage.source import open_checkpoint


def check_the_stand_in():
    ones = torch.ones(2, 2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)
    for dtype in (torch.float64, torch.float8_e4m3fn):
        with pytest.raises(TypeError):
            ones.to(dtype)
    with pytest.raises(NotImplementedError):
        torch.linalg.eig(ones)
    errors = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading, "excepthook", errors.append)
        (thread := threading.Thread(target=ones.cpu)).start()
        thread.join()
    assert "second thread" in str(errors[0].exc_value)
    traffic.clear()
    float(torch.ones(5).to(DEVICE)[:3].cpu().to(DEVICE).sum())
    assert traffic == {"up": 32, "down": 12, "syncs": 2}


def sweep(targets, pull, columns, revisit):
    """It stays on the device, as a fused kernel does, and saves the tests a great many small operations."""
    parts = {name: getattr(value, "values_on_cpu", value) for name, value in vars(columns).items()}
    on_cpu.round_columns_(*(getattr(x, "values_on_cpu", x) for x in (targets, pull)), type(columns)(**parts), revisit)


def on_both(work):
    """On the device, and then on the CPU without the stand-in's slow dispatch."""
    found = work(DEVICE)
    with natively():
        return found, work(torch.device("cpu"))


def preset(folder, source, name):
    """The KL on the device and on the CPU, and whether the device decodes the output as the CPU does."""
    keywords = {"dataset": token_rows(14, 24), "num_calibration_samples": 8, "evaluate": True}
    if "distill" in name:
        keywords = {"max_steps": 2, "evaluate": True, "effort": "default"}  # The case "joint" covers ADMM.
        results = on_both(lambda x: train(source, name, folder / x.type, device=x, **keywords))
    else:
        results = on_both(lambda x: run(source, name, folder / x.type, device=x, **keywords))
    tensors = dense_tensors(open_checkpoint(results[0].folder)).values()
    same = [x.rows_on(0, x.height, DEVICE).cpu().equal(x.rows(0, x.height)) for x in tensors]
    return {"kl": [result.quality.kl for result in results], "decodes": all(same)}


def cut(folder, family):
    source = tiny_checkpoint(folder / "source", family, num_hidden_layers=3)
    recipe = wb.DepthPruningModifier(sparsity=0.3) + wb.WidthPruningModifier(sparsity=0.25)
    if family == "mixtral":
        recipe += wb.REAPPruningModifier(sparsity=0.25)
    keywords = {"dataset": token_rows(14, 24), "num_calibration_samples": 8, "evaluate": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench.algorithms.cuts.mlp_tuning._LEAST_TOKENS", 64)
        patch.setattr("workbench.quality.continuation._MOST_TOKENS", 8)
        return [x.quality.kl for x in on_both(lambda x: run(source, recipe, folder / x.type, device=x, **keywords))]


def fitted(source):
    data = {"dataset": token_rows(8, 24), "cache": False, "on_event": [].append}
    found = on_both(lambda device: wb.sensitivity(source, device=device, **data))
    assert wb.fit(found[0], bits=6).modifiers
    return [sum(kl for layer in each.estimates.values() for kl in layer.values()) for each in found]


def trained(folder, source, case):
    results = on_both(lambda x: train(source, RECIPE, folder / x.type, device=x, max_steps=3, **TRAININGS[case]))
    return [list(result.history.kl.dropna()) for result in results]


def counted(folder):
    """A default run, with twice the batches and with as many, on a model whose blocks hold most of its weights."""
    source = tiny_checkpoint(
        folder / "source",
        dtype=torch.bfloat16,
        num_hidden_layers=6,
        hidden_size=128,
        intermediate_size=256,
        tie_word_embeddings=False,
    )
    found = {"model": (source / "model.safetensors").stat().st_size, "syncs in a block": []}

    for count in (2, 4):
        marks = []

        def watch(event, marks=marks):
            if isinstance(event, Progress) and event.phase == "compress":
                marks.append(traffic["syncs"])

        data = {"dataset": token_rows(4 * count + 2), "num_calibration_samples": 4 * count, "batch_size": 4}
        traffic.clear()
        run(source, "w4a16", folder / str(count), device=DEVICE, evaluate=True, on_event=watch, **data)
        found["syncs in a block"].append(marks[3] - marks[2])
    return found | traffic


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    small = tiny_checkpoint(folder / "small", num_hidden_layers=1, intermediate_size=64, dtype=torch.bfloat16)
    wide = tiny_checkpoint(folder / "wide", num_hidden_layers=1, intermediate_size=256, dtype=torch.bfloat16)
    with SecondDevice(), pytest.MonkeyPatch.context() as patch:
        check_the_stand_in()
        found = {"plain sweep": preset(folder / "plain", small, "w4a16")}
        patch.setattr("workbench.methods.kernels.choice.kernel_for", lambda device: choice.Kernel(sweep))
        found |= {
            "traffic": counted(folder / "traffic"),
            "presets": {name: preset(folder / name, small, name) for name in PACKED_PRESETS}
            | {name: preset(folder / name, wide, name) for name in BLOCK_PRESETS},
            "cuts": [cut(folder / family, family) for family in ("llama", "mixtral")],
            "fit": fitted(small),
            "training": {case: trained(folder / case, small, case) for case in TRAININGS},
            "cases": {case: compare(folder / "cases" / case, case, DEVICE) for case in CASES},
        }
    print(json.dumps(found))
