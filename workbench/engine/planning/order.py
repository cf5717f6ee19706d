"""A recipe's steps in order. Smoothing and pruning run as written; quantization always comes last in a block."""

from collections.abc import Iterable

from workbench.engine.planning.inheritance import inherit
from workbench.engine.planning.pruning import assign_sparsity, hold_zeros
from workbench.engine.planning.quantization import assign_schemes, quantize_cache, solve_declared
from workbench.engine.planning.rotation import assign_rotation
from workbench.engine.planning.schemes import Misfit
from workbench.engine.planning.selection import Selection
from workbench.engine.planning.smoothing import assign_smoothing, match_awq_to_schemes
from workbench.engine.planning.steps import LayerPlan, Steps
from workbench.engine.planning.tensor_parallel import misfits
from workbench.engine.planning.ties import check_tie
from workbench.errors import RecipeError
from workbench.models.layers import Layer, tied_layers
from workbench.models.skeleton import Skeleton
from workbench.recipe.pruning import ConstantPruningModifier, PruningModifier, SparseGPTModifier
from workbench.recipe.quantization import GPTQModifier, QuantizingModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.rotation import SpinQuantModifier
from workbench.recipe.smoothing import AWQModifier, SmoothingModifier


def refuse_training(recipe: Recipe) -> None:
    for stage in recipe.stages:
        if stage.trains:
            raise RecipeError(
                f"{stage.name}_stage is a training stage, which is not done in one shot. "
                "Run the recipe with wb.train, or pick another stage with stage='NAME'.",
                next(iter(stage.lines), None),
            )


def resolve(selection: Selection, skeleton: Skeleton) -> Steps:
    steps = Steps({layer.name: LayerPlan(layer) for layer in selection.layers})
    steps.tensor_parallel_size = selection.tensor_parallel_size
    steps.tied = tied_layers(skeleton, selection.layers)
    for step in range(len(selection.recipe.modifiers)):
        try:
            _add(selection, steps, step, skeleton)
        except Misfit as misfit:
            raise selection.error(step, str(misfit)) from None
    steps.in_sequence = any(modifier.sequential_update for modifier in selection.recipe.modifiers)
    for step, modifier in enumerate(selection.recipe.modifiers):
        if modifier.sequential_update is False and steps.follows_original:
            message = "effort: best and AutoRound always calibrate on the compressed blocks before."
            selection.note(step, f"sequential_update: false has no effect, since {message}", "sequential_update")
    match_awq_to_schemes(selection, steps)
    check_tie(selection, steps)
    inherit(selection, steps, skeleton)
    config = skeleton.model.config.get_text_config()
    for reason in misfits(steps, config, steps.tensor_parallel_size) if steps.tensor_parallel_size > 1 else ():
        raise RecipeError(
            f"With tensor_parallel_size={steps.tensor_parallel_size}, {reason}. Choose another size, a group_size that "
            "divides each rank's share, or strategy: channel."
        )
    return steps


def _add(selection: Selection, steps: Steps, step: int, skeleton: Skeleton) -> None:
    modifier = selection.recipe.modifiers[step]
    if isinstance(modifier, SpinQuantModifier):
        assign_rotation(selection, steps, step, modifier, skeleton)
    if isinstance(modifier, ConstantPruningModifier):
        hold_zeros(selection, steps, step, modifier)
    if isinstance(modifier, PruningModifier):
        layers = assign_sparsity(selection, steps, step, modifier)
        _check_pruning_order(selection, steps, step, layers)
        if isinstance(modifier, SparseGPTModifier) and modifier.quantize:
            solver = GPTQModifier(dampening_frac=modifier.dampening_frac, effort=modifier.effort)
            solve_declared(selection, steps, step, solver, set(layers))
    smoothed = []
    if isinstance(modifier, SmoothingModifier):
        smoothed = assign_smoothing(selection, steps, step, modifier)
    if isinstance(modifier, QuantizingModifier):
        _add_quantization(selection, steps, step, modifier, skeleton)
    # AWQ with a scheme of its own is there for its own layers; it may follow a step that quantizes others.
    if not (isinstance(modifier, AWQModifier) and modifier.has_scheme):
        for layer, earlier in _quantized_before(steps, step, smoothed):
            raise selection.error(
                step,
                f"smoothing would move {layer.name} off the grid that {selection.name_of(earlier)} puts it on. "
                "Write this step before that one.",
            )


def _add_quantization(
    selection: Selection, steps: Steps, step: int, modifier: QuantizingModifier, skeleton: Skeleton
) -> None:
    if modifier.has_scheme:
        assign_schemes(selection, steps, step, modifier)
    elif isinstance(modifier, GPTQModifier):
        named = selection.layers if modifier.targets is None else selection.named(modifier.targets)
        among = {layer for layer in named if not selection.ignores(modifier, layer.address)}
        solve_declared(selection, steps, step, modifier, among)
    elif modifier.family == "quantization" and not modifier.kv_cache_scheme:
        raise Misfit("there is no grid to round to. Add 'scheme' (such as W4A16) or 'config_groups'.")
    if modifier.kv_cache_scheme:
        if steps.cache and steps.cache.args != modifier.kv_cache_scheme:
            raise Misfit("an earlier step has another kv_cache_scheme, and a model has only one. Remove one of them.")
        steps.cache = quantize_cache(skeleton.model, modifier.kv_cache_scheme)


def _check_pruning_order(selection: Selection, steps: Steps, step: int, layers: list[Layer]) -> None:
    stage_of = [stage.name for stage in selection.recipe.stages for _ in stage.modifiers]
    for layer, earlier in _quantized_before(steps, step, layers):
        pruner, quantizer = selection.name_of(step), selection.name_of(earlier)
        if stage_of[earlier] != stage_of[step]:
            raise selection.error(
                step,
                f"{quantizer} in an earlier stage quantizes {layer.name}, and pruning it afterwards would undo that. "
                "Put the pruning stage first.",
            )
        selection.note(step, f"{pruner} runs first, before {quantizer}: pruning afterwards would undo the rounding.")


def _quantized_before(steps: Steps, step: int, layers: Iterable[Layer]) -> list[tuple[Layer, int]]:
    found = ((layer, steps.layers[layer.name].quantization) for layer in layers)
    return [(layer, q.step) for layer, q in found if q and q.step is not None and q.step < step and q.scheme.weights]
