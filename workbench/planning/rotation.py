"""Resolving the step that rotates. Which layers a rotation really reaches is observed when the run begins."""

from typing import Any

from workbench.errors import some
from workbench.methods.rotation import Rotation
from workbench.models.skeleton import Skeleton
from workbench.planning.layer_plan import Rotating, Steps
from workbench.planning.selection import Selection
from workbench.recipe.modifiers import ConstantPruningModifier, SpinQuantModifier
from workbench.units import format_size


def assign_rotation(
    selection: Selection, steps: Steps, step: int, modifier: SpinQuantModifier, skeleton: Skeleton
) -> None:
    if step:
        raise selection.error(
            step, f"rotating would undo the work of {selection.name_of(0)}. Make it the first step, and have only one."
        )
    if any(isinstance(other, ConstantPruningModifier) for other in selection.recipe.modifiers):
        raise selection.error(step, "rotating fills in the zeros that ConstantPruningModifier keeps. Remove one.")
    config = skeleton.model.config.get_text_config()
    widths = {"R1": config.hidden_size, "R2": _head_width(config)}
    sizes = {str(name): _size(selection, step, modifier, name, widths[name]) for name in modifier.rotations}
    if "R1" in sizes:
        if towers := [layer.name for layer in selection.layers if layer.role == "tower"]:
            raise selection.error(
                step, f"text does not reach {some(towers)}, so R1 cannot be checked on them. Use rotations: [R2]."
            )
        if skeleton.extra_keys:
            message = f"{some(skeleton.extra_keys)} are no part of the model's class, and R1 leaves them unrotated."
            selection.warn(step, f"{message} A reader that uses them will go wrong.", "rotations")
        if skeleton.ties:
            extra = format_size(sum(skeleton.weights[shared].nbytes for shared in skeleton.ties.values()))
            message = f"R1 gives the head a table of its own, which adds {extra}. rotations: [R2] keeps the tie."
            selection.warn(step, message, "rotations")
    steps.rotating = Rotating(modifier, sizes)
    for plan in steps.layers.values():
        plan.rotated = "R1" in sizes or plan.layer.block is not None


def _head_width(config: Any) -> int:
    named = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None)
    return int(named or config.hidden_size // (getattr(config, "num_attention_heads", None) or 1))


def _size(selection: Selection, step: int, modifier: SpinQuantModifier, name: str, width: int) -> int:
    size = modifier.transform_block_size or width
    remedy = f"Set transform_block_size to a power of two that divides {width}."
    if width % size:
        raise selection.error(step, f"{name} turns {width} channels, which {size} does not divide. {remedy}")
    try:
        Rotation(size)
    except ValueError:
        raise selection.error(step, f"{name} needs a Hadamard matrix of {size}, and none is known. {remedy}") from None
    return size
