"""Reads the user's own rows as questions: each a prompt, its right answers, and perhaps its choices."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice, takewhile
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from workbench.accuracy.cells import as_text, plain, unpacked
from workbench.accuracy.choices import Choices, read_choices
from workbench.accuracy.replies import without_reasoning
from workbench.accuracy.task import MAX_ROWS, Task, listed
from workbench.data import files, objects
from workbench.data.chat_template import message_texts
from workbench.data.documents import (
    MAX_ROW_LENGTH,
    PROMPT_COLUMNS,
    Chat,
    LongText,
    RowParser,
    column_key,
    is_chat,
    size_of,
    text_of,
    too_long,
)
from workbench.data.options import DataOptions
from workbench.data.splits import Split, UnknownSplit, parse_splits
from workbench.errors import DataError, some, suggest

_CHATS = ("messages", "conversations", "conversation", "chat")
PROMPTS = (*_CHATS, *PROMPT_COLUMNS, "questions", "prompts", "inputs", "text", "sentence")
"""Column names, in order of preference. So are those below."""
_PAIRS = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("text1", "text2"), ("question1", "question2"))
ANSWERS = (
    *("expected", "expected_answer", "expected_output", "correct_answer", "final_answer", "ground_truth", "gold"),
    *("answer", "answers", "answerkey", "answer_key", "target", "targets", "reference", "references", "ideal"),
    *("output", "completion", "response", "solution", "label"),
)
_CHOICES = ("choices", "options", "endings")
_CHOICE_PREFIXES = ("", "choice", "choice_", "option", "option_")
_CONTEXTS = ("context", "passage")
_OF_A_CHAT = (
    *("system", "system_prompt", "history", "tools", "functions"),
    *("enable_thinking", "reasoning_effort", "chat_template_kwargs"),
)
_MEDIA = re.compile(r"(images?|audios?|videos?)(_\w+)?")
_ROWS_TO_JUDGE_BY = 1000
"""So many are read whatever the limit, so that a small one does not change how the answers are understood."""


@dataclass(frozen=True)
class Question:
    number: int
    """The row's position, from 1."""
    where: str
    chat: Chat
    """The prompt. One that was a plain text is a single message of the user's."""
    parts: tuple[str, ...]
    """The text of each column that the prompt is made of."""
    expected: Any
    """The answer's cell, or None if the task has no answers."""
    answers: tuple[str, ...]
    choices: Choices | None
    row: Mapping[Any, Any]

    @property
    def is_plain(self) -> bool:
        return [message["role"] for message in self.chat.messages] == ["user"] and not self.chat.tools

    @property
    def text(self) -> str:
        return "\n\n".join(message_texts(self.chat))


def read_questions(task: Task, path: Path | None, needs_answers: bool) -> list[Question]:
    """Reads `path`, or else the task's object. It may return more rows than the task's limit."""
    label = Path(os.path.abspath(path)).name if path else task.name or objects.label_of(task.source)  # noqa: PTH100
    wanted = min(task.limit or MAX_ROWS + 1, MAX_ROWS + 1) + (task.num_fewshot or 0)
    rows = _first_rows(task, path, label, max(wanted, _ROWS_TO_JUDGE_BY))
    if len(rows) - (task.num_fewshot or 0) > MAX_ROWS:
        raise DataError(f"{label} has more than the {MAX_ROWS:,} rows that a task may have. Pass limit= (--task-rows).")
    is_table = path is not None and files.kind_of(path) in ("csv", "tsv")
    reader = _RowReader(task, needs_answers, is_table)
    read = (reader.question(row, number, f"{label}, row {number}") for number, row in enumerate(rows, 1))
    if questions := [question for question in read if question]:
        return questions
    raise DataError(f"{label} has no rows. A task needs prompts, each with its answer.")


def _first_rows(task: Task, path: Path | None, label: str, most: int) -> list[Any]:
    def read(split: Split) -> Iterable[Any]:
        if path is None:
            return objects.read_split(task.source, split)
        named = next(iter(listed(task.prompt_column)), task.answer_column)
        return _by_line(files.read_split([path], label, named, frozenset(), split), label)

    if task.splits is not None:
        return list(islice(chain.from_iterable(map(read, parse_splits(task.splits))), most))
    for name in ("test", "validation"):
        try:
            return list(islice(read(Split(name)), most))
        except UnknownSplit:
            continue
    return list(islice(read(Split()), most))


def _by_line(rows: Iterable[Any], label: str) -> Iterator[Any]:
    """Each line of a text file is a prompt."""
    for row in rows:
        yield from files.lines_of(row, label) if isinstance(row, LongText) else [row]


class _RowReader:
    def __init__(self, task: Task, needs_answers: bool, is_table: bool) -> None:
        self._task, self._needs_answers, self._is_table = task, needs_answers, is_table
        self._parser = RowParser(DataOptions())

    def question(self, row: Any, number: int, where: str) -> Question | None:
        """Returns None for a row that holds nothing."""
        row = _with_columns(row, where)
        cells = {column_key(name): plain(value) for name, value in row.items()}
        if all(cell is None for cell in cells.values()):
            return None
        prompt_columns = self._prompt_columns(row, cells, where)
        parts = [_prompt_in(cells[name]) for name in prompt_columns if cells[name] is not None]
        chat = self._chat(parts, cells, where)
        column = self._answer_column(row, cells, prompt_columns, where)
        expected = cells[column] if column else None
        if chat.messages[-1]["role"] == "assistant":
            *messages, reply = chat.messages
            chat = replace(chat, messages=messages)
            expected = plain(text_of(reply["content"])) if expected is None else expected
        elif column is None and self._needs_answers:
            raise _no_column(row, where, "answer", "answer_column")
        if not chat.messages:
            raise DataError(f"{where} has an answer but no prompt. Write one, or delete the row.")
        answers = self._answers(expected, column or "")
        if not answers and self._needs_answers:
            raise DataError(f"{where} has no answer. Write one, or delete the row.")
        texts = tuple(part for part in parts if isinstance(part, str))
        return Question(number, where, chat, texts, expected, answers, self._choices(row, cells, where), row)

    def _prompt_columns(self, row: Mapping[Any, Any], cells: Mapping[str, Any], where: str) -> list[str]:
        if given := listed(self._task.prompt_column):
            return [_named(name, row, cells, where) for name in given]
        if media := [name for name in cells if _MEDIA.fullmatch(name) and cells[name] is not None]:
            raise DataError(
                f"{where} has {media[0]!r}, but a task's prompts are text alone. To leave that out, name the text "
                "with prompt_column=."
            )
        if pair := next((pair for pair in _PAIRS if all(name in cells for name in pair)), None):
            return list(pair)
        taken = column_key(self._task.answer_column)
        if (main := _first([name for name in PROMPTS if name != taken], cells)) is None:
            raise _no_column(row, where, "prompt", "prompt_column")
        if main in _CHATS or is_chat(_prompt_in(cells[main])):
            return [main]
        if cells[main] is None:
            raise DataError(f"{where} has no prompt. Write one, or delete the row.")
        return [name for name in dict.fromkeys((*_CONTEXTS, main, "input")) if name in cells and name != taken]

    def _chat(self, parts: list[Any], cells: Mapping[str, Any], where: str) -> Chat:
        if not all(isinstance(part, str) for part in parts) and not (len(parts) == 1 and is_chat(parts[0])):
            raise DataError(f"{where}: a prompt must be a text, or a list of messages with 'role' and 'content'.")
        prompt = parts[0] if len(parts) == 1 else "\n\n".join(parts)
        columns = {name: cells[name] for name in _OF_A_CHAT if name in cells}
        (chat,) = self._parser.from_columns({"prompt": prompt, "answer": None, **columns}, where)
        if not parts or not isinstance(chat, Chat):
            raise DataError(f"{where} has no prompt. Write one, or delete the row.")
        if size_of(chat) > MAX_ROW_LENGTH:
            raise too_long(where)
        return chat

    def _answer_column(
        self, row: Mapping[Any, Any], cells: Mapping[str, Any], prompt_columns: list[str], where: str
    ) -> str | None:
        if self._task.answer_column:
            return _named(self._task.answer_column, row, cells, where)
        return next((name for name in ANSWERS if name in cells and name not in prompt_columns), None)

    def _answers(self, cell: Any, column: str) -> tuple[str, ...]:
        """A text that spells a list is one answer, unless a table had to store it so, or its column is a plural."""
        spelled = unpacked(cell)
        are_texts = isinstance(spelled, list) and all(isinstance(each, str) for each in spelled)
        if column in ("answers", "targets", "references") or (self._is_table and are_texts):
            cell = spelled
        if isinstance(cell, dict) and isinstance(cell.get("text"), list):  # As in SQuAD.
            cell = cell["text"]
        if is_chat(cell):
            cell = cell[-1].get("content")
        values = cell if isinstance(cell, list) else [cell]
        return tuple(filter(None, (without_reasoning(as_text(each)).strip() for each in values if each is not None)))

    def _choices(self, row: Mapping[Any, Any], cells: Mapping[str, Any], where: str) -> Choices | None:
        if self._task.scoring not in (None, "choice"):
            return None
        given = [_named(name, row, cells, where) for name in listed(self._task.choices_column)]
        if names := given or [name for name in _CHOICES if name in cells][:1] or _choice_columns(cells):
            return read_choices(cells[names[0]] if len(names) == 1 else [cells[name] for name in names], where)
        return None


def _with_columns(row: Any, where: str) -> Mapping[Any, Any]:
    if isinstance(row, Mapping):
        return row
    if is_chat(row):
        return {"messages": row}
    if isinstance(row, list | tuple) and len(row) == 2:
        return {"prompt": row[0], "answer": row[1]}
    if row is None or isinstance(row, str):
        return {"prompt": row}
    raise DataError(f"{where} is of type {type(row).__name__}. A task's row is a dict with a 'prompt' and an 'answer'.")


def _prompt_in(cell: Any) -> Any:
    """A table's padding is dropped. Line ends and indentation stay, since a prompt's form may depend on them."""
    if cell is None or isinstance(cell, list | dict):
        return cell
    if not isinstance(cell, str):
        return as_text(cell)
    if is_chat(chat := unpacked(cell)):
        return chat
    return cell.rstrip(" \t") if "\n" in cell else cell.strip()


def _choice_columns(cells: Mapping[str, Any]) -> list[str]:
    """Returns a run of columns such as A, B, C or option_1, option_2, or no names."""
    for prefix in _CHOICE_PREFIXES:
        runs: list[Iterable[object]] = [ascii_lowercase, count(0), count(1)] if prefix else [ascii_lowercase]
        for marks in runs:
            if len(names := list(takewhile(cells.__contains__, (f"{prefix}{mark}" for mark in marks)))) > 1:
                return names
    return []


def _first(names: Sequence[str], cells: Mapping[str, Any]) -> str | None:
    return next((name for name in names if name in cells), None)


def _named(name: str, row: Mapping[Any, Any], cells: Mapping[str, Any], where: str) -> str:
    if column_key(name) in cells:
        return column_key(name)
    names = list(map(str, row))
    raise DataError(
        f"{where} has no column {name!r}.{suggest(name, names)} Its columns are {some(map(repr, names), 20)}."
    )


def _no_column(row: Mapping[Any, Any], where: str, usual: str, keyword: str) -> DataError:
    return DataError(
        f"{where} has no column for the {usual}. Its columns are {some((repr(str(name)) for name in row), 20)}. "
        f"Call that column {usual!r}, or name it with wb.Task(..., {keyword}=...)."
    )
