"""The text of the recipe editor, to and from presets and recipes."""

import os
from typing import Any

import workbench as wb
from workbench.recipe.preset_files import Preset, preset_named, presets
from workbench.recipe.sources import read_file
from workbench.ui.libraries import libraries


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
