"""Fetches a Hub model's files, all from one commit. A cached model costs one request, or none when offline."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf
import torch
from huggingface_hub.errors import RevisionNotFoundError

from workbench.errors import CheckpointError, hub_errors, suggest
from workbench.storage.adapter import (
    StoredAdapter,
    adapter_weights,
    holds_adapter,
    holds_model,
    names_in,
    read_adapter,
)
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.safetensors_file import spec_of
from workbench.storage.shards import entry_point, read_index, read_shard, read_weights
from workbench.storage.side_files import (
    ADAPTER_CONFIG,
    BASE_CARD,
    CARD,
    CONFIG,
    INDEX,
    RUN_FILES,
    SAFETENSORS,
    entries_among,
    gguf_parts,
    is_gguf,
    is_usual_side_file,
    loader_files,
)

_LOOKUP_SECONDS = 15
_PARALLEL_FILES = 4
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class Access:
    """The keywords of `from_pretrained` for reaching the Hub. Left out, its environment variables hold."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | Path | None = None
    local_files_only: bool = False

    def download(self, repo: str, name: str, revision: str | None) -> Path:
        return Path(hf.hf_hub_download(repo, name, revision=revision, **vars(self)))


def fetch(
    repo: str, revision: str | None, download: bool, access: Access, sees_adapter: bool = True
) -> tuple[Path, Tensors | None] | StoredAdapter:
    """Returns the model's folder in the cache, and its tensors.

    Without `download`, weights that are not cached have their shapes and dtypes, but cannot be read. For a
    repository of one GGUF file, it returns that file and None. With `sees_adapter`, a repository that has an adapter
    gives that, and no weights beside it are fetched.
    """
    in_cache = partial(hf.try_to_load_from_cache, repo, revision=revision, cache_dir=access.cache_dir)
    cached = next(
        (Path(file).parent for file in map(in_cache, (CONFIG, ADAPTER_CONFIG)) if isinstance(file, str)), None
    )
    if access.local_files_only:
        if cached is None:
            raise CheckpointError(f"{repo!r} is neither a folder nor in the cache. Leave out local_files_only once.")
        return _read_offline(repo, cached, sees_adapter)

    api = hf.HfApi(token=access.token)
    advice = "Check the spelling, the connection, HF_HUB_OFFLINE and the space in the cache."
    near = "" if cached else suggest(repo, _cached_ids(access))
    failure = f"{repo!r} is not a folder, and cannot be fetched from the Hub"
    with hub_errors(CheckpointError, failure, advice, near):
        try:
            info = api.model_info(repo, revision=revision, timeout=_LOOKUP_SECONDS)
        except RevisionNotFoundError:
            raise CheckpointError(f"{repo} has no revision {revision!r}. Name a branch or a commit of it.") from None
        except Exception:  # Offline, down or no longer allowed: the cache may still serve.
            if cached is None:
                raise
            return _read_offline(repo, cached, sees_adapter)
        names = [file.rfilename for file in info.siblings or []]
        is_adapter = sees_adapter and holds_adapter(names)
        entry = adapter_weights(names, repo) if is_adapter else entry_point(names, repo)
        if is_gguf(entry):
            return fetch_gguf(repo, entry, revision, access), None
        config = ADAPTER_CONFIG if is_adapter else CONFIG
        if config not in names:
            raise CheckpointError(f"{repo} has no {CONFIG}, so it is no transformers model. Choose one that is.")
        # Asking by the revision's name records it in the cache, which is how it is found offline.
        folder = cached if cached and cached.name == info.sha else access.download(repo, config, revision).parent
        indexes = [entry] if entry.endswith(INDEX) else []
        also_wanted = (config, CONFIG, CARD, BASE_CARD, *RUN_FILES)
        side_files = [name for name in names if is_usual_side_file(name) or name in also_wanted]
        _download(repo, folder, [*side_files, *indexes], access)

        def fetched(name: str) -> Path:
            _download(repo, folder, [name], access)
            return folder / name

        for_loaders = loader_files(entries_among(names), fetched)
        _download(repo, folder, [name for name in for_loaders if download or not name.endswith(_WEIGHTS)], access)
        shards = sorted(set(read_index(folder / entry).values())) if indexes else [entry]
        if download:
            _download(repo, folder, shards, access)
        if download or all((folder / shard).exists() for shard in shards):
            tensors = read_shard(folder / entry) if is_adapter else read_weights(folder)
        else:
            tensors = _tensors_from_headers(api, repo, folder.name, entry)
    return (
        StoredAdapter(repo, folder, tensors, holds_model(names), is_from_hub=True) if is_adapter else (folder, tensors)
    )


def fetch_gguf(repo: str, name: str, revision: str | None, access: Access) -> Path:
    """Downloads a GGUF file, with all its parts, and returns the first."""
    advice = "Check the spelling, the connection, HF_HUB_OFFLINE and the space in the cache."
    with hub_errors(CheckpointError, f"'{repo}/{name}' is not a file, and cannot be fetched from the Hub", advice):
        first, *_ = [access.download(repo, part.as_posix(), revision) for part in gguf_parts(Path(name))]
    return first


def _cached_ids(access: Access) -> list[str]:
    folders = Path(access.cache_dir or hf.constants.HF_HUB_CACHE).glob(f"models--*/snapshots/*/{CONFIG}")
    return [config.parents[2].name.removeprefix("models--").replace("--", "/") for config in folders]


def _read_offline(repo: str, folder: Path, sees_adapter: bool) -> tuple[Path, Tensors] | StoredAdapter:
    try:
        if sees_adapter and holds_adapter(names_in(folder)):
            return read_adapter(repo, folder, is_from_hub=True)
        return folder, read_weights(folder)
    except CheckpointError as error:
        raise CheckpointError(
            f"The Hub cannot be reached, and the cached copy of {repo} is incomplete. Connect and try again. ({error})"
        ) from None


def _download(repo: str, folder: Path, names: list[str], access: Access) -> None:
    """Downloads the files that `folder` lacks, from the commit that it is named after."""
    missing = [name for name in names if not (folder / name).exists()]
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        list(pool.map(lambda name: access.download(repo, name, folder.name), missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _tensors_from_headers(api: hf.HfApi, repo: str, commit: str, entry: str) -> Tensors:
    if not entry.removesuffix(INDEX).endswith(".safetensors"):
        raise CheckpointError(
            f"{repo} has only pickled weights, which cannot be described without downloading them. "
            f"Run `hf download {repo}` first."
        )

    def rows(start: int, stop: int) -> torch.Tensor:
        raise CheckpointError(f"The weights of {repo} have not been downloaded. Run `hf download {repo}` first.")

    files: Mapping[str, Any]
    if entry.startswith(SAFETENSORS):
        files = api.get_safetensors_metadata(repo, revision=commit).files_metadata
    else:
        files = {entry: api.parse_safetensors_file_metadata(repo, entry, revision=commit)}
    headers = {name: info for shard in sorted(files) for name, info in files[shard].tensors.items()}
    specs = {name: spec_of(name, info.dtype, info.shape) for name, info in headers.items()}
    return {name: LazyTensor(spec.shape, spec.dtype, rows) for name, spec in specs.items()}
