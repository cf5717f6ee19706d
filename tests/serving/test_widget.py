"""The Serving tab, and a card's memory as the budget of the size slider."""

import pytest

import workbench as wb
from tests.runs import run
from tests.serving.stand_in_vllm import have_ended
from tests.ui.conftest import fork_server, here, new_bench, warm  # noqa: F401
from tests.ui.gate import until
from tests.ui.screen import control, markup, section, text, view
from workbench.units import format_size

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(new_bench, llama):  # noqa: F811
    return new_bench(llama, "fp8")


def test_the_figures_follow_the_fields_the_plan_and_the_selected_run(bench, llama):
    def shown(side):
        _ = bench.plan
        bench._serving.wait()
        return text(section(page, side))

    page = section(view(bench, "Serving"), "serving")
    assert "Ada and later" in shown("of-plan") and "Once a run has finished" in shown("of-run")
    control(page, "Card memory").value, control(page, "Context").value = "1GB", "100"
    expected = wb.serving(bench.plan, "1GB", 100)
    assert f"Fits Yes in 1.0 GB Sequences {expected.sequences:,}" in shown("of-plan")
    bench.recipe = "w8a8"
    assert "Turing, Ampere, Ada, Hopper" in shown("of-plan")

    packed, mlx = (run(llama, name, None) for name in ("w8a16", "mlx_8bit"))
    packed.rename("<b>packed")
    bench.selected_run = mlx
    assert "Weights in MLX" in shown("of-run")
    control(page, "Finished run").label = "<b>packed"
    assert bench.selected_run == "<b>packed" and format_size(wb.serving(packed).weight_bytes) in shown("of-run")

    control(page, "Cache type").value = "<i>"
    assert "'<i>'" in shown("of-plan") and "<i>" not in markup(page)
    assert bench.serving("1MB", kv_cache_dtype="", of_run=True) == wb.serving(packed, "1MB", 100)
    assert control(page, "Card memory").value == "1MB" and "Fits No" in shown("of-run")
    control(page, "Context").value = "long"
    assert "Context: 'long' is not a whole number" in shown("of-plan")


def test_the_button_measures_speed_and_stop_ends_the_program(bench, llama, python, tmp_path):
    bench.selected_run = run(llama, "fp8", None)
    page = section(view(bench, "Serving"), "serving")
    control(page, "Measure speed").click()
    with pytest.raises(wb.WorkbenchError):
        bench.wait()
    assert "vLLM is not installed here" in text(page)
    control(page, "Program").value = str(python)
    control(page, "Measure speed").click()
    bench.wait()
    assert "4.00 times the original's" in text(page) and bench.speed.base == llama.name

    bench.bench(options={"hang": str(ids := tmp_path / "ids")})
    until(ids.exists)
    assert control(page, "Measure speed").disabled and not have_ended(ids)
    bench.stop()
    bench.wait()
    until(lambda: have_ended(ids))
    assert "Stopped" in text(page) and not list(bench._runs.store.root.glob(".bench-*"))


def test_a_cards_memory_takes_the_place_of_the_budget(bench, llama):
    control(view(bench, "Fit a size"), "Weigh the layers").click()
    bench.wait()
    until(lambda: "Bits a weight" in text(bench))
    dense = wb.serving(llama, context=100)
    memory = dense.needed_bytes - dense.weight_bytes // 3
    control(bench, "Budget").value = "8 bits"
    control(bench, "Or card memory").value = f"{memory}B"
    assert "A context of up to" in text(bench) and not control(bench, "Budget").value
    control(bench, "Context").value = "100"
    control(bench, "Use this recipe").click()
    assert bench.serving(memory, 100).fits and bench.recipe != wb.Recipe.load("fp8")
    assert bench.recipe == bench.fit(memory=memory, context=100).recipe
