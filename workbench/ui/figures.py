"""The widget's HTML figures. Each function escapes the text that it takes, except for parameters named `*_html`."""

import math
import re
from bisect import bisect
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from html import escape
from typing import Any

from workbench.api.answers import Answers
from workbench.display import notice_html, size_against_kl
from workbench.engine.events import LayerPortrait, LayerResult
from workbench.errors import Notice
from workbench.storage.runs import RUNS
from workbench.ui.state import Listing, Status
from workbench.units import format_size


def heading(title: str, aside: str = "") -> str:
    return f'<div class="wb-heading"><h3>{escape(title)}</h3><span class="wb-quiet">{escape(aside)}</span></div>'


def hint(text: str) -> str:
    return f'<div class="wb-quiet">{escape(text)}</div>'


def tiles(figures: Iterable[tuple[str, str, str]], *, estimates: bool = False) -> str:
    """A row of (label, value, explanation). Estimates are outlined, and measurements are filled."""
    cells = "".join(
        f'<div class="wb-tile"><div>{escape(label)}</div><b>{escape(value)}</b>{hint(explanation)}</div>'
        for label, value, explanation in figures
    )
    return f'<div class="wb-tiles{" wb-estimates" * estimates}">{cells}</div>'


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    rows = "".join(f"<dt>{escape(label)}</dt><dd>{escape(value)}</dd>" for label, value in pairs)
    return f'<dl class="wb-facts">{rows}</dl>'


def error(problem: Exception | None) -> str:
    return status(Status("error", str(problem), getattr(problem, "details", ""))) if problem else ""


def notices(found: Iterable[Notice]) -> str:
    return "".join(map(notice_html, found))


def folded(title: str, body_html: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{body_html}</details>"


def verbatim(text: str) -> str:
    return f'<pre class="wb-verbatim">{escape(text)}</pre>'


def status(current: Status) -> str:
    if not current.message:
        return ""
    role = "alert" if current.level == "error" else "status"
    details = folded("Details", verbatim(current.details)) if current.details.strip() else ""
    return f'<div class="wb-status wb-{current.level}" role="{role}">{escape(current.message)}{details}</div>'


_KL_STEPS = (0.02, 0.1, 0.3, 1.0)


def side_by_side(answers: Answers, finished: bool) -> str:
    if finished and answers.original is None:
        return ""
    texts, at = (answers.original, answers.compressed), answers.first_difference
    # While they grow, one answer is merely ahead of the other.
    if not finished and at is not None and (a := texts[0] or "", b := texts[1] or "") and a[: len(b)] == b[: len(a)]:
        at = None
    cards = "".join(
        f'<div class="wb-answer" data-model="{side}"><b>{side.capitalize()}</b>'
        f'<div>{_prompt(answers)}<span class="wb-continuation">{_marked(text or "", at)}</span></div></div>'
        for side, text in zip(("original", "compressed"), texts, strict=True)
    )
    verdict = "The answers are the same" if at is None else "The first difference is marked"
    return f'<div class="wb-answers">{cards}</div>' + (hint(verdict) if finished else "")


def token_view(answers: Answers) -> str:
    if not answers.tokens:
        return ""
    opening = escape(answers.unscored) if answers.original is None else _prompt(answers)
    tokens = "".join(map(_token, answers.tokens))
    return f'<div class="wb-answer wb-tokens"><div>{opening}{tokens}</div></div>{hint(answers.agreement)}'


def token_key() -> str:
    labels = [f"under {_KL_STEPS[0]:g}", *(f"{step:g}+" for step in _KL_STEPS)]
    levels = "".join(f'<span class="wb-kl-{level}">{label}</span>' for level, label in enumerate(labels))
    return (
        f'<div class="wb-keys wb-token-key"><span class="wb-quiet">KL divergence at the token</span>{levels}'
        '<span class="wb-other-top">another first choice</span>'
        '<span class="wb-quiet">Hover for the alternatives.</span></div>'
    )


def _prompt(answers: Answers) -> str:
    return f'<span class="wb-quiet">{escape(answers.prompt + chr(10) * answers.chat)}</span>'


def _marked(text: str, at: int | None) -> str:
    if at is None:
        return escape(text)
    word = re.match(r"\s*(\w{1,20}|\S)?", text[at:])
    end = at + (word.end() if word else 0)
    return f"{escape(text[:at])}<mark>{escape(text[at:end])}</mark>{escape(text[end:])}"


def _token(score: Any) -> str:
    choices = score.alternatives if score.token in score.alternatives else (*score.alternatives, score.token)
    rows = "".join(
        f'<span class="{"wb-own" * (choice == score.token)}">{escape(_visible(choice.text))}</span>'
        f"<span>{choice.compressed:.1%}</span><span>{choice.original:.1%}</span>"
        for choice in choices
    )
    card = f'<span role="tooltip"><b>KL {score.kl:.2g}</b><b>Compressed</b><b>Original</b>{rows}</span>'
    look = f"wb-token wb-kl-{bisect(_KL_STEPS, score.kl)}{' wb-other-top' * (not score.same_top)}"
    text = escape(score.token.text).replace("\n", "↵\n")
    return f'<span class="{look}" tabindex="0"><span class="wb-piece">{text}</span>{card}</span>'


def _visible(text: str) -> str:
    return text.replace("\n", "↵").replace(" ", "·")


_LENGTH_BINS = 24


def bars(rows: Iterable[tuple[str, float, str]]) -> str:
    """Rows of (label, share of the full width, value)."""
    cells = "".join(
        f'<span>{escape(label)}</span><div class="wb-track"><div style="width:{min(share, 1):.1%}"></div></div>'
        f'<span class="wb-quiet">{escape(value)}</span>'
        for label, share, value in rows
    )
    return f'<div class="wb-bars">{cells}</div>'


def histogram(title: str, counts: Sequence[int], ticks: Sequence[str], tallest: float | None = None) -> str:
    """Bars above `tallest` are cut off."""
    top = tallest or max(counts) or 1
    columns = "".join(
        f"M{at + 0.08} 1h.84v{-min(max(n / top, 0.012), 1):.3f}h-.84z" for at, n in enumerate(counts) if n
    )
    axis = "".join(f"<span>{escape(tick)}</span>" for tick in ticks)
    return _figure(title, "histogram", len(counts), 1, columns, f'<div class="wb-axis">{axis}</div>')


def lengths_html(lengths: Sequence[int], longest: int) -> str:
    counts = [0] * _LENGTH_BINS
    for length in lengths:
        counts[min((length - 1) * _LENGTH_BINS // longest, _LENGTH_BINS - 1)] += 1
    return histogram("Rows by length", counts, ["1", f"{longest:,} tokens"])


def portrait_html(portrait: LayerPortrait, layer: LayerResult) -> str:
    ticks = [f"{-portrait.limit:.2g}", "0", f"{portrait.limit:.2g}"]
    height, width = len(portrait.mask), len(portrait.mask[0])
    kept = "".join(
        f"M{x + 0.06} {y + 0.06}h.88v.88h-.88z"
        for y, row in enumerate(portrait.mask)
        for x, weight in enumerate(row)
        if weight == "1"
    )
    key = hint(f"{height} × {width} weights; gaps are zeros")
    facts = [layer.method, layer.scheme, f"error {layer.error:.2%}", f"{layer.sparsity:.1%} zeros", layer.note]
    middle = len(portrait.after) // 2
    # On one scale, which the zeros of a pruned layer would flatten.
    tallest = 1.3 * max(*portrait.before, *portrait.after[:middle], *portrait.after[middle + 1 :])
    figures = (
        histogram("Weights before", portrait.before, ticks, tallest),
        histogram(
            "After" + ", with the bar at 0 cut off" * (max(portrait.after) > tallest), portrait.after, ticks, tallest
        ),
        _figure("Mask", "mask", width, height, kept, key),
    )
    return (
        f'<div class="wb-portrait"><div><b>{escape(portrait.name)}</b> '
        f'<span class="wb-quiet">{escape(", ".join(filter(None, facts)))}</span></div>{"".join(figures)}</div>'
    )


def _figure(title: str, kind: str, width: int, height: int, path: str, footer_html: str) -> str:
    return (
        f'<figure class="wb-{kind}"><figcaption>{escape(title)}</figcaption>'
        f'<svg role="img" aria-label="{escape(title)}" viewBox="0 0 {width} {height}" preserveAspectRatio="none">'
        f'<path d="{path}"/></svg>{footer_html}</figure>'
    )


_COLOURS = ("blue", "orange", "green", "pink", "sky", "red", "yellow")
"""figures.css has their values."""
_USUAL = {4: "blue", 8: "green", 3: "red", 2: "red", None: "pink"}
_BY_BITS = {2: "red", 3: "orange", 4: "blue", 5: "sky", 6: "pink", 7: "yellow", 8: "green"}
_FEW = 4
"""With more schemes than this, each has no colour of its own."""
_MIXED = "experts that differ"


def layer_map(info: Any, plan: Any, selected: Collection[str], fit: Any = None) -> str:
    """A `fit` is shown in place of the plan. Without either, cells have no colour. A block's experts share cells."""
    from workbench.planning.model_info import general_kind

    planned = plan.steps.layers if plan and plan.skeleton is info.skeleton else {}
    planned = fit.layer_plans() if fit else planned
    words = {layer.name: planned[layer.name].description if planned else "" for layer in info.layers}
    looks = _looks(planned.values(), bool(fit))
    cells: dict[str, dict[int | None, list[Any]]] = {}
    for layer in info.layers:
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

    stem, count = info.blocks[0].rpartition(".")[0], len(info.blocks)
    step = 1 if count <= 32 else 5 * math.ceil(count / 100)
    grid = ['<span class="wb-quiet">Block</span>']
    for index, block in enumerate(map(escape, info.blocks)):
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
                for index, block in enumerate(info.blocks)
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


_ADVICE = (
    "Click a title to sort. Pick one run or two to compare or delete them. The line joins those that no other beats."
)


def table_html(table: Any, sorted_by: tuple[str, bool], picked: Sequence[str]) -> str:
    """`sorted_by` is a column, and whether it ascends."""
    if table is None:
        return hint(f"There are no runs in {RUNS} yet.")
    from workbench.api.compare import SHOWN, cells_html

    column, ascends = sorted_by
    order = f' aria-sort="{"ascending" if ascends else "descending"}"'
    titles = "".join(
        f'<th{order * (name == column)}><button data-sort="{name}">{title}</button></th>'
        for name, (title, _) in SHOWN.items()
    )
    places = {name: place for place, name in enumerate(table["name"][table["folder"].notna()], 1)}
    rows = []
    for row in table.sort_values(column, ascending=ascends, kind="stable").to_dict("records"):
        if (name := row["name"]) in places:
            box = f'<button role="checkbox" aria-checked="{str(name in picked).lower()}" aria-label="{escape(name)}">'
            rows.append(f'<tr data-pick="{escape(name)}"><td>{box}</button> {places[name]}</td>{cells_html(row)}</tr>')
        else:
            rows.append(f'<tr class="wb-baseline"><td></td>{cells_html(row)}</tr>')
    body = f'<div class="wb-table"><table><tr><th></th>{titles}</tr>{"".join(rows)}</table></div>'
    return body + size_against_kl(table.points(picked)) + hint(_ADVICE)


def disk_html(listing: Listing) -> str:
    entries = [] if listing.table is None else listing.table.entries.values()
    own = [entry.disk_bytes for entry in entries if entry.folder.parent.name == RUNS.name]
    unfinished = f", and unfinished ones {format_size(listing.unfinished_bytes)}" * bool(listing.unfinished_bytes)
    return hint(f"On the disk, the runs in {RUNS} take {format_size(sum(own))}{unfinished}.") * bool(own or unfinished)


def answers_html(answers: Mapping[str, Sequence[tuple[str, str]]], chat: bool) -> str:
    """Each model's prompts, with its answers."""
    rows = []
    for turns in zip(*answers.values(), strict=True):
        cards = "".join(
            f'<div class="wb-answer"><b>{escape(name)}</b>'
            f'<div><span class="wb-quiet">{escape(prompt + chr(10) * chat)}</span>{escape(text)}</div></div>'
            for name, (prompt, text) in zip(answers, turns, strict=True)
        )
        rows.append(f'<div class="wb-answers" style="grid-template-columns:repeat({len(answers)},1fr)">{cards}</div>')
    return "".join(rows)
