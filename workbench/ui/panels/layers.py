"""The map of the model's layers, and the controls that make an exception of those that are selected."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.errors import WorkbenchError
from workbench.recipe.schemes import USUAL_SCHEMES
from workbench.ui import markup
from workbench.ui.controls import button, html, menu, row, show, styled, text_field
from workbench.ui.figures.layer_map import layer_map
from workbench.ui.selection import Selected
from workbench.ui.state import State
from workbench.units import format_count

_ADVICE = "Click a layer, a row's name or a block's number, to exclude it or give it another scheme."


def layers_view(state: State, selected: Selected) -> widgets.VBox:
    picture, about = html(), html()

    def attempt(action: Callable[..., None], *arguments: str) -> None:
        try:
            action(*arguments)
        except WorkbenchError as error:
            about.value = markup.error(error)

    name = text_field(state, "selected", "Selected layers", "A name or a pattern", "wb-wide")
    scheme = menu("Give a scheme", "Choose…", ((x, x) for x in USUAL_SCHEMES), partial(attempt, selected.give))
    exclude, reset = (
        button("Exclude", partial(attempt, selected.exclude)),
        button("Reset", partial(attempt, selected.reset)),
    )
    reset.tooltip = "Treat these layers like the rest again"
    view = styled(widgets.VBox([picture, row(name, scheme, exclude, reset), about]), "wb-stack", "wb-layers")

    def draw() -> None:
        show(view, state.survey)
        if state.survey is None:
            return
        try:
            layers = selected.layers()
            about.value = markup.hint(_described(layers, state.plan) if layers else _ADVICE)
        except WorkbenchError as error:
            layers, about.value = [], markup.error(error)
        picture.value = layer_map(state.survey, state.plan, {layer.name for layer in layers}, state.trial)
        scheme.disabled = exclude.disabled = reset.disabled = not layers

    state.watch(draw, "survey", "plan", "selected", "trial")
    return view


def _described(layers: list[Any], plan: Any) -> str:
    first, weights = layers[0], format_count(sum(layer.rows * layer.columns for layer in layers))
    size = f"{first.rows:,} × {first.columns:,}" if len(layers) == 1 else f"{len(layers):,} layers, {weights}"
    planned = plan.steps.layers if plan else {}
    counts = Counter(planned[layer.name].description for layer in layers if layer.name in planned)
    fates = "; ".join(f"{words} ({count:,})" if len(counts) > 1 else words for words, count in counts.most_common())
    return f"{size} weights" + f": {fates}" * bool(fates)
