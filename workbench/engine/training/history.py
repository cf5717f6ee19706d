"""What a training's held-out figures say: which of its states is the one to save."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.engine.events import TrainingPoint
from workbench.engine.planning.lesson import Lesson
from workbench.errors import Notice

_AS_ITS_TEACHER = 0.01
"""A model with less KL than this has none to win back, so it can only lose some by learning the text."""


@dataclass(frozen=True)
class Standing:
    """Of the measured states that have the final masks; while there is none, of the latest alone."""

    measure: str
    first: float
    last: float
    best: float
    best_step: int
    traded: bool
    """Whether the text, as part of the loss, was learnt at the cost of the KL."""

    @classmethod
    def of(cls, points: Sequence[TrainingPoint], lesson: Lesson) -> "Standing":
        measured = [point for point in points if point.held_out_loss is not None]
        start, learns_text = measured[0].kl, lesson.text_weight(0) > 0 and not lesson.blockwise
        by_kl = bool(
            lesson.distills and start is not None and (start >= _AS_ITS_TEACHER or not learns_text or lesson.gradual)
        )
        settled = [point for point in measured if point.step >= lesson.settled_at] or measured[-1:]
        figures = [((point.kl if by_kl else point.held_out_loss) or 0.0, point.step) for point in settled]
        traded = by_kl and learns_text and (settled[-1].held_out_loss or 0.0) < (settled[0].held_out_loss or 0.0)
        return cls("KL" if by_kl else "loss", figures[0][0], figures[-1][0], *min(figures), traded)

    @property
    def has_worsened(self) -> bool:
        return self.last > self.first

    def warning(self, keeps_best: bool) -> Notice:
        best = f"the state after step {self.best_step:,}" if self.best_step else "the model as it was before training"
        saved = f"so the best was saved instead: {best} ({self.best:.4g})" if keeps_best else "and keep_best is off"
        remedy = "Try a lower learning_rate, or more data."
        if self.traded:
            remedy = "It did learn the text, which leads away from the teacher. To prevent that, set orig_scale: 0."
            remedy += " To keep what it learnt, set keep_best: false." * keeps_best
        change = f"{self.first:.4g} to {self.last:.4g}"
        return Notice("warning", f"The held-out {self.measure} ended worse than it began ({change}), {saved}. {remedy}")
