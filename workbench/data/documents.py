"""Recognises what a row holds (text, a chat, a prompt with its answer, or token ids) and makes a document of it."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.data.media import Attachment
from workbench.data.options import DataOptions
from workbench.errors import DataError, some, suggest

Ids = NDArray[np.int64]

MAX_ROW_LENGTH = 10_000_000  # characters or tokens

USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CONTENT_KEYS = ("content", "value", "text")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "chatgpt"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}

# Column names, in order of preference. Ids and text come first because people add them to rows of the other shapes.
_DOCUMENT_COLUMNS = ("input_ids", "text", "messages", "conversations", "conversation", "chat")
PROMPT_COLUMNS = ("instruction", "question", "prompt", "problem", "query", "input", "article")
ANSWER_COLUMNS = ("output", "answer", "completion", "response", "solution", "highlights")
_OTHER_TEXT_COLUMNS = ("content", "document", "body", "sentence")
KNOWN_COLUMNS = frozenset(_DOCUMENT_COLUMNS + PROMPT_COLUMNS + ANSWER_COLUMNS + _OTHER_TEXT_COLUMNS)
_METADATA_COLUMN = re.compile(r"|(.*_)?(id|idx|index|label|url|date|source|kind|category|lang|language)|unnamed.*")
_MEDIA_COLUMN = re.compile(r"pixel_values.*|images?|videos?|audios?|input_features|input_values|inputs_embeds")
_NUMBER = re.compile(r"[-+\d.,\s]+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class LongText:
    """A text file: one text of any length, read in pieces on demand."""

    read: Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Chat:
    """Messages and tools in the layout that chat templates expect. `where` names the row for errors."""

    messages: list[dict[str, Any]]
    where: str
    is_pair: bool = False
    """Whether it was made from columns such as question and answer, which read well without a template."""
    tools: list[Any] | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)
    language: str | None = None
    """That of its sound."""

    @property
    def attachments(self) -> list[Attachment]:
        lists = (each["content"] for each in self.messages if isinstance(each["content"], list))
        return [part["attachment"] for parts in lists for part in parts if "attachment" in part]


@dataclass(frozen=True)
class Pair:
    """Two texts that go into a model together, such as a query and a passage."""

    first: str
    second: str


@dataclass(frozen=True)
class Tokens:
    """A row that is tokenized already. `is_masked` says that an attention mask has removed its padding."""

    ids: Ids
    is_masked: bool
    extras: Mapping[str, Any] | None = None
    """The other tensors that a processor made with them, by the model's keywords."""
    has_media: bool = False


Document = str | LongText | Chat | Pair | Tokens
"""An empty string stands for a row that holds nothing."""


class RowParser:
    """Makes documents of the rows of one source."""

    def __init__(self, options: DataOptions) -> None:
        self._options = options
        removed = options.remove_columns or ()
        self._removed = set(map(column_key, [removed] if isinstance(removed, str) else removed))
        # The first row with a set of columns settles which holds the text. A later row's may look like a number.
        self._text_columns: dict[frozenset[str], str] = {}

    def parse(self, row: Any, where: str) -> list[Document]:
        """Returns the row's document, or several if the row is a batch of token ids."""
        if self._options.preprocessing_func is not None:
            row = _preprocess(row, self._options.preprocessing_func, where)
        if isinstance(row, LongText):
            return [row]
        if isinstance(row, Mapping) and self._removed:
            row = {name: value for name, value in row.items() if column_key(name) not in self._removed}
        if callable(collate := self._options.data_collator):
            row = _collated(row, collate, where)
        documents = self.from_columns(row, where) if isinstance(row, Mapping) else self.from_value(row, where)
        if any(size_of(document) > MAX_ROW_LENGTH for document in documents):
            raise too_long(where)
        return documents

    def from_value(self, value: Any, where: str) -> list[Document]:
        return _from_value(value, where)

    def from_columns(self, row: Mapping[Any, Any], where: str) -> list[Document]:
        columns = {column_key(name): value for name, value in row.items()}
        filled = filled_columns(columns)
        names = [str(name) for name in row]
        if not filled:
            return [""]
        if (text_column := self._options.text_column) is not None:
            if column_key(text_column) not in columns:
                raise DataError(
                    f"{where} has no column {text_column!r}.{suggest(text_column, names)} "
                    f"Its columns are {some(map(repr, names), 20)}."
                )
            return _from_column(column_key(text_column), columns, where)
        _refuse_media(filled, where)
        if name := _first(_DOCUMENT_COLUMNS, filled):
            return _from_column(name, columns, where)
        if _first(PROMPT_COLUMNS, columns) and _first(ANSWER_COLUMNS, columns):
            return [_chat_from_pair(filled, where)]
        if "role" in columns and "content" in columns:
            raise DataError(f"{where} is a single message. Each row must be a whole chat: a list of such messages.")
        if name := _first(_DOCUMENT_COLUMNS + _OTHER_TEXT_COLUMNS, columns):
            return _from_column(name, columns, where)
        layout = frozenset(columns)
        if layout not in self._text_columns:
            self._text_columns[layout] = _only_text_column(columns, names, where)
        return _from_column(self._text_columns[layout], columns, where)


def column_key(name: object) -> str:
    """Returns the form in which column names are compared, without regard to case or spacing."""
    return "_".join(str(name).lower().split())


def size_of(document: Document) -> int:
    """Returns roughly the memory that a document holds, in characters or tokens."""
    if isinstance(document, Chat):
        return sum(len(str(each["content"])) + len(str(each.get("tool_calls", ""))) for each in document.messages)
    if isinstance(document, Tokens):
        return len(document.ids)
    if isinstance(document, Pair):
        return len(document.first) + len(document.second)
    return len(document) if isinstance(document, str) else 0


def too_long(where: str) -> DataError:
    return DataError(
        f"{where} is longer than the limit for one row, {MAX_ROW_LENGTH:,} characters or tokens. "
        "Put each sample in a row of its own, as in a .jsonl file, or use a .txt file, which may be any length."
    )


# Columns


def _preprocess(row: Any, function: Callable[[Any], Any], where: str) -> Any:
    """As in `datasets.map`, the function gets a dict, and the columns that it returns are added to the row."""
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


def _collated(row: Any, collate: Callable[[Any], Any], where: str) -> Any:
    """Each row is a batch of its own, so nothing is padded."""
    try:
        return collate([row])
    except Exception as error:
        raise DataError(f"{where}: data_collator raised {error!r}.") from error


def _refuse_media(filled: Mapping[str, Any], where: str) -> None:
    """Beside plain text, a string in a column such as 'image' is a caption or an address, and no part of the input."""
    has_chat = any(is_chat(value) for value in filled.values())
    named = filter(_MEDIA_COLUMN.fullmatch, filled)
    if media := [name for name in named if has_chat or not isinstance(filled[name], str)]:
        raise DataError(
            f"{where} has {some(map(repr, media))}, but this model takes only text. "
            f"To calibrate on the text without them, pass remove_columns={media!r} or name the text's column."
        )


def _only_text_column(columns: Mapping[str, Any], names: list[str], where: str) -> str:
    candidates = [name for name in columns if _could_be_text(columns[name]) and not _METADATA_COLUMN.fullmatch(name)]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise DataError(
            f"{where}: no column seems to hold text. The columns are {some(map(repr, names), 20)}. "
            "Name one with text_column=..., or build the text with preprocessing_func."
        )
    example = next(name for name in names if column_key(name) in candidates)
    raise DataError(
        f"{where}: cannot tell which column holds the text. The columns are {some(map(repr, names), 20)}. "
        f"Choose one with text_column={example!r}, or combine several with preprocessing_func."
    )


def _from_column(name: str, columns: Mapping[str, Any], where: str) -> list[Document]:
    value = columns[name]
    if name in _DOCUMENT_COLUMNS and name != "text" and isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_list(value, name, where)
    if _is_blank(value):
        return [""]
    if name == "input_ids":
        return _tokens(value, columns.get("attention_mask"), where)
    if is_chat(value):
        return [_chat_from_messages(value, columns, where)]
    return _from_value(str(value) if isinstance(value, int | float) else value, where)


def _from_value(value: Any, where: str) -> list[Document]:
    if _is_blank(value):
        return [""]
    if isinstance(value, str):
        return [value]
    if is_chat(value):
        return [_chat(value, {}, where)]
    if isinstance(value, list | tuple) and all(getattr(part, "ndim", 0) == 1 for part in value):
        return _tokens(value[0], mask_among(value), where)
    if _is_sequence(value) and not isinstance(value[0], str | Mapping):
        return _tokens(value, None, where)
    kind = f"list of {type(value[0]).__name__}" if _is_sequence(value) else type(value).__name__
    raise DataError(
        f"{where} holds a value of type {kind}. A row is a string, a list of messages with 'role' and 'content', "
        "a list of token ids, or a dict with one of these in a column."
    )


# Token ids


def mask_among(tensors: Any) -> Any:
    """Returns the attention mask in a TensorDataset's (ids, ...) tuple, or None. Labels are not all 0 and 1."""
    masks = (each for each in tensors[1:] if each.shape == tensors[0].shape and ((each == 0) | (each == 1)).all())
    return next(masks, None)


def _tokens(value: Any, mask: Any, where: str) -> list[Document]:
    if isinstance(mask, str):
        mask = _parse_list(mask, "attention_mask", where)
    if _is_sequence(value) and _is_sequence(value[0]):
        masks = [None] * len(value) if mask is None else mask
        return [row for ids, each in zip(value, masks, strict=False) for row in _tokens(ids, each, where)]
    ids = _array(value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(f"{where}: token ids must be a list of whole numbers, not {reprlib.repr(ids.tolist())}.")
    if mask is not None:
        keep = _array(mask)
        if keep.shape != ids.shape:
            raise DataError(f"{where} has {ids.size} token ids but an attention_mask of {keep.size}.")
        if keep.dtype.kind not in "biuf" or not (keep >= 0).all():
            raise DataError(f"{where}: attention_mask must be a list of 1s and 0s, not {reprlib.repr(keep.tolist())}.")
        ids = ids[keep != 0]
    return [Tokens(ids.astype(np.int64), is_masked=mask is not None) if ids.size else ""]


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.tolist() if hasattr(value, "device") else value)


# Chats


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(map(column_key, value))


def text_of(content: Any) -> str:
    """Returns the text of a message's content, which is a string or a list of parts."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _chat_from_pair(filled: Mapping[str, Any], where: str) -> Document:
    """Makes a chat of a prompt column, with any context for it, and an answer column."""
    messages = [*_system(filled), *_history(filled.get("history"), where)]
    names = dict.fromkeys((_first(PROMPT_COLUMNS, filled), "input", "context"))
    parts = [filled[name] for name in names if name and name in filled]
    if parts and is_chat(parts[0]):
        messages += list(parts[0])
    elif parts:
        chats = (_chat([{"role": "user", "content": part}], {}, where) for part in parts)
        texts = (text_of(chat.messages[0]["content"]) for chat in chats if isinstance(chat, Chat))
        messages.append({"role": "user", "content": "\n\n".join(texts)})
    return _chat([*messages, *_answer(filled)], filled, where, is_pair=True)


def _chat_from_messages(messages: Any, columns: Mapping[str, Any], where: str) -> Document:
    """Makes a chat of a column of messages. One that ends with a question may have its answer in another column."""
    chat = _chat([*_system(columns), *messages], columns, where)
    if (
        isinstance(chat, Chat)
        and chat.messages[-1]["role"] != "assistant"
        and (answer := _answer(filled_columns(columns)))
    ):
        return _chat([*_system(columns), *messages, *answer], columns, where)
    return chat


def _system(columns: Mapping[str, Any]) -> list[Any]:
    texts = [columns[name] for name in ("system", "system_prompt") if not _is_blank(columns.get(name))]
    return [{"role": "system", "content": texts[0]}] if texts else []


def _history(turns: Any, where: str) -> list[Any]:
    """Returns the earlier turns, which come as messages or as pairs of a question and its answer."""
    if turns is None:
        return []
    if isinstance(turns, str) and turns.startswith("["):
        turns = _parse_list(turns, "history", where)
    if is_chat(turns):
        return list(turns)
    if not _is_sequence(turns) or not all(_is_sequence(turn) and len(turn) == 2 for turn in turns):
        raise DataError(f"{where}: 'history' must hold messages or pairs of texts. Drop it with remove_columns.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]


def _answer(filled: Mapping[str, Any]) -> list[Any]:
    name = _first(ANSWER_COLUMNS, filled)
    if name is None:
        return []
    if is_chat(filled[name]):
        return list(filled[name])
    reasoning = {key: filled[key] for key in REASONING_KEYS if isinstance(filled.get(key), str)}
    return [{"role": "assistant", "content": filled[name], **reasoning}]


def _chat(given: Iterable[Any], columns: Mapping[str, Any], where: str, is_pair: bool = False) -> Document:
    """Makes a chat of messages, and of the tools and template arguments among the row's `columns`."""
    messages = [message for each in given if (message := _message(each, where))]
    says_something = (text_of(x["content"]).strip() or x.keys() & {"tool_calls", *REASONING_KEYS} for x in messages)
    if not any(says_something) and not Chat(messages, where).attachments:
        return ""
    tools = [_wrapped(tool) for name in ("tools", "functions") for tool in _objects(columns.get(name), name, where)]
    return Chat(messages, where, is_pair, tools or None, _template_arguments(columns, where))


def _message(message: Any, where: str) -> dict[str, Any] | None:
    """Returns a message under the keys that chat templates read, or None if its content is null."""
    if not is_message(message):
        raise DataError(f"{where}: each message needs 'role' and 'content', or 'from' and 'value'.")
    fields = {column_key(name): value for name, value in _plain(message).items()}
    role = column_key(_pop_any(fields, ("role", "from"), "user"))
    content = _pop_any(fields, _CONTENT_KEYS)
    calls = _pop_any(fields, ("tool_calls", "function_call"))
    if role in ("function_call", "tool_call"):  # ShareGPT gives a call a turn of its own.
        role, content, calls = "assistant", None, content
    role = _ROLES.get(role, role)

    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        if thoughts:
            content = [part for part in content if part not in thoughts]
            texts = (part.get(part["type"], part.get("text", "")) for part in thoughts)
            fields["thinking"] = "".join(text_of(_content(text, role, where)) for text in texts)
    fields = {name: value for name, value in fields.items() if value != "" or name not in REASONING_KEYS}
    if calls := [_tool_call(call, where) for call in _objects(calls, "tool_calls", where)]:
        fields["tool_calls"] = calls

    if content is None and not fields.keys() & {"tool_calls", *REASONING_KEYS}:
        if {*_CONTENT_KEYS, "tool_calls"}.isdisjoint(map(column_key, message)):
            raise DataError(f"{where}: a message has no 'content' or 'value', only {some(map(repr, message))}.")
        return None
    return {"role": role, "content": _content("" if content is None else content, role, where), **fields}


def _pop_any(fields: dict[str, Any], names: tuple[str, ...], default: Any = None) -> Any:
    """Removes every spelling of one field, and returns the value of the first."""
    values = [fields.pop(name) for name in names if name in fields]
    return values[0] if values else default


def _content(value: Any, role: str, where: str) -> Any:
    """Returns a message's content as a string or a list of parts. A tool's structured result becomes JSON."""
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and any(isinstance(part, dict) and part.keys().isdisjoint({"text", "type"}) for part in parts):
        return json.dumps(value, ensure_ascii=False, default=str)
    if any(isinstance(part, dict) and isinstance(part.get("attachment"), Attachment) for part in parts):
        return [
            part
            if isinstance(part, dict) and isinstance(part.get("attachment"), Attachment)
            else {"type": "text", "text": text_of(_content(part, role, where))}
            for part in parts
        ]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if any(text is None or isinstance(text, dict | list | bytes) for text in texts):
        raise DataError(f"{where} holds something other than text, such as an image, which this model does not take.")
    if any(isinstance(part, dict) for part in parts):
        return [{"type": "text", "text": str(text)} for text in texts]
    return "".join(map(str, texts))


def _tool_call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """Parses a call's arguments. Those that are no JSON object, as a model may well write them, stay text."""
    call = _wrapped(call)
    function = call.get("function")
    if not isinstance(function, dict) or "name" not in function:
        raise DataError(f"{where}: a tool call needs a 'name' and 'arguments', by themselves or under 'function'.")
    arguments = function.get("arguments") or {}
    if isinstance(parsed := _parse_cell(arguments), dict):
        arguments = parsed
    return call | {"function": function | {"arguments": arguments}}


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool or a call with its function under 'function', as templates expect."""
    if "function" in tool or "name" not in tool:
        return tool
    outer = {"type": "function", "id": tool["id"]} if "id" in tool else {"type": "function"}
    return outer | {"function": {key: value for key, value in tool.items() if key not in outer}}


def _template_arguments(columns: Mapping[str, Any], where: str) -> dict[str, Any]:
    arguments = _plain({name: columns.get(name) for name in ("enable_thinking", "reasoning_effort")})
    documents = _plain(columns.get("documents"))
    if isinstance(documents, list) and documents and all(isinstance(each, dict) for each in documents):
        arguments["documents"] = documents
    for more in _objects(columns.get("chat_template_kwargs"), "chat_template_kwargs", where):
        arguments |= more
    if "chat_template" in arguments:
        raise DataError(f"{where} brings a chat template of its own. Remove it, and set it on tokenizer= instead.")
    return arguments


# Cells


def _objects(value: Any, name: str, where: str) -> list[dict[str, Any]]:
    """Returns the objects in a cell that holds one or a list of them. The whole cell or each item may be JSON text."""
    value = _plain(value)
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    value = _parse_cell(value)
    objects = [_parse_cell(each) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in objects):
        raise DataError(f"{where}: {name!r} must hold JSON objects. Mend it, or drop it with remove_columns.")
    return objects


def _parse_list(text: str, name: str, where: str) -> Any:
    if (value := _parse_cell(text)) is not None:
        return value
    raise DataError(
        f"{where}: column {name!r} is not a readable list: {text[:60]!r}. Save the data as .jsonl or .parquet."
    )


def _parse_cell(value: Any) -> Any:
    """Parses a string as JSON or as the Python literal that pandas writes in a CSV file. It is None if neither."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    return None


def _plain(value: Any) -> Any:
    """Turns arrays into lists, and drops the nulls with which Arrow fills in the keys that only other rows have."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: plain for key, each in value.items() if (plain := _plain(each)) is not None}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _first(names: tuple[str, ...], columns: Mapping[str, Any]) -> str | None:
    return next((name for name in names if name in columns), None)


def filled_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in columns.items() if not _is_blank(value)}


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def is_chat(value: Any) -> bool:
    return _is_sequence(value) and len(value) > 0 and is_message(value[0])


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value)) or (_is_sequence(value) and not len(value))


def _could_be_text(value: Any) -> bool:
    return _is_blank(value) or is_chat(value) or (isinstance(value, str) and not _NUMBER.fullmatch(value))
