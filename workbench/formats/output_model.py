"""The description of a planned output from which a format writes its config and says who can load it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from workbench.formats.reshaping import Reshaping


@dataclass(frozen=True)
class Runtime:
    name: str
    title: str
    """Its name as a message spells it."""
    widths: Sequence[int]
    """The widths of integer weights that it loads, in bits."""


@dataclass(eq=False, slots=True)
class OutputLayer:
    name: str
    key: str
    """Its name in the files."""
    block: int | None
    role: str
    """One of "linear", "expert", "router", "head", "embedding" and "tower"."""
    is_embedding: bool
    """Whether its class is an Embedding, which can also be so in a tower."""
    is_in_experts: bool
    """Whether transformers holds it in a module of fused experts, which can also be so in a tower."""
    transposed: bool
    stacked: bool
    is_tied: bool
    """Whether it is a quantized embedding that stays tied to the head, or that head."""
    scheme: Any
    """Its stored scheme, or None if it is not quantized."""
    label: str | None

    @property
    def reshaped(self) -> bool:
        return self.transposed or self.stacked

    @property
    def rounds_activations(self) -> bool:
        return self.scheme is not None and bool(self.scheme.input_activations or self.scheme.output_activations)


@dataclass(frozen=True)
class Architecture:
    """What transformers does with a model's class as it loads a quantized checkpoint."""

    model_type: str
    dtype: torch.dtype
    split_weights: Sequence[str]
    """For each stored weight that it divides among several modules, a pattern for the name of the first part."""
    replaces_experts: bool
    """Whether it swaps the experts for modules of another class."""
    initialiser_reads: Callable[[tuple[str, ...]], bool]
    """Returns whether the class's initialiser fails if the named layers have no `weight`."""
    bypassing_loader: str | None = None
    """What usually runs it, if that does not call the whole model, which is when transformers unpacks the weights."""


@dataclass(frozen=True, repr=False)
class OutputModel:
    layers: list[OutputLayer]
    siblings: list[list[OutputLayer]]
    """The same layers, grouped as servers fuse them into one matrix."""
    kv_cache: Any
    """The stored settings of its KV cache, or None if that is not quantized."""
    reshaped: Mapping[str, Reshaping]
    """The tensors that are stored in another shape than the model's because they are quantized, by key."""
    architecture: Architecture
    runtime: str
    """The name of the runtime that it is made for."""

    @cached_property
    def quantized(self) -> list[OutputLayer]:
        return [layer for layer in self.layers if layer.scheme is not None]

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantized) or self.kv_cache is not None

    @cached_property
    def groups(self) -> list[list[OutputLayer]]:
        """The quantized layers, grouped by their stored scheme, with the largest group first."""
        distinct = {id(layer.scheme): layer.scheme for layer in self.quantized}
        texts = {identity: repr(scheme) for identity, scheme in distinct.items()}
        groups: dict[str, list[OutputLayer]] = {}
        for layer in self.quantized:
            groups.setdefault(texts[id(layer.scheme)], []).append(layer)
        return sorted(groups.values(), key=len, reverse=True)


@dataclass(frozen=True)
class Names:
    """The other names that runtimes have for a model's layers, and the modules that only runtimes take for layers."""

    by_class: Mapping[str, Mapping[str, str]]
    """For each Auto class of transformers, its name for each of our layers that it has."""
    others_by_class: Mapping[str, Sequence[str]]
    """For each Auto class, its Linear modules that are none of our layers, such as a classifier's head."""
    fused: Mapping[str, Sequence[str]]
    """For each layer that servers fuse with its siblings, the last parts of their names for the whole."""
    routers: Sequence[str]
    """The routers that have classes of their own in transformers, but are Linear in servers."""
    unloaded: Mapping[str, str | None]
    """The layers that only servers load, such as those for multi-token prediction.

    Each comes with the outermost module above it that holds nothing which transformers loads, if there is one.
    """
