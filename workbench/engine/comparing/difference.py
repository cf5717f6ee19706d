"""How two runs differ: in their recipes, and in what became of their layers."""

import difflib
from collections import Counter
from dataclasses import dataclass
from html import escape

from workbench.display import Summary
from workbench.engine.comparing.entries import Entry
from workbench.units import counted

_TINTS = {"-": "rgba(213,94,0,0.16)", "+": "rgba(0,158,115,0.16)"}
_SHOWN_CHANGES = 8


@dataclass(frozen=True, repr=False)
class Difference:
    names: tuple[str, str]
    lines: list[str]
    """A unified diff of the recipes; empty if they are the same."""
    layers: dict[str, tuple[str, str]]
    """What each run did, for the layers where that differs. Empty unless both have a run record."""

    @classmethod
    def of(cls, names: tuple[str, str], first: Entry, second: Entry) -> "Difference":
        texts = [(entry.recipe_text or "# It has no recipe.yaml.").splitlines() for entry in (first, second)]
        lines = list(difflib.unified_diff(texts[0], texts[1], lineterm="", n=4))[2:]
        touched = first.layers | second.layers if first.layers and second.layers else {}
        pairs = {
            name: (first.layers.get(name, "left alone"), second.layers.get(name, "left alone")) for name in touched
        }
        return cls(names, lines, {name: pair for name, pair in pairs.items() if pair[0] != pair[1]})

    def _summary(self) -> Summary:
        changes = Counter(self.layers.values()).most_common()
        facts = [(counted(count, "layer"), " → ".join(pair)) for pair, count in changes[:_SHOWN_CHANGES]]
        if rest := sum(count for _, count in changes[_SHOWN_CHANGES:]):
            facts.append((f"{rest} more", "differ in other ways"))
        if not self.lines:
            facts.append(("Recipes", "the same"))
        return Summary("From {} to {}".format(*self.names), facts)

    def __repr__(self) -> str:
        return "\n".join([self._summary().text(), *self.lines])

    def _repr_html_(self) -> str:
        lines = "".join(
            f'<div style="background:{_TINTS.get(line[:1], "none")}">{"⋯" if line[:1] == "@" else escape(line)}</div>'
            for line in self.lines
        )
        style = "max-height:22em;overflow:auto;margin:4px 0;font:12px/1.45 monospace;white-space:pre"
        return f'{self._summary().html()}<div class="wb-diff" style="{style}">{lines}</div>'
