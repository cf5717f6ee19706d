"""A slider along the predicted curve of size and quality."""

from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.charts import Point
from workbench.engine.budget.runtimes import TITLES
from workbench.ui import markup
from workbench.ui.controls import button, checkbox, field, fold, html, row, show, styled
from workbench.ui.jobs import Jobs
from workbench.ui.original import is_from
from workbench.ui.sizing import Sizing
from workbench.ui.state import State
from workbench.units import format_size

_RUNTIMES = [(title, runtime) for runtime, title in TITLES.items()]
_EFFORTS = [("Best: loses least", "best"), ("Default: several times as fast", "default")]
_ADVICE = "One pass over the calibration data finds which layers can do with fewer bits. Its result is cached."


def fit_view(state: State, sizing: Sizing, jobs: Jobs) -> widgets.VBox:
    view = fold("Fit a size", lambda: _controls(state, sizing, jobs))
    toggle = view.children[0]
    toggle.observe(lambda change: None if change.new else state.update(trial=None), "value")
    state.watch(lambda: toggle.set_trait("value", toggle.value or state.trial is not None), "trial")
    state.watch(lambda: show(view, state.survey), "survey")
    return styled(view, "wb-fit")


def _controls(state: State, sizing: Sizing, jobs: Jobs) -> list[widgets.Widget]:
    runtime = field(widgets.Dropdown(description="Loaded by", options=_RUNTIMES))
    effort = field(widgets.Dropdown(description="Effort", options=_EFFORTS))
    table = checkbox(state, "quantize_table", "Quantize the embedding table where that loads")
    weigh, stop = button("Weigh the layers", sizing.weigh, primary=True), button("Stop", jobs.stop)
    adopt, back = (
        button("Use this recipe", sizing.adopt, primary=True),
        button("Back", lambda: state.update(trial=None)),
    )
    back.tooltip = "Show the recipe's own plan on the map again"
    slider = field(widgets.IntSlider(description="Size", readout=False), "wb-wide", "wb-slider")
    status, picture = html(), html()
    sliding = styled(widgets.VBox([picture, row(slider, adopt, back)]), "wb-stack")
    is_following = False

    def slide(change: Any) -> None:
        if state.curve is not None and not is_following:
            sizing.try_size(state.curve.points[change.new][0])

    def draw_controls() -> None:
        show(weigh, state.sensitivity is None)
        show(stop, state.activity == "fit")
        weigh.disabled = bool(state.activity)
        status.value = markup.status(state.fit_status) or markup.hint(_ADVICE) * (state.sensitivity is None)

    def draw() -> None:
        nonlocal is_following
        show(sliding, curve := state.curve)
        adopt.disabled = back.disabled = state.trial is None
        if curve is None:
            return
        is_following = True
        slider.max = len(curve.points) - 1
        # Neighbouring places may have one fit. Moving the handle among them would fight the hand that drags it.
        if state.trial and curve.at(curve.points[slider.value][0]).bytes != state.trial.bytes:
            slider.value = next(
                (at for at, (size, _) in enumerate(curve.points) if size >= state.trial.bytes), slider.max
            )
        is_following = False
        picture.value = _picture_html(state)

    link((state, "runtime"), (runtime, "value"))
    link((state, "fit_effort"), (effort, "value"))
    slider.observe(slide, "value")
    state.watch(draw_controls, "sensitivity", "activity", "fit_status")
    state.watch(draw, "curve", "trial", "runs")
    return [row(runtime, effort, table, weigh, stop), status, sliding]


def _picture_html(state: State) -> str:
    fit, source = state.trial, state.sensitivity.survey
    own = [(number, x) for number, x in enumerate(state.runs, 1) if x.quality and is_from(x, state.model)]
    points = [Point(x.output_bytes, x.quality.kl, f"run {number}") for number, x in own]
    figures = [("Size", "…", "move the slider"), ("Predicted KL", "…", ""), ("Bits a weight", "…", "")]
    if fit:
        points.append(Point(fit.bytes, fit.kl, is_estimate=True, is_chosen=True))
        figures = [
            (
                "Size",
                format_size(fit.bytes),
                f"{fit.bytes / source.stored_bytes:.0%} of {format_size(source.stored_bytes)}",
            ),
            ("Predicted KL", f"{fit.kl:.3g}", "on text like the calibration's"),
            ("Bits a weight", f"{fit.bits:.2f}", "on average, with the scales"),
        ]
    key = markup.hint("The dashed line and the ring are predicted." + " Solid points are measured runs." * bool(own))
    tiles = markup.tiles(figures, estimates=True)
    return f'<div class="wb-beside"><div>{state.curve.chart(points)}{key}</div>{tiles}</div>'
