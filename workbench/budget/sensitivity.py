"""Estimating the KL that each candidate scheme, on each layer alone, would add to a model's predictions.

To second order that KL is the mean over tokens of <Δ, M>² / 2. Here Δ is the change of the weights, and M is their
gradient of the cross-entropy at tokens that the model samples itself, whose square is the Fisher information. GPTQ
leaves Δ = E U, where the entries of E are its rounding errors and are nearly independent. So the KL is the sum of E²
times the mean of (M Uᵀ)², entry by entry. A few gradients, for a few rows of each weight, give that with little noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from workbench.budget.search_space import EligibleLayers, Estimates, candidates_for, layer_plan
from workbench.engine.backward import Backward, spread_samples
from workbench.engine.calibration import Calibration, Calibrator
from workbench.engine.distributed import ProcessGroup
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

_GRADIENTS = 16
"""How many gradients are kept for a layer. Further batches are added to them, which keeps their mean square."""
_ROWS_PER_LAYER = 48
_ROWS_PER_EXPERT = 4
_WEIGHTS_PER_EMBEDDING = 1 << 20


@dataclass(frozen=True)
class RowSubset:
    """Some rows of a layer's weight that stand for all of it, and their gradients."""

    rows: torch.Tensor
    stands_for: torch.Tensor
    """How many of the layer's rows each of these counts as."""
    gradients: torch.Tensor
    """Of shape (_GRADIENTS, rows, columns)."""

    @classmethod
    def draw(cls, importance: torch.Tensor, count: int, columns: int) -> "RowSubset":
        """Choose about `count` rows. Half the probability goes by `importance`, which is a guess, and half evenly."""
        device = importance.device
        shares = (importance.cpu().double() / float(importance.sum())).nan_to_num_(1 / len(importance))
        probabilities = (count / 2 * (shares + 1 / len(shares))).clamp_(max=1)
        if count >= len(shares):
            probabilities.fill_(1)
        # Systematic sampling in order of probability, so that every kind of row has its share.
        order = probabilities.argsort(stable=True)
        drawn_so_far = (probabilities[order].cumsum(0) + 0.5).floor()
        rows = order[drawn_so_far.diff(prepend=drawn_so_far.new_zeros(1)) > 0].sort().values
        gradients = torch.zeros(_GRADIENTS, len(rows), columns, device=device)
        return cls(rows.to(device), (1 / probabilities[rows]).float().to(device), gradients)

    def watch_linear(self, batch: int, inputs: torch.Tensor, output_gradients: torch.Tensor) -> None:
        self._add(batch, output_gradients[..., self.rows], inputs)

    def watch_embedding(self, batch: int, ids: torch.Tensor, output_gradients: torch.Tensor) -> None:
        one_hot = ids.to(output_gradients.device)[..., None] == self.rows
        self._add(batch, one_hot, output_gradients)

    def _add(self, batch: int, by_row: torch.Tensor, by_column: torch.Tensor) -> None:
        self.gradients[batch % _GRADIENTS].addmm_(by_row.flatten(0, -2).T.float(), by_column.flatten(0, -2).float())


def sensitivity_plan(info: ModelInfo, options: Options) -> Plan:
    """The plan of a GPTQ run that needs the same Hessians as the analysis, and so the same data and memory."""
    head = EligibleLayers.of(info).head
    targets = ["Linear", head.name] if head else ["Linear"]
    groups: dict[str, Any] = {"all": {"targets": targets, "weights": {"num_bits": 4, "strategy": "channel"}}}
    return make_plan(info, Recipe([GPTQModifier(config_groups=groups, effort="fast")]), options)


class SensitivityAnalysis:
    """A backward pass for gradients, then a forward pass for Hessians.

    The two use different samples, so that GPTQ is judged on text that it was not calibrated on. The gradients wait in
    `folder` in between.
    """

    def __init__(self, plan: Plan, eligible: EligibleLayers, folder: Path, reporter: Reporter) -> None:
        assert plan.samples
        self._samples = samples = plan.samples.calibration
        backward = spread_samples(samples, least_step=2)
        self._backward_samples = [samples[index] for index in backward]
        forward = tuple(sample for index, sample in enumerate(samples) if index not in backward) or samples
        stride = plan.steps.sample_stride(sum(map(len, forward)))
        self._plan = replace(plan, calibration_rows=forward[::stride])
        self._eligible = eligible
        self._folder = folder
        self._reporter = reporter
        self._runner = runner_for(plan.skeleton, plan.options.device, samples)
        self._progress_total = 3 * len(plan.blocks) + 1

    def run(self) -> Estimates:
        self._backward_pass()
        return self._forward_pass()

    def _layers_in(self, block: int) -> list[Layer]:
        return [layer for layer in self._eligible.in_blocks if layer.block == block]

    def _backward_pass(self) -> None:
        eligible, runner = self._eligible, self._runner
        outside = {layer: self._draw_tokens(layer) for layer in eligible.outside_blocks}
        embedding = outside[eligible.embedding] if eligible.embedding else None
        head = outside.get(eligible.head, embedding) if eligible.head else None  # A tied head has no entry.

        folder = self._folder / "backward"
        backward = Backward(runner, self._backward_samples, folder, self._reporter, range(self._progress_total))
        backward.to_head(head.watch_linear if head else None)
        for index in reversed(range(len(runner.blocks))):
            subsets: dict[Layer, RowSubset] = {}
            watchers = {layer.name: partial(self._watch, subsets, layer) for layer in self._layers_in(index)}
            if fault := backward.through(index, watchers):
                raise ModelError(
                    f"{runner.blocks[index]} of {type(runner.model).__name__} gives no gradients ({fault}), so the "
                    "sensitivity of its layers cannot be estimated. Pick a preset, and see its size with wb.plan."
                )
            self._save(index, subsets)
        if embedding:
            backward.to_embedding(embedding.watch_embedding)
        self._save(None, outside)
        backward.close()

    def _draw_tokens(self, layer: Layer) -> RowSubset:
        """Choose rows of the embedding or the head, favouring the tokens that the data uses most."""
        ids = torch.cat([sample.ids for sample in self._samples])
        counts = ids.bincount(minlength=layer.rows)[: layer.rows].to(self._runner.device)
        return RowSubset.draw(counts, _WEIGHTS_PER_EMBEDDING // layer.columns, layer.columns)

    def _watch(
        self, subsets: dict[Layer, RowSubset], layer: Layer, batch: int, inputs: torch.Tensor, gradients: torch.Tensor
    ) -> None:
        """Add a batch to a layer's gradients. The first batch that reaches the layer decides which rows are kept."""
        if not gradients.numel():
            return
        if layer not in subsets:
            row_norms = matrix(self._runner.model.get_submodule(layer.name)).norm(dim=1).float()
            importance = (gradients.flatten(0, -2).float().norm(dim=0) * row_norms).square()
            count = _ROWS_PER_EXPERT if layer.role == "expert" else _ROWS_PER_LAYER
            subsets[layer] = RowSubset.draw(importance, count, layer.columns)
        subsets[layer].watch_linear(batch, inputs, gradients)

    def _save(self, block: int | None, subsets: dict[Layer, RowSubset]) -> None:
        tensors = {
            f"{layer.name}:{field}": tensor.cpu()
            for layer, subset in subsets.items()
            for field, tensor in vars(subset).items()
        }
        save_file(tensors, self._folder / f"{block}.safetensors")
        release_heap()

    def _forward_pass(self) -> Estimates:
        plan, runner, total = self._plan, self._runner, self._progress_total
        folder = self._folder / "forward"
        folder.mkdir()
        calibrator = Calibrator(plan, runner, folder, self._reporter, ProcessGroup())
        estimates: Estimates = {}
        for index, name in enumerate(plan.blocks):
            self._reporter.progress("weigh", 2 * len(plan.blocks) + index, total, name)
            layers = self._layers_in(index)
            watched = [plan.steps.layers[layer.name] for layer in layers]
            with runner.module_loader.loaded(name):
                run_block = partial(calibrator.stream.through, index, True)
                observed = calibrator.observe(run_block, name, watched, calibrator.first_readers(index))
            calibrator.stream.move_on()
            estimates |= self._estimate_block(index, layers, observed)

        self._reporter.progress("weigh", total - 1, total)
        watched = [plan.steps.layers[self._eligible.head.name]] if self._eligible.head else []
        observed = calibrator.observe(lambda: map(runner.run_outside, calibrator.stream.batches()), None, watched)
        estimates |= self._estimate_block(None, self._eligible.outside_blocks, observed)
        self._reporter.progress("weigh", total, total)
        return estimates

    def _estimate_block(self, block: int | None, layers: Sequence[Layer], observed: Calibration) -> Estimates:
        """Takes the statistics out of `observed`, so that each Hessian is freed as soon as it has been used."""
        stored = safetensors_file.read(self._folder / f"{block}.safetensors")
        by_input: dict[InputStatistics | Layer, dict[Layer, RowSubset]] = {}
        for layer in layers:
            if f"{layer.name}:rows" in stored:
                fields = (stored[f"{layer.name}:{field}"].read() for field in RowSubset.__annotations__)
                subset = RowSubset(*(tensor.to(self._runner.device) for tensor in fields))
                calibrated = self._eligible.tied_head(layer) or layer
                by_input.setdefault(observed.inputs.pop(calibrated.name, layer), {})[layer] = subset
        estimates: Estimates = {}
        while by_input:
            inputs, subsets = by_input.popitem()
            hessian = inputs.hessian if isinstance(inputs, InputStatistics) and inputs.is_usable else None
            estimates |= self._estimate_layers(subsets, hessian)
        release_heap()
        return estimates

    def _estimate_layers(self, subsets: dict[Layer, RowSubset], hessian: torch.Tensor | None) -> Estimates:
        """The estimates of layers that share an input. Their rows are stacked and rounded together."""
        first = next(iter(subsets))
        candidates = candidates_for(first.columns)
        grids = [grid for candidate in candidates if (grid := layer_plan(first, candidate).grid)]
        W = torch.cat([self._read_rows(layer, subset.rows.tolist()) for layer, subset in subsets.items()])
        gradients = torch.cat([subset.gradients for subset in subsets.values()], dim=1)
        by_layer = _kl_by_row(W, gradients, grids, hessian).split([len(each.rows) for each in subsets.values()], dim=1)

        outputs = sum(map(self._runner.task.output_count, self._backward_samples))
        estimates: Estimates = {}
        for (layer, subset), by_row in zip(subsets.items(), by_layer, strict=True):
            kl = by_row @ subset.stands_for / outputs
            if not kl.isfinite().all():
                raise ModelError(
                    f"The gradients at {layer.name} are not finite. If the model is in float16, convert it to bfloat16."
                )
            estimates[layer.name] = dict(zip((candidate.label for candidate in candidates), kl.tolist(), strict=True))
        self._reporter.tick()
        return estimates

    def _read_rows(self, layer: Layer, rows: list[int]) -> torch.Tensor:
        stored = self._plan.skeleton.tensor(f"{layer.name}.weight")
        chosen = stored.read().T[rows] if layer.transposed else torch.cat([stored.rows(row, row + 1) for row in rows])
        return chosen.to(self._runner.device, torch.float32)


def _kl_by_row(
    W: torch.Tensor, gradients: torch.Tensor, grids: Sequence[Grid], hessian: torch.Tensor | None
) -> torch.Tensor:
    """The KL over all tokens, of shape (grids, rows of `W`). Without a Hessian, `W` is rounded to nearest."""
    factor = None if hessian is None else rounding_factor(hessian, GPTQModifier().dampening_frac)
    fisher = torch.zeros_like(W)
    for M in gradients:
        fisher += (M[:, factor.order] @ factor.U.T if factor else M).square()
    kl: dict[Grid, torch.Tensor] = {}
    for bits in dict.fromkeys(grid.bits for grid in grids):
        same_bits = [grid for grid in grids if grid.bits == bits]
        if factor and hessian is not None:
            errors = _gptq_errors(W, same_bits, factor, hessian.diagonal() / hessian.diagonal().mean())
        else:
            errors = [W - round_to_grid(W, find_scales(W, grid)) for grid in same_bits]
        kl |= {grid: E.square().mul_(fisher).sum(1) / 2 for grid, E in zip(same_bits, errors, strict=True)}
    return torch.stack([kl[grid] for grid in grids])


def _gptq_errors(
    W: torch.Tensor, grids: Sequence[Grid], factor: Factor, importance: torch.Tensor
) -> list[torch.Tensor]:
    """E for grids that differ only in their group size. They share one sweep, with each scale repeated as needed."""
    effort = EFFORT_LEVELS["default"]
    group_sizes = [grid.tile[1] or W.shape[1] for grid in grids]
    finest_size = math.gcd(*group_sizes)
    finest = replace(grids[0], tile=(1, finest_size))
    scales = []
    for grid, size in zip(grids, group_sizes, strict=True):
        search = search_for(None, SearchSettings(), grid, True, effort.scale_candidates)
        scale = find_scales(W, grid, search, importance).scale
        scales.append(Scales(finest, scale.repeat_interleave(size // finest_size, 1)))
    zeros = W == 0
    stack = Stack([W] * len(grids), scales, [zeros if zeros.any() else None] * len(grids), factor)
    (rounded,) = gptq([stack], effort.descent_passes)
    changes = torch.cat([W - Q for Q in rounded])[:, factor.order]
    return list(torch.linalg.solve_triangular(factor.U, changes, upper=True, left=False).split(len(W)))
