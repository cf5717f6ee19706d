"""`workbench lab`: JupyterLab, opened on the quickstart notebook."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.errors import WorkbenchError

_PACKED_LESSONS = Path(__file__).resolve().with_name("lessons")
"""A wheel has the notebooks there, with the manual that they link to. A checkout has both at its root."""
_USERS_LESSONS = Path("workbench-lessons")
_QUICKSTART = "notebooks/quickstart.ipynb"
_OVERRIDING_FLAG = re.compile(r"--(notebook-dir|\w+\.(root_dir|default_url)|help|version)|-h$")


def run_lab(args: argparse.Namespace) -> int:
    """Become JupyterLab, so that Ctrl-C and the exit status are its own."""
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *_quickstart_flags(args.words), *args.words])


def _quickstart_flags(words: Sequence[str]) -> list[str]:
    """Return the flags that open the quickstart, also from the printed address, unless the user says what to serve."""
    if any(_OVERRIDING_FLAG.match(word) or os.path.exists(word) for word in words):  # noqa: PTH110 (It never raises.)
        return []
    if _PACKED_LESSONS.is_dir():
        _copy_lessons()
        root, notebook = Path.cwd(), f"{_USERS_LESSONS}/{_QUICKSTART}"
    else:
        root, notebook = Path(__file__).resolve().parents[2], _QUICKSTART
    return [f"--ServerApp.root_dir={root}", f"--LabApp.default_url=/lab/tree/{notebook}"]


def _copy_lessons() -> None:
    """Copy them to the user's folder, where they can be changed. No file that is there already is replaced."""
    try:
        for source in _PACKED_LESSONS.rglob("*"):
            copy = _USERS_LESSONS / source.relative_to(_PACKED_LESSONS)
            if source.is_file() and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
    except OSError as error:
        raise WorkbenchError(
            f"Cannot copy the lessons to {_USERS_LESSONS.absolute()}: {error.strerror}. Start in a folder of your own."
        ) from None
