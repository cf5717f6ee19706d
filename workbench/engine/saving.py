"""Saving a loaded model."""

import inspect
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from workbench.checkpoint.finite import require_finite
from workbench.checkpoint.forms import check_options
from workbench.checkpoint.lazy import LazyTensor, Tensors
from workbench.checkpoint.source import as_path, open_checkpoint
from workbench.engine.outputs import Inputs, new_output
from workbench.engine.repack import write_checkpoint
from workbench.errors import CheckpointError, ModelError, Notice, warn
from workbench.models.live import checkpoint_of
from workbench.models.offload import is_pretrained, unwrapped
from workbench.models.skeleton import build_skeleton
from workbench.quality.verify import verify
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
