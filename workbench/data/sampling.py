"""Draws documents from a source, and cuts their tokens into samples."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TypeVar

from workbench.data.documents import Document, Ids, LongText, size_of
from workbench.data.encoder import Encoder, in_windows
from workbench.data.sources import Source
from workbench.data.splits import can_select
from workbench.errors import DataError
from workbench.samples import Sample

_HELD_OUT_SEARCH = 4096  # samples looked at, since a source may repeat itself for ever
_MAX_EMPTY_RUN = 100_000

# How much is kept of a source that is read to its end.
_RESERVOIR_ROWS = 2048
_RESERVOIR_TEXT_CHARACTERS = 1 << 20
_CHARACTERS_PER_TOKEN = 8  # about twice the usual number, so that there are tokens to spare
# How much of a stream is shuffled at a time.
_POOL_ROWS = 10_000
_POOL_TOKENS = 1 << 19
# The limit on the rows of both.
_MAX_CHARACTERS = 16_000_000
# How far a source that is read in order is read beyond the calibration samples, to spread the held-out ones.
_AHEAD_IN_A_FILE = 20_000, _MAX_CHARACTERS
_AHEAD_IN_A_STREAM = 1_000, 1 << 20

T = TypeVar("T")


@dataclass
class Sampler:
    """One pass over a source, for `count` samples of at most `length` tokens and `held_out_tokens` more."""

    source: Source
    encoder: Encoder
    count: int
    length: int
    held_out_tokens: int = 0
    concatenate: bool = False
    seed: int = 0
    shuffle: bool | None = False
    """None shuffles only if there are more rows than are used."""
    held_out_rows: int = 0
    """The least number of samples to hold out."""
    reads_all: bool = False
    """Whether to draw from the whole source, and not from its start."""

    # These describe as much of the source as has been read.
    cut: int = field(default=0, init=False)
    dropped: int = field(default=0, init=False)
    further_windows: int = field(default=0, init=False)
    pool_size: int | None = field(default=None, init=False)
    """How many rows were shuffled at a time, if not all of them."""
    _unread: Iterator[Document] = field(default=iter(()), init=False)
    _unread_text: Iterator[str] = field(default=iter(()), init=False)
    _is_running_text: bool = field(default=False, init=False)

    def samples(self) -> Iterator[Sample]:
        """Yields the samples. The first `count` are for calibration, and those after them share no text with these."""
        rows = self.source.rows()
        numbered = self._draw_rows(rows) if self.reads_all and not self.concatenate else enumerate(rows)
        documents = self._without_empty(self.source.documents(numbered))
        first = list(islice(documents, 1))
        documents = chain(first, documents)
        if self.shuffle is False:
            documents = self._unread = map(self._followed, documents)
        self._is_running_text = self.concatenate or bool(first and isinstance(first[0], LongText))
        if not self._is_running_text:
            return self._first_windows(self._shuffled(documents, size_of, _MAX_CHARACTERS))

        # Running text has no rows to shuffle, so its windows are shuffled.
        if self.reads_all:
            documents = self._draw_passages(documents)
        windows = self._packed(documents) if self.concatenate else self._first_windows(documents)
        return self._shuffled(windows, len, max(_POOL_TOKENS, 4 * self.count * self.length))

    def spare(self, stream: Iterator[Sample]) -> Iterator[Sample]:
        """Yields the samples that calibration has left, in a random order. `stream` is what it has left of `samples`.

        Neighbours share their subject, so where `stream` is in order, they are drawn from what it has not read yet.
        """
        if self.shuffle is False and not self.source.form.media:
            unread: Iterator[Document] = chain([LongText(partial(iter, self._unread_text))], self._unread)
            characters = 2 * _CHARACTERS_PER_TOKEN * self.length
            groups = self._read_ahead(_passages(unread, characters, characters // 2 * self._is_running_text))
            random.Random(self.seed).shuffle(groups)
            cut = self._packed if self.concatenate else self._first_windows
            windows = [cut(_joined(parts)) for parts in groups]
            for each in windows:
                yield from islice(each, 1)
            yield from chain(stream, *windows)
        yield from stream

    def _read_ahead(self, groups: Iterator[list["_Part"]]) -> list[list["_Part"]]:
        """A faulty row ends the reading, since a run that takes the first rows must not depend on much later ones."""
        rows, characters = _AHEAD_IN_A_FILE if self.source.is_finite else _AHEAD_IN_A_STREAM
        rows, characters = (
            max(rows, 4 * self.held_out_rows),
            max(characters, _CHARACTERS_PER_TOKEN * self.held_out_tokens),
        )
        kept: list[list[_Part]] = []
        try:
            for parts in groups:
                kept += [parts] if any(part.document != "" for part in parts) else []
                rows, characters = rows - 1, characters - sum(part.size for part in parts)
                if min(rows, characters) <= 0:
                    break
        except DataError:
            if not kept:
                raise
        return kept

    def _followed(self, document: Document) -> Document:
        """A text file is read through an iterator with which `spare` can go on."""
        if not isinstance(document, LongText):
            return document

        def read() -> Iterator[str]:
            self._unread_text = document.read()
            return self._unread_text

        return LongText(read)

    @property
    def _count_with_held_out(self) -> int:
        return self.count + max(self.held_out_tokens // self.length + 1, self.held_out_rows)

    def _draw_rows(self, rows: Any) -> list[tuple[int, Any]]:
        """Returns a random choice of the rows, each with its position."""
        most = max(_RESERVOIR_ROWS, 4 * self.count)
        numbered: Iterable[tuple[int, Any]] = enumerate(rows)
        if can_select(rows) and len(rows) > most:
            positions = sorted(random.Random(self.seed).sample(range(len(rows)), most))
            numbered = zip(positions, rows.select(positions), strict=True)
        return _reservoir_sample(
            numbered, lambda pair: _size_of_row(pair[1]), self.seed, _MAX_CHARACTERS, self._count_with_held_out, most
        )

    def _draw_passages(self, documents: Iterable[Document]) -> Iterator[Document]:
        """Yields a random choice of passages of running text, each a few windows long."""
        tokens = self.count * self.length + self.held_out_tokens
        budget = max(_RESERVOIR_TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)
        passages = _passages(documents, characters := 2 * _CHARACTERS_PER_TOKEN * self.length, characters // 2)
        kept = _reservoir_sample(passages, lambda parts: sum(part.size for part in parts), self.seed, budget, 1, budget)
        return _joined(chain.from_iterable(kept))

    def _without_empty(self, documents: Iterable[Document]) -> Iterator[Document]:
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

    def _first_windows(self, documents: Iterable[Document]) -> Iterator[Sample]:
        """Yields each row's first window and all of a text file's. Rows' further windows follow if rows run out."""
        further: list[Sample] = []
        yielded = 0
        for document in documents:
            windows = self.encoder.windows(document, self.length)
            if isinstance(document, LongText):
                for window in windows:
                    yielded += 1
                    yield window
                continue
            head = list(islice(windows, 2))
            if not head:
                self.dropped += 1
                continue
            if self.source.form.kind != "text":  # Such a row is never cut into windows, but may hold two texts.
                self.cut += sum(sample.is_cut for sample in head)
                yield from head
                continue
            self.cut += len(head) - 1 + head[0].is_cut
            if yielded < self.count:
                further += islice(chain(head[1:], windows), self._count_with_held_out - len(further))
            yielded += 1
            yield head[0]
        # A lone text is treated like a text file, whose later windows may be held out.
        for window in further if yielded == 1 else further[: max(self.count - yielded, 0)]:
            self.further_windows += 1
            yield window

    def _packed(self, documents: Iterable[Document]) -> Iterator[Sample]:
        """Yields full windows of the concatenated documents, or one short window if there is not enough for more."""
        for index, window in enumerate(in_windows(self._concatenated(documents), self.length)):
            if len(window) == self.length or index == 0:
                yield window

    def _concatenated(self, documents: Iterable[Document]) -> Iterator[Ids]:
        for is_text, group in groupby(documents, lambda document: isinstance(document, str | LongText)):
            for document in [LongText(partial(_paragraphs, group))] if is_text else group:
                yield from self.encoder.encode(document)

    def _shuffled(self, items: Iterable[T], size: Callable[[T], int], budget: int) -> Iterator[T]:
        """Shuffles one bounded pool after another, the same way whatever form the source has."""
        if self.shuffle is False:
            yield from items
            return
        generator = random.Random(self.seed)
        pool: list[T] = []
        total = 0
        for item in items:
            if not self.reads_all and (total >= budget or len(pool) >= max(_POOL_ROWS, 4 * self.count)):
                self.pool_size = self.pool_size or len(pool)
                generator.shuffle(pool)
                yield from pool
                pool, total = [], 0
            pool.append(item)
            total += size(item)
        if self.shuffle or len(pool) > self.count:
            generator.shuffle(pool)
        yield from pool


def hold_out(samples: Iterable[Sample], wanted_tokens: int, used: Iterable[Sample] = (), rows: int = 0) -> list[Sample]:
    """Takes about `wanted_tokens` tokens and at least `rows` samples, without repeats or copies of the `used` ones."""
    seen = {sample.content for sample in used}
    held_out: list[Sample] = []
    tokens = 0
    for sample in islice(samples, _HELD_OUT_SEARCH):
        # A single token predicts nothing.
        if len(sample) > 1 and sample.content not in seen:
            seen.add(sample.content)
            held_out.append(sample if sample.extras or rows else replace(sample, ids=sample.ids[:wanted_tokens]))
            tokens += len(sample)
            if tokens >= wanted_tokens and len(held_out) >= rows:
                break
    return held_out


def _reservoir_sample(
    items: Iterable[T], size: Callable[[T], int], seed: int, budget: int, least: int, most: int
) -> list[T]:
    """Returns from `least` to `most` random items whose sizes add up to about `budget`, in their own order.

    This is reservoir sampling with random priorities: each item draws a number, and those with the highest stay.
    """
    generator = random.Random(seed)
    heap: list[tuple[float, int, int, T]] = []  # priority, position, size, item
    total, threshold = 0, -1.0
    for position, item in enumerate(items):
        priority = generator.random()
        if priority > threshold:
            item_size = size(item)
            heapq.heappush(heap, (priority, position, item_size, item))
            total += item_size
            while len(heap) > most or (len(heap) > least and total - heap[0][2] > budget):
                threshold, _, item_size, _ = heapq.heappop(heap)
                total -= item_size
    return [item for *_, item in sorted(heap, key=lambda entry: entry[1])]


def _size_of_row(row: Any) -> int:
    """Returns roughly the memory that a row holds, in characters or numbers."""
    if isinstance(row, str | bytes):
        return len(row)
    if isinstance(row, Mapping):
        return sum(map(_size_of_row, row.values()))
    if isinstance(row, list | tuple) and row:
        return len(row) if isinstance(row[0], int | float) else sum(map(_size_of_row, row))
    if hasattr(row, "getbands"):  # A PIL image.
        return int(row.width * row.height)
    return int(getattr(row, "nbytes", 1))


class _Part(NamedTuple):
    """A whole document, or a piece of the text file with the number `file`."""

    document: Document
    size: int
    file: int | None


def _passages(documents: Iterable[Document], characters: int, least: int) -> Iterator[list[_Part]]:
    """Groups consecutive documents into passages of `least` characters or more. Text files are cut at `characters`."""
    passage: list[_Part] = []
    total = 0
    for number, document in enumerate(documents):
        file = number if isinstance(document, LongText) else None
        for piece in _cut_text(document, characters) if isinstance(document, LongText) else [document]:
            passage.append(_Part(piece, max(size_of(piece), 1), file))
            total += passage[-1].size
            if total >= least:
                yield passage
                passage, total = [], 0
    if passage:
        yield passage


def _joined(parts: Iterable[_Part]) -> Iterator[Document]:
    """Yields the documents, with the pieces of each text file as one text again."""
    for file, of_one_file in groupby(parts, lambda part: part.file):
        pieces = [part.document for part in of_one_file]
        yield from pieces if file is None else [LongText(partial(iter, list(map(str, pieces))))]


def _cut_text(text: LongText, characters: int) -> Iterator[str]:
    """Yields pieces of up to `characters`, which end with a line or a word where they can."""
    rest = ""
    for piece in text.read():
        rest += piece
        while len(rest) > characters:
            ends = (rest.rfind(mark, characters // 2, characters) + 1 for mark in "\n ")
            cut = next(filter(None, ends), characters)
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _paragraphs(texts: Iterable[Document]) -> Iterator[str]:
    """Yields the texts with a blank line between them, counting the line ends that they already have."""
    tail = "\n\n"
    for text in texts:
        yield "\n" * (2 - len(tail) + len(tail.rstrip("\n")))
        for piece in text.read() if isinstance(text, LongText) else [str(text)]:
            tail = (tail + piece[-2:])[-2:]
            yield piece
