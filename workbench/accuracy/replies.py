"""Finds the answer in what a model wrote: after its reasoning, and before any text at which it should stop."""

from collections.abc import Sequence

_REASONING = (("<think>", "</think>"), ("<|channel|>analysis", "<|channel|>final<|message|>"))
"""What opens and what closes reasoning. The second pair is gpt-oss's."""


def can_reason(template: str) -> bool:
    """Whether a chat template knows of reasoning."""
    return any(mark in template for pair in _REASONING for mark in pair)


def opened_reasoning(prompt: str) -> tuple[str, str]:
    """Returns the marks around the reasoning that a prompt begins, as DeepSeek-R1's do, or two empty texts."""
    return next((pair for pair in _REASONING if prompt.rstrip().endswith(pair[0])), ("", ""))


def without_reasoning(text: str) -> str:
    """Reasoning that never ends leaves no answer."""
    for opening, closing in _REASONING:
        text = text.rpartition(closing)[2].partition(opening)[0]
    return text


def answer_in(text: str, stops: Sequence[str]) -> tuple[str, bool]:
    """Returns the answer, and whether one of `stops` ended it. Blank lines before an answer do not end it."""
    answer = without_reasoning(text).lstrip()
    ends = [answer.index(stop) for stop in stops if stop in answer]
    return answer[: min(ends, default=None)].rstrip(), bool(ends)
