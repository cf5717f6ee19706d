"""Tensors that are read a few rows at a time. A checkpoint is a dict of these."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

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
    def numel(self) -> int:
        return math.prod(self.shape)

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
        """Yield ranges of rows that cover the tensor, each of at most `limit` bytes or else one row."""
        step = max(limit // max(self.width * self.dtype.itemsize, 1), 1)
        return ((start, min(start + step, self.height)) for start in range(0, self.height, step))

    def spans_on(self, device: torch.device) -> Iterator[tuple[int, int]]:
        return self.spans(SLICE_BYTES if device.type == "cpu" else DEVICE_SLICE_BYTES)


@dataclass(frozen=True, eq=False)
class LazyTensor(Spec):
    rows: Callable[[int, int], torch.Tensor]
    """Returns rows `start` to `stop` as a matrix on the CPU. It may share memory, so do not write to it."""
    send: RowsOn | None = None
    """Returns them on an accelerator, where there is a quicker way than through `rows`."""

    # Specs of one shape and dtype are equal, but tensors are not.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def read(self) -> torch.Tensor:
        return self.rows(0, self.height).reshape(self.shape)

    def copy_to(self, target: torch.Tensor) -> torch.Tensor:
        """Copy it a slice at a time into a contiguous tensor of its shape, and return that."""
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


class Shapeless(LazyTensor):
    """A weight that cannot be read, and whose header gives only its size. The model's class knows its shape."""


Tensors = dict[str, LazyTensor]


def flattened(rows: torch.Tensor) -> torch.Tensor:
    # A view of one element counts as contiguous whatever its stride, but cannot be viewed as bytes.
    return rows.resolve_conj().resolve_neg().contiguous().as_strided((rows.numel(),), (1,))


def in_memory(tensor: torch.Tensor) -> LazyTensor:
    """Wrap a tensor on any device and with any strides. Only the rows that are asked for are ever copied."""
    tensor = tensor.detach()
    spec = Spec(tuple(tensor.shape), tensor.dtype)

    def rows(start: int, stop: int, device: torch.device | str = "cpu") -> torch.Tensor:
        if tensor.dim() <= 2 or tensor.is_contiguous():
            return tensor.reshape(spec.height, spec.width)[start:stop].to(device)
        return tensor[torch.unravel_index(torch.arange(start, stop), tensor.shape[:-1])].to(device)

    return LazyTensor(spec.shape, spec.dtype, rows, rows)


def rows_of(matrix: LazyTensor, rows: range | None) -> LazyTensor:
    """Return some rows of a matrix, or for None the matrix itself."""
    if rows is None:
        return matrix
    return LazyTensor(
        (len(rows), matrix.width),
        matrix.dtype,
        lambda start, stop: matrix.rows(rows.start + start, rows.start + stop),
        lambda start, stop, device: matrix.rows_on(rows.start + start, rows.start + stop, device),
    )


def viewed(tensor: LazyTensor, spec: Spec) -> LazyTensor:
    """Return the same bytes in another shape, or as another dtype that is no wider."""
    if (tensor.shape, tensor.dtype) == (spec.shape, spec.dtype):
        return tensor
    per_row = tensor.width * tensor.dtype.itemsize // spec.dtype.itemsize

    def rows(start: int, stop: int) -> torch.Tensor:
        first, last = start * spec.width // per_row, math.ceil(stop * spec.width / per_row)
        values = flattened(tensor.rows(first, last)).view(spec.dtype)[start * spec.width - first * per_row :]
        return values[: (stop - start) * spec.width].view(-1, spec.width)

    return LazyTensor(spec.shape, spec.dtype, rows)


def computed(spec: Spec, compute: Callable[[], torch.Tensor]) -> LazyTensor:
    """Return a small tensor that is computed whole whenever some of it is read."""
    return LazyTensor(spec.shape, spec.dtype, lambda *span: in_memory(compute()).rows(*span))


def with_rows_in(tensor: LazyTensor, order: torch.Tensor) -> LazyTensor:
    """Return the tensor whose row `i` is row `order[i]` of the given one."""

    def rows(start: int, stop: int) -> torch.Tensor:
        wanted = order[start:stop]
        first = int(wanted.min())
        return tensor.rows(first, int(wanted.max()) + 1)[wanted - first]

    return LazyTensor(tensor.shape, tensor.dtype, rows)


def changed(tensor: LazyTensor, change: Callable[[torch.Tensor], torch.Tensor]) -> LazyTensor:
    """Return a function of a small tensor, which is read whole for it."""
    result = change(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    return computed(Spec(tuple(result.shape), result.dtype), lambda: change(tensor.read()))


def in_file(path: Path, offset: int, spec: Spec) -> LazyTensor:
    """Return the contiguous tensor at `offset`. It is read, because mapped pages would stay in memory."""
    row_bytes = spec.width * spec.dtype.itemsize

    def rows(start: int, stop: int, pinned: bool = False) -> torch.Tensor:
        matrix = torch.empty(stop - start, spec.width, dtype=spec.dtype, device="cpu", pin_memory=pinned)
        if not matrix.numel():
            return matrix
        try:
            with path.open("rb") as file:
                file.seek(offset + start * row_bytes)
                count = file.readinto(matrix.view(torch.uint8).numpy().data)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}. Was it moved or deleted?") from None
        if count != matrix.nbytes:
            raise CheckpointError(f"{path} ends early. Download or copy it again.")
        return matrix

    def send(start: int, stop: int, device: torch.device) -> torch.Tensor:
        if device.type != "cuda":
            return rows(start, stop).to(device)
        with torch.cuda.device(device):  # From pinned memory, one slice is sent while the next is read.
            return rows(start, stop, pinned=True).to(device, non_blocking=True)

    return LazyTensor(spec.shape, spec.dtype, rows, send)


def in_steps(spec: Spec, compute: Callable[[int, int], torch.Tensor], weights_per_row: int) -> LazyTensor:
    """Return a matrix that is computed a few rows at a time, so that intermediate values stay in the CPU's cache."""
    step = max(STEP_WEIGHTS // max(weights_per_row, 1), 1)

    def rows(start: int, stop: int) -> torch.Tensor:
        if 0 < stop - start <= step:
            return compute(start, stop).to(spec.dtype)
        matrix = torch.empty(stop - start, spec.width, dtype=spec.dtype, device="cpu")
        for first in range(start, stop, step):
            last = min(first + step, stop)
            matrix[first - start : last - start] = compute(first, last)
        return matrix

    return LazyTensor(spec.shape, spec.dtype, rows)
