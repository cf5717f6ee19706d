"""Whether a quantization scheme fits the widths of its layers, also under tensor parallelism, and what it is called."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from workbench.formats.compressed_tensors.encoding import format_of
from workbench.models.layers import Layer
from workbench.planning.layer_plan import Steps
from workbench.planning.model_info import ModelInfo
from workbench.recipe.schemes import QuantizationArgs, Scheme

_USUAL_SIZES = (1, 2, 4, 8, 16)
_SPLIT_BY_INPUTS = ("o_proj", "out_proj", "dense", "wo", "down_proj", "w2", "fc2", "fc_out", "dense_4h_to_h", "c_proj")
_SPLIT_BY_OUTPUTS = ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "fc_in", "dense_h_to_4h", "q_proj")


def share_of_inputs(layer: Layer, size: int) -> int:
    """The layers that end an attention or an MLP are split by their inputs."""
    return layer.columns // size if _is_split(layer, _SPLIT_BY_INPUTS) and not layer.columns % size else layer.columns


def misfit(layer: Layer, weights: QuantizationArgs | None, size: int) -> str | None:
    """Why so many ranks cannot share the layer."""
    height, width = (weights.block_structure or (1, max(weights.group_size or 1, 1))) if weights else (1, 1)
    for names, count, step, side in (
        (_SPLIT_BY_INPUTS, layer.columns, width, "inputs"),
        (_SPLIT_BY_OUTPUTS, layer.rows, height, "outputs"),
    ):
        if size > 1 and _is_split(layer, names) and count % (size * step):
            if count % size:
                return f"{size} ranks cannot share the {count:,} {side} of {layer.name} evenly"
            return f"each of {size} ranks gets {count // size:,} {side} of {layer.name}, which {step} does not divide"
    return None


def misfits(steps: Steps, config: Any, size: int, is_packed: bool = True) -> Iterator[str]:
    heads = getattr(config, "num_attention_heads", None)
    if type(heads) is int and heads % size:
        yield f"{size} ranks cannot share the model's {heads} attention heads evenly"
    for plan in steps.layers.values():
        weights = plan.quantization.scheme.weights if plan.quantization and is_packed else None
        if reason := misfit(plan.layer, weights, size):
            yield reason


def sizes_that_work(steps: Steps, info: ModelInfo, is_packed: bool) -> list[int]:
    """Among the usual ones, and the one that the recipe names."""
    config = info.skeleton.model.config.get_text_config()
    sizes = sorted({*_USUAL_SIZES, steps.tensor_parallel_size})
    return [size for size in sizes if size == 1 or not any(misfits(steps, config, size, is_packed))]


def _is_split(layer: Layer, names: tuple[str, ...]) -> bool:
    return layer.block is not None and layer.kind.rpartition(".")[2] in names


KINDS = ("weights", "input_activations", "output_activations")
USUAL_GROUPS = (128, 64, 32, 16, 8)
_LEAST_SERVED = 32


class Misfit(Exception):
    """Says what is wrong with a scheme; the caller knows which step it belongs to."""


def adapt(scheme: Scheme, layers: Sequence[Layer], ranks: int = 1) -> tuple[Scheme, int | None]:
    """A preset with groups that divide each rank's share of every layer, and their new size if it had to change."""
    common = math.gcd(*(share_of_inputs(layer, ranks) for layer in layers))
    size = next((size for size in USUAL_GROUPS if common % size == 0 and (ranks == 1 or size >= _LEAST_SERVED)), None)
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
    stored = stored_scheme(scheme)
    if stored.weights:
        _check_weights(stored.weights)
    for kind in KINDS:
        args = getattr(stored, kind)
        if args is None:
            continue
        if kind != "weights":
            check_activations(args, kind)
        widths = {layer.name: layer.rows if kind == "output_activations" else layer.columns for layer in layers}
        size = args.group_size if args.strategy.endswith("group") else 1
        for name, width in widths.items():
            if width % size:
                common = math.gcd(*widths.values())
                fitting = [str(other) for other in range(min(common, 256), 3, -1) if common % other == 0]
                remedy = f"These sizes fit every layer: {', '.join(fitting)}." if fitting else "Use strategy: channel."
                if args.scale_dtype:
                    remedy = "This format has no other group size, so ignore such layers or pick another scheme."
                raise Misfit(f"group_size {size} does not divide the width {width} of {name}. {remedy}")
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


def check_activations(args: Any, kind: str) -> None:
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


def _check_weights(args: Any) -> None:
    if args.dynamic or args.strategy in ("token", "attn_head"):
        raise Misfit(
            "weights have fixed scales. Give them dynamic: false and a tensor, channel, group or block strategy."
        )
    scale_dtype = str(args.scale_dtype).removeprefix("torch.")
    form = (args.type, args.num_bits, args.strategy, args.group_size, scale_dtype)
    is_nvfp4 = form == ("float", 4, "tensor_group", 16, "float8_e4m3fn")
    is_mx = form == ("float", args.num_bits, "group", 32, "uint8")
    special = args.scale_dtype or args.strategy == "tensor_group" or (args.type == "float" and args.num_bits < 8)
    if special and not is_nvfp4 and not is_mx:
        raise Misfit(
            "these weights have no storage format. Floats under 8 bits, tensor_group and scale_dtype go together only "
            "as NVFP4 (tensor_group, group_size 16, scale_dtype float8_e4m3fn) or MX (group, group_size 32, "
            "scale_dtype uint8). The schemes NVFP4A16 and MXFP4A16 spell those out."
        )


@cache
def stored_scheme(scheme: Scheme, embedding: bool = False) -> Any:
    """The compressed-tensors `QuantizationScheme`, with its format and without targets. Do not change it."""
    from compressed_tensors.quantization import QuantizationScheme

    kinds = {kind: args.stored() for kind in KINDS if (args := getattr(scheme, kind))}
    try:
        layout = format_of(QuantizationScheme(targets=[], **kinds))
    except NotImplementedError as error:
        raise Misfit(f"{error}. Use strategy tensor or token.") from None
    if embedding and layout == "pack-quantized" and kinds["weights"].num_bits == 8:
        layout = "int-quantized"  # The same size, and transformers loads a table in this form as it is.
    return QuantizationScheme(targets=[], format=layout, **kinds)


def label(scheme: Scheme) -> str:
    """A short name, such as "int4 g64" or "fp8 channel, inputs fp8 token"."""
    words = {"weights": "", "input_activations": "inputs ", "output_activations": "outputs "}
    return ", ".join(word + _label(args) for kind, word in words.items() if (args := getattr(scheme, kind)))


def _label(args: QuantizationArgs) -> str:
    stored = args.stored()
    family = {"torch.uint8": "mx", "torch.float8_e4m3fn": "nv"}.get(str(stored.scale_dtype), "")
    number = f"{family}{'fp' if args.type == 'float' else 'int'}{args.num_bits}"
    if family:
        return number
    shared = f"g{stored.group_size}" if stored.strategy.endswith("group") else stored.strategy
    shared = "x".join(map(str, stored.block_structure)) if stored.strategy == "block" else shared
    return f"{number} {shared}{'' if args.symmetric else ' asym'}"
