"""Whether a quantization scheme fits its layers, also under tensor parallelism, and what it is called."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from workbench.formats.interface import Misfit
from workbench.formats.reading import WORKING_FORMAT
from workbench.models.layers import Layer
from workbench.planning.layer_plan import Steps
from workbench.planning.model_info import ModelInfo
from workbench.recipe.schemes import QuantizationArgs, Scheme

KINDS = ("weights", "input_activations", "output_activations")
USUAL_GROUPS = (128, 64, 32, 16, 8)
_LEAST_SERVED_GROUP = 32
_USUAL_RANKS = (1, 2, 4, 8, 16)
_ROW_PARALLEL = ("o_proj", "out_proj", "dense", "wo", "down_proj", "w2", "fc2", "fc_out", "dense_4h_to_h", "c_proj")
"""The layers that end an attention or an MLP, which tensor parallelism splits by their inputs."""
_COLUMN_PARALLEL = ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "fc_in", "dense_h_to_4h", "q_proj")
"""Those that it splits by their outputs."""


@cache
def stored_scheme(scheme: Scheme, embedding: bool = False) -> Any:
    """Return the scheme as the output's config will state it. The object is shared, so do not change it."""
    return WORKING_FORMAT.stored_scheme(scheme, embedding)


def label(scheme: Scheme) -> str:
    """Return a short name, such as "int4 g64" or "fp8 channel, inputs fp8 token"."""
    words = {"weights": "", "input_activations": "inputs ", "output_activations": "outputs "}
    return ", ".join(word + _label(args) for kind, word in words.items() if (args := getattr(scheme, kind)))


def _label(args: QuantizationArgs) -> str:
    stored = args.stored()
    number = f"{'fp' if args.type == 'float' else 'int'}{args.num_bits}"
    if family := {"torch.uint8": "mx", "torch.float8_e4m3fn": "nv"}.get(str(stored.scale_dtype)):
        return family + number
    strategy = getattr(stored.strategy, "value", stored.strategy)  # One that the library has inferred is an enum.
    if strategy == "block":
        shared = "x".join(map(str, stored.block_structure))
    else:
        shared = f"g{stored.group_size}" if strategy.endswith("group") else strategy
    return f"{number} {shared}{'' if args.symmetric else ' asym'}"


def adapt(scheme: Scheme, layers: Sequence[Layer], ranks: int = 1) -> tuple[Scheme, int | None]:
    """Return a preset with groups that divide each rank's share of every layer, and their size if it had to change."""
    common = math.gcd(*(share_of_inputs(layer, ranks) for layer in layers))
    allowed = (size for size in USUAL_GROUPS if ranks == 1 or size >= _LEAST_SERVED_GROUP)
    size = next((size for size in allowed if common % size == 0), None)
    changes = {}
    for kind in KINDS:
        args = getattr(scheme, kind)
        if args is None or size is None or args.scale_dtype:  # The FP4 and MX formats define their group size.
            continue
        if args.group_size and common % args.group_size:
            changes[kind] = args.model_copy(update={"group_size": size})
        elif args.block_structure and common % args.block_structure[1]:
            changes[kind] = args.model_copy(update={"block_structure": (size, size)})
    return scheme.model_copy(update=changes), size if changes else None


def check(scheme: Scheme, layers: Sequence[Layer]) -> None:
    """Raise Misfit unless the layers can be quantized with the scheme, and stored."""
    stored = stored_scheme(scheme)
    if weights := stored.weights:
        if weights.dynamic or weights.strategy in ("token", "attn_head"):
            raise Misfit(
                "weights have fixed scales. Give them dynamic: false and a tensor, channel, group or block strategy."
            )
        WORKING_FORMAT.check_grid(stored)
        _check_group_size(weights, {layer.name: layer.columns for layer in layers})
    if inputs := stored.input_activations:
        check_activations(inputs, "input_activations")
        _check_group_size(inputs, {layer.name: layer.columns for layer in layers})
    if outputs := stored.output_activations:
        check_activations(outputs, "output_activations")
        _check_group_size(outputs, {layer.name: layer.rows for layer in layers})
    for layer in layers:
        if layer.reshaped and not scheme.weights:
            raise Misfit(
                f"no reader quantizes the activations of {layer.name}, which is no Linear. "
                "Ignore it, or give the scheme weights."
            )
        if layer.role == "embedding" and scheme.input_activations:
            raise Misfit(
                f"the inputs of {layer.name} are token ids, which cannot be quantized. "
                "Give embeddings a config group with weights only."
            )


def _check_group_size(args: Any, widths: dict[str, int]) -> None:
    size = args.group_size if args.strategy.endswith("group") else 1
    name = next((name for name, width in widths.items() if width % size), None)
    if name is None:
        return
    common = math.gcd(*widths.values())
    fitting = [str(other) for other in range(min(common, 256), 3, -1) if common % other == 0]
    if args.scale_dtype:
        remedy = "This format has no other group size, so ignore such layers or pick another scheme."
    else:
        remedy = f"These sizes fit every layer: {', '.join(fitting)}." if fitting else "Use strategy: channel."
    raise Misfit(f"group_size {size} does not divide the width {widths[name]} of {name}. {remedy}")


def check_activations(args: Any, kind: str) -> None:
    """Raise Misfit unless the strategy suits the way in which the scales are found."""
    allowed: tuple[str, ...]
    if args.dynamic is True:
        allowed = ("token", "tensor", "group")
    elif args.dynamic == "local":
        allowed = ("tensor_group",)
    else:
        allowed = ("tensor", "attn_head") if kind == "kv_cache_scheme" else ("tensor",)
    if args.strategy not in allowed:
        raise Misfit(
            f"{kind} with dynamic: {str(args.dynamic).lower()} cannot have strategy {args.strategy}. "
            f"Use {' or '.join(allowed)}."
        )


def share_of_inputs(layer: Layer, ranks: int) -> int:
    """Return the number of the layer's inputs that each rank has under tensor parallelism."""
    is_split = _is_among(layer, _ROW_PARALLEL) and layer.columns % ranks == 0
    return layer.columns // ranks if is_split else layer.columns


def sizes_that_work(steps: Steps, info: ModelInfo, is_packed: bool) -> list[int]:
    """Return the tensor-parallel sizes that the output allows, among the usual ones and the one in the recipe."""
    config = info.skeleton.model.config.get_text_config()
    sizes = sorted({*_USUAL_RANKS, steps.tensor_parallel_size})
    return [size for size in sizes if size == 1 or not any(misfits(steps, config, size, is_packed))]


def misfits(steps: Steps, config: Any, size: int, is_packed: bool = True) -> Iterator[str]:
    """Yield the reasons why a server cannot split the output among `size` ranks."""
    if size == 1:
        return
    heads = getattr(config, "num_attention_heads", None)
    if type(heads) is int and heads % size:
        yield f"{size} ranks cannot share the model's {heads} attention heads evenly"
    for plan in steps.layers.values():
        layer = plan.layer
        weights = plan.quantization.scheme.weights if plan.quantization and is_packed else None
        height, width = (weights.block_structure or (1, max(weights.group_size or 1, 1))) if weights else (1, 1)
        if _is_among(layer, _ROW_PARALLEL):
            side, count, group = "inputs", layer.columns, width
        elif _is_among(layer, _COLUMN_PARALLEL):
            side, count, group = "outputs", layer.rows, height
        else:
            continue
        if count % size:
            yield f"{size} ranks cannot share the {count:,} {side} of {layer.name} evenly"
        elif count // size % group:
            yield f"each of {size} ranks gets {count // size:,} {side} of {layer.name}, which {group} does not divide"


def _is_among(layer: Layer, names: tuple[str, ...]) -> bool:
    return layer.block is not None and layer.kind.rpartition(".")[2] in names
