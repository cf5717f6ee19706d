"""Measures how far a checkpoint's predictions lie from the original's. Both models run one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

import torch

from workbench.data.prepare import Needs, batches
from workbench.formats.compressed_tensors.activations import activation_args
from workbench.formats.compressed_tensors.config import quantization_config
from workbench.formats.reading import activation_tensors, quantization_of
from workbench.models.devices import release_heap
from workbench.models.experts import Experts
from workbench.models.fake_quant import install_hooks, make_hooks
from workbench.models.runner import Batch, SequentialRunner, overflow_error
from workbench.models.skeleton import Skeleton
from workbench.quality.changes import Choice, token_texts
from workbench.quality.figures import Quality
from workbench.quality.scores import Outputs, largest_changes, of_distributions, of_embeddings, of_order, score_rows
from workbench.samples import Sample, Samples, hash_of
from workbench.storage.disk_cache import DiskCache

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
        self._cached: tuple[DiskCache, str] | None = None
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

    def use_cache(self, disk: DiskCache, key: str) -> None:
        """Take the last hidden states from the cache, or else put them there. They are far smaller than the logits."""
        self._cached = disk, f"held-out-{key}"

    def through_next_block(self) -> None:
        """Runs the next block, which the caller has loaded."""
        for batch in self.batches:
            batch.hidden = self.runner.run_on_device(self.next_block, batch).to(self._storage_device)
        self.next_block += 1

    def through_remaining_blocks(self) -> Iterator[int]:
        """Loads and runs each remaining block, and yields its index before it does."""
        quantize_activations(self.runner.module_loader.skeleton)
        if self._cached and (records := self._cached[0].recall(self._cached[1])):
            for batch, (_, stored) in zip(self.batches, records, strict=True):
                batch.hidden = stored["hidden"].to(self._storage_device)
            self.next_block, self._cached = len(self.runner.blocks), None
        while self.next_block < len(self.runner.blocks):
            yield self.next_block
            with loaded_block(self.runner, self.next_block):
                self.through_next_block()
            release_heap()
        if self._cached:
            with self._cached[0].writing(self._cached[1]) as add:
                for batch in self.batches:
                    add(None, {"hidden": batch.hidden})


def data_needs(skeleton: Skeleton, calibration: bool, held_out: bool, widest_input: int = 0) -> Needs:
    config, task = skeleton.model.config.get_text_config(), skeleton.task
    sizes = config.hidden_size, widest_input, config.vocab_size, task.max_positions
    return Needs(calibration, held_out, *sizes, form=task.form)


def measure_quality(
    compressed: SequentialRunner,
    original: HeldOut,
    text: str,
    progress: OnProgress = lambda done, total: None,
    tokenizer: Any = None,
) -> Quality:
    """Runs both models on the original's held-out samples. `text` says where those came from."""
    task = original.runner.task
    outputs: Iterable[Outputs] = _outputs(compressed, original, progress)
    if task.name == "embedding":
        figures = of_embeddings(*(torch.cat(side)[:, 0].cpu() for side in _sides(outputs)))
    elif task.name == "reranking":
        outputs = list(outputs)
        order = of_order(*(torch.cat(side)[:, 0, 1].cpu() for side in _sides(outputs)))
        figures = of_distributions(score_rows(outputs, original.inputs), False) | order
        figures |= {"top1": None, "top1_interval": None}
    else:
        figures = of_distributions(rows := score_rows(outputs, original.inputs), task.predicts_next)
        figures["changes"] = largest_changes(rows, original.inputs, tokenizer) if task.predicts_next else ()
    if not figures.pop("is_original_finite"):
        raise overflow_error(original.runner)
    usual: dict[str, Any] = dict.fromkeys(("kl", "perplexity", "base_perplexity", "top1"))
    usual["tokens"] = sum(each.ids.numel() for each in original.inputs)
    return Quality(
        **usual | figures,
        text=text,
        task=task.name,
        rows=sum(map(len, original.inputs)),
        fingerprint=hash_of(original.inputs),
        quantized_original=quantization_of(original.runner.module_loader.skeleton.checkpoint),
    )


def _sides(outputs: Iterable[Outputs]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    pairs = [(each.original, each.compressed) for each in outputs]
    return [before for before, _ in pairs], [after for _, after in pairs]


def quantize_activations(skeleton: Skeleton) -> None:
    """Makes the model quantize its activations as transformers does, which leaves those inside fused experts alone."""
    checkpoint, model = skeleton.checkpoint, skeleton.model
    hooks = make_hooks(model, quantization_config(checkpoint.config), activation_tensors(checkpoint))
    experts = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Experts))
    install_hooks(model, [(name, hook) for name, hook in hooks if not name.startswith(experts)])


def loads_one_layer_at_a_time(block_bytes: int, device: torch.device) -> bool:
    """Tells whether a block is run with one layer in memory at a time. On a CPU, reading it again costs little."""
    return device.type == "cpu" and block_bytes > _LARGE_BLOCK_BYTES


def loaded_block(runner: SequentialRunner, index: int) -> AbstractContextManager[object]:
    name, loader = runner.blocks[index], runner.module_loader
    weights = sum(parameter.numel() for parameter in runner.model.get_submodule(name).parameters())
    if loads_one_layer_at_a_time(weights * loader.dtype.itemsize, runner.device):
        # A block that uses a layer's weight without calling the layer gives NaN or fails, and is loaded whole.
        with loader.loaded_by_turns(name), suppress(RuntimeError):
            if runner.peek(index, runner.probe(index)).isfinite().all():
                return loader.loaded_by_turns(name)
    return loader.loaded(name)


def _outputs(compressed: SequentialRunner, original: HeldOut, progress: OnProgress) -> Iterator[Outputs]:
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
                    targets = places = None
                    if task.predicts_next:
                        places = torch.arange(span.start + 1, span.stop + 1, device=ids.device)[kept]
                        targets = ids[:, places, None]
                    expected = teacher.logits(before, span)[:, kept].float()
                    yield Outputs(index, targets, expected, compressed.logits(after, span)[:, kept].float(), places)
    progress(total, total)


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
    by_sample: list[list[Outputs]] = [[] for _ in samples]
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
        pieces, counted = token_texts(tokenizer, inputs.ids[0].tolist())[1:], original.task.counted(inputs)
        texts.append(pieces if counted is None else list(compress(pieces, counted[0].tolist())))
    scores: list[list[TokenScore]] = [[] for _ in samples]
    for index, next_ids, before, after, _ in _outputs(compressed, held_out, lambda done, total: None):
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
