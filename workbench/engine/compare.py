"""Finished checkpoints in one table."""

import os
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from workbench.checkpoint.forms import plain_bytes
from workbench.checkpoint.source import as_path, open_checkpoint
from workbench.engine.comparing.entries import Entry, read_entry
from workbench.engine.comparing.measuring import PLACING, on_one_text
from workbench.engine.comparing.table import Comparison
from workbench.engine.events import Listener, Progress
from workbench.engine.original import Original
from workbench.engine.result import Result
from workbench.engine.running.progress_bar import listening
from workbench.engine.runs import RUNS, kept_runs, others
from workbench.errors import WorkbenchError, WorkbenchWarning


def compare(
    runs: Iterable[Any] | None = None,
    base: str | os.PathLike[str] | None = None,
    dataset: Any = None,
    *,
    measure: bool = True,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Comparison:
    """A DataFrame of size, KL, perplexity, time and memory, with the original as a baseline.

    Args:
        runs: results, folders or Hub ids, also of other tools. Left out, what ./workbench-runs keeps.
        base: the original. Left out, the one that each run record names; other tools' checkpoints share that.
        dataset: the text to measure on. Left out, the recorded figures stand if all are from one text. Otherwise the
            built-in held-out text is used, and its figures are cached.
        measure: False shows only the figures that are at hand.
        keywords: those of `evaluate`.
    """
    keywords |= {} if dataset is None else {"dataset": dataset}
    if runs is None:
        entries, problems = kept_entries()
        for problem in problems:
            warnings.warn(problem, WorkbenchWarning, stacklevel=2)
    else:
        is_one = isinstance(runs, Result | str | os.PathLike) or not isinstance(runs, Iterable)
        entries = [read_entry(run) for run in ([runs] if is_one else runs)]
    if not entries:
        raise WorkbenchError(f"There is nothing to compare. Pass results or folders, or make runs in ./{RUNS}.")
    with listening(on_event) if measure else nullcontext() as listener:
        return tabulate(entries, base, keywords, listener)


def kept_entries() -> tuple[list[Entry], list[str]]:
    """With a sentence for each that cannot be read."""
    entries, problems = [], []
    for folder, base in {**dict.fromkeys(map(str, kept_runs()), ""), **others()}.items():
        try:
            entry = read_entry(as_path(folder))
            entries.append(entry if entry.original or not base else _against(entry, Original.named(base)))
        except WorkbenchError as error:
            problems.append(f"{folder} is left out: {error}")
    return entries, problems


def tabulate(entries: list[Entry], base: Any, keywords: dict[str, Any], listener: Listener | None) -> Comparison:
    """Without a `listener`, nothing is measured."""
    entries = list({entry.folder: entry for entry in entries}.values())
    known = {entry.original.identity: entry.original for entry in entries if entry.original}
    if base is not None:
        entries = [
            _against(entry, Original.named(base if isinstance(base, str) else as_path(base))) for entry in entries
        ]
    elif len(known) == 1:
        # Only another tool's checkpoint may be taken to share it. Of ours, the record would have named it.
        shared = next(iter(known.values()))
        entries = [_against(x, x.original or shared) if x.original or x.seconds is None else x for x in entries]
    groups: dict[object, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.original and entry.original.identity, []).append(entry)
    if listener and None in groups:
        raise WorkbenchError(
            f"{groups[None][0].folder} does not say what it was made from. Name the original with base=."
        )

    def tell(entry: Entry) -> None:
        assert listener
        order = [entry.folder for entry in entries]
        listener(Progress("evaluate", order.index(entry.folder), len(order), entry.folder.name, 0.0))

    measured = [on_one_text(group, keywords, tell if listener else None) for group in groups.values()]
    return Comparison.of(measured, {key: keywords[key] for key in PLACING if key in keywords})


def _against(entry: Entry, original: Original) -> Entry:
    if not entry.original or entry.original.identity != original.identity:
        entry = replace(entry, original=original, original_bytes=None, quality=None)
    # A checkpoint unpacks to the size of its original.
    return replace(entry, original_bytes=entry.original_bytes or plain_bytes(open_checkpoint(entry.folder)))
