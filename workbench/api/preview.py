"""The original's and a checkpoint's greedy answers to the same prompts, and where the two models disagree."""

import gc
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch

from workbench.api.answers import NEW_TOKENS, Answers, Loading, loading_for
from workbench.api.load import load
from workbench.errors import WorkbenchError
from workbench.formats.forms import plain_bytes
from workbench.models.devices import capacities, exact_products, pick_device, release_cache
from workbench.models.runner import runner_for
from workbench.planning.estimate import LIBRARY_BYTES
from workbench.planning.model_info import ModelInfo, open_model_info
from workbench.planning.options import parse_options
from workbench.quality.evaluate import data_needs, score_tokens
from workbench.storage.source import Checkpoint

_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
"""These go before the checkpoint's own settings."""


class _Abandoned(Exception):
    """Ends a generation whose tokens nobody takes any more."""


def device_map_for(device: Any) -> Any:
    """Left to choose, a model that outgrows the GPU spills over to the CPU."""
    found = pick_device(device)
    return None if found.type == "cpu" else "auto" if device == "auto" else {"": found}


def checked_prompts(prompts: str | Sequence[str], max_new_tokens: int) -> list[str]:
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise WorkbenchError("There is no prompt. Write a few words for the models to go on from.")
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise WorkbenchError(f"max_new_tokens={max_new_tokens!r} must be a whole number, 1 or more.")
    return prompts


def encode_prompt(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if tokenizer is None:
        raise WorkbenchError("The checkpoint has no tokenizer. Copy its files there, or use result.model.generate.")
    if chat and not tokenizer.chat_template:
        raise WorkbenchError("The tokenizer has no chat template. Send the prompt as plain text, with chat=False.")
    if chat:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    if ids := tokenizer(prompt, add_special_tokens=not chat)["input_ids"]:
        return list(ids)
    raise WorkbenchError("The prompt is empty. Write a few words for the model to go on from.")


def generate(model: Any, tokenizer: Any, prompt: str, *, chat: bool = False, **settings: Any) -> str:
    """The text that follows `prompt`; with `chat`, the reply to it."""
    ids = _continuation(model, tokenizer, encode_prompt(tokenizer, prompt, chat), **settings)
    return str(tokenizer.decode(ids, skip_special_tokens=True))


def next_tokens(model: Any, tokenizer: Any, prompt: Sequence[int], max_new_tokens: int) -> Iterator[int]:
    """Each token is computed only when it is asked for, so two models can take turns without sharing the cores."""
    handed: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    class Streamer:
        def put(self, ids: torch.Tensor) -> None:
            if ids.dim() == 1:  # The prompt comes first, as a matrix.
                handed.put(int(ids))
                if not wanted.get():
                    raise _Abandoned

        def end(self) -> None:
            pass

    def work() -> None:
        try:
            _continuation(model, tokenizer, prompt, max_new_tokens=max_new_tokens, streamer=Streamer())
            handed.put(None)
        except Exception as error:
            handed.put(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        while (item := handed.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            wanted.put(True)
    finally:
        wanted.put(False)
        thread.join()


def _continuation(model: Any, tokenizer: Any, prompt: Sequence[int], **settings: Any) -> list[int]:
    ids = torch.tensor([prompt], device=model.device if model.device.type != "meta" else "cpu")
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    usual = {"max_new_tokens": NEW_TOKENS, "pad_token_id": padding, "attention_mask": torch.ones_like(ids)}
    output = model.generate(ids, tokenizer=tokenizer, **usual | _GREEDY | settings | {"return_dict_in_generate": False})
    return list(output[0, len(prompt) :].tolist())


OnUpdate = Callable[[str, list[Answers]], None]


def preview(
    folder: str | os.PathLike[str],
    base: str | os.PathLike[str],
    prompts: str | Sequence[str],
    *,
    chat: bool = False,
    max_new_tokens: int = NEW_TOKENS,
    device: Any = "auto",
    max_memory: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    on_update: OnUpdate | None = None,
) -> list[Answers]:
    """Have `base` and the checkpoint made from it answer each prompt, and score the original's answer token by token.

    Answering loads a model whole: both at once if they fit in the free memory and in `max_memory`, or else one after
    the other. If even one does not fit, there are no answers and the prompts' own tokens are scored. Scoring streams
    the models block by block.

    `on_update` is called after each token, with what is going on and the answers so far.
    """
    prompts, place = checked_prompts(prompts, max_new_tokens), pick_device(device)
    original = open_model_info(base, revision, trust_remote_code)
    compressed = open_model_info(folder, None, trust_remote_code)
    tokenizer = compressed.tokenizer
    rows = [encode_prompt(tokenizer, prompt, chat) for prompt in prompts]
    loading = loading_for(plain_bytes(compressed.skeleton.checkpoint), free_for_models(device, max_memory))
    _require_positions(original, rows, 0 if loading == "neither" else max_new_tokens)

    def loaded(checkpoint: Checkpoint) -> Any:
        return load(checkpoint.folder or checkpoint.name, device_map_for(device), trust_remote_code=trust_remote_code)

    session = _Session(tokenizer, rows, [Answers(prompt, chat) for prompt in prompts], on_update)
    sides = {"original": original.skeleton.checkpoint, "compressed": compressed.skeleton.checkpoint}
    for turn in _turns(loading):
        session.tell(f"Loading {'both models' if len(turn) > 1 else f'the {turn[0]} model'}…")
        session.answer({side: loaded(sides[side]) for side in turn}, max_new_tokens)
        gc.collect()
        release_cache(place)

    session.tell("Scoring each token…")
    texts = [prompt + answer for prompt, answer in zip(rows, session.tokens["original"], strict=True)]
    with torch.no_grad(), exact_products():
        scores = score_tokens(
            runner_for(compressed.skeleton, place), runner_for(original.skeleton, place), texts, tokenizer
        )
    if loading != "neither":
        scores = [found[len(prompt) - 1 :] for found, prompt in zip(scores, rows, strict=True)]
    opening = [tokenizer.decode(row[:1]) if loading == "neither" else "" for row in rows]
    return [
        replace(answers, tokens=tuple(found), unscored=first)
        for answers, found, first in zip(session.answers, scores, opening, strict=True)
    ]


def free_for_models(device: Any = "auto", max_memory: Any = None) -> int:
    """Left to choose, a model spreads over every GPU and the CPU. Apple's GPU has no memory of its own."""
    found = {capacity.device: capacity.free_bytes for capacity in capacities()}
    options = parse_options({"device": pick_device(device), "max_memory": max_memory, "distributed": False})
    place = options.device
    if options.max_ram:
        found["cpu"] = min(found["cpu"], max(options.max_ram - LIBRARY_BYTES, 0))
    if options.max_device_memory:
        found[str(place)] = min(found[str(place)], options.max_device_memory)
    return sum(found.values()) if device == "auto" and place.type != "mps" else found[str(place)]


def _turns(loading: Loading) -> list[list[str]]:
    return {"both": [["original", "compressed"]], "one": [["original"], ["compressed"]], "neither": []}[loading]


def _require_positions(info: ModelInfo, rows: list[list[int]], new_tokens: int) -> None:
    most, longest = data_needs(info.skeleton, False, False).max_positions, max(map(len, rows))
    if most and longest + new_tokens > most:
        raise WorkbenchError(
            f"A prompt of {longest:,} tokens and {new_tokens:,} new ones exceed the model's {most:,} positions. "
            "Shorten the prompt, or ask for fewer tokens."
        )


class _Session:
    """The answers as they grow."""

    def __init__(self, tokenizer: Any, rows: list[list[int]], answers: list[Answers], on_update: OnUpdate | None):
        self.answers = answers
        self.tokens: dict[str, list[list[int]]] = {side: [[] for _ in rows] for side in ("original", "compressed")}
        self._tokenizer, self._rows, self._on_update = tokenizer, rows, on_update

    def tell(self, doing: str) -> None:
        if self._on_update:
            self._on_update(doing, list(self.answers))

    def answer(self, models: dict[str, Any], max_new_tokens: int) -> None:
        for number in range(len(self._rows)):
            turns = [self._extend(number, side, model, max_new_tokens) for side, model in models.items()]
            for _ in zip_longest(*turns):
                self.tell("Generating…")

    def _extend(self, number: int, side: str, model: Any, max_new_tokens: int) -> Iterator[None]:
        ids, prompt = self.tokens[side][number], self._rows[number]
        # After the prompt's last token, or some tokenizers drop the answer's leading space.
        lead = self._tokenizer.decode(prompt[-1:], skip_special_tokens=True)
        for token in next_tokens(model, self._tokenizer, prompt, max_new_tokens):
            ids.append(token)
            text = self._tokenizer.decode(prompt[-1:] + ids, skip_special_tokens=True)
            text = text[len(lead) :] if text.startswith(lead) else self._tokenizer.decode(ids, skip_special_tokens=True)
            self.answers[number] = replace(self.answers[number], **{side: text})
            yield
