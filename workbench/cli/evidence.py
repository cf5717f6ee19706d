"""The commands that measure and compare: `evaluate`, `compare`, `sweep` and `report`."""

import argparse
from typing import Any

import workbench as wb
from workbench.cli import flags
from workbench.cli.flags import keywords
from workbench.errors import WorkbenchError

SOME_FAILED = 1


def add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the compressed checkpoint")
    _add_measuring_flags(parser)


def run_evaluate(args: argparse.Namespace) -> int:
    flags.show(args, wb.evaluate(args.folder, **keywords(args)))
    return 0


def add_compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="FOLDER", help="(default: those in ./workbench-runs)")
    _add_measuring_flags(parser)


def run_compare(args: argparse.Namespace) -> int:
    given = keywords(args)
    _show_table(args, wb.compare(given.pop("runs") or None, **given))
    return 0


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    recipes = "presets or YAML files (default with --grid: w4a16)"
    parser.add_argument("-r", "--recipe", nargs="+", action="extend", metavar="R", help=recipes)
    axis = "try every recipe with each of these values, as in group_size=32,64; it may be repeated"
    parser.add_argument("--grid", action="append", metavar="SETTING=A,B", help=axis)
    flags.add_plan_flags(parser)
    flags.add_output_flags(parser, "the folder for the runs' folders (default: ./workbench-runs)", required=False)
    flags.add_json(parser)


def run_sweep(args: argparse.Namespace) -> int:
    from workbench.recipe.grid import typed_sweep

    given = keywords(args)
    if not args.recipe and not args.grid:
        raise WorkbenchError("There is nothing to sweep. Name recipes with --recipe, or settings with --grid.")
    table = wb.sweep(args.model, typed_sweep(args.recipe or [], given.pop("grid", [])), **given)
    _show_table(args, table)
    return SOME_FAILED if table.failures else 0


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    add_compare_flags(parser)
    page = parser.add_argument_group("report")
    page.add_argument("-o", "--output", dest="path", metavar="FILE", help="(default: report.html)")
    flags.add_switch(page, "--overwrite", "overwrite", True, "replace a FILE that is no earlier report")
    page.add_argument("--memory", metavar="SIZE", help="that of the card that a run must fit, such as 24GB")
    page.add_argument("--context", type=int, metavar="N", help="the tokens of a sequence on that card")
    page.add_argument("--max-kl", type=float, metavar="KL", help="the most KL that you accept")
    page.add_argument("--max-drop", type=float, metavar="SHARE", help="the most accuracy to lose (default: 0.02)")
    page.add_argument("--prompt", dest="prompts", action="append", metavar="TEXT", help="one for the samples")
    flags.add_switch(page, "--no-samples", "prompts", [], "generate nothing for the samples")
    flags.add_switch(page, "--chat", "chat", True, "send the prompts as chat messages")
    flags.add_switch(page, "--include-rows", "include_rows", True, "quote your held-out rows and flipped answers")


def run_report(args: argparse.Namespace) -> int:
    given = keywords(args)
    flags.show(args, wb.report(given.pop("runs") or None, **given))
    return 0


def _add_measuring_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", metavar="MODEL", help="the original (default: the one that the run record names)")
    parser.add_argument("--dataset", metavar="D", help="the text to measure on (default: the built-in held-out set)")
    flags.add_quality_flags(parser)
    flags.add_base_model(parser)
    flags.add_device(parser)
    flags.add_remote_code(parser)
    flags.add_json(parser)


def _show_table(args: argparse.Namespace, table: Any) -> None:
    print(flags.as_json(table.to_json_data()) if args.json else table.text())
