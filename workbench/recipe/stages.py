"""A recipe that trains, cut into the legs that run one after another: each is one shot, or one training."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from workbench.errors import RecipeError
from workbench.recipe.modifiers import (
    OPTIMIZER_SETTINGS,
    ConstantPruningModifier,
    MagnitudePruningModifier,
    Modifier,
    QuantizationModifier,
    TrainingModifier,
)
from workbench.recipe.recipe import Recipe, Stage


@dataclass(frozen=True)
class Leg:
    name: str
    trains: bool
    steps: tuple[int, ...]
    """Places in `Recipe.modifiers`."""


def is_training(recipe: Recipe, keywords: Mapping[str, Any]) -> bool:
    """Whether a run with these keywords is one for `train`."""
    chosen = recipe if keywords.get("stage") is None else recipe.only(keywords["stage"])
    return chosen.trains or asks_for_training(keywords)


def asks_for_training(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in ("distill_teacher", *OPTIMIZER_SETTINGS))


def legs_of(recipe: Recipe) -> list[Leg]:
    """At least one of them trains. Neighbouring one-shot steps are one leg, as they are in any other recipe."""
    chosen = [stage.trains or (not stage.run_type and any(map(is_gradual, stage.modifiers))) for stage in recipe.stages]
    if not any(chosen):
        open_stages = [number for number, stage in enumerate(recipe.stages) if not stage.run_type]
        if not open_stages:
            raise RecipeError(
                "Every stage has run_type: oneshot, so nothing would be trained. Add a stage with a step such as "
                "LogitDistillationModifier, or call wb.oneshot."
            )
        chosen[open_stages[-1]] = True

    legs: list[Leg] = []
    first = 0
    for stage, trains in zip(recipe.stages, chosen, strict=True):
        steps = dict(enumerate(stage.modifiers, first))
        first += len(steps)
        for leg in _of_training(stage, steps) if trains else [Leg(stage.name, False, tuple(steps))]:
            if legs and not leg.trains and not legs[-1].trains:
                earlier = legs.pop()
                leg = Leg(f"{earlier.name}+{leg.name}", False, earlier.steps + leg.steps)
            legs.append(leg)
    return legs


def is_gradual(modifier: Modifier) -> bool:
    return isinstance(modifier, MagnitudePruningModifier) and modifier.is_gradual


def _of_training(stage: Stage, steps: dict[int, Modifier]) -> Iterator[Leg]:
    """One-shot steps run before or after the training, as they are written. Plain rounding is trained through."""
    holding = [step for step, modifier in steps.items() if isinstance(modifier, ConstantPruningModifier)]
    gradual = [step for step, modifier in steps.items() if is_gradual(modifier)]
    others = (step for step in steps if step not in holding + gradual)
    runs = [(key, list(run)) for key, run in groupby(others, lambda step: isinstance(steps[step], TrainingModifier))]
    if not any(trains for trains, _ in runs):
        runs.append((True, []))
    if not runs[-1][0] and all(isinstance(steps[step], QuantizationModifier) for step in runs[-1][1]):
        runs[-2:] = runs[-1], runs[-2]
    for trains, run in runs:
        families = dict.fromkeys(["training"] if trains else (steps[step].family for step in run))
        name = stage.name if len(runs) == 1 or (trains and stage.name != "default") else "+".join(families)
        yield Leg(name, trains, tuple(sorted(run + holding + gradual * trains)))
        gradual = [] if trains else gradual


def call_for(recipe: Any, given: Mapping[str, Any]) -> Literal["oneshot", "train"]:
    """The public function that runs this recipe with these keywords."""
    return "train" if is_training(Recipe.load(recipe), given) else "oneshot"
