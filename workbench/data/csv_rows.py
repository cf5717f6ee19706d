"""Rows from CSV and TSV as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from workbench.data.documents import MAX_ROW_LENGTH, column_key, too_long
from workbench.data.shapes import KNOWN_COLUMNS
from workbench.errors import DataError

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
