"""One corpus, in every form and spelling, gives the same token batches."""

import csv
import gzip
import json
import sys
from types import ModuleType

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.data.corpus import ROWS, TEXTS, TOKENIZER, ids, jsonl, prepared, table, write
from workbench.data.prepare import batches
from workbench.samples import Sample

IDS = [ids(text) for text in TEXTS]
DOCUMENT = "\n\n".join(TEXTS)


def batched(rows):
    return [batch.ids.tolist() for batch in batches(rows, 2, 0)]


def batches_from(dataset, **options):
    return batched(prepared(dataset, **options).calibration)


EXPECTED = batched(Sample(torch.tensor(row)) for row in IDS)
WINDOWS = batched(map(Sample, torch.tensor(ids(DOCUMENT)).split(32)))


def padded(side="right"):
    return TOKENIZER(TEXTS, padding=True, padding_side=side, return_tensors="pt")


OBJECTS = {
    "strings": lambda: TEXTS,
    "tuple": lambda: tuple(TEXTS),
    "generator": lambda: iter(TEXTS),
    "dicts": lambda: ROWS,
    "columns": lambda: {"text": TEXTS, "id": list(range(5))},
    "array of strings": lambda: np.array(TEXTS),
    "blank rows": lambda: ["", *TEXTS[:2], None, " \n", *TEXTS[2:]],
    "Dataset": lambda: datasets.Dataset.from_list(ROWS),
    "Dataset column": lambda: datasets.Dataset.from_list(ROWS)["text"],
    "streaming Dataset": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
    "DatasetDict": lambda: datasets.DatasetDict(
        test=datasets.Dataset.from_list(ROWS[:1]), train=datasets.Dataset.from_list(ROWS)
    ),
    "DataFrame": lambda: pd.DataFrame({"Text ": [*TEXTS, None], "score": 0.5}),
    "Series": lambda: pd.Series(TEXTS),
    "Arrow table": lambda: pa.Table.from_pylist(ROWS),
    "id lists": lambda: IDS,
    "id tensors": lambda: [torch.tensor(row) for row in IDS],
    "id arrays": lambda: [np.array(row, dtype=np.int32) for row in IDS],
    "encodings": lambda: [TOKENIZER(text) for text in TEXTS],
    "encodings as batches of one": lambda: [TOKENIZER(text, return_tensors="pt") for text in TEXTS],
    "tokenized Dataset": lambda: datasets.Dataset.from_dict({"input_ids": IDS}),
    "tokenized Dataset of tensors": lambda: datasets.Dataset.from_dict({"input_ids": IDS}).with_format("torch"),
    "padded right": padded,
    "padded left": lambda: padded("left"),
    "padded without a mask": lambda: padded()["input_ids"],
    "DataLoader of strings": lambda: DataLoader(TEXTS, batch_size=2),
    "DataLoader of unequal rows": lambda: DataLoader([{"input_ids": row} for row in IDS], batch_size=2),
    "DataLoader of single rows": lambda: DataLoader(ROWS, batch_size=None),
    "DataLoader that pads": lambda: DataLoader(
        TEXTS, batch_size=3, collate_fn=lambda texts: TOKENIZER(texts, padding=True, return_tensors="pt")
    ),
    "DataLoader of tensors": lambda: DataLoader(
        TensorDataset(padded()["input_ids"], padded()["attention_mask"]), batch_size=2
    ),
}

FILES = {
    "rows.jsonl": jsonl(ROWS),
    "strings.jsonl": jsonl(TEXTS),
    "ids.jsonl": jsonl({"input_ids": row} for row in IDS),
    "blank lines.jsonl": "\n" + jsonl(ROWS).replace("}\n", "}\n  \n"),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines.json": jsonl(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "columns.json": pd.DataFrame(ROWS).to_json(),
    "commas.csv": table(),
    "CAPITALS.CSV": table(),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Calibration texts, March\n\n" + table(),
    "padded title.csv": "Calibration texts;\n;\n" + table(delimiter=";"),
    "separator line.csv": "sep=;\n" + table(delimiter=";"),
    "blank lines.csv": "\n" + table().replace("\n3,", "\n\n,\n3,") + "\n\n",
    "header case.csv": table(header=(" ID", " TEXT ")),
    "other name.csv": "Reviews\n" + table(header=("id", "Review Body")),
    "one column.csv": pd.DataFrame(ROWS).to_csv(index=False),
    "fenced.csv": f"```csv\n{pd.DataFrame(ROWS).to_csv(index=False)}```\n",
    "index.csv": pd.DataFrame(ROWS).to_csv(),
    "ids.csv": pd.DataFrame({"input_ids": IDS}).to_csv(index=False),
}

SAVED_AS = {
    "UTF-8": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 unmarked": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip under the plain name": lambda text: gzip.compress(text.encode()),
}


def test_the_corpus_has_rows_that_share_a_batch_and_rows_that_do_not():
    assert {len(batch) for batch in batches_from(TEXTS, max_seq_length=34)} == {1, 2}


@pytest.mark.parametrize("form", OBJECTS)
def test_objects(form):
    assert batches_from(OBJECTS[form]()) == EXPECTED


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    for spelling, save in SAVED_AS.items():
        assert batches_from(write(tmp_path / name, save(FILES[name]))) == EXPECTED, spelling
    assert batches_from(write(tmp_path / f"{name}.gz", gzip.compress(FILES[name].encode()))) == EXPECTED


@pytest.mark.parametrize("name", ["rows.parquet", "rows.parquet.gz"])
def test_parquet(tmp_path, name):
    content = pd.DataFrame(ROWS).to_parquet()
    assert batches_from(write(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)) == EXPECTED


@pytest.mark.parametrize("module", ["pandas", "datasets", "pyarrow"])
def test_an_object_is_read_while_a_library_is_half_imported(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, ModuleType(module))
    assert batches_from(iter(TEXTS)) == EXPECTED


def test_a_folder_and_a_list_of_files(tmp_path):
    paths = [
        write(tmp_path / "a.jsonl", jsonl(ROWS[:2])),
        write(tmp_path / "b" / "more.csv", pd.DataFrame(ROWS[2:4]).to_csv()),
        write(tmp_path / "c.txt", TEXTS[4] + "\n"),
    ]
    write(tmp_path / "README.md", "Not data.")
    write(tmp_path / ".ipynb_checkpoints" / "a.jsonl", jsonl(ROWS))
    assert batches_from(tmp_path) == EXPECTED
    assert batches_from(paths) == EXPECTED
    assert batches_from([str(path) for path in paths]) == EXPECTED


def test_a_dataset_saved_to_disk(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    assert batches_from(tmp_path) == EXPECTED


@pytest.mark.parametrize("name", ["~/my data/rows.jsonl", "my data/rows.jsonl", ' "my data/rows.jsonl" ', "~/my data"])
def test_paths(tmp_path, monkeypatch, name):
    write(tmp_path / "my data" / "rows.jsonl", jsonl(ROWS))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert batches_from(name) == EXPECTED
    assert batches_from("json", dataset_path=name) == EXPECTED


@pytest.mark.parametrize("name", ["notes.txt", "notes.md"])
@pytest.mark.parametrize("spelling", SAVED_AS)
def test_a_text_file_is_cut_like_one_long_string(tmp_path, name, spelling):
    path = write(tmp_path / name, SAVED_AS[spelling](DOCUMENT + "\n\n"))
    assert batches_from(path, max_seq_length=32) == batches_from([DOCUMENT], max_seq_length=32) == WINDOWS


def test_concatenated_rows_are_the_same_as_a_text_file_of_paragraphs(tmp_path):
    full = batched(Sample(window) for window in torch.tensor(ids(DOCUMENT)).split(32) if len(window) == 32)
    for dataset in (TEXTS, write(tmp_path / "notes.txt", DOCUMENT), write(tmp_path / "rows.csv", table())):
        assert batches_from(dataset, max_seq_length=32, concatenate_data=True) == full


def test_a_shuffle_is_the_same_in_every_form(tmp_path):
    forms = [TEXTS, IDS, OBJECTS["streaming Dataset"](), write(tmp_path / "rows.csv", table())]
    first, *others = (batches_from(form, shuffle_calibration_samples=True, seed=3) for form in forms)
    assert first != EXPECTED
    assert others == [first] * 3
