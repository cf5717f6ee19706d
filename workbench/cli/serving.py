"""The commands `workbench serving` and `workbench bench`."""

import argparse
import json
from typing import Any

import workbench as wb
from workbench.cli import flags
from workbench.planning.runtimes import RUNTIMES

_OF_THE_PLAN = ("runtime", "tensor_parallel_size", "revision", "base_model", "trust_remote_code")


def add_serving_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("-r", "--recipe", metavar="R", help="judge what this preset or YAML file would make of MODEL")
    parser.add_argument("--memory", metavar="SIZE", help="that of each GPU, such as 24GB")
    parser.add_argument("--context", type=int, metavar="N", help="the tokens of a sequence (default: the model's most)")
    parser.add_argument("--runtime", choices=list(RUNTIMES), help="what serves it (default: its format's, or vllm)")
    parser.add_argument("--kv-cache-dtype", metavar="TYPE", help="such as fp8 or q8_0 (default: the model's)")
    parser.add_argument("--tensor-parallel-size", type=int, metavar="N", help="the GPUs that share it")
    flags.add_revision(parser)
    flags.add_base_model(parser)
    flags.add_remote_code(parser)
    flags.add_json(parser)


def run_serving(args: argparse.Namespace) -> int:
    given, model = flags.keywords(args), args.model
    if args.recipe is not None:
        recipe = wb.Recipe.load(args.recipe)  # First, so that a mistake in it is told before torch is imported.
        model = wb.plan(model, recipe, read_data=False, **{name: given[name] for name in _OF_THE_PLAN if name in given})
    flags.show(args, wb.serving(model, **given))
    return 0


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the compressed checkpoint, a GGUF file or a Hub id")
    base = parser.add_mutually_exclusive_group()
    base.add_argument("--base", metavar="MODEL", help="the original (default: the one that the run names)")
    base.add_argument("--no-base", dest="base", action="store_const", const=False, help="do not measure the original")
    parser.add_argument("--runtime", choices=("llama.cpp", "vllm"), help="(default: llama.cpp for GGUF, or else vllm)")
    parser.add_argument("--program", metavar="PATH", help="llama-bench, or the Python interpreter that has vLLM")
    parser.add_argument("--prompt-tokens", type=int, metavar="N", help="the length of the prompt (default: 512)")
    parser.add_argument("--new-tokens", type=int, metavar="N", help="the tokens to generate (default: 128)")
    parser.add_argument("--repeats", type=int, metavar="N", help="how often each is timed (default: 5)")
    examples = "a setting of the program, such as threads=4 or tensor_parallel_size=2; it may be repeated"
    parser.add_argument("--option", dest="options", action="append", type=_option, metavar="NAME=VALUE", help=examples)
    flags.add_revision(parser)
    flags.add_remote_code(parser)
    flags.add_json(parser)


def run_bench(args: argparse.Namespace) -> int:
    flags.show(args, wb.bench(args.folder, **flags.keywords(args) | {"options": dict(args.options or ())}))
    return 0


def _option(text: str) -> tuple[str, Any]:
    """A value is read as JSON if it can be, so that numbers and `true` keep their types."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, such as threads=4, in place of {text!r}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
