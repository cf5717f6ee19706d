"""Packing quantized layers into compressed-tensors' layouts, a few rows at a time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.backends import with_float8
from workbench.formats.compressed_tensors.config import Config
from workbench.formats.compressed_tensors.decoding import QuantizedLayer, ScaleReader, scheme_of
from workbench.storage.lazy import LazyTensor, Spec, Tensors, before_rounding, in_memory, in_steps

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


# A weight on the grid may have been rounded to bf16 once or twice since it was put there.
_ON_GRID = 2**-7


def packing_scheme(group: Config) -> Any:
    """The group's scheme, with the layout that it names, or else the one that readers expect."""
    scheme = scheme_of(group)
    scheme.format = format_of(scheme) if group.get("format") in (None, "dense") else group["format"]
    return scheme


def packed_parts(
    layer: QuantizedLayer, scheme: Any, effective: LazyTensor, read_scales: ScaleReader, off_grid: set[str]
) -> Tensors:
    """The layer's tensors as they are stored. Reading them adds its key to `off_grid` if packing moves its weights."""
    specs = weight_specs(scheme, *layer.shape, effective.dtype)
    main = "weight_packed" if "weight_packed" in specs else "weight"
    height = layer.cell[0] if layer.args["strategy"] == "block" else 1

    def codes(start: int, stop: int) -> torch.Tensor:
        first, last = start // height, math.ceil(stop / height)
        span = first * height, min(last * height, layer.shape[0])
        weight = effective.rows(*span)
        if layer.key not in off_grid and not _is_close(layer.parts["weight"].rows(*span), weight):
            off_grid.add(layer.key)
        scales = {
            name: value[first:last] if value.dim() > 1 else value for name, value in read_scales(layer.key).items()
        }
        return pack(scheme, weight, scales)[main][start - span[0] : stop - span[0]]

    def small(name: str) -> LazyTensor:
        return _deferred(specs[name], lambda: _small_part(name, specs[name], layer, read_scales))

    return {main: in_steps(specs[main], codes, layer.shape[1]), **{name: small(name) for name in specs if name != main}}


def _is_close(found: torch.Tensor, effective: torch.Tensor) -> bool:
    return torch.equal(found, effective) or torch.allclose(found.float(), effective.float(), rtol=_ON_GRID, atol=0)


def _deferred(spec: Spec, compute: Callable[[], torch.Tensor]) -> LazyTensor:
    return LazyTensor(spec.shape, spec.dtype, lambda start, stop: in_memory(compute()).rows(start, stop))


def _small_part(name: str, spec: Spec, layer: QuantizedLayer, read_scales: ScaleReader) -> torch.Tensor:
    from compressed_tensors.compressors.mx_utils import compress_mx_scale
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    if name == "weight_shape":
        return torch.tensor(layer.shape, device="cpu")
    value = read_scales(layer.key)[name]
    if spec.dtype == torch.int32:
        return pack_to_int32(value.to(torch.int8), layer.args["num_bits"], packed_dim=0)
    return compress_mx_scale(value, spec.dtype) if spec.dtype == torch.uint8 else value.to(spec.dtype)
