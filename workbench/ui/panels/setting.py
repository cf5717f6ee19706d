"""One setting of a step: the control that its schema calls for, its help, and what is wrong with it."""

import re
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.recipe.form import FormField
from workbench.ui.controls import field, html, show, styled

UNSET: Any = object()
_OTHER = object()
_WORDS = {True: "yes", False: "no", None: "null"}


class Setting(widgets.VBox):
    """`edit` gets the new value, or UNSET when the user goes back to the default."""

    def __init__(self, schema: FormField, edit: Callable[[Any], None]) -> None:
        self.schema, self._edit, self._drawing = schema, edit, False
        self._listed = self._typed = None
        self.messages = html()
        default = "" if schema.default is None else _shown(schema, schema.default)
        if schema.kind == "choice" or (schema.choices and all(isinstance(x, str) for x in schema.choices)):
            options = [(f"Default: {default}" if default else "Not set", UNSET)]
            options += [(_shown(schema, choice), choice) for choice in schema.choices]
            self._values = [value for _, value in options] + [_OTHER]
            labels = [label for label, _ in options] + ["Other…"]
            self._listed = field(widgets.Dropdown(description=schema.name, options=labels))
            self._listed.observe(self._picked, "index")
        else:
            self._typed = self._text_control(schema.name, f"Default: {default}" if default else "Not set")
        self._help = html(_help_html(schema.help))
        super().__init__([self._listed or self._typed, self._help, self.messages])
        styled(self, "wb-setting", f"wb-setting-{schema.kind}")

    def draw(self, settings: Mapping[str, Any]) -> None:
        value = settings.get(self.schema.name, UNSET)
        value = UNSET if value is None and self.schema.default is None else value
        self._drawing = True
        try:
            if self._listed:
                same = (at for at, known in enumerate(self._values) if type(known) is type(value) and known == value)
                self._listed.index = next(same, len(self._values) - 1)
                self._offer_typing()
            if self._typed:
                self._typed.value = "" if value is UNSET else self.schema.to_text(value)
                if self.schema.kind == "nested":
                    self._typed.rows = min(self._typed.value.count("\n") + 2, 14)
        finally:
            self._drawing = False

    def _text_control(self, label: str, placeholder: str) -> Any:
        kind = widgets.Textarea if self.schema.kind == "nested" else widgets.Text
        control = kind(description=label, placeholder=placeholder, continuous_update=False)
        control.observe(self._written, "value")
        return field(control, "wb-code")

    def _offer_typing(self) -> None:
        assert self._listed
        is_other = self._values[self._listed.index] is _OTHER
        if is_other and not self._typed:
            self._typed = styled(self._text_control(f"Other {self.schema.name}", "As in YAML"), "wb-unlabelled")
            self.children = (self._listed, self._typed, self._help, self.messages)
        if self._typed:
            show(self._typed, is_other)

    def _picked(self, change: Any) -> None:
        if self._drawing:
            return
        self._offer_typing()
        if (value := self._values[change.new]) is not _OTHER:
            self._edit(value)

    def _written(self, change: Any) -> None:
        if not self._drawing:
            self._edit(self.schema.from_text(change.new) if change.new.strip() else UNSET)


def _shown(schema: FormField, value: Any) -> str:
    return _WORDS[value] if value is None or isinstance(value, bool) else schema.to_text(value)


def _help_html(text: str) -> str:
    """The first sentence, with all of it on hover."""
    first = re.sub("`([^`]*)`", r"<code>\1</code>", escape(re.split(r"(?<=\.) (?=[A-Z])", text)[0]))
    return f'<div class="wb-quiet" title="{escape(text)}">{first}</div>' if text else ""
