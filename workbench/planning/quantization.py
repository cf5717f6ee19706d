"""Resolving the steps that quantize."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from workbench.algorithms.base import NEAREST, BlockTuner, Quantizer
from workbench.algorithms.gptq import GPTQ, REORDERED_GROUPS
from workbench.errors import Notice, some
from workbench.formats.blocks import BlockType
from workbench.models.layers import Layer
from workbench.planning import schemes
from workbench.planning.layer_plan import CacheQuantization, LayerPlan, Quantization, StepsBuilder
from workbench.planning.readers import for_experts
from workbench.planning.schemes import Misfit, share_of_inputs
from workbench.planning.selection import Selection
from workbench.recipe.catalogue import algorithm_for
from workbench.recipe.matching import Match
from workbench.recipe.modifiers import GPTQModifier, QuantizingModifier
from workbench.recipe.schemes import QuantizationArgs, Scheme, named_scheme


def keep_tie(
    selection: Selection, steps: StepsBuilder, step: int, schemes: dict[Layer, tuple[Match, Scheme]]
) -> Layer | None:
    """For a step with `keep_tied`. Returns the head, which the step must then leave to the embedding."""
    if steps.tied is None:
        selection.note(step, "keep_tied has no effect, since this model's head has weights of its own.", "keep_tied")
        return None
    embedding, head = steps.tied
    if embedding not in schemes:
        raise selection.error(step, f"keep_tied needs {embedding.name} among the targets. Add it, or remove keep_tied.")
    if head in schemes and schemes[head][0] >= Match.REGEX and schemes[head][1] != schemes[embedding][1]:
        raise selection.error(
            step, f"with keep_tied, {head.name} has the scheme of {embedding.name}. Do not target it."
        )
    if schemes[embedding][1].output_activations:
        raise Misfit("a tied table can have only its weights quantized. Give it a group of its own.")
    share(steps, embedding, head)
    return head


def share(steps: StepsBuilder, embedding: Layer, head: Layer) -> None:
    steps.update(embedding, tied_to=head)
    steps.update(head, tied_to=embedding)


def check_tie(selection: Selection, steps: StepsBuilder) -> None:
    """Once every step is resolved."""
    if steps.tied is None:
        return
    embedding, head = (steps[layer] for layer in steps.tied)
    if embedding.tied_to and embedding.quantization and (head.algorithms or head.quantization):
        message = f"keep_tied cannot hold, because another step changes {head.layer.name}. Remove one of the two."
        raise selection.error(embedding.quantization.step or 0, message)


@dataclass(frozen=True)
class _Group:
    scheme: Scheme
    targets: tuple[str, ...] | None
    preset: str | None = None
    format: str | None = None


def assign_schemes(selection: Selection, steps: StepsBuilder, step: int, modifier: QuantizingModifier) -> None:
    """Give each targeted layer the scheme of the group that names it most closely."""
    groups = _groups(modifier)
    if modifier.kv_cache_scheme and all(group.targets == () for group in groups):
        return  # Some recipes for the cache alone have a group that targets nothing.
    claims: dict[Layer, tuple[Match, int]] = {}
    for number, group in enumerate(groups):
        _refuse_attention(selection, step, group)
        for layer, match in selection.matches(step, group.targets, quantizing=True).items():
            closest, other = claims.get(layer, (Match.NONE, number))
            if match == closest and groups[other].scheme != group.scheme:
                raise selection.error(
                    step, f"two config groups name {layer.name} equally closely. Let only one of them target it."
                )
            if match > closest:
                claims[layer] = match, number
    selection.require(step, claims, [target for group in groups for target in group.targets or ("Linear",)])
    inside = selection.named(modifier.targets or ())
    if modifier.targets and (outside := [layer.name for layer in claims if layer not in inside]):
        selection.note(step, f"The groups' own targets hold, so {some(outside)} are quantized too.", "targets")
    if modifier.keep_tied:
        head = keep_tie(selection, steps, step, {x: (match, groups[n].scheme) for x, (match, n) in claims.items()})
        claims = {layer: claim for layer, claim in claims.items() if layer != head}

    has_algorithm = modifier.family == "quantization" and modifier.method != NEAREST.method
    quantizer = algorithm_for(modifier)(modifier) if has_algorithm else None
    claimed: list[list[Layer]] = [[] for _ in groups]
    for layer, (_, number) in claims.items():
        claimed[number].append(layer)
    for group, layers in (
        part for pair in zip(groups, claimed, strict=True) for part in _parted(selection, step, *pair)
    ):
        layers = _wide_enough(selection, step, group, layers)
        if not layers or not any(getattr(group.scheme, kind) for kind in schemes.KINDS):
            continue
        quantization = _fitted(selection, step, modifier, group, layers)
        for layer in layers:
            plan = steps[layer]
            earlier = plan.quantization
            if earlier and earlier.quantizer is NEAREST and earlier.stored == for_layer(quantization, plan).stored:
                selection.note(
                    step, f"{selection.name_of(earlier.step or 0)} has the same scheme, so it only declares it."
                )
            elif earlier:
                raise selection.error(
                    step,
                    f"{layer.name} is already quantized by {selection.name_of(earlier.step or 0)}, and rounding it "
                    "again would undo that. Give the steps different targets, or give only one of them a scheme.",
                )
            steps.update(layer, quantization=for_layer(quantization, plan), is_named=claims[layer][0] == Match.NAME)
        if quantizer:
            _use(selection, steps, step, quantizer, layers)


def solve_declared(
    selection: Selection, steps: StepsBuilder, step: int, solver: GPTQModifier, among: set[Layer]
) -> None:
    """Have GPTQ round those of `among` for which an earlier step declared a scheme."""
    declared = [plan for plan in steps.layers.values() if plan.quantizer is NEAREST]
    if not declared:
        raise selection.error(
            step, "there is no scheme to round to. Add 'scheme' (such as W4A16), or a QuantizationModifier before it."
        )
    layers = [plan.layer for plan in declared if plan.layer in among]
    selection.require(step, layers, solver.targets or ("Linear",))
    if rest := [plan.layer.name for plan in declared if plan.layer not in among]:
        selection.note(step, f"{some(rest)} are not among the targets of GPTQ, and are rounded to nearest.", "targets")
    for layer in layers:
        plan = steps[layer]
        assert plan.quantization
        scheme = _with_observers(plan.quantization.scheme, solver)
        signed = plan.quantization.signed and _may_be_signed(scheme, solver)
        steps.update(layer, quantization=replace(plan.quantization, scheme=scheme, signed=signed))
    _use(selection, steps, step, GPTQ(solver), layers)


def quantize_cache(model: Any, args: QuantizationArgs, kept: bool = False) -> CacheQuantization:
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module

    schemes.check_activations(args.stored(), "kv_cache_scheme")
    modules = tuple(name for name, module in model.named_modules() if is_cached_attention_module(module))
    if not modules:
        raise schemes.Misfit(
            f"{type(model).__name__} has no attention whose cache can be quantized. Remove the scheme."
        )
    config = model.config.get_text_config()
    return CacheQuantization(
        args, modules, getattr(config, "num_key_value_heads", 0) or config.num_attention_heads, kept
    )


def for_layer(quantization: Quantization, plan: LayerPlan) -> Quantization:
    if isinstance(quantization.stored, BlockType):
        return quantization
    if plan.layer.reshaped:
        scheme = quantization.scheme.model_copy(update={"input_activations": None, "output_activations": None})
        return replace(quantization, scheme=scheme, stored=schemes.stored_scheme(scheme), label=schemes.label(scheme))
    if plan.layer.role != "embedding" or plan.tied_to:
        return quantization
    return replace(quantization, stored=schemes.stored_scheme(quantization.scheme, embedding=True))


def _groups(modifier: QuantizingModifier) -> list[_Group]:
    if isinstance(modifier.scheme, str):
        return [_Group(named_scheme(modifier.scheme), modifier.targets, modifier.scheme)]
    if modifier.scheme:
        return [_Group(named_scheme(name), targets, name) for name, targets in modifier.scheme.items()]
    return [
        _Group(
            Scheme(**{kind: getattr(group, kind) for kind in schemes.KINDS}),
            group.targets if "targets" in group.model_fields_set else modifier.targets,
            format=group.format,
        )
        for group in (modifier.config_groups or {}).values()
    ]


def _parted(selection: Selection, step: int, group: _Group, layers: list[Layer]) -> list[tuple[_Group, list[Layer]]]:
    """A preset that transformers cannot read in experts gives them the nearest scheme that it can."""
    experts = [layer for layer in layers if layer.role == "expert" and not layer.stacked]
    if not (experts and group.preset and selection.runtime == "transformers"):
        return [(group, layers)]
    if (nearest := for_experts(group.scheme, schemes.stored_scheme(group.scheme))) is None:
        return [(group, layers)]
    nearest, _ = schemes.adapt(nearest, experts, selection.tensor_parallel_size)
    cost = ", and a server then runs them on 16-bit activations" * bool(group.scheme.input_activations)
    message = (
        f"transformers cannot load experts as {group.preset}, so they are {schemes.label(nearest)}. That takes about "
        f"as many bytes{cost * (not nearest.input_activations)}. "
        f"To keep {group.preset}, set runtime='vllm' or 'workbench'."
    )
    selection.warn(step, message, "runtime")
    others = [layer for layer in layers if layer.role != "expert" or layer.stacked]
    return [(group, others), (replace(group, scheme=nearest), experts)]


def _wide_enough(selection: Selection, step: int, group: _Group, layers: list[Layer]) -> list[Layer]:
    """A preset passes over layers with fewer inputs than any group. They hold next to no bytes."""
    narrow = [layer for layer in layers if layer.columns < min(schemes.USUAL_GROUPS)]
    if not (
        group.preset and group.scheme.weights and group.scheme.weights.group_size and 0 < len(narrow) < len(layers)
    ):
        return layers
    names = some(layer.name for layer in narrow)
    selection.warn(step, f"{group.preset} leaves {names} alone: they have fewer inputs than any group.", "scheme")
    return [layer for layer in layers if layer not in narrow]


def _fitted(
    selection: Selection, step: int, modifier: QuantizingModifier, group: _Group, layers: list[Layer]
) -> Quantization:
    scheme = _with_observers(group.scheme, modifier)
    if group.preset:
        scheme, size = schemes.adapt(scheme, layers, ranks := selection.tensor_parallel_size)
        if size:
            width = next(share for layer in layers if (share := share_of_inputs(layer, ranks)) % (2 * size))
            whose = f", a share for each of {ranks} ranks" * all(layer.columns != width for layer in layers)
            message = (
                f"{group.preset} uses groups of {size} here, because its usual 128 does not divide {width}{whose}."
            )
            selection.note(step, message, "scheme")
    schemes.check(scheme, layers)
    stored = schemes.stored_scheme(scheme)
    if group.format not in (None, stored.format):
        raise schemes.Misfit(f"this scheme is stored as {stored.format}, not {group.format}. Leave 'format' out.")
    if (scheme.input_activations or scheme.output_activations) and (odd := [x.name for x in layers if x.reshaped]):
        message = f"No reader quantizes the activations of {some(odd)}, which are no Linear. Only their weights are."
        selection.warn(step, message, "scheme")
    if scheme.weights and scheme.weights.actorder in ("group", "dynamic"):
        selection.warn(step, REORDERED_GROUPS, "actorder")
    return Quantization(step, NEAREST, scheme, stored, schemes.label(scheme), _may_be_signed(scheme, modifier))


def _with_observers(scheme: Scheme, modifier: QuantizingModifier) -> Scheme:
    names = zip(
        schemes.KINDS, (modifier.weight_observer, modifier.input_observer, modifier.output_observer), strict=True
    )
    named = {kind: name for kind, name in names if name and getattr(scheme, kind)}
    return scheme.model_copy(
        update={kind: getattr(scheme, kind).model_copy(update={"observer": name}) for kind, name in named.items()}
    )


def _may_be_signed(scheme: Scheme, modifier: QuantizingModifier) -> bool:
    """Kernels with quantized activations mishandle negative scales, and a named observer gets its usual scales."""
    weights = scheme.weights
    if not weights or scheme.input_activations or scheme.output_activations or not modifier.signed_scales:
        return False
    return weights.type == "int" and weights.symmetric and weights.num_bits < 8 and weights.observer is None


def _use(selection: Selection, steps: StepsBuilder, step: int, quantizer: Quantizer, layers: list[Layer]) -> None:
    """Have `quantizer` round those of the layers that it can. The others are still rounded to nearest."""
    if isinstance(quantizer, BlockTuner):
        unreached = [layer.name for layer in layers if layer.block is None]
        message = f"{type(quantizer).__name__} tunes blocks, so {some(unreached)} outside them are rounded to nearest."
    else:
        unreached = [
            x.name for x in layers if quantizer.needs.inputs and not (selection.is_reached(x) and steps[x].reader)
        ]
        message = f"Calibration text gives {some(unreached)} no inputs, so they are rounded to nearest."
    if unreached and not selection.target:  # Every GGUF or MLX model has an embedding among them.
        selection.warn(step, message)
    for plan in (steps[layer] for layer in layers if layer.name not in unreached):
        if plan.quantization and plan.quantizer:
            tell(selection, step, quantizer.notices(plan.quantization.scheme))
            steps.update(plan.layer, quantization=replace(plan.quantization, quantizer=quantizer))


def tell(selection: Selection, step: int, notices: Iterable[Notice]) -> None:
    for notice in notices:
        (selection.warn if notice.level == "warning" else selection.note)(step, notice.message, notice.field)


def _refuse_attention(selection: Selection, step: int, group: _Group) -> None:
    """To compressed-tensors, such a group quantizes queries, keys and values, not the inputs of the layers inside."""
    if group.scheme.weights is None and any(
        target.endswith(("Attention", "attn", "attn$")) for target in group.targets or ()
    ):
        raise selection.error(step, "quantizing attention itself is not available. Use kv_cache_scheme for its cache.")
