"""The bar that is always in view: the model, the forecast, Run or Stop, the tabs and the progress."""

from collections.abc import Sequence
from functools import partial
from html import escape

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.controls import Question, attempt, button, html, linked, row, show, styled, tabs, text_field
from workbench.ui.fitting import Fitter
from workbench.ui.live import progress_html
from workbench.ui.panels.plan import memory_needs
from workbench.ui.queueing import RunQueue
from workbench.ui.running import Runner
from workbench.ui.state import SETTINGS, State
from workbench.units import format_estimate, format_size

_EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bar(runner: Runner, queue: RunQueue, fitter: Fitter, question: Question, titles: Sequence[str]) -> widgets.VBox:
    state, runs = runner.state, runner.runs
    forecast, progress, refusal = styled(html(), "wb-forecast"), styled(html(), "wb-now"), html()

    def ask_to_start_over() -> None:
        if (run := runner.stopped) and (point := run.resume_point):
            text = f"Start {run.name} over? Its {point.done} of {point.total} finished {point.unit} are deleted."
            question.ask(text, "Start over", partial(attempt, runner.start_over, refusal))

    run = button("Run", partial(attempt, runner.run, refusal), primary=True)
    resume = button("Resume", partial(attempt, lambda: runner.resume(runner.stopped), refusal), primary=True)
    start_over = button("Start over…", ask_to_start_over)
    add = button("Queue", partial(attempt, queue.add, refusal), tooltip="Run these settings after the present work")
    go_on = button("Run the queue", partial(attempt, queue.go_on, refusal))
    stop = button("Stop", lambda: runner.scheduler_on_show.stop())

    def draw_buttons() -> None:
        is_busy = bool(state.job or runner.going)
        offers_resume = not is_busy and runner.stopped is not None
        cannot_start = is_busy or fitter.trial is not None
        for control, shown in ((run, not is_busy and not offers_resume), (stop, is_busy)):
            show(control, shown)
        for control in (resume, start_over):
            show(control, offers_resume)
            control.disabled = cannot_start
        run.disabled = cannot_start or not state.has_model or state.plan_status.level == "error"
        is_new = all(each.settings != state.settings() for each in (*runner.queued, *runs.store.running))
        show(add, state.job and is_new and state.has_model and state.plan_status.level != "error" and not fitter.trial)
        show(go_on, not is_busy and runner.queued)

    def draw_forecast() -> None:
        forecast.value = _forecast_html(state, fitter)

    def draw_progress() -> None:
        progress.value = _progress_html(runner)

    def follow_job() -> None:
        """The job's own status is shown while it works."""
        if job := state.job:
            if job not in followed:
                followed.append(job)
                job.on_change(draw_progress, "status")
            refusal.value = ""
        draw_progress()

    followed: list[object] = []
    state.watch(draw_buttons, *SETTINGS, "job", "plan_status")
    state.watch(draw_forecast, "plan", "plan_status")
    state.on_change(follow_job, "job")
    fitter.on_change(draw_buttons, "trial")
    fitter.on_change(draw_forecast, "trial")
    runs.watch_store(draw_buttons, "runs")
    runs.watch_store(draw_progress, "runs", "tick")
    runs.on_change(draw_progress, "run", "details")

    first = styled(row(_model_field(state), forecast, go_on, start_over, resume, add, run, stop), "wb-first")
    second = row(linked(state, "tab", styled(tabs("Tab", [(title, title) for title in titles]), "wb-titles")), progress)
    return styled(widgets.VBox([first, styled(second, "wb-second"), question, refusal]), "wb-bar")


def _model_field(state: State) -> widgets.Text:
    name = text_field("Model", "", "wb-name")

    def as_text() -> str:
        return state.model if isinstance(state.model, str) else ""

    def draw() -> None:
        is_loaded = not isinstance(state.model, str)
        name.placeholder = f"A loaded {type(state.model).__name__}" if is_loaded else f"A folder, or {_EXAMPLE}"
        name.value = as_text()
        name.layout.width = f"calc({len(name.value or name.placeholder)}ch + 72px)"

    def edit(_: object) -> None:
        if name.value != as_text():
            state.model = name.value

    state.watch(draw, "model")
    name.observe(edit, "value")
    return name


def _forecast_html(state: State, fitter: Fitter) -> str:
    if fit := fitter.trial:
        return f"<b>{format_size(fit.bytes)}</b> {markup.quiet('for the fit. Use it or go back to run.')}"
    if state.problem and state.plan_status.level == "error":
        fault = "settings" if state.problem.fault == "plan" else state.problem.fault
        return markup.link(f"Correct the {fault} to run", "Recipe" if fault == "recipe" else "Model and data")
    if (plan := state.plan) is None:
        return markup.quiet(state.plan_status.message)
    needs = [f"{format_size(needed)} of {name}" for name, _, needed in memory_needs(plan)]
    rest = ", ".join([f"in about {format_estimate(plan.seconds)}", *needs])
    is_stale = str(state.plan_status.level == "working").lower()
    return f'<span aria-busy="{is_stale}"><b>{format_size(plan.output_bytes)}</b> {escape(rest)}</span>'


def _progress_html(runner: Runner) -> str:
    """Return the work in progress, or else how the selected run ended."""
    job, going, runs = runner.state.job, runner.going, runner.runs
    if job and job is not runner:
        return markup.status(job.status) if job.status.level == "working" else ""
    run = going or runs.run
    if not run or not run.log or (not run.log.progress and run.state == "done"):
        return ""
    result = None if going else runs.result_on_show
    return progress_html(run.log, run.name, result and result.seconds)
