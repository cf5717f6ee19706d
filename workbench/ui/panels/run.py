"""Run and Stop, with the live view of the latest run."""

import ipywidgets as widgets
from traitlets import link

from workbench.ui import markup
from workbench.ui.actions import Actions
from workbench.ui.controls import button, html, panel, row, show
from workbench.ui.live import LiveView
from workbench.ui.state import SETTINGS, State


def run_panel(state: State, actions: Actions) -> widgets.VBox:
    run, stop = button("Run", actions.run, primary=True), button("Stop", actions.jobs.stop)
    resume, hint = button("Resume", lambda: actions.run(resume=True), primary=True), html()
    problem, live = html(), LiveView()

    def draw() -> None:
        run.disabled = bool(state.activity) or not state.has_model or state.plan_status.level == "error"
        offered = state.can_resume and not state.activity
        show(resume, offered)
        run.description, run.button_style = ("Start over", "") if offered else ("Run", "primary")
        hint.value = markup.hint(_advice(state))
        stop.disabled = state.activity != "run"
        problem.value = markup.status(state.run_status) if state.run_status.level == "error" else ""

    def follow() -> None:
        show(live, state.log)
        if state.log:
            live.follow(state.log)

    link((state, "selected"), (live, "selected"))
    state.watch(draw, *SETTINGS, "activity", "plan_status", "run_status", "unfinished")
    state.watch(follow, "log")
    return panel("run", row(resume, run, stop, hint), problem, live)


def _advice(state: State) -> str:
    if state.unfinished is None or state.activity:
        return "It runs in a process of its own, so the notebook stays usable."
    done = f"{state.unfinished.point.done} of {state.unfinished.point.total} {state.unfinished.point.unit}"
    if state.can_resume:
        return f"{done} are finished, and Resume goes on from there."
    return f"Run deletes the {done} that were finished with other settings. Put those back to resume."
