"""The `splits` keyword, such as "train[:10%]", applied to any source without reading all of it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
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
