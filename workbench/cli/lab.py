"""`workbench lab`: JupyterLab, opened on the lessons."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.errors import WorkbenchError

_PACKED = Path(__file__).resolve().with_name("lessons")
"""A wheel has the notebooks there, with the manual that they link to. A checkout has both at its root."""
_COPY, _FIRST = Path("workbench-lessons"), "notebooks/quickstart.ipynb"


def start_lab(args: argparse.Namespace) -> int:
    """Become JupyterLab, so that Ctrl-C and the exit status are its own."""
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *_defaults(args.words), *args.words])


def _defaults(words: Sequence[str]) -> list[str]:
    """Unless told what to serve. The printed address then opens the quickstart too."""
    chosen = any(re.match(r"--(notebook-dir|\w+\.(root_dir|default_url)|help|version)|-h$", word) for word in words)
    if chosen or any(os.path.exists(word) for word in words):  # noqa: PTH110
        return []
    root, first = Path(__file__).resolve().parents[2], _FIRST
    if _PACKED.is_dir():
        _copy_lessons()
        root, first = Path.cwd(), f"{_COPY}/{_FIRST}"
    return [f"--ServerApp.root_dir={root}", f"--LabApp.default_url=/lab/tree/{first}"]


def _copy_lessons() -> None:
    """Into the user's own folder, where they can be changed. No file that is there already is replaced."""
    try:
        for source in (path for path in _PACKED.rglob("*") if path.is_file()):
            if not (copy := _COPY / source.relative_to(_PACKED)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
    except OSError as error:
        message = f"Cannot copy the lessons to {_COPY.absolute()}: {error.strerror}. Start in a folder of your own."
        raise WorkbenchError(message) from None
