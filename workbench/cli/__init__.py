"""The `workbench` command."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import workbench as wb
from workbench.cli import commands, flags
from workbench.cli.lab import start_lab
from workbench.errors import WorkbenchError, in_full

MISTAKE, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        args = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            return args.command(args)
    except WorkbenchError as error:
        print(f"workbench: error: {in_full(error)}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt as interrupt:
        if notes := in_full(interrupt):
            print(f"workbench: stopped. {notes}", file=sys.stderr)
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Prune, quantize and distil language models.")
    parser.add_argument("--version", action="version", version=f"workbench {wb.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], does: str, **more: Any) -> argparse.ArgumentParser:
        added = choices.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.", **more)
        added.set_defaults(command=run)
        return added

    compress = command("compress", commands.compress, "apply a recipe to a model, and save the checkpoint")
    flags.add_model_and_recipe(compress)
    flags.add_compress_flags(compress)

    train = command("train", partial(commands.compress, call="train"), "run a recipe that distils or fine-tunes")
    flags.add_model_and_recipe(train)
    flags.add_compress_flags(train)

    flags.add_rerun_flags(command("rerun", commands.rerun, "repeat a run; the exit status is 1 if the bytes differ"))

    plan = command("plan", commands.plan, "show what a recipe would do, without reading any weights")
    flags.add_model_and_recipe(plan)
    plan.add_argument("--layers", action="store_true", help="list every layer too")
    flags.add_plan_flags(plan)

    flags.add_fit_flags(command("fit", commands.fit, "write the recipe that loses least within a size"))

    compare = command("compare", commands.compare, "list checkpoints by size and quality")
    compare.add_argument("runs", nargs="*", metavar="FOLDER", help="(default: those in ./workbench-runs)")
    compare.add_argument("--base", metavar="MODEL", help="the original (default: the one that the runs name)")
    compare.add_argument("--dataset", metavar="D", help="the text to measure all of them on")
    flags.add_device(compare)
    flags.add_remote_code(compare)

    decompress = command("decompress", commands.decompress, "turn a compressed checkpoint into a dense one")
    decompress.add_argument("folder", metavar="FOLDER", help="the compressed checkpoint")
    flags.add_output_flags(decompress, "the folder to write", required=True)
    flags.add_shard_size(decompress)

    verify = command("verify", commands.verify, "check a saved checkpoint; the exit status is 1 if it has problems")
    verify.add_argument("folder", metavar="FOLDER", help="the checkpoint")

    evaluate = command("evaluate", commands.evaluate, "measure KL divergence and perplexity against the original model")
    evaluate.add_argument("folder", metavar="FOLDER", help="the compressed checkpoint")
    evaluate.add_argument("--base", required=True, metavar="MODEL", help=f"the original: {flags.MODEL_HELP}")
    evaluate.add_argument("--dataset", metavar="D", help="the text to measure on (default: the built-in held-out set)")
    flags.add_device(evaluate)
    flags.add_remote_code(evaluate)

    # No word can begin with a null character, so every flag passes through to JupyterLab.
    lab = command("lab", start_lab, "start JupyterLab, with any of its own flags", prefix_chars="\0", add_help=False)
    lab.add_argument("words", nargs="*")
    return parser
