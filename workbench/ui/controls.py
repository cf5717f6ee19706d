"""The few kinds of control that panels are made of. Their looks are in style.css."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from html import escape
from importlib.resources import files
from typing import Any

import ipywidgets as widgets
from traitlets import HasTraits, link

from workbench.errors import WorkbenchError
from workbench.ui import markup
from workbench.ui.jobs import Job
from workbench.ui.state import Observable, State, typed_list
from workbench.ui.wording import CHECKBOXES, FIELDS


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


def descendants(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    """Yield a widget's parts, and then the widget."""
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if isinstance(part, widgets.Widget):
            yield from descendants(part)
    yield widget


def close_all(widget: widgets.Widget) -> None:
    """A widget lives on in the kernel and in the browser until it is closed, and so do its parts."""
    for part in list(descendants(widget)):
        part.close()


def html(value: str = "") -> widgets.HTML:
    return styled(widgets.HTML(value), "wb-html")


def row(*children: widgets.Widget) -> widgets.Box:
    """Side by side, wrapping when the notebook is narrow."""
    return styled(widgets.Box(children), "wb-row")


def stack(*children: widgets.Widget) -> widgets.VBox:
    return styled(widgets.VBox(children), "wb-stack")


def panel(name: str, *children: widgets.Widget) -> widgets.VBox:
    return styled(widgets.VBox(children), "wb-panel", f"wb-{name}")


def pages(owner: Observable, trait: str, builders: Mapping[str, Callable[[], widgets.Widget]]) -> widgets.Box:
    """Show the page that the trait names. Each is built when first shown, since controls delay the first paint."""
    box = styled(widgets.Box(), "wb-pages")
    built: dict[str, widgets.Widget] = {}

    def draw() -> None:
        if (current := getattr(owner, trait)) not in built:
            built[current] = builders[current]()
        for name, page in built.items():
            show(page, name == current)
        box.children = list(built.values())

    owner.watch(draw, trait)
    return box


def columns(left: widgets.Widget, right: widgets.Widget, *classes: str) -> widgets.Box:
    """Two panels side by side, each of which scrolls by itself."""
    return styled(widgets.Box([left, right]), "wb-columns", *classes)


class Question(widgets.Box):
    """Asks before something is done that loses work. It is hidden until then."""

    def __init__(self) -> None:
        self._text, self._action = html(), lambda: None
        self._yes = styled(button("", self._agree), "wb-danger")
        super().__init__([self._text, self._yes, button("Cancel", self.dismiss)])
        styled(self, "wb-row", "wb-question")
        self.dismiss()

    def ask(self, text: str, verb: str, action: Callable[[], None]) -> None:
        self._text.value = f'<div role="alertdialog">{escape(text)}</div>'
        self._yes.description, self._yes.disabled, self._action = verb, False, action
        show(self, True)

    def dismiss(self) -> None:
        self._yes.disabled = True
        show(self, False)

    def _agree(self) -> None:
        self.dismiss()
        self._action()


def attempt(action: Callable[[], object], outcome: widgets.HTML) -> None:
    """Do what a control is for. If that is refused, `outcome` says why."""
    outcome.value = ""
    try:
        action()
    except WorkbenchError as error:
        outcome.value = markup.error(error)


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


def path_field(label: str, placeholder: str) -> widgets.Text:
    """A field that is read only when a button is pressed."""
    return field(widgets.Text(description=label, placeholder=placeholder), "wb-wide")


def checkbox(label: str) -> widgets.Checkbox:
    return widgets.Checkbox(description=label, indent=False)


def dropdown(label: str, options: Iterable[Any], *classes: str) -> widgets.Dropdown:
    return field(widgets.Dropdown(description=label, options=list(options)), *classes)


def tabs(label: str, options: Iterable[tuple[str, Any]]) -> widgets.ToggleButtons:
    return styled(widgets.ToggleButtons(description=label, options=list(options)), "wb-tabs", "wb-unlabelled")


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


def on_edit(
    control: widgets.Widget, action: Callable[[Any], object], trait: str = "value"
) -> Callable[[], AbstractContextManager[None]]:
    """Give `action` each value that the user picks. Changes made within the returned context are not the user's."""
    is_drawing = False

    @contextmanager
    def drawing() -> Iterator[None]:
        nonlocal is_drawing
        is_drawing = True
        try:
            yield
        finally:
            is_drawing = False

    control.observe(lambda change: None if is_drawing else action(change.new), trait)
    return drawing


def option_field(state: State, keyword: str, placeholder: str = "") -> widgets.Text:
    """A field for one of the state's options. Left empty, the keyword is not given."""

    def to_text(value: Any) -> str:
        if hasattr(value, "forward"):
            return f"A loaded {type(value).__name__}"
        return "" if value is None else str(value)

    return _link_option(
        state, keyword, text_field(FIELDS[keyword], placeholder), to_text, lambda text: text.strip() or None
    )


def option_names(state: State, keyword: str, placeholder: str) -> widgets.Text:
    """A field for an option that is a list of names."""

    def to_text(value: Any) -> str:
        values = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return ", ".join(str(x) if isinstance(x, str | os.PathLike) else f"a {type(x).__name__}" for x in values)

    control = text_field(FIELDS[keyword], placeholder, "wb-wide")
    return _link_option(state, keyword, control, to_text, lambda text: typed_list(text) or None)


def option_box(state: State, keyword: str, default: bool = False) -> widgets.Checkbox:
    """A checkbox for one of the state's options. At its default, the keyword is not given."""
    return _link_option(
        state,
        keyword,
        checkbox(CHECKBOXES[keyword]),
        to_control=lambda value: default if value is None else bool(value),
        to_option=lambda ticked: None if ticked == default else ticked,
    )


def option_list(state: State, keyword: str, choices: Mapping[str, str], unset: str) -> widgets.Dropdown:
    """A list for one of the state's options, with the title of each value."""
    control = dropdown(FIELDS[keyword], [(unset, ""), *((title, value) for value, title in choices.items())])
    return _link_option(
        state, keyword, control, lambda value: value if value in list(choices) else "", lambda x: x or None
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


def disable_while_busy(state: State, *starters: widgets.Button) -> None:
    def draw() -> None:
        for starter in starters:
            starter.disabled = bool(state.job)

    state.watch(draw, "job")


def job_status(job: Job) -> widgets.HTML:
    """How a job stands. Its Stop button is in the bar."""
    status = html()
    job.watch(lambda: status.set_trait("value", markup.status(job.status)), "status")
    return status
