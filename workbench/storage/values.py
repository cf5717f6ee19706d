"""Quick scans of a tensor's values, for NaN, infinity and zeros. They work on the bits, without widening them."""

import re
from dataclasses import dataclass, replace

import numpy as np
import torch

from workbench.errors import CheckpointError
from workbench.storage.lazy import LazyTensor

# The bits of the smallest magnitude that is not a finite number.
_FIRST_NON_FINITE = {
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7C,
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0 << 48,
}
_LEARNED = re.compile(r"weight|scale|compressed|proj$|^bias$")


def raw(tensor: torch.Tensor) -> np.ndarray:
    """Return a matrix's bits as unsigned integers of the same width."""
    unsigned = getattr(torch, f"uint{8 * tensor.dtype.itemsize}")
    return np.ascontiguousarray(tensor.view(unsigned).numpy())


def require_finite(name: str, rows: torch.Tensor) -> None:
    """Raise if `rows`, on the CPU, hold NaN or infinity. A mask may hold -inf, and a buffer of upper bounds +inf."""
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


def only_finite(name: str, tensor: LazyTensor) -> LazyTensor:
    """Return the same tensor, with `require_finite` applied to all rows that are read on the CPU."""

    def rows(start: int, stop: int) -> torch.Tensor:
        values = tensor.rows(start, stop)
        require_finite(name, values)
        return values

    return replace(tensor, rows=rows)


def _all_finite(rows: torch.Tensor) -> bool:
    if not rows.is_floating_point() or not rows.numel():
        return True
    if rows.dtype not in _FIRST_NON_FINITE:
        return bool(rows.float().isfinite().all())
    first, size = _FIRST_NON_FINITE[rows.dtype], rows.dtype.itemsize
    bits, sign = raw(rows), 1 << 8 * size - 1
    # As signed integers the largest is a positive number, and as unsigned ones it is a negative number.
    return int(bits.view(f"i{size}").max()) < first and int(bits.max()) < first + sign


@dataclass(frozen=True)
class ZeroCount:
    kept: np.ndarray
    """The number of weights in each row that are not zero."""
    zeros: int
    has_pattern: bool


def nonzero(rows: torch.Tensor) -> np.ndarray:
    """Return a mask of the values that are not zero. A negative zero is a zero."""
    bits = raw(rows)
    return (bits << 1 if rows.is_floating_point() else bits) != 0


def count_zeros(weight: LazyTensor, pattern: tuple[int, int] = (2, 4)) -> ZeroCount:
    """Count a weight's zeros. It has the `pattern` (n, m) if every m neighbours in a row include at least n zeros."""
    least, size = pattern
    counts, has_pattern = [np.zeros(0, np.int64)], weight.width % size == 0
    for rows in weight.slices():
        kept = nonzero(rows)
        counts.append(np.count_nonzero(kept, axis=1))
        if has_pattern:
            groups = kept.view(np.uint8 if size < 256 else bool).reshape(-1, size)
            has_pattern = bool(np.max(sum(groups.T)) <= size - least)
    kept = np.concatenate(counts)
    return ZeroCount(kept, weight.numel - int(kept.sum()), has_pattern)
