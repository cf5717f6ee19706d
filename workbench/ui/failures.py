"""Exceptions as messages that can cross a pipe and be shown in a panel."""

import traceback

from workbench.errors import RecipeError, WorkbenchError, without_secrets


class Failure(WorkbenchError):
    """Background work that went wrong. `details` is a traceback or a log, when the cause is not the user's to fix."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = without_secrets(details)


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, WorkbenchError):
        return Failure(str(error))
    return Failure(f"Unexpected {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


def faulty_line(error: RecipeError, text: str) -> str:
    """The line of `text` that the error points at, with its number; empty if it points at none."""
    lines = text.split("\n")
    if error.line is None or not 1 <= error.line <= len(lines):
        return ""
    return f"{error.line} | {lines[error.line - 1].strip()}"
