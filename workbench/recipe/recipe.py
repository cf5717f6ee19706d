"""A recipe: stages of modifiers, loaded from and saved to YAML."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args

from workbench.display import Summarised, Summary
from workbench.errors import RecipeError, suggest
from workbench.recipe import dialect, layout, yaml_text
from workbench.recipe.messages import shown
from workbench.recipe.modifiers import Modifier
from workbench.recipe.schemes import runtime_of_scheme
from workbench.recipe.sources import presets, read_source, write_file

RunType = Literal["oneshot", "train"]


@dataclass(frozen=True)
class Stage:
    """Steps that run together. `name` is written without its `_stage` ending."""

    name: str
    modifiers: tuple[Modifier, ...]
    run_type: RunType | None = None
    lines: tuple[int | None, ...] = field(default=(), compare=False)
    """The line on which each modifier starts, if the stage was read from YAML."""

    @property
    def trains(self) -> bool:
        return self.run_type == "train" or any(modifier.family == "training" for modifier in self.modifiers)


@dataclass(frozen=True, init=False, repr=False)
class Recipe(Summarised):
    """What to do to a model. Build one with `Recipe.load`, from a list of modifiers, or by adding modifiers."""

    stages: tuple[Stage, ...]

    def __init__(self, steps: Iterable[Modifier] | Iterable[Stage]) -> None:
        given = tuple(steps) if isinstance(steps, Iterable) and not isinstance(steps, Modifier) else (steps,)
        modifiers = tuple(step for step in given if isinstance(step, Modifier))
        stages = tuple(step for step in given if isinstance(step, Stage))
        if not given or len(given) not in (len(modifiers), len(stages)):
            raise RecipeError(
                "A recipe is a list of one or more of Workbench's modifiers, such as [wb.GPTQModifier(scheme='W4A16')]."
            )
        if not all(stage.modifiers for stage in stages):
            raise RecipeError("Every stage needs at least one modifier.")
        for stage in stages:
            if stage.trains and stage.run_type == "oneshot":
                step = next(step for step, modifier in enumerate(stage.modifiers) if modifier.family == "training")
                raise RecipeError(
                    f"{type(stage.modifiers[step]).__name__} trains, but {stage.name}_stage has run_type: oneshot. "
                    "Make that 'train', or give the step a stage of its own.",
                    stage.lines[step] if stage.lines else None,
                )
        object.__setattr__(self, "stages", _with_unique_names(stages) or (Stage("default", modifiers),))

    @classmethod
    def load(cls, source: Any) -> "Recipe":
        """Load a recipe from a preset's name, a path, YAML text, the same as a dict, a modifier or a list of them."""
        if isinstance(source, Recipe):
            return source
        if isinstance(source, Modifier):
            return Recipe([source])
        if isinstance(source, list | tuple):
            # llm-compressor's helpers return lists of steps, which scripts put inside the list.
            return Recipe(step for part in source for step in (part if isinstance(part, list | tuple) else [part]))
        if isinstance(source, Mapping):
            return _from_data(source)
        if not isinstance(source, str | os.PathLike):
            raise RecipeError(
                f"A recipe cannot be made from a {type(source).__name__}. Give a preset's name "
                f"({', '.join(presets())}), a path, YAML text, or modifiers such as wb.GPTQModifier(scheme='W4A16')."
            )
        path, text = read_source(source)
        try:
            return yaml_text.read_pasted(text, _from_data)
        except RecipeError as error:
            if path:
                error.args = (f"{path}: {error}",)
            raise

    def to_yaml(self) -> str:
        """Return the recipe in llm-compressor's layout, with only the settings that were given. It loads back equal."""
        return yaml_text.dump({f"{stage.name}_stage": _stage_data(stage) for stage in self.stages})

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write `to_yaml()` to a file, making its folder if need be. Returns the file's path."""
        return write_file(path, self.to_yaml())

    @property
    def modifiers(self) -> tuple[Modifier, ...]:
        """Every step, in written order."""
        return tuple(modifier for stage in self.stages for modifier in stage.modifiers)

    @property
    def trains(self) -> bool:
        """Whether the recipe is run by `train` rather than by `oneshot`."""
        return any(stage.trains for stage in self.stages)

    def line_of(self, step: int) -> int | None:
        """Return the line on which `modifiers[step]` starts, if it was read from YAML."""
        return [line for stage in self.stages for line in stage.lines or [None] * len(stage.modifiers)][step]

    def only(self, stage_name: str) -> "Recipe":
        """Return the recipe of one stage."""
        stages = [stage for stage in self.stages if stage_name in (stage.name, f"{stage.name}_stage")]
        if not stages:
            names = [f"{stage.name}_stage" for stage in self.stages]
            raise RecipeError(
                f"No stage is named {stage_name!r}.{suggest(stage_name, names)} Found: {', '.join(names)}."
            )
        return Recipe(stages)

    def part(self, steps: Collection[int]) -> "Recipe":
        """Return the recipe of the modifiers at these positions, in their stages and with their lines."""
        stages, first = [], 0
        for stage in self.stages:
            if kept := [step for step in range(first, first + len(stage.modifiers)) if step in steps]:
                modifiers = tuple(self.modifiers[step] for step in kept)
                stages.append(Stage(stage.name, modifiers, None, tuple(map(self.line_of, kept))))
            first += len(stage.modifiers)
        return Recipe(stages)

    def with_effort(self, effort: str) -> "Recipe":
        """Return the same recipe, with this effort on every step that has one."""

        def has_effort(modifier: Modifier) -> bool:
            return "effort" in type(modifier).model_fields

        if not any(map(has_effort, self.modifiers)):
            raise RecipeError("No step of this recipe has an effort: GPTQModifier and the pruning steps do. Drop it.")
        return self._with_settings({"effort": effort}, has_effort)

    def for_runtime(self, **settings: Any) -> "Recipe":
        """Return the same recipe, with this `runtime` or `tensor_parallel_size` on every step that has a scheme."""
        if not (given := {name: value for name, value in settings.items() if value is not None}):
            return self
        telling_settings = ("has_scheme", "kv_cache_scheme", *given)
        return self._with_settings(given, lambda step: any(getattr(step, name, None) for name in telling_settings))

    def _with_settings(self, settings: dict[str, Any], takes_them: Callable[[Modifier], bool]) -> "Recipe":
        return self.with_steps(lambda step: step.changed(**settings) if takes_them(step) else step)

    def with_steps(self, changed: Callable[[Modifier], Modifier]) -> "Recipe":
        """Return the same stages, with what `changed` makes of each step."""
        return Recipe([replace(stage, modifiers=tuple(map(changed, stage.modifiers))) for stage in self.stages])

    def runtime_setting(self, name: str) -> Any:
        """Return the `runtime` or the `tensor_parallel_size` that its steps name, or None."""
        values = [getattr(step, name, None) for step in self.modifiers]
        first, *others = dict.fromkeys(filter(None, values)) or [None]
        if others:
            raise RecipeError(
                f"One step has {name}: {first} and another {others[0]}, for one output. Keep one of them."
            )
        return first

    @property
    def runtime(self) -> str | None:
        """The runtime that its steps name, or else the one that its schemes of GGUF or MLX are for."""
        implied = (runtime_of_scheme(name) for step in self.modifiers for name in getattr(step, "scheme_names", ()))
        return self.runtime_setting("runtime") or next(filter(None, implied), None)

    def __add__(self, other: Any) -> "Recipe":
        """A modifier joins the last stage; another recipe's stages follow this one's."""
        if isinstance(other, Recipe):
            return Recipe(self.stages + other.stages)
        if not isinstance(other, Modifier):
            return NotImplemented
        *earlier, last = self.stages
        return Recipe([*earlier, replace(last, modifiers=(*last.modifiers, other), lines=())])

    def summary(self) -> Summary:
        staged = [(stage.name, modifier) for stage in self.stages for modifier in stage.modifiers]
        facts = [
            (f"{number}." if len(self.stages) == 1 else f"{number}. {stage}", repr(modifier))
            for number, (stage, modifier) in enumerate(staged, start=1)
        ]
        return Summary("Recipe", facts)


def _from_data(data: Any) -> Recipe:
    stages = []
    for key, steps in groupby(layout.written_steps(data, strict=True), lambda step: step.stage):
        modifiers, lines = [], []
        for step in steps:
            for modifier, line in layout.modifiers_of(step.group, step.kind):
                modifiers.append(modifier)
                lines.append(line)
        run_type = _run_type(key, step.stage_body)
        if modifiers:
            stages.append(Stage(key.removesuffix("_stage"), tuple(modifiers), run_type, tuple(lines)))
    if not stages:
        raise RecipeError(f"The recipe has no step that changes the model. {layout.EXAMPLE}")
    return Recipe(stages)


def _run_type(stage_key: str, body: Mapping[str, Any]) -> RunType | None:
    run_type = dialect.run_type(stage_key, body)
    if run_type not in (None, *get_args(RunType)):
        near = suggest(str(run_type), get_args(RunType))
        message = f"run_type must be 'oneshot' or 'train', not {shown(run_type)}.{near}"
        raise RecipeError(message, yaml_text.line_at(body, "run_type"))
    return run_type


def _stage_data(stage: Stage) -> dict[str, Any]:
    name_implies_run_type = dialect.run_type(stage.name, {})
    data: dict[str, Any] = {"run_type": stage.run_type} if stage.run_type or name_implies_run_type else {}
    kinds = [type(modifier).__name__ for modifier in stage.modifiers]
    keys = layout.group_keys(kinds, [modifier.family for modifier in stage.modifiers])
    for key, kind, modifier in zip(keys, kinds, stage.modifiers, strict=True):
        data.setdefault(key, {})[kind] = modifier.written()
    return data


def _with_unique_names(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    """Number the stages that repeat a name: in YAML, and to `Recipe.only`, a name means one stage."""
    written = {stage.name for stage in stages}
    named: dict[str, Stage] = {}
    for stage in stages:
        name, number = stage.name, 1
        while name in named or (number > 1 and name in written):
            number += 1
            name = f"{stage.name}_{number}"
        named[name] = replace(stage, name=name)
    return tuple(named.values())
