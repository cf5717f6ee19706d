"""Cuts documents into rows, and divides the rows between calibration and the held-out part."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice
from typing import TypeVar

import numpy as np

from workbench.data.documents import Document, Ids, LongText, size_of
from workbench.data.encoder import Encoder
from workbench.data.sources import Reservoir, Source
from workbench.errors import DataError

_HELD_OUT_SEARCH = 4096  # rows looked at, since a source may repeat itself for ever
_MAX_EMPTY_RUN = 100_000
_SHUFFLE_ROWS = 10_000
_SHUFFLE_CHARACTERS = 16_000_000
_SHUFFLE_TOKENS = 1 << 19

T = TypeVar("T")


@dataclass
class Sampler:
    """One pass over a source. The counts describe as much of it as has been read."""

    encoder: Encoder
    count: int
    length: int
    concatenate: bool = False
    seed: int | None = None  # None keeps the source's order
    held_out: int = 0  # tokens wanted beyond the rows
    whole: bool = False  # whether to draw from all of the source, which needs a seed
    always_shuffles: bool = True  # False keeps the order where every row is used anyway

    cut: int = field(default=0, init=False)
    dropped: int = field(default=0, init=False)
    further_windows: int = field(default=0, init=False)
    shuffled_among: int | None = field(default=None, init=False)  # None if among all

    def rows(self, source: Source) -> Iterator[Ids]:
        """The first `count` are for calibration; those after them share no text with these."""
        reservoir = Reservoir(self.seed or 0, self.count, self.length, self.held_out) if self.whole else None
        filled = self._filled(source.documents(None if self.concatenate else reservoir))
        first = list(islice(filled, 1))
        documents: Iterable[Document] = chain(first, filled)
        if self.concatenate or (first and isinstance(first[0], LongText)):
            documents = reservoir.passages(documents) if reservoir else documents
            windows = self._packed(documents) if self.concatenate else self._one_each(documents)
            return self._shuffled(windows, len, max(_SHUFFLE_TOKENS, 4 * self.count * self.length))
        return self._one_each(self._shuffled(documents, size_of, _SHUFFLE_CHARACTERS))

    def _filled(self, documents: Iterable[Document]) -> Iterator[Document]:
        run = 0
        for document in documents:
            if document != "":
                run = 0
                yield document
                continue
            self.dropped += 1
            run += 1
            if run > _MAX_EMPTY_RUN:
                raise DataError(f"The data has more than {_MAX_EMPTY_RUN:,} empty rows in a run. Check text_column.")

    def _one_each(self, documents: Iterable[Document]) -> Iterator[Ids]:
        """The first window of each row. Their further windows are used only if the rows run out."""
        further: list[Ids] = []
        wanted = self.count + self.held_out // self.length + 1
        given = 0
        for document in documents:
            windows = _windows(self.encoder.encode(document), self.length)
            if isinstance(document, LongText):
                for window in windows:
                    given += 1
                    yield window
                continue
            head = list(islice(windows, 2))
            if not head:
                self.dropped += 1
                continue
            self.cut += len(head) - 1
            if given < self.count:
                further += islice(chain(head[1:], windows), wanted - len(further))
            given += 1
            yield head[0]
        # A lone text is treated like a text file, whose later windows may be held out.
        for window in further if given == 1 else further[: max(self.count - given, 0)]:
            self.further_windows += 1
            yield window

    def _packed(self, documents: Iterable[Document]) -> Iterator[Ids]:
        """Full windows only, unless there is not even one."""
        for index, window in enumerate(_windows(self._joined(documents), self.length)):
            if len(window) == self.length or index == 0:
                yield window

    def _joined(self, documents: Iterable[Document]) -> Iterator[Ids]:
        for is_text, group in groupby(documents, lambda document: isinstance(document, str | LongText)):
            for document in [LongText(partial(_paragraphs, group))] if is_text else group:
                yield from self.encoder.encode(document)

    def _shuffled(self, items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[T]:
        """Shuffles one bounded pool after another, the same way whatever form the source has."""
        if self.seed is None:
            yield from items
            return
        generator = random.Random(self.seed)
        pool: list[T] = []
        held = 0
        for item in items:
            if not self.whole and (held >= budget or len(pool) >= max(_SHUFFLE_ROWS, 4 * self.count)):
                self.shuffled_among = self.shuffled_among or len(pool)
                generator.shuffle(pool)
                yield from pool
                pool, held = [], 0
            pool.append(item)
            held += size(item)
        if self.always_shuffles or len(pool) > self.count:
            generator.shuffle(pool)
        yield from pool


def hold_out(rows: Iterable[Ids], wanted: int, calibration: Iterable[Ids] = ()) -> list[Ids]:
    """About `wanted` tokens from `rows`, without repeats or copies of calibration rows."""
    seen = {row.tobytes() for row in calibration}
    held: list[Ids] = []
    tokens = 0
    for row in islice(rows, _HELD_OUT_SEARCH):
        # A single token predicts nothing.
        if len(row) > 1 and row.tobytes() not in seen:
            seen.add(row.tobytes())
            held.append(row[:wanted])
            tokens += len(row)
            if tokens >= wanted:
                break
    return held


def _windows(pieces: Iterable[Ids], length: int) -> Iterator[Ids]:
    rest = np.empty(0, dtype=np.int64)
    for piece in pieces:
        rest = np.concatenate([rest, piece])
        while len(rest) >= length:
            yield rest[:length].copy()
            rest = rest[length:]
    if len(rest):
        yield rest.copy()


def _paragraphs(texts: Iterable[Document]) -> Iterator[str]:
    """The texts with a blank line between them, counting the line ends that they already have."""
    tail = "\n\n"
    for text in texts:
        yield "\n" * (2 - len(tail) + len(tail.rstrip("\n")))
        for piece in text.read() if isinstance(text, LongText) else [str(text)]:
            tail = (tail + piece[-2:])[-2:]
            yield piece
