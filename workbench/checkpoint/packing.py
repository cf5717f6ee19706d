"""Quantized layers into compressed-tensors' layouts, and the tensors that each layout has."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from workbench.backends import with_float8
from workbench.checkpoint.codes import before_rounding
from workbench.checkpoint.lazy import Spec

_BYTE_PACKED = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized")


def format_of(scheme: Any) -> str:
    """The layout that a compressed-tensors `QuantizationScheme` names, or else the one that its readers expect."""
    from compressed_tensors.compressors.format import infer_module_format

    layout = scheme.format or infer_module_format(torch.nn.Linear, scheme)
    return str(getattr(layout, "value", layout))


def pack(scheme: Any, weight: torch.Tensor, scales: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A layer's stored tensors, by the last part of their names, from weights that lie on the scheme's grid.

    `scales` has `weight_scale` as plain numbers in a float dtype, and `weight_zero_point` and `weight_global_scale`
    where the scheme has them.
    """
    from compressed_tensors.compressors import BaseCompressor

    if scheme.weights.type == "float":
        weight = weight.to(with_float8(weight.device))
    scales = {name: tensor.to(weight.device) for name, tensor in scales.items()}
    compressor = BaseCompressor.get_value_from_registry(format_of(scheme))
    packed = compressor.compress({**scales, "weight": before_rounding(weight, scheme.weights.symmetric)}, scheme)
    return {name: tensor.detach() for name, tensor in packed.items()}


def weight_specs(scheme: Any, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Spec]:
    """What `pack` returns for a layer of this shape, whose scales are in `dtype` unless the scheme says otherwise."""
    args, layout = scheme.weights, format_of(scheme)
    scales = _scale_shape(args, rows, columns)
    narrow_scales = layout in _BYTE_PACKED or layout == "mxfp8-quantized"
    specs = {"weight_scale": Spec(scales, (args.scale_dtype or torch.float8_e4m3fn) if narrow_scales else dtype)}
    if args.strategy == "tensor_group":
        specs["weight_global_scale"] = Spec((1,), torch.float32)
    if not args.symmetric:
        specs["weight_zero_point"] = Spec(scales, torch.int8)
    if layout == "pack-quantized":
        specs["weight_packed"] = Spec((rows, math.ceil(columns * args.num_bits / 32)), torch.int32)
        specs["weight_shape"] = Spec((2,), torch.int64)
        if not args.symmetric and args.strategy in ("group", "channel"):
            specs["weight_zero_point"] = Spec((math.ceil(rows * args.num_bits / 32), scales[1]), torch.int32)
    elif layout in _BYTE_PACKED:
        specs["weight_packed"] = Spec((rows, columns * args.num_bits // 8), torch.uint8)
    else:
        specs["weight"] = Spec((rows, columns), args.pytorch_dtype())
    return specs


def activation_specs(args: Any, prefix: str, dtype: torch.dtype, heads: int = 1) -> dict[str, Spec]:
    """The calibrated tensors of one kind of activation: "input", "output", "k" or "v". Dynamic scales have none."""
    if args is None or args.dynamic is True:
        return {}
    if args.dynamic == "local":
        return {f"{prefix}_global_scale": Spec((1,), torch.float32)}
    shape = (heads, 1, 1) if args.strategy == "attn_head" else (1,)
    zero_point = {} if args.symmetric else {f"{prefix}_zero_point": Spec(shape, torch.int8)}
    return {f"{prefix}_scale": Spec(shape, dtype), **zero_point}


def _scale_shape(args: Any, rows: int, columns: int) -> tuple[int, ...]:
    if args.strategy == "tensor":
        return (1,)
    if args.strategy == "block":
        return math.ceil(rows / args.block_structure[0]), math.ceil(columns / args.block_structure[1])
    return rows, 1 if args.strategy == "channel" else columns // args.group_size
