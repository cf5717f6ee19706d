"""Documents to token ids, lazily, with the chat template and the start token applied once."""

import copy
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from workbench.data.chats import USUAL_ROLES
from workbench.data.documents import Chat, Document, Ids, LongText, Tokens
from workbench.data.templates import Template, as_lines
from workbench.errors import DataError, Notice, first_line
from workbench.hub_errors import refusal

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
