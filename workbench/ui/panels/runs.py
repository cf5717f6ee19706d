"""The Runs tab: the list, and beside it the selected run with its result, its plots, its answers and Save."""

from collections.abc import Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.errors import Notice, WorkbenchError
from workbench.ui import markup
from workbench.ui.controls import (
    Question,
    attempt,
    button,
    checkbox,
    columns,
    disable_while_busy,
    dropdown,
    html,
    linked,
    on_edit,
    pages,
    panel,
    row,
    show,
    styled,
    tabs,
    text_field,
)
from workbench.ui.editor import RecipeEditor
from workbench.ui.live import LiveView
from workbench.ui.panels.preview import preview_panel
from workbench.ui.run_log import RunLog
from workbench.ui.running import EXPORTS, STORAGE, Preview, Runner, Saver
from workbench.ui.runs import Listing, Run, RunList
from workbench.ui.state import Status
from workbench.ui.wording import CHECKBOXES, FIELDS
from workbench.units import counted, earned, format_duration, format_size

_VIEWS = [("Result", "result"), ("Answers", "answers"), ("Save as", "save"), ("Details", "details")]
_STORAGE_ADVICE = {
    "compressed": "Quantized weights are packed, in the format of the runtime that the run was made for.",
    "bitmask": "Pruned weights are left out too. wb.load reads this; current transformers and vLLM do not.",
    "dense": "The changed weights at full size, for tools that read no compressed format.",
    "gguf": "The same weights for llama.cpp and Ollama, if GGUF can hold them. Name a folder, or a .gguf file.",
    "mlx": "The same weights for mlx-lm, if MLX can hold them.",
}


def runs_page(runner: Runner, preview: Preview, saver: Saver, editor: RecipeEditor, question: Question) -> widgets.Box:
    runs, state = runner.runs, runner.state
    builders = {
        "result": lambda: _result_panel(runs),
        "answers": lambda: preview_panel(preview),
        "save": lambda: _save_panel(saver),
        "details": lambda: _details_panel(runs, editor),
    }
    outcome, note = html(), html()
    head, views = _run_head(runner, question, outcome), styled(pages(state, "run_view", builders), "wb-scrolls")

    def draw() -> None:
        run = runs.run
        needs_checkpoint = run and run.state != "done" and state.run_view in ("answers", "save")
        show(head, run)
        show(views, run and not needs_checkpoint)
        if run is None:
            note.value = markup.hint("There are no runs yet. Press Run, and its plots show here.")
        else:
            note.value = markup.hint(f"{run.name} has not finished.") if needs_checkpoint else ""

    runs.watch(draw, "run")
    state.on_change(draw, "run_view")
    return columns(_list_panel(runner, question), panel("run", head, outcome, note, views), "wb-runs-page")


def _list_panel(runner: Runner, question: Question) -> widgets.VBox:
    runs, store = runner.runs, runner.runs.store
    rows, disk, outcome = styled(html(), "wb-scrolls"), html(), html()

    def ask_to_delete() -> None:
        size = format_size(store.listing.unfinished_bytes if store.listing else 0)
        text = f"Delete the unfinished runs, which take {size}? None of them can be resumed afterwards."
        question.ask(text, "Delete", partial(attempt, store.delete_unfinished, outcome))

    delete = button("Delete unfinished runs…", ask_to_delete)
    # The rows need behaviours.js for their clicks. This list shows where that does not run.
    picker = dropdown("Selected run", [], "wb-without-script")
    drawing = on_edit(picker, runs.select)

    def draw() -> None:
        listing = store.listing
        with drawing():
            picker.options = [(run.name, run.folder) for run in reversed(store.runs.values())]
            picker.value = runs.run.folder if runs.run and runs.run.folder in store.runs else None
        items = "".join(_row_html(run, listing, run is runs.run) for run in reversed(store.runs.values()))
        rows.value = f'<div class="wb-run-list" role="listbox" aria-label="Runs">{items}</div>'
        disk.value = _disk_html(listing, store.root) if listing else ""
        show(delete, listing and listing.unfinished_bytes and not store.running)

    runs.watch_store(draw, "runs", "listing")
    runs.on_change(draw, "run")
    return panel("runs", picker, rows, disk, styled(row(delete), "wb-small"), outcome)


def _row_html(run: Run, listing: Listing | None, is_selected: bool) -> str:
    lines = []
    if run.state != "done":
        point = run.resume_point if run.state != "running" else None
        lines = [run.state.capitalize() + (f" at {point.done} of {point.total} {point.unit}" if point else "")]
    elif entry := listing and listing.entry(run.folder):
        lines = [
            entry.description,
            format_size(entry.bytes) + (f", {entry.quality.headline}" if entry.quality else ""),
        ]
    return (
        f'<button type="button" role="option" aria-selected="{str(is_selected).lower()}" class="wb-run-{run.state}" '
        f'aria-label="{escape(run.name)}" data-run="{escape(str(run.folder))}"><b>{escape(run.name)}</b>'
        f"{''.join(map(markup.quiet, lines))}</button>"
    )


def _disk_html(listing: Listing, root: Any) -> str:
    entries = [] if listing.table is None else listing.table.entries.values()
    sizes = [entry.disk_bytes for entry in entries if entry.folder.parent == root]
    problems = markup.notices(Notice("warning", problem) for problem in listing.problems)
    if not sizes and not listing.unfinished_bytes:
        return problems
    unfinished = f", and unfinished ones {format_size(listing.unfinished_bytes)}" if listing.unfinished_bytes else ""
    return problems + markup.hint(f"The runs in {root.name} take {format_size(sum(sizes))}{unfinished}.")


def _run_head(runner: Runner, question: Question, outcome: widgets.HTML) -> widgets.Box:
    """The selected run's name and views, and what can be done to it as a whole."""
    runs, state, store = runner.runs, runner.state, runner.runs.store
    name = text_field("Name", "", "wb-unlabelled", "wb-run-name")

    def rename(change: Any) -> None:
        if runs.run and change.new != runs.run.name:
            attempt(partial(store.rename, runs.run, change.new), outcome)
            name.value = runs.run.name

    def delete_now(run: Run) -> None:
        if (now := store.runs.get(run.folder)) is None or now.state != run.state:
            raise WorkbenchError(f"{run.name} has begun or gone since. Look at the list again.")
        if notices := store.delete(run):
            outcome.value = markup.notices(notices)

    def ask_to_delete() -> None:
        if (run := runs.run) is None:
            return
        if run.state == "queued":
            text, verb = f"Take {run.name} off the queue?", "Take it off"
        elif store.is_elsewhere(run):
            text, verb = f"Take {run.name} off the list? Its files stay in {run.folder}.", "Take it off"
        else:
            text, verb = f"Delete {run.name} from the disk? What you have saved from it stays.", "Delete"
        question.ask(text, verb, partial(attempt, partial(delete_now, run), outcome))

    delete = button("Delete…", ask_to_delete)
    resume = button("Resume it", partial(attempt, lambda: runner.resume(runs.run), outcome))

    def draw() -> None:
        run = runs.run
        name.value = run.name if run else ""
        show(resume, run and run.resume_point and run.state in ("stopped", "failed") and run is not runner.stopped)
        resume.disabled = bool(state.job or runner.going) or run is None
        delete.disabled = resume.disabled and not (run and run.state == "queued")

    runs.watch_store(draw, "runs")
    runs.on_change(draw, "run")
    runs.on_change(lambda: outcome.set_trait("value", ""), "selection")
    state.on_change(draw, "job", "plan_status")
    name.observe(rename, "value")
    return styled(row(name, linked(state, "run_view", tabs("View", _VIEWS)), resume, delete), "wb-small")


def _result_panel(runs: RunList) -> widgets.VBox:
    body, live, evidence, notices, empty = html(), LiveView(), html(), html(), RunLog()

    def draw_plots() -> None:
        result = runs.result_on_show
        live.draw((runs.run and runs.run.log) or empty, result and result.peak_bytes)

    def draw() -> None:
        run, details, result, listing = runs.run, runs.details, runs.result_on_show, runs.store.listing
        notices.value = markup.notices(result.notices) if result else ""
        entry = run and run.state == "done" and listing and listing.entry(run.folder)
        quality = entry.quality if entry else result and result.quality
        evidence.value = quality.details_html() if quality else ""
        show(live, run and (run.log or run.state == "done") and (run.state != "done" or details is None or result))
        if run is None or run.state != "done":
            body.value = _unfinished_html(run) if run else ""
        elif isinstance(details, Status):
            body.value = markup.status(details)
        elif result:
            body.value = _result_html(result)
        elif details and entry:
            size = markup.size_tile(entry.bytes, entry.original_bytes or entry.bytes)
            body.value = markup.tiles([size, *_quality_tiles(entry.quality)]) + markup.hint(
                f"{run.name} has no run record, and so no plots."
            )
        else:
            body.value = markup.status(Status("working", f"Reading {run.name}…"))
        draw_plots()

    link((runs.state, "selected"), (live, "selected"))
    runs.on_change(draw, "run", "details")
    runs.watch_store(draw, "listing")
    runs.watch_store(draw_plots, "tick")
    return panel("result", body, live, evidence, notices)


def _unfinished_html(run: Run) -> str:
    if run.state in ("running", "queued"):
        return markup.hint(f"{run.name} is waiting for its turn.") if run.state == "queued" else ""
    point = run.resume_point
    advice = point and f"{point.done} of {point.total} {point.unit} are finished, and Resume goes on from there."
    return markup.status(run.error) + markup.hint(advice or f"{run.name} ended before it had finished a block.")


def _result_html(result: Any) -> str:
    memory = f"{format_size(result.peak_bytes)} of RAM"
    if result.peak_device_bytes:
        memory += f", {format_size(result.peak_device_bytes)} on the GPU"
    tiles = [markup.size_tile(result.output_bytes, result.source_bytes), *_quality_tiles(result.quality)]
    tiles.append(("Time", format_duration(result.seconds), memory))
    stages = result.stages.dropna(subset="kl").itertuples()
    stage_tiles = [(f"KL after {x.name}", earned(x.kl, x.kl_interval), x.description) for x in stages]
    cuts = [
        *(result.sample.facts() if result.sample else ()),
        *((f"Cut by {x.method}", x.description) for x in result.cuts),
    ]
    return (
        markup.tiles(tiles)
        + markup.facts(cuts) * bool(cuts)
        + (markup.tiles(stage_tiles) if len(stage_tiles) > 1 else "")
    )


def _quality_tiles(quality: Any) -> list[markup.Tile]:
    """The tail of the KL is left to the details."""
    if not quality:
        return []
    amount = f"on {quality.amount}" + ", against the quantized source" * bool(quality.quantized_original)
    chief, *others = quality.figures()[:3]
    tiles = [(chief.name, chief.value, ", ".join(filter(None, (chief.ends, amount))))]
    tiles += [(x.name, x.value, f"original {x.base_value}" if x.base_value else x.ends) for x in others]
    return tiles


def _details_panel(runs: RunList, editor: RecipeEditor) -> widgets.VBox:
    recipe, summary, outcome = html(), html(), html()

    def recipe_text() -> str:
        run, listing = runs.run, runs.store.listing
        entry = run and listing and listing.entry(run.folder)
        return run.settings.recipe_text if run and run.settings else entry.recipe_text if entry else ""

    def edit() -> None:
        editor.load(recipe_text())
        runs.state.tab = "Recipe"

    use = button("Edit this recipe", partial(attempt, edit, outcome), tooltip="Undo brings the present one back")

    def draw() -> None:
        result = runs.result_on_show
        recipe.value = markup.verbatim(text) if (text := recipe_text()) else ""
        summary.value = markup.summary(result.summary()) if result else ""
        show(use, text)

    runs.on_change(draw, "run", "details")
    runs.watch_store(draw, "listing")
    return panel("details", recipe, styled(row(use), "wb-small"), outcome, summary)


def _save_panel(saver: Saver) -> widgets.VBox:
    runs = saver.runs
    advice, shards, outcome, refusal = html(), html(), html(), html()
    save = button("Save", partial(attempt, saver.save, refusal), primary=True)

    def draw_shards() -> None:
        advice.value = markup.hint(_STORAGE_ADVICE[saver.storage])
        shards.value = markup.status(saver.shards) if isinstance(saver.shards, Status) else _shards_html(saver.shards)

    def draw_outcome() -> None:
        save.description = f"Save {runs.run.name}" if runs.run else "Save"
        verification = "" if saver.verification is None else markup.summary(saver.verification.summary())
        outcome.value = markup.status(saver.status) + verification if saver.is_about_selection else ""

    saver.watch(draw_shards, "shards", "storage")
    saver.watch(draw_outcome, "verification", "status", "subject")
    runs.on_change(draw_outcome, "run")
    disable_while_busy(saver.state, save)
    formats = [(EXPORTS.get(name, name.capitalize()), name) for name in (*STORAGE, *EXPORTS)]
    files = row(
        linked(saver, "storage", dropdown(FIELDS["sparse_format"], formats)),
        linked(saver, "max_shard_size", text_field(FIELDS["max_shard_size"])),
    )
    target = row(
        linked(saver, "folder", text_field("Folder", "", "wb-wide")),
        linked(saver, "overwrite", checkbox(CHECKBOXES["overwrite"])),
        save,
    )
    return panel("save", target, files, advice, shards, refusal, outcome)


def _shards_html(shards: Sequence[Any]) -> str:
    total = format_size(sum(shard.bytes for shard in shards))
    rows = [
        (shard.name, shard.bytes, f"{format_size(shard.bytes)}, {counted(len(shard.tensors), 'tensor')}")
        for shard in shards
    ]
    return markup.hint(f"The weights go in {counted(len(shards), 'file')}, {total} in all:") + markup.bars(rows, "more")
