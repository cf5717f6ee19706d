"""Reads the choices of a row, and works out which of them its answer names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.accuracy.cells import as_text, unpacked
from workbench.accuracy.task import AnswerForm
from workbench.errors import DataError, some

_LETTER = re.compile(r"\(?([a-z])[.)]?", re.IGNORECASE | re.ASCII)
_INTEGER = re.compile(r"(\d{1,6})(?:\.0+)?")
_FORMS: dict[AnswerForm, str] = {
    "text": "the text of a choice",
    "letter": "the letter of a choice",
    "index": "a position counted from 0",
    "number": "a position counted from 1",
}


@dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """What the row itself calls them, as ARC's rows do."""


def read_choices(cell: Any, where: str) -> Choices:
    """The cell is a list, a dict by label, a dict of "text" and "label", or a text with "|" between the choices."""
    cell = unpacked(cell)
    labels: list[Any] = []
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        cell, labels = cell["text"], cell.get("label") or []
    elif isinstance(cell, dict):
        cell, labels = list(cell.values()), list(cell)
    elif isinstance(cell, str):
        cell = [text.strip() or None for text in cell.split("|")]
    texts = list(cell) if isinstance(cell, list) else []
    while texts and texts[-1] is None:  # A table has as many columns as its longest row needs.
        texts.pop()
    if len(texts) < 2 or any(text is None or isinstance(text, dict | list) for text in texts):
        raise DataError(
            f'{where} needs two or more choices, each a text and none empty. Write them as ["yes", "no"] or as '
            "yes | no, or give each a column: A, B, C."
        )
    return Choices(tuple(map(as_text, texts)), tuple(map(as_text, labels[: len(texts)])))


def right_choices(rows: Sequence[tuple[str, Choices, Sequence[str]]], form: AnswerForm | None) -> list[frozenset[int]]:
    """Returns the positions of the right choices of each row, given as where it is, its choices and its answers.

    The answers of a task are all in one form. If several forms fit every row and disagree, none is guessed.
    """
    readings = {name: [_positions(name, *row[1:]) for row in rows] for name in ([form] if form else _FORMS)}
    whole = {name: found for name, found in readings.items() if all(found)}
    if not whole:
        nearest = max(readings, key=lambda name: sum(map(bool, readings[name])))
        where, choices, answers = rows[readings[nearest].index(frozenset())]
        raise DataError(
            f"{where}: the answer {some(map(repr, answers))} is not {_FORMS[nearest]}. The choices are "
            f"{some(map(repr, choices.texts), 6)}. Write every answer in one way: as a choice's text, letter or index."
        )
    if "letter" in whole and all(choices.labels for _, choices, _ in rows):
        return whole["letter"]
    first, *others = whole
    for other in others:
        for (where, _, answers), one, another in zip(rows, whole[first], whole[other], strict=True):
            if one != another:
                raise DataError(
                    f"{where}: the answer {some(map(repr, answers))} may be {_FORMS[first]} or {_FORMS[other]}, and "
                    f"no row settles which. Say so with answer_is={first!r} or answer_is={other!r}, or write the "
                    f"answers as {'texts' if 'letter' in whole else 'letters'}."
                )
    return whole[first]


def _positions(form: AnswerForm, choices: Choices, answers: Sequence[str]) -> frozenset[int]:
    """It is empty unless every answer names a choice. Choices with the same text are right together."""
    found = [_position(form, choices, answer) for answer in answers]
    if not all(0 <= position < len(choices.texts) for position in found):
        return frozenset()
    right = {choices.texts[position] for position in found}
    return frozenset(position for position, text in enumerate(choices.texts) if text in right)


def _position(form: AnswerForm, choices: Choices, answer: str) -> int:
    if form == "text":
        return _find(answer, choices.texts)
    if form == "letter":
        letter = match[1] if (match := _LETTER.fullmatch(answer)) else answer
        if choices.labels:
            return _find(letter, choices.labels)
        return ord(letter.lower()) - ord("a") if match else -1
    return int(match[1]) - (form == "number") if (match := _INTEGER.fullmatch(answer)) else -1


def _find(answer: str, texts: Sequence[str]) -> int:
    """Case counts only where it tells two choices apart."""
    spellings: list[Callable[[str], str]] = [str, str.casefold]
    found = (index for spell in spellings for index, text in enumerate(texts) if spell(text) == spell(answer))
    return next(found, -1)
