"""Whether a readable checkpoint agrees with itself. Each check yields its problems, as sentences."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from workbench.errors import some
from workbench.formats.bitmask import TWO_OF_FOUR, UNSTRUCTURED, bitmask_layers
from workbench.formats.compressed_tensors.config import Config, is_named, is_settled
from workbench.formats.compressed_tensors.decoding import QuantizedLayer, Storage
from workbench.storage.lazy import Tensors
from workbench.storage.shards import weight_files
from workbench.storage.side_files import INDEX, is_shard_or_index, read_json


def file_problems(folder: Path, tensors: Tensors) -> Iterator[str]:
    entry, *shards = weight_files(folder)
    # A second copy in the other format is common on the Hub, and harmless.
    rivals = (path.name for path in folder.glob(f"{entry.partition('.')[0]}*") if is_shard_or_index(path.name))
    if stale := sorted(set(rivals) - {entry, *shards}):
        yield f"{some(stale)} belong to another save than {entry}. Delete them."
    if entry.endswith(INDEX):
        metadata = read_json(folder / entry).get("metadata")
        stated = metadata.get("total_size") if isinstance(metadata, dict) else None
        totals = [sum(tensor.nbytes for tensor in found) for found in (tensors.values(), set(tensors.values()))]
        if stated not in totals:
            yield f"{entry} gives total_size as {stated}, but the tensors take {totals[0]} bytes."


def quantization_problems(
    tensors: Tensors, quantization: Config, layers: Mapping[str, QuantizedLayer]
) -> Iterator[str]:
    if not layers and any(group.get("weights") for group in quantization["config_groups"].values()):
        yield "config.json says that weights are quantized, but no layer has a weight_scale."
    if ignored := [key for key in layers if is_named(key, quantization.get("ignore"))]:
        yield f"config.json ignores {some(ignored)}, which are stored quantized."
    if unlike := [key for key, layer in layers.items() if not _has_its_format(layer, quantization)]:
        yield f"{some(unlike)} are not stored in the format that config.json names for them."
    calibrated = (f"{key}.{part}" for key, layer in layers.items() for part in _calibrated_parts(layer.group))
    if missing := [name for name in calibrated if name not in tensors]:
        yield f"config.json quantizes activations with calibrated scales, but {some(missing)} are missing."
    cache = quantization.get("kv_cache_scheme")
    if cache and not cache.get("dynamic") and not any(name.endswith((".k_scale", ".output_scale")) for name in tensors):
        yield "config.json quantizes the KV cache with calibrated scales, but there is no k_scale."


def bitmask_problems(tensors: Tensors, sparsity: Config) -> Iterator[str]:
    stored, layout = bitmask_layers(tensors), sparsity.get("format")
    if unlike := [key for key in stored if stored[key] != layout]:
        yield f"{some(unlike)} are stored as {stored[unlike[0]]}, but config.json's sparsity_config says {layout}."
    if ignored := [key for key in stored if is_named(key, sparsity.get("ignore"))]:
        yield f"config.json's sparsity_config ignores {some(ignored)}, which are stored as bitmasks."
    if layout in (UNSTRUCTURED, TWO_OF_FOUR):
        keys = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
        wanted = (key for key in keys if is_named(key, sparsity.get("targets")))
        if plain := [key for key in wanted if not is_named(key, sparsity.get("ignore"))]:
            yield f"config.json's sparsity_config gives bitmasks to {some(plain)}, which have none."
        elif not stored:
            yield f"config.json's sparsity_config says {layout}, but no layer has a bitmask."


def tie_problems(weights: Tensors, ties: Mapping[str, str]) -> Iterator[str]:
    """`ties` gives, for a key that need not be stored, the key whose tensor it shares."""
    for key, origin in ties.items():
        first, second = weights.get(key), weights[origin]
        if first is None or first is second:
            continue
        pairs = ((first.rows(*span), second.rows(*span)) for span in first.spans())
        if first.shape != second.shape or not all(torch.equal(one, other.to(one.dtype)) for one, other in pairs):
            yield f"config.json ties {key} to {origin}, but they differ. Set tie_word_embeddings to false."


def _has_its_format(layer: QuantizedLayer, quantization: Config) -> bool:
    layout = str(layer.group.get("format") or quantization.get("format") or "mixed-precision")
    if layout == "mixed-precision" or layer.storage is Storage.CODEBOOK:
        return True
    if layer.storage is Storage.UNPACKED:
        return layout == "dense" or not is_settled(quantization)
    return layout != "dense" and layout.endswith("pack-quantized") == ("weight_packed" in layer.parts)


def _calibrated_parts(group: Config) -> Iterator[str]:
    for kind in ("input", "output"):
        args = group.get(f"{kind}_activations")
        if args and args.get("dynamic") is not True:
            yield f"{kind}_global_scale" if args.get("dynamic") == "local" else f"{kind}_scale"
