"""Finding what each smoothing step can smooth, and applying its factors to a block."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch

from workbench.engine.calibration import Calibrator
from workbench.engine.weights import BlockWeights
from workbench.errors import ModelError, Notice, RecipeError, some
from workbench.methods.hessian import InputStatistics
from workbench.models.runner import SequentialRunner
from workbench.models.wiring import SmoothingMapping, mappings_by_block
from workbench.planning.layer_plan import LayerPlan, Smoothing, Steps

_TOLERANCE = 1e-3

Tell = Callable[[Notice], None]


def with_mappings(steps: Steps, runner: SequentialRunner, tell: Tell) -> Steps:
    """The same steps with each smoothing's mappings, and without it on the layers that none of those reaches."""
    if not steps.smoothings:
        return steps
    possible, smoothings = mappings_by_block(runner), []
    for smoothing in steps.smoothings:
        chooser = _MappingChooser(smoothing, steps, runner, tell)
        smoothings.append(replace(smoothing, mappings=[chooser.choose(*block) for block in enumerate(possible)]))
        steps = steps.with_layers(chooser.unreached(smoothings[-1]))
    return replace(steps, smoothings=tuple(smoothings))


class _MappingChooser:
    def __init__(self, smoothing: Smoothing, steps: Steps, runner: SequentialRunner, tell: Tell) -> None:
        self._smoothing, self._steps, self._runner, self._tell = smoothing, steps, runner, tell
        self._smoother, self._name = smoothing.smoother, type(smoothing.smoother.modifier).__name__

    def choose(self, index: int, possible: list[SmoothingMapping]) -> list[SmoothingMapping]:
        """Those of a block's `possible` mappings that the step asks for."""
        smoothing, chosen = self._smoothing, possible
        if smoothing.written is not None:
            chosen = [x for written in smoothing.written.get(index, ()) for x in self._matching(*written, possible)]
            chosen = list({(mapping.producer, mapping.consumers): mapping for mapping in chosen}.values())
        chosen = [x for x in chosen if x.producer not in smoothing.ignored and _served(smoothing, x, self._steps)]
        if self._smoother.is_implied:
            return [x for x in chosen if len(_served(smoothing, x, self._steps)) == len(x.consumers)]
        if ignored := [name for mapping in chosen for name in mapping.consumers if name in smoothing.ignored]:
            message = f"{self._kinds(ignored)} are ignored, but are rescaled with the layers whose input they share."
            self._note(message, "ignore")
        return chosen

    def unreached(self, mapped: Smoothing) -> list[LayerPlan]:
        """The layers that nothing can be smoothed into, without the step, so that their results tell the truth."""
        reached = {name for block in mapped.mappings for mapping in block for name in mapping.consumers}
        if not (reached or self._smoother.is_implied):
            raise ModelError(
                f"{self._name} finds nothing in {type(self._runner.model).__name__} that can be "
                "smoothed without changing its output. Remove that step."
            )
        served = (plan for plan in self._steps.layers.values() if self._smoother in plan.smoothers)
        missed = [plan for plan in served if plan.layer.name not in reached]
        if missed and not self._smoother.is_implied:
            names = self._kinds(plan.layer.name for plan in missed)
            self._note(f"Nothing can be smoothed into {names} without changing the output.")
        return [replace(plan, smoothers=tuple(x for x in plan.smoothers if x is not self._smoother)) for plan in missed]

    def _matching(
        self, smoothed: list[str], balanced: list[str], possible: list[SmoothingMapping]
    ) -> list[SmoothingMapping]:
        matching = [x for x in possible if x.producer in smoothed and set(x.consumers) & set(balanced)]
        if not matching:
            allowed = (f"{self._kinds([x.producer])} into {self._kinds(x.consumers)}" for x in possible)
            raise RecipeError(
                f"{self._name}: smoothing {some(smoothed)} into {some(balanced)} would change the model's output. "
                f"This block allows: {some(dict.fromkeys(allowed), 6) or 'nothing'}. "
                "Leave out 'mappings' to have them found."
            )
        if added := [name for mapping in matching for name in mapping.consumers if name not in balanced]:
            message = f"A mapping leaves out {self._kinds(added)}, which read the same input, so they are balanced too."
            self._note(message, "mappings")
        return matching

    def _note(self, message: str, field: str | None = None) -> None:
        self._tell(Notice("note", message, self._smoother.step, field))

    def _kinds(self, names: Iterable[str]) -> str:
        """Names without their blocks', so that a notice reads the same for every block."""
        blocks = self._runner.blocks[0].rpartition(".")[0] + "."
        return some(dict.fromkeys(name.removeprefix(blocks).partition(".")[2] for name in names))


def _served(smoothing: Smoothing, mapping: SmoothingMapping, steps: Steps) -> list[LayerPlan]:
    """The consumers for whose sake the step smooths."""
    plans = (steps.layers.get(name) for name in mapping.consumers)
    return [plan for plan in plans if plan and smoothing.smoother in plan.smoothers]


def smooth_block(
    calibrator: Calibrator,
    index: int,
    inputs: Mapping[str, InputStatistics],
    smoothing: Smoothing,
    weights: BlockWeights,
) -> None:
    """Rescale `weights`, and the statistics `inputs` with them. The block's output is checked to stay the same."""
    runner, world = calibrator.runner, calibrator.world
    before = _probe_output(calibrator, index, weights)
    for mapping in smoothing.mappings[index]:
        served = _served(smoothing, mapping, calibrator.plan.steps)
        statistics = inputs[served[0].layer.name]
        if not statistics.is_usable:
            message = f"{mapping.producer} is not smoothed: it gave no usable values."
            calibrator.reporter.notice(Notice("warning", message))
            continue
        channels = mapping.channels.to(runner.device)
        # One rank chooses for all, since a search could end differently on other hardware.
        chosen = torch.empty(statistics.width, device=runner.device)
        if world.is_main:
            consumers = [(weights.read(plan.weight), plan.grid) for plan in served]
            chosen = smoothing.smoother.factors(statistics, consumers, channels)
            del consumers
        world.broadcast_(chosen)
        factors = _divide_producer(mapping, channels, chosen, weights)
        for consumer in mapping.consumers:
            weights.multiply(f"{consumer}.weight", factors)
        statistics.divide_channels(factors)

    change = _probe_output(calibrator, index, weights) - before
    if not change.norm() <= _TOLERANCE * (before - runner.probe(index).hidden).norm():
        remedy = "Set equalize: false." if smoothing.smoother.is_implied else "Add that block to the step's ignore."
        raise ModelError(
            f"Smoothing changes the output of {runner.blocks[index]}, which is wired unlike the blocks before it. "
            + remedy
        )


def _probe_output(calibrator: Calibrator, index: int, weights: BlockWeights) -> torch.Tensor:
    runner = calibrator.runner
    with runner.module_loader.loaded(runner.blocks[index], torch.float32):
        for parameter, values in weights.changed.items():
            weights.install(parameter, values, exact=True)
        return runner.peek(index, runner.probe(index), torch.float32)


def _divide_producer(
    mapping: SmoothingMapping, channels: torch.Tensor, factors: torch.Tensor, weights: BlockWeights
) -> torch.Tensor:
    """Returns the factors that the consumers' inputs are really divided by."""
    name, bias = f"{mapping.producer}.weight", f"{mapping.producer}.bias"
    weight = weights.read(name)
    divisors = weight.new_ones(len(weight)).index_put_((channels,), factors)
    if weight.dim() == 2:
        weights.multiply(name, 1 / divisors[:, None])
    else:
        # A norm's gains are stored in 16 bits. The consumers make up for that rounding too.
        gains = weight + mapping.offset
        rounded = weights.stored(name, gains / divisors - mapping.offset).float()
        divisors = gains / (rounded + mapping.offset)
        fits = divisors.isfinite() & (divisors > 0)
        weights.changed[name], divisors = torch.where(fits, rounded, weight), torch.where(fits, divisors, 1.0)
    if bias in weights:
        weights.multiply(bias, 1 / divisors)
    return divisors[channels]
