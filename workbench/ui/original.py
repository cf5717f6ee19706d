"""The user's model in a form that a child process can open."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.engine.runs import MODEL_COPY, remove_run
from workbench.ui.libraries import libraries


class ModelInFiles:
    """`source` is a Hub id or an absolute folder. A loaded model is copied to files, which go when this does."""

    def __init__(self, model: Any, scratch_parent: Path) -> None:
        self._remove_copy: weakref.finalize | None = None
        if isinstance(model, str):
            self.source = located(model)
            return
        # Not in the system's temporary folder, which is often small and often kept in memory.
        scratch_parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=MODEL_COPY, dir=scratch_parent))
        self._remove_copy = weakref.finalize(self, remove_run, scratch)
        self.source = str(scratch / short_name(model))
        try:
            with libraries():
                wb.save(model, self.source)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        if self._remove_copy:
            self._remove_copy()


def located(name: str) -> str:
    """A folder's absolute path, since the kernel may have moved since the child began; or else a Hub id as it is."""
    folder = os.path.expanduser(name)  # noqa: PTH111 (These never raise.)
    return str(Path(folder).absolute()) if os.path.exists(folder) else name  # noqa: PTH110


def is_from(result: Any, model: Any) -> bool:
    """Whether a run of this workbench compressed that model."""
    if isinstance(model, str):
        return bool(result.source == located(model.strip()))
    return Path(result.source).parent.name.startswith(MODEL_COPY) and Path(result.source).name == short_name(model)


def short_name(model: Any) -> str:
    """The last part of a model's id or path."""
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    return Path(name).name.strip(".") or "model"
