"""Tensors that are read a few rows at a time, and quick scans of their values. A checkpoint is a dict of these."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from workbench.backends import is_on_every_device
from workbench.errors import CheckpointError

STEP_WEIGHTS = 1 << 20
SLICE_BYTES = 2 * STEP_WEIGHTS
"""A slice of 16-bit weights is one step, so it goes from the decoder to the file without a copy."""
DEVICE_SLICE_BYTES = 16 * SLICE_BYTES
"""An accelerator is done with a smaller slice sooner than the host can hand it the next."""

RowsOn = Callable[[int, int, torch.device], torch.Tensor]


@dataclass(frozen=True)
class Spec:
    """A tensor's shape and dtype. It counts as rows of its last dimension; a vector has one element to a row."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1] if len(self.shape) > 1 else self.shape)

    def spans(self, limit: int = SLICE_BYTES) -> Iterator[tuple[int, int]]:
        """Ranges of rows that cover the tensor, each of at most `limit` bytes or else one row."""
        step = max(limit // max(self.width * self.dtype.itemsize, 1), 1)
        return ((start, min(start + step, self.height)) for start in range(0, self.height, step))

    def spans_on(self, device: torch.device) -> Iterator[tuple[int, int]]:
        return self.spans(SLICE_BYTES if device.type == "cpu" else DEVICE_SLICE_BYTES)


@dataclass(frozen=True, eq=False)
class LazyTensor(Spec):
    rows: Callable[[int, int], torch.Tensor]
    """Rows `start` to `stop` as a matrix on the CPU. It may share memory with its origin, so do not write to it."""
    send: RowsOn | None = None
    """The same on an accelerator, where there is a quicker way than through `rows`."""

    # Specs of one shape and dtype are equal, but tensors are not.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def read(self) -> torch.Tensor:
        return self.rows(0, self.height).reshape(self.shape)

    def copy_to(self, target: torch.Tensor) -> torch.Tensor:
        """A slice at a time, into a contiguous tensor of its shape, which is returned."""
        device = target.device if is_on_every_device(self.dtype) else torch.device("cpu")
        for start, stop in self.spans_on(device):
            target.view(self.height, self.width)[start:stop].copy_(self.rows_on(start, stop, device))
        return target

    def rows_on(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        if self.send and device.type != "cpu":
            return self.send(start, stop, device)
        return self.rows(start, stop).to(device)

    def slices(self) -> Iterator[torch.Tensor]:
        return (self.rows(start, stop) for start, stop in self.spans())


Tensors = dict[str, LazyTensor]


def in_memory(tensor: torch.Tensor) -> LazyTensor:
    """A tensor on any device and with any strides; only the rows asked for are ever copied."""
    tensor = tensor.detach()
    spec = Spec(tuple(tensor.shape), tensor.dtype)

    def rows(start: int, stop: int, device: torch.device | str = "cpu") -> torch.Tensor:
        if tensor.dim() <= 2 or tensor.is_contiguous():
            return tensor.reshape(spec.height, spec.width)[start:stop].to(device)
        return tensor[torch.unravel_index(torch.arange(start, stop), tensor.shape[:-1])].to(device)

    return LazyTensor(spec.shape, spec.dtype, rows, rows)


def rows_of(matrix: LazyTensor, rows: range | None) -> LazyTensor:
    """None is all of them."""
    if rows is None:
        return matrix
    return LazyTensor(
        (len(rows), matrix.width),
        matrix.dtype,
        lambda start, stop: matrix.rows(rows.start + start, rows.start + stop),
        lambda start, stop, device: matrix.rows_on(rows.start + start, rows.start + stop, device),
    )


def in_file(path: Path, offset: int, spec: Spec) -> LazyTensor:
    """A contiguous tensor at `offset`. It is read, not mapped: mapped pages would stay in the process's memory."""
    row_bytes = spec.width * spec.dtype.itemsize

    def rows(start: int, stop: int, pinned: bool = False) -> torch.Tensor:
        found = torch.empty(stop - start, spec.width, dtype=spec.dtype, device="cpu", pin_memory=pinned)
        if not found.numel():
            return found
        try:
            with path.open("rb") as file:
                file.seek(offset + start * row_bytes)
                count = file.readinto(found.view(torch.uint8).numpy().data)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}. Was it moved or deleted?") from None
        if count != found.nbytes:
            raise CheckpointError(f"{path} ends early. Download or copy it again.")
        return found

    def send(start: int, stop: int, device: torch.device) -> torch.Tensor:
        if device.type != "cuda":
            return rows(start, stop).to(device)
        with torch.cuda.device(device):  # From pinned memory, one slice is sent while the next is read.
            return rows(start, stop, pinned=True).to(device, non_blocking=True)

    return LazyTensor(spec.shape, spec.dtype, rows, send)


def in_steps(spec: Spec, compute: Callable[[int, int], torch.Tensor], weights_per_row: int) -> LazyTensor:
    """A matrix that is computed a few rows at a time, so that what lies between the steps stays in the CPU's cache."""
    step = max(STEP_WEIGHTS // max(weights_per_row, 1), 1)

    def rows(start: int, stop: int) -> torch.Tensor:
        if 0 < stop - start <= step:
            return compute(start, stop).to(spec.dtype)
        found = torch.empty(stop - start, spec.width, dtype=spec.dtype, device="cpu")
        for first in range(start, stop, step):
            last = min(first + step, stop)
            found[first - start : last - start] = compute(first, last)
        return found

    return LazyTensor(spec.shape, spec.dtype, rows)


def raw(tensor: torch.Tensor) -> np.ndarray:
    """A matrix's bits, as unsigned integers of the same width."""
    unsigned = getattr(torch, f"uint{8 * tensor.dtype.itemsize}")
    return np.ascontiguousarray(tensor.view(unsigned).numpy())


def word_count(count: int, bits: int, whole: bool) -> int:
    """How many int32 words hold `count` values. Up to compressed-tensors 0.14 each value lay `whole` in one word."""
    return math.ceil(count / (32 // bits)) if whole else math.ceil(count * bits / 32)


def unpack(words: torch.Tensor, bits: int, count: int, whole: bool, dtype: torch.dtype) -> torch.Tensor:
    """The first `count` signed values of each row of int32 words."""
    if not words.is_cpu:
        return _shifted_out(words, bits, count, whole).to(dtype)
    if 16 % bits == 0:
        return _look_up(_integer_table(bits, dtype), raw(words).view(np.uint16), dtype)[:, :count]
    index = np.arange(count)
    first_bit = index // (32 // bits) * 32 + index % (32 // bits) * bits if whole else index * bits
    octets = np.pad(raw(words).view(np.uint8), ((0, 0), (0, 1))).astype(np.uint16)
    windows = (octets[:, :-1] | octets[:, 1:] << 8).take(first_bit // 8, axis=1)
    values = (windows >> (first_bit % 8).astype(np.uint16)) & (2**bits - 1)
    return torch.from_numpy(values.view(np.int16) - 2 ** (bits - 1)).to(dtype)


def widen(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A new matrix in `dtype` from one of int8 or FP8."""
    if not codes.is_floating_point() or not codes.is_cpu or codes.shape[1] % 2:
        return codes.to(dtype)
    return _look_up(_float_table(codes.dtype, dtype), raw(codes).view(np.uint16), dtype)


def before_rounding(weight: torch.Tensor, symmetric: bool) -> torch.Tensor:
    """Weights that lie on a grid, in fp32, such that the nearest code gives each of them back.

    An asymmetric 8-bit grid can be finer than bf16. Numbers round to a power of two from twice as far above it as
    below, so its nearest code may be one that rounds to its neighbour. The middle of that range has no such code.
    """
    if symmetric or weight.dtype != torch.bfloat16:
        return weight.float()
    is_power_of_two = weight.view(torch.int16) & 0x7F == 0
    return weight.float() * (1 + is_power_of_two.float() / 1024)


def _shifted_out(words: torch.Tensor, bits: int, count: int, whole: bool) -> torch.Tensor:
    if whole or 32 % bits == 0:
        shifts = torch.arange(0, 32 // bits * bits, bits, dtype=torch.int32, device=words.device)
        values = (words[..., None] >> shifts).flatten(1)[:, :count]
    else:
        first_bit = torch.arange(count, dtype=torch.int32, device=words.device) * bits
        octets = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1)).int()
        values = (octets[:, :-1] | octets[:, 1:] << 8)[:, first_bit // 8] >> first_bit % 8
    return (values & (2**bits - 1)) - 2 ** (bits - 1)


def _look_up(table: np.ndarray, pairs: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(table.take(pairs, axis=0)).view(dtype).flatten(1)


@lru_cache(maxsize=8)
def _integer_table(bits: int, dtype: torch.dtype) -> np.ndarray:
    values = (np.arange(1 << 16)[:, None] >> np.arange(0, 16, bits)) % 2**bits - 2 ** (bits - 1)
    return raw(torch.from_numpy(values).to(dtype))


@lru_cache(maxsize=8)
def _float_table(stored: torch.dtype, dtype: torch.dtype) -> np.ndarray:
    return raw(torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(stored).view(-1, 2).to(dtype))


# The bits of the smallest magnitude that is not a number.
_FIRST_NON_FINITE = {
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7C,
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0 << 48,
}
_LEARNED = re.compile(r"weight|scale|compressed|proj$|^bias$")


def require_finite(name: str, rows: torch.Tensor) -> None:
    """`rows` are on the CPU. A mask may hold -inf, and a buffer of upper bounds +inf."""
    if rows.dtype == torch.uint8 and name.endswith(".weight_scale"):
        rows = rows.view(torch.float8_e8m0fnu)  # MX formats store a scale as its exponent, with 255 for NaN.
    if _all_finite(rows):
        return
    values, last = rows.double(), name.rpartition(".")[2]
    if not _LEARNED.search(last):
        values = values[~(values.isinf() if last.endswith("max") else values.isneginf())]
    if not values.isfinite().all():
        raise CheckpointError(
            f"{name} holds {'NaN' if values.isnan().any() else 'infinite'} values. "
            "Check the source model; if it is sound, leave this layer uncompressed or use a wider dtype."
        )


def require_all_finite(name: str, tensor: LazyTensor) -> None:
    for rows in tensor.slices():
        require_finite(name, rows)


def _all_finite(rows: torch.Tensor) -> bool:
    if not rows.is_floating_point() or not rows.numel():
        return True
    if rows.dtype not in _FIRST_NON_FINITE:
        return bool(rows.float().isfinite().all())
    first, size = _FIRST_NON_FINITE[rows.dtype], rows.dtype.itemsize
    bits = raw(rows)
    return int(bits.view(f"i{size}").max()) < first and int(bits.max()) < first + (1 << 8 * size - 1)


@dataclass(frozen=True)
class Census:
    kept: np.ndarray
    """How many weights of each row are not zero."""
    zeros: int
    has_pattern: bool


def nonzero(rows: torch.Tensor) -> np.ndarray:
    """A negative zero is a zero."""
    bits = raw(rows)
    return (bits << 1 if rows.is_floating_point() else bits) != 0


def census(weight: LazyTensor, pattern: tuple[int, int] = (2, 4)) -> Census:
    """`pattern` (n, m) holds if every m neighbours in a row include at least n zeros."""
    least, size = pattern
    counts, holds = [np.zeros(0, np.int64)], weight.width % size == 0
    for rows in weight.slices():
        kept = nonzero(rows)
        counts.append(np.count_nonzero(kept, axis=1))
        if holds:
            groups = kept.view(np.uint8 if size < 256 else bool).reshape(-1, size)
            holds = bool(np.max(sum(groups.T)) <= size - least)
    kept = np.concatenate(counts)
    return Census(kept, weight.height * weight.width - int(kept.sum()), holds)
