"""`wb.compare`: measures finished checkpoints on the same tokens and tasks."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from itertools import tee
from pathlib import Path
from typing import Any

import pandas
from pydantic import TypeAdapter, ValidationError

from workbench.api.accuracy import measure_tasks, read_tasks
from workbench.api.comparison import Comparison
from workbench.api.entries import Entry, against, kept_entries, open_original, read_entry
from workbench.api.evaluate import evaluate
from workbench.api.result import Result
from workbench.engine.events import Event, Listener, Progress
from workbench.engine.outputs import Original
from workbench.engine.reporter import evaluating, listening
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.models.adapters.opening import open_source
from workbench.quality.figures import Quality
from workbench.storage.cache import digest, library_versions, recall, remember, weights_identity
from workbench.storage.runs import RUNS
from workbench.storage.source import as_path

_LOADING_KEYWORDS = ("device", "trust_remote_code")
"""The keywords of `evaluate` that do not change the text that is measured on."""


def compare(
    runs: Iterable[Any] | None = None,
    base: str | os.PathLike[str] | None = None,
    dataset: Any = None,
    *,
    tasks: Any = None,
    measure: bool = True,
    on_event: Listener | None = None,
    base_model: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> "Comparison":
    """Return a DataFrame of size, KL, accuracy, time and memory, with the original as a baseline.

    Runs are paired on the same tokens. `verdict` is "better", "worse" or "cannot tell", against the run in `against`.

    Args:
        runs: results, folders or Hub ids, also of other tools. Left out, what ./workbench-runs keeps.
        base: the original. Left out, the one that each run record names; other tools' checkpoints share that.
        dataset: the text to measure on. Left out, the recorded figures stand if all are from one text. Otherwise the
            built-in held-out text is used, and its figures are cached.
        tasks: those of `evaluate`. Every model's answers are cached.
        measure: False shows only the figures that are recorded or cached.
        base_model: if `base` is an adapter, the model to merge it into in place of the one that it names.
        keywords: those of `evaluate`.
    """
    if base is None and base_model is not None:
        raise WorkbenchError("base_model is for an adapter that is the original. Name that with base= (--base).")
    keywords |= {} if dataset is None else {"dataset": dataset}
    tasks, entries = read_tasks(tasks), entries_of(runs)
    with listening(on_event) if measure else nullcontext() as listener:
        return tabulate(entries, base, keywords, listener, base_model, tasks)


def entries_of(runs: Any) -> list[Entry]:
    """`runs` may also be an earlier table, or some of its rows."""
    if runs is None:
        entries, problems = kept_entries()
        for problem in problems:
            warnings.warn(problem, WorkbenchWarning, stacklevel=3)
    elif isinstance(runs, Comparison):
        entries = [replace(entry, name=name) for name, entry in runs.entries.items()]
    elif isinstance(runs, pandas.DataFrame) and "folder" in runs:
        entries = list(map(read_entry, runs["folder"].dropna()))
    else:
        is_one = isinstance(runs, Result | str | os.PathLike) or not isinstance(runs, Iterable)
        entries = [read_entry(run) for run in ([runs] if is_one else runs)]
    if not entries:
        raise WorkbenchError(f"There is nothing to compare. Pass results or folders, or make runs in ./{RUNS}.")
    return entries


def tabulate(
    entries: list[Entry],
    base: Any,
    keywords: dict[str, Any],
    listener: Listener | None,
    base_model: Any = None,
    tasks: Sequence[Any] = (),
) -> "Comparison":
    """Groups the entries by their original, and measures each group on one text. Without a `listener`, none is."""
    entries = list({entry.folder: entry for entry in entries}.values())
    known = {entry.original.identity: entry.original for entry in entries if entry.original}
    if base is not None:
        original = Original.named(base if isinstance(base, str) else as_path(base), None, base_model)
        entries = [against(entry, original) for entry in entries]
    elif len(known) == 1:
        # Only another tool's checkpoint may be taken to share it. Of ours, the record would have named it.
        shared = next(iter(known.values()))
        entries = [against(x, x.original or shared) if x.original or x.seconds is None else x for x in entries]
    groups: dict[object, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.original and entry.original.identity, []).append(entry)
    if listener and None in groups:
        raise WorkbenchError(
            f"{groups[None][0].folder} does not say what it was made from. Name the original with base=."
        )

    def listener_for(entry: Entry) -> Listener | None:
        """Its progress names the run."""

        def tell(event: Event) -> None:
            assert listener
            if isinstance(event, Progress):
                event = replace(event, detail=", ".join(filter(None, (entry.name, event.detail))))
            listener(event)

        return tell if listener else None

    loading = {key: keywords[key] for key in _LOADING_KEYWORDS if key in keywords}
    measured = [_measure_group(group, keywords, listener_for) for group in groups.values()]
    if tasks:
        measured = [[_with_tasks(x, tasks, loading, listener_for(x)) for x in group] for group in measured]
    return Comparison.of(measured, loading)


def _measure_group(
    entries: Sequence[Entry], keywords: Mapping[str, Any], listener_for: Callable[[Entry], Listener | None]
) -> list[Entry]:
    """Returns the entries with their quality on one text. Without a listener, nothing new is measured."""
    first = entries[0].quality
    if _is_default_text(keywords) and first and all(x.quality and x.quality.has_same_rows(first) for x in entries):
        return list(entries)
    keywords, qualities = dict(keywords), dict[Path, Quality | None]()
    # The first measurement shows which recorded figures are from the same text, and need not be measured again.
    for entry in sorted(entries, key=lambda entry: bool(entry.quality and entry.quality.row_damage)):
        reference = next(filter(None, qualities.values()), None)
        if reference and entry.quality and entry.quality.row_damage and entry.quality.has_same_rows(reference):
            qualities[entry.folder] = entry.quality
        elif entry.original:
            own = dict(keywords)
            if isinstance(keywords.get("dataset"), Iterator):
                own["dataset"], keywords["dataset"] = tee(keywords["dataset"])
            quality = _measure(entry, entry.original, own, listener_for(entry))
            qualities[entry.folder] = quality and replace(quality, tasks=entry.quality.tasks if entry.quality else {})
    return [replace(entry, quality=qualities.get(entry.folder) or entry.quality) for entry in entries]


def _with_tasks(entry: Entry, tasks: Sequence[Any], loading: dict[str, Any], listener: Listener | None) -> Entry:
    """Adds these tasks to those that the run has recorded. Without a listener, only cached answers count."""
    if not entry.quality or not entry.original:
        return entry
    trusts = loading.get("trust_remote_code", False)
    checkpoints = open_source(entry.folder, trust_remote_code=trusts), open_original(entry.original, trusts)
    progress = evaluating(listener or (lambda _: None))
    results = measure_tasks(tasks, *checkpoints, progress=progress, cached_only=not listener, **loading)
    return replace(entry, quality=replace(entry.quality, tasks=entry.quality.tasks | results))


def _is_default_text(keywords: Mapping[str, Any]) -> bool:
    return all(key in _LOADING_KEYWORDS for key in keywords)


def _measure(
    entry: Entry, original: Original, keywords: Mapping[str, Any], listener: Listener | None
) -> Quality | None:
    """Evaluates a checkpoint. Figures on the built-in text are cached for as long as both models stay as they are."""
    trusts = keywords.get("trust_remote_code", False)
    checkpoints = [open_source(entry.folder, trust_remote_code=trusts)]
    if original.is_folder:
        with suppress(WorkbenchError):  # An adapter's base may have moved, or may not be downloaded yet.
            checkpoints.append(open_source(original.source, trust_remote_code=trusts, local_files_only=True))
    models = [(weights_identity(checkpoint, True), checkpoint.config) for checkpoint in checkpoints]
    cache_name = f"quality-by-row-{digest([models, asdict(original), library_versions()])}"
    if _is_default_text(keywords):
        with suppress(ValidationError):
            return TypeAdapter(Quality).validate_python(recall(cache_name))
    if listener is None:
        return None
    listener(Progress("evaluate", 0, 1, "", 0.0))
    quality = evaluate(entry.folder, open_original(original, trusts).source, on_event=listener, **keywords)
    if _is_default_text(keywords):
        remember(cache_name, asdict(quality))
    return quality
