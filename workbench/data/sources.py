"""Working out what `dataset` is, and turning it into a lazy sequence of documents."""

import heapq
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar, cast

from workbench.data import files, hub, objects
from workbench.data.documents import Document, Guesses, LongText, column_key, documents_in, size_of
from workbench.data.options import DataOptions, Split, can_select, parse_splits, take
from workbench.errors import DataError, suggest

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


_BUILT_IN_FOLDER = Path(__file__).parent / "builtin"
_BUILT_IN_NAMES = ("builtin", "built-in")
_FORMAT_NAMES = ("custom", "json", "csv", "text", "parquet")  # llm-compressor's dataset= beside dataset_path=
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_ONLY = ("dataset_config_name", "raw_kwargs")


@dataclass(frozen=True)
class Source:
    """`label` goes into reports that get published, so it never holds an absolute path."""

    label: str
    rows: Callable[[], Iterable[Any]]
    options: DataOptions
    is_finite: bool = False
    """Whether it is the user's, and can be read to its end."""

    def documents(self, reservoir: Reservoir | None = None) -> Iterator[Document]:
        """Of every row, or of those that the reservoir keeps."""
        return _documents(
            reservoir.rows(self.rows()) if reservoir else enumerate(self.rows()), self.label, self.options
        )


def _built_in(label: str, name: str) -> Source:
    return Source(label, partial(files.read_file, _BUILT_IN_FOLDER / name), DataOptions())


BUILT_IN = _built_in("built-in set (model-written)", "calibration.jsonl")
BUILT_IN_HELD_OUT = _built_in("built-in held-out set (model-written)", "heldout.jsonl")


def open_source(options: DataOptions) -> Source:
    dataset = options.dataset
    if options.dataset_path is not None:
        if not (dataset is None or (isinstance(dataset, str) and dataset in _FORMAT_NAMES)):
            raise DataError("dataset and dataset_path both name the data. Give only one.")
        dataset = Path(options.dataset_path)
    if dataset is None or (isinstance(dataset, str) and dataset.lower() in _BUILT_IN_NAMES):
        _refuse(options, (*_HUB_ONLY, "splits", "preprocessing_func", "remove_columns"), "the built-in set")
        if options.text_column != "text":
            _refuse(options, ("text_column",), "the built-in set")
        return BUILT_IN

    select: Callable[[Split], Iterable[Any]]
    if repo := _repository(dataset, options):
        label, select = repo.label, partial(hub.read_split, repo, options.raw_kwargs or {})
        is_finite = not repo.remote
    else:
        is_finite = isinstance(dataset, os.PathLike) or objects.is_finite(dataset)
        if isinstance(dataset, str | os.PathLike):
            label, read = _from_paths([dataset], options)
        elif _is_list_of_paths(dataset):
            label, read = _from_paths(dataset, options)
        else:
            label, read = objects.describe(dataset), partial(objects.rows_of, dataset)
        _refuse(options, _HUB_ONLY, f"{label}, only to a Hub dataset or a folder that is a copy of one")
        select = lambda split: take(read(split), split)  # noqa: E731

    splits = parse_splits(options.splits)
    if options.splits is not None:
        label += f", {'+'.join(map(str, splits))}"
    if len(splits) == 1:
        return Source(label, partial(select, splits[0]), options, is_finite)
    return Source(label, lambda: (row for split in splits for row in select(split)), options, is_finite)


def dataset_name(options: DataOptions) -> str | list[str] | None:
    """What finds the same data from any working folder. None if it was left out, or is a Python object."""
    dataset = options.dataset if options.dataset_path is None else Path(options.dataset_path)
    if isinstance(dataset, str) and dataset.lower() in _BUILT_IN_NAMES:
        return _BUILT_IN_NAMES[0]
    if isinstance(dataset, str | os.PathLike):
        return _absolute(dataset)
    return [_absolute(name) for name in dataset] if _is_list_of_paths(dataset) else None


def _absolute(name: str | os.PathLike[str]) -> str:
    path = files.existing(name)
    return str(path.absolute()) if path else os.fspath(name)


def _refuse(options: DataOptions, keywords: tuple[str, ...], source: str) -> None:
    for keyword in keywords:
        if getattr(options, keyword):
            raise DataError(f"{keyword} does not apply to {source}. Leave it out, or pass another dataset.")


def _repository(dataset: Any, options: DataOptions) -> hub.Repository | None:
    """What to hand to `datasets`; None for what is read without it."""
    if not isinstance(dataset, str | os.PathLike):
        return None
    config = options.dataset_config_name
    if dataset in _FORMAT_NAMES and options.raw_kwargs:
        return hub.Repository(str(dataset), config, remote=False)
    if path := files.existing(dataset):
        is_copy = path.is_dir() and (config or options.raw_kwargs)
        return hub.Repository(str(path.absolute()), config, remote=False) if is_copy else None
    if not isinstance(dataset, str):
        return None
    is_id = _HUB_ID.fullmatch(dataset) and not files.kind_of(Path(dataset))
    return hub.resolve(dataset, config) if is_id or hub.is_short_name(dataset) else None


def _is_list_of_paths(dataset: Any) -> bool:
    """Calibrating on the names of files instead of their contents would go unnoticed."""
    if not isinstance(dataset, list | tuple) or not dataset:
        return False
    return all(isinstance(each, os.PathLike) or (isinstance(each, str) and _is_file_name(each)) for each in dataset)


def _is_file_name(text: str) -> bool:
    return (
        len(text) < 4096 and bool(files.kind_of(Path(text))) and (len(text.split()) == 1 or bool(files.existing(text)))
    )


def _from_paths(names: Iterable[Any], options: DataOptions) -> tuple[str, Callable[[Split], Iterable[Any]]]:
    paths = [files.existing(name) or _missing(os.fspath(name)) for name in names]
    label = Path(os.path.abspath(paths[0])).name  # noqa: PTH100  (resolving would follow a cache's links to a hash)
    label += f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return label, partial(files.rows_of, paths, label, options.text_column)


def _missing(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib raises on an unknown ~user)
    folder = files.existing(path.parent)
    neighbours = [each.name for each in folder.glob("*")] if folder else []
    hint = suggest(path.name[:255], [*neighbours, *hub.SHORT_NAMES, "builtin"])
    raise DataError(
        f"There is no file or folder {name[:200]!r}.{hint} dataset takes a path, a Hub id (owner/name), "
        f"a list of texts, or one of: builtin, {', '.join(hub.SHORT_NAMES)}."
    )


def _documents(rows: Iterable[tuple[int, Any]], label: str, options: DataOptions) -> Iterator[Document]:
    removed = options.remove_columns or ()
    unwanted = set(map(column_key, [removed] if isinstance(removed, str) else removed))
    guesses: Guesses = {}
    for position, row in rows:
        where = f"{label}, row {position + 1}"
        if options.preprocessing_func is not None:
            row = _preprocess(row, options.preprocessing_func, where)
        if unwanted and isinstance(row, Mapping):
            row = {name: value for name, value in row.items() if column_key(name) not in unwanted}
        yield from documents_in(row, options.text_column, where, guesses)


def _preprocess(row: Any, function: Callable[[Any], Any], where: str) -> Any:
    """As in `datasets.map`, the function gets a dict and the columns it returns are added to the row."""
    if isinstance(row, LongText):
        raise DataError("preprocessing_func works on rows, and a text file has none. Use .jsonl or a list.")
    row = dict(row) if isinstance(row, Mapping) else {"text": row}
    try:
        result = function(row)
    except Exception as error:
        raise DataError(f"{where}: preprocessing_func raised {error!r}.") from error
    if result is None:
        return row
    return {**row, **result} if isinstance(result, Mapping) else result
