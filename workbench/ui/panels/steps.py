"""The recipe's steps as cards. Their forms come from the modifiers' schemas, so a new modifier needs nothing here."""

from collections.abc import Iterator
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import RecipeError
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, Step
from workbench.recipe.form import FormField, fields_of, purpose_of
from workbench.ui import markup
from workbench.ui.controls import button, close_all, html, menu, row, show, styled
from workbench.ui.editor import RecipeEditor
from workbench.ui.panels.setting import UNSET, Setting
from workbench.ui.state import State

Messages = dict[str | None, str]
"""HTML for a step, by the setting that it is about."""

_UNKNOWN = "Not a current setting of this step. Empty the field to remove it."


def steps_view(state: State, editor: RecipeEditor) -> widgets.VBox:
    cards, notice = styled(widgets.VBox(), "wb-stack"), html()
    add = styled(menu("Add a step", "Add a step…", _offers(), editor.add), "wb-unlabelled", "wb-add")

    def draw() -> None:
        try:
            draft = editor.draft
        except RecipeError:
            notice.value = markup.hint("The steps show here again once the YAML is laid out as steps.")
            readable = False
        else:
            notice.value = "" if draft.steps else markup.hint("There are no steps. Add one, or pick a preset.")
            _fit(cards, draft, editor)
            for card in cards.children:
                card.draw(draft)
            readable = True
        show(cards, readable)
        show(add, readable)

    def draw_messages() -> None:
        if state.plan_status.level == "working" or cards.layout.display == "none":
            return
        found: list[Messages] = [{} for _ in cards.children]
        for index, setting, message in _messages(state, editor.draft):
            found[index][setting] = found[index].get(setting, "") + message
        for card, messages in zip(cards.children, found, strict=True):
            card.tell(messages)

    state.watch(draw, "recipe_text")
    state.watch(draw_messages, "plan_status")
    return styled(widgets.VBox([cards, notice, add]), "wb-stack", "wb-steps")


def _fit(cards: widgets.VBox, draft: Draft, editor: RecipeEditor) -> None:
    """A card stays for as long as its place holds the same kind of step, so editing a field keeps the focus."""
    kept = {(card.index, card.kind): card for card in cards.children}
    wanted = [(index, step.kind) for index, step in enumerate(draft.steps)]
    cards.children = [kept.pop(key, None) or _Card(editor, *key) for key in wanted]
    for card in kept.values():
        close_all(card)


def _messages(state: State, draft: Draft) -> Iterator[tuple[int, str | None, str]]:
    error = state.error_of("recipe")
    if isinstance(error, RecipeError) and (place := draft.place_of(error.line)):
        yield *place, markup.error(RecipeError(str(error).removeprefix(f"line {error.line}: ")))
    for notice in state.plan.notices if state.plan else ():
        if notice.step is not None and (place := draft.place_of(state.plan.recipe.line_of(notice.step))):
            yield place[0], notice.field, markup.notices([notice])


def _offers() -> list[tuple[str, str]]:
    return [(f"{_title(kind)} ({modifier.family})", kind) for kind, modifier in MODIFIERS.items()]


def _title(kind: str) -> str:
    return kind.removesuffix("Modifier") or kind


class _Card(widgets.VBox):
    def __init__(self, editor: RecipeEditor, index: int, kind: str) -> None:
        self.index, self.kind, self._editor = index, kind, editor
        self._schema = {field.name: field for field in fields_of(MODIFIERS[kind])} if kind in MODIFIERS else {}
        self._settings: dict[str, Setting] = {}
        self._on = widgets.Checkbox(
            description=f"{index + 1}. {_title(kind)}", indent=False, value=editor[index].enabled
        )
        self._on.tooltip = "Untick to switch this step off without losing it"
        self._on.observe(lambda change: editor.switch(index, change.new), "value")
        self._up = button("Up", lambda: editor.move(index, index - 1))
        self._down = button("Down", lambda: editor.move(index, index + 1))
        self._all = styled(widgets.ToggleButton(description="All settings"), "wb-fold")
        self._all.observe(lambda _: self.draw(editor.draft), "value")
        self._purpose, self._messages, self._form = html(), html(), styled(widgets.Box(), "wb-form")
        head = styled(
            row(self._on, self._all, self._up, self._down, button("Remove", partial(editor.remove, index))), "wb-head"
        )
        super().__init__([head, self._purpose, self._messages, self._form])
        styled(self, "wb-step")

    def draw(self, draft: Draft) -> None:
        step = draft.steps[self.index]
        self._on.value = step.enabled
        self._up.disabled, self._down.disabled = self.index == 0, self.index == len(draft.steps) - 1
        self._purpose.value = self._purpose_html(step, several_stages=len({x.stage for x in draft.steps}) > 1)
        names = [name for name, field in self._schema.items() if field.prominent or self._all.value]
        shown = [name for name in {**self._schema, **step.settings} if name in names or name in step.settings]
        self._form.children = [self._setting(name) for name in shown]
        for setting in self._form.children:
            setting.draw(step.settings)
        show(self._form, step.enabled)
        show(self._all, step.enabled and self._schema)

    def close(self) -> None:
        """Settings that are folded away are not among its children."""
        for setting in getattr(self, "_settings", {}).values():
            close_all(setting)
        super().close()

    def tell(self, messages: Messages) -> None:
        """What is about a setting that is not on show goes to the top of the card."""
        beside = {setting.schema.name: setting for setting in self._form.children}
        for name, setting in self._settings.items():
            setting.messages.value = messages.get(name, "")
        self._messages.value = "".join(message for name, message in messages.items() if name not in beside)

    def _purpose_html(self, step: Step, several_stages: bool) -> str:
        purpose = purpose_of(MODIFIERS[self.kind]) if self.kind in MODIFIERS else ""
        stage = f"<b>{escape(step.stage)}</b>: " * several_stages
        return f'<div class="wb-quiet">{stage}{escape(purpose if step.enabled else "Switched off.")}</div>'

    def _setting(self, name: str) -> Setting:
        def edit(value: Any) -> None:
            if value is UNSET:
                self._editor.unset(self.index, name)
            else:
                self._editor.set(self.index, **{name: value})

        if name not in self._settings:
            self._settings[name] = Setting(self._schema.get(name) or FormField(name, help=_UNKNOWN), edit)
        return self._settings[name]
