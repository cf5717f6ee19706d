"""The settings and the calibrated tensors of quantized activations and KV caches."""

from typing import Any

import torch

from workbench.formats.config import Config
from workbench.storage.lazy import Spec, Tensors


def activation_args(quantization: Config | None) -> dict[str, list[Config]]:
    """Return the settings in use for each kind of activation that is quantized, by the prefix of its tensors."""
    if quantization is None:
        return {}
    groups = quantization["config_groups"].values()
    inputs = [group["input_activations"] for group in groups if group.get("input_activations")]
    outputs = [group["output_activations"] for group in groups if group.get("output_activations")]
    cache = [quantization["kv_cache_scheme"]] if quantization.get("kv_cache_scheme") else []
    # A group that targets an attention module quantizes q, k and v.
    # Early versions of compressed-tensors put the cache's scales on outputs.
    kinds = {"input": inputs, "output": outputs + cache, "q": inputs, "k": cache + inputs, "v": cache + inputs}
    return {kind: args for kind, args in kinds.items() if args}


def calibrated_tensors(tensors: Tensors, quantization: Config | None, with_unused: bool = False) -> Tensors:
    """Return the scales and zero points of activations. `with_unused` adds the zero points of symmetric grids."""
    parts = set()
    for kind, settings in activation_args(quantization).items():
        parts |= {f"{kind}_scale", f"{kind}_global_scale"}
        if with_unused or not all(args.get("symmetric", True) for args in settings):
            parts.add(f"{kind}_zero_point")
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] in parts}


def activation_specs(args: Any, prefix: str, dtype: torch.dtype, heads: int = 1) -> dict[str, Spec]:
    """Return the calibrated parts for one kind of activation: "input", "output", "k" or "v"."""
    if args is None or args.dynamic is True:
        return {}
    if args.dynamic == "local":
        return {f"{prefix}_global_scale": Spec((1,), torch.float32)}
    shape = (heads, 1, 1) if args.strategy == "attn_head" else (1,)
    zero_point = {} if args.symmetric else {f"{prefix}_zero_point": Spec(shape, torch.int8)}
    return {f"{prefix}_scale": Spec(shape, dtype), **zero_point}
