"""Errors as the widget and the magic tell them."""

from workbench.errors import RecipeError
from workbench.processes import Failure, WorkerDied, as_failure
from workbench.ui.state import Status


def explained(error: Exception) -> Failure:
    """Return any error as a Failure, with advice if the worker has died."""
    if not isinstance(error, WorkerDied):
        return as_failure(error)
    advice = "Free some memory, or use fewer or shorter calibration rows, and try" if error.was_killed else "Try"
    return Failure(f"{error} Your notebook is unharmed. {advice} again.", error.details)


def error_status(error: Exception) -> Status:
    """Return the error's message, with its traceback if the cause is not the user's to fix."""
    failure = explained(error)
    return Status("error", str(failure), failure.details)


def faulty_line(error: RecipeError, text: str) -> str:
    """Return the line of `text` that the error points at, with its number. It is empty if there is none."""
    lines = text.split("\n")
    if error.line is None or not 1 <= error.line <= len(lines):
        return ""
    return f"{error.line} | {lines[error.line - 1].strip()}"
