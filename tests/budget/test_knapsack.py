import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.budget import search
from workbench.budget.search import Frontier

OPTIONS = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 50).map(float)), min_size=1, max_size=4)


def totals(options):
    return tuple(map(sum, zip(*options, strict=True)))


def chosen(items, frontier, budget):
    return totals(x[n] for x, n in zip(items, frontier.choices(frontier.best_within(budget)), strict=True))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(OPTIONS, min_size=1, max_size=5), st.integers(0, 160))
def test_no_choice_within_the_budget_loses_less(items, budget):
    frontier = Frontier(items)
    possible = [loss for size, loss in map(totals, itertools.product(*items)) if size <= budget]
    if not possible:
        assert frontier.best_within(budget) == -1
        return
    size, loss = chosen(items, frontier, budget)
    assert size <= budget and loss == min(possible)


def test_a_thinned_frontier_keeps_the_smallest_size_and_nearly_the_least_loss(monkeypatch):
    draw = random.Random(0)
    scales = [(draw.randint(50, 99), draw.random()) for _ in range(30)]
    items = [[(size * bits, loss / 4**bits) for bits in range(2, 9)] for size, loss in scales]
    exact = Frontier(items)
    monkeypatch.setattr(search, "_MAX_STATES", 512)
    thinned = Frontier(items)
    assert len(thinned.sizes) < len(exact.sizes) and thinned.sizes[0] == exact.sizes[0]
    for budget in map(int, exact.sizes[::100]):
        size, loss = chosen(items, thinned, budget)
        assert size <= budget and loss == pytest.approx(chosen(items, exact, budget)[1], rel=0.03)
