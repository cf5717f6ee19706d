"""`wb.report`: gathers the evidence about some runs, and writes it as one page."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from workbench.api.answers import NEW_TOKENS
from workbench.api.compare import compare, entries_of
from workbench.api.comparison import Comparison, answer_in_turn
from workbench.api.preview import checked_prompts
from workbench.api.recommendation import MAX_DROP, Candidate, Recommendation, recommend
from workbench.api.report_page import MARK, Evidence, page
from workbench.api.serving import serving
from workbench.data.sources import BUILT_IN_HELD_OUT
from workbench.display import Summarised, Summary
from workbench.engine.events import Listener
from workbench.engine.reporter import evaluating, listening
from workbench.errors import CheckpointError, ModelError, Notice, WorkbenchError, warn
from workbench.storage.runs import ORIGINAL, numbered_name
from workbench.storage.source import as_path
from workbench.units import counted, parse_size

_PROMPTS = ("The reason that the sky is blue is", "def is_prime(n):", "To make a good cup of tea,")
_MOST_SAMPLED = 4


@dataclass(frozen=True, repr=False)
class Report(Summarised):
    """A written report. It serves as its file's path."""

    path: Path
    recommendation: Recommendation
    comparison: Comparison
    serving: dict[str, Any]
    """What `wb.serving` gives for each run and for the original."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def summary(self) -> Summary:
        chosen = self.recommendation
        facts = [("Recommended", chosen.name or "none"), ("Why", " ".join(chosen.reasons)), ("File", str(self.path))]
        return Summary(f"Report on {counted(len(self.comparison.entries), 'run')}", facts)

    def to_dict(self) -> dict[str, Any]:
        fits = {name: each.to_dict() for name, each in self.serving.items()}
        chosen = {"path": str(self.path), "recommendation": asdict(self.recommendation)}
        return chosen | self.comparison.to_json_data() | {"serving": fits}


def report(
    runs: Any = None,
    path: str | os.PathLike[str] = "report.html",
    *,
    memory: int | str | None = None,
    context: int | None = None,
    max_kl: float | None = None,
    max_drop: float = MAX_DROP,
    prompts: str | Sequence[str] | None = None,
    chat: bool = False,
    include_rows: bool = False,
    overwrite: bool = False,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Report:
    """Write one HTML file that says which run to ship and why. It opens offline, and runs no script.

    Args:
        runs: those of `compare`, or the table from `compare` or `sweep`. They must share their original.
        memory, context: the card that a run must fit, as for `serving`.
        max_kl, max_drop: the most KL, and the most accuracy lost on a task (0.02 is two points), that you accept.
        prompts, chat: for the samples, in place of three built-in ones. An empty list leaves the samples out.
        include_rows: also quote your held-out rows where they changed most, and the answers that flipped.
        overwrite: replace a file that is no earlier report.
        keywords: those of `compare`, such as `dataset` and `tasks`.
    """
    path = _checked_path(as_path(path), overwrite)
    for name, limit in {"max_drop": max_drop, "max_kl": 0 if max_kl is None else max_kl}.items():
        if (
            isinstance(limit, bool)
            or not isinstance(limit, Real)
            or not 0 <= float(limit) < (1 if name == "max_drop" else 1e6)
        ):
            raise WorkbenchError(f"{name}={limit!r} is out of range. Write a small number, such as 0.02.")
    memory = None if memory is None else parse_size(memory, "memory")
    prompts = checked_prompts(prompts, NEW_TOKENS) if prompts else prompts
    entries = entries_of(runs)
    if keywords.get("base") is None and len({x.original.identity for x in entries if x.original}) > 1:
        raise WorkbenchError(
            "A report is about one model, and these runs have several originals. Name one model's runs."
        )
    trusts = keywords.get("trust_remote_code", False)
    fits = {entry.folder: _serving(entry.folder, memory, context, trusts) for entry in entries}

    with listening(on_event) as listener:
        table = _with_short_names(compare(runs, on_event=listener, **keywords))
        table.failures = getattr(runs, "failures", {}) if isinstance(runs, Comparison) else {}
        served = {name: fits[entry.folder] for name, entry in table.entries.items()}
        candidates = {
            name: Candidate(entry.bytes, entry.quality, served[name] and served[name].fits)
            for name, entry in table.entries.items()
            if entry.quality
        }
        if not candidates or not table.is_comparable:
            raise WorkbenchError("These runs have no figures on one text. Leave measure=False out.")
        chosen = recommend(candidates, max_kl, max_drop)
        answers = _samples(table, chosen, prompts, chat, listener)

    for original in table.originals.values():
        with suppress(WorkbenchError):  # It may have been deleted since.
            served = {ORIGINAL: _serving(original.source, memory, context, trusts, original.revision)} | served
    served = {name: each for name, each in served.items() if each}
    qualities = {name: candidate.quality for name, candidate in candidates.items()}
    for name, quality in qualities.items() if not include_rows else ():
        qualities[name] = replace(
            quality.without_text(), changes=quality.changes * (quality.text == BUILT_IN_HELD_OUT.label)
        )
    shown_prompts = prompts or _PROMPTS
    _write(path, page(Evidence(table, qualities, chosen, served, shown_prompts, answers, include_rows)))
    return Report(path, chosen, table, served)


def _checked_path(path: Path, overwrite: bool) -> Path:
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise WorkbenchError(f"{path} is not the name of an HTML file. Name one, such as report.html.")
    with suppress(OSError), path.open("rb") as file:
        if MARK.encode() not in file.read(1024) and not overwrite:
            raise CheckpointError(
                f"{path} exists and is no report. Pass overwrite=True (--overwrite), or choose another name."
            )
    return path.absolute()


def _write(path: Path, text: str) -> None:
    draft = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _serving(model: Any, memory: int | None, context: int | None, trusts: bool, revision: str | None = None) -> Any:
    """A model whose cache cannot be worked out goes without, unless it has to fit."""
    try:
        return serving(model, memory, context, revision=revision, trust_remote_code=trusts)
    except ModelError:
        if memory is not None:
            raise
        return None


def _with_short_names(table: Comparison) -> Comparison:
    """Runs that share a name go by their paths in a table, and a report is for other people to read."""
    entries: dict[str, Any] = {}
    for entry in table.entries.values():
        name = numbered_name(Path(entry.name).name if entry.name == str(entry.folder) else entry.name, entries)
        entries[name] = replace(entry, name=name)
    return Comparison.of([list(entries.values())], table.loading)


def _samples(
    table: Comparison, chosen: Recommendation, prompts: Sequence[str] | None, chat: bool, listener: Listener
) -> dict[str, list[str]]:
    """The answers of the original, the recommended run and some others of the frontier. The report does without."""
    writes_text = all(x.quality and x.quality.task in ("generation", "translation") for x in table.entries.values())
    if not (prompts := _PROMPTS if prompts is None and writes_text else prompts):
        return {}
    names = dict.fromkeys(filter(None, [chosen.name, *table.name[table.frontier]]))
    sources, progress, answers = (
        table.sources(list(names)[:_MOST_SAMPLED]),
        evaluating(listener),
        dict[str, list[str]](),
    )
    for done, (name, source) in enumerate(sources.items()):
        progress(done, len(sources), f"{name}, samples")
        try:
            answers |= dict(answer_in_turn({name: source}, prompts, chat=chat, **table.loading))
        except WorkbenchError as error:
            warn([Notice("warning", f"The report has no samples of {name}: {error}")])
    return answers
