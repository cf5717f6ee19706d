"""The files of a peft adapter, and what a checkpoint remembers of the adapter that is merged into it."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import CheckpointError
from workbench.storage.lazy import Tensors
from workbench.storage.shards import read_shard
from workbench.storage.side_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ENTRY_POINTS

MERGEABLE_ADAPTERS = ("LORA", "TRAINABLE_TOKENS")
"""The values of `peft_type` that can be read."""


@dataclass(frozen=True)
class WithBase:
    """An adapter, and the model to merge it into in place of the one that it names."""

    adapter: str | os.PathLike[str]
    base: str | os.PathLike[str]
    base_revision: str | None = None

    def __str__(self) -> str:
        return os.fspath(self.adapter)


def with_base(model: Any, base_model: Any) -> Any:
    """Return a source that carries a call's `base_model`. Without one, that is `model` itself."""
    if base_model is None:
        return model
    if not isinstance(base_model, str | os.PathLike):
        raise CheckpointError(
            f"base_model takes a folder or a Hub id, not a {type(base_model).__name__}. To merge into a loaded model, "
            "load the adapter onto it with peft, and pass that."
        )
    if not isinstance(model, str | os.PathLike):
        raise CheckpointError("base_model is for an adapter's folder or Hub id, not a loaded model. Leave it out.")
    return WithBase(model, base_model)


@dataclass(frozen=True)
class StoredAdapter:
    name: str
    folder: Path
    tensors: Tensors = field(repr=False)
    has_weights_beside: bool
    """Whether its folder or repository holds a whole model too."""
    is_from_hub: bool = False


@dataclass(frozen=True)
class Merge:
    """Where the parts of a merged checkpoint are."""

    adapter_folder: Path
    base_folder: Path
    base_name: str
    is_base_given: bool
    """Whether the call named the base, in place of the adapter's config."""

    @property
    def adapter_files(self) -> list[Path]:
        return [self.adapter_folder / ADAPTER_CONFIG, _weights_file(self.adapter_folder)]


def holds_adapter(names: Collection[str]) -> bool:
    """Return whether these are an adapter's files. A config that is left over beside a model's weights is not one."""
    has_adapter_weights = any(name in names for name in ADAPTER_WEIGHTS)
    return ADAPTER_CONFIG in names and (has_adapter_weights or not holds_model(names))


def holds_model(names: Collection[str]) -> bool:
    return any(name in names for name in ENTRY_POINTS)


def adapter_weights(names: Collection[str], where: object) -> str:
    for name in ADAPTER_WEIGHTS:
        if name in names:
            return name
    raise CheckpointError(f"{where} is an adapter without its {ADAPTER_WEIGHTS[0]}. Download, copy or save it again.")


def read_adapter(name: str, folder: Path, is_from_hub: bool = False) -> StoredAdapter:
    return StoredAdapter(name, folder, read_shard(_weights_file(folder)), holds_model(names_in(folder)), is_from_hub)


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]


def _weights_file(folder: Path) -> Path:
    return folder / adapter_weights(names_in(folder), folder)
