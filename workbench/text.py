"""Decodes text files as people save them: UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ending.

The encoding follows from fixed rules, because statistical detectors misread short files: charset_normalizer takes
"café" in Windows-1252 for UTF-16.
"""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from workbench.errors import WorkbenchError

_CHUNK_BYTES = 1 << 16
# UTF-32's little-endian byte order mark begins with UTF-16's, so it comes first.
_UNICODE_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")


def decode(data: bytes, name: str) -> str:
    """Returns the text of a whole file, with LF line endings. `name` is what errors call the file."""
    return "".join(decode_stream(io.BytesIO(data), name))


def decode_stream(file: IO[bytes], name: str) -> Iterator[str]:
    """Yields the same text as `decode` in non-empty pieces, and reads only as far as the caller does."""
    chunk = file.read(_CHUNK_BYTES)
    encoding = _unicode_encoding(chunk)
    if _is_binary(chunk.decode(encoding, "replace")):
        raise WorkbenchError(f"{name} is not a text file: it holds binary data.")

    mark = "\ufeff".encode(encoding)
    # ASCII fits UTF-8 and Windows-1252 alike, so the first other character decides, however late it comes.
    is_undecided = encoding == "utf-8" and not chunk.startswith(mark)
    chunk, line = chunk.removeprefix(mark), 1
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    while True:
        try:
            piece = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if is_undecided and before.isascii() and _could_be_western(error.object):
                encoding, is_undecided, chunk = "windows-1252", False, error.object
                decoder = codecs.getincrementaldecoder(encoding)()
                continue
            line += before.decode(encoding, "replace").count("\n")
            raise WorkbenchError(
                f"{name}, line {line}: the bytes here are not {encoding.upper()} text. The file is damaged, "
                "mixes encodings or uses one that cannot be recognised. Save it as UTF-8."
            ) from None
        is_undecided = is_undecided and piece.isascii()
        line += piece.count("\n")
        if piece:
            yield piece
        if not chunk:
            return
        chunk = file.read(_CHUNK_BYTES)


def _unicode_encoding(head: bytes) -> str:
    """Returns the encoding that the byte order mark names. Without one, only zero bytes suggest UTF-16 or UTF-32."""
    for encoding in _UNICODE_ENCODINGS:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    return max(_UNICODE_ENCODINGS, key=lambda encoding: _ascii_count(head, encoding)) if b"\0" in head else "utf-8"


def _ascii_count(head: bytes, encoding: str) -> int:
    """Counts the ASCII characters that `encoding` finds, or returns 0 if what it gives does not look like text."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeDecodeError:
        return 0
    count = len(text.encode("ascii", "ignore"))
    return count if not _is_binary(text) and (2 * count > len(text) or "\n" in text) else 0


def _is_binary(text: str) -> bool:
    """Scraped text has a stray control character now and then. In binary data, they are a tenth or more."""
    return len(_CONTROL.findall(text)) > len(text) / 50


def _could_be_western(data: bytes) -> bool:
    """Nearly any bytes decode as Windows-1252. Cyrillic or East Asian text would, as long runs of accented letters."""
    in_runs = sum(map(len, re.findall(rb"[\x80-\x9f\xa1-\xff]{4,}", data)))
    return in_runs < 8 or 3 * in_runs < len(re.findall(rb"[\x80-\xff]", data))
