"""The figures of a compressed model against its original, which differ by task, and their wording."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy

from workbench.display import Summarised, Summary
from workbench.quality.accuracy import TaskResult
from workbench.quality.changes import Change, changes_html
from workbench.quality.intervals import (
    Verdict,
    mean_interval,
    more_to_tell,
    verdict_of,
)
from workbench.units import Interval, counted, earned, with_interval

NEIGHBOURS = 10
TAIL = 0.99
_SAME_TOP = {"classification": "Same label", "tagging": "Same label"}
NOISE = 0.05
"""Runs of one recipe on other calibration rows differ by about this share of their damage, so less is no verdict."""
_LEAST_DIFFERENCE = 1e-9
"""Of two runs' mean damage. Less is the rounding of the sums."""


class Figure(NamedTuple):
    """A figure as it is shown."""

    name: str
    value: str
    """It has only the digits that its interval earns."""
    with_interval: str
    remark: str = ""
    base_value: str = ""
    """The original's, if it has one of its own."""

    @property
    def ends(self) -> str:
        """Its interval alone, as in "0.11 to 0.18"."""
        return self.with_interval.partition("(")[2].rstrip(")")

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.with_interval, self.remark)))


@dataclass(frozen=True)
class Paired:
    """One run against another on the same tokens."""

    verdict: Verdict
    difference: float
    """This run's KL, or one minus its cosine, less the other's."""
    interval: Interval | None
    more: int | None
    """About how many more tokens or rows would tell, if these do not. It is None for a difference within the noise."""
    unit: Literal["token", "row"] = "token"

    @property
    def is_tie(self) -> bool:
        """Whether the two have the same figure on every row, so that no more rows would tell."""
        return self.interval == (0, 0)

    def __str__(self) -> str:
        if self.is_tie:
            return "cannot tell: they score the same on every row"
        if self.interval is None:
            return "cannot tell without two or more rows that both were measured on"
        more = f"; about {counted(self.more, f'more {self.unit}')} would tell" if self.more else ""
        if self.verdict == "cannot tell" and not more:
            more = f", which is within the {NOISE:.0%} that runs of one recipe differ by"
        return f"{self.verdict}: {with_interval(self.difference, self.interval, signed=True)}{more}"


@dataclass(frozen=True, repr=False)
class Quality(Summarised):
    """A compressed model's outputs against the original's, on held-out rows. A figure that its task lacks is None.

    Each interval is a 95% one, from resampling the rows. It is None for a single row, and in older run records.
    """

    kl: float | None
    """The mean KL divergence of its distribution from the original's, in nats: of the next token, or of the labels."""
    perplexity: float | None
    base_perplexity: float | None
    top1: float | None
    """The share of positions at which both models find the same token or label most likely."""
    tokens: int
    text: str
    """Where the rows came from."""
    task: str = "generation"
    rows: int = 0
    cosine: float | None = None
    """The mean cosine between the two models' embeddings of a row."""
    neighbour_overlap: float | None = None
    """The share of each row's ten nearest rows, by the original's embeddings, that are so by the other's too."""
    order_agreement: float | None = None
    """For a reranker, the share of all pairs of rows that both models score in the same order."""
    fingerprint: str = ""
    """That of the rows."""
    quantized_original: str | None = None
    """The format of an original that was quantized itself."""
    kl_interval: Interval | None = None
    perplexity_interval: Interval | None = None
    base_perplexity_interval: Interval | None = None
    perplexity_ratio_interval: Interval | None = None
    """That of `perplexity / base_perplexity`. It is paired, and so far narrower than either one's."""
    top1_interval: Interval | None = None
    cosine_interval: Interval | None = None
    neighbour_overlap_interval: Interval | None = None
    order_agreement_interval: Interval | None = None
    kl_p99: float | None = None
    """The KL that one position in a hundred exceeds."""
    kl_p99_interval: Interval | None = None
    kl_max: float | None = None
    row_damage: tuple[float, ...] = ()
    """Each row's sum of `damage` over its `row_counts` positions, by which two runs are paired."""
    row_counts: tuple[int, ...] = ()
    changes: tuple[Change, ...] = field(default=(), compare=False)
    """Where the KL is largest. They quote the rows, so a run keeps them only on the machine that made it."""
    tasks: dict[str, TaskResult] = field(default_factory=dict, hash=False)
    """The accuracy on each task that was asked for, by its name."""

    @property
    def damage(self) -> float:
        """The figure by which runs are ranked: the KL or, for embeddings, one minus the cosine."""
        damage = 1 - self.cosine if self.cosine is not None else self.kl or 0.0
        return math.inf if math.isnan(damage) else damage

    @property
    def damage_interval(self) -> Interval | None:
        return (1 - self.cosine_interval[1], 1 - self.cosine_interval[0]) if self.cosine_interval else self.kl_interval

    @property
    def headline(self) -> str:
        return f"{'KL' if self.cosine is None else 'cosine'} {self.figures()[0].with_interval}"

    @property
    def reference(self) -> str:
        """What the figures are against."""
        return f"the quantized source ({self.quantized_original})" if self.quantized_original else "the original"

    @property
    def is_by_row(self) -> bool:
        return self.task in ("embedding", "reranking", "classification")

    @property
    def amount(self) -> str:
        return counted(self.rows, "row") if self.is_by_row else f"{self.tokens:,} tokens"

    def has_same_rows(self, other: "Quality") -> bool:
        """The first release recorded no fingerprint. There, the original's perplexity tells two texts apart."""
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        is_same_size = (self.text, self.tokens) == (other.text, other.tokens)
        return is_same_size and math.isclose(self.base_perplexity or 0, other.base_perplexity or 0, rel_tol=2e-3)

    def against(self, other: "Quality") -> Paired:
        """Whether this is nearer to the original than `other` is, by their differences row by row."""
        difference, interval = self.damage - other.damage, None
        if self.row_damage and other.row_damage and self.has_same_rows(other):
            differences = numpy.subtract(self.row_damage, other.row_damage)
            differences[abs(differences) <= _LEAST_DIFFERENCE * numpy.array(self.row_counts)] = 0
            interval = mean_interval(differences, self.row_counts)
        margin = NOISE * (self.damage + other.damage) / 2
        verdict = verdict_of(interval and (-interval[1] - margin, margin - interval[0]))
        more = None
        if interval and verdict == "cannot tell" and max(map(abs, interval)) > margin:
            edge = math.copysign(margin, difference)  # More rows would show on which side of it the difference lies.
            amount = self.rows if self.is_by_row else self.tokens
            more = more_to_tell(difference - edge, (interval[0] - edge, interval[1] - edge), amount)
        return Paired(verdict, difference, interval, more, "row" if self.is_by_row else "token")

    def figures(self) -> list[Figure]:
        """The chief one comes first."""
        if self.cosine is not None:
            figures = [_figure("Cosine", self.cosine, self.cosine_interval, digits=4)]
        else:
            figures = [_figure("KL divergence", self.kl or 0.0, self.kl_interval)]
        if self.perplexity is not None and self.base_perplexity is not None:
            figures.append(self._perplexity(self.perplexity, self.base_perplexity))
        shares = [
            (_SAME_TOP.get(self.task, "Same top token"), self.top1, self.top1_interval),
            ("Same nearest neighbours", self.neighbour_overlap, self.neighbour_overlap_interval),
            ("Same order", self.order_agreement, self.order_agreement_interval),
        ]
        figures += [_figure(name, share, ends, percent=True) for name, share, ends in shares if share is not None]
        if self.kl_p99 is not None:
            tail = _figure("KL at the 99th percentile", self.kl_p99, self.kl_p99_interval)
            figures.append(tail._replace(remark=f"at most {self.kl_max:.2g}"))
        return figures

    def _perplexity(self, perplexity: float, base: float) -> Figure:
        """Both perplexities vary with the text, and alike. So their ratio's interval says how far they are known."""
        ratios = self.perplexity_ratio_interval
        value, base_value = (earned(x, ratios and (base * ratios[0], base * ratios[1])) for x in (perplexity, base))
        change = with_interval(
            perplexity / base - 1, ratios and (ratios[0] - 1, ratios[1] - 1), percent=True, signed=True
        )
        return Figure("Perplexity", value, f"{base_value} to {value}", f"a change of {change}", base_value)

    def facts(self) -> list[tuple[str, str]]:
        """Every figure and task in words. The summary, the model card and the report all show these."""
        return [
            *((figure.name, str(figure)) for figure in self.figures()),
            *((f"Task {name}", task.line()) for name, task in self.tasks.items()),
        ]

    def summary(self) -> Summary:
        (name, value), *others = self.facts()
        against = f", against {self.reference}" * bool(self.quantized_original)
        facts = [(name, f"{value}, on {self.amount} from {self.text}{against}"), *others]
        return Summary(f"Quality against {self.reference}" + ", with 95% intervals" * bool(self.damage_interval), facts)

    def without_text(self) -> "Quality":
        """The same figures, without what quotes the held-out rows or the tasks."""
        return replace(self, changes=(), tasks={name: replace(x, flips=()) for name, x in self.tasks.items()})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def details_html(self) -> str:
        """The places that changed most, and each task with the answers that flipped."""
        places = f"<details><summary>Where it changed most</summary>{changes_html(self.changes)}</details>"
        return places * bool(self.changes) + "".join(task.summary().html() for task in self.tasks.values())

    def __repr__(self) -> str:
        places = ["Where it changed most", *(f"  {change}" for change in self.changes[:3])] * bool(self.changes)
        return "\n".join([self.summary().text(), *places, *map(repr, self.tasks.values())])

    def _repr_html_(self) -> str:
        return f"<div>{self.summary().html()}{self.details_html()}</div>"


def _figure(name: str, value: float, interval: Interval | None, percent: bool = False, digits: int = 0) -> Figure:
    """`digits` are the decimals of a figure that has no interval, if three significant ones are too few."""
    if digits and not interval:
        return Figure(name, f"{value:.{digits}f}", f"{value:.{digits}f}")
    return Figure(name, earned(value, interval, percent=percent), with_interval(value, interval, percent=percent))
