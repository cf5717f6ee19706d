"""The account of what was really done to each layer."""

from dataclasses import dataclass, field

import torch

from workbench.engine.events import LayerResult
from workbench.engine.planning.steps import LayerPlan
from workbench.engine.running.calibration import Observations
from workbench.methods.statistics import output_energy


@dataclass
class _Account:
    dampening: float | None = None
    instead: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kept: int = 0
    """Weights that are not zero."""
    change: float = 0.0
    whole: float = 0.0
    """The energies of the change in the output, and of the output."""


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def instead(self, plan: LayerPlan, planned: str, done: str, reason: str) -> None:
        account = self._account(plan)
        account.instead[planned] = done
        account.notes.append(f"{done} instead of {planned}: {reason}.")

    def dampened(self, plan: LayerPlan, planned: float, used: float) -> None:
        self._account(plan).dampening = used
        if used != planned:
            self._account(plan).notes.append(f"Dampening was raised from {planned:g} until the Hessian factored.")

    def measure(
        self, plan: LayerPlan, weight: torch.Tensor, reference: torch.Tensor | None, hessian: torch.Tensor | None
    ) -> None:
        """Count some finished rows. `reference`, which is used up, is what they should have been, if they changed."""
        account = self._account(plan)
        account.kept += int(weight.count_nonzero())
        if reference is not None:
            account.whole += output_energy(reference, hessian)
            account.change += output_energy(reference.sub_(weight), hessian)

    def result(self, plan: LayerPlan, seen: Observations) -> LayerResult:
        """For a layer whose rows are all measured."""
        name, account = plan.layer.name, self._account(plan)
        statistics = seen.inputs.get(name)
        return LayerResult(
            name=name,
            block=plan.layer.block,
            method="+".join(account.instead.get(method, method) for method in plan.methods),
            scheme=plan.quantization.label if plan.quantization else None,
            bits=plan.bits,
            sparsity=1 - account.kept / (plan.layer.rows * plan.layer.columns),
            error=(account.change / max(account.whole, 1e-30)) ** 0.5,
            tokens=statistics.tokens if statistics else 0,
            dampening=account.dampening,
            note=" ".join(dict.fromkeys(account.notes)),
            routed_tokens=seen.routed.get(name.rpartition(".")[0]),
        )

    def _account(self, plan: LayerPlan) -> _Account:
        return self._accounts.setdefault(plan.layer.name, _Account())
