"""Resolving the steps that smooth. Which pairs a block really has is observed when it is loaded."""

from collections.abc import Iterable

from workbench.engine.planning.selection import Selection
from workbench.engine.planning.steps import LayerPlan, Smoothing, Steps
from workbench.models.layers import Layer
from workbench.recipe.matching import Match
from workbench.recipe.smoothing import AWQModifier, Mapping, SmoothingModifier


def assign_smoothing(selection: Selection, steps: Steps, step: int, modifier: SmoothingModifier) -> list[Layer]:
    """Returns the layers for whose sake the step smooths."""
    ignored = frozenset(name for name, address in selection.modules.items() if selection.ignores(modifier, address))
    layers = [x for x in selection.layers if x.block is not None and x.role != "router" and x.name not in ignored]
    mappings = None
    if modifier.mappings is not None:
        mappings = _by_block(selection, step, modifier.mappings)
        balanced = {name for found in mappings.values() for _, names in found for name in names}
        layers = [layer for layer in layers if layer.name in balanced]
    if not layers:
        patterns = [
            pattern for found in modifier.mappings or () for pattern in (found.smooth_layer, *found.balance_layers)
        ]
        near = "".join(selection.near(pattern) for pattern in patterns if selection.names_nothing(pattern))
        raise selection.error(
            step, f"no layer inside the blocks is left to smooth.{near} Leave out 'mappings' to have them found."
        )
    selection.check_ignore(step)
    smoothing = Smoothing(step, modifier, mappings, ignored)
    steps.smoothings.append(smoothing)
    for plan in steps.layers.values():
        plan.smoothed_after_pruning = bool(plan.prunings)
    for layer in layers:
        steps.layers[layer.name].smoothings.append(smoothing)
    return layers


def match_awq_to_schemes(selection: Selection, steps: Steps) -> None:
    """AWQ searches against the grid that follows, so it serves only layers that have one."""
    for smoothing in steps.smoothings:
        if not isinstance(smoothing.modifier, AWQModifier):
            continue
        served: list[LayerPlan] = []
        for plan in steps.layers.values():
            if smoothing in plan.smoothings and not plan.rounds:
                plan.smoothings.remove(smoothing)
            served += [plan] * (smoothing in plan.smoothings)
        if not served:
            raise selection.error(
                smoothing.step,
                "none of its layers is quantized, so there is no grid to search against. "
                "Give it a 'scheme' (such as W4A16_ASYM), or follow it with a step that has one.",
            )


def _by_block(
    selection: Selection, step: int, mappings: Iterable[Mapping]
) -> dict[int, list[tuple[list[str], list[str]]]]:
    def named(block: str, patterns: Iterable[str]) -> list[str]:
        inside = ((name, address) for name, address in selection.modules.items() if name.startswith(f"{block}."))
        return [name for name, address in inside if address.best_match(patterns) not in (Match.NONE, Match.ANCESTOR)]

    layers = {layer.name for layer in selection.layers}
    found: dict[int, list[tuple[list[str], list[str]]]] = {}
    for mapping in mappings:
        for pattern in (mapping.smooth_layer, *mapping.balance_layers):
            if not any(named(block, [pattern]) for block in selection.blocks):
                message = f"{pattern!r} in a mapping matches nothing inside the blocks.{selection.near(pattern)}"
                selection.warn(step, message, "mappings")
        for index, block in enumerate(selection.blocks):
            smoothed = named(block, [mapping.smooth_layer])
            balanced = [name for name in named(block, mapping.balance_layers) if name in layers]
            if smoothed and balanced:
                found.setdefault(index, []).append((smoothed, balanced))
    return found
