"""The HTML of a report. Every function escapes its text, except for parameters named `*_html`."""

import math
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import workbench
from workbench.api.comparison import Comparison
from workbench.api.entries import Entry
from workbench.api.recommendation import Recommendation
from workbench.api.record import Record, read_record
from workbench.display import notice_html
from workbench.engine.events import LayerResult
from workbench.engine.outputs import last_name
from workbench.errors import Notice
from workbench.quality.accuracy import TaskResult
from workbench.quality.changes import changes_html
from workbench.quality.figures import Quality
from workbench.storage.runs import ORIGINAL
from workbench.storage.side_files import RECORD, is_local
from workbench.units import counted

MARK = '<meta name="generator" content="Workbench">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WORST_LAYERS = 3


@dataclass(frozen=True)
class Evidence:
    table: Comparison
    qualities: Mapping[str, Quality]
    """Those of the runs, with only the text that may be quoted."""
    recommendation: Recommendation
    serving: Mapping[str, Any]
    prompts: Sequence[str]
    answers: Mapping[str, Sequence[str]]
    quotes_rows: bool


def page(evidence: Evidence) -> str:
    table = evidence.table
    names = [name for name in table.name if name in table.entries]
    folders = {name: table.entries[name].folder for name in names}
    records = {name: read_record(folder) for name, folder in folders.items() if (folder / RECORD).is_file()}
    sections = {
        "Recommendation": _recommendation(evidence),
        "Size and quality": _frontier(evidence),
        "Tasks": _tasks(evidence, names),
        "Serving": _serving({x: evidence.serving[x] for x in table.name if x in evidence.serving}),
        "Damage by layer": _layers(records, evidence.recommendation.name),
        "Where the predictions changed most": _changes(evidence, names),
        "Samples": _samples(evidence.prompts, evidence.answers),
        "Recipes and commands": "".join(
            _folded(name, _recipe(table.entries[name], records.get(name)), name == evidence.recommendation.name)
            for name in names
        ),
    }
    original = next((each.name for each in table.originals.values()), "a model")
    title = f"Compressing {_public(original)}"
    made = (
        f"{counted(len(names), 'run')}, compared on {time.strftime('%Y-%m-%d')} with Workbench {workbench.__version__}."
    )
    made += " It quotes rows of the data." if evidence.quotes_rows else " It quotes no row of your data."
    body = "".join(f"<section><h2>{heading}</h2>{html}</section>\n" for heading, html in sections.items() if html)
    style = files("workbench.api").joinpath("report.css").read_text(encoding="utf-8")
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{MARK}\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>{_hint(made)}\n{body}</body></html>\n"
    )


def _public(name: str) -> str:
    return last_name(name) if is_local(name) else name


def _hint(text: str) -> str:
    return f'<p class="hint">{escape(text)}</p>'


def _folded(title: str, body_html: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(title)}</summary>{body_html}</details>"


def _table(titles: Iterable[str], rows: Iterable[Sequence[str]], chosen: str | None = None, kind: str = "") -> str:
    """The row whose first cell is `chosen` stands out."""
    head = "".join(f"<th>{escape(title)}</th>" for title in titles)
    body = "".join(
        ('<tr class="chosen">' if row[0] == chosen else "<tr>")
        + "".join(f"<td>{escape(x)}</td>" for x in row)
        + "</tr>"
        for row in rows
    )
    return f'<div class="scrolls"><table class="{kind}"><tr>{head}</tr>{body}</table></div>'


def _recommendation(evidence: Evidence) -> str:
    chosen = evidence.recommendation
    headline = f"{chosen.name} is the best so far" if chosen.is_open else f"Ship {chosen.name}"
    headline = headline if chosen.name else "No run will do"
    box = f'<div class="verdict"><b>{escape(headline)}</b><p>{escape(" ".join(chosen.reasons))}</p></div>'
    others = [*chosen.others.items(), *((name, "It failed to run.") for name in evidence.table.failures)]
    return box + _table(["Run", "Why not"], others) * bool(others)


def _frontier(evidence: Evidence) -> str:
    table, chosen = evidence.table, evidence.recommendation.name
    first = next(iter(evidence.qualities.values()))
    left_out = ("disk_bytes", "perplexity", *(name for name in table.shown if name.endswith(" accuracy")))
    columns = [name for name in table.shown if name not in left_out]
    rows = [[*table.cells(row, columns), "yes" * row["frontier"]] for row in table.to_dict("records")]
    figures = {
        name: {x.name: str(x) for x in evidence.qualities[name].figures()[1:]}
        for name in table.name
        if name in table.entries
    }
    titles = list(dict.fromkeys(title for each in figures.values() for title in each))
    method = (
        f"Measured against {first.reference} on {first.amount} from {first.text}. Brackets and bars are 95% "
        "intervals, from resampling the rows. Runs are compared on the same tokens, so two can differ though their "
        "bars overlap. The line joins the runs that no other is shown to beat at their size."
    )
    return (
        _hint(method)
        + table.chart([chosen] if chosen else [], (900, 320))
        + _table([*(table.shown[name] for name in columns), "Frontier"], rows, chosen)
        + "".join(notice_html(notice) for notice in table.notices if notice.level == "note")
        + _table(
            ["Run", *titles], ([name, *(x.get(title, "") for title in titles)] for name, x in figures.items()), chosen
        )
    )


def _tasks(evidence: Evidence, names: Sequence[str]) -> str:
    by_task = defaultdict[tuple[str, str], dict[str, TaskResult]](dict)
    for name in names:
        for task in evidence.qualities[name].tasks.values():
            by_task[task.name, task.fingerprint][name] = task
    if not by_task:
        return _hint(
            "No task was measured. The KL says how far a model has moved, and not whether it still does your job."
        )
    parts = []
    for results in by_task.values():
        summaries = {name: task.summary() for name, task in results.items()}
        first = next(iter(summaries.values()))
        (_, before), *facts = first.facts
        rows = [[ORIGINAL, before, *[""] * (len(facts) - 1)]]
        rows += [[name, *(value for _, value in summary.facts[1:])] for name, summary in summaries.items()]
        titles = ["Run", "Accuracy", *(label for label, _ in facts[1:])]
        parts += [f"<h3>{escape(first.title)}</h3>", _table(titles, rows, evidence.recommendation.name)]
        for name, summary in summaries.items():
            parts += [notice_html(Notice("note", f"{name}: {notice.message}")) for notice in summary.notices]
            for flips in summary.tables:
                cells = [list(map(str, row)) for row in flips.rows]
                parts.append(_folded(f"{name}: {flips.title.lower()}", _table(flips.header, cells, kind="text")))
    return "".join(parts)


def _serving(serving: Mapping[str, Any]) -> str:
    facts = {name: dict(each.facts()) for name, each in serving.items()}
    labels = dict.fromkeys(label for each in facts.values() for label in each)
    rows = [[label, *(each.get(label, "") for each in facts.values())] for label in labels]
    return _table(["", *facts], rows, kind="columns") if rows else ""


def _layers(records: Mapping[str, Record], chosen: str | None) -> str:
    errors = [x.error for record in records.values() for x in record.layers if 0 < x.error < math.inf]
    if not errors:
        return ""
    method = (
        f"The relative change in each layer's output, or in its weights for a run without data. White is none, and the "
        f"darkest is {max(errors):.2g}. The columns are the blocks, and a block's experts show as their worst."
    )
    maps = (_folded(name, _layer_map(record.layers, max(errors)), name == chosen) for name, record in records.items())
    return _hint(method) + "".join(maps)


def _layer_map(layers: Sequence[LayerResult], most: float) -> str:
    cells: dict[tuple[str, int], LayerResult] = {}
    for layer in sorted(layers, key=lambda layer: layer.error):
        if layer.block is not None:
            cells[_kind_of(layer.name), layer.block] = layer
    kinds = dict.fromkeys(_kind_of(layer.name) for layer in layers if layer.block is not None)
    blocks = sorted({block for _, block in cells})

    def cell(layer: LayerResult | None) -> str:
        if layer is None:
            return '<td class="none"></td>'
        tint = math.sqrt(min(layer.error / most, 1)) if layer.error >= 0 else 1
        return f'<td style="background:rgba(213,94,0,{tint:.2f})" title="{escape(layer.name)}: {layer.error:.3g}"></td>'

    rows = [f"<th>{escape(kind)}</th>{''.join(cell(cells.get((kind, block))) for block in blocks)}" for kind in kinds]
    rows.append("<th></th>" + "".join(f'<td class="tick">{block if block % 5 == 0 else ""}</td>' for block in blocks))
    worst = sorted(layers, key=lambda layer: -layer.error)[:_WORST_LAYERS]
    grid = f'<table class="map">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>' * bool(cells)
    return grid + _hint("The worst are " + ", ".join(f"{x.name} ({x.error:.2g})" for x in worst) + ".") * bool(worst)


def _kind_of(layer: str) -> str:
    """Its name within its block, without any expert's number."""
    return re.sub(r"\.\d+(?=\.|$)", "", re.sub(r"^.*?\.\d+\.", "", layer))


def _changes(evidence: Evidence, names: Sequence[str]) -> str:
    changes = {name: evidence.qualities[name].changes for name in names if evidence.qualities[name].changes}
    if not changes:
        return ""
    method = "Darker tokens are predicted more differently. Each choice shows its probability before and after."
    chosen = evidence.recommendation.name
    return _hint(method) + "".join(_folded(name, changes_html(x), name == chosen) for name, x in changes.items())


def _samples(prompts: Sequence[str], answers: Mapping[str, Sequence[str]]) -> str:
    rows = list(zip(prompts, *answers.values(), strict=True))
    return _table(["Prompt", *answers], rows, kind="text columns") if answers else ""


def _recipe(entry: Entry, record: Record | None) -> str:
    recipe = f"<pre>{escape(entry.recipe_text)}</pre>" * bool(entry.recipe_text)
    if record is None:
        return recipe + _hint("Another tool made it, so no command repeats it.")
    data = record.data.line() if record.data and record.data.rows_used else "no data"
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    made = _hint(
        f"Made from {_public(record.source.name)} on {record.device}, with {data}. The versions were {versions}."
    )
    warnings = "".join(notice_html(notice) for notice in record.notices if notice.level == "warning")
    return f'{made}{warnings}{recipe}<pre class="command">{escape(_command(entry.folder, record))}</pre>'


def _command(folder: Path, record: Record) -> str:
    """It names no folder above the working one. What the record cannot name is left for the reader to fill in."""
    here, folder = Path.cwd().resolve(), folder.resolve()
    is_below = folder.is_relative_to(here)
    place = str(folder.relative_to(here)) if is_below else folder.name
    missing = set(record.settings.unrecorded if record.settings else ()) | (
        {"model"} if record.source.is_changed else set()
    )
    flags = "".join(f" --{name} {name.upper()}" for name in ("model", "dataset") if name in missing)
    comments = ["# Run it in the folder that holds the run."] * (not is_below)
    if objects := sorted(missing - {"model", "dataset"}):
        comments.append(f"# The run was also given {' and '.join(objects)}, which only wb.rerun takes.")
    word = shlex.quote(f"./{place}" if place.startswith("-") else place)
    return "\n".join([*comments, f"workbench rerun {word}{flags}"])
