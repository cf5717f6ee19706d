"""Resolving a recipe's steps in order. Smoothing and pruning run as written; quantization comes last in a block."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from workbench.algorithms.admm import joined
from workbench.algorithms.base import Pruner, Transform
from workbench.errors import ModelError, Notice, RecipeError, some
from workbench.methods.pruning import Amount
from workbench.models.layers import Layer, loose_matrices, tied_layers
from workbench.models.skeleton import Skeleton
from workbench.planning.block_schemes import assign_types, check_runtime, check_types
from workbench.planning.equalizing import assign_equalization
from workbench.planning.inheritance import inherit
from workbench.planning.layer_plan import LayerPlan, Smoothing, Steps, StepsBuilder, names_of
from workbench.planning.options import Options
from workbench.planning.quantization import assign_schemes, check_tie, quantize_cache, solve_declared, tell
from workbench.planning.schemes import Misfit, misfits
from workbench.planning.selection import Selection
from workbench.recipe.catalogue import algorithm_for
from workbench.recipe.matching import Match
from workbench.recipe.modifiers import (
    ConstantPruningModifier,
    GPTQModifier,
    Mapping,
    PruningModifier,
    QuantizingModifier,
    SmoothingModifier,
    SparseGPTModifier,
)
from workbench.recipe.recipe import Recipe


def assign_transform(selection: Selection, steps: StepsBuilder, step: int, skeleton: Skeleton) -> None:
    modifiers = selection.recipe.modifiers
    transform: Transform = algorithm_for(modifiers[step])(modifiers[step], step)
    try:
        tell(selection, step, transform.check(modifiers, skeleton, selection.layers))
    except ModelError as error:
        raise selection.error(step, str(error)) from None
    steps.transforms.append(transform)
    for layer in filter(transform.may_change, selection.layers):
        steps.update(layer, transforms=(*steps[layer].transforms, transform))


def hold_zeros(selection: Selection, steps: StepsBuilder, step: int, modifier: ConstantPruningModifier) -> None:
    layers = selection.matches(step, modifier.targets)
    selection.require(step, layers, modifier.targets or ("Linear",))
    for layer in layers:
        steps.update(layer, keeps_zeros=True)


def assign_sparsity(selection: Selection, steps: StepsBuilder, step: int, modifier: PruningModifier) -> list[Layer]:
    """Returns the layers that the step prunes."""
    by_pattern = tuple(modifier.sparsity) if isinstance(modifier.sparsity, dict) else ()
    layers = list(selection.matches(step, modifier.targets or by_pattern or None))
    shares = _shares(selection, step, modifier, layers)
    selection.require(step, shares, (*(modifier.targets or ()), *by_pattern) or ("Linear",))
    new_pruner = algorithm_for(modifier)
    for layer, share in shares.items():
        plan = steps[layer]
        pruner: Pruner = new_pruner(modifier, step, Amount(share, modifier.pattern))
        if modifier.pattern and layer.columns % modifier.pattern[1]:
            raise selection.error(
                step,
                f"mask_structure {modifier.mask_structure} does not divide the width {layer.columns} of {layer.name}. "
                "Ignore that layer, or pick another structure.",
            )
        if pruner.needs.inputs and (layer.role == "embedding" or not selection.is_reached(layer)):
            remedy = "Ignore it, or use MagnitudePruningModifier at its default effort."
            raise selection.error(step, f"calibration text gives {layer.name} no inputs. {remedy}")
        if share < plan.sparsity:
            raise selection.error(
                step,
                f"an earlier step prunes {layer.name} to {plan.sparsity:.0%}, and {share:.0%} would undo that. "
                "Sparsity counts all zeros, so give the later step the higher one.",
            )
        steps.update(layer, pruners=(*plan.pruners, pruner))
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


def assign_smoothing(selection: Selection, steps: StepsBuilder, step: int, modifier: SmoothingModifier) -> list[Layer]:
    """Returns the layers for whose sake the step smooths."""
    ignored = frozenset(name for name, address in selection.modules.items() if selection.ignores(modifier, address))
    layers = [x for x in selection.layers if x.block is not None and x.role != "router" and x.name not in ignored]
    mappings = None
    if modifier.mappings is not None:
        mappings = _by_block(selection, step, modifier.mappings)
        balanced = {name for found in mappings.values() for _, names in found for name in names}
        layers = [layer for layer in layers if layer.name in balanced]
    if not layers:
        patterns = [
            pattern for found in modifier.mappings or () for pattern in (found.smooth_layer, *found.balance_layers)
        ]
        near = "".join(selection.near(pattern) for pattern in patterns if selection.names_nothing(pattern))
        raise selection.error(
            step, f"no layer inside the blocks is left to smooth.{near} Leave out 'mappings' to have them found."
        )
    selection.check_ignore(step)
    smoother = algorithm_for(modifier)(modifier, step)
    steps.smoothings.append(Smoothing(smoother, mappings, ignored))
    for layer in layers:
        steps.update(layer, smoothers=(*steps[layer].smoothers, smoother))
    return layers


def _match_smoothers_to_grids(selection: Selection, steps: StepsBuilder) -> None:
    """A method that searches against the grid that follows serves only the layers that have one."""
    for smoother in (smoothing.smoother for smoothing in steps.smoothings if smoothing.smoother.needs_grid):
        served = [plan for plan in steps.layers.values() if smoother in plan.smoothers]
        if not any(plan.quantizer for plan in served):
            raise selection.error(
                smoother.step,
                "none of its layers is quantized, so there is no grid to search against. "
                "Give it a 'scheme' (such as W4A16_ASYM), or follow it with a step that has one.",
            )
        for plan in (plan for plan in served if not plan.quantizer):
            steps.update(plan.layer, smoothers=tuple(other for other in plan.smoothers if other is not smoother))


def _join_solves(steps: StepsBuilder) -> None:
    """A layer's last pruner and its quantizer may become one solve, unless smoothing comes between them."""
    last_smoothing = max((smoothing.smoother.step for smoothing in steps.smoothings), default=-1)
    for plan in list(steps.layers.values()):
        if (
            plan.quantization
            and plan.quantizer
            and plan.args
            and plan.pruners
            and plan.pruners[-1].step > last_smoothing
        ):
            pruner, quantizer = joined(plan.pruners[-1], plan.quantizer, plan.args)
            quantization = replace(plan.quantization, quantizer=quantizer)
            steps.update(plan.layer, pruners=(*plan.pruners[:-1], pruner), quantization=quantization)


def _by_block(
    selection: Selection, step: int, mappings: Iterable[Mapping]
) -> dict[int, list[tuple[list[str], list[str]]]]:
    def named(block: str, patterns: Iterable[str]) -> list[str]:
        inside = ((name, address) for name, address in selection.modules.items() if name.startswith(f"{block}."))
        return [name for name, address in inside if address.best_match(patterns) not in (Match.NONE, Match.ANCESTOR)]

    layers = {layer.name for layer in selection.layers}
    found: dict[int, list[tuple[list[str], list[str]]]] = {}
    for mapping in mappings:
        for pattern in (mapping.smooth_layer, *mapping.balance_layers):
            if not any(named(block, [pattern]) for block in selection.blocks):
                message = f"{pattern!r} in a mapping matches nothing inside the blocks.{selection.near(pattern)}"
                selection.warn(step, message, "mappings")
        for index, block in enumerate(selection.blocks):
            smoothed = named(block, [mapping.smooth_layer])
            balanced = [name for name in named(block, mapping.balance_layers) if name in layers]
            if smoothed and balanced:
                found.setdefault(index, []).append((smoothed, balanced))
    return found


def refuse_training(recipe: Recipe) -> None:
    for stage in recipe.stages:
        if stage.trains:
            raise RecipeError(
                f"{stage.name}_stage is a training stage, which is not done in one shot. "
                "Run the recipe with wb.train, or pick another stage with stage='NAME'.",
                next(iter(stage.lines), None),
            )


def resolve(selection: Selection, skeleton: Skeleton) -> Steps:
    modifiers, layers = selection.recipe.modifiers, selection.layers
    builder = StepsBuilder({layer.name: LayerPlan(layer) for layer in layers}, tied_layers(skeleton, layers))
    for step in range(len(modifiers)):
        try:
            _add(selection, builder, step, skeleton)
        except Misfit as misfit:
            raise selection.error(step, str(misfit)) from None
    _match_smoothers_to_grids(selection, builder)
    if selection.target:
        check_types(selection, builder, selection.target)
    assign_equalization(selection, builder, skeleton)
    _join_solves(builder)
    check_tie(selection, builder)
    inherit(selection, builder, skeleton)
    steps = Steps(
        layers=builder.layers,
        transforms=tuple(builder.transforms),
        smoothings=tuple(builder.smoothings),
        cache=builder.cache,
        in_sequence=any(modifier.sequential_update for modifier in modifiers),
        tensor_parallel_size=selection.tensor_parallel_size,
        tied=builder.tied,
    )

    for step, modifier in enumerate(modifiers):
        if modifier.sequential_update is False and steps.follows_original:
            message = "effort: best or max, and AutoRound, always calibrate on the compressed blocks before."
            selection.note(step, f"sequential_update: false has no effect, since {message}", "sequential_update")
    config = skeleton.model.config.get_text_config()
    for reason in misfits(steps, config, steps.tensor_parallel_size) if steps.tensor_parallel_size > 1 else ():
        raise RecipeError(
            f"With tensor_parallel_size={steps.tensor_parallel_size}, {reason}. Choose another size, a group_size that "
            "divides each rank's share, or strategy: channel."
        )
    return steps


def _add(selection: Selection, steps: StepsBuilder, step: int, skeleton: Skeleton) -> None:
    modifier = selection.recipe.modifiers[step]
    if modifier.family == "transform":
        assign_transform(selection, steps, step, skeleton)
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
    # A smoother with a scheme of its own is there for its own layers; it may follow a step that quantizes others.
    if not (isinstance(modifier, QuantizingModifier) and modifier.has_scheme):
        for layer, earlier in _quantized_before(steps, step, smoothed):
            raise selection.error(
                step,
                f"smoothing would move {layer.name} off the grid that {selection.name_of(earlier)} puts it on. "
                "Write this step before that one.",
            )


def _add_quantization(
    selection: Selection, steps: StepsBuilder, step: int, modifier: QuantizingModifier, skeleton: Skeleton
) -> None:
    check_runtime(selection, step, modifier)
    if modifier.has_scheme:
        (assign_types if selection.target else assign_schemes)(selection, steps, step, modifier)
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


def _check_pruning_order(selection: Selection, steps: StepsBuilder, step: int, layers: list[Layer]) -> None:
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


def _quantized_before(steps: StepsBuilder, step: int, layers: Iterable[Layer]) -> list[tuple[Layer, int]]:
    found = ((layer, steps[layer].quantization) for layer in layers)
    return [(layer, q.step) for layer, q in found if q and q.step is not None and q.step < step and q.scheme.weights]


def advise(steps: Steps, skeleton: Skeleton, options: Options) -> list[Notice]:
    return [*_delicate_layers(steps), *_out_of_reach(skeleton), *_zeros(steps, options)]


def _warning(message: str, plan: LayerPlan | None = None, field: str | None = None) -> Notice:
    return Notice("warning", message, plan.quantization.step if plan and plan.quantization else None, field)


def _delicate_layers(steps: Steps) -> Iterator[Notice]:
    harms = {"head": "The head", "router": "A router"}
    for role, subject in harms.items():
        delicate = (plan for plan in steps.layers.values() if plan.layer.role == role)
        if plans := [plan for plan in delicate if plan.pruners or (plan.quantizer and not plan.is_named)]:
            change = "quantized" if plans[0].quantizer else "pruned"
            message = f"{subject} is {change} ({names_of(plans)}), which costs much quality. Add it to ignore."
            yield _warning(message, plans[0], "ignore")


def _out_of_reach(skeleton: Skeleton) -> Iterator[Notice]:
    if loose := loose_matrices(skeleton.model):
        yield _warning(f"{some(loose)} belong to no Linear, so no recipe reaches them. They stay as they are.")


def _zeros(steps: Steps, options: Options) -> Iterator[Notice]:
    pruned = [plan for plan in steps.layers.values() if plan.pruners]
    if options.sparse_format:
        yield _warning(
            "Only Workbench (wb.load, wb.decompress) and compressed-tensors up to 0.14.0.1 read bitmask checkpoints. "
            "Current transformers and vLLM do not."
        )
        if packed := [p for p in pruned if p.quantization and "pack" in p.quantization.stored.format]:
            yield _warning(
                f"Bitmasks go only on plain, FP8 or int8 weights, so the packed {names_of(packed)} get none."
            )
    elif pruned:
        yield Notice(
            "warning",
            "Zeros by themselves save neither bytes nor time: they are stored and multiplied like any other weight. "
            "sparse_format='bitmask' leaves them out of the files, for readers that know that format.",
            pruned[0].pruners[0].step,
            "mask_structure" if pruned[0].pattern else "sparsity",
        )
