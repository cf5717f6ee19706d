"""What a run record must not publish. Its local paths are kept in the cache, and the text of its data nowhere."""

import copy
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import BaseModel, ValidationError

from workbench.checkpoint.local_paths import is_local
from workbench.engine.cache import recall, remember
from workbench.engine.identity import digest
from workbench.errors import WorkbenchError

ELSEWHERE = ".../"
"""What a record has in place of the folders above a local model or dataset."""
_QUOTED_ROLE = re.compile(r"(?<=^Chats have roles) such as .*,(?= which the chat template)")


class LocalNotes(BaseModel):
    """What only the machine that made a run knows of it."""

    paths: dict[str, str] = {}
    """By the name that the record has for each."""
    left_out: list[str] = []
    """The files beside the source that were not copied."""


def local_notes(record: dict[str, Any]) -> LocalNotes:
    with suppress(ValidationError):
        return LocalNotes.model_validate(recall(_notes_name(record)))
    return LocalNotes()


def published(record: dict[str, Any], left_out: Sequence[str] = ()) -> dict[str, Any]:
    """A record, from any release, as it may leave this machine. `located` puts its paths back."""
    record = copy.deepcopy(record)
    record.setdefault("run_id", digest(record))
    notes = local_notes(record)
    notes.left_out += left_out
    public_names: dict[str, str] = {}

    def public(name: str) -> str:
        if not is_local(name):
            return name
        is_public = name.startswith(ELSEWHERE)
        path = name if is_public else str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111 (It never raises.)
        if path not in public_names:
            short = ELSEWHERE + last_name(path)
            public_names[path] = short + f" ({len(public_names) + 1})" * (short in public_names.values())
            notes.paths |= {} if is_public else {public_names[path]: path}
        return public_names[path]

    _rename(record, public)
    for notice in record["notices"]:
        notice["message"] = _QUOTED_ROLE.sub("", notice["message"])
    if record["data"]:
        record["data"]["example"] = ""
    record["source"]["recipes"] = [steps for text in record["source"]["recipes"] if (steps := steps_alone(text))]
    if notes.model_dump() != local_notes(record).model_dump():
        remember(_notes_name(record), notes.model_dump())
    return record


def located(record: dict[str, Any]) -> dict[str, Any]:
    """A record with the paths that this machine knows. What is wrong with a damaged one is left to its reader."""
    paths, found = local_notes(record).paths, copy.deepcopy(record)
    with suppress(KeyError, TypeError, AttributeError):
        _rename(found, lambda name: paths.get(name, name))
    return found


def last_name(name: str) -> str:
    """Of a Hub id, or of a path from any system."""
    return PureWindowsPath(os.path.normpath(name)).name


def steps_alone(recipe: str) -> str | None:
    """A recipe's text without its comments. None if it is no recipe."""
    from workbench.recipe.recipe import Recipe

    with suppress(WorkbenchError):
        return Recipe.load(f"{recipe}\n# Text of several lines is never taken for a path.").to_yaml()
    return None


def _rename(record: dict[str, Any], rename: Callable[[str], str]) -> None:
    """The name of every model and dataset."""
    for model in filter(None, (record.get("original"), record["source"])):
        model["name"] = rename(model["name"])
    if teacher := record.get("measured_against"):
        record["measured_against"] = rename(teacher)
        # A name without folders is no secret, and may be an ordinary word of a message.
        for notice in record["notices"] if last_name(teacher) != teacher else ():
            notice["message"] = notice["message"].replace(teacher, record["measured_against"])
    if (settings := record.get("settings")) and (dataset := settings["dataset"]):
        settings["dataset"] = rename(dataset) if isinstance(dataset, str) else list(map(rename, dataset))


def _notes_name(record: dict[str, Any]) -> str:
    return f"run-{digest(record.get('run_id'))}"
