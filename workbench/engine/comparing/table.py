"""The table of a comparison."""

from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas

from workbench.charts import Point, size_against_kl
from workbench.engine.answers import NEW_TOKENS
from workbench.engine.comparing.answering import answer_in_turn
from workbench.engine.comparing.difference import Difference
from workbench.engine.comparing.entries import Entry, are_alike
from workbench.engine.generation import checked_prompts
from workbench.engine.original import Original
from workbench.errors import WorkbenchError, suggest
from workbench.units import format_duration, format_size

ORIGINAL = "original"
SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("Run", str),
    "recipe": ("Recipe", str),
    "bytes": ("Size", format_size),
    "kl": ("KL", "{:.3g}".format),
    "perplexity": ("Perplexity", "{:,.2f}".format),
    "seconds": ("Time", format_duration),
    "peak_bytes": ("Peak RAM", format_size),
    "disk_bytes": ("On disk", format_size),
}
"""The title and the format of each column that a person is shown."""
_COLUMNS = [*SHOWN, "top1", "frontier", "original", "text", "folder"]
_TYPES = {
    **dict.fromkeys(("bytes", "peak_bytes", "disk_bytes"), "Int64"),
    **dict.fromkeys(("kl", "perplexity", "seconds", "top1"), "float64"),
}


class Comparison(pandas.DataFrame):
    """A row for each checkpoint and each original, the least KL first. What is made from it is a plain DataFrame."""

    _metadata = ["entries", "originals", "loading"]  # noqa: RUF012 (pandas defines it.)

    @classmethod
    def of(cls, groups: Sequence[Sequence[Entry]], loading: dict[str, Any]) -> "Comparison":
        """Each group has one original. `loading` has the `device` and `trust_remote_code` for answers."""
        folders = [entry.folder for group in groups for entry in group]
        names = [folder.name for folder in folders]
        name_of = {x: x.name if names.count(x.name) == 1 and x.name != ORIGINAL else str(x) for x in folders}
        rows, originals = [], {}
        for group in groups:
            if original := group[0].original:
                originals[name := ORIGINAL if len(groups) == 1 else f"{ORIGINAL} {original.identity[0]}"] = original
                rows.append(_baseline(name, original, group))
            ranked = sorted(group, key=lambda entry: entry.quality.kl if entry.quality else float("inf"))
            rows += [_row(name_of[entry.folder], entry, group) for entry in ranked]
        table = cls(pandas.DataFrame(rows, columns=_COLUMNS).astype(_TYPES))
        table.entries = {name_of[entry.folder]: entry for group in groups for entry in group}
        table.originals, table.loading = originals, loading
        return table

    @property
    def is_comparable(self) -> bool:
        """Whether the checkpoints of each original are all measured, and on one text."""
        first: dict[object, Any] = {}
        return all(
            x.original and x.quality and are_alike(x.quality, first.setdefault(x.original.identity, x.quality))
            for x in self.entries.values()
        )

    def difference(self, first: Any, second: Any) -> Difference:
        """Between two runs, each given by its name, its folder or its Result."""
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
        """A row for each prompt, and a column for the original and each of `runs`. One model is loaded at a time."""
        prompts = checked_prompts(prompts, max_new_tokens)
        found = answer_in_turn(self.sources(runs), prompts, chat=chat, max_new_tokens=max_new_tokens, **self.loading)
        return pandas.DataFrame(dict(found), index=pandas.Index(prompts, name="prompt"))

    def sources(self, runs: Sequence[Any] | None = None) -> dict[str, Original | Path]:
        """Those runs, or all, and before them their originals."""
        chosen = {name: self.entries[name] for name in (self.entries if runs is None else map(self._name, runs))}
        wanted = {entry.original.identity for entry in chosen.values() if entry.original}
        originals = {name: original for name, original in self.originals.items() if original.identity in wanted}
        return {**originals, **{name: entry.folder for name, entry in chosen.items()}}

    def points(self, chosen: Sequence[str] = ()) -> list[Point]:
        """Each is labelled with its place among the runs of the table."""
        runs = enumerate(self[self["folder"].notna()].itertuples(), 1)
        return [
            Point(int(x.bytes), x.kl, str(place), x.name, on_frontier=x.frontier, is_chosen=x.name in chosen)
            for place, x in runs
            if pandas.notna(x.kl)
        ]

    def text(self) -> str:
        """For a terminal. A star marks the frontier."""
        rows = [["*" * row["frontier"], *_cells(row)] for row in self.to_dict("records")]
        return str(pandas.DataFrame(rows, columns=["", *(title for title, _ in SHOWN.values())]).to_string(index=False))

    def _repr_html_(self) -> str:
        places = iter(range(1, len(self) + 1))
        titles = "".join(f"<th>{title}</th>" for title, _ in SHOWN.values())
        rows = "".join(
            f"<tr><td>{next(places) if pandas.notna(row['folder']) else ''}</td>{cells_html(row)}</tr>"
            for row in self.to_dict("records")
        )
        return f"<div><table><tr><th></th>{titles}</tr>{rows}</table>{size_against_kl(self.points())}</div>"

    def _name(self, run: Any) -> str:
        given = str(getattr(run, "folder", run))
        if given in self.entries:
            return given
        if found := [name for name, entry in self.entries.items() if entry.folder == Path(given).resolve()]:
            return str(found[0])
        raise WorkbenchError(
            f"{given!r} is not a run of this table.{suggest(given, self.entries) or ' See its names.'}"
        )


def cells_html(row: dict[str, Any]) -> str:
    return "".join(f"<td>{escape(text)}</td>" for text in _cells(row))


def _cells(row: dict[str, Any]) -> list[str]:
    return ["" if pandas.isna(row[column]) else shown(row[column]) for column, (_, shown) in SHOWN.items()]


def _baseline(name: str, original: Original, group: Sequence[Entry]) -> dict[str, Any]:
    row = {"name": name, "recipe": "", "kl": 0.0, "top1": 1.0, "frontier": False, "original": original.identity[0]}
    row["bytes"] = next((entry.original_bytes for entry in group if entry.original_bytes), None)
    if quality := next((entry.quality for entry in group if entry.quality), None):
        row |= {"perplexity": quality.base_perplexity, "text": quality.text}
    return row


def _row(name: str, entry: Entry, group: Sequence[Entry]) -> dict[str, Any]:
    row = {key: getattr(entry, key) for key in ("bytes", "seconds", "peak_bytes", "disk_bytes")}
    row |= {"name": name, "recipe": entry.description, "folder": str(entry.folder), "frontier": False}
    row["original"] = entry.original and entry.original.identity[0]
    if quality := entry.quality:
        own = entry.bytes, quality.kl
        rivals = [(x.bytes, x.quality.kl) for x in group if x.quality and are_alike(x.quality, quality)]
        is_beaten = any(other != own and other[0] <= own[0] and other[1] <= own[1] for other in rivals)
        row |= {key: getattr(quality, key) for key in ("kl", "perplexity", "top1", "text")} | {
            "frontier": not is_beaten
        }
    return row
