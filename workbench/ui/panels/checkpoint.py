"""Inspecting, verifying, decompressing and repeating a checkpoint that exists already, whoever wrote it."""

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.actions import Actions
from workbench.ui.controls import button, checkbox, field, fold, html, panel, row, show, text_field
from workbench.ui.state import State


def checkpoint_panel(state: State, actions: Actions) -> widgets.VBox:
    return panel("checkpoint", fold("Open a checkpoint", lambda: _controls(state, actions)))


def _controls(state: State, actions: Actions) -> list[widgets.Widget]:
    inspect, verify = button("Inspect", actions.inspect), button("Verify", actions.verify)
    decompress, stop, outcome = button("Decompress", actions.decompress), button("Stop", actions.jobs.stop), html()
    model, data = (
        field(widgets.Text(description=label, placeholder="The one in its record"), "wb-wide")
        for label in ("Made from", "Calibrated on")
    )
    rerun = button("Rerun", lambda: actions.rerun(model.value, data.value))

    def draw() -> None:
        inspect.disabled = verify.disabled = decompress.disabled = rerun.disabled = bool(state.activity)
        show(stop, state.activity == "checkpoint")
        outcome.value = markup.status(state.checkpoint_status) + "".join(found.html() for found in state.findings)

    state.watch(draw, "activity", "checkpoint_status", "findings")
    return [
        html(markup.hint("One that Workbench or llm-compressor wrote, or a plain model.")),
        row(text_field(state, "checkpoint", "Checkpoint", "A folder or a Hub id", "wb-wide"), inspect, verify),
        row(
            text_field(state, "dense_folder", "Decompress to", "Its name, with -dense", "wb-wide"),
            checkbox(state, "dense_overwrite", "Overwrite"),
            decompress,
            stop,
        ),
        row(model, data, rerun),
        outcome,
    ]
