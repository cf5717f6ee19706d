import codecs
import gzip
import io
import random

import pytest

from workbench.errors import WorkbenchError
from workbench.text import decode, decode_stream

TEXT = "Café “naïve” – 5 €\nsecond line\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"],
)
def test_every_spelling_gives_the_same_text(encoding, newline):
    assert decode(TEXT.replace("\n", newline).encode(encoding), "f") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_with_hardly_any_latin_letters(encoding):
    text = "今天天气很好，我们去公园散步。\n明天下雨。\n"  # noqa: RUF001
    assert decode(text.encode(encoding), "f") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_short_texts_that_statistical_detectors_misread(encoding):
    for text in ("café", "£5", "¿Qué?", "São João não é"):
        assert decode(text.encode(encoding), "f") == text


@pytest.mark.parametrize(("data", "text"), [(b"", ""), (codecs.BOM_UTF8, ""), (b"caf\xe9", "café"), (b"a\r", "a\n")])
def test_short_files(data, text):
    assert decode(data, "f") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("offset", [65534, 65535, 65536, 200_000])
def test_characters_and_line_ends_that_come_late_or_straddle_a_read(encoding, offset):
    for tail in ("é and more", "\r\nnext"):
        assert decode(("a" * offset + tail).encode(encoding), "f") == "a" * offset + tail.replace("\r", "")


def test_a_stream_is_read_only_as_far_as_needed():
    file = io.BytesIO(b"line\n" * 1_000_000)
    assert next(decode_stream(file, "f")).startswith("line\n")
    assert file.tell() < 100_000


def test_a_stray_zero_byte_does_not_change_the_encoding():
    text = "an ordinary line\n" * 20 + "\0 and the rest."
    assert decode(text.encode(), "f") == text


@pytest.mark.parametrize(
    "data",
    [random.Random(0).randbytes(5000), bytes(100), b"\0\1\2\xff", gzip.compress(b"hello", mtime=0), bytes(range(256))],
)
def test_binary_data_is_refused(data):
    with pytest.raises(WorkbenchError, match="junk is not a text file"):
        decode(data, "junk")


def test_mixed_encodings_are_refused_with_the_line():
    with pytest.raises(WorkbenchError, match=r"f, line 2: .* Save it as UTF-8"):
        decode("café\n".encode() + "café\n".encode("cp1252"), "f")


@pytest.mark.parametrize(("text", "encoding"), [("Привет, как дела сегодня?", "cp1251"), ("今天天气很好", "gbk")])
def test_other_legacy_encodings_are_not_misread(text, encoding):
    with pytest.raises(WorkbenchError, match="Save it as UTF-8"):
        decode(text.encode(encoding), "f")
