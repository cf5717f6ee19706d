"""Where in a text a checkpoint disagrees with the original, token by token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workbench.models.walk import Walk
from workbench.quality.evaluate import predictions
from workbench.quality.held_out import HeldOut

_ALTERNATIVES = 5


@dataclass(frozen=True)
class Choice:
    """A token, and the probability that each model gives it at one position."""

    text: str
    original: float
    compressed: float


@dataclass(frozen=True)
class TokenScore:
    token: Choice
    kl: float
    """Of the compressed model's whole distribution from the original's, at this position."""
    same_top: bool
    """Whether both models find the same token most likely here."""
    alternatives: tuple[Choice, ...]
    """The compressed model's likeliest tokens."""


def score_tokens(
    compressed: Walk, original: Walk, rows: Sequence[Sequence[int]], tokenizer: Any
) -> list[list[TokenScore]]:
    """For each row, a score for every token but the first, given the tokens before it."""
    texts = [_pieces(tokenizer, row) for row in rows]
    scores: list[list[TokenScore]] = [[] for _ in rows]
    batches = [torch.tensor([row]) for row in rows]
    for number, wanted, p, q in predictions(compressed, HeldOut(original, batches)):
        p, q, wanted = p[0], q[0], wanted[0]
        kl = (p - q).mul_(p.exp()).sum(-1).clamp_(min=0).tolist()
        same = (p.argmax(-1) == q.argmax(-1)).tolist()
        shown = torch.cat([wanted, q.topk(min(_ALTERNATIVES, q.shape[-1])).indices], dim=-1)
        columns = shown.tolist(), p.gather(-1, shown).exp().tolist(), q.gather(-1, shown).exp().tolist()
        for divergence, agreed, ids, before, after in zip(kl, same, *columns, strict=True):
            own = texts[number][len(scores[number]) + 1]
            names = [own, *(own if other == ids[0] else tokenizer.decode([other]) for other in ids[1:])]
            token, *alternatives = map(Choice, names, before, after)
            scores[number].append(TokenScore(token, divergence, agreed, tuple(alternatives)))
    return scores


def _pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """What each token adds to the text. Decoded alone, it would lose its leading space, or be half a character."""
    pieces, context, pending = [], 0, 0
    for end in range(1, len(ids) + 1):
        known, text = (tokenizer.decode(ids[context:stop]) for stop in (pending, end))
        if text.endswith("\ufffd") and end - pending < 4 and end < len(ids):
            pieces.append("")
        else:
            pieces.append(text[len(known) :])
            context, pending = pending, end
    return pieces
