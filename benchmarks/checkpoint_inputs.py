"""The compressed checkpoints that the checkpoint benchmark decompresses: a model's blocks, rounded to nearest."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme

from workbench.engine.saving import write_checkpoint
from workbench.formats.compressed_tensors.encoding import format_of, pack, weight_specs
from workbench.storage.lazy import LazyTensor, Tensors, in_memory
from workbench.storage.side_files import side_files, write_files
from workbench.storage.source import open_checkpoint


def write(base: Path, folder: Path, preset: str, *, two_of_four: bool, max_shard_size: int) -> None:
    """`preset` is W4A16 or FP8_DYNAMIC. With `two_of_four`, the layers are pruned first and get bitmasks."""
    source, scheme = open_checkpoint(base), preset_name_to_scheme(preset, ["Linear"])
    scheme.format = format_of(scheme)

    # Bitmasks are written from a pass of their own, so each layer is asked for more than once.
    @lru_cache(maxsize=None if two_of_four else 1)
    def packed(name: str) -> dict[str, torch.Tensor]:
        weight = source.tensors[name].read()
        weight = _pruned(weight) if two_of_four else weight
        return pack(scheme, weight, {"weight_scale": _scales(weight, scheme.weights)})

    def reader(name: str, part: str) -> Any:
        return lambda start, stop: in_memory(packed(name)[part]).rows(start, stop)

    tensors: Tensors = {}
    for name, tensor in source.tensors.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = tensor
            continue
        for part, spec in weight_specs(scheme, *tensor.shape, tensor.dtype).items():
            tensors[name.removesuffix("weight") + part] = LazyTensor(spec.shape, spec.dtype, reader(name, part))
    quantization = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "format": scheme.format,
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }
    checkpoint = replace(source, config={**source.config, "quantization_config": quantization}, tensors=tensors)
    folder.mkdir()
    write_files(folder, side_files(base))
    write_checkpoint(
        checkpoint, folder, max_shard_size=max_shard_size, sparse_format="bitmask" if two_of_four else None
    )


def _pruned(weight: torch.Tensor) -> torch.Tensor:
    """Zero a random two of every four weights, which is what magnitude pruning does to random weights."""
    patterns = torch.tensor([[a in (i, j) for a in range(4)] for i in range(4) for j in range(i)], dtype=weight.dtype)
    choices = torch.randint(len(patterns), (weight.numel() // 4,), generator=torch.Generator().manual_seed(0))
    return weight * patterns.index_select(0, choices).view(weight.shape)


def _scales(weight: torch.Tensor, args: Any) -> torch.Tensor:
    largest_code = 2 ** (args.num_bits - 1) - 1 if args.type == "int" else torch.finfo(torch.float8_e4m3fn).max
    return weight.abs().unflatten(1, (-1, args.group_size or weight.shape[1])).amax(2) / largest_code
