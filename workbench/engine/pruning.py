"""Aiming and pruning the layers in hand."""

from collections.abc import Sequence

import torch

from workbench.engine.weights import InHand
from workbench.methods import pruning, rules
from workbench.methods.effort import EFFORT_LEVELS
from workbench.methods.gptaq import aimed, ridge_factor
from workbench.methods.gptq import activation_order
from workbench.methods.hessian import PRUNING_SHRINKAGE, Factor, factorise
from workbench.methods.pruning import Admm, Spectrum
from workbench.planning.layer_plan import LayerPlan, Pruning
from workbench.recipe.modifiers import SparseGPTModifier

_REFIT_DAMPENING = 0.01


class Pruner:
    def __init__(self, hand: InHand) -> None:
        self._hand = hand
        self.joint: dict[str, Admm] = {}
        """For the layers whose pruning goes on while they are rounded."""
        self._pruned: set[tuple[str, int, range | None]] = set()
        self._behind: set[str] = set()
        """The layers whose weights have not yet followed their new targets."""

    def prepare(self, plans: Sequence[LayerPlan]) -> None:
        """All that comes before rounding: aim and prune."""
        for plan in plans:
            drift = self._hand.seen.drifts.pop(plan.layer.name, None)
            if drift and (lower := self._hand.derive(plan, "ridge", ridge_factor)) is not None:
                self._hand.weights.aim(plan.weight, aimed(self._hand.weights.reference(plan.weight), drift, lower))
                self._behind.add(plan.layer.name)
        self.prune(plans)
        for plan in plans:
            if plan.layer.name in self._behind:
                self._follow_target(plan, self._hand.weights.zeros(plan))

    def prune(self, plans: Sequence[LayerPlan], before_step: int | None = None) -> None:
        """Carry out the pruning steps that are still due."""
        for plan in plans:
            for step in plan.prunings:
                due = before_step is None or step.step < before_step
                if due and (task := (plan.layer.name, step.step, self._hand.weights.rows)) not in self._pruned:
                    self._pruned.add(task)
                    self._prune(plan, step)
        if before_step is not None:
            self._hand.forget()  # Smoothing changes Hessians.

    def _prune(self, plan: LayerPlan, step: Pruning) -> None:
        modifier, amount, hessian = step.modifier, step.amount, self._hand.hessian(plan)
        weight = self._hand.weights.changed[plan.weight] = self._hand.weights[plan.weight]
        zeros = self._hand.weights.zeros(plan, modifier.preserve_sparsity_mask)
        zeros = torch.zeros_like(weight, dtype=torch.bool) if zeros is None else zeros
        solved = None
        if isinstance(modifier, SparseGPTModifier):
            solved = (self._admm if modifier.effort == "best" else self._sparsegpt)(plan, modifier, amount, zeros)
        elif modifier.method != "magnitude" and hessian is not None:
            solved = weight, rules.mask(modifier, weight, hessian, amount, zeros)
        elif modifier.method != "magnitude":
            self._hand.ledger.instead(plan, modifier.method, "magnitude", self._hand.why_blind(plan))
        weight, mask = solved or (weight, pruning.magnitude_mask(weight, amount, zeros))
        self._hand.weights.changed[plan.weight] = weight.masked_fill_(mask, 0.0)
        self._hand.weights.pruned[plan.layer.name] = mask
        if step.refits:
            self._follow_target(plan, mask)

    def _sparsegpt(
        self, plan: LayerPlan, modifier: SparseGPTModifier, amount: pruning.Amount, zeros: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        def derive(H: torch.Tensor) -> Factor | None:
            return factorise(H, modifier.dampening_frac, pruning.pruning_order(H, amount), PRUNING_SHRINKAGE)

        factor = self._hand.derive(plan, (modifier.dampening_frac, amount), derive)
        self._hand.note_factor([plan], factor, modifier.dampening_frac, "sparsegpt", "magnitude")
        if factor is None:
            return None
        steps = EFFORT_LEVELS[modifier.effort].refit_steps
        return pruning.sparsegpt(self._hand.weights[plan.weight], factor, amount, zeros, modifier.block_size, steps)

    def _admm(
        self, plan: LayerPlan, modifier: SparseGPTModifier, amount: pruning.Amount, zeros: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        dampening = modifier.dampening_frac
        spectrum = self._hand.derive(
            plan, ("spectrum", dampening), lambda H: Spectrum.of(H, dampening, PRUNING_SHRINKAGE)
        )
        if spectrum is None:
            self._hand.ledger.instead(plan, "admm", "magnitude", self._hand.why_blind(plan))
            return None
        self._hand.ledger.dampened(plan, dampening, dampening)
        self._behind.discard(plan.layer.name)
        admm = Admm(self._hand.weights.reference(plan.weight), spectrum, self._hand.fisher(plan), amount, zeros)
        if plan.is_joint:
            self.joint[plan.layer.name] = admm
        return admm.prune()

    def _follow_target(self, plan: LayerPlan, zeros: torch.Tensor | None) -> None:
        """Make the weights the nearest to the layer's target that keep `zeros`."""
        self._behind.discard(plan.layer.name)
        target = self._hand.weights.reference(plan.weight)
        if zeros is not None:
            factor = self._hand.derive(
                plan, "refit", lambda H: factorise(H, _REFIT_DAMPENING, activation_order(H), PRUNING_SHRINKAGE)
            )
            if factor is None:
                self._hand.ledger.instead(plan, "refit", "no refit", self._hand.why_blind(plan))
                return
            target = pruning.refitted(target, factor, zeros, EFFORT_LEVELS["best"].refit_steps)
            self._hand.weights.pruned[plan.layer.name] = zeros
        self._hand.weights.changed[plan.weight] = target
