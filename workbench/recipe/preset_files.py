"""The recipes that ship with Workbench."""

from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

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
