"""The Recipe panel: a preset, and the recipe as steps, as YAML, as code and as a file. All are views of one text."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.errors import RecipeError, WorkbenchError
from workbench.recipe.sources import presets
from workbench.ui import markup
from workbench.ui.code import FORMS
from workbench.ui.controls import button, checkbox, dropdown, field, html, linked, panel, row, show, stack, tabs
from workbench.ui.editor import RecipeEditor, preset_of
from workbench.ui.failures import faulty_line
from workbench.ui.panels.steps import steps_view
from workbench.ui.state import SETTINGS, State, Status

_VIEWS = [("Steps", "steps"), ("YAML", "yaml"), ("Copy as code", "code"), ("File", "file")]
_LEAST_LINES, _MOST_LINES = 8, 30
_CODE_TITLES = {
    "python": ("Python", "writes the same files as Run"),
    "magic": ("Notebook cell", "after %load_ext workbench"),
    "shell": ("Shell", "in the notebook's folder"),
}


def recipe_panel(state: State, editor: RecipeEditor) -> widgets.VBox:
    options = [(f"{name.upper()}: {preset.title}", name) for name, preset in presets().items()]
    picker = dropdown("Preset", [*options, ("Your own", "")], "wb-wide")
    undo = button("Undo", editor.undo)
    advice, problem, views = html(), html(), widgets.VBox()
    builders = {"steps": steps_view, "yaml": _yaml_view, "code": _code_view, "file": _file_view}
    built: dict[str, widgets.Widget] = {}

    def draw() -> None:
        preset = preset_of(state.recipe_text)
        picker.value = preset.name if preset else ""
        advice.value = markup.hint(preset.advice if preset else "Picking a preset replaces it; Undo brings it back.")
        undo.disabled = not editor.can_undo

    def draw_view() -> None:
        if state.recipe_view not in built:
            built[state.recipe_view] = builders[state.recipe_view](state, editor)
            views.children = list(built.values())
        for name, view in built.items():
            show(view, name == state.recipe_view)

    def draw_problem() -> None:
        error = state.error_of("recipe")
        if not isinstance(error, RecipeError) or (state.recipe_view == "steps" and _has_card(error, editor)):
            problem.value = ""
        else:
            line = faulty_line(error, state.recipe_text)
            problem.value = markup.error(error) + (markup.verbatim(line) if line else "")

    def pick(_: object) -> None:
        preset = presets().get(picker.value)
        if preset and preset != preset_of(state.recipe_text):
            editor.load(preset.name)

    state.watch(draw, "recipe_text")
    state.watch(draw_view, "recipe_view")
    state.watch(draw_problem, "problem", "recipe_view")
    picker.observe(pick, "value")
    top = row(picker, undo, linked(state, "recipe_view", tabs("View", _VIEWS)))
    return panel("recipe", html(markup.heading("Recipe")), top, advice, views, problem)


def _has_card(error: RecipeError, editor: RecipeEditor) -> bool:
    """Return whether the error belongs to a step, whose card then shows it."""
    try:
        return bool(editor.draft.place_of(error.line))
    except RecipeError:
        return False


def _yaml_view(state: State, _: RecipeEditor) -> widgets.Widget:
    yaml = linked(state, "recipe_text", field(widgets.Textarea(description="YAML"), "wb-code", "wb-unlabelled"))

    def draw() -> None:
        yaml.rows = min(max(state.recipe_text.count("\n") + 2, _LEAST_LINES), _MOST_LINES)

    state.watch(draw, "recipe_text")
    return yaml


def _code_view(state: State, _: RecipeEditor) -> widgets.Widget:
    code = html()

    def draw() -> None:
        try:
            code.value = "".join(_copyable_html(form, write(state.settings())) for form, write in FORMS.items())
        except WorkbenchError as error:
            code.value = markup.error(error)

    state.watch(draw, *SETTINGS)
    return code


def _copyable_html(form: str, code: str) -> str:
    title, aside = _CODE_TITLES[form]
    return (
        f'<div class="wb-copyable" data-form="{form}"><b>{title}</b> {markup.quiet(aside)}'
        f'{markup.verbatim(code)}<button type="button" class="wb-copy">Copy</button></div>'
    )


def _file_view(_: State, editor: RecipeEditor) -> widgets.Widget:
    path = field(widgets.Text("recipe.yaml", description="Recipe file"), "wb-wide")
    overwrite = checkbox("Overwrite")
    outcome = html(markup.hint("It loads llm-compressor's recipes too, and the one in a run's folder."))

    def attempt(action: Callable[[str], object], done: str) -> None:
        name = path.value.strip()
        try:
            action(name)
            outcome.value = markup.status(Status("done", f"{done} {name}."))
        except WorkbenchError as error:
            outcome.value = markup.error(error)

    load = button("Load recipe", lambda: attempt(editor.load, "Loaded"))
    save = button("Save recipe", lambda: attempt(lambda name: editor.save(name, overwrite.value), "Wrote"))
    return stack(row(path, load, save, overwrite), outcome)
