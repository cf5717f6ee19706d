"""The progress, the plots and a layer's weights, as a run goes on. The widget and the magic both show these."""

from html import escape

import ipywidgets as widgets
from traitlets import Unicode

from workbench.engine.events import LayerPortrait, LayerResult, Phase
from workbench.ui import markup
from workbench.ui.controls import html, styled
from workbench.ui.plots import Plots
from workbench.ui.run_log import PHASE_NAMES, RunLog
from workbench.ui.state import Observable
from workbench.units import format_duration

_DOING: dict[Phase, str] = {
    "prepare": "Fetching the model and preparing the data",
    "cut": "Cutting",
    "weigh": "Weighing the outputs",
    "compress": "Compressing",
    "train": "Training",
    "save": "Writing",
    "evaluate": "Measuring quality",
    "verify": "Verifying",
}
_OUTCOMES = {"done": "Finished in", "stopped": "Stopped after", "failed": "Failed after"}


class LiveView(widgets.VBox):
    """The plots, above the weights of the selected layer. Any thread may draw."""

    selected = Unicode(help="The layer whose weights are on show.")

    def __init__(self) -> None:
        self._portrait = html()
        self.plots = Plots(on_select=lambda name: self.set_trait("selected", name))
        self._log = RunLog()
        # In a box of its own, so that a front end that cannot draw it loses nothing else.
        box = widgets.VBox()
        super().__init__([box, self._portrait])
        box.children = (self.plots,)
        styled(self, "wb-live")
        self.observe(lambda _: self._draw_selection(), "selected")

    def draw(self, log: RunLog, peak_bytes: int | None = None) -> None:
        with Observable.lock:
            self._log = log
            self.plots.draw(log, peak_bytes)
            self._draw_selection()

    def _draw_selection(self) -> None:
        with Observable.lock:
            self._portrait.value = portrait_html(self._log, self.selected)
            self.plots.selected = self.selected


def progress_html(log: RunLog, name: str = "", seconds: float | None = None) -> str:
    """Return what a run is doing, above a bar for each phase of its stage. `seconds` is a finished run's time."""
    unused = {"cut", "weigh", "compress" if log.stage and log.stage.trains else "train"} - log.phase_starts.keys()
    shown = {phase: label for phase, label in PHASE_NAMES.items() if phase not in unused}
    bars = "".join(_bar(phase, label, _share_done(log, phase)) for phase, label in shown.items())
    doing, clock = _in_words(log, log.seconds if seconds is None else seconds)
    words = f"<span>{f'<b>{escape(name)}</b> ' * bool(name)}{escape(doing)}</span>{markup.quiet(clock)}"
    return (
        f'<div class="wb-progress" data-outcome="{log.outcome or "running"}">'
        f'<div class="wb-doing">{words}</div><div class="wb-phases">{bars}</div></div>'
    )


def _bar(phase: Phase, label: str, share: float) -> str:
    return (
        f'<div class="wb-track wb-phase-{phase}" role="progressbar" title="{label}" aria-label="{label}" '
        f'aria-valuenow="{share * 100:.0f}"><div style="width:{share:.1%}"></div></div>'
    )


def _share_done(log: RunLog, phase: Phase) -> float:
    now = log.progress
    if now is None or phase not in log.phase_starts:
        return 0.0
    return now.done / max(now.total, 1) if phase == now.phase and log.outcome != "done" else 1.0


def _in_words(log: RunLog, seconds: float) -> tuple[str, str]:
    """Return what the run is doing, and its times."""
    now, elapsed = log.progress, format_duration(seconds)
    if now is None:
        return f"{log.outcome.capitalize()} before any work" if log.outcome else "Starting…", ""
    if log.outcome:
        return f"{_OUTCOMES[log.outcome]} {elapsed}", ""
    detail = f": {now.detail}" if now.detail else ""
    count = f" {min(now.done + 1, now.total)} of {now.total}" if now.total > 1 else ""
    left = log.seconds_left
    clock = elapsed + (f", phase ends in {format_duration(left)}" if left else "")
    stage = f"Stage {log.stage.number + 1} of {log.stage.total}. " if log.stage and log.stage.total > 1 else ""
    return stage + _DOING[now.phase] + count + detail, clock


def portrait_html(log: RunLog, name: str, run_name: str = "") -> str:
    """Return the histograms of a layer's weights before and after, and a patch of its mask, if the layer is done."""
    layer = log.layer(name) if name else None
    if layer is None:
        return ""
    if name not in log.portraits:
        return markup.hint(f"No picture of the weights of {name} was kept. Only runs in a notebook keep them.")
    return _portrait_html(log.portraits[name], layer, run_name)


def _portrait_html(portrait: LayerPortrait, layer: LayerResult, run_name: str) -> str:
    ticks = [f"{-portrait.limit:.2g}", "0", f"{portrait.limit:.2g}"]
    # Both are on one scale, which the zeros of a pruned layer would flatten.
    middle = len(portrait.after) // 2
    tallest = 1.3 * max(*portrait.before, *portrait.after[:middle], *portrait.after[middle + 1 :])
    title = "After (the bar at 0 is cut)" if max(portrait.after) > tallest else "After"
    before = markup.histogram("Weights before", portrait.before, ticks, tallest)
    after = markup.histogram(title, portrait.after, ticks, tallest)

    height, width = len(portrait.mask), len(portrait.mask[0])
    kept = ((x, y) for y, row in enumerate(portrait.mask) for x, bit in enumerate(row) if bit == "1")
    path = "".join(f"M{x + 0.06} {y + 0.06}h.88v.88h-.88z" for x, y in kept)
    key = markup.hint(f"{height} × {width} weights; gaps are zeros")
    mask = markup.svg_figure("Mask", "mask", width, height, path, key)

    facts = [layer.method, layer.scheme, f"error {layer.error:.2%}", f"{layer.sparsity:.1%} zeros", layer.note]
    title = portrait.name + f" in {run_name}" * bool(run_name)
    caption = f"<div><b>{escape(title)}</b> {markup.quiet(', '.join(filter(None, facts)))}</div>"
    return f'<div class="wb-portrait">{caption}{before}{after}{mask}</div>'
