"""The few kinds of control that panels are made of. Their looks are in style.css."""

from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.ui.state import State


def styled(widget: Any, *classes: str) -> Any:
    for name in classes:
        widget.add_class(name)
    return widget


def stylesheet() -> widgets.HTML:
    sheets = ("style.css", "figures.css")
    css = "".join(files("workbench.ui").joinpath(name).read_text(encoding="utf-8") for name in sheets)
    return widgets.HTML(f"<style>{css}</style>", layout={"display": "none"})


def html(value: str = "") -> widgets.HTML:
    return styled(widgets.HTML(value), "wb-html")


def row(*children: widgets.Widget) -> widgets.Box:
    """Side by side, wrapping when the notebook is narrow."""
    return styled(widgets.Box(children), "wb-row")


def panel(name: str, *children: widgets.Widget) -> widgets.VBox:
    return styled(widgets.VBox(children), "wb-panel", f"wb-{name}")


def field(widget: Any, *classes: str) -> Any:
    """A control with its label above it."""
    return styled(widget, "wb-field", *classes)


def text_field(state: State, trait: str, label: str, placeholder: str = "", *classes: str) -> widgets.Text:
    """It reaches the state on Enter or on leaving the field, since half a name is not worth looking up."""
    text = widgets.Text(description=label, placeholder=placeholder, continuous_update=False)
    link((state, trait), (text, "value"))
    return field(text, *classes)


def checkbox(state: State, trait: str, label: str) -> widgets.Checkbox:
    box = widgets.Checkbox(description=label, indent=False)
    link((state, trait), (box, "value"))
    return box


def option_field(state: State, keyword: str, label: str, placeholder: str = "") -> widgets.Text:
    """For one of the state's options. Left empty, the keyword is not given."""
    text = widgets.Text(description=label, placeholder=placeholder, continuous_update=False)
    _bind_option(state, keyword, text, _in_a_line, lambda x: x.strip() or None)
    return field(text)


def _in_a_line(value: Any) -> str:
    return "" if value is None else f"A loaded {type(value).__name__}" if hasattr(value, "forward") else str(value)


def option_box(state: State, keyword: str, label: str, default: bool = False) -> widgets.Checkbox:
    box = widgets.Checkbox(description=label, indent=False)
    _bind_option(
        state, keyword, box, lambda x: default if x is None else bool(x), lambda x: None if x == default else x
    )
    return box


def _bind_option(
    state: State, keyword: str, control: Any, shown: Callable[[Any], Any], meant: Callable[[Any], Any]
) -> None:
    def edit(_: object) -> None:
        if control.value != shown(state.options.get(keyword)):
            state.set_options(**{keyword: meant(control.value)})

    state.watch(lambda: control.set_trait("value", shown(state.options.get(keyword))), "options")
    control.observe(edit, "value")


def menu(label: str, prompt: str, options: Iterable[tuple[str, str]], action: Callable[[str], None]) -> Any:
    """A list of things to do, which goes back to its `prompt` after each."""
    made = widgets.Dropdown(description=label, options=[(prompt, ""), *options])

    def choose(_: object) -> None:
        if chosen := made.value:
            made.value = ""
            action(chosen)

    made.observe(choose, "value")
    return field(made)


def tabs(label: str, options: Iterable[tuple[str, Any]]) -> widgets.ToggleButtons:
    return styled(widgets.ToggleButtons(description=label, options=list(options)), "wb-tabs")


def fold(title: str, build: Callable[[], Sequence[widgets.Widget]]) -> widgets.VBox:
    """Its contents are built when it is first opened: every control that exists delays the first paint."""
    toggle, body = styled(widgets.ToggleButton(description=title), "wb-fold"), styled(widgets.VBox(), "wb-stack")

    def flip(_: object) -> None:
        if toggle.value and not body.children:
            body.children = build()
        show(body, toggle.value)

    flip(None)
    toggle.observe(flip, "value")
    return styled(widgets.VBox([toggle, body]), "wb-stack")


def button(label: str, action: Callable[[], None], *, primary: bool = False) -> widgets.Button:
    """A click that was on its way when the button got disabled is ignored."""
    made = widgets.Button(description=label, button_style="primary" if primary else "")
    made.on_click(lambda _: None if made.disabled else action())
    return made


def show(widget: widgets.Widget, shown: object) -> None:
    widget.layout.display = None if shown else "none"


def close_all(widget: widgets.Widget) -> None:
    """A widget lives on in the kernel and in the browser until it is closed, and so do its parts."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(part, widgets.Widget):
            close_all(part)
    widget.close()
