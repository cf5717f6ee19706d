import pytest


def slow_except(cases, *quick):
    """`cases` for `parametrize`, of which only those in `quick` run in the quick tier."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]
