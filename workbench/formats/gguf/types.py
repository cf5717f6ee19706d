"""GGUF's types of block: their grids, and how each lies in bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import gguf
import torch

from workbench.formats.blocks import BlockType
from workbench.methods.grid import BlockGrid, Scales
from workbench.storage.lazy import Spec


@dataclass(frozen=True)
class _Fields:
    """Each has a line for every block of the file, which for a K-quant is a superblock."""

    q: torch.Tensor
    """The codes, counted from the lowest."""
    d: torch.Tensor
    """The bytes of the scale, or of the scales' unit."""
    m: torch.Tensor
    """The same of the offset."""
    s: torch.Tensor
    """Each scale as a multiple of its unit, counted from the lowest."""
    t: torch.Tensor
    """The same of the offsets."""


@dataclass(frozen=True)
class GgufType(BlockType):
    layout: Callable[[_Fields], list[torch.Tensor]]
    fallback: str | None = None
    """For a layer whose inputs 256 does not divide."""

    @property
    def width(self) -> int:
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]][0]

    def specs(self, rows: int, columns: int) -> dict[str, Spec]:
        shape = gguf.quant_shape_to_byte_shape((rows, columns), gguf.GGMLQuantizationType[self.name])
        return {"weight": Spec(shape, torch.uint8)}

    def parts(self, codes: torch.Tensor, scales: Scales) -> dict[str, torch.Tensor]:
        grid, rows = self.grid, len(codes)
        found = torch.stack([scales.scale, scales.scale if scales.offset is None else scales.offset])
        units = found if scales.units is None else scales.units
        if grid.block_order:
            order = list(grid.block_order)
            codes, found, units = codes[:, order], found[..., order], units[..., order]
        q = (
            torch.bucketize(codes, torch.tensor(grid.levels, device=codes.device).float())
            if grid.levels
            else codes - grid.low
        )
        found, units = (x.reshape(2, -1, self.width // grid.width) for x in (found, units))
        s, t = ((found / units).round_() - grid.multiples[0]).to(torch.uint8) if grid.multiples else found
        d, m = units[..., :1]
        halves = (x.half().contiguous().view(torch.uint8) for x in (d, -m if grid.multiples else m))
        fields = _Fields(q.to(torch.uint8).reshape(-1, self.width), *halves, s, t)  # type: ignore[call-arg]
        return {"weight": torch.cat(self.layout(fields), 1).view(rows, -1)}


def _packed(values: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """The low `bits` of each value. A `run` of values lies in as many bytes, and the next run in their next bits."""
    runs = (values & (2**bits - 1)).view(len(values), -1, 8 // bits, run)
    octets = runs[:, :, 0].clone()
    for index in range(1, 8 // bits):
        octets |= runs[:, :, index] << index * bits
    return octets.flatten(1)


def _six_bit_pairs(x: _Fields) -> torch.Tensor:
    """Eight scales and eight offsets in twelve bytes."""
    (s, last_s), (t, last_t) = x.s.chunk(2, 1), x.t.chunk(2, 1)
    return torch.cat([s | (last_s >> 4) << 6, t | (last_t >> 4) << 6, last_s & 15 | last_t << 4], 1)


def _grid(bits: int, width: int, offset: bool = False, multiples: tuple[int, int] | None = None) -> BlockGrid:
    return BlockGrid(bits, tile=(1, width), scale_dtype=torch.float16, has_offset=offset, multiples=multiples)


_LEVELS = tuple(gguf.quants.IQ4_NL.kvalues)
_TYPES = (
    GgufType("Q2_K", _grid(2, 16, True, (0, 15)), lambda x: [x.s | x.t << 4, _packed(x.q, 2, 32), x.d, x.m], "IQ4_NL"),
    GgufType(
        "Q3_K",
        _grid(3, 16, False, (-32, 31)),
        lambda x: [_packed(x.q >> 2, 1, 32), _packed(x.q, 2, 32), _packed(x.s, 4, 8), _packed(x.s >> 4, 2, 4), x.d],
        "IQ4_NL",  # llama-quantize takes Q4_0 here, which has the same size and loses more.
    ),
    GgufType(
        "IQ4_XS",
        _grid(4, 32, False, (-32, 31)),
        lambda x: [x.d, _packed(x.s >> 4, 2, 1), _packed(x.s, 4, 1), _packed(x.q, 4, 16)],
        "IQ4_NL",
    ).with_grid(levels=_LEVELS),
    GgufType("IQ4_NL", _grid(4, 32), lambda x: [x.d, _packed(x.q, 4, 16)]).with_grid(levels=_LEVELS),
    GgufType("Q4_0", _grid(4, 32), lambda x: [x.d, _packed(x.q, 4, 16)]),
    GgufType("Q4_K", _grid(4, 32, True, (0, 63)), lambda x: [x.d, x.m, _six_bit_pairs(x), _packed(x.q, 4, 32)], "Q5_0"),
    GgufType("Q4_1", _grid(4, 32, True), lambda x: [x.d, x.m, _packed(x.q, 4, 16)]),
    GgufType("Q5_0", _grid(5, 32), lambda x: [x.d, _packed(x.q >> 4, 1, 1), _packed(x.q, 4, 16)]),
    GgufType(
        "Q5_K",
        _grid(5, 32, True, (0, 63)),
        lambda x: [x.d, x.m, _six_bit_pairs(x), _packed(x.q >> 4, 1, 32), _packed(x.q, 4, 32)],
        "Q5_1",
    ),
    GgufType("Q5_1", _grid(5, 32, True), lambda x: [x.d, x.m, _packed(x.q >> 4, 1, 1), _packed(x.q, 4, 16)]),
    GgufType(
        "Q6_K",
        _grid(6, 16, False, (-128, 127)),
        lambda x: [_packed(x.q, 4, 64), _packed(x.q >> 4, 2, 32), x.s + 128, x.d],  # Bytes wrap round, to int8.
        "Q8_0",
    ),
    GgufType("Q8_0", _grid(8, 32), lambda x: [x.d, x.q + 128]),
)
TYPES = {kind.name: kind for kind in _TYPES}
