"""The answers that one model has given, kept in the cache under digests of what it was asked."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from workbench.errors import WorkbenchWarning
from workbench.storage.cache import cache_folder, digest


class AnswerStore:
    """Each batch adds a line to one file, so a process that is killed loses only the batch that it was at."""

    def __init__(self, identity: object) -> None:
        self.answers: dict[str, Any] = {}
        self._path = cache_folder() / f"answers-{digest(identity)}.jsonl"
        self._is_writable = True
        with suppress(OSError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, RecursionError):
                    check, answers = json.loads(line)
                    if check == digest(answers):
                        self.answers.update(answers)

    def add(self, answers: Mapping[str, Any]) -> None:
        """If the cache cannot be written, that is only a warning."""
        self.answers.update(answers)
        if not self._is_writable:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                # The line end comes first, so that a line which was cut off does not spoil this one.
                file.write(f"\n{json.dumps([digest(answers), answers])}".encode())
        except OSError as error:
            self._is_writable = False
            where = f"{self._path.parent} ({error.strerror})"
            message = f"The answers are not cached in {where}. Set WORKBENCH_CACHE to another folder."
            warnings.warn(message, WorkbenchWarning, stacklevel=2)
