"""Runs a model on batches of tokenized prompts: to write answers, to weigh choices, or to give labels."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workbench.accuracy.replies import answer_in
from workbench.accuracy.respondent import Loaded
from workbench.errors import WorkbenchError
from workbench.models.devices import release_cache

Ids = tuple[int, ...]

_ROWS_ON_A_CPU, _ROWS_ON_A_GPU = 16, 64
_ACTIVATION_BYTES = 64
"""About what one token holds within a block, for each of the model's hidden values."""
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_UNBIASED = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0, "use_cache": True}
_UNSET = dict.fromkeys(("temperature", "top_p", "top_k", "min_p", "max_length", "min_new_tokens", "stop_strings"))
_SETTINGS = _GREEDY | _UNBIASED | _UNSET
"""These override the checkpoint's own generation settings."""


@dataclass(frozen=True)
class Request:
    """One row, as the model is given it."""

    ids: Ids
    choices: tuple[Ids, ...] = ()
    """The tokens of each choice, which follow `ids`."""
    type_ids: Ids = ()
    opening: str = ""
    """The mark with which the prompt has begun the model's reasoning."""


class Method(ABC):
    """One way to get answers from a model. Each answer is a JSON value."""

    settings: object
    """What an answer depends on, beside the model and the request."""

    @abstractmethod
    def run(self, loaded: Loaded, requests: Sequence[Request]) -> list[Any]: ...

    def tokens(self, request: Request) -> int:
        """How many positions the request takes in a batch."""
        return len(request.ids)

    def bytes_per_token(self, model: Any) -> int:
        return int(_ACTIVATION_BYTES * model.config.get_text_config().hidden_size)

    def may_pad(self, model: Any) -> bool:
        return True

    def most_rows(self, loaded: Loaded) -> int:
        return _ROWS_ON_A_CPU if loaded.device.type == "cpu" else _ROWS_ON_A_GPU


def in_batches(
    method: Method, loaded: Loaded, requests: dict[str, Request], batch_size: int | None
) -> Iterator[dict[str, Any]]:
    """Yields the answers of each batch by key. The longest go first, so that a lack of memory shows at once."""
    keys = sorted(requests, key=lambda key: -method.tokens(requests[key]))
    most_rows, may_pad = batch_size or method.most_rows(loaded), method.may_pad(loaded.model)
    most_tokens = loaded.spare_bytes // 2 // method.bytes_per_token(loaded.model)
    done = 0
    while done < len(keys):
        longest = method.tokens(requests[keys[done]])
        batch = keys[done : done + max(min(most_rows, most_tokens // longest), 1)]
        batch = [key for key in batch if may_pad or method.tokens(requests[key]) == longest]
        try:
            with torch.no_grad():
                answers = method.run(loaded, [requests[key] for key in batch])
        except torch.OutOfMemoryError:
            answers = None  # Only beyond this block is the failed batch's memory free.
        if answers is not None:
            done += len(batch)
            yield dict(zip(batch, answers, strict=True))
        elif len(batch) > 1:
            most_tokens = len(batch) // 2 * longest
            release_cache(loaded.device)
        else:
            raise WorkbenchError(
                f"{loaded.device} ran out of memory on one row of {longest:,} tokens. Free it of other work, shorten "
                "the prompt or max_new_tokens, or pass device='cpu'."
            )


class Writing(Method):
    """Greedy generation. An answer is its text, and whether it ended by itself."""

    def __init__(self, tokenizer: Any, max_new_tokens: int, stops: Sequence[str]) -> None:
        self.settings = ["write", max_new_tokens, list(stops)]
        self._tokenizer, self._max_new_tokens, self._stops = tokenizer, max_new_tokens, stops
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self._special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}

    def tokens(self, request: Request) -> int:
        return len(request.ids) + self._max_new_tokens

    def bytes_per_token(self, model: Any) -> int:
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None), getattr(config, "num_key_value_heads", None)
        sharing = heads[0] / heads[1] if isinstance(heads[0], int) and isinstance(heads[1], int) and heads[1] else 1
        cache = 2 * getattr(config, "num_hidden_layers", 1) * config.hidden_size * model.dtype.itemsize / sharing
        return super().bytes_per_token(model) + int(cache)

    def may_pad(self, model: Any) -> bool:
        """A model that takes no positions would count the padding, or carry it in its state."""
        return bool(model.config.is_encoder_decoder) or _takes(model, "position_ids")

    def run(self, loaded: Loaded, requests: Sequence[Request]) -> list[Any]:
        from transformers import StoppingCriteriaList

        model, is_causal = loaded.model, not loaded.model.config.is_encoder_decoder
        own_ends = model.generation_config.eos_token_id
        ends = {*(own_ends if isinstance(own_ends, list) else [own_ends]), self._tokenizer.eos_token_id} - {None}
        padding = min(ends, default=0) if self._tokenizer.pad_token_id is None else self._tokenizer.pad_token_id
        inputs = _padded([request.ids for request in requests], padding, loaded.device, on_left=is_causal)
        start = inputs["input_ids"].shape[1] if is_causal else 1

        def answers(ids: torch.Tensor) -> list[tuple[str, bool]]:
            rows = zip(requests, ids[:, start:].tolist(), strict=True)
            return [self._answer(request, written, ends) for request, written in rows]

        def have_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([has_ended for _, has_ended in answers(ids)], device=ids.device)

        checks = StoppingCriteriaList([have_ended] if self._stops else [])
        tokens = {"max_new_tokens": self._max_new_tokens, "pad_token_id": padding, "eos_token_id": sorted(ends) or None}
        ids = model.generate(**inputs, **_SETTINGS, **tokens, stopping_criteria=checks)
        return [[self._without_special_tokens(answer), has_ended] for answer, has_ended in answers(ids)]

    def _answer(self, request: Request, written: list[int], ends: set[int]) -> tuple[str, bool]:
        """Special tokens are still in it, since the marks around reasoning may be such."""
        end = next((position for position, token in enumerate(written) if token in ends), None)
        text = self._tokenizer.decode(written[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        answer, is_stopped = answer_in(request.opening + text, self._stops)
        return answer, is_stopped or end is not None

    def _without_special_tokens(self, answer: str) -> str:
        for token in sorted(self._special, key=len, reverse=True):
            answer = answer.replace(token, "")
        return answer.strip()


class Weighing(Method):
    """An answer is the log-likelihood of each choice."""

    settings = "weigh"

    def tokens(self, request: Request) -> int:
        return len({choice[:-1] for choice in request.choices}) * (len(request.ids) + max(map(len, request.choices)))

    def bytes_per_token(self, model: Any) -> int:
        return super().bytes_per_token(model) + int(4 * model.config.get_text_config().vocab_size)

    def run(self, loaded: Loaded, requests: Sequence[Request]) -> list[Any]:
        """Choices that differ only in their last token, such as letters, share one pass."""
        passes = list(dict.fromkeys((request.ids, choice[:-1]) for request in requests for choice in request.choices))
        logits = dict(zip(passes, self._logits(loaded, passes), strict=True))

        def likelihood(prompt: Ids, choice: Ids) -> float:
            shares = logits[prompt, choice[:-1]].float().log_softmax(-1)
            return float(shares.gather(1, torch.tensor(choice, device=shares.device)[:, None]).sum())

        return [[likelihood(request.ids, choice) for choice in request.choices] for request in requests]

    def _logits(self, loaded: Loaded, passes: list[tuple[Ids, Ids]]) -> list[torch.Tensor]:
        """Returns the logits that predict each token of a choice. Padding on the right is never looked back at."""
        model, device = loaded.model, loaded.device
        if model.config.is_encoder_decoder:
            labels = _padded([(*begun, 0) for _, begun in passes], 0, device)["input_ids"]
            inputs = _padded([prompt for prompt, _ in passes], 0, device)
            logits = model(**inputs, **self._decoder_inputs(model, labels), use_cache=False).logits
            return [row[: len(begun) + 1] for row, (_, begun) in zip(logits, passes, strict=True)]
        inputs = _padded([prompt + begun for prompt, begun in passes], 0, device)
        width = inputs["input_ids"].shape[1]
        needed = width - min(len(prompt) for prompt, _ in passes) + 1
        kept = {"logits_to_keep": needed} if _takes(model, "logits_to_keep") else {}
        logits = model(**inputs, **kept, use_cache=False).logits
        starts = (len(prompt) - 1 - (width - logits.shape[1]) for prompt, _ in passes)
        return [row[at : at + len(begun) + 1] for row, at, (_, begun) in zip(logits, starts, passes, strict=True)]

    @staticmethod
    def _decoder_inputs(model: Any, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        first = model.generation_config.decoder_start_token_id
        first = model.generation_config.bos_token_id if first is None else first
        return {"decoder_input_ids": torch.nn.functional.pad(labels[:, :-1], (1, 0), value=first)}


class Labelling(Method):
    """An answer is the index of a classifier's likeliest label."""

    settings = "label"

    def may_pad(self, model: Any) -> bool:
        """A decoder finds a text's end by the padding's id, on which its config and its tokenizer may not agree."""
        return False

    def most_rows(self, loaded: Loaded) -> int:
        """A decoder without such an id refuses batches."""
        return 1 if loaded.model.config.get_text_config().pad_token_id is None else super().most_rows(loaded)

    def run(self, loaded: Loaded, requests: Sequence[Request]) -> list[Any]:
        inputs = _padded([request.ids for request in requests], 0, loaded.device)
        if requests[0].type_ids and _takes(loaded.model, "token_type_ids"):
            inputs["token_type_ids"] = torch.tensor([request.type_ids for request in requests], device=loaded.device)
        return list(loaded.model(**inputs).logits.argmax(-1).tolist())


def _takes(model: Any, keyword: str) -> bool:
    return keyword in inspect.signature(type(model).forward).parameters


def _padded(rows: Sequence[Ids], padding: int, device: torch.device, on_left: bool = False) -> dict[str, torch.Tensor]:
    tensors = [torch.tensor(row, device=device) for row in rows]
    pad, side = torch.nn.utils.rnn.pad_sequence, "left" if on_left else "right"
    mask = pad([torch.ones_like(row) for row in tensors], True, 0, side)
    return {"input_ids": pad(tensors, True, padding, side), "attention_mask": mask}
