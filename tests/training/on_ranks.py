"""Under a launcher: trains each case on two ranks, with half of each step's rows on each."""

import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.runs import train
from workbench.engine.events import TrainingPoint

RECIPE = wb.MagnitudePruningModifier(sparsity=0.5) + wb.QuantizationModifier(scheme="W8A16", targets="re:.*q_proj")
RECIPE += wb.LogitDistillationModifier(optim="sgd", keep_best=False)
CASES = {"whole": {"learning_rate": 0.05}, "blocks": {"learning_rate": 0.05, "blockwise": True}}


def stop_at_five(event):
    if isinstance(event, TrainingPoint) and event.step == 5:
        raise KeyboardInterrupt


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for case, keywords in CASES.items():
        result = train(folder / "source", RECIPE, folder / case, per_device_train_batch_size=2, **keywords)
        assert len(result.history) > 10 and not torch.distributed.is_initialized()
    with pytest.raises(wb.WorkbenchError, match="stopped being finite"):
        train(folder / "source", RECIPE, folder / "never", learning_rate=1e30, max_grad_norm=0)
