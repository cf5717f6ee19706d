"""Clicks on plain HTML. Where this script cannot load, the HTML still shows and layers are selected by name."""

from importlib.resources import files

import anywidget
import ipywidgets as widgets

from workbench.ui.state import State


class Clicks(anywidget.AnyWidget):
    _esm = files("workbench.ui").joinpath("clicks.js").read_text(encoding="utf-8")


def clicks(state: State) -> widgets.Box:
    listener = Clicks()
    listener.on_msg(lambda _, content, __: follow(state, content))
    box = widgets.Box(layout={"display": "none"})
    box.children = (listener,)  # ipywidgets 7 draws nothing around a box that starts with a child that cannot load.
    return box


def follow(state: State, clicked: dict[str, str]) -> None:
    match clicked:
        case {"select": layers}:
            state.selected = layers
        case {"sort": column}:
            state.sorted_by = column, state.sorted_by != (column, True)
        case {"pick": name}:
            others = tuple(other for other in state.picked if other != name)
            state.picked = others if name in state.picked else (*others[-1:], name)
