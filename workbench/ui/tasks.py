"""What the child process is asked to do. Each task gets a function through which to report as it goes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.errors import ModelError, Notice, WorkbenchWarning
from workbench.recipe.stages import call_for
from workbench.storage.side_files import RECORD

Report = Callable[[Any], None]


def compress(report: Report, *, model: str, recipe: str, **keywords: Any) -> None:
    getattr(wb, call_for(recipe, keywords))(model, recipe, on_event=report, **keywords)


def preview(report: Report, **keywords: Any) -> Any:
    return wb.preview(on_update=lambda doing, answers: report((doing, answers)), **keywords)


def weigh(report: Report, *, model: str, **keywords: Any) -> Any:
    found = wb.sensitivity(model, on_event=report, **keywords)
    return found.estimates, found.data


def admit(report: Report, *, source: str, has_base: bool) -> str:
    """The folder of a checkpoint that can join the runs."""
    from workbench.api.compare import read_entry

    if not (entry := read_entry(source)).original and not has_base:
        raise ModelError(f"{source} does not say what it was made from. Put that model's id or folder in Model first.")
    return str(entry.folder)


def measure(report: Report, *, where: Path, **keywords: Any) -> None:
    """The figures reach the kernel through the cache."""
    with chdir(where):
        wb.compare(on_event=report, **keywords)


def answer(report: Report, **keywords: Any) -> None:
    from workbench.api.compare import answer_in_turn

    for answers in answer_in_turn(**keywords):
        report(answers)


def save(report: Report, *, run: Path, folder: Path, **keywords: Any) -> Any:
    """Returns the Verification of the saved folder."""
    with _warnings() as notices:
        wb.Result(run).save(folder, **keywords)
    report("Verifying the saved files…")
    return _verified(folder, notices)


def inspect(report: Report, *, source: str, **keywords: Any) -> None:
    """This and the tasks below report Summaries."""
    try:
        report(replace(wb.inspect(source, **keywords).summary(), title=Path(source).name))
    except ModelError as error:
        raise ModelError(f"{error} Verify and Decompress may still work.") from None
    if (Path(source) / RECORD).is_file():
        report(wb.Result(source).summary())


def verify(report: Report, *, source: str) -> bool:
    report((verification := _verified(source, [])).summary())
    return bool(verification)


def decompress(report: Report, *, source: str, folder: Path, overwrite: bool) -> bool:
    with _warnings() as notices:
        wb.decompress(source, folder, overwrite=overwrite)
    report((verification := _verified(folder, notices)).summary())
    return bool(verification)


def rerun(report: Report, *, source: str, folder: Path, **keywords: Any) -> bool:
    """It reports the run's events first."""
    report((result := wb.rerun(source, folder, on_event=report, **keywords)).summary())
    return bool(result.is_identical)


def _verified(folder: str | Path, notices: list[Notice]) -> Any:
    found = wb.verify(folder)
    return replace(found, name=Path(folder).name, notices=[*notices, *found.notices])


@contextmanager
def _warnings() -> Iterator[list[Notice]]:
    """Nobody reads the child's stderr, so what a call warns of has to travel with its result."""
    notices: list[Notice] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", WorkbenchWarning)
        yield notices
    notices += [Notice("warning", str(found.message)) for found in caught if found.category is WorkbenchWarning]
