"""How far a checkpoint's predictions lie from the original's. Both models are walked one block at a time."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch

from workbench.data.options import DataOptions
from workbench.data.prepare import Needs, prepare
from workbench.display import Summarised, Summary
from workbench.errors import DataError, ModelError, WorkbenchError, suggest
from workbench.models.devices import exact_products, pick_device
from workbench.models.opening import load_tokenizer, open_model
from workbench.models.skeleton import Skeleton
from workbench.models.walk import Walk, overflow_error, walk_of
from workbench.quality.held_out import HeldOut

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
        held_out = HeldOut.of(walk_of(original, place), data.held_out)
        return measure_quality(walk_of(compressed, place), held_out, data.report.held_out_source)


def data_needs(skeleton: Skeleton, calibration: bool, held_out: bool, widest_input: int = 0) -> Needs:
    config = skeleton.model.config.get_text_config()
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or None  # Some give -1 for no limit.
    return Needs(calibration, held_out, config.hidden_size, widest_input, config.vocab_size, positions)


def measure_quality(compressed: Walk, original: HeldOut, text: str, progress: OnProgress = _unwatched) -> Quality:
    parts, count = [torch.zeros(4, device=compressed.device)], 0
    for _, wanted, p, q in predictions(compressed, original, progress):
        agreed = (p.argmax(-1) == q.argmax(-1)).sum().float()
        surprises = -q.gather(-1, wanted).sum(), -p.gather(-1, wanted).sum()
        parts.append(torch.stack([q.neg_().add_(p).mul_(p.exp_()).sum(), *surprises, agreed]))
        count += wanted.numel()
    kl, loss, base_loss, top1 = (torch.stack(parts).cpu().double().sum(0) / max(count, 1)).tolist()
    if not math.isfinite(base_loss):
        raise overflow_error(original.walk)
    return Quality(max(kl, 0.0), math.exp(min(loss, 700)), math.exp(min(base_loss, 700)), top1, count, text)


def predictions(
    compressed: Walk, original: HeldOut, progress: OnProgress = _unwatched
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few positions at a time: their batch's number, the tokens that follow them, and the log-probabilities of the
    original and of the compressed model."""
    own, walk = HeldOut(compressed, original.ids), original.walk
    blocks = len(walk.blocks) + len(compressed.blocks)
    total = blocks + len(original.ids)
    for done, held_out in ((0, original), (len(walk.blocks), own)):
        for index in held_out.through_the_rest():
            progress(done + index, total)

    with walk.keeping_head(), compressed.keeping_head():
        for number, (before, after) in enumerate(zip(original.batches, own.batches, strict=True)):
            progress(blocks + number, total)
            (height, length), ids = before.ids.shape, before.ids.to(walk.device)
            step = max(LOGIT_TOKENS // height, 1)
            for start in range(0, length - 1, step):
                span = slice(start, min(start + step, length - 1))
                wanted = ids[:, span.start + 1 : span.stop + 1, None]
                p = walk.logits(before, span).float().log_softmax(-1)
                yield number, wanted, p, compressed.logits(after, span).float().log_softmax(-1)
    progress(total, total)
