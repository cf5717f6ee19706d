"""The result of a preview, and the memory that one takes. It loads no torch, so the widget can import it at once."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from workbench.display import Summarised, Summary

if TYPE_CHECKING:
    from workbench.quality.evaluate import TokenScore

Loading = Literal["both", "one", "neither"]

NEW_TOKENS = 48
"""The default of `max_new_tokens`."""
_HEADROOM = 1.15
_WORKING_BYTES = 150_000_000


@dataclass(frozen=True, repr=False)
class Answers(Summarised):
    """Both models' continuations of one prompt. Each is None until its model has begun, or if that does not fit."""

    prompt: str
    chat: bool = False
    original: str | None = None
    compressed: str | None = None
    tokens: "tuple[TokenScore, ...]" = ()
    """The scores of the original's answer, or of the prompt if there is no answer."""
    unscored: str = ""
    """If the prompt is scored, its first token, which has nothing before it to predict it from."""
    figure: str = ""
    """For a model that generates nothing, the KL or the cosine between the two outputs."""

    @property
    def first_difference(self) -> int | None:
        """The position of the first word in which the answers differ, or None if they are the same."""
        if self.original is None or self.compressed is None or self.original == self.compressed:
            return None
        shared = os.path.commonprefix([self.original, self.compressed])  # noqa: RUF071 (They are not paths.)
        goes_on = any(text[len(shared) :][:1].isalnum() for text in (self.original, self.compressed))
        return len(re.sub(r"\w{1,20}\Z", "", shared) if goes_on else shared)

    @property
    def agreement(self) -> str:
        """The scores in a sentence, or "" if there are none."""
        if not self.tokens:
            return self.figure
        kl, same = sum(score.kl for score in self.tokens), sum(score.same_top for score in self.tokens)
        return f"KL {kl / len(self.tokens):.3g}; the same first choice at {same} of {len(self.tokens)} tokens"

    def summary(self) -> Summary:
        facts = [("Original", self.original), ("Compressed", self.compressed), ("Agreement", self.agreement)]
        return Summary(self.prompt, [(label, text) for label, text in facts if text])


def bytes_to_generate(loaded_bytes: int) -> int:
    """Estimates the memory that generating takes, with models whose weights take `loaded_bytes`."""
    return int(loaded_bytes * _HEADROOM) + _WORKING_BYTES


def loading_for(loaded_bytes: int, free_bytes: int) -> Loading:
    """Tells how many models of that size fit in memory at once."""
    if bytes_to_generate(2 * loaded_bytes) <= free_bytes:
        return "both"
    return "one" if bytes_to_generate(loaded_bytes) <= free_bytes else "neither"
