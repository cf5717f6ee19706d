"""Applying a plan's transforms, which change the whole model before any block is compressed."""

from collections.abc import Callable
from dataclasses import replace

from workbench.errors import Notice
from workbench.planning.plan import Plan


def transformed(plan: Plan, tell: Callable[[Notice], None]) -> Plan:
    """Returns the plan for the transformed model. Its layers name only the transforms that really changed them."""
    for transform in plan.steps.transforms:
        before, plans = plan.skeleton, plan.steps.layers.values()
        after = transform.apply(before, [x.layer for x in plans], plan.options.device, tell)
        unchanged = [
            replace(x, transforms=tuple(other for other in x.transforms if other is not transform))
            for x in plans
            if after.tensor(x.weight) is before.tensor(x.weight)
        ]
        plan = replace(plan, skeleton=after, steps=plan.steps.with_layers(unchanged))
    return plan
