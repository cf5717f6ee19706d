"""The layer map: a column for each block, a row for each kind of layer, and a colour for each treatment."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import WorkbenchError
from workbench.recipe.modifiers import QuantizationModifier
from workbench.ui import markup
from workbench.ui.controls import Question, attempt, button, html, linked, menu, row, show, stack, styled, text_field
from workbench.ui.cutting import Cutter
from workbench.ui.editor import LayerSelection
from workbench.ui.fitting import Fitter
from workbench.ui.live import portrait_html
from workbench.ui.offers import schemes_for
from workbench.ui.panels.cut_map import cut_map_view
from workbench.ui.panels.fit import use_fit
from workbench.ui.runs import RunList
from workbench.units import format_count

_COLOURS = ("blue", "orange", "green", "pink", "sky", "red", "yellow")
"""recipe.css has their values."""
_AFTER_CUTS = "This is the model after its cuts, whose blocks are numbered anew."
_FEW = 4
"""Up to this many treatments, each has a colour of its own. Among more, the colour tells the bits."""
_PREFERRED_COLOURS = {4: "blue", 8: "green", 3: "red", 2: "red", None: "pink"}
_COLOURS_BY_BITS = {2: "red", 3: "orange", 4: "blue", 5: "sky", 6: "pink", 7: "yellow", 8: "green"}


def layer_map_view(
    selection: LayerSelection, fitter: Fitter, cutter: Cutter, runs: RunList, question: Question
) -> widgets.VBox:
    """While it shows a fit, a change is made to the fit, which becomes the recipe."""
    state = runs.state
    picture, about, outcome, portrait = html(), html(), html(), html()

    def change(action: Callable[..., None], *arguments: str) -> None:
        act = partial(attempt, partial(action, *arguments), outcome)
        if fitter.trial:
            use_fit(fitter, question, then=act)
        else:
            act()

    name = text_field("Selected layers", "Click or name layers", "wb-wide", "wb-unlabelled")
    give = styled(menu("Give a scheme", "Give a scheme…", [], partial(change, selection.give)), "wb-unlabelled")
    exclude = button("Exclude", partial(change, selection.exclude), tooltip="Have every step leave these layers alone")
    reset = button("Reset", partial(change, selection.reset), tooltip="Treat these layers like the rest again")
    controls = styled(row(linked(state, "selected", name), give, exclude, reset), "wb-small")
    view = styled(stack(picture, controls, about, outcome, cut_map_view(cutter), portrait), "wb-layers")

    def draw() -> None:
        show(view, state.info)
        if state.info is None:
            return
        plans: Mapping[str, Any] = {}
        info = state.info
        if fitter.trial:
            plans = fitter.trial.layer_plans()
        elif state.plan and state.plan.source is state.info.skeleton:
            plans, info = state.plan.steps.layers, state.plan.cutting.info if state.plan.cutting else info
        schemes = schemes_for(fitter.runtime if fitter.trial else selection.editor.runtime)
        give.options = [give.options[0], *((scheme, scheme) for scheme in schemes)]
        outcome.value = ""
        try:
            layers = selection.layers()
            about.value = markup.hint(_describe(layers, plans)) if layers else ""
        except WorkbenchError as error:
            layers = []
            about.value = markup.error(error)
        picture.value = _LayerMap(info, plans, bool(fitter.trial), layers).html()
        picture.value += markup.hint(_AFTER_CUTS) * (info is not state.info)
        give.disabled = exclude.disabled = reset.disabled = not layers

    def draw_portrait() -> None:
        run = runs.run
        is_of_this_model = run and run.log and run.settings and run.settings.model == state.settings().model
        portrait.value = (
            portrait_html(run.log, state.selected, run.name) if run and run.log and is_of_this_model else ""
        )

    state.watch(draw, "info", "plan", "selected")
    fitter.on_change(draw, "trial")
    state.on_change(draw_portrait, "selected")
    runs.watch(draw_portrait, "run")
    return view


def _describe(layers: list[Any], plans: Mapping[str, Any]) -> str:
    """Return the size of the selected layers, and what the plan does to them."""
    if len(layers) == 1:
        size = f"{layers[0].rows:,} × {layers[0].columns:,} weights"
    else:
        size = f"{len(layers):,} layers, {format_count(sum(layer.rows * layer.columns for layer in layers))} weights"
    counts = Counter(plans[layer.name].description for layer in layers if layer.name in plans)
    treatments = [f"{words} ({count:,})" if len(counts) > 1 else words for words, count in counts.most_common()]
    return f"{size}: {'; '.join(treatments)}" if treatments else size


class _LayerMap:
    """Without `plans`, cells have no colour. A block's experts share cells."""

    def __init__(self, info: Any, plans: Mapping[str, Any], is_fit: bool, selected: list[Any]) -> None:
        self._info = info
        self._is_fit = is_fit
        self._selected = {layer.name for layer in selected}
        self._treatments = {layer.name: plans[layer.name].description if plans else "" for layer in info.layers}
        self._classes = _classes_by_bits(plans.values(), self._is_fit) or _classes_by_treatment(plans.values())

    def html(self) -> str:
        from workbench.planning.model_info import general_kind

        kinds: dict[str, dict[int | None, list[Any]]] = {}
        for layer in self._info.layers:
            kinds.setdefault(general_kind(layer), {}).setdefault(layer.block, []).append(layer)
        rows, outside = self._header(), ""
        for kind, by_block in kinds.items():
            if layers := by_block.pop(None, None):
                classes, attributes = self._cell(layers, kind)
                outside += f'<span {attributes}><i class="{classes}"></i>{escape(kind)}</span>'
            if by_block:
                rows += self._row(kind, by_block)
        title = markup.hint("This is the fit. A change here makes it the recipe.") if self._is_fit else ""
        return (
            f'<div class="wb-map{" wb-trial" * self._is_fit}">{title}'
            f'<div class="wb-grid" style="--wb-blocks:{len(self._info.blocks)}">{rows}</div>'
            f'<div class="wb-keys">{markup.quiet("Outside the blocks")}{outside}</div>'
            f'<div class="wb-keys wb-legend">{self._legend()}</div></div>'
        )

    def _header(self) -> str:
        count = len(self._info.blocks)
        every = 1 if count <= 16 else 5 * math.ceil(count / 100)
        return markup.quiet("Block") + "".join(
            f'<u data-select="{block}" title="{block}">{index if index % every == 0 else ""}</u>'
            for index, block in enumerate(map(escape, self._info.blocks))
        )

    def _row(self, kind: str, by_block: Mapping[int | None, list[Any]]) -> str:
        stem = self._info.blocks[0].rpartition(".")[0]
        everywhere = escape(_pattern(f"{stem}.*.{kind}"))
        cells = [f'<span data-select="{everywhere}" title="{escape(kind)} in every block">{escape(kind)}</span>']
        for index, block in enumerate(self._info.blocks):
            if index in by_block:
                classes, attributes = self._cell(by_block[index], f"{block}.{kind}")
                cells.append(f'<i class="{classes}" {attributes}></i>')
            else:
                cells.append("<b></b>")
        return "".join(cells)

    def _cell(self, layers: list[Any], name: str) -> tuple[str, str]:
        """Return the classes that colour a cell, and the attributes that give it its click and its tooltip."""
        treatments = {self._treatments[layer.name] for layer in layers}
        if len(treatments) > 1:
            treatment, classes = "experts that differ", "wb-mixed"
        else:
            treatment = treatments.pop()
            classes = self._classes.get(treatment, "")
        if any(layer.name in self._selected for layer in layers):
            classes += " wb-selected"
        tooltip = layers[0].name
        if len(layers) > 1:
            tooltip += f" and {len(layers) - 1} more"
        if treatment:
            tooltip += f": {treatment}"
        return classes, f'data-select="{escape(_pattern(name))}" title="{escape(tooltip)}"'

    def _legend(self) -> str:
        counts = Counter(filter(None, self._treatments.values()))
        order = self._classes if len(self._classes) > _FEW else dict(counts.most_common())
        return "".join(
            f'<span><i class="{self._classes[words]}"></i>{escape(words)} {markup.quiet(f"({counts[words]:,})")}</span>'
            for words in order
        )


def _pattern(name: str) -> str:
    """Return a recipe's pattern for a name in which a star stands for any number."""
    return "re:" + r"\d+".join(map(re.escape, name.split("*"))) + "$" if "*" in name else name


def _classes_by_bits(plans: Collection[Any], is_fit: bool) -> dict[str, str]:
    """Return CSS classes for each treatment of a fit, or of many schemes with one method. Otherwise it is empty."""
    examples = {plan.description: plan for plan in plans}
    active = [plan for plan in examples.values() if plan.active]
    if not is_fit and len(examples) <= _FEW:
        return {}
    if len({plan.method for plan in active} - {QuantizationModifier.method}) > 1:
        return {}
    if any(plan.pruners or not plan.quantization for plan in active):
        return {}
    return {
        plan.description: f"wb-{_COLOURS_BY_BITS.get(plan.bits, 'alone')} wb-shade-{_shade(plan)}"
        for plan in sorted(examples.values(), key=lambda plan: (plan.bits, -_shade(plan)))
    }


def _shade(plan: Any) -> int:
    """Return 0 to 3, which is the paler the larger the quantization groups are."""
    group_size = plan.grid.tile[1] if plan.grid else 32
    return 3 if group_size is None else (group_size > 32) + (group_size > 64)


def _classes_by_treatment(plans: Collection[Any]) -> dict[str, str]:
    """Return CSS classes for each treatment. Colours follow the bits where they can, so that edits keep them still."""
    classes: dict[str, str] = {}
    free = list(_COLOURS)
    for plan in plans:
        if plan.description in classes:
            continue
        if not plan.active:
            classes[plan.description] = "wb-alone"
            continue
        preferred = _PREFERRED_COLOURS.get(plan.bits if plan.quantization else None)
        colour = preferred if preferred in free else free[0]
        free = [other for other in free if other != colour] or list(_COLOURS)
        marks = " wb-pruned" * bool(plan.pruners or plan.keeps_zeros) + " wb-smoothed" * bool(plan.smoothers)
        classes[plan.description] = f"wb-{colour}{marks}"
    return classes
