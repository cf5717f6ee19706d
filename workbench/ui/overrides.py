"""Exceptions for the layers that are selected on the layer map, written as ordinary recipe settings.

There are two kinds. Excluded layers are listed in a comment at the top of the recipe, and every step ignores them.
Layers with a scheme of their own have a step that targets them, and the other quantizing steps ignore them.

`reconciled` derives those entries of `ignore` after every change to the steps. Comments say which entries it has added,
so it never removes one that the user wrote, and the YAML alone still holds everything.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.errors import RecipeError, suggest
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, Step
from workbench.recipe.matching import check_pattern
from workbench.recipe.modifiers import QuantizationModifier, QuantizingModifier
from workbench.recipe.schemes import EVERY_MATRIX
from workbench.recipe.yaml_text import dump_line, parse
from workbench.ui.offers import runtime_of

_EXCLUDED = "# Excluded on the layer map: "
_EXCEPTION = "# An exception, made on the layer map."
_ADDED = "# The layer map has added to ignore: "
_CREATED = "# The layer map has written ignore for: "
_SWITCHED_OFF = "# Off while the layer map leaves it no layer."
_CACHE_ONLY = "# The KV cache of the step that the layer map has switched off."
_PLAIN_ROUNDING = QuantizationModifier.__name__


class Overrides:
    """Each method returns the recipe as it is after a change for those of the model's `layers` that match."""

    def __init__(self, draft: Draft, layers: Sequence[Any], pattern: str) -> None:
        self._draft, self._layers, self._pattern = draft, layers, pattern
        self._chosen = set(layers_named(layers, pattern))

    def exclude(self) -> Draft:
        """Every step leaves the layers alone."""
        return self._with([*self._without_chosen(excluded(self._draft)), self._pattern], self._steps_to_change())

    def give(self, scheme: str) -> Draft:
        """A step of their own rounds the layers to `scheme`. Whether they are pruned or smoothed does not change."""
        steps, kind = self._steps_to_change(), self._rounding_kind()
        alike = {index: step for index, step in enumerate(steps) if step.kind == kind and _is_in_use(step)}
        for index, step in alike.items():
            if is_exception(step) and step.settings.get("scheme") == scheme:
                steps[index] = step.with_settings(targets=[*_patterns(step, "targets"), self._pattern])
                break
        else:
            settings = next((step.settings for step in alike.values()), {})
            tuning = {key: value for key, value in settings.items() if key not in QuantizingModifier.model_fields}
            added = Step(kind, {"scheme": scheme, "targets": [self._pattern], **tuning}, comments={None: [_EXCEPTION]})
            # Beside the other quantizing steps, so that a training which follows them follows this one too.
            last = max((index for index, step in enumerate(steps) if _quantizes(step)), default=len(steps) - 1)
            steps.insert(last + 1, added.in_stage_of(steps[last]) if steps else added)
        return self._with(excluded(self._draft), steps)

    def reset(self) -> Draft:
        """Take back what the map has done for the layers. If that is nothing, they leave every step's own `ignore`."""
        patterns, steps = self._without_chosen(excluded(self._draft)), self._steps_without_chosen()
        if (patterns, tuple(steps)) == (excluded(self._draft), self._draft.steps):
            steps = [self._not_ignoring_chosen(step) for step in steps]
        return self._with(patterns, steps)

    def _with(self, exclusions: list[str], steps: list[Step]) -> Draft:
        header = [line for line in self._draft.header if not line.startswith(_EXCLUDED)]
        header += [_EXCLUDED + dump_line(exclusions)] * bool(exclusions)
        return reconciled(replace(self._draft, header=tuple(header), steps=tuple(steps)), self._layers)

    def _rounding_kind(self) -> str:
        """They are rounded by the recipe's own quantization method, if calibration text gives them inputs."""
        if all(layer.role in ("embedding", "tower") for layer in self._chosen):
            return _PLAIN_ROUNDING
        in_use = {step.kind for step in self._draft.steps if _is_in_use(step) and step.family == "quantization"}
        return next((kind for kind in MODIFIERS if kind in in_use and kind != _PLAIN_ROUNDING), _PLAIN_ROUNDING)

    def _steps_to_change(self) -> list[Step]:
        """A new wish for the chosen layers holds also in a step from whose `ignore` the user had deleted them."""
        steps = []
        for step in self._steps_without_chosen():
            deleted = [pattern for pattern in _added(step) if pattern not in _patterns(step, "ignore")]
            renewed = [pattern for pattern in deleted if self._chosen & set(_matching(self._layers, [pattern]))]
            kept = [pattern for pattern in _added(step) if pattern not in renewed]
            steps.append(_marked(step, kept, bool(_listed(_CREATED, _comments(step)))) if renewed else step)
        return steps

    def _steps_without_chosen(self) -> list[Step]:
        """Return the steps, with no exception among them that targets the chosen layers."""
        steps = []
        for step in self._draft.steps:
            if not is_exception(step):
                steps.append(step)
            elif targets := self._without_chosen(_patterns(step, "targets")):
                steps.append(step if targets == _patterns(step, "targets") else step.with_settings(targets=targets))
        return steps

    def _not_ignoring_chosen(self, step: Step) -> Step:
        if (ignore := self._without_chosen(_patterns(step, "ignore"))) == _patterns(step, "ignore"):
            return step
        # To a step that quantizes, an empty list says that the head is meant too.
        step = _marked(step, _added(step), is_created=False)
        return step.with_settings(ignore=ignore) if ignore or _quantizes(step) else step.without("ignore")

    def _without_chosen(self, patterns: list[str]) -> list[str]:
        """A pattern that matches other layers as well as chosen ones is replaced by the names of the others."""
        kept: list[str] = []
        for pattern in patterns:
            matched = _matching(self._layers, [pattern])
            others = [layer.name for layer in matched if layer not in self._chosen]
            kept += [pattern] if len(others) == len(matched) else others
        return kept


def reconciled(draft: Draft, layers: Sequence[Any]) -> Draft:
    """Return the recipe with each step ignoring what the exceptions ask of it. `layers` is empty without a model."""
    exclusions = excluded(draft)
    taken = [x for step in draft.steps if step.enabled and is_exception(step) for x in _patterns(step, "targets")]
    steps = []
    cache_steps = [step for step in draft.steps if _CACHE_ONLY in _comments(step)]
    for step in draft.steps:
        if _CACHE_ONLY in _comments(step):
            continue
        # A transform loses nothing, and a cut gives all blocks one shape. Neither spares a layer.
        if not is_exception(step) and step.family not in ("transform", "cutting"):
            step = _ignoring(step, [*exclusions, *taken * _quantizes(step)], layers)
        steps.append(step)
        if not step.enabled and _SWITCHED_OFF in _comments(step) and (cache := step.settings.get("kv_cache_scheme")):
            cache_step = Step(_PLAIN_ROUNDING, {"kv_cache_scheme": cache}, comments={None: [_CACHE_ONLY]})
            steps.append(cache_steps.pop(0) if cache_steps else cache_step.in_stage_of(step))
    return replace(draft, steps=tuple(steps))


def excluded(draft: Draft) -> list[str]:
    """Return the patterns of the layers that were excluded on the map."""
    return _listed(_EXCLUDED, draft.header)


def is_exception(step: Step) -> bool:
    """A marked step whose targets were taken out by hand is for every layer, and no exception any more."""
    return _EXCEPTION in _comments(step) and bool(_patterns(step, "targets"))


def layers_named(layers: Sequence[Any], pattern: str) -> list[Any]:
    """Return them in the model's order. Raises RecipeError if the pattern names none."""
    try:
        check_pattern(pattern)
    except ValueError as error:
        raise RecipeError(f"{error}.") from None
    if matched := [layer for layer in layers if layer.address.match(pattern)]:
        return matched
    raise RecipeError(f"{pattern!r} names no layer.{suggest(pattern, (layer.name for layer in layers))}")


def _ignoring(step: Step, wanted: list[str], layers: Sequence[Any]) -> Step:
    """An entry that the user has deleted from `ignore` is not put back, since its comment still lists it."""
    before = _added(step)
    if not before and not wanted:
        return step
    added = [pattern for pattern in before if pattern in wanted]
    ignore = [pattern for pattern in _patterns(step, "ignore") if pattern in added or pattern not in before]
    is_created = bool(_listed(_CREATED, _comments(step))) or (not before and step.settings.get("ignore") is None)
    heads = [layer.name for layer in layers if layer.role == "head"] if layers else ["lm_head"]
    # A step that says nothing of layers leaves the head alone, but only until it has an `ignore`.
    if _quantizes(step) and not _names_layers(step) and not runtime_of(step):
        ignore += heads

    reached, has_grown = _reached(step, ignore, layers), False
    for pattern in dict.fromkeys(wanted):
        matched = set(_matching(layers, [pattern]))
        if pattern not in (*added, *ignore) and (not layers or matched & reached):
            added, ignore, reached, has_grown = [*added, pattern], [*ignore, pattern], reached - matched, True
    if added == before:
        return step

    is_off = _SWITCHED_OFF in _comments(step)
    if layers and reached and is_off:
        step, is_off = replace(step, enabled=True), False
    elif layers and not reached and has_grown and step.enabled:
        step, is_off = replace(step, enabled=False), True
    step = _marked(step, added, is_created, is_off)
    if is_created and not added and set(ignore) <= set(heads):
        return step.without("ignore")
    return step.with_settings(ignore=ignore)


def _reached(step: Step, ignore: list[str], layers: Sequence[Any]) -> set[Any]:
    """Return the layers that the step may change. One that neither quantizes nor has targets may change any."""
    targets, scheme, groups = (
        _patterns(step, "targets"),
        step.settings.get("scheme"),
        step.settings.get("config_groups"),
    )
    usual = targets or (list(EVERY_MATRIX) if runtime_of(step) else ["Linear"])
    if isinstance(groups, dict):
        lists = [group.get("targets", usual) if isinstance(group, dict) else group for group in groups.values()]
        targets = [pattern for each in lists for pattern in _as_list(each)]
    elif isinstance(scheme, dict):
        targets = [pattern for each in scheme.values() for pattern in _as_list(each)]
    elif scheme:
        targets = usual
    return set(_matching(layers, targets) if targets else layers) - set(_matching(layers, ignore))


def _matching(layers: Sequence[Any], patterns: list[str]) -> list[Any]:
    """A pattern that is not valid matches nothing here. The plan reports it."""
    valid = []
    for pattern in patterns:
        with suppress(ValueError):
            check_pattern(pattern)
            valid.append(pattern)
    return [layer for layer in layers if layer.address.best_match(valid)]


def _added(step: Step) -> list[str]:
    return _listed(_ADDED, _comments(step)) + _listed(_CREATED, _comments(step))


def _marked(step: Step, added: list[str], is_created: bool, is_off: bool | None = None) -> Step:
    ours = (_ADDED, _CREATED) if is_off is None else (_ADDED, _CREATED, _SWITCHED_OFF)
    comments = {key: [x for x in texts if not x.startswith(ours)] for key, texts in step.comments.items()}
    marks = [(_CREATED if is_created else _ADDED) + dump_line(added)] * bool(added) + [_SWITCHED_OFF] * bool(is_off)
    return replace(step, comments=comments | {None: [*comments.get(None, ()), *marks]})


def _listed(prefix: str, comments: Sequence[str]) -> list[str]:
    for comment in comments:
        with suppress(RecipeError):
            if comment.startswith(prefix) and isinstance(patterns := parse(comment.removeprefix(prefix)), list):
                return [pattern for pattern in patterns if isinstance(pattern, str)]
    return []


def _comments(step: Step) -> list[str]:
    return [text for texts in step.comments.values() for text in texts]


def _patterns(step: Step, setting: str) -> list[str]:
    return _as_list(step.settings.get(setting) or [])


def _as_list(value: Any) -> list[str]:
    return [str(pattern) for pattern in (value if isinstance(value, list | tuple) else [value])]


def _is_in_use(step: Step) -> bool:
    return step.enabled or _SWITCHED_OFF in _comments(step)


def _quantizes(step: Step) -> bool:
    """A step of another family does too, when it has a scheme of its own."""
    return step.family == "quantization" or any(step.settings.get(key) for key in ("scheme", "config_groups"))


def _names_layers(step: Step) -> bool:
    """Return whether the step or one of its schemes says which layers it is for."""
    if _patterns(step, "targets") or step.settings.get("ignore") is not None:
        return True
    groups = step.settings.get("config_groups")
    if isinstance(groups, dict) and any("targets" in (group or {}) for group in groups.values()):
        return True
    return isinstance(step.settings.get("scheme"), dict)
