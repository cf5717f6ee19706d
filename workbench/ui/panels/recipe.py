"""The recipe as a preset, as steps, as YAML, as code and as a file: all views of the state's recipe text."""

from collections.abc import Callable

import ipywidgets as widgets
from traitlets import link

from workbench.errors import RecipeError, WorkbenchError
from workbench.recipe.preset_files import presets
from workbench.ui import markup
from workbench.ui.code import FORMS
from workbench.ui.controls import button, field, html, panel, row, show, styled, tabs
from workbench.ui.editor import RecipeEditor
from workbench.ui.failures import faulty_line
from workbench.ui.panels.steps import steps_view
from workbench.ui.recipe_text import preset_of
from workbench.ui.state import SETTINGS, State, Status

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
        advice.value = markup.hint(preset.advice if preset else "Picking a preset replaces it; Undo brings it back.")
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
            problem.value = markup.error(error) + (markup.verbatim(line) if line else "")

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
    return panel("recipe", html(markup.heading("Recipe")), top, advice, views, problem)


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
            code.value = markup.error(error)

    state.watch(draw, *SETTINGS)
    return code


def _copyable(form: str, code: str) -> str:
    title, aside = _CODE_TITLES[form]
    return (
        f'<div class="wb-copyable" data-form="{form}"><b>{title}</b> <span class="wb-quiet">{aside}</span>'
        f'{markup.verbatim(code)}<button type="button" class="wb-copy">Copy</button></div>'
    )


def _file_view(_: State, editor: RecipeEditor) -> widgets.Widget:
    path = field(widgets.Text("recipe.yaml", description="Recipe file"), "wb-wide")
    overwrite = widgets.Checkbox(description="Overwrite", indent=False)
    outcome = html(markup.hint("It loads llm-compressor's recipes too, and the one in a run's folder."))

    def attempt(action: Callable[[str], object], done: str) -> None:
        try:
            action(path.value.strip())
            outcome.value = markup.status(Status("done", f"{done} {path.value.strip()}."))
        except WorkbenchError as error:
            outcome.value = markup.error(error)

    load = button("Load recipe", lambda: attempt(editor.load, "Loaded"))
    save = button("Save recipe", lambda: attempt(lambda name: editor.save(name, overwrite.value), "Wrote"))
    return styled(widgets.VBox([row(path, load, save, overwrite), outcome]), "wb-stack")
