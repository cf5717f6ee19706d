"""llm-compressor's recipe layout: `*_stage` holds `*_modifiers` groups, which hold steps, which hold settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal, NoReturn

from workbench.errors import RecipeError, suggest
from workbench.recipe import messages
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.limits import excess
from workbench.recipe.messages import shown
from workbench.recipe.modifiers import Modifier, SettingError
from workbench.recipe.recipe import Recipe, Stage
from workbench.recipe.yaml_text import line_at

REMARKS = ("metadata", "version", "args")
_RENAMED = {"vLLMQuantizationModifier": "QuantizationModifier"}
_GATHERER = "IMatrixGatherer"
"""It only asks for input statistics, which calibration gathers anyway."""
_STEP_NAMES = (*MODIFIERS, *_RENAMED, _GATHERER)
_SETTING_NAMES = frozenset(name for modifier in MODIFIERS.values() for name in modifier.model_fields)
_LAYOUT = "Steps go in a group in a stage, as in 'my_stage: {my_modifiers: {GPTQModifier: {scheme: W4A16}}}'."

_Steps = Iterator[tuple[Modifier, int | None]]


def from_data(data: Any) -> Recipe:
    """The recipe that plain data in the dialect describes. Errors have lines if the data has."""
    if problem := excess(data):
        raise RecipeError(problem)
    if not isinstance(data, Mapping):
        raise RecipeError(f"{'The recipe is empty' if data is None else f'{shown(data)} is not a recipe'}. {_LAYOUT}")
    keys = [key for key in _keys(data) if key not in REMARKS]
    if any(map(is_stage, keys)):
        stages = [_named_stage(data, key) for key in keys]
    else:
        stages = [_stage("default", data, keys, loose=True)]
    if not any(stage.modifiers for stage in stages):
        raise RecipeError(f"The recipe has no step that changes the model. {_LAYOUT}")
    return Recipe(stage for stage in stages if stage.modifiers)


def to_data(recipe: Recipe) -> dict[str, Any]:
    """Plain data in the dialect, with only the settings that were given."""
    return {f"{stage.name}_stage": _stage_data(stage) for stage in recipe.stages}


def _stage_data(stage: Stage) -> dict[str, Any]:
    data: dict[str, Any] = {"run_type": stage.run_type} if stage.run_type or run_type_of(stage.name) else {}
    kinds = [type(modifier).__name__ for modifier in stage.modifiers]
    keys = group_keys(kinds, [modifier.family for modifier in stage.modifiers])
    for key, kind, modifier in zip(keys, kinds, stage.modifiers, strict=True):
        data.setdefault(key, {})[kind] = modifier.written()
    return data


def group_keys(kinds: Sequence[str], families: Sequence[str]) -> list[str]:
    """The group that each of a stage's steps is written in. Neighbours of one family share one, but no kind twice."""
    keys: list[str] = []
    members: list[str] = []
    for position, (kind, family) in enumerate(zip(kinds, families, strict=True)):
        if keys and family == families[position - 1] and kind not in members:
            keys.append(keys[-1])
        else:
            members, key = [], f"{family}_modifiers"
            keys.append(f"{family}_{position + 1}_modifiers" if key in keys else key)
        members.append(kind)
    return keys


def is_stage(key: str) -> bool:
    return key.endswith("_stage")


def is_group(key: str) -> bool:
    return key == "modifiers" or key.endswith("_modifiers")


def _is_step(key: str) -> bool:
    return key in _STEP_NAMES or key.endswith("Modifier")


def run_type_of(stage_name: str) -> Literal["train"] | None:
    words = re.findall("[a-z]+", re.sub("post.train", "posttrain", stage_name.lower()))
    return "train" if "train" in words or "training" in words else None


def _keys(data: Mapping[Any, Any]) -> list[str]:
    for key in data:
        if not isinstance(key, str) or not key.isprintable():
            raise RecipeError(f"The key {shown(key)} is not a name.", line_at(data, key))
    return list(data)


def _named_stage(data: Mapping[str, Any], key: str) -> Stage:
    if not is_stage(key):
        _misplaced(data, key, "stage")
    body = data[key]
    keys = _keys(body) if isinstance(body, Mapping) else []
    if keys in ([], ["run_type"]):
        raise RecipeError(f"The stage {key!r} is empty. Indent a '*_modifiers' group under it.", line_at(data, key))
    return _stage(key.removesuffix("_stage"), body, keys, loose=False)


def _stage(name: str, body: Mapping[str, Any], keys: list[str], loose: bool) -> Stage:
    """`loose` is for a recipe with no stages, where steps need no group either."""
    steps: list[tuple[Modifier, int | None]] = []
    for key in keys:
        if is_group(key):
            steps += _group(body, key)
        elif loose and _is_step(key):
            steps += _step(body, key)
        elif key != "run_type":
            _misplaced(body, key, "top" if loose else "group")
    run_type: Any = body.get("run_type", run_type_of(name))
    if isinstance(run_type, str):
        run_type = "oneshot" if run_type.lower() == "post_train" else run_type.lower()
    if run_type is not None and run_type not in ("oneshot", "train"):
        near = suggest(str(run_type), ["oneshot", "train"])
        message = f"run_type must be 'oneshot' or 'train', not {shown(run_type)}.{near}"
        raise RecipeError(message, line_at(body, "run_type"))
    return Stage(name, tuple(step for step, _ in steps), run_type, tuple(line for _, line in steps))


def _group(stage: Mapping[str, Any], key: str) -> _Steps:
    parts = stage[key] if isinstance(stage[key], list | tuple) else [stage[key]]
    if not parts or not all(isinstance(part, Mapping) and part for part in parts):
        message = f"The group {key!r} has no steps. Indent one under it, with a colon, such as 'GPTQModifier:'."
        raise RecipeError(message, line_at(stage, key))
    for part in parts:
        names = _keys(part)
        # A setting that slipped out of its step is the cause of whatever that step then lacks, so it is named first.
        for name in names:
            if not _is_step(name):
                _misplaced(part, name, "step")
        for name in names:
            yield from _step(part, name)


def _step(group: Mapping[str, Any], name: str) -> _Steps:
    line = line_at(group, name)
    if name not in _STEP_NAMES:
        raise RecipeError(_unknown_step(name), line)
    body = {} if group[name] is None else group[name]
    if not isinstance(body, Mapping):
        raise RecipeError(f"{name} takes settings written as 'key: value', not {shown(body)}.", line)
    for key in _keys(body):
        if _is_step(key) or is_group(key) or is_stage(key):
            _misplaced(body, key, "setting")
    if name == _GATHERER:
        return
    settings = dict(body)
    if isinstance(settings.get("quantize"), Mapping):
        # Old recipes could write the step that declares the scheme in place of `quantize: true`.
        yield from _group(body, "quantize")
        settings["quantize"] = True
    kind = _RENAMED.get(name, name)
    if kind == "SmoothQuantModifier" and settings.get("algorithm") == "log_equalization":
        kind = "LogarithmicEqualizationModifier"
    try:
        yield MODIFIERS[kind](**settings), line
    except SettingError as error:
        raise RecipeError(str(error), line_at(group, name, *error.path)) from None


def _unknown_step(name: str) -> str:
    available = f"The steps are {', '.join(MODIFIERS)}."
    if name in messages.STEPS:
        return f"{name} is not available in Workbench. {messages.STEPS[name]}"
    # The shared ending would make every step look near every other.
    stems = {step.removesuffix("Modifier"): step for step in (*MODIFIERS, *messages.STEPS)}
    near = get_close_matches(re.sub("_?mod[a-z]*$", "", name.lower()), [stem.lower() for stem in stems], 1, 0.7)
    meant = next((step for stem, step in stems.items() if [stem.lower()] == near), None)
    if meant in MODIFIERS:
        return f"{name!r} is not a step. Did you mean {meant!r}?"
    if meant:
        return f"{name!r} is not a step, and {meant} is not available in Workbench. {available}"
    return f"{name!r} is not available in Workbench. {available}"


def _misplaced(data: Mapping[str, Any], key: str, expected: str) -> NoReturn:
    """Refuse `key`, found where a stage, group, step or setting was `expected`, or at the top of a stageless recipe."""
    if is_stage(key):
        message = f"The stage {key!r} is indented too far: stages start at the left margin."
    elif is_group(key) or key == "run_type":
        message = f"{key!r} is at the wrong indentation: it belongs directly under a '*_stage'."
    elif key in _STEP_NAMES:
        message = f"{key} is at the wrong indentation: steps belong directly under a '*_modifiers' group."
    elif key in _SETTING_NAMES:
        message = f"{key!r} is a setting at the wrong indentation: it belongs under its step, such as 'GPTQModifier:'."
    elif expected == "step" or _is_step(key):
        message = _unknown_step(key)
    else:
        message = _unknown_section(key, data[key], expected)
    raise RecipeError(message, line_at(data, key))


def _unknown_section(key: str, body: Any, expected: str) -> str:
    inside = [name for name in body if isinstance(name, str)] if isinstance(body, Mapping) else []
    if not inside:
        return f"The key {key!r} is unknown.{suggest(key, ['run_type', *REMARKS, *MODIFIERS])} {_LAYOUT}"
    if expected == "top" and _SETTING_NAMES.intersection(inside):
        return _unknown_step(key)
    as_group = expected == "group" or any(map(_is_step, inside))
    kind, ending = ("group", "modifiers") if as_group else ("stage", "stage")
    start, _, last = key.rpartition("_")
    stem = start or "my" if suggest(last, [ending]) else key
    return f"{key!r} is not a {kind}, whose name ends in '_{ending}'. Did you mean '{stem}_{ending}'?"
