"""From the user's data keywords to calibration samples, held-out samples and batches of both."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from workbench.data.documents import Ids
from workbench.data.encoder import Encoder
from workbench.data.options import HELD_OUT_TOKENS, DataOptions, split_for
from workbench.data.report import DataReport
from workbench.data.sampling import Sampler, hold_out
from workbench.data.sources import BUILT_IN, BUILT_IN_HELD_OUT, Source, open_source
from workbench.errors import DataError, Notice


def batches(rows: Iterable[torch.Tensor], batch_size: int | None, tokens: int) -> list[torch.Tensor]:
    """2-D batches of up to `batch_size` rows or, when that is None, of as many as fit in `tokens` (at least one).

    Lengths come in the order of their first appearance, and rows of one length keep their order.
    """
    by_length: dict[int, list[torch.Tensor]] = defaultdict(list)
    for row in rows:
        by_length[len(row)].append(row)
    result = []
    for length, group in by_length.items():
        size = batch_size or max(tokens // length, 1)
        result += [torch.stack(group[start : start + size]) for start in range(0, len(group), size)]
    return result


DEFAULT_LENGTH = 512
_MOST_TOKENS = 1 << 27
"""That a training keeps in memory: a gigabyte of them."""


@dataclass(frozen=True)
class Needs:
    """What a run wants data for, and the model's sizes. `widest_input` is that of its widest calibrated layer."""

    calibration: bool
    held_out: bool
    width: int
    widest_input: int
    vocab_size: int
    max_positions: int | None
    training_rows: int = 0
    """If it wants rows to train on, and not to calibrate on: how many at most."""


@dataclass(frozen=True)
class Data:
    """Rows are 1-D int64 tensors, never padded. For a training, `calibration` has the rows to train on."""

    calibration: tuple[torch.Tensor, ...]
    held_out: tuple[torch.Tensor, ...]
    notices: tuple[Notice, ...]
    report: DataReport


def default_samples(width: int) -> int:
    """A Hessian needs tokens in proportion to its side: 64 rows for each 1,024 of width, up to 512 rows."""
    return 64 * min(max(math.ceil(width / 1024), 1), 8)


def prepare(options: DataOptions, needs: Needs, model_tokenizer: Callable[[], Any]) -> Data:
    """Reads only as much as the run needs. `model_tokenizer` is called at most once, and may return None."""
    if not needs.calibration and not needs.held_out and not needs.training_rows:
        unused = Notice("note", "The dataset is not read: the recipe needs no calibration and quality is not measured.")
        given = options.dataset is not None or options.dataset_path is not None
        return Data((), (), (unused,) if given else (), DataReport())
    # A DataLoader draws on torch's global generator, which is the user's.
    with torch.random.fork_rng(devices=[]):
        return (_prepare_training if needs.training_rows else _prepare)(options, needs, model_tokenizer)


def _prepare(options: DataOptions, needs: Needs, model_tokenizer: Callable[[], Any]) -> Data:
    source = open_source(options)
    encoder, (length, notices) = _encoder(options, model_tokenizer), _row_length(options, needs)
    report, spare = DataReport(max_seq_length=length), options.evaluation_tokens or HELD_OUT_TOKENS

    calibration: list[Ids] = []
    held_out: list[Ids] = []
    if needs.calibration or source is not BUILT_IN:
        count = options.num_calibration_samples or default_samples(needs.width)
        sampler = _sampler(options, source, encoder, count, length, spare)
        rows = sampler.rows(source)
        calibration = list(islice(rows, count))
        _require_rows(calibration, source, sampler, needs)
        if needs.calibration:
            report = _describe(calibration, source, sampler)
            notices += _amount_notices(report, source, options, needs, count)
            notices += _sampling_notices(sampler, options)
        if needs.held_out and source is not BUILT_IN:
            held_out = hold_out(rows, spare, calibration)
        if not needs.calibration:
            # The same rows are held out as for a calibrated recipe, where there are any, so that results compare.
            held_out, calibration = held_out or hold_out(calibration, spare), []
            message = f"The recipe needs no calibration, so {source.label} is used only to measure quality."
            notices.append(Notice("note", message))

    if needs.held_out:
        held_out, report = _or_built_in(held_out, source, calibration, encoder, spare, report, needs)
        notices += _held_out_notices(report, source, spare)
    return Data(_tensors(calibration), _tensors(held_out), (*notices, *encoder.notices), report)


def _prepare_training(options: DataOptions, needs: Needs, model_tokenizer: Callable[[], Any]) -> Data:
    """The rows are drawn at random. Where the data has none to spare, up to a tenth of them is held out."""
    source = open_source(replace(options, splits=split_for("train", options.splits)))
    encoder, (length, notices) = _encoder(options, model_tokenizer), _row_length(options, needs)
    spare, count = options.evaluation_tokens or HELD_OUT_TOKENS, min(needs.training_rows, _MOST_TOKENS // length)
    sampler = replace(_sampler(options, source, encoder, count, length, spare), seed=options.seed, always_shuffles=True)
    rows = (row for row in sampler.rows(source) if len(row) > 1)
    training = list(islice(rows, count))
    _require_rows(training, source, sampler, needs)
    if len(training) == count < needs.training_rows:
        message = f"To bound memory, training goes round {count:,} rows of {source.label}, and no others."
        notices.append(Notice("warning", message))

    held_out, held_source = [], source
    if split := split_for("validation", options.splits):
        held_source = open_source(replace(options, splits=split))
        windows = _sampler(options, held_source, encoder, 1, length, spare).rows(held_source)
        held_out = hold_out(windows, spare, training)
    elif source is not BUILT_IN:
        held_out = hold_out(rows, spare, training)
        if missing := max(spare - sum(map(len, held_out)), 0):
            taken = hold_out(training[: -1 - len(training) // 10 : -1], missing)
            held_out += taken
            training = [row for row in training if not any(np.array_equal(row[:missing], x) for x in taken)] or training
    report = _describe(training, source, sampler)
    held_out, report = _or_built_in(held_out, held_source, training, encoder, spare, report, needs)
    notices += [*_sampling_notices(sampler, options), *_held_out_notices(report, held_source, spare)]
    return Data(_tensors(training), _tensors(held_out), (*notices, *encoder.notices), report)


def _sampler(options: DataOptions, source: Source, encoder: Encoder, count: int, length: int, spare: int) -> Sampler:
    """Unless told otherwise, it draws from all of a source that has an end, and takes any other in order."""
    shuffles, joins = options.shuffle_calibration_samples, options.concatenate_data or source is BUILT_IN
    whole = source.is_finite and shuffles is not False
    return Sampler(
        encoder, count, length, joins, options.seed if whole or shuffles else None, spare, whole, bool(shuffles)
    )


def _encoder(options: DataOptions, model_tokenizer: Callable[[], Any]) -> Encoder:
    return Encoder(options.given_tokenizer, model_tokenizer)


def _row_length(options: DataOptions, needs: Needs) -> tuple[int, list[Notice]]:
    length = min(options.max_seq_length or DEFAULT_LENGTH, needs.max_positions or 1 << 62)
    message = f"max_seq_length={options.max_seq_length} was lowered to {length}, the model's number of positions."
    return length, [Notice("warning", message)] if length < (options.max_seq_length or 0) else []


def _require_rows(rows: Sequence[Ids], source: Source, sampler: Sampler, needs: Needs) -> None:
    if not rows:
        empty = f": all {sampler.dropped:,} rows are empty" if sampler.dropped else ": it is empty"
        raise DataError(f"{source.label} gives no tokens{empty}. Leave dataset out to use the built-in set.")
    _check_vocabulary(rows, needs, source.label)


def _or_built_in(
    held_out: list[Ids], source: Source, used: list[Ids], encoder: Encoder, spare: int, report: DataReport, needs: Needs
) -> tuple[list[Ids], DataReport]:
    """The held-out rows, which are the built-in ones if there are no others, and `report` with their account."""
    if not held_out and encoder.tokenizer is not None:
        source = BUILT_IN_HELD_OUT
        windows = Sampler(encoder, 1, report.max_seq_length, concatenate=True).rows(source)
        held_out = hold_out(windows, spare, used)
    _check_vocabulary(held_out, needs, source.label)
    if held_out:
        report = replace(report, held_out_source=source.label, held_out_tokens=sum(map(len, held_out)))
    return held_out, report


def first_rows(data: Data, count: int) -> Data:
    """Of a training's rows, to calibrate on."""
    rows = [row.numpy() for row in data.calibration[:count]]
    report = replace(data.report, rows_cut=0, rows_dropped=0, held_out_source="none", held_out_tokens=0)
    return Data(data.calibration[:count], (), (), replace(report, **_measures(rows)))


def _tensors(rows: Sequence[Ids]) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, rows))


def _check_vocabulary(rows: Sequence[Ids], needs: Needs, label: str) -> None:
    for row in rows:
        if (outside := row[(row < 0) | (row >= needs.vocab_size)]).size:
            raise DataError(
                f"{label} gives token id {outside[0]}, outside the model's vocabulary of {needs.vocab_size:,}. "
                "Tokenize with the model's own tokenizer."
            )


def _describe(rows: Sequence[Ids], source: Source, sampler: Sampler) -> DataReport:
    return DataReport(
        source=source.label,
        rows_cut=sampler.cut,
        rows_dropped=sampler.dropped,
        max_seq_length=sampler.length,
        example=sampler.encoder.show(rows[0]),
        **_measures(rows),
    )


def _measures(rows: Sequence[Ids]) -> dict[str, Any]:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(len(row).to_bytes(8, "little") + row.astype("<i8").tobytes())
    lengths = [len(row) for row in rows]
    return {"rows_used": len(rows), "tokens": sum(lengths), "lengths": lengths, "fingerprint": digest.hexdigest()[:16]}


def _amount_notices(
    report: DataReport, source: Source, options: DataOptions, needs: Needs, count: int
) -> Iterator[Notice]:
    if report.rows_used < count:
        asked = options.num_calibration_samples is not None
        wanted = f"the {count:,} asked for" if asked else f"the {count:,} advised at a width of {needs.width:,}"
        found = f"{report.rows_used:,} rows ({report.tokens:,} tokens), fewer than {wanted}"
        if source is BUILT_IN:
            yield Notice("warning", f"The built-in set is too small: it has {found}. Pass a larger dataset.")
        else:
            yield Notice("warning" if asked else "note", f"{source.label} gives only {found}.")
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
    if sampler.shuffled_among:
        yield Notice(
            "note", f"To bound memory, rows were shuffled {sampler.shuffled_among:,} at a time, from the start."
        )


def _held_out_notices(report: DataReport, source: Source, wanted: int) -> Iterator[Notice]:
    if not report.held_out_tokens:
        yield Notice("note", "Quality cannot be measured: no rows are spare, and the model has no tokenizer.")
    elif report.held_out_source == BUILT_IN_HELD_OUT.label:
        if source is not BUILT_IN:
            yield Notice(
                "note", f"{source.label} has no spare rows, so quality is measured on the built-in held-out set."
            )
    elif report.held_out_tokens < wanted // 4:
        yield Notice("note", f"Only {report.held_out_tokens:,} tokens are spare for measuring quality, so it is rough.")
