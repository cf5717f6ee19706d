"""Whether a recipe trains, and how it is cut into stages that are each one shot or one training."""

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


def call_for(recipe: Any, keywords: Mapping[str, Any]) -> Literal["oneshot", "train"]:
    """The name of the public function that runs this recipe with these keywords."""
    recipe = Recipe.load(recipe)
    if keywords.get("stage") is not None:
        recipe = recipe.only(keywords["stage"])
    return "train" if recipe.trains or asks_for_training(keywords) else "oneshot"


def asks_for_training(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in ("distill_teacher", *OPTIMIZER_SETTINGS))


def is_gradual(modifier: Modifier) -> bool:
    return isinstance(modifier, MagnitudePruningModifier) and modifier.is_gradual


@dataclass(frozen=True)
class RunStage:
    """A stage as it is run: one pass of the block loop, or one training. A written stage may give several."""

    name: str
    trains: bool
    steps: tuple[int, ...]
    """Indices into `Recipe.modifiers`."""


def split_into_stages(recipe: Recipe) -> list[RunStage]:
    """The stages that `train` runs, of which at least one trains. Neighbouring one-shot steps share a stage."""
    stages: list[RunStage] = []
    first = 0
    for written, trains in zip(recipe.stages, _which_train(recipe), strict=True):
        steps = dict(enumerate(written.modifiers, first))
        first += len(steps)
        for stage in _split(written, steps) if trains else [RunStage(written.name, False, tuple(steps))]:
            if stages and not stage.trains and not stages[-1].trains:
                earlier = stages.pop()
                stage = RunStage(f"{earlier.name}+{stage.name}", False, earlier.steps + stage.steps)
            stages.append(stage)
    return stages


def _which_train(recipe: Recipe) -> list[bool]:
    """A stage with a pruning schedule trains too. If no stage does, the last one without a `run_type` is trained."""
    trains = [stage.trains or (not stage.run_type and any(map(is_gradual, stage.modifiers))) for stage in recipe.stages]
    if not any(trains):
        undecided = [number for number, stage in enumerate(recipe.stages) if not stage.run_type]
        if not undecided:
            raise RecipeError(
                "Every stage has run_type: oneshot, so nothing would be trained. Add a stage with a step such as "
                "LogitDistillationModifier, or call wb.oneshot."
            )
        trains[undecided[-1]] = True
    return trains


def _split(written: Stage, steps: dict[int, Modifier]) -> Iterator[RunStage]:
    """One-shot steps run before or after the training, as they are written.

    A last QuantizationModifier is moved before the training, which makes that quantization-aware.
    """
    constant = [step for step, modifier in steps.items() if isinstance(modifier, ConstantPruningModifier)]
    gradual = [step for step, modifier in steps.items() if is_gradual(modifier)]
    others = (step for step in steps if step not in constant + gradual)
    runs = [(key, list(run)) for key, run in groupby(others, lambda step: isinstance(steps[step], TrainingModifier))]
    if not any(trains for trains, _ in runs):
        runs.append((True, []))
    last_trains, last_run = runs[-1]
    if not last_trains and all(isinstance(steps[step], QuantizationModifier) for step in last_run):
        runs[-2:] = runs[-1], runs[-2]
    for trains, run in runs:
        families = dict.fromkeys(["training"] if trains else (steps[step].family for step in run))
        keeps_name = len(runs) == 1 or (trains and written.name != "default")
        if trains:
            run, gradual = run + gradual, []
        yield RunStage(written.name if keeps_name else "+".join(families), trains, tuple(sorted(run + constant)))
