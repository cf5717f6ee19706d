"""The plain view of any checkpoint: every compressed layer as one lazy `weight`."""

import torch

from workbench.checkpoint.activations import activation_tensors
from workbench.checkpoint.bitmask import without_bitmasks
from workbench.checkpoint.config import dense_config, is_settled, model_dtype, quantization_config
from workbench.checkpoint.decoding import effective_weight, scale_reader
from workbench.checkpoint.layers import WEIGHT_PARTS, QuantizedLayer, quantized_layers
from workbench.checkpoint.lazy import Tensors
from workbench.checkpoint.reshaped import as_held, reshapings
from workbench.checkpoint.source import Checkpoint

__all__ = [
    "QuantizedLayer",
    "activation_tensors",
    "dense_config",
    "dense_tensors",
    "matrix_tensors",
    "model_dtype",
    "quantization_config",
    "quantized_layers",
]


def dense_tensors(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Tensors:
    """`matrix_tensors`, in the shapes in which the model holds them."""
    return as_held(matrix_tensors(checkpoint, dtype), reshapings(quantization_config(checkpoint.config)))


def matrix_tensors(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Tensors:
    """Effective weights without any quantization parameter. Other tensors are the checkpoint's own objects.

    Quantized layers are computed in `dtype`, as transformers does when it loads a model in that dtype. Unpacked ones
    are rounded to their grid; give weights that lie on it already the `quantization_status` "compressed" or
    "decompressed", because the rounding of a "frozen" model, in 16 bits, can move 8-bit weights by a step.
    """
    quantization = quantization_config(checkpoint.config)
    layers = quantized_layers(checkpoint)
    tensors = without_bitmasks(checkpoint.tensors)
    if quantization is None:
        return tensors
    dtype = dtype or model_dtype(checkpoint)
    read_scales, dropped = scale_reader(layers, dtype), activation_tensors(checkpoint, idle=True)
    found = {}
    for name, tensor in tensors.items():
        key, _, part = name.rpartition(".")
        if key in layers and part in ("weight", "weight_packed"):
            found[f"{key}.weight"] = effective_weight(layers[key], dtype, read_scales, is_settled(quantization))
        elif name not in dropped and part not in WEIGHT_PARTS[1:]:
            found[name] = tensor
    return found
