"""Run and Stop, with the live view of the latest run."""

import ipywidgets as widgets
from traitlets import link

from workbench.ui import markup
from workbench.ui.actions import Actions
from workbench.ui.controls import button, html, panel, row, show
from workbench.ui.live import LiveView
from workbench.ui.state import State


def run_panel(state: State, actions: Actions) -> widgets.VBox:
    run, stop = button("Run", actions.run, primary=True), button("Stop", actions.jobs.stop)
    hint = html(markup.hint("It runs in a process of its own, so the notebook stays usable."))
    problem, live = html(), LiveView()

    def draw() -> None:
        run.disabled = bool(state.activity) or not state.has_model or state.plan_status.level == "error"
        stop.disabled = state.activity != "run"
        problem.value = markup.status(state.run_status) if state.run_status.level == "error" else ""

    def follow() -> None:
        show(live, state.log)
        if state.log:
            live.follow(state.log)

    link((state, "selected"), (live, "selected"))
    state.watch(draw, "activity", "model", "plan_status", "run_status")
    state.watch(follow, "log")
    return panel("run", row(run, stop, hint), problem, live)
