"""Calibrating a block beside the original model's, one shared-input group of layers at a time (GPTAQ).

Each group is calibrated with the groups before it already compressed, and so can make up for their errors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from workbench.algorithms.gptaq import Residual
from workbench.engine.activations import BatchSlice
from workbench.engine.calibration import Calibration, Calibrator, statistics_for
from workbench.engine.output_fishers import OutputFishers
from workbench.engine.sublayer import FirstSublayer
from workbench.engine.weights import BlockWeights
from workbench.models.experts import counting_routes
from workbench.models.wiring import OUTPUT, ResidualConnection, every_expert, find_residual_connection, inputs_of
from workbench.planning.layer_plan import LayerPlan, fused_siblings
from workbench.planning.model_info import general_kind

Originals = dict[torch.Tensor, torch.Tensor]
"""For each parameter that is compressed already, the values that it had."""


def calibrated_groups(
    calibrator: Calibrator,
    index: int,
    weights: BlockWeights,
    first_readers: dict[str, str],
    fishers: OutputFishers,
    sublayer: FirstSublayer,
) -> Iterator[tuple[list[LayerPlan], Calibration]]:
    """The block is loaded. The caller installs each group's compressed weights before it asks for the next."""
    assert calibrator.original
    plans = calibrator.plan.steps.in_block(index)
    for plan in plans:
        if plan.weight in weights.changed:
            weights.install(plan.weight, weights.reference(plan.weight), exact=True)
    calibrator.observe(partial(calibrator.original.through, index, True, partial(sublayer.reusing, "original")))

    originals: Originals = {}
    for group in _in_order(plans, first_readers):
        seen = calibrator.shrinking_to_fit(
            _GroupPass(calibrator, index, group, first_readers, originals, sublayer, fishers).run
        )
        seen.pool(calibrator.world)
        seen.fishers = fishers.of(index, group)
        originals |= {held: held.data.clone() for held in (weights.held(plan.weight) for plan in group)}
        yield group, seen
        sublayer.unfinished -= {plan.layer.name for plan in group}


def _in_order(plans: list[LayerPlan], first_readers: dict[str, str]) -> list[list[LayerPlan]]:
    """Layers that share an input, in the order in which they run. Experts go side by side, and tuned layers last."""
    turn = {name: number for number, name in enumerate(first_readers)}
    kinds: dict[str, str] = {}
    groups: dict[str, list[LayerPlan]] = {}
    tuned: list[LayerPlan] = []
    for siblings in sorted(fused_siblings(plans), key=lambda siblings: turn.get(siblings[0].layer.name, len(turn))):
        layer = siblings[0].layer
        kind = kinds.setdefault(first_readers.get(layer.name, layer.name), general_kind(layer))
        (tuned if any(plan.is_tuned for plan in siblings) else groups.setdefault(kind, [])).extend(siblings)
    return [*groups.values(), *filter(None, [tuned])]


class _GroupPass:
    """A calibration pass as far as one group: for its Hessians, and for its residuals against the original model."""

    def __init__(
        self,
        calibrator: Calibrator,
        index: int,
        group: list[LayerPlan],
        first_readers: dict[str, str],
        originals: Originals,
        sublayer: FirstSublayer,
        fishers: OutputFishers,
    ) -> None:
        self._sublayer, self._fishers = sublayer, fishers
        self._calibrator, self._index, self._first_readers, self._originals = (
            calibrator,
            index,
            first_readers,
            originals,
        )
        self._name = calibrator.plan.blocks[index]
        self._block = calibrator.runner.model.get_submodule(self._name)
        self._watched = [plan for plan in group if plan.needs_statistics]
        self._readers: dict[str, list[LayerPlan]] = {}
        """By the name, within the block, of the first layer that reads their input."""
        for plan in self._watched:
            first = first_readers.get(plan.layer.name, plan.layer.name)
            self._readers.setdefault(first.removeprefix(f"{self._name}."), []).append(plan)
        self._compared = [name for name, plans in self._readers.items() if any(x.needs_teacher for x in plans)]
        self._residual_connection: ResidualConnection | None = None
        """Where the outputs of a layer that is alone in its group join the residual stream, if they do."""
        if len(self._watched) == 1 and self._compared and self._watched[0].layer.role != "expert":
            run = partial(calibrator.runner.peek, index, calibrator.runner.probe(index))
            self._residual_connection = find_residual_connection(self._block, self._watched[0].layer.kind, run)

    def run(self) -> Calibration:
        calibrator, runner = self._calibrator, self._calibrator.runner
        seen = Calibration(statistics_for(calibrator.plan, self._watched, self._first_readers))
        layers = {name: self._readers[name][0].layer for name in self._compared}
        residuals = {
            name: Residual(x.columns, x.rows if self._residual_connection else None, runner.device)
            for name, x in layers.items()
        }
        points = [*self._readers, self._residual_connection.point] if self._residual_connection else [*self._readers]
        sizes = {name: self._fishers.token_sizes(self._index, plans) for name, plans in self._readers.items()}
        for piece in calibrator.stream.cut() if self._watched else ():
            batch = calibrator.stream.batch(piece)
            extras = batch.samples.extras
            with every_expert(self._block):
                theirs = self._teacher_activations(piece)
                with (
                    counting_routes(self._block, self._name) as routed,
                    self._sublayer.reusing("compressed", piece, points),
                ):
                    ours = inputs_of(self._block, points, partial(runner.output, self._index, batch))
            seen.routed = {expert: seen.routed.get(expert, 0) + count for expert, count in routed.items()}
            for name in self._readers.keys() & ours.keys():
                inputs, (point, weight) = ours[name], self._residual_connection or (name, 1.0)
                factors: torch.Tensor | float = 1.0
                if (known := sizes[name]) is not None:
                    factors = self._fishers.factors(known, piece)
                    # In fp16 the largest inputs could overflow.
                    inputs = (inputs * factors).to(torch.float32 if inputs.dtype == torch.float16 else inputs.dtype)
                seen.inputs[self._readers[name][0].layer.name].add(inputs)
                # Where a router chooses the tokens, the two models' are not the same ones.
                is_of_all = len(inputs) in (batch.samples.ids.numel(), extras.encoder_positions if extras else -1)
                if name in residuals and point in theirs and len(inputs) == len(theirs[point]) and is_of_all:
                    residuals[name].add(inputs, (theirs[point].float() - ours[point]).mul_(factors / weight))
            calibrator.reporter.tick()
        for name, residual in residuals.items():
            seen.residuals |= {plan.layer.name: residual for plan in self._readers[name] if plan.needs_teacher}
        return seen

    def _teacher_activations(self, piece: BatchSlice) -> dict[str, torch.Tensor]:
        """What the original model has at the points that are compared."""
        runner, original = self._calibrator.runner, self._calibrator.original
        assert original
        if not self._compared:
            return {}
        if self._residual_connection and self._residual_connection.point == OUTPUT:
            return {OUTPUT: original.batch(piece, ahead=True).hidden.to(runner.device).flatten(0, -2)}
        points = [self._residual_connection.point] if self._residual_connection else self._compared
        with _swapped(self._originals), self._sublayer.reusing("original", piece, points):
            return inputs_of(self._block, points, partial(runner.output, self._index, original.batch(piece)))


@contextmanager
def _swapped(others: Originals) -> Iterator[None]:
    """Within this, each parameter has its other values."""
    own = {parameter: parameter.data for parameter in others}
    try:
        for parameter, values in others.items():
            parameter.data = values
        yield
    finally:
        for parameter, values in own.items():
            parameter.data = values
