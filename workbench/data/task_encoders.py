"""Turns documents into samples for the models that take more than running text, as their own loaders would."""

import copy
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch

from workbench.data.chat_template import message_texts
from workbench.data.documents import Chat, Document, Pair, Tokens, text_of
from workbench.data.encoder import Encoder
from workbench.data.media import Attachment
from workbench.errors import DataError, WorkbenchError, first_line
from workbench.samples import Extras, RowForm, Sample

_CHARACTERS_PER_TOKEN = 32
"""No more of a row is tokenized than could be left after it is cut."""
_NUMBERS_PER_PATCH = 3 * 16 * 16
_MASKED_EVERY = 7
"""It is about the 15% with which such models are trained."""
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s")


class TaskEncoder(Encoder):
    def __init__(
        self, given: Any, tokenizer: Callable[[], Any], processor: Callable[[], Any], form: RowForm, most: int | None
    ) -> None:
        """`most` is the number of the model's positions."""
        super().__init__(given, tokenizer)
        self._model_processor, self._form, self._most = processor, form, most

    @cached_property
    def processor(self) -> Any:
        if hasattr(self._given, "tokenizer") and not hasattr(self._given, "convert_ids_to_tokens"):
            return self._given
        if (processor := self._model_processor()) is None:
            raise DataError(
                "The model has no processor for images or sound beside its weights. Pass processor=..., or rows that "
                "one has made."
            )
        return processor

    @cached_property
    def _cutting(self) -> Any:
        """A copy, since a tokenizer keeps the truncation that it was last called with."""
        return copy.deepcopy(self.require_tokenizer())

    def _tokenized(self, length: int, *texts: str, **options: Any) -> tuple[dict[str, list[int]], bool]:
        """The tokenizer's output with its special tokens, and whether it was cut."""
        texts = tuple(self.mended(text[: _CHARACTERS_PER_TOKEN * length]) for text in texts)
        whole = self._cutting(*texts, verbose=False, **options)
        if len(whole["input_ids"]) <= length:
            return whole, False
        return self._cutting(*texts, truncation=True, max_length=length, **options), True


class MediaEncoder(TaskEncoder):
    """For a language model with towers. `length` limits a row's text; its images' tokens come on top."""

    def windows(self, document: Document, length: int) -> Iterator[Sample]:
        if isinstance(document, Tokens) and document.extras:
            ids, tensors = torch.from_numpy(document.ids), document.extras
            read = None
        elif isinstance(document, Chat) and document.attachments:
            read = partial(self.process, document)
            ids, tensors = (tensors := read()).pop("input_ids")[0], tensors
        else:
            yield from super().windows(document, length)
            return
        is_media = torch.isin(ids, torch.tensor(list(self._form.placeholders), dtype=ids.dtype))
        if self._form.placeholders and not is_media.any():
            where = document.where if isinstance(document, Chat) else "A row"
            raise DataError(f"{where} has no token for its image or sound. Check the processor's chat template.")
        needed = int(is_media.nonzero().max()) + 2 if is_media.any() else 0
        stop = min(max(length + int(is_media.sum()), needed), len(ids), self._most or len(ids))
        if stop < min(needed, len(ids)):
            self.notify("warning", f"Rows whose images or sound outgrow the model's {stop:,} positions are dropped.")
            return
        largest = max(tensor.numel() for tensor in tensors.values())
        facts: dict[str, Any] = {"has_media": True, "tower_positions": largest // _NUMBERS_PER_PATCH}
        extras = Extras.of(_cut(tensors, len(ids), stop), read and (lambda: _cut(read(), len(ids), stop)), **facts)
        yield Sample(ids[:stop].clone(), extras, is_cut=stop < len(ids))

    def process(self, chat: Chat) -> dict[str, torch.Tensor]:
        """The processor's output. A chat that ends with a question gets the beginning of the answer's turn."""
        processor, attachments = self.processor, chat.attachments
        try:
            text, given = self.mended(self._text(chat)), dict[str, Any]()
            if images := [each.image() for each in attachments if each.kind == "image"]:
                given["images"] = [images]
            if sounds := [each for each in attachments if each.kind == "audio"]:
                given["sampling_rate"] = rate = _sound_features(processor).sampling_rate
                given["audio"] = [each.sound(rate) for each in sounds]
            if (start := processor.tokenizer.bos_token) and text.startswith(start):
                given["add_special_tokens"] = False
            output = processor(text=[text], return_tensors="pt", **given)
        except WorkbenchError:
            raise
        except Exception as error:  # A processor and its template may raise anything.
            raise DataError(
                f"{chat.where}: the model's processor refuses this row ({first_line(error)}). Mend it, or remove it."
            ) from error
        names = (name for name in output if name not in ("attention_mask", "labels") and torch.is_tensor(output[name]))
        return {name: output[name] for name in names}

    def _text(self, chat: Chat) -> str:
        processor, messages = self.processor, []
        for message in chat.messages:
            parts = message["content"] or []
            parts = parts if isinstance(parts, list) else [{"type": "text", "text": parts}]
            messages.append(message | {"content": [x if x["type"] == "text" else {"type": x["type"]} for x in parts]})
        if template := processor.chat_template or processor.tokenizer.chat_template:
            settings = {"add_generation_prompt": messages[-1]["role"] != "assistant", **chat.template_arguments}
            settings |= {} if processor.chat_template else {"chat_template": template}
            return str(processor.apply_chat_template(messages, tools=chat.tools, tokenize=False, **settings))
        marks = {kind: getattr(processor, f"{kind}_token", "") for kind in ("image", "audio")}
        marks["image"] = getattr(processor, "boi_token", marks["image"])
        return "\n".join(
            "".join(str(marks.get(part["type"]) or part.get("text", "")) for part in message["content"])
            for message in messages
        )


def _cut(tensors: Any, length: int, stop: int) -> dict[str, torch.Tensor]:
    """The tensors but for the ids. Those that have an entry for each token end where the ids do."""
    return {
        name: tensor[:, :stop] if tensor.shape[:2] == (1, length) and not tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
        if name != "input_ids"
    }


def _sound_features(processor: Any) -> Any:
    return getattr(processor, "feature_extractor", None) or processor.audio_processor


class RowEncoder(TaskEncoder):
    """For embedding models, rerankers and classifiers. A row is one sample, between the tokenizer's special tokens."""

    masks = True
    """Whether a masked language model gets gaps in its rows."""
    _last_query: str | None = None

    def windows(self, document: Document, length: int) -> Iterator[Sample]:
        if isinstance(document, Tokens):
            (ids,), kept = self.encode(document), slice(length)
            extras = {name: tensor[:, kept] for name, tensor in (document.extras or {}).items() if tensor.any()}
            yield Sample(torch.from_numpy(ids[kept].copy()), Extras.of(extras) if extras else None, len(ids) > length)
            return
        has_template = bool(getattr(self.tokenizer, "chat_template", None))
        if isinstance(document, Chat) and has_template and self._form.kind != "passage" and not document.is_pair:
            yield self._sample(length, self.render(document), add_special_tokens=False)  # As a reward model reads it.
            return
        texts = _texts(document)
        if self._form.kind in ("passage", "masked"):
            yield from (self._sample(length, self._form.prompt + text) for text in texts)
        else:
            yield self._sample(length, *(self._paired(*texts) if self._form.kind == "pair" else texts))

    def _paired(self, first: str, second: str | None = None) -> tuple[str, str]:
        """A lone text is asked about by its own beginning, or every other time by that of the text before it."""
        if second is not None:
            return first, second
        query = " ".join(_SENTENCE_END.split(first[:1000], 1)[0].split()[:12])
        asked, self._last_query = self._last_query or query, None if self._last_query else query
        return asked, first

    def _sample(self, length: int, *texts: str, **options: Any) -> Sample:
        texts = tuple(text.lower() for text in texts) if self._form.lowercases else texts
        output, is_cut = self._tokenized(length, *texts, **options)
        ids, extras = torch.tensor(output["input_ids"], dtype=torch.int64), None
        if self._form.kind == "masked" and self.masks and self._cutting.mask_token_id is not None:
            ids[min(_MASKED_EVERY // 2, len(ids) - 2) : -1 : _MASKED_EVERY] = self._cutting.mask_token_id
        if any(output.get("token_type_ids", ())) and "token_type_ids" in self._form.keywords:
            extras = Extras.of({"token_type_ids": torch.tensor([output["token_type_ids"]])})
        return Sample(ids, extras, is_cut)


def _texts(document: Document) -> list[str]:
    """One text, or two. A chat is what comes before its last message, and that message."""
    if isinstance(document, Pair):
        return [document.first, document.second]
    if isinstance(document, Chat):
        *before, last = message_texts(document)
        return ["\n".join(before), last] if before else [last]
    return [str(document)]


class TranslationEncoder(TaskEncoder):
    """For text encoder-decoders. The encoder reads the first of two texts, or else the first half of the only one."""

    def windows(self, document: Document, length: int) -> Iterator[Sample]:
        if isinstance(document, Tokens):
            (ids,) = self.encode(document)
            read, written = ids[: -(-len(ids) // 2)].tolist(), ids[-(-len(ids) // 2) :].tolist()
            if document.extras:
                read, written = document.extras["input_ids"][0].tolist(), ids.tolist()
            is_cut = max(len(read), len(written)) > length
        else:
            texts = _texts(document)
            if len(texts) == 1:
                words = texts[0][: _CHARACTERS_PER_TOKEN * length].split(" ")[:length]
                texts = [" ".join(half) for half in (words[: -(-len(words) // 2)], words[-(-len(words) // 2) :])]
            (source, is_cut), target = self._tokenized(length, texts[0]), texts[1][: _CHARACTERS_PER_TOKEN * length]
            read, written = source["input_ids"], self._cutting(text_target=self.mended(target), verbose=False).input_ids
        if read:
            inputs = {"input_ids": torch.tensor([read[:length]])}
            yield self._decoding(written, length, Extras.of(inputs, encoder_positions=len(read[:length])), is_cut)

    def _decoding(self, written: list[int], length: int, extras: Extras, is_cut: bool = False) -> Sample:
        ids = written if written[:1] == [self._form.decoder_start] else [self._form.decoder_start, *written]
        return Sample(torch.tensor(ids[:length]), extras, is_cut or len(ids) > length)


class SpeechEncoder(TranslationEncoder):
    """For Whisper and its kin. The encoder hears the row's sound, and the decoder is given its transcript."""

    def windows(self, document: Document, length: int) -> Iterator[Sample]:
        facts: dict[str, Any] = {"has_media": True, "encoder_positions": self._form.encoder_positions}
        if isinstance(document, Tokens) and document.extras:
            yield self._decoding(document.ids.tolist(), length, Extras.of(document.extras, **facts))
            return
        if not isinstance(document, Chat) or len(document.attachments) != 1:
            raise DataError(f"This model takes rows of one sound each. {HOW_TO_GIVE_SPEECH}")
        said = " ".join(text_of(each["content"]) for each in document.messages if each["role"] == "assistant").strip()
        if not said:
            raise DataError(f"{document.where} has no transcript to give the decoder. {HOW_TO_GIVE_SPEECH}")
        if tensors := self.features(document.attachments[0]):
            extras = Extras.of(tensors, partial(self.features, document.attachments[0]), **facts)
            yield self._decoding(self._transcript(said, document), length, extras)
        else:
            self.notify("warning", "Recordings that are longer than the model hears at once are dropped.")

    def features(self, recording: Attachment, may_cut: bool = False) -> dict[str, torch.Tensor]:
        """They are empty for a recording that is too long, since its transcript would say more than is heard."""
        extractor = _sound_features(self.processor)
        sound = recording.sound(extractor.sampling_rate)
        if len(sound) > getattr(extractor, "n_samples", len(sound)) and not may_cut:
            return {}
        output = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return {name: output[name] for name in output if name != "attention_mask"}

    def _transcript(self, said: str, chat: Chat) -> list[int]:
        tokenizer, said = self._cutting, self.mended(said[: _CHARACTERS_PER_TOKEN * (self._most or len(said))])
        if self._form.has_languages:
            if not (language := chat.language or self.tokenizer.language):
                self.notify("note", "Rows that have no column 'language' are taken to be in English.")
            try:
                tokenizer.set_prefix_tokens(re.split("[-_]", language or "en")[0], self.tokenizer.task or "transcribe")
            except ValueError:
                raise DataError(f"{chat.where}: the model does not know the language {language!r}.") from None
        return list(tokenizer(f" {said}", verbose=False)["input_ids"])


HOW_TO_GIVE_SPEECH = (
    "Pass a dataset with the columns 'audio' and 'text', or a folder in which each recording has a .txt file of the "
    "same name."
)


def encoder_for(
    given: Any, tokenizer: Callable[[], Any], processor: Callable[[], Any], form: RowForm, positions: int | None
) -> Encoder:
    if form.kind == "text" and not form.media:
        return Encoder(given, tokenizer)
    kind = {"text": MediaEncoder, "translation": TranslationEncoder, "speech": SpeechEncoder}.get(form.kind, RowEncoder)
    return kind(given, tokenizer, processor, form, positions)
