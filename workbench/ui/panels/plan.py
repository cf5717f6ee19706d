"""The Plan panel: the estimates, above the layer map."""

from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets

from workbench.errors import Notice
from workbench.recipe.catalogue import MODIFIERS
from workbench.ui import markup
from workbench.ui.controls import html, panel
from workbench.ui.fitting import Fitter
from workbench.ui.state import State
from workbench.ui.wording import for_the_widget
from workbench.units import counted, format_size

_METHOD_TITLES = {"rtn": "plain rounding", "joint": "joint rounding", "admm": "ADMM"}
"""For the method labels that no step's name spells out."""
_MEMORY_ADVICE = "Free some, use fewer or shorter rows, or pick a recipe that needs no data."


def plan_panel(state: State, fitter: Fitter, layer_map: widgets.Widget) -> widgets.VBox:
    """While a fit is on show, everything here is about the fit."""
    body, notices = html(), html()

    def draw() -> None:
        plan = state.plan
        if fitter.trial:
            body.value, notices.value = _fit_html(fitter), ""
        elif plan is None:
            body.value, notices.value = _no_plan_html(state), ""
        else:
            free = {capacity.device: capacity.free_bytes for capacity in state.capacities}
            body.value = _estimates_html(plan) + _shortages_html(plan, free)
            shown = [notice for notice in plan.notices if notice.step is None or state.recipe_view != "steps"]
            notices.value = markup.notices(shown) + _needs_html(plan, free)

    state.watch(draw, "plan", "capacities", "recipe_view")
    state.on_change(lambda: None if state.plan else draw(), "plan_status")
    fitter.on_change(draw, "trial")
    return panel("plan", body, layer_map, notices)


def _no_plan_html(state: State) -> str:
    fault = state.problem.fault if state.problem and state.plan_status.level == "error" else None
    if fault == "recipe":
        return markup.hint("Correct the recipe to see the plan.")
    settings = markup.link("Open Model and data", "Model and data") if fault else ""
    return markup.status(state.plan_status) + settings or markup.hint("Name a model and press Enter to see the plan.")


def _fit_html(fitter: Fitter) -> str:
    fit = fitter.trial
    tiles = [
        markup.size_tile(fit.bytes, fitter.sensitivity.info.stored_bytes),
        (f"Predicted {fit.space.info.skeleton.task.damage}", f"{fit.kl:.3g}", "on text like the data"),
        ("Bits a weight", f"{fit.bits:.2f}", "with the scales"),
    ]
    return markup.tiles(tiles, estimates=True)


def _needs_html(plan: Any, free: Mapping[str, int]) -> str:
    facts = [
        (f"Peak {name}", format_size(needed) + (f" of {format_size(free[device])} free" if device in free else ""))
        for name, device, needed in memory_needs(plan)
    ]
    facts += [("Disk", format_size(plan.disk_bytes)), plan.cache_fact]
    return markup.facts([*facts, *((label, for_the_widget(fact)) for label, fact in plan.readers.facts())])


def _estimates_html(plan: Any) -> str:
    tiles = [markup.size_tile(plan.output_bytes, plan.source_bytes)]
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
        tiles.append(("Calibration", "None", "it needs no data"))
    cuts = " ".join(f"{what}: {words}." for what, words in plan.cut_facts())
    return markup.tiles(tiles, estimates=True) + markup.hint(cuts) * bool(cuts) + order


def _method_title(label: str) -> str:
    """Return a method's label with the capitals that it has in its step's name."""
    for name, modifier in MODIFIERS.items():
        if modifier.method == label and name.lower().startswith(label):
            return name[: len(label)]
    return _METHOD_TITLES.get(label, label)


def memory_needs(plan: Any) -> list[tuple[str, str, int]]:
    """Return what each kind of memory is called, its device, and the bytes that the run needs of it."""
    needs = [("RAM", "cpu", plan.peak_bytes)]
    if plan.forecast.device_bytes:
        needs.append(("GPU memory", plan.device, plan.forecast.device_bytes))
    return needs


def _shortages_html(plan: Any, free: Mapping[str, int]) -> str:
    shortages = {name: needed - free.get(device, needed) for name, device, needed in memory_needs(plan)}
    return markup.notices(
        Notice("warning", f"The run needs about {format_size(short)} more {name} than is free. {_MEMORY_ADVICE}")
        for name, short in shortages.items()
        if short > 0
    )
