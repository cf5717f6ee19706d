"""Blocks by kinds of layer, coloured by what the plan does to each."""

import math
import re
from collections import Counter
from collections.abc import Collection
from html import escape
from typing import Any

_COLOURS = ("blue", "orange", "green", "pink", "sky", "red", "yellow")
"""figures.css has their values."""
_USUAL = {4: "blue", 8: "green", 3: "red", 2: "red", None: "pink"}
_BY_BITS = {2: "red", 3: "orange", 4: "blue", 5: "sky", 6: "pink", 7: "yellow", 8: "green"}
_FEW = 4
"""With more schemes than this, each has no colour of its own."""
_MIXED = "experts that differ"


def layer_map(survey: Any, plan: Any, selected: Collection[str], fit: Any = None) -> str:
    """A `fit` is shown in place of the plan. Without either, cells have no colour. A block's experts share cells."""
    from workbench.engine.planning.survey import general_kind

    planned = plan.steps.layers if plan and plan.skeleton is survey.skeleton else {}
    planned = fit.layer_plans() if fit else planned
    words = {layer.name: planned[layer.name].description if planned else "" for layer in survey.layers}
    looks = _looks(planned.values(), bool(fit))
    cells: dict[str, dict[int | None, list[Any]]] = {}
    for layer in survey.layers:
        cells.setdefault(general_kind(layer), {}).setdefault(layer.block, []).append(layer)

    def cell(layers: list[Any], pattern: str, label: str = "") -> str:
        found = {words[layer.name] for layer in layers}
        said = found.pop() if len(found) == 1 else _MIXED
        name = layers[0].name + f" and {len(layers) - 1} more" * (len(layers) > 1)
        look = looks.get(said, "wb-mixed" * bool(said)) + " wb-selected" * any(x.name in selected for x in layers)
        target = f'data-select="{escape(pattern)}" title="{escape(name + f": {said}" * bool(said))}"'
        return (
            f'<span {target}><i class="{look}"></i>{escape(label)}</span>'
            if label
            else f'<i class="{look}" {target}></i>'
        )

    stem, count = survey.blocks[0].rpartition(".")[0], len(survey.blocks)
    step = 1 if count <= 32 else 5 * math.ceil(count / 100)
    grid = ['<span class="wb-quiet">Block</span>']
    for index, block in enumerate(map(escape, survey.blocks)):
        grid.append(f'<u data-select="{block}" title="{block}">{index if index % step == 0 else ""}</u>')
    outside = []
    for kind, by_block in cells.items():
        if layers := by_block.pop(None, None):
            outside.append(cell(layers, _pattern(kind), kind))
        if by_block:
            everywhere = escape(_pattern(f"{stem}.*.{kind}"))
            grid.append(f'<span data-select="{everywhere}" title="{escape(kind)} in every block">{escape(kind)}</span>')
            grid += [
                cell(by_block[index], _pattern(f"{block}.{kind}")) if index in by_block else "<b></b>"
                for index, block in enumerate(survey.blocks)
            ]
    counts = Counter(filter(None, words.values()))
    legend = "".join(
        f'<span><i class="{looks[said]}"></i>{escape(said)} <span class="wb-quiet">({counts[said]:,})</span></span>'
        for said in (looks if len(looks) > _FEW else dict(counts.most_common()))
    )
    title = '<div class="wb-quiet">The fit at the slider. It is not the recipe yet.</div>' * bool(fit)
    return (
        f'<div class="wb-map{" wb-trial" * bool(fit)}">{title}'
        f'<div class="wb-grid" style="--wb-blocks:{count}">{"".join(grid)}</div>'
        f'<div class="wb-keys"><span class="wb-quiet">Outside the blocks</span>{"".join(outside)}</div>'
        f'<div class="wb-keys wb-legend">{legend}</div></div>'
    )


def _pattern(name: str) -> str:
    """A star stands for any number."""
    return "re:" + r"\d+".join(map(re.escape, name.split("*"))) + "$" if "*" in name else name


def _looks(plans: Collection[Any], is_fit: bool) -> dict[str, str]:
    """Classes for each treatment. Colours follow the bits where they can, so they hold still from edit to edit."""
    examples = {plan.description: plan for plan in plans}
    if len({plan.method for plan in plans if plan.active} - {"rtn"}) <= 1 and (is_fit or len(examples) > _FEW):
        ranked = sorted(examples.items(), key=lambda item: (item[1].bits, -_shade(item[1])))
        if all(plan.quantization and not plan.prunings for _, plan in ranked if plan.active):
            return {said: f"wb-{_BY_BITS.get(x.bits, 'alone')} wb-shade-{_shade(x)}" for said, x in ranked}
    looks: dict[str, str] = {}
    free = list(_COLOURS)
    for plan in plans:
        if plan.description in looks:
            continue
        if not plan.active:
            looks[plan.description] = "wb-alone"
            continue
        usual = _USUAL.get(plan.bits if plan.quantization else None)
        colour = usual if usual in free else free[0]
        free = [other for other in free if other != colour] or list(_COLOURS)
        marks = " wb-pruned" * bool(plan.prunings or plan.keeps_zeros) + " wb-smoothed" * bool(plan.smoothings)
        looks[plan.description] = f"wb-{colour}{marks}"
    return looks


def _shade(plan: Any) -> int:
    group = plan.grid.tile[1] if plan.grid else 32
    return 3 if group is None else (group > 32) + (group > 64)
