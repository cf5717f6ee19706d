"""What a compression method declares about itself, and the value that it works on.

Planning and the forecasts read only the declarations. The engine hands an algorithm `LayerState`s and gets new ones
back. Matrices are outputs by inputs, in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import torch

from workbench.errors import Notice
from workbench.methods.block_scales import block_scales
from workbench.methods.effort import EFFORT_LEVELS, EffortLevel
from workbench.methods.fisher import OutputFisher
from workbench.methods.grid import BlockGrid, Grid, Scales, round_to_grid
from workbench.methods.hessian import Factor, InputStatistics, Statistic
from workbench.methods.pruning import Amount, zeros_to_keep
from workbench.methods.scales import find_scales, search_for
from workbench.models.layers import Layer
from workbench.models.skeleton import Skeleton
from workbench.recipe.modifiers import Modifier, PruningModifier
from workbench.recipe.schemes import Effort, QuantizationArgs, Scheme

T = TypeVar("T")
M = TypeVar("M", bound=Modifier)
P = TypeVar("P", bound=PruningModifier)


class FactorCache:
    """Keeps the last thing that was derived from a Hessian, since the next layer or row chunk often needs it too."""

    def __init__(self) -> None:
        self._key: object = None
        self._value: Any = None

    def get(self, inputs: InputStatistics, key: object, derive: Callable[[torch.Tensor], T]) -> T:
        if self._key != (inputs, key):
            self.clear()
            self._key, self._value = (inputs, key), derive(inputs.hessian)
        return self._value

    def clear(self) -> None:
        self._key = self._value = None


@dataclass(frozen=True)
class Deviations:
    """How a layer's treatment differed from the plan."""

    fallbacks: dict[str, str] = field(default_factory=dict)
    """The label of the method that ran, by that of the method that was planned."""
    dampening: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class LayerState:
    """A layer, or a chunk of its rows, on its way through the algorithms."""

    weight: torch.Tensor
    """An algorithm may overwrite it."""
    target: Callable[[], torch.Tensor]
    """Returns a copy of the weights whose outputs the layer should reproduce."""
    inputs: InputStatistics | None = None
    likely_activity: torch.Tensor | None = None
    """A guess at the Hessian's diagonal, from the weights of the norm that gives the layer its inputs."""
    fisher: OutputFisher | None = None
    grid: Grid | None = None
    args: QuantizationArgs | None = None
    """The recipe's settings for `grid`."""
    sparse_from: float = 0.0
    """The share of zeros from which on the source's zeros count as pruned. 0 keeps them however few they are."""
    mask: torch.Tensor | None = None
    """True where this run has pruned."""
    pruners_run: int = 0
    scales: Scales | None = None
    largest: torch.Tensor | None = None
    """The greatest magnitude among the layers with which it shares a global scale."""
    extremes: torch.Tensor | None = None
    """For a chunk of a layer that has one scale, the whole layer's least and greatest weight."""
    is_off_target: bool = False
    """Whether `target` has moved, and `weight` has yet to follow."""
    warm_start: Any = None
    """What a pruner leaves for the quantizer that continues its solve."""
    deviations: Deviations = field(default_factory=Deviations)
    factors: FactorCache = field(default_factory=FactorCache)

    @property
    def hessian(self) -> torch.Tensor | None:
        """XᵀX of the calibration inputs, or None if the layer saw no usable ones."""
        return self.inputs.hessian if self.inputs and self.inputs.is_usable else None

    def zeros(self) -> torch.Tensor | None:
        """The weights that must stay zero: those that this run pruned, or else those of a sparse source.

        The grids of GGUF and MLX keep none.
        """
        if isinstance(self.grid, BlockGrid):
            return None
        return zeros_to_keep(self.weight, self.sparse_from) if self.mask is None else self.mask

    def from_hessian(self, key: object, derive: Callable[[torch.Tensor], T]) -> T | None:
        """`derive(hessian)`, or None without a Hessian. Layers with one input and one `key` share the result."""
        return self.factors.get(self.inputs, key, derive) if self.inputs and self.inputs.is_usable else None

    def falling_back(self, planned: str, used: str) -> Self:
        """Record that the Hessian was no use, so that the method `used` ran in place of `planned`."""
        if self.hessian is not None:
            reason = "its Hessian will not factor at any dampening"
        elif self.inputs and self.inputs.tokens:
            reason = "its inputs were all zero or not finite"
        else:
            reason = "it saw no inputs"
        fallbacks = self.deviations.fallbacks | {planned: used}
        notes = (*self.deviations.notes, f"{used} instead of {planned}: {reason}.")
        return replace(self, deviations=replace(self.deviations, fallbacks=fallbacks, notes=notes))

    def dampened(self, planned: float, factor: Factor | None = None) -> Self:
        """Record the dampening, which `factor` may have had to raise."""
        used, notes = factor.dampening if factor else planned, self.deviations.notes
        if used != planned:
            notes = (*notes, f"Dampening was raised from {planned:g} until the Hessian factored.")
        return replace(self, deviations=replace(self.deviations, dampening=used, notes=notes))


@dataclass(frozen=True)
class Needs:
    """What an algorithm wants the engine to gather before it runs."""

    inputs: bool = True
    """Calibration data, and the Hessian of each layer's inputs."""
    statistics: tuple[type[Statistic], ...] = ()
    """Further statistics of those inputs. `layer.inputs[kind]` then has each."""
    every_token: bool = True
    """False if a Hessian from a sample of the tokens will do."""
    teacher: bool = False
    """Asymmetric calibration (GPTAQ): the layer's target makes up for the errors of the layers before it."""
    fisher: bool = False
    """The Fisher information of the layer's outputs (YAQA), from a backward pass. It needs `teacher` too."""
    whole_layer: bool = True
    """False if each row's result is independent of the others, so that a huge layer can come in chunks of rows."""


@dataclass(frozen=True)
class Cost:
    """What an algorithm spends on a layer. The forecasts of time and memory add these up."""

    hessian_products: float = 0
    """Its arithmetic, in products of the weights with the Hessian. Above 0, one factorisation is counted as well."""
    rounding_passes: float = 1
    """How often it goes over the weights one by one, as rounding them to nearest does once."""
    weight_copies: int = 4
    """The fp32 copies of the weights that it holds at its peak."""
    tuning_samples: int = 0
    """The calibration samples that it takes through the block and back, over all its steps."""


@dataclass(frozen=True, eq=False)
class Algorithm(Generic[M]):
    """A step of a recipe, ready to run. It holds no state, and serves every layer that the step targets."""

    modifier: M

    @property
    def method(self) -> str:
        """Its label in plans and results."""
        return self.modifier.method

    @property
    def effort(self) -> Effort:
        return getattr(self.modifier, "effort", "default")

    @property
    def level(self) -> EffortLevel:
        return EFFORT_LEVELS[self.effort]

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def cost(self) -> Cost:
        return Cost()


@dataclass(frozen=True, eq=False)
class Transform(Algorithm[M], ABC):
    """Changes the whole model before any block is compressed."""

    step: int
    """The place of `modifier` in the recipe."""

    @abstractmethod
    def check(self, recipe: Sequence[Modifier], skeleton: Skeleton, layers: Sequence[Layer]) -> list[Notice]:
        """What the plan should say, from shapes alone. Raises ModelError if the step cannot work."""

    @abstractmethod
    def may_change(self, layer: Layer) -> bool:
        """For the plan. The run goes by the tensors that `apply` really replaces."""

    @abstractmethod
    def apply(
        self, skeleton: Skeleton, layers: Sequence[Layer], device: torch.device, tell: Callable[[Notice], None]
    ) -> Skeleton:
        """Returns the changed model as a view of lazy tensors, and leaves `skeleton` as it is."""


Consumers = Sequence[tuple[torch.Tensor, Grid | None]]
"""The weights that read a smoothed output, each with the grid that it will be put on."""


@dataclass(frozen=True, eq=False)
class Smoother(Algorithm[M], ABC):
    """Moves scale from a module's outputs into the layers that read them, which leaves the model's output as it is."""

    step: int
    """The place of `modifier` in the recipe."""

    needs_grid = False
    """Whether it serves only layers that are quantized afterwards."""
    is_implied = False
    """Whether it comes with a quantizing step. It then changes no other layers, and may find nothing to smooth."""

    @abstractmethod
    def factors(self, inputs: InputStatistics, consumers: Consumers, channels: torch.Tensor) -> torch.Tensor:
        """What to divide each of the consumers' inputs by. Inputs with one entry of `channels` need one factor."""


@dataclass(frozen=True, eq=False)
class Pruner(Algorithm[P], ABC):
    """Sets weights to zero."""

    step: int
    """The place of `modifier` in the recipe."""
    amount: Amount

    @abstractmethod
    def prune(self, layer: LayerState) -> LayerState:
        """Returns the layer with its pruned `weight` and its `mask`."""

    def pruned_already(self, layer: LayerState) -> torch.Tensor:
        """The zeros that the new mask must include."""
        is_kept = self.modifier.preserve_sparsity_mask or layer.mask is not None or not layer.sparse_from
        zeros = layer.zeros() if is_kept else None
        return torch.zeros_like(layer.weight, dtype=torch.bool) if zeros is None else zeros


class Quantizer(Algorithm[M]):
    """Puts weights on a grid. A method that takes one layer at a time overrides `round`, and others `solve`."""

    batches_experts = False
    """Whether `solve` gains from getting many experts of one shape at once."""
    uses_kernel = False
    """Whether it runs the fused column sweep, which the run then checks and compiles first."""

    def notices(self, scheme: Scheme) -> Iterator[Notice]:
        """What the plan should say about using this method with that scheme."""
        return iter(())

    def solve(self, layers: Sequence[LayerState]) -> list[LayerState]:
        """Returns the layers with their `scales`, and with each `weight` on the grid of those."""
        return [self._rounded(self.with_scales(layer)) for layer in layers]

    def round(self, layer: LayerState, scales: Scales) -> torch.Tensor:
        """Returns the weights on the grid of `scales`. The layer has its `hessian` if the method needs inputs."""
        return round_to_grid(layer.weight, scales)

    def with_scales(self, layer: LayerState, costs: torch.Tensor | None = None) -> LayerState:
        """Find the layer's scales by the recipe's observer, unless it has some.

        `costs` is what a squared error costs in each column, if that is not the Hessian's diagonal.
        """
        assert layer.grid and layer.args
        if layer.scales:
            return layer
        candidates, hessian = self.level.scale_candidates, layer.hessian
        search = search_for(
            layer.args.observer, layer.args.observer_kwargs, layer.grid, hessian is not None, candidates
        )
        importance = None
        if search.weighted and hessian is not None:
            costs = hessian.diagonal() if costs is None or layer.args.observer else costs
            importance = costs / costs.mean()
        elif search.weighted:
            layer = layer.falling_back("imatrix_mse", "unweighted mse")
        assert layer.grid and layer.args
        if isinstance(layer.grid, BlockGrid) and layer.args.observer is None:
            # Such small blocks gain from a search even without data, though at 8 bits there is little to gain.
            count = EFFORT_LEVELS["fast" if layer.grid.bits == 8 else self.effort].block_candidates
            importance = layer.likely_activity if importance is None else importance
            return replace(layer, scales=block_scales(layer.weight, layer.grid, count, importance))
        if layer.grid.tile[0] is None and layer.extremes is not None:
            return replace(layer, scales=find_scales(layer.extremes, layer.grid, search))
        return replace(layer, scales=find_scales(layer.weight, layer.grid, search, importance, layer.largest))

    def _rounded(self, layer: LayerState) -> LayerState:
        assert layer.scales
        if self.needs.inputs and layer.hessian is None:
            return to_nearest(layer.falling_back(self.method, "rtn"))
        zeros, rounded = layer.zeros(), self.round(layer, layer.scales)
        return replace(layer, weight=rounded if zeros is None else rounded.masked_fill(zeros, 0.0))


def to_nearest(layer: LayerState) -> LayerState:
    assert layer.scales
    return replace(layer, weight=round_to_grid(layer.weight, layer.scales))


class RoundToNearest(Quantizer[Modifier]):
    """RTN: the baseline, and what every other method falls back to."""

    @property
    def method(self) -> str:
        return "rtn"

    @property
    def needs(self) -> Needs:
        return Needs(inputs=False, whole_layer=False)

    def solve(self, layers: Sequence[LayerState]) -> list[LayerState]:
        return [to_nearest(self.with_scales(layer)) for layer in layers]


NEAREST = RoundToNearest(Modifier())
"""For every layer that is quantized and has no other method."""

BlockLoss = Callable[[list[torch.Tensor]], tuple[torch.Tensor, Sequence[torch.Tensor]]]
"""From the layers' weights to the block's error on the next few samples, and its gradient for each weight."""


class BlockTuner(Quantizer[M], ABC):
    """Puts the layers of a block on their grids together, by the gradients of the block's error."""

    @abstractmethod
    def tune(self, layers: Sequence[LayerState], block_loss: Callable[[int], BlockLoss]) -> list[LayerState]:
        """Like `solve`. `block_loss(n)` gives a loss that draws n samples at each call."""

    def solve(self, layers: Sequence[LayerState]) -> list[LayerState]:
        return [to_nearest(layer) for layer in layers]
