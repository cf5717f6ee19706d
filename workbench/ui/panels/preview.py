"""The original's and the compressed model's answers to the user's prompts."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.engine.answers import bytes_to_generate, loading_for
from workbench.errors import Notice
from workbench.ui import markup
from workbench.ui.actions import Actions
from workbench.ui.controls import button, checkbox, close_all, field, html, panel, row, show, styled, tabs, text_field
from workbench.ui.figures.answers import side_by_side, token_key, token_view
from workbench.ui.state import State
from workbench.units import format_size


def preview_panel(state: State, actions: Actions) -> widgets.VBox:
    generate, stop = button("Generate", actions.answer), button("Stop", actions.jobs.stop)
    add = button("Add a prompt", lambda: state.update(prompts=(*state.prompts, "")))
    view = tabs("View", [("Side by side", "answers"), ("Token by token", "tokens")])
    room, status, answers = html(), html(), html()

    def draw_controls() -> None:
        generate.disabled = bool(state.activity)
        show(stop, state.activity == "answer")
        status.value = markup.status(state.answer_status)

    def draw_room() -> None:
        loading = loading_for(state.loaded_bytes, state.free_bytes) if state.free_bytes is not None else "both"
        room.value = "" if loading == "both" else markup.notices([_shortage(loading, state)])
        generate.description = "Score" if loading == "neither" else "Generate"
        if loading == "neither":
            view.value = "tokens"

    def draw_answers() -> None:
        if view.value == "answers":
            finished = state.answer_status.level == "done"
            answers.value = "".join(side_by_side(found, finished) for found in state.answers)
        else:
            scored = "".join(map(token_view, state.answers))
            answers.value = scored + token_key() if scored else markup.hint("The tokens are scored after the answers.")

    view.observe(lambda _: draw_answers(), "value")
    state.watch(draw_controls, "activity", "answer_status")
    state.watch(draw_room, "loaded_bytes", "free_bytes")
    state.watch(draw_answers, "answers", "answer_status")
    length = text_field(state, "new_tokens", "New tokens", "", "wb-narrow")
    return panel(
        "preview",
        html(markup.heading("Compare", "Each model always picks its likeliest token")),
        room,
        _prompts(state, generate.click),
        row(length, checkbox(state, "chat", "As chat messages"), add, generate, stop, styled(view, "wb-last")),
        answers,
        status,
    )


def _shortage(loading: str, state: State) -> Notice:
    needed, free = format_size(bytes_to_generate(state.loaded_bytes)), format_size(state.free_bytes)
    if loading == "one":
        return Notice("note", f"A model takes {needed} and {free} is free, so the two answer one after the other.")
    return Notice(
        "warning",
        f"Neither model can answer here: one takes {needed}, and {free} is free. Write or paste a text as the prompt, "
        "and its own tokens are scored instead, which works at any size.",
    )


def _prompts(state: State, submit: Callable[[], None]) -> widgets.VBox:
    box = styled(widgets.VBox(), "wb-stack")

    def put(index: int, *texts: str) -> None:
        state.prompts = (*state.prompts[:index], *texts, *state.prompts[index + 1 :])

    def line(index: int) -> widgets.Box:
        """Every keystroke reaches the state, since the browser reports Enter before the text."""
        text = widgets.Text(state.prompts[index], description=f"Prompt {index + 1}" if index else "Prompt")
        text.observe(lambda change: put(index, change.new), "value")
        text.on_msg(lambda _, content, __: submit() if content.get("event") == "submit" else None)
        return row(field(text, "wb-wide"), button("Remove", lambda: put(index)))

    def draw() -> None:
        lines, count = box.children, len(state.prompts)
        box.children = (*lines[:count], *map(line, range(len(lines), count)))
        for gone in lines[count:]:
            close_all(gone)
        for (text, remove), prompt in zip((made.children for made in box.children), state.prompts, strict=True):
            text.value = prompt
            show(remove, count > 1)

    state.watch(draw, "prompts")
    return box
