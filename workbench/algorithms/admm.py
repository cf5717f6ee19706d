"""Choosing a mask and the remaining weights together, by the alternating direction method of multipliers (ADMM).

The penalty grows until the mask stands still, as in Meng et al., "ALPS" (2024), arXiv:2406.07831. It is what
SparseGPTModifier runs at best effort. If GPTQ at best effort follows, the same solve goes on with the grid added.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from workbench.algorithms.base import Cost, LayerState, Needs, Pruner, Quantizer, to_nearest
from workbench.algorithms.gptq import GPTQ
from workbench.algorithms.masks import masked
from workbench.methods import fisher as fishers
from workbench.methods.grid import Scales, round_to_grid
from workbench.methods.hessian import rough_products
from workbench.methods.pruning import Amount, lowest, magnitude_mask
from workbench.models.devices import compute_dtype
from workbench.recipe.modifiers import GPTQModifier, SparseGPTModifier
from workbench.recipe.schemes import QuantizationArgs

_NEEDS = Needs(teacher=True, fisher=True, whole_layer=False)
_SHRINKAGE = 0.1


@dataclass(frozen=True, eq=False)
class AdmmPruner(Pruner[SparseGPTModifier]):
    is_continued: bool = False
    """Whether `JointAdmm` goes on with its solver."""

    @property
    def method(self) -> str:
        return "admm"

    @property
    def needs(self) -> Needs:
        return replace(_NEEDS, every_token=self.level.every_token, whole_layer=not self.amount.pattern)

    @property
    def cost(self) -> Cost:
        return Cost(hessian_products=70, weight_copies=6)

    def prune(self, layer: LayerState) -> LayerState:
        dampening, zeros = self.modifier.dampening_frac, self.pruned_already(layer)
        spectrum = layer.from_hessian(("admm", dampening), lambda H: Spectrum.of(H, dampening, _SHRINKAGE))
        if spectrum is None:
            return masked(
                layer.falling_back(self.method, "magnitude"), magnitude_mask(layer.weight, self.amount, zeros)
            )
        solver = Admm(layer.target(), spectrum, layer.fisher, self.amount, zeros)
        weight, mask = solver.prune()
        layer = replace(layer, weight=weight, is_off_target=False, warm_start=solver if self.is_continued else None)
        return masked(layer.dampened(dampening), mask)


class JointAdmm(Quantizer[GPTQModifier]):
    """Rounds a layer while its mask can still move."""

    batches_experts = True

    @property
    def method(self) -> str:
        return "joint"

    @property
    def needs(self) -> Needs:
        return replace(_NEEDS, every_token=self.level.every_token)

    @property
    def cost(self) -> Cost:
        return Cost(hessian_products=120, weight_copies=6)

    def solve(self, layers: Sequence[LayerState]) -> list[LayerState]:
        return [self._continued(self.with_scales(layer)) for layer in layers]

    def _continued(self, layer: LayerState) -> LayerState:
        if layer.warm_start is None:
            return to_nearest(layer.falling_back(self.method, "rtn"))
        return replace(layer, weight=layer.warm_start.prune_and_round(layer.weight, layer.scales), warm_start=None)


def joined(pruner: Pruner, quantizer: Quantizer, args: QuantizationArgs) -> tuple[Pruner, Quantizer]:
    """The same two steps as one solve, where that is possible. An order that the recipe names gets GPTQ's sweep."""
    if not (isinstance(pruner, AdmmPruner) and isinstance(quantizer, GPTQ) and quantizer.level.follows_original):
        return pruner, quantizer
    if "actorder" in quantizer.modifier.model_fields_set | args.model_fields_set:
        return pruner, quantizer
    return replace(pruner, is_continued=True), JointAdmm(quantizer.modifier)


_MASK_PENALTIES = [0.2 * 7.5 ** (step / 15) for step in range(16)]
_WEIGHT_PENALTIES = [0.3] * 4
_JOINT_PENALTIES = [0.15 * 10 ** (step / 39) for step in range(40)]


@dataclass(frozen=True)
class Spectrum:
    """A dampened matrix as S V diag(values) Vᵀ S, where S holds the roots of its diagonal."""

    sizes: torch.Tensor
    values: torch.Tensor
    V: torch.Tensor
    """In bf16 where a CPU multiplies that faster. It only ever turns small corrections."""

    @classmethod
    def of(cls, matrix: torch.Tensor, dampening: float, shrinkage: float) -> "Spectrum":
        M = matrix / matrix.diagonal().mean()
        M.diagonal().mul_(1 + shrinkage).add_(max(dampening, 1e-6))
        sizes = M.diagonal().sqrt()
        M.div_(sizes).div_(sizes[:, None])
        values, V = torch.linalg.eigh(M if M.is_cuda else M.cpu())  # Not every backend has it.
        dtype = compute_dtype(M.device, torch.bfloat16) if M.is_cpu else M.dtype
        return cls(sizes, values.clamp_(min=0).to(M.device), V.to(M.device, dtype))


class Admm:
    """Brings a matrix near `target` while it has `amount` of zeros, `zeros` among them.

    It works on weights times `_sizes`, for which every weight alone matters as much as any other.
    """

    def __init__(
        self,
        target: torch.Tensor,
        inputs: Spectrum,
        fisher: fishers.OutputFisher | None,
        amount: Amount,
        zeros: torch.Tensor,
    ) -> None:
        self._inputs, self._amount, self._zeros = inputs, amount, zeros
        self._outputs = [Spectrum.of(G, fishers.DAMPENING, fishers.SHRINKAGE) for G in fisher or ()]
        self._sizes, self._curvature = inputs.sizes, inputs.values
        if fisher:
            # Each square is scaled to a mean of 1, but a mask for the whole layer compares them.
            pairs = zip(self._outputs, fisher, strict=True)
            rows = torch.cat([square.sizes * G.diagonal().mean().sqrt() for square, G in pairs])
            self._sizes = (rows / rows.mean())[:, None] * inputs.sizes
            self._curvature = torch.cat([square.values for square in self._outputs])[:, None] * inputs.values
        self._target = target * self._sizes

    def prune(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and their mask."""
        Z, dual = self._target, torch.zeros_like(self._target)
        for step, penalty in enumerate(_MASK_PENALTIES + _WEIGHT_PENALTIES):
            free = self._free(Z, dual, penalty)
            if step < len(_MASK_PENALTIES):
                mask = self._mask(free.abs())
            Z = free.masked_fill(mask, 0.0)
            dual = free.sub_(Z).mul_(penalty)
        return Z.div_(self._sizes), mask

    def prune_and_round(self, pruned: torch.Tensor, scales: Scales) -> torch.Tensor:
        """Go on from `prune`, with a grid as well. A weight then stays if its rounded value is worth keeping."""
        Z = pruned * self._sizes
        dual = self._turned(self._turned(self._target - Z).mul_(self._curvature), back=True)
        for penalty in _JOINT_PENALTIES:
            free = self._free(Z, dual, penalty)
            rounded = round_to_grid(free / self._sizes, scales)
            Z = rounded * self._sizes
            mask = self._mask((2 * free).sub_(Z).mul_(Z))
            dual = free.sub_(Z.masked_fill_(mask, 0.0)).mul_(penalty)
        return rounded.masked_fill_(mask, 0.0)

    def _free(self, Z: torch.Tensor, dual: torch.Tensor, penalty: float) -> torch.Tensor:
        """The weights that trade the loss against their distance from `Z`, moved by what `dual` has gathered."""
        pull = self._turned((Z - self._target).mul_(penalty).sub_(dual)).div_(self._curvature + penalty)
        return self._turned(pull, back=True).add_(self._target).add_(dual, alpha=1 / penalty)

    def _mask(self, worth: torch.Tensor) -> torch.Tensor:
        return lowest(worth.masked_fill_(self._zeros, -torch.inf), self._amount, worth.numel()) | self._zeros

    def _turned(self, matrix: torch.Tensor, back: bool = False) -> torch.Tensor:
        """Into the eigenvectors of both sides, or back."""
        with rough_products(matrix.device):
            matrix = matrix.to(self._inputs.V.dtype) @ (self._inputs.V.T if back else self._inputs.V)
            if self._outputs:
                parts = zip(self._outputs, matrix.split([len(square.V) for square in self._outputs]), strict=True)
                matrix = torch.cat([(square.V if back else square.V.T) @ part for square, part in parts])
        return matrix.float()
