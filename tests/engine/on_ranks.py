"""Under a launcher: runs each case, and then one in which rank 1 is given another recipe."""

import os
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.runs import STATIC_RECIPE, run
from tests.tiny import token_rows

CASES = {
    "gptq": ("llama", "w4a16", {}),
    "no data": ("llama", wb.QuantizationModifier(scheme="FP8_DYNAMIC", ignore=[]), {}),
    "static scales": ("llama", STATIC_RECIPE, {}),
    "in sequence": ("llama", wb.GPTQModifier(scheme="W4A16", sequential_update=True, ignore=[]), {}),
    "experts": ("mixtral", wb.AWQModifier(n_grid=2) + wb.QuantizationModifier(scheme="W4A16"), {}),
    "one row": ("llama", "sparse-2of4", {"dataset": token_rows(1, 400)}),
    "best": ("llama", wb.SmoothQuantModifier() + wb.GPTQModifier(scheme="W4A16", effort="best"), {}),
    "autoround": ("llama", wb.AutoRoundModifier(scheme="W4A16", iters=2, batch_size=16), {}),
}

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    for number, (case, (family, recipe, keywords)) in enumerate(CASES.items()):
        if number == 3:  # As `accelerate` does, and as the first cases must work without.
            torch.distributed.init_process_group("gloo")
        assert len(run(folder / family, recipe, folder / case, **keywords).layers)
    with pytest.raises(wb.WorkbenchError, match="Rank 1 differs from rank 0 in its recipe"):
        run(folder / "llama", ["w4a16", "w8a8"][rank], folder / "never")
    with pytest.raises(wb.WorkbenchError, match=["already exists", "has lost another rank"][rank]):
        run(folder / "llama", "fp8", folder / "gptq")
    run(folder / "llama", "fp8", folder / f"alone-{rank}", distributed=False)
    torch.distributed.destroy_process_group()
