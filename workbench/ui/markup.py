"""Pieces of HTML. Each function takes plain text and escapes it, except for parameters named `*_html`."""

from collections.abc import Iterable
from html import escape

from workbench.display import notice_html
from workbench.errors import Notice
from workbench.ui.state import Status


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
