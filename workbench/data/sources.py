"""Works out what `dataset` is, and turns it into a lazy sequence of documents."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from workbench.data import files, hub, objects
from workbench.data.documents import Document, LongText, column_key
from workbench.data.options import DataOptions
from workbench.data.reservoir import Reservoir
from workbench.data.shapes import Guesses, documents_in
from workbench.data.splits import Split, parse_splits, take
from workbench.errors import DataError, suggest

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
