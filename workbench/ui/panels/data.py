"""The calibration data, and what the model will see of it."""

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.controls import fold, html, option_box, option_field, panel, row, text_field
from workbench.ui.figures.bars import lengths_html
from workbench.ui.state import State


def data_panel(state: State) -> widgets.VBox:
    sample = html()

    def draw() -> None:
        sample.value = markup.error(state.error_of("data")) or _sample_html(state)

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
        text_field(state, "dataset", "Calibration data", "Built-in set"),
        html(markup.hint("A text, JSON, CSV or Parquet file, or a Hub dataset, ideally like the text in real use.")),
        row(text_field(state, "rows", "Rows", "Automatic"), text_field(state, "length", "Tokens per row", "Automatic")),
        sample,
        fold("Splits and columns", more),
    )


def _sample_html(state: State) -> str:
    data = state.plan and state.plan.data
    if not data:
        return ""
    notices = markup.notices(state.plan.rows.notices)
    if not data.rows_used:
        return notices or markup.hint("This recipe needs no calibration data.")
    lengths = lengths_html(data.lengths, data.max_seq_length) if len(set(data.lengths)) > 1 else ""
    title = markup.hint(f"From {data.line()}. The first, as the model sees it:")
    return notices + title + markup.verbatim(data.example) + lengths
