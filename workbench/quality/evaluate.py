"""Measures how far a checkpoint's predictions lie from the original's. Both models run one block at a time."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self

import torch

from workbench.data.options import DataOptions
from workbench.data.prepare import Needs, batches, prepare
from workbench.errors import DataError, ModelError, WorkbenchError, suggest
from workbench.formats.compressed_tensors.activations import activation_args
from workbench.formats.compressed_tensors.config import quantization_config
from workbench.formats.reading import activation_tensors, quantization_of
from workbench.models.devices import exact_products, pick_device, release_heap
from workbench.models.experts import Experts
from workbench.models.fake_quant import install_hooks, make_hooks
from workbench.models.processor import load_processor
from workbench.models.runner import Batch, SequentialRunner, overflow_error, runner_for
from workbench.models.skeleton import Skeleton
from workbench.models.source import load_tokenizer, open_model
from workbench.quality.figures import NEIGHBOURS, Quality
from workbench.samples import Sample, Samples
from workbench.storage.adapter import with_base

BATCH_TOKENS = 1024
LOGIT_TOKENS = 128
"""The number of positions whose logits are computed at a time."""
MOST_BYTES_ON_A_DEVICE = 1 << 28
"""One model's hidden states stay on the device up to this size, and wait in RAM beyond it."""
_LARGE_BLOCK_BYTES = 300_000_000
_ALTERNATIVES = 5

OnProgress = Callable[[int, int], None]
"""Is called with the number of steps that are done, and their total."""


class HeldOut:
    """Batches of held-out samples on their way through one model, block by block."""

    def __init__(self, runner: SequentialRunner, inputs: Sequence[Samples]) -> None:
        self.runner, self.inputs = runner, inputs
        self.next_block = 0
        """The index of the next block to run."""
        width = runner.model.config.get_text_config().hidden_size
        size = sum(each.positions for each in inputs) * width * runner.module_loader.dtype.itemsize
        self._storage_device = runner.device if size <= MOST_BYTES_ON_A_DEVICE else torch.device("cpu")

    @classmethod
    def of(cls, runner: SequentialRunner, rows: Sequence[Sample]) -> Self:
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
        with self.runner.keeping_towers(any(each.has_media for each in self.inputs)):
            for samples in self.inputs:
                batch = self.runner.start(samples)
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
    base_model: str | os.PathLike[str] | None = None,
    **data_keywords: Any,
) -> Quality:
    """Compare a checkpoint with the model that it was made from, on `dataset` or the built-in held-out text.

    If `base` is an adapter whose own base has moved, `base_model` names that.
    """
    known = [each.name for each in fields(DataOptions)]
    for name in data_keywords.keys() - known:
        raise WorkbenchError(f"There is no keyword {name!r}.{suggest(name, known) or ' Remove it.'}")
    device = pick_device(device)
    compressed, original = (
        open_model(model, None, trust_remote_code) for model in (folder, with_base(base, base_model))
    )
    needs = data_needs(original, calibration=False, held_out=True)
    if compressed.model.config.get_text_config().vocab_size != needs.vocab_size:
        raise ModelError(f"{folder} and {original.checkpoint.name} differ in vocabulary. Give its original as base.")
    if compressed.task.title != original.task.title:
        tasks = f"for {compressed.task.title}, and {original.checkpoint.name} for {original.task.title}"
        raise ModelError(f"{compressed.checkpoint.name} is {tasks}. Give its original as base.")

    def tokenizer() -> Any:
        tokenizers = (load_tokenizer(skeleton.checkpoint, trust_remote_code) for skeleton in (original, compressed))
        return next((each for each in tokenizers if each is not None), None)

    def processor() -> Any:
        found = (load_processor(x.model.config, x.checkpoint.folder, trust_remote_code) for x in (original, compressed))
        return next((each for each in found if each is not None), None)

    data = prepare(DataOptions(dataset=dataset, **data_keywords), needs, tokenizer, processor)
    if not data.held_out and needs.form.kind == "speech":
        raise DataError(data.notices[0].message)
    if not data.held_out:
        raise DataError("There is no text to measure on. Pass a dataset, and a tokenizer if the model has none.")
    with torch.no_grad(), exact_products():
        held_out = HeldOut.of(runner_for(original, device, data.held_out), data.held_out)
        return measure_quality(runner_for(compressed, device, data.held_out), held_out, data.report.held_out_source)


def data_needs(skeleton: Skeleton, calibration: bool, held_out: bool, widest_input: int = 0) -> Needs:
    config, task = skeleton.model.config.get_text_config(), skeleton.task
    sizes = config.hidden_size, widest_input, config.vocab_size, task.max_positions
    return Needs(calibration, held_out, *sizes, form=task.form)


def measure_quality(
    compressed: SequentialRunner, original: HeldOut, text: str, progress: OnProgress = lambda done, total: None
) -> Quality:
    """Runs both models on the original's held-out samples. `text` says where those came from."""
    task = original.runner.task
    outputs: Iterable[_Outputs] = _outputs(compressed, original, progress)
    if task.name == "embedding":
        figures = _of_embeddings(*(torch.cat(side)[:, 0].cpu() for side in _sides(outputs)))
    elif task.name == "reranking":
        outputs = list(outputs)
        order = _order_agreement(*(torch.cat(side)[:, 0, 1].cpu() for side in _sides(outputs)))
        figures = _of_distributions(outputs) | {"top1": None, "order_agreement": order}
    else:
        figures = _of_distributions(outputs)
    if not figures.pop("is_original_finite"):
        raise overflow_error(original.runner)
    content = b"".join(x.ids.numpy().tobytes() + (x.extras.digest if x.extras else b"") for x in original.inputs)
    usual: dict[str, Any] = dict.fromkeys(("kl", "perplexity", "base_perplexity", "top1"))
    usual["tokens"] = sum(each.ids.numel() for each in original.inputs)
    return Quality(
        **usual | figures,
        text=text,
        task=task.name,
        rows=sum(map(len, original.inputs)),
        fingerprint=hashlib.sha256(content).hexdigest()[:16],
        quantized_original=quantization_of(original.runner.module_loader.skeleton.checkpoint),
    )


def _of_distributions(outputs: Iterable["_Outputs"]) -> dict[str, Any]:
    sums, positions, has_targets = [], 0, False
    for _, targets, before, after in outputs:
        log_p, log_q = (logits.sub_(logits.logsumexp(-1, keepdim=True)) for logits in (before, after))
        same_top = (log_p.argmax(-1) == log_q.argmax(-1)).sum().float()
        has_targets = targets is not None
        targets = log_p.argmax(-1, keepdim=True) if targets is None else targets
        cross_entropy = -log_q.gather(-1, targets).sum()
        base_cross_entropy = -log_p.gather(-1, targets).sum()
        divergence = log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum()  # It overwrites both, to save memory.
        sums.append(torch.stack([divergence, cross_entropy, base_cross_entropy, same_top]))
        positions += targets.numel()
    totals = torch.stack(sums).cpu().double().sum(0) if sums else torch.zeros(4)
    kl, loss, base_loss, top1 = (totals / max(positions, 1)).tolist()
    figures = {"kl": max(kl, 0.0), "top1": top1, "is_original_finite": math.isfinite(base_loss)}
    if has_targets:
        perplexity, base_perplexity = (math.exp(min(each, 700)) for each in (loss, base_loss))  # 710 would overflow.
        figures |= {"perplexity": perplexity, "base_perplexity": base_perplexity, "tokens": positions}
    return figures


def _sides(outputs: Iterable["_Outputs"]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    pairs = [(each.original, each.compressed) for each in outputs]
    return [before for before, _ in pairs], [after for _, after in pairs]


def _of_embeddings(before: torch.Tensor, after: torch.Tensor) -> dict[str, Any]:
    """Both are of unit length. With few rows, fewer neighbours count, or all rows would be everyone's."""
    figures: dict[str, Any] = {"is_original_finite": bool(before.isfinite().all())}
    figures["cosine"] = min(float((before.double() * after).sum(-1).mean()), 1.0)
    if count := min(NEIGHBOURS, (len(before) - 1) // 2):
        first, second = ((x @ x.T).fill_diagonal_(-torch.inf).topk(count).indices for x in (before, after))
        figures["neighbour_overlap"] = float((first[:, :, None] == second[:, None]).any(-1).double().mean())
    return figures


def _order_agreement(before: torch.Tensor, after: torch.Tensor) -> float | None:
    is_above = before[:, None] > before
    return float((after[:, None] > after)[is_above].double().mean()) if is_above.any() else None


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
            if runner.peek(index, runner.probe(index)).isfinite().all():
                return loader.loaded_by_turns(name)
    return loader.loaded(name)


class _Outputs(NamedTuple):
    """Both models' outputs in fp32 at a few positions of one batch, of shape (samples, positions, values)."""

    batch_index: int
    targets: torch.Tensor | None
    """The tokens that follow, of shape (samples, positions, 1), if the task is to predict them."""
    original: torch.Tensor
    compressed: torch.Tensor


def _outputs(compressed: SequentialRunner, original: HeldOut, progress: OnProgress) -> Iterator[_Outputs]:
    teacher, student = original.runner, HeldOut(compressed, original.inputs)
    blocks = len(teacher.blocks) + len(compressed.blocks)
    total = blocks + len(original.inputs)
    for index in original.through_remaining_blocks():
        progress(index, total)
    for index in student.through_remaining_blocks():
        progress(len(teacher.blocks) + index, total)

    task = teacher.task
    with teacher.keeping_head(), compressed.keeping_head():
        for index, (before, after) in enumerate(zip(original.batches, student.batches, strict=True)):
            progress(blocks + index, total)
            ids, counted = before.samples.ids.to(teacher.device), task.counted(before.samples)
            end, step = ids.shape[1] - task.predicts_next, max(LOGIT_TOKENS // len(ids), 1)
            spans = (slice(start, min(start + step, end)) for start in range(0, end, step))
            for span in spans if task.is_per_token else [slice(None)]:
                kept = slice(None) if counted is None else counted[0, span].to(ids.device)
                if counted is None or counted[0, span].any():
                    targets = ids[:, span.start + 1 : span.stop + 1, None][:, kept] if task.predicts_next else None
                    expected = teacher.logits(before, span)[:, kept].float()
                    yield _Outputs(index, targets, expected, compressed.logits(after, span)[:, kept].float())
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


def compared_outputs(
    compressed: SequentialRunner, original: SequentialRunner, samples: Sequence[Sample]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns the original's and the compressed model's outputs for each sample, as (positions, values)."""
    by_sample: list[list[_Outputs]] = [[] for _ in samples]
    for each in _outputs(compressed, HeldOut(original, [sample.alone() for sample in samples]), lambda *_: None):
        by_sample[each.batch_index].append(each)
    return [(torch.cat(before, 1)[0], torch.cat(after, 1)[0]) for before, after in map(_sides, by_sample)]


def score_tokens(
    compressed: SequentialRunner, original: SequentialRunner, samples: Sequence[Sample], tokenizer: Any
) -> list[list[TokenScore]]:
    """Returns a score for every token of each sample's text but its first, given the tokens before it."""
    held_out = HeldOut(original, [sample.alone() for sample in samples])
    texts = []
    for inputs in held_out.inputs:
        pieces, counted = _token_texts(tokenizer, inputs.ids[0].tolist())[1:], original.task.counted(inputs)
        texts.append(pieces if counted is None else list(compress(pieces, counted[0].tolist())))
    scores: list[list[TokenScore]] = [[] for _ in samples]
    for index, next_ids, before, after in _outputs(compressed, held_out, lambda done, total: None):
        assert next_ids is not None
        targets, log_p, log_q = next_ids[0], before[0].log_softmax(-1), after[0].log_softmax(-1)
        kl = (log_p - log_q).mul_(log_p.exp()).sum(-1).clamp_(min=0).tolist()
        same_top = (log_p.argmax(-1) == log_q.argmax(-1)).tolist()
        # At each position, the token that follows and then the alternatives.
        shown = torch.cat([targets, log_q.topk(min(_ALTERNATIVES, log_q.shape[-1])).indices], dim=-1)
        p, q = log_p.gather(-1, shown).exp().tolist(), log_q.gather(-1, shown).exp().tolist()
        for position, ids in enumerate(shown.tolist()):
            text = texts[index][len(scores[index])]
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
