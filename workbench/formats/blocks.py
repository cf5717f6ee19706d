"""What GGUF and MLX have in common: each layer is of one of a few types of block, and the file is for one runtime.

A run keeps such layers in shards under the source's keys. When all are done, the format writes its own files.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from workbench.errors import Notice
from workbench.formats.config import Config, malformed, quantization_section
from workbench.formats.interface import Reader
from workbench.methods.grid import BlockGrid, Scales
from workbench.storage.families import Family
from workbench.storage.lazy import Spec, Tensors
from workbench.storage.writer import Shard


@dataclass(frozen=True)
class BlockType(ABC):
    name: str
    """As a recipe spells it."""
    grid: BlockGrid

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of weights that are stored together. It must divide a layer's inputs."""

    @abstractmethod
    def specs(self, rows: int, columns: int) -> dict[str, Spec]:
        """The shape and dtype of each of a layer's parts."""

    @abstractmethod
    def parts(self, codes: torch.Tensor, scales: Scales) -> dict[str, torch.Tensor]:
        """A layer's parts, from codes of shape (rows, blocks, width)."""

    def pack(self, weight: torch.Tensor, scales: Scales) -> dict[str, torch.Tensor]:
        """A layer's parts, from weights that lie on the grid of `scales`."""
        blocks = weight.reshape(len(weight), -1, self.grid.width)
        blocks = blocks if scales.offset is None else blocks - scales.offset[..., None]
        return self.parts(self.grid.snap_((blocks / scales.scale[..., None]).nan_to_num_()), scales)

    def with_grid(self, **changes: Any) -> Self:
        return replace(self, grid=replace(self.grid, **changes))


@dataclass(frozen=True)
class Origin:
    """What a runtime's files say of a model beside its weights."""

    name: str
    family: Family
    config: Any
    """The transformers config of its text model."""
    dtype: torch.dtype
    tokenizer: Any
    generation: Mapping[str, Any]
    """The content of its generation_config.json."""
    derived: dict[object, Any]
    """Keeps what is slow to work out from these, since the widget plans many recipes for one model."""

    @property
    def stops(self) -> list[int]:
        """The ids of the tokens that end an answer."""
        of_tokenizer = getattr(self.tokenizer, "eos_token_id", None)
        named = [of_tokenizer, self.generation.get("eos_token_id") or self.config.eos_token_id]
        ids = (token for each in named for token in (each if isinstance(each, list) else [each]))
        return list(dict.fromkeys(x for x in ids if type(x) is int and 0 <= x < self.config.vocab_size))

    def once(self, derive: Callable[["Origin"], Any]) -> Any:
        if derive not in self.derived:
            self.derived[derive] = derive(self)
        return self.derived[derive]


@dataclass(frozen=True)
class TextModel:
    """A model without its towers, under the names of `storage.families`, with every matrix as outputs by inputs."""

    origin: Origin
    tensors: Tensors
    types: Mapping[str, BlockType]
    """By the name of each quantized layer, whose parts stand among the tensors."""
    label: str | None = None
    """The name of the mix that the types follow."""


class BlockFormat(Reader):
    runtime: str
    library: str
    """What the Hub calls it."""
    title: str
    usage: str
    """Commands that run an output from its folder, in Markdown."""
    types: Mapping[str, BlockType]
    """By name, from the smallest to the largest."""
    extra_files: tuple[str, ...] = ()
    """What `write` adds beside the weights and config.json."""

    @abstractmethod
    def fitted(self, wanted: BlockType, name: str, columns: int, origin: Origin) -> BlockType | None:
        """The type that is nearest to `wanted` for the layer of this name, or None if that must stay as it is."""

    @abstractmethod
    def scale_dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """The dtypes that scales can have in a model of this one, the usual first."""

    @abstractmethod
    def layout(self, model: TextModel, max_shard_size: int) -> list[Shard]:
        """The weight files, from shapes alone. Raises ModelError if they cannot be written."""

    def size(self, model: TextModel, max_shard_size: int) -> int:
        return sum(shard.bytes for shard in self.layout(model, max_shard_size))

    @abstractmethod
    def write(self, model: TextModel, folder: Path, max_shard_size: int) -> list[Notice]:
        """Write the weights, and whatever else the runtime needs that is no side file of the source."""

    def notices(self, origin: Origin) -> Iterator[Notice]:
        """What a user should know about this model in the runtime."""
        config = origin.config
        window = getattr(config, "sliding_window", None)
        if window and not origin.family.full_attention and window < config.max_position_embeddings:
            message = f"{self.runtime} ignores this model's sliding window, so results differ beyond {window:,} tokens."
            yield Notice("note", message)


def stored_types(config: Config) -> dict[str, str]:
    """For a checkpoint in one of these formats, the type of each quantized weight, by its key."""
    types = (quantization_section(config) or {}).get("types", {})
    if not isinstance(types, dict):
        raise malformed("its types are not an object")
    return types
