"""How far a checkpoint's predictions lie from the original's. Both models run one block at a time."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import torch

from workbench.data.options import DataOptions
from workbench.data.prepare import Needs, batches, prepare
from workbench.display import Summarised, Summary
from workbench.errors import DataError, ModelError, WorkbenchError, suggest
from workbench.formats.dense import activation_args, activation_tensors, quantization_config
from workbench.models.activations import install_hooks, make_hooks
from workbench.models.devices import exact_products, pick_device, release_heap
from workbench.models.experts import Experts
from workbench.models.runner import Batch, SequentialRunner, overflow_error, runner_for
from workbench.models.skeleton import Skeleton
from workbench.models.source import load_tokenizer, open_model

BATCH_TOKENS = 1024
MOST_BYTES_ON_A_DEVICE = 1 << 28
"""Of one model's hidden states. More than that wait in RAM."""
_LARGE_BLOCK_BYTES = 300_000_000


class HeldOut:
    def __init__(self, runner: SequentialRunner, ids: Sequence[torch.Tensor]) -> None:
        self.runner, self.ids = runner, ids
        self.at = 0
        """The block before which the rows stand."""
        width = runner.model.config.get_text_config().hidden_size
        size = sum(batch.numel() for batch in ids) * width * runner.module_loader.dtype.itemsize
        self._place = runner.device if size <= MOST_BYTES_ON_A_DEVICE else torch.device("cpu")

    @classmethod
    def of(cls, runner: SequentialRunner, rows: Sequence[torch.Tensor]) -> Self:
        return cls(runner, batches(rows, None, BATCH_TOKENS))

    @property
    def can_go_along(self) -> bool:
        """With calibration, which saves sending each block to an accelerator again, but rounds no activations."""
        quantization = quantization_config(self.runner.module_loader.skeleton.checkpoint.config)
        return self._place.type != "cpu" and not (quantization and activation_args(quantization))

    @cached_property
    def batches(self) -> list[Batch]:
        found = []
        for ids in self.ids:
            found.append(batch := self.runner.start(ids))
            batch.hidden = batch.hidden.to(self._place)
        return found

    def through_next_block(self) -> None:
        """It is loaded."""
        for batch in self.batches:
            batch.hidden = self.runner.run_on_device(self.at, batch).to(self._place)
        self.at += 1

    def through_the_rest(self) -> Iterator[int]:
        """Yields each block's index before it is loaded."""
        round_activations(self.runner.module_loader.skeleton)
        while self.at < len(self.runner.blocks):
            yield self.at
            with _resident(self.runner, self.at):
                self.through_next_block()
            release_heap()


def is_read_by_turns(block_bytes: int, device: torch.device) -> bool:
    """On a CPU, reading a layer again for each batch costs little beside multiplying by it."""
    return device.type == "cpu" and block_bytes > _LARGE_BLOCK_BYTES


def _resident(runner: SequentialRunner, index: int) -> AbstractContextManager[object]:
    name, module_loader = runner.blocks[index], runner.module_loader
    weights = sum(parameter.numel() for parameter in runner.model.get_submodule(name).parameters())
    if is_read_by_turns(weights * module_loader.dtype.itemsize, runner.device):
        with module_loader.loaded_by_turns(name), suppress(RuntimeError):
            if runner.peek(index, runner.probe()).isfinite().all():
                return module_loader.loaded_by_turns(name)
    return module_loader.loaded(name)


def round_activations(skeleton: Skeleton) -> None:
    """As transformers does, which leaves the activations inside fused experts alone."""
    checkpoint, model = skeleton.checkpoint, skeleton.model
    hooks = make_hooks(model, quantization_config(checkpoint.config), activation_tensors(checkpoint))
    experts = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Experts))
    install_hooks(model, [(name, hook) for name, hook in hooks if not name.startswith(experts)])


LOGIT_TOKENS = 128

OnProgress = Callable[[int, int], None]


def _unwatched(done: int, total: int) -> None:
    pass


@dataclass(frozen=True, repr=False)
class Quality(Summarised):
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
            ("Perplexity", f"{self.base_perplexity:.2f} to {self.perplexity:.2f}"),
            ("Same top token", f"{self.top1:.1%}"),
        ]
        return Summary("Quality against the original", facts)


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
    place = pick_device(device)
    compressed, original = (open_model(model, None, trust_remote_code) for model in (folder, base))
    needs = data_needs(original, calibration=False, held_out=True)
    if data_needs(compressed, False, True).vocab_size != needs.vocab_size:
        raise ModelError(f"{folder} and {original.checkpoint.name} differ in vocabulary. Give its original as base.")

    def tokenizer() -> Any:
        found = (load_tokenizer(skeleton.checkpoint, trust_remote_code) for skeleton in (original, compressed))
        return next((one for one in found if one is not None), None)

    data = prepare(DataOptions(dataset=dataset, **data_keywords), needs, tokenizer)
    if not data.held_out:
        raise DataError("There is no text to measure on. Pass a dataset, and a tokenizer if the model has none.")
    with torch.no_grad(), exact_products():
        held_out = HeldOut.of(runner_for(original, place), data.held_out)
        return measure_quality(runner_for(compressed, place), held_out, data.report.held_out_source)


def data_needs(skeleton: Skeleton, calibration: bool, held_out: bool, widest_input: int = 0) -> Needs:
    config = skeleton.model.config.get_text_config()
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or None  # Some give -1 for no limit.
    return Needs(calibration, held_out, config.hidden_size, widest_input, config.vocab_size, positions)


def measure_quality(
    compressed: SequentialRunner, original: HeldOut, text: str, progress: OnProgress = _unwatched
) -> Quality:
    parts, count = [torch.zeros(4, device=compressed.device)], 0
    for _, wanted, p, q in predictions(compressed, original, progress):
        agreed = (p.argmax(-1) == q.argmax(-1)).sum().float()
        surprises = -q.gather(-1, wanted).sum(), -p.gather(-1, wanted).sum()
        parts.append(torch.stack([q.neg_().add_(p).mul_(p.exp_()).sum(), *surprises, agreed]))
        count += wanted.numel()
    kl, loss, base_loss, top1 = (torch.stack(parts).cpu().double().sum(0) / max(count, 1)).tolist()
    if not math.isfinite(base_loss):
        raise overflow_error(original.runner)
    return Quality(max(kl, 0.0), math.exp(min(loss, 700)), math.exp(min(base_loss, 700)), top1, count, text)


def predictions(
    compressed: SequentialRunner, original: HeldOut, progress: OnProgress = _unwatched
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few positions at a time: their batch's number, the tokens that follow them, and the log-probabilities of the
    original and of the compressed model."""
    own, runner = HeldOut(compressed, original.ids), original.runner
    blocks = len(runner.blocks) + len(compressed.blocks)
    total = blocks + len(original.ids)
    for done, held_out in ((0, original), (len(runner.blocks), own)):
        for index in held_out.through_the_rest():
            progress(done + index, total)

    with runner.keeping_head(), compressed.keeping_head():
        for number, (before, after) in enumerate(zip(original.batches, own.batches, strict=True)):
            progress(blocks + number, total)
            (height, length), ids = before.ids.shape, before.ids.to(runner.device)
            step = max(LOGIT_TOKENS // height, 1)
            for start in range(0, length - 1, step):
                span = slice(start, min(start + step, length - 1))
                wanted = ids[:, span.start + 1 : span.stop + 1, None]
                p = runner.logits(before, span).float().log_softmax(-1)
                yield number, wanted, p, compressed.logits(after, span).float().log_softmax(-1)
    progress(total, total)


_ALTERNATIVES = 5


@dataclass(frozen=True)
class Choice:
    """A token, and the probability that each model gives it at one position."""

    text: str
    original: float
    compressed: float


@dataclass(frozen=True)
class TokenScore:
    token: Choice
    kl: float
    """Of the compressed model's whole distribution from the original's, at this position."""
    same_top: bool
    """Whether both models find the same token most likely here."""
    alternatives: tuple[Choice, ...]
    """The compressed model's likeliest tokens."""


def score_tokens(
    compressed: SequentialRunner, original: SequentialRunner, rows: Sequence[Sequence[int]], tokenizer: Any
) -> list[list[TokenScore]]:
    """For each row, a score for every token but the first, given the tokens before it."""
    texts = [_pieces(tokenizer, row) for row in rows]
    scores: list[list[TokenScore]] = [[] for _ in rows]
    batches = [torch.tensor([row]) for row in rows]
    for number, wanted, p, q in predictions(compressed, HeldOut(original, batches)):
        p, q, wanted = p[0], q[0], wanted[0]
        kl = (p - q).mul_(p.exp()).sum(-1).clamp_(min=0).tolist()
        same = (p.argmax(-1) == q.argmax(-1)).tolist()
        shown = torch.cat([wanted, q.topk(min(_ALTERNATIVES, q.shape[-1])).indices], dim=-1)
        columns = shown.tolist(), p.gather(-1, shown).exp().tolist(), q.gather(-1, shown).exp().tolist()
        for divergence, agreed, ids, before, after in zip(kl, same, *columns, strict=True):
            own = texts[number][len(scores[number]) + 1]
            names = [own, *(own if other == ids[0] else tokenizer.decode([other]) for other in ids[1:])]
            token, *alternatives = map(Choice, names, before, after)
            scores[number].append(TokenScore(token, divergence, agreed, tuple(alternatives)))
    return scores


def _pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """What each token adds to the text. Decoded alone, it would lose its leading space, or be half a character."""
    pieces, context, pending = [], 0, 0
    for end in range(1, len(ids) + 1):
        known, text = (tokenizer.decode(ids[context:stop]) for stop in (pending, end))
        if text.endswith("\ufffd") and end - pending < 4 and end < len(ids):
            pieces.append("")
        else:
            pieces.append(text[len(known) :])
            context, pending = pending, end
    return pieces
