"""Exceptions for some layers, written as ordinary recipe settings.

Excluding layers adds them to `ignore`. Giving them a scheme does that in the steps that quantize, and adds a step that
targets them. A comment tells that step from those that the user wrote.
"""

from dataclasses import replace
from typing import Any

from workbench.errors import RecipeError, suggest
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Step
from workbench.recipe.patterns import check_pattern
from workbench.recipe.quantization import QuantizingModifier
from workbench.recipe.rotation import SpinQuantModifier
from workbench.ui.editor import beside

_MARK = "# An exception, made on the layer map."


class Overrides:
    """Each method returns the steps as they are after the change. `layers` are those of the model."""

    def __init__(self, steps: list[Step], layers: list[Any], pattern: str) -> None:
        self._steps, self._layers, self._pattern = steps, layers, pattern
        self._chosen = layers_named(layers, pattern)
        self._heads = [layer.name for layer in layers if layer.role == "head" and layer not in self._chosen]

    def reset(self) -> list[Step]:
        """The layers are no exception any more, and get whatever the steps give their like."""
        steps = []
        for step in self._steps:
            if is_override := _is_override(step):
                step = step.with_settings(targets=self._without_chosen(_patterns(step, "targets")))
            if _patterns(step, "ignore"):
                kept = self._without_chosen(_patterns(step, "ignore"))
                # To a step that quantizes, an empty list says that the head is meant too.
                step = step.with_settings(ignore=kept) if kept or _quantizes(step) else step.without("ignore")
            if not is_override or step.settings["targets"]:
                steps.append(step)
        return steps

    def exclude(self) -> list[Step]:
        return [self._ignoring(step) for step in self.reset()]

    def give(self, scheme: str, solver: str) -> list[Step]:
        """`solver` is the kind of step that rounds them."""
        steps = [self._ignoring(step) if _quantizes(step) else step for step in self.reset()]
        for index, step in enumerate(steps):
            is_alike = (step.kind, step.enabled, step.settings.get("scheme")) == (solver, True, scheme)
            if is_alike and _is_override(step):
                steps[index] = step.with_settings(targets=[*_patterns(step, "targets"), self._pattern])
                return steps
        model = next((step for step in steps if step.kind == solver and step.enabled), Step(solver, {}))
        tuning = {key: value for key, value in model.settings.items() if key not in QuantizingModifier.model_fields}
        added = Step(solver, {"scheme": scheme, "targets": [self._pattern], **tuning}, comments={None: [_MARK]})
        return [*steps, beside(added, steps[-1]) if steps else added]

    def _ignoring(self, step: Step) -> Step:
        """A step that would be left with no layer is switched off. A rotation loses nothing, and spares no layer."""
        if step.kind == SpinQuantModifier.__name__:
            return step
        ignore, targets = _patterns(step, "ignore"), _patterns(step, "targets")
        if targets and "config_groups" not in step.settings and not isinstance(step.settings.get("scheme"), dict):
            reached = {x for x in self._layers if x.address.best_match(targets) and not x.address.best_match(ignore)}
            if reached.isdisjoint(self._chosen):
                return step
            if reached <= self._chosen:
                return replace(step, enabled=False)
        # A step that says nothing of layers leaves the head alone, but only until it has an `ignore`.
        said_nothing = _quantizes(step) and not targets and step.settings.get("ignore") is None
        spares_head = said_nothing and not _own_targets(step)
        return step.with_settings(ignore=[*ignore, *self._heads * spares_head, self._pattern])

    def _without_chosen(self, patterns: list[str]) -> list[str]:
        """A pattern that names other layers too is replaced by their names."""
        kept: list[str] = []
        for pattern in patterns:
            named = [layer for layer in self._layers if layer.address.match(pattern)]
            others = [layer.name for layer in named if layer not in self._chosen]
            kept += [pattern] if len(others) == len(named) else others
        return kept


def layers_named(layers: list[Any], pattern: str) -> set[Any]:
    """Raises RecipeError if there is none."""
    try:
        check_pattern(pattern)
    except ValueError as error:
        raise RecipeError(f"{error}.") from None
    if named := {layer for layer in layers if layer.address.match(pattern)}:
        return named
    raise RecipeError(f"{pattern!r} names no layer.{suggest(pattern, (layer.name for layer in layers))}")


def _patterns(step: Step, setting: str) -> list[str]:
    value = step.settings.get(setting) or []
    return [str(pattern) for pattern in (value if isinstance(value, list | tuple) else [value])]


def _is_override(step: Step) -> bool:
    """One whose targets were taken out by hand is for every layer, and no exception any more."""
    is_marked = _MARK in step.comments.get(None, ())
    return is_marked and bool(_patterns(step, "targets"))


def _quantizes(step: Step) -> bool:
    """AWQ does only when it has a scheme of its own."""
    modifier = MODIFIERS.get(step.kind)
    has_scheme = any(step.settings.get(key) for key in ("scheme", "config_groups"))
    return has_scheme or (modifier is not None and modifier.family == "quantization")


def _own_targets(step: Step) -> bool:
    """Whether its schemes say which layers they are for."""
    groups = step.settings.get("config_groups")
    groups = groups.values() if isinstance(groups, dict) else ()
    return isinstance(step.settings.get("scheme"), dict) or any("targets" in (group or {}) for group in groups)
