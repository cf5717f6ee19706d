"""Rows from JSON, one at a time: an array, one value per line, or an object that holds the rows."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.data.chats import is_message
from workbench.data.documents import MAX_ROW_LENGTH, too_long
from workbench.data.objects import has_splits, rows_in_mapping
from workbench.errors import DataError

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined with `cat` keep their byte order marks
_DECODER = json.JSONDecoder(strict=False)


def json_rows(pieces: Iterator[str], name: str, by_line: bool) -> Iterator[Any]:
    """Either layout is read under either file name. `by_line` only says that a leading array may be a row."""
    reader = _Reader(pieces, name)
    if reader.peek() == "[" and not by_line:
        yield from reader.array()
        if reader.peek():
            raise reader.error("there is more after the array. If each line is a row, name the file .jsonl")
        return
    if not reader.peek():
        return
    first = reader.value()
    if reader.peek():
        yield first
        while reader.peek():
            yield reader.value()
    elif isinstance(first, Mapping) and not has_splits(first):
        yield from rows_in_mapping(first)
    elif isinstance(first, list) and first and not isinstance(first[0], int) and not is_message(first[0]):
        yield from first
    else:
        yield first


class _Reader:
    """Feeds the standard decoder one value at a time, so that only that value is in memory."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._text = ""
        self._position = 0
        self._lines_before = 0

    def peek(self) -> str:
        """The next character that is not blank; empty at the end of the file."""
        while not (match := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match.group()

    def array(self) -> Iterator[Any]:
        self._position += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self._position += 1
            elif self.peek() != "]":
                raise self.error("expecting ',' or ']'" if self.peek() else "the file ends inside the array")
        self._position += 1

    def value(self) -> Any:
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._text, self._position)
                return value
            except json.JSONDecodeError as error:
                # An error at the very end of what has been read may only mean that the value goes on.
                if error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16:
                    if len(self._text) - self._position > MAX_ROW_LENGTH:
                        raise too_long(self._where(self._position)) from None
                    if self._read_more():
                        continue
                raise self.error(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
            except (RecursionError, ValueError):
                raise self.error("it is nested too deeply or holds an enormous number") from None

    def error(self, reason: str, position: int | None = None) -> DataError:
        where = self._where(self._position if position is None else position)
        excerpt = self._text[self._position : self._position + 60].partition("\n")[0]
        return DataError(f"{where} is not valid JSON: {reason}. The row begins {excerpt!r}.")

    def _where(self, position: int) -> str:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        return f"{self._name}, line {line}"

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is parsed only a few times."""
        unread = len(self._text) - self._position
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            size += len(piece)
            if size >= unread or size + unread > MAX_ROW_LENGTH:
                break
        if more:
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)
