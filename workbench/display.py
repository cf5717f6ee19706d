"""Static HTML, SVG and text forms of plans and results, which need no kernel or script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from workbench.errors import Notice
from workbench.units import format_size, with_interval

_CELL = "text-align:left;padding:2px 12px 2px 0;vertical-align:top"


@dataclass(frozen=True)
class Table:
    """A folded section of a summary's HTML form."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Summary:
    """A title with labelled facts, notices and tables. All are plain text, which is escaped on its way into HTML."""

    title: str
    facts: Sequence[tuple[str, str]]
    notices: Sequence[Notice] = ()
    tables: Sequence[Table] = ()

    def text(self) -> str:
        width = max((len(label) for label, _ in self.facts), default=0)
        facts = [f"  {label:<{width}}  {value}" for label, value in self.facts]
        return "\n".join([self.title, *facts, *dict.fromkeys(f"  {notice}" for notice in self.notices)])

    def html(self) -> str:
        facts = "".join(f"<tr>{_cells('th', [label])}{_cells('td', [value])}</tr>" for label, value in self.facts)
        parts = [f"<strong>{escape(self.title)}</strong>", f'<table style="margin:4px 0">{facts}</table>']
        parts += dict.fromkeys(map(notice_html, self.notices))
        parts += [_folded(table) for table in self.tables]
        return f"<div>{''.join(parts)}</div>"


class Summarised:
    """Gives a class with a `summary()` its text and HTML forms."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()


def notice_html(notice: Notice) -> str:
    colour = "#e69f00" if notice.level == "warning" else "#56b4e9"
    style = f"border-left:3px solid {colour};padding:1px 8px;margin:4px 0;line-height:1.4"
    return f'<div class="wb-notice" style="{style}"><b>{notice.level.capitalize()}:</b> {escape(notice.message)}</div>'


def _cells(tag: str, values: Sequence[object]) -> str:
    texts = (f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value) for value in values)
    return "".join(f'<{tag} style="{_CELL}">{escape(text)}</{tag}>' for text in texts)


def _folded(table: Table) -> str:
    rows = "".join(f"<tr>{_cells('td', row)}</tr>" for row in table.rows)
    body = f'<table style="margin:0"><tr>{_cells("th", table.header)}</tr>{rows}</table>'
    title = f"<summary>{escape(table.title)} ({len(table.rows)})</summary>"
    return f'<details>{title}<div style="max-height:24em;overflow:auto">{body}</div></details>'


CHART_SIZE = 720, 250
_LEFT, _TOP = 58, 14
_ACCENT, _OTHER, _CHOSEN = "#0072b2", "#8c8c8c", "#d55e00"
_LEAST_KL = 1e-6


@dataclass(frozen=True)
class Point:
    """A checkpoint in the chart of size against KL. `label` is drawn above it."""

    size: int
    kl: float
    label: str = ""
    is_estimate: bool = False
    on_frontier: bool = False
    is_chosen: bool = False
    interval: tuple[float, float] | None = None


def size_against_kl(
    points: Sequence[Point],
    predicted: Sequence[tuple[int, float]] = (),
    size: tuple[int, int] = CHART_SIZE,
    figure: str = "KL",
) -> str:
    """Returns an SVG chart of the points and a dashed `predicted` curve, or "" if there is nothing to draw.

    `figure` names what stands in the KL's place for a task that has none.
    """
    points = [point for point in points if math.isfinite(point.kl)]
    everything = [*predicted, *((point.size, point.kl) for point in points)]
    if not everything:
        return ""
    axes = _Axes(everything + [(point.size, end) for point in points for end in _bar(point)], *size)
    parts = [axes.grid("KL divergence" if figure == "KL" else figure)]
    if predicted:
        parts.append(_line([axes.place(*pair) for pair in predicted], _ACCENT, 'stroke-dasharray="5 4"'))
    frontier = [axes.place(point.size, point.kl) for point in sorted(points, key=lambda x: x.size) if point.on_frontier]
    if len(frontier) > 1:
        parts.append(_line(frontier, _ACCENT, 'class="wb-frontier"'))
    parts += [_mark(point, axes, figure) for point in points]
    return (
        f'<svg class="wb-chart" role="img" aria-label="Size against {figure}" viewBox="0 0 {size[0]} {size[1]}" '
        f'style="display:block;width:100%;max-width:{size[0]}px;height:auto;font:11px sans-serif" fill="currentColor">'
        f"{''.join(parts)}</svg>"
    )


class _Axes:
    """A linear axis of sizes and a logarithmic one of KL divergence."""

    def __init__(self, pairs: Sequence[tuple[int, float]], width: int, height: int) -> None:
        self.right_edge, self._bottom_edge = width - 24, height - 36
        sizes, logs = [size for size, _ in pairs], [_log(kl) for _, kl in pairs]
        margin = max((max(sizes) - min(sizes)) * 0.04, max(sizes) * 0.01, 1)
        self._left, self._right = min(sizes) - margin, max(sizes) + margin
        self._bottom, self._top = min(logs) - 0.25, max(logs) + 0.25

    def place(self, size: float, kl: float) -> tuple[float, float]:
        across = (size - self._left) / (self._right - self._left)
        up = (_log(kl) - self._bottom) / (self._top - self._bottom)
        right, bottom = self.right_edge, self._bottom_edge
        return round(_LEFT + across * (right - _LEFT), 1), round(bottom - up * (bottom - _TOP), 1)

    def grid(self, title: str) -> str:
        parts, right, bottom = [], self.right_edge, self._bottom_edge
        for kl in self._kl_ticks():
            _, y = self.place(self._left, kl)
            parts += [_rule(f"M{_LEFT} {y}H{right}"), _text(_LEFT - 6, y + 4, f"{kl:g}", "end")]
        for size in self._size_ticks():
            x, _ = self.place(size, 1)
            parts += [_rule(f"M{x} {_TOP}V{bottom}"), _text(x, bottom + 15, format_size(size).replace(".0 ", " "))]
        side = f'<g transform="rotate(-90)">{_text(-(_TOP + bottom) / 2, 11, title)}</g>'
        return "".join([*parts, side, _text((_LEFT + right) / 2, bottom + 31, "Size of the weights")])

    def _kl_ticks(self) -> list[float]:
        digits = (1, 2, 5) if self._top - self._bottom < (self._bottom_edge - _TOP) / 75 else (1,)
        powers = range(math.floor(self._bottom), math.ceil(self._top))
        ticks = (digit * 10.0**power for power in powers for digit in digits)
        return [kl for kl in ticks if self._bottom <= math.log10(kl) <= self._top]

    def _size_ticks(self) -> list[float]:
        span, most = self._right - self._left, min((self.right_edge - _LEFT) // 60, 7)
        unit = 10 ** math.floor(math.log10(span / most))
        step = next(digit * unit for digit in (1, 2, 5, 10) if digit * unit * most >= span)
        return [step * count for count in range(math.ceil(self._left / step), math.floor(self._right / step) + 1)]


def _log(kl: float) -> float:
    return math.log10(max(kl, _LEAST_KL))


def _rule(path: str) -> str:
    return f'<path d="{path}" stroke="currentColor" stroke-opacity="0.13"/>'


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(places: Sequence[tuple[float, float]], colour: str, more: str) -> str:
    path = " ".join(f"{x},{y}" for x, y in places)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8" {more}/>'


def _bar(point: Point) -> tuple[float, ...]:
    """The ends of an error bar. One that reaches zero is cut off, since the axis is logarithmic."""
    return (max(point.interval[0], point.kl / 10), point.interval[1]) if point.interval else ()


def _mark(point: Point, axes: _Axes, figure: str) -> str:
    x, y = axes.place(point.size, point.kl)
    colour = _CHOSEN if point.is_chosen else _ACCENT if point.on_frontier else _OTHER
    if point.is_estimate:
        kind, look = "predicted", f'class="wb-estimate" fill="none" stroke="{colour}" stroke-width="2.2"'
    else:
        kind, look = "measured", f'fill="{colour}"'
    title = (
        f"{point.label} {format_size(point.size)}, {kind} {figure} {with_interval(point.kl, point.interval)}".strip()
    )
    circle = f'<circle cx="{x}" cy="{y}" r="5" {look}><title>{escape(title)}</title></circle>'
    across = (x - _LEFT) / (axes.right_edge - _LEFT)
    top = y - 5
    if ends := [axes.place(point.size, end)[1] for end in _bar(point)]:
        caps = "".join(f"M{x - 4:.1f} {end}h8" for end in ends)
        path = f"M{x} {ends[0]}V{ends[1]}{caps}"
        circle = f'<path class="wb-interval" d="{path}" stroke="{colour}" stroke-width="1.4"/>{circle}'
        top = min(top, ends[1])
    return circle + _text(
        x, round(top - 4, 1), point.label, "start" if across < 0.1 else "end" if across > 0.9 else "middle"
    )
