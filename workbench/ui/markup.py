"""The pieces of HTML that the panels share. Each function escapes its text, except for parameters named `*_html`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape

from workbench.display import Summary, notice_html
from workbench.errors import Notice
from workbench.ui.failures import error_status
from workbench.ui.state import Status
from workbench.ui.wording import for_the_widget
from workbench.units import format_size

_BARS_SHOWN = 6

Tile = tuple[str, str, str]
"""A label, a value and an explanation."""


def hint(text: str) -> str:
    return f'<div class="wb-quiet">{escape(text)}</div>'


def quiet(text: str) -> str:
    """Like a hint, but within a line."""
    return f'<span class="wb-quiet">{escape(text)}</span>'


def prompt(text: str, chat: bool) -> str:
    """The prompt in front of an answer. The reply to a chat message starts on a new line."""
    return quiet(text + "\n" if chat else text)


def verbatim(text: str) -> str:
    return f'<pre class="wb-verbatim">{escape(text)}</pre>'


def folded(title: str, body_html: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{body_html}</details>"


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    rows = "".join(f"<dt>{escape(label)}</dt><dd>{escape(value)}</dd>" for label, value in pairs)
    return f'<dl class="wb-facts">{rows}</dl>'


def tiles(figures: Iterable[Tile], *, estimates: bool = False) -> str:
    """Estimates are outlined, and measurements are filled."""
    cells = "".join(
        f'<div class="wb-tile"><div>{escape(label)}</div><b>{escape(value)}</b>{hint(explanation)}</div>'
        for label, value, explanation in figures
    )
    return f'<div class="wb-tiles{" wb-estimates" * estimates}">{cells}</div>'


def size_tile(size: int, original_size: int) -> Tile:
    return "Size", format_size(size), f"{size / original_size:.0%} of {format_size(original_size)}"


def status(current: Status) -> str:
    if not current.message:
        return ""
    role = "alert" if current.level == "error" else "status"
    details = folded("Details", verbatim(current.details)) if current.details.strip() else ""
    message = for_the_widget(current.message) if current.level == "error" else current.message
    return f'<div class="wb-status wb-{current.level}" role="{role}">{escape(message)}{details}</div>'


def error(problem: Exception | None) -> str:
    return status(error_status(problem)) if problem else ""


def notices(items: Iterable[Notice]) -> str:
    return "".join(map(notice_html, _reworded(items)))


def summary(shown: Summary) -> str:
    return replace(shown, notices=_reworded(shown.notices)).html()


def link(text: str, tab: str) -> str:
    """Text that opens a tab when it is clicked."""
    return f'<button type="button" class="wb-link" data-tab="{escape(tab)}">{escape(text)}</button>'


def _reworded(items: Iterable[Notice]) -> list[Notice]:
    return [replace(notice, message=for_the_widget(notice.message)) for notice in items]


def bars(rows: Sequence[tuple[str, int, str]], rest: str) -> str:
    """A bar for each (label, size, text). All but the first few are folded away, under their count and `rest`."""
    largest = max(size for _, size, _ in rows)
    cells = [
        f'<span>{escape(label)}</span><div class="wb-track"><div style="width:{size / largest:.1%}"></div></div>'
        + quiet(text)
        for label, size, text in rows
    ]
    shown, hidden = cells[:_BARS_SHOWN], cells[_BARS_SHOWN:]
    html = f'<div class="wb-bars">{"".join(shown)}</div>'
    if hidden:
        html += folded(f"{len(hidden):,} {rest}", f'<div class="wb-bars">{"".join(hidden)}</div>')
    return html


def histogram(title: str, counts: Sequence[int], ticks: Sequence[str], tallest: float | None = None) -> str:
    """Bars above `tallest` are cut off."""
    top = tallest or max(counts) or 1
    heights = {place: min(max(count / top, 0.012), 1) for place, count in enumerate(counts) if count}
    path = "".join(f"M{place + 0.08} 1h.84v{-height:.3f}h-.84z" for place, height in heights.items())
    axis = "".join(f"<span>{escape(tick)}</span>" for tick in ticks)
    return svg_figure(title, "histogram", len(counts), 1, path, f'<div class="wb-axis">{axis}</div>')


def svg_figure(title: str, kind: str, width: int, height: int, path: str, footer_html: str) -> str:
    """One SVG path, stretched to the width that there is."""
    return (
        f'<figure class="wb-{kind}"><figcaption>{escape(title)}</figcaption>'
        f'<svg role="img" aria-label="{escape(title)}" viewBox="0 0 {width} {height}" preserveAspectRatio="none">'
        f'<path d="{path}"/></svg>{footer_html}</figure>'
    )
