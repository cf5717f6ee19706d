"""Estimating what each candidate scheme, on each layer, would add to the model's KL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from workbench.budget.search_space import Eligible, candidates_for, planned
from workbench.engine.calibration import Calibrator, Observations
from workbench.engine.distributed import ProcessGroup
from workbench.engine.fisher import Backward, spread_rows
from workbench.engine.reporter import Reporter
from workbench.errors import ModelError
from workbench.methods.effort import EFFORT_LEVELS
from workbench.methods.gptq import Stack, gptq, rounding_factor
from workbench.methods.grid import Grid, Scales, round_to_grid
from workbench.methods.hessian import Factor, InputStatistics
from workbench.methods.scales import find_scales, search_for
from workbench.models.devices import release_heap
from workbench.models.layers import Layer, matrix
from workbench.models.runner import runner_for
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options
from workbench.planning.plan import Plan, make_plan
from workbench.recipe.modifiers import GPTQModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import SearchSettings
from workbench.storage import safetensors_file

# What rounding a layer to each of several grids would add to the model's KL, from a sample of its rows.
#
# To second order that is the mean of <Δ, M>² / 2 for each token, where Δ is the change of the weights and M a gradient
# of the surprise at tokens that the model draws itself. GPTQ leaves Δ = E U, in which the entries of E are its rounding
# errors and nearly independent. So the KL is the sum of E² times the mean of (M Uᵀ)², entry by entry, which a few
# gradients give with little noise.


GRADIENTS = 16
"""How many are kept of each layer. Further batches are added to them, which leaves their mean squares right."""


@dataclass(frozen=True)
class Sample:
    rows: torch.Tensor
    stands_for: torch.Tensor
    """How many of the layer's rows each of these counts as."""
    gradients: torch.Tensor
    """(GRADIENTS, rows, columns)"""

    @classmethod
    def draw(cls, importance: torch.Tensor, count: int, columns: int) -> "Sample":
        """About `count` rows. Half the chances go by `importance`, which is only a guess, and half evenly."""
        shares = (importance.cpu().double() / float(importance.sum())).nan_to_num_(1 / len(importance))
        chances = (count / 2 * (shares + 1 / len(shares))).clamp_(max=1)
        if count >= len(shares):
            chances.fill_(1)
        # Evenly spaced along the rows in order of their chances, so that every kind of row has its share.
        order = chances.argsort(stable=True)
        passed = (chances[order].cumsum(0) + 0.5).floor()
        rows = order[passed.diff(prepend=passed.new_zeros(1)) > 0].sort().values
        gradients = torch.zeros(GRADIENTS, len(rows), columns, device=importance.device)
        return cls(rows.to(importance.device), (1 / chances[rows]).float().to(importance.device), gradients)

    def add(self, batch: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        """`gradients` are those at the outputs of the sampled rows."""
        self.gradients[batch % GRADIENTS].addmm_(gradients.flatten(0, -2).T.float(), inputs.flatten(0, -2).float())


def divergences(
    W: torch.Tensor, gradients: torch.Tensor, grids: Sequence[Grid], hessian: torch.Tensor | None, dampening: float
) -> list[torch.Tensor]:
    """For each grid, the KL that each row of `W` adds over all tokens. Without a Hessian it is rounded to nearest."""
    factor = None if hessian is None else rounding_factor(hessian, dampening)
    curvature = torch.zeros_like(W)
    for M in gradients:
        curvature += (M[:, factor.order] @ factor.U.T if factor else M).square()
    errors: dict[Grid, torch.Tensor] = {}
    for bits in dict.fromkeys(grid.bits for grid in grids):
        alike = [grid for grid in grids if grid.bits == bits]
        if factor and hessian is not None:
            found = _gptq_errors(W, alike, factor, hessian.diagonal() / hessian.diagonal().mean())
        else:
            found = [W - round_to_grid(W, find_scales(W, grid)) for grid in alike]
        errors |= {grid: E.square().mul_(curvature).sum(1) / 2 for grid, E in zip(alike, found, strict=True)}
    return [errors[grid] for grid in grids]


def _gptq_errors(
    W: torch.Tensor, grids: Sequence[Grid], factor: Factor, importance: torch.Tensor
) -> list[torch.Tensor]:
    """E for grids that differ only in their groups. They share one sweep, with each scale repeated as needed."""
    widths = [grid.tile[1] or W.shape[1] for grid in grids]
    finest, scales = replace(grids[0], tile=(1, math.gcd(*widths))), []
    for grid, width in zip(grids, widths, strict=True):
        search = search_for(None, SearchSettings(), grid, True, EFFORT_LEVELS["default"].scale_candidates)
        scale = find_scales(W, grid, search, importance).scale
        scales.append(Scales(finest, scale.repeat_interleave(width // math.gcd(*widths), 1)))
    zeros = W == 0
    stack = Stack([W] * len(grids), scales, [zeros if zeros.any() else None] * len(grids), factor)
    (rounded,) = gptq([stack], EFFORT_LEVELS["default"].descent_passes)
    changes = torch.cat([W - Q for Q in rounded])[:, factor.order]
    return list(torch.linalg.solve_triangular(factor.U, changes, upper=True, left=False).split(len(W)))


Estimates = dict[str, dict[str, float]]
"""The KL in nats for each token, by layer and by a candidate's label. A layer that text never reaches has none."""

_ROWS, _ROWS_OF_AN_EXPERT, _NUMBERS_OF_A_TABLE = 48, 4, 1 << 20
"""How much of a layer is sampled."""


def weighing_plan(info: ModelInfo, eligible: Eligible, options: Options) -> Plan:
    """That of a run that needs the same Hessians, and so the same data and memory."""
    targets = ["Linear", *([eligible.head.name] if eligible.head else [])]
    groups: dict[str, Any] = {"all": {"targets": targets, "weights": {"num_bits": 4, "strategy": "channel"}}}
    return make_plan(info, Recipe([GPTQModifier(config_groups=groups, effort="fast")]), options)


class Weighing:
    """Some rows go backward for gradients. Others then go forward for Hessians, so that GPTQ is judged on new text."""

    def __init__(self, plan: Plan, eligible: Eligible, folder: Path, reporter: Reporter) -> None:
        assert plan.rows
        rows, places = plan.rows.calibration, spread_rows(plan.rows.calibration, least_step=2)
        others = tuple(row for place, row in enumerate(rows) if place not in places) or rows
        stride = plan.steps.row_stride(sum(map(len, others)))
        self._plan = replace(plan, rows=replace(plan.rows, calibration=others), row_stride=stride)
        self._rows, self._backward_rows = rows, [rows[place] for place in places]
        self._eligible, self._folder, self._reporter = eligible, folder, reporter
        self._runner = runner_for(plan.skeleton, plan.options.device)
        self._steps = 3 * len(plan.blocks) + 1

    def run(self) -> Estimates:
        self._go_backward()
        (self._folder / "forward").mkdir()
        calibrator, found = (
            Calibrator(self._plan, self._runner, self._folder / "forward", self._reporter, ProcessGroup()),
            Estimates(),
        )
        for index, name in enumerate(self._plan.blocks):
            self._reporter.progress("weigh", 2 * len(self._plan.blocks) + index, self._steps, name)
            layers = self._in_block(index)
            with self._runner.module_loader.loaded(name):
                watched = [self._plan.steps.layers[layer.name] for layer in layers]
                seen = calibrator.observe(
                    partial(calibrator.stream.through, index, True), name, watched, calibrator.leaders(index)
                )
            calibrator.stream.move_on()
            found |= self._estimates(index, layers, seen)
        self._reporter.progress("weigh", self._steps - 1, self._steps)
        head = [self._plan.steps.layers[self._eligible.head.name]] if self._eligible.head else []
        seen = calibrator.observe(lambda: map(self._runner.run_outside, calibrator.stream.batches()), None, head)
        found |= self._estimates(None, self._eligible.outside, seen)
        self._reporter.progress("weigh", self._steps, self._steps)
        return found

    def _in_block(self, index: int) -> list[Layer]:
        return [layer for layer in self._eligible.inside if layer.block == index]

    def _go_backward(self) -> None:
        eligible, model = self._eligible, self._runner.model
        backward = Backward(self._runner, self._backward_rows, self._folder / "backward", self._reporter, self._steps)
        outside = {layer: self._sample_tokens(layer) for layer in eligible.outside}
        table, head = (outside.get(x) if x else None for x in (eligible.table, eligible.head))
        head = table if eligible.is_tied else head
        backward.to_head(partial(_see_outputs, head) if head else None)
        for index in reversed(range(len(self._plan.blocks))):
            samples: dict[Layer, Sample] = {}
            watchers = {x.name: partial(self._see_layer, samples, x) for x in self._in_block(index)}
            if fault := backward.through(index, watchers):
                raise ModelError(
                    f"{self._plan.blocks[index]} of {type(model).__name__} gives no gradients ({fault}), so its "
                    "layers cannot be weighed. Pick a preset, and see its size with wb.plan."
                )
            self._keep(index, samples)
        if table:
            backward.to_table(lambda batch, ids, x: table.add(batch, x, ids.to(x.device)[..., None] == table.rows))
        self._keep(None, outside)
        backward.close()

    def _sample_tokens(self, layer: Layer) -> Sample:
        counts = torch.cat(self._rows).bincount(minlength=layer.rows)[: layer.rows].to(self._runner.device)
        return Sample.draw(counts, _NUMBERS_OF_A_TABLE // layer.columns, layer.columns)

    def _see_layer(
        self, samples: dict[Layer, Sample], layer: Layer, batch: int, inputs: torch.Tensor, gradients: torch.Tensor
    ) -> None:
        if not gradients.numel():
            return
        if layer not in samples:
            sizes = matrix(self._runner.model.get_submodule(layer.name)).norm(dim=1).float()
            importance = (gradients.flatten(0, -2).float().norm(dim=0) * sizes).square()
            count = _ROWS_OF_AN_EXPERT if layer.role == "expert" else _ROWS
            samples[layer] = Sample.draw(importance, count, layer.columns)
        _see_outputs(samples[layer], batch, inputs, gradients)

    def _keep(self, index: int | None, samples: dict[Layer, Sample]) -> None:
        tensors = {f"{x.name}:{part}": tensor.cpu() for x in samples for part, tensor in vars(samples[x]).items()}
        save_file(tensors, self._folder / f"{index}.safetensors")
        release_heap()

    def _estimates(self, index: int | None, layers: Sequence[Layer], seen: Observations) -> Estimates:
        """`seen` is used up."""
        stored, device = safetensors_file.read(self._folder / f"{index}.safetensors"), self._runner.device
        by_input: dict[InputStatistics | Layer, dict[Layer, Sample]] = {}
        for layer in (layer for layer in layers if f"{layer.name}:rows" in stored):
            parts = (stored[f"{layer.name}:{part}"].read().to(device) for part in Sample.__annotations__)
            reader = (self._eligible.partner(layer) or layer).name
            by_input.setdefault(seen.inputs.pop(reader, layer), {})[layer] = Sample(*parts)
        found: Estimates = {}
        while by_input:
            inputs, samples = by_input.popitem()
            hessian = inputs.hessian if isinstance(inputs, InputStatistics) and inputs.is_usable else None
            found |= self._rounded(samples, hessian)
        release_heap()
        return found

    def _rounded(self, samples: dict[Layer, Sample], hessian: torch.Tensor | None) -> Estimates:
        first, tokens = next(iter(samples)), sum(map(len, self._backward_rows))
        candidates = candidates_for(first)
        grids = [grid for candidate in candidates if (grid := planned(first, candidate).grid)]
        W = torch.cat([self._weights(layer, sample.rows.tolist()) for layer, sample in samples.items()])
        gradients = torch.cat([sample.gradients for sample in samples.values()], dim=1)
        by_row = torch.stack(divergences(W, gradients, grids, hessian, GPTQModifier().dampening_frac))
        parts, found = by_row.split([len(sample.rows) for sample in samples.values()], dim=1), Estimates()
        for (layer, sample), part in zip(samples.items(), parts, strict=True):
            kl = part @ sample.stands_for / tokens
            if not kl.isfinite().all():
                raise ModelError(
                    f"The gradients at {layer.name} are not finite. If the model is in float16, convert it to bfloat16."
                )
            found[layer.name] = dict(zip((candidate.label for candidate in candidates), kl.tolist(), strict=True))
        self._reporter.tick()
        return found

    def _weights(self, layer: Layer, rows: list[int]) -> torch.Tensor:
        stored = self._plan.skeleton.tensor(f"{layer.name}.weight")
        chosen = stored.read().T[rows] if layer.transposed else torch.cat([stored.rows(row, row + 1) for row in rows])
        return chosen.to(self._runner.device, torch.float32)


def _see_outputs(sample: Sample, batch: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
    sample.add(batch, inputs, gradients[..., sample.rows])
