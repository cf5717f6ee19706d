"""A recipe's layout, which is llm-compressor's: a `*_stage` holds `*_modifiers` groups, which hold steps.

Recipes and drafts both find their steps through `written_steps`. Errors have a line if the data was read from YAML.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

from workbench.errors import RecipeError, suggest
from workbench.recipe import catalogue, dialect
from workbench.recipe.limits import exceeded_limit
from workbench.recipe.messages import shown
from workbench.recipe.modifiers import Modifier, SettingError
from workbench.recipe.unavailable import UNAVAILABLE_STEPS, refusal
from workbench.recipe.yaml_text import line_at

DEFAULT_STAGE = "default_stage"
EXAMPLE = "Steps go in a group in a stage, as in 'my_stage: {my_modifiers: {GPTQModifier: {scheme: W4A16}}}'."

_Expected = Literal["anything", "stage", "group", "step", "setting"]


@dataclass(frozen=True)
class WrittenStep:
    """The place of a step in a recipe's data: its settings are `group[kind]`."""

    stage: str
    stage_body: Mapping[str, Any]
    group: Mapping[str, Any]
    kind: str


def written_steps(data: Any, *, strict: bool) -> Iterator[WrittenStep]:
    """Yield the steps in written order. Without `strict`, a group may be empty and a step may have any name."""
    for stage, body, keys in _stages(data):
        has_no_stages = body is data  # Then a step needs no group either.
        for key in keys:
            if key == "run_type":
                continue
            if _is_group(key):
                yield from (WrittenStep(stage, body, *step) for step in _steps_in_group(body, key, strict))
            elif has_no_stages and (_is_step(key) or not strict):
                yield WrittenStep(stage, body, body, key)
            else:
                raise _misplaced(body, key, "anything" if has_no_stages else "group")


def settings_of(group: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    """Return a step's settings as they are written."""
    settings = {} if group[kind] is None else group[kind]
    if not isinstance(settings, Mapping):
        message = f"{kind} takes settings written as 'key: value', not {shown(settings)}."
        raise RecipeError(message, line_at(group, kind))
    return settings


def modifiers_of(group: Mapping[str, Any], kind: str) -> Iterator[tuple[Modifier, int | None]]:
    """Yield the checked modifier that a step stands for, with its line. An old recipe's step may give none, or two."""
    if kind not in _step_names():
        raise RecipeError(_unknown_step(kind), line_at(group, kind))
    settings = settings_of(group, kind)
    for key in _keys(settings):
        if _is_step(key) or _is_group(key) or is_stage(key):
            raise _misplaced(settings, key, "setting")
    if kind in dialect.IGNORED_STEPS:
        return
    if isinstance(settings.get("quantize"), Mapping):
        # In place of `quantize: true`, old recipes could nest the step that declares the scheme.
        for nested in _steps_in_group(settings, "quantize", strict=True):
            yield from modifiers_of(*nested)
        settings = {**settings, "quantize": True}
    try:
        modifier = catalogue.MODIFIERS[dialect.step_name(kind, settings)](**settings)
    except SettingError as error:
        raise RecipeError(str(error), line_at(group, kind, *error.path)) from None
    yield modifier, line_at(group, kind)


def group_keys(kinds: Sequence[str], families: Sequence[str]) -> list[str]:
    """Name the group to write each of a stage's steps in. Neighbours of one family share one, but no kind twice."""
    keys: list[str] = []
    members: list[str] = []
    for position, (kind, family) in enumerate(zip(kinds, families, strict=True)):
        if keys and family == families[position - 1] and kind not in members:
            keys.append(keys[-1])
        else:
            members = []
            key = f"{family}_modifiers"
            keys.append(f"{family}_{position + 1}_modifiers" if key in keys else key)
        members.append(kind)
    return keys


def is_stage(key: str) -> bool:
    return key.endswith("_stage")


def _is_group(key: str) -> bool:
    return key == "modifiers" or key.endswith("_modifiers")


def _is_step(key: str) -> bool:
    return key.endswith("Modifier") or key in _step_names()


def _step_names() -> set[str]:
    return {*catalogue.MODIFIERS, *dialect.RENAMED_STEPS, *dialect.IGNORED_STEPS}


def _is_setting(key: Any) -> bool:
    return any(key in modifier.model_fields for modifier in catalogue.MODIFIERS.values())


def _keys(data: Mapping[Any, Any]) -> list[str]:
    for key in data:
        if not isinstance(key, str) or not key.isprintable():
            raise RecipeError(f"The key {shown(key)} is not a name.", line_at(data, key))
    return list(data)


def _stages(data: Any) -> Iterator[tuple[str, Mapping[str, Any], list[str]]]:
    """Yield each stage's key, its body and the keys to read in it. A recipe with no stages is its own default stage."""
    if problem := exceeded_limit(data):
        raise RecipeError(problem)
    if not isinstance(data, Mapping):
        problem = "The recipe is empty" if data is None else f"{shown(data)} is not a recipe"
        raise RecipeError(f"{problem}. {EXAMPLE}")
    keys = [key for key in _keys(data) if key not in dialect.IGNORED_SECTIONS]
    if not any(map(is_stage, keys)):
        yield DEFAULT_STAGE, data, keys
        return
    for key in keys:
        if not is_stage(key):
            raise _misplaced(data, key, "stage")
        inner_keys = _keys(data[key]) if isinstance(data[key], Mapping) else []
        if inner_keys in ([], ["run_type"]):
            raise RecipeError(f"The stage {key!r} is empty. Indent a '*_modifiers' group under it.", line_at(data, key))
        yield key, data[key], inner_keys


def _steps_in_group(stage: Mapping[str, Any], key: str, strict: bool) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Yield each step's name with the mapping that holds it. A group is one such mapping, or a list of them."""
    parts = stage[key] if isinstance(stage[key], list | tuple) else [stage[key]]
    if not strict:
        parts = [part for part in parts if part not in (None, {})]
    if (strict and not parts) or not all(isinstance(part, Mapping) and part for part in parts):
        message = f"The group {key!r} has no steps. Indent one under it, with a colon, such as 'GPTQModifier:'."
        raise RecipeError(message, line_at(stage, key))
    for part in parts:
        # A setting that slipped out of its step is the cause of whatever that step then lacks, so it is named first.
        for name in _keys(part):
            if strict and not _is_step(name):
                raise _misplaced(part, name, "step")
        yield from ((part, name) for name in part)


def _misplaced(data: Mapping[str, Any], key: str, expected: _Expected) -> RecipeError:
    """Explain a key that is not what was `expected` in its place."""
    if is_stage(key):
        message = f"The stage {key!r} is indented too far: stages start at the left margin."
    elif _is_group(key) or key == "run_type":
        message = f"{key!r} is at the wrong indentation: it belongs directly under a '*_stage'."
    elif key in _step_names():
        message = f"{key} is at the wrong indentation: steps belong directly under a '*_modifiers' group."
    elif _is_setting(key):
        message = f"{key!r} is a setting at the wrong indentation: it belongs under its step, such as 'GPTQModifier:'."
    elif expected == "step" or _is_step(key):
        message = _unknown_step(key)
    else:
        message = _unknown_section(key, data[key], expected)
    return RecipeError(message, line_at(data, key))


def _unknown_step(name: str) -> str:
    if name in UNAVAILABLE_STEPS:
        return refusal(name)
    # Names are compared without their shared ending, which would make every step look near every other.
    stems = {step.removesuffix("Modifier").lower(): step for step in (*catalogue.MODIFIERS, *UNAVAILABLE_STEPS)}
    near = get_close_matches(re.sub("_?mod[a-z]*$", "", name.lower()), stems, n=1, cutoff=0.7)
    available = f"The steps are {', '.join(catalogue.MODIFIERS)}."
    if not near:
        return f"{name!r} is not available in Workbench. {available}"
    meant = stems[near[0]]
    if meant in catalogue.MODIFIERS:
        return f"{name!r} is not a step. Did you mean {meant!r}?"
    return f"{name!r} is not a step, and {meant} is not available in Workbench. {available}"


def _unknown_section(key: str, body: Any, expected: _Expected) -> str:
    """Guess from the keys inside it whether a misspelt key was meant as a step, a group or a stage."""
    inside = [name for name in body if isinstance(name, str)] if isinstance(body, Mapping) else []
    if not inside:
        near = suggest(key, ["run_type", *dialect.IGNORED_SECTIONS, *catalogue.MODIFIERS])
        return f"The key {key!r} is unknown.{near} {EXAMPLE}"
    if expected == "anything" and any(map(_is_setting, inside)):
        return _unknown_step(key)
    is_group = expected == "group" or any(map(_is_step, inside))
    kind, ending = ("group", "modifiers") if is_group else ("stage", "stage")
    start, _, last_word = key.rpartition("_")
    stem = (start or "my") if suggest(last_word, [ending]) else key
    return f"{key!r} is not a {kind}, whose name ends in '_{ending}'. Did you mean '{stem}_{ending}'?"
