"""Figures that took long to measure, kept between sessions. Any of the files may be deleted at any time."""

import json
import os
import secrets
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchWarning


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "workbench"
    return Path(os.path.expanduser(os.environ.get("WORKBENCH_CACHE") or usual))  # noqa: PTH111 (It never raises.)


def recall(name: str) -> Any:
    """None if it is not there or cannot be read. The caller checks its shape."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads((cache_folder() / f"{name}.json").read_bytes())
    return None


def remember(name: str, value: Any) -> None:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (draft := folder / f".{secrets.token_hex(4)}").write_text(json.dumps(value), encoding="utf-8")
        draft.replace(folder / f"{name}.json")
    except OSError as error:
        message = f"The result is not cached in {folder} ({error.strerror}). Set WORKBENCH_CACHE to another folder."
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
