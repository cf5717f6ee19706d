"""MLX's affine quantization: a weight is a scale times an unsigned code, plus a bias."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from workbench.errors import CheckpointError, Notice
from workbench.formats.blocks import BlockFormat, BlockType, Origin, TextModel, stored_types
from workbench.formats.codes import unpack
from workbench.formats.config import Config
from workbench.formats.interface import Contents
from workbench.formats.reshaping import stacked, transposed
from workbench.methods.grid import BlockGrid, Scales
from workbench.recipe.schemes import MLX_BITS, MLX_GROUPS
from workbench.storage.families import FAMILIES, unsupported
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_steps
from workbench.storage.mlx import PARTS, QUANT_METHOD, SECTION, mlx_config, mlx_name, type_name
from workbench.storage.side_files import write_config
from workbench.storage.writer import Shard, planned_shards, write_tensors

_SCALINGS = {
    **dict.fromkeys(("llama", "mistral", "smollm3", "qwen2", "qwen3", "granite"), ("linear", "llama3", "yarn")),
    "gemma3_text": ("linear",),
    "phi3": ("longrope",),
    "qwen3_5_text": ("yarn",),
    "qwen3_5_moe_text": ("yarn",),
}
"""The scalings of the rotation that mlx-lm applies in each family. It would silently ignore others."""


@dataclass(frozen=True)
class MlxType(BlockType):
    @property
    def width(self) -> int:
        return self.grid.width

    def specs(self, rows: int, columns: int) -> dict[str, Spec]:
        by_group = Spec((rows, columns // self.width), self.grid.scale_dtype)
        words = Spec((rows, columns * self.grid.bits // 32), torch.uint32)
        return dict(zip(PARTS, (words, by_group, by_group), strict=True))

    def parts(self, codes: torch.Tensor, scales: Scales) -> dict[str, torch.Tensor]:
        assert scales.offset is not None
        bits, eights = self.grid.bits, codes.reshape(len(codes), -1, 8).to("cpu", torch.uint8)
        # Eight codes fill as many bytes as each has bits, the first code in the lowest.
        joined = torch.zeros(eights.shape[:2], dtype=torch.int64, device="cpu")
        for index in range(8):
            joined |= eights[..., index].long() << index * bits
        words = joined[..., None].view(torch.uint8)[..., :bits].flatten(1).contiguous().view(torch.uint32)
        dtype = self.grid.scale_dtype
        return dict(zip(PARTS, (words, scales.scale.to(dtype), scales.offset.to(dtype)), strict=True))

    def codes(self, words: torch.Tensor) -> torch.Tensor:
        """The inverse of `parts`, for some rows of the weight."""
        bits = self.grid.bits
        signed = unpack(words.view(torch.int32), bits, words.shape[1] * 32 // bits, False, torch.float32)
        return (signed + 2 ** (bits - 1)).reshape(len(words), -1, self.width)


TYPES = {
    type_name(bits, group): MlxType(type_name(bits, group), BlockGrid(bits, tile=(1, group), has_offset=True))
    for bits in MLX_BITS
    for group in MLX_GROUPS
}


class Mlx(BlockFormat):
    quant_methods = (QUANT_METHOD,)
    runtime, library, title = "mlx", "mlx", "MLX"
    usage = "`mlx_lm.chat --model .`"
    types = TYPES

    def decode(self, contents: Contents) -> Tensors:
        tensors, family = dict(contents.tensors), FAMILIES.get(contents.config.get("model_type", ""))
        for key, name in stored_types(contents.config).items():
            layer = key.removesuffix(".weight")
            if name not in TYPES or any(f"{layer}.{part}" not in tensors for part in PARTS):
                raise CheckpointError(f"{layer} is not of the type that config.json gives. Restore the original files.")
            scales, biases = (tensors.pop(f"{layer}.{part}") for part in PARTS[1:])
            tensors[key] = _decoded(TYPES[name], tensors[key], scales, biases, contents.dtype)
        return {key: transposed(x) if family and family.is_transposed(key) else x for key, x in tensors.items()}

    def fitted(self, wanted: BlockType, name: str, columns: int, origin: Origin) -> BlockType | None:
        group = next((size for size in MLX_GROUPS if size <= wanted.width and columns % size == 0), None)
        return TYPES[type_name(wanted.grid.bits, group)].with_grid(scale_dtype=origin.dtype) if group else None

    def notices(self, origin: Origin) -> Iterator[Notice]:
        yield from super().notices(origin)
        if _scaling(origin) == "longrope":
            yield Notice("note", "mlx-lm rotates short texts as long ones, so its results differ from transformers'.")
        if origin.family.architecture == "gemma2":
            yield Notice(
                "note",
                f"mlx-lm has no sliding window here, so results differ beyond {origin.config.sliding_window:,} tokens.",
            )

    def scale_dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        return dtype, torch.float32

    def layout(self, model: TextModel, max_shard_size: int) -> list[Shard]:
        _config(model)
        return planned_shards(_tensors(model), max_shard_size)

    def write(self, model: TextModel, folder: Path, max_shard_size: int) -> list[Notice]:
        write_config(folder, _config(model))
        return write_tensors(_tensors(model), folder, max_shard_size)


def _tensors(model: TextModel) -> Tensors:
    parts: dict[str, list[str]] = {}
    for name in sorted(model.tensors, key=lambda name: [part.zfill(9) for part in name.split(".")]):
        parts.setdefault(mlx_name(name, model.origin.family), []).append(name)
    return {
        key: stacked(key, [model.tensors[name] for name in names]) if "switch_mlp" in key else model.tensors[names[0]]
        for key, names in parts.items()
    }


def _scaling(origin: Origin) -> str:
    rope = getattr(origin.config, "rope_parameters", None) or {}
    return str(rope.get("full_attention", rope).get("rope_type", "default"))


def _config(model: TextModel) -> Config:
    origin = model.origin
    if _scaling(origin) not in ("default", "dynamic", *_SCALINGS.get(origin.config.model_type, ())):
        raise unsupported(origin.config, "rope_parameters", "mlx-lm")
    config = mlx_config(origin.config, origin.family) | {"dtype": str(origin.dtype).removeprefix("torch.")}
    config["tie_word_embeddings"] = "lm_head.weight" not in model.tensors
    config |= {"eos_token_id": origin.stops} if len(origin.stops) > 1 else {}
    if not model.types:
        return config
    by_layer = {mlx_name(name, origin.family): (kind.width, kind.grid.bits) for name, kind in model.types.items()}
    (usual, _), *_ = Counter(by_layer.values()).most_common()

    def settings(pair: tuple[int, int]) -> Config:
        return {"group_size": pair[0], "bits": pair[1], "mode": "affine"}

    return config | {SECTION: settings(usual) | {name: settings(x) for name, x in by_layer.items() if x != usual}}


def _decoded(
    kind: MlxType, words: LazyTensor, scales: LazyTensor, biases: LazyTensor, dtype: torch.dtype
) -> LazyTensor:
    def rows(start: int, stop: int) -> torch.Tensor:
        scale, bias = (part.rows(start, stop).float()[..., None] for part in (scales, biases))
        return kind.codes(words.rows(start, stop)).mul_(scale).add_(bias).flatten(1)

    columns = scales.width * kind.width
    return in_steps(Spec((words.height, columns), dtype), rows, columns)
