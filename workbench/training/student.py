"""The weights under training, whose zeros stay zero and whose values stay on a grid."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from workbench.engine.calibration import Observations
from workbench.engine.reporter import Reporter
from workbench.engine.shards import Shards
from workbench.engine.weights import Ledger, Weights
from workbench.errors import ModelError, Notice, some
from workbench.formats.dense import matrix_tensors, quantized_layers
from workbench.methods.grid import Scales, round_to_grid, untiled
from workbench.methods.pruning import Amount, lowest, magnitude_mask
from workbench.models.skeleton import Skeleton
from workbench.models.weight_loader import WeightLoader
from workbench.planning.layer_plan import LayerPlan
from workbench.planning.plan import Plan
from workbench.training.config import Lesson

# Weights that an optimizer moves while their zeros stay zero and their values stay on a grid.
#
# A module's own parameter always holds what would be saved, so the model needs no wrappers and no hooks.


@dataclass(frozen=True)
class Knob:
    """A tensor for the optimizer."""

    tensor: torch.Tensor
    size: float
    """Of the weights that it stands for: the root of their mean square."""
    is_relative: bool = False
    """Whether a change of it changes them by that share of themselves."""


class Trainable:
    """An fp32 parameter. `zeros` is outputs by inputs, which a `transposed` parameter is not."""

    scales: Scales | None = None

    def __init__(self, held: torch.Tensor, transposed: bool = False, zeros: torch.Tensor | None = None) -> None:
        self.held, self.zeros, self._transposed = held, zeros, transposed
        self.knobs = [Knob(held, float(held.detach().norm()) / max(held.numel(), 1) ** 0.5)]

    @property
    def values(self) -> torch.Tensor:
        """A view of the weights in effect, as outputs by inputs."""
        return self._turned(self.held.detach())

    def take_gradient(self) -> None:
        """From the parameter to the knobs."""
        if self.zeros is not None and self.held.grad is not None:
            self._turned(self.held.grad).masked_fill_(self.zeros, 0.0)

    def settle(self) -> None:
        """From the knobs to the parameter. Momentum can move a weight that has no gradient."""
        if self.zeros is not None:
            self._free().masked_fill_(self.zeros, 0.0)

    def prune(self, share: float, last: Amount) -> None:
        """Add the smallest weights to the zeros. On the way to a pattern, only those that the pattern would take."""
        weights = self._free()
        zeros = torch.zeros_like(weights, dtype=torch.bool) if self.zeros is None else self.zeros
        if last.pattern and share < last.sparsity:
            scores = weights.abs().masked_fill_(~magnitude_mask(weights, last, zeros), torch.inf)
            self.zeros = zeros | lowest(scores.masked_fill_(zeros, -1.0), Amount(share), scores.numel())
        else:
            self.zeros = magnitude_mask(weights, replace(last, sparsity=share), zeros)
        self.settle()

    def state(self) -> list[torch.Tensor | None]:
        return [self.zeros, *(knob.tensor.detach() for knob in self.knobs)]

    def load(self, state: list[torch.Tensor | None]) -> None:
        zeros, *values = state
        self.zeros = None if zeros is None else zeros.to(self.held.device, copy=True)
        for knob, saved in zip(self.knobs, values, strict=True):
            assert saved is not None
            knob.tensor.detach().copy_(saved)
        self.settle()

    def _free(self) -> torch.Tensor:
        return self.values

    def _turned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.T if self._transposed else tensor


class Rounded(Trainable):
    """Its codes are those nearest to unrounded weights, which get the gradient as if there were no rounding.

    Plain scales are trained too. They multiply the codes afterwards, so that a new scale does not change a code.
    """

    def __init__(
        self, held: torch.Tensor, transposed: bool, zeros: torch.Tensor | None, unrounded: torch.Tensor, scales: Scales
    ) -> None:
        super().__init__(held, transposed, zeros)
        size, self._first = self.knobs[0].size, scales
        self._unrounded, self._gains = unrounded.contiguous(), torch.zeros_like(scales.scale)
        self.knobs = [Knob(self._unrounded.requires_grad_(), size)]
        if scales.grid.scale_kind == "plain":
            self.knobs.append(Knob(self._gains.requires_grad_(), size, is_relative=True))
        self.settle()

    def take_gradient(self) -> None:
        super().take_gradient()
        if self.held.grad is None:
            return
        gradient, self.held.grad = self._turned(self.held.grad).contiguous(), None
        self._unrounded.grad = gradient
        if self._gains.requires_grad:
            self._gains.grad = self._first.grid.tiles(gradient * self.values).sum((1, 3))

    def settle(self) -> None:
        super().settle()
        first, grid, (rows, columns) = self._first, self._first.grid, self._unrounded.shape
        self.scales, rounded = first, round_to_grid(self._free(), first)
        if self._gains.requires_grad:
            scale = (first.scale * self._gains.detach().exp()).to(grid.scale_dtype).float()
            self.scales = replace(first, scale=torch.where(scale == 0, first.scale, scale))
            gains = (self.scales.scale / first.scale)[:, None, :, None]
            rounded = untiled(grid.tiles(rounded).mul_(gains), (rows, columns))
        self.values.copy_(rounded)

    def _free(self) -> torch.Tensor:
        return self._unrounded.detach()


class Student:
    """`plan` changes nothing, and so says how the checkpoint is stored.

    `unrounded` is the teacher or an earlier state of the student, and is only ever read.
    """

    def __init__(self, plan: Plan, lesson: Lesson, unrounded: Skeleton, reporter: Reporter) -> None:
        self._plan, self._lesson, self._reporter, skeleton = plan, lesson, reporter, plan.skeleton
        self._weights, self._exemplar = (Weights(WeightLoader(x, plan.options.device)) for x in (skeleton, unrounded))
        self._stored, self._exact = (
            quantized_layers(skeleton.checkpoint),
            matrix_tensors(skeleton.checkpoint, torch.float32),
        )
        self._layers = {layer.weight: layer for layer in plan.steps.layers.values()}
        self._names: dict[str, list[str]] = {}
        """The parameters that are one tensor, by its key."""
        for name, parameter in skeleton.model.named_parameters(remove_duplicate=False):
            if name in skeleton.keys and parameter.is_floating_point():
                self._names.setdefault(skeleton.ties.get(key := skeleton.keys[name], key), []).append(name)
        if odd := [layer.layer.name for layer in self._layers.values() if layer.rounds]:
            raise ModelError(
                f"{some(odd)} have reordered groups, which cannot be trained. Compress the original again."
            )

    def trainables(self, within: str = "") -> dict[str, Trainable]:
        """Of the loaded parameters whose names start so. Those that are tied come once, under the first name."""
        found = {}
        for first, *others in (names for names in self._names.values() if all(x.startswith(within) for x in names)):
            layers = [self._layers[name] for name in (first, *others) if name in self._layers]
            is_frozen = any(name.rpartition(".")[0] in self._lesson.frozen for name in (first, *others))
            if is_frozen and not self._is_pruned(layers):
                continue
            held = self._weights.held(first)
            found[first] = self._trainable(held, layers[0]) if layers else Trainable(held)
            held.requires_grad_(not is_frozen)
        self._tell_of_zeros([self._layers[name] for name, x in found.items() if x.zeros is not None])
        return found

    def prune(self, trainables: dict[str, Trainable], step: int) -> None:
        """As the schedules have it before that step."""
        for gradual in (gradual for gradual in self._lesson.gradual if gradual.schedule.changes_at(step)):
            for layer, last in gradual.amounts.items():
                if trainable := trainables.get(f"{layer}.weight"):
                    trainable.prune(gradual.schedule.sparsity(step, last.sparsity), last)

    def write(self, trainables: dict[str, Trainable], shards: Shards) -> None:
        """Over what `shards` has carried over from the checkpoint."""
        skeleton, specs = self._plan.skeleton, self._plan.output.specs
        for first, trainable in trainables.items():
            key = skeleton.keys[first]
            for name in self._names[skeleton.ties.get(key, key)]:
                if trainable.scales and self._layers[name].grid:
                    shards.quantized(self._layers[name], trainable.values, trainable.scales)
                elif skeleton.keys[name] in specs or skeleton.keys[name] not in skeleton.ties:
                    shards.parameter(name, self._weights.stored(name, trainable.values))
            if first in self._layers:
                self._report(self._layers[first], trainable.values)

    def _is_pruned(self, layers: Iterable[LayerPlan]) -> bool:
        return any(layer.layer.name in gradual.amounts for layer in layers for gradual in self._lesson.gradual)

    def _trainable(self, held: torch.Tensor, plan: LayerPlan) -> Trainable:
        zeros = self._weights.zeros(plan)
        if not plan.grid:
            return Trainable(held, plan.layer.transposed, zeros)
        parts = {
            name: x.to(held.device, torch.float32)
            for name, x in self._stored[plan.layer.key].scales(torch.float32).items()
        }
        scale, zero_point = (
            torch.atleast_2d(parts[name]) if name in parts else None for name in ("weight_scale", "weight_zero_point")
        )
        assert scale is not None
        scales = Scales(plan.grid, torch.where(scale == 0, 1.0, scale), zero_point, parts.get("weight_global_scale"))
        rounded = self._exact[f"{plan.layer.key}.weight"].read().to(held.device, torch.float32, copy=True)
        return Rounded(held, plan.layer.transposed, zeros, self._unrounded(plan, rounded, scales), scales)

    def _unrounded(self, plan: LayerPlan, rounded: torch.Tensor, scales: Scales) -> torch.Tensor:
        """The teacher's weights where the layer is just these rounded, since they say which codes were close calls."""
        if plan.weight not in self._exemplar or (original := self._exemplar[plan.weight]).shape != rounded.shape:
            return rounded
        agree = round_to_grid(original, scales) == round_to_grid(rounded, scales)
        is_plain = int(agree.logical_or(rounded == 0).count_nonzero()) >= 0.99 * agree.numel()
        return torch.where(agree, original, rounded) if is_plain else rounded

    def _tell_of_zeros(self, holding: list[LayerPlan]) -> None:
        if any(not plan.keeps_zeros for plan in holding) and any(x.keeps_zeros for x in self._layers.values()):
            message = "Sparse layers that ConstantPruningModifier does not name keep their zeros too."
            self._reporter.notice(Notice("note", message))

    def _report(self, plan: LayerPlan, values: torch.Tensor) -> None:
        ledger, weights = Ledger(), self._weights
        ledger.measure(plan, values, weights.reference(plan.weight), None)
        method = "magnitude+" * self._is_pruned([plan]) + self._lesson.method
        weights.changed[plan.weight] = values
        self._reporter.layer(replace(ledger.result(plan, Observations()), method=method), weights.portrait(plan))
        weights.release(plan)
