"""FP8 weights with a scale for each block, row or matrix, as DeepSeek, Qwen and Mistral release them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from workbench.backends import with_float8
from workbench.formats.codes import widen
from workbench.formats.compressed_tensors.layers import QuantizedLayer, Storage
from workbench.formats.config import Config, is_wide_float, malformed
from workbench.formats.interface import Contents
from workbench.formats.quantized.base import SourceFormat, SourceWeight, damaged, translated
from workbench.formats.quantized.mxfp4 import GROUP, as_factors, e2m1_values, mxfp4_layer
from workbench.formats.reshaping import split_rows, stacked
from workbench.storage.lazy import LazyTensor, Spec, Tensors, computed, in_steps, viewed

Tile = tuple[int, int]
"""The numbers of rows and columns that share a scale."""

_USUAL_BLOCK = (128, 128)
_CODES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_ATTENTION_SCALES = ("output_scale", "kv_scale", "k_scale", "v_scale", "q_scale", "prob_scale")
_FP8 = {"num_bits": 8, "type": "float"}
_CPU = torch.device("cpu")


class Fp8(SourceFormat):
    quant_methods = ("fp8",)

    def find(self, contents: Contents, section: Config) -> Iterator[SourceWeight]:
        tensors, block = contents.tensors, _block_of(section)
        for name, tensor in tensors.items():
            if name.endswith("_scale_inv"):
                codes = tensors.get(name.removesuffix("_scale_inv"))
                if codes is None or codes.dtype not in (*_CODES, torch.int8):
                    found = "is missing" if codes is None else f"holds {codes.dtype}, not FP8 codes"
                    raise damaged(f"The weight that {name} scales {found}")
            elif tensor.dtype in (*_CODES, torch.int8) and len(tensor.shape) > 1:
                yield _weight(contents, name, block)

    def leftovers(self, contents: Contents, weights: list[SourceWeight]) -> set[str]:
        """These are the scales of activations and of the KV cache."""
        endings = tuple(f".{last}" for last in (*_INPUT_SCALES, *_ATTENTION_SCALES))
        of_stacks = {f"{weight.name}_{last}" for weight in weights for last in _INPUT_SCALES}
        return of_stacks | {name for name, x in contents.tensors.items() if name.endswith(endings) and x.numel == 1}


@dataclass(frozen=True)
class _Matrix:
    codes: LazyTensor
    scales: LazyTensor
    """One for each tile. The last tiles of a row or a column may be cut short."""
    shape: tuple[int, int]
    strategy: str
    tile: Tile

    @property
    def is_fp4(self) -> bool:
        """DeepSeek-V4 keeps two FP4 values in each int8 of its experts."""
        return self.codes.dtype == torch.int8

    @property
    def label(self) -> str:
        shared = {"block": "{}x{}".format(*self.tile), "group": f"g{self.tile[1]}"}.get(self.strategy, self.strategy)
        return f"{'fp4' if self.is_fp4 else 'fp8'} {shared}"


def _block_of(section: Config) -> Tile | None:
    match section.get("weight_block_size"):
        case None:
            return None
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise malformed("weight_block_size is not two positive whole numbers")


def _weight(contents: Contents, name: str, block: Tile | None) -> SourceWeight:
    tensors, key = contents.tensors, name.removesuffix(".weight")
    spellings = (f"{name}_scale_inv", f"{name}_scale", f"{key}.scale", f"{key}.qscale_weight")
    scale_name = next((spelling for spelling in spellings if spelling in tensors), None)
    if scale_name is None:
        raise damaged(f"{name} holds {tensors[name].dtype} codes, but {spellings[0]} is missing")
    matrices = _matrices(tensors, name, scale_name, block)
    first, dense = matrices[0], [_decoded(matrix, contents.dtype) for matrix in matrices]
    parts, bits = (name, scale_name), 4 if first.is_fp4 else 8
    if len(tensors[name].shape) > 2:
        return SourceWeight(name, stacked(name, dense), parts, bits, first.label)
    return SourceWeight(name, dense[0], parts, bits, first.label, lambda: _translate(key, first, tensors))


def _matrices(tensors: Tensors, name: str, scale_name: str, block: Tile | None) -> list[_Matrix]:
    """Return a weight's one matrix, or that of each expert in a stack."""
    codes, scales = tensors[name], tensors[scale_name]
    if len(codes.shape) > 3 or not codes.numel:
        raise damaged(f"{name} is {list(codes.shape)}, which is neither a matrix nor a stack of them")
    if not (is_wide_float(scales.dtype) or scales.dtype in _EXPONENTS):
        raise damaged(f"{scale_name} holds {scales.dtype}, not floats or exponents")
    *leading, rows, columns = codes.shape
    shape, count = (rows, columns * (2 if codes.dtype == torch.int8 else 1)), math.prod(leading)
    tilings = _tilings(codes, scales, block)
    for strategy, tile in tilings.items():
        grid = math.ceil(shape[0] / tile[0]), math.ceil(shape[1] / tile[1])
        if _without_ones(scales.shape) == _without_ones((count, *grid)):
            by_tile = viewed(scales, Spec((count * grid[0], grid[1]), scales.dtype))
            pairs = zip(split_rows(codes, count), split_rows(by_tile, count), strict=True)
            return [_Matrix(codes, scales, shape, strategy, tile) for codes, scales in pairs]
    height, width = tilings.get("block", (1, GROUP))
    raise damaged(
        f"{scale_name} has shape {list(scales.shape)}, which is not a scale for each {height} x {width} "
        f"block of {[*leading, *shape]}"
    )


def _tilings(codes: LazyTensor, scales: LazyTensor, block: Tile | None) -> dict[str, Tile]:
    """Return what a scale may be for, by its strategy and the likeliest first. One checkpoint can mix them."""
    if codes.dtype == torch.int8:
        return {"group": (1, GROUP)}
    rows, columns = codes.shape[-2:]
    plain = {"tensor": (rows, columns), "channel": (1, columns)}
    tilings = {"block": block, **plain} if block else {**plain, "block": _USUAL_BLOCK}
    return tilings | ({"group": (1, GROUP)} if scales.dtype in _EXPONENTS else {})


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _decoded(matrix: _Matrix, dtype: torch.dtype) -> LazyTensor:
    """As in transformers, the product is taken in fp32 and then rounded."""
    (height, width), columns = matrix.tile, matrix.shape[1]

    def rows(start: int, stop: int, device: torch.device = _CPU) -> torch.Tensor:
        scales = as_factors(matrix.scales.rows(start // height, math.ceil(stop / height))).to(device)
        scales = scales[torch.arange(start, stop, device=device) // height - start // height]
        codes = matrix.codes.rows_on(start, stop, device)
        values = e2m1_values(codes) if matrix.is_fp4 else widen(codes, torch.float32)
        whole = columns // width
        values[:, : whole * width].unflatten(1, (whole, width)).mul_(scales[:, :whole, None])
        values[:, whole * width :].mul_(scales[:, -1:])
        return values

    def send(start: int, stop: int, device: torch.device) -> torch.Tensor:
        return rows(start, stop, _CPU if matrix.is_fp4 else with_float8(device)).to(dtype).to(device)

    return replace(in_steps(Spec(matrix.shape, dtype), rows, columns), send=send)


def _translate(key: str, matrix: _Matrix, tensors: Tensors) -> dict[str, QuantizedLayer]:
    scales, strategy = matrix.scales, matrix.strategy
    if matrix.is_fp4 and scales.dtype in _EXPONENTS:
        return {key: mxfp4_layer(key, matrix.codes, scales)}
    if matrix.codes.dtype != torch.float8_e4m3fn or matrix.tile == (1, GROUP):
        return {}
    shape = (1,) if strategy == "tensor" else scales.shape
    parts = {"weight": matrix.codes, "weight_scale": _as_floats(scales, shape)}
    weights: Config = _FP8 | {"strategy": strategy}
    inputs: Config | None = _FP8 | {"strategy": "token", "dynamic": True}
    calibrated = next((tensors[name] for last in _INPUT_SCALES if (name := f"{key}.{last}") in tensors), None)
    if strategy == "block":
        weights["block_structure"], width = matrix.tile, matrix.tile[1]
        by_group = _FP8 | {"strategy": "group", "group_size": width, "dynamic": True}
        inputs = None if matrix.shape[1] % width else by_group
    elif calibrated and calibrated.numel == 1:
        inputs, parts["input_scale"] = _FP8 | {"strategy": "tensor"}, _as_floats(calibrated, (1,))
    return {key: translated(key, Storage.BYTES, matrix.shape, parts, weights, inputs)}


def _as_floats(scales: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    dtype = scales.dtype if is_wide_float(scales.dtype) else torch.float32
    return computed(Spec(shape, dtype), lambda: as_factors(scales.read()).to(dtype).reshape(shape))
