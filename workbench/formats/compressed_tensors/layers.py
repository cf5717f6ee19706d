"""Finding a checkpoint's quantized layers, and the config group and the storage that each one's tensors fit."""

import math
import re
from dataclasses import dataclass
from enum import Enum

import torch

from workbench.errors import CheckpointError
from workbench.formats.codes import unpack, word_count
from workbench.formats.compressed_tensors.config import closest, quantization_config
from workbench.formats.config import Config, is_tied, is_wide_float
from workbench.formats.interface import Contents
from workbench.methods.grid import Grid, Scales
from workbench.storage.lazy import Tensors

WEIGHT_PARTS = tuple(
    f"weight{suffix}"
    for suffix in ("", "_packed", "_scale", "_zero_point", "_global_scale", "_shape", "_g_idx", "_codebook")
)
_REMEDY = "Restore the original config.json and weights."


class Storage(Enum):
    UNPACKED = "float weights, with their scales beside them"
    BYTES = "an int8 or FP8 code for each weight"
    WORDS = "integers in int32 words"
    WHOLE_WORDS = "integers in int32 words, none of them split between two, as up to compressed-tensors 0.14"
    SMALL_FLOATS = "4-bit or 6-bit floats in bytes"
    CODEBOOK = "indices into small tables"

    @property
    def is_in_words(self) -> bool:
        return self in (Storage.WORDS, Storage.WHOLE_WORDS)


@dataclass(frozen=True)
class QuantizedLayer:
    key: str
    """Its name in the files, without `.weight`."""
    group_name: str
    group: Config
    storage: Storage
    shape: tuple[int, int]
    parts: Tensors
    """Its stored tensors among WEIGHT_PARTS, with any bitmask expanded."""

    @property
    def args(self) -> Config:
        return self.group["weights"]

    @property
    def group_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns that share one scale."""
        return _group_shape(self.args, self.shape)

    def scales(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Return the parts that `encoding.pack` takes, and `weight_g_idx` if the groups are not runs of columns."""
        if self.storage is Storage.CODEBOOK:
            return {name: self.parts[name].read() for name in ("weight_scale", "weight_codebook")}
        scale = self.parts["weight_scale"].read()
        if scale.dtype == torch.uint8:
            scale = torch.exp2(scale.float() - 127)
        shape = (1,) if self.args["strategy"] == "tensor" else _scale_shape(self.args, self.shape)
        scales = {"weight_scale": scale.to(dtype).reshape(shape)}
        if not self.args["symmetric"]:
            zero = self.parts["weight_zero_point"].read()
            if zero.dtype == torch.int32 and self.storage.is_in_words and len(shape) > 1:
                whole = self.storage is Storage.WHOLE_WORDS
                zero = unpack(zero.t(), self.args["num_bits"], shape[0], whole, torch.int8).t()
            scales["weight_zero_point"] = zero.reshape(shape).contiguous()
        if "weight_global_scale" in self.parts:
            scales["weight_global_scale"] = self.parts["weight_global_scale"].read().float().reshape(1)
        if "weight_g_idx" in self.parts and (order := self.parts["weight_g_idx"].read()).min() >= 0:
            if order.max() >= shape[-1]:
                raise CheckpointError(f"{self.key}.weight_g_idx names groups that have no scale. {_REMEDY}")
            scales["weight_g_idx"] = order
        return scales

    def scales_on(self, grid: Grid) -> Scales:
        """Return its scales as the methods hold them. `grid` must be that of its scheme."""
        parts = self.scales(torch.float32)
        zero_point = None if self.args["symmetric"] else torch.atleast_2d(parts["weight_zero_point"]).float()
        return Scales(grid, torch.atleast_2d(parts["weight_scale"]), zero_point, parts.get("weight_global_scale"))


def find_layers(contents: Contents) -> dict[str, QuantizedLayer]:
    """Return every layer whose weights are quantized, by its key. Raises if its tensors fit no config group."""
    quantization = quantization_config(contents.config)
    parts_of: dict[str, Tensors] = {}
    for name, tensor in contents.tensors.items():
        key, _, part = name.rpartition(".")
        if part in WEIGHT_PARTS:
            parts_of.setdefault(key, {})[part] = tensor
    layers = {}
    for key, parts in parts_of.items():
        weight = parts.get("weight")
        has_codes = "weight_packed" in parts or (weight is not None and weight.dtype.itemsize == 1)
        if quantization is None:
            if has_codes and "weight_scale" in parts:
                raise CheckpointError(f"{key} is quantized, but config.json has no quantization_config. {_REMEDY}")
        elif has_codes or (len(parts) > 1 and weight is not None):
            layers[key] = _layer(key, parts, quantization)
        elif weight is None and not (key.endswith("lm_head") and is_tied(contents.config) is not False):
            raise CheckpointError(f"{key} has {', '.join(parts)} but no weights. {_REMEDY}")
    return layers


def _layer(key: str, parts: Tensors, quantization: Config) -> QuantizedLayer:
    if "weight_scale" not in parts:
        raise CheckpointError(f"{key} is quantized, but {key}.weight_scale is missing. {_REMEDY}")
    if "weight" in parts and "weight_packed" in parts:
        raise CheckpointError(f"{key} is stored twice, as weight and as weight_packed. {_REMEDY}")
    is_early = bool(re.match(r"0\.(\d|1[0-4])\.", str(quantization.get("version"))))
    reasons = []
    for name in _likely_groups(key, quantization):
        group = quantization["config_groups"][name]
        try:
            storage, shape = _storage(parts, group["weights"], is_early)
            if storage is not Storage.CODEBOOK:
                _check_scales(parts, group["weights"], storage, shape)
        except ValueError as reason:
            reasons.append(f"for {name}, {reason}")
        else:
            return QuantizedLayer(key, name, group, storage, shape, parts)
    reason_text = "; ".join(reasons[:3]) or "none quantizes weights"
    raise CheckpointError(f"The tensors of {key} fit no config group in config.json: {reason_text}. {_REMEDY}")


def _likely_groups(key: str, quantization: Config) -> list[str]:
    """Return the names of all config groups that quantize weights, the likeliest for this layer first.

    Those that do not match come last, because transformers renames some layers as it loads them.
    """
    groups = {name: group for name, group in quantization["config_groups"].items() if group.get("weights")}
    # Of two groups with the same target, the later one wins.
    latest_first = list(groups)[::-1]
    return sorted(latest_first, key=lambda name: closest(key, groups[name]["targets"]))


def _storage(parts: Tensors, args: Config, is_early: bool) -> tuple[Storage, tuple[int, int]]:
    """Return how the codes are stored, and the shape of the weight. Raises ValueError if they do not fit `args`."""
    bits, kind = args["num_bits"], args["type"]
    codes = parts.get("weight_packed") or parts["weight"]
    if kind == "codebook":
        return Storage.CODEBOOK, _codebook_shape(parts, args)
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


def _codebook_shape(parts: Tensors, args: Config) -> tuple[int, int]:
    tiles = parts["weight_scale"].shape[:2]
    if len(tiles) != 2 or "weight_codebook" not in parts or parts["weight_codebook"].shape[:2] != tiles:
        raise ValueError("weight_codebook is missing or misshapen")
    height, width = _group_shape(args, (0, 0))
    shape = tiles[0] * height, tiles[1] * width
    fits = parts["weight"].shape == shape if "weight" in parts else parts["weight_packed"].shape[:2] == tiles
    if not fits:
        raise ValueError(f"the weights are not {list(tiles)} tiles")
    return shape


def _check_scales(parts: Tensors, args: Config, storage: Storage, shape: tuple[int, int]) -> None:
    wanted = _scale_shape(args, shape)
    shapes: set[tuple[int, ...]] = {wanted}
    if wanted[1] == 1:  # Dimensions of one may be left out.
        shapes |= {wanted[:1], ()} if wanted[0] == 1 else {wanted[:1]}
    scale, zero = parts["weight_scale"], parts.get("weight_zero_point")
    if scale.shape not in shapes or not (scale.dtype.is_floating_point or scale.dtype == torch.uint8):
        raise ValueError(f"weight_scale should be {list(wanted)}, not {scale.dtype} {list(scale.shape)}")
    if not args["symmetric"]:
        if zero and zero.dtype == torch.int32 and storage.is_in_words and args["strategy"] != "tensor":
            shapes = {(word_count(wanted[0], args["num_bits"], storage is Storage.WHOLE_WORDS), wanted[1])}
        if zero is None or zero.shape not in shapes:
            raise ValueError("weight_zero_point is missing or misshapen")
    elif zero and zero.read().float().any():
        raise ValueError("symmetric weights have a weight_zero_point")
    global_scale = parts.get("weight_global_scale")
    if args["strategy"] == "tensor_group" and (global_scale is None or math.prod(global_scale.shape) != 1):
        raise ValueError("weight_global_scale is missing or misshapen")
    if "weight_g_idx" in parts and parts["weight_g_idx"].shape != shape[1:]:
        raise ValueError("weight_g_idx does not have an entry for each column")


def _group_shape(args: Config, shape: tuple[int, int]) -> tuple[int, int]:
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


def _scale_shape(args: Config, shape: tuple[int, int]) -> tuple[int, int]:
    height, width = _group_shape(args, shape)
    return math.ceil(shape[0] / height), math.ceil(shape[1] / width)
