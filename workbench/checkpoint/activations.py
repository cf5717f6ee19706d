"""Quantized activations and KV caches, which dense weights alone do not reproduce."""

from workbench.checkpoint.config import Config, quantization_config
from workbench.checkpoint.lazy import Tensors
from workbench.checkpoint.reshaped import RESHAPED
from workbench.checkpoint.source import Checkpoint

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
