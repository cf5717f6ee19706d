"""A random sample of a whole source, taken in one pass and in bounded memory."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeVar, cast

from workbench.data.documents import Document, LongText, size_of
from workbench.data.splits import can_select

_LEAST_ROWS = 2048
_LEAST_CHARACTERS = 1 << 20
_ROW_CHARACTERS = 16_000_000
_CHARACTERS_PER_TOKEN = 8
"""About twice the usual number, so that the sample has tokens to spare."""
_WINDOWS_PER_PASSAGE = 2

T = TypeVar("T")


@dataclass(frozen=True)
class Reservoir:
    """Enough for `count` rows of `length` tokens, and `held_out` tokens more. What it keeps stays in its order."""

    seed: int
    count: int
    length: int
    held_out: int

    def rows(self, rows: Iterable[Any]) -> list[tuple[int, Any]]:
        """Rows as their source gives them, each with its position."""
        most, least = max(_LEAST_ROWS, 4 * self.count), self.count + self.held_out // self.length + 1
        if can_select(rows) and len(dataset := cast(Any, rows)) > most:
            positions = sorted(random.Random(self.seed).sample(range(len(dataset)), most))
            kept = self._sample(dataset.select(positions), _size_of_row, _ROW_CHARACTERS, least, most)
            return [(positions[index], row) for index, row in kept]
        return self._sample(rows, _size_of_row, _ROW_CHARACTERS, least, most)

    def passages(self, documents: Iterable[Document]) -> Iterator[Document]:
        """For text that is cut into windows: stretches of it that are each a few windows long."""
        wanted = max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * (self.count * self.length + self.held_out))
        passages = _passages(documents, _CHARACTERS_PER_TOKEN * _WINDOWS_PER_PASSAGE * self.length)
        kept = self._sample(passages, lambda passage: sum(size for _, size, _ in passage), wanted, 1, wanted)
        parts = (part for _, passage in kept for part in passage)
        for text, group in groupby(parts, lambda part: part[0]):
            pieces = [document for _, _, document in group]
            yield from pieces if text is None else [LongText(partial(iter, list(map(str, pieces))))]

    def _sample(
        self, items: Iterable[T], size: Callable[[T], int], budget: int, least: int, most: int
    ) -> list[tuple[int, T]]:
        """Each item draws a number, and those with the highest stay, as many as the limits allow."""
        generator, held, threshold = random.Random(self.seed), 0, -1.0
        kept: list[tuple[float, int, int, T]] = []
        for position, item in enumerate(items):
            if (priority := generator.random()) > threshold:
                heapq.heappush(kept, (priority, position, weight := size(item), item))
                held += weight
                while len(kept) > most or (len(kept) > least and held - kept[0][2] > budget):
                    threshold, _, weight, _ = heapq.heappop(kept)
                    held -= weight
        return [(position, item) for _, position, _, item in sorted(kept, key=lambda entry: entry[1])]


def _passages(documents: Iterable[Document], characters: int) -> Iterator[list[tuple[int | None, int, Document]]]:
    """Runs of consecutive documents, each with its size. A piece of a text file has that file's number too."""
    passage: list[tuple[int | None, int, Document]] = []
    held = 0
    for number, document in enumerate(documents):
        is_text = isinstance(document, LongText)
        for piece in _pieces(document, characters) if isinstance(document, LongText) else [document]:
            passage.append((number if is_text else None, size := max(size_of(piece), 1), piece))
            if (held := held + size) >= characters // 2:
                yield passage
                passage, held = [], 0
    if passage:
        yield passage


def _pieces(text: LongText, characters: int) -> Iterator[str]:
    """Of about that length, and ending with a line or a word where they can."""
    rest = ""
    for read in text.read():
        rest += read
        while len(rest) > characters:
            ends = (rest.rfind(mark, characters // 2, characters) + 1 for mark in "\n ")
            cut = next(filter(None, ends), characters)
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _size_of_row(row: Any) -> int:
    """Roughly the memory that it holds, in characters or numbers."""
    if isinstance(row, str | bytes):
        return len(row)
    if isinstance(row, Mapping):
        return sum(map(_size_of_row, row.values()))
    if isinstance(row, list | tuple) and row:
        return len(row) if isinstance(row[0], int | float) else sum(map(_size_of_row, row))
    return int(getattr(row, "nbytes", 1))
