"""A recipe's steps, resolved to layers. What a layer needs and costs follows from its algorithms' declarations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench.algorithms.base import Algorithm, BlockTuner, Pruner, Quantizer, Smoother, Transform
from workbench.errors import some
from workbench.formats.blocks import BlockType
from workbench.methods.effort import sampling_stride
from workbench.methods.grid import Grid
from workbench.methods.scales import search_for
from workbench.models.layers import Layer
from workbench.models.wiring import SmoothingMapping
from workbench.planning.model_info import fused_with
from workbench.recipe.schemes import Effort, QuantizationArgs, Scheme


@dataclass(frozen=True)
class Smoothing:
    """A smoothing step, with where it applies."""

    smoother: Smoother
    written: Mapping[int, list[tuple[list[str], list[str]]]] | None
    """For each block, the modules that each of the recipe's mappings names as (smoothed, balanced), if it has any."""
    ignored: frozenset[str]
    mappings: Sequence[list[SmoothingMapping]] = ()
    """By block. Finding them takes a forward pass, so only the plan of a run that has begun has them."""


@dataclass(frozen=True)
class InputNorm:
    """The norm whose outputs are a layer's inputs."""

    name: str
    offset: float
    """What it adds to its weights."""


@dataclass(frozen=True)
class Quantization:
    step: int | None
    """None for a scheme that the source checkpoint has already."""
    quantizer: Quantizer | None
    """None keeps the codes of the source."""
    scheme: Scheme
    """As the recipe means it, with its observers."""
    stored: Any
    """As the checkpoint's config will state it: a compressed-tensors `QuantizationScheme`, or a `BlockType`."""
    label: str
    signed: bool = False
    input_norm: InputNorm | None = None

    @property
    def method(self) -> str:
        return self.quantizer.method if self.quantizer else "kept"

    @property
    def calibrates_activations(self) -> bool:
        kinds = (self.scheme.input_activations, self.scheme.output_activations)
        return bool(self.quantizer) and any(args and args.dynamic is not True for args in kinds)


@dataclass(frozen=True)
class LayerPlan:
    layer: Layer
    transforms: tuple[Transform, ...] = ()
    smoothers: tuple[Smoother, ...] = ()
    pruners: tuple[Pruner, ...] = ()
    keeps_zeros: bool = False
    quantization: Quantization | None = None
    tied_to: Layer | None = None
    """For an embedding that is quantized and stays the head too, that head; and for the head, the embedding."""
    is_named: bool = False
    """Whether its quantizing step gives its very name."""

    @property
    def weight(self) -> str:
        """The name of its weight parameter."""
        return f"{self.layer.name}.weight"

    @property
    def reader(self) -> str | None:
        """The module that multiplies calibration inputs by its weight. An embedding only looks rows up."""
        if self.layer.is_embedding:
            return self.tied_to.name if self.tied_to else None
        return self.layer.name

    @property
    def args(self) -> QuantizationArgs | None:
        """The recipe's settings for its weights, if those are quantized."""
        return self.quantization.scheme.weights if self.quantization else None

    @property
    def block_type(self) -> BlockType | None:
        """Its type in GGUF or MLX."""
        stored = self.quantization.stored if self.quantization else None
        return stored if isinstance(stored, BlockType) else None

    @property
    def grid(self) -> Grid | None:
        if self.block_type:
            return self.block_type.grid
        if not (self.quantization and self.args):
            return None
        return Grid.of(self.quantization.stored.weights, self.layer.dtype, self.quantization.signed)

    @property
    def quantizer(self) -> Quantizer | None:
        """What puts its weights on their grid, if this run does."""
        return self.quantization.quantizer if self.quantization and self.args else None

    @property
    def algorithms(self) -> list[Algorithm]:
        """Those that change its weights, in the order in which they run."""
        as_written: list[Smoother | Pruner] = [*self.smoothers, *self.pruners]
        as_written.sort(key=lambda algorithm: algorithm.step)
        return [*self.transforms, *as_written, *filter(None, [self.quantizer])]

    @property
    def active(self) -> bool:
        return bool(self.algorithms or self.keeps_zeros or self.quantization)

    @property
    def needs_inputs(self) -> bool:
        """Whether it cannot be done without calibration data."""
        return self.needs_statistics or bool(self.quantization and self.quantization.calibrates_activations)

    @property
    def needs_statistics(self) -> bool:
        """Whether its weights depend on the statistics of its inputs."""
        return bool(self._calibrated)

    @property
    def needs_teacher(self) -> bool:
        """Whether it is fitted to the original model's activations, rather than to its own weights."""
        return self.layer.block is not None and any(algorithm.needs.teacher for algorithm in self.algorithms)

    @property
    def needs_fisher(self) -> bool:
        """Whether its outputs count by their effect on the loss. An expert sees too few tokens for that."""
        is_wanted = any(algorithm.needs.fisher for algorithm in self.algorithms)
        return is_wanted and self.needs_teacher and self.layer.role != "expert"

    @property
    def is_tuned(self) -> bool:
        return isinstance(self.quantizer, BlockTuner)

    @property
    def efforts(self) -> set[Effort]:
        """Those of the algorithms that read its Hessian. Smoothing's stands for the quantizer's too."""
        return {x.effort for x in self._calibrated if not (self.smoothers and x is self.quantizer)}

    @property
    def may_sample(self) -> bool:
        """Whether a Hessian from some of the tokens will do."""
        is_enough = bool(self._calibrated) and not any(algorithm.needs.every_token for algorithm in self._calibrated)
        return is_enough or self.efforts == {"fast"}

    def token_stride(self, tokens: int) -> int:
        """Its Hessian counts one in so many of the `tokens`."""
        is_sampled = self.may_sample and not self.needs_teacher
        return sampling_stride(tokens, self.layer.columns, self.efforts == {"fast"}) if is_sampled else 1

    @property
    def favours_sinks(self) -> bool:
        """Whether its Hessian guesses which tokens matter. Only rounding was found to gain by that."""
        is_only_rounded = self.may_sample and self._calibrated == [*self._implied, self.quantizer]
        return is_only_rounded and self.layer.block is not None and not self.needs_teacher

    @property
    def _implied(self) -> list[Smoother]:
        return [smoother for smoother in self.smoothers if smoother.is_implied]

    @property
    def _calibrated(self) -> list[Algorithm]:
        """The algorithms that read its inputs. An observer that weights the channels makes any quantizer do so."""
        is_weighted = bool(self.args and self.args.observer == "imatrix_mse")
        return [x for x in self.algorithms if x.needs.inputs or (is_weighted and x is self.quantizer)]

    @property
    def methods(self) -> list[str]:
        """The labels of what happens to it, in order."""
        labels = [label for algorithm in self.algorithms for label in algorithm.method.split("+")]
        if self.keeps_zeros:
            labels.insert(len(self.transforms), "constant")
        if self.quantization and not self.quantizer:
            labels.append(self.quantization.method)
        return labels

    @property
    def method(self) -> str:
        return "+".join(self.methods)

    @property
    def sparsity(self) -> float:
        return max((pruner.amount.sparsity for pruner in self.pruners), default=0.0)

    @property
    def pattern(self) -> tuple[int, int] | None:
        return next((pruner.amount.pattern for pruner in reversed(self.pruners) if pruner.amount.pattern), None)

    @property
    def bits(self) -> int:
        return self.args.num_bits if self.args else 8 * self.layer.dtype.itemsize

    @property
    def description(self) -> str:
        """Its treatment in a few words."""
        zeros = "{}:{}".format(*self.pattern) if self.pattern else self.sparsity and f"{self.sparsity:.0%} zeros"
        efforts = {algorithm.effort for algorithm in self._calibrated}
        effort = next((f"{effort} effort" for effort in ("max", "best", "fast") if effort in efforts), "")
        words = (self.method, zeros or "", self.quantization.label if self.quantization else "", effort)
        return ", ".join(filter(None, words)) or (f"shares {self.tied_to.name}" if self.tied_to else "left alone")


@dataclass(frozen=True)
class CacheQuantization:
    """Scales for the keys and values of attention modules."""

    args: QuantizationArgs
    modules: tuple[str, ...]
    heads: int
    kept: bool = False
    """The source has these scales already."""

    @property
    def needs_inputs(self) -> bool:
        return not self.kept and self.args.dynamic is not True


@dataclass(frozen=True)
class Steps:
    layers: Mapping[str, LayerPlan]
    transforms: tuple[Transform, ...] = ()
    smoothings: tuple[Smoothing, ...] = ()
    cache: CacheQuantization | None = None
    in_sequence: bool = False
    """Each block is calibrated on the outputs of the compressed blocks before it, not the original ones."""
    tensor_parallel_size: int = 1
    tied: tuple[Layer, Layer] | None = None
    """The embedding and the head, if the source has them as one tensor."""

    @property
    def needs_data(self) -> bool:
        cached = self.cache is not None and self.cache.needs_inputs
        return cached or bool(self.smoothings) or any(plan.needs_inputs for plan in self.layers.values())

    @property
    def follows_original(self) -> bool:
        """Whether the samples go through the original blocks and through the compressed ones, side by side."""
        return any(plan.needs_teacher or plan.is_tuned for plan in self.layers.values())

    def with_layers(self, plans: Sequence[LayerPlan]) -> "Steps":
        return replace(self, layers={**self.layers, **{plan.layer.name: plan for plan in plans}})

    @property
    def active(self) -> list[LayerPlan]:
        return [plan for plan in self.layers.values() if plan.active]

    def in_block(self, index: int | None) -> list[LayerPlan]:
        """The active layers; for None, those outside the blocks."""
        return [plan for plan in self.layers.values() if plan.layer.block == index and plan.active]

    def sample_stride(self, tokens: int) -> int:
        """One in so many calibration samples is used. That is all of them, unless every Hessian may be sampled."""
        readers = [plan for plan in self.layers.values() if plan.needs_inputs]
        has_static_scales = any(plan.quantization and plan.quantization.calibrates_activations for plan in readers)
        if has_static_scales or self.cache or not readers or not all(plan.may_sample for plan in readers):
            return 1
        is_fast = {effort for plan in readers for effort in plan.efforts} == {"fast"}
        if not is_fast and any(plan.layer.role == "tower" for plan in readers):  # It sees few of the rows as it is.
            return 1
        return sampling_stride(tokens, max(plan.layer.columns for plan in readers), is_fast)

    @property
    def general_share(self) -> float:
        """How much of the calibration may be built-in text."""
        return max((x.level.general_share for plan in self.active for x in plan.algorithms), default=0.0)

    def is_read_after(self, index: int, blocks: int) -> bool:
        """Whether anything reads the activations that a block gives."""
        return index + 1 < self.calibrated_blocks(blocks) or any(plan.needs_inputs for plan in self.in_block(None))

    def calibrates_twice(self, plans: list[LayerPlan]) -> bool:
        """Static scales are for the activations of the finished block, which rounding alone hardly moves."""
        is_static = any(plan.quantization and plan.quantization.calibrates_activations for plan in plans)
        is_changed = any(plan.smoothers or plan.pruners for plan in plans)
        return is_changed and (is_static or bool(self.cache and self.cache.needs_inputs))

    def calibrated_blocks(self, blocks: int) -> int:
        """How many of them the calibration samples must pass through."""
        watched = [plan.layer.block for plan in self.layers.values() if plan.needs_inputs]
        if None in watched or self.smoothings or (self.cache and self.cache.needs_inputs):
            return blocks
        return max((block + 1 for block in watched if block is not None), default=0)


@dataclass
class StepsBuilder:
    """The steps while a recipe is being resolved, which is the only time at which they change."""

    layers: dict[str, LayerPlan]
    tied: tuple[Layer, Layer] | None = None
    transforms: list[Transform] = field(default_factory=list)
    smoothings: list[Smoothing] = field(default_factory=list)
    cache: CacheQuantization | None = None

    def __getitem__(self, layer: Layer) -> LayerPlan:
        return self.layers[layer.name]

    def update(self, layer: Layer, **changes: Any) -> None:
        self.layers[layer.name] = replace(self[layer], **changes)


def fused_siblings(plans: list[LayerPlan]) -> list[list[LayerPlan]]:
    """The same layers, with those that are served as one matrix together."""
    groups: dict[tuple[str, str, int], list[LayerPlan]] = {}
    for plan in plans:
        parent, _, leaf = plan.layer.name.rpartition(".")
        whole = fused_with(leaf) or fused_with(plan.layer.key.rpartition(".")[2]) or leaf
        groups.setdefault((parent, whole, plan.layer.columns), []).append(plan)
    return list(groups.values())


def names_of(plans: list[LayerPlan]) -> str:
    return some(plan.layer.name for plan in plans)


_ROUNDED_WEIGHTS, _SOLVED_WEIGHTS, _WEIGHTS_ON_A_DEVICE = 1 << 22, 1 << 25, 1 << 27
"""A solver pays for each column of each chunk, and more so on a GPU. None may depend on free memory: bytes would."""
_BATCHED_NUMBERS, _NUMBERS_ON_A_DEVICE = 1 << 22, 1 << 26
_ALIGNMENT = 128
"""Zero points are packed down the rows."""


def chunk_height(siblings: Sequence[LayerPlan], steps: Steps, device: torch.device) -> int | None:
    """How many rows are compressed at once of layers that are served as one matrix. None is all of them together."""
    limit = _SOLVED_WEIGHTS if any(plan.needs_statistics for plan in siblings) else _ROUNDED_WEIGHTS
    limit = limit if device.type == "cpu" else _WEIGHTS_ON_A_DEVICE
    if sum(plan.layer.rows * plan.layer.columns for plan in siblings) <= limit:
        return None
    if not all(_rows_stand_alone(plan, steps) for plan in siblings):
        return None
    return max(limit // siblings[0].layer.columns // _ALIGNMENT, 1) * _ALIGNMENT


def batch_size(siblings: Sequence[LayerPlan], device: torch.device) -> int:
    """How many experts of this shape are solved at once."""
    first = siblings[0]
    if first.layer.role != "expert" or not (first.quantizer and first.quantizer.batches_experts):
        return 1
    numbers = (sum(plan.layer.rows for plan in siblings) + first.layer.columns) * first.layer.columns
    return max((_BATCHED_NUMBERS if device.type == "cpu" else _NUMBERS_ON_A_DEVICE) // numbers, 1)


def solved_together(groups: list[list[LayerPlan]], device: torch.device) -> Iterator[list[list[LayerPlan]]]:
    """Batches of `fused_siblings`. Experts of one shape go together, and everything else alone."""
    by_shape: dict[object, list[list[LayerPlan]]] = {}
    for siblings in groups:
        layer = siblings[0].layer
        shape = (len(siblings), layer.rows, layer.columns) if layer.role == "expert" else layer.name
        by_shape.setdefault(shape, []).append(siblings)
    for alike in by_shape.values():
        size = batch_size(alike[0], device)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def shares_scale(plan: LayerPlan) -> bool:
    """Whether one scale depends on all its rows."""
    return bool(plan.quantizer and (grid := plan.grid) and (grid.tile[0] is None or grid.scale_kind == "relative"))


def _rows_stand_alone(plan: LayerPlan, steps: Steps) -> bool:
    layer, grid, args = plan.layer, plan.grid, plan.args
    if layer.transposed or layer.role == "expert" or (steps.smoothings and layer.block is not None):
        return False
    if plan.needs_teacher or any(algorithm.needs.whole_layer for algorithm in plan.algorithms):
        return False
    if not (plan.quantizer and grid and args):
        return True
    if plan.quantizer.cost.hessian_products and any(pruner.cost.hessian_products for pruner in plan.pruners):
        return False  # The two would take turns to factor the Hessian again for every chunk.
    if shares_scale(plan) and plan.pruners:
        return False
    if grid.tile[0] is None:
        return len(search_for(args.observer, args.observer_kwargs, grid, plan.needs_statistics).multiples) == 1
    return _ALIGNMENT % grid.tile[0] == 0
