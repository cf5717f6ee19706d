"""Saving a loaded model, and writing any checkpoint again in another format or shard size."""

import inspect
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from workbench.engine.outputs import Inputs, new_gguf_file, new_output
from workbench.errors import CheckpointError, ModelError, Notice, some, warn
from workbench.formats.interface import Contents, ModelLayout
from workbench.formats.output_model import Architecture
from workbench.formats.reading import WORKING_FORMAT, block_format_of, working_contents
from workbench.formats.writing import check_options, format_for
from workbench.models.as_checkpoint import checkpoint_of
from workbench.models.offload import is_pretrained, unwrapped
from workbench.models.skeleton import build_skeleton
from workbench.planning.readers import architecture_of
from workbench.quality.verify import Verification, verify
from workbench.storage.shards import read_shard, weight_files
from workbench.storage.side_files import (
    CONFIG,
    GGUF_FILE,
    INDEX,
    MODELFILE,
    is_gguf,
    is_shard_or_index,
    without_run,
    write_config,
)
from workbench.storage.source import Checkpoint, as_path, open_checkpoint
from workbench.storage.writer import Shard, link_or_copy, link_weights, linkable_shards, planned_shards, write_tensors
from workbench.units import SHARD_SIZE, parse_size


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
    with new_output(folder, inputs, overwrite=overwrite) as staging:
        notices = write_checkpoint(
            checkpoint,
            staging,
            max_shard_size=limit,
            save_compressed=save_compressed,
            sparse_format=sparse_format,
            safe_serialization=safe_serialization,
        )
        verify(staging, architecture=False, values=False).require()  # The writer has seen every value.
        notices += _check_against_class(unwrapped(model), staging)
    warn([*notices, *inputs.notices])
    return as_path(folder)


SAVE_OPTIONS = list(inspect.signature(save).parameters)[3:]


def _check_against_class(model: nn.Module, folder: Path) -> list[Notice]:
    """Weights that no longer fit their config are still the user's work, so they are saved, with a warning."""
    try:
        if is_pretrained(model):
            build_skeleton(replace(open_checkpoint(folder), name="This model"), like=model)
    except CheckpointError as error:
        return [Notice("warning", f"Only wb.load_state will load what was saved. {error}")]
    except ModelError:  # A class that we cannot build says nothing about the files.
        pass
    return []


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
    if _stays_as_it_is(checkpoint, save_compressed, sparse_format):
        return _linked_whole(checkpoint, as_path(output_dir), overwrite)
    # These faults would be carried into the output, so they are reported under the source's name.
    Verification(checkpoint.name, WORKING_FORMAT.audit(working_contents(checkpoint), ModelLayout()).problems).require()
    inputs = Inputs.of_folder(checkpoint.folder)
    if block_format_of(checkpoint):
        inputs = replace(inputs, files=without_run(inputs.files))
    inputs = inputs.stored_as(max_shard_size=limit, save_compressed=save_compressed, sparse_format=sparse_format)
    with new_output(output_dir, inputs, overwrite=overwrite) as staging:
        notices = write_checkpoint(
            checkpoint,
            staging,
            max_shard_size=limit,
            save_compressed=save_compressed,
            sparse_format=sparse_format,
            safe_serialization=safe_serialization,
            link=True,
        )
        verify(staging, architecture=False, values=False).require()
    warn([*notices, *inputs.notices])
    return Path(output_dir).expanduser()


def _stays_as_it_is(checkpoint: Checkpoint, save_compressed: bool, sparse_format: str | None) -> bool:
    """GGUF and MLX have one form. They can only be saved as they are, or dense."""
    return bool(block_format_of(checkpoint)) and save_compressed and not sparse_format


def _linked_whole(checkpoint: Checkpoint, output: Path, overwrite: bool) -> Path:
    source, inputs = checkpoint.folder, Inputs.of_folder(checkpoint.folder)
    assert source
    names = [*weight_files(source), *(name for name in (CONFIG, MODELFILE) if (source / name).is_file())]
    if is_gguf(output) and GGUF_FILE in names:
        names, staging = [GGUF_FILE], new_gguf_file(output, inputs, overwrite=overwrite)
    else:
        staging = new_output(output, inputs, overwrite=overwrite, to_come={MODELFILE}.intersection(names))
    with staging as folder:
        for name in names:
            (link_or_copy if is_shard_or_index(name) else shutil.copyfile)(source / name, folder / name)
    return output


def shard_layout(
    source_folder: str | os.PathLike[str], max_shard_size: int | str, save_compressed: bool, sparse_format: str | None
) -> list[Shard]:
    """Return the safetensors files that `repack` would make."""
    limit, checkpoint = parse_size(max_shard_size, "max_shard_size"), open_checkpoint(source_folder)
    if checkpoint.folder and _stays_as_it_is(checkpoint, save_compressed, sparse_format):
        paths = [checkpoint.folder / name for name in weight_files(checkpoint.folder) if not name.endswith(INDEX)]
        return [
            Shard(x.name, x.stat().st_size, tuple(checkpoint.tensors if is_gguf(x) else read_shard(x))) for x in paths
        ]
    tensors = _converted(checkpoint, save_compressed, sparse_format).tensors
    linked = linkable_shards(checkpoint, limit) if tensors == checkpoint.tensors else None
    return linked or planned_shards(tensors, limit)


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
    contents = _converted(checkpoint, save_compressed, sparse_format)
    may_link = link and safe_serialization and contents.tensors == checkpoint.tensors
    notices = link_weights(checkpoint, folder, max_shard_size) if may_link else None
    if notices is None:
        notices = write_tensors(contents.tensors, folder, max_shard_size, safe_serialization)
    if contents.config:
        write_config(folder, contents.config)
    if contents.off_grid:
        message = (
            f"The weights of {some(sorted(contents.off_grid))} did not lie on their quantization grid, and were "
            "rounded to it. If they were changed after compression, compress the model again to get new scales."
        )
        notices.append(Notice("warning", message))
    return [*contents.notices, *notices]


def _converted(checkpoint: Checkpoint, save_compressed: bool, sparse_format: str | None) -> Contents:
    output_format = format_for(save_compressed, sparse_format)
    return output_format.encode(replace(working_contents(checkpoint), architecture=partial(_architecture, checkpoint)))


def _architecture(checkpoint: Checkpoint) -> Architecture | None:
    try:
        return architecture_of(build_skeleton(checkpoint, like=checkpoint.model))
    except (CheckpointError, ModelError):
        return None
