"""What errors in each layer's outputs do to the model's predictions, from one backward pass, block by block."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from workbench.checkpoint import safetensors_file
from workbench.data.batching import batches
from workbench.engine.planning.steps import LayerPlan
from workbench.engine.planning.workload import BACKWARD_BATCH_TOKENS, BACKWARD_TOKENS, LOGITS_AT_ONCE
from workbench.engine.running.passes import Passes
from workbench.engine.running.stream import Stream
from workbench.errors import Notice
from workbench.methods.coupling import Coupling, square_sizes
from workbench.methods.statistics import InputStatistics
from workbench.models.walk import Batch


class Sensitivity:
    """The couplings of the layers that ask for them, kept in `folder` until their blocks' turns."""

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
        plan, reporter = self._passes.plan, self._passes.reporter
        first = min((x.layer.block or 0 for x in plan.steps.active if x.couples), default=None)
        if first is None:
            return
        shutil.rmtree(self._folder, ignore_errors=True)
        (self._folder / "rows").mkdir(parents=True)
        stream, count = Stream(self._walk, self._batches(), self._folder / "rows", 0, 0), len(plan.blocks)
        for index, name in enumerate(plan.blocks):
            reporter.progress("weigh", index, 2 * count - first, name)
            with self._walk.residency.loaded(name):
                for _ in stream.through(index, keep=True):
                    reporter.tick()
            stream.move_on()
        gradients = [self._from_head(batch) for batch in stream.batches()]
        for stream.at in reversed(range(first, count)):
            reporter.progress("weigh", 2 * count - 1 - stream.at, 2 * count - first, plan.blocks[stream.at])
            gradients = self._through_block(stream, gradients)
        shutil.rmtree(self._folder / "rows")

    def _batches(self) -> list[torch.Tensor]:
        """Rows from all over the calibration data, since it may come sorted."""
        plan, team = self._passes.plan, self._passes.team
        rows = plan.rows.calibration if plan.rows else ()
        chosen = rows[:: max(sum(map(len, rows)) // BACKWARD_TOKENS, 1)]
        enough = sum(before < BACKWARD_TOKENS for before in accumulate(map(len, chosen), initial=0))
        return batches(chosen[:enough][team.rank :: team.size], None, BACKWARD_BATCH_TOKENS)

    def _from_head(self, batch: Batch) -> torch.Tensor:
        """The gradient of the surprise at tokens that the model draws itself. Its square is the KL's curvature."""
        hidden, (height, length) = batch.hidden.requires_grad_(), batch.ids.shape
        vocabulary = self._walk.model.config.get_text_config().vocab_size
        step, total = max(LOGITS_AT_ONCE // vocabulary // height, 1), torch.zeros_like(hidden, dtype=torch.float32)
        # Seeded by the row, so that it draws the same on any rank and in any batch.
        generators = (torch.Generator().manual_seed(int(row.sum())) for row in batch.ids)
        luck = torch.stack([torch.rand(length, 1, generator=generator, device="cpu") for generator in generators])
        for start in range(0, length, step):
            with torch.enable_grad():
                logits = self._walk.logits(batch, slice(start, start + step))
            chances = logits.detach().float().softmax(-1)
            draws = luck[:, start : start + step].contiguous().to(chances.device)
            drawn = torch.searchsorted(chances.cumsum(-1), draws).clamp_(max=chances.shape[-1] - 1)
            chances.scatter_add_(-1, drawn, torch.full_like(draws, -1.0))
            total += torch.autograd.grad(logits, hidden, chances.to(logits.dtype))[0]
            self._passes.reporter.tick()
        return total

    def _through_block(self, stream: Stream, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        """From the gradients after the block before which `stream` stands to those before it."""
        index, passes, device = stream.at, self._passes, self._walk.device
        name = passes.plan.blocks[index]
        squares = {
            plan.layer.name: [InputStatistics(size, device) for size in square_sizes(plan.layer.rows)]
            for plan in passes.plan.steps.in_block(index)
            if plan.couples
        }
        fault, earlier = None, gradients
        with self._walk.residency.loaded(name), ExitStack() as hooks:
            for layer, parts in squares.items():
                hooks.enter_context(self._walk.model.get_submodule(layer).register_forward_hook(partial(_watch, parts)))
            try:
                earlier = [self._backward(index, *pair) for pair in zip(stream.batches(), gradients, strict=True)]
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                fault = str(error).partition("\n")[0]
        if any(passes.team.from_all(fault)):
            message = f"Blocks of {type(self._walk.model).__name__} give no gradients, so all their outputs count alike"
            passes.reporter.notice(Notice("note", f"{message} under effort='best'."))
            return gradients
        tensors: dict[str, torch.Tensor] = {}
        for layer, parts in squares.items():
            for part in parts if passes.team.size > 1 else ():
                part.pool(passes.team.sum_, passes.team.from_all)
            if all(part.is_usable for part in parts):
                tensors |= {f"{layer}.{number}": part.hessian.bfloat16().cpu() for number, part in enumerate(parts)}
        save_file(tensors, self._folder / f"{index}.safetensors")
        return earlier

    def _backward(self, index: int, batch: Batch, gradient: torch.Tensor) -> torch.Tensor:
        hidden = batch.hidden.detach().requires_grad_()
        with torch.enable_grad():
            output = self._walk.output(index, replace(batch, hidden=hidden))
        self._passes.reporter.tick()
        return torch.autograd.grad(output, hidden, gradient.to(output.device, output.dtype))[0]


def _watch(parts: list[InputStatistics], _: nn.Module, __: Any, output: torch.Tensor) -> None:
    def count(gradient: torch.Tensor) -> None:
        for part, values in zip(parts, gradient.split([len(part.peak) for part in parts], dim=-1), strict=True):
            part.add(values, ranges=False)

    if output.requires_grad:
        output.register_hook(count)
