"""`%%compress`: the flags of `workbench compress` on the first line, and the recipe below it."""

import argparse
import keyword
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import ipywidgets as widgets
from IPython.core.error import UsageError
from IPython.display import display

import workbench as wb
from workbench.cli import flags
from workbench.errors import RecipeError, WorkbenchError, in_full
from workbench.recipe.legs import call_for
from workbench.ui.controls import panel, styled, stylesheet
from workbench.ui.failures import faulty_line
from workbench.ui.live import LiveView
from workbench.ui.run_log import Outcome, RunLog


class Interrupted(KeyboardInterrupt):
    """Ends the cell, and the cells queued after it, with a message in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. `%%compress?` lists the flags.")


def register(shell: Any) -> None:
    def compress(line: str, cell: str) -> Any:
        try:
            return _compress(shell, line, cell)
        except RecipeError as error:
            raise UsageError(f"{error}\n{faulty_line(error, cell)}".strip()) from None
        except WorkbenchError as error:
            raise UsageError(in_full(error)) from None
        except KeyboardInterrupt as interrupt:
            raise Interrupted(f"Stopped. {in_full(interrupt)}".strip()) from None

    compress.__doc__ = _parser().format_help()
    shell.register_magic_function(compress, magic_kind="cell")


def _parser() -> _Parser:
    description = "Compress a model. The cell's body is the recipe: YAML, a preset's name or a file's path."
    parser = _Parser(prog="%%compress", usage="%(prog)s MODEL [flags]", description=description, add_help=False)
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a checkpoint folder or a variable of the notebook")
    parser.add_argument("--as", dest="variable", metavar="NAME", help="bind the Result to this variable")
    flags.add_compress_flags(parser)
    return parser


def _compress(shell: Any, line: str, cell: str) -> Any:
    try:
        args = _parser().parse_args(shlex.split(line))
    except ValueError as error:
        raise UsageError(f"Cannot read the first line: {error}.") from None
    keywords = flags.keywords(args)
    variable = keywords.pop("variable", None)
    if variable is not None and (not variable.isidentifier() or keyword.iskeyword(variable)):
        raise UsageError(f"--as needs the name of a variable, and {variable!r} cannot be one.")
    for name in keywords.keys() & {"dataset", "distill_teacher"}:
        keywords[name] = shell.user_ns.get(keywords[name], keywords[name])
    model, recipe = shell.user_ns.get(args.model, args.model), wb.Recipe.load(cell)

    # A terminal has no widgets, and a run draws its own progress bar there.
    run = getattr(wb, call_for(recipe, keywords))
    result = (partial(_run_live, run) if hasattr(shell, "kernel") else run)(model, recipe, **keywords)
    if variable:
        shell.user_ns[variable] = result
    return result


def _run_live(run: Callable[..., Any], model: Any, recipe: Any, **keywords: Any) -> Any:
    # The data is left for the run to read, since an iterator can be read only once.
    log, live = RunLog(wb.plan(model, recipe, read_data=False, **keywords)), LiveView()
    display(styled(widgets.VBox([stylesheet(), panel("run", live)]), "wb"))
    live.follow(log)
    outcome: Outcome = "failed"
    try:
        result = run(model, recipe, on_event=log.add, **keywords)
        outcome = "done"
        return result
    except KeyboardInterrupt:
        outcome = "stopped"
        raise
    finally:
        log.end(outcome)
        live.wait()
