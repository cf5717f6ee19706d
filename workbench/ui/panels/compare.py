"""The Compare tab: all runs in a table and a chart, and the selected run against another."""

from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import Notice
from workbench.ui import markup
from workbench.ui.checkpoints import Comparer
from workbench.ui.controls import (
    attempt,
    button,
    columns,
    disable_while_busy,
    dropdown,
    html,
    job_status,
    on_edit,
    panel,
    path_field,
    row,
    show,
    stack,
    styled,
)
from workbench.ui.state import Status

_ADVICE = "Click a title to sort, and a run to select it. The line joins the runs that no other beats."
_NOT_COMPARABLE = "Not all of these were measured on one text, so their figures do not compare yet. Press Measure."
_CHART_SIZE = 400, 190


def compare_page(comparer: Comparer) -> widgets.VBox:
    runs, store = comparer.runs, comparer.runs.store
    table, chart, difference, answers, refusal = html(), html(), html(), html(), html()
    other = path_field("Another checkpoint", "A folder or a Hub id")
    add = button("Add", partial(attempt, lambda: comparer.add(other.value), refusal))
    measure = button("Measure", partial(attempt, comparer.measure, refusal))
    compare = button("Compare answers", partial(attempt, comparer.compare_answers, refusal))
    rival = dropdown("Against", [])
    pair = stack(row(rival, compare), difference)
    drawing = on_edit(rival, lambda folder: comparer.update(rival=folder or None))

    def draw() -> None:
        comparison, names = comparer.table, comparer.pair
        needs_measuring = comparison is not None and not comparison.is_comparable
        show(measure, needs_measuring)
        show(pair, runs.run and store.listing and store.listing.entry(runs.run.folder))
        if comparison is None:
            waiting = markup.status(Status("working", "Reading the runs…"))
            table.value = markup.hint("There are no finished runs yet.") if store.listing else waiting
            chart.value = ""
            return
        table.value = _table_html(comparison, comparer.sorted_by, runs.run and runs.run.folder)
        table.value += markup.notices([Notice("warning", _NOT_COMPARABLE)] * needs_measuring)
        chart.value = comparison.chart(names, _CHART_SIZE) + markup.hint(_ADVICE)
        difference.value = comparison.difference(*names[::-1])._repr_html_() if len(names) == 2 else ""
        draw_rivals(comparison)

    def draw_rivals(comparison: Any) -> None:
        selected = runs.run and runs.run.folder
        rivals = {name: entry.folder for name, entry in comparison.entries.items() if entry.folder != selected}
        rival.description = f"{runs.run.name} against" if runs.run else "Against"
        with drawing():
            rival.options = [("The original alone", ""), *rivals.items()]
            rival.value = comparer.rival if comparer.rival in rivals.values() else ""

    def draw_answers() -> None:
        answers.value = _answers_html(comparer.answers, comparer.preview.chat)

    runs.watch_store(draw, "listing")
    runs.on_change(draw, "run")
    comparer.on_change(draw, "sorted_by", "rival")
    comparer.watch(draw_answers, "answers")
    disable_while_busy(comparer.state, add, measure, compare)
    halves = styled(columns(chart, pair), "wb-halves")
    return panel("compare", table, halves, refusal, job_status(comparer), answers, row(other, add, measure))


def _table_html(comparison: Any, sorted_by: tuple[str, bool], selected: object) -> str:
    from workbench.api.compare import cells_html

    column, ascends = sorted_by
    order = f' aria-sort="{"ascending" if ascends else "descending"}"'
    titles = "".join(
        f'<th{order * (name == column)}><button data-sort="{name}">{title}</button></th>'
        for name, title in comparison.shown.items()
    )
    rows = ""
    for run in comparison.sort_values(column, ascending=ascends, kind="stable").to_dict("records"):
        if entry := comparison.entries.get(run["name"]):
            attributes = f'data-run="{escape(run["folder"])}" aria-selected="{str(entry.folder == selected).lower()}"'
        else:
            attributes = 'class="wb-baseline"'
        rows += f"<tr {attributes}>{cells_html(run, comparison.shown)}</tr>"
    return f'<div class="wb-table"><table><tr>{titles}</tr>{rows}</table></div>'


def _answers_html(answers: Mapping[str, Sequence[tuple[str, str]]], chat: bool) -> str:
    """Return a row for each prompt, with a column for each model."""
    rows = ""
    for pairs in zip(*answers.values(), strict=True):
        cards = "".join(
            f'<div class="wb-answer"><b>{escape(name)}</b><div>{markup.prompt(prompt, chat)}{escape(text)}</div></div>'
            for name, (prompt, text) in zip(answers, pairs, strict=True)
        )
        rows += f'<div class="wb-answers" style="grid-template-columns:repeat({len(answers)},1fr)">{cards}</div>'
    return rows
