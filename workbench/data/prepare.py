"""Turns the user's data keywords into calibration or training samples, held-out samples, and batches of them."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.data.documents import Ids
from workbench.data.encoder import Encoder
from workbench.data.options import HELD_OUT_TOKENS, DataOptions, split_for
from workbench.data.report import DataReport
from workbench.data.sampling import Sampler, hold_out
from workbench.data.sources import BUILT_IN, BUILT_IN_HELD_OUT, Source, open_source
from workbench.errors import DataError, Notice

DEFAULT_LENGTH = 512
_MAX_TRAINING_TOKENS = 1 << 27  # a gigabyte of ids


@dataclass(frozen=True)
class Needs:
    """What a run wants data for, and the model's sizes."""

    calibration: bool
    held_out: bool
    width: int
    widest_input: int
    """The number of inputs of the widest layer that is calibrated."""
    vocab_size: int
    max_positions: int | None
    training_samples: int = 0
    """The most samples that a training can use. It is 0 for a run that does not train."""


@dataclass(frozen=True)
class Data:
    """Samples as 1-D int64 tensors, never padded. For a training, `calibration` holds the samples to train on."""

    calibration: tuple[torch.Tensor, ...]
    held_out: tuple[torch.Tensor, ...]
    notices: tuple[Notice, ...]
    report: DataReport


def prepare(options: DataOptions, needs: Needs, model_tokenizer: Callable[[], Any]) -> Data:
    """Reads as much data as the run needs. `model_tokenizer` is called at most once, and may return None."""
    if not needs.calibration and not needs.held_out and not needs.training_samples:
        unused = Notice("note", "The dataset is not read: the recipe needs no calibration and quality is not measured.")
        is_given = options.dataset is not None or options.dataset_path is not None
        return Data((), (), (unused,) if is_given else (), DataReport())

    encoder = Encoder(options.given_tokenizer, model_tokenizer)
    length = options.max_seq_length or DEFAULT_LENGTH
    length = min(length, needs.max_positions or length)
    held_out_tokens = options.evaluation_tokens or HELD_OUT_TOKENS

    def make_sampler(count: int, splits: Any) -> Sampler:
        """Unless told otherwise, it draws from all of a source that has an end, and takes any other in order."""
        source = open_source(replace(options, splits=splits))
        shuffle = options.shuffle_calibration_samples
        return Sampler(
            source,
            encoder,
            count,
            length,
            held_out_tokens,
            concatenate=options.concatenate_data or source is BUILT_IN,
            seed=options.seed,
            shuffle=shuffle if source.is_finite else bool(shuffle),
            reads_all=source.is_finite and shuffle is not False,
        )

    # A DataLoader draws on torch's global generator, which is the user's.
    with torch.random.fork_rng(devices=[]):
        draw = _draw_for_training if needs.training_samples else _draw_for_calibration
        samples, held_out, source, report, notices = draw(options, needs, make_sampler)

    if needs.held_out or needs.training_samples:
        label = source.label
        if not held_out and encoder.tokenizer is not None:
            label = BUILT_IN_HELD_OUT.label
            windows = Sampler(BUILT_IN_HELD_OUT, encoder, 1, length, concatenate=True).samples()
            held_out = hold_out(windows, held_out_tokens, samples)
        _check_vocabulary(held_out, needs, label)
        if held_out:
            report = replace(report, held_out_source=label, held_out_tokens=sum(map(len, held_out)))
        notices += _held_out_notices(report, source, held_out_tokens)
    if length < (options.max_seq_length or 0):
        message = f"max_seq_length={options.max_seq_length} was lowered to {length}, the model's number of positions."
        notices.insert(0, Notice("warning", message))
    return Data(_tensors(samples), _tensors(held_out), (*notices, *encoder.notices), report)


def default_samples(width: int) -> int:
    """A Hessian needs tokens in proportion to its side: 64 samples for each 1,024 of width, up to 512 samples."""
    return 64 * min(max(math.ceil(width / 1024), 1), 8)


def first_samples(data: Data, count: int) -> Data:
    """Returns the first `count` samples of a training, to calibrate on."""
    samples = data.calibration[:count]
    report = replace(data.report, rows_cut=0, rows_dropped=0, held_out_source="none", held_out_tokens=0)
    return Data(samples, (), (), _with_counts(report, [sample.numpy() for sample in samples]))


def batches(rows: Iterable[torch.Tensor], batch_size: int | None, tokens: int) -> list[torch.Tensor]:
    """Stacks samples of equal length into batches of `batch_size` or, if that is None, of as many as fit in `tokens`.

    Lengths come in the order of their first appearance, and samples of one length keep their order.
    """
    by_length: dict[int, list[torch.Tensor]] = defaultdict(list)
    for row in rows:
        by_length[len(row)].append(row)
    result = []
    for length, group in by_length.items():
        size = batch_size or max(tokens // length, 1)
        result += [torch.stack(group[start : start + size]) for start in range(0, len(group), size)]
    return result


class _Drawn(NamedTuple):
    samples: list[Ids]
    held_out: list[Ids]
    held_out_source: Source
    report: DataReport
    notices: list[Notice]


def _draw_for_calibration(options: DataOptions, needs: Needs, make_sampler: Callable[[int, Any], Sampler]) -> _Drawn:
    """Holds out the samples that follow the calibration samples."""
    sampler = make_sampler(options.num_calibration_samples or default_samples(needs.width), options.splits)
    source, wanted = sampler.source, sampler.held_out_tokens
    no_samples = DataReport(max_seq_length=sampler.length)
    if source is BUILT_IN and not needs.calibration:
        return _Drawn([], [], source, no_samples, [])

    stream = sampler.samples()
    samples = _take_samples(stream, sampler, needs)
    if not needs.calibration:
        # The same samples are held out as for a calibrated recipe, where there are any, so that results compare.
        held_out = hold_out(stream, wanted, samples) or hold_out(samples, wanted)
        message = f"The recipe needs no calibration, so {source.label} is used only to measure quality."
        return _Drawn([], held_out, source, no_samples, [Notice("note", message)])

    report = _describe(samples, sampler)
    notices = [*_amount_notices(report, sampler, options, needs), *_sampling_notices(sampler, options)]
    held_out = hold_out(stream, wanted, samples) if needs.held_out and source is not BUILT_IN else []
    return _Drawn(samples, held_out, source, report, notices)


def _draw_for_training(options: DataOptions, needs: Needs, make_sampler: Callable[[int, Any], Sampler]) -> _Drawn:
    """Holds out the validation split, or else spare samples, or else up to a tenth of the training samples."""
    sampler = make_sampler(needs.training_samples, split_for("train", options.splits))
    sampler = replace(sampler, count=min(sampler.count, _MAX_TRAINING_TOKENS // sampler.length), shuffle=True)
    source, wanted = sampler.source, sampler.held_out_tokens
    stream = (sample for sample in sampler.samples() if len(sample) > 1)
    samples = _take_samples(stream, sampler, needs)
    notices = []
    if len(samples) == sampler.count < needs.training_samples:
        message = f"To bound memory, training goes round {sampler.count:,} rows of {source.label}, and no others."
        notices.append(Notice("warning", message))

    held_out = []
    if split := split_for("validation", options.splits):
        validation = make_sampler(1, split)
        source, held_out = validation.source, hold_out(validation.samples(), wanted, samples)
    elif source is not BUILT_IN:
        held_out = hold_out(stream, wanted, samples)
        if (missing := wanted - sum(map(len, held_out))) > 0:
            last_tenth = samples[::-1][: len(samples) // 10]
            taken = hold_out(last_tenth, missing)
            held_out += taken
            rest = [sample for sample in samples if not any(np.array_equal(sample[:missing], x) for x in taken)]
            samples = rest or samples
    notices += _sampling_notices(sampler, options)
    return _Drawn(samples, held_out, source, _describe(samples, sampler), notices)


def _take_samples(stream: Iterator[Ids], sampler: Sampler, needs: Needs) -> list[Ids]:
    samples, label = list(islice(stream, sampler.count)), sampler.source.label
    if not samples:
        reason = f"all {sampler.dropped:,} rows are empty" if sampler.dropped else "it is empty"
        raise DataError(f"{label} gives no tokens: {reason}. Leave dataset out to use the built-in set.")
    _check_vocabulary(samples, needs, label)
    return samples


def _check_vocabulary(samples: Sequence[Ids], needs: Needs, label: str) -> None:
    for sample in samples:
        outside = sample[(sample < 0) | (sample >= needs.vocab_size)]
        if outside.size:
            raise DataError(
                f"{label} gives token id {outside[0]}, outside the model's vocabulary of {needs.vocab_size:,}. "
                "Tokenize with the model's own tokenizer."
            )


def _tensors(samples: Sequence[Ids]) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, samples))


def _describe(samples: Sequence[Ids], sampler: Sampler) -> DataReport:
    report = DataReport(
        source=sampler.source.label,
        rows_cut=sampler.cut,
        rows_dropped=sampler.dropped,
        max_seq_length=sampler.length,
        example=sampler.encoder.show(samples[0]),
    )
    return _with_counts(report, samples)


def _with_counts(report: DataReport, samples: Sequence[Ids]) -> DataReport:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(len(sample).to_bytes(8, "little") + sample.astype("<i8").tobytes())
    lengths = [len(sample) for sample in samples]
    fingerprint = digest.hexdigest()[:16]
    return replace(report, rows_used=len(samples), tokens=sum(lengths), lengths=lengths, fingerprint=fingerprint)


def _amount_notices(report: DataReport, sampler: Sampler, options: DataOptions, needs: Needs) -> Iterator[Notice]:
    if report.rows_used < sampler.count:
        was_asked = options.num_calibration_samples is not None
        reason = "asked for" if was_asked else f"advised at a width of {needs.width:,}"
        amount = f"{report.rows_used:,} rows ({report.tokens:,} tokens), fewer than the {sampler.count:,} {reason}"
        if sampler.source is BUILT_IN:
            yield Notice("warning", f"The built-in set is too small: it has {amount}. Pass a larger dataset.")
        else:
            yield Notice("warning" if was_asked else "note", f"{report.source} gives only {amount}.")
    if report.tokens < needs.widest_input:
        yield Notice(
            "warning",
            f"{report.tokens:,} calibration tokens are too few for layers with {needs.widest_input:,} inputs, "
            "so quality will suffer. Use more rows or longer ones.",
        )


def _sampling_notices(sampler: Sampler, options: DataOptions) -> Iterator[Notice]:
    if sampler.further_windows:
        yield Notice(
            "note",
            f"The rows ran out, so {sampler.further_windows:,} further windows were taken from those "
            f"longer than {sampler.length:,} tokens.",
        )
    elif sampler.cut and options.max_seq_length is None:
        yield Notice("note", f"{sampler.cut:,} rows were cut to {sampler.length:,} tokens, the default max_seq_length.")
    if sampler.pool_size:
        yield Notice("note", f"To bound memory, rows were shuffled {sampler.pool_size:,} at a time, from the start.")


def _held_out_notices(report: DataReport, source: Source, wanted: int) -> Iterator[Notice]:
    if not report.held_out_tokens:
        yield Notice("note", "Quality cannot be measured: no rows are spare, and the model has no tokenizer.")
    elif report.held_out_source == BUILT_IN_HELD_OUT.label:
        if source is not BUILT_IN:
            message = f"{source.label} has no spare rows, so quality is measured on the built-in held-out set."
            yield Notice("note", message)
    elif report.held_out_tokens < wanted // 4:
        yield Notice("note", f"Only {report.held_out_tokens:,} tokens are spare for measuring quality, so it is rough.")
