"""A widget as its user sees it, without a browser: controls by their labels, and what is on show as HTML or text."""

import html
import re
from contextlib import suppress

import ipywidgets as widgets

import workbench as wb


def visible(widget):
    if getattr(widget.layout, "display", None) != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from visible(child)


def section(widget, name):
    """A panel; None while it is hidden."""
    return next((part for part in visible(widget) if f"wb-{name}" in part._dom_classes), None)


def control(widget, label):
    return next(part for part in visible(widget) if getattr(part, "description", None) == label)


def view(widget, name):
    """Switch the recipe or the preview panel to one of its views."""
    next(x for x in visible(widget) if isinstance(x, widgets.ToggleButtons) and name in dict(x.options)).label = name
    return widget


def click(bench, **data):
    """Send what the browser does when plain HTML with those `data-` attributes is clicked."""
    (listener,) = bench.children[-1].children
    listener._handle_custom_msg(data, [])


def settle(bench):
    """Wait until the plan is on show, or the reason why there is none."""
    with suppress(wb.WorkbenchError):
        _ = bench.plan


def cards(widget):
    return [part for part in visible(widget) if "wb-step" in part._dom_classes]


def markup(widget):
    return "".join(part.value for part in visible(widget) if isinstance(part, widgets.HTML))


def text(widget):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup(widget))).split())
