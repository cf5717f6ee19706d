"""What a sweep is given, a list of recipes or a grid of settings, as the named runs that it stands for."""

import json
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from workbench.errors import RecipeError, suggest
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.modifiers import Modifier, QuantizingModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import named_scheme, runtime_of_scheme
from workbench.recipe.sources import is_on_disk, preset_named

MOST_RUNS = 256
_DEFAULT_RECIPE = "w4a16"
_OF_WEIGHTS = ("num_bits", "group_size", "symmetric")
_RUN_KEYWORDS = ("dataset", "num_calibration_samples", "max_seq_length", "concatenate_data", "seed")
_LONGEST_NAME = 54
"""A run's name may have a few more characters, for a number."""


@dataclass(frozen=True)
class Variant:
    """One run of a sweep."""

    name: str
    source: Any
    """Anything that `Recipe.load` takes."""
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name in _RUN_KEYWORDS}

    def recipe(self) -> Recipe:
        """Raises RecipeError if it cannot be read, or has no step for one of the settings."""
        recipe, of_weights = Recipe.load(self.source), {}
        for name, value in self.settings.items():
            if name in _OF_WEIGHTS:
                of_weights[name] = value
            elif name not in _RUN_KEYWORDS:
                recipe = _with_setting(recipe, name, value)
        return _with_weights(recipe, of_weights) if of_weights else recipe


def variants_of(recipes: Any) -> list[Variant]:
    """Takes a list of recipes, a dict of them by name, or a grid: a dict with a list of values for each setting."""
    if isinstance(recipes, Mapping) and _is_grid(recipes):
        variants = _grid(recipes)
    elif isinstance(recipes, Mapping):
        variants = [Variant(str(name), source) for name, source in recipes.items()]
    else:
        variants = [Variant(_name_of(source), source) for source in _values(recipes)]
    _require_count(len(variants))
    named, uses = [], Counter[str]()
    for variant in variants:
        name = "".join(filter(str.isprintable, " ".join(variant.name.split())))[:_LONGEST_NAME].strip() or "recipe"
        uses[name] += 1
        named.append(replace(variant, name=name if uses[name] == 1 else f"{name} ({uses[name]})"))
    return named


def _axes() -> Collection[str]:
    of_steps = (name for kind in MODIFIERS.values() for name in kind.model_fields)
    return {"recipe", *_OF_WEIGHTS, *_RUN_KEYWORDS, *of_steps}


def _values(given: Any) -> list[Any]:
    is_one = isinstance(given, str | Mapping | Modifier) or not isinstance(given, Iterable)
    return (
        [given] if is_one else [getattr(value, "item", lambda value=value: value)() for value in given]
    )  # NumPy's too.


def _is_grid(given: Mapping[Any, Any]) -> bool:
    """A recipe too may be a list, but only of steps."""
    lists = (value for value in given.values() if isinstance(value, list | tuple | range))
    return not set(given).isdisjoint(_axes()) or any(not isinstance(x, Modifier | list) for each in lists for x in each)


def _grid(grid: Mapping[str, Any]) -> list[Variant]:
    axes = {name: _values(values) for name, values in grid.items()}
    for name in axes.keys() - _axes():
        hint = suggest(str(name), _axes()) or f" It takes 'recipe', a step's setting, or {', '.join(_RUN_KEYWORDS)}."
        raise RecipeError(f"A grid cannot vary {name!r}.{hint}")
    _require_count(math.prod(map(len, axes.values())))
    variants, varied = [], [name for name, values in axes.items() if len(values) > 1] or list(axes)
    for values in product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        words = [_name_of(settings[name]) if name == "recipe" else _word(name, settings[name]) for name in varied]
        variants.append(Variant(", ".join(words), settings.pop("recipe", _DEFAULT_RECIPE), settings))
    return variants


def _require_count(count: int) -> None:
    if not 0 < count <= MOST_RUNS:
        remedy = "Give it fewer values, or split it." if count else "Give it recipes, such as ['w4a16', 'w8a16']."
        raise RecipeError(f"A sweep takes 1 to {MOST_RUNS} runs, and this one has {count:,}. {remedy}")


def _word(name: str, value: Any) -> str:
    if name == "dataset":
        return Path(value).name if isinstance(value, str | os.PathLike) else "dataset"
    return str(value) if name in ("scheme", "mask_structure") else f"{name}={value}"


def _name_of(source: Any) -> str:
    """A preset's or a file's name, or else the steps' methods and schemes."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and "\n" not in source):
        name = os.fspath(source)
        if preset := preset_named(name):
            return preset.name
        if is_on_disk(name) or ":" not in name:
            return Path(name).parent.name if Path(name).stem == "recipe" else Path(name).stem
    try:
        steps = Recipe.load(source).modifiers
    except RecipeError:
        return "recipe"
    return " + ".join(" ".join([step.method, *getattr(step, "scheme_names", ())]) for step in steps)


def _with_setting(recipe: Recipe, name: str, value: Any) -> Recipe:
    """It goes to the steps that have written it, or else to all that take it."""
    takers = [step for step in recipe.modifiers if name in type(step).model_fields]
    if name == "scheme":
        takers = [step for step in takers if getattr(step, "has_scheme", False)]
    elif name not in ("effort", "ignore"):
        takers = [step for step in takers if name in step.written()] or takers
    if not takers:
        raise RecipeError(f"No step of this recipe takes {name}. Leave the setting or this recipe out of the grid.")
    replaced = {"config_groups": None} if name == "scheme" else {}
    return recipe.with_steps(lambda step: step.changed(**{name: value}, **replaced) if step in takers else step)


def _with_weights(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """Writes each named scheme out, with these settings of its weights."""
    if (size := settings.get("group_size")) is not None:
        is_grouped = not isinstance(size, int) or size > 0
        settings = settings | ({"strategy": "group"} if is_grouped else {"strategy": "channel", "group_size": None})

    def changed(step: Modifier) -> Modifier:
        if not isinstance(step, QuantizingModifier) or not step.has_scheme:
            return step
        if fixed := [name for name in step.scheme_names if runtime_of_scheme(name)]:
            raise RecipeError(f"{fixed[0]} has a layout of its own, so {', '.join(settings)} cannot vary. Vary scheme.")
        groups = step.written().get("config_groups") or {}
        targets = step.scheme if isinstance(step.scheme, dict) else dict.fromkeys(step.scheme_names, step.targets)
        for number, (name, layers) in enumerate(targets.items()):
            groups[f"group_{number}"] = named_scheme(name).written() | {"targets": list(layers or ["Linear"])}
        for group in groups.values():
            group |= {"weights": group["weights"] | settings} if group.get("weights") else {}
        return step.changed(scheme=None, config_groups=groups)

    if not any(getattr(step, "has_scheme", False) for step in recipe.modifiers):
        raise RecipeError(
            f"This recipe quantizes nothing, so it has no {', '.join(settings)}. Leave it out of the grid."
        )
    return recipe.with_steps(changed)


def typed_sweep(recipes: Sequence[str], axes: Sequence[str]) -> Any:
    """Returns what `variants_of` takes, for recipes and for axes that are typed as "group_size=32,64"."""
    grid: dict[str, list[Any]] = {"recipe": list(recipes)} if recipes else {}
    for axis in axes:
        name, equals, values = (part.strip() for part in axis.partition("="))
        if not equals or not values.strip(",") or name in grid:
            raise RecipeError(f"Cannot read the grid's {axis!r}. Write each setting once, as in group_size=32,64.")
        grid[name] = [_typed_value(value.strip()) for value in values.split(",") if value.strip()]
    return grid if axes else list(recipes)


def _typed_value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
