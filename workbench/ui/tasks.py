"""The functions that run in the worker. They are apart from their jobs so that it imports no notebook library."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.errors import ModelError, Notice, WorkbenchError, WorkbenchWarning
from workbench.processes import Report
from workbench.recipe.stages import call_for
from workbench.storage.side_files import RECORD
from workbench.ui.run_log import Recorder


def compress(report: Report, *, model: str, recipe: str, **keywords: Any) -> None:
    """Run the recipe, and report its events."""
    recorder = Recorder(report)
    recorder.keep_for(getattr(wb, call_for(recipe, keywords))(model, recipe, on_event=recorder, **keywords).folder)


def find_original(
    report: Report, *, run: Path, folders: Sequence[str], base_model: str | None = None
) -> dict[str, Any] | None:
    """Return the keywords of `preview` for a run's original: the model in its record, or one of the folders."""
    from workbench.api.record import read_record
    from workbench.models.adapters.opening import open_source
    from workbench.storage.adapter import with_base
    from workbench.storage.cache import weights_fingerprint

    record = read_record(run)
    source = record.source
    # A loaded model's fingerprint is that of its weights in memory, which may have another dtype than its files.
    is_trusted = not source.fingerprint or (record.settings and record.settings.loaded_dtype and not source.is_changed)
    models = [(source.name, source.revision), *((x, None) for x in folders if Path(x).exists())]
    for (name, revision), base in product(models, dict.fromkeys([source.base_model, base_model, None])):
        with suppress(WorkbenchError):
            checkpoint = open_source(with_base(name, base), revision=revision)
            if (is_trusted and name == source.name) or weights_fingerprint(checkpoint) == source.fingerprint:
                return {"base": name, "revision": revision, "base_model": base}
    return None


def preview(report: Report, *, base: str, base_model: str | None = None, **keywords: Any) -> Any:
    """Return the Answers, and report them as they grow."""
    from workbench.storage.adapter import with_base

    keywords["base"] = with_base(base, base_model)
    return wb.preview(on_update=lambda doing, answers: report((doing, answers)), **keywords)


def save(report: Report, *, run: Path, folder: Path, **keywords: Any) -> Any:
    """Save or export a run, and return the Verification of the saved folder."""
    from workbench.engine.saving import repack

    with _caught_warnings() as notices:
        (wb.export if "format" in keywords else repack)(run, folder, **keywords)
    report("Verifying the saved files…")
    return _verification(folder, notices)


def sensitivity(report: Report, *, model: str, **keywords: Any) -> Any:
    """Return the parts of a Sensitivity that can be pickled."""
    measured = wb.sensitivity(model, on_event=report, **keywords)
    return measured.estimates, measured.data


def importance(report: Report, *, model: str, **keywords: Any) -> Any:
    return wb.importance(model, on_event=report, **keywords)


def fit_with_cuts(report: Report, *, model: str, **keywords: Any) -> tuple[str, str]:
    """Return the recipe's YAML, and what its cut does if it has one."""
    from workbench.api.fit import best_fit

    fit = best_fit(model, cuts=True, on_event=report, **keywords)
    return fit.recipe.to_yaml(), fit.cut_description


def find_checkpoint(report: Report, *, source: str, has_base: bool) -> str:
    """Return the folder of a checkpoint that can join the run list."""
    from workbench.api.entries import read_entry

    entry = read_entry(source)
    if not entry.original and not has_base:
        raise ModelError(f"{source} does not say what it was made from. Put that model's id or folder in Model first.")
    return str(entry.folder)


def measure(report: Report, *, root: Path, **keywords: Any) -> dict[Path, Any]:
    """Measure the runs in the list, and return the Quality of each by its folder."""
    with chdir(root.parent):
        return _qualities(wb.compare(on_event=report, **keywords))


def write_report(
    report: Report, *, root: Path, selected: Path, failed: Sequence[str], **keywords: Any
) -> tuple[Any, dict[Path, Any]]:
    """Report on the runs that share the selected one's original. Return the Summary, and what `measure` does."""
    from workbench.api.compare import tabulate
    from workbench.api.entries import kept_entries

    with chdir(root.parent), _caught_warnings() as notices:
        entries, _ = kept_entries(root)
        originals = {entry.folder: entry.original and entry.original.identity for entry in entries}
        table = tabulate([x for x in entries if originals[x.folder] == originals.get(selected)], None, {}, None)
        table.failures = dict.fromkeys(failed, "")
        written = wb.report(table, on_event=report, **keywords)
    return replace(written.summary(), notices=notices), _qualities(written.comparison)


def _qualities(table: Any) -> dict[Path, Any]:
    return {entry.folder: entry.quality for entry in table.entries.values() if entry.quality}


def answer_in_turn(report: Report, **keywords: Any) -> None:
    """Report the name and the answers of one model after another."""
    from workbench.api import comparison

    for answers in comparison.answer_in_turn(**keywords):
        report(answers)


def inspect(report: Report, *, source: str, **keywords: Any) -> None:
    """Report a Summary of the model, and one of its run if it has a record."""
    try:
        report(replace(wb.inspect(source, **keywords).summary(), title=Path(source).name))
    except ModelError as error:
        raise ModelError(f"{error} Verify and Decompress may still work.") from None
    if (Path(source) / RECORD).is_file():
        report(wb.Result(source).summary())


def verify(report: Report, *, source: str) -> bool:
    """Report a Summary of the verification, and return whether the checkpoint is sound."""
    verification = _verification(source, [])
    report(verification.summary())
    return bool(verification)


def decompress(report: Report, *, source: str, folder: Path, **keywords: Any) -> bool:
    """Decompress, report a Summary of the verification, and return whether the output is sound."""
    with _caught_warnings() as notices:
        wb.decompress(source, folder, **keywords)
    verification = _verification(folder, notices)
    report(verification.summary())
    return bool(verification)


def rerun(report: Report, *, source: str, folder: Path, **keywords: Any) -> bool:
    """Report the run's events and then its Summary, and return whether the bytes are the same."""
    result = wb.rerun(source, folder, on_event=(recorder := Recorder(report)), **keywords)
    recorder.keep_for(result.folder)
    report(result.summary())
    return bool(result.is_identical)


def _verification(folder: str | Path, notices: list[Notice]) -> Any:
    verification = wb.verify(folder)
    return replace(verification, name=Path(folder).name, notices=[*notices, *verification.notices])


@contextmanager
def _caught_warnings() -> Iterator[list[Notice]]:
    """Nobody reads the worker's stderr, so a call's warnings have to travel with its result."""
    notices: list[Notice] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", WorkbenchWarning)
        yield notices
    notices += [Notice("warning", str(warning.message)) for warning in caught if warning.category is WorkbenchWarning]
