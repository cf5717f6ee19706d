"""`Workbench.steps`: changes to the recipe. Each rewrites the state's YAML, which is the only copy of the recipe."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.errors import RecipeError, suggest
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, Step
from workbench.recipe.sources import Preset, preset_named, presets, read_file, write_file
from workbench.ui.libraries import libraries
from workbench.ui.state import State

_FAMILY_ORDER = ("transform", "smoothing", "pruning", "training", "quantization", None)
"""The order in which steps are added. None stands for a step that is not known."""


class RecipeEditor:
    """The steps as the widget lists them, counted from 0 and with those that are switched off."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._undo_stack: list[str] = []

    @property
    def draft(self) -> Draft:
        """The steps as written. Raises RecipeError while the YAML is not laid out as steps."""
        return _read_draft(self._state.recipe_text)

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    def __len__(self) -> int:
        return len(self.draft.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.draft.steps)

    def __getitem__(self, index: int) -> Step:
        return self.draft.steps[self._checked(index)]

    def __repr__(self) -> str:
        return self._state.recipe_text

    def add(self, kind: str, **settings: Any) -> None:
        """Add a step, by its class name, where it runs: smoothing, pruning, training, then quantization."""
        if kind not in MODIFIERS:
            raise RecipeError(f"{kind!r} is not a step.{suggest(kind, MODIFIERS)} The steps: {', '.join(MODIFIERS)}.")
        steps = list(self)
        step = Step(kind, settings or dict(MODIFIERS[kind].starting_settings))
        index = _place_for(step, steps)
        if steps:
            step = in_stage_of(steps[min(index, len(steps) - 1)], step)
        steps.insert(index, step)
        self.put(steps)

    def remove(self, index: int) -> None:
        steps = list(self)
        del steps[self._checked(index)]
        self.put(steps)

    def move(self, index: int, to: int) -> None:
        """Move a step. It joins the stage of the one whose place it takes."""
        steps = list(self)
        step = steps.pop(self._checked(index))
        steps.insert(self._checked(to), in_stage_of(self[to], step))
        self.put(steps)

    def switch(self, index: int, on: bool) -> None:
        """Switch a step on or off. One that is off stays in the YAML as a comment."""
        self._replace(index, replace(self[index], enabled=on))

    def set(self, index: int, **settings: Any) -> None:
        self._replace(index, self[index].with_settings(**settings))

    def unset(self, index: int, setting: str) -> None:
        self._replace(index, self[index].without(setting))

    def put(self, steps: Sequence[Step]) -> None:
        """Replace all the steps."""
        if tuple(steps) != self.draft.steps:
            self._write(replace(self.draft, steps=tuple(steps)).text())

    def undo(self) -> None:
        """Go back to before the last change that was not typed into the YAML."""
        if self._undo_stack:
            self._state.recipe_text = self._undo_stack.pop()

    def load(self, source: Any) -> None:
        """Replace the recipe with anything that `Recipe.load` takes. A file's comments are kept."""
        self._write(_yaml_of(source))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the YAML as it stands, with its comments and the steps that are off."""
        if not os.fspath(path).strip():
            raise RecipeError("Name a file for the recipe, such as recipe.yaml.")
        if not overwrite and os.path.lexists(os.path.expanduser(path)):  # noqa: PTH111 (It never raises.)
            raise RecipeError(f"{path} exists. Choose another name, or overwrite it.")
        return write_file(path, self._state.recipe_text.rstrip() + "\n")

    def _replace(self, index: int, step: Step) -> None:
        steps = list(self)
        steps[index] = step
        self.put(steps)

    def _write(self, text: str) -> None:
        if self._state.recipe_text not in (text, ""):
            self._undo_stack.append(self._state.recipe_text)
        self._state.recipe_text = text

    def _checked(self, index: int) -> int:
        if not -len(self) <= index < len(self):
            raise RecipeError(f"There is no step {index}: the recipe has {len(self)}, counted from 0.")
        return index % len(self)


def preset_of(text: str) -> Preset | None:
    """Return the preset that `text` is an unedited copy of."""
    return next((preset for preset in presets().values() if _body(preset) == text.strip()), None)


def family_of(step: Step) -> str | None:
    return MODIFIERS[step.kind].family if step.kind in MODIFIERS else None


def in_stage_of(neighbour: Step, step: Step) -> Step:
    return replace(step, stage=neighbour.stage, stage_settings=neighbour.stage_settings)


def _place_for(step: Step, steps: list[Step]) -> int:
    """Return the index before the first step of a later family."""
    families = [family_of(other) for other in steps]
    if family_of(step) == "training" and "pruning" not in families:
        return len(steps)  # With nothing pruned, what it has to win back is what the rounding lost.
    later = _FAMILY_ORDER[_FAMILY_ORDER.index(family_of(step)) + 1 :]
    return next((index for index, family in enumerate(families) if family in later), len(steps))


def _yaml_of(source: Any) -> str:
    """Text and files stay as they were written, and the plan finds their mistakes."""
    if isinstance(source, str) and (preset := preset_named(source)):
        return _body(preset)
    if isinstance(source, str) and "\n" in source.strip():
        return source
    if isinstance(source, str | os.PathLike) and os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111
        return read_file(os.fspath(source))[1].replace("\r\n", "\n").replace("\r", "\n").strip("\n")
    with libraries():  # Checking a scheme imports them.
        return wb.Recipe.load(source).to_yaml().rstrip()


def _body(preset: Preset) -> str:
    """Return a preset's YAML without its opening comments, which the picker shows as advice."""
    lines = preset.text.splitlines()
    start = next(number for number, line in enumerate(lines) if line.strip() and not line.startswith("#"))
    return "\n".join(lines[start:])


@lru_cache(16)
def _read_draft(text: str) -> Draft:
    return Draft.read(text)
