"""Reads rows from local files and folders, a little at a time.

CSV and JSON go through the standard library's parsers, because the table libraries change text or refuse it. pandas
guesses a separator within a one-column file and takes a title for the header. pyarrow and `datasets` turn strings into
dates, and want every row to have one shape.
"""

import csv
import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from workbench.data import objects
from workbench.data.documents import KNOWN_COLUMNS, MAX_ROW_LENGTH, LongText, column_key, is_chat, is_message, too_long
from workbench.data.media import kind_of_value
from workbench.data.splits import Split, choose_split, slice_rows
from workbench.errors import DataError, WorkbenchError
from workbench.text import decode_stream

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
    """Returns the format that a file's name suggests, or None if it is none that can be read."""
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def existing_path(name: str | os.PathLike[str]) -> Path | None:
    """Returns the path if it exists, also when it was pasted with quotes or spaces around it."""
    for text in (os.fspath(name), os.fspath(name).strip().strip("\"'")):
        try:
            if text and (path := Path(text).expanduser()).exists():
                return path
        except (OSError, RuntimeError):
            continue
    return None


class RowInFolder(dict[Any, Any]):
    """A row that knows its file's folder, from which it may name images or sound."""

    def __init__(self, columns: Mapping[Any, Any], folder: Path) -> None:
        super().__init__(columns)
        self.folder = folder


def read_split(
    paths: Sequence[Path], label: str, text_column: str | None, media: frozenset[str], split: Split
) -> Iterable[Any]:
    """Returns the rows of files and folders, or of the one folder that `datasets` wrote with `save_to_disk`.

    A file of one of the `media` is a row, together with the .txt file of its name.
    """
    if len(paths) == 1 and any((paths[0] / name).is_file() for name in ("state.json", "dataset_dict.json")):
        return objects.read_split(_saved_dataset(paths[0]), split)
    files = [file for path in paths for file in (_files_in_folder(path, split, media) if path.is_dir() else [path])]
    if split.bounds and any(kind_of(file) == "text" for file in files):
        raise DataError(f"splits='{split}' counts rows, and {label} is plain text. Use num_calibration_samples.")
    for path in paths:
        # A JSON file may hold splits itself, so it is checked when it is read.
        if split.name and not path.is_dir() and kind_of(path) != "json":
            _check_split(path, split.name)

    def rows() -> Iterator[Any]:
        for file in files:
            if kind_of_value(file) in media:
                beside = file.with_suffix(".txt")
                text = "".join(_lines(beside)).strip() if beside.is_file() else ""
                yield {"file_name": file, text_column or "text": text}
                continue
            for row in read_file(file, text_column, split.name, is_in_folder=file not in paths):
                row = {"messages": row} if media and is_chat(row) else row
                yield RowInFolder(row, file.parent) if media and isinstance(row, Mapping) else row

    return slice_rows(objects.Rows(rows), split)


def read_file(
    path: Path, text_column: str | None = None, split: str | None = None, is_in_folder: bool = False
) -> Iterator[Any]:
    """Yields a file's rows. A text file is a single row."""
    kind = kind_of(path)
    if kind == "text":
        yield LongText(partial(_text, path))
    elif kind == "parquet":
        yield from _parquet_rows(path)
    elif kind in ("csv", "tsv"):
        yield from _csv_rows(_lines(path), path.name, text_column, "\t" if kind == "tsv" else ",")
    elif kind in ("json", "jsonl"):
        for index, row in enumerate(_json_rows(_pieces(path), path.name, by_line=kind == "jsonl")):
            if index == 0 and objects.has_splits(row) and all(isinstance(each, list) for each in row.values()):
                yield from row[choose_split(split, row, path.name)]
                continue
            if index == 0 and split and not is_in_folder:
                _check_split(path, split)
            yield row
    else:
        raise DataError(f"{path.name} is not a kind of file that can be read. Use {_SUPPORTED}.")


def lines_of(text: LongText, name: str) -> Iterator[str]:
    """Yields the lines of a text file that are not blank."""
    return filter(None, map(str.strip, _split_lines(text.read(), name)))


def _check_split(path: Path, name: str) -> None:
    """A file is the training split, and also the split that it is named after."""
    if _SPLIT_WORDS.get(name, name) != _split_of(Path(path.name)):
        choose_split(name, ["train"], path.name)


def _files_in_folder(folder: Path, split: Split, media: frozenset[str]) -> list[Path]:
    """Returns the data files in name order. If they are named after splits, as on the Hub, it returns one split's.

    Images and sound count only if there is no table, which would say what goes with each.
    """

    def named(is_wanted: Callable[[Path], object]) -> list[Path]:
        names = sorted(path.relative_to(folder) for path in folder.rglob("*") if is_wanted(path) and path.is_file())
        names = [name for name in names if not any(part.startswith((".", "__")) for part in name.parts)]
        return [name for name in names if not _NOT_DATA.fullmatch(name.name)]

    names = named(kind_of)
    if media and all(kind_of(name) == "text" for name in names):
        names = named(lambda path: kind_of_value(path) in media) or names
    if not names:
        takes = f", nor any {' or '.join(sorted(media))} files" if media else ""
        raise DataError(f"The folder {folder} has no data files: {_SUPPORTED}{takes}.")
    named_exactly = [name for name in names if split.name in (name.parts[0], name.parts[0].partition(".")[0])]
    splits = {name: _split_of(name) for name in names}
    available = sorted(set(filter(None, splits.values())))
    wanted = split.name and _SPLIT_WORDS.get(split.name, split.name)
    if named_exactly and split.name not in _SPLIT_WORDS:
        names = named_exactly
    elif all(splits.values()) or wanted in available:
        chosen = choose_split(wanted, available, folder.name)
        names = [name for name in names if splits[name] == chosen]
    else:
        choose_split(split.name, ["train"], folder.name)
    return [folder / name for name in names]


def _split_of(name: Path) -> str | None:
    return next((_SPLIT_WORDS[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _SPLIT_WORDS), None)


def _saved_dataset(folder: Path) -> Any:
    import datasets  # It is slow to import, and other files are read without it.

    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"{folder.name} looks like the output of save_to_disk but cannot be read: {error}") from error


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file, through gzip if its content says so: browsers unpack a .gz download and keep its name."""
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
    """Yields a file's text without the blank space at its end, which depends on the editor."""
    blank = ""
    for piece in _pieces(path):
        text = blank + piece
        body = text.rstrip() if len(blank) < MAX_ROW_LENGTH else text
        blank = text[len(body) :]
        if body:
            yield body


def _lines(path: Path) -> Iterator[str]:
    return _split_lines(_pieces(path), path.name)


def _split_lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    parts: list[str] = []
    number = 1
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for line in ended:
            yield "".join([*parts, line, "\n"])
            parts, number = [], number + 1
        parts.append(rest)
        if sum(map(len, parts)) > MAX_ROW_LENGTH:
            raise too_long(f"{name}, line {number}")
    if last := "".join(parts):
        yield last


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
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


# CSV

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEAD_LINES = 50
_COLUMN_NAME = re.compile(r"[^.!?\n]{0,40}|\S{1,60}")
_MARKDOWN_RULE = re.compile(r"[-|:\s]+")


class _Record(NamedTuple):
    line: int
    cells: list[str]


def _csv_rows(lines: Iterator[str], name: str, text_column: str | None, usual_separator: str) -> Iterator[Any]:
    head: list[str] = []
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if sum(map(len, head)) > MAX_ROW_LENGTH:
            break
    if not "".join(head).strip():
        return
    known = KNOWN_COLUMNS | {column_key(text_column)} if text_column else KNOWN_COLUMNS
    separator, (start, header) = _find_header(head, name, known, usual_separator)
    below = "".join(head[start : start + 1])
    if separator == "|" and "|" in below and "--" in below and _MARKDOWN_RULE.fullmatch(below):
        raise DataError(
            f"{name} is a Markdown table, whose padding and escapes cannot be told from its text. "
            "Export the table as CSV, or name the file .md to calibrate on it as it stands."
        )
    if len(header) == 1:  # Spreadsheets leave the commas in a lone column's text unquoted.
        separator = _NO_SEPARATOR
    names = [cell.strip() for cell in header]
    if repeated := [key for key, count in Counter(map(column_key, names)).items() if key and count > 1]:
        raise DataError(f"{name}, line {start}: two columns are named {repeated[0]!r}. Rename one.")

    is_spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]) and header[0] == names[0]
    # Files joined with `cat` repeat the header, with or without a byte order mark.
    marked_header = "\ufeff" + head[start - 1]
    body = (line[1:] if line == marked_header else line for line in chain(head[start - 1 :], lines))
    for number, cells in islice(_records(body, name, separator, start, is_spaced), 1, None):
        if "".join(cells[len(names) :]).strip():
            raise DataError(
                f"{name}, line {number} has {len(cells)} cells but the header has {len(names)}. "
                f"Put text that contains {separator!r} in double quotes."
            )
        if cells != header and cells != ["```"]:  # A table pasted from Markdown ends in a fence.
            yield dict(zip(names, chain(cells, [""] * len(names)), strict=False))


def _find_header(head: list[str], name: str, known: frozenset[str], usual_separator: str) -> tuple[str, _Record]:
    """Returns the separator, and the first line that names a known column or else is as wide as the table."""
    named, unnamed = [], []
    for separator in dict.fromkeys(usual_separator + _SEPARATORS):
        records = []
        with suppress(DataError):  # The wrong separator, or the end of the head, may break a quoted cell.
            for line, cells in _records(head, name, separator, 1, strict=False):
                records.append(_Record(line, cells))
        for record in filter(_could_be_header, records):
            if not known.isdisjoint(map(column_key, record.cells)):
                named.append((separator, record))
        for width, count in Counter(len(record.cells) for record in records).most_common(1):
            first = next((record for record in records if len(record.cells) == width and not _is_title(record)), None)
            if first and _could_be_header(first):
                unnamed.append(((width > 1, count), separator, first))
    if named:
        return min(named, key=lambda candidate: (candidate[1].line, -len(candidate[1].cells)))
    if unnamed:
        return max(unnamed, key=lambda candidate: candidate[0])[1:]
    raise DataError(f"{name} has no header. Add a first line that names the columns, such as 'text'.")


def _is_title(record: _Record) -> bool:
    """A spreadsheet pads a title with empty cells, while pandas leaves only the first name of a header empty."""
    return len(record.cells) > 1 and not record.cells[1].strip()


def _could_be_header(record: _Record) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in record.cells)


def _records(
    lines: Iterable[str], name: str, separator: str, first_line: int, is_spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line and the cells of each record that is not blank.

    `is_spaced` says that a space follows each separator.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=strict)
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
        if "".join(cells).strip():
            yield number, cells


# JSON

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined with `cat` keep their byte order marks
_DECODER = json.JSONDecoder(strict=False)


def _json_rows(pieces: Iterator[str], name: str, by_line: bool) -> Iterator[Any]:
    """Reads JSON or JSON Lines under either file name. `by_line` only says that a leading array may be a row."""
    reader = _JsonReader(pieces, name)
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
    elif isinstance(first, Mapping) and not objects.has_splits(first):
        yield from objects.rows_in_mapping(first)
    elif isinstance(first, list) and first and not isinstance(first[0], int) and not is_message(first[0]):
        yield from first
    else:
        yield first


class _JsonReader:
    """Feeds the standard decoder one value at a time, so that only that value is in memory."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._text = ""
        self._position = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Returns the next character that is not blank, or "" at the end of the file."""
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
