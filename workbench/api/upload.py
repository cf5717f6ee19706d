"""Uploading a model or a checkpoint's folder to the Hugging Face Hub, in one commit."""

import inspect
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub as hf
import yaml
from torch import nn

from workbench.engine.outputs import left_out_notices, publishable
from workbench.engine.saving import SAVE_OPTIONS, save
from workbench.errors import CheckpointError, WorkbenchError, first_line, hub_errors, suggest, warn
from workbench.storage.manifest import hashes_of, read_manifest, with_manifest
from workbench.storage.shards import read_weights, weight_files
from workbench.storage.side_files import (
    CARD,
    CONFIG,
    MODELFILE,
    RECORD,
    RUN_FILES,
    Files,
    content_of,
    is_gguf,
    is_repo_id,
    is_shard_or_index,
    json_bytes,
    left_out,
    side_files,
)
from workbench.storage.source import as_path, open_checkpoint
from workbench.storage.writer import ShardWriter
from workbench.units import SHARD_SIZE, parse_size


def push_to_hub(
    model_or_folder: nn.Module | str | os.PathLike[str],
    repo_id: str,
    max_shard_size: int | str = SHARD_SIZE,
    *,
    token: str | bool | None = None,
    endpoint: str | None = None,
    private: bool | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: list[str] | str | None = None,
    **save_options: Any,
) -> hf.CommitInfo:
    """Upload the files that `save` writes, with `save_options`, or a folder's, in shards of at most `max_shard_size`.

    The repository and the branch `revision` are made if need be. The same commit deletes its earlier shards and index.
    `endpoint` is the address of a Hub other than the default one.
    """
    limit = parse_size(max_shard_size, "max_shard_size")
    if unknown := [name for name in save_options if name not in SAVE_OPTIONS]:
        near = suggest(unknown[0], [*SAVE_OPTIONS, *UPLOAD_OPTIONS])
        raise WorkbenchError(f"{unknown[0]!r} is not a setting for an upload.{near or ' Leave it out.'}")
    if not isinstance(repo_id, str) or not is_repo_id(repo_id):
        raise WorkbenchError(f"{repo_id!r} is not a repository's id. Write it as 'owner/name'.")
    with tempfile.TemporaryDirectory(prefix="workbench-upload-") as temporary:
        scratch = Path(temporary) / "model"
        if isinstance(model_or_folder, nn.Module):
            folder = save(model_or_folder, scratch, limit, **save_options)
            weights = _weights_of(folder)
        elif save_options:
            raise WorkbenchError(
                f"A folder is uploaded as it is. Leave out {', '.join(save_options)}, or pass a model."
            )
        else:
            folder = as_path(model_or_folder)
            weights = _within_limit(folder, limit, scratch)

        files = _public_files(folder) | weights
        warn(left_out_notices(left_out(folder, files)))
        if tags:
            files[CARD] = _tagged_card(files.get(CARD), [tags] if isinstance(tags, str) else tags)
        if RECORD in files:
            record = json.loads(content_of(files.pop(RECORD)))
            if revision in (None, "main") and not create_pr:
                _refuse_source(record, repo_id)
            files[RECORD] = json_bytes(with_manifest(record, hashes_of(files), read_manifest(folder).ancestors))

        api = hf.HfApi(endpoint=endpoint, token=token.strip() if isinstance(token, str) else token)
        advice = "See to that, check the connection and HF_HUB_OFFLINE, and retry."
        with hub_errors(WorkbenchError, f"The upload to {repo_id} failed", advice):
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            if private and not api.model_info(repo_id).private:
                raise WorkbenchError(
                    f"{repo_id} exists and is public. Make it private on the Hub, or choose another name."
                )
            if revision and not create_pr and not revision.startswith("refs/"):
                api.create_branch(repo_id, branch=revision, exist_ok=True)
            stale = [name for name in api.list_repo_files(repo_id, revision=revision) if _is_stale(name, files)]
            return api.create_commit(
                repo_id,
                [*map(hf.CommitOperationDelete, stale), *(hf.CommitOperationAdd(*file) for file in files.items())],
                commit_message=commit_message or "Upload model",
                commit_description=commit_description,
                revision=revision,
                create_pr=create_pr,
            )


UPLOAD_OPTIONS = list(inspect.signature(push_to_hub).parameters)[3:-1]
"""The keyword-only arguments of `push_to_hub`."""


def _public_files(folder: Path) -> Files:
    """Returns the files to upload beside the weights. The folder's README is its model card, whatever it says."""
    named: Files = {name: folder / name for name in (CONFIG, CARD, MODELFILE) if (folder / name).is_file()}
    return publishable(side_files(folder) | named)


def _weights_of(folder: Path) -> Files:
    return {name: folder / name for name in weight_files(folder)}


def _refuse_source(record: dict[str, Any], repo_id: str) -> None:
    if any(model["name"].lower() == repo_id.lower() for model in (record["source"], record.get("original")) if model):
        raise WorkbenchError(
            f"{repo_id} holds the model that this one was made from, which is never replaced. "
            "Choose another repository, or a branch of this one with revision=."
        )


def _within_limit(folder: Path, limit: int, scratch: Path) -> Files:
    """Returns a folder's weight files. If a shard is over `limit`, the tensors are sharded anew in `scratch`."""
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder. Pass a loaded model, or the folder of a checkpoint.")
    open_checkpoint(folder)  # It raises if the files are damaged.
    weights = weight_files(folder)
    shards = weights[1:] or weights  # An index comes first.
    if is_gguf(weights[0]) or all((folder / name).stat().st_size <= limit for name in shards):
        return _weights_of(folder)
    tensors = read_weights(folder)
    scratch.mkdir()
    try:
        writer = ShardWriter(scratch, tensors, limit, safe=weights[-1].endswith(".safetensors"))
        for name, tensor in tensors.items():
            writer.copy(name, tensor)
        writer.close()
    except OSError as error:
        raise CheckpointError(f"Cannot write to {scratch}: {error.strerror}. Set TMPDIR to a larger disk.") from error
    warn(writer.notices)
    return _weights_of(scratch)


def _tagged_card(file: bytes | Path | None, tags: list[str]) -> bytes:
    try:
        card = hf.RepoCard(content_of(file).decode() if file else "---\n{}\n---\n")
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise WorkbenchError(
            f"The YAML at the top of {CARD} cannot be read ({first_line(error)}). Repair it."
        ) from None
    own = card.data.get("tags") or []
    card.data["tags"] = list(dict.fromkeys([*([own] if isinstance(own, str) else own), *tags]))
    return str(card).encode()


def _is_stale(name: str, files: Files) -> bool:
    """Tells whether an earlier upload left the file, as weights or as the record of weights that are now replaced."""
    is_rival = is_shard_or_index(name) and is_gguf(name) == any(map(is_gguf, files))  # A GGUF can lie beside shards.
    return name not in files and "/" not in name and (is_rival or name in RUN_FILES)
