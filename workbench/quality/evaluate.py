"""How far a checkpoint's predictions lie from the original's. Both models are walked one block at a time."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields
from typing import Any

import torch

from workbench.checkpoint.dense import activation_tensors, quantization_config
from workbench.data.batching import batches
from workbench.data.options import DataOptions
from workbench.data.prepare import Needs, prepare
from workbench.display import Summarised, Summary
from workbench.errors import DataError, ModelError, WorkbenchError, suggest
from workbench.models.activations import install_hooks, make_hooks
from workbench.models.devices import exact_products, pick_device, release_heap
from workbench.models.experts import Experts
from workbench.models.opening import load_tokenizer, open_model
from workbench.models.skeleton import Skeleton
from workbench.models.walk import Walk, walk_of

LOGIT_TOKENS = 128
BATCH_TOKENS = 1024
_LARGE_BLOCK_BYTES = 300_000_000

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
        return measure_quality(
            walk_of(compressed, place), walk_of(original, place), data.held_out, data.report.held_out_source
        )


def data_needs(skeleton: Skeleton, calibration: bool, held_out: bool, widest_input: int = 0) -> Needs:
    config = skeleton.model.config.get_text_config()
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or None  # Some give -1 for no limit.
    return Needs(calibration, held_out, config.hidden_size, widest_input, config.vocab_size, positions)


def measure_quality(
    compressed: Walk, original: Walk, rows: Sequence[torch.Tensor], text: str, progress: OnProgress = _unwatched
) -> Quality:
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for _, wanted, p, q in predictions(compressed, original, batches(rows, None, BATCH_TOKENS), progress):
        agreed = (p.argmax(-1) == q.argmax(-1)).sum().float()
        surprises = -q.gather(-1, wanted).sum(), -p.gather(-1, wanted).sum()
        sums += torch.stack([q.neg_().add_(p).mul_(p.exp_()).sum(), *surprises, agreed]).cpu()
        count += wanted.numel()
    kl, loss, base_loss, top1 = (sums / max(count, 1)).tolist()
    return Quality(max(kl, 0.0), math.exp(min(loss, 700)), math.exp(min(base_loss, 700)), top1, count, text)


def predictions(
    compressed: Walk, original: Walk, token_batches: Sequence[torch.Tensor], progress: OnProgress = _unwatched
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few positions at a time: their batch's number, the tokens that follow them, and the log-probabilities of the
    original and of the compressed model."""
    blocks = len(original.blocks) + len(compressed.blocks)
    total = blocks + len(token_batches)
    passed = []
    for done, walk in ((0, original), (len(original.blocks), compressed)):
        round_activations(walk.residency.skeleton)
        passed.append([walk.start(ids) for ids in token_batches])
        for index in range(len(walk.blocks)):
            progress(done + index, total)
            with _resident(walk, index):
                for batch in passed[-1]:
                    batch.hidden = walk.run(index, batch)
            release_heap()

    for number, (before, after) in enumerate(zip(*passed, strict=True)):
        progress(blocks + number, total)
        height, length = before.ids.shape
        step = max(LOGIT_TOKENS // height, 1)
        for start in range(0, length - 1, step):
            span = slice(start, min(start + step, length - 1))
            wanted = before.ids[:, span.start + 1 : span.stop + 1, None].to(original.device)
            p = original.logits(before, span).float().log_softmax(-1)
            yield number, wanted, p, compressed.logits(after, span).float().log_softmax(-1)
    progress(total, total)


def is_read_by_turns(block_bytes: int, device: torch.device) -> bool:
    """On a CPU, reading a layer again for each batch costs little beside multiplying by it."""
    return device.type == "cpu" and block_bytes > _LARGE_BLOCK_BYTES


def _resident(walk: Walk, index: int) -> AbstractContextManager[object]:
    name, residency = walk.blocks[index], walk.residency
    weights = sum(parameter.numel() for parameter in walk.model.get_submodule(name).parameters())
    if is_read_by_turns(weights * residency.dtype.itemsize, walk.device):
        with residency.loaded_by_turns(name), suppress(RuntimeError):
            if walk.peek(index, walk.probe()).isfinite().all():
                return residency.loaded_by_turns(name)
    return residency.loaded(name)


def round_activations(skeleton: Skeleton) -> None:
    """As transformers does, which leaves the activations inside fused experts alone."""
    checkpoint, model = skeleton.checkpoint, skeleton.model
    hooks = make_hooks(model, quantization_config(checkpoint.config), activation_tensors(checkpoint))
    experts = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Experts))
    install_hooks(model, [(name, hook) for name, hook in hooks if not name.startswith(experts)])
