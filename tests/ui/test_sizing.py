"""The size slider and the run list."""

import shutil

import pytest

import workbench as wb
from tests.runs import run
from tests.ui.gate import until
from tests.ui.screen import click, control, markup, section, text, visible

SMALL = {"dataset": None, "num_calibration_samples": 4, "max_seq_length": 32, "evaluation_tokens": 128}


def unfold(widget):
    next(part for part in visible(widget) if isinstance(getattr(part, "value", None), bool)).value = True
    return widget


def test_the_slider_shows_fits_and_one_click_makes_one_the_recipe(new_bench, model):
    bench = new_bench(model)
    before, plan = bench.recipe, markup(section(bench, "plan"))
    view = unfold(section(bench, "fit"))
    control(view, "Weigh the layers").click()
    bench.wait()
    until(lambda: "Bits a weight" in text(view) and "Finding" not in text(view))
    curve = wb.sensitivity(model, num_calibration_samples=8, max_seq_length=64).curve()
    for place in (0, 100):
        control(view, "Size").value = place
        fit = curve.at(curve.points[place][0])
        assert f"{fit.kl:.3g}" in text(view) and "wb-trial" in markup(section(bench, "plan"))
    assert bench.recipe == before and "wb-trial" not in plan
    control(view, "Use this recipe").click()
    assert bench.recipe == fit.recipe and bench.plan.output_bytes <= fit.bytes
    assert "wb-trial" not in markup(section(bench, "plan"))

    assert bench.fit(bits=3, runtime="workbench").recipe == bench.recipe != fit.recipe
    with pytest.raises(wb.WorkbenchError, match="smallest possible size"):
        bench.fit("1kB")
    bench.num_calibration_samples = 4
    assert not control(view, "Weigh the layers").disabled, "other data needs a new pass"


def test_earlier_runs_are_listed_sorted_compared_joined_and_deleted(new_bench, model, here):
    coarse, fine = (run(model, name, None, evaluate=True, **SMALL) for name in ("w4a16", "w8a16"))
    names = [coarse.folder.name, fine.folder.name]
    bench = new_bench(model)
    assert {result.folder for result in bench.runs} == {coarse.folder, fine.folder}
    view = unfold(section(bench, "runs"))
    assert list(bench.comparison.name) == ["original", *names[::-1]] and "On the disk" in text(view)
    click(bench, sort="bytes")
    assert text(view).index(names[0]) < text(view).index(names[1])

    for name in names:
        click(bench, pick=name)
    assert "From {} to {}".format(*names) in text(view)
    control(view, "Compare answers").click()
    bench.wait()
    assert markup(view).count('class="wb-answer"') == 3

    theirs = shutil.copytree(coarse.folder, here / "theirs", ignore=shutil.ignore_patterns("workbench.json"))
    bench.add_run("theirs")
    bench.wait()
    kl = new_bench(model).comparison.set_index("name").kl
    assert kl["theirs"] == pytest.approx(kl[names[0]])

    click(bench, pick="theirs")
    control(view, "Delete…").click()
    assert fine.folder.exists()
    control(view, "Delete").click()
    assert list(bench.comparison.name) == ["original", names[0]]
    assert not fine.folder.exists() and wb.verify(theirs)
