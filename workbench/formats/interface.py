"""What the rest of Workbench asks of a file format.

A `Reader` turns stored tensors into dense ones, a `Format` writes them, and a `QuantizationFormat` is one that a run
can also write a layer at a time. The two writing interfaces speak of a layer's *parts*: its stored tensors, by the
last part of their names.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from workbench.errors import Notice
from workbench.formats.config import Config
from workbench.formats.output_model import Architecture, Names, OutputModel, Runtime
from workbench.methods.grid import Scales
from workbench.storage.lazy import Spec, Tensors

if TYPE_CHECKING:
    from workbench.recipe.schemes import Scheme


@dataclass(frozen=True)
class Contents:
    """The lazy tensors and the config of a checkpoint, on their way from one format to another."""

    tensors: Tensors
    config: Config
    dtype: torch.dtype
    """The dtype in which quantized weights are decoded."""
    architecture: Callable[[], Architecture | None] = lambda: None
    """Builds the model's class to describe it, which is slow. It returns None if the class is not known."""
    notices: tuple[Notice, ...] = ()
    off_grid: set[str] = field(default_factory=set)
    """The layers whose weights packing has moved. The set fills as the tensors are read."""

    def with_warning(self, message: str) -> "Contents":
        return replace(self, notices=(*self.notices, Notice("warning", message)))


@dataclass(frozen=True)
class ModelLayout:
    """What `wb.verify` knows of the model that a checkpoint is for. Without its class, that is only `matrices`."""

    matrices: list[str] = field(default_factory=list)
    """The keys of the layers that have a weight matrix."""
    modules: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The name and the class ("Linear" or "Embedding") of each layer, by its key."""
    shared: list[str] = field(default_factory=list)
    """The keys of the layers whose weight also stands for a tied one that is not stored."""


@dataclass
class Audit:
    """What a reader finds when it compares a checkpoint's config with the headers of its tensors."""

    problems: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    to_decode: list[str] = field(default_factory=list)
    """The keys of the layers in which only decoding can show a fault."""
    patterns: dict[str, str] = field(default_factory=dict)
    """The sparsity structure, such as "2:4", that the config states for each layer."""


@dataclass(frozen=True)
class Obstacle:
    """A reason why a runtime would not load an output, or would load it wrongly."""

    what: str
    remedy: str = ""
    layer: str | None = None
    """The name of a layer that causes it."""
    setting: str | None = None
    """The setting to change in the step that quantizes that layer."""
    is_certain: bool = True
    """False if it depends on the GPU, or has not been tried."""


class Misfit(Exception):
    """A scheme cannot be used. The caller knows which step of the recipe it belongs to."""


class Reader(ABC):
    quant_methods: tuple[str, ...]
    """The values of `quant_method` in config.json that choose this reader, with the usual spelling first."""
    suffixes: tuple[str, ...] = ()
    """The endings of tensor names that choose it in a checkpoint that has no `quantization_config`."""

    @abstractmethod
    def decode(self, contents: Contents) -> Tensors:
        """Return the tensors with one lazy `weight` in place of the parts of each layer that is in this format."""

    def audit(self, contents: Contents, model: ModelLayout) -> Audit:
        """Look for the faults that `decode` does not raise."""
        return Audit()


class Format(ABC):
    @abstractmethod
    def layer_specs(
        self, weight: Spec, scheme: Any, sparsity: float, pattern: tuple[int, int] | None
    ) -> dict[str, Spec]:
        """Return the shape and dtype of each part of a layer. `scheme` is from `stored_scheme`, or None."""

    @abstractmethod
    def encode(self, contents: Contents) -> Contents:
        """Lazily convert a whole checkpoint, which is dense or in `reading.WORKING_FORMAT`, to this format."""

    @abstractmethod
    def obstacles(self, model: OutputModel, runtime: Runtime) -> Iterator[Obstacle]:
        """Yield the reasons why the runtime would not load the model in this format."""

    def notices(self, model: OutputModel) -> Iterator[Notice]:
        """Yield what a user should know about the model in this format."""
        return iter(())


class QuantizationFormat(Format):
    @abstractmethod
    def stored_scheme(self, scheme: "Scheme", is_embedding: bool) -> Any:
        """Return a recipe's scheme as this format states it in a config. Raises Misfit if it cannot."""

    @abstractmethod
    def check_grid(self, scheme: Any) -> None:
        """Raise Misfit unless this format can hold weights on the grid of a stored scheme."""

    @abstractmethod
    def loads_experts(self, scheme: Any) -> bool:
        """Return whether transformers loads experts that are in a stored scheme."""

    @abstractmethod
    def kv_cache_specs(self, args: Any, dtype: torch.dtype, heads: int) -> dict[str, Spec]:
        """Return the shape and dtype of each part that an attention module has for its quantized KV cache."""

    @abstractmethod
    def pack(self, scheme: Any, weight: torch.Tensor, scales: Scales, rows: int) -> dict[str, torch.Tensor]:
        """Return the parts for weights that lie on their grid. They may be a chunk of a layer that has `rows` rows."""

    @abstractmethod
    def config(self, dense: Config, model: OutputModel, names: Names, keys: Iterable[str]) -> Config:
        """Return the config.json of a quantized model, given that of its dense form and the keys of its tensors."""

    @abstractmethod
    def misreadings(self, config: Config, model: OutputModel, names: Names, runtime: Runtime) -> Iterator[Obstacle]:
        """Yield an obstacle for each layer to which the runtime, reading `config`, would give the wrong scheme."""
