"""Parses `splits`, such as "train[:10%]", and applies it to any source in the way that `datasets` does."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from workbench.errors import DataError, some, suggest

_BOUND = r"(-?\d[\d_]{0,18}(?:\.\d{1,6})?%|-?\d[\d_]{0,18})?"
_SPLIT = re.compile(rf"(\w[\w.-]*)(?:\[{_BOUND}:{_BOUND}\])?")


@dataclass(frozen=True)
class Split:
    """A split's name (None for the default one) and a slice of it, whose bounds are rows or percentages."""

    name: str | None = None
    start: str | None = None
    stop: str | None = None

    @property
    def bounds(self) -> list[str]:
        return [bound for bound in (self.start, self.stop) if bound]

    def __str__(self) -> str:
        return (self.name or "") + (f"[{self.start or ''}:{self.stop or ''}]" if self.bounds else "")


class UnknownSplit(DataError):
    def __init__(self, message: str, available: list[str]) -> None:
        super().__init__(message)
        self.available = available


def parse_splits(splits: Any) -> list[Split]:
    """Parses None, a string with "+" between splits, a list of them, or a dict with the key "calibration"."""
    if splits is None:
        return [Split()]
    if isinstance(splits, Mapping):
        if "calibration" not in splits:
            raise DataError(f"splits={splits!r} has no 'calibration' key. Write splits='train[:10%]', for example.")
        splits = splits["calibration"]
    parts = splits if isinstance(splits, list | tuple) else str(splits).split("+")
    matches = [_SPLIT.fullmatch(re.sub(r"\s", "", part)) if isinstance(part, str) else None for part in parts]
    if not matches or not all(matches):
        raise DataError(f"splits={splits!r} is not understood. Write 'train', 'train[:512]' or 'train[10%:20%]'.")
    parsed = [Split(*match.groups()) for match in matches if match]
    if any(bound.endswith("%") and abs(_number(bound)) > 100 for split in parsed for bound in split.bounds):
        raise DataError(f"splits={splits!r} goes beyond 100%.")
    return parsed


def choose_split(name: str | None, available: Iterable[str], source: str) -> str:
    """Returns the split that is asked for, or else the training one, or else the only one."""
    names = [str(each) for each in available]
    # UltraChat and its relatives call their splits train_sft and test_sft.
    for candidate in (name, f"{name}_sft") if name else ("calibration", "train", "train_sft"):
        if candidate in names:
            return candidate
    if name is None and len(names) == 1:
        return names[0]
    raise UnknownSplit(
        f"{source} has no split {name or 'train'!r}.{suggest(name or 'train', names)} "
        f"It has {some(names, 10)}: choose one with splits=...",
        names,
    )


def slice_rows(rows: Iterable[Any], split: Split, total: int | None = None) -> Iterable[Any]:
    """Returns the rows in the split's slice. `total` is the number of rows, if a stream knows it."""
    if total is None and isinstance(rows, Sized):
        total = len(rows)
    if total is None and any(bound.startswith("-") or bound.endswith("%") for bound in split.bounds):
        if isinstance(rows, Iterator):
            raise DataError(f"splits='{split}' needs the number of rows, which an iterator cannot tell. Give a list.")
        if split.stop and not split.stop.startswith("-") and not _number(split.start or "0"):
            return _leading_share(rows, _number(split.stop)) if split.stop[-1] == "%" else islice(rows, int(split.stop))
        total = sum(1 for _ in rows)
    start, stop = _position(split.start, total or 0), _position(split.stop, total or 0)
    if can_select(rows):
        positions = range(total or 0)[start:stop]
        return cast(Any, rows).select(positions) if positions else ()
    return islice(rows, start, stop)


def can_select(rows: Iterable[Any]) -> bool:
    """Tells whether the rows are a `datasets.Dataset`, which can skip rows without decoding them."""
    return isinstance(rows, Sized) and hasattr(rows, "select") and hasattr(rows, "features")


def _leading_share(rows: Iterable[Any], percent: float) -> Iterator[Any]:
    """Yields the first `percent` of a stream. A second reader runs just far enough ahead to prove each row inside."""
    ahead, counted = iter(rows), 0
    for index, row in enumerate(rows):
        while round(counted * percent / 100) <= index:
            if not list(islice(ahead, 1)):
                return
            counted += 1
        yield row


def _number(bound: str) -> float:
    return float(bound.replace("_", "").removesuffix("%"))


def _position(bound: str | None, total: int) -> int | None:
    if bound is None:
        return None
    position = round(_number(bound) * total / 100 if bound.endswith("%") else _number(bound))
    return max(total + position, 0) if position < 0 else position
