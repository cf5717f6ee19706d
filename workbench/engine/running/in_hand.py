"""The layers in hand: their weights, what was seen of them, and their account."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.calibration import Observations
from workbench.engine.running.ledger import Ledger
from workbench.engine.running.weights import Weights
from workbench.methods.coupling import Coupling, rescaled
from workbench.methods.factor import Factor

T = TypeVar("T")


class InHand:
    """The caller replaces `weights` and `seen` as it goes on to other slabs and layers."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.seen, self.ledger = weights, Observations(), Ledger()
        self._derived: tuple[object, Any] = (None, None)

    def hessian(self, plan: LayerPlan) -> torch.Tensor | None:
        statistics = self.seen.inputs.get(plan.layer.name)
        return statistics.hessian if statistics and statistics.is_usable else None

    def coupling(self, plan: LayerPlan) -> Coupling | None:
        found, factors = self.seen.couplings.get(plan.layer.name), self.weights.output_factors(plan.weight)
        return rescaled(found, factors) if found and factors is not None else found

    def derive(self, plan: LayerPlan, recipe: object, derive: Callable[[torch.Tensor], T]) -> T | None:
        """Something made from the layer's Hessian, if it has one. The last one is kept, for the next layer or slab."""
        hessian, key = self.hessian(plan), (self.seen.inputs.get(plan.layer.name), recipe)
        if self._derived[0] != key:
            self.forget()
            self._derived = key, None if hessian is None else derive(hessian)
        return self._derived[1]

    def forget(self) -> None:
        """Free what was derived from the last Hessian."""
        self._derived = (None, None)

    def note_factor(
        self, plans: list[LayerPlan], factor: Factor | None, dampening: float, planned: str, otherwise: str
    ) -> None:
        """Layers whose Hessian has no factor get the method `otherwise`."""
        for plan in plans:
            if factor:
                self.ledger.dampened(plan, dampening, factor.dampening)
            elif self.hessian(plan) is None:
                self.ledger.instead(plan, planned, otherwise, self.why_blind(plan))
            else:
                self.ledger.instead(plan, planned, otherwise, "its Hessian will not factor at any dampening")

    def why_blind(self, plan: LayerPlan) -> str:
        statistics = self.seen.inputs.get(plan.layer.name)
        return "its inputs were all zero or not finite" if statistics and statistics.tokens else "it saw no inputs"
