"""Decoding quantized layers into effective weights, bit for bit as compressed-tensors computes them.

Integers and FP8 are decoded here, because importing that library takes longer than decoding a 1B model.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from workbench.backends import with_float8
from workbench.formats.codes import before_rounding, unpack, widen
from workbench.formats.compressed_tensors.activations import calibrated_tensors
from workbench.formats.compressed_tensors.config import is_settled, scheme_of
from workbench.formats.compressed_tensors.layers import WEIGHT_PARTS, QuantizedLayer, Storage
from workbench.formats.config import Config
from workbench.formats.interface import Contents
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_steps

ScaleParts = Mapping[str, torch.Tensor]
ScaleReader = Callable[[str], ScaleParts]
_FP8_MAX = 448
_CPU = torch.device("cpu")


def decode(contents: Contents, quantization: Config, layers: Mapping[str, QuantizedLayer]) -> Tensors:
    """Return the tensors with the effective weight of each of `layers`, and without any quantization parameter.

    Unpacked layers are rounded to their grid. Weights that lie on it already need the `quantization_status`
    "compressed" or "decompressed", because a "frozen" model is rounded in 16 bits, which can move 8-bit weights.
    """
    read_scales = scale_reader(layers, contents.dtype)
    of_activations = calibrated_tensors(contents.tensors, quantization, with_unused=True)
    dense = {}
    for name, tensor in contents.tensors.items():
        key, _, part = name.rpartition(".")
        if key in layers and part in ("weight", "weight_packed"):
            weight = effective_weight(layers[key], contents.dtype, read_scales, is_settled(quantization))
            dense[f"{key}.weight"] = weight
        elif name not in of_activations and part not in WEIGHT_PARTS[1:]:
            dense[name] = tensor
    return dense


def scale_reader(layers: Mapping[str, QuantizedLayer], dtype: torch.dtype) -> ScaleReader:
    """Return a function that gives a layer's scales by its key, and keeps only those of the last few in memory."""
    return lru_cache(maxsize=8)(lambda key: layers[key].scales(dtype))


def effective_weight(layer: QuantizedLayer, dtype: torch.dtype, read_scales: ScaleReader, settled: bool) -> LazyTensor:
    """Return the layer's dense weight. With `settled`, unpacked weights lie on the grid, and must not be moved."""

    def rows(start: int, stop: int, device: torch.device = _CPU) -> torch.Tensor:
        if layer.storage is Storage.CODEBOOK:
            return _from_codebooks(layer, start, stop)
        if layer.storage is Storage.SMALL_FLOATS or (layer.storage is Storage.BYTES and _has_exponent_scales(layer)):
            return _from_microscaled(layer, start, stop, device)
        scales = _scales_of_rows(layer, read_scales(layer.key), start, stop, device)
        if layer.storage is not Storage.UNPACKED:
            return _dequantize(layer, _codes(layer, start, stop, dtype, device), scales)
        weight = layer.parts["weight"].rows_on(start, stop, device).to(dtype)
        if settled and dtype.itemsize < 4:
            weight = before_rounding(weight, layer.args["symmetric"])
        return _round(layer, weight, scales)

    def send(start: int, stop: int, device: torch.device) -> torch.Tensor:
        return rows(start, stop, device if layer.args["type"] == "int" else with_float8(device)).to(device, dtype)

    return replace(in_steps(Spec(layer.shape, dtype), rows, layer.shape[1]), send=send)


def _scales_of_rows(
    layer: QuantizedLayer, scales: ScaleParts, start: int, stop: int, device: torch.device
) -> ScaleParts:
    """Return the scales on `device`, with one row of scales and zero points for each row of weights."""
    chosen, height = dict(scales), layer.group_shape[0]
    index = slice(start, stop) if height == 1 else torch.arange(start, stop, device="cpu") // height
    for name in chosen.keys() & {"weight_scale", "weight_zero_point"}:
        chosen[name] = torch.atleast_2d(chosen[name])[index]
    return {name: part.to(device) for name, part in chosen.items()}


def _has_exponent_scales(layer: QuantizedLayer) -> bool:
    return layer.parts["weight_scale"].dtype == torch.uint8


def _codes(layer: QuantizedLayer, start: int, stop: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if layer.storage is Storage.BYTES:
        return widen(layer.parts["weight"].rows_on(start, stop, device), dtype)
    words = layer.parts["weight_packed"].rows_on(start, stop, device)
    return unpack(words, layer.args["num_bits"], layer.shape[1], layer.storage is Storage.WHOLE_WORDS, dtype)


def _aligned(layer: QuantizedLayer, matrix: torch.Tensor, scales: ScaleParts) -> tuple[Any, Any, Any]:
    """Return the matrix, its scales and its zero points (or None) in shapes that broadcast."""
    columns, width = layer.shape[1], layer.group_shape[1]
    scale, zero, order = (scales.get(f"weight_{name}") for name in ("scale", "zero_point", "g_idx"))
    assert scale is not None
    zero = None if zero is None else zero.to(scale.dtype)
    if order is None and columns % width == 0:
        return matrix.unflatten(1, (-1, width)), scale[..., None], None if zero is None else zero[..., None]
    order = torch.arange(columns, device=scale.device) // width if order is None else order
    return matrix, scale[:, order], None if zero is None else zero[:, order]


def _dequantize(layer: QuantizedLayer, codes: torch.Tensor, scales: ScaleParts) -> torch.Tensor:
    """Turn `codes` into weights, in place."""
    codes, scale, zero = _aligned(layer, codes, scales)
    return (codes if zero is None else codes.sub_(zero)).mul_(scale).flatten(1)


def _round(layer: QuantizedLayer, weight: torch.Tensor, scales: ScaleParts) -> torch.Tensor:
    """Round to the grid. As in the library, it divides in the dtype of `weight` and multiplies in the scales'."""
    bits = layer.args["num_bits"]
    if layer.args["type"] == "float" and (bits < 8 or "weight_global_scale" in scales):
        from compressed_tensors.quantization import fake_quantize

        scale, zero, outer = (scales.get(f"weight_{name}") for name in ("scale", "zero_point", "global_scale"))
        return fake_quantize(weight, scale, zero, scheme_of(layer.group).weights, global_scale=outer)
    weight, scale, zero = _aligned(layer, weight, scales)
    codes = weight / scale if zero is None else weight / scale + zero
    if layer.args["type"] == "int":
        codes = codes.clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).round_()
    else:
        codes = codes.clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return _dequantize(layer, codes.flatten(1).to(scale.dtype), scales)


def _from_microscaled(layer: QuantizedLayer, start: int, stop: int, device: torch.device) -> torch.Tensor:
    from compressed_tensors.compressors import BaseCompressor

    kind = f"{'mx' if _has_exponent_scales(layer) else 'nv'}fp{layer.args['num_bits']}"
    layout = f"{kind}-quantized" if layer.storage is Storage.BYTES else f"{kind}-pack-quantized"
    parts = {name: part.to(device) for name, part in _band(layer, start, stop, layer.shape[0]).items()}
    return BaseCompressor.get_value_from_registry(layout).decompress(parts, scheme_of(layer.group))["weight"]


def _from_codebooks(layer: QuantizedLayer, start: int, stop: int) -> torch.Tensor:
    from compressed_tensors.quantization import codebook_dequantize, codebook_fake_quantize

    height = layer.group_shape[0]
    parts = _band(layer, start // height, math.ceil(stop / height), layer.shape[0] // height)
    tables = parts["weight_codebook"], parts["weight_scale"], scheme_of(layer.group).weights
    if "weight" in parts:
        weight = codebook_fake_quantize(parts["weight"], *tables)
    else:
        weight = codebook_dequantize(parts["weight_packed"], *tables)
    return weight[start % height :][: stop - start]


def _band(layer: QuantizedLayer, first: int, last: int, count: int) -> dict[str, torch.Tensor]:
    """Cut each part into `count` bands along its first dimension, and return `first` to `last`. Vectors stay whole."""
    return {
        name: part.rows(first * part.height // count, last * part.height // count).reshape(-1, *part.shape[1:])
        if len(part.shape) > 1
        else part.read()
        for name, part in layer.parts.items()
    }
