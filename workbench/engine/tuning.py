"""The loss by which a `BlockTuner` tunes: the block's outputs on our activations, against the original's on its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from workbench.engine.activations import BatchSlice
from workbench.engine.calibration import Calibrator
from workbench.engine.weights import BlockWeights
from workbench.errors import ModelError, first_line
from workbench.planning.layer_plan import LayerPlan


class BlockError:
    """The block's squared error on the next samples of a seeded shuffle, and its gradients, over all ranks."""

    def __init__(
        self, calibrator: Calibrator, weights: BlockWeights, index: int, plans: list[LayerPlan], samples: int
    ) -> None:
        self._calibrator, self._weights, self._index, self._plans = calibrator, weights, index, plans
        self._samples = -(-samples // calibrator.world.size)
        self._generator = torch.Generator().manual_seed(index)
        self._waiting: list[BatchSlice] = []
        self._pieces = calibrator.stream.pieces

    def __call__(self, rounded: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        for plan, values in zip(self._plans, rounded, strict=True):
            self._weights.install(plan.weight, values, exact=True)
        totals, *gradients = self._calibrator.shrinking_to_fit(partial(self._measure, rounded))
        for tensor in (totals, *gradients):
            self._calibrator.world.all_reduce_(tensor)
        self._calibrator.reporter.tick()
        return totals[0] / totals[1], gradients

    def _measure(self, rounded: list[torch.Tensor]) -> list[torch.Tensor]:
        calibrator, held = self._calibrator, [self._weights.held(plan.weight) for plan in self._plans]
        assert calibrator.original
        totals, gradients = rounded[0].new_zeros(2), [torch.zeros_like(values) for values in rounded]
        for piece in self._draw():
            wanted = calibrator.original.batch(piece, ahead=True).hidden.to(calibrator.runner.device)
            with self._differentiating(held):
                output = calibrator.runner.output(self._index, calibrator.stream.batch(piece))
                error = output.detach().float() - wanted
                slopes = [None] * len(held)
                if output.requires_grad:
                    slopes = torch.autograd.grad(output, held, error.to(output.dtype), allow_unused=True)  # type: ignore[assignment]
            totals[0] += error.square().sum()
            totals[1] += error.numel()
            for plan, total, gradient in zip(self._plans, gradients, slopes, strict=True):
                if gradient is not None:
                    total += gradient.T if plan.layer.transposed else gradient
        return [totals, *gradients]

    def _draw(self) -> list[BatchSlice]:
        stream = self._calibrator.stream
        pieces = stream.cut(self._samples)
        drawn: list[BatchSlice] = []
        if self._pieces != stream.pieces:
            self._waiting, self._pieces = [], stream.pieces
        while len(drawn) < len(pieces) and sum(piece.stop - piece.start for piece in drawn) < self._samples:
            if not self._waiting:
                order = torch.randperm(len(pieces), generator=self._generator, device="cpu")
                self._waiting = [pieces[number] for number in order.tolist()]
            drawn.append(self._waiting.pop())
        return drawn

    @contextmanager
    def _differentiating(self, held: list[torch.Tensor]) -> Iterator[None]:
        try:
            with torch.enable_grad():
                for parameter in held:
                    parameter.requires_grad_()
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            tuner = self._plans[0].quantizer
            assert tuner
            raise ModelError(
                f"{type(tuner.modifier).__name__} needs the gradients of {self._calibrator.plan.blocks[self._index]}, "
                f"which its code does not give ({first_line(error)}). Use GPTQModifier with effort='best'."
            ) from error
        finally:
            for parameter in held:
                parameter.requires_grad_(False)
