"""The panels before a run: the model, the data, the plan with its layer map, and the size slider."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.display import Point
from workbench.errors import Notice, WorkbenchError
from workbench.planning.runtimes import TITLES
from workbench.recipe.schemes import USUAL_SCHEMES
from workbench.ui import figures
from workbench.ui import figures as markup
from workbench.ui.actions import Sizing
from workbench.ui.code import is_from
from workbench.ui.controls import (
    button,
    checkbox,
    field,
    fold,
    html,
    menu,
    option_box,
    option_field,
    panel,
    row,
    show,
    styled,
    text_field,
)
from workbench.ui.editor import Selected
from workbench.ui.figures import bars, layer_map, lengths_html
from workbench.ui.jobs import Jobs
from workbench.ui.state import State
from workbench.units import counted, format_count, format_estimate, format_size

_PARTS_SHOWN = 6


def model_panel(state: State, read_again: Callable[[], None]) -> widgets.VBox:
    model = field(widgets.Text(description="Hub id or folder", continuous_update=False), "wb-wide")
    again, about, memory = button("Read again", read_again), html(), html()
    again.tooltip = "Read the model and the data again, after they have changed on disk"

    def as_text() -> str:
        return state.model if isinstance(state.model, str) else ""

    def draw_name() -> None:
        loaded = f"A loaded {type(state.model).__name__}"
        model.placeholder = "HuggingFaceTB/SmolLM2-135M-Instruct" if isinstance(state.model, str) else loaded
        model.value = as_text()
        show(again, state.has_model)

    def draw_model_info() -> None:
        about.value = figures.error(state.error_of("model")) or (_model_info_html(state.info) if state.info else "")

    def draw_memory() -> None:
        memory.value = _capacities_html(state.capacities) if state.capacities else ""

    def edit(_: object) -> None:
        if model.value != as_text():
            state.model = model.value

    def more() -> list[widgets.Widget]:
        device = option_field(state, "device", "Device", "A GPU, if any")
        limit = option_field(state, "max_memory", "RAM limit", "None")
        remote_code = option_box(state, "trust_remote_code", "Run the code that comes with the model")
        teacher = option_field(state, "distill_teacher", "Teacher, for distillation", "The uncompressed source")
        return [row(option_field(state, "revision", "Revision", "main"), device, limit), teacher, remote_code]

    state.watch(draw_name, "model")
    state.watch(draw_model_info, "info", "problem")
    state.watch(draw_memory, "capacities")
    model.observe(edit, "value")
    title = html(figures.heading("Model"))
    return panel("model", title, row(model, again), about, memory, fold("Revision, device and teacher", more))


def _model_info_html(info: Any) -> str:
    parts = [(part.kind, part.bytes) for part in info.parts]
    rows = [(kind, size / parts[0][1], format_size(size)) for kind, size in parts]
    rest = rows[_PARTS_SHOWN:]
    return (
        figures.facts(info.summary().facts)
        + bars(rows[:_PARTS_SHOWN])
        + (figures.folded(f"{len(rest)} smaller kinds of layer", bars(rest)) if rest else "")
    )


def _capacities_html(capacities: tuple[Any, ...]) -> str:
    return figures.facts(
        (
            found.device.upper() if found.device == "cpu" else found.device,
            f"{found.name}: {format_size(found.free_bytes)} free of {format_size(found.total_bytes)}",
        )
        for found in capacities
    )


def data_panel(state: State) -> widgets.VBox:
    sample = html()

    def draw() -> None:
        sample.value = figures.error(state.error_of("data")) or _sample_html(state)

    def more() -> list[widgets.Widget]:
        return [
            row(
                option_field(state, "dataset_config_name", "Configuration", "The default"),
                option_field(state, "splits", "Split", "Automatic"),
                option_field(state, "text_column", "Text column", "Automatic"),
            ),
            row(
                option_box(state, "concatenate_data", "Join the rows"),
                option_box(state, "shuffle_calibration_samples", "Shuffle", default=True),
                option_box(state, "evaluate", "Measure quality", default=True),
            ),
        ]

    state.watch(draw, "plan", "problem")
    return panel(
        "data",
        html(figures.heading("Data")),
        text_field(state, "dataset", "Calibration data", "Built-in set"),
        html(figures.hint("A text, JSON, CSV or Parquet file, or a Hub dataset, ideally like the text in real use.")),
        row(text_field(state, "rows", "Rows", "Automatic"), text_field(state, "length", "Tokens per row", "Automatic")),
        sample,
        fold("Splits and columns", more),
    )


def _sample_html(state: State) -> str:
    data = state.plan and state.plan.data
    if not data:
        return ""
    notices = figures.notices(state.plan.rows.notices)
    if not data.rows_used:
        return notices or figures.hint("This recipe needs no calibration data.")
    lengths = lengths_html(data.lengths, data.max_seq_length) if len(set(data.lengths)) > 1 else ""
    title = figures.hint(f"From {data.line()}. The first, as the model sees it:")
    return notices + title + figures.verbatim(data.example) + lengths


_LAYERS_ADVICE = "Click a layer, a row's name or a block's number, to exclude it or give it another scheme."


def layers_view(state: State, selected: Selected) -> widgets.VBox:
    picture, about = html(), html()

    def attempt(action: Callable[..., None], *arguments: str) -> None:
        try:
            action(*arguments)
        except WorkbenchError as error:
            about.value = figures.error(error)

    name = text_field(state, "selected", "Selected layers", "A name or a pattern", "wb-wide")
    scheme = menu("Give a scheme", "Choose…", ((x, x) for x in USUAL_SCHEMES), partial(attempt, selected.give))
    exclude, reset = (
        button("Exclude", partial(attempt, selected.exclude)),
        button("Reset", partial(attempt, selected.reset)),
    )
    reset.tooltip = "Treat these layers like the rest again"
    view = styled(widgets.VBox([picture, row(name, scheme, exclude, reset), about]), "wb-stack", "wb-layers")

    def draw() -> None:
        show(view, state.info)
        if state.info is None:
            return
        try:
            layers = selected.layers()
            about.value = figures.hint(_described(layers, state.plan) if layers else _LAYERS_ADVICE)
        except WorkbenchError as error:
            layers, about.value = [], figures.error(error)
        picture.value = layer_map(state.info, state.plan, {layer.name for layer in layers}, state.trial)
        scheme.disabled = exclude.disabled = reset.disabled = not layers

    state.watch(draw, "info", "plan", "selected", "trial")
    return view


def _described(layers: list[Any], plan: Any) -> str:
    first, weights = layers[0], format_count(sum(layer.rows * layer.columns for layer in layers))
    size = f"{first.rows:,} × {first.columns:,}" if len(layers) == 1 else f"{len(layers):,} layers, {weights}"
    planned = plan.steps.layers if plan else {}
    counts = Counter(planned[layer.name].description for layer in layers if layer.name in planned)
    fates = "; ".join(f"{words} ({count:,})" if len(counts) > 1 else words for words, count in counts.most_common())
    return f"{size} weights" + f": {fates}" * bool(fates)


_METHODS = {
    "rtn": "plain rounding",
    "gptq": "GPTQ",
    "autoround": "AutoRound",
    "spinquant": "SpinQuant",
    "admm": "ADMM",
    "joint": "joint rounding",
    "awq": "AWQ",
    "smoothquant": "SmoothQuant",
    "sparsegpt": "SparseGPT",
    "wanda": "Wanda",
}


def plan_panel(state: State, selected: Selected, fitting: widgets.Widget) -> widgets.VBox:
    title, body, notices = html(), html(), html()

    def draw_title() -> None:
        updating = state.plan_status.level == "working" and state.plan is not None
        title.value = markup.heading("Plan", "Updating…" if updating else "Estimates, made without reading any weights")
        if state.plan is None:
            body.value, notices.value = _without_plan(state), ""

    def draw() -> None:
        if (plan := state.plan) is not None:
            free = {found.device: found.free_bytes for found in state.capacities}
            body.value = _figures_html(plan, free) + _readers_html(plan) + _shortages_html(plan, free)
            # The others stand beside their causes: at the data, and in the cards of the steps if those are on show.
            rest = [notice for notice in plan.notices if notice not in plan.rows.notices]
            notices.value = markup.notices(x for x in rest if x.step is None or state.recipe_view != "steps")

    state.watch(draw_title, "plan_status", "plan")
    state.watch(draw, "plan", "capacities", "recipe_view")
    return panel("plan", title, body, fitting, layers_view(state, selected), notices)


def _without_plan(state: State) -> str:
    if state.problem and state.problem.fault != "plan" and state.plan_status.level == "error":
        return markup.hint(f"Correct the {state.problem.fault} to see the plan.")
    return markup.status(state.plan_status) or markup.hint("Name a model and press Enter to see the plan.")


def _needs(plan: Any) -> list[tuple[str, str, int]]:
    """(what it is called, device, bytes)"""
    on_device = [("GPU memory", plan.device, plan.forecast.device_bytes)] if plan.forecast.device_bytes else []
    return [("RAM", "cpu", plan.peak_bytes), *on_device]


def _figures_html(plan: Any, free: dict[str, int]) -> str:
    lessons = getattr(plan, "lessons", {}).values()
    changed = [layer.method for layer in plan.steps.active]
    steps = dict.fromkeys(step for method in dict.fromkeys(changed) for step in method.split("+"))
    methods = ", ".join(_METHODS.get(step, step) for step in steps)
    data = plan.data if plan.data and plan.data.rows_used else None
    share = plan.output_bytes / plan.source_bytes
    figures = [
        ("Size", format_size(plan.output_bytes), f"{share:.0%} of {format_size(plan.source_bytes)}"),
        *(
            (f"Peak {name}", format_size(needed), f"of {format_size(free[device])} free" if device in free else "")
            for name, device, needed in _needs(plan)
        ),
        ("Time", format_estimate(plan.seconds), f"roughly, with {format_size(plan.disk_bytes)} of disk"),
        ("Layers changed", f"{len(changed):,} of {len(plan.steps.layers):,}", methods and f"by {methods}"),
        ("Calibration", f"{data.tokens:,} tokens", f"in {counted(data.rows_used, 'row')}")
        if data
        else ("Calibration", "None", "this recipe needs no data"),
    ]
    if not lessons:
        return markup.tiles(figures, estimates=True)
    figures[-1] = ("Training", f"{sum(lesson.steps for lesson in lessons):,} steps", f"on {plan.data.tokens:,} tokens")
    order = " ".join(f"{number}. {plan.describe(leg)}." for number, leg in enumerate(plan.legs, 1))
    return markup.tiles(figures, estimates=True) + markup.hint(f"In this order: {order}")


def _readers_html(plan: Any) -> str:
    return markup.hint(" ".join(f"{label}: {fact}." for label, fact in plan.readers.facts()))


def _shortages_html(plan: Any, free: dict[str, int]) -> str:
    remedy = "Free some, use fewer or shorter rows, or pick a recipe that needs no data."
    return markup.notices(
        Notice(
            "warning", f"The run needs about {format_size(needed - free[device])} more {name} than is free. {remedy}"
        )
        for name, device, needed in _needs(plan)
        if needed > free.get(device, needed)
    )


_RUNTIMES = [(title, runtime) for runtime, title in TITLES.items()]
_EFFORTS = [("Best: loses least", "best"), ("Default: several times as fast", "default")]
_FIT_ADVICE = "One pass over the calibration data finds which layers can do with fewer bits. Its result is cached."


def fit_view(state: State, sizing: Sizing, jobs: Jobs) -> widgets.VBox:
    view = fold("Fit a size", lambda: _controls(state, sizing, jobs))
    toggle = view.children[0]
    toggle.observe(lambda change: None if change.new else state.update(trial=None), "value")
    state.watch(lambda: toggle.set_trait("value", toggle.value or state.trial is not None), "trial")
    state.watch(lambda: show(view, state.info), "info")
    return styled(view, "wb-fit")


def _controls(state: State, sizing: Sizing, jobs: Jobs) -> list[widgets.Widget]:
    runtime = field(widgets.Dropdown(description="Loaded by", options=_RUNTIMES))
    effort = field(widgets.Dropdown(description="Effort", options=_EFFORTS))
    table = checkbox(state, "quantize_table", "Quantize the embedding table where that loads")
    weigh, stop = button("Weigh the layers", sizing.weigh, primary=True), button("Stop", jobs.stop)
    adopt, back = (
        button("Use this recipe", sizing.adopt, primary=True),
        button("Back", lambda: state.update(trial=None)),
    )
    back.tooltip = "Show the recipe's own plan on the map again"
    slider = field(widgets.IntSlider(description="Size", readout=False), "wb-wide", "wb-slider")
    status, picture = html(), html()
    sliding = styled(widgets.VBox([picture, row(slider, adopt, back)]), "wb-stack")
    is_following = False

    def slide(change: Any) -> None:
        if state.curve is not None and not is_following:
            sizing.try_size(state.curve.points[change.new][0])

    def draw_controls() -> None:
        show(weigh, state.sensitivity is None)
        show(stop, state.activity == "fit")
        weigh.disabled = bool(state.activity)
        status.value = markup.status(state.fit_status) or markup.hint(_FIT_ADVICE) * (state.sensitivity is None)

    def draw() -> None:
        nonlocal is_following
        show(sliding, curve := state.curve)
        adopt.disabled = back.disabled = state.trial is None
        if curve is None:
            return
        is_following = True
        slider.max = len(curve.points) - 1
        # Neighbouring places may have one fit. Moving the handle among them would fight the hand that drags it.
        if state.trial and curve.at(curve.points[slider.value][0]).bytes != state.trial.bytes:
            slider.value = next(
                (at for at, (size, _) in enumerate(curve.points) if size >= state.trial.bytes), slider.max
            )
        is_following = False
        picture.value = _picture_html(state)

    link((state, "runtime"), (runtime, "value"))
    link((state, "fit_effort"), (effort, "value"))
    slider.observe(slide, "value")
    state.watch(draw_controls, "sensitivity", "activity", "fit_status")
    state.watch(draw, "curve", "trial", "runs")
    return [row(runtime, effort, table, weigh, stop), status, sliding]


def _picture_html(state: State) -> str:
    fit, source = state.trial, state.sensitivity.info
    own = [(number, x) for number, x in enumerate(state.runs, 1) if x.quality and is_from(x, state.model)]
    points = [Point(x.output_bytes, x.quality.kl, f"run {number}") for number, x in own]
    figures = [("Size", "…", "move the slider"), ("Predicted KL", "…", ""), ("Bits a weight", "…", "")]
    if fit:
        points.append(Point(fit.bytes, fit.kl, is_estimate=True, is_chosen=True))
        figures = [
            (
                "Size",
                format_size(fit.bytes),
                f"{fit.bytes / source.stored_bytes:.0%} of {format_size(source.stored_bytes)}",
            ),
            ("Predicted KL", f"{fit.kl:.3g}", "on text like the calibration's"),
            ("Bits a weight", f"{fit.bits:.2f}", "on average, with the scales"),
        ]
    key = markup.hint("The dashed line and the ring are predicted." + " Solid points are measured runs." * bool(own))
    tiles = markup.tiles(figures, estimates=True)
    return f'<div class="wb-beside"><div>{state.curve.chart(points)}{key}</div>{tiles}</div>'
