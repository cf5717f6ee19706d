"""Writing shards whose layout is fixed beforehand, so that tensors can arrive in any order and in slices."""

import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from workbench.errors import CheckpointError, Notice, some
from workbench.storage import pickle_file, safetensors_file
from workbench.storage.lazy import SLICE_BYTES, LazyTensor, Spec, Tensors, flattened, in_memory
from workbench.storage.shards import read_shard, weight_files
from workbench.storage.side_files import INDEX, PICKLE, SAFETENSORS, write_json
from workbench.storage.source import Checkpoint
from workbench.storage.values import require_all_finite, require_finite
from workbench.units import format_size


class Background:
    """Runs jobs in order on one thread. All are done when its block ends, and their errors are raised there."""

    def __init__(self, most_waiting: int = 2) -> None:
        """`most_waiting` limits the memory that waiting jobs hold."""
        self._most_waiting = most_waiting
        self._pool = ThreadPoolExecutor(1)
        self._jobs: deque[Future[Any]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.wait(self._most_waiting if kind else 0)
        finally:
            self._pool.shutdown(cancel_futures=True)

    def do(self, job: Callable[..., Any], *arguments: Any) -> None:
        self.wait(self._most_waiting - 1)
        self._jobs.append(self._pool.submit(job, *arguments))

    def wait(self, until_left: int = 0) -> None:
        while len(self._jobs) > until_left:
            self._jobs.popleft().result()


@dataclass(frozen=True)
class Shard:
    name: str
    bytes: int
    tensors: tuple[str, ...]


class ShardWriter:
    """Writes tensors into their places. It holds no file open, and several threads may write at once."""

    def __init__(
        self,
        folder: Path,
        specs: Mapping[str, Spec],
        max_shard_size: int,
        safe: bool = True,
        written: Collection[str] | None = None,
    ) -> None:
        """With `written`, it continues safetensors files in which an earlier writer finished those tensors."""
        self.notices: list[Notice] = []
        self._specs = dict(specs)
        self._unwritten = set(specs).difference(written or ())
        self._single = Path(folder) / (SAFETENSORS if safe else PICKLE)
        self._places: dict[str, tuple[Path, int]] = {}
        kind: ModuleType = safetensors_file if safe else pickle_file
        shards = _split(specs, max_shard_size, kind)
        self._paths = _shard_paths(self._single, len(shards))
        too_large = []
        for path, shard in zip(self._paths, shards, strict=True):
            offsets = kind.create(path, shard) if written is None else kind.layout(shard)[1]
            size = path.stat().st_size if written is None else 0
            self._places |= {name: (path, offset) for name, offset in offsets.items()}
            too_large += [name for name in shard if max(size, offsets[name] + shard[name].nbytes) > max_shard_size]
        if too_large:
            self.notices.append(_too_large_notice({name: specs[name] for name in too_large}, max_shard_size))

    def write(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_meta:
            raise CheckpointError(f"{name} is on the meta device and has no values. Load its weights before saving.")
        self.copy(name, in_memory(tensor))

    def copy(self, name: str, lazy: LazyTensor) -> None:
        spec = self._specs.get(name)
        if spec is None or (tuple(spec.shape), spec.dtype) != (lazy.shape, lazy.dtype):
            planned = "no such tensor" if spec is None else f"{spec.dtype} {list(spec.shape)}"
            raise CheckpointError(f"{name} is {lazy.dtype} {list(lazy.shape)}, but {planned} was planned.")
        self._put(name, lazy, 0)
        self._unwritten.discard(name)

    @property
    def written(self) -> set[str]:
        return self._specs.keys() - self._unwritten

    def write_rows(self, name: str, start: int, rows: torch.Tensor) -> None:
        """Write part of a matrix. The matrix counts as written once its last row is."""
        spec, lazy = self._specs[name], in_memory(rows)
        if (lazy.width, lazy.dtype) != (spec.width, spec.dtype) or not 0 <= start <= spec.height - lazy.height:
            raise CheckpointError(f"{name} has no rows of {lazy.dtype} {list(lazy.shape)} from row {start}.")
        self._put(name, lazy, start * spec.width * spec.dtype.itemsize)
        if start + lazy.height == spec.height:
            self._unwritten.discard(name)

    def replace_expert(self, name: str, index: int, matrix: torch.Tensor) -> None:
        """Overwrite one matrix of a 3-D tensor that has been written."""
        spec = self._specs[name]
        lazy = in_memory(matrix.to(spec.dtype))
        if name in self._unwritten or lazy.shape != spec.shape[1:] or not 0 <= index < spec.shape[0]:
            raise CheckpointError(f"{name} has no matrix {index} of {list(lazy.shape)} to replace.")
        self._put(name, lazy, index * lazy.nbytes)

    def _put(self, name: str, lazy: LazyTensor, skipped: int) -> None:
        path, offset = self._places[name]
        offset += skipped
        with path.open("r+b") as file:
            file.seek(offset)
            for rows in lazy.slices() if lazy.nbytes else ():
                flat = flattened(rows)
                require_finite(name, flat)
                file.write(flat.view(torch.uint8).numpy().data)
            if file.tell() != offset + lazy.nbytes:
                raise CheckpointError(f"{name} gave {file.tell() - offset:,} bytes instead of {lazy.nbytes:,}.")

    def uncache(self, name: str) -> None:
        """Start sending a tensor's shard to the disk, and let the system reuse the memory of what has arrived."""
        if sys.platform == "linux":
            with self._places[name][0].open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        if self._unwritten:
            raise CheckpointError(f"The checkpoint is incomplete: {some(sorted(self._unwritten))} never arrived.")
        if len(self._paths) > 1:
            index = self._single.with_name(self._single.name + INDEX)
            _write_index(index, {name: path.name for name, (path, _) in self._places.items()}, self._specs)
        for path in self._paths:
            sync(path)


def write_tensors(tensors: Tensors, folder: Path, limit: int, safe: bool = True, threads: int = 1) -> list[Notice]:
    """Write all the weight files. With several `threads`, one tensor is decoded while another is written."""
    writer = ShardWriter(folder, tensors, limit, safe)
    if threads == 1:
        for name, tensor in tensors.items():
            writer.copy(name, tensor)
    else:
        _copy_in_threads(writer, tensors, threads)
    writer.close()
    return writer.notices


def _copy_in_threads(writer: ShardWriter, tensors: Tensors, threads: int) -> None:
    def copy(name: str) -> None:
        writer.copy(name, tensors[name])
        writer.uncache(name)  # Reusing pages is quicker than filling the page cache with new ones.

    # Once a block of this size has been freed, glibc reuses the pages of smaller ones instead of asking for new ones.
    torch.empty(12 * SLICE_BYTES, dtype=torch.uint8, device="cpu")
    # Torch's own threads would compete with these for the cores.
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # In a forked process the first such call rebuilds torch's pool, and must come alone.
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        list(pool.map(copy, tensors))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)


def _write_index(path: Path, shard_of: Mapping[str, str], specs: Mapping[str, Spec]) -> None:
    total = sum(spec.nbytes for spec in specs.values())
    write_json(path, {"metadata": {"total_size": total}, "weight_map": dict(sorted(shard_of.items()))})
    sync(path)


def stored_bytes(specs: Mapping[str, Spec], max_shard_size: int) -> int:
    """Return the total size of the safetensors shards, headers included."""
    return sum(shard.bytes for shard in planned_shards(specs, max_shard_size))


def planned_shards(specs: Mapping[str, Spec], max_shard_size: int) -> list[Shard]:
    """Return the safetensors files that a ShardWriter would make."""
    shards = _split(specs, max_shard_size, safetensors_file)
    sizes = [len(safetensors_file.layout(shard)[0]) + sum(spec.nbytes for spec in shard.values()) for shard in shards]
    paths = _shard_paths(Path(SAFETENSORS), len(shards))
    return [Shard(path.name, size, tuple(shard)) for path, size, shard in zip(paths, sizes, shards, strict=True)]


def _too_large_notice(specs: Mapping[str, Spec], max_shard_size: int) -> Notice:
    names = some(f"{name} ({format_size(spec.nbytes)})" for name, spec in specs.items())
    limit = format_size(max_shard_size)
    return Notice("note", f"A tensor that does not fit in max_shard_size ({limit}) gets a shard of its own: {names}.")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _split(specs: Mapping[str, Spec], limit: int, kind: ModuleType) -> list[dict[str, Spec]]:
    shards: list[dict[str, Spec]] = [{}]
    used = kind.EMPTY_BYTES
    for name, spec in specs.items():
        size = spec.nbytes + kind.entry_bytes(name, spec, limit)
        if shards[-1] and used + size > limit:
            shards.append({})
            used = kind.EMPTY_BYTES
        shards[-1][name] = spec
        used += size
    return shards


def _shard_paths(single: Path, count: int) -> list[Path]:
    if count == 1:
        return [single]
    return [single.with_stem(f"{single.stem}-{number:05}-of-{count:05}") for number in range(1, count + 1)]


def linkable_shards(checkpoint: Checkpoint, max_shard_size: int) -> list[Shard] | None:
    """Return the checkpoint's own shards if they have the usual names and keep to the limit without being too many."""
    source = checkpoint.folder
    if source is None:
        return None
    entry, *names = weight_files(source)
    shards = [
        Shard(name, (source / name).stat().st_size, tuple(read_shard(source / name))) for name in names or [entry]
    ]
    are_usual = [shard.name for shard in shards] == [path.name for path in _shard_paths(Path(SAFETENSORS), len(shards))]
    if not are_usual or any(shard.bytes > max_shard_size and len(shard.tensors) > 1 for shard in shards):
        return None
    return shards if len(shards) <= len(_split(checkpoint.tensors, max_shard_size, safetensors_file)) else None


def link_weights(checkpoint: Checkpoint, folder: Path, max_shard_size: int) -> list[Notice] | None:
    """Hard-link the checkpoint's shards into `folder`. Returns None, with nothing done, if that is not possible."""
    source, shards = checkpoint.folder, linkable_shards(checkpoint, max_shard_size)
    if source is None or shards is None:
        return None
    try:
        for shard in shards:
            os.link((source / shard.name).resolve(), folder / shard.name)
    except OSError:
        for shard in shards:
            (folder / shard.name).unlink(missing_ok=True)
        return None
    for name, tensor in checkpoint.tensors.items():
        require_all_finite(name, tensor)
    if len(shards) > 1:
        shard_of = {key: shard.name for shard in shards for key in shard.tensors}
        _write_index(folder / f"{SAFETENSORS}{INDEX}", shard_of, checkpoint.tensors)
    alone = {key: checkpoint.tensors[key] for shard in shards if shard.bytes > max_shard_size for key in shard.tensors}
    return [_too_large_notice(alone, max_shard_size)] if alone else []


def link_or_copy(source: Path, copy: Path) -> None:
    try:
        os.link(source.resolve(), copy)
    except OSError:
        shutil.copyfile(source, copy)
