"""The plots of a run. The kernel sends each event once, and plots.js draws them."""

import math
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import anywidget
from traitlets import Tuple, Unicode

from workbench.engine.events import MemorySample
from workbench.ui.run_log import PHASE_NAMES, RunLog

_MOST_SAMPLES = 2000
"""The most memory samples in one part. More could not be told apart on a screen."""
_MOST_PARTS = 600
"""After so many, they are sent once more as one, so that a page which opens late has little to fetch."""


class Plots(anywidget.AnyWidget):
    """A training's curves, memory over time, and each layer's output error and sparsity.

    Each increment becomes a key of the widget's state, `part0`, `part1` and so on. Unlike a custom message, state also
    reaches a view whose script is still loading, a second view and a reloaded page, and it needs no reply from a
    kernel that `%%compress` keeps busy.
    """

    _esm = files("workbench.ui").joinpath("plots.js").read_text(encoding="utf-8")

    sent = Tuple((0, 0), help="The number of the series of parts, and how many it has.").tag(sync=True)
    selected = Unicode(help="The layer whose points have a ring.").tag(sync=True)

    def __init__(self, on_select: Callable[[str], None]) -> None:
        """`on_select` gets the name of a layer whose point is clicked."""
        self._log: RunLog | None = None
        self._parts: list[dict[str, Any]] = []
        self._counts = dict.fromkeys(("memory", "layers", "points", "phase_changes"), 0)
        super().__init__()

        def take(_: object, message: dict[str, Any], __: object) -> None:
            if "select" in message:
                on_select(str(message["select"]))
            else:  # A page that was loading has missed a part.
                self.send_state()

        self.on_msg(take)

    def draw(self, log: RunLog, peak_bytes: int | None = None) -> None:
        """Send what `log` has gained, or all of it if it is another. Call it from one thread at a time.

        `peak_bytes` is for a run whose memory samples were not kept.
        """
        series, _ = self.sent
        if log is not self._log or len(self._parts) >= _MOST_PARTS:
            series, self._log, self._parts, self._counts = series + 1, log, [], dict.fromkeys(self._counts, 0)
        new = {name: getattr(log, name)[count:] for name, count in self._counts.items()}
        self._counts = {name: count + len(new[name]) for name, count in self._counts.items()}
        facts = {"planned": log.planned and vars(log.planned), "peak": peak_bytes}
        if self._parts and not any(new.values()) and facts == self._parts[-1]["facts"]:
            return
        part = {
            "series": series,
            "facts": facts,
            "memory": [[round(x.seconds, 2), x.ram_bytes, x.device_bytes] for x in _peaks(new["memory"])],
            "layers": [[x.name, x.block, _finite(x.error), _finite(x.sparsity)] for x in new["layers"]],
            "points": [[x.step, _finite(x.loss), _finite(x.held_out_loss), _finite(x.kl)] for x in new["points"]],
            "phases": [[round(x.seconds, 2), PHASE_NAMES[x.phase]] for x in new["phase_changes"]],
        }
        self._parts = [*self._parts, part]
        self.sent = series, len(self._parts)

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
        state = super().get_state(key, drop_defaults)
        parts = list(enumerate(self._parts))
        return state | {f"part{n}": part for n, part in (parts if key is None else parts[-1:] * ("sent" in state))}


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return float(f"{value:.5g}") if value is not None and math.isfinite(value) else None


def _peaks(samples: Sequence[MemorySample]) -> list[MemorySample]:
    """Return the highest readings of each stretch of a long run, so that thinning hides no peak."""
    length = math.ceil(len(samples) / _MOST_SAMPLES) or 1
    return [
        MemorySample(
            max(sample.ram_bytes for sample in stretch),
            max((sample.device_bytes for sample in stretch if sample.device_bytes is not None), default=None),
            stretch[-1].seconds,
        )
        for stretch in (samples[start : start + length] for start in range(0, len(samples), length))
    ]
