"""A model with rotations folded into its weights, as a view of its tensors. The rest of a run starts from that."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import nn

from workbench.errors import ModelError, Notice
from workbench.methods.rotation import Rotation
from workbench.models.layers import Layer, is_transposed, tower_modules
from workbench.models.runner import SequentialRunner
from workbench.models.skeleton import Skeleton, build_skeleton
from workbench.models.wiring import SmoothingMapping, mappings_by_block
from workbench.planning.plan import Plan
from workbench.storage.lazy import LazyTensor

_TOLERANCE = 1e-3
_SPARSE = 0.4


@dataclass
class _Fold:
    """What happens to a parameter. A vector counts as a matrix with one column."""

    gains: torch.Tensor | None = None
    """Multiplies the columns first."""
    inputs: Rotation | None = None
    outputs: Rotation | None = None
    rows: slice | None = None
    """Those that `outputs` turns; None for all."""
    values: torch.Tensor | None = None
    """In place of the stored ones."""


Folds = defaultdict[str, _Fold]


def rotated(plan: Plan, tell: Callable[[Notice], None]) -> Plan:
    """The same plan for the rotated model, once that has given the original's logits."""
    if not (rotating := plan.steps.rotating):
        return plan
    skeleton, device, folds = plan.skeleton, plan.options.device, Folds(_Fold)
    original = SequentialRunner(_fresh(skeleton), device, torch.float32)
    pairs = [pair for found in mappings_by_block(original) for pair in found]
    seed = 0 if rotating.modifier.transform_type == "random-hadamard" else None
    if "R1" in rotating.sizes:
        _turn_stream(folds, plan, pairs, partial(Rotation, rotating.sizes["R1"], seed))
    if "R2" in rotating.sizes and not _turn_values(folds, skeleton, pairs, Rotation(rotating.sizes["R2"], seed)):
        raise _refusal(plan, "R2 finds no layer of values that feeds an attention's output layer")

    wanted, found = (
        original.probe_logits(),
        SequentialRunner(_view(skeleton, folds, torch.float32), device, torch.float32),
    )
    if not (found.probe_logits() - wanted).norm() <= _TOLERANCE * (wanted - wanted.mean()).norm():
        raise _refusal(plan, f"folding {' and '.join(rotating.sizes)} into its weights would change its output")
    for layer in plan.steps.layers.values():
        layer.rotated = layer.weight in folds
    first = next(skeleton.tensor(x.weight) for x in plan.steps.active if x.rotated and x.layer.block is not None)
    if (next(first.slices()) == 0).float().mean() >= _SPARSE:
        tell(Notice("warning", "The source has many zeros, and rotating fills them in.", 0))
    return replace(plan, skeleton=_view(skeleton, folds))


def _refusal(plan: Plan, reason: str) -> ModelError:
    assert plan.steps.rotating
    remedy = "Try rotations: [R1] or [R2] alone." if len(plan.steps.rotating.sizes) > 1 else "Remove that step."
    return ModelError(f"SpinQuantModifier cannot rotate {type(plan.skeleton.model).__name__}: {reason}. {remedy}")


def _turn_stream(folds: Folds, plan: Plan, pairs: list[SmoothingMapping], new: Callable[[bool], Rotation]) -> None:
    """R1. A norm's gains move into the layers that read it, since only a norm without gains commutes with R."""
    skeleton, model, layers = plan.skeleton, plan.skeleton.model, [x.layer for x in plan.steps.layers.values()]
    width = model.config.get_text_config().hidden_size
    norms = [pair for pair in pairs if skeleton.tensor(f"{pair.producer}.weight").shape == (width,)]
    if not norms:
        raise _refusal(plan, "R1 finds no norm whose gains can move into the layers after it")
    heads = tuple(layer.name for layer in layers if layer.role == "head")
    norms += [replace(norms[0], producer=name, consumers=heads) for name in _outer_norms(plan, width)[-1:]]
    rotation = new(any("LayerNorm" in type(model.get_submodule(pair.producer)).__name__ for pair in norms))
    for pair in norms:
        gains = skeleton.tensor(f"{pair.producer}.weight").read().float() + pair.offset
        folds[f"{pair.producer}.weight"].values = torch.full_like(gains, 1 - pair.offset)
        if (bias := f"{pair.producer}.bias") in skeleton.keys:
            folds[bias].values = rotation(skeleton.tensor(bias).read().float() / gains)
        for reader in pair.consumers:
            folds[f"{reader}.weight"].gains, folds[f"{reader}.weight"].inputs = gains, rotation

    writers: dict[str, Layer] = {}
    for layer in layers:
        if layer.role == "embedding" and layer.columns == width:
            folds[f"{layer.name}.weight"].inputs = rotation
        elif layer.block is not None and layer.rows == width and f"{layer.name}.weight" not in folds:
            writers[layer.name.rpartition(".")[0]] = layer
    for parent, layer in writers.items():
        _turn_outputs(folds, skeleton, layer.name, rotation)
        if layer.role == "expert" and (biases := f"{parent.rpartition('.')[0]}.down_proj_bias") in skeleton.keys:
            folds[biases].inputs = rotation


def _outer_norms(plan: Plan, width: int) -> list[str]:
    model, blocks = plan.skeleton.model, tuple(f"{name}." for name in plan.blocks)
    towers = tower_modules(model)
    return [
        name
        for name, module in model.named_modules()
        if not name.startswith(blocks) and module not in towers
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.shape == (width,)
    ]


def _turn_values(folds: Folds, skeleton: Skeleton, pairs: list[SmoothingMapping], rotation: Rotation) -> bool:
    """R2. Attention mixes tokens and never channels, so each head's values may be turned. Says whether any were."""
    turned = False
    for pair in pairs:
        parent = type(skeleton.model.get_submodule(pair.producer.rpartition(".")[0])).__name__
        rows = slice(int(pair.channels.min()), int(pair.channels.max()) + 1)
        is_matrix = len(skeleton.tensor(f"{pair.producer}.weight").shape) == 2
        if "Attention" in parent and is_matrix and (rows.stop - rows.start) % rotation.size == 0:
            _turn_outputs(folds, skeleton, pair.producer, rotation, rows)
            for consumer in pair.consumers:
                folds[f"{consumer}.weight"].inputs, turned = rotation, True
    return turned


def _turn_outputs(folds: Folds, skeleton: Skeleton, layer: str, rotation: Rotation, rows: slice | None = None) -> None:
    for parameter in (f"{layer}.weight", f"{layer}.bias"):
        if parameter in skeleton.keys:
            folds[parameter].outputs, folds[parameter].rows = rotation, rows


def _fresh(skeleton: Skeleton) -> Skeleton:
    """A walk has its skeleton's modules to itself."""
    return build_skeleton(skeleton.checkpoint, like=skeleton.model)


def _view(skeleton: Skeleton, folds: Folds, dtype: torch.dtype | None = None) -> Skeleton:
    """`dtype` is that of the tensors that change, if it is not their stored one."""

    def is_turned(parameter: str) -> bool:
        module = skeleton.model.get_submodule(parameter.rpartition(".")[0])
        return is_transposed(module) and parameter.endswith("weight")

    @lru_cache(2)
    def whole(parameter: str) -> torch.Tensor:
        stored, fold = skeleton.tensor(parameter), folds[parameter]
        values = stored.rows(0, stored.height) if fold.values is None else fold.values[:, None]
        folded = _folded(values.T, fold).T if is_turned(parameter) else _folded(values, fold)
        return folded.to(dtype or stored.dtype).contiguous()

    def rows(parameter: str, start: int, stop: int) -> torch.Tensor:
        stored, fold = skeleton.tensor(parameter), folds[parameter]
        if fold.inputs and not fold.outputs and not is_turned(parameter):  # A table is never held whole.
            return _folded(stored.rows(start, stop), fold).to(dtype or stored.dtype)
        return whole(parameter)[start:stop]

    changed = {}
    for parameter in folds:
        stored = skeleton.tensor(parameter)
        changed[skeleton.keys[parameter]] = LazyTensor(stored.shape, dtype or stored.dtype, partial(rows, parameter))
    ties = {key: shared for key, shared in skeleton.ties.items() if key not in changed}
    return replace(_fresh(skeleton), weights=skeleton.weights | changed, ties=ties)


def _folded(matrix: torch.Tensor, fold: _Fold) -> torch.Tensor:
    matrix = matrix.to(torch.float32, copy=True)
    if fold.gains is not None:
        matrix *= fold.gains
    if fold.inputs:
        matrix = fold.inputs(matrix)
    if fold.outputs:
        rows = fold.rows or slice(None)
        matrix[rows] = fold.outputs(matrix[rows].T).T
    return matrix
