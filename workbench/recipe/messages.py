"""pydantic's validation errors, put in the words of a recipe: which setting is wrong, and what to write instead."""

import re
import reprlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from workbench.errors import suggest

SettingPath = tuple[str | int, ...]

_KINDS = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "tuple": "a list",
    "dict": "'key: value' entries",
    "model": "'key: value' settings",
}
"""What was expected, by the first word of pydantic's error type."""
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 100, 2


class KeyProblem(ValueError):
    """Raised by a validator that sees all of a model's settings, to name the one that is at fault."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class _Fault:
    """One of pydantic's errors, placed in the recipe. `owner` is the innermost model on `path`."""

    path: SettingPath
    owner: type[BaseModel]
    annotation: Any
    error: Any

    @property
    def expected(self) -> str | None:
        """The kind of value that was wanted, if the fault is only that another kind was given."""
        if self.error["type"] == "literal_error":
            return self.error["ctx"]["expected"]
        return _KINDS.get(self.error["type"].split("_")[0])


def shown(value: object) -> str:
    """Format a value for a message, cut short if it is long."""
    if value is None or isinstance(value, bool):
        return {None: "empty", True: "true", False: "false"}[value]
    for kind in (dict, list):
        if isinstance(value, kind):
            return _BRIEF.repr(kind(value))  # reprlib shortens only the exact types
    return _BRIEF.repr(value)


def alternatives(annotation: Any) -> list[Any]:
    """Return the types that an annotation allows, apart from None."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [] if annotation is NoneType else [annotation]


def explain(
    modifier: type[BaseModel], error: ValidationError, settings: Container[str], old_spellings: Mapping[str, str]
) -> tuple[SettingPath, str]:
    """Return the path to the setting at fault and a message about it, both in the spelling that `settings` uses."""
    faults = [_locate(modifier, detail) for detail in error.errors(include_url=False)]
    # A misspelt key also makes the right one missing, so unknown keys come first.
    first = next((fault for fault in faults if fault.error["type"] == "extra_forbidden"), faults[0])
    # A union reports once for each alternative. The one that got past the value's type is the one that was meant.
    related = [fault for fault in faults if fault.path[: len(first.path)] == first.path]
    fault = max(related, key=lambda fault: (len(fault.path), fault.expected is None))

    written_as: dict[Any, str] = {new: old for old, new in old_spellings.items() if old in settings}
    path = tuple(written_as.get(part, part) for part in fault.path[:1]) + fault.path[1:]
    if fault.error["type"] == "extra_forbidden":
        return path, _sentence(modifier, path[:-1], _unknown_key(modifier, fault, old_spellings))
    if fault.error["type"] == "missing" and isinstance(path[-1], str):
        return path, _sentence(modifier, path[:-1], f"{path[-1]!r} is missing")
    if cause := fault.error.get("ctx", {}).get("error"):
        key = (written_as.get(cause.key, cause.key),) if isinstance(cause, KeyProblem) else ()
        return path + key, _sentence(modifier, path, str(cause))
    wanted = [other.expected for other in related if fault.expected and other.path == fault.path and other.expected]
    return path, _sentence(modifier, path, _wrong_value(fault, wanted))


def _locate(modifier: type[BaseModel], error: Any) -> _Fault:
    """Follow pydantic's location through the annotations, dropping the labels that it adds for union members."""
    path: list[str | int] = []
    owner = modifier
    annotation: Any = modifier
    location = [part for part in error["loc"] if part != "[key]"]
    for index, part in enumerate(location):
        kinds: list[Any] = alternatives(annotation)
        if len(kinds) > 1:
            path += location[index + 1 :]
            break
        path.append(part)
        if _is_model(kinds[0]):
            owner = kinds[0]
            annotation = getattr(owner.model_fields.get(part), "annotation", object)
        elif arguments := get_args(kinds[0]):
            annotation = arguments[-1 if get_origin(kinds[0]) is dict else 0]
    return _Fault(tuple(path), owner, annotation, error)


def _is_model(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def _sentence(modifier: type[BaseModel], path: SettingPath, text: str) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    return ": ".join(filter(None, [modifier.__name__, place, text])) + ("" if text.endswith((".", "?")) else ".")


def _unknown_key(modifier: type[BaseModel], fault: _Fault, old_spellings: Iterable[str]) -> str:
    key = str(fault.path[-1])
    if homes := _homes(modifier, key, ""):
        here = ".".join(map(str, fault.path[:-1])).split(".")[-1]
        home = next((home for home in homes if home and home != here), None)
        parent = repr(home) if home else modifier.__name__
        return f"{key!r} does not belong here, but under {parent}; check its indentation"
    known = list(fault.owner.model_fields)
    near = suggest(key, [*known, *old_spellings] if fault.owner is modifier else known)
    return f"{key!r} is not one of its settings.{near or ' It has ' + ', '.join(known)}"


def _homes(annotation: Any, key: str, name: str) -> list[str]:
    """Return the settings under which `key` would be valid. An empty name stands for the modifier itself."""
    homes = []
    for kind in alternatives(annotation):
        if _is_model(kind):
            homes += [name] if key in kind.model_fields else []
            homes += [
                home for inner, field in kind.model_fields.items() for home in _homes(field.annotation, key, inner)
            ]
        elif get_origin(kind) in (dict, tuple):
            homes += [home for argument in get_args(kind) for home in _homes(argument, key, f"{name}.*")]
    return homes


def _wrong_value(fault: _Fault, wanted: list[str]) -> str:
    value, context = fault.error["input"], fault.error.get("ctx", {})
    wanted = wanted or [f"{words} {context[bound]:g}" for bound, words in _BOUNDS.items() if bound in context]
    if fault.error["type"] in ("missing", "too_long"):
        wanted = ["a pair, such as [128, 128]"]
    if not wanted:
        return f"{shown(value)} cannot stand here ({fault.error['msg'].lower()})"
    return f"must be {', or '.join(dict.fromkeys(wanted))}, not {shown(value)}.{_hint(fault, value)}"


def _hint(fault: _Fault, value: Any) -> str:
    kinds = alternatives(fault.annotation)
    if float in kinds and isinstance(value, str | int | float):
        if re.fullmatch(r"\d+,\d+", str(value)):
            return " Write decimals with a point."
        if percent := re.fullmatch(r"(\d\d(?:\.\d+)?) ?%?", str(value)):
            return f" For {float(percent[1]):g}%, write {float(percent[1]) / 100:g}."
        if re.fullmatch(r"\d+:\d+", str(value)):
            return " A pattern of zeros goes in 'mask_structure'."
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    return suggest(value, [choice for choice in choices if isinstance(choice, str)]) if isinstance(value, str) else ""
