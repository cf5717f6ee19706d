"""The plots of a run, as one figure, because each FigureWidget sends its own 5 MB of plotly to the browser."""

import math
import re
import threading
from collections.abc import Callable, Sequence
from copy import deepcopy
from html import escape, unescape
from itertools import pairwise
from statistics import fmean
from typing import Any

import pandas  # noqa: F401 (plotly fails if it finds pandas half imported by another thread.)
import plotly.graph_objects as go

from workbench.engine.events import LayerResult, MemorySample, TrainingPoint
from workbench.ui.run_log import PHASE_NAMES, RunLog

# Okabe and Ito's colours, with grey for their black. Each kind of layer also has its own marker.
_KIND_STYLES = (
    ("#0072b2", "circle"),
    ("#e69f00", "square"),
    ("#009e73", "diamond"),
    ("#cc79a7", "triangle-up"),
    ("#56b4e9", "triangle-down"),
    ("#d55e00", "x"),
    ("#b8ab1e", "cross"),
    ("#8c8c8c", "star"),
)
_GRID = "rgba(128,128,128,0.22)"
_HEIGHT, _TRAINING_HEIGHT = 440, 220
_MOST_SAMPLES, _MOST_STEPS = 600, 400
"""The most points in a line of memory samples, and in the loss of one training."""
_ROOM_FOR_A_NAME = 0.07
"""The share of the time axis that a phase must take for its name to show."""

_TITLES = {"": "Memory", "2": "Output error per layer", "3": "Sparsity per layer (zero weights)"}
_TRAINING_TITLES = {"4": "Training loss", "5": "Held-out KL from the teacher"}
"""By the suffix of each subplot's axes."""

_Line = list[tuple[int | None, float | None]]
"""Steps and values. A pair of Nones leaves a gap."""


class RunFigure(go.FigureWidget):
    """A training's curves, memory over time, and each layer's output error and sparsity. Any thread may `draw`."""

    _config: dict[str, Any]

    def __init__(self, on_select: Callable[[str], None] = lambda name: None) -> None:
        """`on_select` gets the name of a layer whose point is clicked."""
        layers = [trace for subplot in "23" for trace in _layer_traces(subplot)]
        traces = [*_memory_traces(), *layers, _ring("2"), _ring("3"), *_training_traces()]
        super().__init__(data=traces, layout=_layout())
        self._config = {**self._config, "displayModeBar": False, "responsive": True}
        self._drawing = threading.RLock()

        def clicked(trace: Any, points: Any, _: object) -> None:
            if points.point_inds:
                on_select(unescape(trace.text[points.point_inds[0]]))

        for trace in self.select_traces({"mode": "markers"}):
            trace.on_click(clicked)

    def draw(self, log: RunLog, selected: str = "") -> None:
        with self._drawing:
            with self.batch_update():
                self._draw_memory(log)
                self._draw_phases(log)
                self._draw_layers(log, selected)
                self._arrange(bool(log.points))
                self._draw_training(log.points[:])
            # plotly sends only differences, and the browser misses those that arrive while it still loads plotly.
            # A view starts from these two, as does a reloaded page.
            self._widget_data, self._widget_layout = deepcopy(self._data), deepcopy(self._layout)

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """While it takes in a message from the browser, a widget merges changes, and would swallow a drawing."""
        with self._drawing:
            super().set_state(sync_data)

    def _arrange(self, trains: bool) -> None:
        """A training's plots go on top, and only a run that trains has them."""
        layout = self.layout
        layout.height = _HEIGHT + _TRAINING_HEIGHT * trains
        rest = _HEIGHT / layout.height
        top = rest * (0.94 if trains else 1)
        layout.yaxis.domain = (0.66 * rest, top)
        layout.yaxis2.domain = layout.yaxis3.domain = (0, 0.42 * rest)
        layout.legend.y, layout.legend2.y = -0.12 * rest, top
        for part in (layout.xaxis4, layout.yaxis4, layout.xaxis5, layout.yaxis5, *layout.annotations[3:]):
            part.visible = trains

    def _draw_memory(self, log: RunLog) -> None:
        ram, gpu, ram_forecast, gpu_forecast = self.data[:4]
        samples = _peaks(log.memory[:])
        on_gpu = [(sample.seconds, sample.device_bytes) for sample in samples if sample.device_bytes is not None]
        _set_line(ram, [(sample.seconds, sample.ram_bytes) for sample in samples])
        _set_line(gpu, on_gpu)
        peaks = (log.plan.peak_bytes, log.plan.forecast.device_bytes) if log.plan else (None, None)
        for trace, peak in zip((ram_forecast, gpu_forecast), peaks, strict=True):
            _set_line(trace, [(0, peak), (max(log.seconds, 1), peak)] if peak else [])

    def _draw_phases(self, log: RunLog) -> None:
        """A line where each phase begins, with its name if there is room."""
        starts = {phase: first.seconds for phase, first in dict(log.phase_starts).items()}
        end = max(log.seconds, 1)
        ends = dict(zip(starts, [*starts.values(), end][1:], strict=True))
        for phase, line in zip(PHASE_NAMES, self.layout.shapes, strict=True):
            began = starts.get(phase, 0)
            has_room = ends.get(phase, 0) - began > _ROOM_FOR_A_NAME * end
            name = "Earlier stages" if phase == "prepare" and log.stage and log.stage.number else PHASE_NAMES[phase]
            line.update(x0=began, x1=began, visible=phase in starts, label_text=name * has_room)
        highest = max((size for trace in self.data[:4] for size in trace.y or ()), default=1)
        self.layout.xaxis.range, self.layout.yaxis.range = (0, end), (0, 1.25 * highest)

    def _draw_layers(self, log: RunLog, selected: str) -> None:
        """Layers outside the blocks are drawn after the last block."""
        *errors, error_ring = self.select_traces({"yaxis": "y2"})
        *sparsities, sparsity_ring = self.select_traces({"yaxis": "y3"})
        layers = log.layers[:]
        blocks = len(log.plan.blocks) if log.plan else 1 + max((layer.block or 0 for layer in layers), default=0)

        def places(members: Sequence[LayerResult]) -> list[int]:
            return [blocks if layer.block is None else layer.block for layer in members]

        kinds = _by_kind(layers)
        kinds += [("", [])] * (len(_KIND_STYLES) - len(kinds))
        for (kind, members), error, sparsity in zip(kinds, errors, sparsities, strict=True):
            shared = {"name": escape(kind), "x": places(members), "text": [escape(layer.name) for layer in members]}
            error.update(shared, y=[layer.error for layer in members], showlegend=bool(members))
            sparsity.update(shared, y=[layer.sparsity for layer in members])
        chosen = [layer for layer in layers if layer.name == selected]
        error_ring.update(x=places(chosen), y=[layer.error for layer in chosen])
        sparsity_ring.update(x=places(chosen), y=[layer.sparsity for layer in chosen])
        last = blocks if any(layer.block is None for layer in layers) else blocks - 1
        for axis in (self.layout.xaxis2, self.layout.xaxis3):
            axis.range = (-0.8, last + 0.8)
            axis.dtick = math.ceil(blocks / 40) * 5 if blocks > 10 else 1

    def _draw_training(self, points: Sequence[TrainingPoint]) -> None:
        """Several trainings follow one another, with a gap between their lines."""
        has_teacher = not points or any(point.kl is not None for point in points)
        losses: _Line = []
        held_out: _Line = []
        earlier_steps = 0
        for training in _trainings(points):
            measured = [(earlier_steps + point.step, point.loss) for point in training if point.loss is not None]
            losses += [*_averaged(measured), (None, None)]
            for point in training:
                if (value := point.kl if has_teacher else point.held_out_loss) is not None:
                    held_out.append((earlier_steps + point.step, value))
            held_out.append((None, None))
            earlier_steps += training[-1].step
        for trace, line in zip(self.data[-2:], (losses, held_out), strict=True):
            trace.x = [step for step, _ in line[:-1]]
            trace.y = [value for _, value in line[:-1]]
        self.layout.annotations[-1].text = f"<b>{_TRAINING_TITLES['5'] if has_teacher else 'Held-out loss'}</b>"


def _set_line(trace: Any, points: Sequence[tuple[float, int]]) -> None:
    trace.x = [round(seconds, 2) for seconds, _ in points]
    trace.y = [round(size / 1e9, 4) for _, size in points]
    trace.showlegend = bool(points)


def _peaks(samples: list[MemorySample]) -> list[MemorySample]:
    """Return the highest readings of each stretch of a long run, so that thinning hides no peak."""
    return [
        MemorySample(
            max(sample.ram_bytes for sample in stretch),
            max((sample.device_bytes for sample in stretch if sample.device_bytes is not None), default=None),
            stretch[-1].seconds,
        )
        for stretch in _stretches(samples, _MOST_SAMPLES)
    ]


def _averaged(line: list[tuple[int, float]]) -> _Line:
    return [(stretch[-1][0], fmean(value for _, value in stretch)) for stretch in _stretches(line, _MOST_STEPS)]


def _stretches(items: list[Any], most: int) -> list[list[Any]]:
    """Cut a list into at most that many stretches of one length."""
    length = math.ceil(len(items) / most) or 1
    return [items[start : start + length] for start in range(0, len(items), length)]


def _trainings(points: Sequence[TrainingPoint]) -> list[Sequence[TrainingPoint]]:
    """Split the points by training. Each begins with a measurement at step 0."""
    starts = [number for number, point in enumerate(points) if not number or point.step == 0]
    return [points[start:stop] for start, stop in pairwise([*starts, len(points)])]


def _by_kind(layers: Sequence[LayerResult]) -> list[tuple[str, list[LayerResult]]]:
    """Group layers by the last word of their names, which joins all experts. The last style takes what is left."""
    groups: dict[str, list[LayerResult]] = {}
    for layer in layers:
        groups.setdefault(re.sub(r"(\.\d+)+$", "", layer.name).rpartition(".")[2], []).append(layer)
    kinds, last = list(groups.items()), len(_KIND_STYLES) - 1
    if len(kinds) > len(_KIND_STYLES):
        kinds[last:] = [("other", [layer for _, members in kinds[last:] for layer in members])]
    return kinds


def _memory_traces() -> list[go.Scatter]:
    shared = {"mode": "lines", "legend": "legend2", "showlegend": False, "hovertemplate": "%{y:.2f} GB at %{x:.0f} s"}
    return [
        go.Scatter(shared, name="RAM", line={"color": "#0072b2"}, fill="tozeroy", fillcolor="rgba(0,114,178,0.14)"),
        go.Scatter(shared, name="GPU", line={"color": "#e69f00", "width": 3}),
        go.Scatter(shared, name="RAM forecast", line={"color": "#8c8c8c", "dash": "dash", "width": 1.5}),
        go.Scatter(shared, name="GPU forecast", line={"color": "#e69f00", "dash": "dot", "width": 1.5}),
    ]


def _layer_traces(subplot: str) -> list[go.Scatter]:
    return [
        go.Scatter(
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 6},
            xaxis=f"x{subplot}",
            yaxis=f"y{subplot}",
            legendgroup=symbol,
            showlegend=False,
            hovertemplate="%{text}<br>%{y:.2%}<extra></extra>",
        )
        for colour, symbol in _KIND_STYLES
    ]


def _ring(subplot: str) -> go.Scatter:
    """The mark around the selected layer's point."""
    marker = {"symbol": "circle-open", "size": 15, "color": "#8c8c8c", "line": {"width": 2}}
    axes = {"xaxis": f"x{subplot}", "yaxis": f"y{subplot}"}
    return go.Scatter(axes, name="Selected", mode="markers", marker=marker, showlegend=False, hoverinfo="skip")


def _training_traces() -> list[go.Scatter]:
    shared = {"showlegend": False, "hovertemplate": "%{y:.4g} at step %{x}<extra></extra>"}
    return [
        go.Scatter(shared, name="Loss", mode="lines", xaxis="x4", yaxis="y4", line={"color": "#0072b2", "width": 1.5}),
        go.Scatter(shared, name="Held out", mode="lines+markers", xaxis="x5", yaxis="y5", line={"color": "#d55e00"}),
    ]


def _layout() -> dict[str, Any]:
    """It is transparent and plots.css colours its text, so that it follows the notebook's theme."""
    axis = {"gridcolor": _GRID, "zerolinecolor": _GRID, "ticklabelstandoff": 4}
    counter = {**axis, "showgrid": False, "zeroline": False}
    title_style = {"standoff": 4, "font": {"size": 11}}
    blocks = {**counter, "title": {"text": "Block", **title_style}}
    share = {**axis, "domain": (0, 0.42), "tickformat": ".3~%", "rangemode": "tozero", "nticks": 6}
    # These two are hidden until there is a training to show.
    steps = {**counter, "visible": False, "rangemode": "tozero", "title": {"text": "Step", **title_style}}
    losses = {**axis, "visible": False, "domain": (0.77, 1), "nticks": 5}
    return {
        "template": "none",
        "height": _HEIGHT,
        "margin": {"l": 56, "r": 8, "t": 30, "b": 70},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": "#808080"},
        "xaxis": {**axis, "anchor": "y", "ticksuffix": " s", "rangemode": "tozero", "showgrid": False},
        "yaxis": {**axis, "domain": (0.66, 1), "ticksuffix": " GB", "rangemode": "tozero", "nticks": 5},
        "xaxis2": {**blocks, "anchor": "y2", "domain": (0, 0.455)},
        "yaxis2": {**share, "anchor": "x2"},
        "xaxis3": {**blocks, "anchor": "y3", "domain": (0.545, 1)},
        "yaxis3": {**share, "anchor": "x3"},
        "xaxis4": {**steps, "anchor": "y4", "domain": (0, 0.455)},
        "yaxis4": {**losses, "anchor": "x4"},
        "xaxis5": {**steps, "anchor": "y5", "domain": (0.545, 1)},
        "yaxis5": {**losses, "anchor": "x5"},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0.5, "xanchor": "center", "y": -0.12, "yanchor": "top"},
        "legend2": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "shapes": [
            {
                "type": "line",
                "visible": False,
                "yref": "y domain",
                "y0": 0,
                "y1": 1,
                "line": {"color": "#8c8c8c", "width": 1, "dash": "dot"},
                "label": {"textposition": "end", "textangle": 0, "xanchor": "left", "yanchor": "top", "padding": 3},
            }
            for _ in PHASE_NAMES
        ],
        "annotations": [
            {
                "text": f"<b>{title}</b>",
                "font": {"size": 12},
                "showarrow": False,
                "visible": subplot in _TITLES,
                "xref": f"x{subplot} domain",
                "x": 0,
                "xanchor": "left",
                "yref": f"y{subplot} domain",
                "y": 1,
                "yanchor": "bottom",
                "yshift": 4,
            }
            for subplot, title in (_TITLES | _TRAINING_TITLES).items()
        ],
    }
