"""Scores a written answer against the right ones, and chooses how if the user has not."""

import inspect
import math
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import regex

from workbench.accuracy.cells import plain
from workbench.accuracy.numbers import are_equal, expected_number, is_ambiguous_number, is_placeholder, number_in
from workbench.accuracy.questions import Question
from workbench.errors import DataError, WorkbenchError, suggest

SCORINGS = ("exact", "contains", "numeric", "choice")
_DECORATION = " *`\"'“”"
_SPACED = r"[\w--[_\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]"
"""A letter or digit of a script that puts a space after each word."""
_MOST_LABELS = 20
_MOSTLY = 0.8

Function = Callable[[str, Any], object]


def check_scoring(scoring: str | Function | None) -> None:
    if isinstance(scoring, str) and scoring not in SCORINGS:
        raise DataError(
            f"scoring={scoring!r} is not known.{suggest(scoring, SCORINGS)} "
            "Use 'exact', 'contains', 'numeric', 'choice' or a function."
        )
    if callable(scoring) and (signature := _signature(scoring)):
        try:
            signature.bind("answer", "expected")
        except TypeError:
            raise DataError(
                f"The scoring function {name_of(scoring)} takes {signature}. Make that (answer, expected), or "
                "(answer, row) for the whole row."
            ) from None


def takes_row(scoring: str | Function | None) -> bool:
    """Whether it is a function whose second parameter is called `row`."""
    signature = _signature(scoring) if callable(scoring) else None
    return signature is not None and list(signature.parameters)[1:2] == ["row"]


def name_of(scoring: str | Function) -> str:
    return scoring if isinstance(scoring, str) else f"{getattr(scoring, '__name__', type(scoring).__name__)}()"


def identity_of(scoring: str | Function) -> object:
    """Tells two functions apart by their code and the plain values that they close over, also across processes."""
    if not inspect.isfunction(scoring):
        return name_of(scoring)
    seen = inspect.getclosurevars(scoring)
    values = [*scoring.__code__.co_consts, *(scoring.__defaults__ or ()), *seen.nonlocals.values()]
    values += seen.globals.values()
    constants = [value for value in values if isinstance(value, str | int | float)]
    return [scoring.__code__.co_code.hex(), scoring.__code__.co_names, constants]


def inferred_scoring(questions: Sequence[Question]) -> str:
    """A few labels that recur, or single letters, must be the whole answer: any sentence might contain one."""
    if any(question.choices for question in questions):
        return "choice"
    answers = [answer for question in questions for answer in question.answers]
    numbers = sum(expected_number(answer) is not None or is_ambiguous_number(answer) for answer in answers)
    if numbers > _MOSTLY * sum(not is_placeholder(answer) for answer in answers):
        return "numeric"
    distinct = set(map(_normal, answers))
    are_labels = len(distinct) <= min(_MOST_LABELS, len(questions) / 2)
    return "exact" if are_labels or all(len(answer) == 1 and answer.isascii() for answer in distinct) else "contains"


def require_numbers(questions: Sequence[Question]) -> None:
    for question in questions:
        for answer in question.answers:
            if expected_number(answer) is None:
                what = "could be read as more than one number" if is_ambiguous_number(answer) else "is not a number"
                raise DataError(
                    f"{question.where}: the answer {answer[-60:]!r} {what}. Write it as in -1234.5, or compare the "
                    "answers as text with scoring='exact' or 'contains' (--scoring)."
                )


def score(scoring: str | Function, answer: str, question: Question) -> float:
    if callable(scoring):
        return _by_function(scoring, answer, question)
    matches = {"exact": _is_exact, "contains": _contains, "numeric": _is_same_number}[scoring]
    return float(any(matches(answer, expected) for expected in question.answers))


def _normal(text: str) -> str:
    """Drops case, spacing, the quotes or emphasis around a text, and a full stop after it."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())
    return text.strip(_DECORATION).rstrip(".!。").strip(_DECORATION) or text


def _is_exact(answer: str, expected: str) -> bool:
    return _normal(answer) == _normal(expected)


def _contains(answer: str, expected: str) -> bool:
    """Only whole words and whole numbers count, so "no" is not in "know", nor "7" in "17" or "7.5"."""
    within = rf"(?<={_SPACED}){_SPACED}|(?<=\d)[.,]\d|(?<=\d[.,])\d"
    return bool(regex.search(rf"(?V1)(?!{within}){regex.escape(_normal(expected))}(?!{within})", _normal(answer)))


def _is_same_number(answer: str, expected: str) -> bool:
    found, wanted = number_in(answer), expected_number(expected)
    return found is not None and wanted is not None and are_equal(found, wanted)


def _by_function(function: Function, answer: str, question: Question) -> float:
    kept = "The answers are cached, so mend the function and call again."
    try:
        value = function(answer, dict(question.row) if takes_row(function) else question.expected)
    except Exception as error:
        raise WorkbenchError(f"{question.where}: {name_of(function)} raised {error!r}. {kept}") from error
    if isinstance(number := plain(value), Real) and math.isfinite(number):
        return float(number)
    raise WorkbenchError(f"{question.where}: {name_of(function)} gave {value!r:.60}, not a bool or a number. {kept}")


def _signature(function: Function) -> inspect.Signature | None:
    with suppress(ValueError, TypeError):  # Some built-in functions have none.
        return inspect.signature(function)
    return None
