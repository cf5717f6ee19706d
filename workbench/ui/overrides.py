"""Exceptions for the layers that are selected on the layer map, written as ordinary recipe settings.

Excluding layers adds them to `ignore`. Giving them a scheme does that in the steps that quantize, and adds a step that
targets them. A comment tells that step from those that the user wrote.
"""

from dataclasses import replace
from typing import Any

from workbench.errors import RecipeError, WorkbenchError, suggest
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Step
from workbench.recipe.matching import check_pattern
from workbench.recipe.modifiers import QuantizationModifier, QuantizingModifier
from workbench.ui.editor import RecipeEditor, family_of, in_stage_of
from workbench.ui.state import State

_MARK = "# An exception, made on the layer map."
_PLAIN_ROUNDING = QuantizationModifier.__name__


class LayerSelection:
    """The layers that `State.selected` names, and the changes to the recipe that can be made for them."""

    def __init__(self, state: State, editor: RecipeEditor) -> None:
        self._state = state
        self._editor = editor

    def layers(self) -> list[Any]:
        """Return them in the model's order. Raises RecipeError if the selection names none."""
        info, pattern = self._state.info, self._state.selected.strip()
        return _layers_named(info.layers, pattern) if info and pattern else []

    def exclude(self) -> None:
        self._editor.put(self._overrides().exclude())

    def reset(self) -> None:
        self._editor.put(self._overrides().reset())

    def give(self, scheme: str) -> None:
        self._editor.put(self._overrides().give(scheme, self._rounding_kind()))

    def _rounding_kind(self) -> str:
        """They are rounded by the recipe's own quantization method, if calibration text gives them inputs."""
        if all(layer.role in ("embedding", "tower") for layer in self.layers()):
            return _PLAIN_ROUNDING
        in_use = {step.kind for step in self._editor if step.enabled and family_of(step) == "quantization"}
        return next((kind for kind in MODIFIERS if kind in in_use and kind != _PLAIN_ROUNDING), _PLAIN_ROUNDING)

    def _overrides(self) -> "Overrides":
        if not self.layers():
            raise WorkbenchError("No layer is selected. Name a model, then a layer, a block or a pattern.")
        return Overrides(list(self._editor), self._state.info.layers, self._state.selected.strip())


class Overrides:
    """Each method returns the steps as they are after a change for those of the model's `layers` that match."""

    def __init__(self, steps: list[Step], layers: list[Any], pattern: str) -> None:
        self._steps = steps
        self._layers = layers
        self._pattern = pattern
        self._chosen = set(_layers_named(layers, pattern))

    def reset(self) -> list[Step]:
        """The layers are no exception any more, and get whatever the steps give to others of their kind."""
        steps = []
        for step in self._steps:
            if _is_override(step):
                targets = self._without_chosen(_patterns(step, "targets"))
                if not targets:
                    continue
                step = step.with_settings(targets=targets)
            if _patterns(step, "ignore"):
                ignore = self._without_chosen(_patterns(step, "ignore"))
                # To a step that quantizes, an empty list says that the head is meant too.
                step = step.with_settings(ignore=ignore) if ignore or _quantizes(step) else step.without("ignore")
            steps.append(step)
        return steps

    def exclude(self) -> list[Step]:
        """Every step leaves the layers alone."""
        return [self._ignoring(step) for step in self.reset()]

    def give(self, scheme: str, kind: str) -> list[Step]:
        """A step of that `kind` rounds the layers to `scheme`, with the settings that its like has in the recipe."""
        steps = [self._ignoring(step) if _quantizes(step) else step for step in self.reset()]
        alike = {index: step for index, step in enumerate(steps) if step.kind == kind and step.enabled}
        for index, step in alike.items():
            if _is_override(step) and step.settings.get("scheme") == scheme:
                steps[index] = step.with_settings(targets=[*_patterns(step, "targets"), self._pattern])
                return steps
        settings = next((step.settings for step in alike.values()), {})
        tuning = {key: value for key, value in settings.items() if key not in QuantizingModifier.model_fields}
        added = Step(kind, {"scheme": scheme, "targets": [self._pattern], **tuning}, comments={None: [_MARK]})
        return [*steps, in_stage_of(steps[-1], added) if steps else added]

    def _ignoring(self, step: Step) -> Step:
        """Return the step without the chosen layers. If that leaves it no layer, it is switched off."""
        if family_of(step) == "transform":  # It loses nothing, and can spare no layer.
            return step
        ignore, targets = _patterns(step, "ignore"), _patterns(step, "targets")
        if targets and "config_groups" not in step.settings and not isinstance(step.settings.get("scheme"), dict):
            targeted = (layer for layer in self._layers if layer.address.best_match(targets))
            reached = {layer for layer in targeted if not layer.address.best_match(ignore)}
            if reached.isdisjoint(self._chosen):
                return step
            if reached <= self._chosen:
                return replace(step, enabled=False)
        # A step that says nothing of layers leaves the head alone, but only until it has an `ignore`.
        if _quantizes(step) and not _names_layers(step):
            ignore += [layer.name for layer in self._layers if layer.role == "head" and layer not in self._chosen]
        return step.with_settings(ignore=[*ignore, self._pattern])

    def _without_chosen(self, patterns: list[str]) -> list[str]:
        """A pattern that matches other layers as well as chosen ones is replaced by the names of the others."""
        kept: list[str] = []
        for pattern in patterns:
            matched = [layer for layer in self._layers if layer.address.match(pattern)]
            others = [layer.name for layer in matched if layer not in self._chosen]
            kept += [pattern] if len(others) == len(matched) else others
        return kept


def _layers_named(layers: list[Any], pattern: str) -> list[Any]:
    try:
        check_pattern(pattern)
    except ValueError as error:
        raise RecipeError(f"{error}.") from None
    if matched := [layer for layer in layers if layer.address.match(pattern)]:
        return matched
    raise RecipeError(f"{pattern!r} names no layer.{suggest(pattern, (layer.name for layer in layers))}")


def _patterns(step: Step, setting: str) -> list[str]:
    value = step.settings.get(setting) or []
    return [str(pattern) for pattern in (value if isinstance(value, list | tuple) else [value])]


def _is_override(step: Step) -> bool:
    """A marked step whose targets were taken out by hand is for every layer, and no exception any more."""
    return _MARK in step.comments.get(None, ()) and bool(_patterns(step, "targets"))


def _quantizes(step: Step) -> bool:
    """A step of another family does too, when it has a scheme of its own."""
    return family_of(step) == "quantization" or any(step.settings.get(key) for key in ("scheme", "config_groups"))


def _names_layers(step: Step) -> bool:
    """Return whether the step or one of its schemes says which layers it is for."""
    if _patterns(step, "targets") or step.settings.get("ignore") is not None:
        return True
    groups = step.settings.get("config_groups")
    if isinstance(groups, dict) and any("targets" in (group or {}) for group in groups.values()):
        return True
    return isinstance(step.settings.get("scheme"), dict)
