"""Recognising what a row holds (text, a chat, a prompt with its answer, or token ids) and making a document of it."""

import ast
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import DataError, some, suggest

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


USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CONTENT_KEYS = ("content", "value", "text")
_TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "chatgpt"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(map(column_key, value))


def chat_of(messages: Iterable[Any], columns: Mapping[str, Any], where: str, pair: bool = False) -> Document:
    """`columns` are the row's, with any tools and arguments for the template. Empty if nothing is said."""
    chat = [found for message in messages if (found := _message(message, where))]
    if not any(text_of(each["content"]).strip() or each.keys() & {"tool_calls", *REASONING_KEYS} for each in chat):
        return ""
    offered = [tool for name in ("tools", "functions") for tool in _listed(columns.get(name), name, where)]
    return Chat(chat, where, pair, list(map(_wrapped, offered)) or None, _template_arguments(columns, where))


def text_of(content: Any) -> str:
    """Of a message's content, which is a string or a list of text parts."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _message(message: Any, where: str) -> dict[str, Any] | None:
    if not is_message(message):
        raise DataError(f"{where}: each message needs 'role' and 'content', or 'from' and 'value'.")
    fields = {column_key(name): value for name, value in _plain(message).items()}
    role = column_key(_popped(fields, ("role", "from"), "user"))
    content, calls = _popped(fields, _CONTENT_KEYS), _popped(fields, ("tool_calls", "function_call"))
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", None, content
    role = _ROLES.get(role, role)
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        content = [part for part in content if part not in thoughts]
        said = (part.get(part["type"], part.get("text", "")) for part in thoughts)
        fields |= {"thinking": "".join(text_of(_content(each, role, where)) for each in said)} if thoughts else {}
    fields = {name: value for name, value in fields.items() if value != "" or name not in REASONING_KEYS}
    if calls := [_call(call, where) for call in _listed(calls, "tool_calls", where)]:
        fields["tool_calls"] = calls
    if content is None and not fields.keys() & {"tool_calls", *REASONING_KEYS}:
        if {*_CONTENT_KEYS, "tool_calls"}.isdisjoint(map(column_key, message)):
            raise DataError(f"{where}: a message has no 'content' or 'value', only {some(map(repr, message))}.")
        return None
    return {"role": role, "content": _content("" if content is None else content, role, where), **fields}


def _popped(fields: dict[str, Any], names: tuple[str, ...], default: Any = None) -> Any:
    """The first of several spellings of one field. All of them are removed."""
    return next(iter([fields.pop(name) for name in names if name in fields]), default)


def _content(value: Any, role: str, where: str) -> Any:
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and any(isinstance(part, dict) and part.keys().isdisjoint({"text", "type"}) for part in parts):
        return json.dumps(value, ensure_ascii=False, default=str)
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if any(text is None or isinstance(text, dict | list | bytes) for text in texts):
        raise DataError(f"{where} holds something other than text, such as an image. Only text can calibrate.")
    if any(isinstance(part, dict) for part in parts):
        return [{"type": "text", "text": str(text)} for text in texts]
    return "".join(map(str, texts))


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """Arguments that are no JSON object, as a model may well write them, stay the text that they are."""
    call = _wrapped(call)
    if not isinstance(function := call["function"], dict) or "name" not in function:
        raise DataError(f"{where}: a tool call needs a 'name' and 'arguments', by themselves or under 'function'.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and isinstance(parsed := parsed_cell(arguments), dict):
        arguments = parsed
    return call | {"function": function | {"arguments": arguments}}


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call with its function under 'function', as templates expect."""
    if "function" in tool or "name" not in tool:
        return tool
    outer = {"type": "function"} | {key: tool[key] for key in ("id",) if key in tool}
    return outer | {"function": {key: value for key, value in tool.items() if key not in outer}}


def _template_arguments(columns: Mapping[str, Any], where: str) -> dict[str, Any]:
    found = _plain({name: columns.get(name) for name in _TEMPLATE_ARGUMENTS})
    if isinstance(documents := _plain(columns.get("documents")), list) and all(isinstance(x, dict) for x in documents):
        found |= {"documents": documents} if documents else {}
    for arguments in _listed(columns.get("chat_template_kwargs"), "chat_template_kwargs", where):
        found |= arguments
    if "chat_template" in found:
        raise DataError(f"{where} brings a chat template of its own. Remove it, and set it on tokenizer= instead.")
    return found


def _listed(value: Any, name: str, where: str) -> list[dict[str, Any]]:
    """One object or a list of them, in which either the whole or each may be JSON text."""
    value = _plain(value)
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    value = parsed_cell(value) if isinstance(value, str) else value
    found = [parsed_cell(x) if isinstance(x, str) else x for x in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in found):
        raise DataError(f"{where}: {name!r} must hold JSON objects. Mend it, or drop it with remove_columns.")
    return found


def parsed_cell(text: str) -> Any:
    """JSON, or Python's spelling as pandas writes it in a CSV cell. None if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return None


def _plain(value: Any) -> Any:
    """Lists for pandas' arrays, and without the nulls with which Arrow fills in the keys that only other rows have."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: found for key, each in value.items() if (found := _plain(each)) is not None}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and value != value else value


# Each list is in order of preference. Ids and text come first because people add them to rows of the other shapes.
_WHOLE = ("input_ids", "text", "messages", "conversations", "conversation", "chat")
_PROMPTS = ("instruction", "question", "prompt", "problem", "query", "input", "article")
_ANSWERS = ("output", "answer", "completion", "response", "solution", "highlights")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_OTHER_TEXT = ("content", "document", "body", "sentence")
KNOWN_COLUMNS = frozenset(_WHOLE + _PROMPTS + _ANSWERS + _OTHER_TEXT)

_METADATA = re.compile(r"|(.*_)?(id|idx|index|label|url|date|source|kind|category|lang|language)|unnamed.*")
_NUMBER = re.compile(r"[-+\d.,\s]+")
_MEDIA = re.compile(r"pixel_values.*|images?|videos?|audios?|input_features|input_values|inputs_embeds")

Guesses = dict[frozenset[str], str]
"""The text column that the first row with these columns showed. A later row's text may look like a number."""


def documents_in(row: Any, text_column: str | None, where: str, guesses: Guesses) -> Iterator[Document]:
    """What one row holds: an empty string if nothing, and several documents if it is a batch of token ids."""
    if isinstance(row, LongText):
        yield row
        return
    found = _from_columns(row, text_column, where, guesses) if isinstance(row, Mapping) else _from_value(row, where)
    for document in found:
        if size_of(document) > MAX_ROW_LENGTH:
            raise too_long(where)
        yield document


def _from_columns(row: Mapping[Any, Any], text_column: str | None, where: str, guesses: Guesses) -> list[Document]:
    columns = {column_key(name): value for name, value in row.items()}
    filled = {name: value for name, value in columns.items() if not _is_blank(value)}
    names = [str(name) for name in row]
    if not filled:
        return [""]
    if text_column is not None:
        if column_key(text_column) not in columns:
            raise DataError(
                f"{where} has no column {text_column!r}.{suggest(text_column, names)} "
                f"Its columns are {some(map(repr, names), 20)}."
            )
        return _from_column(column_key(text_column), columns, where)
    _refuse_media(filled, where)
    if name := _first(_WHOLE, filled):
        return _from_column(name, columns, where)
    if _first(_PROMPTS, columns) and _first(_ANSWERS, columns):
        return [_pair(filled, where)]
    if "role" in columns and "content" in columns:
        raise DataError(f"{where} is a single message. Each row must be a whole chat: a list of such messages.")
    if name := _first(_WHOLE + _OTHER_TEXT, columns):
        return _from_column(name, columns, where)
    if (layout := frozenset(columns)) not in guesses:
        guesses[layout] = _only_text_column(columns, names, where)
    return _from_column(guesses[layout], columns, where)


def _only_text_column(columns: Mapping[str, Any], names: list[str], where: str) -> str:
    candidates = [name for name, value in columns.items() if _could_be_text(value) and not _METADATA.fullmatch(name)]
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
    if name in _WHOLE and name != "text" and isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_cell(value, f"{where}: column {name!r}")
    if name == "input_ids" and not _is_blank(value):
        return _tokens(value, columns.get("attention_mask"), where)
    if _is_chat(value):
        return [_whole_chat(value, columns, where)]
    return _from_value(str(value) if isinstance(value, int | float) and not _is_blank(value) else value, where)


def _from_value(value: Any, where: str) -> list[Document]:
    if _is_blank(value):
        return [""]
    if isinstance(value, str):
        return [value]
    if _is_chat(value):
        return [chat_of(value, {}, where)]
    if isinstance(value, list | tuple) and all(getattr(part, "ndim", 0) == 1 for part in value):
        return _tokens(value[0], mask_among(value), where)
    if _is_sequence(value) and not isinstance(value[0], str | Mapping):
        return _tokens(value, None, where)
    kind = f"list of {type(value[0]).__name__}" if _is_sequence(value) else type(value).__name__
    raise DataError(
        f"{where} holds a value of type {kind}. A row is a string, a list of messages with 'role' and 'content', "
        "a list of token ids, or a dict with one of these in a column."
    )


def mask_among(tensors: Any) -> Any:
    """The attention mask in a TensorDataset's (ids, ...) tuple, if there is one: labels are not all 0 and 1."""
    masks = (each for each in tensors[1:] if each.shape == tensors[0].shape and ((each == 0) | (each == 1)).all())
    return next(masks, None)


def _tokens(value: Any, mask: Any, where: str) -> list[Document]:
    if isinstance(mask, str):
        mask = _parse_cell(mask, f"{where}: column 'attention_mask'")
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
    return [Tokens(ids.astype(np.int64), masked=mask is not None) if ids.size else ""]


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.tolist() if hasattr(value, "device") else value)


def _pair(filled: Mapping[str, Any], where: str) -> Document:
    prompt = _first(_PROMPTS, filled)
    asked = [filled[name] for name in (prompt, *(c for c in _CONTEXTS if c != prompt)) if name and name in filled]
    messages = [*_system(filled), *_history(filled.get("history"), where)]
    if asked and _is_chat(asked[0]):
        messages += list(asked[0])
    elif asked:
        parts = (chat_of([{"role": "user", "content": part}], {}, where) for part in asked)
        texts = (text_of(part.messages[0]["content"]) for part in parts if isinstance(part, Chat))
        messages.append({"role": "user", "content": "\n\n".join(texts)})
    return chat_of([*messages, *_answer(filled)], filled, where, pair=True)


def _whole_chat(messages: Any, columns: Mapping[str, Any], where: str) -> Document:
    """A chat that ends with a question may have its answer in a column of its own."""
    chat = chat_of([*_system(columns), *messages], columns, where)
    if isinstance(chat, Chat) and chat.messages[-1]["role"] != "assistant" and (answer := _answer(columns)):
        return chat_of([*_system(columns), *messages, *answer], columns, where)
    return chat


def _answer(columns: Mapping[str, Any]) -> list[Any]:
    filled = {name: value for name, value in columns.items() if not _is_blank(value)}
    if not (name := _first(_ANSWERS, filled)):
        return []
    thoughts = {key: filled[key] for key in REASONING_KEYS if isinstance(filled.get(key), str)}
    return (
        list(filled[name]) if _is_chat(filled[name]) else [{"role": "assistant", "content": filled[name], **thoughts}]
    )


def _history(turns: Any, where: str) -> list[Any]:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    turns = _parse_cell(turns, f"{where}: column 'history'") if isinstance(turns, str) and turns[0] == "[" else turns
    if turns is None or _is_chat(turns):
        return list(() if turns is None else turns)
    if not _is_sequence(turns) or not all(_is_sequence(turn) and len(turn) == 2 for turn in turns):
        raise DataError(f"{where}: 'history' must hold messages or pairs of texts. Drop it with remove_columns.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]


def _refuse_media(filled: Mapping[str, Any], where: str) -> None:
    """Beside plain text, a name such as 'image' may hold a caption or an address, which are no part of the input."""
    is_chat = any(_is_chat(value) for value in filled.values())
    if media := [name for name in filled if _MEDIA.fullmatch(name) and (is_chat or not isinstance(filled[name], str))]:
        raise DataError(
            f"{where} has {some(map(repr, media))}, but only text can calibrate. "
            f"To calibrate on the text without them, pass remove_columns={media!r} or name the text's column."
        )


def _system(columns: Mapping[str, Any]) -> list[Any]:
    texts = [columns[name] for name in _SYSTEMS if not _is_blank(columns.get(name))]
    return [{"role": "system", "content": text} for text in texts[:1]]


def _parse_cell(text: str, where: str) -> Any:
    """A list in a CSV cell: JSON, or Python's spelling as pandas writes it."""
    if (found := parsed_cell(text)) is not None:
        return found
    raise DataError(f"{where} is not a readable list: {text[:60]!r}. Save the data as .jsonl or .parquet.")


def _first(names: tuple[str, ...], columns: Mapping[str, Any]) -> str | None:
    return next((name for name in names if name in columns), None)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _is_chat(value: Any) -> bool:
    return _is_sequence(value) and len(value) > 0 and is_message(value[0])


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value) or (_is_sequence(value) and not len(value))


def _could_be_text(value: Any) -> bool:
    return _is_blank(value) or _is_chat(value) or (isinstance(value, str) and not _NUMBER.fullmatch(value))
