"""The panels for what is on the disk: the run list, and the tools for any one checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.display import size_against_kl
from workbench.errors import Notice, WorkbenchError
from workbench.storage.runs import RUNS
from workbench.ui import markup
from workbench.ui.checkpoints import CheckpointTools, Listing, RunList
from workbench.ui.controls import button, checkbox, field, fold, html, job_controls, panel, row, show, styled
from workbench.ui.state import Status
from workbench.units import format_size

_TABLE_ADVICE = (
    "Click a title to sort. Pick one run or two to compare or delete them. The line joins those that no other beats."
)
_NOT_COMPARABLE = "Not all of these were measured on one text, so their figures do not compare yet. Press Measure."


def run_list_panel(run_list: RunList) -> widgets.VBox:
    view = fold("Runs", lambda: _run_list_controls(run_list))
    view.children[0].observe(lambda change: run_list.refresh() if change.new else None, "value")
    return panel("runs", view)


def _run_list_controls(run_list: RunList) -> list[widgets.Widget]:
    def attempt(action: Callable[[], None]) -> None:
        run_list.status = Status()
        try:
            action()
        except WorkbenchError as error:
            run_list.status = Status("error", str(error))

    def ask_to_delete() -> None:
        names = " and ".join(run_list.picked)
        question_text.value = markup.hint(f"Delete {names}? Checkpoints from elsewhere only leave the list.")
        show(question, True)

    def delete_picked() -> None:
        show(question, False)
        run_list.delete([run_list.table.entries[name].folder for name in run_list.picked])

    other = _path_field("Another checkpoint", "A folder or a Hub id")
    add = button("Add", partial(attempt, lambda: run_list.add(other.value)))
    measure = button("Measure", partial(attempt, run_list.measure))
    compare = button("Compare answers", partial(attempt, run_list.compare_answers))
    delete = button("Delete…", ask_to_delete)
    delete_unfinished = button("Delete unfinished runs", partial(attempt, run_list.delete_unfinished))
    stop, status = job_controls(run_list, add, measure, delete_unfinished)
    table, difference, answers, question_text = html(), html(), html(), html()
    confirm = button("Delete", partial(attempt, delete_picked))
    question = styled(row(question_text, confirm, button("Keep", lambda: show(question, False))), "wb-question")

    def draw_table() -> None:
        listing, comparison = run_list.listing, run_list.table
        if listing is None:
            table.value = markup.status(Status("working", "Reading the runs…"))
            return
        needs_measuring = comparison is not None and not comparison.is_comparable
        problems = [*listing.problems, _NOT_COMPARABLE] if needs_measuring else listing.problems
        table.value = (
            _table_html(comparison, run_list.sorted_by, run_list.picked)
            + _disk_html(listing)
            + markup.notices(Notice("warning", problem) for problem in problems)
        )
        is_pair = comparison is not None and len(comparison.entries.keys() & run_list.picked) == 2
        difference.value = comparison.difference(*run_list.picked)._repr_html_() if is_pair else ""
        show(measure, needs_measuring)
        show(delete_unfinished, listing.unfinished_bytes)

    def draw_buttons() -> None:
        show(question, False)
        compare.disabled = delete.disabled = bool(run_list.state.job) or not run_list.picked

    def draw_answers() -> None:
        answers.value = _answers_html(run_list.answers, run_list.preview.chat)

    run_list.watch(draw_table, "listing", "sorted_by", "picked")
    run_list.watch(draw_buttons, "status", "picked")
    run_list.state.on_change(draw_buttons, "job")
    run_list.watch(draw_answers, "answers")
    buttons = row(compare, delete, measure, delete_unfinished, stop)
    return [table, difference, buttons, question, status, answers, row(other, add)]


def _table_html(comparison: Any, sorted_by: tuple[str, bool], picked: Sequence[str]) -> str:
    """Return the table of runs, and their chart of size against KL divergence."""
    if comparison is None:
        return markup.hint(f"There are no runs in {RUNS} yet.")
    from workbench.api.compare import SHOWN, cells_html

    column, ascends = sorted_by
    order = f' aria-sort="{"ascending" if ascends else "descending"}"'
    titles = "".join(
        f'<th{order * (name == column)}><button data-sort="{name}">{title}</button></th>'
        for name, (title, _) in SHOWN.items()
    )
    numbers = {name: number for number, name in enumerate(comparison["name"][comparison["folder"].notna()], 1)}
    rows = ""
    for run in comparison.sort_values(column, ascending=ascends, kind="stable").to_dict("records"):
        if (name := run["name"]) in numbers:
            box = f'<button role="checkbox" aria-checked="{str(name in picked).lower()}" aria-label="{escape(name)}">'
            rows += f'<tr data-pick="{escape(name)}"><td>{box}</button> {numbers[name]}</td>{cells_html(run)}</tr>'
        else:
            rows += f'<tr class="wb-baseline"><td></td>{cells_html(run)}</tr>'
    table = f'<div class="wb-table"><table><tr><th></th>{titles}</tr>{rows}</table></div>'
    return table + size_against_kl(comparison.points(picked)) + markup.hint(_TABLE_ADVICE)


def _disk_html(listing: Listing) -> str:
    entries = [] if listing.table is None else listing.table.entries.values()
    sizes = [entry.disk_bytes for entry in entries if entry.folder.parent.name == RUNS.name]
    if not sizes and not listing.unfinished_bytes:
        return ""
    unfinished = f", and unfinished ones {format_size(listing.unfinished_bytes)}" if listing.unfinished_bytes else ""
    return markup.hint(f"On the disk, the runs in {RUNS} take {format_size(sum(sizes))}{unfinished}.")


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


def checkpoint_panel(tools: CheckpointTools) -> widgets.VBox:
    return panel("checkpoint", fold("Open a checkpoint", lambda: _checkpoint_controls(tools)))


def _checkpoint_controls(tools: CheckpointTools) -> list[widgets.Widget]:
    checkpoint = _path_field("Checkpoint", "A folder or a Hub id")
    dense_folder = _path_field("Decompress to", "Its name, with -dense")
    overwrite = checkbox("Overwrite")
    model = _path_field("Made from", "The one in its record")
    dataset = _path_field("Calibrated on", "The one in its record")

    inspect = button("Inspect", lambda: tools.inspect(checkpoint.value))
    verify = button("Verify", lambda: tools.verify(checkpoint.value))
    decompress = button("Decompress", lambda: tools.decompress(checkpoint.value, dense_folder.value, overwrite.value))
    rerun = button("Rerun", lambda: tools.rerun(checkpoint.value, model.value, dataset.value))
    stop, status = job_controls(tools, inspect, verify, decompress, rerun)
    summaries = html()

    def draw() -> None:
        summaries.value = "".join(summary.html() for summary in tools.summaries)

    tools.watch(draw, "summaries")
    return [
        html(markup.hint("One that Workbench or llm-compressor wrote, or a plain model.")),
        row(checkpoint, inspect, verify),
        row(dense_folder, overwrite, decompress, stop),
        row(model, dataset, rerun),
        status,
        summaries,
    ]


def _path_field(label: str, placeholder: str) -> widgets.Text:
    """A field that is read only when a button is pressed."""
    return field(widgets.Text(description=label, placeholder=placeholder), "wb-wide")
