"""The Recipe panel: a preset, and the recipe as steps, as YAML, as code and as a file. All are views of one text."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.errors import RecipeError, WorkbenchError
from workbench.planning.runtimes import TITLES
from workbench.recipe.sources import presets
from workbench.ui import markup
from workbench.ui.code import FORMS
from workbench.ui.controls import (
    button,
    checkbox,
    dropdown,
    field,
    html,
    linked,
    on_edit,
    option_list,
    pages,
    panel,
    row,
    stack,
    styled,
    tabs,
)
from workbench.ui.editor import RecipeEditor, preset_of
from workbench.ui.failures import faulty_line
from workbench.ui.offers import presets_for
from workbench.ui.panels.steps import steps_view
from workbench.ui.state import SETTINGS, State, Status

_VIEWS = [("Steps", "steps"), ("YAML", "yaml"), ("Fit a size", "fit"), ("Copy as code", "code"), ("File", "file")]
_RUNTIMES = TITLES | {"llama.cpp": "llama.cpp, Ollama", "mlx": "MLX, on a Mac"}
_LEAST_LINES = 12
_CODE_TITLES = {
    "python": ("Python", "writes the same files as Run"),
    "magic": ("Notebook cell", "after %load_ext workbench"),
    "shell": ("Shell", "in the notebook's folder"),
}


def recipe_panel(state: State, editor: RecipeEditor, fit_view: Callable[[], widgets.Widget]) -> widgets.VBox:
    runtime = styled(option_list(state, "runtime", _RUNTIMES, "Where will it run?"), "wb-unlabelled")
    picker = dropdown("Preset", [], "wb-wide", "wb-unlabelled")
    undo, redo = button("Undo", editor.undo, tooltip="Ctrl+Z"), button("Redo", editor.redo, tooltip="Ctrl+Shift+Z")
    advice, problem = html(), html()
    views = {
        "steps": lambda: stack(steps_view(state, editor), advice),
        "yaml": lambda: _yaml_view(state, editor),
        "fit": fit_view,
        "code": lambda: _code_view(state),
        "file": lambda: _file_view(editor),
    }

    def draw() -> None:
        preset = preset_of(state.recipe_text)
        offered = dict.fromkeys(filter(None, [*presets_for(state.options.get("runtime")), preset]))
        with drawing():
            picker.options = [*((f"{x.name.upper()}: {x.title}", x.name) for x in offered), ("Your own recipe", "")]
            picker.value = preset.name if preset else ""
        advice.value = markup.hint(preset.advice) if preset else ""
        undo.disabled, redo.disabled = not editor.can_undo, not editor.can_redo

    def draw_problem() -> None:
        error = state.error_of("recipe")
        if not isinstance(error, RecipeError) or (state.recipe_view == "steps" and _has_card(error, editor)):
            problem.value = ""
        else:
            line = faulty_line(error, state.recipe_text) if state.recipe_view != "yaml" else ""
            problem.value = markup.error(error) + (markup.verbatim(line) if line else "")

    def pick(name: str) -> None:
        preset = presets().get(name)
        if preset and preset != preset_of(state.recipe_text):
            editor.load(preset.name)

    drawing = on_edit(picker, pick)
    state.watch(draw, "recipe_text", "options")
    state.watch(draw_problem, "problem", "recipe_view")
    top = [styled(row(runtime, undo, redo), "wb-small"), styled(row(picker), "wb-small")]
    titles = linked(state, "recipe_view", tabs("View", _VIEWS))
    return panel("recipe", *top, titles, styled(pages(state, "recipe_view", views), "wb-scrolls"), problem)


def _has_card(error: RecipeError, editor: RecipeEditor) -> bool:
    """Return whether the error belongs to a step, whose card then shows it."""
    try:
        return bool(editor.draft.place_of(error.line))
    except RecipeError:
        return False


def _yaml_view(state: State, editor: RecipeEditor) -> widgets.Widget:
    """The text area grows with its text, so that it and its line numbers scroll as one."""
    yaml = field(widgets.Textarea(state.recipe_text, description="YAML"), "wb-code", "wb-unlabelled")
    gutter = styled(html(), "wb-gutter")

    def draw() -> None:
        count = state.recipe_text.count("\n") + 1
        yaml.value, yaml.rows = state.recipe_text, max(count + 2, _LEAST_LINES)
        error, mark = state.error_of("recipe"), ""
        if isinstance(error, RecipeError) and error.line:
            line = min(error.line, count)
            mark = f'<mark data-line="{line}" style="--wb-line-number:{line}"></mark>'
        numbers = "\n".join(map(str, range(1, count + 1)))
        gutter.value = f'<pre aria-hidden="true">{numbers}</pre>{mark}'

    state.watch(draw, "recipe_text", "problem")
    yaml.observe(lambda change: editor.type(change.new), "value")
    return styled(widgets.Box([gutter, yaml]), "wb-yaml")


def _code_view(state: State) -> widgets.Widget:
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


def _file_view(editor: RecipeEditor) -> widgets.Widget:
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
    return stack(path, row(load, save, overwrite), outcome)
