"""The two views of a preview: the answers side by side, and the original's answer token by token."""

import re
from bisect import bisect
from html import escape
from typing import Any

from workbench.engine.answers import Answers
from workbench.ui import markup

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
    return f'<div class="wb-answers">{cards}</div>' + (markup.hint(verdict) if finished else "")


def token_view(answers: Answers) -> str:
    if not answers.tokens:
        return ""
    opening = escape(answers.unscored) if answers.original is None else _prompt(answers)
    tokens = "".join(map(_token, answers.tokens))
    return f'<div class="wb-answer wb-tokens"><div>{opening}{tokens}</div></div>{markup.hint(answers.agreement)}'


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
