"""Small bar charts."""

from collections.abc import Iterable, Sequence
from html import escape

from workbench.engine.events import LayerPortrait, LayerResult
from workbench.ui import markup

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
    key = markup.hint(f"{height} × {width} weights; gaps are zeros")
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
