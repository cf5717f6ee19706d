"""Sizes and durations, to and from the way people write them."""

import re
from decimal import Decimal

from workbench.errors import WorkbenchError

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
