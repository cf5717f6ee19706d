"""Count how many of llm-compressor's example scripts get past their imports and their recipe.

Each `from llmcompressor... import` becomes `from workbench import`. Every import of a script is run, and then only the
statements that its recipe is made from. No model is loaded and no network is used, so it is not checked that the
targets match any layer. A script that cannot be judged in this way counts as a failure.
"""

import argparse
import ast
import multiprocessing
import socket
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import workbench as wb
from benchmarks.measure import print_table
from workbench.errors import first_line
from workbench.planning import schemes
from workbench.planning.options import parse_options
from workbench.planning.quantization import _groups, _refuse_attention
from workbench.planning.selection import Selection
from workbench.recipe.model_free import check_converter, model_free_recipe
from workbench.recipe.modifiers import QuantizingModifier

TARGET = 0.85
OUTCOMES = ("passed", "import fails", "recipe fails", "not judged")
_PARAMETERS = {
    "oneshot": ("model", "recipe"),
    "train": ("model", "recipe"),
    "model_free_ptq": ("model_stub", "save_directory", "scheme", "config", "ignore"),
}
_OF_THE_RECIPE = ("recipe", "scheme", "config", "ignore")
_NEVER_RUN = ("from_pretrained", "load_dataset", "get_dataset", "convert_checkpoint", "init_dist", *_PARAMETERS)


@dataclass(frozen=True)
class Verdict:
    outcome: str
    cause: str = ""
    """For a script that passed, why a keyword of its call would still be refused."""


class NotJudged(Exception):
    """The script may be fine, but that cannot be seen from here."""


def imports_of_peer(tree: ast.AST) -> list[ast.ImportFrom]:
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return [node for node in imports if (node.module or "").partition(".")[0] == "llmcompressor"]


def parsed(script: Path) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(script.read_text(encoding="utf-8"))


def judge(script: Path) -> Verdict:
    """Run parts of the script in this process. They may change the libraries' globals."""
    tree = parsed(script)
    ours, others = _changed_imports(tree)
    outcome = "import fails"
    with _as_main(script) as names:
        try:
            _run(ours, names)
            # A missing library must not hide a recipe that we would refuse.
            missing = [cause for node in others if (cause := _import_failure(node, names))]
            outcome = "recipe fails"
            calls = [call for call in ast.walk(tree) if isinstance(call, ast.Call) and _called(call) in _PARAMETERS]
            if not calls:
                raise NotJudged("It makes no call that takes a recipe.")
            for call in calls:
                _check_recipe(tree, call, dict(names))
            if missing:
                raise NotJudged(missing[0])
        except NotJudged as error:
            return Verdict("not judged", str(error))
        except (NameError, SystemExit) as error:
            return Verdict("not judged", f"The recipe depends on more than was run: {error!r}")
        except Exception as error:
            return Verdict(outcome, first_line(error) if isinstance(error, wb.WorkbenchError) else repr(error))
    return Verdict("passed", " ".join(cause for call in calls for cause in _refused_keywords(call)))


def _changed_imports(tree: ast.Module) -> tuple[list[ast.ImportFrom], list[ast.stmt]]:
    """Point llm-compressor's imports at Workbench. Returns those, and all the others."""
    ours = imports_of_peer(tree)
    for node in ours:
        node.module = "workbench"
    return ours, [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom) and node not in ours]


@contextmanager
def _as_main(script: Path) -> Iterator[dict[str, Any]]:
    """Yield the globals of a script that has no arguments, an empty working folder and no network."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        patch.object(sys, "argv", [str(script)]),
        patch.object(sys, "path", [str(script.parent), *sys.path]),
        patch.object(socket, "getaddrinfo", _no_network),
        patch.object(socket.socket, "connect", _no_network),
    ):
        yield {"__name__": "__main__", "__file__": str(script)}


def _no_network(*_: Any, **__: Any) -> None:
    raise NotJudged("It needs the network.")


def _run(statements: list[Any], names: dict[str, Any]) -> None:
    exec(compile(ast.fix_missing_locations(ast.Module(statements, [])), names["__file__"], "exec"), names)


def _import_failure(node: ast.stmt, names: dict[str, Any]) -> str | None:
    try:
        _run([node], names)
    except Exception as error:
        return f"Another library cannot be imported here: {first_line(error)}"
    return None


def _called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _check_recipe(tree: ast.Module, call: ast.Call, names: dict[str, Any]) -> None:
    given = dict(zip(_PARAMETERS[_called(call)], call.args, strict=False)) | {x.arg: x.value for x in call.keywords}
    if None in given:
        raise NotJudged("The keywords of its call are not written out.")
    wanted = {name: given[name] for name in _OF_THE_RECIPE if name in given}
    needed = _needed(_before(tree, call), set().union(*map(_read, wanted.values())))
    for node in (node for part in (*needed, *wanted.values()) for node in ast.walk(part)):
        if isinstance(node, ast.Call) and _called(node) in _NEVER_RUN:
            raise NotJudged(f"The recipe depends on a call of {_called(node)}.")
    _run(needed, names)
    values = {name: _value(node, names) for name, node in wanted.items()}
    if _called(call) != "model_free_ptq":
        recipe = wb.Recipe.load(values.get("recipe"))
    else:
        recipe = model_free_recipe(**values)
        if "converter" in given:
            for kind in _converter_classes(given["converter"], names):
                check_converter(kind)
    _check_schemes(recipe)


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    return eval(compile(ast.Expression(node), names["__file__"], "eval"), names)


def _converter_classes(node: ast.expr, names: dict[str, Any]) -> list[type]:
    """Building a converter would read the model's files, so it is judged by its class."""
    if isinstance(node, ast.List | ast.Tuple):
        return [kind for part in node.elts for kind in _converter_classes(part, names)]
    if not isinstance(node, ast.Call):
        raise NotJudged("The class of its converter is not written in the call.")
    maker = _value(node.func, names)
    return [getattr(maker, "__self__", maker)]


def _check_schemes(recipe: wb.Recipe) -> None:
    """What planning refuses for every model."""
    selection = Selection(recipe, [], [], {})
    for step, modifier in enumerate(recipe.modifiers):
        for group in _groups(modifier) if isinstance(modifier, QuantizingModifier) else ():
            _refuse_attention(selection, step, group)
            schemes.check(group.scheme, [])


def _before(node: ast.AST, call: ast.Call) -> list[ast.stmt]:
    """The statements that precede the call in each block around it, outermost first."""
    for _, value in ast.iter_fields(node):
        children = [child for child in (value if isinstance(value, list) else [value]) if isinstance(child, ast.AST)]
        for position, child in enumerate(children):
            if call in ast.walk(child):
                earlier = [each for each in children[:position] if isinstance(each, ast.stmt)]
                return [*earlier, *_before(child, call)]
    return []


def _needed(statements: list[ast.stmt], wanted: set[str]) -> list[ast.stmt]:
    """Those that set or change the wanted names, or the names that these in turn read."""
    needed = []
    for statement in reversed(statements):
        if not wanted.isdisjoint(_changed(statement)):
            needed.append(statement)
            wanted = wanted | _read(statement)
    return needed[::-1]


def _read(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _changed(node: ast.AST) -> Iterator[str]:
    """The names that a statement assigns, or whose parts it assigns, or whose methods it calls for their effect."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
        return
    target = None
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        target = node
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        target = node.value.func
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name):
        yield target.id
    for child in ast.iter_child_nodes(node):
        yield from _changed(child)


def _refused_keywords(call: ast.Call) -> Iterator[str]:
    """Only those with literal values are tried."""
    for keyword in call.keywords if _called(call) == "oneshot" else ():
        if keyword.arg not in ("model", "recipe", "output_dir", "device"):
            try:
                with suppress(ValueError):
                    parse_options({str(keyword.arg): ast.literal_eval(keyword.value)})
            except wb.WorkbenchError as error:
                yield str(error)


def report(verdicts: dict[str, Verdict]) -> bool:
    """Print the causes and the share, and return whether that meets the target."""
    rows = [(name, verdict.outcome, verdict.cause) for name, verdict in verdicts.items() if verdict.cause]
    print_table(["script", "outcome", "cause"], sorted(rows, key=lambda row: OUTCOMES.index(row[1])))
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    share = counts["passed"] / len(verdicts)
    refused = sum(outcome == "passed" for _, outcome, _ in rows)
    print(f"\n{', '.join(f'{outcome}: {counts[outcome]}' for outcome in OUTCOMES)}")
    print(f"{counts['passed']} of {len(verdicts)} scripts ({share:.1%}) get past their imports and recipe.")
    print(f"{refused} of those pass a keyword that is then refused. The target is {TARGET:.0%}.")
    return share >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="llm-compressor's examples; parts of them are run, so trust them")
    folder = parser.parse_args().folder.resolve()
    # Hidden folders hold templates, which have blanks to fill in.
    files = sorted(file for file in folder.rglob("*.py") if "/." not in f"/{file.relative_to(folder).as_posix()}")
    scripts = [file for file in files if imports_of_peer(parsed(file))]
    if not scripts:
        parser.error(f"No script in {folder} imports from llmcompressor.")
    print(f"{len(files) - len(scripts)} of {len(files)} files import nothing from llmcompressor, and are left out.\n")
    for script in scripts:  # Each gets a process of its own, which is forked with its libraries loaded.
        with _as_main(script) as names:
            for node in (node for part in _changed_imports(parsed(script)) for node in part):
                _import_failure(node, names)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        verdicts = pool.map(judge, scripts, chunksize=1)
    sys.exit(not report({str(x.relative_to(folder)): verdict for x, verdict in zip(scripts, verdicts, strict=True)}))


if __name__ == "__main__":
    main()
