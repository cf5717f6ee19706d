"""A server with several ranks gives each a share of every layer, and no scale may span two shares."""

from collections.abc import Iterator
from typing import Any

from workbench.engine.planning.steps import Steps
from workbench.engine.planning.survey import Survey
from workbench.models.layers import Layer
from workbench.recipe.schemes import QuantizationArgs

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


def sizes_that_work(steps: Steps, survey: Survey, is_packed: bool) -> list[int]:
    """Among the usual ones, and the one that the recipe names."""
    config = survey.skeleton.model.config.get_text_config()
    sizes = sorted({*_USUAL_SIZES, steps.tensor_parallel_size})
    return [size for size in sizes if size == 1 or not any(misfits(steps, config, size, is_packed))]


def _is_split(layer: Layer, names: tuple[str, ...]) -> bool:
    return layer.block is not None and layer.kind.rpartition(".")[2] in names
