"""The HTML of the Runs panel."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from workbench.charts import size_against_kl
from workbench.engine.runs import RUNS
from workbench.ui import markup
from workbench.ui.state import Listing
from workbench.units import format_size

_ADVICE = (
    "Click a title to sort. Pick one run or two to compare or delete them. The line joins those that no other beats."
)


def table_html(table: Any, sorted_by: tuple[str, bool], picked: Sequence[str]) -> str:
    """`sorted_by` is a column, and whether it ascends."""
    if table is None:
        return markup.hint(f"There are no runs in {RUNS} yet.")
    from workbench.engine.comparing.table import SHOWN, cells_html

    column, ascends = sorted_by
    order = f' aria-sort="{"ascending" if ascends else "descending"}"'
    titles = "".join(
        f'<th{order * (name == column)}><button data-sort="{name}">{title}</button></th>'
        for name, (title, _) in SHOWN.items()
    )
    places = {name: place for place, name in enumerate(table["name"][table["folder"].notna()], 1)}
    rows = []
    for row in table.sort_values(column, ascending=ascends, kind="stable").to_dict("records"):
        if (name := row["name"]) in places:
            box = f'<button role="checkbox" aria-checked="{str(name in picked).lower()}" aria-label="{escape(name)}">'
            rows.append(f'<tr data-pick="{escape(name)}"><td>{box}</button> {places[name]}</td>{cells_html(row)}</tr>')
        else:
            rows.append(f'<tr class="wb-baseline"><td></td>{cells_html(row)}</tr>')
    body = f'<div class="wb-table"><table><tr><th></th>{titles}</tr>{"".join(rows)}</table></div>'
    return body + size_against_kl(table.points(picked)) + markup.hint(_ADVICE)


def disk_html(listing: Listing) -> str:
    entries = [] if listing.table is None else listing.table.entries.values()
    own = [entry.disk_bytes for entry in entries if entry.folder.parent.name == RUNS.name]
    unfinished = f", and unfinished ones {format_size(listing.unfinished_bytes)}" * bool(listing.unfinished_bytes)
    return markup.hint(f"On the disk, the runs in {RUNS} take {format_size(sum(own))}{unfinished}.") * bool(
        own or unfinished
    )


def answers_html(answers: Mapping[str, Sequence[tuple[str, str]]], chat: bool) -> str:
    """Each model's prompts, with its answers."""
    rows = []
    for turns in zip(*answers.values(), strict=True):
        cards = "".join(
            f'<div class="wb-answer"><b>{escape(name)}</b>'
            f'<div><span class="wb-quiet">{escape(prompt + chr(10) * chat)}</span>{escape(text)}</div></div>'
            for name, (prompt, text) in zip(answers, turns, strict=True)
        )
        rows.append(f'<div class="wb-answers" style="grid-template-columns:repeat({len(answers)},1fr)">{cards}</div>')
    return "".join(rows)
