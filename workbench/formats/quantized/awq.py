"""AWQ in its GEMM layout: each int32 word holds the 4-bit codes of eight outputs for one input."""

from collections.abc import Iterator

import torch

from workbench.errors import CheckpointError
from workbench.formats.codes import unpack
from workbench.formats.config import Config
from workbench.formats.interface import Contents
from workbench.formats.quantized.base import SourceFormat, SourceWeight, part, unsupported
from workbench.formats.quantized.integers import Decoder, IntegerLayer, group_size_of, scales_of, settings_of, words_of
from workbench.storage.lazy import Tensors

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble in which each of a word's outputs is."""


class Awq(SourceFormat):
    quant_methods = ("awq",)

    def find(self, contents: Contents, section: Config) -> Iterator[SourceWeight]:
        _require_gemm(section)
        decoder = Decoder(contents.dtype)
        for name in contents.tensors:
            key, _, last = name.rpartition(".")
            if last == "qweight":
                yield decoder.weight(_layer(contents.tensors, key, settings_of(section, key), decoder), "awq")
            elif last == "qzeros":
                part(contents.tensors, f"{key}.qweight")
            elif last == "scales" and len(contents.tensors[name].shape) < 2:
                raise CheckpointError(
                    f"This model divides an activation by {name} as it runs, so its weights mean nothing alone. "
                    "Use the model that it was made from."
                )


def _require_gemm(section: Config) -> None:
    for setting in ("version", "format", "checkpoint_format"):
        if (layout := str(section.get(setting) or "gemm").lower()) != "gemm":
            raise unsupported(f"AWQ in the layout {layout}", "gemm")
    if str(section.get("backend")).lower() == "llm-awq":
        raise unsupported("AWQ in the layout llm-awq", "gemm")


def _layer(tensors: Tensors, key: str, settings: Config, decoder: Decoder) -> IntegerLayer:
    if (bits := settings.get("bits", 4)) != 4:
        raise unsupported(f"AWQ with {bits!r} bits", "4 bits")
    codes = words_of(tensors, f"{key}.qweight")
    rows, columns = 8 * codes.width, codes.height
    group = group_size_of(settings.get("group_size", 128), columns)
    groups = -(-columns // group)
    scales, zeros = scales_of(tensors, key, (groups, rows)), words_of(tensors, f"{key}.qzeros", (groups, codes.width))

    def zero_points() -> torch.Tensor:
        return unpack(zeros.read(), 4, rows, False, torch.int8).unflatten(1, (-1, 8))[..., _PLACES].flatten(1)

    words = decoder.columns_as_rows(codes, (rows, -(-columns // 8)), _by_output)
    return IntegerLayer(key, 4, group, words, columns, scales, zero_points)


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """Return a row of words for each output, from a row for each input."""
    octets = torch.nn.functional.pad(words, (0, 0, 0, -len(words) % 8)).view(torch.uint8)
    even, odd = octets[0::2], octets[1::2]
    by_nibble = ((even & 0x0F) | (odd << 4)), ((even >> 4) | (odd & 0xF0))
    outputs = torch.stack([pairs.T.contiguous() for pairs in by_nibble], dim=1).view(-1, 8, len(even))
    return outputs[:, _PLACES].flatten(0, 1).view(torch.int32)
