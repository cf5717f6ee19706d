"""Compares finished checkpoints: their figures in one table, their recipes, and their answers."""

import difflib
import gc
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any

import pandas
from pydantic import TypeAdapter, ValidationError

from workbench.api.answers import NEW_TOKENS, bytes_to_generate
from workbench.api.load import load
from workbench.api.preview import checked_prompts, device_map_for, free_for_models, generate
from workbench.api.record import Record, read_record
from workbench.api.result import Result
from workbench.display import CHART_SIZE, Point, Summary, size_against_kl
from workbench.engine.events import Listener, Progress
from workbench.engine.outputs import Original
from workbench.engine.reporter import listening
from workbench.errors import CheckpointError, WorkbenchError, WorkbenchWarning, suggest
from workbench.formats.writing import plain_bytes
from workbench.models.adapters.opening import open_source
from workbench.models.source import load_tokenizer
from workbench.models.tasks import Embedding
from workbench.planning.model_info import inspect
from workbench.quality.evaluate import evaluate
from workbench.quality.figures import Quality
from workbench.recipe.recipe import Recipe
from workbench.storage.cache import digest, library_versions, recall, remember, weights_identity
from workbench.storage.runs import ORIGINAL, RUNS, kept_runs, name_of, others, used_bytes
from workbench.storage.shards import weight_bytes
from workbench.storage.side_files import RECIPE, RECORD
from workbench.storage.source import as_path
from workbench.units import counted, format_duration, format_perplexity, format_size

_SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("Run", str),
    "recipe": ("Recipe", str),
    "bytes": ("Size", format_size),
    "kl": ("KL", "{:.3g}".format),
    "perplexity": ("Perplexity", format_perplexity),
    "cosine": ("Cosine", "{:.4f}".format),
    "top1": ("Same label", "{:.1%}".format),
    "seconds": ("Time", format_duration),
    "peak_bytes": ("Peak RAM", format_size),
    "disk_bytes": ("On disk", format_size),
}
"""The title and the format of each column that a person may be shown."""
_COLUMNS = [
    *("name", "recipe", "bytes", "kl", "perplexity", "seconds", "peak_bytes", "disk_bytes"),
    *("top1", "frontier", "original", "text", "folder", "cosine"),
]
_TYPES = {
    **dict.fromkeys(("bytes", "peak_bytes", "disk_bytes"), "Int64"),
    **dict.fromkeys(("kl", "perplexity", "seconds", "top1", "cosine"), "float64"),
}
_LOADING_KEYWORDS = ("device", "trust_remote_code")
"""The keywords of `evaluate` that do not change the text that is measured on."""
_TINTS = {"-": "rgba(213,94,0,0.16)", "+": "rgba(0,158,115,0.16)"}
_SHOWN_CHANGES = 8


@dataclass(frozen=True)
class Entry:
    """What is known about one checkpoint. Without a run record, that is only its size and its formats."""

    folder: Path
    name: str
    bytes: int
    disk_bytes: int
    description: str
    recipe_text: str
    original: Original | None
    original_bytes: int | None = None
    quality: Quality | None = None
    """It was measured against `original`."""
    seconds: float | None = None
    peak_bytes: int | None = None
    layers: dict[str, str] = field(default_factory=dict)
    """The method and the scheme of each layer."""


def compare(
    runs: Iterable[Any] | None = None,
    base: str | os.PathLike[str] | None = None,
    dataset: Any = None,
    *,
    measure: bool = True,
    on_event: Listener | None = None,
    base_model: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> "Comparison":
    """Return a DataFrame of size, KL, perplexity, time and memory, with the original as a baseline.

    Args:
        runs: results, folders or Hub ids, also of other tools. Left out, what ./workbench-runs keeps.
        base: the original. Left out, the one that each run record names; other tools' checkpoints share that.
        dataset: the text to measure on. Left out, the recorded figures stand if all are from one text. Otherwise the
            built-in held-out text is used, and its figures are cached.
        measure: False shows only the figures that are recorded or cached.
        base_model: if `base` is an adapter, the model to merge it into in place of the one that it names.
        keywords: those of `evaluate`.
    """
    if base is None and base_model is not None:
        raise WorkbenchError("base_model is for an adapter that is the original. Name that with base= (--base).")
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
        return tabulate(entries, base, keywords, listener, base_model)


def read_entry(run: Any, root: Path = RUNS) -> Entry:
    """Reads the entry of a Result, a folder or a Hub id."""
    if not isinstance(run, Result | str | os.PathLike):
        raise WorkbenchError(f"Only results and folders can be compared, not a {type(run).__name__}. Save it first.")
    checkpoint = open_source(run.folder if isinstance(run, Result) else run)
    folder = checkpoint.folders[0]
    name, disk_size, recipe_text = name_of(folder, root), used_bytes(folder), _recipe_text(folder)
    if checkpoint.merge:
        return Entry(folder, name, plain_bytes(checkpoint), disk_size, "a merged adapter", "", original=None)
    size = weight_bytes(folder)
    if not (folder / RECORD).is_file():
        description = "; ".join(inspect(folder).compression) or "not quantized"
        return Entry(folder, name, size, disk_size, description, recipe_text, original=None)

    result, record = Result(folder), read_record(folder)
    # The original is the first model of a chain of runs, so it may not be this run's source.
    source = None if record.source.is_changed else record.source.name
    original = record.original or (Original(source) if source else None)
    has_own_quality = not original or original.name == (record.measured_against or source)
    return Entry(
        folder,
        name,
        size,
        disk_size,
        _description(record),
        recipe_text,
        original=original and Original.named(original.name, original.revision, original.base_model),
        original_bytes=result.source_bytes if original and original.name == source else None,
        quality=result.quality if has_own_quality else None,
        seconds=result.seconds,
        peak_bytes=result.peak_bytes,
        layers={layer.name: ", ".join(filter(None, (layer.method, layer.scheme))) for layer in record.layers},
    )


def kept_entries(root: Path = RUNS) -> tuple[list[Entry], list[str]]:
    """Returns the entries of ./workbench-runs, and a sentence for each run there that cannot be read."""
    entries, problems = [], []
    for folder, base in {**dict.fromkeys(map(str, kept_runs(root)), ""), **others(root)}.items():
        try:
            entry = replace(read_entry(as_path(folder), root), folder=Path(folder))  # As listed, not as resolved.
            entries.append(entry if entry.original or not base else _against(entry, Original.named(base)))
        except WorkbenchError as error:
            problems.append(f"{folder} is left out: {error}")
    return entries, problems


def _description(record: Record) -> str:
    """Names the commonest method, the sparsity and the schemes."""
    layers = record.layers
    methods = Counter(layer.method for layer in layers).most_common(1)
    schemes = list(dict.fromkeys(layer.scheme for layer in layers if layer.scheme))
    if len(schemes) > 2:
        low, *_, high = sorted(layer.bits for layer in layers if layer.scheme)
        bits = f"{low} to {high}" if high > low else low
        schemes = [f"{len(schemes)} schemes of {bits} bits"]
    zeros = {layer.pattern or f"{layer.sparsity:.0%} zeros" for layer in record.plan.layers if layer.sparsity}
    return ", ".join([*(method for method, _ in methods), *(zeros if len(zeros) == 1 else ()), *schemes])


def _recipe_text(folder: Path) -> str:
    """Returns the recipe in our own spelling if it parses, so that recipes differ only where their meanings do."""
    with suppress(WorkbenchError):
        return Recipe.load(folder / RECIPE).to_yaml()
    with suppress(OSError):
        return (folder / RECIPE).read_text(encoding="utf-8", errors="replace")
    return ""


def tabulate(
    entries: list[Entry], base: Any, keywords: dict[str, Any], listener: Listener | None, base_model: Any = None
) -> "Comparison":
    """Groups the entries by their original, and measures each group on one text. Without a `listener`, none is."""
    entries = list({entry.folder: entry for entry in entries}.values())
    known = {entry.original.identity: entry.original for entry in entries if entry.original}
    if base is not None:
        original = Original.named(base if isinstance(base, str) else as_path(base), None, base_model)
        entries = [_against(entry, original) for entry in entries]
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

    def on_measure(entry: Entry) -> None:
        assert listener
        listener(Progress("evaluate", entries.index(entry), len(entries), entry.name, 0.0))

    measured = [_measure_group(group, keywords, on_measure if listener else None) for group in groups.values()]
    return Comparison.of(measured, {key: keywords[key] for key in _LOADING_KEYWORDS if key in keywords})


def _against(entry: Entry, original: Original) -> Entry:
    """Returns the entry with this original, and without any figures that it had against another."""
    if not entry.original or entry.original.identity != original.identity:
        entry = replace(entry, original=original, original_bytes=None, quality=None)
    # A checkpoint unpacks to the size of its original.
    return replace(entry, original_bytes=entry.original_bytes or plain_bytes(open_source(entry.folder)))


def _measure_group(
    entries: Sequence[Entry], keywords: Mapping[str, Any], on_measure: Callable[[Entry], None] | None
) -> list[Entry]:
    """Returns the entries with their quality on one text. Without `on_measure`, nothing new is measured."""
    first = entries[0].quality
    if _is_default_text(keywords) and first and all(x.quality and _on_same_text(x.quality, first) for x in entries):
        return list(entries)
    qualities: dict[Path, Quality | None] = {}
    # The first measurement shows which recorded figures are from the same text, and need not be measured again.
    for entry in sorted(entries, key=lambda entry: entry.quality is not None):
        reference = next(filter(None, qualities.values()), None)
        if reference and entry.quality and _on_same_text(entry.quality, reference):
            qualities[entry.folder] = entry.quality
        elif entry.original:
            qualities[entry.folder] = _measure(entry, entry.original, keywords, on_measure)
    return [replace(entry, quality=qualities.get(entry.folder) or entry.quality) for entry in entries]


def _is_default_text(keywords: Mapping[str, Any]) -> bool:
    return all(key in _LOADING_KEYWORDS for key in keywords)


def _measure(
    entry: Entry, original: Original, keywords: Mapping[str, Any], on_measure: Callable[[Entry], None] | None
) -> Quality | None:
    """Evaluates a checkpoint. Figures on the built-in text are cached for as long as both models stay as they are."""
    trusts = keywords.get("trust_remote_code", False)
    checkpoints = [open_source(entry.folder, trust_remote_code=trusts)]
    if original.is_folder:
        with suppress(WorkbenchError):  # An adapter's base may have moved, or may not be downloaded yet.
            checkpoints.append(open_source(original.source, trust_remote_code=trusts, local_files_only=True))
    models = [(weights_identity(checkpoint, True), checkpoint.config) for checkpoint in checkpoints]
    cache_name = f"quality-{digest([models, asdict(original), library_versions()])}"
    if _is_default_text(keywords):
        with suppress(ValidationError):
            return TypeAdapter(Quality).validate_python(recall(cache_name))
    if on_measure is None:
        return None
    on_measure(entry)
    quality = evaluate(entry.folder, _original_files(original, trusts), **keywords)
    if _is_default_text(keywords):
        remember(cache_name, asdict(quality))
    return quality


def _original_files(original: Original, trust_remote_code: bool) -> Any:
    try:
        return open_source(original.source, revision=original.revision, trust_remote_code=trust_remote_code).source
    except WorkbenchError as error:
        raise CheckpointError(f"The original cannot be opened: {error} Name it with base=.") from error


def _on_same_text(first: Quality, second: Quality) -> bool:
    """The original's perplexity tells texts apart that share a name and a length."""
    is_same_size = (first.text, first.tokens) == (second.text, second.tokens)
    if first.base_perplexity is None or second.base_perplexity is None:
        return is_same_size and first.fingerprint == second.fingerprint
    return is_same_size and math.isclose(first.base_perplexity, second.base_perplexity, rel_tol=2e-3)


class Comparison(pandas.DataFrame):
    """A row for each checkpoint and each original, the best first. What is made from it is a plain DataFrame."""

    _metadata = ["entries", "originals", "loading"]  # noqa: RUF012 (pandas defines it.)

    @classmethod
    def of(cls, groups: Sequence[Sequence[Entry]], loading: dict[str, Any]) -> "Comparison":
        """Makes the table from groups that each share an original. `loading` has the keywords to load models with."""
        entries = [entry for group in groups for entry in group]
        uses = Counter([ORIGINAL, *(entry.name for entry in entries)])
        names = {entry.folder: entry.name if uses[entry.name] == 1 else str(entry.folder) for entry in entries}
        rows, originals = [], {}
        for group in groups:
            if original := group[0].original:
                name = ORIGINAL if len(groups) == 1 else f"{ORIGINAL} {original.identity[0]}"
                originals[name] = original
                rows.append(_baseline_row(name, original, group))
            ranked = sorted(group, key=lambda entry: entry.quality.damage if entry.quality else float("inf"))
            rows += [_run_row(names[entry.folder], entry, group) for entry in ranked]
        table = cls(pandas.DataFrame(rows, columns=_COLUMNS).astype(_TYPES))
        table.entries = {names[entry.folder]: entry for entry in entries}
        table.originals, table.loading = originals, loading
        return table

    @property
    def is_comparable(self) -> bool:
        """Whether the checkpoints of each original are all measured, and on one text."""
        first: dict[object, Any] = {}
        return all(
            x.original and x.quality and _on_same_text(x.quality, first.setdefault(x.original.identity, x.quality))
            for x in self.entries.values()
        )

    @property
    def shown(self) -> dict[str, str]:
        """The title of each column that a person is shown. Which figures there are depends on the models' tasks."""
        tasks = {entry.quality.task for entry in self.entries.values() if entry.quality} or {"generation"}
        has = {name: self[name].notna().any() for name in ("kl", "perplexity", "cosine")}
        has |= {"kl": True, "perplexity": True} if "generation" in tasks else {}
        has["top1"] = tasks <= {"classification", "tagging"}
        return {name: title for name, (title, _) in _SHOWN.items() if has.get(name, True)}

    def chart(self, chosen: Sequence[str] = (), size: tuple[int, int] = CHART_SIZE) -> str:
        """Size against damage, as SVG."""
        figure = "KL" if "kl" in self.shown else Embedding.damage
        return size_against_kl(self.points(chosen), size=size, figure=figure)

    def difference(self, first: Any, second: Any) -> "Difference":
        """Show how two runs differ. Each is given by its name, its folder or its Result."""
        names = self._name(first), self._name(second)
        return Difference.of(names, self.entries[names[0]], self.entries[names[1]])

    def answers(
        self,
        prompts: str | Sequence[str],
        runs: Sequence[Any] | None = None,
        *,
        chat: bool = False,
        max_new_tokens: int = NEW_TOKENS,
    ) -> pandas.DataFrame:
        """Generate a row for each prompt, with a column for the original and each of `runs`, one model at a time."""
        prompts = checked_prompts(prompts, max_new_tokens)
        sources = self.sources(runs)
        columns = answer_in_turn(sources, prompts, chat=chat, max_new_tokens=max_new_tokens, **self.loading)
        return pandas.DataFrame(dict(columns), index=pandas.Index(prompts, name="prompt"))

    def sources(self, runs: Sequence[Any] | None = None) -> dict[str, Original | Path]:
        """Returns by name the originals of those runs (or of all), and then the runs' folders."""
        chosen = {name: self.entries[name] for name in (self.entries if runs is None else map(self._name, runs))}
        wanted = {entry.original.identity for entry in chosen.values() if entry.original}
        originals = {name: original for name, original in self.originals.items() if original.identity in wanted}
        return {**originals, **{name: entry.folder for name, entry in chosen.items()}}

    def points(self, chosen: Sequence[str] = ()) -> list[Point]:
        """Returns the points of the chart, each labelled with its run's name."""
        return [
            Point(int(x.bytes), quality.damage, x.name, on_frontier=x.frontier, is_chosen=x.name in chosen)
            for x in self[self["folder"].notna()].itertuples()
            if (quality := self.entries[x.name].quality)
        ]

    def text(self) -> str:
        """Returns the table for a terminal. A star marks the Pareto frontier of size and KL."""
        rows = [["*" * row["frontier"], *_cells(row, self.shown)] for row in self.to_dict("records")]
        return str(pandas.DataFrame(rows, columns=["", *self.shown.values()]).to_string(index=False))

    def _repr_html_(self) -> str:
        titles = "".join(f"<th>{title}</th>" for title in self.shown.values())
        rows = "".join(f"<tr>{cells_html(row, self.shown)}</tr>" for row in self.to_dict("records"))
        return f"<div><table><tr>{titles}</tr>{rows}</table>{self.chart()}</div>"

    def _name(self, run: Any) -> str:
        given = str(getattr(run, "folder", run))
        if given in self.entries:
            return given
        for name, entry in self.entries.items():
            if entry.folder.resolve() == Path(given).resolve() or entry.folder.name == given:
                return str(name)
        hint = suggest(given, self.entries) or " See its names."
        raise WorkbenchError(f"{given!r} is not a run of this table.{hint}")


def cells_html(row: dict[str, Any], columns: Iterable[str]) -> str:
    return "".join(f"<td>{escape(text)}</td>" for text in _cells(row, columns))


def _cells(row: dict[str, Any], columns: Iterable[str]) -> list[str]:
    return ["" if pandas.isna(row[column]) else _SHOWN[column][1](row[column]) for column in columns]


def _baseline_row(name: str, original: Original, group: Sequence[Entry]) -> dict[str, Any]:
    row = {"name": name, "recipe": "", "kl": 0.0, "top1": 1.0, "frontier": False, "original": original.identity[0]}
    row["bytes"] = next((entry.original_bytes for entry in group if entry.original_bytes), None)
    if quality := next((entry.quality for entry in group if entry.quality), None):
        row |= {"perplexity": quality.base_perplexity, "text": quality.text}
        row |= {} if quality.cosine is None else {"kl": None, "top1": None, "cosine": 1.0}
    return row


def _run_row(name: str, entry: Entry, group: Sequence[Entry]) -> dict[str, Any]:
    row = {key: getattr(entry, key) for key in ("bytes", "seconds", "peak_bytes", "disk_bytes")}
    row |= {"name": name, "recipe": entry.description, "folder": str(entry.folder), "frontier": False}
    row["original"] = entry.original and entry.original.identity[0]
    if quality := entry.quality:
        rivals = {(x.bytes, x.quality.damage) for x in group if x.quality and _on_same_text(x.quality, quality)}
        rivals.discard((entry.bytes, quality.damage))
        row["frontier"] = not any(size <= entry.bytes and damage <= quality.damage for size, damage in rivals)
        row |= {key: getattr(quality, key) for key in ("kl", "perplexity", "top1", "cosine", "text")}
    return row


@dataclass(frozen=True, repr=False)
class Difference:
    """How two runs differ in their recipes and their layers."""

    names: tuple[str, str]
    lines: list[str]
    """A unified diff of the recipes, which is empty if they are the same."""
    layers: dict[str, tuple[str, str]]
    """What each run did, for the layers where that differs. Empty unless both have a run record."""

    @classmethod
    def of(cls, names: tuple[str, str], first: Entry, second: Entry) -> "Difference":
        texts = [(entry.recipe_text or "# It has no recipe.yaml.").splitlines() for entry in (first, second)]
        lines = list(difflib.unified_diff(texts[0], texts[1], lineterm="", n=4))[2:]
        touched = first.layers | second.layers if first.layers and second.layers else {}
        pairs = {
            name: (first.layers.get(name, "left alone"), second.layers.get(name, "left alone")) for name in touched
        }
        return cls(names, lines, {name: pair for name, pair in pairs.items() if pair[0] != pair[1]})

    def _summary(self) -> Summary:
        changes = Counter(self.layers.values()).most_common()
        facts = [(counted(count, "layer"), " → ".join(pair)) for pair, count in changes[:_SHOWN_CHANGES]]
        if rest := sum(count for _, count in changes[_SHOWN_CHANGES:]):
            facts.append((f"{rest} more", "differ in other ways"))
        if not self.lines:
            facts.append(("Recipes", "the same"))
        return Summary("From {} to {}".format(*self.names), facts)

    def __repr__(self) -> str:
        return "\n".join([self._summary().text(), *self.lines])

    def _repr_html_(self) -> str:
        lines = "".join(
            f'<div style="background:{_TINTS.get(line[:1], "none")}">{"⋯" if line[:1] == "@" else escape(line)}</div>'
            for line in self.lines
        )
        style = "max-height:22em;overflow:auto;margin:4px 0;font:12px/1.45 monospace;white-space:pre"
        return f'{self._summary().html()}<div class="wb-diff" style="{style}">{lines}</div>'


def answer_in_turn(
    sources: dict[str, Original | Path],
    prompts: Sequence[str],
    device: Any = "auto",
    trust_remote_code: bool = False,
    **settings: Any,
) -> Iterator[tuple[str, list[str]]]:
    """Loads one model after another, and yields its name and its answers to the prompts."""
    prompts = checked_prompts(prompts, settings.get("max_new_tokens", NEW_TOKENS))
    for name, source in sources.items():
        files = _original_files(source, trust_remote_code) if isinstance(source, Original) else source
        checkpoint = open_source(files, trust_remote_code=trust_remote_code)
        needed, free = bytes_to_generate(plain_bytes(checkpoint)), free_for_models(device)
        if needed > free:
            raise WorkbenchError(
                f"To answer, {name} takes {format_size(needed)}, and {format_size(free)} is free. "
                "wb.preview scores a text at any size."
            )
        model = load(files, device_map_for(device), trust_remote_code=trust_remote_code)
        tokenizer = load_tokenizer(checkpoint, trust_remote_code)
        yield name, [generate(model, tokenizer, prompt, **settings) for prompt in prompts]
        del model
        gc.collect()
