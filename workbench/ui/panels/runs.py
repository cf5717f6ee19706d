"""Every run that is kept, with checkpoints from elsewhere: a table, a plot, and two of them side by side."""

from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from workbench.errors import Notice, WorkbenchError
from workbench.ui import markup
from workbench.ui.controls import button, field, fold, html, panel, row, show, styled
from workbench.ui.figures.runs import answers_html, disk_html, table_html
from workbench.ui.jobs import Jobs
from workbench.ui.shelf import Shelf
from workbench.ui.state import State, Status

_UNLIKE = "Not all of these were measured on one text, so their figures do not compare yet. Press Measure."


def runs_panel(state: State, shelf: Shelf, jobs: Jobs) -> widgets.VBox:
    view = fold("Runs", lambda: _controls(state, shelf, jobs))
    view.children[0].observe(lambda change: shelf.refresh() if change.new else None, "value")
    return panel("runs", view)


def _controls(state: State, shelf: Shelf, jobs: Jobs) -> list[widgets.Widget]:
    def attempt(action: Callable[[], None]) -> None:
        state.compare_status = Status()
        try:
            action()
        except WorkbenchError as error:
            state.compare_status = Status("error", str(error))

    def made(label: str, action: Callable[[], None]) -> widgets.Button:
        return button(label, partial(attempt, action))

    def ask(is_asking: bool) -> None:
        show(question, is_asking)
        asked.value = markup.hint(
            f"Delete {' and '.join(state.picked)}? Checkpoints from elsewhere only leave the list."
        )

    def delete() -> None:
        ask(False)
        shelf.delete([shelf.table.entries[name].folder for name in state.picked])

    other = field(widgets.Text(description="Another checkpoint", placeholder="A folder or a Hub id"), "wb-wide")
    add, measure = made("Add", lambda: shelf.add(other.value)), made("Measure", shelf.measure)
    answer, remove = made("Compare answers", shelf.answer), button("Delete…", partial(ask, True))
    clear, stop = made("Delete unfinished runs", shelf.delete_unfinished), button("Stop", jobs.stop)
    table, pair, answers, status, asked = html(), html(), html(), html(), html()
    question = styled(row(asked, made("Delete", delete), button("Keep", partial(ask, False))), "wb-question")

    def draw_table() -> None:
        if (listing := state.listing) is None:
            table.value = markup.status(Status("working", "Reading the runs…"))
            return
        is_unlike = listing.table is not None and not listing.table.is_comparable
        problems = markup.notices(Notice("warning", x) for x in (*listing.problems, *[_UNLIKE] * is_unlike))
        table.value = table_html(listing.table, state.sorted_by, state.picked) + disk_html(listing) + problems
        is_pair = listing.table is not None and len(listing.table.entries.keys() & state.picked) == 2
        pair.value = listing.table.difference(*state.picked)._repr_html_() if is_pair else ""
        show(measure, is_unlike)
        show(clear, listing.unfinished_bytes)

    def draw_controls() -> None:
        ask(False)
        add.disabled = measure.disabled = clear.disabled = bool(state.activity)
        answer.disabled = remove.disabled = bool(state.activity) or not state.picked
        show(stop, state.activity == "compare")
        status.value = markup.status(state.compare_status)

    state.watch(draw_table, "listing", "sorted_by", "picked")
    state.watch(draw_controls, "activity", "compare_status", "picked")
    state.watch(lambda: answers.set_trait("value", answers_html(state.run_answers, state.chat)), "run_answers")
    return [table, pair, row(answer, remove, measure, clear, stop), question, status, answers, row(other, add)]
