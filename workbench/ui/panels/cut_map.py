"""The part of the layer map that shows how much each block and expert matters. A click drops or spares one."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from html import escape

import ipywidgets as widgets

from workbench.errors import RecipeError
from workbench.ui import markup
from workbench.ui.controls import attempt, button, disable_while_busy, html, job_status, row, show, stack, styled
from workbench.ui.cutting import Cutter, Wish

_ADVICE = "Click a block or an expert to drop it. Under a sparsity, a second click spares it."
_SCALE = " Darker ones matter more."
_WISHES = {"drop": ("wb-dropped", ", dropped"), "ignore": ("wb-spared", ", spared"), None: ("", "")}


def cut_map_view(cutter: Cutter) -> widgets.VBox:
    state, picture, refusal = cutter.state, html(), html()
    opener = styled(widgets.ToggleButton(description="Blocks and experts"), "wb-fold")
    weigh = button("Weigh them", partial(attempt, cutter.measure, refusal), tooltip="Measure how much each matters")
    body = stack(picture, styled(row(weigh), "wb-small"), job_status(cutter), refusal)
    had_cut = False

    def draw() -> None:
        show(body, opener.value)
        show(weigh, cutter.importance is None)
        if opener.value and state.info:
            wishes: Mapping[str, Wish] = {}
            with suppress(RecipeError):
                wishes = cutter.wishes()
            picture.value = _map_html(cutter, wishes)

    def open_for_a_cut() -> None:
        nonlocal had_cut
        has_cut = bool(state.plan and any(cut.method != "width" for cut in state.plan.cuts))
        opener.value, had_cut = opener.value or (has_cut and not had_cut), has_cut

    opener.observe(lambda _: draw(), "value")
    state.watch(draw, "info", "recipe_text")
    state.watch(open_for_a_cut, "plan")
    cutter.on_change(draw, "importance")
    cutter.on_change(lambda: opener.set_trait("value", opener.value or bool(cutter.importance)), "importance")
    disable_while_busy(state, weigh)
    return styled(stack(opener, body), "wb-cuts")


def _map_html(cutter: Cutter, wishes: Mapping[str, Wish]) -> str:
    blocks, measured, experts = cutter.state.info.blocks, cutter.importance, cutter.experts
    cells = _cells(blocks, measured.blocks if measured else {}, wishes, "KL without it")
    every = 1 if len(blocks) <= 16 else 5 * math.ceil(len(blocks) / 100)
    numbers = "".join(f"<u>{index if index % every == 0 else ''}</u>" for index in range(len(blocks)))
    grids = _grid(len(blocks), f"{markup.quiet('Block')}{numbers}<span>as given</span>{cells}")
    if experts:
        scores, count = measured.experts if measured else {}, max(map(len, experts.values()))
        rows = (
            f"<span>experts of {blocks.index(block)}</span>{_cells(names, scores, wishes, 'saliency')}"
            + "<b></b>" * (count - len(names))
            for block, names in experts.items()
        )
        grids += _grid(count, "".join(rows))
    return f'<div class="wb-map">{grids}</div>{markup.hint(_ADVICE + _SCALE * bool(measured))}'


def _grid(columns: int, cells_html: str) -> str:
    return f'<div class="wb-grid" style="--wb-blocks:{columns}">{cells_html}</div>'


def _cells(names: Sequence[str], scores: Mapping[str, float], wishes: Mapping[str, Wish], figure: str) -> str:
    """The shades are on a logarithmic scale, over one row."""
    logs = {name: math.log(max(scores[name], 1e-6)) for name in names if name in scores}
    least, most, cells = min(logs.values(), default=0), max(logs.values(), default=0), []
    for name in names:
        look, (kind, words) = "", _WISHES[wishes.get(name)]
        if name in logs:
            share = (logs[name] - least) / (most - least or 1)
            look, words = (
                f' style="background-color:rgba(0,114,178,{0.1 + 0.9 * share:.2f})"',
                f": {figure} {scores[name]:.3g}{words}",
            )
        cells.append(f'<i class="{kind}" data-cut="{escape(name)}" title="{escape(name + words)}"{look}></i>')
    return "".join(cells)
