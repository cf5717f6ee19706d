"""Makes documents of the rows that only some models take: images, sound, pairs of texts, and a processor's outputs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.data.documents import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    Chat,
    Document,
    Pair,
    RowParser,
    Tokens,
    column_key,
    filled_columns,
    is_chat,
)
from workbench.data.media import WORDS, Attachment, is_address, kind_of_part, kind_of_value, value_of_part
from workbench.data.options import DataOptions
from workbench.errors import DataError, some
from workbench.samples import RowForm

REQUESTS = {"image": "Describe this image.", "audio": "Transcribe this recording."}
"""What is asked of a model about an image or a sound that comes with no question."""

_MEDIA_COLUMN = re.compile(r"(?:.*_)?(image|img|picture|photo|audio|sound|video)s?(?:_(?:path|file|name|url|\d+))?s?")
_KINDS = {"img": "image", "picture": "image", "photo": "image", "sound": "audio"}
_FILE_COLUMNS = ("file_name", "file_names", "filename", "file", "path")
_CAPTION_COLUMNS = ("caption", "captions", "transcription", "transcript", "description")
_FIRST_TEXTS = ("query", "question", "anchor", "sentence1", "sentence_1", "premise", "question1", "text1", "text_a")
_SECOND_TEXTS = (
    *("passage", "document", "positive", "sentence2", "sentence_2", "hypothesis", "question2", "text2", "text_b"),
    *("context", "sentence", "text"),
)
_SOURCES = ("source", "src", "document", "dialogue", "text", "inputs")
_TARGETS = ("target", "tgt", "summary", "targets")
_MARKER = re.compile(r"<(image|audio)>\n?")
_MEDIA_TENSOR = re.compile(r"(\w+_)?pixel_values|input_features|input_values")
_NOT_EXTRAS = ("input_ids", "decoder_input_ids", "attention_mask", "decoder_attention_mask", "labels")
_BATCHED_RANKS = {"input_features": 3, "image_grid_thw": 2, "image_sizes": 2}


class TaskRowParser(RowParser):
    """For a model that takes more than running text."""

    def __init__(self, options: DataOptions, form: RowForm) -> None:
        super().__init__(options)
        self._form = form
        self._folder: Path | None = None

    def parse(self, row: Any, where: str) -> list[Document]:
        self._folder = getattr(row, "folder", None)
        return super().parse(row, where)

    def from_value(self, value: Any, where: str) -> list[Document]:
        if self._form.media and is_chat(value):
            return self.from_columns({"messages": value}, where)
        if (kind := kind_of_value(value)) in self._form.media and not re.search(r"\w \w+ \w+ ", str(value)):
            return self.from_columns({kind: value}, where)
        if self._takes_pairs and isinstance(value, list | tuple) and list(map(type, value)) == [str, str]:
            return [Pair(*value)]
        return super().from_value(value, where)

    def from_columns(self, row: Mapping[Any, Any], where: str) -> list[Document]:
        filled = filled_columns({column_key(name): value for name, value in row.items()})
        if self._options.text_column is None or self._options.text_column == "input_ids":
            if tokens := self._processed(filled, where):
                return [tokens]
            if self._takes_pairs and (pair := self._pair(filled)):
                return [pair]
        if not self._form.media:
            return super().from_columns(row, where)

        by_column = self._attachments(filled, where)
        waiting = [attachment for attachments in by_column.values() for attachment in attachments]
        rest = {name: value for name, value in row.items() if column_key(name) not in by_column}
        rest = {name: self._with_parts(value, waiting, where) for name, value in rest.items()}
        if not by_column:
            return super().from_columns(rest, where)
        return [_with_attachments(self._chat_about(rest, where), waiting, filled.get("language"), where)]

    @property
    def _takes_pairs(self) -> bool:
        return self._form.kind in ("passage", "labelled", "pair", "translation")

    def _pair(self, filled: Mapping[str, Any]) -> Pair | None:
        if self._form.kind == "translation" and isinstance(versions := filled.get("translation"), Mapping):
            filled = dict(zip(("source", "target"), versions.values(), strict=False))
        names = (_SOURCES, _TARGETS) if self._form.kind == "translation" else (_FIRST_TEXTS, _SECOND_TEXTS)
        for sides in (names, (("text",), ("text_pair",))):
            texts = [next((filled[name] for name in side if isinstance(filled.get(name), str)), None) for side in sides]
            if all(texts):
                return Pair(str(texts[0]), str(texts[1]))
        return None

    def _attachments(self, filled: Mapping[str, Any], where: str) -> dict[str, list[Attachment]]:
        """By column. Of columns that hold the same thing, such as `audio` and `path`, only the first has any."""
        by_column: dict[str, list[Attachment]] = {}
        has_chat = any(map(is_chat, filled.values()))
        for name in sorted(filled, key=lambda name: (name in _FILE_COLUMNS, len(name), name)):
            value, named = filled[name], _MEDIA_COLUMN.fullmatch(name)
            is_several = isinstance(value, list | tuple) and not isinstance(value[0], int | float | list)
            values = [each for each in value if each is not None] if is_several else [value]
            kind = _KINDS.get(named[1], named[1]) if named else None
            if values and (name in _FILE_COLUMNS or not isinstance(values[0], str)):
                kind = kind or kind_of_value(values[0])
            if not kind or not values or isinstance(value, int | float):
                continue
            is_text = isinstance(values[0], str) and not values[0].startswith("data:")
            if is_text and not has_chat and (is_address(values[0]) or not kind_of_value(values[0])):
                continue  # Beside plain text, this is a caption or says where the text is from.
            is_again = any(x.kind == kind for found in by_column.values() for x in found) and not name[-1].isdigit()
            by_column[name] = [] if is_again else [self._attachment(kind, each, where) for each in values]
        return by_column

    def _attachment(self, kind: str, value: Any, where: str) -> Attachment:
        if kind not in self._form.media:
            cause = "which cannot calibrate" if kind == "video" else "which this model does not take"
            raise DataError(f"{where} holds {WORDS[kind]}, {cause}. Leave it out, or drop it with remove_columns.")
        return Attachment.of(kind, value, where, self._folder)

    def _with_parts(self, value: Any, waiting: list[Attachment], where: str) -> Any:
        """A chat with an `Attachment` for each part that holds one, or that marks the place of one in `waiting`."""
        if not is_chat(value):
            return value

        def resolved(part: Any) -> Any:
            if not (kind := kind_of_part(part)):
                return part
            given = value_of_part(part)
            attachment = _take(waiting, kind, where) if given is None else self._attachment(kind, given, where)
            return {"type": kind, "attachment": attachment}

        return [
            {
                key: [resolved(part) for part in each] if key == "content" and _is_list(each) else each
                for key, each in message.items()
            }
            for message in value
        ]

    def _chat_about(self, row: Mapping[Any, Any], where: str) -> Chat:
        """What the rest of a row says about its image or sound: a chat, a question, a description, or nothing."""
        columns = {column_key(name): value for name, value in row.items()}
        filled = filled_columns(columns)
        if self._options.text_column is None and not any(map(is_chat, filled.values())):
            asked = next((filled[name] for name in PROMPT_COLUMNS if isinstance(filled.get(name), str)), "")
            names = (*ANSWER_COLUMNS, "answers", *_CAPTION_COLUMNS, "text", "sentence")
            said = next((filled[name] for name in names if name in filled), "")
            said = said[0] if _is_list(said) else said
            if not isinstance(said, str | int | float):
                raise DataError(f"{where}: its answer is no text. Name the column to use with text_column=...")
            if not asked and said == "" and (texts := [name for name in filled if _is_prose(filled[name])]):
                raise DataError(
                    f"{where}: cannot tell whether {some(map(repr, texts))} goes with its image or sound. "
                    "Name the column with text_column=..., or drop it with remove_columns."
                )
            document: Document = str(said)
        else:
            asked, (document, *_) = "", super().from_columns(row, where)
        if isinstance(document, Chat):
            return document
        if not isinstance(document, str):
            raise DataError(f"{where} is tokenized, but its image or sound is not. Give the processor's whole output.")
        answer = [{"role": "assistant", "content": document}] if document else []
        return Chat([{"role": "user", "content": asked}, *answer], where)

    def _processed(self, filled: Mapping[str, Any], where: str) -> Tokens | None:
        """The row if it is a processor's or a tokenizer's output with more in it than one sequence of ids."""
        has_decoder = self._form.decoder_start is not None
        main = next(filter(filled.__contains__, ("decoder_input_ids", "labels")), None) if has_decoder else "input_ids"
        names = [name for name in filled if name in self._form.keywords and name not in _NOT_EXTRAS]
        names += ["input_ids"] * (has_decoder and "input_ids" in filled)
        has_media = any(map(_MEDIA_TENSOR.fullmatch, names))
        if has_media and main not in filled:
            raise DataError(f"{where} has {names[0]}, but no {main or 'labels'}. Give the processor its text too.")
        is_pair = self._form.is_by_row and "token_type_ids" in names
        if main not in filled or not (has_media or is_pair or (has_decoder and names)):
            return None
        try:
            ids, tensors = _tensor(filled[str(main)]), {name: _tensor(filled[name]) for name in names}
            masks = [_tensor(filled[name]) if name in filled else None for name in _NOT_EXTRAS[2:4]]
        except (TypeError, ValueError, RuntimeError) as error:
            raise DataError(f"{where} is no output of a processor: {error}") from None
        if ids.dim() not in (1, 2) or ids.is_floating_point() or (ids.dim() == 2 and len(ids) > 1):
            raise DataError(f"{where}: {main} must be the token ids of one sample. Process the rows one at a time.")
        kept = masks[1] if has_decoder else masks[0]
        kept = ids.flatten() >= 0 if kept is None or kept.numel() != ids.numel() else kept.flatten() != 0
        extras = {}
        for name, tensor in tensors.items():
            if name == "input_ids":
                tensor = tensor.flatten()[None] if masks[0] is None else tensor[masks[0] != 0][None]
            elif tensor.shape == ids.shape and not has_decoder and name not in _BATCHED_RANKS:
                tensor = tensor.flatten()[kept][None]
            elif tensor.dim() < _BATCHED_RANKS.get(name, 0) or (name == "pixel_values" and _is_one_image(tensor)):
                tensor = tensor[None]
            extras[name] = tensor
        return Tokens(ids.flatten()[kept].long().numpy(), is_masked=True, extras=extras, has_media=has_media)


def _with_attachments(chat: Chat, waiting: list[Attachment], language: Any, where: str) -> Chat:
    """Puts each where the text marks its place, as LLaVA's data does, and the others before the first question."""
    messages = []
    for message in chat.messages:
        parts: list[dict[str, Any]] = []
        content = message["content"]
        for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            if part["type"] != "text":
                parts.append(part)
                continue
            for place, piece in enumerate(_MARKER.split(part["text"])):
                if place % 2:
                    parts.append({"type": piece, "attachment": _take(waiting, piece, where)})
                elif piece:
                    parts.append({"type": "text", "text": piece})
        messages.append(message | {"content": parts})
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    if waiting:
        asked = first["content"] or [{"type": "text", "text": REQUESTS[waiting[0].kind]}]
        first["content"] = [*({"type": each.kind, "attachment": each} for each in waiting), *asked]
    return replace(chat, messages=messages, language=language if isinstance(language, str) else None)


def _take(waiting: list[Attachment], kind: str, where: str) -> Attachment:
    for attachment in waiting:
        if attachment.kind == kind:
            waiting.remove(attachment)
            return attachment
    raise DataError(f"{where} marks a place for {WORDS[kind]}, but has none for it. Add one in a column {kind!r}.")


def _tensor(value: Any) -> torch.Tensor:
    tensor = value.detach().cpu() if torch.is_tensor(value) else torch.from_numpy(np.array(value))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _is_one_image(pixels: torch.Tensor) -> bool:
    return pixels.dim() == 3 and len(pixels) == 3


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and len(value.split()) > 2
