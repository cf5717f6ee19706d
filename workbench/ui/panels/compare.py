"""The Compare tab: all runs in a table and a chart, and the selected run against another."""

from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import Notice
from workbench.ui import markup
from workbench.ui.comparing import Comparer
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
    row,
    show,
    stack,
    styled,
)
from workbench.ui.panels.evidence import tools
from workbench.ui.queueing import RunQueue
from workbench.ui.state import Status

_ADVICE = "Click a title to sort, and a run to select it. The line joins the runs that no other is shown to beat."
_NOT_COMPARABLE = "Not all of these were measured on one text, so their figures do not compare yet. Press Measure."
_SHOWN_NOTICES = 3
_CHART_SIZE = 400, 190


def compare_page(comparer: Comparer, queue: RunQueue) -> widgets.VBox:
    runs, store = comparer.runs, comparer.runs.store
    table, chart, difference, answers, queued, refusal = (html() for _ in range(6))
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
            problems = markup.notices(Notice("warning", x) for x in (store.listing.problems if store.listing else ()))
            table.value = problems or markup.hint("There are no finished runs yet.") if store.listing else waiting
            chart.value = ""
            return
        table.value = _table_html(comparison, comparer.sorted_by, runs.run and runs.run.folder)
        table.value += markup.notices([Notice("warning", _NOT_COMPARABLE)] * needs_measuring)
        table.value += markup.notices(comparison.notices[:_SHOWN_NOTICES])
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

    def draw_queue() -> None:
        ways = {"running": "Running", "queued": "Queued", "failed": "Failed"}
        names = {way: [run.name for run in store.runs.values() if run.state == state] for state, way in ways.items()}
        line = " ".join(f"{way}: {'; '.join(each)}." for way, each in names.items() if each)
        queued.value = markup.hint(line) if line else ""

    def draw_answers() -> None:
        answers.value = _answers_html(comparer.answers, comparer.preview.chat)

    runs.watch_store(draw, "listing")
    runs.watch_store(draw_queue, "runs")
    runs.on_change(draw, "run")
    comparer.on_change(draw, "sorted_by", "rival")
    comparer.watch(draw_answers, "answers")
    disable_while_busy(comparer.state, measure, compare)
    halves = styled(columns(chart, pair), "wb-halves")
    forms = tools(comparer, queue, refusal)
    return panel("compare", table, row(measure), queued, halves, answers, forms, refusal, job_status(comparer))


def _table_html(comparison: Any, sorted_by: tuple[str, bool], selected: object) -> str:
    from workbench.api.comparison import cells_html

    column, ascends = sorted_by if sorted_by[0] in comparison else ("kl", True)
    order = f' aria-sort="{"ascending" if ascends else "descending"}"'
    titles = "".join(
        f'<th{order * (name == column)}><button data-sort="{escape(name)}">{escape(title)}</button></th>'
        for name, title in comparison.shown.items()
    )
    rows = ""
    for run in comparison.sort_values(column, ascending=ascends, kind="stable").to_dict("records"):
        if entry := comparison.entries.get(run["name"]):
            attributes = f'data-run="{escape(run["folder"])}" aria-selected="{str(entry.folder == selected).lower()}"'
        else:
            attributes = 'class="wb-baseline"'
        rows += f"<tr {attributes}>{cells_html(comparison.cells(run))}</tr>"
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
