"""Warnings about what a plan allows but what will hurt later."""

from collections.abc import Iterator

from workbench.engine.options import Options
from workbench.engine.planning.steps import LayerPlan, Steps, names_of
from workbench.errors import Notice, some
from workbench.models.layers import loose_matrices
from workbench.models.skeleton import Skeleton


def advise(steps: Steps, skeleton: Skeleton, options: Options) -> list[Notice]:
    return [*_delicate_layers(steps), *_out_of_reach(skeleton), *_zeros(steps, options)]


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
