"""How large a recipe may be. Each limit is far above real use, and is there to make a runaway input fail quickly."""

from collections.abc import Mapping

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 32
MAX_DIGITS = 18
MAX_REGEXES = 2_000
MAX_PATTERN_LENGTH = 10_000
MAX_REGEX_SIZE = 20_000
"""The length of one regular expression with its counted repeats written out, which is how it is compiled."""
MATCH_SECONDS = 0.25

TOO_LARGE = f"The recipe is larger than the limit of {MAX_BYTES:,} bytes. One 're:' pattern can replace many names."
TOO_DEEP = f"The recipe is nested deeper than the limit of {MAX_DEPTH} levels, or contains itself."
TOO_MANY = f"The recipe has more than the limit of {MAX_VALUES:,} values, counting each alias in full."


def exceeded_limit(data: object) -> str | None:
    """Return a sentence on the first limit that `data` goes past, if any. An alias counts each time it is used."""
    pending = [(data, 0)]
    values = characters = regexes = 0
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            return TOO_DEEP
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            values += len(value)
            if values > MAX_VALUES:
                return TOO_MANY
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            pending += [(part, depth + 1) for part in parts]
        elif isinstance(value, str):
            characters += len(value)
            regexes += value.lstrip().startswith("re:")
            if characters > MAX_BYTES:
                return TOO_LARGE
            if regexes > MAX_REGEXES:
                return f"The recipe has more than the limit of {MAX_REGEXES:,} 're:' patterns."
        elif isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
            return f"A number in the recipe has more than the limit of {MAX_DIGITS} digits."
    return None
