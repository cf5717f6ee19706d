"""Reads rows from Python objects: lists, dicts, DataFrames, `datasets` objects, tensors and DataLoaders."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from workbench.data.documents import KNOWN_COLUMNS, column_key, is_message, mask_among
from workbench.data.splits import Split, choose_split, slice_rows
from workbench.errors import DataError

_SPLIT_NAMES = {"calibration", "train", "train_sft", "validation", "test"}


class Rows:
    """Rows that are read afresh on each pass."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


def label_of(dataset: Any) -> str:
    return f"the given {type(dataset).__name__}"


def read_split(dataset: Any, split: Split) -> Iterable[Any]:
    label = label_of(dataset)
    if _is_instance(dataset, "datasets", "DatasetDict", "IterableDatasetDict") or has_splits(dataset):
        dataset = dataset[choose_split(split.name, dataset, label)]
    elif split.name is not None:
        names = {"train"}
        if _is_instance(dataset, "datasets", "Dataset", "IterableDataset") and dataset.split is not None:
            names.add(str(dataset.split).partition("[")[0])
        choose_split(split.name, sorted(names), label)
    return slice_rows(_rows(dataset), split)


def is_finite(dataset: Any) -> bool:
    """Tells whether the dataset has an end. An iterator, a stream or a DataLoader may go on for ever."""
    if has_splits(dataset) or _is_instance(dataset, "datasets", "IterableDatasetDict"):
        return all(map(is_finite, dataset.values()))
    return isinstance(dataset, Sized) and not isinstance(dataset, DataLoader | IterableDataset)


def has_splits(dataset: Any) -> bool:
    return isinstance(dataset, Mapping) and not _SPLIT_NAMES.isdisjoint(dataset)


def rows_in_mapping(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    """Returns the rows of a dict of columns, of a dict around one list of rows, or of a dict that is a single row."""
    if mapping and all(isinstance(each, Mapping) and all(str(k).isdigit() for k in each) for each in mapping.values()):
        mapping = {name: list(column.values()) for name, column in mapping.items()}  # DataFrame.to_json's default
    if any(name in mapping for name in ("pixel_values", "input_features")):
        return _processed_rows(mapping)
    columns = {name: value for name, value in mapping.items() if _is_column(name, value)}
    if not KNOWN_COLUMNS.isdisjoint(map(column_key, mapping.keys() - columns.keys())):
        return [mapping]
    if len(columns) == 1:
        (values,) = columns.values()
        if len(values) and isinstance(values[0], Mapping):
            return values
    if len({len(values) for values in columns.values()}) != 1:
        return [mapping]
    return Rows(lambda: (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)))


def _processed_rows(batch: Mapping[Any, Any]) -> Iterable[Any]:
    """Splits a processor's output into batches of one. If its tensors differ in length, it stays whole."""
    counts = {len(value) if isinstance(value, Sized) else 0 for value in batch.values()}
    if len(counts) > 1:
        return [batch]
    return [{name: value[row : row + 1] for name, value in batch.items()} for row in range(counts.pop())]


def with_sound_as_files(dataset: Any) -> Any:
    """A `datasets` object that leaves its sound undecoded, since its decoder needs FFmpeg and ours does not."""
    for name, feature in (dataset.features or {}).items():
        if type(feature).__name__ == "Audio" and feature.decode:
            dataset = dataset.cast_column(name, type(feature)(decode=False))
    return dataset


def _is_column(name: Any, value: Any) -> bool:
    """A list of messages or of token ids is one row's value, not a column of them."""
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        return False
    first = next(iter(value), None)
    if column_key(name) in ("input_ids", "attention_mask"):
        return isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0
    return not is_message(first)


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """Works like `isinstance` without the slow import: whoever holds such an object has imported its module.

    A module that another thread is still importing may lack the class, which then has no instances either.
    """
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))


def _rows(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, DataLoader):
        return Rows(partial(_loader_rows, dataset))
    if _is_instance(dataset, "pandas", "DataFrame"):
        return Rows(partial(_frame_rows, dataset))
    if _is_instance(dataset, "pandas", "Series"):
        return Rows(partial(_frame_rows, dataset.to_frame("text")))
    if _is_instance(dataset, "pyarrow", "Table"):
        return Rows(lambda: (row for batch in dataset.to_batches(64) for row in batch.to_pylist()))
    if _is_instance(dataset, "datasets", "Dataset", "IterableDataset"):
        return with_sound_as_files(dataset)
    if isinstance(dataset, Mapping):
        return rows_in_mapping(dataset)
    if getattr(dataset, "ndim", 0) == 1 and len(dataset) and not isinstance(dataset[0], str | Iterable):
        return [dataset]
    if isinstance(dataset, torch.Tensor):
        return torch.atleast_2d(dataset)
    if isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset) and isinstance(dataset, Sized):
        return Rows(lambda: (dataset[index] for index in range(len(dataset))))
    if isinstance(dataset, set | frozenset):
        raise DataError("dataset is a set, whose order changes from run to run. Pass sorted(dataset).")
    if not isinstance(dataset, Iterable) or isinstance(dataset, bytes):
        raise DataError(
            f"dataset is of type {type(dataset).__name__}. "
            "Pass a path, a Hub id, a list, a Dataset, a DataFrame or a DataLoader."
        )
    return dataset


def _frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    for start in range(0, len(frame), 64):
        part = frame.iloc[start : start + 64].astype(object)
        yield from part.where(part.notna(), None).to_dict("records")


def _loader_rows(loader: DataLoader[Any]) -> Iterator[Any]:
    if loader.collate_fn is default_collate:
        # It would only stack the rows, and it transposes lists of ids and of messages as it does so.
        if isinstance(loader.dataset, IterableDataset):
            yield from loader.dataset
        else:
            yield from (loader.dataset[index] for batch in loader.batch_sampler or () for index in batch)
        return
    for batch in loader:
        if isinstance(batch, Mapping):
            yield from rows_in_mapping(batch)
        elif isinstance(batch, list | tuple) and batch and all(getattr(part, "ndim", 0) == 2 for part in batch):
            yield {"input_ids": batch[0], "attention_mask": mask_among(batch)}
        elif loader.batch_sampler is None:
            yield batch
        else:
            yield from batch
