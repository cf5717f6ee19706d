"""The two bitmask layouts of sparse weights: a bit for each weight, lowest first, and the values whose bits are set.

They are those of compressed-tensors up to 0.14, and they keep their settings in its `quantization_config`. The values
are dense weights, or its int8 or FP8 codes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.errors import CheckpointError, some
from workbench.formats.compressed_tensors.config import (
    KINDS,
    QUANT_METHODS,
    Distance,
    closest,
    is_named,
    quantization_config,
    with_quantization,
)
from workbench.formats.compressed_tensors.format import CompressedTensors
from workbench.formats.config import Config, is_embedding
from workbench.formats.interface import Audit, Contents, Format, ModelLayout, Obstacle, Reader
from workbench.formats.output_model import OutputModel, Runtime
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_memory, in_steps
from workbench.storage.values import ZeroCount, count_zeros, nonzero, raw

UNSTRUCTURED, TWO_OF_FOUR = "sparse-bitmask", "sparse-24-bitmask"
_PARTS = ("shape", "compressed", "bitmask", "row_offsets")
_LEAST_ZEROS = 0.2
"""A bitmask pays for itself on 8-bit weights from an eighth of zeros, and rounding alone makes a few percent."""


class Bitmask(Reader, Format):
    quant_methods = QUANT_METHODS
    suffixes = (".bitmask", ".compressed")
    _values_format = CompressedTensors()

    def decode(self, contents: Contents) -> Tensors:
        return without_bitmasks(contents.tensors)

    def audit(self, contents: Contents, model: ModelLayout) -> Audit:
        sparsity = (quantization_config(contents.config) or {}).get("sparsity_config") or {}
        layers = bitmask_layers(contents.tensors)
        audit = Audit(list(_problems(contents.tensors, layers, sparsity)), to_decode=list(layers))
        if structure := sparsity.get("sparsity_structure"):
            audit.patterns = {key: str(structure) for key in model.matrices if _is_targeted(key, sparsity)}
        return audit

    def layer_specs(
        self, weight: Spec, scheme: Any, sparsity: float, pattern: tuple[int, int] | None
    ) -> dict[str, Spec]:
        specs = self._values_format.layer_specs(weight, scheme, sparsity, pattern)
        if not sparsity or "weight" not in specs:
            return specs
        kept = None if pattern == (2, 4) else round(weight.numel * (1 - sparsity))
        return _part_specs(specs.pop("weight"), kept) | specs

    def encode(self, contents: Contents) -> Contents:
        contents = self._values_format.encode(contents)
        tensors, sparsity = with_bitmasks(contents.tensors)
        if packed := [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]:
            advice = "They keep their zeros as they are. For bitmasks, quantize to FP8 or W8A8, or not at all"
            contents = contents.with_warning(f"Bitmasks cannot hold packed weights ({some(packed)}). {advice}.")
        elif sparsity is None:
            contents = contents.with_warning(f"No layer has {_LEAST_ZEROS:.0%} of zeros, so none got a bitmask.")
        if sparsity is None:
            return contents
        section = contents.config.get("quantization_config", {"quant_method": QUANT_METHODS[0]})
        config = with_quantization(contents.config, section | {"sparsity_config": sparsity}, keys=())
        return replace(contents, tensors=tensors, config=_for_early_readers(config))

    def obstacles(self, model: OutputModel, runtime: Runtime) -> Iterator[Obstacle]:
        yield Obstacle(f"{runtime.title} does not read bitmasks")


def bitmask_layers(tensors: Tensors) -> dict[str, str]:
    """Return the layout of each layer that is stored as a bitmask, by its key."""
    keys = (name.rpartition(".")[0] for name in tensors if name.endswith((".bitmask", ".compressed")))
    return {
        key: UNSTRUCTURED if f"{key}.row_offsets" in tensors else TWO_OF_FOUR
        for key in keys
        if sum(f"{key}.{part}" in tensors for part in _PARTS) > 1
    }


def without_bitmasks(tensors: Tensors) -> Tensors:
    """Return the tensors with each bitmask layer as one `weight` with its zeros, in the dtype of its values."""
    layers, expanded = bitmask_layers(tensors), {}
    for name, tensor in tensors.items():
        key, _, part = name.rpartition(".")
        if key not in layers or part not in _PARTS:
            expanded[name] = tensor
            continue
        # Early versions of compressed-tensors put the parts below the tensor's own name.
        weight = key if key.endswith((".weight", ".bias")) else f"{key}.weight"
        if weight in tensors:
            raise _broken(key, "is stored both as a weight and as a bitmask")
        if weight not in expanded:
            expanded[weight] = _expand(key, tensors)
    return expanded


def _expand(key: str, tensors: Tensors) -> LazyTensor:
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
        weight = _scatter(key, values.rows(first, last), bits, spec.width)
        if (np.diff(starts[: stop - start + 1]) != np.bitwise_count(raw(bits)).sum(1)).any():
            raise _broken(key, "has row_offsets that disagree with its bitmask")
        return weight

    return in_steps(spec, rows, spec.width)


def _whole(key: str, values: LazyTensor, mask: LazyTensor, spec: Spec) -> LazyTensor:
    bits = mask.read().reshape(-1, mask.shape[-1])
    return in_memory(_scatter(key, values.read(), bits, spec.shape[-1]).reshape(spec.shape))


def _scatter(key: str, values: torch.Tensor, mask: torch.Tensor, columns: int) -> torch.Tensor:
    places = np.flatnonzero(np.unpackbits(raw(mask), axis=1, count=columns, bitorder="little").view(bool))
    if len(places) != values.numel():
        raise _broken(key, "has a bitmask that disagrees with the number of its values")
    kept = raw(values).ravel()
    weight = np.zeros(len(mask) * columns, kept.dtype)
    weight[places] = kept
    return torch.from_numpy(weight).view(values.dtype).view(-1, columns)


def _decode_two_of_four(key: str, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Expand 2:4 rows. Where four weights fit in one integer, two shifts put a group's values in their places."""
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


def _problems(tensors: Tensors, layers: dict[str, str], sparsity: Config) -> Iterator[str]:
    layout = sparsity.get("format")
    if unlike := [key for key in layers if layers[key] != layout]:
        yield f"{some(unlike)} are stored as {layers[unlike[0]]}, but config.json's sparsity_config says {layout}."
    if ignored := [key for key in layers if is_named(key, sparsity.get("ignore"))]:
        yield f"config.json's sparsity_config ignores {some(ignored)}, which are stored as bitmasks."
    if layout in (UNSTRUCTURED, TWO_OF_FOUR):
        keys = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
        wanted = (key for key in keys if is_named(key, sparsity.get("targets")))
        if plain := [key for key in wanted if not is_named(key, sparsity.get("ignore"))]:
            yield f"config.json's sparsity_config gives bitmasks to {some(plain)}, which have none."
        elif not layers:
            yield f"config.json's sparsity_config says {layout}, but no layer has a bitmask."


def _is_targeted(key: str, sparsity: Config) -> bool:
    is_target, is_ignored = (closest(key, sparsity.get(part))[0] < Distance.NONE for part in ("targets", "ignore"))
    return is_target and not is_ignored


def with_bitmasks(tensors: Tensors) -> tuple[Tensors, Config | None]:
    """Return the tensors with bitmasks, and their `sparsity_config` or None if none is sparse. Reads every matrix."""
    sparse: dict[str, ZeroCount] = {}
    for name, tensor in tensors.items():
        if _may_be_sparse(name, tensor) and (count := count_zeros(tensor)).zeros >= _LEAST_ZEROS * tensor.numel:
            sparse[name] = count
    if not sparse:
        return tensors, None
    # A config has room for one layout, so one layer without the pattern decides for all.
    two_of_four = all(count.has_pattern for count in sparse.values())
    stored: Tensors = {}
    for name, tensor in tensors.items():
        if name in sparse:
            parts = _encode_two_of_four(tensor) if two_of_four else _encode_unstructured(tensor, sparse[name])
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            stored[name] = tensor
    weights = sum(tensor.numel for name, tensor in tensors.items() if name.endswith((".weight", ".bias")))
    return stored, {
        "format": TWO_OF_FOUR if two_of_four else UNSTRUCTURED,
        "sparsity_structure": "2:4" if two_of_four else "unstructured",
        "global_sparsity": sum(count.zeros for count in sparse.values()) / weights,
        "targets": [name.removesuffix(".weight") for name in sparse],
        "ignore": [],
    }


def _may_be_sparse(name: str, tensor: Spec) -> bool:
    """Embeddings stay as they are, because a head may be tied to one."""
    is_matrix = name.endswith(".weight") and len(tensor.shape) == 2 and tensor.nbytes > 0
    is_number = tensor.dtype.is_floating_point or tensor.dtype == torch.int8
    return is_matrix and is_number and not is_embedding(name.removesuffix(".weight"))


def _part_specs(weight: Spec, kept: int | None) -> dict[str, Spec]:
    """`kept` is the number of values in the unstructured layout, or None for the 2:4 one."""
    bitmask = Spec((weight.height, math.ceil(weight.width / 8)), torch.uint8)
    if kept is None:
        values = Spec((weight.height, weight.width // 2), weight.dtype)
        return {"shape": Spec((2, 1), torch.int64), "compressed": values, "bitmask": bitmask}
    values, offsets = Spec((kept,), weight.dtype), Spec((weight.height,), torch.int64)
    return {"shape": Spec((2,), torch.int64), "compressed": values, "bitmask": bitmask, "row_offsets": offsets}


# For each four bits that mark at most two weights, the two to keep: the marked ones, and then the first others.
_TWO_KEPT = np.array(
    [[place in sorted(range(4), key=lambda i: not bits >> i & 1)[:2] for place in range(4)] for bits in range(16)]
)


def _encode_two_of_four(weight: LazyTensor) -> Tensors:
    specs = _part_specs(weight, None)

    def chosen(rows: torch.Tensor) -> np.ndarray:
        marks = nonzero(rows).view(np.uint8).reshape(-1, 4)
        bits = marks[:, 0] | marks[:, 1] << 1 | marks[:, 2] << 2 | marks[:, 3] << 3
        return _TWO_KEPT.take(bits, axis=0).reshape(rows.shape)

    def values(start: int, stop: int) -> torch.Tensor:
        rows = weight.rows(start, stop)
        return _gather(rows, chosen(rows)).view(stop - start, -1)

    return {
        "shape": in_memory(torch.tensor(weight.shape, device="cpu").view(2, 1)),
        "compressed": in_steps(specs["compressed"], values, weight.width),
        "bitmask": in_steps(specs["bitmask"], lambda *span: _bits(chosen(weight.rows(*span))), weight.width),
    }


def _encode_unstructured(weight: LazyTensor, count: ZeroCount) -> Tensors:
    ends = np.cumsum(count.kept)
    starts = ends - count.kept
    specs = _part_specs(weight, int(ends[-1]))

    def values(first: int, last: int) -> torch.Tensor:
        start, stop = int(ends.searchsorted(first, "right")), int(starts.searchsorted(last))
        step = next(weight.spans(1 << 20))[1]
        slices = (weight.rows(row, min(row + step, stop)) for row in range(start, stop, step))
        kept = torch.cat([_gather(rows, nonzero(rows)) for rows in slices])
        return kept[first - starts[start] : last - starts[start], None]

    return {
        "shape": in_memory(torch.tensor(weight.shape, device="cpu")),
        "compressed": in_steps(specs["compressed"], values, 1),
        "bitmask": in_steps(specs["bitmask"], lambda *span: _bits(nonzero(weight.rows(*span))), weight.width),
        "row_offsets": in_memory(torch.from_numpy(starts)),
    }


def _bits(mask: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.packbits(mask, axis=1, bitorder="little"))


def _gather(rows: torch.Tensor, mask: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(raw(rows).take(np.flatnonzero(mask))).view(rows.dtype)


def _for_early_readers(config: Config) -> Config:
    """Spell the config for compressed-tensors 0.14 under transformers 4, the last releases that read bitmasks."""
    for group in config["quantization_config"].get("config_groups", {}).values():
        for kind in filter(group.get, KINDS):
            group[kind] = {key: value for key, value in group[kind].items() if value is not None}
    # transformers 4 would silently take its default base frequency.
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        config.setdefault("rope_theta", rope["rope_theta"])
        if rope.get("rope_type", "default") != "default":
            config.setdefault("rope_scaling", rope)
    return config
