"""Gives a chat to a chat template in the form that the template reads.

Templates differ in whether content is a string or a list of parts, whether a call's arguments are a mapping or JSON
text, and what they call reasoning. Given another form, most print Python's spelling of it, or nothing. So each shape
of chat is first rendered with markers in place of its texts, in one form after another.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from workbench.data.documents import REASONING_KEYS, USUAL_ROLES, Chat, text_of

_MISPRINTED = re.compile(r"""["'](text|thinking)["']: ?["']MARK|'key': 'MARK|\\"key\\":""")
"""Matches a whole part, arguments as Python prints them, or JSON that was encoded twice."""


@dataclass(frozen=True)
class _Form:
    """One way to spell the three things in which templates differ. "given" leaves a thing as the row has it."""

    content: str
    arguments: str
    reasoning: str


_FORMS = [
    _Form(*choices)
    for choices in product(("given", "text", "parts"), ("mapping", "json"), ("given", *REASONING_KEYS, "part"))
]


class ChatTemplate:
    """A tokenizer's chat template, with the best form for each shape of chat that it has seen."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._best: dict[int, tuple[_Form, list[str]]] = {}

    def render(self, chat: Chat) -> tuple[str, list[str]]:
        """Returns the chat's text, and the kinds of thing in it, such as "tool calls", that the template leaves out."""
        marked, kinds = _marked(chat)
        shape = hash(repr((marked.messages, marked.tools, marked.template_arguments)))
        if shape not in self._best:
            self._best[shape] = self._best_form(marked, kinds)
        form, dropped = self._best[shape]
        return self._apply(chat, form), dropped

    def _best_form(self, marked: Chat, kinds: dict[str, str]) -> tuple[_Form, list[str]]:
        """Returns the first form that shows the most markers. If none renders, the chat itself raises the error."""
        best, shown, tried = _FORMS[0], None, []
        for form in _FORMS:
            if (messages := _in_form(marked, form)) in tried:
                continue
            tried.append(messages)
            with suppress(Exception):  # A template is a program of its own, and may raise anything.
                text = self._apply(marked, form)
                markers = [marker for marker in kinds if marker in text]
                if not _MISPRINTED.search(text) and (shown is None or len(markers) > len(shown)):
                    best, shown = form, markers
            if shown is not None and len(shown) == len(kinds):
                break
        kept = {kinds[marker] for marker in (kinds if shown is None else shown)}
        return best, sorted(set(kinds.values()) - kept)

    def _apply(self, chat: Chat, form: _Form) -> str:
        messages, arguments = _in_form(chat, form), chat.template_arguments
        return str(self._tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False, **arguments))


def _marked(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """Returns a chat of the same shape with a marker for each text, and what kind of thing each marker stands for."""
    kinds: dict[str, str] = {}

    def marker(kind: str) -> str:
        text = f"MARK{len(kinds)}X"
        kinds[text] = kind
        return text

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
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else _json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def message_texts(chat: Chat) -> list[str]:
    """Returns each message as plain text: its reasoning, its content and its tool calls."""
    texts = []
    for message in chat.messages:
        reasoning = [str(message[key]) for key in REASONING_KEYS if key in message][:1]
        calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
        texts.append("\n".join(filter(None, [*reasoning, text_of(message["content"]), *calls])))
    return texts


def transcript(chat: Chat) -> str:
    """Returns the chat as "Role: text" lines, for a tokenizer that has no template."""
    lines = [f"Tools: {_json(chat.tools)}"] if chat.tools else []
    for message, text in zip(chat.messages, message_texts(chat), strict=True):
        lines.append(f"{message['role'].capitalize()}: {text}")
    return "\n".join(lines)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
