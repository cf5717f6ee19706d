"""How much each output of a layer, and each token, matters to the model's predictions."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import save_file

from workbench.engine.activations import BatchSlice
from workbench.engine.backward import Backward
from workbench.engine.calibration import Calibrator
from workbench.engine.reuse import RunCache
from workbench.errors import Notice
from workbench.methods.fisher import OutputFisher, evened, square_sizes, token_factors
from workbench.methods.hessian import InputStatistics
from workbench.planning.estimate import BACKWARD_TOKENS
from workbench.planning.layer_plan import LayerPlan
from workbench.samples import Sample, Samples
from workbench.storage import safetensors_file
from workbench.storage.disk_cache import Miss
from workbench.storage.lazy import Tensors


class OutputFishers:
    """The output Fishers (YAQA) of the layers that need them, and the size of each token's gradient there.

    They wait in `folder` until their blocks' turns. The Fishers are of all ranks' tokens, and the sizes of this one's.
    """

    def __init__(self, calibrator: Calibrator, folder: Path, cache: RunCache | None) -> None:
        self._calibrator, self._runner, self._folder, self._cache = calibrator, calibrator.runner, folder, cache
        self._plan = calibrator.plan

    def of(self, index: int, plans: Sequence[LayerPlan]) -> dict[str, OutputFisher]:
        stored, device = self._stored(index), self._runner.device
        fishers: dict[str, OutputFisher] = {}
        for plan in plans:
            keys = [f"{plan.layer.name}:{number}" for number in range(len(square_sizes(plan.layer.rows)))]
            if keys[0] in stored:
                fishers[plan.layer.name] = [stored[key].read().to(device, torch.float32) for key in keys]
        return fishers

    def token_sizes(self, index: int, plans: Sequence[LayerPlan]) -> torch.Tensor | None:
        """For layers that share an input. It is None unless that has a row for each token of the samples."""
        stored = self._stored(index)
        sizes = [stored[key].read() for plan in plans if (key := f"{plan.layer.name}:tokens") in stored]
        sizes = [each for each in sizes if len(each) == self._starts[-1]]
        return torch.stack(sizes).sum(0) if sizes else None

    def factors(self, sizes: torch.Tensor, piece: BatchSlice) -> torch.Tensor:
        """A column of what to multiply the inputs of these samples by, given `token_sizes`."""
        of_batch = sizes[self._starts[piece.number] : self._starts[piece.number + 1]]
        by_sample = of_batch.view(len(self._batches[piece.number]), -1)[piece.start : piece.stop]
        return token_factors(by_sample).view(-1, 1).to(self._runner.device)

    def measure(self) -> None:
        """Before the first block. A run that resumes finds the files."""
        count = len(self._plan.blocks)
        first = min((x.layer.block or 0 for x in self._plan.steps.active if x.needs_fisher), default=None)
        if first is None:
            return
        blocks = range(first, count)
        if self._recall(blocks):
            return
        self._start_anew()
        rows = [Sample(ids, batch.extras) for batch in self._batches for ids in batch.ids]
        # The ranks make as many trips as each other, and none holds the activations of more than one.
        trips, steps = max(-(-self._plan.work.tokens // BACKWARD_TOKENS), 1), 2 * count - first
        has_gradients = True
        for trip in range(trips):
            own = rows[len(rows) * trip // trips : len(rows) * (trip + 1) // trips]
            progress = range(trip * steps, trips * steps)
            backward = Backward(self._runner, own, self._folder / "rows", self._calibrator.reporter, progress)
            backward.to_head()
            for index in reversed(blocks):
                has_gradients &= self._measure_block(backward, index)
            backward.close()
        if has_gradients:
            self._keep(blocks)

    @cached_property
    def _batches(self) -> list[Samples]:
        return self._plan.batches(self._calibrator.world.rank, self._calibrator.world.size)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((batch.ids.numel() for batch in self._batches), initial=0))

    def _layers(self, index: int) -> list[LayerPlan]:
        return [plan for plan in self._plan.steps.in_block(index) if plan.needs_fisher]

    def _stored(self, index: int) -> Tensors:
        return safetensors_file.read(self._file(index)) if self._file(index).exists() else {}

    def _file(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"

    def _start_anew(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()

    def _measure_block(self, backward: Backward, index: int) -> bool:
        """Add a trip's figures to the block's file. Returns whether the block gives gradients."""
        calibrator, world = self._calibrator, self._calibrator.world
        gathered = {plan.layer.name: _Gradients(plan.layer.rows, self._runner.device) for plan in self._layers(index)}
        watchers = {name: partial(x.add, self._runner.model.get_submodule(name)) for name, x in gathered.items()}
        if any(world.all_gather(backward.through(index, watchers))):
            message = (
                f"Blocks of {type(self._runner.model).__name__} give no gradients, so all their outputs count alike."
            )
            calibrator.reporter.notice(Notice("note", message))
            return False
        tensors = {key: stored.read() for key, stored in self._stored(index).items()}
        for layer, gradients in gathered.items():
            for square in gradients.squares if world.size > 1 else ():
                square.pool(world.all_reduce_, world.all_gather)
            for number, square in enumerate(gradients.squares if all(x.is_usable for x in gradients.squares) else ()):
                key = f"{layer}:{number}"
                tensors[key] = (square.hessian.cpu() + tensors.get(key, 0)).bfloat16()
            key = f"{layer}:tokens"
            tensors[key] = torch.cat([tensors.get(key, torch.empty(0)), *(x.cpu() for x in gradients.sizes)])
        save_file(tensors, self._file(index))
        return True

    def _keep(self, blocks: range) -> None:
        if not (cache := self._cache) or "fisher" not in cache.kept_kinds:
            return
        for index in blocks:
            stored = self._stored(index)
            for plan in self._layers(index):
                own = {key: x.read() for key, x in stored.items() if key.startswith(f"{plan.layer.name}:")}
                cache.disk.keep(cache.keys.fisher(plan), None, own)

    def _recall(self, blocks: range) -> bool:
        if not (cache := self._cache) or not cache.reuse.has_fishers:
            return False
        self._start_anew()
        with suppress(Miss):
            for index in blocks:
                records = (record for x in self._layers(index) for record in cache.disk.read(cache.keys.fisher(x)))
                save_file({key: x for _, tensors in records for key, x in tensors.items()}, self._file(index))
            return True
        return False


class _Gradients:
    """What is kept of those at one layer's outputs."""

    def __init__(self, outputs: int, device: torch.device) -> None:
        self.squares = [InputStatistics(size, device, is_shrunk=True) for size in square_sizes(outputs)]
        self.sizes: list[torch.Tensor] = []
        """Each token's squared gradient, times the mean square of the weights, with which their errors grow."""
        self._of_weights: torch.Tensor | None = None

    def add(self, layer: torch.nn.Module, _: int, __: torch.Tensor, gradient: torch.Tensor) -> None:
        if self._of_weights is None:
            self._of_weights = layer.get_parameter("weight").float().square().mean()
        squares = gradient.float().square().sum(-1)
        self.sizes.append(squares.flatten() * self._of_weights)
        parts = evened(gradient, squares).split([square.width for square in self.squares], dim=-1)
        for square, values in zip(self.squares, parts, strict=True):
            square.add(values)
