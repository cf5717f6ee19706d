import gzip
import re

import pytest

from tests.data.corpus import ROWS, jsonl, prepared, seen, started, write
from workbench.errors import DataError

BROKEN = {
    "syntax.jsonl": ('{"text": "a"}\n{"text": b}\n', "syntax.jsonl, line 2 is not valid JSON"),
    "unfinished.json": ('[{"text": "a"},\n{"text": "b"}', "the file ends inside the array"),
    "deep.jsonl": ("[" * 100_000, "nested too deeply"),
    "commas.csv": ("id,text\n1,fine\n2,not, quoted\n", "line 3 has 3 cells but the header has 2"),
    "quote.csv": ('id,text\n1,"open\n2,b\n', "line 2: a double quote is not closed"),
    "twice.csv": ("text,Text\na,b\n", "two columns are named 'text'"),
    "markdown.csv": ("| id | text |\n|---:|:-----|\n|  1 | One sentence. |\n", "is a Markdown table"),
    "bare markdown.csv": ("Reviews\n\nid | text\n--- | ---\n1 | One sentence.\n", "is a Markdown table"),
    "one column of markdown.tsv": ("| Review |\n| --- |\n| One sentence. |\n", "is a Markdown table"),
    "headless.csv": ("One sentence here.\nAnother one there.\n", "has no header"),
    "cut.jsonl.gz": (gzip.compress(jsonl(ROWS).encode())[:-20], "cannot be read"),
    "binary.txt": (bytes(range(256)), "not a text file"),
    "fake.parquet": ("text\na\n", "not a readable Parquet file"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "sheet.xlsx": ("PK", "Use .txt, .md, .json"),
    "empty.txt": ("\n", "gives no tokens"),
    "header only.csv": ("id,text\n", "gives no tokens"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_the_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(DataError, match=re.escape(message)):
        prepared(write(tmp_path / name, content))


def test_a_missing_file_offers_its_neighbour(tmp_path):
    write(tmp_path / "notes.txt", "Hello")
    for dataset in (tmp_path / "ntoes.txt", [str(tmp_path / "ntoes.txt")]):
        with pytest.raises(DataError, match=r"no file or folder .* Did you mean 'notes.txt'"):
            prepared(dataset)


def test_a_misspelt_short_name_offers_the_nearest():
    with pytest.raises(DataError, match="Did you mean 'open_platypus'"):
        prepared("open_platipus")


def test_a_folder_without_data(tmp_path):
    write(tmp_path / "README.md", "Nothing here.")
    with pytest.raises(DataError, match="has no data files"):
        prepared(tmp_path)


def test_one_column_keeps_its_unquoted_commas(tmp_path):
    assert seen(write(tmp_path / "rows.csv", "text\nYes, it is\nNo; it is not\n")) == [
        "<s>Yes, it is",
        "<s>No; it is not",
    ]


def test_text_that_looks_like_another_type_stays_as_it_is(tmp_path):
    texts = ["2020-01-01", "NA", "007"]
    assert seen(write(tmp_path / "rows.csv", "\n".join(["text", *texts]))) == started(texts)
    assert seen(write(tmp_path / "rows.jsonl", jsonl([{"text": texts[0]}]))) == started(texts[:1])


def test_files_joined_with_cat(tmp_path):
    assert seen(write(tmp_path / "rows.csv", "id,text\n1,a\n" * 2)) == ["<s>a"] * 2
    assert seen(write(tmp_path / "rows.csv", "\ufeffid,text\n1,a\n" * 2)) == ["<s>a"] * 2
    assert seen(write(tmp_path / "rows.jsonl", '\ufeff{"text": "a"}\n' * 2)) == ["<s>a"] * 2
