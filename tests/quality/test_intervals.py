"""Error bars, verdicts, the tail and the places that changed most."""

from dataclasses import replace

import numpy
import pytest
import torch
from transformers import AutoTokenizer

import workbench as wb
from benchmarks.intervals import on_rows, rates
from tests.runs import logits, run, stock
from tests.tiny import token_rows
from workbench.quality.figures import Quality
from workbench.quality.intervals import mean_interval
from workbench.units import with_interval


def quality_of(means, counts):
    sums = tuple(means * counts)
    figures = {"row_damage": sums, "row_counts": tuple(counts), "kl_interval": mean_interval(sums, counts)}
    return Quality(sum(sums) / sum(counts), 1, 1, 1, sum(counts), "", rows=len(counts), fingerprint="x", **figures)


@pytest.fixture(scope="module")
def skewed():
    """Rows of uneven lengths, a few of which are far worse than the rest, and a generator of noise."""
    generator = numpy.random.default_rng(5)
    return 0.1 * generator.lognormal(0, 0.5, 3200), generator.integers(50, 512, 3200), generator


@pytest.mark.parametrize("rows", [4, 8, 32])
def test_the_interval_covers_and_noise_is_rarely_called_a_difference(skewed, rows):
    means, counts, generator = skewed
    first, second = (quality_of(means * generator.normal(1, 0.05, len(means)), counts) for _ in range(2))
    draws, covered, different = rates(first, second, rows)
    assert 0.9 <= covered / draws < 1 and different / draws <= 0.1


def test_a_small_difference_is_found_though_the_intervals_overlap(skewed):
    means, counts, generator = (*(each[:16] for each in skewed[:2]), skewed[2])
    first, second = quality_of(means, counts), quality_of(means * generator.normal(1.09, 0.01, 16), counts)
    assert second.kl_interval[0] < first.kl_interval[1]
    assert (first.against(second).verdict, second.against(first).verdict) == ("better", "worse")
    assert first.against(first).is_tie and first.against(first).more is None
    assert first.against(replace(second, fingerprint="other rows")).verdict == "cannot tell"


def test_no_number_of_rows_makes_a_verdict_of_what_a_seed_would_change(skewed):
    means, counts, _ = skewed
    paired = quality_of(means, counts).against(quality_of(1.03 * means, counts))
    assert paired.interval[1] < 0 and (paired.verdict, paired.more) == ("cannot tell", None)
    assert "within the 5% that runs of one recipe differ by" in str(paired)


def test_the_tokens_that_it_asks_for_usually_tell(skewed):
    means, counts, _ = skewed
    first = quality_of(means, counts)
    second = quality_of(means * numpy.random.default_rng(1).normal(1.075, 0.1, len(means)), counts)
    pilots = (
        [on_rows(each, list(range(start, start + 40))) for each in (first, second)] for start in range(0, 3200, 40)
    )
    pilot = min((a.against(b) for a, b in pilots), key=lambda paired: abs(paired.difference - first.kl + second.kl))
    assert pilot.verdict == "cannot tell" and f"about {pilot.more:,} more tokens would tell" in str(pilot)
    draws, _, different = rates(first, second, 40 + round(pilot.more / counts.mean()))
    assert 0.5 <= different / draws <= 1 and rates(first, second, 40)[2] / 80 < 0.4


@pytest.mark.parametrize(
    ("value", "interval", "style", "text"),
    [
        (0.14231, (0.1104, 0.1798), {}, "0.14 (0.11 to 0.18)"),
        (0.14231, (0.1411, 0.1436), {}, "0.1423 (0.1411 to 0.1436)"),
        (0.00312, (0, 0.4), {}, "0.003 (0.000 to 0.400)"),
        (1234.5, (1010, 1480), {}, "1,200 (1,000 to 1,500)"),
        (0.7921, (0.761, 0.823), {"percent": True}, "79% (76% to 83%)"),
        (-0.003, (-0.031, 0.024), {"percent": True, "signed": True}, "0% (-4% to +3%)"),
        (0.14231, None, {}, "0.142"),
        (0, (0, 0), {}, "0"),
    ],
)
def test_only_earned_digits_are_shown(value, interval, style, text):
    assert with_interval(value, interval, **style) == text


@pytest.fixture(scope="module")
def measured(llama, tmp_path_factory):
    """The quality on eight rows, and stock transformers' log-probabilities for them."""
    folder, rows = run(llama, "w4a16", tmp_path_factory.mktemp("intervals") / "out").folder, token_rows(8, 200, seed=3)
    ids = torch.tensor([row["input_ids"] for row in rows])
    p, q = (logits(stock(model), ids)[:, :-1].log_softmax(-1) for model in (llama, folder))
    return wb.evaluate(folder, dataset=rows), ids, p, q


def test_the_rows_and_the_tail_are_those_of_stock_transformers(measured):
    quality, _, p, q = measured
    kl = (p.exp() * (p - q)).sum(-1)
    assert sorted(quality.row_damage) == pytest.approx(sorted(kl.sum(1).tolist()), rel=1e-3)
    assert (quality.kl_p99, quality.kl_max) == pytest.approx((float(kl.quantile(0.99)), float(kl.max())), rel=1e-3)
    student = 2.365 * float(kl.mean(1).std()) / 8**0.5
    assert 1.99 * student <= quality.kl_interval[1] - quality.kl_interval[0] < 4 * student
    for name in ("kl", "kl_p99", "top1", "perplexity", "base_perplexity"):
        low, high = getattr(quality, f"{name}_interval")
        assert low < getattr(quality, name) < high
    low, high = quality.perplexity_ratio_interval
    assert low < quality.perplexity / quality.base_perplexity < high
    assert with_interval(quality.kl, quality.kl_interval) in repr(quality)


def test_the_place_that_changed_most_is_shown_with_both_choices(measured, llama):
    quality, ids, p, q = measured
    kl, change = (p.exp() * (p - q)).sum(-1), quality.changes[0]
    row, at = divmod(int(kl.argmax()), kl.shape[1])
    assert len(quality.changes) == 5 and change.kl == quality.kl_max
    start = at + 1 - change.position
    assert change.token_kl[1:] == pytest.approx(kl[row, start : at + 5].tolist(), abs=1e-4)
    assert "".join(change.tokens) == AutoTokenizer.from_pretrained(llama).decode(ids[row, start : at + 6])
    for choice, top in ((change.original, p[row, at].argmax()), (change.compressed, q[row, at].argmax())):
        assert (choice.original, choice.compressed) == pytest.approx(
            [float(x[row, at, top].exp()) for x in (p, q)], rel=1e-3
        )
    marked = replace(quality, changes=(replace(change, tokens=("<img>",) * len(change.tokens)),))
    assert "&lt;img&gt;" in marked._repr_html_() and "<img" not in marked._repr_html_()


def test_one_row_gives_no_interval(llama):
    quality = wb.evaluate(llama, llama, token_rows(1))
    assert quality.kl_interval is None and "interval" not in repr(quality)


@pytest.mark.parametrize("form", ["rows", "few rows", "text", "joined", "stream"])
@pytest.mark.parametrize("shuffle", [None, False])
def test_held_out_rows_are_spread_over_the_data(llama, tmp_path, form, shuffle):
    """The data has one subject after another, each written in a letter of its own."""
    count = 15 if form == "few rows" else 200
    lines = [f"{letter * 24} {number:06}" for letter in "abcd" for number in range(count)]
    (file := tmp_path / "text.txt").write_text("\n".join(line * 12 for line in lines))
    dataset = {"text": file, "stream": iter(lines)}.get(form, lines)
    recipe, samples = ("w8a16", 64) if form == "few rows" else ("w4a16", 8)
    keywords = {"max_seq_length": 32, "evaluation_tokens": 640, "concatenate_data": form == "joined"}
    keywords |= {"num_calibration_samples": samples, "shuffle_calibration_samples": shuffle}
    data, tokenizer = wb.plan(llama, recipe, dataset=dataset, **keywords).samples, AutoTokenizer.from_pretrained(llama)
    texts = [tokenizer.decode(sample.ids) for sample in data.held_out]
    assert len({letter for letter in "abcd" for text in texts if letter * 4 in text}) >= 3
    assert {x.content for x in data.held_out}.isdisjoint(x.content for x in data.calibration)
