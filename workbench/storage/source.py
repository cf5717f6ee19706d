"""Opening a checkpoint: its config and the headers of its weights, checked before any work starts."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import CheckpointError, Notice, suggest
from workbench.storage.adapter import Merge, StoredAdapter, WithBase, holds_adapter, names_in, read_adapter
from workbench.storage.lazy import Tensors
from workbench.storage.mlx import is_mlx, open_mlx
from workbench.storage.shards import read_weights, weight_files
from workbench.storage.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    SAFETENSORS,
    Files,
    content_of,
    hub_file,
    is_gguf,
    is_repo_id,
    is_tokenizer_file,
    read_json,
    side_files,
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path | None
    """The folder that has its side files, or the GGUF file that has them inside. With `merge`, it has no weights."""
    config: dict[str, Any] = field(repr=False)
    """The content of config.json, which is empty if there is no such file."""
    tensors: Tensors = field(repr=False)
    """The tensors as they are stored, without any decoding."""
    is_in_files: bool = False
    record: bytes | None = field(default=None, repr=False)
    """The run record that a loaded model carries, in place of any in `folder`."""
    model: Any = field(default=None, repr=False)
    """The loaded model whose tensors these are, if any."""
    merge: Merge | None = None
    """The adapter and the base that its tensors are computed from, if those are in files."""
    notices: tuple[Notice, ...] = ()
    """What the user should know of how it was opened."""

    @property
    def source(self) -> Path | WithBase | None:
        """What opens its files again, also in another process, without asking the Hub."""
        return WithBase(self.merge.adapter_folder, self.merge.base_folder) if self.merge else self.folder

    @property
    def folders(self) -> list[Path]:
        """Those that it is read from, its own first."""
        if self.merge:
            return list(dict.fromkeys([self.merge.adapter_folder, self.merge.base_folder]))
        return [self.folder] if self.folder else []


def open_checkpoint(
    source: str | os.PathLike[str], *, revision: str | None = None, download: bool = True, **access: Any
) -> Checkpoint:
    """Open a folder, a GGUF file or a Hub id. `access` are the fields of `hub.Access`.

    With `download=False`, weights that are not cached have shapes but cannot be read.
    """
    found = open_files(source, revision=revision, download=download, **access)
    if isinstance(found, StoredAdapter):
        what = "holds an adapter beside its weights" if found.has_weights_beside else "is an adapter"
        raise CheckpointError(f"{source} {what}. Write the merged model with wb.decompress, and pass that.")
    return found


def open_weights(source: str | os.PathLike[str], **keywords: Any) -> Checkpoint:
    """Like `open_checkpoint`, but an adapter beside the weights is passed over."""
    found = open_files(source, sees_adapter=False, **keywords)
    assert isinstance(found, Checkpoint)
    return found


def open_files(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    download: bool = True,
    sees_adapter: bool = True,
    **access: Any,
) -> Checkpoint | StoredAdapter:
    """Like `open_checkpoint`, but an adapter is returned as it is stored."""
    path = as_path(source)
    try:
        tensors: Tensors | None = None
        if path.is_dir():
            folder = path.resolve()
            if sees_adapter and holds_adapter(names_in(folder)):
                return read_adapter(os.fspath(source), folder)
        elif is_gguf(path) and path.is_file():
            folder = path.parent.resolve() / path.name  # In the Hub's cache it is a link to a file without a suffix.
        elif isinstance(fetched := _from_hub(source, path, revision, download, sees_adapter, access), StoredAdapter):
            return fetched
        else:
            folder, tensors = fetched
        if tensors is None and (file := gguf_in(folder)):
            from workbench.storage.gguf.model import open_gguf

            return Checkpoint(os.fspath(source), folder, *open_gguf(file), is_in_files=True)
        tensors = read_weights(folder) if tensors is None else tensors
        config = read_json(folder / CONFIG) if os.path.lexists(folder / CONFIG) else {}
        if (named := config.pop("transformers_weights", None)) and named not in (SAFETENSORS, SAFETENSORS + INDEX):
            raise CheckpointError(
                f"The config.json of {source} has transformers read {named!r}. Give the weights their usual name, "
                f"{SAFETENSORS} or its index, and remove transformers_weights."
            )
    except OSError as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}. Check the path and its permissions.") from None
    if is_mlx(config, tensors):
        config, tensors = open_mlx(config, tensors, source)
    return Checkpoint(os.fspath(source), folder, config, tensors, is_in_files=True)


def commit_of(folder: Path | None) -> str | None:
    """Return the commit of a folder in the Hub's cache."""
    return folder.name if folder and folder.parent.name == "snapshots" else None


def gguf_in(folder: Path | None) -> Path | None:
    """Return the GGUF file that a checkpoint's weights are in, or its first part."""
    with suppress(CheckpointError, OSError):
        if folder and is_gguf(entry := weight_files(folder)[0]):
            return folder / entry
    return None


def carried_files(folder: Path | None) -> Files:
    """Return a checkpoint's side files. If it has no tokenizer beside a GGUF file, that is the one inside."""
    files = side_files(folder)
    if not any(map(is_tokenizer_file, files)) and (file := gguf_in(folder)):
        from workbench.storage.gguf.vocabulary import tokenizer_files

        return {**tokenizer_files(file), **files}
    return files


def generation_settings(folder: Path | None) -> dict[str, Any]:
    """Return the content of a checkpoint's generation_config.json, which is empty if that is missing."""
    if folder and (folder / GENERATION_CONFIG).is_file():
        return read_json(folder / GENERATION_CONFIG)
    return dict(json.loads(content_of(carried_files(folder).get(GENERATION_CONFIG, b"{}")))) if gguf_in(folder) else {}


def as_path(folder: object) -> Path:
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        shown = type(folder).__name__ if text is None else repr(text)
        raise CheckpointError(f"Expected the name of a folder, not {shown}. Pass a path such as './my-model'.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user.)


def _from_hub(
    source: object, path: Path, revision: str | None, download: bool, sees_adapter: bool, access: dict[str, Any]
) -> tuple[Path, Tensors | None] | StoredAdapter:
    """The tensors are None for a GGUF file."""
    from workbench.storage import hub

    if path.exists():
        raise CheckpointError(f"{path} is a file. Pass the checkpoint's folder, {path.resolve().parent}.")
    if str(source).startswith(("http://", "https://")):
        raise CheckpointError(f"{source} is a web address. Pass the model's id, which looks like 'owner/name'.")
    near = suggest(str(path), (str(other) for other in path.parent.glob("*") if os.path.isdir(other)))  # noqa: PTH112
    if is_gguf(path):
        if isinstance(source, str) and not path.parent.exists() and (named := hub_file(source)):
            return hub.fetch_gguf(*named, revision, hub.Access(**access)), None
        raise CheckpointError(f"There is no file {path}. Check the path.")
    if not isinstance(source, str) or not is_repo_id(source):
        raise CheckpointError(f"There is no folder {path}.{near or ' Check the path.'}")
    try:
        return hub.fetch(source, revision, download, hub.Access(**access), sees_adapter)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{near}") from None
