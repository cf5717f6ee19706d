"""Changes to the recipe, and their history. Each rewrites the state's YAML, which is the only copy of the recipe."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.errors import RecipeError, WorkbenchError, suggest
from workbench.planning.runtimes import PRESETS
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, Step
from workbench.recipe.sources import Preset, is_on_disk, name_in, preset_named, presets, read_file, write_file
from workbench.ui.libraries import libraries
from workbench.ui.offers import presets_for, runtime_of
from workbench.ui.overrides import Overrides, layers_named, reconciled
from workbench.ui.state import State

_FAMILY_ORDER = ("cutting", "transform", "smoothing", "pruning", "training", "quantization", "other")
"""The order in which steps are added."""
_TYPING_PAUSE_SECONDS = 2
_KEYSTROKE_CHARACTERS = 3
"""Keystrokes that come close together are undone together. A larger change is a paste or a deletion, undone alone."""


class RecipeEditor:
    """`Workbench.steps`: the steps as the widget lists them, counted from 0 and with those that are switched off."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._undo_stack: list[str] = []
        self._redo_stack: list[str] = []
        self._typed_at: float | None = None

    @property
    def runtime(self) -> str | None:
        """The runtime that has been chosen, or else the one that the recipe's schemes of GGUF or MLX are for."""
        chosen = self._state.options.get("runtime")
        if isinstance(chosen, str):
            return chosen
        with suppress(RecipeError):
            return next(filter(None, (runtime_of(step) for step in self if step.enabled)), None)
        return None

    def follow_runtime(self) -> None:
        """Replace a preset that the chosen runtime does not read by its usual one. Any other recipe stays."""
        offered, preset = presets_for(self.runtime), preset_of(self._state.recipe_text)
        if preset and preset not in offered:
            self.load(offered[0].name)

    @property
    def draft(self) -> Draft:
        """The steps as written. Raises RecipeError while the YAML is not laid out as steps."""
        return _read_draft(self._state.recipe_text)

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    @property
    def can_redo(self) -> bool:
        return bool(self._redo_stack)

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
        if not settings and "scheme" in step.settings and (usual := PRESETS.get(self.runtime or "")):
            step = Step(kind, {"scheme": usual.upper()})
        index = _place_for(step, steps)
        if steps:
            step = step.in_stage_of(steps[min(index, len(steps) - 1)])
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
        steps.insert(self._checked(to), step.in_stage_of(self[to]))
        self.put(steps)

    def switch(self, index: int, on: bool) -> None:
        """Switch a step on or off. One that is off stays in the YAML as a comment."""
        self._replace(index, replace(self[index], enabled=on))

    def set(self, index: int, **settings: Any) -> None:
        self._replace(index, self[index].with_settings(**settings))

    def unset(self, index: int, setting: str) -> None:
        self._replace(index, self[index].without(setting))

    def put(self, steps: Sequence[Step]) -> None:
        """Replace all the steps. The exceptions that were made on the layer map hold for the new ones too."""
        if tuple(steps) != self.draft.steps:
            layers = self._state.info.layers if self._state.info else []
            self._write(reconciled(replace(self.draft, steps=tuple(steps)), layers).text())

    def put_draft(self, draft: Draft) -> None:
        if draft.text() != self.draft.text():
            self._write(draft.text())

    def type(self, text: str) -> None:
        """Take the YAML as it has been typed or pasted."""
        with self._state.lock:
            if (before := self._state.recipe_text) == text:
                return
            is_keystroke, now = _characters_changed(before, text) <= _KEYSTROKE_CHARACTERS, time.monotonic()
            if is_keystroke and self._typed_at and now - self._typed_at < _TYPING_PAUSE_SECONDS:
                self._state.recipe_text = text
            else:
                self._write(text)
            self._typed_at = now if is_keystroke else None

    def undo(self) -> None:
        """Go back to before the last change."""
        self._travel(self._undo_stack, self._redo_stack)

    def redo(self) -> None:
        """Make the change again that `undo` has taken back."""
        self._travel(self._redo_stack, self._undo_stack)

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
        with self._state.lock:
            if (before := self._state.recipe_text) == text:
                return
            if before:
                self._undo_stack.append(before)
            self._redo_stack.clear()
            self._typed_at = None
            self._state.recipe_text = text

    def _travel(self, source: list[str], back: list[str]) -> None:
        with self._state.lock:
            self._typed_at = None
            while source and source[-1] == self._state.recipe_text:  # Something was typed, and deleted again.
                source.pop()
            if source:
                back.append(self._state.recipe_text)
                self._state.recipe_text = source.pop()

    def _checked(self, index: int) -> int:
        if not -len(self) <= index < len(self):
            raise RecipeError(f"There is no step {index}: the recipe has {len(self)}, counted from 0.")
        return index % len(self)


class LayerSelection:
    """The layers that `State.selected` names, and the changes to the recipe that can be made for them."""

    def __init__(self, state: State, editor: RecipeEditor) -> None:
        self._state = state
        self.editor = editor

    def layers(self) -> list[Any]:
        """Return them in the model's order. Raises RecipeError if the selection names none."""
        info, pattern = self._state.info, self._state.selected.strip()
        return layers_named(info.layers, pattern) if info and pattern else []

    def exclude(self) -> None:
        self.editor.put_draft(self._overrides().exclude())

    def reset(self) -> None:
        self.editor.put_draft(self._overrides().reset())

    def give(self, scheme: str) -> None:
        self.editor.put_draft(self._overrides().give(scheme))

    def _overrides(self) -> Overrides:
        if not self.layers():
            raise WorkbenchError("No layer is selected. Name a model, then a layer, a block or a pattern.")
        return Overrides(self.editor.draft, self._state.info.layers, self._state.selected.strip())


def preset_of(text: str) -> Preset | None:
    """Return the preset that `text` is an unedited copy of."""
    return next((preset for preset in presets().values() if _body(preset) == text.strip()), None)


def _characters_changed(before: str, after: str) -> int:
    """Return how many were removed or inserted between what both begin with and what both end with."""
    start = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (These are no paths.)
    end = len(os.path.commonprefix([before[start:][::-1], after[start:][::-1]]))  # noqa: RUF071
    return len(before) + len(after) - 2 * (start + end)


def _place_for(step: Step, steps: list[Step]) -> int:
    """Return the index before the first step of a later family."""
    families = [other.family for other in steps]
    if step.family == "training" and {"pruning", "cutting"}.isdisjoint(families):
        return len(steps)  # With nothing pruned, what it has to win back is what the rounding lost.
    later = _FAMILY_ORDER[_FAMILY_ORDER.index(step.family) + 1 :]
    return next((index for index, family in enumerate(families) if family in later), len(steps))


def _yaml_of(source: Any) -> str:
    """Text and files stay as they were written, and the plan finds their mistakes."""
    name = name_in(source) if isinstance(source, str) else source
    if isinstance(name, str) and (preset := preset_named(name)):
        return _body(preset)
    if isinstance(name, str | os.PathLike) and is_on_disk(name):
        path, text = read_file(os.fspath(name))
        if not re.search(r"(Modifier|_modifiers|_stage)['\"]?\s*:", text):
            raise RecipeError(f"{path} is not a recipe: it has no step. Name a YAML file of stages or modifiers.")
        return text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
    if isinstance(source, str) and "\n" in source.strip():
        return source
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
