"""The weights under training, whose zeros stay zero and whose values stay on their quantization grid.

A module's own parameter always holds what would be saved, so the model needs no wrappers and no hooks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch

from workbench.algorithms.base import LayerState
from workbench.engine.metrics import LayerMetrics
from workbench.engine.reporter import Reporter
from workbench.engine.shards import Shards
from workbench.engine.weights import BlockWeights
from workbench.errors import ModelError, Notice, some
from workbench.formats.reading import exact_layers
from workbench.methods.grid import Scales, round_to_grid, untiled
from workbench.methods.pruning import Amount, lowest, magnitude_mask, zeros_to_keep
from workbench.models.skeleton import Skeleton
from workbench.models.weight_loader import WeightLoader
from workbench.planning.layer_plan import LayerPlan
from workbench.planning.plan import Plan
from workbench.training.config import TrainingConfig


@dataclass(frozen=True)
class ParameterGroup:
    """A tensor that the optimizer updates, with a learning rate of its own."""

    tensor: torch.Tensor
    size: float
    """The root mean square of the weights that it stands for."""
    is_relative: bool = False
    """Whether it is the logarithm of a factor on those weights, rather than the weights themselves."""


def _clear_(values: torch.Tensor, zeros: torch.Tensor) -> None:
    """`masked_fill_` with 0 for fp32, by the bits. On a CPU that one is twenty times slower, with a branch for each."""
    values.view(torch.int32).bitwise_and_(zeros.view(torch.int8) - 1)


class Trainable:
    """An fp32 parameter and its mask. `zeros` is outputs by inputs, which a `transposed` parameter is not."""

    scales: Scales | None = None

    def __init__(self, parameter: torch.Tensor, transposed: bool = False, zeros: torch.Tensor | None = None) -> None:
        self.parameter, self.zeros, self._transposed = parameter, zeros, transposed
        self.groups = [ParameterGroup(parameter, float(parameter.detach().norm()) / max(parameter.numel(), 1) ** 0.5)]

    @property
    def values(self) -> torch.Tensor:
        """A view of the weights in effect, as outputs by inputs."""
        return self._oriented(self.parameter.detach())

    def route_gradient(self) -> None:
        """Pass the parameter's gradient on to the groups, without that of the pruned weights."""
        if self.zeros is not None and self.parameter.grad is not None:
            _clear_(self._oriented(self.parameter.grad), self.zeros)

    def project(self) -> None:
        """Set the parameter from the groups. The zeros are set again, since momentum can move them."""
        if self.zeros is not None:
            _clear_(self._latent(), self.zeros)

    def prune(self, share: float, last: Amount) -> None:
        """Add the smallest weights to the zeros. On the way to a pattern, only those that the pattern would take."""
        weights = self._latent()
        zeros = torch.zeros_like(weights, dtype=torch.bool) if self.zeros is None else self.zeros
        if last.pattern and share < last.sparsity:
            scores = weights.abs().masked_fill_(~magnitude_mask(weights, last, zeros), torch.inf)
            self.zeros = zeros | lowest(scores.masked_fill_(zeros, -1.0), Amount(share), scores.numel())
        else:
            self.zeros = magnitude_mask(weights, replace(last, sparsity=share), zeros)
        self.project()

    def state(self) -> list[torch.Tensor | None]:
        return [self.zeros, *(group.tensor.detach() for group in self.groups)]

    def load(self, state: list[torch.Tensor | None]) -> None:
        zeros, *values = state
        self.zeros = None if zeros is None else zeros.to(self.parameter.device, copy=True)
        for group, saved in zip(self.groups, values, strict=True):
            assert saved is not None
            group.tensor.detach().copy_(saved)
        self.project()

    def _latent(self) -> torch.Tensor:
        return self.values

    def _oriented(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.T if self._transposed else tensor


class QuantizedTrainable(Trainable):
    """Quantization-aware training with the straight-through estimator.

    The codes are those nearest to latent, unrounded weights, which get the gradient as if there were no rounding. Plain
    scales are trained too. They multiply the codes afterwards, so that a new scale does not change a code.
    """

    def __init__(
        self,
        parameter: torch.Tensor,
        transposed: bool,
        zeros: torch.Tensor | None,
        unrounded: torch.Tensor,
        scales: Scales,
    ) -> None:
        super().__init__(parameter, transposed, zeros)
        size = self.groups[0].size
        self._initial_scales = scales
        self._unrounded = unrounded.contiguous()
        self._gains = torch.zeros_like(scales.scale)
        self.groups = [ParameterGroup(self._unrounded.requires_grad_(), size)]
        if scales.grid.scale_kind == "plain":
            self.groups.append(ParameterGroup(self._gains.requires_grad_(), size, is_relative=True))
        self.project()

    def route_gradient(self) -> None:
        super().route_gradient()
        if self.parameter.grad is None:
            return
        gradient, self.parameter.grad = self._oriented(self.parameter.grad).contiguous(), None
        self._unrounded.grad = gradient
        if self._gains.requires_grad:
            self._gains.grad = self._initial_scales.grid.tiles(gradient * self.values).sum((1, 3))

    def project(self) -> None:
        super().project()
        first, grid = self._initial_scales, self._initial_scales.grid
        rows, columns = self._unrounded.shape
        rounded = round_to_grid(self._latent(), first)
        self.scales = first
        if self._gains.requires_grad:
            scale = (first.scale * self._gains.detach().exp()).to(grid.scale_dtype).float()
            self.scales = replace(first, scale=torch.where(scale == 0, first.scale, scale))
            gains = (self.scales.scale / first.scale)[:, None, :, None]
            rounded = untiled(grid.tiles(rounded).mul_(gains), (rows, columns))
        self.values.copy_(rounded)

    def _latent(self) -> torch.Tensor:
        return self._unrounded.detach()


class Student:
    """Turns the model's parameters into trainables, and writes those back in the form that the checkpoint has.

    `plan` changes no weight, and so says what that form is. `unrounded` is the teacher or an earlier state of the
    student, and is only ever read.
    """

    def __init__(self, plan: Plan, config: TrainingConfig, unrounded: Skeleton, reporter: Reporter) -> None:
        self._plan, self._config, self._reporter = plan, config, reporter
        skeleton, device = plan.skeleton, plan.options.device
        self._weights = BlockWeights(WeightLoader(skeleton, device))
        self._unrounded_weights = BlockWeights(WeightLoader(unrounded, device))
        self._stored, self._exact = exact_layers(skeleton.checkpoint)
        self._layers = {layer.weight: layer for layer in plan.steps.layers.values()}
        self._names: dict[str, list[str]] = {}
        """The names of the parameters that share each tensor, by its key in the checkpoint."""
        for name, parameter in skeleton.model.named_parameters(remove_duplicate=False):
            if name in skeleton.keys and parameter.is_floating_point():
                self._names.setdefault(skeleton.ties.get(key := skeleton.keys[name], key), []).append(name)
        if odd := [layer.layer.name for layer in self._layers.values() if layer.quantizer]:
            raise ModelError(
                f"{some(odd)} have reordered groups, which cannot be trained. Compress the original again."
            )

    def trainables(self, within: str = "") -> dict[str, Trainable]:
        """The loaded parameters whose names start with `within`. Tied ones come once, under the first name."""
        trainables = {}
        for first, *others in (names for names in self._names.values() if all(x.startswith(within) for x in names)):
            layers = [self._layers[name] for name in (first, *others) if name in self._layers]
            is_frozen = any(name.rpartition(".")[0] in self._config.frozen for name in (first, *others))
            if is_frozen and not self._is_pruned(layers):
                continue
            parameter = self._weights.held(first)
            trainables[first] = self._trainable(parameter, layers[0]) if layers else Trainable(parameter)
            parameter.requires_grad_(not is_frozen)
        self._note_unnamed_zeros([self._layers[name] for name, x in trainables.items() if x.zeros is not None])
        return trainables

    def prune(self, trainables: dict[str, Trainable], step: int) -> None:
        """Prune as far as the schedules ask for before that step."""
        for gradual in (gradual for gradual in self._config.gradual if gradual.schedule.changes_at(step)):
            for layer, last in gradual.amounts.items():
                if trainable := trainables.get(f"{layer}.weight"):
                    trainable.prune(gradual.schedule.sparsity(step, last.sparsity), last)

    def write(self, trainables: dict[str, Trainable], shards: Shards) -> None:
        """Write the trained weights over those that `shards` has copied from the checkpoint."""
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
        return any(layer.layer.name in gradual.amounts for layer in layers for gradual in self._config.gradual)

    def _trainable(self, parameter: torch.Tensor, plan: LayerPlan) -> Trainable:
        zeros = zeros_to_keep(self._weights.read(plan.weight), self._weights.sparse_from(plan))
        if not plan.grid:
            return Trainable(parameter, plan.layer.transposed, zeros)
        stored = self._stored[plan.layer.key].scales_on(plan.grid)
        scale, zero_point, global_scale = (
            None if part is None else part.to(parameter.device, torch.float32)
            for part in (stored.scale, stored.zero_point, stored.global_scale)
        )
        assert scale is not None
        scales = Scales(plan.grid, torch.where(scale == 0, 1.0, scale), zero_point, global_scale)
        rounded = self._exact[f"{plan.layer.key}.weight"].read().to(parameter.device, torch.float32, copy=True)
        return QuantizedTrainable(
            parameter, plan.layer.transposed, zeros, self._unrounded(plan, rounded, scales), scales
        )

    def _unrounded(self, plan: LayerPlan, rounded: torch.Tensor, scales: Scales) -> torch.Tensor:
        """The original weights if the layer is their plain rounding, since they say which codes were close calls."""
        originals = self._unrounded_weights
        if plan.weight not in originals or (original := originals.read(plan.weight)).shape != rounded.shape:
            return rounded
        agree = round_to_grid(original, scales) == round_to_grid(rounded, scales)
        is_plain = int(agree.logical_or(rounded == 0).count_nonzero()) >= 0.99 * agree.numel()
        return torch.where(agree, original, rounded) if is_plain else rounded

    def _note_unnamed_zeros(self, holding: list[LayerPlan]) -> None:
        if any(not plan.keeps_zeros for plan in holding) and any(x.keeps_zeros for x in self._layers.values()):
            message = "Sparse layers that ConstantPruningModifier does not name keep their zeros too."
            self._reporter.notice(Notice("note", message))

    def _report(self, plan: LayerPlan, values: torch.Tensor) -> None:
        metrics, weights = LayerMetrics(plan), self._weights
        metrics.add(LayerState(values, partial(weights.reference, plan.weight)), weights.source(plan.weight))
        method = "magnitude+" * self._is_pruned([plan]) + self._config.method
        self._reporter.layer(replace(metrics.result(None, {}), method=method), metrics.portrait)
        weights.release(plan.weight)
