"""A recipe's steps, resolved to layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench.errors import some
from workbench.methods.effort import sampling_stride
from workbench.methods.grid import Grid
from workbench.methods.pruning import Amount
from workbench.methods.scales import search_for
from workbench.models.layers import Layer
from workbench.planning.model_info import fused_with
from workbench.recipe.modifiers import (
    AutoRoundModifier,
    GPTQModifier,
    Modifier,
    PruningModifier,
    SmoothingModifier,
    SparseGPTModifier,
    SpinQuantModifier,
)
from workbench.recipe.schemes import Effort, QuantizationArgs, Scheme


@dataclass(frozen=True)
class Rotating:
    modifier: SpinQuantModifier
    sizes: dict[str, int]
    """Of the matrix of R1, of R2, or of both."""


@dataclass(frozen=True, eq=False)
class Smoothing:
    step: int
    modifier: SmoothingModifier
    mappings: dict[int, list[tuple[list[str], list[str]]]] | None
    """For each block, the modules that each written mapping names as (smoothed, balanced); None to find them."""
    ignored: frozenset[str]

    @property
    def method(self) -> str:
        return self.modifier.method


@dataclass(frozen=True)
class Pruning:
    step: int
    modifier: PruningModifier
    amount: Amount

    @property
    def refits(self) -> bool:
        """Whether a method that only chooses a mask is followed by a fit of the remaining weights."""
        return self.modifier.effort == "best" and not isinstance(self.modifier, SparseGPTModifier)

    @property
    def method(self) -> str:
        if self.refits:
            return f"{self.modifier.method}+refit"
        return "admm" if self.modifier.effort == "best" else self.modifier.method


@dataclass(frozen=True)
class Quantization:
    step: int | None
    """None for a scheme that the source checkpoint has already."""
    method: str
    """That of its modifier; or "kept", for the codes of the source."""
    scheme: Scheme
    """As the recipe means it, with its observers."""
    stored: Any
    """As the checkpoint's config will state it: a compressed-tensors `QuantizationScheme`."""
    label: str
    signed: bool = False
    solver: GPTQModifier | None = None
    tuner: AutoRoundModifier | None = None
    rule: Modifier | None = None
    """A step whose function in `methods.rules` does the rounding."""

    @property
    def calibrates_activations(self) -> bool:
        kinds = (self.scheme.input_activations, self.scheme.output_activations)
        return self.method != "kept" and any(args and args.dynamic is not True for args in kinds)

    @property
    def activation_order(self) -> bool:
        weights = self.scheme.weights
        if weights and "actorder" in weights.model_fields_set:
            return weights.actorder is not None
        return self.solver is not None and self.solver.actorder is not None


@dataclass
class LayerPlan:
    layer: Layer
    smoothings: list[Smoothing] = field(default_factory=list)
    prunings: list[Pruning] = field(default_factory=list)
    keeps_zeros: bool = False
    quantization: Quantization | None = None
    rotated: bool = False
    smoothed_after_pruning: bool = False
    """Its block is, which may rescale it even if the step is not for its sake."""
    tied_to: Layer | None = None
    """For a table that is quantized and stays the head too, that head; and for the head, the table."""
    is_named: bool = False
    """Its quantizing step gives its very name."""

    @property
    def weight(self) -> str:
        """The name of its weight parameter."""
        return f"{self.layer.name}.weight"

    @property
    def reader(self) -> str | None:
        """The module that multiplies calibration inputs by its weight. A table only looks rows up."""
        if self.layer.role == "embedding":
            return self.tied_to.name if self.tied_to else None
        return self.layer.name

    @property
    def rounds(self) -> bool:
        """Whether its weights are put on a grid by this run."""
        return bool(self.quantization and self.quantization.method != "kept" and self.quantization.scheme.weights)

    @property
    def changes(self) -> bool:
        return bool(self.rotated or self.smoothings or self.prunings or self.rounds)

    @property
    def active(self) -> bool:
        return bool(self.changes or self.keeps_zeros or self.quantization)

    @property
    def needs_inputs(self) -> bool:
        """Whether it cannot be done without calibration data."""
        return self.needs_statistics or bool(self.quantization and self.quantization.calibrates_activations)

    @property
    def needs_statistics(self) -> bool:
        """Whether its weights depend on the Hessian of its inputs."""
        if self.smoothings or any(pruning.method != "magnitude" for pruning in self.prunings):
            return True
        found = self.quantization
        weighted = bool(found and found.scheme.weights and found.scheme.weights.observer == "imatrix_mse")
        return bool(found and (found.method not in ("rtn", "kept") or (self.rounds and weighted)))

    @property
    def rounding_effort(self) -> Effort:
        return self.quantization.solver.effort if self.quantization and self.quantization.solver else "default"

    @property
    def efforts(self) -> set[Effort]:
        """Those of the steps that read its Hessian."""
        found = {pruning.modifier.effort for pruning in self.prunings if pruning.method != "magnitude"}
        alone = replace(self, prunings=[])
        return found | ({"default" if self.smoothings else self.rounding_effort} if alone.needs_statistics else set())

    @property
    def aims(self) -> bool:
        """Whether it is fitted to the original model's outputs, rather than to its own weights."""
        is_best = self.rounding_effort == "best" or any(pruning.modifier.effort == "best" for pruning in self.prunings)
        return is_best and self.layer.block is not None

    @property
    def couples(self) -> bool:
        """Whether its outputs are weighed by their effect on the loss. An expert sees too few tokens for that."""
        wanted = self.rounding_effort == "best" or any(pruning.method == "admm" for pruning in self.prunings)
        return wanted and self.aims and self.layer.role != "expert"

    @property
    def is_joint(self) -> bool:
        """Whether ADMM rounds it too, while the mask can still move. An order that the recipe names gets its sweep."""
        found, last = self.quantization, self.prunings[-1] if self.prunings else None
        if not (found and found.solver and found.scheme.weights and last):
            return False
        is_ordered = "actorder" in found.solver.model_fields_set | found.scheme.weights.model_fields_set
        is_best = last.method == "admm" and self.rounding_effort == "best"
        return is_best and not is_ordered and not self.smoothed_after_pruning

    @property
    def tunes(self) -> bool:
        return bool(self.quantization and self.quantization.tuner)

    def token_stride(self, tokens: int) -> int:
        """Its Hessian counts one in so many of the `tokens`. Rounding loses little by that, and pruning more."""
        is_rounded = bool(self.quantization and self.quantization.solver) and self.rounding_effort != "best"
        is_only_rounded = is_rounded and not replace(self, quantization=None).needs_statistics
        return sampling_stride(tokens, self.layer.columns) if is_only_rounded or self.efforts == {"fast"} else 1

    @property
    def method(self) -> str:
        return "+".join(self.methods)

    @property
    def methods(self) -> list[str]:
        """In the order in which they run."""
        steps: list[Smoothing | Pruning] = [*self.smoothings, *self.prunings]
        names = [name for step in sorted(steps, key=lambda step: step.step) for name in step.method.split("+")]
        last = ["joint" if self.is_joint else self.quantization.method] if self.quantization else []
        return ["spinquant"] * self.rotated + ["constant"] * self.keeps_zeros + names + last

    @property
    def sparsity(self) -> float:
        return max((pruning.amount.sparsity for pruning in self.prunings), default=0.0)

    @property
    def pattern(self) -> tuple[int, int] | None:
        return next((pruning.amount.pattern for pruning in reversed(self.prunings) if pruning.amount.pattern), None)

    @property
    def description(self) -> str:
        """Its treatment in a few words."""
        zeros = "{}:{}".format(*self.pattern) if self.pattern else self.sparsity and f"{self.sparsity:.0%} zeros"
        efforts = {self.rounding_effort, *self.efforts}
        effort = next((f"{effort} effort" for effort in ("best", "fast") if effort in efforts), "")
        words = (self.method, zeros or "", self.quantization.label if self.quantization else "", effort)
        return ", ".join(filter(None, words)) or (f"shares {self.tied_to.name}" if self.tied_to else "left alone")

    @property
    def bits(self) -> int:
        weights = self.quantization and self.quantization.scheme.weights
        return weights.num_bits if weights else 8 * self.layer.dtype.itemsize

    @property
    def grid(self) -> Grid | None:
        if not self.quantization or not self.quantization.scheme.weights:
            return None
        return Grid.of(self.quantization.stored.weights, self.layer.dtype, self.quantization.signed)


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


@dataclass
class Steps:
    layers: dict[str, LayerPlan]
    smoothings: list[Smoothing] = field(default_factory=list)
    cache: CacheQuantization | None = None
    rotating: Rotating | None = None
    in_sequence: bool = False
    """Each block is calibrated on the outputs of the compressed blocks before it, not the original ones."""
    tensor_parallel_size: int = 1
    initialiser_reads: dict[tuple[str, ...], bool] = field(default_factory=dict)
    """For some packed layers, whether the model's class fails to load without their weights, once that is known."""
    tied: tuple[Layer, Layer] | None = None
    """The table and the head, if the source has them as one tensor."""

    @property
    def needs_data(self) -> bool:
        cached = self.cache is not None and self.cache.needs_inputs
        return cached or bool(self.smoothings) or any(plan.needs_inputs for plan in self.layers.values())

    @property
    def follows_original(self) -> bool:
        """Whether the rows go through the original blocks and through the compressed ones, side by side."""
        return any(plan.aims or plan.tunes for plan in self.layers.values())

    @property
    def active(self) -> list[LayerPlan]:
        return [plan for plan in self.layers.values() if plan.active]

    def in_block(self, index: int | None) -> list[LayerPlan]:
        """The active layers; for None, those outside the blocks."""
        return [plan for plan in self.layers.values() if plan.layer.block == index and plan.active]

    def row_stride(self, tokens: int) -> int:
        """One in so many calibration rows is used, which is all of them unless every step that reads them is fast."""
        readers = [plan for plan in self.layers.values() if plan.needs_inputs]
        has_static_scales = any(plan.quantization and plan.quantization.calibrates_activations for plan in readers)
        if has_static_scales or self.cache or {effort for plan in readers for effort in plan.efforts} != {"fast"}:
            return 1
        return sampling_stride(tokens, max(plan.layer.columns for plan in readers))

    def needs_rows_after(self, index: int, blocks: int) -> bool:
        """Whether anything reads the rows that a block gives."""
        return index + 1 < self.calibrated_blocks(blocks) or any(plan.needs_inputs for plan in self.in_block(None))

    def calibrates_twice(self, plans: list[LayerPlan]) -> bool:
        """Static scales are for the activations of the finished block, which rounding alone hardly moves."""
        is_static = any(plan.quantization and plan.quantization.calibrates_activations for plan in plans)
        is_changed = any(plan.smoothings or plan.prunings for plan in plans)
        return is_changed and (is_static or bool(self.cache and self.cache.needs_inputs))

    def calibrated_blocks(self, blocks: int) -> int:
        """How many of them the calibration rows must pass through."""
        watched = [plan.layer.block for plan in self.layers.values() if plan.needs_inputs]
        if None in watched or self.smoothings or (self.cache and self.cache.needs_inputs):
            return blocks
        return max((block + 1 for block in watched if block is not None), default=0)


def fused_siblings(plans: list[LayerPlan]) -> list[list[LayerPlan]]:
    """The same layers, with those that are served as one matrix together."""
    groups: dict[tuple[str, str, int], list[LayerPlan]] = {}
    for plan in plans:
        parent, _, leaf = plan.layer.name.rpartition(".")
        whole = fused_with(leaf) or fused_with(plan.layer.key.rpartition(".")[2]) or leaf
        groups.setdefault((parent, whole, plan.layer.columns), []).append(plan)
    return list(groups.values())


def by_scheme(steps: Steps) -> list[list[LayerPlan]]:
    """The quantized layers, grouped by how they are stored, the largest group first."""
    groups: dict[str, list[LayerPlan]] = {}
    quantized = [(plan, plan.quantization.stored) for plan in steps.layers.values() if plan.quantization]
    spelled = {key: repr(stored) for key, stored in {id(stored): stored for _, stored in quantized}.items()}
    for plan, stored in quantized:
        groups.setdefault(spelled[id(stored)], []).append(plan)
    return sorted(groups.values(), key=len, reverse=True)


def names_of(plans: list[LayerPlan]) -> str:
    return some(plan.layer.name for plan in plans)


_ROUNDED_WEIGHTS, _SOLVED_WEIGHTS, _WEIGHTS_ON_A_DEVICE = 1 << 22, 1 << 25, 1 << 27
"""A solver pays for each column of each slab, and more so on a GPU. None may depend on free memory: bytes would."""
_BATCHED_NUMBERS, _NUMBERS_ON_A_DEVICE = 1 << 22, 1 << 26
_BY_ROWS = {"spinquant", "constant", "magnitude", "wanda", "sparsegpt", "admm", "rtn", "gptq", "joint", "kept"}
"""The methods that can treat a row without the others."""
_ALIGNMENT = 128
"""Zero points are packed down the rows."""


def chunk_height(siblings: Sequence[LayerPlan], steps: Steps, device: torch.device) -> int | None:
    """For layers that are served as one matrix; None if they are held whole, and together."""
    limit = _SOLVED_WEIGHTS if any(plan.needs_statistics for plan in siblings) else _ROUNDED_WEIGHTS
    limit = limit if device.type == "cpu" else _WEIGHTS_ON_A_DEVICE
    if sum(plan.layer.rows * plan.layer.columns for plan in siblings) <= limit:
        return None
    if not all(_rows_stand_alone(plan, steps) for plan in siblings):
        return None
    return max(limit // siblings[0].layer.columns // _ALIGNMENT, 1) * _ALIGNMENT


def batch_size(siblings: Sequence[LayerPlan], device: torch.device) -> int:
    """How many experts of this shape GPTQ rounds at once."""
    first = siblings[0]
    if first.layer.role != "expert" or not (first.quantization and first.quantization.solver):
        return 1
    numbers = (sum(plan.layer.rows for plan in siblings) + first.layer.columns) * first.layer.columns
    return max((_BATCHED_NUMBERS if device.type == "cpu" else _NUMBERS_ON_A_DEVICE) // numbers, 1)


def shares_scale(plan: LayerPlan) -> bool:
    """Whether one scale depends on all its rows."""
    return bool(plan.rounds and (grid := plan.grid) and (grid.tile[0] is None or grid.scale_kind == "relative"))


def _rows_stand_alone(plan: LayerPlan, steps: Steps) -> bool:
    layer, methods = plan.layer, set(plan.methods)
    if layer.transposed or layer.role == "expert" or (steps.smoothings and layer.block is not None):
        return False
    if plan.aims or plan.tunes or not methods <= _BY_ROWS:
        return False
    # A mask for a whole layer ranks its rows together. Two solvers would each factor the Hessian again for every slab.
    if any(not x.amount.pattern and x.modifier.method != "wanda" for x in plan.prunings):
        return False
    if {"sparsegpt", "admm"} & methods and {"gptq", "joint"} & methods:
        return False
    if not plan.rounds:
        return True
    assert plan.grid and plan.quantization and plan.quantization.scheme.weights
    args = plan.quantization.scheme.weights
    if shares_scale(plan) and plan.prunings:
        return False
    if plan.grid.tile[0] is None:
        return len(search_for(args.observer, args.observer_kwargs, plan.grid, plan.needs_statistics).multiples) == 1
    return _ALIGNMENT % plan.grid.tile[0] == 0
