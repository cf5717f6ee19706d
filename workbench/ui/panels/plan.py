"""What the recipe will do to the model, before any weight is read."""

from typing import Any

import ipywidgets as widgets

from workbench.errors import Notice
from workbench.ui import markup
from workbench.ui.controls import html, panel
from workbench.ui.panels.layers import layers_view
from workbench.ui.selection import Selected
from workbench.ui.state import State
from workbench.units import counted, format_estimate, format_size

_METHODS = {
    "rtn": "plain rounding",
    "gptq": "GPTQ",
    "autoround": "AutoRound",
    "spinquant": "SpinQuant",
    "admm": "ADMM",
    "joint": "joint rounding",
    "awq": "AWQ",
    "smoothquant": "SmoothQuant",
    "sparsegpt": "SparseGPT",
    "wanda": "Wanda",
}


def plan_panel(state: State, selected: Selected, fitting: widgets.Widget) -> widgets.VBox:
    title, body, notices = html(), html(), html()

    def draw_title() -> None:
        updating = state.plan_status.level == "working" and state.plan is not None
        title.value = markup.heading("Plan", "Updating…" if updating else "Estimates, made without reading any weights")
        if state.plan is None:
            body.value, notices.value = _without_plan(state), ""

    def draw() -> None:
        if (plan := state.plan) is not None:
            free = {found.device: found.free_bytes for found in state.capacities}
            body.value = _figures_html(plan, free) + _readers_html(plan) + _shortages_html(plan, free)
            # The others stand beside their causes: at the data, and in the cards of the steps if those are on show.
            rest = [notice for notice in plan.notices if notice not in plan.rows.notices]
            notices.value = markup.notices(x for x in rest if x.step is None or state.recipe_view != "steps")

    state.watch(draw_title, "plan_status", "plan")
    state.watch(draw, "plan", "capacities", "recipe_view")
    return panel("plan", title, body, fitting, layers_view(state, selected), notices)


def _without_plan(state: State) -> str:
    if state.problem and state.problem.fault != "plan" and state.plan_status.level == "error":
        return markup.hint(f"Correct the {state.problem.fault} to see the plan.")
    return markup.status(state.plan_status) or markup.hint("Name a model and press Enter to see the plan.")


def _needs(plan: Any) -> list[tuple[str, str, int]]:
    """(what it is called, device, bytes)"""
    on_device = [("GPU memory", plan.device, plan.forecast.device_bytes)] if plan.forecast.device_bytes else []
    return [("RAM", "cpu", plan.peak_bytes), *on_device]


def _figures_html(plan: Any, free: dict[str, int]) -> str:
    lessons = getattr(plan, "lessons", {}).values()
    changed = [layer.method for layer in plan.steps.active]
    steps = dict.fromkeys(step for method in dict.fromkeys(changed) for step in method.split("+"))
    methods = ", ".join(_METHODS.get(step, step) for step in steps)
    data = plan.data if plan.data and plan.data.rows_used else None
    share = plan.output_bytes / plan.source_bytes
    figures = [
        ("Size", format_size(plan.output_bytes), f"{share:.0%} of {format_size(plan.source_bytes)}"),
        *(
            (f"Peak {name}", format_size(needed), f"of {format_size(free[device])} free" if device in free else "")
            for name, device, needed in _needs(plan)
        ),
        ("Time", format_estimate(plan.seconds), f"roughly, with {format_size(plan.disk_bytes)} of disk"),
        ("Layers changed", f"{len(changed):,} of {len(plan.steps.layers):,}", methods and f"by {methods}"),
        ("Calibration", f"{data.tokens:,} tokens", f"in {counted(data.rows_used, 'row')}")
        if data
        else ("Calibration", "None", "this recipe needs no data"),
    ]
    if not lessons:
        return markup.tiles(figures, estimates=True)
    figures[-1] = ("Training", f"{sum(lesson.steps for lesson in lessons):,} steps", f"on {plan.data.tokens:,} tokens")
    order = " ".join(f"{number}. {plan.describe(leg)}." for number, leg in enumerate(plan.legs, 1))
    return markup.tiles(figures, estimates=True) + markup.hint(f"In this order: {order}")


def _readers_html(plan: Any) -> str:
    return markup.hint(" ".join(f"{label}: {fact}." for label, fact in plan.readers.facts()))


def _shortages_html(plan: Any, free: dict[str, int]) -> str:
    remedy = "Free some, use fewer or shorter rows, or pick a recipe that needs no data."
    return markup.notices(
        Notice(
            "warning", f"The run needs about {format_size(needed - free[device])} more {name} than is free. {remedy}"
        )
        for name, device, needed in _needs(plan)
        if needed > free.get(device, needed)
    )
