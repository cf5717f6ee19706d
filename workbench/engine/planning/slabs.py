"""Which layers are worked on a slab of rows at a time, so that a head or a wide layer is never held whole."""

from collections.abc import Sequence

import torch

from workbench.engine.planning.steps import LayerPlan, Steps
from workbench.methods.scales import search_for

_ROUNDED_WEIGHTS, _SOLVED_WEIGHTS, _WEIGHTS_ON_A_DEVICE = 1 << 22, 1 << 25, 1 << 27
"""A solver pays for each column of each slab, and more so on a GPU. None may depend on free memory: bytes would."""
_BATCHED_NUMBERS, _NUMBERS_ON_A_DEVICE = 1 << 22, 1 << 26
_BY_ROWS = {"spinquant", "constant", "magnitude", "wanda", "sparsegpt", "admm", "rtn", "gptq", "joint", "kept"}
"""The methods that can treat a row without the others."""
_ALIGNMENT = 128
"""Zero points are packed down the rows."""


def slab_height(siblings: Sequence[LayerPlan], steps: Steps, device: torch.device) -> int | None:
    """For layers that are served as one matrix; None if they are held whole, and together."""
    limit = _SOLVED_WEIGHTS if any(plan.needs_statistics for plan in siblings) else _ROUNDED_WEIGHTS
    limit = limit if device.type == "cpu" else _WEIGHTS_ON_A_DEVICE
    if sum(plan.layer.rows * plan.layer.columns for plan in siblings) <= limit:
        return None
    if not all(_rows_stand_alone(plan, steps) for plan in siblings):
        return None
    return max(limit // siblings[0].layer.columns // _ALIGNMENT, 1) * _ALIGNMENT


def batch_size(siblings: Sequence[LayerPlan], device: torch.device) -> int:
    """How many experts of this shape GPTQ rounds at once."""
    first = siblings[0]
    if first.layer.role != "expert" or not (first.quantization and first.quantization.solver):
        return 1
    numbers = (sum(plan.layer.rows for plan in siblings) + first.layer.columns) * first.layer.columns
    return max((_BATCHED_NUMBERS if device.type == "cpu" else _NUMBERS_ON_A_DEVICE) // numbers, 1)


def shares_scale(plan: LayerPlan) -> bool:
    """Whether one scale depends on all its rows."""
    return bool(plan.rounds and (grid := plan.grid) and (grid.tile[0] is None or grid.scale_kind == "relative"))


def _rows_stand_alone(plan: LayerPlan, steps: Steps) -> bool:
    layer, methods = plan.layer, set(plan.methods)
    if layer.transposed or layer.role == "expert" or (steps.smoothings and layer.block is not None):
        return False
    if plan.aims or plan.tunes or not methods <= _BY_ROWS:
        return False
    # A mask for a whole layer ranks its rows together. Two solvers would each factor the Hessian again for every slab.
    if any(not x.amount.pattern and x.modifier.method != "wanda" for x in plan.prunings):
        return False
    if {"sparsegpt", "admm"} & methods and {"gptq", "joint"} & methods:
        return False
    if not plan.rounds:
        return True
    assert plan.grid and plan.quantization and plan.quantization.scheme.weights
    args = plan.quantization.scheme.weights
    if shares_scale(plan) and plan.prunings:
        return False
    if plan.grid.tile[0] is None:
        return len(search_for(args.observer, args.observer_kwargs, plan.grid, plan.needs_statistics).multiples) == 1
    return _ALIGNMENT % plan.grid.tile[0] == 0
