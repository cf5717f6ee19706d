"""The progress, the plots and a layer's weights, as a run goes on. The widget and the magic both show this."""

import os
import threading
import time
from html import escape
from typing import TYPE_CHECKING

import ipywidgets as widgets
from traitlets import Unicode

from workbench.engine.events import LayerPortrait, LayerResult, Phase
from workbench.ui import markup
from workbench.ui.controls import html, styled
from workbench.ui.run_log import PHASE_NAMES, RunLog
from workbench.units import format_duration

if TYPE_CHECKING:
    from workbench.ui.plots import RunFigure

_DOING: dict[Phase, str] = {
    "prepare": "Fetching the model and preparing the data",
    "weigh": "Weighing the outputs of",
    "compress": "Compressing",
    "train": "Training",
    "save": "Writing",
    "evaluate": "Measuring quality",
    "verify": "Verifying",
}
_OUTCOMES = {"done": "Finished in", "stopped": "Stopped after", "failed": "Failed after"}

_TICK_SECONDS = 0.5


class LiveView(widgets.VBox):
    """Draws from a thread, which keeps painting while a cell runs. Progress needs no plotly, and shows without it."""

    selected = Unicode(help="The layer whose weights are on show.")

    def __init__(self) -> None:
        self._progress, self._portrait = html(), html()
        # In a box of its own, so that a front end that cannot draw it loses nothing else.
        self._plots = widgets.VBox()
        self._figure: RunFigure | None = None
        self._log = RunLog()
        self._painter: threading.Thread | None = None
        super().__init__([self._progress, self._plots, self._portrait])
        styled(self, "wb-live")
        self.observe(self._select, "selected")

    def follow(self, log: RunLog) -> None:
        """Draw `log` until it ends."""
        self._log, self._progress.value = log, progress_html(log)
        self._painter = threading.Thread(target=self._paint, args=(log, self._painter), daemon=True)
        self._painter.start()

    def wait(self) -> None:
        """Block until the last events of a run that has ended are drawn."""
        if self._painter:
            self._painter.join()

    def _paint(self, log: RunLog, previous: threading.Thread | None) -> None:
        if previous:
            previous.join()
        due = 0.0
        if self._figure is not None:
            self._figure.draw(RunLog())
        while True:
            ended = log.ended.is_set()
            self._progress.value = progress_html(log)
            self._draw_portrait()
            # At once, so that the browser loads plotly while the worker is still importing on one core.
            if self._figure is None:
                from workbench.ui.plots import RunFigure

                self._figure = RunFigure(on_select=lambda name: self.set_trait("selected", name))
                self._plots.children = (self._figure,)
            crowded = _has_few_cores() and not any(sample.device_bytes for sample in log.memory[-1:])
            if ended or (log.memory and time.monotonic() >= due):
                began = time.thread_time()
                self._figure.draw(log, self.selected)
                due = time.monotonic() + drawing_pause(log.seconds, time.thread_time() - began, crowded)
            if ended:
                return
            log.ended.wait(min(max(log.seconds / 10, _TICK_SECONDS), 2.5) if crowded else _TICK_SECONDS)

    def _select(self, _: object) -> None:
        self._draw_portrait()
        if (figure := self._figure) is not None:
            # A figure sends nothing while it is taking in the click.
            threading.Thread(target=lambda: figure.draw(self._log, self.selected), daemon=True).start()

    def _draw_portrait(self) -> None:
        if finished := self._log.finished(self.selected):
            self._portrait.value = _portrait_html(*finished)
        elif any(layer.name == self.selected for layer in self._log.layers):
            reason = f"{self.selected} was finished before the run resumed, so it has no picture."
            self._portrait.value = markup.hint(reason)
        else:
            advice = "Click a layer's point to see its weights before and after."
            self._portrait.value = markup.hint(advice) if self._log.layers else ""


def drawing_pause(elapsed: float, cost: float, crowded: bool) -> float:
    """Return the seconds until the plots are drawn again, `elapsed` into a run, if drawing cost the kernel `cost`.

    The kernel spends at most a twentieth of a core. The browser pays several times as much, which is taken from the
    run where that is `crowded` onto a few cores. There the pause grows with the run.
    """
    least = min(max(elapsed / 2, 3.0), 20.0) if crowded else 1.0
    return max(least, 20 * cost)


def _has_few_cores() -> bool:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) <= 4


def progress_html(log: RunLog) -> str:
    """Return a bar for each phase of the current stage, above a line that says what is going on."""
    unused = {"weigh", "compress" if log.stage and log.stage.trains else "train"} - log.phase_starts.keys()
    shown = {phase: label for phase, label in PHASE_NAMES.items() if phase not in unused}
    bars = "".join(_bar(phase, label, _share_done(log, phase)) for phase, label in shown.items())
    doing, clock = _in_words(log)
    return (
        f'<div class="wb-progress" data-outcome="{log.outcome or "running"}"><div class="wb-phases">{bars}</div>'
        f'<div class="wb-doing"><span>{escape(doing)}</span>{markup.quiet(clock)}</div></div>'
    )


def _bar(phase: Phase, label: str, share: float) -> str:
    return (
        f'<div class="wb-phase-{phase}">{label}<div class="wb-track" role="progressbar" aria-label="{label}" '
        f'aria-valuenow="{share * 100:.0f}"><div style="width:{share:.1%}"></div></div></div>'
    )


def _share_done(log: RunLog, phase: Phase) -> float:
    now = log.progress
    if now is None or phase not in log.phase_starts:
        return 0.0
    return now.done / max(now.total, 1) if phase == now.phase and log.outcome != "done" else 1.0


def _in_words(log: RunLog) -> tuple[str, str]:
    """Return what the run is doing, and its times."""
    now, elapsed = log.progress, format_duration(log.seconds)
    if now is None:
        return f"{log.outcome.capitalize()} before any work" if log.outcome else "Starting…", ""
    if log.outcome:
        return f"{_OUTCOMES[log.outcome]} {elapsed}", ""
    detail = f": {now.detail}" if now.detail else ""
    count = f" ({min(now.done + 1, now.total)} of {now.total})" if now.total > 1 else ""
    left = log.seconds_left
    clock = f"{elapsed} so far" + (f", about {format_duration(left)} left in this phase" if left else "")
    stage = f"Stage {log.stage.number + 1} of {log.stage.total}. " if log.stage and log.stage.total > 1 else ""
    return stage + _DOING[now.phase] + detail + count, clock


def _portrait_html(portrait: LayerPortrait, layer: LayerResult) -> str:
    """Return the histograms of a layer's weights before and after, and a patch of its mask."""
    ticks = [f"{-portrait.limit:.2g}", "0", f"{portrait.limit:.2g}"]
    # Both are on one scale, which the zeros of a pruned layer would flatten.
    middle = len(portrait.after) // 2
    tallest = 1.3 * max(*portrait.before, *portrait.after[:middle], *portrait.after[middle + 1 :])
    title = "After, with the bar at 0 cut off" if max(portrait.after) > tallest else "After"
    before = markup.histogram("Weights before", portrait.before, ticks, tallest)
    after = markup.histogram(title, portrait.after, ticks, tallest)

    height, width = len(portrait.mask), len(portrait.mask[0])
    kept = ((x, y) for y, row in enumerate(portrait.mask) for x, bit in enumerate(row) if bit == "1")
    path = "".join(f"M{x + 0.06} {y + 0.06}h.88v.88h-.88z" for x, y in kept)
    key = markup.hint(f"{height} × {width} weights; gaps are zeros")
    mask = markup.svg_figure("Mask", "mask", width, height, path, key)

    facts = [layer.method, layer.scheme, f"error {layer.error:.2%}", f"{layer.sparsity:.1%} zeros", layer.note]
    caption = f"<div><b>{escape(portrait.name)}</b> {markup.quiet(', '.join(filter(None, facts)))}</div>"
    return f'<div class="wb-portrait">{caption}{before}{after}{mask}</div>'
