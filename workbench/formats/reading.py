"""Reading a checkpoint in any format as dense lazy tensors, in which every compressed layer is one `weight`."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from workbench.errors import CheckpointError
from workbench.formats.bitmask import Bitmask
from workbench.formats.blocks import BlockFormat, stored_types
from workbench.formats.compressed_tensors.activations import activation_args, calibrated_tensors
from workbench.formats.compressed_tensors.config import quantization_config, reshapings
from workbench.formats.compressed_tensors.decoding import effective_weight, scale_reader
from workbench.formats.compressed_tensors.format import CompressedTensors
from workbench.formats.compressed_tensors.layers import QuantizedLayer, find_layers
from workbench.formats.config import dense_config, model_dtype, quantization_section, without_tied_head
from workbench.formats.gguf.format import Gguf
from workbench.formats.interface import Audit, Contents, ModelLayout, Reader
from workbench.formats.mlx import Mlx
from workbench.formats.quantized.awq import Awq
from workbench.formats.quantized.base import SourceFormat, SourceWeight
from workbench.formats.quantized.bitsandbytes import BitsAndBytes
from workbench.formats.quantized.fp8 import Fp8
from workbench.formats.quantized.gptq import Gptq
from workbench.formats.quantized.mxfp4 import Mxfp4
from workbench.formats.reshaping import as_held
from workbench.storage.lazy import Tensors
from workbench.storage.source import Checkpoint
from workbench.units import counted

WORKING_FORMAT = CompressedTensors()
"""The format that runs write. A source's codes and scales are kept only in its terms."""

BLOCK_FORMATS: dict[str, BlockFormat] = {each.runtime: each for each in (Gguf(), Mlx())}
"""By the runtime that reads each."""

_SOURCE_FORMATS = (Fp8(), Mxfp4(), Gptq(), Awq(), BitsAndBytes())
READERS: tuple[Reader, ...] = (Bitmask(), WORKING_FORMAT, *BLOCK_FORMATS.values(), *_SOURCE_FORMATS)
"""They decode in this order, since a bitmask can hold quantized codes."""

_FOREIGN_SCALE = re.compile(r"(_scale_inv|[._]scales|\.scale|\.scale_weight|\.SCB|\.absmax|(?<=_proj)_scale)$")


def dense_tensors(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Tensors:
    """Return `matrix_tensors` in the shapes in which the model holds them."""
    return as_held(matrix_tensors(checkpoint, dtype), reshapings(quantization_config(checkpoint.config)))


def matrix_tensors(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Tensors:
    """Return the effective weights, without quantization parameters. Other tensors are the checkpoint's own objects.

    Quantized layers are computed in `dtype`, as transformers does when it loads a model in that dtype.
    """
    contents = _decode(checkpoint, _readers_of(checkpoint), dtype)
    _refuse_foreign_codes(contents.tensors)
    return contents.tensors


def plain_contents(checkpoint: Checkpoint) -> Contents:
    """Return what the checkpoint would hold if it had no trace of compression."""
    tensors = without_tied_head(dense_tensors(checkpoint), checkpoint.config)
    return Contents(tensors, dense_config(checkpoint.config), model_dtype(checkpoint))


def working_contents(checkpoint: Checkpoint) -> Contents:
    """Return the checkpoint with every format but the working one decoded."""
    contents = _decode(checkpoint, [reader for reader in _readers_of(checkpoint) if reader is not WORKING_FORMAT])
    _refuse_foreign_codes(contents.tensors)
    is_dense = block_format_of(checkpoint) or source_format_of(checkpoint)
    return replace(contents, config=dense_config(contents.config)) if is_dense else contents


def quantized_layers(checkpoint: Checkpoint) -> dict[str, QuantizedLayer]:
    """Return the layers whose weights are quantized in the working format, by their keys."""
    return find_layers(working_contents(checkpoint))


def translated_layers(checkpoint: Checkpoint) -> dict[str, QuantizedLayer]:
    """Return the layers in another tool's format whose codes and scales the working format can hold, as it would."""
    return {key: layer for weight in source_weights(checkpoint) for key, layer in weight.translate().items()}


def exact_layers(checkpoint: Checkpoint) -> tuple[dict[str, QuantizedLayer], Tensors]:
    """Return the quantized or translated layers, and tensors that include the weight of each one in fp32."""
    if not source_format_of(checkpoint):
        return quantized_layers(checkpoint), matrix_tensors(checkpoint, torch.float32)
    layers = translated_layers(checkpoint)
    scales = scale_reader(layers, torch.float32)
    return layers, {f"{key}.weight": effective_weight(x, torch.float32, scales, True) for key, x in layers.items()}


def block_format_of(checkpoint: Checkpoint) -> BlockFormat | None:
    """Return the format of a checkpoint that is GGUF or MLX."""
    method = (quantization_section(checkpoint.config) or {}).get("quant_method")
    return next((each for each in BLOCK_FORMATS.values() if method in each.quant_methods), None)


def source_format_of(checkpoint: Checkpoint) -> SourceFormat | None:
    """Return the format of a checkpoint that another tool has quantized in one that Workbench only reads."""
    method = (quantization_section(checkpoint.config) or {}).get("quant_method")
    return next((each for each in READERS if isinstance(each, SourceFormat) and method in each.quant_methods), None)


def source_weights(checkpoint: Checkpoint) -> list[SourceWeight]:
    """Return the weights that are quantized in such a format."""
    reader = source_format_of(checkpoint)
    return reader.weights(_decode(checkpoint, ())) if reader else []


def source_lines(checkpoint: Checkpoint) -> list[str]:
    """Return a line for each way in which those are quantized, such as "224 layers: awq int4 g128"."""
    counts: Counter[str] = Counter()
    for weight in source_weights(checkpoint):
        counts[weight.label] += math.prod(weight.dense.shape[:-2])
    return [f"{counted(count, 'layer')}: {label}" for label, count in counts.most_common()]


def quantization_of(checkpoint: Checkpoint) -> str | None:
    """Return a short name of how the checkpoint's weights are quantized, such as "fp8", or None if they are not."""
    readers = _readers_of(checkpoint)
    if WORKING_FORMAT in readers:
        groups = (quantization_config(checkpoint.config) or {}).get("config_groups", {})
        return WORKING_FORMAT.quant_methods[0] if any(group.get("weights") for group in groups.values()) else None
    if block_format_of(checkpoint) and not stored_types(checkpoint.config):
        return None
    return next((reader.quant_methods[0] for reader in readers if not isinstance(reader, Bitmask)), None)


def rounds_activations(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint quantizes activations or the KV cache."""
    return bool(activation_args(quantization_config(checkpoint.config)))


def activation_tensors(checkpoint: Checkpoint) -> Tensors:
    """Return the calibrated tensors of activations and of the KV cache, such as `input_scale` and `k_scale`."""
    return calibrated_tensors(checkpoint.tensors, quantization_config(checkpoint.config))


def audits(checkpoint: Checkpoint, model: ModelLayout) -> Iterator[Audit]:
    """Yield what each of the checkpoint's readers finds in the tensors that it would be given to decode."""
    readers = _readers_of(checkpoint)
    for position, reader in enumerate(readers):
        yield reader.audit(_decode(checkpoint, readers[:position]), model)


def _readers_of(checkpoint: Checkpoint) -> list[Reader]:
    section = quantization_section(checkpoint.config)
    if section is None:
        return [reader for reader in READERS if any(name.endswith(reader.suffixes) for name in checkpoint.tensors)]
    method = section["quant_method"]
    if readers := [reader for reader in READERS if method in reader.quant_methods]:
        return readers
    known = ", ".join(dict.fromkeys(reader.quant_methods[0] for reader in READERS))
    raise CheckpointError(
        f"This model is quantized with {method or 'an unnamed method'}; only {known} can be read. "
        "Use the model that it was made from."
    )


def _decode(checkpoint: Checkpoint, readers: Sequence[Reader], dtype: torch.dtype | None = None) -> Contents:
    contents = Contents(dict(checkpoint.tensors), checkpoint.config, dtype or model_dtype(checkpoint))
    for reader in readers:
        contents = replace(contents, tensors=reader.decode(contents))
    return contents


def _refuse_foreign_codes(tensors: Tensors) -> None:
    """Raise for another tool's codes that no reader has decoded, since they would pass for weights."""
    for name in tensors:
        if name.endswith(".qweight") and f"{name.removesuffix('.qweight')}.qzeros" in tensors:
            raise CheckpointError(
                f"{name} holds quantized codes, but config.json has no quantization_config that describes them. "
                'Put the settings of quantize_config.json there, with "quant_method": "gptq" or "awq", or use the '
                "model's 16-bit release."
            )
        if not (suffix := _FOREIGN_SCALE.search(name)):
            continue
        stem = name[: suffix.start()]
        for key in (key for key in (stem, f"{stem}.weight", f"{stem}_blocks") if key in tensors):
            holds_codes = tensors[key].dtype.itemsize == 1 or name.endswith(("_scale_inv", ".weight.absmax"))
            if holds_codes and len(tensors[key].shape) > 1:
                raise CheckpointError(
                    f"{key} holds quantized codes, with their scales in {name}, but config.json has no "
                    "quantization_config that describes them. Use the model's 16-bit release."
                )
