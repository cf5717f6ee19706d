"""Finding a checkpoint's quantized layers, and decoding them bit for bit as compressed-tensors does."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Any

import torch

from workbench.backends import with_float8
from workbench.errors import CheckpointError
from workbench.formats.bitmask import without_bitmasks
from workbench.formats.compressed_tensors.config import (
    Config,
    groups_for,
    is_tied,
    is_wide_float,
    malformed,
    quantization_config,
)
from workbench.storage.lazy import LazyTensor, Spec, Tensors, before_rounding, in_steps, unpack, widen, word_count
from workbench.storage.source import Checkpoint

WEIGHT_PARTS = tuple(
    f"weight{suffix}"
    for suffix in ("", "_packed", "_scale", "_zero_point", "_global_scale", "_shape", "_g_idx", "_codebook")
)
_AGAIN = "Restore the original config.json and weights."
_FOREIGN_SCALE = re.compile(r"(_scale_inv|[._]scales|\.scale|\.scale_weight|\.SCB|\.absmax|(?<=_proj)_scale)$")


class Storage(Enum):
    UNPACKED = "float weights, with their scales beside them"
    BYTES = "an int8 or FP8 code for each weight"
    WORDS = "integers in int32 words"
    WHOLE_WORDS = "integers in int32 words, none of them split between two"
    SMALL_FLOATS = "4-bit or 6-bit floats in bytes"
    CODEBOOK = "indices into small tables"


@dataclass(frozen=True)
class QuantizedLayer:
    key: str
    """Its name in the files, without `.weight`."""
    group_name: str
    group: Config
    """Its config group, which `QuantizationScheme.model_validate` takes."""
    storage: Storage
    shape: tuple[int, int]
    parts: Tensors
    """Its stored tensors among WEIGHT_PARTS, by the last part of their names, with any bitmask expanded."""

    @property
    def args(self) -> Config:
        return self.group["weights"]

    @property
    def cell(self) -> tuple[int, int]:
        """The rows and columns that share one scale."""
        return _cell(self.args, self.shape)

    def scales(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """What `packing.pack` takes as `scales`, and `weight_g_idx` if the groups are not runs of columns."""
        if self.storage is Storage.CODEBOOK:
            return {name: self.parts[name].read() for name in ("weight_scale", "weight_codebook")}
        scale = self.parts["weight_scale"].read()
        if scale.dtype == torch.uint8:
            scale = torch.exp2(scale.float() - 127)
        shape = (1,) if self.args["strategy"] == "tensor" else _grid(self.args, self.shape)
        found = {"weight_scale": scale.to(dtype).reshape(shape)}
        if not self.args["symmetric"]:
            zero = self.parts["weight_zero_point"].read()
            if zero.dtype == torch.int32 and self.storage in (Storage.WORDS, Storage.WHOLE_WORDS) and len(shape) > 1:
                whole = self.storage is Storage.WHOLE_WORDS
                zero = unpack(zero.t(), self.args["num_bits"], shape[0], whole, torch.int8).t()
            found["weight_zero_point"] = zero.reshape(shape).contiguous()
        if "weight_global_scale" in self.parts:
            found["weight_global_scale"] = self.parts["weight_global_scale"].read().float().reshape(1)
        if "weight_g_idx" in self.parts and (order := self.parts["weight_g_idx"].read()).min() >= 0:
            if order.max() >= shape[-1]:
                raise CheckpointError(f"{self.key}.weight_g_idx names groups that have no scale. {_AGAIN}")
            found["weight_g_idx"] = order
        return found


def quantized_layers(checkpoint: Checkpoint) -> dict[str, QuantizedLayer]:
    """Every layer whose weights are quantized, by its key. Raises if its tensors fit no config group."""
    quantization = quantization_config(checkpoint.config)
    _refuse_foreign_codes(checkpoint.tensors)
    parts_of: dict[str, Tensors] = {}
    for name, tensor in without_bitmasks(checkpoint.tensors).items():
        key, _, part = name.rpartition(".")
        if part in WEIGHT_PARTS:
            parts_of.setdefault(key, {})[part] = tensor
    layers = {}
    for key, parts in parts_of.items():
        weight = parts.get("weight")
        has_codes = "weight_packed" in parts or (weight is not None and weight.dtype.itemsize == 1)
        if quantization is None:
            if has_codes and "weight_scale" in parts:
                raise CheckpointError(f"{key} is quantized, but config.json has no quantization_config. {_AGAIN}")
        elif has_codes or (len(parts) > 1 and weight is not None):
            layers[key] = _layer(key, parts, quantization)
        elif weight is None and not (key.endswith("lm_head") and is_tied(checkpoint.config) is not False):
            raise CheckpointError(f"{key} has {', '.join(parts)} but no weights. {_AGAIN}")
    return layers


def _refuse_foreign_codes(tensors: Tensors) -> None:
    """Another tool's codes, in a checkpoint whose config does not say so, would pass for weights."""
    for name in tensors:
        if not (found := _FOREIGN_SCALE.search(name)):
            continue
        stem = name[: found.start()]
        for key in (key for key in (stem, f"{stem}.weight", f"{stem}_blocks") if key in tensors):
            if len(tensors[key].shape) > 1 and (tensors[key].dtype.itemsize == 1 or found[0] == "_scale_inv"):
                raise CheckpointError(
                    f"{key} holds quantized codes, with their scales in {name}, but config.json has no "
                    "quantization_config that describes them. Use the model's 16-bit release."
                )


def _layer(key: str, parts: Tensors, quantization: Config) -> QuantizedLayer:
    if "weight_scale" not in parts:
        raise CheckpointError(f"{key} is quantized, but {key}.weight_scale is missing. {_AGAIN}")
    if "weight" in parts and "weight_packed" in parts:
        raise CheckpointError(f"{key} is stored twice, as weight and as weight_packed. {_AGAIN}")
    reasons = []
    for name in groups_for(key, quantization):
        group = quantization["config_groups"][name]
        try:
            storage, shape = _storage(parts, group["weights"], _is_early(quantization))
            if storage is not Storage.CODEBOOK:
                _check_scales(parts, group["weights"], storage, shape)
        except ValueError as reason:
            reasons.append(f"for {name}, {reason}")
        else:
            return QuantizedLayer(key, name, group, storage, shape, parts)
    reason_text = "; ".join(reasons[:3]) or "none quantizes weights"
    raise CheckpointError(f"The tensors of {key} fit no config group in config.json: {reason_text}. {_AGAIN}")


def _is_early(quantization: Config) -> bool:
    return bool(re.match(r"0\.(\d|1[0-4])\.", str(quantization.get("version"))))


def _storage(parts: Tensors, args: Config, is_early: bool) -> tuple[Storage, tuple[int, int]]:
    """Raises ValueError if the codes cannot be those of `args`."""
    bits, kind = args["num_bits"], args["type"]
    codes = parts.get("weight_packed") or parts["weight"]
    if kind == "codebook":
        return Storage.CODEBOOK, _tiled_shape(parts, args)
    if len(codes.shape) != 2 or not codes.nbytes:
        raise ValueError(f"the weights are {list(codes.shape)}, not a matrix")
    rows, width = codes.shape
    if "weight" in parts:
        if is_wide_float(codes.dtype) and (kind == "int" or (kind == "float" and bits in (4, 6, 8))):
            return Storage.UNPACKED, (rows, width)
        if bits <= 8 and codes.dtype == {"int": torch.int8, "float": torch.float8_e4m3fn}.get(kind):
            return Storage.BYTES, (rows, width)
    elif kind == "float" and bits in (4, 6) and codes.dtype == torch.uint8:
        return Storage.SMALL_FLOATS, (rows, width * 8 // bits)
    elif kind == "int" and bits <= 8 and codes.dtype == torch.int32:
        if "weight_shape" not in parts or parts["weight_shape"].shape != (2,):
            raise ValueError("weight_shape is missing or is not two numbers")
        height, columns = map(int, parts["weight_shape"].read())
        # The two packings differ in size for all but the narrowest layers; there the version decides.
        for whole in (is_early, not is_early):
            if codes.shape == (height, word_count(columns, bits, whole)):
                return Storage.WHOLE_WORDS if whole and 32 % bits else Storage.WORDS, (rows, columns)
        raise ValueError(f"weight_packed of {list(codes.shape)} does not hold {[height, columns]} at {bits} bits")
    raise ValueError(f"{codes.dtype} does not hold {bits}-bit {kind} weights")


def _tiled_shape(parts: Tensors, args: Config) -> tuple[int, int]:
    tiles = parts["weight_scale"].shape[:2]
    if len(tiles) != 2 or "weight_codebook" not in parts or parts["weight_codebook"].shape[:2] != tiles:
        raise ValueError("weight_codebook is missing or misshapen")
    height, width = _cell(args, (0, 0))
    shape = tiles[0] * height, tiles[1] * width
    if (parts["weight"].shape != shape) if "weight" in parts else (parts["weight_packed"].shape[:2] != tiles):
        raise ValueError(f"the weights are not {list(tiles)} tiles")
    return shape


def _check_scales(parts: Tensors, args: Config, storage: Storage, shape: tuple[int, int]) -> None:
    grid = _grid(args, shape)
    shapes = {grid, *([grid[:1]] if grid[1] == 1 else []), *([()] if grid == (1, 1) else [])}
    scale = parts["weight_scale"]
    if scale.shape not in shapes or not (scale.dtype.is_floating_point or scale.dtype == torch.uint8):
        raise ValueError(f"weight_scale should be {list(grid)}, not {scale.dtype} {list(scale.shape)}")
    if not args["symmetric"]:
        zero = parts.get("weight_zero_point")
        in_words = storage in (Storage.WORDS, Storage.WHOLE_WORDS) and args["strategy"] != "tensor"
        if zero is not None and zero.dtype == torch.int32 and in_words:
            shapes = {(word_count(grid[0], args["num_bits"], storage is Storage.WHOLE_WORDS), grid[1])}
        if zero is None or zero.shape not in shapes:
            raise ValueError("weight_zero_point is missing or misshapen")
    elif "weight_zero_point" in parts and parts["weight_zero_point"].read().float().any():
        raise ValueError("symmetric weights have a weight_zero_point")
    if args["strategy"] == "tensor_group" and math.prod(getattr(parts.get("weight_global_scale"), "shape", [0])) != 1:
        raise ValueError("weight_global_scale is missing or misshapen")
    if "weight_g_idx" in parts and parts["weight_g_idx"].shape != shape[1:]:
        raise ValueError("weight_g_idx does not have an entry for each column")


def _cell(args: Config, shape: tuple[int, int]) -> tuple[int, int]:
    match args["strategy"]:
        case "tensor":
            return shape
        case "channel":
            return 1, shape[1]
        case "group" | "tensor_group":
            return 1, args["group_size"]
        case "block":
            height, width = args["block_structure"]
            return height, width
    raise ValueError(f"the strategy {args['strategy']!r} is unknown")


def _grid(args: Config, shape: tuple[int, int]) -> tuple[int, int]:
    height, width = _cell(args, shape)
    return math.ceil(shape[0] / height), math.ceil(shape[1] / width)


# A quantized layer's effective weights, bit for bit as compressed-tensors computes them.
#
# Integers and FP8 are decoded here, because importing that library takes longer than decoding a 1B model.


Scales = Mapping[str, torch.Tensor]
ScaleReader = Callable[[str], Scales]
_FP8_MAX = 448
_CPU = torch.device("cpu")


def scale_reader(layers: Mapping[str, QuantizedLayer], dtype: torch.dtype) -> ScaleReader:
    """A layer's scales by its key. Only those of the layers now being read stay in memory."""
    return lru_cache(maxsize=8)(lambda key: layers[key].scales(dtype))


def effective_weight(layer: QuantizedLayer, dtype: torch.dtype, read_scales: ScaleReader, settled: bool) -> LazyTensor:
    """`settled` says that unpacked weights are meant to lie on the grid already, so rounding must not move them."""

    def rows(start: int, stop: int, device: torch.device = _CPU) -> torch.Tensor:
        if layer.storage is Storage.CODEBOOK:
            return _from_codebooks(layer, start, stop)
        if layer.storage is Storage.SMALL_FLOATS or (layer.storage is Storage.BYTES and _has_exponent_scales(layer)):
            return _from_microscaled(layer, start, stop, device)
        scales = {x: part.to(device) for x, part in scales_of_rows(layer, read_scales(layer.key), start, stop).items()}
        if layer.storage is not Storage.UNPACKED:
            return _dequantize(layer, _codes(layer, start, stop, dtype, device), scales)
        weight = layer.parts["weight"].rows_on(start, stop, device).to(dtype)
        if settled and dtype.itemsize < 4:
            weight = before_rounding(weight, layer.args["symmetric"])
        return _round(layer, weight, scales)

    def send(start: int, stop: int, device: torch.device) -> torch.Tensor:
        return rows(start, stop, device if layer.args["type"] == "int" else with_float8(device)).to(device, dtype)

    return replace(in_steps(Spec(layer.shape, dtype), rows, layer.shape[1]), send=send)


def scales_of_rows(layer: QuantizedLayer, scales: Scales, start: int, stop: int) -> dict[str, torch.Tensor]:
    """The same, with one row of scales and zero points for each row of weights."""
    found, height = dict(scales), layer.cell[0]
    index = slice(start, stop) if height == 1 else torch.arange(start, stop, device="cpu") // height
    for name in found.keys() & {"weight_scale", "weight_zero_point"}:
        found[name] = torch.atleast_2d(found[name])[index]
    return found


def scheme_of(group: Config) -> Any:
    """A config group as a compressed-tensors `QuantizationScheme`, less what that no longer accepts."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    def current(args: Config | None) -> Config | None:
        known = {*QuantizationArgs.model_fields, "scale_block_structure"} - {"actorder"}  # One field has an alias.
        return args and {key: args[key] for key in args if key in known}

    parts = {part: current(group.get(part)) for part in ("weights", "input_activations", "output_activations")}
    try:
        return QuantizationScheme.model_validate({"targets": group["targets"], **parts})
    except ValueError as error:
        raise malformed(" ".join(str(error).split())) from None


def _has_exponent_scales(layer: QuantizedLayer) -> bool:
    return layer.parts["weight_scale"].dtype == torch.uint8


def _codes(layer: QuantizedLayer, start: int, stop: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if layer.storage is Storage.BYTES:
        return widen(layer.parts["weight"].rows_on(start, stop, device), dtype)
    words = layer.parts["weight_packed"].rows_on(start, stop, device)
    return unpack(words, layer.args["num_bits"], layer.shape[1], layer.storage is Storage.WHOLE_WORDS, dtype)


def _aligned(layer: QuantizedLayer, matrix: torch.Tensor, scales: Scales) -> tuple[Any, Any, Any]:
    """The matrix, its scales and its zero points (or None), in shapes that broadcast."""
    columns, width = layer.shape[1], layer.cell[1]
    scale, zero, order = (scales.get(f"weight_{name}") for name in ("scale", "zero_point", "g_idx"))
    assert scale is not None
    zero = None if zero is None else zero.to(scale.dtype)
    if order is None and columns % width == 0:
        return matrix.unflatten(1, (-1, width)), scale[..., None], None if zero is None else zero[..., None]
    order = torch.arange(columns, device=scale.device) // width if order is None else order
    return matrix, scale[:, order], None if zero is None else zero[:, order]


def _dequantize(layer: QuantizedLayer, codes: torch.Tensor, scales: Scales) -> torch.Tensor:
    """Overwrites `codes`."""
    codes, scale, zero = _aligned(layer, codes, scales)
    return (codes if zero is None else codes.sub_(zero)).mul_(scale).flatten(1)


def _round(layer: QuantizedLayer, weight: torch.Tensor, scales: Scales) -> torch.Tensor:
    """Divides in the dtype of `weight`, and multiplies in that of the scales."""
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

    height = layer.cell[0]
    parts = _band(layer, start // height, math.ceil(stop / height), layer.shape[0] // height)
    tables = parts["weight_codebook"], parts["weight_scale"], scheme_of(layer.group).weights
    if "weight" in parts:
        weight = codebook_fake_quantize(parts["weight"], *tables)
    else:
        weight = codebook_dequantize(parts["weight_packed"], *tables)
    return weight[start % height :][: stop - start]


def _band(layer: QuantizedLayer, first: int, last: int, count: int) -> dict[str, torch.Tensor]:
    """Bands `first` to `last` of each stored tensor, cut into `count` along its first dimension; vectors whole."""
    return {
        name: part.rows(first * part.height // count, last * part.height // count).reshape(-1, *part.shape[1:])
        if len(part.shape) > 1
        else part.read()
        for name, part in layer.parts.items()
    }
