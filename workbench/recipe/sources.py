"""Where a recipe's text comes from: a preset, a file or the string itself."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from pathlib import Path

from workbench.errors import RecipeError, WorkbenchError, suggest
from workbench.recipe.limits import MAX_BYTES, TOO_LARGE
from workbench.text import decode

_FIRST = ("w4a16", "w4a16-awq", "w8a16", "w8a8", "fp8", "nvfp4", "sparse-50", "q4_k_m", "mlx_4bit")
"""The presets that are offered first. The others follow by name."""
_SAVED_NAME = "recipe.yaml"
_SUFFIXES = (".yaml", ".yml", ".json")
_NEIGHBOURS_SEARCHED = 2_000


@dataclass(frozen=True)
class Preset:
    """A recipe file. `title` is its first comment line, and `advice` the next ones, on when to pick it."""

    name: str
    title: str
    advice: str
    text: str


@cache
def presets() -> Mapping[str, Preset]:
    """Return every preset by name, the usual choice first."""
    here = Path(__file__).resolve().parent
    # A wheel carries the files in the package; a checkout keeps them at its root.
    folder = here / "presets" if (here / "presets").is_dir() else here.parents[1] / "recipes"
    names = [*_FIRST, *sorted(path.stem for path in folder.glob("*.yaml"))]
    return {name: _read_preset(folder / f"{name}.yaml") for name in dict.fromkeys(names)}


def preset_named(name: str) -> Preset | None:
    spelling = name.strip().lower()
    return presets().get(spelling.replace("_", "-")) or presets().get(spelling.replace("-", "_"))


def _read_preset(path: Path) -> Preset:
    text = path.read_text(encoding="utf-8")
    comments = takewhile(lambda line: line.startswith("#"), text.splitlines())
    title, *advice = (line.removeprefix("#").strip() for line in comments)
    return Preset(path.stem, title, " ".join(advice), text)


def read_source(source: str | os.PathLike[str]) -> tuple[Path | None, str]:
    """Return the file that `source` names, if any, and the recipe's text. A string may be a preset, a path or YAML."""
    if isinstance(source, os.PathLike):
        return read_file(os.fsdecode(source))
    name = name_in(source)
    if preset := preset_named(name):
        return None, preset.text
    return read_file(name) if _is_path(name) else (None, source)


def name_in(text: str) -> str:
    """Return a preset's name or a path without the comments around it, as a notebook cell has them."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if len(lines) != 1:
        return text.strip()
    # A file's name may have a "#" in it.
    return lines[0] if is_on_disk(lines[0]) else re.split(r"\s#", lines[0])[0].strip()


def is_on_disk(name: str | os.PathLike[str]) -> bool:
    """os.path answers False, where pathlib raises, for text that is too long to be a file name."""
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def _is_path(name: str) -> bool:
    if not name or len(name) > MAX_BYTES or "\n" in name or "\r" in name:
        return False
    looks_like_yaml = re.search(r"^[{#]|:(\s|$)", name)
    return is_on_disk(name) or name.lower().endswith(_SUFFIXES) or not looks_like_yaml


def read_file(name: str) -> tuple[Path, str]:
    """Return a recipe's file and its text. `name` may also be a folder that a run wrote."""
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


def write_file(path: str | os.PathLike[str], text: str) -> Path:
    """Write a recipe's text, making its folder if need be, and return the file's path."""
    try:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except (OSError, ValueError, RuntimeError) as error:
        raise RecipeError(f"Cannot write the recipe to {path}: {getattr(error, 'strerror', error)}.") from None
    return file
