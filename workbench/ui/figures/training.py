"""A training's two plots in a run's figure: the loss of each step, and the KL on held-out text."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import plotly.graph_objects as go

from workbench.engine.events import TrainingPoint

GROUP, HEIGHT = "training", 220
TITLES = (("Training loss", "4"), ("Held-out KL from the teacher", "5"))
_WITHOUT_TEACHER = "Held-out loss"
_MOST_POINTS = 400

_Line = list[tuple[int | None, float | None]]


def traces() -> list[go.Scatter]:
    shared = {"legendgroup": GROUP, "showlegend": False, "hovertemplate": "%{y:.4g} at step %{x}<extra></extra>"}
    return [
        go.Scatter(shared, name="Loss", mode="lines", xaxis="x4", yaxis="y4", line={"color": "#0072b2", "width": 1.5}),
        go.Scatter(shared, name="Held out", mode="lines+markers", xaxis="x5", yaxis="y5", line={"color": "#d55e00"}),
    ]


def axes(axis: dict[str, Any]) -> dict[str, Any]:
    """Hidden, until there is a training to show."""
    title = {"text": "Step", "standoff": 4, "font": {"size": 11}}
    steps = {**axis, "visible": False, "showgrid": False, "zeroline": False, "rangemode": "tozero", "title": title}
    figures = {**axis, "visible": False, "domain": (0.77, 1), "nticks": 5}
    return {
        "xaxis4": {**steps, "anchor": "y4", "domain": (0, 0.455)},
        "yaxis4": {**figures, "anchor": "x4"},
        "xaxis5": {**steps, "anchor": "y5", "domain": (0.545, 1)},
        "yaxis5": {**figures, "anchor": "x5"},
    }


def draw(figure: Any, points: Sequence[TrainingPoint]) -> None:
    """Several trainings follow one another, with a gap between their lines."""
    has_teacher = not points or any(point.kl is not None for point in points)
    losses: _Line = []
    held_out: _Line = []
    before = 0
    for run in _trainings(points):
        losses += [*_thinned([(before + x.step, x.loss) for x in run if x.loss is not None]), (None, None)]
        measured = ((before + x.step, x.kl if has_teacher else x.held_out_loss) for x in run)
        held_out += [*(pair for pair in measured if pair[1] is not None), (None, None)]
        before += run[-1].step
    for trace, line in zip(figure.select_traces({"legendgroup": GROUP}), (losses, held_out), strict=True):
        trace.x, trace.y = [step for step, _ in line[:-1]], [value for _, value in line[:-1]]
    figure.layout.annotations[-1].text = f"<b>{TITLES[1][0] if has_teacher else _WITHOUT_TEACHER}</b>"


def _trainings(points: Sequence[TrainingPoint]) -> list[Sequence[TrainingPoint]]:
    """Each begins with a measurement at step 0."""
    starts = [number for number, point in enumerate(points) if not number or point.step == 0]
    return [points[start:stop] for start, stop in pairwise([*starts, len(points)])]


def _thinned(line: list[tuple[int, float]]) -> _Line:
    size = math.ceil(len(line) / _MOST_POINTS) or 1
    stretches = (line[start : start + size] for start in range(0, len(line), size))
    return [(stretch[-1][0], fmean(value for _, value in stretch)) for stretch in stretches]
