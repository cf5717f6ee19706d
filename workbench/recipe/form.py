"""A step's settings as a form: what kind of control each needs, from the modifier's schema alone."""

import inspect
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from workbench.errors import RecipeError
from workbench.recipe.explain import alternatives
from workbench.recipe.modifiers import Modifier
from workbench.recipe.nodes import dump, dump_line, parse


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
