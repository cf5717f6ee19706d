import pytest

from workbench.units import format_perplexity, parse_size


@pytest.mark.parametrize(("size", "count"), [(20, 20), ("20B", 20), ("20 mb", 20_000_000), ("500000", 500_000)])
def test_a_size_that_can_only_mean_one_thing_is_read(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize(("perplexity", "text"), [(35.161, "35.16"), (54321.9, "54,322"), (3.14159e17, "3.14e+17")])
def test_a_perplexity_stays_short(perplexity, text):
    assert format_perplexity(perplexity) == text
