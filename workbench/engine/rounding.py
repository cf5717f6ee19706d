"""Putting the layers in hand on their grids."""

from collections.abc import Iterable, Sequence

import torch

from workbench.engine.weights import InHand
from workbench.methods import rules
from workbench.methods.effort import EFFORT_LEVELS
from workbench.methods.gptq import Stack, gptq, rounding_factor
from workbench.methods.grid import Grid, Scales, round_to_grid
from workbench.methods.hessian import Factor
from workbench.methods.pruning import Admm
from workbench.methods.scales import find_scales, search_for
from workbench.planning.layer_plan import LayerPlan
from workbench.recipe.modifiers import Modifier
from workbench.recipe.schemes import Effort


class Rounder:
    def __init__(self, hand: InHand, joint: dict[str, Admm]) -> None:
        self._hand, self._joint = hand, joint
        self.extremes: dict[str, torch.Tensor] = {}
        """The least and the greatest weight, as one row, of layers that come in slabs but share a scale."""
        self.tuned: dict[str, Scales] = {}
        """Of the layers that are on their grids already."""

    def quantize(self, groups: Sequence[Sequence[LayerPlan]]) -> dict[str, Scales]:
        """Each group is served as one matrix. Returns the scales, by layer."""
        plans, weights = [plan for siblings in groups for plan in siblings if plan.rounds], self._hand.weights
        weights.changed |= {plan.weight: weights[plan.weight] for plan in plans}
        scales: dict[str, Scales] = {}
        for siblings in groups:
            largest = self.largest(siblings)
            scales |= {x.layer.name: self._scales(x, largest) for x in siblings if x.rounds}

        stacks: dict[object, list[LayerPlan]] = {}
        for plan in plans:
            assert plan.quantization
            found, name = plan.quantization, plan.layer.name
            if admm := self._joint.pop(name, None):
                weights.changed[plan.weight] = admm.prune_and_round(weights[plan.weight], scales[name])
            elif found.rule:
                weights.changed[plan.weight] = self._by_rule(plan, found.rule, scales[name])
            else:
                together = (id(self._hand.seen.inputs.get(name)), plan.grid, id(found.solver), found.activation_order)
                stacks.setdefault(together, []).append(plan)
        self._round(stacks.values(), scales)
        return scales

    def largest(self, siblings: Sequence[LayerPlan]) -> torch.Tensor | None:
        """The greatest magnitude among those of the layers that share a global scale."""
        relative = [plan for plan in siblings if plan.rounds and plan.grid and plan.grid.scale_kind == "relative"]
        matrices = self.extremes.values() or (self._hand.weights[plan.weight] for plan in relative)
        return torch.stack([matrix.abs().max() for matrix in matrices]).max() if relative else None

    def _round(self, stacks: Iterable[list[LayerPlan]], scales: dict[str, Scales]) -> None:
        hand, weights = self._hand, self._hand.weights.changed
        batches: dict[tuple[object, Grid, Effort], list[tuple[list[LayerPlan], Stack]]] = {}
        for plans in stacks:
            matrices, found = [weights[x.weight] for x in plans], [scales[x.layer.name] for x in plans]
            if factor := self._gptq_factor(plans):
                effort = plans[0].rounding_effort
                fishers = [hand.fisher(plan) if effort == "best" else None for plan in plans]
                stack = Stack(matrices, found, list(map(hand.weights.zeros, plans)), factor, fishers)
                shape = id(stack) if any(fishers) else (sum(map(len, matrices)), len(factor.H))
                batches.setdefault((shape, found[0].grid, effort), []).append((plans, stack))
            else:
                weights |= zip((x.weight for x in plans), map(round_to_grid, matrices, found), strict=True)
        for (*_, effort), batch in batches.items():
            solved = gptq([stack for _, stack in batch], EFFORT_LEVELS[effort].descent_passes)
            for (plans, _), rounded in zip(batch, solved, strict=True):
                weights |= zip((x.weight for x in plans), rounded, strict=True)

    def _by_rule(self, plan: LayerPlan, modifier: Modifier, scales: Scales) -> torch.Tensor:
        weight, hessian = self._hand.weights[plan.weight], self._hand.hessian(plan)
        if hessian is None:
            self._hand.ledger.instead(plan, modifier.method, "rtn", self._hand.why_blind(plan))
            return round_to_grid(weight, scales)
        zeros, rounded = self._hand.weights.zeros(plan), rules.rounded(modifier, weight, hessian, scales)
        return rounded if zeros is None else rounded.masked_fill(zeros, 0.0)

    def _scales(self, plan: LayerPlan, largest: torch.Tensor | None) -> Scales:
        assert plan.quantization and plan.quantization.scheme.weights and plan.grid
        if plan.layer.name in self.tuned:
            return self.tuned.pop(plan.layer.name)
        args, hessian = plan.quantization.scheme.weights, self._hand.hessian(plan)
        candidates = EFFORT_LEVELS[plan.rounding_effort].scale_candidates
        search = search_for(args.observer, args.observer_kwargs, plan.grid, hessian is not None, candidates)
        importance = None
        if search.weighted and hessian is not None:
            importance = hessian.diagonal() / hessian.diagonal().mean()
        elif search.weighted:
            self._hand.ledger.instead(plan, "imatrix_mse", "unweighted mse", self._hand.why_blind(plan))
        if plan.grid.tile[0] is None and plan.layer.name in self.extremes:
            return find_scales(self.extremes[plan.layer.name], plan.grid, search)
        return find_scales(self._hand.weights[plan.weight], plan.grid, search, importance, largest)

    def _gptq_factor(self, plans: list[LayerPlan]) -> Factor | None:
        found = plans[0].quantization
        if not found or not found.solver:
            return None
        dampening, is_ordered = found.solver.dampening_frac, found.activation_order
        factor = self._hand.derive(
            plans[0], (dampening, is_ordered), lambda H: rounding_factor(H, dampening, is_ordered)
        )
        self._hand.note_factor(plans, factor, dampening, "joint" if plans[0].is_joint else "gptq", "rtn")
        return factor
