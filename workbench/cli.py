"""The `workbench` command. It turns flags into calls of the public functions, and imports torch only to make one."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import workbench as wb
from workbench.engine.budget.runtimes import RUNTIMES
from workbench.errors import WorkbenchError, in_full
from workbench.recipe.preset_files import presets

FAILED_VERIFICATION, MISTAKE, INTERRUPTED = 1, 2, 130

_MODEL_HELP = "a Hub id or a checkpoint folder"
_NOT_KEYWORDS = ("command", "model", "recipe", "folder", "layers")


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


def add_compress_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of `workbench compress` and `%%compress`, but for the model and the recipe."""
    _add_plan_flags(parser)
    _add_output_flags(parser, "the folder to write (default: a new one in ./workbench-runs)", required=False)
    parser.add_argument("--save-steps", type=int, metavar="N", help="steps between a training's saved states")
    _add_switch(parser, "--no-resume", "resume", False, "start over, even if a stopped run could be resumed")


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords. The rest are left out, so that the defaults are the functions' own."""
    return {name: value for name, value in vars(args).items() if value is not None and name not in _NOT_KEYWORDS}


def flags_for(given: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The words that give `compress` these keywords, and the keywords that no flag can give."""
    add_compress_flags(parser := argparse.ArgumentParser(add_help=False))
    flags = {action.dest: action for action in parser._actions}
    words, missing = [], []
    for name, value in given.items():
        value = ",".join(map(str, value)) if name == "device" and isinstance(value, list | tuple) else value
        if name not in flags or not isinstance(value, str | int | float | os.PathLike):
            missing.append(name)
        elif flags[name].nargs != 0:
            words += [flags[name].option_strings[0], str(value)]
        elif value == flags[name].const:
            words.append(flags[name].option_strings[0])
    return words, missing


def call_for(recipe: Any, given: Mapping[str, Any]) -> Literal["oneshot", "train"]:
    """The public function that runs this recipe with these keywords."""
    from workbench.recipe.legs import is_training

    return "train" if is_training(wb.Recipe.load(recipe), given) else "oneshot"


def _compress(args: argparse.Namespace, call: str | None = None) -> int:
    recipe, given = wb.Recipe.load(args.recipe), keywords(args)
    result = getattr(wb, call or call_for(recipe, given))(args.model, recipe, **given)
    if os.environ.get("RANK", "0") == "0":
        print(result)
    return 0


def _plan(args: argparse.Namespace) -> int:
    plan = wb.plan(args.model, wb.Recipe.load(args.recipe), **keywords(args))
    print(plan)
    if args.layers:
        print(plan.layers.to_string(index=False))
    return 0


def _fit(args: argparse.Namespace) -> int:
    """The recipe goes to standard output, unless a file is named, and its figures to standard error."""
    from workbench.engine.fit import best_fit

    given = keywords(args)
    file, overwrite = given.pop("output", None), given.pop("overwrite", False)
    if file and not overwrite and os.path.lexists(file):
        raise WorkbenchError(f"{file} exists. Choose another name, or pass --overwrite.")
    found = best_fit(args.model, **given)
    print(found, file=sys.stderr)
    print(f"Wrote {found.recipe.save(file)}" if file else found.recipe.to_yaml().rstrip())
    return 0


def _compare(args: argparse.Namespace) -> int:
    given = keywords(args)
    print(wb.compare(given.pop("runs") or None, **given).text())
    return 0


def _decompress(args: argparse.Namespace) -> int:
    print(f"Wrote {wb.decompress(args.folder, **keywords(args))}")
    return 0


def _verify(args: argparse.Namespace) -> int:
    verification = wb.verify(args.folder)
    print(verification)
    return 0 if verification.ok else FAILED_VERIFICATION


def _evaluate(args: argparse.Namespace) -> int:
    print(wb.evaluate(args.folder, **keywords(args)))
    return 0


def _lab(args: argparse.Namespace) -> int:
    """Become JupyterLab, so that Ctrl-C and the exit status are its own."""
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *_lab_defaults(args.words), *args.words])


def _lab_defaults(words: Sequence[str]) -> list[str]:
    """Serve a checkout's notebooks, unless told what to serve. The printed address then opens the quickstart too."""
    quickstart = Path(__file__).resolve().parents[1] / "notebooks" / "quickstart.ipynb"
    chosen = any(re.match(r"--(notebook-dir|\w+\.(root_dir|default_url))", word) for word in words)
    if chosen or not quickstart.is_file() or any(os.path.exists(word) for word in words):  # noqa: PTH110
        return []
    return [f"--ServerApp.root_dir={quickstart.parent}", f"--LabApp.default_url=/lab/tree/{quickstart.name}"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Prune, quantize and distil language models.")
    parser.add_argument("--version", action="version", version=f"workbench {wb.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], does: str, **more: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.", **more)
        added.set_defaults(command=run)
        return added

    compress = command("compress", _compress, "apply a recipe to a model, and save the checkpoint")
    _add_model_and_recipe(compress)
    add_compress_flags(compress)

    train = command("train", partial(_compress, call="train"), "run a recipe that distils or fine-tunes")
    _add_model_and_recipe(train)
    add_compress_flags(train)

    plan = command("plan", _plan, "show what a recipe would do, without reading any weights")
    _add_model_and_recipe(plan)
    plan.add_argument("--layers", action="store_true", help="list every layer too")
    _add_plan_flags(plan)

    _add_fit_flags(command("fit", _fit, "write the recipe that loses least within a size"))

    compare = command("compare", _compare, "list checkpoints by size and quality")
    compare.add_argument("runs", nargs="*", metavar="FOLDER", help="(default: those in ./workbench-runs)")
    compare.add_argument("--base", metavar="MODEL", help="the original (default: the one that the runs name)")
    compare.add_argument("--dataset", metavar="D", help="the text to measure all of them on")
    _add_device(compare)
    _add_remote_code(compare)

    decompress = command("decompress", _decompress, "turn a compressed checkpoint into a dense one")
    decompress.add_argument("folder", metavar="FOLDER", help="the compressed checkpoint")
    _add_output_flags(decompress, "the folder to write", required=True)
    _add_shard_size(decompress)

    verify = command("verify", _verify, "check a saved checkpoint; the exit status is 1 if it has problems")
    verify.add_argument("folder", metavar="FOLDER", help="the checkpoint")

    evaluate = command("evaluate", _evaluate, "measure KL divergence and perplexity against the original model")
    evaluate.add_argument("folder", metavar="FOLDER", help="the compressed checkpoint")
    evaluate.add_argument("--base", required=True, metavar="MODEL", help=f"the original: {_MODEL_HELP}")
    evaluate.add_argument("--dataset", metavar="D", help="the text to measure on (default: the built-in held-out set)")
    _add_device(evaluate)
    _add_remote_code(evaluate)

    # No word can begin with a null character, so every flag passes through to JupyterLab.
    lab = command("lab", _lab, "start JupyterLab, with any of its own flags", prefix_chars="\0", add_help=False)
    lab.add_argument("words", nargs="*")
    return parser


def _add_model_and_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    recipes = f"a YAML file, or a preset: {', '.join(presets())}"
    parser.add_argument("-r", "--recipe", required=True, metavar="R", help=recipes)


def _add_fit_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--size", help="the most that the weight files may take, such as 4GB")
    budget.add_argument("--bits", type=float, help="the most for each weight, on average, such as 4.5")
    parser.add_argument("--runtime", choices=list(RUNTIMES), help="what must load the result (default: vllm)")
    parser.add_argument("--widths", type=int, nargs="+", metavar="BITS", help="the only bits that a layer may get")
    _add_switch(parser, "--dense-table", "quantize_table", False, "leave the embedding table as it is")
    _add_switch(parser, "--no-cache", "cache", False, "weigh the layers again, and do not keep the result")
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write the recipe (default: print it)")
    _add_switch(parser, "--overwrite", "overwrite", True, "replace FILE")
    _add_run_flags(parser)
    _add_data_flags(parser)


def _add_run_flags(parser: argparse.ArgumentParser) -> argparse._ActionsContainer:
    run = parser.add_argument_group("model and run")
    run.add_argument("--revision", metavar="REV", help="a branch, tag or commit of the model on the Hub")
    _add_remote_code(run)
    _add_device(run)
    run.add_argument("--max-memory", metavar="SIZE", help="the most RAM to use, such as 8GB")
    return run


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    data = parser.add_argument_group("calibration data")
    data.add_argument("--dataset", metavar="D", help="a file, a folder or a Hub dataset (default: the built-in set)")
    data.add_argument("--samples", dest="num_calibration_samples", type=int, metavar="N", help="rows to calibrate on")
    data.add_argument("--seq-len", dest="max_seq_length", type=int, metavar="N", help="the most tokens in a row")
    data.add_argument("--batch-size", type=int, metavar="N", help="rows in one forward pass")
    data.add_argument("--dataset-config", dest="dataset_config_name", metavar="NAME", help="a dataset's configuration")
    data.add_argument("--splits", metavar="SPLIT", help="the split to read, such as 'train[:512]'")
    data.add_argument("--text-column", metavar="NAME", help="the column that holds the text")
    _add_switch(data, "--concatenate", "concatenate_data", True, "join the rows, then cut them to equal lengths")
    _add_switch(data, "--shuffle", "shuffle_calibration_samples", True, "draw the rows at random")
    data.add_argument("--seed", type=int, metavar="N", help="the seed of --shuffle")


def _add_plan_flags(parser: argparse.ArgumentParser) -> None:
    run = _add_run_flags(parser)
    run.add_argument("--stage", metavar="NAME", help="run only this stage of the recipe")
    run.add_argument("--effort", choices=("fast", "default", "best"), help="for every step of the recipe that has one")
    _add_switch(run, "--no-evaluate", "evaluate", False, "do not measure quality")
    run.add_argument("--evaluation-tokens", type=int, metavar="N", help="tokens to measure quality on (default: 4096)")
    _add_data_flags(parser)

    training = parser.add_argument_group("training, on the same data")
    teachers = "the model to distil from (default: the uncompressed source)"
    training.add_argument("--teacher", dest="distill_teacher", metavar="MODEL", help=teachers)
    training.add_argument("--max-steps", type=int, metavar="N", help="updates of the weights")
    training.add_argument("--epochs", dest="num_train_epochs", type=float, metavar="N", help="passes over the data")
    training.add_argument("--learning-rate", type=float, metavar="RATE", help="(default: by the size of the weights)")
    rows, passes = "per_device_train_batch_size", "gradient_accumulation_steps"
    training.add_argument("--train-batch-size", dest=rows, type=int, metavar="N", help="rows in one forward pass")
    training.add_argument("--accumulate", dest=passes, type=int, metavar="N", help="forward passes for one update")
    training.add_argument("--mixed-precision", choices=("no", "bf16", "fp16"), help="(default: bf16 where it is fast)")
    _add_switch(training, "--blockwise", "blockwise", True, "train one block at a time, in little memory")
    _add_switch(training, "--gradient-checkpointing", "gradient_checkpointing", True, "trade time for memory")

    storage = parser.add_argument_group("storage")
    _add_shard_size(storage)
    _add_switch(storage, "--dense", "save_compressed", False, "save the changed weights unpacked, at full size")
    storage.add_argument("--sparse-format", metavar="FORMAT", help="'bitmask' leaves pruned weights out of the files")


def _add_output_flags(parser: argparse.ArgumentParser, description: str, *, required: bool) -> None:
    output = parser.add_argument_group("output")
    output.add_argument("-o", "--output-dir", metavar="DIR", required=required, help=description)
    _add_switch(output, "--overwrite", "overwrite", True, "replace a checkpoint that is already in DIR")


def _add_device(group: argparse._ActionsContainer) -> None:
    group.add_argument("--device", help="such as cpu, cuda:1 or cuda:0,cuda:1 (default: a GPU if there is one)")


def _add_remote_code(group: argparse._ActionsContainer) -> None:
    _add_switch(group, "--trust-remote-code", "trust_remote_code", True, "run the code that comes with the model")


def _add_shard_size(group: argparse._ActionsContainer) -> None:
    group.add_argument("--max-shard-size", metavar="SIZE", help="the largest weight file, such as 500MB")


def _add_switch(group: argparse._ActionsContainer, flag: str, keyword: str, value: bool, description: str) -> None:
    group.add_argument(flag, dest=keyword, action="store_const", const=value, help=description)
