"""Which layers GPTQ equalizes before it rounds them."""

from workbench.algorithms.gptq import GPTQ
from workbench.algorithms.smoothing import WeightEqualization
from workbench.models.skeleton import Skeleton
from workbench.planning.layer_plan import LayerPlan, Smoothing, StepsBuilder
from workbench.planning.selection import Selection

_ADAPTERS = (
    "Equalizing rescales channels, so adapters that were trained on the original will not fit the output. "
    "To serve it with those, set equalize: false."
)


def assign_equalization(selection: Selection, steps: StepsBuilder, skeleton: Skeleton) -> None:
    """One smoothing serves all the steps that equalize, since one's layers may feed another's."""
    asked = [plan for plan in steps.layers.values() if _asks(plan)]
    modifiers = {x.step or 0: x.quantizer.modifier for plan in asked if (x := plan.quantization) and x.quantizer}
    obstacle = _obstacle(steps, skeleton)
    served = [] if obstacle else list(filter(_gains, asked))
    if not served:
        for step in (step for step, modifier in modifiers.items() if modifier.equalize):
            reason = obstacle or "it is only for weight-only schemes inside the blocks, with scales for each row"
            raise selection.error(step, f"equalize cannot be used, since {reason}. Leave it out.")
        return

    step = min(modifiers)
    ignored = {name for name, x in selection.modules.items() for y in modifiers.values() if selection.ignores(y, x)}
    ignored = (ignored | steps.layers.keys()) - {plan.layer.name for plan in served}
    smoother = WeightEqualization(modifiers[step], step)
    steps.smoothings.append(Smoothing(smoother, None, frozenset(ignored)))
    for plan in served:
        steps.update(plan.layer, smoothers=(smoother,))
    selection.note(step, _ADAPTERS, "equalize")


def _asks(plan: LayerPlan) -> bool:
    if not isinstance(plan.quantizer, GPTQ):
        return False
    wanted = plan.quantizer.modifier.equalize
    return plan.quantizer.level.equalizes if wanted is None else wanted


def _obstacle(steps: StepsBuilder, skeleton: Skeleton) -> str | None:
    reasons = {
        "another step smooths": steps.smoothings,
        "the recipe also prunes": any(plan.pruners for plan in steps.layers.values()),
        "the KV cache is quantized": steps.cache,
        "the source is quantized": "quantization_config" in skeleton.checkpoint.config,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _gains(plan: LayerPlan) -> bool:
    """The factors would make activations harder to round, and so would they the rows of a layer that share a scale."""
    assert plan.quantization and plan.grid
    scheme, layer = plan.quantization.scheme, plan.layer
    is_weight_only = not (scheme.input_activations or scheme.output_activations)
    return is_weight_only and plan.grid.tile[0] == 1 and layer.block is not None and layer.role != "router"
