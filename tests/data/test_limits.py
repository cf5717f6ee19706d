"""A stream is read only as far as is needed, and a file in bounded memory. The size of one row has a limit."""

import csv
import itertools
import json
import tracemalloc

import datasets
import pytest

from tests.data.corpus import jsonl, messages_of, numbered, prepared, seen, started, write
from workbench.data.documents import MAX_ROW_LENGTH
from workbench.errors import DataError

LAYOUTS = {
    "rows.jsonl": jsonl,
    "rows.json": json.dumps,
    "rows.csv": lambda texts: "\n".join(["text", *texts]),
    "rows.txt": "\n".join,
}


class Counted:
    """Rows without end, and without a length."""

    read = 0

    def __iter__(self):
        for number in itertools.count():
            self.read += 1
            yield f"row {number:03}"


@pytest.mark.parametrize(("splits", "most"), [(None, 4), ("train[:9999]", 4), ("train[:10%]", 44)])
def test_only_the_rows_needed_are_read(splits, most):
    rows = Counted()
    assert seen(rows, num_calibration_samples=4, splits=splits) == started(numbered(4))
    assert rows.read <= most


def test_holding_out_reads_a_bounded_stretch_of_a_stream():
    rows = Counted()
    data = prepared(rows, {"held_out": True}, num_calibration_samples=4)
    assert 4 + len(data.held_out) < rows.read <= 4 + 1000


def test_rows_before_a_datasets_slice_are_not_decoded():
    read = []
    dataset = datasets.Dataset.from_dict({"text": numbered(100)})
    dataset.set_transform(lambda batch: read.extend(batch["text"]) or batch)
    assert seen(dataset, splits="train[98:]") == started(read) == started(numbered(100)[98:])


def test_a_shuffle_reads_a_bounded_pool_and_says_so():
    rows = Counted()
    data = prepared(rows, shuffle_calibration_samples=True)
    assert rows.read <= 10_001
    assert "shuffled 10,000 at a time" in messages_of(data, "note")


def peak_of(path, **options):
    tracemalloc.start()
    try:
        prepared(path, num_calibration_samples=8, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shuffles", [pytest.param(None, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_large_file_needs_no_more_memory_than_a_small_one(tmp_path, name, shuffles):
    texts = [text * 100 for text in numbered(2500)]
    small, large = (write(tmp_path / str(times) / name, LAYOUTS[name](texts * times)) for times in (1, 8))
    small_peak, large_peak = (peak_of(path, shuffle_calibration_samples=shuffles) for path in (small, large))
    assert large_peak < 1.2 * small_peak and large_peak < large.stat().st_size


@pytest.mark.parametrize("name", ["list", "rows.jsonl", "rows.json", "rows.csv"])
def test_an_enormous_row_is_refused(tmp_path, name):
    texts = ["fine", "x" * (MAX_ROW_LENGTH + 200_000)]
    limit = csv.field_size_limit()
    with pytest.raises(DataError, match="limit for one row, 10,000,000"):
        prepared(texts if name == "list" else write(tmp_path / name, LAYOUTS[name](texts)))
    assert csv.field_size_limit() == limit


def test_a_text_file_may_be_longer_than_a_row(tmp_path):
    path = write(tmp_path / "line.txt", "x" * (MAX_ROW_LENGTH + 1))
    assert prepared(path, num_calibration_samples=2).report.lengths == [512, 512]


def test_a_long_cell_is_within_the_limit(tmp_path):
    path = write(tmp_path / "rows.csv", "id,text\n1," + "word " * 100_000)
    assert prepared(path, num_calibration_samples=1).report.rows_cut == 1


def test_empty_rows_without_end_are_refused():
    with pytest.raises(DataError, match="empty rows in a run"):
        prepared(itertools.repeat(""))
