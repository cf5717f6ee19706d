"""What every source and every shape of row is reduced to before it meets a tokenizer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import DataError

Ids = NDArray[np.int64]

MAX_ROW_LENGTH = 10_000_000  # characters or tokens


@dataclass(frozen=True)
class LongText:
    """A text file: one text of any length, read in pieces on demand."""

    read: Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Chat:
    """`pair` marks one made from columns such as question and answer, which read well without a template."""

    messages: list[dict[str, Any]]
    where: str
    pair: bool = False
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """For the template."""


@dataclass(frozen=True)
class Tokens:
    """`masked` says that an attention mask has already removed the padding."""

    ids: Ids
    masked: bool


Document = str | LongText | Chat | Tokens


def column_key(name: object) -> str:
    """Column names are compared without regard to case or spacing."""
    return "_".join(str(name).lower().split())


def size_of(document: Document) -> int:
    """Roughly the memory it holds, in characters or tokens."""
    if isinstance(document, Chat):
        return sum(
            len(str(message["content"])) + len(str(message.get("tool_calls", ""))) for message in document.messages
        )
    if isinstance(document, Tokens):
        return len(document.ids)
    return len(document) if isinstance(document, str) else 0


def too_long(where: str) -> DataError:
    return DataError(
        f"{where} is longer than the limit for one row, {MAX_ROW_LENGTH:,} characters or tokens. "
        "Put each sample in a row of its own, as in a .jsonl file, or use a .txt file, which may be any length."
    )
