"""The widget's settings as code that does the same."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from workbench.cli.flags import flags_for
from workbench.errors import RecipeError
from workbench.hub_errors import TOKEN_KEYWORDS
from workbench.recipe.draft import Draft
from workbench.recipe.legs import asks_for_training
from workbench.ui.original import short_name
from workbench.ui.recipe_text import preset_of
from workbench.ui.state import Settings

_SECRET = ("raw_kwargs", *TOKEN_KEYWORDS)
"""The keywords that may hold an access token, which must not end up in a notebook."""


def python_code(settings: Settings) -> str:
    preset, text = preset_of(settings.recipe_text), settings.recipe_text.strip("\n")
    is_plain = '"""' not in text
    recipe = repr(preset.name) if preset else f'r"""\n{text}\n"""' if is_plain else repr(text)
    model = repr(settings.model or "MODEL") if isinstance(settings.model, str) else "model"
    keywords = [f"{name}={_literal(name, value)}" for name, value in _keywords(settings).items()]
    arguments = "".join(f"    {argument},\n" for argument in (model, "recipe", *keywords))
    return f"import workbench as wb\n\nrecipe = {recipe}\nresult = wb.{_call(settings)}(\n{arguments})"


def magic_code(settings: Settings) -> str:
    words, missing = flags_for(_keywords(settings))
    model = (settings.model or "MODEL") if isinstance(settings.model, str) else "model"
    preset = preset_of(settings.recipe_text)
    body = preset.name if preset and not missing else _left_out(missing) + settings.recipe_text.strip("\n")
    return f"%%compress {' '.join(map(_magic_word, [model, *words]))} --as result\n{body}"


def _magic_word(word: str) -> str:
    """IPython evaluates `{...}` and `$name` in a magic's first line, also between quotes, before the line is split."""
    escaped = shlex.quote(word).replace("{", "{{").replace("}", "}}").replace("$", "$''")
    return "".join(letter if letter.isprintable() else f"{{chr({ord(letter)})}}" for letter in escaped)


def shell_code(settings: Settings) -> str:
    words, missing = flags_for(_keywords(settings))
    model = (settings.model if isinstance(settings.model, str) else settings.model.name_or_path) or "MODEL"
    verb = "train" if _call(settings) == "train" else "compress"
    command = f"{_left_out(missing)}workbench {verb} {shlex.join([model, *words])} --recipe"
    if preset := preset_of(settings.recipe_text):
        return f"{command} {preset.name}"
    end = "YAML"
    while end in settings.recipe_text.split("\n"):
        end += "_"
    return f"{command} /dev/stdin <<'{end}'\n{settings.recipe_text.strip(chr(10))}\n{end}"


FORMS: dict[str, Callable[[Settings], str]] = {"python": python_code, "magic": magic_code, "shell": shell_code}


def output_name(settings: Settings) -> str:
    preset = preset_of(settings.recipe_text)
    return f"{short_name(settings.model)}-{preset.name if preset else 'compressed'}"


def _literal(name: str, value: Any) -> str:
    """An object that cannot be written out, or must not be, becomes a variable of the keyword's name."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return repr(value) if isinstance(value, str | int | float | list | tuple | dict) else name


def _call(settings: Settings) -> str:
    """From the steps as written, since checking their settings would import torch."""
    with suppress(RecipeError):
        if Draft.read(settings.recipe_text).trains(settings.options.get("stage")):
            return "train"
    return "train" if asks_for_training(settings.options) else "oneshot"


def _keywords(settings: Settings) -> dict[str, Any]:
    keywords = {name: ... if name in _SECRET else value for name, value in settings.keywords().items()}
    return {**keywords, "output_dir": output_name(settings)}


def _left_out(names: list[str]) -> str:
    return f"# Left out, since only Python takes them: {', '.join(names)}\n" if names else ""
