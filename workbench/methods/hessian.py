"""The Hessian of a layer's inputs: accumulating it, and the Cholesky factor that GPTQ and SparseGPT sweep by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


def as_factor(values: torch.Tensor, may_round: bool = False) -> torch.Tensor:
    """For `add_product_`. CUDA multiplies 16-bit numbers as they are into fp32 sums, at twice the pace of TF32.

    A CPU can do so only if each product `may_round` to bf16 before it is added, which is faster.
    """
    if values.is_cpu and values.dtype == torch.bfloat16 and may_round:
        return values
    is_half = values.is_cuda and values.dtype.itemsize == 2
    return values if is_half and sums_in_fp32(values.device, values.dtype) else values.float()


@cache
def sums_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Like a fused kernel, that product must first give what the plain one gives, on part of a larger sum."""
    factors = (torch.arange(64 * 48, device=device) % 7).view(64, 48)
    found, wanted = torch.full((2, 48, 48), 0.25, device=device)
    try:
        for total, X in ((found, factors.to(dtype)), (wanted, factors.float())):
            add_product_(total[:16, 16:], X[:, :16].T, X[:, 16:])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # Not every GPU has it for every dtype.
        return False
    return found.equal(wanted)


def add_product_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total` is fp32."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cpu:
        total.add_(left @ right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@contextmanager
def rough_products(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Iterator[None]:
    """Within this, fp32 factors may be rounded to the precision of `dtype`. Those that came from it stay exact."""
    backends = {("cpu", torch.bfloat16): (torch.backends.mkldnn, "bf16")}
    backends |= {("cuda", half): (torch.backends.cuda, "tf32") for half in (torch.bfloat16, torch.float16)}
    if (device.type, dtype) not in backends:
        yield
        return
    backend, precision = backends[device.type, dtype]
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, precision
    try:
        yield
    finally:
        backend.matmul.fp32_precision = before


_SQUARE, _SQUARE_ON_A_DEVICE = 192, 2048
"""Along a Hessian's diagonal, squares this small are computed whole; smaller products are slow."""
_SKETCH_ROWS = 256
_TOKENS_PER_SINK = 32


class Statistic(ABC):
    """Something that an algorithm wants to know of a layer's inputs, beside their Hessian."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.values = torch.zeros(width, device=device)

    @abstractmethod
    def add(self, inputs: torch.Tensor) -> None:
        """Take in a (tokens, width) matrix, which may be in 16 bits."""

    @abstractmethod
    def divide_channels(self, factors: torch.Tensor) -> None:
        """Become the statistic of the same inputs divided by `factors`, as after smoothing."""

    def pool(self, all_reduce_: Callable[[torch.Tensor], None], all_gather: Callable[[Any], list[Any]]) -> None:
        """Take in what the other ranks have seen. Unless this is overridden, `values` is a sum over tokens."""
        all_reduce_(self.values)


class InputStatistics:
    """The fp32 Hessian of a layer's inputs, and `further` statistics. They count one token in `stride`.

    `is_shrunk` says that whatever factors it first adds a share of its diagonal, which dwarfs a rounding to bf16.
    `favours_sinks` counts each sample's first token for more, since all the others attend to it.
    """

    def __init__(
        self,
        width: int,
        device: torch.device,
        stride: int = 1,
        further: Iterable[type[Statistic]] = (),
        is_shrunk: bool = False,
        favours_sinks: bool = False,
    ) -> None:
        self.width, self.tokens, self._stride, self._is_shrunk = width, 0, stride, is_shrunk
        self._favours_sinks = favours_sinks
        self._further = {kind: kind(width, device) for kind in further}
        self._products = torch.zeros(width, width, device=device)
        least = max(_SQUARE if device.type == "cpu" else _SQUARE_ON_A_DEVICE, width // 32)
        self._tiles = list(_upper_tiles(0, width, least))
        self._mirrored = True
        self._is_usable: bool | None = None

    def __getitem__(self, kind: type[Statistic]) -> torch.Tensor:
        return self._further[kind].values

    def add(self, inputs: torch.Tensor) -> None:
        """Take in (..., width) inputs."""
        X = inputs[..., :: self._stride, :]
        if self._favours_sinks and X.dim() == 3 and X.shape[1] > _TOKENS_PER_SINK:
            X = X.to(torch.float32 if X.dtype == torch.float16 else X.dtype, copy=True)  # Sinks have huge values.
            X[:, 0] *= (X.shape[1] / _TOKENS_PER_SINK) ** 0.5
        X = X.flatten(0, -2).contiguous()
        if not len(X):
            return
        self.tokens += inputs.numel() // X.shape[1]
        self._mirrored, self._is_usable = False, None
        X = as_factor(X, self._is_shrunk)
        with rough_products(inputs.device, inputs.dtype):
            for rows, columns in self._tiles:
                add_product_(self._products[rows, columns], X[:, rows].T, X[:, columns])
        for statistic in self._further.values():
            statistic.add(X)

    def parts(self, kind: type[Statistic] | None) -> list[torch.Tensor]:
        """Views that hold all of a further statistic, or for None of the Hessian. They may be filled in."""
        self._mirrored, self._is_usable = False, None
        return [self[kind]] if kind else [self._products[tile] for tile in self._tiles]

    @property
    def hessian(self) -> torch.Tensor:
        """XᵀX. Do not write to it."""
        if not self._mirrored:
            for rows, columns in self._tiles:
                if rows != columns:
                    self._products[columns, rows] = self._products[rows, columns].T
            self._mirrored = True
        return self._products

    @property
    def is_usable(self) -> bool:
        """Whether the inputs were finite, and not all zero."""
        if self._is_usable is None:
            self._is_usable = 0 < float(self._products.diagonal().sum()) < torch.inf
        return self._is_usable

    def pool(self, all_reduce_: Callable[[torch.Tensor], None], all_gather: Callable[[Any], list[Any]]) -> None:
        """Become the statistics of what several processes have seen, before any reads `hessian`."""
        all_reduce_(self._products)
        for statistic in self._further.values():
            statistic.pool(all_reduce_, all_gather)
        self.tokens, self._mirrored, self._is_usable = sum(all_gather(self.tokens)), False, None

    def divide_channels(self, factors: torch.Tensor) -> None:
        """Become the statistics of the same inputs divided by `factors`, as after smoothing."""
        self._products.div_(factors).div_(factors[:, None])
        for statistic in self._further.values():
            statistic.divide_channels(factors)


def _upper_tiles(start: int, stop: int, least: int) -> Iterator[tuple[slice, slice]]:
    """Rectangles that cover the upper half of a square on the diagonal."""
    if stop - start <= least:
        yield slice(start, stop), slice(start, stop)
        return
    middle = (start + stop) // 32 * 16
    yield slice(start, middle), slice(middle, stop)
    yield from _upper_tiles(start, middle, least)
    yield from _upper_tiles(middle, stop, least)


class ValueRange:
    """The values that one static activation scale, or one for each attention head, must cover."""

    def __init__(self, histogram: bool) -> None:
        self._histogram = histogram
        self._kept: torch.Tensor | None = None

    def add(self, values: torch.Tensor) -> None:
        """Count a matrix with one row for each scale."""
        if not values.numel():
            return
        if self._histogram:
            # A bin for each bf16 number is fine at every magnitude, and needs no range beforehand.
            bins = values.bfloat16().view(torch.int16).int() & 0xFFFF
            counts = torch.stack([row.bincount(minlength=1 << 16) for row in bins])
            self._kept = counts if self._kept is None else self._kept + counts
        else:
            ends = torch.stack([values.amin(1), values.amax(1)], dim=1).float()
            ends = ends if self._kept is None else torch.cat([ends, self._kept], dim=1)
            self._kept = torch.stack([ends.amin(1), ends.amax(1)], dim=1)

    def pool(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """Become the range of what several processes have seen."""
        found = [kept for kept in all_gather(None if self._kept is None else self._kept.cpu()) if kept is not None]
        self._kept = torch.stack(found).sum(0) if found and self._histogram else None
        for ends in () if self._histogram else found:
            self.add(ends)

    def weighted_values(self) -> tuple[torch.Tensor, torch.Tensor | None] | None:
        """Values to choose scales for, and how often each occurred; None if nothing was seen."""
        if self._kept is None or not self._histogram:
            return None if self._kept is None else (self._kept, None)
        numbers = torch.arange(1 << 16, device=self._kept.device).to(torch.int16).view(torch.bfloat16).float()
        return torch.where(self._kept > 0, numbers, 0.0), self._kept.float()


def output_energy(W: torch.Tensor, hessian: torch.Tensor | None) -> float:
    """‖W X‖², or ‖W‖² where no inputs were seen. Of a tall matrix it is an unbiased estimate."""
    if hessian is None:
        return float(W.square().sum())
    if len(W) > _SKETCH_ROWS:
        # Rows are added up under random signs, so the products of different rows cancel on average.
        signs = torch.randint(2, (len(W), 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1
        sketch = W.new_zeros(_SKETCH_ROWS, W.shape[1])
        for rows, sign in zip(W.split(_SKETCH_ROWS), signs.to(W.device).split(_SKETCH_ROWS), strict=True):
            sketch[: len(rows)].addcmul_(rows, sign)
        W = sketch
    return max(float((W @ hessian).mul_(W).sum()), 0.0)


# The factor of a Hessian by which the column sweeps of GPTQ and SparseGPT make up for their errors.
#
# Frantar et al., "GPTQ" (2022), arXiv:2210.17323.


ROUNDING_SHRINKAGE, PRUNING_SHRINKAGE = 0.4, 0.05
"""How far the inputs' correlations are discounted. The mean of a Hessian's diagonal is set by a few huge inputs, so
dampening by that alone is too much for the quiet inputs and far too little for those few."""
ROUNDING_LEVELLING = 0.3
"""An input that is quiet in the calibration text may not be so in another."""
_RETRIES = (0.01, 0.1, 1.0, 10.0)


@dataclass(frozen=True)
class Factor:
    """A dampened Hessian with its columns in sweep order."""

    order: torch.Tensor
    H: torch.Tensor
    U: torch.Tensor
    """Row j says how later columns make up for an error in column j: H⁻¹'s upper Cholesky factor, of unit diagonal."""
    stiffness: torch.Tensor
    """What a unit of squared error in each column costs once the later ones have made up for it."""
    dampening: float


def factorise(
    hessian: torch.Tensor, dampening: float, order: torch.Tensor, shrinkage: float = 0.0, levelling: float = 0.0
) -> Factor | None:
    """Each entry of the diagonal grows by `dampening` times their mean, and by `shrinkage` times itself.

    For that, `levelling` is the power by which it is first drawn to their median. Tries more dampening as long as the
    Hessian will not factor; None if nothing helps.
    """
    H = hessian.index_select(0, order).index_select(1, order)
    H /= H.diagonal().mean()
    own, median = H.diagonal(), H.diagonal().sort().values[len(H) // 2]
    grown = own + shrinkage * own ** (1 - levelling) * median**levelling
    diagonal = torch.where(own == 0, 1.0, grown)  # A dead input must factor too.
    for amount in (dampening, *(more for more in _RETRIES if more > dampening)):
        H.diagonal().copy_(diagonal + amount)
        # Factoring H backwards gives H = R Rᵀ with R upper, so R⁻¹ is the factor of H⁻¹, without forming H⁻¹.
        lower, failed = torch.linalg.cholesky_ex(H.flip(0, 1))
        R = lower.flip(0, 1)
        del lower
        if failed or not R.diagonal().isfinite().all():
            continue
        stiffness = R.diagonal().square()
        U = _invert_upper_(R.div_(R.diagonal().clone()))
        if U.sum().isfinite():
            return Factor(order, H, U, stiffness, amount)
    return None


def _invert_upper_(R: torch.Tensor) -> torch.Tensor:
    """By halves, which spares the products with the zeros of the identity that one triangular solve would make."""
    if len(R) <= (_SQUARE if R.is_cpu else _SQUARE_ON_A_DEVICE):
        identity = torch.eye(len(R), dtype=R.dtype, device=R.device)
        return R.copy_(torch.linalg.solve_triangular(R, identity, upper=True))
    half = len(R) // 2
    R[:half, half:] = (_invert_upper_(R[:half, :half]) @ R[:half, half:]).neg_() @ _invert_upper_(R[half:, half:])
    return R
