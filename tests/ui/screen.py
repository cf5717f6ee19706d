"""A widget as its user sees it, without a browser: controls by their labels, and what is on show as HTML or text."""

import html
import re

import ipywidgets as widgets


def visible(widget):
    if getattr(widget.layout, "display", None) != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from visible(child)


def section(widget, name):
    """A panel; None while it is hidden."""
    return next((found for found in visible(widget) if f"wb-{name}" in found._dom_classes), None)


def control(widget, label):
    return next(found for found in visible(widget) if getattr(found, "description", None) == label)


def view(widget, name):
    """Switch the recipe or the preview panel to one of its views."""
    next(x for x in visible(widget) if isinstance(x, widgets.ToggleButtons) and name in dict(x.options)).label = name
    return widget


def cards(widget):
    return [found for found in visible(widget) if "wb-step" in found._dom_classes]


def markup(widget):
    return "".join(found.value for found in visible(widget) if isinstance(found, widgets.HTML))


def text(widget):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup(widget))).split())
