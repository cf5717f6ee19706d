"""The settings as a Python call, a notebook cell or a shell command that does what Run does."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from workbench.cli.flags import flags_for
from workbench.errors import TOKEN_KEYWORDS, RecipeError
from workbench.recipe.draft import Draft
from workbench.recipe.stages import asks_for_training
from workbench.ui.editor import preset_of
from workbench.ui.files import short_name
from workbench.ui.state import Settings

_SECRET = ("raw_kwargs", *TOKEN_KEYWORDS)
"""The keywords that may hold an access token, which must not end up in a notebook."""


def python_code(settings: Settings) -> str:
    text = settings.recipe_text.strip("\n")
    if preset := preset_of(text):
        recipe = repr(preset.name)
    elif '"""' in text:
        recipe = repr(text)
    else:
        recipe = f'r"""\n{text}\n"""'
    model = repr(settings.model or "MODEL") if isinstance(settings.model, str) else "model"
    keywords = [f"{name}={_literal(name, value)}" for name, value in _keywords(settings).items()]
    arguments = "".join(f"    {argument},\n" for argument in (model, "recipe", *keywords))
    call = "train" if _trains(settings) else "oneshot"
    return f"import workbench as wb\n\nrecipe = {recipe}\nresult = wb.{call}(\n{arguments})"


def magic_code(settings: Settings) -> str:
    words, missing = flags_for(_keywords(settings))
    model = (settings.model or "MODEL") if isinstance(settings.model, str) else "model"
    preset = preset_of(settings.recipe_text)
    body = preset.name if preset and not missing else _left_out(missing) + settings.recipe_text.strip("\n")
    return f"%%compress {' '.join(map(_magic_word, [model, *words]))} --as result\n{body}"


def shell_code(settings: Settings) -> str:
    words, missing = flags_for(_keywords(settings))
    model = (settings.model if isinstance(settings.model, str) else settings.model.name_or_path) or "MODEL"
    verb = "train" if _trains(settings) else "compress"
    command = f"{_left_out(missing)}workbench {verb} {shlex.join([model, *words])} --recipe"
    text = settings.recipe_text.strip("\n")
    if preset := preset_of(text):
        return f"{command} {preset.name}"
    delimiter = "YAML"
    while delimiter in text.split("\n"):
        delimiter += "_"
    return f"{command} /dev/stdin <<'{delimiter}'\n{text}\n{delimiter}"


FORMS: dict[str, Callable[[Settings], str]] = {"python": python_code, "magic": magic_code, "shell": shell_code}


def output_name(settings: Settings) -> str:
    """Return a name for the output folder, after the model and the preset."""
    preset = preset_of(settings.recipe_text)
    return f"{short_name(settings.model)}-{preset.name if preset else 'compressed'}"


def _keywords(settings: Settings) -> dict[str, Any]:
    keywords = {name: ... if name in _SECRET else value for name, value in settings.keywords().items()}
    return {**keywords, "output_dir": output_name(settings)}


def _trains(settings: Settings) -> bool:
    """It goes by the steps as written, since checking their settings would import torch."""
    with suppress(RecipeError):
        if Draft.read(settings.recipe_text).trains(settings.options.get("stage")):
            return True
    return asks_for_training(settings.options)


def _literal(name: str, value: Any) -> str:
    """An object that cannot be written out, or must not be, becomes a variable of the keyword's name."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return repr(value) if isinstance(value, str | int | float | list | tuple | dict) else name


def _magic_word(word: str) -> str:
    """IPython evaluates `{...}` and `$name` in a magic's first line, also between quotes, before the line is split."""
    escaped = shlex.quote(word).replace("{", "{{").replace("}", "}}").replace("$", "$''")
    return "".join(letter if letter.isprintable() else f"{{chr({ord(letter)})}}" for letter in escaped)


def _left_out(names: list[str]) -> str:
    return f"# Left out, since only Python takes them: {', '.join(names)}\n" if names else ""
