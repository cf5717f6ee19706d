"""Works out what `tasks=` names, and reads each task."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench.accuracy.harness import HarnessTask
from workbench.accuracy.own import OwnTask
from workbench.accuracy.questions import ANSWERS, PROMPTS
from workbench.accuracy.ready import ReadyTask
from workbench.accuracy.task import KEYWORDS, Task
from workbench.data.documents import column_key, is_chat
from workbench.data.files import existing_path, kind_of
from workbench.errors import DataError, suggest

_YAML = (".yaml", ".yml")
_TASK_NAME = re.compile(r"[^/\\,\n]{1,200}")
_FORMS = "Pass a file of prompts and answers, a list of dicts, a wb.Task, or the name of an lm-eval task."


def read_tasks(tasks: Any) -> tuple[ReadyTask[Any], ...]:
    """Reads one task or a list of them, and checks all that can be checked without a model. It takes its own output."""
    if tasks is None:
        return ()
    is_list = isinstance(tasks, list | tuple) and not (tasks and _is_row(tasks[0]))
    return tuple(map(_read, tasks if is_list else [tasks]))


def _read(given: Any) -> ReadyTask[Any]:
    if isinstance(given, ReadyTask):
        return given
    task = given if isinstance(given, Task) else Task.from_keywords(given) if _are_keywords(given) else Task(given)
    source = task.source
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, bytes | set | frozenset) or not (
            isinstance(source, Iterable) or hasattr(source, "__len__")
        ):
            raise DataError(f"A task cannot be of type {type(source).__name__}. {_FORMS}")
        return OwnTask(task, None)
    if path := existing_path(source):
        return HarnessTask(task, path) if path.suffix.lower() in _YAML else OwnTask(task, path)
    name = os.fspath(source).strip()
    path = Path(name.strip("\"'"))
    is_file_name = kind_of(path) or path.suffix.lower() in (*_YAML, ".xlsx", ".xls")
    if isinstance(source, str) and _TASK_NAME.fullmatch(name) and not is_file_name:
        return HarnessTask(task, None)
    beside = path.parent.glob("*") if os.path.isdir(path.parent) else ()  # noqa: PTH112 (It never raises.)
    raise DataError(f"There is no task file {name[:200]!r}.{suggest(name[:200], map(str, beside)) or f' {_FORMS}'}")


def _are_keywords(given: Any) -> bool:
    """A row may have a column called "source" too."""
    if not isinstance(given, Mapping) or "source" not in given:
        return False
    return {*PROMPTS, *ANSWERS}.isdisjoint(column_key(name) for name in given if name not in KEYWORDS)


def _is_row(value: Any) -> bool:
    """Tells a list of rows from a list of tasks."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str)
    return is_pair or (isinstance(value, list) and is_chat(value)) or (type(value) is dict and not _are_keywords(value))
