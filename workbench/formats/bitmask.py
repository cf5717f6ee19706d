"""The two bitmask formats: a bit for each weight, lowest first, beside the values whose bits are set."""

import math

import numpy as np
import torch

from workbench.errors import CheckpointError
from workbench.formats.compressed_tensors.config import Config, is_table
from workbench.storage.lazy import Census, LazyTensor, Spec, Tensors, census, in_memory, in_steps, nonzero, raw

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
        return in_steps(spec, lambda *span: _decode_two_of_four(key, values.rows(*span), mask.rows(*span)), spec.width)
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


def _decode_two_of_four(key: str, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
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


LEAST_ZEROS = 0.2
"""A bitmask pays for itself on 8-bit weights from an eighth of zeros, and rounding alone makes a few percent."""

# For each four bits that mark at most two weights, the two to keep: the marked ones, and then the first others.
_TWO_KEPT = np.array(
    [[place in sorted(range(4), key=lambda i: not bits >> i & 1)[:2] for place in range(4)] for bits in range(16)]
)


def with_bitmasks(tensors: Tensors) -> tuple[Tensors, Config | None]:
    """The tensors and their sparsity_config, which is None if no layer is sparse. Reads every matrix once."""
    matrices = (name.removesuffix(".weight") for name in tensors if _may_be_sparse(name, tensors[name]))
    counted = ((key, census(tensors[f"{key}.weight"])) for key in matrices)
    sparse = {key: found for key, found in counted if found.zeros >= LEAST_ZEROS * _size(tensors[f"{key}.weight"])}
    if not sparse:
        return tensors, None
    # A config has room for one format, so one layer without the pattern decides for all.
    two_of_four = all(found.has_pattern for found in sparse.values())
    stored: Tensors = {}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and (key := name.removesuffix(".weight")) in sparse:
            parts = _encode_two_of_four(tensor) if two_of_four else _unstructured(tensor, sparse[key])
            stored |= {f"{key}.{part}": value for part, value in parts.items()}
        else:
            stored[name] = tensor
    weights = sum(_size(tensor) for name, tensor in tensors.items() if name.endswith((".weight", ".bias")))
    return stored, {
        "format": TWO_OF_FOUR if two_of_four else UNSTRUCTURED,
        "sparsity_structure": "2:4" if two_of_four else "unstructured",
        "global_sparsity": sum(found.zeros for found in sparse.values()) / weights,
        "targets": list(sparse),
        "ignore": [],
    }


def _may_be_sparse(name: str, tensor: Spec) -> bool:
    """Tables stay as they are: a head may be tied to one."""
    key, _, part = name.rpartition(".")
    is_number = tensor.dtype.is_floating_point or tensor.dtype == torch.int8
    return part == "weight" and len(tensor.shape) == 2 and tensor.nbytes > 0 and is_number and not is_table(key)


def _size(tensor: Spec) -> int:
    return tensor.height * tensor.width


def _encode_two_of_four(weight: LazyTensor) -> Tensors:
    def chosen(rows: torch.Tensor) -> np.ndarray:
        marks = nonzero(rows).view(np.uint8).reshape(-1, 4)
        bits = marks[:, 0] | marks[:, 1] << 1 | marks[:, 2] << 2 | marks[:, 3] << 3
        return _TWO_KEPT.take(bits, axis=0).reshape(rows.shape)

    def values(start: int, stop: int) -> torch.Tensor:
        rows = weight.rows(start, stop)
        return _gather(rows, chosen(rows)).view(stop - start, -1)

    return {
        "shape": in_memory(torch.tensor(weight.shape, device="cpu").view(2, 1)),
        "compressed": in_steps(Spec((weight.height, weight.width // 2), weight.dtype), values, weight.width),
        "bitmask": in_steps(_mask_spec(weight), lambda *span: _bits(chosen(weight.rows(*span))), weight.width),
    }


def _unstructured(weight: LazyTensor, counts: Census) -> Tensors:
    ends = np.cumsum(counts.kept)
    starts = ends - counts.kept

    def values(first: int, last: int) -> torch.Tensor:
        start, stop = int(ends.searchsorted(first, "right")), int(starts.searchsorted(last))
        step = next(weight.spans(1 << 20))[1]
        slices = (weight.rows(row, min(row + step, stop)) for row in range(start, stop, step))
        kept = torch.cat([_gather(rows, nonzero(rows)) for rows in slices])
        return kept[first - starts[start] : last - starts[start], None]

    return {
        "shape": in_memory(torch.tensor(weight.shape, device="cpu")),
        "compressed": in_steps(Spec((int(ends[-1]),), weight.dtype), values, 1),
        "bitmask": in_steps(_mask_spec(weight), lambda *span: _bits(nonzero(weight.rows(*span))), weight.width),
        "row_offsets": in_memory(torch.from_numpy(starts)),
    }


def _mask_spec(weight: Spec) -> Spec:
    return Spec((weight.height, math.ceil(weight.width / 8)), torch.uint8)


def _bits(mask: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.packbits(mask, axis=1, bitorder="little"))


def _gather(rows: torch.Tensor, mask: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(raw(rows).take(np.flatnonzero(mask))).view(rows.dtype)
