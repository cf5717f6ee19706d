"""Measures how far a checkpoint's predictions lie from the original's. Both models run one block at a time."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch

from workbench.data.options import DataOptions
from workbench.data.prepare import Needs, batches, prepare
from workbench.display import Summarised, Summary
from workbench.errors import DataError, ModelError, WorkbenchError, suggest
from workbench.formats.compressed_tensors.activations import activation_args
from workbench.formats.compressed_tensors.config import quantization_config
from workbench.formats.reading import activation_tensors
from workbench.models.devices import exact_products, pick_device, release_heap
from workbench.models.experts import Experts
from workbench.models.fake_quant import install_hooks, make_hooks
from workbench.models.runner import Batch, SequentialRunner, overflow_error, runner_for
from workbench.models.skeleton import Skeleton
from workbench.models.source import load_tokenizer, open_model
from workbench.units import format_perplexity

BATCH_TOKENS = 1024
LOGIT_TOKENS = 128
"""The number of positions whose logits are computed at a time."""
MOST_BYTES_ON_A_DEVICE = 1 << 28
"""One model's hidden states stay on the device up to this size, and wait in RAM beyond it."""
_LARGE_BLOCK_BYTES = 300_000_000
_ALTERNATIVES = 5

OnProgress = Callable[[int, int], None]
"""Is called with the number of steps that are done, and their total."""


@dataclass(frozen=True, repr=False)
class Quality(Summarised):
    """A compressed model's predictions against the original's, on held-out text."""

    kl: float
    """The mean KL divergence of the compressed model's next-token distribution from the original's, in nats."""
    perplexity: float
    base_perplexity: float
    top1: float
    """The share of positions at which both models find the same token most likely."""
    tokens: int
    text: str
    """Where the tokens came from."""

    def summary(self) -> Summary:
        facts = [
            ("KL divergence", f"{self.kl:.4f}, on {self.tokens:,} tokens from {self.text}"),
            ("Perplexity", f"{format_perplexity(self.base_perplexity)} to {format_perplexity(self.perplexity)}"),
            ("Same top token", f"{self.top1:.1%}"),
        ]
        return Summary("Quality against the original", facts)


class HeldOut:
    """Batches of held-out samples on their way through one model, block by block."""

    def __init__(self, runner: SequentialRunner, ids: Sequence[torch.Tensor]) -> None:
        self.runner, self.ids = runner, ids
        self.next_block = 0
        """The index of the next block to run."""
        width = runner.model.config.get_text_config().hidden_size
        size = sum(batch.numel() for batch in ids) * width * runner.module_loader.dtype.itemsize
        self._storage_device = runner.device if size <= MOST_BYTES_ON_A_DEVICE else torch.device("cpu")

    @classmethod
    def of(cls, runner: SequentialRunner, rows: Sequence[torch.Tensor]) -> Self:
        return cls(runner, batches(rows, None, BATCH_TOKENS))

    @property
    def runs_with_calibration(self) -> bool:
        """Whether to run them during calibration, which saves sending each block to an accelerator again.

        Calibration does not quantize activations, so this is only for an original that has none to quantize.
        """
        quantization = quantization_config(self.runner.module_loader.skeleton.checkpoint.config)
        return self._storage_device.type != "cpu" and not (quantization and activation_args(quantization))

    @cached_property
    def batches(self) -> list[Batch]:
        started = []
        for ids in self.ids:
            batch = self.runner.start(ids)
            batch.hidden = batch.hidden.to(self._storage_device)
            started.append(batch)
        return started

    def through_next_block(self) -> None:
        """Runs the next block, which the caller has loaded."""
        for batch in self.batches:
            batch.hidden = self.runner.run_on_device(self.next_block, batch).to(self._storage_device)
        self.next_block += 1

    def through_remaining_blocks(self) -> Iterator[int]:
        """Loads and runs each remaining block, and yields its index before it does."""
        quantize_activations(self.runner.module_loader.skeleton)
        while self.next_block < len(self.runner.blocks):
            yield self.next_block
            with _loaded_block(self.runner, self.next_block):
                self.through_next_block()
            release_heap()


def evaluate(
    folder: str | os.PathLike[str] | Any,
    base: Any,
    dataset: Any = None,
    *,
    device: Any = "auto",
    trust_remote_code: bool = False,
    **data_keywords: Any,
) -> Quality:
    """Compare a checkpoint with the model that it was made from, on `dataset` or the built-in held-out text."""
    known = [each.name for each in fields(DataOptions)]
    for name in data_keywords.keys() - known:
        raise WorkbenchError(f"There is no keyword {name!r}.{suggest(name, known) or ' Remove it.'}")
    device = pick_device(device)
    compressed, original = (open_model(model, None, trust_remote_code) for model in (folder, base))
    needs = data_needs(original, calibration=False, held_out=True)
    if compressed.model.config.get_text_config().vocab_size != needs.vocab_size:
        raise ModelError(f"{folder} and {original.checkpoint.name} differ in vocabulary. Give its original as base.")

    def tokenizer() -> Any:
        tokenizers = (load_tokenizer(skeleton.checkpoint, trust_remote_code) for skeleton in (original, compressed))
        return next((each for each in tokenizers if each is not None), None)

    data = prepare(DataOptions(dataset=dataset, **data_keywords), needs, tokenizer)
    if not data.held_out:
        raise DataError("There is no text to measure on. Pass a dataset, and a tokenizer if the model has none.")
    with torch.no_grad(), exact_products():
        held_out = HeldOut.of(runner_for(original, device), data.held_out)
        return measure_quality(runner_for(compressed, device), held_out, data.report.held_out_source)


def data_needs(skeleton: Skeleton, calibration: bool, held_out: bool, widest_input: int = 0) -> Needs:
    config = skeleton.model.config.get_text_config()
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or None  # Some give -1 for no limit.
    return Needs(calibration, held_out, config.hidden_size, widest_input, config.vocab_size, positions)


def measure_quality(
    compressed: SequentialRunner, original: HeldOut, text: str, progress: OnProgress = lambda done, total: None
) -> Quality:
    """Runs both models on the original's held-out samples. `text` says where those came from."""
    sums, tokens = [torch.zeros(4, device=compressed.device)], 0
    for _, targets, log_p, log_q in _predictions(compressed, original, progress):
        same_top = (log_p.argmax(-1) == log_q.argmax(-1)).sum().float()
        cross_entropy = -log_q.gather(-1, targets).sum()
        base_cross_entropy = -log_p.gather(-1, targets).sum()
        divergence = log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum()  # It overwrites both, to save memory.
        sums.append(torch.stack([divergence, cross_entropy, base_cross_entropy, same_top]))
        tokens += targets.numel()
    kl, loss, base_loss, top1 = (torch.stack(sums).cpu().double().sum(0) / max(tokens, 1)).tolist()
    if not math.isfinite(base_loss):
        raise overflow_error(original.runner)
    perplexity, base_perplexity = (math.exp(min(each, 700)) for each in (loss, base_loss))  # 710 would overflow.
    return Quality(max(kl, 0.0), perplexity, base_perplexity, top1, tokens, text)


def quantize_activations(skeleton: Skeleton) -> None:
    """Makes the model quantize its activations as transformers does, which leaves those inside fused experts alone."""
    checkpoint, model = skeleton.checkpoint, skeleton.model
    hooks = make_hooks(model, quantization_config(checkpoint.config), activation_tensors(checkpoint))
    experts = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Experts))
    install_hooks(model, [(name, hook) for name, hook in hooks if not name.startswith(experts)])


def loads_one_layer_at_a_time(block_bytes: int, device: torch.device) -> bool:
    """Tells whether a block is run with one layer in memory at a time. On a CPU, reading it again costs little."""
    return device.type == "cpu" and block_bytes > _LARGE_BLOCK_BYTES


def _loaded_block(runner: SequentialRunner, index: int) -> AbstractContextManager[object]:
    name, loader = runner.blocks[index], runner.module_loader
    weights = sum(parameter.numel() for parameter in runner.model.get_submodule(name).parameters())
    if loads_one_layer_at_a_time(weights * loader.dtype.itemsize, runner.device):
        # A block that uses a layer's weight without calling the layer gives NaN or fails, and is loaded whole.
        with loader.loaded_by_turns(name), suppress(RuntimeError):
            if runner.peek(index, runner.probe()).isfinite().all():
                return loader.loaded_by_turns(name)
    return loader.loaded(name)


class _Prediction(NamedTuple):
    """The log-probabilities of the original (p) and the compressed model (q) at a few positions of one batch."""

    batch_index: int
    targets: torch.Tensor  # (samples, positions, 1): the tokens that follow
    log_p: torch.Tensor  # (samples, positions, vocabulary)
    log_q: torch.Tensor


def _predictions(compressed: SequentialRunner, original: HeldOut, progress: OnProgress) -> Iterator[_Prediction]:
    teacher, student = original.runner, HeldOut(compressed, original.ids)
    blocks = len(teacher.blocks) + len(compressed.blocks)
    total = blocks + len(original.ids)
    for index in original.through_remaining_blocks():
        progress(index, total)
    for index in student.through_remaining_blocks():
        progress(len(teacher.blocks) + index, total)

    with teacher.keeping_head(), compressed.keeping_head():
        for index, (before, after) in enumerate(zip(original.batches, student.batches, strict=True)):
            progress(blocks + index, total)
            ids = before.ids.to(teacher.device)
            samples, length = ids.shape
            step = max(LOGIT_TOKENS // samples, 1)
            for start in range(0, length - 1, step):
                span = slice(start, min(start + step, length - 1))
                targets = ids[:, span.start + 1 : span.stop + 1, None]
                log_p = teacher.logits(before, span).float().log_softmax(-1)
                yield _Prediction(index, targets, log_p, compressed.logits(after, span).float().log_softmax(-1))
    progress(total, total)


@dataclass(frozen=True)
class Choice:
    """A token, and the probability that each model gives it at one position."""

    text: str
    original: float
    compressed: float


@dataclass(frozen=True)
class TokenScore:
    """How the two models compare at one token of a text."""

    token: Choice
    kl: float
    """The KL divergence of the compressed model's distribution from the original's, at this position."""
    same_top: bool
    """Whether both models find the same token most likely here."""
    alternatives: tuple[Choice, ...]
    """The compressed model's likeliest tokens."""


def score_tokens(
    compressed: SequentialRunner, original: SequentialRunner, samples: Sequence[Sequence[int]], tokenizer: Any
) -> list[list[TokenScore]]:
    """Returns a score for every token of each sample but its first, given the tokens before it."""
    texts = [_token_texts(tokenizer, sample) for sample in samples]
    scores: list[list[TokenScore]] = [[] for _ in samples]
    held_out = HeldOut(original, [torch.tensor([sample]) for sample in samples])
    for index, targets, log_p, log_q in _predictions(compressed, held_out, lambda done, total: None):
        targets, log_p, log_q = targets[0], log_p[0], log_q[0]
        kl = (log_p - log_q).mul_(log_p.exp()).sum(-1).clamp_(min=0).tolist()
        same_top = (log_p.argmax(-1) == log_q.argmax(-1)).tolist()
        # At each position, the token that follows and then the alternatives.
        shown = torch.cat([targets, log_q.topk(min(_ALTERNATIVES, log_q.shape[-1])).indices], dim=-1)
        p, q = log_p.gather(-1, shown).exp().tolist(), log_q.gather(-1, shown).exp().tolist()
        for position, ids in enumerate(shown.tolist()):
            text = texts[index][len(scores[index]) + 1]
            names = [text if each == ids[0] else tokenizer.decode([each]) for each in ids]
            token, *alternatives = map(Choice, names, p[position], q[position])
            scores[index].append(TokenScore(token, kl[position], same_top[position], tuple(alternatives)))
    return scores


def _token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Returns what each token adds to the text. Decoded alone, it would lose its space or be half a character."""
    texts, context, pending = [], 0, 0
    for end in range(1, len(ids) + 1):
        known, text = (tokenizer.decode(ids[context:stop]) for stop in (pending, end))
        if text.endswith("\ufffd") and end - pending < 4 and end < len(ids):
            texts.append("")
        else:
            texts.append(text[len(known) :])
            context, pending = pending, end
    return texts
