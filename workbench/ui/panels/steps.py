"""The recipe as a card for each step. The steps on offer and their forms come from `MODIFIERS`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import RecipeError
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, FormField, fields_of, purpose_of
from workbench.recipe.yaml_text import dump_line
from workbench.ui import markup
from workbench.ui.controls import button, checkbox, close_all, dropdown, field, html, menu, row, show, stack, styled
from workbench.ui.editor import RecipeEditor, preset_of
from workbench.ui.offers import schemes_for
from workbench.ui.overrides import is_exception
from workbench.ui.state import State

_UNSET: Any = object()
_OTHER: Any = object()
"""The entry of a list of choices that opens a field to type in."""
_UNKNOWN_HELP = "Not a current setting of this step. Empty the field to remove it."

Messages = dict[str | None, str]
"""HTML for a step, by the setting that it is about."""


def steps_view(state: State, editor: RecipeEditor) -> widgets.VBox:
    cards, advice = stack(), html()
    offers = [(f"{_title(kind)} ({modifier.family})", kind) for kind, modifier in MODIFIERS.items()]
    add = styled(menu("Add a step", "Add a step…", offers, editor.add), "wb-unlabelled")

    def draw() -> None:
        try:
            draft = editor.draft
        except RecipeError:
            is_readable = False
            advice.value = markup.hint("The steps show here again once the YAML is laid out as steps.")
        else:
            is_readable = True
            advice.value = "" if draft.steps else markup.hint("There are no steps. Add one, or pick a preset.")
            _draw_cards(cards, draft, editor)
        show(cards, is_readable)
        show(add, is_readable)

    def draw_messages() -> None:
        if state.plan_status.level == "working" or cards.layout.display == "none":
            return
        by_card: list[Messages] = [{} for _ in cards.children]
        for index, setting, message in _messages(state, editor.draft):
            by_card[index][setting] = by_card[index].get(setting, "") + message
        for card, messages in zip(cards.children, by_card, strict=True):
            card.draw_messages(messages)

    state.watch(draw, "recipe_text", "options")
    state.watch(draw_messages, "plan_status")
    return styled(stack(add, cards, advice), "wb-steps")


def _draw_cards(cards: widgets.VBox, draft: Draft, editor: RecipeEditor) -> None:
    """A card stays for as long as its place holds the same kind of step, so that editing a field keeps the focus.

    Several steps fit on the screen because their forms are folded, but for that of a step that has just been added.
    """
    open_kinds = _open_kinds(cards.children, draft, is_preset=preset_of(repr(editor)) is not None)
    earlier = cards.children
    unused = {(card.index, card.kind, card.schemes): card for card in cards.children}
    wanted = [(index, step.kind, schemes_for(editor.runtime)) for index, step in enumerate(draft.steps)]
    cards.children = [unused.pop(key, None) or _Card(editor, *key) for key in wanted]
    for card in unused.values():
        close_all(card)
    for card, step in zip(cards.children, draft.steps, strict=True):
        if card not in earlier or len(earlier) != len(draft.steps):
            card.opener.value = len(draft.steps) == 1 or (card.kind in open_kinds and not is_exception(step))
        card.draw(draft)


def _open_kinds(cards: Sequence["_Card"], draft: Draft, is_preset: bool) -> set[str]:
    """Return the kinds of step whose forms are open, once the cards have followed a change to the recipe."""
    gained = Counter(step.kind for step in draft.steps) - Counter(card.kind for card in cards)
    if not gained:
        return {card.kind for card in cards if card.opener.value}
    is_one_added = gained.total() == 1 and len(draft.steps) == len(cards) + 1 and not is_preset
    is_from_map = any(is_exception(step) for step in draft.steps if step.kind in gained)
    return set(gained) if is_one_added and not is_from_map else set()


def _messages(state: State, draft: Draft) -> Iterator[tuple[int, str | None, str]]:
    """Yield the step, the setting and the HTML of the recipe's error and of each notice about a step."""
    error = state.error_of("recipe")
    if isinstance(error, RecipeError) and (place := draft.place_of(error.line)):
        yield *place, markup.error(RecipeError(str(error).removeprefix(f"line {error.line}: ")))
    for notice in state.plan.notices if state.plan else ():
        if notice.step is not None and (place := draft.place_of(state.plan.recipe.line_of(notice.step))):
            yield place[0], notice.field, markup.notices([notice])


def _title(kind: str) -> str:
    return kind.removesuffix("Modifier") or kind


class _Card(widgets.VBox):
    """One step: its switch, its buttons and its form."""

    def __init__(self, editor: RecipeEditor, index: int, kind: str, schemes: tuple[str, ...]) -> None:
        self.index = index
        self.kind = kind
        self.schemes = schemes
        self._editor = editor
        self._schema = {schema.name: schema for schema in fields_of(MODIFIERS[kind])} if kind in MODIFIERS else {}
        if "scheme" in self._schema:
            self._schema["scheme"] = replace(self._schema["scheme"], choices=schemes)
        self._settings: dict[str, _Setting] = {}

        purpose = purpose_of(MODIFIERS[kind]) if kind in MODIFIERS else ""
        self._switch = checkbox(f"{index + 1}. {_title(kind)}")
        self._switch.value = editor[index].enabled
        self._switch.tooltip = f"{purpose} Untick it to switch it off."
        self._switch.observe(lambda change: editor.switch(index, change.new), "value")
        self._show_all = styled(widgets.ToggleButton(description="All settings"), "wb-fold")
        self._show_all.observe(lambda _: self.draw(editor.draft), "value")
        self.opener = styled(widgets.ToggleButton(description="Settings"), "wb-fold")
        self.opener.observe(lambda _: self.draw(editor.draft), "value")
        self._shown_messages: Messages = {}
        self._up = button("Up", partial(editor.move, index, index - 1))
        self._down = button("Down", partial(editor.move, index, index + 1))
        remove = button("Remove", partial(editor.remove, index))
        for control in (self._up, self._down, remove):
            styled(control, "wb-sign", f"wb-{control.description.lower()}").tooltip = control.description
        head = styled(row(self._switch, self.opener, self._up, self._down, remove), "wb-head")

        self._standing, self._messages = html(), html()
        self._form = styled(widgets.Box(), "wb-form")
        super().__init__(
            [
                head,
                styled(html(markup.hint(purpose)), "wb-purpose"),
                self._standing,
                self._messages,
                self._form,
                self._show_all,
            ]
        )
        styled(self, "wb-step")

    def draw(self, draft: Draft) -> None:
        step = draft.steps[self.index]
        self._switch.value = step.enabled
        self._up.disabled = self.index == 0
        self._down.disabled = self.index == len(draft.steps) - 1

        has_stages = len({other.stage for other in draft.steps}) > 1
        facts = [f"In {step.stage}."] * has_stages + ["From the layer map."] * is_exception(step)
        facts += ["Switched off."] * (not step.enabled)
        if not (is_open := step.enabled and self.opener.value) and step.settings:
            facts.append(dump_line(dict(step.settings))[1:-1])
        self._standing.value = markup.hint(" ".join(facts)) if facts else ""
        (self.add_class if is_open and self._show_all.value else self.remove_class)("wb-in-full")
        (self.remove_class if is_open else self.add_class)("wb-folded")

        offered = [name for name, schema in self._schema.items() if schema.prominent or self._show_all.value]
        shown = [name for name in {**self._schema, **step.settings} if name in offered or name in step.settings]
        self._form.children = [self._setting(name) for name in shown if is_open]
        for setting in self._form.children:
            setting.draw(step.settings)
        show(self._form, is_open)
        show(self.opener, step.enabled)
        show(self._show_all, is_open and self._schema)
        self.draw_messages(self._shown_messages)

    def draw_messages(self, messages: Messages) -> None:
        """A message about a setting that is not on show goes to the top of the card."""
        self._shown_messages, shown = messages, {setting.schema.name for setting in self._form.children}
        for name, setting in self._settings.items():
            setting.messages.value = messages.get(name, "")
        self._messages.value = "".join(message for name, message in messages.items() if name not in shown)

    def close(self) -> None:
        """Settings that are folded away are not among its children."""
        for setting in getattr(self, "_settings", {}).values():
            close_all(setting)
        super().close()

    def _setting(self, name: str) -> "_Setting":
        if name not in self._settings:
            schema = self._schema.get(name) or FormField(name, help=_UNKNOWN_HELP)
            self._settings[name] = _Setting(schema, partial(self._edit, name))
        return self._settings[name]

    def _edit(self, name: str, value: Any) -> None:
        if value is _UNSET:
            self._editor.unset(self.index, name)
        else:
            self._editor.set(self.index, **{name: value})


class _Setting(widgets.VBox):
    """One field of a form. `edit` gets the new value, or _UNSET when the user goes back to the default."""

    def __init__(self, schema: FormField, edit: Callable[[Any], None]) -> None:
        self.schema = schema
        self.messages = html()
        self._edit = edit
        self._is_drawing = False
        self._list = self._text = None
        self._help = styled(html(_help_html(schema.help)), "wb-help")
        unset = f"Default: {default}" if schema.default is not None and (default := self._label(schema.default)) else ""
        if schema.kind == "choice" or (schema.choices and all(isinstance(choice, str) for choice in schema.choices)):
            self._values = [_UNSET, *schema.choices, _OTHER]
            self._list = dropdown(schema.name, [unset or "Not set", *map(self._label, schema.choices), "Other…"])
            self._list.observe(self._picked, "index")
        else:
            self._text = self._text_control(schema.name, unset or "Not set")
        super().__init__([self._list or self._text, self._help, self.messages])
        self.children[0].tooltip = schema.help
        styled(self, "wb-setting", f"wb-setting-{schema.kind}")

    def draw(self, settings: Mapping[str, Any]) -> None:
        value = settings.get(self.schema.name, _UNSET)
        if value is None and self.schema.default is None:
            value = _UNSET
        self._is_drawing = True
        try:
            if self._list:
                # By type too, since True equals 1.
                matches = [type(known) is type(value) and known == value for known in self._values]
                self._list.index = matches.index(True) if any(matches) else len(self._values) - 1
                self._offer_typing()
            if self._text:
                self._text.value = "" if value is _UNSET else self.schema.to_text(value)
                if self.schema.kind == "nested":
                    self._text.rows = min(self._text.value.count("\n") + 2, 14)
        finally:
            self._is_drawing = False

    def _label(self, value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return "null" if value is None else self.schema.to_text(value)

    def _text_control(self, label: str, placeholder: str) -> Any:
        kind = widgets.Textarea if self.schema.kind == "nested" else widgets.Text
        control = kind(description=label, placeholder=placeholder, continuous_update=False)
        control.observe(self._typed, "value")
        return field(control, "wb-code")

    def _offer_typing(self) -> None:
        """Show a field under the list while "Other…" is picked."""
        assert self._list
        is_other = self._values[self._list.index] is _OTHER
        if is_other and not self._text:
            self._text = styled(self._text_control(f"Other {self.schema.name}", "As in YAML"), "wb-unlabelled")
            self.children = (self._list, self._text, self._help, self.messages)
        if self._text:
            show(self._text, is_other)

    def _picked(self, change: Any) -> None:
        if self._is_drawing:
            return
        self._offer_typing()
        if (value := self._values[change.new]) is not _OTHER:
            self._edit(value)

    def _typed(self, change: Any) -> None:
        if not self._is_drawing:
            self._edit(self.schema.from_text(change.new) if change.new.strip() else _UNSET)


def _help_html(text: str) -> str:
    """Return the first sentence, with all of the text on hover."""
    if not text:
        return ""
    first_sentence = re.split(r"(?<=\.) (?=[A-Z])", text)[0]
    with_code = re.sub("`([^`]*)`", r"<code>\1</code>", escape(first_sentence))
    return f'<div class="wb-quiet" title="{escape(text)}">{with_code}</div>'
