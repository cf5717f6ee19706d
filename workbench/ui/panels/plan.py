"""The Plan panel: the estimates, the size slider and the layer map."""

from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets

from workbench.display import Point
from workbench.errors import Notice
from workbench.planning.runtimes import TITLES
from workbench.recipe.catalogue import MODIFIERS
from workbench.ui import markup
from workbench.ui.controls import (
    button,
    checkbox,
    dropdown,
    field,
    fold,
    html,
    job_controls,
    linked,
    panel,
    row,
    show,
    stack,
    styled,
)
from workbench.ui.fitting import Fitter
from workbench.ui.overrides import LayerSelection
from workbench.ui.panels.layer_map import layer_map_view
from workbench.ui.state import State
from workbench.units import counted, format_estimate, format_size

_METHOD_TITLES = {"rtn": "plain rounding", "joint": "joint rounding", "admm": "ADMM"}
"""For the method labels that no step's name spells out."""
_EFFORTS = [("Best: loses least", "best"), ("Default: several times as fast", "default")]
_FIT_ADVICE = "One pass over the calibration data finds which layers can do with fewer bits. Its result is cached."
_MEMORY_ADVICE = "Free some, use fewer or shorter rows, or pick a recipe that needs no data."


def plan_panel(state: State, selection: LayerSelection, fitter: Fitter) -> widgets.VBox:
    title, body, notices = html(), html(), html()

    def draw_title() -> None:
        updating = state.plan_status.level == "working" and state.plan is not None
        title.value = markup.heading("Plan", "Updating…" if updating else "Estimates, made without reading any weights")
        if state.plan is None:
            body.value = _no_plan_html(state)
            notices.value = ""

    def draw() -> None:
        if (plan := state.plan) is None:
            return
        free = {capacity.device: capacity.free_bytes for capacity in state.capacities}
        readers = markup.hint(" ".join(f"{label}: {fact}." for label, fact in plan.readers.facts()))
        body.value = _estimates_html(plan, free) + readers + _shortages_html(plan, free)
        notices.value = markup.notices(notice for notice in plan.notices if not is_shown_elsewhere(notice))

    def is_shown_elsewhere(notice: Notice) -> bool:
        return notice in state.plan.samples.notices or (notice.step is not None and state.recipe_view == "steps")

    state.watch(draw_title, "plan_status", "plan")
    state.watch(draw, "plan", "capacities", "recipe_view")
    return panel("plan", title, body, _fit_view(fitter), layer_map_view(state, selection, fitter), notices)


def _no_plan_html(state: State) -> str:
    if state.problem and state.problem.fault != "plan" and state.plan_status.level == "error":
        return markup.hint(f"Correct the {state.problem.fault} to see the plan.")
    return markup.status(state.plan_status) or markup.hint("Name a model and press Enter to see the plan.")


def _estimates_html(plan: Any, free: Mapping[str, int]) -> str:
    tiles = [markup.size_tile(plan.output_bytes, plan.source_bytes)]
    for name, device, needed in _memory_needs(plan):
        room = f"of {format_size(free[device])} free" if device in free else ""
        tiles.append((f"Peak {name}", format_size(needed), room))
    tiles.append(("Time", format_estimate(plan.seconds), f"roughly, with {format_size(plan.disk_bytes)} of disk"))

    changed = [layer.method for layer in plan.steps.active]
    labels = dict.fromkeys(label for method in changed for label in method.split("+"))
    methods = f"by {', '.join(map(_method_title, labels))}" if labels else ""
    tiles.append(("Layers changed", f"{len(changed):,} of {len(plan.steps.layers):,}", methods))

    order = ""
    if trainings := getattr(plan, "configs", {}).values():
        steps = sum(training.steps for training in trainings)
        tiles.append(("Training", f"{steps:,} steps", f"on {plan.data.tokens:,} tokens"))
        stages = " ".join(f"{number}. {plan.describe(stage)}." for number, stage in enumerate(plan.stages, 1))
        order = markup.hint(f"In this order: {stages}")
    elif plan.data and plan.data.rows_used:
        tiles.append(("Calibration", f"{plan.data.tokens:,} tokens", f"in {counted(plan.data.rows_used, 'row')}"))
    else:
        tiles.append(("Calibration", "None", "this recipe needs no data"))
    return markup.tiles(tiles, estimates=True) + order


def _method_title(label: str) -> str:
    """Return a method's label with the capitals that it has in its step's name."""
    for name, modifier in MODIFIERS.items():
        if modifier.method == label and name.lower().startswith(label):
            return name[: len(label)]
    return _METHOD_TITLES.get(label, label)


def _memory_needs(plan: Any) -> list[tuple[str, str, int]]:
    """Return what each kind of memory is called, its device, and the bytes that the run needs of it."""
    needs = [("RAM", "cpu", plan.peak_bytes)]
    if plan.forecast.device_bytes:
        needs.append(("GPU memory", plan.device, plan.forecast.device_bytes))
    return needs


def _shortages_html(plan: Any, free: Mapping[str, int]) -> str:
    shortages = {name: needed - free.get(device, needed) for name, device, needed in _memory_needs(plan)}
    return markup.notices(
        Notice("warning", f"The run needs about {format_size(short)} more {name} than is free. {_MEMORY_ADVICE}")
        for name, short in shortages.items()
        if short > 0
    )


def _fit_view(fitter: Fitter) -> widgets.VBox:
    """The fold opens when there is a fit to show, and closing it drops the fit."""
    view = fold("Fit a size", lambda: _fit_controls(fitter))
    toggle = view.children[0]
    toggle.observe(lambda change: None if change.new else fitter.drop_trial(), "value")
    fitter.watch(lambda: toggle.set_trait("value", toggle.value or fitter.trial is not None), "trial")
    fitter.state.watch(lambda: show(view, fitter.state.info), "info")
    return styled(view, "wb-fit")


def _fit_controls(fitter: Fitter) -> list[widgets.Widget]:
    runtime = linked(fitter, "runtime", dropdown("Loaded by", ((title, name) for name, title in TITLES.items())))
    effort = linked(fitter, "effort", dropdown("Effort", _EFFORTS))
    embedding = linked(fitter, "quantize_table", checkbox("Quantize the embedding table where that loads"))
    measure = button("Weigh the layers", fitter.measure, primary=True)
    stop, status = job_controls(fitter, measure)
    advice = html(markup.hint(_FIT_ADVICE))

    def draw() -> None:
        show(measure, fitter.sensitivity is None)
        show(advice, fitter.sensitivity is None and not fitter.status.message)

    fitter.watch(draw, "sensitivity", "status")
    return [row(runtime, effort, embedding, measure, stop), status, advice, _size_slider(fitter)]


def _size_slider(fitter: Fitter) -> widgets.VBox:
    """Each place of the slider is a point of the curve."""
    slider = field(widgets.IntSlider(description="Size", readout=False), "wb-wide", "wb-slider")
    adopt = button("Use this recipe", fitter.adopt_trial, primary=True)
    back = button("Back", fitter.drop_trial, tooltip="Show the recipe's own plan on the map again")
    chart = html()
    view = stack(chart, row(slider, adopt, back))
    is_drawing = False

    def slide(change: Any) -> None:
        if fitter.curve is not None and not is_drawing:
            fitter.try_size(fitter.curve.points[change.new][0])

    def draw() -> None:
        nonlocal is_drawing
        curve, trial = fitter.curve, fitter.trial
        show(view, curve)
        adopt.disabled = back.disabled = trial is None
        if curve is None:
            return
        sizes = [size for size, _ in curve.points]
        is_drawing = True
        slider.max = len(sizes) - 1
        # Neighbouring places may have one fit. Moving the handle among them would fight the hand that drags it.
        if trial and curve.at(sizes[slider.value]).bytes != trial.bytes:
            slider.value = next((place for place, size in enumerate(sizes) if size >= trial.bytes), slider.max)
        is_drawing = False
        chart.value = _curve_html(fitter)

    slider.observe(slide, "value")
    fitter.watch(draw, "curve", "trial")
    fitter.state.on_change(draw, "runs")
    return view


def _curve_html(fitter: Fitter) -> str:
    """The predicted curve with the fit and this model's measured runs on it, beside the figures of the fit."""
    points = [
        Point(run.result.output_bytes, run.result.quality.kl, f"run {number}")
        for number, run in enumerate(fitter.state.runs, 1)
        if run.result.quality and run.is_from(fitter.state.model)
    ]
    key = markup.hint("The dashed line and the ring are predicted." + " Solid points are measured runs." * bool(points))
    if fit := fitter.trial:
        points.append(Point(fit.bytes, fit.kl, is_estimate=True, is_chosen=True))
        tiles = [
            markup.size_tile(fit.bytes, fitter.sensitivity.info.stored_bytes),
            ("Predicted KL", f"{fit.kl:.3g}", "on text like the calibration's"),
            ("Bits a weight", f"{fit.bits:.2f}", "on average, with the scales"),
        ]
    else:
        tiles = [("Size", "…", "move the slider"), ("Predicted KL", "…", ""), ("Bits a weight", "…", "")]
    chart = fitter.curve.chart(points)
    return f'<div class="wb-beside"><div>{chart}{key}</div>{markup.tiles(tiles, estimates=True)}</div>'
