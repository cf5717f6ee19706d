"""Turns questions into the tokens that one model is given."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.accuracy.batches import Ids, Request
from workbench.accuracy.questions import Question
from workbench.accuracy.replies import opened_reasoning
from workbench.accuracy.respondent import Respondent
from workbench.data.chat_template import ChatTemplate, transcript
from workbench.data.documents import Chat
from workbench.errors import DataError, ModelError, first_line

Example = tuple[Question, str]
"""A question with the answer that a model is shown for it."""


def require_template(respondent: Respondent) -> None:
    if not respondent.tokenizer.chat_template:
        raise ModelError(f"The tokenizer of {respondent.name} has no chat template. Leave out the task's chat=True.")


class Prompter:
    """`chat` is None to use the chat template if there is one. `examples` go before each prompt."""

    def __init__(self, respondent: Respondent, chat: bool | None, examples: Sequence[Example]) -> None:
        if chat:
            require_template(respondent)
        self._tokenizer, self._examples = respondent.tokenizer, examples
        self._template = ChatTemplate(self._tokenizer)
        self.is_chat = bool(self._tokenizer.chat_template) if chat is None else chat
        self.is_causal = respondent.kind.name == "generation"

    def to_write(self, question: Question) -> Request:
        text = self._text(question)
        return Request(self._ids(text), opening=opened_reasoning(text)[0])

    def to_weigh(self, question: Question, choices: Sequence[str]) -> Request:
        """A choice follows the prompt at once, so any reasoning is switched off or closed."""
        text = self._text(question, enable_thinking=False)
        if not self.is_causal:
            targets = self._tokenizer(text_target=list(choices), verbose=False)["input_ids"]
            return Request(self._ids(text), tuple(map(tuple, targets)))
        if closing := opened_reasoning(text)[1]:
            text += f"{closing}\n\n"
        prompt = self._ids(text)
        # A choice's first token depends on what it follows, so each is tokenized together with the prompt.
        wholes = [self._ids(text + choice if self.is_chat else _joined(text, choice)) for choice in choices]
        shared = min(_shared_length(prompt, whole[:-1]) for whole in wholes)
        if not shared:
            raise DataError(f"{question.where}: the prompt is too short for a choice to follow it. Write more.")
        return Request(prompt[:shared], tuple(whole[shared:] for whole in wholes))

    def _text(self, question: Question, **arguments: Any) -> str:
        if not self.is_chat:
            solved = (_joined(_as_plain_text(example), answer) for example, answer in self._examples)
            return "\n\n".join([*solved, _as_plain_text(question)])
        chat = self._with_examples(question.chat)
        arguments |= chat.template_arguments | {"add_generation_prompt": True}
        remedy = "Change the row, or pass chat=False."
        try:
            text, dropped = self._template.render(replace(chat, template_arguments=arguments))
        except Exception as error:  # A template is a program of its own, and may raise anything.
            raise DataError(f"{question.where}: the chat template fails ({first_line(error)}). {remedy}") from error
        if lost := [kind for kind in dropped if kind != "reasoning"]:
            raise DataError(f"{question.where} has {lost[0]}, which the chat template leaves out. {remedy}")
        return text

    def _with_examples(self, chat: Chat) -> Chat:
        turns = [
            message
            for example, answer in self._examples
            for message in (*example.chat.messages, {"role": "assistant", "content": answer})
            if message["role"] != "system"
        ]
        start = int(chat.messages[0]["role"] == "system")
        return replace(chat, messages=[*chat.messages[:start], *turns, *chat.messages[start:]])

    def _ids(self, text: str) -> Ids:
        """A template writes the special tokens itself. A tokenizer's end token would close a prompt that goes on."""
        ids = self._tokenizer(text, add_special_tokens=not self.is_chat, verbose=False)["input_ids"]
        is_closed = self.is_causal and not self.is_chat and len(ids) > 1 and ids[-1] == self._tokenizer.eos_token_id
        return tuple(ids[:-1] if is_closed and not text.endswith(self._tokenizer.eos_token) else ids)


def to_label(respondent: Respondent, question: Question) -> Request:
    """Two columns go in as a pair. A long text is cut, as it is wherever classifiers are used."""
    texts = question.parts if len(question.parts) == 2 else [question.text]
    positions = respondent.kind.max_positions
    encoded = respondent.tokenizer(*texts, truncation=bool(positions), max_length=positions)
    return Request(tuple(encoded["input_ids"]), type_ids=tuple(encoded.get("token_type_ids", ())))


def _as_plain_text(question: Question) -> str:
    return question.text if question.is_plain else f"{transcript(question.chat)}\nAssistant:"


def _joined(prompt: str, answer: str) -> str:
    return prompt + answer if prompt[-1].isspace() else f"{prompt} {answer}"


def _shared_length(first: Ids, second: Ids) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))
