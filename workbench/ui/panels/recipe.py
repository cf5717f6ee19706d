"""The recipe as a preset, as step cards, as YAML, as code and as a file. All are views of one text."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets
from traitlets import link

from workbench.errors import RecipeError, WorkbenchError
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, FormField, Step, fields_of, purpose_of
from workbench.recipe.sources import presets
from workbench.ui import figures
from workbench.ui.code import FORMS
from workbench.ui.controls import button, close_all, field, html, menu, panel, row, show, styled, tabs
from workbench.ui.editor import RecipeEditor, preset_of
from workbench.ui.failures import faulty_line
from workbench.ui.state import SETTINGS, State, Status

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
            notice.value = figures.hint("The steps show here again once the YAML is laid out as steps.")
            readable = False
        else:
            notice.value = "" if draft.steps else figures.hint("There are no steps. Add one, or pick a preset.")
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
        yield *place, figures.error(RecipeError(str(error).removeprefix(f"line {error.line}: ")))
    for notice in state.plan.notices if state.plan else ():
        if notice.step is not None and (place := draft.place_of(state.plan.recipe.line_of(notice.step))):
            yield place[0], notice.field, figures.notices([notice])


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


_LEAST_LINES, _MOST_LINES = 8, 30
_OWN = ""
_CODE_TITLES = {
    "python": ("Python", "writes the same files as Run"),
    "magic": ("Notebook cell", "after %load_ext workbench"),
    "shell": ("Shell", "in the notebook's folder"),
}


def recipe_panel(state: State, editor: RecipeEditor) -> widgets.VBox:
    options = [*((f"{name.upper()}: {preset.title}", name) for name, preset in presets().items()), ("Your own", _OWN)]
    picker = field(widgets.Dropdown(description="Preset", options=options), "wb-wide")
    view = tabs("View", [("Steps", "steps"), ("YAML", "yaml"), ("Copy as code", "code"), ("File", "file")])
    advice, undo, problem = html(), button("Undo", editor.undo), html()
    builders = {"steps": steps_view, "yaml": _yaml_view, "code": _code_view, "file": _file_view}
    views, built = widgets.VBox(), dict[str, widgets.Widget]()

    def draw() -> None:
        preset = preset_of(state.recipe_text)
        picker.value = preset.name if preset else _OWN
        advice.value = figures.hint(preset.advice if preset else "Picking a preset replaces it; Undo brings it back.")
        undo.disabled = not editor.can_undo

    def draw_view() -> None:
        if state.recipe_view not in built:
            built[state.recipe_view] = builders[state.recipe_view](state, editor)
            views.children = list(built.values())
        for name, widget in built.items():
            show(widget, name == state.recipe_view)

    def draw_problem() -> None:
        error = state.error_of("recipe")
        if not isinstance(error, RecipeError) or (state.recipe_view == "steps" and editor.place_of(error.line)):
            problem.value = ""
        else:
            line = faulty_line(error, state.recipe_text)
            problem.value = figures.error(error) + (figures.verbatim(line) if line else "")

    def pick(_: object) -> None:
        preset = presets().get(picker.value)
        if preset and preset != preset_of(state.recipe_text):
            editor.load(preset.name)

    link((state, "recipe_view"), (view, "value"))
    state.watch(draw, "recipe_text")
    state.watch(draw_view, "recipe_view")
    state.watch(draw_problem, "problem", "recipe_view")
    picker.observe(pick, "value")
    top = row(picker, undo, styled(view, "wb-last"))
    return panel("recipe", html(figures.heading("Recipe")), top, advice, views, problem)


def _yaml_view(state: State, _: RecipeEditor) -> widgets.Widget:
    yaml = field(widgets.Textarea(description="YAML"), "wb-code", "wb-unlabelled")

    def draw() -> None:
        yaml.rows = min(max(state.recipe_text.count("\n") + 2, _LEAST_LINES), _MOST_LINES)

    link((state, "recipe_text"), (yaml, "value"))
    state.watch(draw, "recipe_text")
    return yaml


def _code_view(state: State, _: RecipeEditor) -> widgets.Widget:
    code = html()

    def draw() -> None:
        try:
            code.value = "".join(_copyable(form, write(state.settings())) for form, write in FORMS.items())
        except WorkbenchError as error:
            code.value = figures.error(error)

    state.watch(draw, *SETTINGS)
    return code


def _copyable(form: str, code: str) -> str:
    title, aside = _CODE_TITLES[form]
    return (
        f'<div class="wb-copyable" data-form="{form}"><b>{title}</b> <span class="wb-quiet">{aside}</span>'
        f'{figures.verbatim(code)}<button type="button" class="wb-copy">Copy</button></div>'
    )


def _file_view(_: State, editor: RecipeEditor) -> widgets.Widget:
    path = field(widgets.Text("recipe.yaml", description="Recipe file"), "wb-wide")
    overwrite = widgets.Checkbox(description="Overwrite", indent=False)
    outcome = html(figures.hint("It loads llm-compressor's recipes too, and the one in a run's folder."))

    def attempt(action: Callable[[str], object], done: str) -> None:
        try:
            action(path.value.strip())
            outcome.value = figures.status(Status("done", f"{done} {path.value.strip()}."))
        except WorkbenchError as error:
            outcome.value = figures.error(error)

    load = button("Load recipe", lambda: attempt(editor.load, "Loaded"))
    save = button("Save recipe", lambda: attempt(lambda name: editor.save(name, overwrite.value), "Wrote"))
    return styled(widgets.VBox([row(path, load, save, overwrite), outcome]), "wb-stack")
