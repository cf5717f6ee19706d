"""Tokenizes documents lazily, with the chat template and the start token applied once."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from workbench.data.chat_template import ChatTemplate, message_texts, transcript
from workbench.data.documents import USUAL_ROLES, Chat, Document, Ids, LongText, Tokens
from workbench.errors import DataError, Notice, hub_errors
from workbench.samples import Sample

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
        """The tokenizer that was given, or else the model's, or None if there is neither."""
        tokenizer = self._model_tokenizer() if self._given is None else self._given
        if tokenizer is None:
            return None
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_named_tokenizer(os.fspath(tokenizer))
        if not hasattr(tokenizer, "convert_ids_to_tokens"):  # A processor holds one.
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if not callable(tokenizer) or not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise DataError(f"tokenizer must be a transformers tokenizer, an id or a folder, not {type(tokenizer)}.")
        # Calling a fast tokenizer clears its truncation and padding, and the object may be the user's.
        backend = getattr(tokenizer, "backend_tokenizer", None)
        has_settings = backend is not None and (backend.truncation or backend.padding)
        return copy.deepcopy(tokenizer) if has_settings else tokenizer

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise DataError(
                "The model has no tokenizer, so text cannot be used. Pass tokenizer=..., or rows of input_ids."
            )
        return self.tokenizer

    def windows(self, document: Document, length: int) -> Iterator[Sample]:
        """Yields the samples that a document gives, one after another."""
        return in_windows(self.encode(document), length)

    def encode(self, document: Document) -> Iterator[Ids]:
        """Yields the document's tokens in pieces, so that the caller can stop as soon as it has enough."""
        if getattr(document, "attachments", None) or getattr(document, "has_media", False):
            raise DataError("Rows with images or sound cannot be joined. Leave concatenate_data out.")
        if isinstance(document, Tokens):
            yield self._unpadded(document)
            return
        self.require_tokenizer()
        if isinstance(document, Chat):
            document = self.render(document)
        start = self._start
        for ids in self._stream(document.read() if isinstance(document, LongText) else [str(document)]):
            if ids:
                yield np.array(ids if ids[: len(start)] == start else start + ids, dtype=np.int64)
                start = []

    def show(self, ids: torch.Tensor) -> str:
        """Returns a sample as the model sees it, with its special tokens."""
        if self.tokenizer is None or ids.max() >= len(self.tokenizer):
            return " ".join(map(str, ids.tolist()))
        return self.tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def notify(self, level: Literal["note", "warning"], message: str) -> None:
        if Notice(level, message) not in self.notices:
            self.notices.append(Notice(level, message))

    @cached_property
    def _start(self) -> list[int]:
        """The ids that the tokenizer puts before every text by itself."""
        marked, bare = self.tokenizer("a")["input_ids"], self._ids("a")
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    def mended(self, text: str) -> str:
        """JSON can spell half an emoji, which no tokenizer accepts."""
        text, broken = _SURROGATE.subn("\ufffd", text)
        if broken:
            self.notify("note", "Broken Unicode characters in the data were replaced with U+FFFD.")
        return text

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(self.mended(text), add_special_tokens=False, verbose=False)["input_ids"]

    def _stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Yields the ids that the pieces have when they are tokenized as one text.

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
        """Returns a place near the end that no token spans, and the number of tokens in the context before it."""
        last = len(text) - _CONTEXT
        word_ends = [match.start() for match in _WORD_END.finditer(text, last - 4 * _CONTEXT, last)]
        for cut in [*islice(reversed(word_ends), 16), *range(last, last - 64, -1)]:
            before = self._ids(text[cut - _CONTEXT : cut])
            if self._ids(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut, len(before)
        return last, 0

    def render(self, chat: Chat) -> str:
        texts = message_texts(chat) if chat.is_pair else []
        if texts and texts[0].startswith(self._special_tokens):  # The prompt has been through a template already.
            return "".join(texts)
        if not getattr(self.tokenizer, "chat_template", None):
            if chat.is_pair:
                return "\n".join(texts)
            self.notify("note", "The tokenizer has no chat template, so chats became 'Role: text' lines.")
            return transcript(chat)
        if any(each["role"] not in USUAL_ROLES for each in chat.messages):
            # Many templates pass over a role that they do not know, without an error. It may be a person's name, and
            # notices get published, so this one says only where it is.
            self._first_odd_chat = self._first_odd_chat or chat.where
            message = f"{self._first_odd_chat} has a role that the chat template may drop or misread."
            self.notify("warning", f"{message} The usual ones are {', '.join(USUAL_ROLES)}.")
        try:
            text, dropped = self._template.render(chat)
        except Exception as error:  # A template is a program of its own, and may raise anything.
            raise DataError(
                f"{chat.where}: the model's chat template refuses this chat ({error}). "
                "Remove the row, or mend such rows with preprocessing_func."
            ) from error
        for kind in dropped:
            self.notify("warning", f"The model's chat template leaves out the {kind} of some chats.")
        return text

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        added = [str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return tuple({*added, *self.tokenizer.all_special_tokens} - {self.tokenizer.unk_token})

    def _unpadded(self, row: Tokens) -> Ids:
        ids = row.ids
        pad, start, end = (getattr(self.tokenizer, f"{name}_token_id", None) for name in ("pad", "bos", "eos"))
        if not row.is_masked:
            # A tokenizer without a padding token is by custom made to pad with its end token.
            ids = _trimmed(ids, end if pad is None else pad, start, end)
            if len(ids) < len(row.ids):
                self.notify("note", "Rows have no attention_mask, so padding tokens were removed from their ends.")
            if len(ids) > _PADDING_RUN and any(len(set(run)) == 1 for run in (ids[:_PADDING_RUN], ids[-_PADDING_RUN:])):
                message = "Tokenized rows begin or end with a run of one token. If it is padding, add attention_mask."
                self.notify("warning", message)
        if len(ids) > 1 and ids[0] == ids[1] == start:
            message = (
                "Tokenized rows begin with two start tokens. After a chat template, "
                "tokenize with add_special_tokens=False, or pass the chats themselves."
            )
            self.notify("warning", message)
        return ids


def in_windows(pieces: Iterable[Ids], length: int) -> Iterator[Sample]:
    rest = np.empty(0, dtype=np.int64)
    for piece in pieces:
        rest = np.concatenate([rest, piece])
        while len(rest) >= length:
            yield Sample(torch.from_numpy(rest[:length].copy()))
            rest = rest[length:]
    if len(rest):
        yield Sample(torch.from_numpy(rest.copy()))


def _trimmed(ids: Ids, pad: int | None, start: int | None, end: int | None) -> Ids:
    """Strips padding from both ends. Where the start or end token doubles as padding, one belongs to the text."""
    if pad is None:
        return ids
    real = np.flatnonzero(ids != pad)
    return ids[max(real[0] - (pad == start), 0) : real[-1] + 1 + (pad == end)] if real.size else ids[:0]


def load_named_tokenizer(name: str) -> Any:
    """Loads a tokenizer from a folder or a Hub id, without running any code that it brings."""
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    advice = "If it brings its own code, load it yourself and pass the object."
    with hub_errors(DataError, f"tokenizer={name!r} cannot be loaded", advice):
        return AutoTokenizer.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)
