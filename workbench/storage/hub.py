"""A Hub model's files, all from one commit. A model that is cached costs one request, or none when offline."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hf
import torch
from huggingface_hub import errors

from workbench.errors import SIGN_IN, CheckpointError, WorkbenchError, first_line, refusal
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.safetensors_file import spec_of
from workbench.storage.shards import entry_point, read_index, read_weights
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    CONFIG,
    INDEX,
    RUN_FILES,
    SAFETENSORS,
    entries_among,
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
        return Path(hf.hf_hub_download(repo, name, revision=revision, token=self.token, cache_dir=self.cache_dir))


def fetch(repo: str, revision: str | None, download: bool, access: Access) -> tuple[Path, Tensors]:
    """The folder in the cache, and the tensors. Without `download`, missing weights are only described."""
    cached, api = _cached_folder(repo, revision, access), hf.HfApi(token=access.token)
    if access.local_files_only:
        if cached is None:
            raise CheckpointError(f"{repo!r} is neither a folder nor in the cache. Leave out local_files_only once.")
        return cached, _read_offline(repo, cached)
    with _explained(repo, revision):
        try:
            info = api.model_info(repo, revision=revision, timeout=_LOOKUP_SECONDS)
        except Exception as error:  # Offline, down or no longer allowed: the cache may still serve.
            if cached is None or isinstance(error, errors.RevisionNotFoundError):
                raise
            return cached, _read_offline(repo, cached)
        names = [file.rfilename for file in info.siblings or []]
        entry = entry_point(names, repo)
        if CONFIG not in names:
            raise CheckpointError(f"{repo} has no {CONFIG}, so it is no transformers model. Choose one that is.")
        # Asking by the revision's name records it in the cache, which is how it is found offline.
        is_current = cached is not None and cached.name == info.sha
        folder = cached if cached and is_current else access.download(repo, CONFIG, revision).parent
        indexes = [entry] if entry.endswith(INDEX) else []
        usual = [name for name in names if is_usual_side_file(name) or name in (CARD, BASE_CARD, *RUN_FILES)]
        _download(repo, folder, [*usual, *indexes], access)

        def fetched(name: str) -> Path:
            _download(repo, folder, [name], access)
            return folder / name

        named = loader_files(entries_among(names), fetched)
        _download(repo, folder, [name for name in named if download or not name.endswith(_WEIGHTS)], access)
        shards = sorted(set(read_index(folder / entry).values())) if indexes else [entry]
        if download:
            _download(repo, folder, shards, access)
        elif not all((folder / shard).exists() for shard in shards):
            return folder, _described(api, repo, folder.name, entry)
    return folder, read_weights(folder)


def _cached_folder(repo: str, revision: str | None, access: Access) -> Path | None:
    found = hf.try_to_load_from_cache(repo, CONFIG, revision=revision, cache_dir=access.cache_dir)
    return Path(found).parent if isinstance(found, str) else None


def _read_offline(repo: str, folder: Path) -> Tensors:
    try:
        return read_weights(folder)
    except CheckpointError as error:
        raise CheckpointError(
            f"The Hub cannot be reached, and the cached copy of {repo} is incomplete. Connect and try again. ({error})"
        ) from None


def _download(repo: str, folder: Path, names: list[str], access: Access) -> None:
    missing = [name for name in names if not (folder / name).exists()]
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        list(pool.map(lambda name: access.download(repo, name, folder.name), missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _described(api: hf.HfApi, repo: str, commit: str, entry: str) -> Tensors:
    if not entry.startswith(SAFETENSORS):
        raise CheckpointError(
            f"{repo} has only pickled weights, which cannot be described without downloading them. "
            f"Run `hf download {repo}` first."
        )

    def rows(start: int, stop: int) -> torch.Tensor:
        raise CheckpointError(f"The weights of {repo} have not been downloaded. Run `hf download {repo}` first.")

    files = api.get_safetensors_metadata(repo, revision=commit).files_metadata
    found = {name: info for shard in sorted(files) for name, info in files[shard].tensors.items()}
    specs = {name: spec_of(name, info.dtype, info.shape) for name, info in found.items()}
    return {name: LazyTensor(spec.shape, spec.dtype, rows) for name, spec in specs.items()}


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # The HTTP client's errors share no base class with the library's own.
        # A traceback would show the library's message whole, with any token that it quotes.
        raise CheckpointError(refusal(error, repo) or _failure(error, repo, revision)) from None


def _failure(error: Exception, repo: str, revision: str | None) -> str:
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Name one of its branches or commits."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repo!r} is neither a folder nor a model on the Hub. Check the spelling; if it is private, {SIGN_IN}."
    return (
        f"{repo!r} is not a folder, and could not be fetched from the Hub ({first_line(error)}). "
        "Check the spelling, the connection, HF_HUB_OFFLINE and the space in the cache."
    )
