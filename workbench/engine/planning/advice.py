"""Warnings about what a plan allows but what will hurt later, above all in the programs that read the result."""

from collections.abc import Iterator

from workbench.engine.budget.runtimes import RUNTIMES
from workbench.engine.options import Options
from workbench.engine.planning.loadability import transformers_notices
from workbench.engine.planning.output import by_scheme
from workbench.engine.planning.steps import LayerPlan, Steps, fused_siblings, names_of
from workbench.errors import Notice, some
from workbench.models.layers import loose_matrices
from workbench.models.skeleton import Skeleton

_VLLM_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_VLLM_FP4 = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")


def advise(steps: Steps, skeleton: Skeleton, options: Options) -> list[Notice]:
    notices = [*_delicate_layers(steps), *_out_of_reach(skeleton), *_zeros(steps, options)]
    notices += transformers_notices(steps, skeleton, options.save_compressed)
    if options.save_compressed:
        notices += vllm_notices(steps)
    return notices


def _warning(message: str, plan: LayerPlan | None = None, field: str | None = None) -> Notice:
    return Notice("warning", message, plan.quantization.step if plan and plan.quantization else None, field)


def _delicate_layers(steps: Steps) -> Iterator[Notice]:
    harms = {"head": "The head", "router": "A router"}
    for role, subject in harms.items():
        delicate = (plan for plan in steps.layers.values() if plan.layer.role == role)
        if plans := [plan for plan in delicate if plan.prunings or (plan.rounds and not plan.is_named)]:
            change = "quantized" if plans[0].rounds else "pruned"
            message = f"{subject} is {change} ({names_of(plans)}), which costs much quality. Add it to ignore."
            yield _warning(message, plans[0], "ignore")


def _out_of_reach(skeleton: Skeleton) -> Iterator[Notice]:
    if loose := loose_matrices(skeleton.model):
        yield _warning(f"{some(loose)} belong to no Linear, so no recipe reaches them. They stay as they are.")


def _zeros(steps: Steps, options: Options) -> Iterator[Notice]:
    pruned = [plan for plan in steps.layers.values() if plan.prunings]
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
            pruned[0].prunings[0].step,
            "mask_structure" if pruned[0].pattern else "sparsity",
        )


def vllm_notices(steps: Steps) -> Iterator[Notice]:
    for siblings in fused_siblings(list(steps.layers.values())):
        if len({plan.quantization and plan.quantization.label for plan in siblings}) > 1:
            message = f"vLLM fuses {names_of(siblings)}, and cannot load them under different schemes. Give them one."
            yield _warning(message, next(plan for plan in siblings if plan.quantization), "targets")
            break
    unserved: dict[str, list[LayerPlan]] = {}
    for first, *_ in by_scheme(steps):
        if reason := _unserved(first):
            unserved.setdefault(reason, []).append(first)
    for reason, plans in unserved.items():
        labels = some(plan.quantization.label for plan in plans if plan.quantization)
        yield _warning(f"vLLM may not load {labels}: {reason}.", plans[0], "scheme")
    for plan in (plan for plan in steps.active if plan.tied_to):
        yield _warning(f"vLLM cannot load {plan.layer.name} quantized while it is the head too.", plan, "keep_tied")


def _unserved(plan: LayerPlan) -> str | None:
    assert plan.quantization
    scheme = plan.quantization.stored
    weights = scheme.weights
    if weights is None or scheme.output_activations:
        return "its kernels quantize weights, or weights and inputs"
    if scheme.format not in (*_VLLM_FORMATS, *_VLLM_FP4):
        return f"it has no kernels for {scheme.format}"
    if scheme.format == "pack-quantized" and weights.num_bits not in RUNTIMES["vllm"]:
        return "its usual integer kernels are for 4 and 8 bits"
    if scheme.format == "pack-quantized" and (
        weights.strategy in ("tensor", "block") or (weights.group_size or 32) < 32
    ):
        return "its kernels for packed integers take a scale for each channel, or for groups of 32, 64 or 128"
    if scheme.input_activations and scheme.input_activations.type == "int" and scheme.input_activations.num_bits < 8:
        return "its integer kernels take activations of 8 bits"
    if weights.strategy == "block" and list(weights.block_structure) != [128, 128]:
        return "its block kernels are for 128x128"
    return None
