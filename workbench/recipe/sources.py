"""Telling a preset's name, a path and YAML text apart, and reading the recipe from each."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from workbench.errors import RecipeError, WorkbenchError, suggest
from workbench.recipe.dialect import from_data
from workbench.recipe.limits import MAX_BYTES, TOO_LARGE
from workbench.recipe.modifiers import Modifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.yaml_text import mixed_indentation, parse, readings
from workbench.text import decode

_FIRST = ("w4a16", "w4a16-awq", "w8a16", "w8a8", "fp8", "nvfp4", "sparse-50")
"""The order in which to offer them; the others follow by name."""


@dataclass(frozen=True)
class Preset:
    """A recipe file. `title` is its first comment line, and `advice` the next ones, on when to pick it."""

    name: str
    title: str
    advice: str
    text: str


def presets() -> dict[str, Preset]:
    """Every preset by name, the usual choice first."""
    return {preset.name: preset for preset in _read_all()}


def preset_named(name: str) -> Preset | None:
    return presets().get(name.strip().lower().replace("_", "-"))


@cache
def _read_all() -> tuple[Preset, ...]:
    here = Path(__file__).resolve().parent
    # A wheel carries the files in the package; a checkout keeps them at its root.
    folder = here / "presets" if (here / "presets").is_dir() else here.parents[1] / "recipes"
    paths = {path.stem: path for path in folder.glob("*.yaml")}
    return tuple(_read(paths[name]) for name in dict.fromkeys([*_FIRST, *sorted(paths)]))


def _read(path: Path) -> Preset:
    text = path.read_text(encoding="utf-8")
    comments = takewhile(lambda line: line.startswith("#"), text.splitlines())
    title, *advice = (line.removeprefix("#").strip() for line in comments)
    return Preset(path.stem, title, " ".join(advice), text)


_SAVED_NAME = "recipe.yaml"
_SUFFIXES = (".yaml", ".yml", ".json")
_NEIGHBOURS_SEARCHED = 2_000


def load(source: Any) -> Recipe:
    if isinstance(source, Recipe):
        return source
    if isinstance(source, Modifier):
        return Recipe([source])
    if isinstance(source, list | tuple):
        # llm-compressor's helpers return lists of steps, which scripts put inside the list.
        return Recipe(step for part in source for step in (part if isinstance(part, list | tuple) else [part]))
    if isinstance(source, Mapping):
        return from_data(source)
    if isinstance(source, os.PathLike):
        return _from_file(os.fsdecode(source))
    if isinstance(source, str):
        return _from_string(source)
    raise RecipeError(
        f"A recipe cannot be made from a {type(source).__name__}. Give a preset's name ({', '.join(presets())}), "
        "a path, YAML text, or modifiers such as wb.GPTQModifier(scheme='W4A16')."
    )


def _from_string(source: str) -> Recipe:
    name = source.strip()
    if preset := preset_named(name):
        return _from_text(preset.text)
    if not name or len(name) > MAX_BYTES or "\n" in name or "\r" in name:
        return _from_text(source)
    # os.path answers False, where pathlib raises, for text that is too long to be a file name.
    is_file = os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111
    if not is_file and not name.lower().endswith(_SUFFIXES) and re.search(r"^[{#]|:(\s|$)", name):
        return _from_text(source)
    return _from_file(name)


def _from_file(name: str) -> Recipe:
    path, text = read_file(name)
    try:
        return _from_text(text)
    except RecipeError as error:
        error.args = (f"{path}: {error}",)
        raise


def read_file(name: str) -> tuple[Path, str]:
    """A recipe's file and its text. `name` may also be a folder that a run wrote."""
    try:
        path = Path(name).expanduser()
        if (path / _SAVED_NAME).is_file():
            path /= _SAVED_NAME
        if path.is_dir():
            raise RecipeError(f"{name!r} is a folder with no {_SAVED_NAME}. Name the recipe's file, or a preset.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise RecipeError(_not_found(path)) from None
    except (OSError, ValueError, RuntimeError) as error:
        raise RecipeError(f"Cannot read the recipe {name[:200]!r}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise RecipeError(f"{path}: {TOO_LARGE}")
    try:
        return path, decode(data, "The recipe")
    except WorkbenchError as error:
        raise RecipeError(f"{path}: {error}") from None


def _not_found(path: Path) -> str:
    try:
        neighbours = islice(path.parent.iterdir(), _NEIGHBOURS_SEARCHED)
        files = [file.name for file in neighbours if file.suffix.lower() in _SUFFIXES]
    except OSError:
        files = []
    near = suggest(path.name, files, 2) or suggest(path.stem, presets(), 2)
    return f"No preset or file is named {str(path)!r}.{near} The presets are {', '.join(presets())}."


def _from_text(text: str) -> Recipe:
    """The width of a tab is not known, so the text stands if every width that gives a recipe gives the same one."""
    if len(text) > MAX_BYTES:
        raise RecipeError(TOO_LARGE)
    recipes, errors = [], []
    for reading in readings(text):
        try:
            recipes.append(from_data(parse(reading)))
        except RecipeError as error:
            errors.append(error)
    if not recipes:
        # The reading that got furthest had the right width.
        furthest = max(errors, key=lambda error: error.line or 0)
        if line := mixed_indentation(text):
            furthest.args = (f"{furthest} Line {line} is indented with a tab, and others with spaces: use spaces.",)
        raise furthest
    if any(recipe != recipes[0] for recipe in recipes):
        message = "Tabs and spaces are mixed so that the meaning depends on a tab's width. Use spaces."
        raise RecipeError(message, mixed_indentation(text))
    return recipes[0]
