"""Progress and plots, drawn from made-up events."""

from workbench.engine.events import LayerResult, MemorySample, Progress, StageStart, TrainingPoint
from workbench.ui.live import drawing_pause, progress_html
from workbench.ui.plots import RunFigure
from workbench.ui.run_log import RunLog


def log_of(*events):
    log = RunLog()
    for event in events:
        log.add(event)
    return log


def layer(name, block=0):
    return LayerResult(name, block, "gptq", "W4A16", 4, sparsity=0.25, error=0.5, tokens=1, dampening=None, note="")


def drawn(log, figure=None):
    """The traces that have points, by their axis and name."""
    figure = RunFigure() if figure is None else figure
    figure.draw(log)
    return {(trace.yaxis or "y", trace.name): trace for trace in figure.data if trace.x}


def test_time_left_comes_from_the_pace_of_the_phase():
    log = log_of(Progress("prepare", 0, 1, "", 0), Progress("compress", 0, 10, "first", 100))
    assert "left" not in progress_html(log)
    log.add(Progress("compress", 2, 10, "third", 110))
    assert "Compressing: third (3 of 10)" in progress_html(log)
    assert "about 40 s left" in progress_html(log)


def test_plots_are_drawn_less_often_as_a_run_on_few_cores_goes_on_or_drawing_gets_dear():
    assert drawing_pause(3600, 0.01, crowded=False) == 1
    assert drawing_pause(2, 0.01, True) < drawing_pause(10, 0.01, True) < drawing_pause(3600, 0.01, True) <= 20
    assert drawing_pause(2, 2, crowded=False) == 40


def test_thinning_a_long_run_keeps_its_peaks():
    samples = [MemorySample(9 * 10**9 if at == 1234 else 10**9, 10**9 * (1 + (at == 77)), at) for at in range(5000)]
    traces = drawn(log_of(*samples))
    assert len(traces["y", "RAM"].y) < 1000
    assert (max(traces["y", "RAM"].y), max(traces["y", "GPU"].y)) == (9, 2)


def test_experts_share_a_series_and_no_layer_is_left_out():
    experts = [layer(f"layers.0.experts.{number}.w1") for number in range(4)]
    traces = drawn(log_of(*experts, *(layer(f"layers.0.kind_{number}") for number in range(12)), layer("head", None)))
    assert (traces["y2", "w1"].y, traces["y3", "w1"].y) == ((0.5,) * 4, (0.25,) * 4)
    assert sum(len(trace.x) for (axis, _), trace in traces.items() if axis == "y2") == 17
    assert traces["y2", "other"].x[-1] == 1


def test_the_memory_plot_marks_where_each_phase_began():
    log = log_of(
        Progress("prepare", 0, 1, "", 0), Progress("compress", 0, 2, "", 1), Progress("compress", 1, 2, "", 90)
    )
    drawn(log, figure := RunFigure())
    assert [(line.x0, line.label.text) for line in figure.layout.shapes if line.visible] == [(0, ""), (1, "Compress")]


def test_a_new_run_clears_the_plots():
    figure = RunFigure()
    assert drawn(log_of(MemorySample(1, None, 0), layer("q_proj")), figure)
    assert not drawn(RunLog(), figure)


def test_names_stay_text():
    log = log_of(Progress("compress", 0, 2, "<a>", 0), layer("<a>"))
    assert "&lt;a&gt;" in progress_html(log)
    assert drawn(log)["y2", "&lt;a&gt;"].text == ("&lt;a&gt;",)


def test_trainings_are_drawn_one_after_another_and_only_if_there_are_any():
    one = [TrainingPoint(0, None, 3.0, 0.5), TrainingPoint(1, 0.7), TrainingPoint(2, 0.6, 2.9, 0.4)]
    traces = drawn(log_of(*one, *one), figure := RunFigure())
    assert (traces["y4", "Loss"].x, traces["y4", "Loss"].y) == ((1, 2, None, 3, 4), (0.7, 0.6, None, 0.7, 0.6))
    assert traces["y5", "Held out"].y == (0.5, 0.4, None, 0.5, 0.4) and figure.layout.yaxis4.visible
    assert drawn(log_of(TrainingPoint(0, None, 3.0)), figure)["y5", "Held out"].y == (3.0,)
    assert "Held-out loss" in figure.layout.annotations[-1].text
    assert not drawn(RunLog(), figure) and not figure.layout.yaxis4.visible


def test_each_stage_has_its_own_progress_and_a_layer_is_drawn_once():
    first = [StageStart("a", 0, 2, False), Progress("compress", 2, 2, "", 1), layer("q")]
    log = log_of(*first, StageStart("b", 1, 2, True), Progress("train", 4, 10, "", 2), layer("q"))
    assert "Stage 2 of 2. Training (5 of 10)" in progress_html(log) and "Compress" not in progress_html(log)
    assert len(log.layers) == 1
