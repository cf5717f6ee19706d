"""The screen: a bar that is always in view, and under it one of several tabs."""

from collections.abc import Mapping

import ipywidgets as widgets

from workbench.ui.controls import linked, styled, tabs
from workbench.ui.state import State


def columns(left: widgets.Widget, right: widgets.Widget) -> widgets.Box:
    """Two panels side by side, each of which scrolls by itself."""
    return styled(widgets.Box([left, right]), "wb-columns")


def screen(state: State, run_bar: widgets.Widget, pages: Mapping[str, widgets.Widget]) -> list[widgets.Widget]:
    """`pages` are by the titles of their tabs, and `state.tab` is the one on show."""
    titles = linked(state, "tab", tabs("Tab", [(title, title) for title in pages]))
    boxes = {title: styled(widgets.Box([page]), "wb-page") for title, page in pages.items()}

    def draw() -> None:
        for title, box in boxes.items():
            (box.add_class if title == state.tab else box.remove_class)("wb-open")

    state.watch(draw, "tab")
    return [styled(widgets.Box([run_bar]), "wb-bar"), styled(titles, "wb-titles"), *boxes.values()]
