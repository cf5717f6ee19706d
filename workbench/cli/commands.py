"""What each command does. It returns the exit status, and imports torch only through the public call that it makes."""

import argparse
import os
import sys

import workbench as wb
from workbench.cli.flags import keywords
from workbench.errors import WorkbenchError

FAILED_VERIFICATION = 1


def compress(args: argparse.Namespace, call: str | None = None) -> int:
    from workbench.recipe.legs import call_for

    recipe, given = wb.Recipe.load(args.recipe), keywords(args)
    result = getattr(wb, call or call_for(recipe, given))(args.model, recipe, **given)
    if os.environ.get("RANK", "0") == "0":
        print(result)
    return 0


def rerun(args: argparse.Namespace) -> int:
    result = wb.rerun(args.folder, model=args.model, **keywords(args))
    if os.environ.get("RANK", "0") != "0":
        return 0
    print(result)
    return 0 if result.is_identical else FAILED_VERIFICATION


def plan(args: argparse.Namespace) -> int:
    plan = wb.plan(args.model, wb.Recipe.load(args.recipe), **keywords(args))
    print(plan)
    if args.layers:
        print(plan.layers.to_string(index=False))
    return 0


def fit(args: argparse.Namespace) -> int:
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


def compare(args: argparse.Namespace) -> int:
    given = keywords(args)
    print(wb.compare(given.pop("runs") or None, **given).text())
    return 0


def decompress(args: argparse.Namespace) -> int:
    print(f"Wrote {wb.decompress(args.folder, **keywords(args))}")
    return 0


def verify(args: argparse.Namespace) -> int:
    verification = wb.verify(args.folder)
    print(verification)
    return 0 if verification.ok else FAILED_VERIFICATION


def evaluate(args: argparse.Namespace) -> int:
    print(wb.evaluate(args.folder, **keywords(args)))
    return 0
