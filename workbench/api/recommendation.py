"""Which of the compared runs to ship, and why."""

from collections.abc import Mapping
from dataclasses import dataclass

from workbench.quality.accuracy import TaskResult
from workbench.quality.figures import Quality
from workbench.units import format_size, with_interval

MAX_DROP = 0.02
"""The default of `max_drop`."""
_MAX_KL_WITH_TASKS = 0.5
"""A task may be too easy or too hard to show that a model has collapsed."""
_AS_GOOD = 0.2
"""A run counts as no worse than the best if the rows rule out that its KL is higher by this share."""


@dataclass(frozen=True)
class Candidate:
    bytes: int
    quality: Quality
    fits: bool | None = None
    """Whether it fits the memory that was named, if any was."""


@dataclass(frozen=True)
class Recommendation:
    name: str | None
    """None if no run will do."""
    reasons: list[str]
    others: dict[str, str]
    """Why each other run is not the one."""
    is_open: bool = False
    """Whether it is still to be shown that the run keeps the limits."""


def recommend(runs: Mapping[str, Candidate], max_kl: float | None = None, max_drop: float = MAX_DROP) -> Recommendation:
    """Chooses among the runs that fit, and that are not shown to break a limit.

    It is the smallest that is shown to keep every limit. If there are no limits or no run is, it is the one nearest
    to the original, or a smaller one that is as good.
    """
    others = {name: fault for name, run in runs.items() if (fault := _fault(run, max_kl, max_drop))}
    left = {name: run for name, run in runs.items() if name not in others}
    if not left:
        return Recommendation(None, ["Every run is ruled out. Try other recipes, or ease a limit."], others)

    has_limits = max_kl is not None or any(run.quality.tasks for run in runs.values())
    doubts = {name: _doubt(run.quality, max_kl, max_drop) for name, run in left.items()}
    if has_limits and (proven := [name for name in left if not doubts[name]]):
        chosen = min(proven, key=lambda name: (left[name].bytes, left[name].quality.damage))
        limits = [f"a KL of at most {max_kl:g}"] if max_kl is not None else []
        limits += [f"a drop of at most {max_drop * 100:g} points on each task"] * bool(left[chosen].quality.tasks)
        reasons = [f"It is the smallest run whose 95% intervals show {' and '.join(limits)}."]
        others |= {name: doubt for name, doubt in doubts.items() if doubt and left[name].bytes <= left[chosen].bytes}
    else:
        best = min(left, key=lambda name: (left[name].quality.damage, left[name].bytes))
        as_good = [name for name in left if name == best or _is_as_good(left[name].quality, left[best].quality)]
        chosen = min(as_good, key=lambda name: (left[name].bytes, left[name].quality.damage))
        among = " of the runs that are not ruled out" * bool(others)
        reasons = [f"It is the nearest to the original{among}." if len(runs) > 1 else "It is the only run."]
        if chosen != best:
            reasons = [
                f"It is smaller than {best}, the nearest to the original{among}, and the rows cannot tell them apart."
            ]
        if has_limits:
            reasons.append(f"No run is yet shown to keep the limits. {doubts[chosen]}")
        elif any(run.bytes < left[chosen].bytes for run in left.values()):
            reasons.append("With a task or a limit on the KL, a smaller run might prove good enough.")

    run = left[chosen]
    for name in left.keys() - others.keys() - {chosen}:
        paired, size = left[name].quality.against(run.quality), left[name].bytes
        compared = f"is {'larger' if size > run.bytes else 'smaller'}" if size != run.bytes else "has the same size"
        verdict = "cannot be told from" if paired.verdict == "cannot tell" else f"is {paired.verdict} than"
        difference = with_interval(paired.difference, paired.interval, signed=True)
        figure = "KL" if run.quality.cosine is None else "distance in cosine"
        others[name] = f"It {compared}. In quality it {verdict} {chosen}: its {figure} differs by {difference}."
    facts = f"It takes {format_size(run.bytes)}, with {run.quality.headline} on {run.quality.amount}."
    reasons.insert(1, facts + " It is estimated to fit the memory." * bool(run.fits))
    return Recommendation(
        chosen, reasons, {name: others[name] for name in runs if name in others}, has_limits and bool(doubts[chosen])
    )


def _fault(run: Candidate, max_kl: float | None, max_drop: float) -> str:
    """What rules a run out: a shown loss on a task that is likelier than not to pass the limit, or a shown KL."""
    if run.fits is False:
        return "It is estimated not to fit the memory."
    for name, task in run.quality.tasks.items():
        if task.verdict == "worse" and task.change < -max_drop:
            return f"It is worse than the original on {name}, by {_change(task)}."
    if max_kl is not None and (run.quality.damage_interval or (run.quality.damage,))[0] > max_kl:
        return f"Its {run.quality.headline} is over the limit."
    return ""


def _doubt(quality: Quality, max_kl: float | None, max_drop: float) -> str:
    """What keeps a run from being shown to be within the limits."""
    for name, task in quality.tasks.items():
        if task.base_accuracy <= 2 * max_drop and task.is_share:
            return f"The original gets too little of {name} right for that task to show a loss."
        if task.change_interval is None or task.change_interval[0] < -max_drop:
            drop = f"a drop of {max_drop * 100:g} points"
            return f"On {name} it changes by {_change(task)}, which does not rule out {drop}. More rows would tell."
    limit = _MAX_KL_WITH_TASKS if max_kl is None else max_kl
    if quality.damage_interval is None or quality.damage_interval[1] > limit:
        return f"Its {quality.headline} is not shown to be within {limit:g}."
    return ""


def _change(task: TaskResult) -> str:
    return with_interval(task.change, task.change_interval, percent=task.is_share, signed=True)


def _is_as_good(quality: Quality, best: Quality) -> bool:
    paired = quality.against(best)
    return paired.verdict != "worse" and paired.interval is not None and paired.interval[1] <= _AS_GOOD * best.damage
