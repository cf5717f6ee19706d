"""Where and how to save the latest result: the files that it will make, and their verification."""

from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.ui import markup
from workbench.ui.actions import Actions
from workbench.ui.controls import button, checkbox, field, html, panel, row, show, text_field
from workbench.ui.figures.bars import bars
from workbench.ui.state import STORAGE, State
from workbench.units import format_size

_ADVICE = {
    "compressed": "Quantized weights are packed, in the compressed-tensors format that transformers loads.",
    "bitmask": "Pruned weights are left out too. wb.load reads this; current transformers and vLLM do not.",
    "dense": "The changed weights at full size, for tools that read no compressed format.",
}
_SHARDS_SHOWN = 6


def save_panel(state: State, actions: Actions) -> widgets.VBox:
    storage = field(widgets.Dropdown(description="Format", options=[(name.capitalize(), name) for name in STORAGE]))
    save, stop = button("Save", actions.save, primary=True), button("Stop", actions.jobs.stop)
    title, layout, outcome = html(), html(), html()

    def draw_title() -> None:
        title.value = markup.heading("Save", _ADVICE[state.storage])

    def draw_layout() -> None:
        layout.value = markup.status(state.shards_status) or (_shards_html(state.shards) if state.shards else "")

    def draw() -> None:
        save.disabled = bool(state.activity)
        show(stop, state.activity == "save")
        verification = "" if state.verification is None else state.verification.summary().html()
        outcome.value = markup.status(state.save_status) + verification

    link((state, "storage"), (storage, "value"))
    state.watch(draw_title, "storage")
    state.watch(draw_layout, "shards", "shards_status")
    state.watch(draw, "activity", "save_status", "verification")
    return panel(
        "save",
        title,
        row(
            text_field(state, "folder", "Folder", "", "wb-wide"),
            text_field(state, "max_shard_size", "Largest shard"),
            storage,
            checkbox(state, "overwrite", "Overwrite"),
            save,
            stop,
        ),
        layout,
        outcome,
    )


def _shards_html(shards: tuple[Any, ...]) -> str:
    sizes = [shard.bytes for shard in shards]
    rows = [
        (x.name, x.bytes / max(sizes), f"{format_size(x.bytes)}, {len(x.tensors):,} tensor{'s' * (len(x.tensors) > 1)}")
        for x in shards
    ]
    rest = rows[_SHARDS_SHOWN:]
    return (
        markup.hint(
            f"The weights go in {len(shards):,} file{'s' * (len(shards) > 1)}, {format_size(sum(sizes))} in all:"
        )
        + bars(rows[:_SHARDS_SHOWN])
        + (markup.folded(f"{len(rest):,} more", bars(rest)) if rest else "")
    )
