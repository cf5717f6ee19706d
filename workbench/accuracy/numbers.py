"""Reads the number that a right answer is, and finds the number that a reply arrives at."""

import math
import re

_DIGITS = r"(?:[1-9]\d{0,2}(?:[,'’\u00a0\u202f]\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"  # noqa: RUF001
# A hyphen after a word or a bracket is no sign, as in "10-3" or "COVID-19".
_NUMBER = re.compile(
    rf"(?P<minus>(?<![0-9a-z)])-[$€£¥]?)?(?P<digits>{_DIGITS})(?P<power>e[-+]?\d+)?(?:/(?P<divisor>[1-9]\d*))?",
    re.IGNORECASE,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_BOX = re.compile(r"\\boxed\{([^{}]*)\}")
_ANNOUNCED = re.compile(r"\banswer(?: is\b|\W{0,2}:)[\s:*]*(.*)", re.IGNORECASE)
_GROUPED_BY_SPACES = re.compile(r"-?[1-9]\d{0,2}( \d{3})+(\.\d+)?")
_IN_ANOTHER_STYLE = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+),\d+|-?\d{1,3}(\.\d{3}){2,}|\([\d,.]+\)|[\d,.]+-")
_PLACEHOLDER = re.compile(r"n/?a|nan|null|-?inf(inity)?|#[a-z/0]+[!?]?|[-?]", re.IGNORECASE)
_TO_ASCII = str.maketrans("\N{MINUS SIGN}\uff0d\uff0e" + "".join(map(chr, range(0xFF10, 0xFF1A))), "--.0123456789")
"""It takes the minus sign of typesetters, and the full-width forms."""
_AROUND = " \t\n\u00a0\u202f$€£¥%+"


def expected_number(text: str) -> float | None:
    """Returns the number that the text is, or that it ends in as "#### 72" or "\\boxed{72}". Otherwise None."""
    text = _bare(text)
    match = _NUMBER.fullmatch(text.replace(" ", "") if _GROUPED_BY_SPACES.fullmatch(text) else text)
    return _value(match) if match else None


def is_ambiguous_number(text: str) -> bool:
    """Whether it may be a number in a style that could be misread, such as 3,5 or (12)."""
    return expected_number(text) is None and bool(_IN_ANOTHER_STYLE.fullmatch(_bare(text)))


def is_placeholder(text: str) -> bool:
    """Whether it is what tables have in place of a number that is missing, such as n/a or #DIV/0!."""
    return bool(_PLACEHOLDER.fullmatch(text))


def number_in(reply: str) -> float | None:
    """Returns the number after "####", in a box or after "the answer is". Failing those, the last one."""
    text = _plain(reply)
    announced = [line for line in _ANNOUNCED.findall(text) if _NUMBER.search(line)]
    for part in (_marked(text), *announced[-1:]):
        if match := _NUMBER.search(part.rpartition("=")[2]) or _NUMBER.search(part):
            return _value(match)
    matches = list(_NUMBER.finditer(text))
    return _value(matches[-1]) if matches else None


def are_equal(first: float, second: float) -> bool:
    """Only the rounding of floats is forgiven."""
    return math.isclose(first, second, rel_tol=1e-14)


def _plain(text: str) -> str:
    text = text.translate(_TO_ASCII).replace("{,}", ",").replace("\\$", "$").replace("\\%", "%")
    return _FRACTION.sub(r"\1/\2", text)


def _marked(text: str) -> str:
    """Returns the part that is marked as the result, or "". "####" before words is a heading in Markdown."""
    _, mark, rest = text.rpartition("####")
    line = rest.strip().partition("\n")[0]
    if mark and _NUMBER.fullmatch(line.strip(f"{_AROUND}.")):
        return line
    return "".join(_BOX.findall(text)[-1:])


def _bare(text: str) -> str:
    text = _plain(text)
    return (_marked(text) or text).strip(_AROUND).removesuffix(".")


def _value(match: re.Match[str]) -> float | None:
    size = float(re.sub(r"[^\d.]", "", match["digits"]) + (match["power"] or "")) / float(match["divisor"] or 1)
    return (-size if match["minus"] else size) if math.isfinite(size) else None
