"""A checkpoint's quantized layers: which config group each belongs to, and in which layout it is stored."""

import math
import re
from dataclasses import dataclass
from enum import Enum

import torch

from workbench.checkpoint.bitmask import without_bitmasks
from workbench.checkpoint.codes import unpack, word_count
from workbench.checkpoint.config import Config, is_tied, is_wide_float, quantization_config
from workbench.checkpoint.lazy import Tensors
from workbench.checkpoint.source import Checkpoint
from workbench.checkpoint.targets import groups_for
from workbench.errors import CheckpointError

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
