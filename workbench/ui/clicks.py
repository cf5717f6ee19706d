"""Clicks on plain HTML. Where this script cannot load, the HTML still shows and layers are selected by name."""

from importlib.resources import files

import anywidget
import ipywidgets as widgets

from workbench.ui.state import State


class Clicks(anywidget.AnyWidget):
    _esm = files("workbench.ui").joinpath("clicks.js").read_text(encoding="utf-8")


def clicks(state: State) -> widgets.Box:
    listener = Clicks()
    listener.on_msg(lambda _, content, __: state.update(selected=str(content["select"])))
    return widgets.Box([listener], layout={"display": "none"})
