"""AutoRound on the block in hand: its outputs on our rows are tuned towards the original's on its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from workbench.engine.activations import BatchSlice
from workbench.engine.calibration import Calibrator
from workbench.engine.weights import Weights
from workbench.errors import ModelError, first_line
from workbench.methods.autoround import Tunable, autoround
from workbench.methods.grid import Scales
from workbench.planning.layer_plan import LayerPlan
from workbench.recipe.modifiers import AutoRoundModifier


def tune(
    calibrator: Calibrator, weights: Weights, index: int, plans: list[LayerPlan], layers: list[Tunable]
) -> list[tuple[torch.Tensor, Scales]]:
    """Each step of the recipe tunes its layers together, with those of earlier steps already rounded."""
    steps: dict[int, tuple[AutoRoundModifier, list[int]]] = {}
    for number, plan in enumerate(plans):
        assert plan.quantization and plan.quantization.tuner
        steps.setdefault(id(plan.quantization.tuner), (plan.quantization.tuner, []))[1].append(number)
    results: dict[int, tuple[torch.Tensor, Scales]] = {}
    for tuner, numbers in steps.values():
        feedback = _Feedback(calibrator, weights, index, [plans[number] for number in numbers], tuner.batch_size)
        found = autoround([layers[number] for number in numbers], feedback, tuner.iters, tuner.lr)
        results |= zip(numbers, found, strict=True)
        for number in numbers:
            weights.install(plans[number].weight, results[number][0])
    return [results[number] for number in range(len(plans))]


class _Feedback:
    """The block's squared error on the next rows of a seeded shuffle, and its gradients, over all ranks."""

    def __init__(self, calibrator: Calibrator, weights: Weights, index: int, plans: list[LayerPlan], rows: int) -> None:
        self._calibrator, self._weights, self._index, self._plans = calibrator, weights, index, plans
        self._rows = -(-rows // calibrator.world.size)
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
                found = [None] * len(held)
                if output.requires_grad:
                    found = torch.autograd.grad(output, held, error.to(output.dtype), allow_unused=True)  # type: ignore[assignment]
            totals[0] += error.square().sum()
            totals[1] += error.numel()
            for plan, total, gradient in zip(self._plans, gradients, found, strict=True):
                if gradient is not None:
                    total += gradient.T if plan.layer.transposed else gradient
        return [totals, *gradients]

    def _draw(self) -> list[BatchSlice]:
        stream = self._calibrator.stream
        pieces = stream.cut(self._rows)
        drawn: list[BatchSlice] = []
        if self._pieces != stream.pieces:
            self._waiting, self._pieces = [], stream.pieces
        while len(drawn) < len(pieces) and sum(piece.stop - piece.start for piece in drawn) < self._rows:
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
            raise ModelError(
                f"AutoRoundModifier needs the gradients of {self._calibrator.plan.blocks[self._index]}, which its code "
                f"does not give ({first_line(error)}). Use GPTQModifier with effort='best'."
            ) from error
        finally:
            for parameter in held:
                parameter.requires_grad_(False)
