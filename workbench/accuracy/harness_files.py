"""Finds and loads lm-eval's tasks. Its index of all its own takes ten seconds, so that is made only if needed."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from workbench.errors import DataError, hub_errors, suggest

_DEFINITION = re.compile(r"""^["']?(task|group)["']?: *["']?([^\s"']+)""", re.MULTILINE)
_NOT_CONFIGS = (".py", ".pyc", ".md", ".json", ".txt")


def load(source: str | Path, include_path: Any) -> Any:
    """Returns lm-eval's tasks and groups for a name or a YAML file, with their data."""
    failure = f"lm-eval cannot read the task {source.name if isinstance(source, Path) else source}"
    with hub_errors(DataError, failure, "Check the task's definition, and that its data can be reached."):
        folders = [include_path] if include_path else []
        return _load_file(source, folders) if isinstance(source, Path) else _load_name(source, folders)


def _load_file(path: Path, folders: list[Path]) -> Any:
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(path, resolve_func=False)
    if "group" not in config or not isinstance(config.get("task"), list):
        return _manager([], with_stock=False).load([str(path)])
    # lm-eval loads a group only by its name, and the members may lie beside it.
    folders, name = [path.parent, *(folder for folder in folders if folder != path.parent)], config["group"]
    manager = _manager(folders, with_stock=False)
    if name not in manager.task_index:
        raise DataError(f"lm-eval finds a group only in a file whose name ends in .yaml. Rename {path.name}.")
    manager = manager if _is_among(config, manager.task_index) else _manager(folders, with_stock=True)
    manager.task_index[name] = replace(manager.task_index[name], yaml_path=path)
    return manager.load([name])


def _load_name(name: str, folders: list[Path]) -> Any:
    manager = _manager(folders, with_stock=False)
    if _is_among(name, manager.task_index):
        return manager.load([name])
    if name not in manager.task_index:
        definitions, text = _stock_files()
        match definitions.get(name):
            case [("task", path)]:
                return manager.load([str(path)])
            case None if not re.search(rf"{re.escape(name)}(?![\w-])", text):  # Nor is it a tag.
                raise _unknown(name, [*definitions, *manager.task_index])
    manager = _manager(folders, with_stock=True)
    if name not in manager.task_index:
        raise _unknown(name, manager.task_index)
    return manager.load([name])


def _manager(folders: list[Path], with_stock: bool) -> Any:
    from lm_eval.tasks import TaskManager

    return _stock_manager() if with_stock and not folders else TaskManager(None, folders, with_stock)


@cache
def _stock_manager() -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager()


@cache
def _stock_files() -> tuple[dict[str, list[tuple[str, Path]]], str]:
    """Returns where each name is defined and as what, and the lines that may name a tag. No YAML is parsed."""
    import lm_eval.tasks

    definitions, lines = defaultdict(list), set()
    for path in Path(lm_eval.tasks.__file__).parent.rglob("*"):
        if path.suffix not in _NOT_CONFIGS and path.is_file():
            text = path.read_text(encoding="utf-8", errors="replace")
            lines.update(re.findall(r"^(?:[\"']?(?:tag|task|group)\b| *- ).*", text, re.MULTILINE))
            names = dict(_DEFINITION.findall(text)) if path.suffix == ".yaml" else {}
            if kind := "group" if "group" in names else next(iter(names), None):
                definitions[names[kind]].append((kind, path))
    return dict(definitions), "\n".join(lines)


def _is_among(task: Any, index: Any) -> bool:
    """Whether a name, or a config with all its members, needs nothing beyond `index`."""
    if isinstance(task, str):
        return task in index and _is_among(index[task].cfg or {}, index)
    members = task.get("task") if isinstance(task.get("task"), list) else []
    names = (member.get("task", member.get("group")) if isinstance(member, dict) else member for member in members)
    return all(_is_among(name if isinstance(name, str) else {"task": name}, index) for name in names)


def _unknown(name: str, known: Iterable[str]) -> DataError:
    near = suggest(name, known, 3) or " `lm-eval ls tasks` lists them."
    return DataError(f"There is no file {name}, and lm-eval has no task of that name.{near}")
