"""A recipe while it is being edited: its steps as written, valid or not, with their comments; and each step's form.

A step that is switched off is a comment in the YAML, so the text alone holds everything and any reader skips it.
"""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from workbench.errors import RecipeError
from workbench.recipe import catalogue, dialect, layout
from workbench.recipe.limits import exceeded_limit
from workbench.recipe.messages import alternatives
from workbench.recipe.modifiers import Modifier
from workbench.recipe.yaml_text import Comment, YamlMapping, comments, dump, dump_line, parse, readings

_SWITCHED_OFF = re.compile(r"# off: (\{.*\})")


@dataclass(frozen=True)
class Step:
    """A step as it is written. Neither its kind nor its settings are checked."""

    kind: str
    settings: Mapping[str, Any]
    enabled: bool = True
    stage: str = layout.DEFAULT_STAGE
    stage_settings: Mapping[str, Any] = field(default_factory=dict)
    comments: Mapping[str | None, list[str]] = field(default_factory=dict, compare=False, repr=False)
    """The comments at each setting, and under None those at the step itself."""
    lines: Mapping[str | None, int] = field(default_factory=dict, compare=False, repr=False)
    """Where the step and its settings begin in the text that it was read from, keyed in the same way."""

    @property
    def family(self) -> str:
        return catalogue.MODIFIERS[self.kind].family if self.kind in catalogue.MODIFIERS else "other"

    def in_stage_of(self, neighbour: "Step") -> "Step":
        return replace(self, stage=neighbour.stage, stage_settings=neighbour.stage_settings)

    def with_settings(self, **changes: Any) -> "Step":
        return replace(self, settings={**self.settings, **changes})

    def without(self, setting: str) -> "Step":
        return replace(self, settings={key: value for key, value in self.settings.items() if key != setting})


@dataclass(frozen=True)
class Draft:
    steps: tuple[Step, ...]
    ignored_sections: Mapping[str, Any] = field(default_factory=dict)
    """Top-level entries such as `metadata`, which are written back as they are."""
    header: tuple[str, ...] = ()
    """The comments above everything else."""

    @classmethod
    def read(cls, text: str) -> "Draft":
        """Raises RecipeError if the text is not laid out as stages, groups and steps. Settings are not checked."""
        *earlier, last = readings(text)
        for reading in earlier:
            with suppress(RecipeError):
                return _read(reading)
        return _read(last)

    def text(self) -> str:
        lines = list(self.header)
        if self.ignored_sections:
            lines.append(_indented(dict(self.ignored_sections), 0))
        for stage, steps in groupby(self.steps, lambda step: step.stage):
            lines += _stage_lines(stage, list(steps))
        return "\n".join(lines)

    def trains(self, stage: str | None = None) -> bool:
        """Return whether the recipe trains, or that stage of it."""
        return any(
            step.family == "training" or dialect.run_type(step.stage, step.stage_settings) == "train"
            for step in self.steps
            if step.enabled and stage in (None, step.stage, step.stage.removesuffix("_stage"))
        )

    def place_of(self, line: int | None) -> tuple[int, str | None] | None:
        """Return the position of the step that a line belongs to, and the setting if any."""
        above = [place for place in _places(self.steps) if line and place.line <= line]
        if not above:
            return None
        nearest = max(above, key=lambda place: place.line)
        return nearest.step, nearest.setting


class _Place(NamedTuple):
    """The line on which a step, or one of its settings, begins."""

    line: int
    step: int
    setting: str | None


def _places(steps: Iterable[Step]) -> list[_Place]:
    places = [_Place(line, index, key) for index, step in enumerate(steps) for key, line in step.lines.items()]
    return sorted(places, key=lambda place: place.line)


# Reading


def _read(text: str) -> Draft:
    data = parse(text)
    if data is None:
        data = YamlMapping()
    steps = []
    for written in layout.written_steps(data, strict=False):
        stage_settings = {key: value for key, value in written.stage_body.items() if key == "run_type"}
        steps.append(_step(written.group, written.kind, written.stage, stage_settings))

    stages_by_line = {data.lines[step.stage]: step for step in steps if step.stage in data}
    plain_comments = []
    for comment in comments(text):
        stage_line = max((line for line in stages_by_line if line < comment.line), default=0)
        if step := _switched_off_step(comment, neighbour=stages_by_line.get(stage_line, Step("", {}))):
            steps.append(step)
        else:
            plain_comments.append(comment)
    steps.sort(key=lambda step: step.lines[None])

    places = _places(steps)
    first_line = min([*data.lines.values(), *(place.line for place in places)], default=0)
    header, lines = [], text.split("\n")
    for comment in plain_comments:
        is_indented = lines[comment.line - 1 : comment.line] == [f"  {comment.text}"]
        if (comment.line < first_line and not is_indented) or not places:
            header.append(comment.text)
        else:
            _, index, setting = _place_of_comment(comment, places)
            attached = steps[index].comments
            attached = {**attached, setting: [*attached.get(setting, ()), comment.text]}
            steps[index] = replace(steps[index], comments=attached)
    ignored_sections = {key: value for key, value in data.items() if key in dialect.IGNORED_SECTIONS}
    return Draft(tuple(steps), ignored_sections, tuple(header))


def _place_of_comment(comment: Comment, places: list[_Place]) -> _Place:
    """A comment on a line of its own is about what follows it, and one at the end of a line about what precedes it."""
    following = [place for place in places if place.line >= comment.line]
    preceding = [place for place in reversed(places) if place.line <= comment.line]
    return (following + preceding if comment.has_own_line else preceding + following)[0]


def _step(group: Any, kind: str, stage: str, stage_settings: Mapping[str, Any]) -> Step:
    """Read the step `group[kind]`, giving old spellings their present names so that the form shows them."""
    written: Any = layout.settings_of(group, kind)
    old_spellings = dialect.old_spellings(catalogue.MODIFIERS[kind]) if kind in catalogue.MODIFIERS else {}
    renamed = {old: new for old, new in old_spellings.items() if new not in written}
    settings = {renamed.get(key, key): value for key, value in written.items()}
    lines: dict[str | None, int] = {None: group.lines[kind]}
    for key in written:
        # A setting that comes from an alias has the line of its anchor, which belongs to an earlier step.
        if written.lines[key] > group.lines[kind]:
            lines[renamed.get(key, key)] = written.lines[key]
    return Step(kind, settings, stage=stage, stage_settings=stage_settings, lines=lines)


def _switched_off_step(comment: Comment, neighbour: Step) -> Step | None:
    """Return the step that a comment holds, if any. It is in its neighbour's stage, unless it names its own."""
    match = _SWITCHED_OFF.fullmatch(comment.text)
    if not match:
        return None
    with suppress(RecipeError):
        data = parse(match[1])
        if not data or exceeded_limit(data) or not layout.is_stage(str(data.get("stage", neighbour.stage))):
            return None
        kind, *other_keys = data
        stage, stage_settings = neighbour.stage, neighbour.stage_settings
        if "stage" in other_keys:
            stage, stage_settings = data["stage"], {key: data[key] for key in other_keys if key != "stage"}
        return replace(_step(data, kind, stage, stage_settings), enabled=False, lines={None: comment.line})
    return None


# Writing


def _stage_lines(stage: str, steps: list[Step]) -> Iterator[str]:
    enabled = [step for step in steps if step.enabled]
    if not enabled:
        # A stage with no steps would be an error, so each comment carries the stage instead.
        for step in steps:
            yield from _switched_off_lines(step, {"stage": stage, **step.stage_settings}, indent="")
        return
    yield f"{dump_line(stage)}:"
    yield from (_indented({key: value}, 2) for key, value in steps[0].stage_settings.items())
    groups = iter(layout.group_keys([step.kind for step in enabled], [step.family for step in enabled]))
    open_group = None
    for step in steps:
        if not step.enabled:
            yield from _switched_off_lines(step, {}, indent="  ")
            continue
        if (group := next(groups)) != open_group:
            open_group = group
            yield f"  {group}:"
        yield from _step_lines(step)


def _step_lines(step: Step) -> Iterator[str]:
    for setting, texts in step.comments.items():
        if setting not in step.settings:
            yield from (f"    {text}" for text in texts)
    yield f"    {dump_line(step.kind)}:" + ("" if step.settings else " {}")
    for setting, value in step.settings.items():
        yield from (f"      {text}" for text in step.comments.get(setting, ()))
        yield _indented({setting: value}, 6)


def _switched_off_lines(step: Step, stage: dict[str, Any], indent: str) -> Iterator[str]:
    """Its comments are always indented, which tells them from the header where no stage comes between."""
    yield from (f"  {text}" for texts in step.comments.values() for text in texts)
    yield f"{indent}# off: {dump_line({step.kind: dict(step.settings), **stage})}"


def _indented(data: dict[str, Any], spaces: int) -> str:
    return textwrap.indent(dump(data).rstrip(), " " * spaces)


# Forms


@dataclass(frozen=True)
class FormField:
    """One setting in a step's form, and the conversion between its value and the text in its box."""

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
        """Return the value that was typed. What is not YAML stays text, for the recipe's own check to explain."""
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
    """Return a step's form. Settings with `examples` come first, and those with one possible value are left out."""
    fields = [_field(name, info) for name, info in modifier.model_fields.items()]
    fields.sort(key=lambda field: (not field.prominent, field.kind == "patterns", field.name == "ignore"))
    return tuple(field for field in fields if field.kind != "choice" or len(field.choices) > 1)


def purpose_of(modifier: type[Modifier]) -> str:
    """Return the first paragraph of a step's docstring."""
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
        if default is not None and type(None) in get_args(info.annotation):
            values.append(None)
        return FormField(name, "choice", choices=tuple(values), **shared)
    if all(get_origin(kind) is tuple and alternatives(get_args(kind)[0]) == [str] for kind in kinds):
        return FormField(name, "patterns", **shared)
    if all(map(_holds_settings, kinds)):
        return FormField(name, "nested", **shared)
    return FormField(name, "value", choices=tuple(info.examples or ()), **shared)


def _holds_settings(kind: Any) -> bool:
    return (inspect.isclass(kind) and issubclass(kind, BaseModel)) or any(map(_holds_settings, get_args(kind)))
