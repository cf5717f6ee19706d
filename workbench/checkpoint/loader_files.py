"""Which of the files beside a model's weights its loaders read: by their usual names, or because others name them."""

import ast
import json
import posixpath
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from workbench.checkpoint.names import CARD, CONFIG, TEMPLATES, is_shard_or_index, is_usual_side_file

Entries = Callable[[str], Collection[str]]
"""The names in a subfolder, or for "" at the top. Those of folders end with a slash, and hidden ones are left out."""

_LONGEST_NAME = 256
_NEVER_NAMED = (CONFIG, CARD, "adapter_config.json", "training_args.bin", "trainer_state.json", "optimizer.pt")
"""A model's code may mention these, but does not need the source's to load."""


def entries_of(folder: Path) -> Entries:
    def entries(inside: str) -> set[str]:
        paths = (path for path in (folder / inside).glob("[!.]*") if path.exists())
        return {path.name + "/" * path.is_dir() for path in paths}

    return cache(entries)


def entries_among(names: Collection[str]) -> Entries:
    """From the names of all the files of a repository."""

    def entries(inside: str) -> set[str]:
        below = (name.removeprefix(inside) for name in names if name.startswith(inside))
        return {"".join(name.partition("/")[:2]) for name in below if not name.startswith(".")}

    return cache(entries)


def loader_files(entries: Entries, path_of: Callable[[str], Path]) -> list[str]:
    """Their names, with the licence's, but without the weights and config.json. `path_of` gives a file to read."""
    search = _Search(entries, path_of)
    found = set(search.usual(""))
    configs = {name: search.config(name) for name in (CONFIG, *sorted(found)) if name.endswith(CONFIG)}
    modules = [name for config in configs.values() for name in _modules_in(config)]
    code = search.code([*modules, *(name for name in found if name.endswith(".py"))])
    nodes = [node for tree in code.values() for node in _nodes_in(tree)]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    words = strings | {node.attr for node in nodes if isinstance(node, ast.Attribute)}

    named = strings | {value for name, config in configs.items() for value in _files_in(name, config, words)}
    named = {posixpath.normpath(name) for name in named if len(name) < _LONGEST_NAME}
    folders = {f"{name}/" for name in named if search.has(f"{name}/")}
    folders |= {f"{module.get('path')}/" for module in search.parsed("modules.json", list) if isinstance(module, dict)}
    if any("processor_class" in config for config in configs.values()):
        # A processor keeps each further tokenizer in a folder that has the attribute's name.
        folders |= {name for name in entries("") if name.endswith("_tokenizer/")}
    for folder in filter(search.has, folders):
        found.update(search.usual(folder))
        found.update(folder + name for name in entries(folder) if name == CONFIG or is_shard_or_index(name))
        found.update(folder + name for name in entries(folder) if "." in name and name in named)
    files = (name for name in named if "." in name and not name.endswith((".py", "/")) and search.has(name))
    found.update(name for name in files if name not in _NEVER_NAMED and not is_shard_or_index(name))
    return sorted(found | code.keys())


class _Search:
    def __init__(self, entries: Entries, path_of: Callable[[str], Path]) -> None:
        self._entries, self._path_of = entries, path_of

    def has(self, name: str) -> bool:
        """It goes down from the top by listed names, so no name leads out of the folder."""
        folder, slash, last = name.removesuffix("/").rpartition("/")
        is_reached = not slash or self.has(folder + slash)
        return is_reached and last + "/" * name.endswith("/") in self._entries(folder + slash)

    def usual(self, folder: str) -> Iterator[str]:
        for inside in ("", f"{TEMPLATES}/", "custom_generate/"):
            if not inside or self.has(folder + inside):
                names = (inside + name for name in self._entries(folder + inside) if not name.endswith("/"))
                yield from (folder + name for name in names if is_usual_side_file(name))

    def config(self, name: str) -> dict[str, Any]:
        return self.parsed(name, dict)

    def parsed(self, name: str, kind: type) -> Any:
        """Empty if the file is absent or broken. Its loader will say what is wrong with it."""
        try:
            found = json.loads(self._path_of(name).read_bytes()) if self.has(name) else None
        except (ValueError, RecursionError):
            return kind()
        return found if isinstance(found, kind) else kind()

    def code(self, pending: list[str]) -> dict[str, ast.Module]:
        """Those modules and all that they import from the model's folder. They are parsed, and never run."""
        found: dict[str, ast.Module] = {}
        while pending:
            if (name := pending.pop()) in found or not self.has(name):
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    found[name] = ast.parse(self._path_of(name).read_bytes())
            except (SyntaxError, ValueError, RecursionError):
                found[name] = ast.Module([], [])
            pending += _imports_in(found[name], name)
        return found


def _modules_in(config: Any) -> Iterator[str]:
    """The files of the classes that a config, or one inside it, names as 'module.Class'."""
    if not isinstance(config, dict):
        return
    auto_map, pipelines = config.get("auto_map"), config.get("custom_pipelines")
    references = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    if isinstance(pipelines, dict):
        references += [pipeline.get("impl") for pipeline in pipelines.values() if isinstance(pipeline, dict)]
    for reference in (each for listed in references for each in _listed(listed)):
        yield f"{reference.rpartition('--')[2].rpartition('.')[0]}.py"
    for inner in config.values():
        yield from _modules_in(inner)


def _files_in(name: str, config: dict[str, Any], words: set[str]) -> Iterator[str]:
    """config.json often keeps a training's settings, so there only those count that the model's code reads."""
    for key, value in config.items():
        if key in words if name == CONFIG else key.endswith(("_file", "_files", "_filename")):
            yield from _listed(value)


def _listed(value: Any) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _imports_in(tree: ast.Module, name: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = posixpath.join(name, *[".."] * node.level, *(node.module or "").split("."))
            for path in (module, *(posixpath.join(module, alias.name) for alias in node.names)):
                yield f"{posixpath.normpath(path)}.py"
                yield posixpath.normpath(f"{path}/__init__.py")
    if package := posixpath.dirname(name):
        yield f"{package}/__init__.py"


def _nodes_in(tree: ast.Module) -> Iterator[ast.AST]:
    """Without those that are reached only when the module is run as a script."""
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)):
            yield from ast.walk(statement)
