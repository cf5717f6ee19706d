"""The Model and data tab. The model's name is in the bar."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

import workbench as wb
from workbench.ui import markup
from workbench.ui.controls import (
    attempt,
    button,
    dropdown,
    html,
    linked,
    on_edit,
    option_box,
    option_field,
    option_names,
    panel,
    row,
    show,
    stack,
    styled,
    text_field,
)
from workbench.ui.libraries import libraries
from workbench.ui.state import DATASET_OPTIONS, State
from workbench.ui.wording import FIELDS
from workbench.units import format_size

_DATA_ADVICE = "A text, JSON, CSV or Parquet file, or a Hub dataset, ideally like the text in real use."
_LENGTH_BINS = 24


def model_panel(state: State, read_again: Callable[[], None]) -> widgets.VBox:
    again = button("Read again", read_again, tooltip="Read the model and the data again, after they have changed")
    about, memory, cleared = html(), html(), html()

    def clear_cache() -> None:
        with libraries():
            cache = wb.cache()
            size = cache.bytes
            cache.clear()
        cleared.value = markup.hint(f"Deleted {format_size(size)}.")
        read_again()

    tooltip = "Delete what earlier runs have kept for later ones. No checkpoint is touched"
    clear = button("Clear cache", lambda: attempt(clear_cache, cleared), tooltip=tooltip)
    base = row(option_field(state, "base_model", "The one that the adapter names"))

    def draw_base() -> None:
        is_adapter = state.info and state.info.skeleton.checkpoint.merge and isinstance(state.model, str)
        is_asked_for = "base_model" in str(state.error_of("model"))
        show(base, bool(is_adapter or is_asked_for or "base_model" in state.options))

    def draw_about() -> None:
        error = state.error_of("model") or state.error_of("plan")
        about.value = markup.error(error) + (_model_html(state.info) if state.info else "")

    def draw_memory() -> None:
        memory.value = markup.facts(map(_memory_fact, state.capacities)) if state.capacities else ""

    state.watch(draw_base, "info", "problem", "options")
    state.watch(draw_about, "info", "problem")
    state.watch(draw_memory, "capacities")
    return panel(
        "model",
        row(
            option_field(state, "revision", "main"),
            option_field(state, "device", "A GPU, if any"),
            option_field(state, "max_memory", "None"),
        ),
        base,
        row(option_field(state, "distill_teacher", "The uncompressed source")),
        row(option_box(state, "trust_remote_code"), styled(again, "wb-last")),
        row(option_box(state, "cache", default=True), styled(clear, "wb-last")),
        cleared,
        memory,
        about,
    )


def _model_html(info: Any) -> str:
    sizes = [(part.kind, part.bytes, format_size(part.bytes)) for part in info.parts]
    return markup.facts(info.summary().facts) + markup.bars(sizes, "smaller kinds of layer")


def _memory_fact(capacity: Any) -> tuple[str, str]:
    device = "CPU" if capacity.device == "cpu" else capacity.device
    return device, f"{capacity.name}: {format_size(capacity.free_bytes)} free of {format_size(capacity.total_bytes)}"


def data_panel(state: State) -> widgets.VBox:
    about = html()
    own_data = row(*(_choice_field(state, keyword) for keyword in DATASET_OPTIONS))

    def draw() -> None:
        about.value = markup.error(state.error_of("data")) or _data_html(state.plan)

    state.watch(draw, "plan", "problem")
    state.watch(lambda: show(own_data, state.settings().has_own_data), "dataset", "options")
    return panel(
        "data",
        linked(state, "dataset", text_field(FIELDS["dataset"], "Built-in set")),
        html(markup.hint(_DATA_ADVICE)),
        own_data,
        row(
            linked(state, "samples", text_field(FIELDS["num_calibration_samples"], "Automatic")),
            linked(state, "length", text_field(FIELDS["max_seq_length"], "Automatic")),
        ),
        row(
            option_box(state, "concatenate_data"),
            option_box(state, "shuffle_calibration_samples", default=True),
            option_box(state, "evaluate", default=True),
        ),
        row(option_names(state, "tasks", "None. Files of prompts and answers, or lm-eval's names")),
        about,
    )


def _choice_field(state: State, keyword: str) -> widgets.VBox:
    """A list of what the data offers for an option. Its last entry opens a field to type in."""
    choices = dropdown(FIELDS[keyword], [])
    typed = styled(option_field(state, keyword), "wb-unlabelled")
    typed.description = f"Other {FIELDS[keyword].lower()}"

    def pick(index: int) -> None:
        values = [None, *state.data_choices.get(keyword, [])]
        show(typed, index == len(values))
        if index < len(values):
            state.set_options(**{keyword: values[index]})

    drawing = on_edit(choices, pick, "index")

    def draw() -> None:
        known, value = state.data_choices.get(keyword, []), state.options.get(keyword)
        with drawing():
            choices.options = ["Automatic", *known, "Other…"]
            choices.index = 0 if value is None else 1 + (known.index(value) if value in known else len(known))
        show(typed, choices.index > len(known))

    state.watch(draw, "data_choices", "options")
    return styled(stack(choices, typed), "wb-choice")


def _data_html(plan: Any) -> str:
    data = plan and plan.data
    if not data:
        return ""
    notices = markup.notices(plan.samples.notices)
    if not data.rows_used:
        return notices or markup.hint("This recipe needs no calibration data.")
    title = markup.hint(f"From {data.line()}. The first, as the model sees it:")
    lengths = _lengths_html(data.lengths, data.max_seq_length) if len(set(data.lengths)) > 1 else ""
    return notices + title + markup.verbatim(data.example) + lengths


def _lengths_html(lengths: Sequence[int], longest: int) -> str:
    counts = [0] * _LENGTH_BINS
    for length in lengths:
        counts[min((length - 1) * _LENGTH_BINS // longest, _LENGTH_BINS - 1)] += 1
    return markup.histogram("Rows by length", counts, ["1", f"{longest:,} tokens"])
