"""Errors as the widget and the magic tell them."""

from workbench.errors import RecipeError
from workbench.processes import as_failure
from workbench.ui.state import Status


def error_status(error: Exception) -> Status:
    """Return the error's message, with its traceback if the cause is not the user's to fix."""
    failure = as_failure(error)
    return Status("error", str(failure), failure.details)


def faulty_line(error: RecipeError, text: str) -> str:
    """Return the line of `text` that the error points at, with its number. It is empty if there is none."""
    lines = text.split("\n")
    if error.line is None or not 1 <= error.line <= len(lines):
        return ""
    return f"{error.line} | {lines[error.line - 1].strip()}"
