"""The few kinds of control that panels are made of. Their looks are in style.css."""

from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from typing import Any

import ipywidgets as widgets
from traitlets import HasTraits, link

from workbench.ui import markup
from workbench.ui.jobs import Job
from workbench.ui.state import State


def stylesheet() -> widgets.HTML:
    sheets = ("style.css", "recipe.css", "runs.css", "plots.css")
    css = "".join(files("workbench.ui").joinpath(name).read_text(encoding="utf-8") for name in sheets)
    return widgets.HTML(f"<style>{css}</style>", layout={"display": "none"})


def styled(widget: Any, *classes: str) -> Any:
    for name in classes:
        widget.add_class(name)
    return widget


def show(widget: widgets.Widget, shown: object) -> None:
    widget.layout.display = None if shown else "none"


def close_all(widget: widgets.Widget) -> None:
    """A widget lives on in the kernel and in the browser until it is closed, and so do its parts."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(part, widgets.Widget):
            close_all(part)
    widget.close()


def html(value: str = "") -> widgets.HTML:
    return styled(widgets.HTML(value), "wb-html")


def row(*children: widgets.Widget) -> widgets.Box:
    """Side by side, wrapping when the notebook is narrow."""
    return styled(widgets.Box(children), "wb-row")


def stack(*children: widgets.Widget) -> widgets.VBox:
    return styled(widgets.VBox(children), "wb-stack")


def panel(name: str, *children: widgets.Widget) -> widgets.VBox:
    return styled(widgets.VBox(children), "wb-panel", f"wb-{name}")


def fold(title: str, build: Callable[[], Sequence[widgets.Widget]]) -> widgets.VBox:
    """A toggle and a body, which is built when it is first opened: every control that exists delays the first paint."""
    toggle = styled(widgets.ToggleButton(description=title), "wb-fold")
    body = stack()

    def flip(_: object) -> None:
        if toggle.value and not body.children:
            body.children = build()
        show(body, toggle.value)

    flip(None)
    toggle.observe(flip, "value")
    return stack(toggle, body)


def button(label: str, action: Callable[[], None], *, primary: bool = False, tooltip: str = "") -> widgets.Button:
    """A click that was on its way when the button got disabled is ignored."""
    control = widgets.Button(description=label, button_style="primary" if primary else "", tooltip=tooltip)
    control.on_click(lambda _: None if control.disabled else action())
    return control


def field(control: Any, *classes: str) -> Any:
    """A control with its label above it."""
    return styled(control, "wb-field", *classes)


def text_field(label: str, placeholder: str = "", *classes: str) -> widgets.Text:
    """Its value changes on Enter or on leaving the field, since half a name is not worth looking up."""
    return field(widgets.Text(description=label, placeholder=placeholder, continuous_update=False), *classes)


def checkbox(label: str) -> widgets.Checkbox:
    return widgets.Checkbox(description=label, indent=False)


def dropdown(label: str, options: Iterable[Any], *classes: str) -> widgets.Dropdown:
    return field(widgets.Dropdown(description=label, options=list(options)), *classes)


def tabs(label: str, options: Iterable[tuple[str, Any]]) -> widgets.ToggleButtons:
    return styled(widgets.ToggleButtons(description=label, options=list(options)), "wb-tabs", "wb-last")


def menu(label: str, prompt: str, options: Iterable[tuple[str, str]], action: Callable[[str], None]) -> Any:
    """A list of things to do, which goes back to its `prompt` after each."""
    control = dropdown(label, [(prompt, ""), *options])

    def choose(_: object) -> None:
        if chosen := control.value:
            control.value = ""
            action(chosen)

    control.observe(choose, "value")
    return control


def linked(owner: HasTraits, trait: str, control: Any) -> Any:
    """Return the control, whose value is that trait from now on."""
    link((owner, trait), (control, "value"))
    return control


def option_field(state: State, keyword: str, label: str, placeholder: str = "") -> widgets.Text:
    """A field for one of the state's options. Left empty, the keyword is not given."""

    def to_text(value: Any) -> str:
        if hasattr(value, "forward"):
            return f"A loaded {type(value).__name__}"
        return "" if value is None else str(value)

    return _link_option(state, keyword, text_field(label, placeholder), to_text, lambda text: text.strip() or None)


def option_box(state: State, keyword: str, label: str, default: bool = False) -> widgets.Checkbox:
    """A checkbox for one of the state's options. At its default, the keyword is not given."""
    return _link_option(
        state,
        keyword,
        checkbox(label),
        to_control=lambda value: default if value is None else bool(value),
        to_option=lambda ticked: None if ticked == default else ticked,
    )


def _link_option(
    state: State, keyword: str, control: Any, to_control: Callable[[Any], Any], to_option: Callable[[Any], Any]
) -> Any:
    def edit(_: object) -> None:
        if control.value != to_control(state.options.get(keyword)):
            state.set_options(**{keyword: to_option(control.value)})

    state.watch(lambda: control.set_trait("value", to_control(state.options.get(keyword))), "options")
    control.observe(edit, "value")
    return control


def job_controls(job: Job, *starters: widgets.Button) -> tuple[widgets.Button, widgets.HTML]:
    """Return a Stop button that shows while `job` runs, and its status. `starters` are disabled while any job runs."""
    stop, status = button("Stop", job.scheduler.stop), html()

    def draw() -> None:
        show(stop, job.state.job is job)
        for starter in starters:
            starter.disabled = bool(job.state.job)

    job.state.watch(draw, "job")
    job.watch(lambda: status.set_trait("value", markup.status(job.status)), "status")
    return stop, status
