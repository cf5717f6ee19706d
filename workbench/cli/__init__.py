"""The `workbench` command. It imports torch only through the public call that it makes."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import workbench as wb
from workbench.cli import evidence, flags, serving
from workbench.cli.flags import keywords
from workbench.cli.lab import run_lab
from workbench.errors import WorkbenchError, in_full
from workbench.processes import collect_garbage_seldom

FAILED_VERIFICATION, MISTAKE, INTERRUPTED = 1, 2, 130
"""The exit statuses."""


def program() -> int:
    """`main` for a process of its own."""
    collect_garbage_seldom()
    try:
        return main()
    finally:
        gc.freeze()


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


def run_compress(args: argparse.Namespace, call: str | None = None) -> int:
    from workbench.recipe.stages import call_for
    from workbench.storage.runs import free_name

    recipe, given = wb.Recipe.load(args.recipe), keywords(args)
    if args.name is not None:
        free_name(args.name, args.output_dir)
    result = getattr(wb, call or call_for(recipe, given))(args.model, recipe, **given)
    if _is_rank_0():
        if args.name is not None:
            result.rename(args.name)
        flags.show(args, result)
    return 0


def run_rerun(args: argparse.Namespace) -> int:
    result = wb.rerun(args.folder, model=args.model, **keywords(args))
    if not _is_rank_0():
        return 0
    print(result)
    return 0 if result.is_identical else FAILED_VERIFICATION


def run_plan(args: argparse.Namespace) -> int:
    recipe = wb.Recipe.load(args.recipe)  # First, so that a mistake in it is told before torch is imported.
    plan = wb.plan(args.model, recipe, **keywords(args))
    print(plan)
    if args.layers:
        print(plan.layers.to_string(index=False))
    return 0


def run_fit(args: argparse.Namespace) -> int:
    """The recipe goes to standard output, unless a file is named, and its figures to standard error."""
    from workbench.api.fit import best_fit

    given = keywords(args)
    file, overwrite = given.pop("output", None), given.pop("overwrite", False)
    if file and not overwrite and os.path.lexists(file):
        raise WorkbenchError(f"{file} exists. Choose another name, or pass --overwrite.")
    fit = best_fit(args.model, **given)
    print(fit, file=sys.stderr)
    print(f"Wrote {fit.recipe.save(file)}" if file else fit.recipe.to_yaml().rstrip())
    return 0


def run_importance(args: argparse.Namespace) -> int:
    flags.show(args, wb.importance(args.model, **keywords(args)))
    return 0


def run_decompress(args: argparse.Namespace) -> int:
    print(f"Wrote {wb.decompress(args.folder, **keywords(args))}")
    return 0


def run_export(args: argparse.Namespace) -> int:
    given = keywords(args)
    print(f"Wrote {wb.export(args.folder, given.pop('output_dir'), **given)}")
    return 0


def run_inspect(args: argparse.Namespace) -> int:
    print(wb.inspect(args.model, **keywords(args)))
    return 0


def run_verify(args: argparse.Namespace) -> int:
    verification = wb.verify(args.folder)
    print(verification)
    return 0 if verification.ok else FAILED_VERIFICATION


def run_cache(args: argparse.Namespace) -> int:
    cache = wb.cache()
    if args.clear:
        cache.clear()
    flags.show(args, cache)
    return 0


def _is_rank_0() -> bool:
    """Under torchrun, only rank 0 prints."""
    return os.environ.get("RANK", "0") == "0"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Prune, quantize and distil language models.")
    parser.add_argument("--version", action="version", version=f"workbench {wb.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], does: str, **more: Any) -> argparse.ArgumentParser:
        added = choices.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.", **more)
        added.set_defaults(command=run)
        return added

    compress = command("compress", run_compress, "apply a recipe to a model, and save the checkpoint")
    flags.add_model_and_recipe(compress)
    flags.add_compress_flags(compress)
    flags.add_json(compress)

    train = command("train", partial(run_compress, call="train"), "run a recipe that distils or fine-tunes")
    flags.add_model_and_recipe(train)
    flags.add_compress_flags(train)
    flags.add_json(train)

    flags.add_rerun_flags(command("rerun", run_rerun, "repeat a run; the exit status is 1 if the bytes differ"))

    plan = command("plan", run_plan, "show what a recipe would do, without reading any weights")
    flags.add_model_and_recipe(plan)
    plan.add_argument("--layers", action="store_true", help="list every layer too")
    flags.add_plan_flags(plan)

    flags.add_fit_flags(command("fit", run_fit, "write the recipe that loses least within a size"))
    flags.add_importance_flags(command("importance", run_importance, "measure how much each block and expert matters"))

    evidence.add_evaluate_flags(
        command("evaluate", evidence.run_evaluate, "measure KL, perplexity and task accuracy against the original")
    )
    evidence.add_compare_flags(command("compare", evidence.run_compare, "list checkpoints by size and quality"))
    evidence.add_sweep_flags(command("sweep", evidence.run_sweep, "run a list or a grid of recipes, and compare them"))
    evidence.add_report_flags(
        command("report", evidence.run_report, "write a page that says which run to ship and why")
    )
    serving.add_serving_flags(
        command("serving", serving.run_serving, "tell whether a model fits a card, and how often")
    )
    serving.add_bench_flags(command("bench", serving.run_bench, "measure tokens a second in llama.cpp or vLLM"))

    decompress = command("decompress", run_decompress, "turn a compressed checkpoint into a dense one")
    decompress.add_argument("folder", metavar="FOLDER", help="the compressed checkpoint, or an adapter to merge")
    flags.add_base_model(decompress)
    flags.add_remote_code(decompress)
    flags.add_output_flags(decompress, "the folder to write", required=True)
    flags.add_shard_size(decompress)

    export = command("export", run_export, "write a checkpoint as GGUF or MLX, with its weights as they are")
    export.add_argument("folder", metavar="MODEL", help=flags.MODEL_HELP)
    export.add_argument("--format", choices=("gguf", "mlx"), help="(default: gguf, if the output ends in .gguf)")
    flags.add_revision(export)
    flags.add_base_model(export)
    flags.add_output_flags(export, "the folder or the .gguf file to write", required=True)
    flags.add_shard_size(export)

    inspect = command("inspect", run_inspect, "describe a model, without reading its weights")
    inspect.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add_revision(inspect)
    flags.add_base_model(inspect)
    flags.add_remote_code(inspect)

    verify = command("verify", run_verify, "check a saved checkpoint; the exit status is 1 if it has problems")
    verify.add_argument("folder", metavar="FOLDER", help="the checkpoint")

    cache = command("cache", run_cache, "show how much earlier runs have kept for later ones")
    cache.add_argument("--clear", action="store_true", help="delete it")
    flags.add_json(cache)

    # No word can begin with a null character, so every flag passes through to JupyterLab.
    lab = command("lab", run_lab, "start JupyterLab, with any of its own flags", prefix_chars="\0", add_help=False)
    lab.add_argument("words", nargs="*")
    return parser
