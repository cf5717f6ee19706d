"""Turns a prompt, perhaps with an image or a recording, into what a model of any task is given."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.data.documents import Chat, Pair
from workbench.data.media import WORDS, Attachment
from workbench.data.prepare import DEFAULT_LENGTH
from workbench.data.task_encoders import MediaEncoder, RowEncoder, SpeechEncoder
from workbench.data.task_rows import REQUESTS
from workbench.errors import WorkbenchError
from workbench.models.tasks import Task
from workbench.samples import Extras, Sample

PAIR_SEPARATOR = " | "
"""It parts a prompt for a model that compares two texts."""


def encode_prompt(
    task: Task, tokenizer: Any, processor: Callable[[], Any], prompt: str, chat: bool, **media: Any
) -> Sample:
    """`media` are an `image` and an `audio`, each None or anything that a row may hold."""
    if tokenizer is None:
        raise WorkbenchError("The checkpoint has no tokenizer. Copy its files there, or use result.model.generate.")
    form, attachments = task.form, []
    for kind, value in media.items():
        if value is not None and kind not in form.media:
            raise WorkbenchError(f"This model does not take {WORDS[kind]}. Leave {kind} out.")
        attachments += [] if value is None else [Attachment.of(kind, value, "The prompt")]
    arguments = None, lambda: tokenizer, processor, form, task.max_positions
    if form.kind == "speech":
        if not attachments:
            raise WorkbenchError("This model transcribes speech. Give it a recording, with audio=.")
        features = SpeechEncoder(*arguments).features(attachments[0], may_cut=True)
        return Sample(torch.tensor([form.decoder_start]), Extras.of(features, has_media=True))
    if attachments:
        parts: list[Any] = [{"type": each.kind, "attachment": each} for each in attachments]
        parts.append({"type": "text", "text": prompt or REQUESTS[attachments[0].kind]})
        tensors = MediaEncoder(*arguments).process(Chat([{"role": "user", "content": parts}], "The prompt"))
        return Sample(tensors.pop("input_ids")[0], Extras.of(tensors, has_media=True))
    if form.is_by_row:
        first, separator, second = prompt.partition(PAIR_SEPARATOR)
        if form.kind == "pair" and not separator:
            raise WorkbenchError(f"This model reads two texts. Write the prompt as 'question{PAIR_SEPARATOR}passage'.")
        document = Pair(first, second) if separator and form.kind in ("pair", "labelled") else prompt
        encoder = RowEncoder(*arguments)
        encoder.masks = False
        return next(encoder.windows(document, task.max_positions or DEFAULT_LENGTH))
    ids = torch.tensor(_token_ids(tokenizer, prompt, chat))
    if form.kind == "translation":
        return Sample(torch.tensor([form.decoder_start]), Extras.of({"input_ids": ids[None]}))
    return Sample(ids)


def continued(prompt: Sample, answer: list[int]) -> Sample:
    """The prompt with an answer after it. Inputs that mark the image's tokens get a mark of text for each new one."""
    ids = torch.cat([prompt.ids, torch.tensor(answer, dtype=torch.int64)])
    if not prompt.extras:
        return Sample(ids)
    tensors = {
        name: torch.nn.functional.pad(tensor, (0, len(answer))) if name.endswith("token_type_ids") else tensor
        for name, tensor in prompt.extras.read().items()
    }
    return Sample(ids, Extras.of(tensors, has_media=prompt.has_media))


def _token_ids(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat and not tokenizer.chat_template:
        raise WorkbenchError("The tokenizer has no chat template. Send the prompt as plain text, with chat=False.")
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    if ids := tokenizer(prompt, add_special_tokens=not chat)["input_ids"]:
        return list(ids)
    raise WorkbenchError("The prompt is empty. Write a few words for the model to go on from.")
