"""The flags that the commands and `%%compress` share, and the keywords that they stand for."""

import argparse
import json
import os
from collections.abc import Mapping
from typing import Any

from workbench.errors import WorkbenchError
from workbench.planning.runtimes import RUNTIMES
from workbench.recipe.sources import presets

MODEL_HELP = "a Hub id, a GGUF file, or the folder of a checkpoint or an adapter"
_EFFORTS = ("fast", "default", "best", "max")
_OF_TASKS = {"scoring": "scoring", "task_rows": "limit"}
_NOT_KEYWORDS = ("command", "model", "recipe", "folder", "layers", "name", "json")


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that were given, as keywords. The rest are left out, so the functions' own defaults hold."""
    given = {name: value for name, value in vars(args).items() if value is not None and name not in _NOT_KEYWORDS}
    of_tasks = {name: given.pop(flag) for flag, name in _OF_TASKS.items() if flag in given}
    if of_tasks and "tasks" not in given:
        raise WorkbenchError("--scoring and --task-rows are for tasks. Name one with --task, or leave them out.")
    return given | {"tasks": [{"source": task, **of_tasks} for task in given["tasks"]]} if of_tasks else given


def show(args: argparse.Namespace, thing: Any) -> None:
    """Print a command's result, for a person or as JSON."""
    print(as_json(thing.to_dict()) if args.json else thing)


def as_json(data: Any) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(data, default=os.fspath), parse_constant=lambda _: None), indent=2)


def flags_for(given: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the words that give `compress` these keywords, and the keywords that no flag can give."""
    parser = argparse.ArgumentParser(add_help=False)
    add_compress_flags(parser)
    words, missing = [], []
    for name, value in given.items():
        if name == "device" and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if name in ("max_shard_size", "max_memory") and isinstance(value, int) and value < 10**6:
            value = f"{value}B"
        flags = [action for action in parser._actions if action.dest == name]
        if name == "tasks" and isinstance(value, list | tuple) and all(isinstance(x, str | os.PathLike) for x in value):
            words += [word for task in value for word in ("--task", str(task))]
        elif not flags or not isinstance(value, str | int | float | os.PathLike):
            missing.append(name)
        elif flags[0].nargs != 0:
            words += [flags[0].option_strings[0], str(value)]
        else:
            words += [flag.option_strings[0] for flag in flags if value == flag.const]
    return words, missing


def add_model_and_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    recipes = f"a YAML file, or a preset: {', '.join(presets())}"
    parser.add_argument("-r", "--recipe", required=True, metavar="R", help=recipes)


def add_compress_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `workbench compress` and `%%compress`, but for the model and the recipe."""
    add_plan_flags(parser)
    add_output_flags(
        parser, "the folder or .gguf file to write (default: a folder in ./workbench-runs)", required=False
    )
    parser.add_argument("--name", help="what the widget and `compare` call the run (default: its folder's name)")
    parser.add_argument("--save-steps", type=int, metavar="N", help="steps between a training's saved states")
    add_switch(parser, "--no-resume", "resume", False, "start over, even if a stopped run could be resumed")


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    run = _add_run_flags(parser)
    run.add_argument("--stage", metavar="NAME", help="run only this stage of the recipe")
    run.add_argument("--effort", choices=_EFFORTS, help="for every step of the recipe that has one")
    add_switch(run, "--no-cache", "cache", False, "neither read nor write the cache")
    add_switch(run, "--no-evaluate", "evaluate", False, "do not measure quality")
    add_quality_flags(run)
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
    add_switch(training, "--blockwise", "blockwise", True, "train one block at a time, in little memory")
    add_switch(training, "--gradient-checkpointing", "gradient_checkpointing", True, "trade time for memory")

    storage = parser.add_argument_group("storage")
    storage.add_argument("--runtime", choices=list(RUNTIMES), help="what must read the output (default: the recipe's)")
    storage.add_argument("--tensor-parallel-size", type=int, metavar="N", help="the ranks of the server that reads it")
    add_shard_size(storage)
    add_switch(storage, "--dense", "save_compressed", False, "save the changed weights unpacked, at full size")
    storage.add_argument("--sparse-format", metavar="FORMAT", help="'bitmask' leaves pruned weights out of the files")


def add_rerun_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `workbench rerun` and `%recompress`."""
    parser.add_argument("folder", metavar="FOLDER", help="the output of a run")
    parser.add_argument("--model", metavar="MODEL", help="the run's model, if it has moved or is not known")
    parser.add_argument("--dataset", metavar="D", help="the same for its data")
    parser.add_argument("--teacher", dest="distill_teacher", metavar="MODEL", help="the same for a training's teacher")
    add_base_model(parser)
    parser.add_argument("--device", help="(default: the run's)")
    add_remote_code(parser)
    add_output_flags(parser, "the folder to write (default: a new one in ./workbench-runs)", required=False)


def add_fit_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--size", help="the most that the weight files may take, such as 4GB")
    budget.add_argument("--bits", type=float, help="the most for each weight, on average, such as 4.5")
    budget.add_argument("--memory", metavar="SIZE", help="that of the card that will serve it, such as 24GB")
    parser.add_argument("--context", type=int, metavar="N", help="with --memory, the tokens of a sequence")
    parser.add_argument("--kv-cache-dtype", metavar="TYPE", help="with --memory, such as fp8 or q8_0")
    parser.add_argument("--runtime", choices=list(RUNTIMES), help="what must load the result (default: vllm)")
    parser.add_argument("--widths", type=int, nargs="+", metavar="BITS", help="the only bits that a layer may get")
    parser.add_argument("--effort", choices=_EFFORTS, help="that of the recipe (default: best)")
    add_switch(parser, "--dense-table", "quantize_table", False, "leave the embedding table as it is")
    add_switch(parser, "--cuts", "cuts", True, "also try removing experts, neurons or blocks")
    add_switch(parser, "--no-cache", "cache", False, "weigh the layers again, and do not keep the result")
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write the recipe (default: print it)")
    add_switch(parser, "--overwrite", "overwrite", True, "replace FILE")
    _add_run_flags(parser)
    _add_data_flags(parser)


def add_importance_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_json(parser)
    _add_run_flags(parser)
    _add_data_flags(parser)


def _add_run_flags(parser: argparse.ArgumentParser) -> argparse._ActionsContainer:
    run = parser.add_argument_group("model and run")
    add_revision(run)
    add_base_model(run)
    add_remote_code(run)
    add_device(run)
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
    add_switch(data, "--concatenate", "concatenate_data", True, "join the rows, then cut them to equal lengths")
    add_switch(data, "--shuffle", "shuffle_calibration_samples", True, "draw at random also from a stream")
    add_switch(data, "--no-shuffle", "shuffle_calibration_samples", False, "take the first rows, in order")
    data.add_argument("--seed", type=int, metavar="N", help="the seed with which rows are drawn")


def add_output_flags(parser: argparse.ArgumentParser, description: str, *, required: bool) -> None:
    output = parser.add_argument_group("output")
    output.add_argument("-o", "--output-dir", metavar="DIR", required=required, help=description)
    add_switch(output, "--overwrite", "overwrite", True, "replace a checkpoint that is already in DIR")


def add_quality_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--evaluation-tokens", type=int, metavar="N", help="tokens to measure quality on (default: 4096)"
    )
    task = "a file of prompts and answers, or an lm-eval task; it may be repeated"
    group.add_argument("--task", dest="tasks", action="append", metavar="FILE_OR_NAME", help=task)
    scorings = ("exact", "contains", "numeric", "choice")
    group.add_argument("--scoring", choices=scorings, help="how a file's answers are judged (default: by their kind)")
    group.add_argument("--task-rows", type=int, metavar="N", help="the most rows of each task to answer")


def add_json(group: argparse._ActionsContainer) -> None:
    group.add_argument("--json", action="store_true", help="print the result as JSON")


def add_revision(group: argparse._ActionsContainer) -> None:
    group.add_argument("--revision", metavar="REV", help="a branch, tag or commit of the model on the Hub")


def add_base_model(group: argparse._ActionsContainer) -> None:
    group.add_argument("--base-model", metavar="MODEL", help="what to merge an adapter into, if its base has moved")


def add_device(group: argparse._ActionsContainer) -> None:
    group.add_argument("--device", help="such as cpu, cuda:1 or cuda:0,cuda:1 (default: a GPU if there is one)")


def add_remote_code(group: argparse._ActionsContainer) -> None:
    add_switch(group, "--trust-remote-code", "trust_remote_code", True, "run the code that comes with the model")


def add_shard_size(group: argparse._ActionsContainer) -> None:
    group.add_argument("--max-shard-size", metavar="SIZE", help="the largest weight file, such as 500MB")


def add_switch(group: argparse._ActionsContainer, flag: str, keyword: str, value: object, description: str) -> None:
    group.add_argument(flag, dest=keyword, action="store_const", const=value, help=description)
