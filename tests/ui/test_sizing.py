"""The size slider, and the table that compares runs."""

import shutil

import pytest

import workbench as wb
from tests.runs import run
from tests.ui.gate import until
from tests.ui.screen import click, control, markup, section, text, view

SMALL = {"dataset": None, "num_calibration_samples": 4, "max_seq_length": 32, "evaluation_tokens": 128}


def test_the_slider_shows_fits_and_one_click_makes_one_the_recipe(new_bench, model):
    bench = new_bench(model)
    before, plan = bench.recipe, markup(section(bench, "plan"))
    control(view(bench, "Fit a size"), "Weigh the layers").click()
    bench.wait()
    until(lambda: "Bits a weight" in text(bench))
    curve = wb.sensitivity(model, num_calibration_samples=8, max_seq_length=64).curve()
    for typed, fit in (("6 bits", curve.at(bits=6)), ("5,5bpw", curve.at(bits=5.5)), ("0.24 MB", curve.at(240_000))):
        control(bench, "Budget").value = typed
        assert f"Predicted KL {fit.kl:.3g}" in text(bench)
    for typed, message in (("5", "such as 4GB, or 4.5 bits"), ("1kB", "smallest possible size")):
        control(bench, "Budget").value = typed
        assert message in text(bench) and control(bench, "Use this recipe").disabled
    for place in (0, 100):
        control(bench, "Size").value = place
        fit = curve.at(curve.points[place][0])
        assert f"{fit.kl:.3g}" in text(bench) and "wb-trial" in markup(section(bench, "plan"))
    assert bench.recipe == before and "wb-trial" not in plan and control(bench, "Run").disabled
    control(bench, "Use this recipe").click()
    assert bench.recipe == fit.recipe and bench.plan.output_bytes <= fit.bytes
    assert "wb-trial" not in markup(section(bench, "plan")) and not control(bench, "Run").disabled

    assert bench.fit(bits=3, runtime="workbench").recipe == bench.recipe != fit.recipe
    with pytest.raises(wb.WorkbenchError, match="smallest possible size"):
        bench.fit("1kB")
    bench.num_calibration_samples = 4
    assert not control(view(bench, "Fit a size"), "Weigh the layers").disabled, "other data needs a new pass"


def test_earlier_runs_are_listed_sorted_compared_joined_and_deleted(new_bench, model, here):
    coarse, fine = (run(model, name, None, evaluate=True, **SMALL) for name in ("w4a16", "w8a16"))
    names = [coarse.folder.name, fine.folder.name]
    bench = new_bench(model)
    assert {result.folder for result in bench.runs} == {coarse.folder, fine.folder}
    view(bench, "Compare")
    assert list(bench.comparison.name) == ["original", *names[::-1]]
    click(bench, sort="bytes")
    assert text(section(bench, "compare")).index(names[0]) < text(section(bench, "compare")).index(names[1])

    click(bench, run=str(fine.folder))
    control(bench, f"{names[1]} against").label = names[0]
    assert "From {} to {}".format(*names) in text(bench)
    control(bench, "Compare answers").click()
    bench.wait()
    assert markup(bench).count('class="wb-answer"') == 3

    theirs = shutil.copytree(coarse.folder, here / "theirs", ignore=shutil.ignore_patterns("workbench.json"))
    bench.add_run("theirs")
    bench.wait()
    bench.rename_run("theirs", "Theirs")
    kl = new_bench(model).comparison.set_index("name").kl
    assert kl["Theirs"] == pytest.approx(kl[names[0]]) and len(bench.runs) == 2

    bench.selected_run = "Theirs"
    bench.generate("Once", max_new_tokens=2)
    bench.wait()
    assert bench.result is None and bench.answers[0].compressed and "no run record" in text(view(bench, "Runs"))
    for name, verb in (("Theirs", "Take it off"), (names[1], "Delete")):
        bench.selected_run = name
        control(bench, "Delete…").click()
        assert fine.folder.exists()
        control(bench, verb).click()
    assert list(bench.comparison.name) == ["original", names[0]]
    assert not fine.folder.exists() and wb.verify(theirs)
