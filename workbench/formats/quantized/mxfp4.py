"""MXFP4 as GPT-OSS stores its experts: two E2M1 values to a byte, and a power of two for each 32 of them."""

from collections.abc import Iterator

import torch

from workbench.formats.codes import look_up_nibbles
from workbench.formats.compressed_tensors.layers import QuantizedLayer, Storage
from workbench.formats.config import Config
from workbench.formats.interface import Contents
from workbench.formats.quantized.base import SourceFormat, SourceWeight, damaged, part, translated
from workbench.formats.reshaping import Reshaping, split_rows, stacked, transposed
from workbench.storage.lazy import LazyTensor, Spec, in_steps, viewed

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=torch.float32, device="cpu")
_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": GROUP, "scale_dtype": "torch.uint8"}


class Mxfp4(SourceFormat):
    quant_methods = ("mxfp4",)

    def find(self, contents: Contents, section: Config) -> Iterator[SourceWeight]:
        for name, tensor in contents.tensors.items():
            if name.endswith("_blocks"):
                yield _stack(contents, name.removesuffix("_blocks"))
            elif name.endswith("_scales") and tensor.dtype.itemsize == 1:
                part(contents.tensors, f"{name.removesuffix('_scales')}_blocks")


def e2m1_values(pairs: torch.Tensor) -> torch.Tensor:
    """Return the values of a matrix of bytes in fp32."""
    return look_up_nibbles(pairs, _LEVELS, high_first=False)


def as_factors(scales: torch.Tensor) -> torch.Tensor:
    """Return scales in fp32. Bytes are exponents, of which 255 stands for NaN."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def mxfp4_layer(key: str, pairs: LazyTensor, exponents: LazyTensor) -> QuantizedLayer:
    """Return a matrix as compressed-tensors holds it, which is in the same bytes."""
    stored = {"weight_packed": pairs, "weight_scale": exponents}
    parts = {name: viewed(tensor, Spec(tensor.shape, torch.uint8)) for name, tensor in stored.items()}
    return translated(key, Storage.SMALL_FLOATS, (pairs.height, 2 * pairs.width), parts, _WEIGHTS)


def _stack(contents: Contents, name: str) -> SourceWeight:
    names = f"{name}_blocks", f"{name}_scales"
    blocks = contents.tensors[names[0]]
    if blocks.dtype != torch.uint8 or len(blocks.shape) != 4 or blocks.width != GROUP // 2 or not blocks.numel:
        raise damaged(f"{names[0]} is {blocks.dtype} {list(blocks.shape)}, not bytes of [experts, rows, groups, 16]")
    scales = part(contents.tensors, names[1], blocks.shape[:-1])
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise damaged(f"{names[1]} holds {scales.dtype}, not exponents of one byte")
    experts = blocks.shape[0]
    pairs = viewed(blocks, Spec((scales.height, scales.width * GROUP // 2), torch.uint8))
    matrices = list(zip(split_rows(pairs, experts), split_rows(scales, experts), strict=True))

    def translate() -> dict[str, QuantizedLayer]:
        keys = (key.removesuffix(".weight") for key in Reshaping(True, experts).matrices(name))
        return {key: mxfp4_layer(key, *matrix) for key, matrix in zip(keys, matrices, strict=True)}

    dense = stacked(name, [transposed(_decoded(*matrix, contents.dtype)) for matrix in matrices])
    return SourceWeight(name, dense, names, 4, "mxfp4", translate)


def _decoded(pairs: LazyTensor, exponents: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    def rows(start: int, stop: int) -> torch.Tensor:
        groups = e2m1_values(pairs.rows(start, stop)).unflatten(1, (-1, GROUP))
        return groups.mul_(as_factors(exponents.rows(start, stop))[..., None]).flatten(1)

    return in_steps(Spec((pairs.height, 2 * pairs.width), dtype), rows, 2 * pairs.width)
