"""A widget as its user sees it, without a browser: controls by their labels, and what is on show as HTML or text."""

import html
import re
from contextlib import suppress

import ipywidgets as widgets

import workbench as wb
from workbench.ui.plots import Plots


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


def view(widget, *names):
    """Open tabs and views by their titles, one after another."""
    for name in names:
        tabs = (x for x in visible(widget) if isinstance(x, widgets.ToggleButtons))
        next(x for x in tabs if name in dict(x.options)).label = name
    return widget


def click(bench, **data):
    """Send what the browser does when plain HTML with those `data-` attributes is clicked."""
    (listener,) = bench.children[-1].children
    listener._handle_custom_msg(data, [])


def settle(bench):
    """Wait until the plan is on show, or the reason why there is none."""
    with suppress(wb.WorkbenchError):
        _ = bench.plan


def plotted(widget):
    """The rows that a page which opened now would draw, by their kind."""
    state = next(part for part in visible(widget) if isinstance(part, Plots)).get_state()
    parts = [state[f"part{number}"] for number in range(state["sent"][1])]
    return {kind: [row for part in parts for row in part[kind]] for kind in ("memory", "layers", "points", "phases")}


def cards(widget):
    """The steps, with their forms opened."""
    found = [part for part in visible(widget) if "wb-step" in part._dom_classes]
    for card in found:
        card.opener.value = True
    return found


def markup(widget):
    return "".join(part.value for part in visible(widget) if isinstance(part, widgets.HTML))


def text(widget):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup(widget))).split())
