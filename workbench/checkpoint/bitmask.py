"""Reading the two bitmask formats: a bit for each weight, lowest first, beside the values whose bits are set."""

import math

import numpy as np
import torch

from workbench.checkpoint.codes import raw
from workbench.checkpoint.lazy import LazyTensor, Spec, Tensors, in_memory, in_steps
from workbench.errors import CheckpointError

UNSTRUCTURED, TWO_OF_FOUR = "sparse-bitmask", "sparse-24-bitmask"
_PARTS = ("shape", "compressed", "bitmask", "row_offsets")


def bitmask_layers(tensors: Tensors) -> dict[str, str]:
    """The format of each layer that is stored as a bitmask."""
    keys = (name.rpartition(".")[0] for name in tensors if name.endswith((".bitmask", ".compressed")))
    return {
        key: UNSTRUCTURED if f"{key}.row_offsets" in tensors else TWO_OF_FOUR
        for key in keys
        if sum(f"{key}.{part}" in tensors for part in _PARTS) > 1
    }


def without_bitmasks(tensors: Tensors) -> Tensors:
    """Each bitmask layer as one `weight` with its zeros, in the dtype of its values."""
    layers, found = bitmask_layers(tensors), {}
    for name, tensor in tensors.items():
        key, _, part = name.rpartition(".")
        if key not in layers or part not in _PARTS:
            found[name] = tensor
            continue
        # Early versions of compressed-tensors put the parts below the tensor's own name.
        weight = key if key.endswith((".weight", ".bias")) else f"{key}.weight"
        if weight in tensors:
            raise _broken(key, "is stored both as a weight and as a bitmask")
        if weight not in found:
            found[weight] = _expanded(key, tensors)
    return found


def _expanded(key: str, tensors: Tensors) -> LazyTensor:
    if missing := [part for part in _PARTS[:3] if f"{key}.{part}" not in tensors]:
        raise _broken(key, f"lacks its tensor {missing[0]!r}")
    values, mask = tensors[f"{key}.compressed"], tensors[f"{key}.bitmask"]
    offsets = tensors.get(f"{key}.row_offsets")
    spec = Spec(tuple(int(size) for size in tensors[f"{key}.shape"].read().flatten()[:8]), values.dtype)
    if not spec.shape or (mask.shape, mask.dtype) != ((*spec.shape[:-1], math.ceil(spec.shape[-1] / 8)), torch.uint8):
        raise _broken(key, f"has a bitmask of {mask.dtype} {list(mask.shape)}, which does not fit {list(spec.shape)}")
    if offsets is None:
        if spec.width % 4 or values.shape != (spec.height, spec.width // 2):
            raise _broken(key, f"has neither row_offsets nor two of every four values of {list(spec.shape)}")
        return in_steps(spec, lambda *span: _two_of_four(key, values.rows(*span), mask.rows(*span)), spec.width)
    if len(spec.shape) != 2:
        return LazyTensor(spec.shape, spec.dtype, lambda *span: _whole(key, values, mask, spec).rows(*span))
    if len(values.shape) != 1 or offsets.shape != (spec.height,):
        raise _broken(key, f"has values or row_offsets that do not fit {list(spec.shape)}")

    def rows(start: int, stop: int) -> torch.Tensor:
        starts = [*offsets.rows(start, min(stop + 1, spec.height)).flatten().tolist(), values.height]
        first, last = starts[0], starts[stop - start]
        if not 0 <= first <= last <= values.height or (start == 0 and first):
            raise _broken(key, "has row_offsets that point outside its values")
        bits = mask.rows(start, stop)
        found = _scatter(key, values.rows(first, last), bits, spec.width)
        if (np.diff(starts[: stop - start + 1]) != np.bitwise_count(raw(bits)).sum(1)).any():
            raise _broken(key, "has row_offsets that disagree with its bitmask")
        return found

    return in_steps(spec, rows, spec.width)


def _whole(key: str, values: LazyTensor, mask: LazyTensor, spec: Spec) -> LazyTensor:
    bits = mask.read().reshape(-1, mask.shape[-1])
    return in_memory(_scatter(key, values.read(), bits, spec.shape[-1]).reshape(spec.shape))


def _scatter(key: str, values: torch.Tensor, mask: torch.Tensor, columns: int) -> torch.Tensor:
    places = np.flatnonzero(np.unpackbits(raw(mask), axis=1, count=columns, bitorder="little").view(bool))
    if len(places) != values.numel():
        raise _broken(key, "has a bitmask that disagrees with the number of its values")
    kept = raw(values).ravel()
    found = np.zeros(len(mask) * columns, kept.dtype)
    found[places] = kept
    return torch.from_numpy(found).view(values.dtype).view(-1, columns)


def _two_of_four(key: str, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Where four weights fit in one integer, two shifts put a group's values in their places."""
    size, bits = values.dtype.itemsize, raw(mask)
    if size > 2 or values.shape[1] % 4:
        return _scatter(key, values, mask, 2 * values.shape[1])
    spread = bits.astype(np.uint16)
    spread |= spread << 4
    groups = (spread & 0x0F0F).view(np.uint8)  # A byte for each group of four.
    if (np.bitwise_count(groups) != 2).any():
        raise _broken(key, "has a bitmask that does not keep two of every four weights")
    second = raw(values).view(f"u{2 * size}").astype(f"u{4 * size}")
    first = second & (256**size - 1)
    second >>= 8 * size
    # The place of a bit is the number of ones that subtracting 1 leaves below it.
    first <<= np.bitwise_count((groups - 1) & ~groups) * (8 * size)
    second <<= np.bitwise_count((groups & (groups - 1)) - 1) * (8 * size)
    first |= second
    return torch.from_numpy(first).view(values.dtype)


def _broken(key: str, problem: str) -> CheckpointError:
    return CheckpointError(f"The sparse layer {key} {problem}. Download, copy or save the checkpoint again.")
