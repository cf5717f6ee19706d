"""Pruning and rounding the layers of the block in hand."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from workbench.engine.planning.steps import LayerPlan, Pruning
from workbench.engine.running.calibration import Observations
from workbench.engine.running.ledger import Ledger
from workbench.engine.running.weights import Weights
from workbench.methods import coupling, pruning
from workbench.methods.admm import Admm, Spectrum
from workbench.methods.aiming import aimed, ridge_factor
from workbench.methods.effort import SPENDING
from workbench.methods.factor import PRUNING_SHRINKAGE, ROUNDING_SHRINKAGE, Factor, factorise
from workbench.methods.gptq import Stack, activation_order, gptq
from workbench.methods.grid import Scales, round_to_grid
from workbench.methods.scales import find_scales, search_for
from workbench.recipe.modifiers import SparseGPTModifier

T = TypeVar("T")

_REFIT_DAMPENING = 0.01


class Solver:
    """Works on `weights` by what is in `seen`. The caller replaces both as it goes on to other slabs and layers."""

    def __init__(self, weights: Weights, ledger: Ledger) -> None:
        self.weights, self.seen, self._ledger = weights, Observations(), ledger
        self.extremes: dict[str, torch.Tensor] = {}
        """The least and the greatest weight, as one row, of layers that come in slabs but share a scale."""
        self.tuned: dict[str, Scales] = {}
        """Of the layers that are on their grids already."""
        self._pruned: set[tuple[str, int, range | None]] = set()
        self._behind: set[str] = set()
        """The layers whose weights have not yet followed their new targets."""
        self._joint: dict[str, Admm] = {}
        """For the layers whose pruning goes on while they are rounded."""
        self._derived: tuple[object, Any] = (None, None)

    def prepare(self, plans: Sequence[LayerPlan]) -> None:
        """All that comes before rounding: aim and prune."""
        for plan in plans:
            drift = self.seen.drifts.pop(plan.layer.name, None)
            if drift and (lower := self._derive(plan, "ridge", ridge_factor)) is not None:
                self.weights.aim(plan.weight, aimed(self.weights.reference(plan.weight), drift, lower))
                self._behind.add(plan.layer.name)
        self.prune(plans)
        for plan in plans:
            if plan.layer.name in self._behind:
                self._follow_target(plan, self.weights.zeros(plan))

    def prune(self, plans: Sequence[LayerPlan], before_step: int | None = None) -> None:
        """Carry out the pruning steps that are still due."""
        for plan in plans:
            for step in plan.prunings:
                due = before_step is None or step.step < before_step
                if due and (task := (plan.layer.name, step.step, self.weights.rows)) not in self._pruned:
                    self._pruned.add(task)
                    self._prune(plan, step)
        if before_step is not None:
            self.forget()  # Smoothing changes Hessians.

    def quantize(self, groups: Sequence[Sequence[LayerPlan]]) -> dict[str, Scales]:
        """Put layers on their grids. Each group is served as one matrix. Returns the scales, by layer."""
        plans = [plan for siblings in groups for plan in siblings if plan.rounds]
        weights = self.weights.changed
        weights |= {plan.weight: self.weights[plan.weight] for plan in plans}
        scales: dict[str, Scales] = {}
        for siblings in groups:
            largest = self.largest(siblings)
            scales |= {x.layer.name: self._scales(x, largest) for x in siblings if x.rounds}

        stacked: dict[object, list[LayerPlan]] = {}
        for plan in plans:
            assert plan.quantization
            found, name = plan.quantization, plan.layer.name
            if admm := self._joint.pop(name, None):
                weights[plan.weight], self.weights.pruned[name] = admm.prune_and_round(
                    weights[plan.weight], scales[name]
                )
                continue
            together = (id(self.seen.inputs.get(name)), plan.grid, id(found.solver), found.activation_order)
            stacked.setdefault(together, []).append(plan)
        batches: dict[object, list[tuple[list[LayerPlan], Stack]]] = {}
        for members in stacked.values():
            matrices, found_scales = [weights[x.weight] for x in members], [scales[x.layer.name] for x in members]
            if factor := self._gptq_factor(members):
                couplings = [self._coupling(x) if x.rounding_effort == "best" else None for x in members]
                stack = Stack(matrices, found_scales, list(map(self.weights.zeros, members)), factor, couplings)
                shape = id(stack) if any(couplings) else (sum(map(len, matrices)), len(factor.H))
                batches.setdefault((shape, members[0].grid, members[0].rounding_effort), []).append((members, stack))
            else:
                weights |= zip((x.weight for x in members), map(round_to_grid, matrices, found_scales), strict=True)
        for batch in batches.values():
            passes = SPENDING[batch[0][0][0].rounding_effort].descent_passes
            for (members, _), rounded in zip(batch, gptq([stack for _, stack in batch], passes), strict=True):
                weights |= zip((x.weight for x in members), rounded, strict=True)
        return scales

    def largest(self, siblings: Sequence[LayerPlan]) -> torch.Tensor | None:
        """The greatest magnitude among those of the layers that share a global scale."""
        relative = [plan for plan in siblings if plan.rounds and plan.grid and plan.grid.scale_kind == "relative"]
        matrices = self.extremes.values() or (self.weights[plan.weight] for plan in relative)
        return torch.stack([matrix.abs().max() for matrix in matrices]).max() if relative else None

    def hessian(self, plan: LayerPlan) -> torch.Tensor | None:
        statistics = self.seen.inputs.get(plan.layer.name)
        return statistics.hessian if statistics and statistics.is_usable else None

    def forget(self) -> None:
        """Free what was derived from the last Hessian."""
        self._derived = (None, None)

    def _prune(self, plan: LayerPlan, step: Pruning) -> None:
        modifier, amount, hessian = step.modifier, step.amount, self.hessian(plan)
        weight = self.weights.changed[plan.weight] = self.weights[plan.weight]
        zeros = self.weights.zeros(plan, modifier.preserve_sparsity_mask)
        zeros = torch.zeros_like(weight, dtype=torch.bool) if zeros is None else zeros
        solved = None
        if isinstance(modifier, SparseGPTModifier):
            solved = (self._admm if modifier.effort == "best" else self._sparsegpt)(plan, modifier, amount, zeros)
        elif modifier.method == "wanda" and hessian is not None:
            solved = weight, pruning.wanda_mask(weight, hessian, amount, zeros)
        elif modifier.method == "wanda":
            self._ledger.instead(plan, "wanda", "magnitude", self._why_blind(plan))
        weight, mask = solved or (weight, pruning.magnitude_mask(weight, amount, zeros))
        self.weights.changed[plan.weight] = weight.masked_fill_(mask, 0.0)
        self.weights.pruned[plan.layer.name] = mask
        if step.refits:
            self._follow_target(plan, mask)

    def _sparsegpt(
        self, plan: LayerPlan, modifier: SparseGPTModifier, amount: pruning.Amount, zeros: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        def derive(H: torch.Tensor) -> Factor | None:
            return factorise(H, modifier.dampening_frac, pruning.pruning_order(H, amount), PRUNING_SHRINKAGE)

        factor = self._derive(plan, (modifier.dampening_frac, amount), derive)
        if not self._has_factored([plan], factor, modifier.dampening_frac, "sparsegpt", "magnitude") or not factor:
            return None
        steps = SPENDING[modifier.effort].refit_steps
        return pruning.sparsegpt(self.weights[plan.weight], factor, amount, zeros, modifier.block_size, steps)

    def _admm(
        self, plan: LayerPlan, modifier: SparseGPTModifier, amount: pruning.Amount, zeros: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        dampening = modifier.dampening_frac
        spectrum = self._derive(plan, ("spectrum", dampening), lambda H: Spectrum.of(H, dampening, PRUNING_SHRINKAGE))
        if spectrum is None:
            self._ledger.instead(plan, "admm", "magnitude", self._why_blind(plan))
            return None
        self._ledger.dampened(plan, dampening, dampening)
        self._behind.discard(plan.layer.name)
        admm = Admm(self.weights.reference(plan.weight), spectrum, self._coupling(plan), amount, zeros)
        if plan.is_joint:
            self._joint[plan.layer.name] = admm
        return admm.prune()

    def _follow_target(self, plan: LayerPlan, zeros: torch.Tensor | None) -> None:
        """Make the weights the nearest to the layer's target that keep `zeros`."""
        self._behind.discard(plan.layer.name)
        target = self.weights.reference(plan.weight)
        if zeros is not None:
            factor = self._derive(
                plan, "refit", lambda H: factorise(H, _REFIT_DAMPENING, activation_order(H), PRUNING_SHRINKAGE)
            )
            if factor is None:
                self._ledger.instead(plan, "refit", "no refit", self._why_blind(plan))
                return
            target = pruning.refitted(target, factor, zeros, SPENDING["best"].refit_steps)
            self.weights.pruned[plan.layer.name] = zeros
        self.weights.changed[plan.weight] = target

    def _coupling(self, plan: LayerPlan) -> coupling.Coupling | None:
        found, factors = self.seen.couplings.get(plan.layer.name), self.weights.output_factors(plan.weight)
        return coupling.rescaled(found, factors) if found and factors is not None else found

    def _scales(self, plan: LayerPlan, largest: torch.Tensor | None) -> Scales:
        assert plan.quantization and plan.quantization.scheme.weights and plan.grid
        if plan.layer.name in self.tuned:
            return self.tuned.pop(plan.layer.name)
        args, hessian = plan.quantization.scheme.weights, self.hessian(plan)
        candidates = SPENDING[plan.rounding_effort].scale_candidates
        search = search_for(args.observer, args.observer_kwargs, plan.grid, hessian is not None, candidates)
        importance = None
        if search.weighted and hessian is not None:
            importance = hessian.diagonal() / hessian.diagonal().mean()
        elif search.weighted:
            self._ledger.instead(plan, "imatrix_mse", "unweighted mse", self._why_blind(plan))
        if plan.grid.tile[0] is None and plan.layer.name in self.extremes:
            return find_scales(self.extremes[plan.layer.name], plan.grid, search)
        return find_scales(self.weights[plan.weight], plan.grid, search, importance, largest)

    def _gptq_factor(self, plans: list[LayerPlan]) -> Factor | None:
        found = plans[0].quantization
        if not found or not found.solver:
            return None
        dampening, is_ordered = found.solver.dampening_frac, found.activation_order

        def derive(H: torch.Tensor) -> Factor | None:
            order = activation_order(H) if is_ordered else torch.arange(len(H), device=H.device)
            return factorise(H, dampening, order, ROUNDING_SHRINKAGE)

        factor = self._derive(plans[0], (dampening, is_ordered), derive)
        return (
            factor if self._has_factored(plans, factor, dampening, plans[0].method.rpartition("+")[2], "rtn") else None
        )

    def _derive(self, plan: LayerPlan, recipe: object, derive: Callable[[torch.Tensor], T]) -> T | None:
        """Something made from the layer's Hessian, if it has one. The last one is kept, for the next layer or slab."""
        hessian, key = self.hessian(plan), (self.seen.inputs.get(plan.layer.name), recipe)
        if self._derived[0] != key:
            self.forget()
            self._derived = key, None if hessian is None else derive(hessian)
        return self._derived[1]

    def _has_factored(
        self, plans: list[LayerPlan], factor: Factor | None, dampening: float, planned: str, otherwise: str
    ) -> bool:
        for plan in plans:
            if factor:
                self._ledger.dampened(plan, dampening, factor.dampening)
            elif self.hessian(plan) is None:
                self._ledger.instead(plan, planned, otherwise, self._why_blind(plan))
            else:
                self._ledger.instead(plan, planned, otherwise, "its Hessian will not factor at any dampening")
        return factor is not None

    def _why_blind(self, plan: LayerPlan) -> str:
        statistics = self.seen.inputs.get(plan.layer.name)
        return "its inputs were all zero or not finite" if statistics and statistics.tokens else "it saw no inputs"
