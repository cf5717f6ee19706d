"""GPTQ as AutoGPTQ and GPTQModel store it: each output's codes run down a column of int32 words."""

from collections.abc import Iterator

import torch

from workbench.formats.codes import unpack, word_count
from workbench.formats.config import Config, malformed
from workbench.formats.interface import Contents
from workbench.formats.quantized.base import SourceFormat, SourceWeight, damaged, part, unsupported
from workbench.formats.quantized.biases import spurious_biases
from workbench.formats.quantized.integers import Decoder, IntegerLayer, group_size_of, scales_of, settings_of, words_of
from workbench.storage.lazy import LazyTensor, Tensors

_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_ONE_IN_EACH_FIELD = {2: 0x5555_5555, 4: 0x1111_1111, 8: 0x0101_0101}


class Gptq(SourceFormat):
    quant_methods = ("gptq",)
    keeps_pruning = False

    def find(self, contents: Contents, section: Config) -> Iterator[SourceWeight]:
        version, decoder = _version_of(section), Decoder(contents.dtype)
        for name in contents.tensors:
            key, _, last = name.rpartition(".")
            if last == "qweight":
                layer = _layer(contents.tensors, key, settings_of(section, key), version, decoder)
                yield decoder.weight(layer, "gptq")
            elif last in ("qzeros", "g_idx"):
                part(contents.tensors, f"{key}.qweight")

    def leftovers(self, contents: Contents, weights: list[SourceWeight]) -> set[str]:
        return spurious_biases(contents, [weight.name.removesuffix(".weight") for weight in weights])


def _version_of(section: Config) -> int:
    named = section.get("checkpoint_format") or section.get("format") or "gptq"
    layout = "marlin" if section.get("is_marlin_format") else str(named).lower()
    if layout not in _VERSIONS:
        raise unsupported(f"GPTQ in the layout {layout}", " and ".join(_VERSIONS))
    if (words := str(section.get("pack_dtype") or "int32").removeprefix("torch.")) != "int32":
        raise unsupported(f"GPTQ packed into {words}", "int32")
    if rotation := section.get("rotation"):
        raise unsupported(f"GPTQ with a {rotation} rotation, which its loader applies", "GPTQ without one")
    return _VERSIONS[layout]


def _layer(tensors: Tensors, key: str, settings: Config, version: int, decoder: Decoder) -> IntegerLayer:
    bits = settings.get("bits")
    if type(bits) is not int:
        raise malformed(f"bits is {bits!r}, not a whole number")
    if bits not in (2, 3, 4, 8):
        raise unsupported(f"GPTQ with {bits} bits", "2, 3, 4 and 8 bits")
    codes, order = words_of(tensors, f"{key}.qweight"), tensors.get(f"{key}.g_idx")
    if order and (len(order.shape) != 1 or order.dtype.is_floating_point):
        raise damaged(f"{key}.g_idx is {order.dtype} {list(order.shape)}, not a group for each input")
    rows, columns = codes.width, order.height if order else codes.height * 32 // bits
    if codes.height != word_count(columns, bits, whole=False):
        raise damaged(f"{key}.qweight of {list(codes.shape)} does not hold {columns} inputs at {bits} bits")
    group = group_size_of(settings.get("group_size", -1), columns)
    groups = -(-columns // group)
    is_reordered = bool(settings.get("desc_act")) and not settings.get("static_groups") and groups > 1
    if is_reordered:
        part(tensors, f"{key}.g_idx")
    scales = scales_of(tensors, key, (groups, rows))
    zeros = words_of(tensors, f"{key}.qzeros", (groups, word_count(rows, bits, whole=False)))
    return IntegerLayer(
        key=key,
        bits=bits,
        group=group,
        words=decoder.columns_as_rows(codes, (rows, codes.height), _transpose),
        columns=columns,
        scales=scales,
        zeros=lambda: _zero_points(zeros, bits, rows, version),
        order=order,
        is_symmetric=bool(settings.get("sym", True)),
        is_reordered=is_reordered,
    )


def _transpose(words: torch.Tensor) -> torch.Tensor:
    return words.T.contiguous()


def _zero_points(stored: LazyTensor, bits: int, count: int, version: int) -> torch.Tensor:
    """Version 1 stores each less one. Except at 3 bits, GPTQModel subtracts from whole words, so fields borrow."""
    words, middle = stored.read(), 2 ** (bits - 1)
    if version == 1 and bits == 3:
        return (unpack(words, bits, count, False, torch.int8) + middle + 1) % 2**bits - middle
    return unpack(words + _ONE_IN_EACH_FIELD[bits] if version == 1 else words, bits, count, False, torch.int8)
