"""The data keywords of `oneshot` and `plan`, under llm-compressor's names, and the meaning of `splits`."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any, Literal, cast

from workbench.errors import DataError, some, suggest

_BOUND = r"(-?\d[\d_]{0,18}(?:\.\d{1,6})?%|-?\d[\d_]{0,18})?"
_SPLIT = re.compile(rf"(\w[\w.-]*)(?:\[{_BOUND}:{_BOUND}\])?")
_PURPOSES = ("train", "calibration", "validation")


@dataclass(frozen=True)
class Split:
    """A split's name (None for the default one) and a slice of it, whose bounds are rows or percentages."""

    name: str | None = None
    start: str | None = None
    stop: str | None = None

    @property
    def sliced(self) -> bool:
        return bool(self.start or self.stop)

    def __str__(self) -> str:
        return (self.name or "") + (f"[{self.start or ''}:{self.stop or ''}]" if self.sliced else "")


class Rows:
    """Rows that are read afresh on each pass."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


def parse_splits(splits: Any) -> list[Split]:
    if splits is None:
        return [Split()]
    if isinstance(splits, Mapping):
        if "calibration" not in splits:
            raise DataError(f"splits={splits!r} has no 'calibration' key. Write splits='train[:10%]', for example.")
        splits = splits["calibration"]
    parts = splits if isinstance(splits, list | tuple) else str(splits).split("+")
    matches = [_SPLIT.fullmatch(re.sub(r"\s", "", part)) if isinstance(part, str) else None for part in parts]
    found = [Split(*match.groups()) for match in matches if match]
    if not found or len(found) < len(matches):
        raise DataError(f"splits={splits!r} is not understood. Write 'train', 'train[:512]' or 'train[10%:20%]'.")
    for split in found:
        if any(bound and bound.endswith("%") and abs(_number(bound)) > 100 for bound in (split.start, split.stop)):
            raise DataError(f"splits={splits!r} goes beyond 100%.")
    return found


def split_for(purpose: Literal["train", "calibration", "validation"], splits: Any) -> Any:
    """In a training, `splits` names what to train on, or is a dict with a split for each purpose."""
    if not isinstance(splits, Mapping):
        return splits if purpose == "train" else None
    if unknown := [key for key in splits if key not in _PURPOSES]:
        raise DataError(f"splits has the key {unknown[0]!r}. Its keys are {', '.join(map(repr, _PURPOSES))}.")
    if "train" not in splits:
        raise DataError(f"splits={splits!r} has no 'train' key. Write splits='train[:10%]', for example.")
    return splits.get(purpose)


def choose_split(name: str | None, available: Iterable[str], source: str) -> str:
    """The split asked for, or else the training one, or else the only one."""
    names = [str(each) for each in available]
    # UltraChat and its relatives call their splits train_sft and test_sft.
    for candidate in (name, f"{name}_sft") if name else ("calibration", "train", "train_sft"):
        if candidate in names:
            return candidate
    if name is None and len(names) == 1:
        return names[0]
    raise DataError(
        f"{source} has no split {name or 'train'!r}.{suggest(name or 'train', names)} "
        f"It has {some(names, 10)}: choose one with splits=..."
    )


def take(rows: Iterable[Any], split: Split, total: int | None = None) -> Iterable[Any]:
    """The rows in the split's slice, with percentages rounded as `datasets` rounds them."""
    if total is None and isinstance(rows, Sized):
        total = len(rows)
    relative = [bound for bound in (split.start, split.stop) if bound and (bound[0] == "-" or bound[-1] == "%")]
    if relative and total is None:
        if isinstance(rows, Iterator):
            raise DataError(f"splits='{split}' needs the number of rows, which an iterator cannot tell. Give a list.")
        if split.stop and split.stop[0] != "-" and not _number(split.start or "0"):
            return _leading_share(rows, _number(split.stop)) if split.stop[-1] == "%" else islice(rows, int(split.stop))
        total = sum(1 for _ in rows)
    start, stop = _position(split.start, total or 0), _position(split.stop, total or 0)
    if can_select(rows):
        wanted = range(total or 0)[start:stop]
        return cast(Any, rows).select(wanted) if wanted else ()
    return islice(rows, start, stop)


def can_select(rows: Iterable[Any]) -> bool:
    """Whether they are a `datasets.Dataset`, which can skip rows without decoding them."""
    return isinstance(rows, Sized) and hasattr(rows, "select") and hasattr(rows, "features")


def _leading_share(rows: Iterable[Any], percent: float) -> Iterator[Any]:
    """A second reader runs only far enough ahead to prove that the next row is inside the share."""
    scout, seen = iter(rows), 0
    for index, row in enumerate(rows):
        while round(seen * percent / 100) <= index:
            if not any(True for _ in islice(scout, 1)):
                return
            seen += 1
        yield row


def _number(bound: str) -> float:
    return float(bound.replace("_", "").removesuffix("%"))


def _position(bound: str | None, total: int) -> int | None:
    if bound is None:
        return None
    position = round(_number(bound) * total / 100 if bound.endswith("%") else _number(bound))
    return max(total + position, 0) if position < 0 else position


HELD_OUT_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What to calibrate on and how to cut it. docs/calibration.md describes each keyword."""

    dataset: Any = field(default=None, repr=False)
    num_calibration_samples: int | None = None
    max_seq_length: int | None = None
    batch_size: int | None = None
    evaluation_tokens: int | None = None
    dataset_config_name: str | None = None
    dataset_path: str | os.PathLike[str] | None = None
    splits: str | Sequence[str] | Mapping[str, str] | None = None
    concatenate_data: bool = False
    text_column: str | None = None
    shuffle_calibration_samples: bool | None = None
    seed: int = 0
    tokenizer: Any = field(default=None, repr=False)
    processor: Any = field(default=None, repr=False)
    preprocessing_func: Callable[[Any], Any] | None = None
    remove_columns: str | Sequence[str] | None = None
    raw_kwargs: Mapping[str, Any] | None = field(default=None, repr=False)  # may hold an access token

    # These cannot change the result: sources are always streamed, and nothing is padded or cached.
    streaming: bool | None = None
    pad_to_max_length: bool | None = None
    data_collator: str | None = None
    overwrite_cache: bool | None = None
    preprocessing_num_workers: int | None = None
    dataloader_num_workers: int | None = None

    def __post_init__(self) -> None:
        counts = {"num_calibration_samples": 1, "max_seq_length": 2, "batch_size": 1, "evaluation_tokens": 2, "seed": 0}
        for name, least in counts.items():
            value = getattr(self, name)
            if value is None and name != "seed":
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
                raise DataError(f"{name}={value!r} must be a whole number, {least} or more.")
            object.__setattr__(self, name, int(value))
        for name, kinds, wanted in (
            ("concatenate_data", bool, "True or False"),
            ("shuffle_calibration_samples", bool | None, "True or False"),
            ("text_column", str | None, "a column's name"),
            ("dataset_config_name", str | None, "a configuration's name"),
            ("dataset_path", str | os.PathLike | None, "a path"),
            ("remove_columns", str | Sequence | None, "a column's name or a list of them"),
            ("raw_kwargs", Mapping | None, "a dict of keywords for datasets.load_dataset"),
        ):
            if not isinstance(getattr(self, name), kinds):
                raise DataError(f"{name}={getattr(self, name)!r} must be {wanted}.")
        if self.tokenizer is not None and self.processor is not None and self.tokenizer != self.processor:
            raise DataError("tokenizer and processor are two names for one thing. Give only one.")
        if self.preprocessing_func is not None and not callable(self.preprocessing_func):
            raise DataError("preprocessing_func must be a function of one row. Import it and pass the function itself.")
        if self.data_collator not in (None, "truncation", "padding"):
            raise DataError(
                "data_collator is not supported, because rows are batched by length and never padded. "
                "Leave it out, or pass a DataLoader with that collate_fn as the dataset."
            )
        is_for_training = isinstance(self.splits, Mapping) and "train" in self.splits
        for splits in self.splits.values() if is_for_training else [self.splits]:  # type: ignore[union-attr]
            parse_splits(splits)

    @property
    def given_tokenizer(self) -> Any:
        """Under either of its names. None leaves it to the model."""
        return self.processor if self.tokenizer is None else self.tokenizer
