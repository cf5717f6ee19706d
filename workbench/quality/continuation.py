"""A short text from a cut model and from its original, written one block at a time.

A cut model can keep its scores on multiple choice and yet write nonsense, so its result shows what it writes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from workbench.models.reshaped import fresh
from workbench.models.runner import SequentialRunner, runner_for
from workbench.models.skeleton import Skeleton
from workbench.quality.evaluate import loaded_block, quantize_activations
from workbench.samples import Samples

PROMPT = "The best way to learn a new language is"
_MOST_TOKENS, _LEAST_TOKENS = 20, 8
_MOST_BYTES_READ = 200e9
"""Each token reads all the weights again."""


@dataclass(frozen=True)
class Continuation:
    """Both models' greedy continuations of a built-in prompt."""

    prompt: str
    compressed: str
    original: str

    def facts(self) -> list[tuple[str, str]]:
        texts = {"It writes": self.compressed, "The original writes": self.original}
        return [(label, " ".join(f"{self.prompt}{text}…".split())) for label, text in texts.items()]


def continuation(
    compressed: Skeleton, original: Skeleton, tokenizer: Any, device: torch.device, tick: Callable[[], None]
) -> Continuation | None:
    """It is None for a model that writes no text, or that is too large to read so often."""
    size = sum(tensor.nbytes for tensor in original.weights.values())
    count = min(int(_MOST_BYTES_READ / size), _MOST_TOKENS)
    if tokenizer is None or original.task.name != "generation" or count < _LEAST_TOKENS:
        return None
    prompt, texts = tokenizer(PROMPT)["input_ids"], []
    if not prompt or max(prompt) >= original.model.config.get_text_config().vocab_size:
        return None
    count = min(count, (original.task.max_positions or 1 << 20) - len(prompt))
    for skeleton in (compressed, original):
        ids, runner = list(prompt), runner_for(fresh(skeleton), device)
        quantize_activations(runner.module_loader.skeleton)
        while len(ids) < len(prompt) + count and (ids[-1] != tokenizer.eos_token_id or ids == prompt):
            tick()
            ids.append(_next_token(runner, ids, len(tokenizer)))
        start, whole = (tokenizer.decode(each, skip_special_tokens=True) for each in (prompt, ids))
        texts.append(whole.removeprefix(start))
    return Continuation(PROMPT, *texts)


def _next_token(runner: SequentialRunner, ids: list[int], known: int) -> int:
    batch = runner.start(Samples(torch.tensor([ids])))
    for index in range(len(runner.blocks)):
        with loaded_block(runner, index):
            batch.hidden = runner.run_on_device(index, batch)
    return int(runner.logits(batch, slice(len(ids) - 1, len(ids)))[0, -1, :known].argmax())
