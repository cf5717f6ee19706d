"""What the latest finished run measured."""

from typing import Any

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.controls import html, panel
from workbench.ui.state import State
from workbench.units import format_duration, format_size


def result_panel(state: State) -> widgets.VBox:
    body = html()

    def draw() -> None:
        if state.runs:
            planned = state.log.plan.notices if state.log.plan else ()
            body.value = _result_html(state.runs[-1], len(state.runs), planned)

    state.watch(draw, "runs")
    return panel("result", body)


def _result_html(result: Any, number: int, already_shown: tuple[Any, ...]) -> str:
    share = result.output_bytes / result.source_bytes
    figures = [("Size", format_size(result.output_bytes), f"{share:.0%} of {format_size(result.source_bytes)}")]
    cost = f"Run {number} took {format_duration(result.seconds)} and {format_size(result.peak_bytes)} of RAM"
    if result.peak_device_bytes:
        cost += f", with {format_size(result.peak_device_bytes)} of GPU memory"
    if quality := result.quality:
        cost += f"; quality is measured on {quality.tokens:,} held-out tokens"
        figures += [
            ("KL divergence", f"{quality.kl:.3g}", "0 would be identical"),
            ("Perplexity", f"{quality.perplexity:,.2f}", f"the original's is {quality.base_perplexity:,.2f}"),
            ("Same next token", f"{quality.top1:.1%}", "as the original picks"),
        ]
    return (
        markup.heading("Result", cost)
        + markup.tiles(figures)
        + _stages_html(result)
        + markup.notices(notice for notice in result.notices if notice not in already_shown)
        + markup.folded("The result in full", result.summary().html())
    )


def _stages_html(result: Any) -> str:
    stages = result.stages.dropna(subset="kl")
    if len(stages) < 2:
        return ""
    return markup.tiles([(f"KL after {x.name}", f"{x.kl:.3g}", x.description) for x in stages.itertuples()])
