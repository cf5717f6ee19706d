"""A loaded model's greedy answer to a prompt, whole or a token at a time."""

import queue
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from workbench.engine.answers import NEW_TOKENS
from workbench.errors import WorkbenchError
from workbench.models.devices import pick_device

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
