"""Chats in the forms that APIs, ShareGPT, Arrow and pandas give them, brought to transformers' one form."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from workbench.data.documents import Chat, Document, column_key
from workbench.errors import DataError, some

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
