"""`%%compress`: the flags of `workbench compress` on the first line, and the recipe below it. And `%recompress`."""

import argparse
import keyword
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import ipywidgets as widgets
from IPython.core.error import UsageError
from IPython.display import display

import workbench as wb
from workbench.cli import flags
from workbench.errors import RecipeError, WorkbenchError, in_full
from workbench.recipe.stages import call_for
from workbench.storage.runs import free_name, located
from workbench.ui.controls import html, panel, styled, stylesheet
from workbench.ui.failures import faulty_line
from workbench.ui.live import LiveView, progress_html
from workbench.ui.run_log import Outcome, Recorder, RunLog
from workbench.ui.runs import TICK_SECONDS, store_at


class Interrupted(KeyboardInterrupt):
    """Ends the cell, and the cells queued after it, with a message in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. `{self.prog}?` lists the flags.")


def register(shell: Any) -> None:
    """Add both magics to an IPython shell."""

    def compress(line: str, cell: str) -> Any:
        with _as_messages(cell):
            return _compress(shell, line, cell)

    def recompress(line: str) -> Any:
        with _as_messages(""):
            args, keywords = _read_line(shell, _rerun_parser(), line)
            return _bind(shell, args, wb.rerun(args.folder, model=args.model, **keywords))

    compress.__doc__, recompress.__doc__ = _compress_parser().format_help(), _rerun_parser().format_help()
    shell.register_magic_function(compress, magic_kind="cell")
    shell.register_magic_function(recompress, magic_kind="line")  # IPython has a %rerun of its own.


@contextmanager
def _as_messages(cell: str) -> Iterator[None]:
    """Show the user's mistakes and interrupts without a traceback."""
    try:
        yield
    except RecipeError as error:
        raise UsageError(f"{error}\n{faulty_line(error, cell)}".strip()) from None
    except WorkbenchError as error:
        raise UsageError(in_full(error)) from None
    except KeyboardInterrupt as interrupt:
        raise Interrupted(f"Stopped. {in_full(interrupt)}".strip()) from None


def _compress_parser() -> _Parser:
    description = "Compress a model. The cell's body is the recipe: YAML, a preset's name or a file's path."
    parser = _Parser(prog="%%compress", usage="%(prog)s MODEL [flags]", description=description, add_help=False)
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a checkpoint folder or a variable of the notebook")
    parser.add_argument("--as", dest="variable", metavar="NAME", help="bind the Result to this variable")
    flags.add_compress_flags(parser)
    return parser


def _rerun_parser() -> _Parser:
    description = "Repeat a run from its record, and say whether the bytes are the same."
    parser = _Parser(prog="%recompress", usage="%(prog)s FOLDER [flags]", description=description, add_help=False)
    parser.add_argument("--as", dest="variable", metavar="NAME", help="bind the Result to this variable")
    flags.add_rerun_flags(parser)
    return parser


def _read_line(shell: Any, parser: _Parser, line: str) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Return the flags, with the notebook's variables in place of their names, and the keywords that they give."""
    try:
        args = parser.parse_args(shlex.split(line))
    except ValueError as error:
        raise UsageError(f"Cannot read the first line: {error}.") from None
    if args.variable is not None and (not args.variable.isidentifier() or keyword.iskeyword(args.variable)):
        raise UsageError(f"--as needs the name of a variable, and {args.variable!r} cannot be one.")
    for name in ("model", "dataset", "distill_teacher"):
        word = getattr(args, name)
        setattr(args, name, shell.user_ns.get(word, word))
    if getattr(args, "tasks", None):
        args.tasks = [shell.user_ns.get(word, word) for word in args.tasks]
    return args, {name: value for name, value in flags.keywords(args).items() if name != "variable"}


def _bind(shell: Any, args: argparse.Namespace, result: Any) -> Any:
    if args.variable:
        shell.user_ns[args.variable] = result
    return result


def _compress(shell: Any, line: str, cell: str) -> Any:
    args, keywords = _read_line(shell, _compress_parser(), line)
    recipe = wb.Recipe.load(cell)
    run = getattr(wb, call_for(recipe, keywords))
    if args.name is not None:
        free_name(args.name, args.output_dir)
    if hasattr(shell, "kernel"):  # A terminal has no widgets, and a run draws its own progress bar there.
        run = partial(_run_live, run)
    result = run(args.model, recipe, **keywords)
    if args.name is not None:
        result.rename(args.name)
    if (store := store_at(located())).listing:  # A widget has the list on show.
        store.refresh()
    return _bind(shell, args, result)


def _run_live(run: Callable[..., Any], model: Any, recipe: Any, **keywords: Any) -> Any:
    # A mistake is told before anything shows. The data is left for the run, since an iterator can be read only once.
    wb.plan(model, recipe, read_data=False, **keywords)
    log, progress, live, ended = RunLog(), html(), LiveView(), threading.Event()

    def take(message: Any) -> None:
        nonlocal log
        log = log.after(message)

    def draw(seconds: float | None = None) -> None:
        progress.value = progress_html(log, seconds=seconds)
        live.draw(log)

    def keep_drawing() -> None:
        while not ended.wait(TICK_SECONDS):
            draw()

    draw()
    display(styled(widgets.VBox([stylesheet(), panel("magic", progress, live)]), "wb"))
    (painter := threading.Thread(target=keep_drawing, daemon=True)).start()
    outcome: Outcome = "failed"
    result = None
    try:
        result = run(model, recipe, on_event=(recorder := Recorder(take)), **keywords)
        recorder.keep_for(result.folder)
        outcome = "done"
        return result
    except KeyboardInterrupt:
        outcome = "stopped"
        raise
    finally:
        ended.set()
        painter.join()
        log.outcome = outcome
        draw(result and result.seconds)
