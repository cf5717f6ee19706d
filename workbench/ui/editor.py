"""Changes to the recipe. Each rewrites the state's YAML, which is the only copy of the recipe."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.errors import RecipeError, WorkbenchError, suggest
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, Step
from workbench.recipe.matching import check_pattern
from workbench.recipe.modifiers import (
    AutoRoundModifier,
    GPTQModifier,
    QuantizationModifier,
    QuantizingModifier,
    SpinQuantModifier,
)
from workbench.recipe.recipe import write_file
from workbench.recipe.sources import Preset, preset_named, presets, read_file
from workbench.ui.libraries import libraries
from workbench.ui.state import State


def body(preset: Preset) -> str:
    """A preset's YAML without its opening comments, which the picker shows as advice."""
    lines = preset.text.splitlines()
    start = next(number for number, line in enumerate(lines) if line.strip() and not line.startswith("#"))
    return "\n".join(lines[start:])


def preset_of(text: str) -> Preset | None:
    """The preset that `text` is an unedited copy of."""
    return next((preset for preset in presets().values() if body(preset) == text.strip()), None)


def text_of(source: Any) -> str:
    """YAML for anything that `Recipe.load` takes. Text and files stay as written, and the plan finds their mistakes."""
    if isinstance(source, str) and (preset := preset_named(source)):
        return body(preset)
    if isinstance(source, str) and "\n" in source.strip():
        return source
    if isinstance(source, str | os.PathLike) and os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111
        return read_file(os.fspath(source))[1].replace("\r\n", "\n").replace("\r", "\n").strip("\n")
    with libraries():  # Checking a scheme imports them.
        return wb.Recipe.load(source).to_yaml().rstrip()


_FAMILY_ORDER = ("transform", "smoothing", "pruning", "training", "quantization")
_TRAINING = _FAMILY_ORDER.index("training")


class RecipeEditor:
    """The steps as the widget lists them, from 0, with those that are switched off."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._earlier: list[str] = []

    @property
    def draft(self) -> Draft:
        """Raises RecipeError while the YAML is not laid out as steps."""
        return _read(self._state.recipe_text)

    def place_of(self, line: int | None) -> tuple[int, str | None] | None:
        """The step and the setting that a line of the YAML belongs to, if any."""
        try:
            return self.draft.place_of(line)
        except RecipeError:
            return None

    def __len__(self) -> int:
        return len(self.draft.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.draft.steps)

    def __getitem__(self, index: int) -> Step:
        return self.draft.steps[self._checked(index)]

    def __repr__(self) -> str:
        return self._state.recipe_text

    def add(self, kind: str, **settings: Any) -> None:
        """Add a step such as "SparseGPTModifier" where it runs: smoothing, pruning, training, then quantization."""
        if kind not in MODIFIERS:
            raise RecipeError(f"{kind!r} is not a step.{suggest(kind, MODIFIERS)} The steps: {', '.join(MODIFIERS)}.")
        steps, step = list(self), Step(kind, settings or dict(MODIFIERS[kind].starting_settings))
        index = next((index for index, other in enumerate(steps) if _rank(other) > _rank(step)), len(steps))
        if _rank(step) == _TRAINING and not any(_rank(other) == _TRAINING - 1 for other in steps):
            index = len(steps)  # With nothing pruned, what it has to win back is what the rounding lost.
        steps.insert(index, beside(step, steps[min(index, len(steps) - 1)]) if steps else step)
        self.put(steps)

    def remove(self, index: int) -> None:
        self.put([step for at, step in enumerate(self) if at != self._checked(index)])

    def move(self, index: int, to: int) -> None:
        """The step joins the stage of the one whose place it takes."""
        steps, neighbour = list(self), self[to]
        steps.insert(self._checked(to), beside(steps.pop(self._checked(index)), neighbour))
        self.put(steps)

    def switch(self, index: int, on: bool) -> None:
        """A step that is off stays in the YAML as a comment."""
        self._change(index, replace(self[index], enabled=on))

    def set(self, index: int, **settings: Any) -> None:
        self._change(index, self[index].with_settings(**settings))

    def unset(self, index: int, setting: str) -> None:
        self._change(index, self[index].without(setting))

    def load(self, source: Any) -> None:
        """Replace the recipe with anything that `Recipe.load` takes. A file's comments are kept."""
        self._write(text_of(source))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the YAML as it stands, with its comments and the steps that are off."""
        if not os.fspath(path).strip():
            raise RecipeError("Name a file for the recipe, such as recipe.yaml.")
        if not overwrite and os.path.lexists(os.path.expanduser(path)):  # noqa: PTH111 (It never raises.)
            raise RecipeError(f"{path} exists. Choose another name, or overwrite it.")
        return write_file(path, self._state.recipe_text.rstrip() + "\n")

    @property
    def can_undo(self) -> bool:
        return bool(self._earlier)

    def undo(self) -> None:
        """Go back to before the last change that was not typed into the YAML."""
        if self._earlier:
            self._state.recipe_text = self._earlier.pop()

    def put(self, steps: Sequence[Step]) -> None:
        if tuple(steps) != self.draft.steps:
            self._write(replace(self.draft, steps=tuple(steps)).text())

    def _change(self, index: int, changed: Step) -> None:
        self.put([changed if at == self._checked(index) else step for at, step in enumerate(self)])

    def _write(self, text: str) -> None:
        if self._state.recipe_text not in (text, ""):
            self._earlier.append(self._state.recipe_text)
        self._state.recipe_text = text

    def _checked(self, index: int) -> int:
        if not -len(self) <= index < len(self):
            raise RecipeError(f"There is no step {index}: the recipe has {len(self)}, counted from 0.")
        return index % len(self)


def beside(step: Step, neighbour: Step) -> Step:
    return replace(step, stage=neighbour.stage, stage_settings=neighbour.stage_settings)


def _rank(step: Step) -> int:
    family = MODIFIERS[step.kind].family if step.kind in MODIFIERS else None
    return _FAMILY_ORDER.index(family) if family in _FAMILY_ORDER else len(_FAMILY_ORDER)


@lru_cache(16)
def _read(text: str) -> Draft:
    return Draft.read(text)


# Exceptions for some layers, written as ordinary recipe settings.
#
# Excluding layers adds them to `ignore`. Giving them a scheme does that in the steps that quantize, and adds a step
# that targets them. A comment tells that step from those that the user wrote.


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


class Selected:
    def __init__(self, state: State, editor: RecipeEditor) -> None:
        self._state, self._editor = state, editor

    def layers(self) -> list[Any]:
        """In the model's order. Raises RecipeError if the selection names none."""
        state = self._state
        if state.info is None or not state.selected.strip():
            return []
        named = layers_named(state.info.layers, state.selected.strip())
        return [layer for layer in state.info.layers if layer in named]

    def exclude(self) -> None:
        self._editor.put(self._overrides().exclude())

    def reset(self) -> None:
        self._editor.put(self._overrides().reset())

    def give(self, scheme: str) -> None:
        """They are rounded by GPTQ or AutoRound if the recipe has such a step, and if text gives them inputs."""
        overrides = self._overrides()
        kinds = {step.kind for step in self._editor if step.enabled}
        solvers = [solver for solver in (GPTQModifier, AutoRoundModifier) if solver.__name__ in kinds]
        blind = all(layer.role in ("embedding", "tower") for layer in self.layers())
        solver = solvers[0] if solvers and not blind else QuantizationModifier
        self._editor.put(overrides.give(scheme, solver.__name__))

    def _overrides(self) -> Overrides:
        if not self.layers():
            raise WorkbenchError("No layer is selected. Name a model, then a layer, a block or a pattern.")
        return Overrides(list(self._editor), self._state.info.layers, self._state.selected.strip())
