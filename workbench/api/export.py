"""`wb.export`: a finished checkpoint as GGUF or MLX, with every weight as it is."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

import torch

from workbench.api.result import Result
from workbench.engine.outputs import Inputs, new_gguf_file, new_output
from workbench.engine.saving import repack, shard_layout
from workbench.errors import CheckpointError, Notice, WorkbenchError, suggest, warn
from workbench.formats.blocks import BlockFormat, BlockType, TextModel
from workbench.formats.reading import BLOCK_FORMATS, block_format_of, matrix_tensors, rounds_activations
from workbench.formats.recoding import Codes, codes_of, exact_type, recoded
from workbench.models.layers import Layer
from workbench.planning.block_output import Target
from workbench.planning.model_info import general_kind, open_model_info
from workbench.quality.verify import verify
from workbench.storage.adapter import with_base
from workbench.storage.side_files import RECORD, is_gguf, without_run
from workbench.storage.source import Checkpoint, as_path
from workbench.storage.writer import Shard
from workbench.units import SHARD_SIZE, parse_size

_BY_NAME = {each.library: each for each in BLOCK_FORMATS.values()}
_GGUF_PRESETS = {2: "q2_k", 3: "q3_k_m", 4: "q4_k_m", 5: "q5_k_m", 6: "q6_k", 8: "q8_0"}


def export(
    source: Any,
    output: str | os.PathLike[str],
    format: str | None = None,
    *,
    overwrite: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
) -> Path:
    """Write a Result, a folder, a Hub id or a loaded model for llama.cpp or MLX, and return the path.

    Quantized layers keep their codes and scales. If the format cannot hold those, the error names the preset to run.

    Args:
        output: a folder, or the name of a .gguf file.
        format: "gguf" or "mlx". A .gguf file needs none.
        max_shard_size: for MLX. A GGUF file is never split.
        base_model: for an adapter, the model to merge it into in place of the one that it names.
    """
    path, limit = as_path(output), parse_size(max_shard_size, "max_shard_size")
    output_format = _format_named(format, path)
    source = source.folder if isinstance(source, Result) else source
    info = open_model_info(with_base(source, base_model), revision, False)
    checkpoint, target = info.skeleton.checkpoint, Target.of(info, output_format)
    if _is_run_in(checkpoint, output_format):
        return repack(source, path, overwrite=overwrite)
    model = _with_same_weights(target)
    output_format.layout(model, limit)  # It raises what writing would raise only later.

    inputs = Inputs.of_model(source, None) if checkpoint.model else Inputs.of_files(checkpoint)
    inputs = replace(inputs, files=without_run(inputs.files))
    extra = output_format.extra_files
    with (
        new_gguf_file(path, inputs, overwrite=overwrite)
        if is_gguf(path)
        else new_output(path, inputs, overwrite=overwrite, to_come=extra)
    ) as draft:
        notices = output_format.write(model, draft, limit)
        verify(draft, values=False).require()  # The writer has seen every value.
    if rounds_activations(checkpoint):
        message = f"{output_format.runtime} gets the same weights, but does not round activations as the source does."
        notices.append(Notice("warning", message))
    if any(kind.grid.scale_dtype.itemsize > info.skeleton.dtype.itemsize for kind in model.types.values()):
        notices.append(Notice("warning", "The scales are exact only in float32, in which MLX then computes."))
    warn([*checkpoint.notices, *target.notices(), *notices])
    return path


def export_layout(folder: Path, format: str, max_shard_size: int | str) -> list[Shard]:
    """The weight files that `export` would write. It reads the scales, and raises what `export` would."""
    target = Target.of(open_model_info(folder, None, False), _BY_NAME[format])
    if _is_run_in(target.info.skeleton.checkpoint, target.format):
        return shard_layout(folder, max_shard_size, True, None)
    return target.format.layout(_with_same_weights(target), parse_size(max_shard_size, "max_shard_size"))


def _is_run_in(checkpoint: Checkpoint, output_format: BlockFormat) -> bool:
    """Whether a run has written the checkpoint in that format, so that it only needs another name."""
    if block_format_of(checkpoint) is not output_format:
        return False
    if checkpoint.folder and (checkpoint.folder / RECORD).is_file():
        return True
    raise CheckpointError(f"{checkpoint.name} is {output_format.title} already. Use it as it is.")


def _format_named(name: object, output: Path) -> BlockFormat:
    spelling = "gguf" if name is None and is_gguf(output) else str(name).strip().lower()
    if spelling not in _BY_NAME:
        near = suggest(spelling, _BY_NAME)
        raise WorkbenchError(f"format={name!r} is no format to export to.{near} Pass 'gguf' or 'mlx' (--format).")
    if is_gguf(output) and spelling != "gguf":
        raise WorkbenchError(f"{output.name} is the name of a GGUF file, but MLX is a folder. Name a folder.")
    return _BY_NAME[spelling]


def _with_same_weights(target: Target) -> TextModel:
    skeleton = target.info.skeleton
    quantized, exact = codes_of(skeleton.checkpoint), matrix_tensors(skeleton.checkpoint, torch.float32)
    stored = {key: tensor for key, tensor in skeleton.weights.items() if key not in skeleton.ties}
    types: dict[Layer, BlockType] = {}
    of_stack: dict[object, BlockType] = {}
    for layer in target.info.layers:
        key = f"{layer.key}.weight"
        if layer.key not in quantized or key not in stored or not target.holds(key):
            continue
        if not target.may_quantize(layer):
            stored[key] = exact[key]
            continue
        if isinstance(codes := quantized[layer.key], int):
            raise _refusal(target, layer, quantized)
        kind = exact_type(codes, target.format, skeleton.dtype)
        if not (kind and (placed := target.fitted(kind, layer))):
            raise _refusal(target, layer, quantized)
        types[layer] = kind = kind.with_grid(block_order=placed.grid.block_order)
        if of_stack.setdefault((layer.block, general_kind(layer)), kind) != kind:
            raise _refusal(target, layer, quantized)
        stored |= {f"{layer.key}.{name}": part for name, part in recoded(exact[key], codes, kind).items()}
    return target.text_model(stored, types)


def _refusal(target: Target, layer: Layer, quantized: Mapping[str, Codes | int]) -> CheckpointError:
    bits = mode(each if isinstance(each, int) else each.bits for each in quantized.values())
    bits = bits if bits in _GGUF_PRESETS else 8
    preset = _GGUF_PRESETS[bits] if target.format.library == "gguf" else f"mlx_{bits}bit"
    return CheckpointError(
        f"{target.format.title} has no type that holds the codes and scales of {layer.name} exactly, and rounding them "
        f"again would lose far more than rounding once. Run the preset {preset} on the original model."
    )
