"""Works out what `dataset` names: the built-in set, a Hub dataset, files or a Python object."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from workbench.data import files, objects
from workbench.data.chat_template import message_texts
from workbench.data.documents import Chat, Document, LongText, RowParser
from workbench.data.options import DataOptions
from workbench.data.splits import Split, UnknownSplit, can_select, choose_split, parse_splits, slice_rows
from workbench.data.task_rows import TaskRowParser
from workbench.errors import DataError, hub_errors, suggest
from workbench.samples import RowForm

_BUILT_IN_FOLDER = Path(__file__).parent / "builtin"
_FORMAT_NAMES = ("custom", "json", "csv", "text", "parquet")  # llm-compressor's dataset= beside dataset_path=
# llm-compressor's names, each with its Hub id and the configuration used when none is given.
_SHORT_NAMES = {
    "c4": ("allenai/c4", "en"),
    "cnn_dailymail": ("abisee/cnn_dailymail", "3.0.0"),
    "evolcodealpaca": ("theblackcat102/evol-codealpaca-v1", None),
    "gsm8k": ("openai/gsm8k", "main"),
    "open_platypus": ("garage-bAInd/Open-Platypus", None),
    "perfectblend": ("mlabonne/open-perfectblend", None),
    "ultrachat_200k": ("HuggingFaceH4/ultrachat_200k", None),
    "wikitext": ("Salesforce/wikitext", "wikitext-2-raw-v1"),
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_ONLY = ("dataset_config_name", "raw_kwargs")
_SHORTEST_PARAGRAPH = 20  # characters
_HUB_DEADLINE_SECONDS = 5.0
_INSTEAD = "Leave dataset out (or pass dataset='builtin') to use the built-in set, or pass a local file."


@dataclass(frozen=True)
class Source:
    """Rows that are read on demand."""

    label: str
    """Its name in reports. They get published, so it never holds an absolute path."""
    rows: Callable[[], Iterable[Any]]
    options: DataOptions
    is_finite: bool = False
    """Whether it is the user's own data, and can be read to its end."""
    form: RowForm = field(default_factory=RowForm)
    is_built_in: bool = False

    def documents(self, numbered_rows: Iterable[tuple[int, Any]]) -> Iterator[Document]:
        """Yields the documents in some of its rows, each of which comes with its position."""
        is_plain = self.form.kind == "text" and not self.form.media
        parser = RowParser(self.options) if is_plain else TaskRowParser(self.options, self.form)
        for position, row in numbered_rows:
            yield from parser.parse(row, f"{self.label}, row {position + 1}")

    def for_task(self, form: RowForm) -> "Source":
        """For a model that takes no running text, each line of a text file is a row, as is each built-in paragraph."""
        if form.kind == "text":
            return replace(self, form=form)
        if self.is_built_in:
            return replace(self, rows=self._paragraphs if form.is_by_row else self.rows, is_finite=True, form=form)
        return replace(self, rows=self._by_line, form=form)

    def _by_line(self) -> Iterable[Any]:
        if can_select(rows := self.rows()):
            return rows
        return (x for row in rows for x in (files.lines_of(row, self.label) if isinstance(row, LongText) else [row]))

    def _paragraphs(self) -> Iterator[str]:
        for document in self.documents(enumerate(self.rows())):
            for text in message_texts(document) if isinstance(document, Chat) else [str(document)]:
                yield from (part.strip() for part in text.split("\n\n") if len(part) >= _SHORTEST_PARAGRAPH)


def _built_in(label: str, name: str) -> Source:
    return Source(label, partial(files.read_file, _BUILT_IN_FOLDER / name), DataOptions(), is_built_in=True)


BUILT_IN = _built_in("built-in set (model-written)", "calibration.jsonl")
BUILT_IN_HELD_OUT = _built_in("built-in held-out set (model-written)", "heldout.jsonl")


def open_source(options: DataOptions, media: frozenset[str] = frozenset()) -> Source:
    """Returns the source that the options name, for a model that takes these `media`. No row is read yet."""
    dataset = options.dataset
    if options.dataset_path is not None:
        if not (dataset is None or (isinstance(dataset, str) and dataset in _FORMAT_NAMES)):
            raise DataError("dataset and dataset_path both name the data. Give only one.")
        dataset = Path(options.dataset_path)
    if dataset is None or _names_built_in(dataset):
        _refuse(options, (*_HUB_ONLY, "splits", "preprocessing_func", "remove_columns"), "the built-in set")
        if options.text_column != "text":
            _refuse(options, ("text_column",), "the built-in set")
        return BUILT_IN

    read: Callable[[Split], Iterable[Any]]
    if repository := _repository(dataset, options):
        label, is_finite = repository.label, not repository.is_remote
        read = partial(repository.read, options.raw_kwargs or {})
    elif names := _path_names(dataset):
        paths = [files.existing_path(name) or _raise_missing(os.fspath(name)) for name in names]
        label = Path(os.path.abspath(paths[0])).name  # noqa: PTH100 (Resolving would follow a cache's links to a hash.)
        label += f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        read, is_finite = partial(files.read_split, paths, label, options.text_column, media), True
    else:
        label, is_finite = objects.label_of(dataset), objects.is_finite(dataset)
        read = partial(objects.read_split, dataset)
    if not repository:
        _refuse(options, _HUB_ONLY, f"{label}, only to a Hub dataset or a folder that is a copy of one")

    splits = parse_splits(options.splits)
    if options.splits is not None:
        label += f", {'+'.join(map(str, splits))}"
    if len(splits) == 1:  # A `datasets.Dataset` stays one, so that rows can be skipped.
        return Source(label, partial(read, splits[0]), options, is_finite)
    return Source(label, lambda: (row for split in splits for row in read(split)), options, is_finite)


def choices_for(options: DataOptions) -> dict[str, list[str]]:
    """Returns the configurations, splits and columns of the data, by keyword, as far as it can be read."""

    def first_row(**changes: Any) -> Any:
        return next(iter(open_source(replace(options, text_column=None, **changes)).rows()), None)

    choices = {}
    with suppress(DataError):
        try:
            first_row(splits="_")  # Every kind of source answers a split that it lacks with those that it has.
        except UnknownSplit as error:
            choices["splits"] = error.available
    with suppress(DataError):
        if isinstance(row := first_row(), Mapping):
            choices["text_column"] = [str(name) for name in row]
    if (repository := _repository(options.dataset, options)) and repository.is_remote:
        with suppress(DataError):
            choices["dataset_config_name"] = repository.configs((options.raw_kwargs or {}).get("token"))
    return choices


def dataset_name(options: DataOptions) -> str | list[str] | None:
    """Returns what names the same data from any working folder, or None if it is left out or a Python object."""
    dataset = options.dataset if options.dataset_path is None else Path(options.dataset_path)
    if _names_built_in(dataset):
        return "builtin"
    names = []
    for name in _path_names(dataset):
        path = files.existing_path(name)
        names.append(str(path.absolute()) if path else os.fspath(name))
    return names[0] if isinstance(dataset, str | os.PathLike) else names or None


def _names_built_in(dataset: Any) -> bool:
    return isinstance(dataset, str) and dataset.lower() in ("builtin", "built-in")


def _refuse(options: DataOptions, keywords: tuple[str, ...], source: str) -> None:
    for keyword in keywords:
        if getattr(options, keyword):
            raise DataError(f"{keyword} does not apply to {source}. Leave it out, or pass another dataset.")


def _path_names(dataset: Any) -> list[Any]:
    """Returns the paths that `dataset` is, if any. A list of file names must not be taken for a list of texts."""
    if isinstance(dataset, str | os.PathLike):
        return [dataset]
    return list(dataset) if isinstance(dataset, list | tuple) and all(map(_is_file_name, dataset)) else []


def _is_file_name(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if len(value) >= 4096 or not files.kind_of(Path(value)):
        return False
    return len(value.split()) == 1 or files.existing_path(value) is not None


def _raise_missing(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown ~user.)
    folder = files.existing_path(path.parent)
    neighbours = [each.name for each in folder.glob("*")] if folder else []
    hint = suggest(path.name[:255], [*neighbours, *_SHORT_NAMES, "builtin"])
    raise DataError(
        f"There is no file or folder {name[:200]!r}.{hint} dataset takes a path, a Hub id (owner/name), "
        f"a list of texts, or one of: builtin, {', '.join(_SHORT_NAMES)}."
    )


@dataclass(frozen=True)
class _Repository:
    """What `datasets.load_dataset` reads: a Hub id, a folder laid out like a Hub dataset, or a format like "json"."""

    path: str
    config: str | None
    is_remote: bool

    @property
    def label(self) -> str:
        return (self.path if self.is_remote else Path(self.path).name) + (f" ({self.config})" if self.config else "")

    def configs(self, token: Any) -> list[str]:
        _require_hub(self.path, token)
        import datasets

        with hub_errors(DataError, f"{self.label} cannot be loaded", _INSTEAD):
            return list(datasets.get_dataset_config_names(self.path, token=token))

    def read(self, keywords: Mapping[str, Any], split: Split) -> Iterator[Any]:
        from huggingface_hub import is_offline_mode

        is_offline = self.is_remote and is_offline_mode()
        if self.is_remote and not is_offline:
            _require_hub(self.path, keywords.get("token"))

        import datasets  # It is slow to import, and nothing else needs it.

        failure = "is not in the cache, and HF_HUB_OFFLINE is set" if is_offline else "cannot be loaded"
        with hub_errors(DataError, f"{self.label} {failure}", _INSTEAD):
            # A stream cannot come from the cache, but a dataset that was downloaded whole can.
            loaded = datasets.load_dataset(self.path, **{"name": self.config, **keywords, "streaming": not is_offline})
            name = choose_split(split.name, loaded, self.label)
            sizes = loaded[name].info.splits or {}
            total = sizes[name].num_examples if name in sizes else None
            yield from slice_rows(objects.with_sound_as_files(loaded[name]), split, total or None)


def _repository(dataset: Any, options: DataOptions) -> _Repository | None:
    """Returns what to hand to `datasets`, or None for data that is read without it."""
    if not isinstance(dataset, str | os.PathLike):
        return None
    config = options.dataset_config_name
    if dataset in _FORMAT_NAMES and options.raw_kwargs:
        return _Repository(str(dataset), config, is_remote=False)
    if path := files.existing_path(dataset):
        is_copy = path.is_dir() and (config or options.raw_kwargs)
        return _Repository(str(path.absolute()), config, is_remote=False) if is_copy else None
    if not isinstance(dataset, str):
        return None
    short_name = dataset.strip().lower().replace("-", "_")
    if known := _SHORT_NAMES.get("ultrachat_200k" if short_name == "ultrachat" else short_name):
        return _Repository(known[0], config or known[1], is_remote=True)
    if _HUB_ID.fullmatch(dataset) and not files.kind_of(Path(dataset)):
        return _Repository(dataset, config or dict(_SHORT_NAMES.values()).get(dataset), is_remote=True)
    return None


def _require_hub(repo: str, token: Any) -> None:
    """Asks the Hub for the dataset once, because `datasets` would retry for minutes.

    No timeout covers a name lookup, so the request runs in a daemon thread that can be left behind.
    """
    from huggingface_hub import HfApi

    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(HfApi().dataset_info(repo, timeout=_HUB_DEADLINE_SECONDS, expand=["sha"], token=token))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    advice = f"Check the network, or set HF_HUB_OFFLINE=1 to use a cached copy. {_INSTEAD}"
    with hub_errors(DataError, f"The dataset {repo} is not a local path, and cannot be fetched from the Hub", advice):
        if not wait([answer], _HUB_DEADLINE_SECONDS).done:
            raise TimeoutError(f"no answer in {_HUB_DEADLINE_SECONDS:g} s")
        answer.result()
