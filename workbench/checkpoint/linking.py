"""Sharing a checkpoint's shards with a second folder, where writing them again would change nothing."""

import os
from pathlib import Path

from workbench.checkpoint.finite import require_all_finite
from workbench.checkpoint.names import INDEX, SAFETENSORS
from workbench.checkpoint.shards import read_shard, weight_files
from workbench.checkpoint.source import Checkpoint
from workbench.checkpoint.writer import Shard, shard_count, shard_paths, too_large_notice, write_index
from workbench.errors import Notice


def linkable_shards(checkpoint: Checkpoint, max_shard_size: int) -> list[Shard] | None:
    """The checkpoint's own shards, if they are as asked."""
    source = checkpoint.folder
    if source is None:
        return None
    entry, *names = weight_files(source)
    shards = [
        Shard(name, (source / name).stat().st_size, tuple(read_shard(source / name))) for name in names or [entry]
    ]
    are_usual = [shard.name for shard in shards] == [path.name for path in shard_paths(Path(SAFETENSORS), len(shards))]
    if not are_usual or any(shard.bytes > max_shard_size and len(shard.tensors) > 1 for shard in shards):
        return None
    return shards if len(shards) <= shard_count(checkpoint.tensors, max_shard_size) else None


def link_weights(checkpoint: Checkpoint, folder: Path, max_shard_size: int, safe: bool) -> list[Notice] | None:
    """None, with nothing done, if the shards are not as asked or the file system cannot link them."""
    source, shards = checkpoint.folder, linkable_shards(checkpoint, max_shard_size) if safe else None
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
        write_index(folder / f"{SAFETENSORS}{INDEX}", shard_of, checkpoint.tensors)
    alone = {key: checkpoint.tensors[key] for shard in shards if shard.bytes > max_shard_size for key in shard.tensors}
    return [too_large_notice(alone, max_shard_size)] if alone else []
