"""Turning a compressed checkpoint into dense weights, which are streamed to a folder or put into a model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from workbench.engine.outputs import Inputs, new_output
from workbench.errors import Notice, WorkbenchError, warn
from workbench.formats.reading import plain_contents, rounds_activations
from workbench.models.adapters.opening import open_source
from workbench.quality.verify import verify
from workbench.storage.adapter import with_base
from workbench.storage.side_files import without_run, write_config
from workbench.storage.writer import write_tensors
from workbench.units import SHARD_SIZE, parse_size

_MOST_THREADS = 4
_ACTIVATIONS_DROPPED = Notice(
    "warning",
    "This checkpoint also quantizes activations or the KV cache. The dense one has the same weights but not that "
    "rounding, so its outputs differ a little. Use wb.load on the compressed checkpoint to keep it.",
)


def decompress(
    folder: str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    model: Any = None,
    *,
    overwrite: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    base_model: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Turn a checkpoint (a folder, a GGUF file or a Hub id) into its effective weights.

    With `output_dir`, writes a plain checkpoint there and returns its path. With `model`, a loaded model of the same
    architecture, puts the weights into it and returns it.

    An adapter gives the merged model. `base_model` replaces the base that it names, and `trust_remote_code` is for a
    base that brings its own code.
    """
    if (output_dir is None) == (model is None):
        raise WorkbenchError("Pass either output_dir, to write a dense checkpoint, or model, to fill a loaded model.")
    limit = parse_size(max_shard_size, "max_shard_size")
    checkpoint = open_source(with_base(folder, base_model), trust_remote_code=trust_remote_code)
    if output_dir is None:
        from workbench.api.load import decompress_into

        decompress_into(model, checkpoint)
        warn(checkpoint.notices)
        return model
    contents = plain_contents(checkpoint)
    inputs = Inputs.of_files(checkpoint)
    inputs = replace(inputs, files=without_run(inputs.files))
    threads = min(max(torch.get_num_threads(), 2), _MOST_THREADS)
    with new_output(output_dir, inputs, overwrite=overwrite) as staging:
        notices = write_tensors(contents.tensors, staging, limit, threads=threads)
        if checkpoint.config:
            write_config(staging, contents.config)
        verify(staging, architecture=False, values=False).require()
    if rounds_activations(checkpoint):
        notices.append(_ACTIVATIONS_DROPPED)
    warn([*checkpoint.notices, *notices, *inputs.notices])
    return Path(output_dir).expanduser()
