"""95% intervals of figures that are summed over rows, and the verdicts that follow from them.

The tokens of a row share its subject, so the row is the unit that is resampled.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy

from workbench.units import Interval

Verdict = Literal["better", "worse", "cannot tell"]
Values = Sequence[float] | numpy.ndarray

Z = 1.959964
"""Half the width of a 95% interval, in standard errors."""
_Z_OF_POWER = 0.841621
"""This many more make four of five repeats find a difference that is there."""
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365)
_RESAMPLES, _MOST_DRAWS = 2000, 1 << 20
_LEAST_RESAMPLED_ROWS = 6
"""With fewer, many resamples hold a single row, and have no spread to divide by."""


def mean_interval(sums: Values, counts: Values | None = None) -> Interval | None:
    """The interval of `sum(sums) / sum(counts)`, or None for fewer than two rows. `counts` are ones by default.

    Each end is the further of the studentized bootstrap's, which follows a skew, and Student's.
    """
    values, weights = _arrays(sums, counts)
    if len(values) < 2 or not numpy.isfinite(values).all():
        return None
    mean, error = map(float, _mean_and_error(values, weights))
    below = above = _student(len(values) - 1)
    if error > 0 and len(values) >= _LEAST_RESAMPLED_ROWS:
        low, high = numpy.quantile(_studentized(values, weights, mean, error), (0.025, 0.975))
        below, above = max(below, float(high)), max(above, -float(low))
    return mean - below * error, mean + above * error


def share_interval(hits: Values, counts: Values | None = None) -> Interval | None:
    """Like `mean_interval`, but at least as wide as Wilson's, since rows that all agree do not prove that all do."""
    if (interval := mean_interval(hits, counts)) is None:
        return None
    values, weights = _arrays(hits, counts)
    low, high = wilson_interval(float(values.sum()), float(weights.sum()))
    return max(min(interval[0], low), 0.0), min(max(interval[1], high), 1.0)


def wilson_interval(hits: float, trials: float) -> Interval:
    """The interval of a share of independent trials."""
    share, spread = min(max(hits / trials, 0.0), 1.0), Z * Z / trials
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = ((share + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
    return max(min(low, share), 0.0), min(max(high, share), 1.0)


def verdict_of(gain: Interval | None) -> Verdict:
    """`gain` is the interval of a paired difference in which more is better."""
    if gain is None or gain[0] <= 0 <= gain[1]:
        return "cannot tell"
    return "better" if gain[0] > 0 else "worse"


def more_to_tell(difference: float, interval: Interval, amount: int) -> int | None:
    """About how many rows or tokens beyond `amount` would show a difference of this size, four times in five.

    It is None if there is no difference.
    """
    if difference == 0:
        return None
    towards_zero = difference - interval[0] if difference > 0 else interval[1] - difference
    more = amount * ((towards_zero / abs(difference) * (1 + _Z_OF_POWER / Z)) ** 2 - 1)
    return max(int(float(f"{min(more, 1e15):.1g}")), 1)


def _arrays(sums: Values, counts: Values | None) -> tuple[numpy.ndarray, numpy.ndarray]:
    values = numpy.asarray(sums, dtype=float)
    weights = numpy.ones_like(values) if counts is None else numpy.asarray(counts, dtype=float)
    return values[weights > 0], weights[weights > 0]


def _mean_and_error(values: numpy.ndarray, weights: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The ratio of two sums over the last axis, and its standard error."""
    rows, total = values.shape[-1], weights.sum(-1)
    mean = values.sum(-1) / total
    squares = ((values - mean[..., None] * weights) ** 2).sum(-1)
    return mean, numpy.sqrt(squares * rows / (rows - 1)) / total


def _studentized(values: numpy.ndarray, weights: numpy.ndarray, mean: float, error: float) -> numpy.ndarray:
    """How far each resample's mean lies from the rows' own, in its own standard errors. The seed is fixed."""
    generator, rows, parts = numpy.random.default_rng(0), len(values), []
    step = max(_MOST_DRAWS // rows, 1)
    for done in range(0, _RESAMPLES, step):
        drawn = generator.integers(rows, size=(min(step, _RESAMPLES - done), rows))
        means, errors = _mean_and_error(values[drawn], weights[drawn])
        parts.append((means - mean) / numpy.maximum(errors, error / 4))  # Rows that are all alike have no spread.
    return numpy.concatenate(parts)


def _student(freedom: int) -> float:
    """The 97.5th percentile of Student's t. Beyond the table, Fisher's expansion is right to three digits."""
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    return Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.556 / freedom**3
