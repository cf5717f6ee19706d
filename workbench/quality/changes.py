"""The places in a text where a compressed model's prediction lies furthest from the original's, and how they show."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

_LEVELS = (0.05, 0.2, 0.5, 1.5)
_TINTS = (0, 0.12, 0.25, 0.42, 0.6)
_CELL = "text-align:left;padding:3px 12px 3px 0;vertical-align:top"


@dataclass(frozen=True)
class Choice:
    """A token, and the probability that each model gives it at one position."""

    text: str
    original: float
    compressed: float

    def __str__(self) -> str:
        return f"{self.text!r} {self.original:.0%} → {self.compressed:.0%}"


@dataclass(frozen=True)
class Change:
    """One such place, with the tokens around it."""

    tokens: tuple[str, ...]
    token_kl: tuple[float, ...]
    """The KL divergence of the two predictions of each token."""
    position: int
    """Which of the tokens it is."""
    original: Choice
    """The token that the original finds likeliest there."""
    compressed: Choice

    @property
    def kl(self) -> float:
        return self.token_kl[self.position]

    def __str__(self) -> str:
        before = "".join(self.tokens[: self.position])[-40:]
        choices = "; ".join(dict.fromkeys(map(str, (self.original, self.compressed))))
        return f"KL {self.kl:.2g} after {before!r}: {choices}"


def changes_html(changes: Sequence[Change]) -> str:
    """A row for each place: its tokens, tinted by their KL, and each model's first choice at the outlined one."""
    titles = ["KL", "Text", "The original's choice", "The compressed model's"]
    rows = [[f"<th style='{_CELL}'>{escape(title)}</th>" for title in titles]]
    for change in changes:
        text = "".join(_token_html(change, index) for index in range(len(change.tokens)))
        cells = [f"{change.kl:.2g}", text, escape(str(change.original)), escape(str(change.compressed))]
        wraps = ["nowrap", "pre-wrap", "nowrap", "nowrap"]
        rows.append([f"<td style='{_CELL};white-space:{x}'>{cell}</td>" for cell, x in zip(cells, wraps, strict=True)])
    return f'<table class="wb-changes">{"".join(f"<tr>{chr(10).join(row)}</tr>" for row in rows)}</table>'


def _token_html(change: Change, index: int) -> str:
    kl = change.token_kl[index]
    style = f"background:rgba(213,94,0,{_TINTS[bisect(_LEVELS, kl)]})"
    style += ";outline:1.5px solid #d55e00" * (index == change.position)
    return f'<span style="{style}" title="KL {kl:.2g}">{escape(change.tokens[index].replace(chr(10), "↵"))}</span>'


def token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Returns what each token adds to the text. Decoded alone, it would lose its space or be half a character."""
    if tokenizer is None or max(ids) >= len(tokenizer):
        return [f"[{each}]" for each in ids]
    texts, context, pending = [], 0, 0
    for end in range(1, len(ids) + 1):
        known, text = (tokenizer.decode(ids[context:stop]) for stop in (pending, end))
        if text.endswith("\ufffd") and end - pending < 4 and end < len(ids):
            texts.append("")
        else:
            texts.append(text[len(known) :])
            context, pending = pending, end
    return texts
