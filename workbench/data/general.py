"""Mixing the built-in text into a user's samples, so that a fit to those does not forget every other kind of text."""

from dataclasses import replace

from workbench.data.options import DataOptions
from workbench.data.prepare import DEFAULT_LENGTH, Data, Needs, prepare
from workbench.data.sources import BUILT_IN
from workbench.errors import DataError
from workbench.samples import Sample


def takes_general_text(data: Data, needs: Needs) -> bool:
    """Only a model that writes text has other text to forget."""
    is_text = needs.form.kind == "text" and data.tokenizer is not None
    return is_text and data.report.source != BUILT_IN.label


def with_general_text(data: Data, needs: Needs, share: float) -> list[Sample]:
    """The calibration samples, with built-in ones spread among them that make up to `share` of the tokens."""
    own = data.calibration
    length = min(max(map(len, own)), DEFAULT_LENGTH)
    count = round(sum(map(len, own)) * share / (1 - share) / length)
    if not count or length < 2 or not takes_general_text(data, needs):
        return list(own)
    options = DataOptions(num_calibration_samples=count, max_seq_length=length)
    try:
        general = prepare(options, replace(needs, form=replace(needs.form, media=frozenset())), lambda: data.tokenizer)
    except DataError:  # The rows came as ids, and the tokenizer is not this model's.
        return list(own)
    placed = [((x + 0.5) / len(rows), row) for rows in (own, general.calibration) for x, row in enumerate(rows)]
    return [row for _, row in sorted(placed, key=lambda pair: pair[0])]
