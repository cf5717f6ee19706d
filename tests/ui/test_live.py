"""Progress, and what the plots send and keep, from made-up events."""

import json

from tests.ui.screen import plotted
from workbench.engine.events import LayerResult, MemorySample, Progress, ResumePoint, StageStart, TrainingPoint
from workbench.ui.live import progress_html
from workbench.ui.plots import Plots
from workbench.ui.run_log import Recorder, RunLog


def layer(name, block=0, error=0.5):
    return LayerResult(name, block, "gptq", "W4A16", 4, sparsity=0.25, error=error, tokens=1, dampening=None, note="")


def drawn(log):
    (plots := Plots(print)).draw(log)
    return plotted(plots)


def test_time_left_comes_from_the_pace_of_the_phase():
    log = RunLog([Progress("prepare", 0, 1, "", 0), Progress("compress", 0, 10, "first", 100)])
    assert "ends in" not in progress_html(log)
    log.add(Progress("compress", 2, 10, "third", 110))
    assert "Compressing 3 of 10: third" in progress_html(log) and "phase ends in 40 s" in progress_html(log)


def test_each_event_is_sent_once_and_a_late_view_gets_them_all():
    log, plots, sent = RunLog(), Plots(print), []
    plots.observe(lambda change: sent.append(json.dumps(plots.get_state(change.name), allow_nan=False)), "sent")
    for second in range(500):
        log.add(MemorySample(10**9, None, second))
        log.add(layer(f"layers.{second}.q", second, error=float("nan")))
        plots.draw(log)
        plots.draw(log)
    assert len(sent) == 500 and max(map(len, sent)) < 400
    assert plotted(plots) == drawn(log) and len(plotted(plots)["layers"]) == 500

    for second in range(500, 700):
        log.add(MemorySample(10**9, None, second))
        plots.draw(log)
    assert plots.sent[1] < 600 and plotted(plots) == drawn(log)
    plots.draw(RunLog())
    assert not any(plotted(plots).values())


def test_thinning_a_long_run_keeps_its_peaks():
    samples = [MemorySample(9 if at == 1234 else 1, 1 + (at == 77), at) for at in range(50_000)]
    _, ram, gpu = zip(*drawn(RunLog(samples))["memory"], strict=True)
    assert len(ram) <= 2000 and (max(ram), max(gpu)) == (9, 2)


def test_the_memory_plot_marks_where_each_phase_began():
    events = [Progress("prepare", 0, 1, "", 0), Progress("compress", 0, 2, "", 1), Progress("compress", 1, 2, "", 90)]
    assert drawn(RunLog(events))["phases"] == [[0, "Prepare"], [1, "Compress"]]


def test_names_stay_text():
    assert "<a>" not in progress_html(RunLog([Progress("compress", 0, 2, "<a>", 0)]), "<a>")


def test_each_stage_has_its_own_progress_and_a_layers_last_result_holds():
    first = [StageStart("a", 0, 2, False), Progress("compress", 2, 2, "", 1), layer("q")]
    log = RunLog([*first, StageStart("b", 1, 2, True), Progress("train", 4, 10, "", 2), layer("q", error=0.1)])
    assert "Stage 2 of 2. Training 5 of 10" in progress_html(log) and "Compress" not in progress_html(log)
    assert log.layer("q").error == 0.1


def test_a_resumed_run_is_kept_with_its_earlier_attempt_even_if_that_was_killed_in_a_line(here):
    (store := here / "unfinished").mkdir()
    first, point = Recorder(lambda _: None), TrainingPoint(1, float("inf"))
    for event in (MemorySample(5, None, 9), layer("a"), point, ResumePoint(str(store), 1, 2)):
        first(event)
    with (store / "events.jsonl").open("a") as file:
        file.write('["MemorySample", {"ram')

    logs = [RunLog()]
    second = Recorder(lambda message: logs.append(logs[-1].after(message)))
    for event in (MemorySample(6, None, 1), layer("a"), point, ResumePoint(str(store), 1, 2, earlier_seconds=10)):
        second(event)
    second(MemorySample(7, None, 2))
    second.keep_for(folder := here / "workbench-runs" / "run")
    for log in (logs[-1], RunLog.stored(folder, folder.parent)):
        assert drawn(log)["memory"] == [[9, 5, None], [11, 6, None], [12, 7, None]]
        assert (log.layers, log.points) == ([layer("a")], [point])
