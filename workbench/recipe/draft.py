"""A recipe while it is being edited: its steps as written, valid or not, and the form for each step's settings."""

import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from workbench.errors import RecipeError
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.dialect import REMARKS, group_keys, is_group, is_stage, run_type_of
from workbench.recipe.limits import excess
from workbench.recipe.messages import alternatives
from workbench.recipe.modifiers import Modifier
from workbench.recipe.yaml_text import Keyed, comments, dump, dump_line, parse, readings

# A recipe while it is being edited: its steps as written, valid or not, with their comments.
#
# A step that is switched off is a comment in the YAML, so the text alone holds everything and any reader skips it.


_OFF = re.compile(r"# off: (\{.*\})")
_DEFAULT_STAGE = "default_stage"


@dataclass(frozen=True)
class Step:
    kind: str
    settings: Mapping[str, Any]
    enabled: bool = True
    stage: str = _DEFAULT_STAGE
    stage_settings: Mapping[str, Any] = field(default_factory=dict)
    comments: Mapping[str | None, list[str]] = field(default_factory=dict, compare=False, repr=False)
    """By the setting that they stand at; under None, those at the step itself."""
    lines: Mapping[str | None, int] = field(default_factory=dict, compare=False, repr=False)
    """Where the step and its settings begin in the text that it was read from, keyed in the same way."""

    def with_settings(self, **changes: Any) -> "Step":
        return replace(self, settings={**self.settings, **changes})

    def without(self, setting: str) -> "Step":
        return replace(self, settings={key: value for key, value in self.settings.items() if key != setting})


@dataclass(frozen=True)
class Draft:
    steps: tuple[Step, ...]
    remarks: Mapping[str, Any] = field(default_factory=dict)
    header: tuple[str, ...] = ()
    """The comments above everything else."""

    @classmethod
    def read(cls, text: str) -> "Draft":
        """Raises RecipeError if the text is not laid out as stages, groups and steps. Settings are not checked."""
        *earlier, last = readings(text)
        for reading in earlier:
            try:
                return _read(reading)
            except RecipeError:
                continue
        return _read(last)

    def text(self) -> str:
        lines = [*self.header, *([dump(dict(self.remarks)).rstrip()] if self.remarks else [])]
        for stage, steps in groupby(self.steps, lambda step: step.stage):
            lines += _stage_lines(stage, list(steps))
        return "\n".join(lines)

    def trains(self, stage: str | None = None) -> bool:
        """Whether the recipe does, or that stage of it."""
        return any(
            getattr(MODIFIERS.get(step.kind), "family", None) == "training"
            or str(step.stage_settings.get("run_type", run_type_of(step.stage))).lower() == "train"
            for step in self.steps
            if step.enabled and stage in (None, step.stage, step.stage.removesuffix("_stage"))
        )

    def place_of(self, line: int | None) -> tuple[int, str | None] | None:
        """The step, and the setting if any, that a line belongs to."""
        above = [(at, number, key) for at, number, key in _places(self.steps) if line and at <= line]
        return max(above, key=lambda place: place[0])[1:] if above else None


def _places(steps: list[Step] | tuple[Step, ...]) -> list[tuple[int, int, str | None]]:
    return [(at, number, key) for number, step in enumerate(steps) for key, at in step.lines.items()]


def _read(text: str) -> Draft:
    data = parse(text)
    if problem := excess(data):
        raise RecipeError(problem)
    data = _mapping(data, "The recipe")
    keys = [key for key in data if key not in REMARKS]
    if any(map(is_stage, keys)):
        steps = [step for key in keys for step in _stage(key, _mapping(data[key], key), None)]
    else:
        steps = list(_stage(_DEFAULT_STAGE, data, keys))
    stage_at = {data.lines[step.stage]: step for step in steps if step.stage in data}
    remarks = []
    for line, comment, alone in comments(text):
        above = [stage_at[at] for at in sorted(stage_at) if at < line]
        if off := _switched_off(comment, line, above[-1] if above else Step("", {})):
            steps.append(off)
        else:
            remarks.append((line, comment, alone))
    steps.sort(key=lambda step: step.lines[None])
    places = sorted(_places(steps), key=lambda place: place[0])
    first = min([*data.lines.values(), *(place[0] for place in places)], default=len(text) + 1)
    header = []
    for line, comment, alone in remarks:
        if line < first or not places:
            header.append(comment)
            continue
        below, upwards = [place for place in places if place[0] >= line], [p for p in places[::-1] if p[0] <= line]
        _, number, key = (below + upwards if alone else upwards + below)[0]
        notes = steps[number].comments
        steps[number] = replace(steps[number], comments={**notes, key: [*notes.get(key, ()), comment]})
    return Draft(tuple(steps), {key: data[key] for key in data if key in REMARKS}, tuple(header))


def _mapping(value: Any, name: str) -> Keyed:
    if value is not None and not isinstance(value, Keyed):
        raise RecipeError(f"{name} is not written as 'key: value' lines.")
    return Keyed() if value is None else value


def _stage(name: str, body: Keyed, loose_keys: list[str] | None) -> Iterator[Step]:
    if not is_stage(name) or (loose_keys is None and not set(body) - {"run_type"}):
        raise RecipeError(f"{name!r} is not a stage with steps.")
    settings = {"run_type": body["run_type"]} if "run_type" in body else {}
    for key in body if loose_keys is None else loose_keys:
        if is_group(key):
            for group in body[key] if isinstance(body[key], list) else [body[key]]:
                yield from (_step(group, kind, name, settings) for kind in _mapping(group, key))
        elif key != "run_type" and loose_keys is None:
            raise RecipeError(f"{key!r} is not a group of steps.")
        elif key != "run_type":
            yield _step(body, key, name, settings)


def _step(group: Keyed, kind: str, stage: str, stage_settings: Mapping[str, Any]) -> Step:
    body = _mapping(group[kind], kind)
    old = MODIFIERS[kind].old_spellings if kind in MODIFIERS else {}
    names = {key: old[key] if key in old and old[key] not in body else key for key in body}
    names = {key: name if name == key or name in MODIFIERS[kind].model_fields else key for key, name in names.items()}
    # A setting that comes from an alias has the line of its anchor, which belongs to another step.
    lines: dict[str | None, int] = {
        name: body.lines[key] for key, name in names.items() if body.lines[key] > group.lines[kind]
    }
    settings = {name: body[key] for key, name in names.items()}
    return Step(kind, settings, True, stage, stage_settings, lines={None: group.lines[kind], **lines})


def _switched_off(comment: str, line: int, neighbour: Step) -> Step | None:
    """None for any other comment."""
    try:
        data = parse(match[1]) if (match := _OFF.fullmatch(comment)) else None
        if not isinstance(data, Keyed) or not data or excess(data) or not is_stage(str(data.get("stage", "_stage"))):
            return None
        kind, *rest = data
        in_own_stage = (data["stage"], {key: data[key] for key in rest if key != "stage"}) if "stage" in rest else None
        step = _step(data, kind, *(in_own_stage or (neighbour.stage, neighbour.stage_settings)))
    except RecipeError:
        return None
    return replace(step, enabled=False, lines={None: line})


def _stage_lines(stage: str, steps: list[Step]) -> Iterator[str]:
    enabled = [step for step in steps if step.enabled]
    families = [MODIFIERS[step.kind].family if step.kind in MODIFIERS else "other" for step in enabled]
    keys, group = iter(group_keys([step.kind for step in enabled], families)), None
    if enabled:
        yield _key_line(stage)
        yield from (_indented({key: value}, 2) for key, value in steps[0].stage_settings.items())
    for step in steps:
        if not step.enabled:
            notes = [comment for found in step.comments.values() for comment in found]
            where = {} if enabled else {"stage": stage, **step.stage_settings}
            off = f"# off: {dump_line({step.kind: dict(step.settings), **where})}"
            yield from ("  " * bool(enabled) + line for line in (*notes, off))
            continue
        if (key := next(keys)) != group:
            yield f"  {(group := key)}:"
        for setting, notes in step.comments.items():
            yield from (f"    {comment}" for comment in notes if setting not in step.settings)
        yield f"    {_key_line(step.kind)}" + " {}" * (not step.settings)
        for setting, value in step.settings.items():
            yield from (f"      {comment}" for comment in step.comments.get(setting, ()))
            yield _indented({setting: value}, 6)


def _key_line(key: str) -> str:
    return f"{dump_line(key)}:"


def _indented(data: dict[str, Any], spaces: int) -> str:
    return textwrap.indent(dump(data).rstrip(), " " * spaces)


@dataclass(frozen=True)
class FormField:
    name: str
    kind: Literal["choice", "value", "patterns", "nested"] = "value"
    help: str = ""
    default: Any = None
    choices: tuple[Any, ...] = ()
    """For a choice, every value that is allowed; otherwise examples."""
    prominent: bool = False

    def to_text(self, value: Any) -> str:
        if self.kind == "nested" and isinstance(value, dict | list):
            return dump(value).rstrip()
        names = [value] if isinstance(value, str) else value
        if self.kind == "patterns" and names and isinstance(names, list) and all(isinstance(x, str) for x in names):
            joined = ", ".join(names)
            return joined if self.from_text(joined) == names else dump_line(names)
        return value if isinstance(value, str) and self.from_text(value) == value else dump_line(value)

    def from_text(self, text: str) -> Any:
        """What is not YAML stays text, so that it is kept and the recipe's own check says what is wrong."""
        text = text.strip()
        if self.kind == "patterns" and not text.startswith("[") and text != "null":
            # A comma inside brackets is part of a regular expression.
            names = (name.strip().strip("'\"") for name in re.split(r",(?![^(\[{]*[)\]}])", text))
            return [name for name in names if name]
        try:
            return parse(text)
        except RecipeError:
            return text


@cache
def fields_of(modifier: type[Modifier]) -> tuple[FormField, ...]:
    """Those that have `examples` are prominent, and come first. A setting with one possible value is left out."""
    found = [_field(name, info) for name, info in modifier.model_fields.items()]
    order = sorted(found, key=lambda field: (not field.prominent, field.kind == "patterns", field.name == "ignore"))
    return tuple(field for field in order if field.kind != "choice" or len(field.choices) > 1)


def purpose_of(modifier: type[Modifier]) -> str:
    return " ".join(inspect.cleandoc(modifier.__doc__ or "").partition("\n\n")[0].split())


def _field(name: str, info: FieldInfo) -> FormField:
    kinds = alternatives(info.annotation)
    default = None if info.is_required() else info.get_default(call_default_factory=True)
    default = list(default) if isinstance(default, tuple) else default
    shared: dict[str, Any] = {
        "help": " ".join((info.description or "").split()),
        "default": default,
        "prominent": bool(info.examples),
    }
    if all(kind is bool or get_origin(kind) is Literal for kind in kinds):
        values = [value for kind in kinds for value in ((True, False) if kind is bool else get_args(kind))]
        may_be_off = default is not None and type(None) in get_args(info.annotation)
        return FormField(name, "choice", choices=(*values, *[None] * may_be_off), **shared)
    if all(get_origin(kind) is tuple and alternatives(get_args(kind)[0]) == [str] for kind in kinds):
        return FormField(name, "patterns", **shared)
    if all(map(_holds_settings, kinds)):
        return FormField(name, "nested", **shared)
    return FormField(name, "value", choices=tuple(info.examples or ()), **shared)


def _holds_settings(kind: Any) -> bool:
    return (inspect.isclass(kind) and issubclass(kind, BaseModel)) or any(map(_holds_settings, get_args(kind)))
