"""The uncompressed model that a checkpoint was made from."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from workbench.checkpoint.names import RECORD
from workbench.checkpoint.source import Checkpoint
from workbench.engine.private import located
from workbench.engine.runs import MODEL_COPY


@dataclass(frozen=True)
class Original:
    name: str
    revision: str | None = None

    @classmethod
    def named(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Original":
        path = os.path.expanduser(name)  # noqa: PTH111 (It never raises.)
        return cls(os.path.realpath(path) if cls(path).is_folder else os.fspath(name), revision)

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.name)  # noqa: PTH112 (It never raises.)

    @property
    def identity(self) -> tuple[str, str | None]:
        """The widget copies a loaded model to a new folder for each run."""
        path = Path(self.name)
        return path.name if path.parent.name.startswith(MODEL_COPY) else self.name, self.revision


def original_of(checkpoint: Checkpoint) -> Original | None:
    """None unless its run record says."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        record = json.loads(checkpoint.record or (checkpoint.folder / RECORD).read_bytes())  # type: ignore[operator]
        return TypeAdapter(Original).validate_python(located(record)["original"])
    return None
