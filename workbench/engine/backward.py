"""One backward pass through a model, block by block, for the gradients at each layer's outputs.

The loss is the cross-entropy at tokens that the model samples itself, so a squared gradient is the KL's curvature.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.data.prepare import batches
from workbench.engine.activations import ActivationCache, ActivationStream
from workbench.engine.reporter import Reporter
from workbench.errors import first_line
from workbench.models.runner import ENCODED, Batch, SequentialRunner
from workbench.planning.estimate import BACKWARD_BATCH_TOKENS, BACKWARD_TOKENS, LOGITS_AT_ONCE
from workbench.samples import Sample

Watcher = Callable[[int, torch.Tensor, torch.Tensor], None]
"""Gets a batch's number, a layer's inputs, and the gradients at its outputs."""


def spread_samples(rows: Sequence[Sample], least_step: int = 1, wanted: int = BACKWARD_TOKENS) -> range:
    """The places of enough samples for the pass, from all over the data, since it may come sorted."""
    places = range(0, len(rows), max(sum(map(len, rows)) // wanted, least_step))
    before = accumulate((len(rows[place]) for place in places), initial=0)
    return places[: sum(tokens < wanted for tokens in before)]


class Backward:
    """The samples go forward through every block, and wait in `folder` at each one for the way back."""

    def __init__(
        self, runner: SequentialRunner, rows: Sequence[Sample], folder: Path, reporter: Reporter, steps: range | None
    ) -> None:
        """Each block is a step of the progress in either direction, from `steps.start` on and out of `steps.stop`.

        With None, no progress is told.
        """
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self._runner, self._folder, self._reporter, self._steps = runner, folder, reporter, steps
        self._inputs = batches(rows, None, BACKWARD_BATCH_TOKENS)
        self._stream = ActivationStream(runner, self._inputs, ActivationCache(folder, 0, 0))
        self._gradients: list[torch.Tensor] = []
        self._at_encoder: dict[int, torch.Tensor] = {}
        """For each batch, the sum of the gradients that a decoder's blocks have sent to its encoder's output."""

    def to_head(self, watch_head: Watcher | None = None) -> None:
        runner, stream = self._runner, self._stream
        for index, name in enumerate(runner.blocks):
            self._progress(index, name)
            with runner.module_loader.loaded(name):
                for _ in stream.through(index, keep=True):
                    self._reporter.tick()
            stream.move_on()
        with runner.keeping_head():
            self._gradients = [self._from_head(*numbered, watch_head) for numbered in enumerate(stream.batches())]

    def through(self, index: int, watchers: Mapping[str, Watcher]) -> str | None:
        """Back through a block, from the last to the first. If it gives no gradients, returns why."""
        runner, name, self._stream.at = self._runner, self._runner.blocks[index], index
        self._progress(2 * len(runner.blocks) - 1 - index, name)
        with runner.module_loader.loaded(name):
            try:
                self._gradients = [self._back(index, *x, watchers) for x in enumerate(self._stream.batches())]
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                return first_line(error)
        return None

    def to_embedding(self, watch_embedding: Watcher) -> None:
        """After the first block. An embedding's inputs are token ids."""
        table, looked_up = self._runner.model.get_input_embeddings(), list[torch.Tensor]()

        def keep(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
            looked_up[:] = looked_up or [output.requires_grad_()]  # Later calls look up an image's token.
            return output.clone()

        for number, (samples, later) in enumerate(zip(self._inputs, self._gradients, strict=True)):
            looked_up.clear()
            with table.register_forward_hook(keep), torch.enable_grad():
                hidden = self._runner.start(samples).hidden
            (gradient,) = torch.autograd.grad(hidden, looked_up, later.to(hidden))
            watch_embedding(number, samples.ids, gradient * float(getattr(table, "embed_scale", 1.0)))

    def close(self) -> None:
        shutil.rmtree(self._folder)

    def _progress(self, done: int, block: str) -> None:
        if self._steps:
            self._reporter.progress("weigh", self._steps.start + done, self._steps.stop, block)

    def _from_head(self, number: int, batch: Batch, watch_head: Watcher | None) -> torch.Tensor:
        hidden, (height, length) = batch.hidden.to(self._runner.device).requires_grad_(), batch.samples.ids.shape
        batch, task = replace(batch, hidden=hidden), self._runner.task
        vocabulary, counted = self._runner.model.config.get_text_config().vocab_size, task.counted(batch.samples)
        step, total = max(LOGITS_AT_ONCE // vocabulary // height, 1), torch.zeros_like(hidden, dtype=torch.float32)
        if not task.is_per_token:
            step = length = self._runner.logits(batch).shape[1]
        # Seeded by the sample, so that it draws the same on any rank and in any batch.
        generators = [torch.Generator().manual_seed(int(row.sum())) for row in batch.samples.ids]
        uniforms, sign_draws = (
            torch.stack([torch.rand(length, 1, generator=x, device="cpu") for x in generators]) for _ in "ab"
        )
        for span in (slice(start, start + step) for start in range(0, length, step)):
            if counted is not None and not counted[:, span].any():
                continue
            logits, seen = self._logits(batch, span)
            weights = 1 if counted is None else counted[:, span, None].to(logits.device)
            if watch_head and seen:
                # A rare token is hardly ever drawn. This has the same mean square as its gradient, without the noise.
                probabilities = logits.detach().float().softmax(-1)
                spread = (
                    (1 - probabilities)
                    .mul_(probabilities)
                    .sqrt_()
                    .mul_((sign_draws[:, span] - 0.5).sign().to(probabilities.device) * weights)
                )
                (gradient,) = torch.autograd.grad(logits, seen[1], spread.to(logits.dtype), retain_graph=True)
                watch_head(number, seen[0].detach(), gradient)
            slope = task.random_gradient(logits.detach().float(), uniforms[:, span].contiguous().to(logits.device))
            total += torch.autograd.grad(logits, hidden, slope.mul_(weights).to(logits.dtype))[0]
            self._reporter.tick()
        return total

    def _logits(self, batch: Batch, span: slice) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """With the head's input and output, if it was called. Some models scale or cap that output."""
        seen: list[torch.Tensor] = []
        head = self._runner.model.get_output_embeddings() or nn.Identity()
        with head.register_forward_hook(lambda _, args, output: seen.extend((args[0], output))), torch.enable_grad():
            return self._runner.logits(batch, span), seen

    def _back(self, index: int, number: int, batch: Batch, watchers: Mapping[str, Watcher]) -> torch.Tensor:
        hidden = batch.hidden.to(self._runner.device).detach().requires_grad_()
        runner, batch = self._runner, replace(batch, hidden=hidden)
        sources, is_entry = [hidden], index == runner.first_decoder_block
        if ENCODED in batch.passed and not is_entry:
            sources.append(encoded := batch.passed[ENCODED].detach().requires_grad_())
            batch.passed = batch.passed | {ENCODED: encoded}
        with ExitStack() as hooks, torch.enable_grad():
            for name, watcher in watchers.items():
                layer = runner.model.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(_watch, partial(watcher, number))))
            outputs, later = [runner.output(index, batch)], [self._gradients[number]]
            if is_entry and number in self._at_encoder:
                outputs.append(runner.enter_decoder(batch)[1])
                later.append(self._at_encoder.pop(number))
        self._reporter.tick()
        later = [gradient.to(output) for gradient, output in zip(later, outputs, strict=True)]
        gradient, *at_encoder = torch.autograd.grad(outputs, sources, later)
        if at_encoder:
            self._at_encoder[number] = at_encoder[0].float() + self._at_encoder.get(number, 0)
        return gradient


def _watch(see: Callable[..., None], _: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
    if output.requires_grad:
        output.register_hook(partial(see, args[0].detach()))
