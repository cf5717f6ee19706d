"""The widget's model and settings in forms that leave the kernel: for a child process, and as code."""

import os
import shlex
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.cli.flags import flags_for
from workbench.errors import TOKEN_KEYWORDS, RecipeError
from workbench.recipe.draft import Draft
from workbench.recipe.stages import asks_for_training
from workbench.storage.runs import MODEL_COPY, remove_run
from workbench.ui.editor import preset_of
from workbench.ui.libraries import libraries
from workbench.ui.state import Settings


class ModelInFiles:
    """`source` is a Hub id or an absolute folder. A loaded model is copied to files, which go when this does."""

    def __init__(self, model: Any, scratch_parent: Path) -> None:
        self._remove_copy: weakref.finalize | None = None
        if isinstance(model, str):
            self.source = located(model)
            return
        # Not in the system's temporary folder, which is often small and often kept in memory.
        scratch_parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=MODEL_COPY, dir=scratch_parent))
        self._remove_copy = weakref.finalize(self, remove_run, scratch)
        self.source = str(scratch / short_name(model))
        try:
            with libraries():
                wb.save(model, self.source)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        if self._remove_copy:
            self._remove_copy()


def located(name: str) -> str:
    """A folder's absolute path, since the kernel may have moved since the child began; or else a Hub id as it is."""
    folder = os.path.expanduser(name)  # noqa: PTH111 (These never raise.)
    return str(Path(folder).absolute()) if os.path.exists(folder) else name  # noqa: PTH110


def is_from(result: Any, model: Any) -> bool:
    """Whether a run of this workbench compressed that model."""
    if isinstance(model, str):
        return bool(result.source == located(model.strip()))
    return Path(result.source).parent.name.startswith(MODEL_COPY) and Path(result.source).name == short_name(model)


def short_name(model: Any) -> str:
    """The last part of a model's id or path."""
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    return Path(name).name.strip(".") or "model"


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
