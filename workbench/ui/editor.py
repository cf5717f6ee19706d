"""Changes to the recipe's steps. Each rewrites the state's YAML, which is all that there is of the recipe."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.errors import RecipeError, suggest
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, Step
from workbench.recipe.recipe import write_file
from workbench.ui.recipe_text import text_of
from workbench.ui.state import State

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
