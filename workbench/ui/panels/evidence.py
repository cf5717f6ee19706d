"""The forms under the Compare tab's table: sweeping recipes, measuring the runs, and writing a report."""

from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.comparing import Comparer
from workbench.ui.controls import (
    attempt,
    button,
    checkbox,
    disable_while_busy,
    dropdown,
    html,
    linked,
    pages,
    path_field,
    row,
    stack,
    styled,
    tabs,
)
from workbench.ui.queueing import RunQueue
from workbench.ui.wording import CHECKBOXES, FIELDS

_TOOLS = [("Sweep", "sweep"), ("Text and tasks", "measure"), ("Report", "report"), ("Add a checkpoint", "add")]
_SCORINGS = [
    ("By the answers' kind", ""),
    ("Exact", "exact"),
    ("Contained", "contains"),
    ("Numeric", "numeric"),
    ("Multiple choice", "choice"),
]


def tools(comparer: Comparer, queue: RunQueue, refusal: widgets.HTML) -> widgets.VBox:
    def field(trait: str, label: str, placeholder: str, is_wide: bool = True) -> widgets.Text:
        control = linked(comparer, trait, path_field(label, placeholder))
        return control if is_wide else control.remove_class("wb-wide")

    def starter(label: str, action: Callable[[], object]) -> widgets.Button:
        disable_while_busy(comparer.state, control := button(label, partial(attempt, action, refusal)))
        return control

    def sweep() -> widgets.Box:
        return row(
            linked(queue, "recipes", path_field("Recipes", "w4a16, w8a16 (empty: the one in the editor)")),
            linked(queue, "grid", path_field("Grid", "group_size=32,64; effort=default,best")),
            button("Queue the runs", partial(attempt, queue.sweep_as_typed, refusal)),
        )

    def measure() -> widgets.Box:
        return row(
            field("dataset", "Held-out text", "The runs' own, or the built-in"),
            field("tokens", FIELDS["evaluation_tokens"], "4096", is_wide=False),
            field("tasks", FIELDS["tasks"], "Files of prompts and answers, or lm-eval's names"),
            linked(comparer, "scoring", dropdown(FIELDS["scoring"], _SCORINGS)),
            field("task_rows", "Rows of a task", "All", is_wide=False),
            starter("Measure all runs", comparer.measure),
        )

    def report() -> widgets.VBox:
        written = html()
        comparer.watch(
            lambda: written.set_trait("value", markup.summary(comparer.written) if comparer.written else ""), "written"
        )
        fields = row(
            field("path", "File", "report.html"),
            field("memory", FIELDS["memory"], "Any", is_wide=False),
            field("context", FIELDS["context"], "The longest", is_wide=False),
            field("max_kl", FIELDS["max_kl"], "Any", is_wide=False),
            linked(comparer, "include_rows", checkbox(CHECKBOXES["include_rows"])),
            linked(comparer, "overwrite", checkbox(CHECKBOXES["overwrite"])),
            starter("Write the report", comparer.report),
        )
        return stack(fields, written)

    def add() -> widgets.Box:
        other = path_field("Another checkpoint", "A folder or a Hub id")
        return row(other, starter("Add", lambda: comparer.add(other.value)))

    builders = {"sweep": sweep, "measure": measure, "report": report, "add": add}
    chooser = styled(row(linked(comparer, "tool", tabs("Tool", _TOOLS))), "wb-small")
    return styled(stack(chooser, pages(comparer, "tool", builders)), "wb-tools")
