"""Rows from local files and folders, read a little at a time."""

import csv
import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from workbench.data import objects
from workbench.data.documents import KNOWN_COLUMNS, MAX_ROW_LENGTH, LongText, column_key, is_message, too_long
from workbench.data.objects import has_splits, rows_in_mapping
from workbench.data.options import Rows, Split, choose_split
from workbench.errors import DataError, WorkbenchError
from workbench.text import decode_stream

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEAD_LINES = 50
_NAME = re.compile(r"[^.!?\n]{0,40}|\S{1,60}")

_Record = tuple[int, list[str]]  # its first line, and its cells


def csv_rows(lines: Iterator[str], name: str, text_column: str | None, usual: str) -> Iterator[dict[str, str]]:
    head: list[str] = []
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if sum(map(len, head)) > MAX_ROW_LENGTH:
            break
    if not "".join(head).strip():
        return
    known = {column_key(text_column)} if text_column else set()
    separator, (start, header) = _find_header(head, name, known | KNOWN_COLUMNS, usual)
    # With one column nothing is separated, and spreadsheets leave the commas in its text unquoted.
    separator = separator if len(header) > 1 else _NO_SEPARATOR
    names = [cell.strip() for cell in header]
    if repeated := [key for key, count in Counter(map(column_key, names)).items() if key and count > 1]:
        raise DataError(f"{name}, line {start}: two columns are named {repeated[0]!r}. Rename one.")
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]) and header[0] == names[0]
    body = chain(head[start - 1 :], lines)
    for number, cells in islice(_records(body, name, separator, start, spaced), 1, None):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise DataError(
                f"{name}, line {number} has {len(cells)} cells but the header has {len(names)}. "
                f"Put text that contains {separator!r} in double quotes."
            )
        # Files joined with `cat` repeat the header, and a table pasted from Markdown ends in a fence.
        if cells != header and cells != ["```"]:
            yield dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def _find_header(head: list[str], name: str, known: set[str] | frozenset[str], usual: str) -> tuple[str, _Record]:
    """The first line that names a known column or, failing that, the first that is as wide as the table."""
    tables = {separator: _sample(head, separator) for separator in dict.fromkeys(usual + _SEPARATORS)}
    named = [
        (separator, record)
        for separator, records in tables.items()
        for record in records
        if _could_be_header(record) and not known.isdisjoint(map(column_key, record[1]))
    ]
    if named:
        return min(named, key=lambda found: (found[1][0], -len(found[1][1])))
    candidates = []
    for separator, records in tables.items():
        for width, count in Counter(len(cells) for _, cells in records).most_common(1):
            first = next((record for record in records if len(record[1]) == width and _is_full(record)), None)
            if first and _could_be_header(first):
                candidates.append(((width > 1, count), separator, first))
    if not candidates:
        raise DataError(f"{name} has no header. Add a first line that names the columns, such as 'text'.")
    return max(candidates, key=lambda found: found[0])[1:]


def _is_full(record: _Record) -> bool:
    """A spreadsheet pads a title with empty cells; pandas leaves only the first name empty."""
    return all(cell.strip() for cell in record[1][1:2])


def _could_be_header(record: _Record) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in record[1])


def _sample(head: list[str], separator: str) -> list[_Record]:
    records = []
    # The wrong separator, or the end of the sample, may break a quoted cell.
    with suppress(DataError):
        for record in _records(head, "", separator, 1, strict=False):
            records.append(record)
    return records


def _records(
    lines: Iterable[str], name: str, separator: str, first_line: int, spaced: bool = False, strict: bool = True
) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=strict)
    while True:
        number = first_line + reader.line_num
        # The limit belongs to the whole process, so it is ours only while a record is read.
        limit = csv.field_size_limit(MAX_ROW_LENGTH)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(f"{name}, line {number}") from None
            raise DataError(
                f"{name}, line {number}: a double quote is not closed, or text follows it. "
                'Put the whole cell in quotes, and write each quote inside it twice ("").'
            ) from None
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield number, cells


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


_KINDS = {
    **dict.fromkeys((".txt", ".md", ".text", ".markdown"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_SUPPORTED = ".txt, .md, .json, .jsonl, .csv, .tsv or .parquet, gzipped or not"
_NOT_DATA = re.compile(r"(readme|license|licence|dataset_infos?)\..*", re.IGNORECASE)
_SPLIT_WORDS = {"calibration": "calibration", "train": "train", "test": "test"}
_SPLIT_WORDS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def kind_of(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def existing(name: str | os.PathLike[str]) -> Path | None:
    """The path, also when it was pasted with its quotes or spaces around it."""
    for text in (os.fspath(name), os.fspath(name).strip().strip("\"'")):
        try:
            if text and (path := Path(text).expanduser()).exists():
                return path
        except (OSError, RuntimeError):
            continue
    return None


def rows_of(paths: Sequence[Path], label: str, text_column: str | None, split: Split) -> Iterable[Any]:
    if len(paths) == 1 and any((paths[0] / name).is_file() for name in ("state.json", "dataset_dict.json")):
        return objects.rows_of(_saved_dataset(paths[0]), split)
    found = [file for path in paths for file in (_in_folder(path, split) if path.is_dir() else [path])]
    if split.sliced and any(kind_of(file) == "text" for file in found):
        raise DataError(f"splits='{split}' counts rows, and {label} is plain text. Use num_calibration_samples.")
    for path in paths:
        if split.name and not path.is_dir() and kind_of(path) != "json":
            _check_split(path, split.name)
    return Rows(lambda: (row for file in found for row in read_file(file, text_column, split.name, file in paths)))


def read_file(
    path: Path, text_column: str | None = None, split: str | None = None, alone: bool = True
) -> Iterator[Any]:
    kind = kind_of(path)
    if kind == "text":
        yield LongText(partial(_text, path))
    elif kind == "parquet":
        yield from _parquet(path)
    elif kind in ("csv", "tsv"):
        yield from csv_rows(_lines(path), path.name, text_column, "\t" if kind == "tsv" else ",")
    elif kind in ("json", "jsonl"):
        for index, row in enumerate(json_rows(_pieces(path), path.name, by_line=kind == "jsonl")):
            if index == 0 and objects.has_splits(row) and all(isinstance(each, list) for each in row.values()):
                yield from row[choose_split(split, row, path.name)]
                continue
            if index == 0 and alone and split:
                _check_split(path, split)
            yield row
    else:
        raise DataError(f"{path.name} is not a kind of file that can be read. Use {_SUPPORTED}.")


def _check_split(path: Path, name: str) -> None:
    if _SPLIT_WORDS.get(name, name) != _split_of(Path(path.name)):
        choose_split(name, ["train"], path.name)


def _in_folder(folder: Path, split: Split) -> list[Path]:
    """Its data files in name order; those of one split if they are all named after splits, as on the Hub."""
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if kind_of(path) and path.is_file())
    names = [name for name in names if not any(part.startswith((".", "__")) for part in name.parts)]
    names = [name for name in names if not _NOT_DATA.fullmatch(name.name)]
    if not names:
        raise DataError(f"The folder {folder} has no data files: {_SUPPORTED}.")
    named = [name for name in names if split.name in (name.parts[0], name.parts[0].partition(".")[0])]
    splits = {name: _split_of(name) for name in names}
    if named and split.name not in _SPLIT_WORDS:
        names = named
    elif all(splits.values()) or (split.name and _SPLIT_WORDS.get(split.name) in set(splits.values()) - {None}):
        wanted = split.name and _SPLIT_WORDS.get(split.name, split.name)
        chosen = choose_split(wanted, sorted(set(filter(None, splits.values()))), folder.name)
        names = [name for name in names if splits[name] == chosen]
    else:
        choose_split(split.name, ["train"], folder.name)
    return [folder / name for name in names]


def _split_of(name: Path) -> str | None:
    return next((_SPLIT_WORDS[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _SPLIT_WORDS), None)


def _saved_dataset(folder: Path) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{folder.name} looks like the output of save_to_disk but cannot be read: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Goes by content, not name: browsers unpack a .gz download and keep its name."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path.name} cannot be read: {error}") from error
    except WorkbenchError as error:
        raise DataError(str(error)) from None


def _pieces(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        for index, piece in enumerate(decode_stream(file, path.name)):
            if index == 0 and piece.startswith("version https://git-lfs"):
                raise DataError(f"{path.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            yield piece


def _text(path: Path) -> Iterator[str]:
    """Without the blank space at the end, which depends on the editor."""
    held = ""
    for piece in _pieces(path):
        text = held + piece
        body = text.rstrip() if len(held) < MAX_ROW_LENGTH else text
        held = text[len(body) :]
        if body:
            yield body


def _lines(path: Path) -> Iterator[str]:
    parts: list[str] = []
    number = 1
    for piece in _pieces(path):
        *ended, rest = piece.split("\n")
        for line in ended:
            yield "".join([*parts, line, "\n"])
            parts, number = [], number + 1
        parts.append(rest)
        if sum(map(len, parts)) > MAX_ROW_LENGTH:
            raise too_long(f"{path.name}, line {number}")
    if last := "".join(parts):
        yield last


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    with _opened(path) as file:
        try:
            # Without a buffer size, a whole row group is read before the first row.
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            for batch in reader.iter_batches(batch_size=16, use_threads=False):
                yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise DataError(f"{path.name} is not a readable Parquet file: {error}") from error
