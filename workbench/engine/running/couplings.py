"""How errors in the outputs of a layer add up in the model's predictions, for effort="best"."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from workbench.checkpoint import safetensors_file
from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.backward import Backward, spread_rows
from workbench.engine.running.passes import Passes
from workbench.errors import Notice
from workbench.methods.coupling import Coupling, square_sizes
from workbench.methods.statistics import InputStatistics


class Couplings:
    """Those of the layers that ask for them, kept in `folder` until their blocks' turns."""

    def __init__(self, passes: Passes, folder: Path) -> None:
        self._passes, self._walk, self._folder = passes, passes.walk, folder

    def of(self, index: int, plans: Sequence[LayerPlan]) -> dict[str, Coupling]:
        file = self._folder / f"{index}.safetensors"
        stored = safetensors_file.read(file) if file.exists() else {}
        found: dict[str, Coupling] = {}
        for plan in plans:
            keys = [f"{plan.layer.name}.{number}" for number in range(len(square_sizes(plan.layer.rows)))]
            if keys[0] in stored:
                found[plan.layer.name] = [stored[key].read().to(self._walk.device, torch.float32) for key in keys]
        return found

    def measure(self) -> None:
        """Before the first block. A run that resumes finds the files."""
        plan, team = self._passes.plan, self._passes.team
        first = min((x.layer.block or 0 for x in plan.steps.active if x.couples), default=None)
        if first is None:
            return
        shutil.rmtree(self._folder, ignore_errors=True)
        rows, count = plan.rows.calibration if plan.rows else (), len(plan.blocks)
        own = [rows[place] for place in spread_rows(rows)[team.rank :: team.size]]
        backward = Backward(self._walk, own, self._folder / "rows", self._passes.reporter, 2 * count - first)
        backward.to_head()
        for index in reversed(range(first, count)):
            self._measure_block(backward, index)
        backward.close()

    def _measure_block(self, backward: Backward, index: int) -> None:
        passes = self._passes
        squares = {
            plan.layer.name: [InputStatistics(size, self._walk.device) for size in square_sizes(plan.layer.rows)]
            for plan in passes.plan.steps.in_block(index)
            if plan.couples
        }
        fault = backward.through(index, {layer: partial(_count, parts) for layer, parts in squares.items()})
        if any(passes.team.from_all(fault)):
            message = f"Blocks of {type(self._walk.model).__name__} give no gradients, so all their outputs count alike"
            passes.reporter.notice(Notice("note", f"{message} under effort='best'."))
            return
        tensors: dict[str, torch.Tensor] = {}
        for layer, parts in squares.items():
            for part in parts if passes.team.size > 1 else ():
                part.pool(passes.team.sum_, passes.team.from_all)
            if all(part.is_usable for part in parts):
                tensors |= {f"{layer}.{number}": part.hessian.bfloat16().cpu() for number, part in enumerate(parts)}
        save_file(tensors, self._folder / f"{index}.safetensors")


def _count(parts: list[InputStatistics], _: int, __: torch.Tensor, gradient: torch.Tensor) -> None:
    for part, values in zip(parts, gradient.split([len(part.peak) for part in parts], dim=-1), strict=True):
        part.add(values, ranges=False)
