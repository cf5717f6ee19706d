"""The selected run's answers and its original's, side by side or token by token."""

import re
from bisect import bisect
from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.api.answers import Answers, bytes_to_generate, loading_for
from workbench.errors import Notice
from workbench.ui import markup
from workbench.ui.controls import (
    attempt,
    button,
    checkbox,
    close_all,
    disable_while_busy,
    field,
    html,
    linked,
    panel,
    path_field,
    row,
    show,
    stack,
    styled,
    tabs,
    text_field,
)
from workbench.ui.running import Preview
from workbench.ui.runs import Details
from workbench.ui.wording import CHECKBOXES, FIELDS
from workbench.units import format_size

_KL_LEVELS = (0.02, 0.1, 0.3, 1.0)
"""The KL divergences at which a token's colour deepens."""
_ATTACHMENTS = {"image": ("Picture", "image/*"), "audio": ("Recording", "audio/*")}


def preview_panel(preview: Preview) -> widgets.VBox:
    runs = preview.runs
    shortage, answers, status, refusal = html(), html(), html(), html()
    generate = button("Generate", partial(attempt, preview.generate, refusal), primary=True)
    add = button("Add a prompt", lambda: preview.update(prompts=(*preview.prompts, "")))
    view = tabs("View", [("Side by side", "answers"), ("Token by token", "tokens")])

    def draw_shortage() -> None:
        details = runs.details
        loading = loading_for(details.loaded_bytes, details.free_bytes) if isinstance(details, Details) else "both"
        shortage.value = "" if loading == "both" else markup.notices([_shortage_notice(details, loading)])
        generate.description = "Score" if loading == "neither" else "Generate"
        if loading == "neither":
            view.value = "tokens"

    def draw_answers() -> None:
        status.value = markup.status(preview.status) if preview.is_about_selection else ""
        if not runs.run or not preview.answers:
            answers.value = markup.hint("Each model always picks its likeliest token.")
        elif view.value == "answers" or any(pair.figure for pair in preview.answers):
            finished = all(pair.tokens or pair.figure for pair in preview.answers)
            answers.value = "".join(side_by_side(pair, finished, runs.run.name) for pair in preview.answers)
        elif scored := "".join(map(token_by_token, preview.answers)):
            answers.value = scored + _token_key()
        else:
            answers.value = markup.hint("The tokens are scored after the answers.")

    view.observe(lambda _: draw_answers(), "value")
    runs.watch(draw_shortage, "details")
    runs.watch_store(draw_answers, "answers")
    runs.on_change(draw_answers, "run")
    preview.on_change(draw_answers, "status", "subject")
    disable_while_busy(preview.state, generate)
    length = linked(preview, "new_tokens", text_field(FIELDS["max_new_tokens"], "", "wb-narrow"))
    chat = linked(preview, "chat", checkbox(CHECKBOXES["chat"]))

    def show_text_settings() -> None:
        for widget in (length, chat, view):
            show(widget, getattr(runs.details, "writes_text", True))

    runs.watch(show_text_settings, "details")
    prompts, controls = _prompt_fields(preview, generate.click), row(length, chat, add, generate)
    attachments = [_attachment_field(preview, kind) for kind in _ATTACHMENTS]
    return panel("preview", shortage, *attachments, prompts, controls, refusal, status, view, answers)


def _shortage_notice(run: Details, loading: str) -> Notice:
    needed, free = format_size(bytes_to_generate(run.loaded_bytes)), format_size(run.free_bytes)
    if loading == "one":
        return Notice("note", f"A model takes {needed} and {free} is free, so the two answer one after the other.")
    return Notice(
        "warning",
        f"Neither model can answer here: one takes {needed}, and {free} is free. Write or paste a text as the prompt, "
        "and its own tokens are scored instead, which works at any size.",
    )


def _attachment_field(preview: Preview, kind: str) -> widgets.Box:
    """A path on the kernel's machine, or an upload. It shows only for a model that takes this kind."""
    label, accepted = _ATTACHMENTS[kind]
    path, upload = path_field(label, "A path, or upload a file"), widgets.FileUpload(accept=accepted)
    thumbnail = styled(widgets.Image(), "wb-thumbnail")
    line = row(path, upload, thumbnail)

    def attach(value: str | bytes) -> None:
        preview.attachments = preview.attachments | {kind: value}
        thumbnail.value = value if isinstance(value, bytes) and kind == "image" else b""
        show(thumbnail, thumbnail.value)

    def take_upload(change: Any) -> None:
        """ipywidgets 7 gives a dict by name, and 8 a tuple."""
        files = change.new.items() if isinstance(change.new, dict) else ((x["name"], x) for x in change.new)
        for name, file in files:
            path.value = name
            attach(bytes(file["content"]))

    path.observe(lambda change: attach(change.new.strip().strip("\"'")), "value")
    upload.observe(take_upload, "value")
    show(thumbnail, False)
    preview.runs.watch(lambda: show(line, kind in getattr(preview.runs.details, "media", ())), "details")
    return line


def _prompt_fields(preview: Preview, submit: Callable[[], None]) -> widgets.VBox:
    box = stack()

    def replace_prompt(index: int, *texts: str) -> None:
        preview.prompts = (*preview.prompts[:index], *texts, *preview.prompts[index + 1 :])

    def new_line(index: int) -> widgets.Box:
        """Every keystroke changes the prompt, since the browser reports Enter before the text."""
        text = widgets.Text(preview.prompts[index], description=f"Prompt {index + 1}" if index else "Prompt")
        text.observe(lambda change: replace_prompt(index, change.new), "value")
        text.on_msg(lambda _, content, __: submit() if content.get("event") == "submit" else None)
        return row(field(text, "wb-wide"), button("Remove", lambda: replace_prompt(index)))

    def draw() -> None:
        lines, count = box.children, len(preview.prompts)
        box.children = (*lines[:count], *map(new_line, range(len(lines), count)))
        for removed in lines[count:]:
            close_all(removed)
        for line, prompt in zip(box.children, preview.prompts, strict=True):
            text, remove = line.children
            text.value = prompt
            show(remove, count > 1)

    preview.watch(draw, "prompts")
    return box


def side_by_side(answers: Answers, finished: bool, name: str) -> str:
    """Return the answers of the original and of the run of that name, with the first word that differs marked."""
    if finished and answers.original is None:
        return ""
    original, compressed = answers.original or "", answers.compressed or ""
    difference = answers.first_difference
    is_only_ahead = original.startswith(compressed) or compressed.startswith(original)
    if answers.figure or (not finished and is_only_ahead):
        difference = None
    cards = "".join(
        f'<div class="wb-answer" data-model="{side}"><b>{escape(title)}</b>'
        f"<div>{markup.prompt(answers.prompt, answers.chat)}"
        f'<span class="wb-continuation">{_marked(text, difference)}</span></div></div>'
        for side, title, text in (("original", "Original", original), ("compressed", name, compressed))
    )
    verdict = "The answers are the same" if difference is None else "The first difference is marked"
    verdict = answers.figure or verdict
    return f'<div class="wb-answers">{cards}</div>' + (markup.hint(verdict) if finished else "")


def _marked(text: str, start: int | None) -> str:
    if start is None:
        return escape(text)
    word = re.match(r"\s*(\w{1,20}|\S)?", text[start:])
    end = start + (word.end() if word else 0)
    return f"{escape(text[:start])}<mark>{escape(text[start:end])}</mark>{escape(text[end:])}"


def token_by_token(answers: Answers) -> str:
    """Return the scored tokens of one prompt, each coloured by its KL divergence."""
    if not answers.tokens:
        return ""
    opening = escape(answers.unscored) if answers.original is None else markup.prompt(answers.prompt, answers.chat)
    tokens = "".join(map(_token_html, answers.tokens))
    return f'<div class="wb-answer wb-tokens"><div>{opening}{tokens}</div></div>{markup.hint(answers.agreement)}'


def _token_html(score: Any) -> str:
    choices = score.alternatives if score.token in score.alternatives else (*score.alternatives, score.token)
    rows = ""
    for choice in choices:
        visible = escape(choice.text).replace("\n", "↵").replace(" ", "·")
        rows += f'<span class="{"wb-own" * (choice == score.token)}">{visible}</span>'
        rows += f"<span>{choice.compressed:.1%}</span><span>{choice.original:.1%}</span>"
    tooltip = f'<span role="tooltip"><b>KL {score.kl:.2g}</b><b>Compressed</b><b>Original</b>{rows}</span>'
    classes = f"wb-token wb-kl-{bisect(_KL_LEVELS, score.kl)}{' wb-other-top' * (not score.same_top)}"
    text = escape(score.token.text).replace("\n", "↵\n")
    return f'<span class="{classes}" tabindex="0"><span class="wb-piece">{text}</span>{tooltip}</span>'


def _token_key() -> str:
    labels = [f"under {_KL_LEVELS[0]:g}", *(f"{kl:g}+" for kl in _KL_LEVELS)]
    levels = "".join(f'<span class="wb-kl-{level}">{label}</span>' for level, label in enumerate(labels))
    return (
        f'<div class="wb-keys wb-token-key">{markup.quiet("KL divergence at the token")}{levels}'
        f'<span class="wb-other-top">another first choice</span>{markup.quiet("Hover for the alternatives.")}</div>'
    )
