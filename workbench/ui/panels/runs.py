"""The panels of a run and after it: progress, result, preview, saving, the run list and other checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.api.answers import bytes_to_generate, loading_for
from workbench.errors import Notice, WorkbenchError
from workbench.ui import figures
from workbench.ui import figures as markup
from workbench.ui.actions import Actions, Shelf
from workbench.ui.controls import (
    button,
    checkbox,
    close_all,
    field,
    fold,
    html,
    panel,
    row,
    show,
    styled,
    tabs,
    text_field,
)
from workbench.ui.figures import answers_html, bars, disk_html, side_by_side, table_html, token_key, token_view
from workbench.ui.jobs import Jobs
from workbench.ui.live import LiveView
from workbench.ui.state import SETTINGS, STORAGE, State, Status
from workbench.units import format_duration, format_size


def run_panel(state: State, actions: Actions) -> widgets.VBox:
    run, stop = button("Run", actions.run, primary=True), button("Stop", actions.jobs.stop)
    resume, hint = button("Resume", lambda: actions.run(resume=True), primary=True), html()
    problem, live = html(), LiveView()

    def draw() -> None:
        run.disabled = bool(state.activity) or not state.has_model or state.plan_status.level == "error"
        offered = state.can_resume and not state.activity
        show(resume, offered)
        run.description, run.button_style = ("Start over", "") if offered else ("Run", "primary")
        hint.value = figures.hint(_advice(state))
        stop.disabled = state.activity != "run"
        problem.value = figures.status(state.run_status) if state.run_status.level == "error" else ""

    def follow() -> None:
        show(live, state.log)
        if state.log:
            live.follow(state.log)

    link((state, "selected"), (live, "selected"))
    state.watch(draw, *SETTINGS, "activity", "plan_status", "run_status", "unfinished")
    state.watch(follow, "log")
    return panel("run", row(resume, run, stop, hint), problem, live)


def _advice(state: State) -> str:
    if state.unfinished is None or state.activity:
        return "It runs in a process of its own, so the notebook stays usable."
    done = f"{state.unfinished.point.done} of {state.unfinished.point.total} {state.unfinished.point.unit}"
    if state.can_resume:
        return f"{done} are finished, and Resume goes on from there."
    return f"Run deletes the {done} that were finished with other settings. Put those back to resume."


def result_panel(state: State) -> widgets.VBox:
    body = html()

    def draw() -> None:
        if state.runs:
            planned = state.log.plan.notices if state.log.plan else ()
            body.value = _result_html(state.runs[-1], len(state.runs), planned)

    state.watch(draw, "runs")
    return panel("result", body)


def _result_html(result: Any, number: int, already_shown: tuple[Any, ...]) -> str:
    share = result.output_bytes / result.source_bytes
    figures = [("Size", format_size(result.output_bytes), f"{share:.0%} of {format_size(result.source_bytes)}")]
    cost = f"Run {number} took {format_duration(result.seconds)} and {format_size(result.peak_bytes)} of RAM"
    if result.peak_device_bytes:
        cost += f", with {format_size(result.peak_device_bytes)} of GPU memory"
    if quality := result.quality:
        cost += f"; quality is measured on {quality.tokens:,} held-out tokens"
        figures += [
            ("KL divergence", f"{quality.kl:.3g}", "0 would be identical"),
            ("Perplexity", f"{quality.perplexity:,.2f}", f"the original's is {quality.base_perplexity:,.2f}"),
            ("Same next token", f"{quality.top1:.1%}", "as the original picks"),
        ]
    return (
        markup.heading("Result", cost)
        + markup.tiles(figures)
        + _stages_html(result)
        + markup.notices(notice for notice in result.notices if notice not in already_shown)
        + markup.folded("The result in full", result.summary().html())
    )


def _stages_html(result: Any) -> str:
    stages = result.stages.dropna(subset="kl")
    if len(stages) < 2:
        return ""
    return markup.tiles([(f"KL after {x.name}", f"{x.kl:.3g}", x.description) for x in stages.itertuples()])


def preview_panel(state: State, actions: Actions) -> widgets.VBox:
    generate, stop = button("Generate", actions.answer), button("Stop", actions.jobs.stop)
    add = button("Add a prompt", lambda: state.update(prompts=(*state.prompts, "")))
    view = tabs("View", [("Side by side", "answers"), ("Token by token", "tokens")])
    room, status, answers = html(), html(), html()

    def draw_controls() -> None:
        generate.disabled = bool(state.activity)
        show(stop, state.activity == "answer")
        status.value = figures.status(state.answer_status)

    def draw_room() -> None:
        loading = loading_for(state.loaded_bytes, state.free_bytes) if state.free_bytes is not None else "both"
        room.value = "" if loading == "both" else figures.notices([_shortage(loading, state)])
        generate.description = "Score" if loading == "neither" else "Generate"
        if loading == "neither":
            view.value = "tokens"

    def draw_answers() -> None:
        if view.value == "answers":
            finished = state.answer_status.level == "done"
            answers.value = "".join(side_by_side(found, finished) for found in state.answers)
        else:
            scored = "".join(map(token_view, state.answers))
            answers.value = scored + token_key() if scored else figures.hint("The tokens are scored after the answers.")

    view.observe(lambda _: draw_answers(), "value")
    state.watch(draw_controls, "activity", "answer_status")
    state.watch(draw_room, "loaded_bytes", "free_bytes")
    state.watch(draw_answers, "answers", "answer_status")
    length = text_field(state, "new_tokens", "New tokens", "", "wb-narrow")
    return panel(
        "preview",
        html(figures.heading("Compare", "Each model always picks its likeliest token")),
        room,
        _prompts(state, generate.click),
        row(length, checkbox(state, "chat", "As chat messages"), add, generate, stop, styled(view, "wb-last")),
        answers,
        status,
    )


def _shortage(loading: str, state: State) -> Notice:
    needed, free = format_size(bytes_to_generate(state.loaded_bytes)), format_size(state.free_bytes)
    if loading == "one":
        return Notice("note", f"A model takes {needed} and {free} is free, so the two answer one after the other.")
    return Notice(
        "warning",
        f"Neither model can answer here: one takes {needed}, and {free} is free. Write or paste a text as the prompt, "
        "and its own tokens are scored instead, which works at any size.",
    )


def _prompts(state: State, submit: Callable[[], None]) -> widgets.VBox:
    box = styled(widgets.VBox(), "wb-stack")

    def put(index: int, *texts: str) -> None:
        state.prompts = (*state.prompts[:index], *texts, *state.prompts[index + 1 :])

    def line(index: int) -> widgets.Box:
        """Every keystroke reaches the state, since the browser reports Enter before the text."""
        text = widgets.Text(state.prompts[index], description=f"Prompt {index + 1}" if index else "Prompt")
        text.observe(lambda change: put(index, change.new), "value")
        text.on_msg(lambda _, content, __: submit() if content.get("event") == "submit" else None)
        return row(field(text, "wb-wide"), button("Remove", lambda: put(index)))

    def draw() -> None:
        lines, count = box.children, len(state.prompts)
        box.children = (*lines[:count], *map(line, range(len(lines), count)))
        for gone in lines[count:]:
            close_all(gone)
        for (text, remove), prompt in zip((made.children for made in box.children), state.prompts, strict=True):
            text.value = prompt
            show(remove, count > 1)

    state.watch(draw, "prompts")
    return box


_ADVICE = {
    "compressed": "Quantized weights are packed, in the compressed-tensors format that transformers loads.",
    "bitmask": "Pruned weights are left out too. wb.load reads this; current transformers and vLLM do not.",
    "dense": "The changed weights at full size, for tools that read no compressed format.",
}
_SHARDS_SHOWN = 6


def save_panel(state: State, actions: Actions) -> widgets.VBox:
    storage = field(widgets.Dropdown(description="Format", options=[(name.capitalize(), name) for name in STORAGE]))
    save, stop = button("Save", actions.save, primary=True), button("Stop", actions.jobs.stop)
    title, layout, outcome = html(), html(), html()

    def draw_title() -> None:
        title.value = figures.heading("Save", _ADVICE[state.storage])

    def draw_layout() -> None:
        layout.value = figures.status(state.shards_status) or (_shards_html(state.shards) if state.shards else "")

    def draw() -> None:
        save.disabled = bool(state.activity)
        show(stop, state.activity == "save")
        verification = "" if state.verification is None else state.verification.summary().html()
        outcome.value = figures.status(state.save_status) + verification

    link((state, "storage"), (storage, "value"))
    state.watch(draw_title, "storage")
    state.watch(draw_layout, "shards", "shards_status")
    state.watch(draw, "activity", "save_status", "verification")
    return panel(
        "save",
        title,
        row(
            text_field(state, "folder", "Folder", "", "wb-wide"),
            text_field(state, "max_shard_size", "Largest shard"),
            storage,
            checkbox(state, "overwrite", "Overwrite"),
            save,
            stop,
        ),
        layout,
        outcome,
    )


def _shards_html(shards: tuple[Any, ...]) -> str:
    sizes = [shard.bytes for shard in shards]
    rows = [
        (x.name, x.bytes / max(sizes), f"{format_size(x.bytes)}, {len(x.tensors):,} tensor{'s' * (len(x.tensors) > 1)}")
        for x in shards
    ]
    rest = rows[_SHARDS_SHOWN:]
    return (
        figures.hint(
            f"The weights go in {len(shards):,} file{'s' * (len(shards) > 1)}, {format_size(sum(sizes))} in all:"
        )
        + bars(rows[:_SHARDS_SHOWN])
        + (figures.folded(f"{len(rest):,} more", bars(rest)) if rest else "")
    )


_UNLIKE = "Not all of these were measured on one text, so their figures do not compare yet. Press Measure."


def runs_panel(state: State, shelf: Shelf, jobs: Jobs) -> widgets.VBox:
    view = fold("Runs", lambda: _runs_controls(state, shelf, jobs))
    view.children[0].observe(lambda change: shelf.refresh() if change.new else None, "value")
    return panel("runs", view)


def _runs_controls(state: State, shelf: Shelf, jobs: Jobs) -> list[widgets.Widget]:
    def attempt(action: Callable[[], None]) -> None:
        state.compare_status = Status()
        try:
            action()
        except WorkbenchError as error:
            state.compare_status = Status("error", str(error))

    def made(label: str, action: Callable[[], None]) -> widgets.Button:
        return button(label, partial(attempt, action))

    def ask(is_asking: bool) -> None:
        show(question, is_asking)
        asked.value = markup.hint(
            f"Delete {' and '.join(state.picked)}? Checkpoints from elsewhere only leave the list."
        )

    def delete() -> None:
        ask(False)
        shelf.delete([shelf.table.entries[name].folder for name in state.picked])

    other = field(widgets.Text(description="Another checkpoint", placeholder="A folder or a Hub id"), "wb-wide")
    add, measure = made("Add", lambda: shelf.add(other.value)), made("Measure", shelf.measure)
    answer, remove = made("Compare answers", shelf.answer), button("Delete…", partial(ask, True))
    clear, stop = made("Delete unfinished runs", shelf.delete_unfinished), button("Stop", jobs.stop)
    table, pair, answers, status, asked = html(), html(), html(), html(), html()
    question = styled(row(asked, made("Delete", delete), button("Keep", partial(ask, False))), "wb-question")

    def draw_table() -> None:
        if (listing := state.listing) is None:
            table.value = markup.status(Status("working", "Reading the runs…"))
            return
        is_unlike = listing.table is not None and not listing.table.is_comparable
        problems = markup.notices(Notice("warning", x) for x in (*listing.problems, *[_UNLIKE] * is_unlike))
        table.value = table_html(listing.table, state.sorted_by, state.picked) + disk_html(listing) + problems
        is_pair = listing.table is not None and len(listing.table.entries.keys() & state.picked) == 2
        pair.value = listing.table.difference(*state.picked)._repr_html_() if is_pair else ""
        show(measure, is_unlike)
        show(clear, listing.unfinished_bytes)

    def draw_controls() -> None:
        ask(False)
        add.disabled = measure.disabled = clear.disabled = bool(state.activity)
        answer.disabled = remove.disabled = bool(state.activity) or not state.picked
        show(stop, state.activity == "compare")
        status.value = markup.status(state.compare_status)

    state.watch(draw_table, "listing", "sorted_by", "picked")
    state.watch(draw_controls, "activity", "compare_status", "picked")
    state.watch(lambda: answers.set_trait("value", answers_html(state.run_answers, state.chat)), "run_answers")
    return [table, pair, row(answer, remove, measure, clear, stop), question, status, answers, row(other, add)]


def checkpoint_panel(state: State, actions: Actions) -> widgets.VBox:
    return panel("checkpoint", fold("Open a checkpoint", lambda: _checkpoint_controls(state, actions)))


def _checkpoint_controls(state: State, actions: Actions) -> list[widgets.Widget]:
    inspect, verify = button("Inspect", actions.inspect), button("Verify", actions.verify)
    decompress, stop, outcome = button("Decompress", actions.decompress), button("Stop", actions.jobs.stop), html()
    model, data = (
        field(widgets.Text(description=label, placeholder="The one in its record"), "wb-wide")
        for label in ("Made from", "Calibrated on")
    )
    rerun = button("Rerun", lambda: actions.rerun(model.value, data.value))

    def draw() -> None:
        inspect.disabled = verify.disabled = decompress.disabled = rerun.disabled = bool(state.activity)
        show(stop, state.activity == "checkpoint")
        outcome.value = figures.status(state.checkpoint_status) + "".join(found.html() for found in state.findings)

    state.watch(draw, "activity", "checkpoint_status", "findings")
    return [
        html(figures.hint("One that Workbench or llm-compressor wrote, or a plain model.")),
        row(text_field(state, "checkpoint", "Checkpoint", "A folder or a Hub id", "wb-wide"), inspect, verify),
        row(
            text_field(state, "dense_folder", "Decompress to", "Its name, with -dense", "wb-wide"),
            checkbox(state, "dense_overwrite", "Overwrite"),
            decompress,
            stop,
        ),
        row(model, data, rerun),
        outcome,
    ]
