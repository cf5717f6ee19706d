"""The Model and Data panels."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.controls import button, fold, html, linked, option_box, option_field, panel, row, show, text_field
from workbench.ui.state import State
from workbench.units import format_size

_DATA_ADVICE = "A text, JSON, CSV or Parquet file, or a Hub dataset, ideally like the text in real use."
_LENGTH_BINS = 24


def model_panel(state: State, read_again: Callable[[], None]) -> widgets.VBox:
    name = text_field("Hub id or folder", "", "wb-wide")
    again = button(
        "Read again", read_again, tooltip="Read the model and the data again, after they have changed on disk"
    )
    about, memory = html(), html()

    def model_as_text() -> str:
        return state.model if isinstance(state.model, str) else ""

    def draw_name() -> None:
        loaded = f"A loaded {type(state.model).__name__}"
        name.placeholder = "HuggingFaceTB/SmolLM2-135M-Instruct" if isinstance(state.model, str) else loaded
        name.value = model_as_text()
        show(again, state.has_model)

    def draw_about() -> None:
        about.value = markup.error(state.error_of("model")) or (_model_html(state.info) if state.info else "")

    def draw_memory() -> None:
        memory.value = markup.facts(map(_memory_fact, state.capacities)) if state.capacities else ""

    def edit(_: object) -> None:
        if name.value != model_as_text():
            state.model = name.value

    def more() -> list[widgets.Widget]:
        return [
            row(
                option_field(state, "revision", "Revision", "main"),
                option_field(state, "device", "Device", "A GPU, if any"),
                option_field(state, "max_memory", "RAM limit", "None"),
            ),
            option_field(state, "distill_teacher", "Teacher, for distillation", "The uncompressed source"),
            option_box(state, "trust_remote_code", "Run the code that comes with the model"),
        ]

    state.watch(draw_name, "model")
    state.watch(draw_about, "info", "problem")
    state.watch(draw_memory, "capacities")
    name.observe(edit, "value")
    title = html(markup.heading("Model"))
    return panel("model", title, row(name, again), about, memory, fold("Revision, device and teacher", more))


def _model_html(info: Any) -> str:
    sizes = [(part.kind, part.bytes, format_size(part.bytes)) for part in info.parts]
    return markup.facts(info.summary().facts) + markup.bars(sizes, "smaller kinds of layer")


def _memory_fact(capacity: Any) -> tuple[str, str]:
    device = "CPU" if capacity.device == "cpu" else capacity.device
    return device, f"{capacity.name}: {format_size(capacity.free_bytes)} free of {format_size(capacity.total_bytes)}"


def data_panel(state: State) -> widgets.VBox:
    about = html()

    def draw() -> None:
        about.value = markup.error(state.error_of("data")) or _data_html(state.plan)

    def more() -> list[widgets.Widget]:
        return [
            row(
                option_field(state, "dataset_config_name", "Configuration", "The default"),
                option_field(state, "splits", "Split", "Automatic"),
                option_field(state, "text_column", "Text column", "Automatic"),
            ),
            row(
                option_box(state, "concatenate_data", "Join the rows"),
                option_box(state, "shuffle_calibration_samples", "Shuffle", default=True),
                option_box(state, "evaluate", "Measure quality", default=True),
            ),
        ]

    state.watch(draw, "plan", "problem")
    return panel(
        "data",
        html(markup.heading("Data")),
        linked(state, "dataset", text_field("Calibration data", "Built-in set")),
        html(markup.hint(_DATA_ADVICE)),
        row(
            linked(state, "samples", text_field("Rows", "Automatic")),
            linked(state, "length", text_field("Tokens per row", "Automatic")),
        ),
        about,
        fold("Splits and columns", more),
    )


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
