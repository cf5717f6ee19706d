"""Pruning and rounding the layers of the block in hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from workbench.engine.events import LayerResult
from workbench.engine.planning.steps import LayerPlan, Pruning
from workbench.engine.running.weights import Weights
from workbench.methods.gptq import activation_order, gptq
from workbench.methods.grid import Scales, round_to_grid
from workbench.methods.pruning import magnitude_mask, pruning_order, sparsegpt, wanda_mask
from workbench.methods.scales import find_scales, search_for
from workbench.methods.statistics import InputStatistics, output_energy
from workbench.methods.sweep import Factor, factorise
from workbench.recipe.modifiers import SparseGPTModifier


@dataclass
class _Account:
    """How the work on a layer went."""

    dampening: float | None = None
    instead: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kept: int = 0
    """Weights that are not zero."""
    change: float = 0.0
    whole: float = 0.0
    """The energies of the change in the output, and of the output."""


class Solver:
    def __init__(self, weights: Weights, inputs: dict[str, InputStatistics]) -> None:
        self._weights, self._inputs = weights, inputs
        self._accounts: dict[str, _Account] = {}
        self.extremes: dict[str, torch.Tensor] = {}
        """The least and the greatest weight, as one row, of layers that come in slabs but share a scale."""
        self._pruned: set[tuple[str, int, range | None]] = set()
        self._factored: tuple[object, Factor | None] = (None, None)

    def use(self, weights: Weights) -> None:
        """Go on with another slab of rows."""
        self._weights = weights

    def prune(self, plans: Sequence[LayerPlan], before_step: int | None = None) -> None:
        """Carry out the pruning steps that are still due."""
        for plan in plans:
            for pruning in plan.prunings:
                due = before_step is None or pruning.step < before_step
                if due and (task := (plan.layer.name, pruning.step, self._weights.rows)) not in self._pruned:
                    self._pruned.add(task)
                    self._prune(plan, pruning)
        self._factored = (None, None) if before_step is not None else self._factored  # Smoothing changes Hessians.

    def quantize(self, siblings: Sequence[LayerPlan]) -> dict[str, Scales]:
        """Put layers that are served as one matrix on their grids. Returns their scales, by layer."""
        plans = [plan for plan in siblings if plan.rounds]
        weights = self._weights.changed
        weights |= {plan.weight: self._weights[plan.weight] for plan in plans}
        sharing = [weights[plan.weight] for plan in plans if plan.grid and plan.grid.scale_kind == "relative"]
        sharing = list(self.extremes.values()) if sharing and self.extremes else sharing
        largest = torch.stack([matrix.abs().max() for matrix in sharing]).max() if sharing else None
        scales = {plan.layer.name: self._scales(plan, largest) for plan in plans}

        stacks: dict[object, list[LayerPlan]] = {}
        for plan in plans:
            assert plan.quantization
            found = plan.quantization
            together = (id(self._inputs.get(plan.layer.name)), plan.grid, id(found.solver), found.activation_order)
            stacks.setdefault(together, []).append(plan)
        for stack in stacks.values():
            found_scales = [scales[plan.layer.name] for plan in stack]
            matrices = [weights[plan.weight] for plan in stack]
            if factor := self._gptq_factor(stack):
                rounded = gptq(matrices, found_scales, [self._weights.zeros(plan) for plan in stack], factor)
            else:
                rounded = list(map(round_to_grid, matrices, found_scales))
            weights |= {plan.weight: matrix for plan, matrix in zip(stack, rounded, strict=True)}
        return scales

    def measure(self, plan: LayerPlan) -> None:
        """Count the finished rows in hand."""
        weight, account = self._weights[plan.weight], self._account(plan)
        account.kept += int(weight.count_nonzero())
        if plan.rounds or plan.prunings:
            reference, hessian = self._weights.reference(plan.weight), self._hessian(plan)
            account.whole += output_energy(reference, hessian)
            account.change += output_energy(reference.sub_(weight), hessian)

    def result(self, plan: LayerPlan) -> LayerResult:
        """The account of a layer whose rows are all measured."""
        name, account = plan.layer.name, self._account(plan)
        statistics = self._inputs.get(name)
        return LayerResult(
            name=name,
            block=plan.layer.block,
            method="+".join(account.instead.get(method, method) for method in plan.method.split("+")),
            scheme=plan.quantization.label if plan.quantization else None,
            bits=plan.bits,
            sparsity=1 - account.kept / (plan.layer.rows * plan.layer.columns),
            error=(account.change / max(account.whole, 1e-30)) ** 0.5,
            tokens=statistics.tokens if statistics else 0,
            dampening=account.dampening,
            note=" ".join(dict.fromkeys(account.notes)),
        )

    def instead(self, plan: LayerPlan, planned: str, done: str, reason: str) -> None:
        account = self._account(plan)
        account.instead[planned] = done
        account.notes.append(f"{done} instead of {planned}: {reason}.")

    def _prune(self, plan: LayerPlan, pruning: Pruning) -> None:
        modifier, amount = pruning.modifier, pruning.amount
        weight = self._weights.changed[plan.weight] = self._weights[plan.weight]
        zeros = self._weights.zeros(plan, modifier.preserve_sparsity_mask)
        zeros = torch.zeros_like(weight, dtype=torch.bool) if zeros is None else zeros
        hessian, factor = self._hessian(plan), None
        if isinstance(modifier, SparseGPTModifier):
            methods = ("sparsegpt", "magnitude")
            factor = self._factor([plan], methods, modifier.dampening_frac, amount, lambda H: pruning_order(H, amount))
        elif modifier.method == "wanda" and hessian is None:
            self.instead(plan, "wanda", "magnitude", self._why_blind(plan))

        if factor and isinstance(modifier, SparseGPTModifier):
            weight, mask = sparsegpt(weight, factor, amount, zeros, modifier.block_size)
        elif modifier.method == "wanda" and hessian is not None:
            mask = wanda_mask(weight, hessian, amount, zeros)
        else:
            mask = magnitude_mask(weight, amount, zeros)
        self._weights.changed[plan.weight] = weight.masked_fill_(mask, 0.0)
        self._weights.pruned[plan.layer.name] = mask

    def _scales(self, plan: LayerPlan, largest: torch.Tensor | None) -> Scales:
        assert plan.quantization and plan.quantization.scheme.weights and plan.grid
        args, hessian = plan.quantization.scheme.weights, self._hessian(plan)
        search = search_for(args.observer, args.observer_kwargs, plan.grid, hessian is not None)
        importance = None
        if search.weighted and hessian is not None:
            importance = hessian.diagonal() / hessian.diagonal().mean()
        elif search.weighted:
            self.instead(plan, "imatrix_mse", "unweighted mse", self._why_blind(plan))
        if plan.grid.tile[0] is None and plan.layer.name in self.extremes:
            return find_scales(self.extremes[plan.layer.name], plan.grid, search)
        return find_scales(self._weights[plan.weight], plan.grid, search, importance, largest)

    def _gptq_factor(self, stack: list[LayerPlan]) -> Factor | None:
        found = stack[0].quantization
        if not found or not found.solver:
            return None
        order = activation_order if found.activation_order else lambda H: torch.arange(len(H), device=H.device)
        return self._factor(stack, ("gptq", "rtn"), found.solver.dampening_frac, found.activation_order, order)

    def _factor(
        self,
        plans: list[LayerPlan],
        methods: tuple[str, str],
        dampening: float,
        ordering: object,
        order: Callable[[torch.Tensor], torch.Tensor],
    ) -> Factor | None:
        """The factor of the Hessian that `plans` share. If there is none, they get the second of `methods`."""
        hessian = self._hessian(plans[0])
        key = (self._inputs.get(plans[0].layer.name), dampening, ordering)
        if self._factored[0] != key:
            self._factored = (None, None)  # Free the last one first.
            self._factored = key, None if hessian is None else factorise(hessian, dampening, order(hessian))
        factor = self._factored[1]
        for plan in plans:
            if factor is None:
                reason = self._why_blind(plan) if hessian is None else "its Hessian will not factor at any dampening"
                self.instead(plan, *methods, reason)
                continue
            self._account(plan).dampening = factor.dampening
            if factor.dampening != dampening:
                self._account(plan).notes.append(f"Dampening was raised from {dampening:g} until the Hessian factored.")
        return factor

    def _hessian(self, plan: LayerPlan) -> torch.Tensor | None:
        statistics = self._inputs.get(plan.layer.name)
        return statistics.hessian if statistics and statistics.is_usable else None

    def _why_blind(self, plan: LayerPlan) -> str:
        statistics = self._inputs.get(plan.layer.name)
        return "its inputs were all zero or not finite" if statistics and statistics.tokens else "it saw no inputs"

    def _account(self, plan: LayerPlan) -> _Account:
        return self._accounts.setdefault(plan.layer.name, _Account())
