"""A task's accuracy before and after compression, paired by row. It loads no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy

from workbench.display import Summarised, Summary, Table
from workbench.errors import Notice, WorkbenchError
from workbench.quality.intervals import (
    Verdict,
    Z,
    mean_interval,
    more_to_tell,
    verdict_of,
    wilson_interval,
)
from workbench.units import Interval, counted, earned, with_interval

_FLIPS_IN_TEXT, _FLIPS_IN_HTML = 3, 100
"""How many flips a summary shows each way."""
_EXCERPT = 40


@dataclass(frozen=True)
class Flip:
    """A row on which the two models scored differently."""

    row: int
    """It counts from 1."""
    prompt: str
    expected: str
    original: str
    compressed: str
    direction: Literal["lost", "gained"]
    """It is "lost" if the compressed model scored less."""


@dataclass(frozen=True, repr=False)
class TaskResult(Summarised):
    """How a checkpoint and its original did on the same rows. Every interval is a 95% one."""

    name: str
    metric: str
    """How an answer was scored, such as "numeric", or lm-eval's "acc"."""
    rows: int
    base_accuracy: float
    base_accuracy_interval: Interval | None
    accuracy: float
    accuracy_interval: Interval | None
    change: float
    change_interval: Interval | None
    """It is paired, so it is much narrower than the two accuracies' intervals suggest."""
    verdict: Verdict
    more_rows: int | None
    """About how many more rows would tell. It is None if these do, or if there is no difference to find."""
    lost: int
    gained: int
    scores: tuple[float, ...] = field(repr=False)
    base_scores: tuple[float, ...] = field(repr=False)
    fingerprint: str
    """Results that share it are of the same rows and settings."""
    notes: tuple[str, ...] = ()
    """What limits the figures, such as answers that were cut short."""
    flips: tuple[Flip, ...] = ()
    """No other field holds any of the task's text."""

    @classmethod
    def of(
        cls,
        name: str,
        metric: str,
        scores: Sequence[float],
        base_scores: Sequence[float],
        fingerprint: str,
        notes: Sequence[str] = (),
        flips: Sequence[Flip] = (),
    ) -> "TaskResult":
        """Works out the figures from each row's score."""
        after, before = (numpy.asarray(each, dtype=float) for each in (scores, base_scores))
        rows, lost, gained = len(after), int((after < before).sum()), int((after > before).sum())
        is_right_or_wrong = bool(numpy.isin([after, before], (0, 1)).all())
        change = float((after - before).mean())
        interval = paired_share_interval(gained, lost, rows) if is_right_or_wrong else mean_interval(after - before)
        verdict = verdict_of(interval)
        is_open = verdict == "cannot tell" and abs(change) > 1e-12
        return cls(
            name=name,
            metric=metric,
            rows=rows,
            base_accuracy=float(before.mean()),
            base_accuracy_interval=_interval_of(before),
            accuracy=float(after.mean()),
            accuracy_interval=_interval_of(after),
            change=change,
            change_interval=interval,
            verdict=verdict,
            more_rows=more_to_tell(change, interval, rows) if interval and is_open else None,
            lost=lost,
            gained=gained,
            scores=tuple(after.tolist()),
            base_scores=tuple(before.tolist()),
            fingerprint=fingerprint,
            notes=tuple(notes),
            flips=tuple(flips),
        )

    def against(self, other: "TaskResult") -> "TaskResult":
        """Returns this run's figures with another run in the original's place, and without flips."""
        if (self.fingerprint, self.rows) != (other.fingerprint, other.rows):
            raise WorkbenchError(
                f"These results of {self.name} and {other.name} are not of the same rows and settings, so they "
                "cannot be paired. Measure both runs in one call, with wb.compare(runs, tasks=...)."
            )
        return self.of(self.name, self.metric, self.scores, other.scores, self.fingerprint)

    @property
    def is_share(self) -> bool:
        """Whether every score is between 0 and 1, so that the figures read as percentages."""
        return all(0 <= score <= 1 for score in (*self.scores, *self.base_scores))

    def line(self) -> str:
        """Returns "61% → 58%, change -3% (-6% to +1%) on 500 rows: cannot tell"."""
        before = earned(self.base_accuracy, self.base_accuracy_interval, percent=self.is_share)
        after = earned(self.accuracy, self.accuracy_interval, percent=self.is_share)
        return f"{before} → {after}, change {self._change()} on {counted(self.rows, 'row')}: {self.verdict}"

    def summary(self) -> Summary:
        more = f"; about {counted(self.more_rows, 'more row')} would tell" if self.more_rows else ""
        facts = [
            ("Original", with_interval(self.base_accuracy, self.base_accuracy_interval, percent=self.is_share)),
            ("Compressed", with_interval(self.accuracy, self.accuracy_interval, percent=self.is_share)),
            ("Change", f"{self._change()}: {self.verdict}{more}"),
            ("Flipped", f"{self.lost:,} lost, {self.gained:,} gained"),
        ]
        tables = []
        for direction, flips in self._flips_by_direction().items():
            rows = [[x.row, x.prompt, x.expected, x.original, x.compressed] for x in flips[:_FLIPS_IN_HTML]]
            title = f"Answers {direction}" if len(rows) == len(flips) else f"The first answers {direction}"
            tables.append(Table(title, ["row", "prompt", "expected", "original", "compressed"], rows))
        title = f"{self.name}: {counted(self.rows, 'row')}, scored by {self.metric}"
        return Summary(title, facts, [Notice("note", note) for note in self.notes], tables)

    def __repr__(self) -> str:
        lines = [
            f"  {direction}, row {x.row}: {_start(x.prompt)} expects {_end(x.expected)}; "
            f"{_end(x.original)} became {_end(x.compressed)}"
            for direction, flips in self._flips_by_direction().items()
            for x in flips[:_FLIPS_IN_TEXT]
        ]
        return "\n".join([self.summary().text(), *lines])

    def _change(self) -> str:
        return with_interval(self.change, self.change_interval, percent=self.is_share, signed=True)

    def _flips_by_direction(self) -> dict[str, list[Flip]]:
        ways = {way: [flip for flip in self.flips if flip.direction == way] for way in ("lost", "gained")}
        return {way: flips for way, flips in ways.items() if flips}


def paired_share_interval(gained: int, lost: int, rows: int) -> Interval:
    """Tango's score interval of the change in a share. It holds with few flips, and is not empty with none."""

    def is_plausible(change: float) -> bool:
        # The likeliest share of lost rows, given this change, is the larger root of a quadratic.
        linear = (2 * rows - gained + lost) * change - gained - lost
        discriminant = linear**2 + 8 * rows * lost * change * (1 - change)
        lost_share = (math.sqrt(max(discriminant, 0)) - linear) / (4 * rows)
        variance = rows * (2 * lost_share + change * (1 - change))
        return (gained - lost - rows * change) ** 2 <= Z * Z * variance

    seen = (gained - lost) / rows
    return _edge(is_plausible, seen, -1.0), _edge(is_plausible, seen, 1.0)


def _edge(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    for _ in range(50):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


def _interval_of(scores: numpy.ndarray) -> Interval | None:
    if numpy.isin(scores, (0, 1)).all():
        return wilson_interval(float(scores.sum()), len(scores))
    interval = mean_interval(scores)
    is_share = scores.min() >= 0 and scores.max() <= 1
    return (max(interval[0], 0.0), min(interval[1], 1.0)) if interval and is_share else interval


def _start(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}…")


def _end(text: str) -> str:
    """An answer ends with its conclusion."""
    text = " ".join(text.split())
    return repr(text if len(text) <= _EXCERPT else f"…{text[-_EXCERPT:]}")
