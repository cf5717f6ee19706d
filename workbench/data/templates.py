"""Giving a chat to a template in the form that the template reads.

Templates differ in whether content is a string or a list of parts, whether a call's arguments are a mapping or JSON
text, and what they call reasoning. Given another form, most print Python's spelling of it, or nothing. So each shape of
chat is first rendered with markers in place of its texts, in one form after another.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from workbench.data.chats import REASONING_KEYS, USUAL_ROLES, text_of
from workbench.data.documents import Chat

_MISPRINTED = re.compile(r"""["'](text|thinking)["']: ?["']MARK|'key': 'MARK|\\"key\\":""")
"""A whole part, arguments as Python prints them, or JSON that was encoded twice."""


@dataclass(frozen=True)
class _Form:
    content: str
    arguments: str
    reasoning: str


_FORMS = [
    _Form(*choices)
    for choices in product(("given", "text", "parts"), ("mapping", "json"), ("given", *REASONING_KEYS, "part"))
]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._best: dict[int, tuple[_Form, list[str]]] = {}

    def render(self, chat: Chat) -> tuple[str, list[str]]:
        """The text, and the kinds of thing in the chat of which the template shows none in any form."""
        marked, kinds = _marked(chat)
        if (shape := hash(repr((marked.messages, marked.tools, marked.arguments)))) not in self._best:
            self._best[shape] = self._best_form(marked, kinds)
        form, dropped = self._best[shape]
        return self._apply(chat, form), dropped

    def _best_form(self, marked: Chat, kinds: dict[str, str]) -> tuple[_Form, list[str]]:
        """The first of those that show most markers. If none renders, the chat itself will raise the error."""
        best, shown, tried = _FORMS[0], None, []
        for form in _FORMS:
            if (messages := _in_form(marked, form)) in tried:
                continue
            tried.append(messages)
            with suppress(Exception):  # A template is a program of its own, and may raise anything.
                text = self._apply(marked, form)
                found = [marker for marker in kinds if marker in text]
                if not _MISPRINTED.search(text) and (shown is None or len(found) > len(shown)):
                    best, shown = form, found
            if shown is not None and len(shown) == len(kinds):
                break
        kept = {kinds[marker] for marker in (kinds if shown is None else shown)}
        return best, sorted(set(kinds.values()) - kept)

    def _apply(self, chat: Chat, form: _Form) -> str:
        messages = _in_form(chat, form)
        return str(self._tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False, **chat.arguments))


def _marked(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """A chat of the same shape with a marker for each text, and what kind of thing each marker stands for."""
    kinds: dict[str, str] = {}

    def marker(kind: str) -> str:
        kinds[found := f"MARK{len(kinds)}X"] = kind
        return found

    def marked_call(call: dict[str, Any]) -> dict[str, Any]:
        is_mapping = isinstance(call["function"]["arguments"], dict)
        arguments = {"key": marker("tool calls")} if is_mapping else marker("tool calls")
        return call | {"function": call["function"] | {"arguments": arguments}}

    def marked_tool(tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function")
        return tool | {"function": function | {"name": marker("tools")}} if isinstance(function, dict) else tool

    messages = []
    for message in map(dict, chat.messages):
        role, content = message["role"], message["content"]
        kind = f"{role} messages" if role in USUAL_ROLES else "messages in unusual roles"
        if isinstance(content, list):
            message["content"] = [part | {"text": marker(kind)} for part in content]
        elif content.strip():
            message["content"] = marker(kind)
        message |= {key: marker("reasoning") for key in REASONING_KEYS if key in message}
        if "tool_calls" in message:
            message["tool_calls"] = list(map(marked_call, message["tool_calls"]))
        messages.append(message)
    return replace(chat, messages=messages, tools=chat.tools and list(map(marked_tool, chat.tools))), kinds


def _in_form(chat: Chat, form: _Form) -> list[dict[str, Any]]:
    messages = []
    for message in map(dict, chat.messages):
        if form.content == "text":
            message["content"] = text_of(message["content"])
        elif form.content == "parts":
            message["content"] = _as_parts(message["content"])
        if form.reasoning != "given" and (thoughts := [message.pop(key) for key in REASONING_KEYS if key in message]):
            if form.reasoning == "part":
                message["content"] = [{"type": "thinking", "thinking": thoughts[0]}, *_as_parts(message["content"])]
            else:
                message[form.reasoning] = thoughts[0]
        if form.arguments == "json" and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_json_arguments, message["tool_calls"]))
        messages.append(message)
    return messages


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


def as_lines(chat: Chat) -> list[str]:
    """Each message as plain text, for a tokenizer that has no template."""
    lines = []
    for message in chat.messages:
        thoughts = [str(message[key]) for key in REASONING_KEYS if key in message][:1]
        calls = [
            json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())
        ]
        lines.append("\n".join(filter(None, [*thoughts, text_of(message["content"]), *calls])))
    return lines
