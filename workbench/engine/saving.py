"""Saving a loaded model, and writing any checkpoint again in another form or shard size."""

import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from workbench.engine.outputs import Inputs, new_output
from workbench.errors import CheckpointError, ModelError, Notice, some, warn
from workbench.formats.compressed_tensors.consistency import quantization_problems
from workbench.formats.dense import quantization_config, quantized_layers
from workbench.formats.forms import check_options, form_of
from workbench.models.loaded import checkpoint_of
from workbench.models.offload import is_pretrained, unwrapped
from workbench.models.skeleton import build_skeleton
from workbench.quality.verify import Verification, verify
from workbench.storage.lazy import LazyTensor, Tensors, require_finite
from workbench.storage.side_files import write_config
from workbench.storage.source import Checkpoint, as_path, open_checkpoint
from workbench.storage.writer import Shard, ShardWriter, link_weights, linkable_shards, planned_shards
from workbench.units import SHARD_SIZE, parse_size


def repack(
    source_folder: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    save_compressed: bool = True,
    sparse_format: str | None = None,
    safe_serialization: bool = True,
) -> Path:
    """Save a checkpoint folder under a new name. Shards that would come out the same are hard-linked."""
    limit = parse_size(max_shard_size, "max_shard_size")
    check_options(save_compressed, sparse_format)
    checkpoint = open_checkpoint(source_folder)
    if quantization := quantization_config(checkpoint.config):
        problems = quantization_problems(checkpoint.tensors, quantization, quantized_layers(checkpoint))
        Verification(checkpoint.name, list(problems)).require()
    inputs = Inputs.of_folder(checkpoint.folder)
    inputs = inputs.stored_as(max_shard_size=limit, save_compressed=save_compressed, sparse_format=sparse_format)
    with new_output(output_dir, inputs, overwrite=overwrite) as folder:
        notices = write_checkpoint(
            checkpoint,
            folder,
            max_shard_size=limit,
            save_compressed=save_compressed,
            sparse_format=sparse_format,
            safe_serialization=safe_serialization,
            link=True,
        )
        verify(folder, architecture=False, values=False).require()
    warn([*notices, *inputs.notices])
    return Path(output_dir).expanduser()


def shard_layout(
    source_folder: str | os.PathLike[str], max_shard_size: int | str, save_compressed: bool, sparse_format: str | None
) -> list[Shard]:
    """The safetensors files that `repack` would make."""
    limit, checkpoint = parse_size(max_shard_size, "max_shard_size"), open_checkpoint(source_folder)
    tensors = form_of(checkpoint, save_compressed, sparse_format).tensors
    return (tensors == checkpoint.tensors and linkable_shards(checkpoint, limit)) or planned_shards(tensors, limit)


def write_checkpoint(
    checkpoint: Checkpoint,
    folder: Path,
    *,
    max_shard_size: int,
    save_compressed: bool = True,
    sparse_format: str | None = None,
    safe_serialization: bool = True,
    link: bool = False,
) -> list[Notice]:
    """Write the weights and config.json into an existing folder.

    `link` says that the tensors are those of the files in `checkpoint.folder`, which may then be shared.
    """
    form = form_of(checkpoint, save_compressed, sparse_format)
    is_unchanged = link and form.tensors == checkpoint.tensors
    notices = link_weights(checkpoint, folder, max_shard_size, safe_serialization) if is_unchanged else None
    if notices is None:
        notices = write_tensors(form.tensors, folder, max_shard_size, safe_serialization)
    if form.config:
        write_config(folder, form.config)
    if form.off_grid:
        message = (
            f"The weights of {some(sorted(form.off_grid))} did not lie on their quantization grid, and were rounded "
            "to it. If they were changed after compression, compress the model again to get new scales."
        )
        notices.append(Notice("warning", message))
    return [*form.notices, *notices]


def write_tensors(tensors: Tensors, folder: Path, limit: int, safe: bool = True, threads: int = 1) -> list[Notice]:
    """With several `threads`, one tensor is decoded while another is written."""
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

    # Torch's own threads would compete with these for the cores.
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # In a forked process the first such call rebuilds torch's pool, and must come alone.
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        list(pool.map(copy, tensors))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    max_shard_size: int | str = SHARD_SIZE,
    save_compressed: bool = True,
    safe_serialization: bool = True,
    *,
    sparse_format: str | None = None,
    overwrite: bool = False,
    skip_compression_stats: bool = True,
) -> Path:
    """Write any module, plain or compressed, on any devices or offloaded, a slice at a time. Returns the folder.

    `skip_compression_stats` is accepted for llm-compressor's scripts; no statistics are gathered either way.
    """
    limit = parse_size(max_shard_size, "max_shard_size")
    check_options(save_compressed, sparse_format)
    checkpoint = checkpoint_of(model, once=True)
    inputs = Inputs.of_model(model, checkpoint.record)
    inputs = inputs.stored_as(max_shard_size=limit, save_compressed=save_compressed, sparse_format=sparse_format)
    with new_output(folder, inputs, overwrite=overwrite) as partial:
        notices = write_checkpoint(
            replace(checkpoint, folder=None, tensors=_guarded(checkpoint.tensors)),
            partial,
            max_shard_size=limit,
            save_compressed=save_compressed,
            sparse_format=sparse_format,
            safe_serialization=safe_serialization,
        )
        verify(partial, architecture=False, values=False).require()  # The writer has seen every value.
        notices += _misfits(unwrapped(model), partial)
    warn([*notices, *inputs.notices])
    return as_path(folder)


SAVE_OPTIONS = list(inspect.signature(save).parameters)[3:]


def _guarded(tensors: Tensors) -> Tensors:
    """The writer refuses NaN and infinity, but packing would turn them into ordinary codes before it saw them."""

    def guard(key: str, tensor: LazyTensor) -> LazyTensor:
        def rows(start: int, stop: int) -> torch.Tensor:
            require_finite(key, found := tensor.rows(start, stop))
            return found

        return replace(tensor, rows=rows)

    return {key: guard(key, tensor) if f"{key}_scale" in tensors else tensor for key, tensor in tensors.items()}


def _misfits(model: nn.Module, folder: Path) -> list[Notice]:
    """Weights that no longer fit their config are still the user's work, so they are saved, with a warning."""
    try:
        if is_pretrained(model):
            build_skeleton(replace(open_checkpoint(folder), name="This model"), like=model)
    except CheckpointError as error:
        return [Notice("warning", f"Only wb.load_state will load what was saved. {error}")]
    except ModelError:  # A class that we cannot follow says nothing about the files.
        pass
    return []
