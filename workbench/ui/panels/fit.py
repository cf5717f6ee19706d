"""Fit a size: the predicted curve, with a slider, and fields for a budget or a card's memory."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.display import Point
from workbench.planning.runtimes import TITLES
from workbench.ui import markup
from workbench.ui.controls import (
    Question,
    attempt,
    button,
    checkbox,
    disable_while_busy,
    dropdown,
    field,
    html,
    job_status,
    linked,
    on_edit,
    row,
    show,
    stack,
    styled,
    text_field,
)
from workbench.ui.files import locate
from workbench.ui.fitting import Fitter
from workbench.ui.runs import RunList
from workbench.ui.serving import LABELS
from workbench.ui.wording import FIELDS

_EFFORTS = [("Max: loses least", "max"), ("Best: loses less", "best"), ("Default: much faster", "default")]
_ADVICE = "One pass over the calibration data finds which layers can do with fewer bits. Its result is cached."
_CUTS = "Make a few runs. If removing experts, neurons or blocks beats fewer bits, that becomes the recipe"
_CHART_SIZE = 360, 150


def use_fit(fitter: Fitter, question: Question, then: Callable[[], None] = lambda: None) -> None:
    """Make the fit on show the recipe. If that drops more than the recipe's schemes, it asks first."""
    fit = fitter.trial

    def adopt() -> None:
        fitter.adopt(fit)
        then()

    if losses := fitter.losses():
        question.ask(f"{losses} Undo brings it back.", "Replace the recipe", adopt)
    else:
        adopt()


def fit_view(fitter: Fitter, runs: RunList, question: Question) -> widgets.VBox:
    runtime = html()
    fitter.watch(lambda: runtime.set_trait("value", markup.hint(f"For {TITLES[fitter.runtime]}.")), "runtime")
    effort = linked(fitter, "effort", dropdown("Effort", _EFFORTS))
    embedding = linked(fitter, "quantize_table", checkbox("Quantize the embedding where it loads"))
    refusal = html()
    measure = button("Weigh the layers", lambda: attempt(fitter.measure, refusal), primary=True)
    start = stack(html(markup.hint(_ADVICE)), row(measure), refusal)

    fitter.watch(lambda: show(start, fitter.sensitivity is None), "sensitivity")
    disable_while_busy(fitter.state, measure)
    runs.open()
    view = stack(start, job_status(fitter), _size_slider(fitter, runs, question), row(effort), embedding, runtime)
    return styled(view, "wb-fit")


def _size_slider(fitter: Fitter, runs: RunList, question: Question) -> widgets.VBox:
    """Each place of the slider is a point of the curve."""
    slider = field(widgets.IntSlider(description="Size", readout=False), "wb-slider", "wb-unlabelled")
    budget = linked(fitter, "budget", text_field(FIELDS["size"], "4GB, 4.5 bits"))
    memory = linked(fitter, "memory", text_field(f"Or {LABELS['memory'].lower()}", "24GB"))
    context = linked(fitter, "context", text_field(LABELS["context"], "The longest"))
    for narrow in (budget, context):
        narrow.layout.flex = "1 1 90px"
    adopt = button("Use this recipe", lambda: use_fit(fitter, question), primary=True)
    back = button("Back", fitter.leave, tooltip="Show the recipe's own plan on the map again")
    refusal = html()
    cuts = button("Try cuts", lambda: attempt(fitter.try_cuts, refusal), tooltip=_CUTS)
    disable_while_busy(fitter.state, cuts)
    buttons = styled(row(adopt, cuts, back), "wb-small")
    buttons.layout.padding = "4px 0 0"
    chart = html()
    view = stack(chart, slider, styled(row(budget, memory, context), "wb-small"), buttons, refusal)

    def slide(place: int) -> None:
        if fitter.curve is not None:
            fitter.slide_to(fitter.curve.points[place][0])

    drawing = on_edit(slider, slide)

    def draw() -> None:
        curve, trial = fitter.curve, fitter.trial
        show(view, curve)
        adopt.disabled = trial is None
        if curve is None:
            return
        sizes = [size for size, _ in curve.points]
        with drawing():
            slider.max = len(sizes) - 1
            # Neighbouring places may have one fit. Moving the handle among them would fight the hand that drags it.
            if trial and curve.at(sizes[slider.value]).bytes != trial.bytes:
                slider.value = next((place for place, size in enumerate(sizes) if size >= trial.bytes), slider.max)
        points = _measured_points(runs)
        if trial:
            points.append(Point(trial.bytes, trial.kl, is_estimate=True, is_chosen=True))
        chart.value = curve.chart(points, _CHART_SIZE)

    fitter.on_change(draw, "curve", "trial")
    runs.watch_store(draw, "listing")
    return view


def _measured_points(runs: RunList) -> list[Point]:
    """Return those of the runs that were made from this model."""
    from workbench.engine.outputs import Original

    listing, model = runs.store.listing, runs.state.settings().model
    name = Original.named(locate(model)).name if isinstance(model, str) else None
    return [
        Point(entry.bytes, entry.quality.damage, run.name)
        for run in runs.store.runs.values()
        if listing and (entry := listing.entry(run.folder)) and entry.quality
        if (entry.original and entry.original.name == name) or (run.settings and run.settings.model is model)
    ]
