"""Opening a checkpoint: its config and the headers of its weights, checked before any work starts."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import CheckpointError, suggest
from workbench.storage.lazy import Tensors
from workbench.storage.shards import read_weights
from workbench.storage.side_files import CONFIG, INDEX, SAFETENSORS, is_repo_id, read_json


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path | None
    """The folder that has its side files."""
    config: dict[str, Any] = field(repr=False)
    """The content of config.json, which is empty if there is no such file."""
    tensors: Tensors = field(repr=False)
    """The tensors as they are stored, without any decoding."""
    is_in_files: bool = False
    record: bytes | None = field(default=None, repr=False)
    """The run record that a loaded model carries, in place of any in `folder`."""
    model: Any = field(default=None, repr=False)
    """The loaded model whose tensors these are, if any."""


def open_checkpoint(
    source: str | os.PathLike[str], *, revision: str | None = None, download: bool = True, **access: Any
) -> Checkpoint:
    """Open a folder or a Hub id. `access` are the fields of `hub.Access`.

    With `download=False`, weights that are not cached have shapes but cannot be read.
    """
    path = as_path(source)
    try:
        if path.is_dir():
            folder = path.resolve()
            tensors = read_weights(folder)
        else:
            folder, tensors = _from_hub(source, path, revision, download, access)
        config = read_json(folder / CONFIG) if os.path.lexists(folder / CONFIG) else {}
        if (named := config.pop("transformers_weights", None)) and named not in (SAFETENSORS, SAFETENSORS + INDEX):
            raise CheckpointError(
                f"The config.json of {source} has transformers read {named!r}. Give the weights their usual name, "
                f"{SAFETENSORS} or its index, and remove transformers_weights."
            )
    except OSError as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}. Check the path and its permissions.") from None
    return Checkpoint(os.fspath(source), folder, config, tensors, is_in_files=True)


def as_path(folder: object) -> Path:
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        shown = type(folder).__name__ if text is None else repr(text)
        raise CheckpointError(f"Expected the name of a folder, not {shown}. Pass a path such as './my-model'.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user.)


def _from_hub(
    source: object, path: Path, revision: str | None, download: bool, access: dict[str, Any]
) -> tuple[Path, Tensors]:
    from workbench.storage import hub

    if path.exists():
        raise CheckpointError(f"{path} is a file. Pass the checkpoint's folder, {path.resolve().parent}.")
    if str(source).startswith(("http://", "https://")):
        raise CheckpointError(f"{source} is a web address. Pass the model's id, which looks like 'owner/name'.")
    near = suggest(str(path), (str(other) for other in path.parent.glob("*") if os.path.isdir(other)))  # noqa: PTH112
    if not isinstance(source, str) or not is_repo_id(source):
        raise CheckpointError(f"There is no folder {path}.{near or ' Check the path.'}")
    try:
        return hub.fetch(source, revision, download, hub.Access(**access))
    except CheckpointError as error:
        raise CheckpointError(f"{error}{near}") from None
