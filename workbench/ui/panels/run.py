"""The Run, Result and Save panels."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.ui import markup
from workbench.ui.controls import button, checkbox, dropdown, html, job_controls, linked, panel, row, show, text_field
from workbench.ui.live import LiveView
from workbench.ui.running import STORAGE, FinishedRun, Runner, Saver
from workbench.ui.state import SETTINGS, State, Status
from workbench.units import counted, format_duration, format_size

_STORAGE_ADVICE = {
    "compressed": "Quantized weights are packed, in the compressed-tensors format that transformers loads.",
    "bitmask": "Pruned weights are left out too. wb.load reads this; current transformers and vLLM do not.",
    "dense": "The changed weights at full size, for tools that read no compressed format.",
}


def run_panel(runner: Runner) -> widgets.VBox:
    state = runner.state
    run = button("Run", runner.run, primary=True)
    resume = button("Resume", lambda: runner.run(resume=True), primary=True)
    stop = button("Stop", runner.scheduler.stop)
    advice, problem, live = html(), html(), LiveView()

    def draw() -> None:
        offers_resume = runner.can_resume and not state.job
        show(resume, offers_resume)
        run.description = "Start over" if offers_resume else "Run"
        run.button_style = "" if offers_resume else "primary"
        run.disabled = bool(state.job) or not state.has_model or state.plan_status.level == "error"
        stop.disabled = state.job is not runner
        advice.value = markup.hint(_run_advice(runner))
        problem.value = markup.status(runner.status) if runner.status.level == "error" else ""

    def follow() -> None:
        show(live, runner.log)
        if runner.log:
            live.follow(runner.log)

    link((state, "selected"), (live, "selected"))
    state.watch(draw, *SETTINGS, "job", "plan_status")
    runner.on_change(draw, "status", "unfinished")
    runner.watch(follow, "log")
    return panel("run", row(resume, run, stop, advice), problem, live)


def _run_advice(runner: Runner) -> str:
    if runner.unfinished is None or runner.state.job:
        return "It runs in a process of its own, so the notebook stays usable."
    point = runner.unfinished.point
    done = f"{point.done} of {point.total} {point.unit}"
    if runner.can_resume:
        return f"{done} are finished, and Resume goes on from there."
    return f"Run deletes the {done} that were finished with other settings. Put those back to resume."


def result_panel(state: State) -> widgets.VBox:
    body = html()

    def draw() -> None:
        if state.runs:
            body.value = _result_html(state.runs[-1], len(state.runs))

    state.watch(draw, "runs")
    return panel("result", body)


def _result_html(run: FinishedRun, number: int) -> str:
    result = run.result
    tiles = [markup.size_tile(result.output_bytes, result.source_bytes)]
    cost = f"Run {number} took {format_duration(result.seconds)} and {format_size(result.peak_bytes)} of RAM"
    if result.peak_device_bytes:
        cost += f", with {format_size(result.peak_device_bytes)} of GPU memory"
    if quality := result.quality:
        cost += f"; quality is measured on {quality.tokens:,} held-out tokens"
        tiles += [
            ("KL divergence", f"{quality.kl:.3g}", "0 would be identical"),
            ("Perplexity", f"{quality.perplexity:,.2f}", f"the original's is {quality.base_perplexity:,.2f}"),
            ("Same next token", f"{quality.top1:.1%}", "as the original picks"),
        ]
    stages = result.stages.dropna(subset="kl").itertuples()
    stage_tiles = [(f"KL after {stage.name}", f"{stage.kl:.3g}", stage.description) for stage in stages]
    shown_with_the_plan = run.plan.notices if run.plan else ()
    return (
        markup.heading("Result", cost)
        + markup.tiles(tiles)
        + (markup.tiles(stage_tiles) if len(stage_tiles) > 1 else "")
        + markup.notices(notice for notice in result.notices if notice not in shown_with_the_plan)
        + markup.folded("The result in full", result.summary().html())
    )


def save_panel(saver: Saver) -> widgets.VBox:
    save = button("Save", saver.save, primary=True)
    stop, status = job_controls(saver, save)
    title, shards, verification = html(), html(), html()

    def draw_title() -> None:
        title.value = markup.heading("Save", _STORAGE_ADVICE[saver.storage])

    def draw_shards() -> None:
        shards.value = markup.status(saver.shards) if isinstance(saver.shards, Status) else _shards_html(saver.shards)

    def draw_verification() -> None:
        verification.value = "" if saver.verification is None else saver.verification.summary().html()

    saver.watch(draw_title, "storage")
    saver.watch(draw_shards, "shards")
    saver.watch(draw_verification, "verification")
    controls = row(
        linked(saver, "folder", text_field("Folder", "", "wb-wide")),
        linked(saver, "max_shard_size", text_field("Largest shard")),
        linked(saver, "storage", dropdown("Format", ((name.capitalize(), name) for name in STORAGE))),
        linked(saver, "overwrite", checkbox("Overwrite")),
        save,
        stop,
    )
    return panel("save", title, controls, shards, status, verification)


def _shards_html(shards: Sequence[Any]) -> str:
    total = format_size(sum(shard.bytes for shard in shards))
    rows = [
        (shard.name, shard.bytes, f"{format_size(shard.bytes)}, {counted(len(shard.tensors), 'tensor')}")
        for shard in shards
    ]
    return markup.hint(f"The weights go in {counted(len(shards), 'file')}, {total} in all:") + markup.bars(rows, "more")
