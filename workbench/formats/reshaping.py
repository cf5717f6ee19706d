"""Weights that a model holds in another shape than a Linear does: transposed, or stacked for all its experts.

Packed formats hold matrices of outputs by inputs, so such weights are packed as those and put back when they are read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from workbench.errors import CheckpointError, some
from workbench.storage.lazy import LazyTensor, Tensors, rows_of

RESHAPED = "reshaped_weights"
"""The entry of a `quantization_config` that lists them."""


@dataclass(frozen=True)
class Reshaping:
    transposed: bool
    """Whether the model holds each matrix as inputs by outputs."""
    experts: int = 0
    """The number of matrices that it stacks, or 0 for a single one."""

    def matrices(self, key: str) -> list[str]:
        """Return the keys of the matrices that stand for the model's tensor `key`."""
        return [f"{key.removesuffix('.weight')}.{index}.weight" for index in range(self.experts)] or [key]


def as_held(tensors: Tensors, shapes: Mapping[str, Reshaping]) -> Tensors:
    """Return the same tensors in the same order, with the matrices of `shapes` as the model holds them."""
    owners = {name: key for key, shape in shapes.items() for name in shape.matrices(key)}
    if lost := [name for name in owners if name not in tensors or len(tensors[name].shape) != 2]:
        raise CheckpointError(f"config.json lists {some(lost)} under {RESHAPED}, but the files have no such matrix.")
    held = {}
    for name, tensor in tensors.items():
        key = owners.get(name)
        if key is None:
            held[name] = tensor
        elif key not in held:
            shape = shapes[key]
            parts = [transposed(tensors[part]) if shape.transposed else tensors[part] for part in shape.matrices(key)]
            held[key] = stacked(key, parts) if shape.experts else parts[0]
    return held


class _TransposedRows:
    def __init__(self, matrix: LazyTensor) -> None:
        self.matrix = matrix
        self._kept: list[torch.Tensor] = []

    def __call__(self, start: int, stop: int) -> torch.Tensor:
        whole = self._kept.pop() if self._kept else self.matrix.read()
        if stop < self.matrix.width:
            self._kept.append(whole)
        return whole[:, start:stop].T.contiguous()


class _StackedRows:
    def __init__(self, parts: Sequence[LazyTensor]) -> None:
        self.parts = parts

    def __call__(self, start: int, stop: int) -> torch.Tensor:
        height, dtype = self.parts[0].height, self.parts[0].dtype
        pieces = [
            self.parts[index].rows(max(start - index * height, 0), min(stop - index * height, height)).to(dtype)
            for index in range(start // height, -(-stop // height))
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def transposed(matrix: LazyTensor) -> LazyTensor:
    """Return the transpose, which keeps the whole matrix in memory from its first slice until its last.

    That of a transpose is the original, which need not.
    """
    if isinstance(matrix.rows, _TransposedRows):
        return matrix.rows.matrix
    return LazyTensor(matrix.shape[::-1], matrix.dtype, _TransposedRows(matrix))


def stacked(key: str, parts: Sequence[LazyTensor]) -> LazyTensor:
    first = parts[0]
    if any(part.shape != first.shape for part in parts):
        raise CheckpointError(f"The experts of {key} differ in shape. Restore the original weights.")
    return LazyTensor((len(parts), *first.shape), first.dtype, _StackedRows(parts))


def as_matrices(tensors: Tensors, shapes: Mapping[str, Reshaping]) -> Tensors:
    """Return the same tensors in the same order, with those in `shapes` as matrices of outputs by inputs."""
    matrices = {}
    for key, tensor in tensors.items():
        if shape := shapes.get(key):
            keys = shape.matrices(key)
            for name, part in zip(keys, split_rows(tensor, len(keys)), strict=True):
                matrices[name] = transposed(part) if shape.transposed else part
        else:
            matrices[key] = tensor
    return matrices


def split_rows(tensor: LazyTensor, count: int) -> list[LazyTensor]:
    """Split a tensor into `count` matrices of equal height."""
    parts = tensor.rows.parts if isinstance(tensor.rows, _StackedRows) else ()
    if len(parts) == count and all(part.dtype == tensor.dtype for part in parts):
        return list(parts)
    height = tensor.height // count
    return [rows_of(tensor, range(index * height, (index + 1) * height)) for index in range(count)]
