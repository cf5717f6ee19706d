"""Turns two models' outputs on held-out rows into figures with their intervals, as keywords of `Quality`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from workbench.quality.changes import Change, Choice, token_texts
from workbench.quality.figures import NEIGHBOURS, TAIL
from workbench.quality.intervals import mean_interval, share_interval
from workbench.samples import Samples
from workbench.units import Interval

_CHANGES, _TOKENS_BEFORE, _TOKENS_AFTER = 5, 20, 4


class Outputs(NamedTuple):
    """Both models' outputs in fp32 at a few positions of one batch, of shape (samples, positions, values)."""

    batch_index: int
    targets: torch.Tensor | None
    """The tokens that follow, of shape (samples, positions, 1), if the task is to predict them."""
    original: torch.Tensor
    compressed: torch.Tensor
    places: torch.Tensor | None
    """Where the targets stand in their samples."""


class RowScores(NamedTuple):
    """How two distributions compare at each position of one row. "Top" is a model's likeliest token or label."""

    kl: numpy.ndarray
    loss: numpy.ndarray
    base_loss: numpy.ndarray
    top: numpy.ndarray
    base_top: numpy.ndarray
    log_q_of_top: numpy.ndarray
    log_p_of_top: numpy.ndarray
    log_q_of_base_top: numpy.ndarray
    log_p_of_base_top: numpy.ndarray
    places: numpy.ndarray


def score_rows(outputs: Iterable[Outputs], inputs: Sequence[Samples]) -> list[RowScores]:
    """Returns the scores of every sample, in the order of `inputs`. It overwrites the outputs, to save memory."""
    by_batch = defaultdict(list)
    for index, targets, before, after, places in outputs:
        log_p, log_q = (logits.sub_(logits.logsumexp(-1, keepdim=True)) for logits in (before, after))
        base_top, top = log_p.argmax(-1, keepdim=True), log_q.argmax(-1, keepdim=True)
        wanted = torch.cat([base_top if targets is None else targets, top, base_top], dim=-1)
        q, p = log_q.gather(-1, wanted).unbind(-1), log_p.gather(-1, wanted).unbind(-1)
        kl = log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum(-1)
        places = torch.zeros_like(kl) if places is None else places.expand_as(kl)
        columns = kl, -q[0], -p[0], top[..., 0], base_top[..., 0], q[1], p[1], q[2], p[2], places
        by_batch[index].append(torch.stack([column.float() for column in columns], dim=1))
    rows = []
    for index, samples in enumerate(inputs):
        parts = by_batch[index] or [torch.zeros(len(samples), len(RowScores._fields), 0)]
        rows += [RowScores(*row) for row in torch.cat(parts, dim=2).cpu().double().numpy()]
    return rows


def of_distributions(rows: Sequence[RowScores], predicts_next: bool) -> dict[str, Any]:
    counts = numpy.array([len(row.kl) for row in rows])
    sums = numpy.array([[x.kl.sum(), x.loss.sum(), x.base_loss.sum(), (x.top == x.base_top).sum()] for x in rows]).T
    kl, loss, base_loss, top1 = (sums.sum(1) / max(counts.sum(), 1)).tolist()
    figures = {"kl": max(kl, 0.0), "kl_interval": _within(mean_interval(sums[0], counts), 0, math.inf)}
    figures |= {"top1": top1, "top1_interval": share_interval(sums[3], counts), **_tail(rows, counts)}
    figures |= {"row_damage": tuple(sums[0].tolist()), "row_counts": tuple(counts.tolist())}
    figures |= {"is_original_finite": math.isfinite(base_loss)}
    if predicts_next:
        figures |= {"perplexity": _exp(loss), "base_perplexity": _exp(base_loss), "tokens": int(counts.sum())}
        losses = {"perplexity": sums[1], "base_perplexity": sums[2], "perplexity_ratio": sums[1] - sums[2]}
        for name, values in losses.items():
            interval = mean_interval(values, counts)
            figures[f"{name}_interval"] = interval and (_exp(interval[0]), _exp(interval[1]))
    return figures


def _tail(rows: Sequence[RowScores], counts: numpy.ndarray) -> dict[str, Any]:
    """The percentile's interval is Woodruff's: that of the share of positions beyond it, read off as percentiles."""
    kl = numpy.concatenate([row.kl for row in rows]).clip(min=0)
    if not len(kl) or not numpy.isfinite(kl).all():
        return {}
    tail = float(numpy.quantile(kl, TAIL))
    beyond = share_interval([(row.kl > tail).sum() for row in rows], counts)
    ends = numpy.quantile(kl, [1 - beyond[1], 1 - beyond[0]]).tolist() if beyond else None
    interval = (min(ends[0], tail), max(ends[1], tail)) if ends else None
    return {"kl_p99": tail, "kl_p99_interval": interval, "kl_max": float(kl.max())}


def largest_changes(rows: Sequence[RowScores], inputs: Sequence[Samples], tokenizer: Any) -> tuple[Change, ...]:
    """The places of the largest KL, no two of which are so near that they would show the same tokens."""
    samples = [ids for batch in inputs for ids in batch.ids]
    left = [numpy.nan_to_num(row.kl, posinf=0) for row in rows]
    changes = []
    for _ in range(_CHANGES):
        number = int(numpy.argmax([kl.max(initial=0) for kl in left]))
        if left[number].max(initial=0) <= 0:
            break
        at = int(left[number].argmax())
        left[number][max(at - _TOKENS_BEFORE, 0) : at + _TOKENS_BEFORE] = 0
        changes.append(_change(rows[number], samples[number], at, tokenizer))
    return tuple(changes)


def _change(row: RowScores, ids: torch.Tensor, at: int, tokenizer: Any) -> Change:
    start, stop = max(at - _TOKENS_BEFORE, 0), at + _TOKENS_AFTER + 1
    places = row.places[start:stop].astype(int).tolist()
    shown, position = ids[[places[0] - 1, *places]].tolist(), at - start + 1

    def choice(token: numpy.ndarray, log_p: numpy.ndarray, log_q: numpy.ndarray) -> Choice:
        text = token_texts(tokenizer, [shown[position - 1], int(token[at])])[-1]
        return Choice(text, math.exp(log_p[at]), math.exp(log_q[at]))

    return Change(
        tuple(token_texts(tokenizer, shown)),
        (float(row.kl[start - 1]) if start else 0.0, *row.kl[start:stop].clip(min=0).tolist()),
        position,
        choice(row.base_top, row.log_p_of_base_top, row.log_q_of_base_top),
        choice(row.top, row.log_p_of_top, row.log_q_of_top),
    )


def of_embeddings(before: torch.Tensor, after: torch.Tensor) -> dict[str, Any]:
    """Both are of unit length. With few rows, fewer neighbours count, or all rows would be everyone's."""
    cosines = (before.double() * after).sum(-1).numpy()
    figures: dict[str, Any] = {"is_original_finite": bool(before.isfinite().all())}
    figures |= {"cosine": min(float(cosines.mean()), 1.0), "cosine_interval": _within(mean_interval(cosines), -1, 1)}
    figures |= {"row_damage": tuple((1 - cosines).tolist()), "row_counts": (1,) * len(cosines)}
    if count := min(NEIGHBOURS, (len(before) - 1) // 2):
        first, second = ((x @ x.T).fill_diagonal_(-torch.inf).topk(count).indices for x in (before, after))
        kept = (first[:, :, None] == second[:, None]).any(-1).sum(-1).numpy()
        figures |= _share_of_pairs("neighbour_overlap", kept, numpy.full(len(kept), count))
    return figures


def of_order(before: torch.Tensor, after: torch.Tensor) -> dict[str, Any]:
    """Takes a reranker's score of each row."""
    is_above = before[:, None] > before
    agrees = is_above & (after[:, None] > after)
    hits, counts = ((pairs.sum(0) + pairs.sum(1)).numpy() for pairs in (agrees, is_above))
    return _share_of_pairs("order_agreement", hits, counts) if counts.any() else {}


def _share_of_pairs(name: str, hits: numpy.ndarray, counts: numpy.ndarray) -> dict[str, Any]:
    """Every pair has two rows, so another row moves the share twice as far as its own counts suggest."""
    share, interval = float(hits.sum() / counts.sum()), share_interval(hits, counts)
    return {
        name: share,
        f"{name}_interval": interval and _within((2 * interval[0] - share, 2 * interval[1] - share), 0, 1),
    }


def _within(interval: Interval | None, least: float, most: float) -> Interval | None:
    return interval and (float(min(max(interval[0], least), most)), float(min(max(interval[1], least), most)))


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # 710 would overflow.
