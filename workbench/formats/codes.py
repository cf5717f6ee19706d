"""Quick conversions between quantized codes, as they are packed into words and bytes, and floats."""

import math
from functools import lru_cache

import numpy as np
import torch

from workbench.storage.values import raw


def word_count(count: int, bits: int, whole: bool) -> int:
    """Return how many int32 words hold `count` values. With `whole`, no value is split between two words."""
    return math.ceil(count / (32 // bits)) if whole else math.ceil(count * bits / 32)


def unpack(words: torch.Tensor, bits: int, count: int, whole: bool, dtype: torch.dtype) -> torch.Tensor:
    """Return the first `count` signed values of each row of int32 words."""
    if not words.is_cpu:
        return _unpack_by_shifts(words, bits, count, whole).to(dtype)
    if 16 % bits == 0:
        return _look_up(_integer_table(bits, dtype), raw(words).view(np.uint16), dtype)[:, :count]
    index, per_word = np.arange(count), 32 // bits
    first_bit = index // per_word * 32 + index % per_word * bits if whole else index * bits
    octets = np.pad(raw(words).view(np.uint8), ((0, 0), (0, 1))).astype(np.uint16)
    windows = (octets[:, :-1] | octets[:, 1:] << 8).take(first_bit // 8, axis=1)
    values = (windows >> (first_bit % 8).astype(np.uint16)) & (2**bits - 1)
    return torch.from_numpy(values.view(np.int16) - 2 ** (bits - 1)).to(dtype)


def widen(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a new matrix in `dtype` from one of int8 or FP8."""
    if not codes.is_floating_point() or not codes.is_cpu or codes.shape[1] % 2:
        return codes.to(dtype)
    return _look_up(_float_table(codes.dtype, dtype), raw(codes).view(np.uint16), dtype)


def look_up_nibbles(pairs: torch.Tensor, levels: torch.Tensor, high_first: bool) -> torch.Tensor:
    """Return a new matrix in fp32 from one of bytes on the CPU, each of which picks two of the 16 `levels`."""
    octets = np.arange(256)
    nibbles = (octets >> 4, octets & 15) if high_first else (octets & 15, octets >> 4)
    table = levels.float().numpy()[np.stack(nibbles, axis=1)].view(np.uint64)
    return _look_up(table, raw(pairs), torch.float32)


def before_rounding(weight: torch.Tensor, symmetric: bool) -> torch.Tensor:
    """Return weights that lie on a grid in fp32, such that the nearest code gives each of them back.

    An asymmetric 8-bit grid can be finer than bf16. Numbers round to a power of two from twice as far above it as
    below, so its nearest code may be one that rounds to its neighbour. The middle of that range has no such code.
    """
    if symmetric or weight.dtype != torch.bfloat16:
        return weight.float()
    is_power_of_two = weight.view(torch.int16) & 0x7F == 0
    return weight.float() * (1 + is_power_of_two.float() / 1024)


def _unpack_by_shifts(words: torch.Tensor, bits: int, count: int, whole: bool) -> torch.Tensor:
    if whole or 32 % bits == 0:
        shifts = torch.arange(0, 32 // bits * bits, bits, dtype=torch.int32, device=words.device)
        values = (words[..., None] >> shifts).flatten(1)[:, :count]
    else:
        first_bit = torch.arange(count, dtype=torch.int32, device=words.device) * bits
        octets = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1)).int()
        values = (octets[:, :-1] | octets[:, 1:] << 8)[:, first_bit // 8] >> first_bit % 8
    return (values & (2**bits - 1)) - 2 ** (bits - 1)


def _look_up(table: np.ndarray, pairs: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Decode two bytes at a time, with a table that has a row of values for each pair of bytes."""
    if (size := table[0].nbytes) <= 8:
        table = table.view(f"u{size}")[:, 0]  # Single numbers are taken faster than rows.
    return torch.from_numpy(table.take(pairs, axis=0, mode="wrap")).view(dtype).flatten(1)


@lru_cache(maxsize=8)
def _integer_table(bits: int, dtype: torch.dtype) -> np.ndarray:
    values = (np.arange(1 << 16)[:, None] >> np.arange(0, 16, bits)) % 2**bits - 2 ** (bits - 1)
    return raw(torch.from_numpy(values).to(dtype))


@lru_cache(maxsize=8)
def _float_table(stored: torch.dtype, dtype: torch.dtype) -> np.ndarray:
    return raw(torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(stored).view(-1, 2).to(dtype))
