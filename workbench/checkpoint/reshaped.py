"""Weights that a model holds in another shape than a Linear's: transposed, or stacked for all its experts.

The packed formats hold matrices of outputs by inputs. Such weights are packed as those, and the quantization_config
lists them, so that reading puts them back into the model's shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from workbench.checkpoint.config import Config, malformed
from workbench.checkpoint.lazy import LazyTensor, Tensors, rows_of
from workbench.errors import CheckpointError, some

RESHAPED = "reshaped_weights"


@dataclass(frozen=True)
class Reshaping:
    transposed: bool
    """The model holds each matrix as inputs by outputs."""
    experts: int = 0
    """How many matrices it stacks; 0 for a single one."""

    def matrices(self, key: str) -> list[str]:
        """The keys of the matrices that stand for the model's tensor `key`."""
        return [f"{key.removesuffix('.weight')}.{index}.weight" for index in range(self.experts)] or [key]


def reshapings(quantization: Config | None) -> dict[str, Reshaping]:
    """By the key of the model's tensor."""
    try:
        listed = (quantization or {}).get(RESHAPED) or {}
        found = {key: Reshaping(bool(entry["transposed"]), int(entry["experts"])) for key, entry in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise malformed(f"{RESHAPED} does not give 'transposed' and 'experts' for each tensor") from None
    if not all(0 <= shape.experts < 1 << 16 for shape in found.values()):
        raise malformed(f"{RESHAPED} has an impossible number of experts")
    return found


def as_matrices(tensors: Tensors, shapes: Mapping[str, Reshaping]) -> Tensors:
    """The same tensors in the same order, with those in `shapes` as matrices of outputs by inputs."""
    found = {}
    for key, tensor in tensors.items():
        if shape := shapes.get(key):
            keys = shape.matrices(key)
            for name, part in zip(keys, split_rows(tensor, len(keys)), strict=True):
                found[name] = transposed(part) if shape.transposed else part
        else:
            found[key] = tensor
    return found


def as_held(tensors: Tensors, shapes: Mapping[str, Reshaping]) -> Tensors:
    """The reverse of `as_matrices`."""
    owners = {name: key for key, shape in shapes.items() for name in shape.matrices(key)}
    if lost := [name for name in owners if name not in tensors or len(tensors[name].shape) != 2]:
        raise CheckpointError(f"config.json lists {some(lost)} under {RESHAPED}, but the files have no such matrix.")
    found = {}
    for name, tensor in tensors.items():
        if (key := owners.get(name)) is None:
            found[name] = tensor
        elif key not in found:
            shape = shapes[key]
            parts = [transposed(tensors[part]) if shape.transposed else tensors[part] for part in shape.matrices(key)]
            found[key] = _stacked(key, parts) if shape.experts else parts[0]
    return found


def split_rows(tensor: LazyTensor, count: int) -> list[LazyTensor]:
    """Matrices of equal height."""
    height = tensor.height // count
    return [rows_of(tensor, range(index * height, (index + 1) * height)) for index in range(count)]


def transposed(matrix: LazyTensor) -> LazyTensor:
    """The whole matrix is kept from the first slice that is read until the last."""
    kept: list[torch.Tensor] = []

    def rows(start: int, stop: int) -> torch.Tensor:
        whole = kept.pop() if kept else matrix.read()
        if stop < matrix.width:
            kept.append(whole)
        return whole[:, start:stop].T.contiguous()

    return LazyTensor(matrix.shape[::-1], matrix.dtype, rows)


def _stacked(key: str, parts: Sequence[LazyTensor]) -> LazyTensor:
    first, height = parts[0], parts[0].height
    if any(part.shape != first.shape for part in parts):
        raise CheckpointError(f"The experts of {key} differ in shape. Restore the original weights.")

    def rows(start: int, stop: int) -> torch.Tensor:
        pieces = [
            parts[index].rows(max(start - index * height, 0), min(stop - index * height, height)).to(first.dtype)
            for index in range(start // height, -(-stop // height))
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return LazyTensor((len(parts), *first.shape), first.dtype, rows)
