"""Errors that stop the work, notices that do not, and the wording of both."""

import difflib
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

SIGN_IN = "sign in with `hf auth login`, or set HF_TOKEN"
TOKEN_KEYWORDS = ("token", "hf_token", "use_auth_token")

# A Hub token, the value of an authorization header, or the credentials in a URL.
_SECRET = re.compile(
    r"\bhf_(?:oauth_|jwt_)?[A-Za-z0-9]{30}[\w.-]*|(?<=Bearer )[^\s'\"]+|(?<=://)[^\s/@:]*:[^\s/@]+(?=@)"
)


def without_secrets(text: str) -> str:
    """Masks tokens and passwords. Libraries quote them in their messages, and messages are saved with notebooks."""
    return _SECRET.sub("***", text)


class WorkbenchError(Exception):
    """Base of every error that is the user's to fix. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class RecipeError(WorkbenchError):
    """A recipe is malformed, or cannot be carried out on this model."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message if line is None else f"line {line}: {message}")
        self.line = line


class DataError(WorkbenchError):
    """Calibration data cannot be read or understood."""


class CheckpointError(WorkbenchError):
    """A checkpoint is missing or broken, or cannot be written."""


class ModelError(WorkbenchError):
    """A model is of a kind that cannot be handled."""


class BudgetError(WorkbenchError):
    """No recipe is small enough. `smallest` is the least size that can be had, in bytes."""

    def __init__(self, message: str, smallest: int | None = None) -> None:
        super().__init__(message)
        self.smallest = smallest


class ActivationOverflow(ModelError):
    """A model's activations are not finite in the dtype that it runs in."""


class RankError(WorkbenchError):
    """Another rank of a distributed run has ended, or was started with other settings."""


class TrainingError(WorkbenchError):
    """A training diverged. `folder` is a checkpoint of its last good state."""

    def __init__(self, message: str, folder: Path | None = None) -> None:
        super().__init__(message)
        self.folder = folder


class WorkbenchWarning(UserWarning):
    """A notice from a call that has no plan or result to carry it."""


@dataclass(frozen=True)
class Notice:
    """Something to know about a plan or a run. `step` indexes `Recipe.modifiers`, and `field` names its setting."""

    level: Literal["note", "warning"]
    message: str
    step: int | None = None
    field: str | None = None

    def __str__(self) -> str:
        return f"{self.level}: {self.message}"


def in_full(error: BaseException) -> str:
    """Returns the error's message followed by its notes, which say what became of the work."""
    return " ".join(filter(None, [str(error), *getattr(error, "__notes__", ())]))


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def with_notes_of(cause: BaseException, error: Exception) -> Exception:
    """Copies the notes of `cause` to `error`, and returns `error`."""
    for note in getattr(cause, "__notes__", ()):
        error.add_note(note)
    return error


def suggest(word: str, known: Iterable[str], count: int = 1) -> str:
    """Returns " Did you mean ...?" with the nearest of `known`, or an empty string if nothing is near."""
    by_lowercase = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lowercase, n=count, cutoff=0.6)
    return f" Did you mean {' or '.join(repr(by_lowercase[name]) for name in near)}?" if near else ""


def some(names: Iterable[str], shown: int = 3) -> str:
    """Lists the first few names, and says how many more there are."""
    names = list(names)
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def warn(notices: Iterable[Notice]) -> None:
    """Issues the notices as warnings. Call it from a public function, so that they point at the user's line."""
    for notice in notices:
        warnings.warn(notice.message, WorkbenchWarning, stacklevel=3)


@contextmanager
def hub_errors(kind: type[WorkbenchError], failure: str, advice: str, spelling: str = "") -> Iterator[None]:
    """Raises any error from a library that talks to the Hub as `kind`, with tokens masked.

    The message begins with `failure`. It goes on with the remedy if the Hub denied access, and otherwise with the
    library's own message and `advice`. `spelling` suggests another name, if the Hub turns this one down.
    """
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # The HTTP client's errors share no base class with the libraries' own.
        from huggingface_hub.errors import HfHubHTTPError

        answer: BaseException | None = error
        while answer is not None and not isinstance(answer, HfHubHTTPError):
            answer = answer.__cause__  # Downloads wrap the Hub's answer in an error about the cache.
        # Neither error is chained, since a traceback would show the library's message with any token that it quotes.
        if answer and (remedy := _access_remedy(answer, spelling)):
            raise kind(f"{failure}. {remedy}") from None
        reason = textwrap.shorten(without_secrets(str(answer or error)), 600) or type(error).__name__
        raise kind(f"{failure} ({reason}). {advice}") from None


def _access_remedy(answer: Any, spelling: str) -> str | None:
    from huggingface_hub import errors

    status = answer.response.status_code
    # The library reports a bad token as a missing or a gated repository.
    if status == 401 and "authorization" in answer.response.request.headers:
        return (
            "The Hub does not accept your token: it has expired or is not valid. Make a new one at "
            "https://huggingface.co/settings/tokens, and run `hf auth login --force`. If HF_TOKEN is set, change that."
        )
    if isinstance(answer, errors.GatedRepoError):
        then = f"then {SIGN_IN}" if status == 401 else "wait until they are granted, and let your token read gated ones"
        return f"The repository is gated. Ask for access rights on its Hub page, {then}."
    if isinstance(answer, errors.RepositoryNotFoundError):
        return f"The Hub shows no repository of that name. Check the spelling; if it is private, {SIGN_IN}.{spelling}"
    if status == 401:
        return f"The Hub asks for a token. Check the name, and {SIGN_IN}."
    if status == 403 and not isinstance(answer, errors.DisabledRepoError):
        return f"You have no right to do this, or the name is mistyped. Check the spelling, or {SIGN_IN}.{spelling}"
    if status == 429:
        return f"The Hub has had too many requests from you. Wait a few minutes. For a higher limit, {SIGN_IN}."
    return None
