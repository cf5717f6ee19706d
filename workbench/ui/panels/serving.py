"""The Serving tab: a card's memory and a context, what the plan and the selected run need of it, and the speed."""

from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.planning.runtimes import TITLES
from workbench.ui import markup
from workbench.ui.controls import (
    attempt,
    button,
    columns,
    dropdown,
    html,
    job_status,
    linked,
    on_edit,
    panel,
    path_field,
    row,
    show,
    stack,
    styled,
    text_field,
)
from workbench.ui.serving import LABELS, ServingFit
from workbench.ui.state import Status
from workbench.units import counted, format_size

_PLACEHOLDERS = {
    "memory": "Such as 24GB",
    "context": "The model's longest",
    "kv_cache_dtype": "Such as fp8 or q8_0",
    "tensor_parallel_size": "1",
}
_COLOURS = {"weights": "#0072b2", "cache of a sequence": "#009e73", "overhead (estimate)": "#8c8c8c"}


def serving_page(serving_fit: ServingFit) -> widgets.VBox:
    fields = [linked(serving_fit, name, text_field(LABELS[name], hint)) for name, hint in _PLACEHOLDERS.items()]
    runtimes = [("Its usual runtime", ""), *((title, name) for name, title in TITLES.items())]
    runtime = linked(serving_fit, "runtime", dropdown(LABELS["runtime"], runtimes))
    sides = columns(_plan_side(serving_fit), _run_side(serving_fit), "wb-halves")
    sides.layout.grid_gap = "12px 24px"
    serving_fit.open()
    return panel("serving", row(*fields, runtime), sides)


def _plan_side(serving_fit: ServingFit) -> widgets.VBox:
    state, figures = serving_fit.state, html()

    def draw() -> None:
        waiting = "" if state.plan or state.plan_status.level == "working" else "There is no plan yet. See Recipe."
        figures.value = "<b>The plan, before its run</b>" + _figures_html(serving_fit.of_plan, waiting)

    serving_fit.watch(draw, "of_plan")
    state.on_change(draw, "plan_status")
    return styled(stack(figures), "wb-of-plan")


def _run_side(serving_fit: ServingFit) -> widgets.VBox:
    runs, figures, speed, refusal = serving_fit.runs, html(), html(), html()
    chooser = dropdown("Finished run", [])
    drawing = on_edit(chooser, lambda folder: runs.select(folder))
    program = linked(serving_fit, "program", path_field("Program", "llama-bench, or the Python that has vLLM"))
    measure = button("Measure speed", lambda: attempt(serving_fit.measure, refusal), primary=True)
    timing = stack(row(program, measure), refusal, job_status(serving_fit), speed)

    def draw() -> None:
        finished = [(run.name, run.folder) for run in runs.store.runs.values() if run.state == "done"]
        selected = runs.run.folder if runs.run and runs.run.state == "done" else None
        with drawing():
            if list(chooser.options) != finished:
                chooser.options = finished
            chooser.value = selected if selected in dict(finished).values() else None
        show(chooser, finished)
        show(timing, selected)
        measure.disabled = bool(serving_fit.state.job)
        advice = "Choose a run." if finished else "Once a run has finished, its figures and its speed are here."
        figures.value = _figures_html(serving_fit.of_run, "" if selected else advice)
        measured = serving_fit.speed
        speed.value = markup.facts(measured.facts()) + markup.notices(measured.notices) if measured else ""

    runs.watch_store(draw, "runs")
    runs.on_change(draw, "selection")
    serving_fit.on_change(draw, "of_run", "speeds")
    serving_fit.state.on_change(draw, "job")
    return styled(stack(chooser, figures, timing), "wb-of-run")


def _figures_html(serving: Any, advice: str) -> str:
    if serving is None:
        return markup.hint(advice) if advice else markup.status(Status("working", "Counting…"))
    if isinstance(serving, Status):
        return markup.status(serving)
    return _tiles_html(serving) + _bar_html(serving) + markup.facts(serving.facts()) + markup.notices(serving.notices)


def _tiles_html(serving: Any) -> str:
    from workbench.api.serving import roughly  # It is loaded by now, and must not delay the widget's first paint.

    if serving.needed_bytes is None:
        return ""
    tiles = [("Needs about", roughly(serving.needed_bytes), f"for {counted(serving.context, 'token')}")]
    if serving.memory:
        tiles.append(("Fits", "Yes" if serving.fits else "No", f"in {format_size(serving.memory)}"))
    if serving.sequences is not None:
        tiles.append(("Sequences", f"{serving.sequences:,}", "at once"))
    return markup.tiles(tiles, estimates=True)


def _bar_html(serving: Any) -> str:
    """The card's memory, filled from the left. A line marks its end if the model needs more."""
    if serving.needed_bytes is None:
        return ""
    sizes = dict(zip(_COLOURS, (serving.weight_bytes, serving.cache_bytes, serving.overhead_bytes), strict=True))
    whole = max(serving.needed_bytes, serving.memory or 0)
    parts = "".join(
        f'<div style="width:{x / whole:.2%};background:{_COLOURS[name]}"></div>' for name, x in sizes.items()
    )
    if serving.fits is False:
        place = f"position:absolute;left:{serving.memory / whole:.2%};top:-3px;bottom:-3px"
        parts += f'<div style="{place};border-left:2px solid var(--wb-bad)"></div>'
    label = escape(", ".join(f"{name} {format_size(size)}" for name, size in sizes.items()))
    look = "position:relative;display:flex;height:12px;margin:8px 0 2px;background:var(--wb-fill)"
    keys = " ".join(f'<span style="color:{_COLOURS[name]}">■</span> {name}&ensp;' for name in sizes)
    return (
        f'<div role="img" aria-label="{label}" style="{look};outline:1px solid var(--wb-line)">{parts}</div>'
        f'<div class="wb-quiet" style="margin-bottom:6px">{keys}</div>'
    )
