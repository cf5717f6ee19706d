"""The model, what its headers say of it, and the devices that could work on it."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.controls import button, field, fold, html, option_box, option_field, panel, row, show
from workbench.ui.figures.bars import bars
from workbench.ui.state import State
from workbench.units import format_size

_PARTS_SHOWN = 6


def model_panel(state: State, read_again: Callable[[], None]) -> widgets.VBox:
    model = field(widgets.Text(description="Hub id or folder", continuous_update=False), "wb-wide")
    again, about, memory = button("Read again", read_again), html(), html()
    again.tooltip = "Read the model and the data again, after they have changed on disk"

    def as_text() -> str:
        return state.model if isinstance(state.model, str) else ""

    def draw_name() -> None:
        loaded = f"A loaded {type(state.model).__name__}"
        model.placeholder = "HuggingFaceTB/SmolLM2-135M-Instruct" if isinstance(state.model, str) else loaded
        model.value = as_text()
        show(again, state.has_model)

    def draw_survey() -> None:
        about.value = markup.error(state.error_of("model")) or (_survey_html(state.survey) if state.survey else "")

    def draw_memory() -> None:
        memory.value = _capacities_html(state.capacities) if state.capacities else ""

    def edit(_: object) -> None:
        if model.value != as_text():
            state.model = model.value

    def more() -> list[widgets.Widget]:
        device = option_field(state, "device", "Device", "A GPU, if any")
        limit = option_field(state, "max_memory", "RAM limit", "None")
        remote_code = option_box(state, "trust_remote_code", "Run the code that comes with the model")
        teacher = option_field(state, "distill_teacher", "Teacher, for distillation", "The uncompressed source")
        return [row(option_field(state, "revision", "Revision", "main"), device, limit), teacher, remote_code]

    state.watch(draw_name, "model")
    state.watch(draw_survey, "survey", "problem")
    state.watch(draw_memory, "capacities")
    model.observe(edit, "value")
    title = html(markup.heading("Model"))
    return panel("model", title, row(model, again), about, memory, fold("Revision, device and teacher", more))


def _survey_html(survey: Any) -> str:
    parts = [(part.kind, part.bytes) for part in survey.parts]
    rows = [(kind, size / parts[0][1], format_size(size)) for kind, size in parts]
    rest = rows[_PARTS_SHOWN:]
    return (
        markup.facts(survey.summary().facts)
        + bars(rows[:_PARTS_SHOWN])
        + (markup.folded(f"{len(rest)} smaller kinds of layer", bars(rest)) if rest else "")
    )


def _capacities_html(capacities: tuple[Any, ...]) -> str:
    return markup.facts(
        (
            found.device.upper() if found.device == "cpu" else found.device,
            f"{found.name}: {format_size(found.free_bytes)} free of {format_size(found.total_bytes)}",
        )
        for found in capacities
    )
