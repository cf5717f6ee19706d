"""Sizes, durations and figures, to and from the way people write them."""

import math
import re
from decimal import Decimal

from workbench.errors import WorkbenchError

Interval = tuple[float, float]

SHARD_SIZE = "5GB"
"""The default of `max_shard_size`."""
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([KMGT])(I?))?B?", re.IGNORECASE | re.ASCII)
_LEAST_BARE_SIZE = 10_000
"""Someone who types a smaller number without a unit does not mean bytes."""


def parse_size(size: int | float | str, setting: str = "size") -> int:
    """Returns the bytes in a number, or in text such as "5GB" (powers of 1000) or "500MiB" (powers of 1024).

    Case does not matter, unlike in accelerate's parser, which takes "5gb" for gigabits.
    """
    if match := _SIZE.fullmatch(str(size).strip()):
        number, prefix, binary = match.groups()
        if isinstance(size, str) and size.strip() == number and 0 < Decimal(number) < _LEAST_BARE_SIZE:
            raise WorkbenchError(f"{setting}={size!r} has no unit. Write '{number}GB', '{number}MB' or '{number}B'.")
        power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
        if count := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return count
    raise WorkbenchError(f"{setting}={size!r} is not a size. Write a positive number of bytes, '5GB' or '500MiB'.")


def format_size(count: float) -> str:
    """Writes bytes in decimal units, as the Hub shows them."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"


def format_count(count: int) -> str:
    """Writes a count as model sizes are given: 135M, 8.03B."""
    for unit, factor in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g}{unit}"
    return str(count)


def format_perplexity(perplexity: float) -> str:
    """A ruined model's can have twenty digits, of which three are worth reading."""
    return (
        f"{perplexity:,.2f}" if perplexity < 1e4 else f"{perplexity:,.0f}" if perplexity < 1e6 else f"{perplexity:.3g}"
    )


def earned(value: float, interval: Interval | None, *, percent: bool = False, signed: bool = False) -> str:
    """Writes a value with the digits that its interval earns, or with three if it has none."""
    return _written(value, interval, percent, signed)[0]


def with_interval(value: float, interval: Interval | None, *, percent: bool = False, signed: bool = False) -> str:
    """Writes "0.14 (0.11 to 0.18)". The ends are rounded outwards."""
    text, *ends = _written(value, interval, percent, signed)
    return f"{text} ({ends[0]} to {ends[1]})" if ends else text


def _written(value: float, interval: Interval | None, percent: bool, signed: bool) -> list[str]:
    scale, unit, sign = 100 if percent else 1, "%" * percent, "+" * signed
    value, ends = value * scale, [end * scale for end in interval or ()]
    if not ends or not 0 < ends[1] - ends[0] < math.inf:
        return [f"{value:{sign}{',.0f' if 999 < abs(value) < 1e6 else '.3g'}}{unit}"]
    if max(map(abs, ends)) >= 1e6:
        return [f"{number:{sign}.1g}{unit}" for number in (value, *ends)]
    # The last digit is the first of the half-width, or its second if that begins with a one.
    decimals = -math.floor(math.log10((ends[1] - ends[0]) / 4))
    if value and not signed:  # However wide the interval, a value that is not zero keeps a digit.
        decimals = max(decimals, -math.floor(math.log10(abs(value))))
    step = 10.0**-decimals
    steps = round(value / step), math.floor(ends[0] / step + 1e-9), math.ceil(ends[1] / step - 1e-9)
    return [f"{count * step:{sign if count else ''},.{max(decimals, 0)}f}{unit}" for count in steps]


def counted(count: int, noun: str) -> str:
    """Writes "1 row" or "2,048 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def format_estimate(seconds: float) -> str:
    """Writes a duration with no more digits than an estimate deserves."""
    if seconds < 55:
        return f"{max(round(seconds, -1), 10):.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.2g} h" if seconds < 3.5e5 else "days"
