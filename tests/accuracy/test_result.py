import json
import subprocess
import sys
from dataclasses import asdict

import numpy
import pytest
from pydantic import TypeAdapter

import workbench as wb
from workbench.quality.accuracy import Flip, TaskResult, paired_share_interval
from workbench.quality.intervals import Z


def result_of(kept, lost, gained, wrong, **keywords):
    before, after = [1] * (kept + lost) + [0] * (gained + wrong), [1] * kept + [0] * lost + [1] * gained + [0] * wrong
    return TaskResult.of("sums", "numeric", after, before, "rows", **keywords)


@pytest.mark.parametrize(("rows", "gains", "losses"), [(30, 0.01, 0.05), (100, 0, 0.02), (200, 0.1, 0.1), (20, 0, 0.6)])
def test_the_paired_interval_covers_the_true_change(rows, gains, losses):
    draws = numpy.random.default_rng(0).multinomial(rows, [gains, losses, 1 - gains - losses], size=2000)
    intervals = (paired_share_interval(int(gained), int(lost), rows) for gained, lost, _ in draws)
    assert numpy.mean([low <= gains - losses <= high for low, high in intervals]) >= 0.935


def test_the_verdict_is_that_of_mcnemars_test():
    for lost in range(15):
        for gained in range(15):
            differs = (lost - gained) ** 2 > Z * Z * (lost + gained)
            wanted = "cannot tell" if not differs else "worse" if lost > gained else "better"
            assert result_of(40, lost, gained, 10).verdict == wanted


def test_no_flips_do_not_prove_no_change():
    result = result_of(30, 0, 0, 20)
    assert result.change_interval == pytest.approx((-Z * Z / (50 + Z * Z), Z * Z / (50 + Z * Z)))
    assert (result.verdict, result.more_rows) == ("cannot tell", None)


def test_so_many_more_rows_would_tell():
    result = result_of(60, 6, 2, 32)
    times = 1 + result.more_rows // 100
    assert (
        result.verdict == "cannot tell" and result_of(60 * times, 6 * times, 2 * times, 32 * times).verdict == "worse"
    )
    assert result.line() == "66% → 62%, change -4% (-11% to +2%) on 100 rows: cannot tell"


def test_scores_of_any_size_are_paired_too():
    before = numpy.random.default_rng(0).uniform(1, 9, 40)
    result = TaskResult.of("rated", "stars()", before - numpy.linspace(0.1, 0.3, 40), before, "rows")
    assert result.verdict == "worse" and -0.23 < result.change_interval[0] < -0.2 < result.change_interval[1] < -0.17
    assert "%" not in result.line() and (result.lost, result.gained) == (40, 0)
    assert TaskResult.of("rated", "stars()", [2.5], [3], "row").verdict == "cannot tell"


def test_two_runs_are_paired_only_on_the_same_rows():
    first, second = result_of(50, 10, 0, 40, flips=[Flip(1, "p", "e", "o", "c", "lost")]), result_of(58, 2, 0, 40)
    paired = first.against(second)
    assert (paired.base_accuracy, paired.accuracy, paired.lost, paired.flips) == (0.58, 0.5, 8, ())
    assert (paired.verdict, second.against(first).verdict) == ("worse", "better")
    with pytest.raises(wb.WorkbenchError, match="not of the same rows"):
        first.against(TaskResult.of("sums", "numeric", second.scores, second.base_scores, "others"))


def test_a_result_survives_json_and_shows_its_flips_as_text():
    flips = [Flip(3, "<img src=x>", "4", "4", "<b>5</b>", "lost"), Flip(9, "3+3=", "6", "7", "6", "gained")]
    result = result_of(2, 1, 1, 5, flips=flips, notes=["Some were cut."])
    assert TypeAdapter(TaskResult).validate_json(json.dumps(asdict(result), allow_nan=False), strict=True) == result
    assert "lost, row 3: '<img src=x>' expects '4'; '4' became '<b>5</b>'" in repr(result)
    html = result._repr_html_()
    assert "&lt;img src=x&gt;" in html and "<b>5" not in html and "Answers gained" in html and "Some were cut" in html


def test_results_and_tasks_load_no_torch():
    code = "import sys, workbench.quality.accuracy, workbench.accuracy.task; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
