"""Documents to token ids, lazily, with the chat template and the start token applied once."""

import copy
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any, Literal

import numpy as np

from workbench.data.documents import REASONING_KEYS, USUAL_ROLES, Chat, Document, Ids, LongText, Tokens, text_of
from workbench.errors import DataError, Notice, first_line, refusal

# Giving a chat to a template in the form that the template reads.
#
# Templates differ in whether content is a string or a list of parts, whether a call's arguments are a mapping or JSON
# text, and what they call reasoning. Given another form, most print Python's spelling of it, or nothing. So each shape
# of chat is first rendered with markers in place of its texts, in one form after another.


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


_PIECE = 8192  # characters tokenized at a time
_CONTEXT = 256  # characters on each side of a cut that may affect the tokens next to it
_WORD_END = re.compile(r"(?<=\S)\s")
_PADDING_RUN = 8  # equal tokens at a row's end that text is unlikely to explain
_SURROGATE = re.compile("[\ud800-\udfff]")


class Encoder:
    """Loads the tokenizer on first use, and gathers notices about what it had to do to the rows."""

    def __init__(self, given: Any, model_tokenizer: Callable[[], Any]) -> None:
        self._given = given
        self._model_tokenizer = model_tokenizer
        self._first_odd_chat: str | None = None
        self.notices: list[Notice] = []

    @cached_property
    def tokenizer(self) -> Any:
        """None if the model has no tokenizer and none was given."""
        found = self._model_tokenizer() if self._given is None else self._given
        if found is None:
            return None
        if isinstance(found, str | os.PathLike):
            found = load_named_tokenizer(os.fspath(found))
        if not hasattr(found, "convert_ids_to_tokens"):
            found = getattr(found, "tokenizer", found)
        if not callable(found) or not hasattr(found, "convert_ids_to_tokens"):
            raise DataError(f"tokenizer must be a transformers tokenizer, an id or a folder, not {type(found)}.")
        # Calling a fast tokenizer clears these settings, and the object may be the user's.
        backend = getattr(found, "backend_tokenizer", None)
        return copy.deepcopy(found) if backend is not None and (backend.truncation or backend.padding) else found

    def encode(self, document: Document) -> Iterator[Ids]:
        """The document's tokens in pieces, so that the caller can stop as soon as it has enough."""
        if isinstance(document, Tokens):
            yield self._unpadded(document)
            return
        if self.tokenizer is None:
            raise DataError(
                "The model has no tokenizer, so text cannot be used. Pass tokenizer=..., or rows of input_ids."
            )
        if isinstance(document, Chat):
            document = self._render(document)
        start = self._start
        for ids in self._stream(document.read() if isinstance(document, LongText) else [document]):
            if ids:
                yield np.array(ids if ids[: len(start)] == start else start + ids, dtype=np.int64)
                start = []

    def show(self, ids: Ids) -> str:
        """A row as the model sees it."""
        if self.tokenizer is None or ids.max() >= len(self.tokenizer):
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def _tell(self, level: Literal["note", "warning"], message: str) -> None:
        if Notice(level, message) not in self.notices:
            self.notices.append(Notice(level, message))

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before every text by itself."""
        marked, bare = self.tokenizer("a")["input_ids"], self._ids("a")
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    def _ids(self, text: str) -> list[int]:
        # JSON can spell half an emoji, which no tokenizer accepts.
        text, broken = _SURROGATE.subn("\ufffd", text)
        if broken:
            self._tell("note", "Broken Unicode characters in the data were replaced with U+FFFD.")
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The ids of the pieces tokenized as one text.

        Each stretch is tokenized behind the end of the one before, whose `known` tokens are then dropped: on its
        own it would be treated as the start of a text, where many tokenizers add a space.
        """
        text, known = "", 0
        for piece in pieces:
            for offset in range(0, len(piece), _PIECE):
                text += piece[offset : offset + _PIECE]
                if len(text) >= _PIECE:
                    cut, context = self._cut(text)
                    yield self._ids(text[:cut])[known:]
                    text, known = (text[cut - _CONTEXT :], context) if context else (text[cut:], 0)
        yield self._ids(text)[known:]

    def _cut(self, text: str) -> tuple[int, int]:
        """A place near the end that no token spans, and the number of tokens in the context before it."""
        last = len(text) - _CONTEXT
        word_ends = [match.start() for match in _WORD_END.finditer(text, last - 4 * _CONTEXT, last)]
        for cut in [*islice(reversed(word_ends), 16), *range(last, last - 64, -1)]:
            before = self._ids(text[cut - _CONTEXT : cut])
            if self._ids(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut, len(before)
        return last, 0

    def _render(self, chat: Chat) -> str:
        contents = as_lines(chat)
        if chat.pair and contents[0].startswith(self._markers):
            return "".join(contents)
        if not self.has_template:
            if chat.pair:
                return "\n".join(contents)
            self._tell("note", "The tokenizer has no chat template, so chats became 'Role: text' lines.")
            lines = [f"{x['role'].capitalize()}: {text}" for x, text in zip(chat.messages, contents, strict=True)]
            tools = [f"Tools: {json.dumps(chat.tools, ensure_ascii=False, default=str)}"] if chat.tools else []
            return "\n".join([*tools, *lines])
        if any(each["role"] not in USUAL_ROLES for each in chat.messages):
            # Many templates pass over a role that they do not know, without an error. It may be a person's name, and
            # notices get published, so this one says only where it is.
            self._first_odd_chat = self._first_odd_chat or chat.where
            message = f"{self._first_odd_chat} has a role that the chat template may drop or misread."
            self._tell("warning", f"{message} The usual ones are {', '.join(USUAL_ROLES)}.")
        try:
            text, dropped = self._template.render(chat)
        except Exception as error:  # A template is a program of its own, and may raise anything.
            raise DataError(
                f"{chat.where}: the model's chat template refuses this chat ({error}). "
                "Remove the row, or mend such rows with preprocessing_func."
            ) from error
        for kind in dropped:
            self._tell("warning", f"The model's chat template leaves out the {kind} of some chats.")
        return text

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        """A prompt that begins with one of these has been through a chat template already."""
        added = [str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return tuple({*added, *self.tokenizer.all_special_tokens} - {self.tokenizer.unk_token})

    def _unpadded(self, row: Tokens) -> Ids:
        ids = row.ids
        pad, start, end = (getattr(self.tokenizer, f"{name}_token_id", None) for name in ("pad", "bos", "eos"))
        if not row.masked:
            # A tokenizer without a padding token is by custom made to pad with its end token.
            ids = _trimmed(ids, end if pad is None else pad, start, end)
            if len(ids) < len(row.ids):
                self._tell("note", "Rows have no attention_mask, so padding tokens were removed from their ends.")
            if len(ids) > _PADDING_RUN and any(len(set(run)) == 1 for run in (ids[:_PADDING_RUN], ids[-_PADDING_RUN:])):
                message = "Tokenized rows begin or end with a run of one token. If it is padding, add attention_mask."
                self._tell("warning", message)
        if len(ids) > 1 and ids[0] == ids[1] == start:
            message = (
                "Tokenized rows begin with two start tokens. After a chat template, "
                "tokenize with add_special_tokens=False, or pass the chats themselves."
            )
            self._tell("warning", message)
        return ids


def _trimmed(ids: Ids, pad: int | None, start: int | None, end: int | None) -> Ids:
    """Without padding at either end. Where the start or end token doubles as padding, one belongs to the text."""
    if pad is None:
        return ids
    real = np.flatnonzero(ids != pad)
    return ids[max(real[0] - (pad == start), 0) : real[-1] + 1 + (pad == end)] if real.size else ids[:0]


def load_named_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    try:
        return AutoTokenizer.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = refusal(error, name) or f"tokenizer={name!r} cannot be loaded: {first_line(error)}"
        raise DataError(f"{cause} If it brings its own code, load it yourself and pass the object.") from None
