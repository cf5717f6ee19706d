"""One description, two forms: static HTML for notebooks and exports, and text for terminals."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from workbench.errors import Notice

_CELL = "text-align:left;padding:2px 12px 2px 0;vertical-align:top"


@dataclass(frozen=True)
class Table:
    """A folded section of a summary's HTML form."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Summary:
    """Everything in a summary is plain text, and is escaped on its way into HTML."""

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
    texts = ("" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
    return "".join(f'<{tag} style="{_CELL}">{escape(text)}</{tag}>' for text in texts)


def _folded(table: Table) -> str:
    rows = "".join(f"<tr>{_cells('td', row)}</tr>" for row in table.rows)
    body = f'<table style="margin:0"><tr>{_cells("th", table.header)}</tr>{rows}</table>'
    title = f"<summary>{escape(table.title)} ({len(table.rows)})</summary>"
    return f'<details>{title}<div style="max-height:24em;overflow:auto">{body}</div></details>'
