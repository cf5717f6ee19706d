"""The worker reads and writes only files. This module names them, and removes what a killed worker leaves."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.errors import CheckpointError, WorkbenchError
from workbench.processes import Worker
from workbench.storage.runs import MODEL_COPY, remove_run
from workbench.ui.libraries import libraries


class ModelFiles:
    """A model whose `source` is a Hub id or an absolute folder. A loaded one is copied, until this object goes."""

    def __init__(self, model: Any, scratch_parent: Path) -> None:
        self._remove_copy: weakref.finalize | None = None
        if isinstance(model, str | os.PathLike):
            self.source = locate(os.fspath(model))
            return
        # The system's temporary folder will not do, since it is often small and often kept in memory.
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
        """Remove the copy, if there is one."""
        if self._remove_copy:
            self._remove_copy()


def locate(name: str) -> str:
    """Return a Hub id as it is, and a folder as an absolute path, since the worker may have started elsewhere."""
    folder = os.path.expanduser(name)  # noqa: PTH111 (Unlike pathlib's, these never raise.)
    return str(Path(folder).absolute()) if os.path.exists(folder) else name  # noqa: PTH110


def with_located_base(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return a call's keywords as the worker needs them."""
    base = keywords.get("base_model")
    return keywords | {"base_model": locate(os.fspath(base))} if isinstance(base, str | os.PathLike) else keywords


def located_tasks(tasks: Any) -> list[Any]:
    """Return the tasks as the worker needs them."""
    tasks = tasks if isinstance(tasks, list | tuple) else [tasks]
    return [locate(os.fspath(task)) if isinstance(task, str | os.PathLike) else task for task in tasks]


def short_name(model: Any) -> str:
    """Return the last part of a model's id or path."""
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    return Path(name).name.strip(".") or "model"


@contextmanager
def output_folder(name: str, worker: Worker) -> Iterator[Path]:
    """Yield a folder for the worker to write, and clean up beside it if the worker dies."""
    if not name:
        raise WorkbenchError("Name a folder to save to.")
    folder = Path(name).expanduser().absolute()
    try:
        yield folder
    except Exception:
        if not worker.is_alive:
            discard_partial(folder)
        raise


def discard_partial(folder: Path) -> None:
    """Remove what a killed worker leaves beside the folder that it was writing."""
    with libraries():
        from workbench.storage.staging import discard_abandoned

    with suppress(CheckpointError):  # The error to show is the one that ended the work.
        discard_abandoned(folder)
