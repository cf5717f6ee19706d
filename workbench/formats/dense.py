"""The dense view of any checkpoint, in which every compressed layer is one lazy `weight`."""

import torch

from workbench.formats.bitmask import without_bitmasks
from workbench.formats.compressed_tensors.config import (
    RESHAPED,
    Config,
    as_held,
    dense_config,
    is_settled,
    model_dtype,
    quantization_config,
    reshapings,
)
from workbench.formats.compressed_tensors.decoding import (
    WEIGHT_PARTS,
    QuantizedLayer,
    effective_weight,
    quantized_layers,
    scale_reader,
)
from workbench.storage.lazy import Tensors
from workbench.storage.source import Checkpoint

_SUFFIXES = ("scale", "zero_point", "global_scale")


def activation_args(quantization: Config | None) -> dict[str, list[Config]]:
    """The settings in use for each kind of activation, by the prefix of its tensors. Empty if none is quantized."""
    if quantization is None:
        return {}
    inputs, outputs = (
        [group[part] for group in quantization["config_groups"].values() if group.get(part)]
        for part in ("input_activations", "output_activations")
    )
    cache = [quantization["kv_cache_scheme"]] if quantization.get("kv_cache_scheme") else []
    # A group that targets an attention module quantizes q, k and v.
    # Early versions of compressed-tensors put the cache's scales on outputs.
    kinds = {"input": inputs, "output": outputs + cache, "q": inputs, "k": cache + inputs, "v": cache + inputs}
    return {kind: args for kind, args in kinds.items() if args}


def activation_tensors(checkpoint: Checkpoint, idle: bool = False) -> Tensors:
    """Calibrated tensors such as `input_scale` and `k_scale`; with `idle`, the zero points of symmetric grids too."""
    kinds = activation_args(quantization_config(checkpoint.config))
    parts = {
        f"{kind}_{suffix}"
        for kind, settings in kinds.items()
        for suffix in _SUFFIXES
        if idle or suffix != "zero_point" or not all(args.get("symmetric", True) for args in settings)
    }
    return {name: tensor for name, tensor in checkpoint.tensors.items() if name.rpartition(".")[2] in parts}


def activation_only(quantization: Config) -> Config:
    """The quantization_config of the same model with dense weights."""
    # Groups that are left with nothing to do stay, or their layers would fall to a wider target.
    groups = {
        name: {**group, "weights": None, "format": "dense"} for name, group in quantization["config_groups"].items()
    }
    kept = {key: value for key, value in quantization.items() if key not in ("sparsity_config", RESHAPED)}
    return {**kept, "config_groups": groups, "format": "dense", "quantization_status": "compressed"}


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
