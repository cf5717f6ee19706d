"""Resolving the steps whose schemes are types of GGUF or MLX, or mixes of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from workbench.algorithms.base import NEAREST, BlockTuner, Quantizer
from workbench.errors import ModelError, RecipeError, some
from workbench.formats.blocks import BlockType
from workbench.formats.gguf.mixes import type_in_mix
from workbench.formats.reading import source_format_of
from workbench.models.layers import Layer
from workbench.planning.block_output import Target
from workbench.planning.layer_plan import LayerPlan, Quantization, StepsBuilder
from workbench.planning.model_info import general_kind
from workbench.planning.quantization import share
from workbench.planning.runtimes import PRESETS
from workbench.planning.selection import Selection
from workbench.recipe.catalogue import algorithm_for
from workbench.recipe.matching import Match
from workbench.recipe.modifiers import QuantizingModifier
from workbench.recipe.schemes import EVERY_MATRIX, GGUF_MIXES, Observer, QuantizationArgs, Scheme, runtime_of_scheme


def check_runtime(selection: Selection, step: int, modifier: QuantizingModifier) -> None:
    """Raise unless every scheme of the step is one for the output's runtime."""
    runtime = selection.runtime if selection.target else None
    for name in modifier.scheme_names or (["config_groups"] if modifier.config_groups else []):
        if (own := runtime_of_scheme(name)) != runtime:
            if runtime:
                raise selection.error(step, f"{runtime} does not read {name}. Use a preset such as {PRESETS[runtime]}.")
            raise selection.error(step, f"{name} is for {own}, not {selection.runtime}. Leave the runtime out.")
    if runtime and modifier.kv_cache_scheme:
        raise selection.error(step, f"{runtime} has settings of its own for its cache. Remove kv_cache_scheme.")


def block_quantization(
    kind: BlockType, step: int, quantizer: Quantizer, observer: Observer | None = None
) -> Quantization:
    grid = kind.grid
    args = QuantizationArgs.model_construct(
        num_bits=grid.bits, strategy="group", group_size=grid.width, observer=observer
    )
    return Quantization(step, quantizer, Scheme.model_construct(weights=args), kind, kind.name)


def assign_types(selection: Selection, steps: StepsBuilder, step: int, modifier: QuantizingModifier) -> None:
    """Give each targeted layer the type of the scheme that names it most closely. A tied head follows its embedding."""
    target = selection.target
    assert target
    has_algorithm = modifier.family == "quantization" and modifier.method != NEAREST.method
    quantizer = algorithm_for(modifier)(modifier) if has_algorithm else NEAREST
    if isinstance(quantizer, BlockTuner):
        raise selection.error(step, f"it cannot tune the scales of {target.format.title}. Use GPTQModifier.")
    # Only a head that no earlier step has changed can stay the embedding.
    tied = steps.tied if steps.tied and not any(steps[layer].transforms for layer in steps.tied) else None
    is_calibrated = (
        quantizer.needs.inputs or modifier.weight_observer == "imatrix_mse" or _gptq_follows(selection, step)
    )

    changed: dict[str, list[str]] = {}
    given = modifier.scheme or {}
    groups = {given: modifier.targets or EVERY_MATRIX} if isinstance(given, str) else given
    for layer, name in _claims(selection, step, groups, tied).items():
        # A name such as Q2_K is a mix for a whole model, and a type for the layers that are picked out.
        is_mix = name in GGUF_MIXES and ("Linear" in groups[name] or name not in target.format.types)
        if is_mix and (gguf_name := target.origin.family.gguf_name(target.name_of(layer))):
            is_head = layer.role == "head" or layer in (tied or ())
            name = type_in_mix(name, gguf_name, target.origin.config, is_head, is_calibrated)
        kind = target.fitted(target.format.types[name], layer)
        if kind is None or (kind.name != name and not is_mix):  # Falling back is a part of a mix.
            changed.setdefault(f"are {kind.name}, not {name}" if kind else "stay as they are", []).append(layer.name)
        if kind is None:
            continue
        if earlier := steps[layer].quantization:
            raise selection.error(
                step,
                f"{layer.name} is already quantized by {selection.name_of(earlier.step or 0)}, and rounding it again "
                "would undo that. Give the steps different targets, or give only one of them a scheme.",
            )
        if tied and layer == tied[0]:
            share(steps, *tied)
        method, observer = (quantizer, modifier.weight_observer) if steps[layer].reader else (NEAREST, None)
        norm = target.norm_before(steps[layer].tied_to or layer)
        quantization = replace(block_quantization(kind, step, method, observer), input_norm=norm)
        steps.update(layer, quantization=quantization, is_named=True)
    for fate, names in changed.items():
        selection.note(step, f"{some(names)} {fate}, since those blocks do not divide their inputs.", "scheme")


def _gptq_follows(selection: Selection, step: int) -> bool:
    later = selection.recipe.modifiers[step + 1 :]
    return any(modifier.method == "gptq" and not getattr(modifier, "has_scheme", True) for modifier in later)


def _claims(
    selection: Selection, step: int, groups: Mapping[str, Sequence[str]], tied: tuple[Layer, Layer] | None
) -> dict[Layer, str]:
    """The name of the scheme for each layer that the format can quantize."""
    assert selection.target
    modifier = selection.recipe.modifiers[step]
    is_left_whole = tied and any(selection.ignores(modifier, layer.address) for layer in tied)
    claims: dict[Layer, tuple[tuple[Match, bool], str]] = {}
    for name, targets in groups.items():
        for layer, match in selection.named(targets).items():
            if not selection.target.may_quantize(layer) or selection.ignores(modifier, layer.address):
                continue
            rank = match, layer.role != "head"  # Of a tied pair that is named equally closely, the embedding counts.
            if tied and layer in tied:
                if is_left_whole:
                    continue
                layer = tied[0]
            closest, other = claims.get(layer, ((Match.NONE, False), name))
            if rank == closest and other != name:
                message = f"{other} and {name} name {layer.name} equally closely. Let only one of them target it."
                raise selection.error(step, message)
            if rank > closest:
                claims[layer] = rank, name
    selection.require(step, claims, [target for targets in groups.values() for target in targets])
    return {layer: name for layer, (_, name) in claims.items()}


def check_types(selection: Selection, steps: StepsBuilder, target: Target) -> None:
    """Once every step is resolved."""
    info, title = target.info, target.format.title
    # A release in another tool's format often has no original, so it only gets a warning.
    if info.is_quantized and not source_format_of(info.skeleton.checkpoint):
        raise ModelError(
            f"{info.skeleton.checkpoint.name} is quantized already, and would be rounded a second time. Compress its "
            f"original, or see whether wb.export(..., format={target.format.library!r}) can keep its codes."
        )
    for plan in steps.layers.values():
        if plan.quantization and (plan.pruners or plan.keeps_zeros):
            raise selection.error(
                plan.quantization.step or 0,
                f"the blocks of {title} do not keep zeros, and save nothing by them, so the pruning of "
                f"{plan.layer.name} would be undone. Remove the pruning, or use a recipe such as sparse-2of4-w4a16.",
            )
    for first, other in _differing_experts(steps):
        raise RecipeError(
            f"{title} holds the experts of a block in one tensor, so {first} and {other} need one type. "
            "Target all the experts of a projection together."
        )
    selection.notices += target.notices()


def _differing_experts(steps: StepsBuilder) -> Iterator[tuple[str, str]]:
    firsts: dict[object, LayerPlan] = {}
    for plan in (plan for plan in steps.layers.values() if plan.layer.role == "expert"):
        first = firsts.setdefault((plan.layer.block, general_kind(plan.layer)), plan)
        if first.block_type != plan.block_type:
            yield first.layer.name, plan.layer.name


def mix_of(selection: Selection) -> str | None:
    """The name of the mix, if the whole recipe has one."""
    names = {name for step in selection.recipe.modifiers for name in getattr(step, "scheme_names", ())}
    return next(iter(names)) if len(names) == 1 and names <= set(GGUF_MIXES) else None
