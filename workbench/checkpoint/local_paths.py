"""Telling local paths from Hub ids, and keeping them out of the configs that get published."""

import os
import re
from pathlib import PureWindowsPath
from typing import Any


def is_repo_id(text: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", text, re.ASCII)) and not re.search(r"--|\.\.", text)


def is_local(name: str) -> bool:
    """Whether the name of a model is a path on some machine, and not an id on the Hub."""
    return not is_repo_id(name) or os.path.isdir(name)  # noqa: PTH112 (It never raises.)


def without_paths(value: Any) -> Any:
    """A config without the settings, at any depth, in which libraries note where they found their files."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items() if not _is_noted_path(str(key), each)}
    return [without_paths(each) for each in value] if isinstance(value, list) else value


def _is_noted_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if key in ("_name_or_path", "name_or_path"):
        return is_local(value)
    return key.endswith(("_file", "_dir")) and bool(PureWindowsPath(value).anchor or value.startswith(("~", "..")))
