"""Packing quantized weights into the layouts of compressed-tensors, and converting whole checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from workbench.backends import with_float8
from workbench.errors import some
from workbench.formats.codes import before_rounding
from workbench.formats.compressed_tensors.activations import activation_args, calibrated_tensors
from workbench.formats.compressed_tensors.config import (
    is_settled,
    quantization_config,
    reshapings,
    scheme_of,
    with_quantization,
)
from workbench.formats.compressed_tensors.decoding import ScaleReader, decode, effective_weight, scale_reader
from workbench.formats.compressed_tensors.layers import WEIGHT_PARTS, QuantizedLayer, Storage, find_layers
from workbench.formats.compressed_tensors.runtimes import refuses_config
from workbench.formats.config import Config, dense_config, is_wide_float, without_tied_head
from workbench.formats.interface import Contents
from workbench.formats.reshaping import RESHAPED, as_held
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_memory, in_steps
from workbench.storage.values import only_finite

_BYTE_PACKED = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized")
_ON_GRID = 2**-7
"""A weight on the grid may have been rounded to bf16 once or twice since it was put there."""


def format_of(scheme: Any) -> str:
    """Return the layout that a `QuantizationScheme` names, or else the one that its readers expect."""
    from compressed_tensors.compressors.format import infer_module_format

    layout = scheme.format or infer_module_format(torch.nn.Linear, scheme)
    return str(getattr(layout, "value", layout))


def pack(scheme: Any, weight: torch.Tensor, scales: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return a layer's parts, from weights that lie on the scheme's grid.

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


def packed_zero_points(zero_points: torch.Tensor, bits: int) -> torch.Tensor:
    """Return a layer's signed zero points, which are outputs by groups, in int32 words that run down the outputs."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    return pack_to_int32(zero_points.to(torch.int8), bits, packed_dim=0)


def weight_specs(scheme: Any, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Spec]:
    """Return the specs of what `pack` gives for a layer. Scales are in `dtype` unless the scheme says otherwise."""
    args, layout = scheme.weights, format_of(scheme)
    scales = _scale_shape(args, rows, columns)
    has_narrow_scales = layout in _BYTE_PACKED or layout == "mxfp8-quantized"
    specs = {"weight_scale": Spec(scales, (args.scale_dtype or torch.float8_e4m3fn) if has_narrow_scales else dtype)}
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


def _scale_shape(args: Any, rows: int, columns: int) -> tuple[int, ...]:
    if args.strategy == "tensor":
        return (1,)
    if args.strategy == "block":
        return math.ceil(rows / args.block_structure[0]), math.ceil(columns / args.block_structure[1])
    return rows, 1 if args.strategy == "channel" else columns // args.group_size


def to_dense(contents: Contents) -> Contents:
    """Convert a checkpoint to dense weights, under a config that still rounds activations if the source's does."""
    quantization, layers = quantization_config(contents.config), _layers_to_convert(contents)
    tensors, config = contents.tensors, dense_config(contents.config)
    if quantization is not None:
        tensors = as_held(decode(contents, quantization, layers), reshapings(quantization))
    dense = replace(contents, tensors=without_tied_head(tensors, config), config=config)
    if quantization is None or not activation_args(quantization):
        return dense
    architecture = contents.architecture()
    if architecture and refuses_config(architecture):
        reason = f"transformers cannot load the dense weights of {architecture.model_type} under a quantization_config"
        return dense.with_warning(f"The dense form does not round activations, because {reason}.")

    section = {key: value for key, value in quantization.items() if key not in ("sparsity_config", RESHAPED)}
    # transformers has no place for the scales of experts, whose activations it does not round.
    scales = calibrated_tensors(contents.tensors, quantization)
    tensors = dense.tensors | {key: tensor for key, tensor in scales.items() if ".experts." not in key}
    if any(".experts." in key for key in scales):
        section["ignore"] = [*(section.get("ignore") or ()), r"re:.*\.experts\..*"]
    # Groups that are left with nothing to do stay, or their layers would fall to a wider target.
    groups = {name: {**group, "weights": None, "format": "dense"} for name, group in section["config_groups"].items()}
    return replace(dense, tensors=tensors, config=with_quantization(config, section, tensors, groups))


def to_packed(contents: Contents) -> Contents:
    """Pack the layers whose float weights lie beside their scales. Every other tensor stays the same object."""
    quantization, layers = quantization_config(contents.config), _layers_to_convert(contents)
    tensors, config = contents.tensors, dense_config(contents.config)
    if quantization is None or not (quantization["config_groups"] or quantization.get("kv_cache_scheme")):
        return replace(contents, tensors=without_tied_head(tensors, config), config=config)
    if unpackable := [key for key, layer in layers.items() if _cannot_be_packed(layer)]:
        reason = "use reordered groups (g_idx) or codebooks, which can be read but not packed"
        return to_dense(contents).with_warning(f"The weights are saved dense, because {some(unpackable)} {reason}.")

    quantization.pop("sparsity_config", None)
    groups = None
    if unpacked := {key: layer for key, layer in layers.items() if layer.storage is Storage.UNPACKED}:
        groups = quantization["config_groups"]
        schemes = {name: _packing_scheme(groups[name]) for name in {layer.group_name for layer in unpacked.values()}}
        tensors = _packed_tensors(contents, quantization, unpacked, schemes)
        groups = groups | {name: groups[name] | {"format": scheme.format} for name, scheme in schemes.items()}
    tensors = without_tied_head(tensors, config)
    config = with_quantization(config, quantization, tensors, groups, is_packed_here=bool(unpacked))
    return replace(contents, tensors=tensors, config=config)


def _layers_to_convert(contents: Contents) -> dict[str, QuantizedLayer]:
    """Return the quantized layers, whose float weights raise if they hold NaN or infinity as they are read.

    The shard writer refuses such values too, but rounding would turn them into ordinary codes before it saw them.
    """
    layers = find_layers(contents)
    for key, layer in layers.items():
        if (weight := layer.parts.get("weight")) and is_wide_float(weight.dtype):
            layers[key] = replace(layer, parts=layer.parts | {"weight": only_finite(f"{key}.weight", weight)})
    return layers


def _cannot_be_packed(layer: QuantizedLayer) -> bool:
    if layer.storage is Storage.CODEBOOK:
        return "weight" in layer.parts
    order = layer.parts.get("weight_g_idx")
    return layer.storage is Storage.UNPACKED and order is not None and bool(order.read().min() >= 0)


def _packing_scheme(group: Config) -> Any:
    """Return the group's scheme, with the layout that it names, or else the one that readers expect."""
    scheme = scheme_of(group)
    scheme.format = format_of(scheme) if group.get("format") in (None, "dense") else group["format"]
    return scheme


def _packed_tensors(
    contents: Contents, quantization: Config, layers: Mapping[str, QuantizedLayer], schemes: Mapping[str, Any]
) -> Tensors:
    read_scales = scale_reader(layers, contents.dtype)
    calibrated = partial(calibrated_tensors, contents.tensors, quantization)
    unused = calibrated(with_unused=True).keys() - calibrated().keys()
    tensors: Tensors = {}
    for name, tensor in contents.tensors.items():
        key, _, part = name.rpartition(".")
        if key in layers and part == "weight":
            layer = layers[key]
            effective = effective_weight(layer, contents.dtype, read_scales, is_settled(quantization))
            parts = _packed_parts(layer, schemes[layer.group_name], effective, read_scales, contents.off_grid)
            tensors |= {f"{key}.{last}": value for last, value in parts.items()}
        elif name not in unused and not (key in layers and part in WEIGHT_PARTS):
            tensors[name] = tensor
    return tensors


def _packed_parts(
    layer: QuantizedLayer, scheme: Any, effective: LazyTensor, read_scales: ScaleReader, off_grid: set[str]
) -> Tensors:
    """Return the layer's lazy parts. Reading them adds its key to `off_grid` if packing moves its weights."""
    specs = weight_specs(scheme, *layer.shape, effective.dtype)
    main = "weight_packed" if "weight_packed" in specs else "weight"
    height = layer.group_shape[0] if layer.args["strategy"] == "block" else 1

    def codes(start: int, stop: int) -> torch.Tensor:
        first, last = start // height, math.ceil(stop / height)
        span = first * height, min(last * height, layer.shape[0])
        weight = effective.rows(*span)
        if layer.key not in off_grid and not _is_close(layer.parts["weight"].rows(*span), weight):
            off_grid.add(layer.key)
        scales = {name: part[first:last] if part.dim() > 1 else part for name, part in read_scales(layer.key).items()}
        return pack(scheme, weight, scales)[main][start - span[0] : stop - span[0]]

    def small_rows(name: str, start: int, stop: int) -> torch.Tensor:
        return in_memory(_small_part(name, specs[name], layer, read_scales)).rows(start, stop)

    parts = {main: in_steps(specs[main], codes, layer.shape[1])}
    for name, spec in specs.items():
        parts.setdefault(name, LazyTensor(spec.shape, spec.dtype, partial(small_rows, name)))
    return parts


def _is_close(stored: torch.Tensor, effective: torch.Tensor) -> bool:
    return torch.equal(stored, effective) or torch.allclose(stored.float(), effective.float(), rtol=_ON_GRID, atol=0)


def _small_part(name: str, spec: Spec, layer: QuantizedLayer, read_scales: ScaleReader) -> torch.Tensor:
    from compressed_tensors.compressors.mx_utils import compress_mx_scale

    if name == "weight_shape":
        return torch.tensor(layer.shape, device="cpu")
    value = read_scales(layer.key)[name]
    if spec.dtype == torch.int32:
        return packed_zero_points(value, layer.args["num_bits"])
    return compress_mx_scale(value, spec.dtype) if spec.dtype == torch.uint8 else value.to(spec.dtype)
