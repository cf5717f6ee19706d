"""Resolving the steps that prune."""

from workbench.engine.planning.selection import Selection
from workbench.engine.planning.steps import Pruning, Steps
from workbench.methods.pruning import Amount
from workbench.models.layers import Layer
from workbench.recipe.matching import Match
from workbench.recipe.pruning import ConstantPruningModifier, PruningModifier


def hold_zeros(selection: Selection, steps: Steps, step: int, modifier: ConstantPruningModifier) -> None:
    layers = selection.matches(step, modifier.targets)
    selection.require(step, layers, modifier.targets or ("Linear",))
    for layer in layers:
        steps.layers[layer.name].keeps_zeros = True


def assign_sparsity(selection: Selection, steps: Steps, step: int, modifier: PruningModifier) -> list[Layer]:
    """Returns the layers that the step prunes."""
    by_pattern = tuple(modifier.sparsity) if isinstance(modifier.sparsity, dict) else ()
    layers = list(selection.matches(step, modifier.targets or by_pattern or None))
    shares = _shares(selection, step, modifier, layers)
    selection.require(step, shares, (*(modifier.targets or ()), *by_pattern) or ("Linear",))
    for layer, share in shares.items():
        plan = steps.layers[layer.name]
        if modifier.pattern and layer.columns % modifier.pattern[1]:
            raise selection.error(
                step,
                f"mask_structure {modifier.mask_structure} does not divide the width {layer.columns} of {layer.name}. "
                "Ignore that layer, or pick another structure.",
            )
        if (modifier.method != "magnitude" or modifier.effort == "best") and layer.role in ("embedding", "tower"):
            remedy = "Ignore it, or use MagnitudePruningModifier at its default effort."
            raise selection.error(step, f"calibration text gives {layer.name} no inputs. {remedy}")
        if share < plan.sparsity:
            raise selection.error(
                step,
                f"an earlier step prunes {layer.name} to {plan.sparsity:.0%}, and {share:.0%} would undo that. "
                "Sparsity counts all zeros, so give the later step the higher one.",
            )
        plan.prunings.append(Pruning(step, modifier, Amount(share, modifier.pattern)))
        plan.smoothed_after_pruning = False
    return list(shares)


def _shares(selection: Selection, step: int, modifier: PruningModifier, layers: list[Layer]) -> dict[Layer, float]:
    sparsity = modifier.pattern[0] / modifier.pattern[1] if modifier.pattern else modifier.sparsity
    if isinstance(sparsity, tuple):
        blocks = sorted({layer.block for layer in layers if layer.block is not None})
        if modifier.targets and len(sparsity) == len(modifier.targets):
            sparsity = dict(zip(modifier.targets, sparsity, strict=True))
        elif len(sparsity) == len(blocks) or not layers:
            sparsity = {selection.blocks[block]: share for block, share in zip(blocks, sparsity, strict=False)}
        else:
            raise selection.error(
                step,
                f"sparsity lists {len(sparsity)} numbers, but there are {len(modifier.targets or [0])} targets and "
                f"{len(blocks)} blocks among them. Give one number, one for each target, or one for each block.",
            )
    if not isinstance(sparsity, dict):
        return dict.fromkeys(layers, sparsity or 0.0)
    closest: dict[Layer, tuple[Match, float]] = {}
    for pattern, share in sparsity.items():
        for layer, match in selection.named([pattern]).items():
            if layer not in closest or match > closest[layer][0]:
                closest[layer] = match, share
    return {layer: closest[layer][1] for layer in layers if layer in closest}
