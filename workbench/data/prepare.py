"""Turns the user's data keywords into calibration or training samples, held-out samples, and batches of them."""

import hashlib
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from workbench.data.options import HELD_OUT_TOKENS, DataOptions, split_for
from workbench.data.report import DataReport
from workbench.data.sampling import Sampler, hold_out
from workbench.data.sources import BUILT_IN_HELD_OUT, Source, open_source
from workbench.data.task_encoders import HOW_TO_GIVE_SPEECH, encoder_for
from workbench.errors import DataError, Notice
from workbench.samples import RowForm, Sample, Samples

DEFAULT_LENGTH = 512
_MAX_TRAINING_TOKENS = 1 << 27  # a gigabyte of ids
_ROWS_PER_WINDOW = {"text": 1, "translation": 2, "speech": 4}
"""About how many rows have the tokens of one full window. For the other forms it is `_SHORT_ROWS_PER_WINDOW`."""
_SHORT_ROWS_PER_WINDOW = 8
_HELD_OUT_ROWS, _HELD_OUT_MEDIA = 256, 16
"""The least numbers by default, of rows that each give one output, and of rows with images or sound."""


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
    form: RowForm = field(default_factory=RowForm)

    @property
    def default_samples(self) -> int:
        return default_samples(self.width) * _ROWS_PER_WINDOW.get(self.form.kind, _SHORT_ROWS_PER_WINDOW)


@dataclass(frozen=True)
class Data:
    """For a training, `calibration` holds the samples to train on."""

    calibration: tuple[Sample, ...]
    held_out: tuple[Sample, ...]
    notices: tuple[Notice, ...]
    report: DataReport
    tokenizer: Any = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """Another rank has no use for the tokenizer, which may not pickle."""
        return vars(self) | {"tokenizer": None}

    @property
    def samples(self) -> tuple[Sample, ...]:
        return (*self.calibration, *self.held_out)


def prepare(
    options: DataOptions,
    needs: Needs,
    model_tokenizer: Callable[[], Any],
    model_processor: Callable[[], Any] = lambda: None,
) -> Data:
    """Reads as much data as the run needs. Each of the two functions is called at most once, and may return None."""
    if not needs.calibration and not needs.held_out and not needs.training_samples:
        unused = Notice("note", "The dataset is not read: the recipe needs no calibration and quality is not measured.")
        return Data((), (), (unused,) if options.names_data else (), DataReport())
    form = needs.form
    if form.kind == "speech" and open_source(options, form.media).is_built_in:
        if needs.calibration or needs.training_samples:
            raise DataError(f"This model hears speech, and the built-in set is text. {HOW_TO_GIVE_SPEECH}")
        unmeasured = Notice("note", f"Quality cannot be measured without speech. {HOW_TO_GIVE_SPEECH}")
        return Data((), (), (unmeasured,), DataReport())
    if options.concatenate_data and form.kind != "text":
        raise DataError("This model reads each row by itself, so rows cannot be joined. Leave concatenate_data out.")

    encoder = encoder_for(options.given_tokenizer, model_tokenizer, model_processor, form, needs.max_positions)
    length = options.max_seq_length or DEFAULT_LENGTH
    length = min(length, needs.max_positions or length)
    held_out_tokens = options.evaluation_tokens or HELD_OUT_TOKENS
    least_rows = 1 if options.evaluation_tokens else _HELD_OUT_ROWS

    def make_sampler(count: int, splits: Any) -> Sampler:
        """Unless told otherwise, it draws from all of a source that has an end, and takes any other in order."""
        source = open_source(replace(options, splits=splits), form.media).for_task(form)
        shuffle = options.shuffle_calibration_samples
        return Sampler(
            source,
            encoder,
            count,
            length,
            held_out_tokens,
            concatenate=options.concatenate_data or (source.is_built_in and form.kind == "text"),
            seed=options.seed,
            shuffle=shuffle if source.is_finite else bool(shuffle),
            held_out_rows=least_rows if form.is_by_row else min(least_rows, _HELD_OUT_MEDIA) * bool(form.media),
            reads_all=source.is_finite and shuffle is not False,
        )

    # A DataLoader draws on torch's global generator, which is the user's.
    with torch.random.fork_rng(devices=[]):
        draw = _draw_for_training if needs.training_samples else _draw_for_calibration
        samples, held_out, source, report, notices = draw(options, needs, make_sampler)

    if needs.held_out or needs.training_samples:
        label = source.label
        if not held_out and encoder.tokenizer is not None and form.kind != "speech":
            label, built_in = BUILT_IN_HELD_OUT.label, BUILT_IN_HELD_OUT.for_task(form)
            windows = Sampler(built_in, encoder, 1, length, concatenate=form.kind == "text").samples()
            held_out = hold_out(windows, held_out_tokens, samples, least_rows * form.is_by_row)
        _check_vocabulary(held_out, needs, label)
        if held_out:
            report = replace(report, held_out_source=label, held_out_tokens=sum(map(len, held_out)))
        notices += _held_out_notices(report, source, held_out_tokens)
    if length < (options.max_seq_length or 0):
        message = f"max_seq_length={options.max_seq_length} was lowered to {length}, the model's number of positions."
        notices.insert(0, Notice("warning", message))
    return Data(tuple(samples), tuple(held_out), (*notices, *encoder.notices), report, encoder.tokenizer)


def default_samples(width: int) -> int:
    """A Hessian needs tokens in proportion to its side: 64 samples for each 1,024 of width, up to 512 samples."""
    return 64 * min(max(math.ceil(width / 1024), 1), 8)


def first_samples(data: Data, count: int) -> Data:
    """Returns the first `count` samples of a training, to calibrate on."""
    samples = data.calibration[:count]
    report = replace(data.report, rows_cut=0, rows_dropped=0, held_out_source="none", held_out_tokens=0)
    return Data(samples, (), (), _with_counts(report, samples))


def batches(samples: Iterable[Sample], batch_size: int | None, tokens: int) -> list[Samples]:
    """Stacks samples of equal length into batches of `batch_size` or, if that is None, of as many as fit in `tokens`.

    Lengths come in the order of their first appearance, and samples of one length keep their order.
    """
    groups: dict[object, list[Sample]] = defaultdict(list)
    for place, sample in enumerate(samples):
        groups[len(sample), sample.extras and place].append(sample)
    result = []
    for group in groups.values():
        size, ids = batch_size or max(tokens // len(group[0]), 1), [sample.ids for sample in group]
        result += [Samples(torch.stack(ids[at : at + size]), group[0].extras) for at in range(0, len(ids), size)]
    return result


class _Drawn(NamedTuple):
    samples: list[Sample]
    held_out: list[Sample]
    held_out_source: Source
    report: DataReport
    notices: list[Notice]


def _draw_for_calibration(options: DataOptions, needs: Needs, make_sampler: Callable[[int, Any], Sampler]) -> _Drawn:
    """Holds out the samples that follow the calibration samples."""
    sampler = make_sampler(options.num_calibration_samples or needs.default_samples, options.splits)
    source, wanted = sampler.source, sampler.held_out_tokens
    no_samples = DataReport(max_seq_length=sampler.length)
    if source.is_built_in and not needs.calibration:
        return _Drawn([], [], source, no_samples, [])

    stream = sampler.samples()
    samples = _take_samples(stream, sampler, needs)
    if not needs.calibration:
        # The same samples are held out as for a calibrated recipe, where there are any, so that results compare.
        rows = _least_held_out(sampler, samples)
        spare, samples = sampler.spare(stream), random.Random(sampler.seed).sample(samples, len(samples))
        held_out = hold_out(chain(spare, samples if rows else ()), wanted, () if rows else samples, rows)
        held_out = held_out or hold_out(samples, wanted)
        message = f"The recipe needs no calibration, so {source.label} is used only to measure quality."
        return _Drawn([], held_out, source, no_samples, [Notice("note", message)])

    report, held_out = _describe(samples, sampler), []
    notices = list(_sampling_notices(sampler, options))
    if needs.held_out and not source.is_built_in:
        held_out = hold_out(sampler.spare(stream), wanted, samples, rows := _least_held_out(sampler, samples))
        # The built-in text is no stand-in for images, sound or a classifier's own kind of text.
        may_take = report.rows_with_media or options.num_calibration_samples is None
        if (count := min(rows - len(held_out), len(samples) // 5)) > 0 and may_take:
            held_out += hold_out(samples[-count:], wanted, [*samples[:-count], *held_out], count)
            samples = samples[:-count]
            report = _with_counts(report, samples)
    if needs.form.kind == "text" and needs.form.media and not report.rows_with_media:
        takes = " or ".join({"image": "images", "audio": "sound"}[kind] for kind in sorted(needs.form.media))
        notices.append(Notice("note", f"The rows are text alone. If the model will get {takes}, give it such rows."))
    return _Drawn(samples, held_out, source, report, [*_amount_notices(report, sampler, options, needs), *notices])


def _least_held_out(sampler: Sampler, samples: Sequence[Sample]) -> int:
    """Running text is held out by its tokens alone."""
    is_text = sampler.source.form.kind == "text" and not any(sample.has_media for sample in samples)
    return 0 if is_text else sampler.held_out_rows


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

    held_out, rows = [], _least_held_out(sampler, samples)
    if split := split_for("validation", options.splits):
        validation = make_sampler(1, split)
        source, held_out = validation.source, hold_out(validation.samples(), wanted, samples, rows)
    elif not source.is_built_in:
        held_out = hold_out(stream, wanted, samples, rows)
        if (missing := wanted - sum(map(len, held_out))) > 0:
            last_tenth = samples[::-1][: len(samples) // 10]
            taken = hold_out(last_tenth, missing, rows=min(rows, 1))
            held_out += taken
            begins = {sample.content for sample in taken}
            rest = [x for x in samples if begins.isdisjoint((x.content, replace(x, ids=x.ids[:missing]).content))]
            samples = rest or samples
    notices += _sampling_notices(sampler, options)
    return _Drawn(samples, held_out, source, _describe(samples, sampler), notices)


def _take_samples(stream: Iterator[Sample], sampler: Sampler, needs: Needs) -> list[Sample]:
    samples, label = list(islice(stream, sampler.count)), sampler.source.label
    if not samples:
        if warnings := [notice.message for notice in sampler.encoder.notices if notice.level == "warning"]:
            raise DataError(f"{label} has no row that can be used. {warnings[-1]} Give it shorter ones.")
        reason = f"all {sampler.dropped:,} rows are empty" if sampler.dropped else "it is empty"
        raise DataError(f"{label} gives no tokens: {reason}. Leave dataset out to use the built-in set.")
    _check_vocabulary(samples, needs, label)
    return samples


def _check_vocabulary(samples: Sequence[Sample], needs: Needs, label: str) -> None:
    for sample in samples:
        ids = sample.ids.numpy()
        outside = [x for x in ids[(ids < 0) | (ids >= needs.vocab_size)] if x not in needs.form.placeholders]
        if outside:
            raise DataError(
                f"{label} gives token id {outside[0]}, outside the model's vocabulary of {needs.vocab_size:,}. "
                "Tokenize with the model's own tokenizer."
            )


def _describe(samples: Sequence[Sample], sampler: Sampler) -> DataReport:
    report = DataReport(
        source=sampler.source.label,
        rows_cut=sampler.cut,
        rows_dropped=sampler.dropped,
        max_seq_length=sampler.length,
        example=sampler.encoder.show(samples[0].ids),
    )
    return _with_counts(report, samples)


def _with_counts(report: DataReport, samples: Sequence[Sample]) -> DataReport:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(len(sample).to_bytes(8, "little") + sample.content)
    lengths = [len(sample) for sample in samples]
    fingerprint = digest.hexdigest()[:16]
    report = replace(report, rows_with_media=sum(sample.has_media for sample in samples))
    return replace(report, rows_used=len(samples), tokens=sum(lengths), lengths=lengths, fingerprint=fingerprint)


def _amount_notices(report: DataReport, sampler: Sampler, options: DataOptions, needs: Needs) -> Iterator[Notice]:
    if report.rows_used < sampler.count:
        was_asked = options.num_calibration_samples is not None
        reason = "asked for" if was_asked else f"advised at a width of {needs.width:,}"
        amount = f"{report.rows_used:,} rows ({report.tokens:,} tokens), fewer than the {sampler.count:,} {reason}"
        if sampler.source.is_built_in and needs.form.kind == "text":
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
        if not source.is_built_in:
            message = f"{source.label} has no spare rows, so quality is measured on the built-in held-out set."
            yield Notice("note", message)
    elif report.held_out_tokens < wanted // 4:
        yield Notice("note", f"Only {report.held_out_tokens:,} tokens are spare for measuring quality, so it is rough.")
