"""Generates the original's and a checkpoint's greedy answers to the same prompts, and scores where they disagree."""

import gc
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from workbench.api.answers import NEW_TOKENS, Answers, loading_for
from workbench.api.load import load
from workbench.api.prompts import continued, encode_prompt
from workbench.errors import WorkbenchError
from workbench.formats.writing import plain_bytes
from workbench.models.as_checkpoint import origin_of
from workbench.models.devices import capacities, exact_products, pick_device, release_cache
from workbench.models.processor import has_processor, load_processor
from workbench.models.runner import SequentialRunner, runner_for
from workbench.models.source import open_model
from workbench.models.tasks import Task, task_of
from workbench.planning.estimate import LIBRARY_BYTES
from workbench.planning.model_info import open_model_info
from workbench.planning.options import parse_options
from workbench.quality.evaluate import compared_outputs, score_tokens
from workbench.samples import Sample
from workbench.storage.adapter import with_base

_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
"""These override the checkpoint's own generation settings."""
_UNSUPPRESSED = {"suppress_tokens": None, "begin_suppress_tokens": None}
_LOADED_TOGETHER = {"both": [["original", "compressed"]], "one": [["original"], ["compressed"]], "neither": []}

OnUpdate = Callable[[str, list[Answers]], None]


def preview(
    folder: str | os.PathLike[str],
    base: str | os.PathLike[str],
    prompts: str | Sequence[str] = (),
    *,
    chat: bool = False,
    image: Any = None,
    audio: Any = None,
    max_new_tokens: int = NEW_TOKENS,
    device: Any = "auto",
    max_memory: Any = None,
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    on_update: OnUpdate | None = None,
) -> list[Answers]:
    """Have `base` and the checkpoint made from it answer each prompt, and score the original's answer token by token.

    Answering loads a model whole: both at once if they fit in the free memory and in `max_memory`, or else one after
    the other. If even one does not fit, there are no answers and the prompts' own tokens are scored. Scoring streams
    the models block by block.

    An `image` or an `audio` (a path, or anything that a row of data may hold) goes with every prompt, as a chat. A
    model that generates nothing answers with its label, its score or its embedding.

    `on_update` is called after each token, with what is going on and the answers so far.
    """
    has_media = image is not None or audio is not None
    prompts, torch_device = checked_prompts(prompts or [""] * has_media, max_new_tokens), pick_device(device)
    original = open_model_info(with_base(base, base_model), revision, trust_remote_code)
    compressed = open_model_info(folder, None, trust_remote_code)
    tokenizer, task = compressed.tokenizer, original.skeleton.task
    media = {"image": image, "audio": audio}
    encoded = [encode_prompt(task, tokenizer, lambda: compressed.processor, x, chat, **media) for x in prompts]

    def runners(samples: list[Sample]) -> tuple[SequentialRunner, SequentialRunner]:
        first, second = (runner_for(info.skeleton, torch_device, samples) for info in (compressed, original))
        return first, second

    if not task.predicts_next:
        with torch.no_grad(), exact_products():
            outputs = compared_outputs(*runners(encoded), encoded)
        return [_judged(task, tokenizer, *each) for each in zip(prompts, encoded, outputs, strict=True)]
    loading = loading_for(plain_bytes(compressed.skeleton.checkpoint), free_for_models(device, max_memory))
    _require_positions(task, encoded, 0 if loading == "neither" else max_new_tokens)

    def load_side(side: str) -> Any:
        source: Any = (original if side == "original" else compressed).skeleton.checkpoint.source
        return load(source, device_map_for(device), trust_remote_code=trust_remote_code)

    is_reply = chat or has_media or task.name != "generation"
    generation = _Generation(task, tokenizer, encoded, [Answers(prompt, is_reply) for prompt in prompts], on_update)
    for sides in _LOADED_TOGETHER[loading]:
        generation.report("Loading both models…" if len(sides) > 1 else f"Loading the {sides[0]} model…")
        generation.answer({side: load_side(side) for side in sides}, max_new_tokens)
        gc.collect()
        release_cache(torch_device)

    generation.report("Scoring each token…")
    samples = list(map(continued, encoded, generation.ids["original"]))
    with torch.no_grad(), exact_products():
        all_scores = score_tokens(*runners(samples), samples, tokenizer)
    scored = []
    for answers, sample, answer, scores in zip(
        generation.answers, samples, generation.ids["original"], all_scores, strict=True
    ):
        if loading == "neither":
            scored.append(replace(answers, tokens=tuple(scores), unscored=tokenizer.decode(sample.ids[:1])))
        else:
            scored.append(replace(answers, tokens=tuple(scores[len(scores) - len(answer) :])))
    return scored


def _judged(task: Task, tokenizer: Any, prompt: str, sample: Sample, outputs: tuple[torch.Tensor, ...]) -> Answers:
    original, compressed = (task.in_words(each, sample.ids, tokenizer) for each in outputs)
    damage = float(task.divergence(*outputs).mean())
    figure = f"Cosine {1 - damage:.4f}" if task.name == "embedding" else f"KL {max(damage, 0):.3g}"
    return Answers(prompt, True, original, compressed, figure=figure)


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    *,
    chat: bool = False,
    image: Any = None,
    audio: Any = None,
    **settings: Any,
) -> str:
    """Returns the text that follows `prompt` or, with `chat`, the reply to it. Other outputs are put in words."""
    folder = origin_of(model)
    task, processor = task_of(model, folder), partial(load_processor, model.config, folder)
    sample = encode_prompt(task, tokenizer, processor, prompt, chat, image=image, audio=audio)
    if task.predicts_next:
        return str(
            tokenizer.decode(_continuation(task, model, tokenizer, sample, **settings), skip_special_tokens=True)
        )
    with torch.no_grad():
        outputs = task.run(model, sample.alone(), _device_of(model), model.dtype)
    return task.in_words(outputs[0].float(), sample.ids, tokenizer)


def checked_prompts(prompts: str | Sequence[str], max_new_tokens: int) -> list[str]:
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise WorkbenchError("There is no prompt. Write a few words for the models to go on from.")
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise WorkbenchError(f"max_new_tokens={max_new_tokens!r} must be a whole number, 1 or more.")
    return prompts


def prompting_of(folder: Path) -> tuple[frozenset[str], bool]:
    """Returns which of "image" and "audio" a checkpoint takes and has a processor for, and whether it writes text."""
    with suppress(WorkbenchError):
        task = open_model(folder, weights=False).task
        return task.form.media if has_processor(folder) else frozenset(), task.predicts_next
    return frozenset(), True


def device_map_for(device: Any) -> Any:
    """Returns the `device_map` for loading on `device`. With "auto", what outgrows the GPU spills over to the CPU."""
    torch_device = pick_device(device)
    if torch_device.type == "cpu":
        return None
    return "auto" if device == "auto" else {"": torch_device}


def free_for_models(device: Any = "auto", max_memory: Any = None) -> int:
    """Returns the bytes that loaded models may take. With "auto", a model spreads over every GPU and the CPU."""
    free = {capacity.device: capacity.free_bytes for capacity in capacities()}
    options = parse_options({"device": pick_device(device), "max_memory": max_memory, "distributed": False})
    name = str(options.device)
    if options.max_ram:
        free["cpu"] = min(free["cpu"], max(options.max_ram - LIBRARY_BYTES, 0))
    if options.max_device_memory:
        free[name] = min(free[name], options.max_device_memory)
    # Apple's GPU has no memory of its own.
    return sum(free.values()) if device == "auto" and options.device.type != "mps" else free[name]


def _require_positions(task: Task, prompts: list[Sample], new_tokens: int) -> None:
    positions = task.max_positions
    longest = max(map(len, prompts))
    if positions and longest + new_tokens > positions:
        raise WorkbenchError(
            f"A prompt of {longest:,} tokens and {new_tokens:,} new ones exceed the model's {positions:,} positions. "
            "Shorten the prompt, or ask for fewer tokens."
        )


class _Generation:
    """The answers as they grow. A side is "original" or "compressed"."""

    def __init__(
        self, task: Task, tokenizer: Any, prompts: list[Sample], answers: list[Answers], on_update: OnUpdate | None
    ):
        self.answers = answers
        self.ids: dict[str, list[list[int]]] = {side: [[] for _ in prompts] for side in ("original", "compressed")}
        self._task, self._tokenizer, self._prompts, self._on_update = task, tokenizer, prompts, on_update

    def report(self, status: str) -> None:
        if self._on_update:
            self._on_update(status, list(self.answers))

    def answer(self, models: dict[str, Any], max_new_tokens: int) -> None:
        """Answers every prompt with each side's model. The models take turns, token by token."""
        for index in range(len(self._prompts)):
            steps = [self._extend(index, side, model, max_new_tokens) for side, model in models.items()]
            for _ in zip_longest(*steps):
                self.report("Generating…")

    def _extend(self, index: int, side: str, model: Any, max_new_tokens: int) -> Iterator[None]:
        ids, prompt = self.ids[side][index], self._prompts[index]
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        # The answer is decoded after the prompt's last token, or some tokenizers would drop its leading space.
        lead = decode(last := prompt.ids[-1:].tolist())
        for token in _stream_tokens(self._task, model, self._tokenizer, prompt, max_new_tokens):
            ids.append(token)
            text = decode(last + ids)
            text = text.removeprefix(lead) if text.startswith(lead) else decode(ids)
            self.answers[index] = replace(self.answers[index], **{side: text})
            yield


class _Abandoned(Exception):
    """Ends a generation whose tokens nobody takes any more."""


def _stream_tokens(task: Task, model: Any, tokenizer: Any, prompt: Sample, max_new_tokens: int) -> Iterator[int]:
    """Computes each token only when it is asked for, so that two models can take turns without sharing the cores."""
    tokens: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()
    go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    class Streamer:
        def put(self, ids: torch.Tensor) -> None:
            if ids.dim() == 1:  # The prompt comes first, as a matrix.
                tokens.put(int(ids))
                if not go_on.get():
                    raise _Abandoned

        def end(self) -> None:
            pass

    def work() -> None:
        try:
            _continuation(task, model, tokenizer, prompt, max_new_tokens=max_new_tokens, streamer=Streamer())
            tokens.put(None)
        except Exception as error:
            tokens.put(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        while (item := tokens.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            go_on.put(True)
    finally:
        go_on.put(False)
        thread.join()


def _continuation(task: Task, model: Any, tokenizer: Any, prompt: Sample, **settings: Any) -> list[int]:
    inputs = task.arguments(prompt.alone(), _device_of(model), model.dtype)
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    defaults = {"max_new_tokens": NEW_TOKENS, "pad_token_id": padding}
    if "input_ids" in inputs:
        defaults["attention_mask"] = torch.ones_like(inputs["input_ids"])
    write = model.generate
    if task.name == "transcription":  # Whisper's own `generate` hides the tokens that name the language and the task.
        from transformers import GenerationMixin

        write, defaults = partial(GenerationMixin.generate, model), defaults | _UNSUPPRESSED
    settings = defaults | _GREEDY | settings | {"return_dict_in_generate": False}
    return list(write(**inputs, tokenizer=tokenizer, **settings)[0, len(prompt) :].tolist())


def _device_of(model: Any) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device
