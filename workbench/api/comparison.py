"""The table of compared checkpoints: their figures and verdicts, their recipes, and their answers."""

import difflib
import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pandas

from workbench.api.answers import NEW_TOKENS, bytes_to_generate
from workbench.api.entries import Entry, open_original
from workbench.api.load import load
from workbench.api.preview import checked_prompts, device_map_for, free_for_models, generate
from workbench.display import CHART_SIZE, Point, Summary, notice_html, size_against_kl
from workbench.engine.outputs import Original
from workbench.errors import Notice, WorkbenchError, suggest
from workbench.formats.writing import plain_bytes
from workbench.models.adapters.opening import open_source
from workbench.models.source import load_tokenizer
from workbench.models.tasks import Embedding
from workbench.quality.accuracy import TaskResult
from workbench.quality.figures import Paired
from workbench.storage.runs import ORIGINAL
from workbench.units import counted, earned, format_duration, format_perplexity, format_size, with_interval

_TITLES = {
    "name": "Run",
    "recipe": "Recipe",
    "bytes": "Size",
    "kl": "KL",
    "cosine": "Cosine",
    "verdict": "Against the best",
    "perplexity": "Perplexity",
    "top1": "Same label",
    "seconds": "Time",
    "peak_bytes": "Peak RAM",
    "disk_bytes": "On disk",
}
"""The columns that a person may be shown. Those of tasks come before the time."""
_FIGURES = {"kl": "KL divergence", "cosine": "Cosine", "top1": "Same label"}
_FORMATS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("bytes", "peak_bytes", "disk_bytes"), format_size),
    **dict.fromkeys(("kl", "cosine"), "{:.0f}".format),
    "top1": "{:.0%}".format,
    "perplexity": format_perplexity,
    "seconds": format_duration,
}
_COLUMNS = [
    *("name", "recipe", "bytes", "kl", "perplexity", "seconds", "peak_bytes", "disk_bytes"),
    *("top1", "frontier", "original", "text", "folder", "cosine"),
    *("kl_low", "kl_high", "kl_p99", "verdict", "against", "more_tokens"),
]
_TYPES = {
    **dict.fromkeys(("bytes", "peak_bytes", "disk_bytes", "more_tokens"), "Int64"),
    **dict.fromkeys(("kl", "perplexity", "seconds", "top1", "cosine", "kl_low", "kl_high", "kl_p99"), "float64"),
}
_ACCURACY = " accuracy"
"""It follows a task's name in the name of its column."""
_TINTS = {"-": "rgba(213,94,0,0.16)", "+": "rgba(0,158,115,0.16)"}
_SHOWN_CHANGES = 8


class Comparison(pandas.DataFrame):
    """A row for each checkpoint and each original, the best first. What is made from it is a plain DataFrame."""

    _metadata = ["entries", "originals", "loading", "failures"]  # noqa: RUF012 (pandas defines it.)

    @classmethod
    def of(cls, groups: Sequence[Sequence[Entry]], loading: dict[str, Any]) -> "Comparison":
        """Makes the table from groups that each share an original. `loading` has the keywords to load models with."""
        uses = Counter([ORIGINAL, *(entry.name for group in groups for entry in group)])
        rows, originals, entries = [], {}, dict[str, Entry]()
        for group in groups:
            if original := group[0].original:
                name = ORIGINAL if len(groups) == 1 else f"{ORIGINAL} {original.identity[0]}"
                originals[name] = original
                rows.append(_baseline_row(name, original, group))
            named = {entry.name if uses[entry.name] == 1 else str(entry.folder): entry for entry in group}
            ranked = sorted(named.items(), key=lambda pair: pair[1].quality.damage if pair[1].quality else math.inf)
            rows += [_run_row(name, entry, dict(ranked)) for name, entry in ranked]
            entries |= named
        tasks = dict.fromkeys(column for row in rows for column in row if column not in _COLUMNS)
        table = cls(pandas.DataFrame(rows, columns=[*_COLUMNS, *tasks]).astype(_TYPES))
        table.entries, table.originals, table.loading = entries, originals, loading
        table.failures = {}
        return table

    @property
    def is_comparable(self) -> bool:
        """Whether the checkpoints of each original are all measured, and on one text."""
        first: dict[object, Any] = {}
        return all(
            x.original and x.quality and x.quality.has_same_rows(first.setdefault(x.original.identity, x.quality))
            for x in self.entries.values()
        )

    @property
    def shown(self) -> dict[str, str]:
        """The title of each column that a person is shown. Which figures there are depends on the models' tasks."""
        kinds = {entry.quality.task for entry in self.entries.values() if entry.quality} or {"generation"}
        has = {name: self[name].notna().any() for name in ("kl", "perplexity", "cosine", "verdict")}
        has |= {"kl": True, "perplexity": True} if "generation" in kinds else {}
        has["top1"] = kinds <= {"classification", "tagging"}
        titles = [(name, title) for name, title in _TITLES.items() if has.get(name, True)]
        tasks = [(name, name.removesuffix(_ACCURACY)) for name in self.columns if name.endswith(_ACCURACY)]
        return dict([*titles[:-3], *tasks, *titles[-3:]])

    def cells(self, row: Mapping[str, Any], columns: Iterable[str] | None = None) -> list[str]:
        """One of its rows as a person is shown it, with intervals."""
        return [self._cell(row, column) for column in columns or self.shown]

    def _cell(self, row: Mapping[str, Any], column: str) -> str:
        if pandas.isna(value := row[column]):
            return ""
        entry = self.entries.get(row["name"])
        peers = (
            [entry]
            if entry
            else [x for x in self.entries.values() if x.original and x.original.identity[0] == row["original"]]
        )
        qualities = [each.quality for each in peers if each.quality]
        if column.endswith(_ACCURACY):
            name = column.removesuffix(_ACCURACY)
            task = next(each.tasks[name] for each in qualities if name in each.tasks)
            if entry is None:
                return with_interval(value, task.base_accuracy_interval, percent=task.is_share)
            change = with_interval(task.change, task.change_interval, percent=task.is_share, signed=True)
            return f"{earned(value, task.accuracy_interval, percent=task.is_share)}, change {change}"
        figures = {figure.name: figure for figure in qualities[0].figures()} if qualities else {}
        if column == "perplexity" and "Perplexity" in figures:
            return figures["Perplexity"].value if entry else figures["Perplexity"].base_value
        if entry and _FIGURES.get(column) in figures:
            return figures[_FIGURES[column]].with_interval
        if column == "verdict":
            return {"better": "the best"}.get(value, value)
        return _FORMATS.get(column, str)(value)

    def paired(self, first: Any, second: Any) -> Paired:
        """Whether the first run is nearer to the original than the second, on the same tokens."""
        one, other = (self.entries[self._name(run)] for run in (first, second))
        if (paired := _paired(one, other)) is None:
            raise WorkbenchError(
                f"{one.name} and {other.name} were not measured on the same rows against one original. "
                "Compare them without measure=False."
            )
        return paired

    @property
    def notices(self) -> list[Notice]:
        """The runs of a sweep that failed, and the pairs that the rows cannot tell apart."""
        notices = [Notice("warning", f"{name} failed: {message}") for name, message in self.failures.items()]
        told = set()
        for row in self[self["verdict"] == "cannot tell"].itertuples():
            if (row.against, row.name) not in told:
                told.add((row.name, row.against))
                notices.append(
                    Notice("note", f"{row.name} against {row.against}, {self.paired(row.name, row.against)}.")
                )
        return notices

    def to_json_data(self) -> dict[str, Any]:
        """The rows with their whole quality, for `--json`."""
        rows = self.astype(object).where(self.notna(), None).to_dict("records")
        for row in rows:
            entry = self.entries.get(row["name"])
            row["quality"] = entry and entry.quality and entry.quality.to_dict()
        return {"runs": rows, "failures": self.failures}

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
            Point(
                int(x.bytes),
                quality.damage,
                x.name,
                on_frontier=x.frontier,
                is_chosen=x.name in chosen,
                interval=quality.damage_interval,
            )
            for x in self[self["folder"].notna()].itertuples()
            if (quality := self.entries[x.name].quality)
        ]

    def text(self) -> str:
        """Returns the table for a terminal. A star marks the Pareto frontier of size and KL."""
        rows = [["*" * row["frontier"], *self.cells(row)] for row in self.to_dict("records")]
        table = pandas.DataFrame(rows, columns=["", *self.shown.values()]).to_string(index=False)
        return "\n".join([table, *map(str, self.notices)])

    def _repr_html_(self) -> str:
        titles = "".join(f"<th>{escape(title)}</th>" for title in self.shown.values())
        rows = "".join(f"<tr>{cells_html(self.cells(row))}</tr>" for row in self.to_dict("records"))
        notices = "".join(map(notice_html, self.notices))
        return f"<div><table><tr>{titles}</tr>{rows}</table>{notices}{self.chart()}</div>"

    def _name(self, run: Any) -> str:
        given = str(getattr(run, "folder", run))
        if given in self.entries:
            return given
        for name, entry in self.entries.items():
            if entry.folder.resolve() == Path(given).resolve() or entry.folder.name == given:
                return str(name)
        hint = suggest(given, self.entries) or " See its names."
        raise WorkbenchError(f"{given!r} is not a run of this table.{hint}")


def cells_html(cells: Iterable[str]) -> str:
    return "".join(f"<td>{escape(text)}</td>" for text in cells)


def _baseline_row(name: str, original: Original, group: Sequence[Entry]) -> dict[str, Any]:
    row = {"name": name, "recipe": "", "kl": 0.0, "top1": 1.0, "frontier": False, "original": original.identity[0]}
    row["bytes"] = next((entry.original_bytes for entry in group if entry.original_bytes), None)
    if quality := next((entry.quality for entry in group if entry.quality), None):
        row |= {"perplexity": quality.base_perplexity, "text": quality.text}
        row |= {} if quality.cosine is None else {"kl": None, "top1": None, "cosine": 1.0}
    for entry in reversed(group):
        tasks = entry.quality.tasks if entry.quality else {}
        row |= {name + _ACCURACY: task.base_accuracy for name, task in tasks.items()}
    return row


def _run_row(name: str, entry: Entry, ranked: Mapping[str, Entry]) -> dict[str, Any]:
    """The verdict is against the best of the other runs."""
    row = {key: getattr(entry, key) for key in ("bytes", "seconds", "peak_bytes", "disk_bytes")}
    row |= {"name": name, "recipe": entry.description, "folder": str(entry.folder), "frontier": False}
    row["original"] = entry.original and entry.original.identity[0]
    if quality := entry.quality:
        row |= {key: getattr(quality, key) for key in ("kl", "perplexity", "top1", "cosine", "text", "kl_p99")}
        row |= dict(zip(("kl_low", "kl_high"), quality.kl_interval or (), strict=False))
        row |= {name + _ACCURACY: task.accuracy for name, task in quality.tasks.items()}
        rivals = {other: x for other, x in ranked.items() if other != name and _are_paired(x, entry)}
        row["frontier"] = not any(_beats(rival, entry) for rival in rivals.values())
        if (best := next(iter(rivals), None)) and (paired := _paired(entry, rivals[best])):
            row |= {"verdict": paired.verdict, "against": best}
            row["more_tokens"] = paired.more if paired.unit == "token" else None
    return row


def _are_paired(one: Entry, other: Entry) -> bool:
    originals = {entry.original and entry.original.identity for entry in (one, other)}
    return bool(len(originals) == 1 and one.quality and other.quality and one.quality.has_same_rows(other.quality))


def _paired(one: Entry, other: Entry) -> Paired | None:
    return one.quality.against(other.quality) if one.quality and other.quality and _are_paired(one, other) else None


def _beats(rival: Entry, entry: Entry) -> bool:
    """A run leaves the frontier only for one that is no larger, and that the rows show to be better or the same.

    Figures that have no interval are taken at their word.
    """
    if rival.bytes > entry.bytes or (paired := _paired(rival, entry)) is None:
        return False
    if paired.is_tie or paired.difference == 0:
        return rival.bytes < entry.bytes
    return paired.verdict == "better" if paired.interval else paired.difference < 0


@dataclass(frozen=True, repr=False)
class Difference:
    """How two runs differ in their recipes and their layers."""

    names: tuple[str, str]
    lines: list[str]
    """A unified diff of the recipes, which is empty if they are the same."""
    layers: dict[str, tuple[str, str]]
    """What each run did, for the layers where that differs. Empty unless both have a run record."""
    paired: Paired | None = None
    """The second run against the first, if both were measured on the same rows."""
    tasks: dict[str, TaskResult] = field(default_factory=dict)
    """The same on each task that both have answered."""

    @classmethod
    def of(cls, names: tuple[str, str], first: Entry, second: Entry) -> "Difference":
        texts = [(entry.recipe_text or "# It has no recipe.yaml.").splitlines() for entry in (first, second)]
        lines = list(difflib.unified_diff(texts[0], texts[1], lineterm="", n=4))[2:]
        touched = first.layers | second.layers if first.layers and second.layers else {}
        pairs = {
            name: (first.layers.get(name, "left alone"), second.layers.get(name, "left alone")) for name in touched
        }
        paired = _paired(second, first)
        own, others = (entry.quality.tasks if paired and entry.quality else {} for entry in (second, first))
        shared = [name for name in own if name in others and own[name].fingerprint == others[name].fingerprint]
        tasks = {name: own[name].against(others[name]) for name in shared}
        return cls(names, lines, {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}, paired, tasks)

    def _summary(self) -> Summary:
        changes = Counter(self.layers.values()).most_common()
        facts = [("Quality", str(self.paired))] * bool(self.paired)
        facts += [(f"Task {name}", task.line()) for name, task in self.tasks.items()]
        facts += [(counted(count, "layer"), " → ".join(pair)) for pair, count in changes[:_SHOWN_CHANGES]]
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
        files: Any = open_original(source, trust_remote_code).source if isinstance(source, Original) else source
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
