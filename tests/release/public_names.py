"""What programs may rely on, a line for each name. Running this module rewrites the pinned list."""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import workbench as wb
from workbench import cli
from workbench.api.comparison import Comparison
from workbench.api.fit import Sensitivity
from workbench.budget.search import Curve, Fit
from workbench.data.options import DataOptions
from workbench.engine import events
from workbench.quality.figures import Quality
from workbench.recipe.sources import presets

PINNED = Path(__file__).with_suffix(".txt")
REFERENCE = Path(__file__).parents[2] / "docs/reference.md"
RETURNED = {
    Sensitivity: ["layers", "curve"],
    Curve: ["at"],
    Comparison: ["difference", "answers", "is_comparable"],
    Fit: ["recipe"],
}


def documented(name):
    """The members that the reference lists for a class."""
    return re.findall(r"`\.(\w+)", re.search(rf"^\| `wb\.{name}` \|.*", REFERENCE.read_text(), re.MULTILINE)[0])


def _signature(function):
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def _members(kind, names):
    for name in names:
        member = getattr(kind, name, None)
        yield f"{kind.__name__}.{name}{_signature(member) if inspect.isroutine(member) and callable(member) else ''}"


def public_names():
    for name in wb.__all__:
        member = getattr(wb, name)
        if name.endswith("Modifier"):
            yield f"{name}({', '.join(f'{key}={field.default!r}' for key, field in member.model_fields.items())})"
        elif name in ("Plan", "WorkbenchError", "WorkbenchWarning"):
            yield name
        else:
            yield name + _signature(member)
    for name in ("Recipe", "Plan", "Result"):
        yield from _members(getattr(wb, name), documented(name))
    yield from _members(wb.Workbench, [name for name in vars(wb.Workbench) if not name.startswith("_")])
    for kind, names in RETURNED.items():
        yield from _members(kind, names)
    for kind in (DataOptions, Quality, *filter(is_dataclass, vars(events).values())):
        yield f"{kind.__name__}: {' '.join(each.name for each in fields(kind))}"
    for name, parser in cli._parser()._subparsers._group_actions[0].choices.items():
        yield " ".join(["workbench", name, *(f"{flag}:{x.dest}" for x in parser._actions for flag in x.option_strings)])
    yield f"presets: {' '.join(presets())}"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_names()))
