"""Smoothing the block in hand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from workbench.engine.distributed import ProcessGroup
from workbench.engine.weights import Weights
from workbench.errors import ModelError, Notice, RecipeError, some
from workbench.methods import rules
from workbench.methods.hessian import InputStatistics
from workbench.models.runner import SequentialRunner
from workbench.models.wiring import SmoothingMapping, mappings_by_block
from workbench.planning.layer_plan import LayerPlan, Smoothing, Steps

_TOLERANCE = 1e-3


class Smoother:
    """Finds, before any work, what each step can smooth in each block."""

    def __init__(
        self, runner: SequentialRunner, steps: Steps, tell: Callable[[Notice], None], world: ProcessGroup
    ) -> None:
        self._runner, self._steps, self._tell, self._world = runner, steps, tell, world
        self._probe = runner.probe()
        self._pairs: dict[tuple[int, int], list[SmoothingMapping]] = {}
        for index, pairs in enumerate(mappings_by_block(runner)):
            self._pairs |= {(index, step.step): self._chosen(step, index, pairs) for step in steps.smoothings}
        for step in steps.smoothings:
            self._settle(step)

    def smooth(self, step: Smoothing, index: int, weights: Weights, inputs: dict[str, InputStatistics]) -> None:
        with self._checked(index, weights):
            for pair in self._pairs[index, step.step]:
                served = self._served(step, pair)
                statistics = inputs[served[0].layer.name]
                if not statistics.is_usable:
                    self._tell(Notice("warning", f"{pair.producer} is not smoothed: it gave no usable values."))
                    continue
                channels = pair.channels.to(self._runner.device)
                # One rank chooses for all: a search could end differently on other hardware.
                chosen = torch.empty_like(statistics.peak)
                if self._world.is_main:
                    chosen = rules.factors(
                        step.modifier, statistics, [(weights[x.weight], x.grid) for x in served], channels
                    )
                self._world.broadcast_(chosen)
                factors = _divide_producer(pair, channels, chosen, weights)
                for consumer in pair.consumers:
                    weights.multiply(f"{consumer}.weight", factors)
                statistics.divide_channels(factors)

    def _served(self, step: Smoothing, pair: SmoothingMapping) -> list[LayerPlan]:
        plans = (self._steps.layers.get(name) for name in pair.consumers)
        return [plan for plan in plans if plan and step in plan.smoothings]

    def _chosen(self, step: Smoothing, index: int, pairs: list[SmoothingMapping]) -> list[SmoothingMapping]:
        if step.mappings is not None:
            pairs = [pair for mapping in step.mappings.get(index, ()) for pair in self._mapped(step, *mapping, pairs)]
            pairs = list({(pair.producer, pair.consumers): pair for pair in pairs}.values())
        pairs = [pair for pair in pairs if pair.producer not in step.ignored and self._served(step, pair)]
        if ignored := [name for pair in pairs for name in pair.consumers if name in step.ignored]:
            message = f"{self._kinds(ignored)} are ignored, but are rescaled with the layers whose input they share."
            self._tell(Notice("note", message, step.step, "ignore"))
        return pairs

    def _mapped(
        self, step: Smoothing, smoothed: list[str], balanced: list[str], pairs: list[SmoothingMapping]
    ) -> list[SmoothingMapping]:
        found = [pair for pair in pairs if pair.producer in smoothed and set(pair.consumers) & set(balanced)]
        if not found:
            possible = some(
                dict.fromkeys(f"{self._kinds([p.producer])} into {self._kinds(p.consumers)}" for p in pairs), 6
            )
            raise RecipeError(
                f"{type(step.modifier).__name__}: smoothing {some(smoothed)} into {some(balanced)} would change the "
                f"model's output. This block allows: {possible or 'nothing'}. Leave out 'mappings' to have them found."
            )
        if added := [name for pair in found for name in pair.consumers if name not in balanced]:
            message = f"A mapping leaves out {self._kinds(added)}, which read the same input, so they are balanced too."
            self._tell(Notice("note", message, step.step, "mappings"))
        return found

    def _settle(self, step: Smoothing) -> None:
        """Take the step off the layers that nothing can be smoothed into, so that their results tell the truth."""
        pairs = [pair for (_, number), found in self._pairs.items() if number == step.step for pair in found]
        if not pairs:
            raise ModelError(
                f"{type(step.modifier).__name__} finds nothing in {type(self._runner.model).__name__} that can be "
                "smoothed without changing its output. Remove that step."
            )
        reached = {name for pair in pairs for name in pair.consumers}
        missed = [plan for name, plan in self._steps.layers.items() if step in plan.smoothings and name not in reached]
        for plan in missed:
            plan.smoothings.remove(step)
        if missed:
            names = self._kinds([plan.layer.name for plan in missed])
            self._tell(Notice("note", f"Nothing can be smoothed into {names} without changing the output.", step.step))

    def _kinds(self, names: tuple[str, ...] | list[str]) -> str:
        """Names without their blocks', so that a notice reads the same for every block."""
        blocks = self._runner.blocks[0].rpartition(".")[0] + "."
        return some(dict.fromkeys(name.removeprefix(blocks).partition(".")[2] for name in names))

    @contextmanager
    def _checked(self, index: int, weights: Weights) -> Iterator[None]:
        before = self._output(index, weights)
        yield
        if not (self._output(index, weights) - before).norm() <= _TOLERANCE * (before - self._probe.hidden).norm():
            raise ModelError(
                f"Smoothing changes the output of {self._runner.blocks[index]}, which is wired unlike the "
                "blocks before it. Add that block to the step's ignore."
            )

    def _output(self, index: int, weights: Weights) -> torch.Tensor:
        with self._runner.module_loader.loaded(self._runner.blocks[index], torch.float32):
            for parameter, values in weights.changed.items():
                weights.install(parameter, values, exact=True)
            return self._runner.peek(index, self._probe, torch.float32)


def _divide_producer(
    pair: SmoothingMapping, channels: torch.Tensor, factors: torch.Tensor, weights: Weights
) -> torch.Tensor:
    """Returns the factors that the consumers' inputs are really divided by."""
    name, bias = f"{pair.producer}.weight", f"{pair.producer}.bias"
    weight = weights[name]
    divisors = weight.new_ones(len(weight)).index_put_((channels,), factors)
    if weight.dim() == 2:
        weights.multiply(name, 1 / divisors[:, None])
    else:
        # A norm's gains are stored in 16 bits. The consumers make up for that rounding too.
        gains = weight + pair.offset
        rounded = weights.stored(name, gains / divisors - pair.offset).float()
        divisors = gains / (rounded + pair.offset)
        fits = divisors.isfinite() & (divisors > 0)
        weights.changed[name], divisors = torch.where(fits, rounded, weight), torch.where(fits, divisors, 1.0)
    if bias in weights:
        weights.multiply(bias, 1 / divisors)
    return divisors[channels]
