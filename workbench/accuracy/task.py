"""A task as the user names it. Nothing is read here, and no torch is loaded."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from typing import Any, Literal, get_args

from workbench.errors import DataError, suggest

AnswerForm = Literal["text", "letter", "index", "number"]

MAX_ROWS = 100_000
"""The most rows of the user's own that a task may have."""


@dataclass(frozen=True, eq=False)
class Task:
    """Prompts with their right answers, or a task of lm-eval's. Every setting may be left out.

    Args:
        source: a file or a folder of rows, a list of dicts, a DataFrame or a Dataset; or the name of an lm-eval task
            or group, or the path of its YAML file.
        name: what results call it. Left out, the file's name.
        scoring: "exact", "contains", "numeric", "choice", or a function of (answer, expected) or of (answer, row)
            that gives a bool or a number. Left out, it follows from the rows. For lm-eval, one of the task's metrics.
        prompt_column: the column of the prompts, or several whose texts are joined.
        answer_column: the column of the right answers. A cell may list several.
        choices_column: the column that lists the choices, or a column for each choice.
        answer_is: how an answer names its choice: by its "text", its "letter", its "index" from 0, or its "number"
            from 1. It is needed only if the rows leave that open.
        splits: the split to read, such as "test[:500]". Left out, the test split, or else the validation split.
        chat: whether prompts go through the chat template. Left out, they do if there is one, but not for lm-eval.
        max_new_tokens: the most tokens in an answer.
        stop: one text or several, at which an answer ends.
        limit: how many rows to score, from the first.
        num_fewshot: how many solved examples go before each prompt. They are the first rows, which are not scored.
        batch_size: the most rows in a batch.
        include_path: a folder of lm-eval tasks of your own.
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    name: str | None = None
    scoring: str | Callable[[str, Any], object] | None = None
    prompt_column: str | Sequence[str] | None = None
    answer_column: str | None = None
    choices_column: str | Sequence[str] | None = None
    answer_is: AnswerForm | None = None
    splits: str | None = None
    chat: bool | None = None
    max_new_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    batch_size: int | None = None
    include_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name, least in {"max_new_tokens": 1, "limit": 1, "num_fewshot": 0, "batch_size": 1}.items():
            value = getattr(self, name)
            is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
            self._require(name, is_count, f"a whole number, {least} or more")
            object.__setattr__(self, name, None if value is None else int(value))
        for name in ("name", "answer_column", "splits"):
            self._require(name, isinstance(value := getattr(self, name), str) and bool(value.strip()), "a word")
        for name in ("prompt_column", "choices_column", "stop"):
            texts = [value] if isinstance(value := getattr(self, name), str) else value
            are_texts = isinstance(texts, list | tuple) and all(isinstance(text, str) and text for text in texts)
            self._require(name, are_texts and (bool(texts) or name == "stop"), "a text or a list of texts")
        self._require("scoring", isinstance(self.scoring, str) or callable(self.scoring), "a name or a function")
        self._require("answer_is", self.answer_is in get_args(AnswerForm), "'text', 'letter', 'index' or 'number'")
        self._require("chat", isinstance(self.chat, bool), "True or False")
        self._require("include_path", isinstance(self.include_path, str | os.PathLike), "a folder")

    @classmethod
    def from_keywords(cls, keywords: Any) -> "Task":
        for name in keywords.keys() - KEYWORDS:
            raise DataError(f"A task has no setting {name!r}.{suggest(str(name), KEYWORDS) or ' Leave it out.'}")
        return cls(**keywords)

    def settings(self) -> dict[str, Any]:
        """Returns the keywords that were given, without `source`."""
        return {name: value for name in KEYWORDS[1:] if (value := getattr(self, name)) is not None}

    def refuse(self, names: Sequence[str], what: str) -> None:
        """Raises if any of these settings was given, since it has no meaning for `what`."""
        for name in self.settings().keys() & names:
            raise DataError(f"{name} does not apply to {what}. Leave it out.")

    def __repr__(self) -> str:
        is_named = isinstance(self.source, str | os.PathLike)
        source = repr(os.fspath(self.source)) if is_named else f"<{type(self.source).__name__}>"
        return f"Task({', '.join([source, *(f'{name}={value!r}' for name, value in self.settings().items())])})"

    def _require(self, name: str, holds: bool, what: str) -> None:
        if (value := getattr(self, name)) is not None and not holds:
            raise DataError(f"A task's {name}={value!r} must be {what}.")


KEYWORDS = tuple(each.name for each in fields(Task))


def listed(texts: str | Sequence[str] | None) -> list[str]:
    """Returns a setting that takes one text or several as a list."""
    return [texts] if isinstance(texts, str) else list(texts or ())
