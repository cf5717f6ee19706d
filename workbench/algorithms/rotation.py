"""SpinQuant's rotations R1 and R2, which spread a few large channels over all of them, folded into the weights.

Liu et al., "SpinQuant" (2024), arXiv:2405.16406. The matrices are Hadamard matrices, and are not learned.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from torch import nn

from workbench.algorithms.base import Needs, Transform
from workbench.errors import ModelError, Notice, some
from workbench.models.layers import Layer, find_blocks, is_transposed, tower_modules
from workbench.models.reshaped import fresh
from workbench.models.runner import SequentialRunner
from workbench.models.skeleton import Skeleton
from workbench.models.wiring import SmoothingMapping, mappings_by_block
from workbench.recipe.modifiers import ConstantPruningModifier, Modifier, SpinQuantModifier
from workbench.storage.lazy import LazyTensor
from workbench.units import format_size

_TOLERANCE = 1e-3
_SPARSE = 0.4
_INNER = 64
"""A large matrix is the Kronecker product of two small ones, of which the inner has at most this size."""


class SpinQuant(Transform[SpinQuantModifier]):
    @property
    def needs(self) -> Needs:
        return Needs(inputs=False, whole_layer=False)

    def may_change(self, layer: Layer) -> bool:
        return "R1" in self.modifier.rotations or layer.block is not None

    def check(self, recipe: Sequence[Modifier], skeleton: Skeleton, layers: Sequence[Layer]) -> list[Notice]:
        if earlier := [other for other in recipe[: self.step] if other.family != "cutting"]:
            first = type(earlier[0]).__name__
            raise ModelError(f"rotating would undo the work of {first}. Make it the first step, and have only one.")
        if any(isinstance(other, ConstantPruningModifier) for other in recipe):
            raise ModelError("rotating fills in the zeros that ConstantPruningModifier keeps. Remove one.")
        if "R1" not in self._sizes(skeleton):
            return []
        if towers := [layer.name for layer in layers if layer.role == "tower"]:
            raise ModelError(
                f"text does not reach {some(towers)}, so R1 cannot be checked on them. Use rotations: [R2]."
            )
        warnings = []
        if skeleton.extra_keys:
            warnings.append(
                f"{some(skeleton.extra_keys)} are no part of the model's class, and R1 leaves them unrotated. "
                "A reader that uses them will go wrong."
            )
        if skeleton.ties:
            extra = format_size(sum(skeleton.weights[shared].nbytes for shared in skeleton.ties.values()))
            warnings.append(f"R1 gives the head a table of its own, which adds {extra}. rotations: [R2] keeps the tie.")
        return [Notice("warning", message, field="rotations") for message in warnings]

    def apply(
        self, skeleton: Skeleton, layers: Sequence[Layer], device: torch.device, tell: Callable[[Notice], None]
    ) -> Skeleton:
        """The rotated model must first give the original's logits."""
        original = SequentialRunner(fresh(skeleton), device, torch.float32)
        folds = self._folds(skeleton, layers, [x for block in mappings_by_block(original) for x in block])

        wanted = original.probe_logits()
        logits = SequentialRunner(_view(skeleton, folds, torch.float32), device, torch.float32).probe_logits()
        if not (logits - wanted).norm() <= _TOLERANCE * (wanted - wanted.mean()).norm():
            names = " and ".join(self.modifier.rotations)
            raise self._refusal(skeleton, f"folding {names} into its weights would change its output")

        weights = (f"{layer.name}.weight" for layer in layers if layer.block is not None)
        first = skeleton.tensor(next(name for name in weights if name in folds))
        if (next(first.slices()) == 0).float().mean() >= _SPARSE:
            tell(Notice("warning", "The source has many zeros, and rotating fills them in.", self.step))
        return _view(skeleton, folds)

    def _folds(self, skeleton: Skeleton, layers: Sequence[Layer], mappings: list[SmoothingMapping]) -> "Folds":
        folds, sizes = Folds(_Fold), self._sizes(skeleton)
        seed = 0 if self.modifier.transform_type == "random-hadamard" else None
        if "R1" in sizes:
            width = skeleton.model.config.get_text_config().hidden_size
            norms = [x for x in mappings if skeleton.tensor(f"{x.producer}.weight").shape == (width,)]
            if not norms:
                raise self._refusal(skeleton, "R1 finds no norm whose gains can move into the layers after it")
            _rotate_hidden_states(folds, skeleton, layers, norms, partial(Rotation, sizes["R1"], seed))
        if "R2" in sizes and not _rotate_values(folds, skeleton, mappings, Rotation(sizes["R2"], seed)):
            raise self._refusal(skeleton, "R2 finds no layer of values that feeds an attention's output layer")
        return folds

    def _sizes(self, skeleton: Skeleton) -> dict[str, int]:
        """The size of the matrix of R1, of R2, or of both."""
        config = skeleton.model.config.get_text_config()
        head_width = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None)
        head_width = head_width or config.hidden_size // (getattr(config, "num_attention_heads", None) or 1)
        widths = {"R1": config.hidden_size, "R2": int(head_width)}
        return {name: self._size(name, widths[name]) for name in self.modifier.rotations}

    def _size(self, name: str, width: int) -> int:
        size = self.modifier.transform_block_size or width
        remedy = f"Set transform_block_size to a power of two that divides {width}."
        if width % size:
            raise ModelError(f"{name} turns {width} channels, which {size} does not divide. {remedy}")
        try:
            Rotation(size)
        except ValueError:
            raise ModelError(f"{name} needs a Hadamard matrix of {size}, and none is known. {remedy}") from None
        return size

    def _refusal(self, skeleton: Skeleton, reason: str) -> ModelError:
        remedy = "Try rotations: [R1] or [R2] alone." if len(self.modifier.rotations) > 1 else "Remove that step."
        return ModelError(f"SpinQuantModifier cannot rotate {type(skeleton.model).__name__}: {reason}. {remedy}")


class Rotation:
    """An orthogonal matrix R of `size`. Raises ValueError if no Hadamard matrix of that size is known.

    With a `seed`, channels first get random signs. With `keeps_mean`, a reflection follows that takes a row of ones
    back to itself: only then does the rotation pass through a norm that subtracts the mean.
    """

    def __init__(self, size: int, seed: int | None = None, keeps_mean: bool = False) -> None:
        from compressed_tensors.transform.utils import hadamard

        twos = size & -size
        inner = min(twos if twos == size else max(twos // 4, 1), _INNER)
        outer, generator = size // inner, torch.Generator().manual_seed(seed or 0)
        self.size = size
        self._inner = hadamard.deterministic_hadamard_matrix(inner, torch.float32) / size**0.5
        if twos == size:
            self._outer = hadamard.deterministic_hadamard_matrix(outer, torch.float32)
        else:
            self._outer = hadamard.random_hadamard_matrix(outer, torch.float32, gen=generator)
        self._signs = None if seed is None else torch.randint(2, (size,), generator=generator, device="cpu") * 2.0 - 1
        self._mirror: torch.Tensor | None = None
        if keeps_mean:
            ones = torch.ones(1, size, device="cpu")
            self._mirror = torch.nn.functional.normalize(self(ones) - ones)[0]

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Each run of `size` along the last axis of fp32 values on the CPU, times R."""
        runs = values.reshape(-1, self.size)
        runs = runs if self._signs is None else runs * self._signs
        runs = (self._outer.T @ (runs.reshape(len(runs), len(self._outer), -1) @ self._inner)).flatten(1)
        if self._mirror is not None:
            runs.addr_(runs @ self._mirror, self._mirror, alpha=-2)
        return runs.reshape(values.shape)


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


def _rotate_hidden_states(
    folds: Folds,
    skeleton: Skeleton,
    layers: Sequence[Layer],
    norms: list[SmoothingMapping],
    new_rotation: Callable[[bool], Rotation],
) -> None:
    """R1. A norm's gains move into the layers that read it, since only a norm without gains commutes with R."""
    model = skeleton.model
    width = model.config.get_text_config().hidden_size
    heads = tuple(layer.name for layer in layers if layer.role == "head")
    norms = norms + [replace(norms[0], producer=name, consumers=heads) for name in _outer_norms(model, width)[-1:]]
    rotation = new_rotation(
        any("LayerNorm" in type(model.get_submodule(mapping.producer)).__name__ for mapping in norms)
    )
    for mapping in norms:
        gains = skeleton.tensor(f"{mapping.producer}.weight").read().float() + mapping.offset
        folds[f"{mapping.producer}.weight"].values = torch.full_like(gains, 1 - mapping.offset)
        if (bias := f"{mapping.producer}.bias") in skeleton.keys:
            folds[bias].values = rotation(skeleton.tensor(bias).read().float() / gains)
        for reader in mapping.consumers:
            folds[f"{reader}.weight"].gains, folds[f"{reader}.weight"].inputs = gains, rotation

    writers: dict[str, Layer] = {}
    for layer in layers:
        if layer.role == "embedding" and layer.columns == width:
            folds[f"{layer.name}.weight"].inputs = rotation
        elif layer.block is not None and layer.rows == width and f"{layer.name}.weight" not in folds:
            writers[layer.name.rpartition(".")[0]] = layer
    for parent, layer in writers.items():
        _rotate_outputs(folds, skeleton, layer.name, rotation)
        if layer.role == "expert" and (biases := f"{parent.rpartition('.')[0]}.down_proj_bias") in skeleton.keys:
            folds[biases].inputs = rotation


def _outer_norms(model: nn.Module, width: int) -> list[str]:
    blocks = tuple(f"{name}." for name in find_blocks(model))
    towers = tower_modules(model)
    return [
        name
        for name, module in model.named_modules()
        if not name.startswith(blocks) and module not in towers
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.shape == (width,)
    ]


def _rotate_values(folds: Folds, skeleton: Skeleton, mappings: list[SmoothingMapping], rotation: Rotation) -> bool:
    """R2. Attention mixes tokens and never channels, so each head's values may be rotated. Says whether any were."""
    rotated = False
    for mapping in mappings:
        parent = type(skeleton.model.get_submodule(mapping.producer.rpartition(".")[0])).__name__
        rows = slice(int(mapping.channels.min()), int(mapping.channels.max()) + 1)
        is_matrix = len(skeleton.tensor(f"{mapping.producer}.weight").shape) == 2
        if "Attention" in parent and is_matrix and (rows.stop - rows.start) % rotation.size == 0:
            _rotate_outputs(folds, skeleton, mapping.producer, rotation, rows)
            for consumer in mapping.consumers:
                folds[f"{consumer}.weight"].inputs, rotated = rotation, True
    return rotated


def _rotate_outputs(
    folds: Folds, skeleton: Skeleton, layer: str, rotation: Rotation, rows: slice | None = None
) -> None:
    for parameter in (f"{layer}.weight", f"{layer}.bias"):
        if parameter in skeleton.keys:
            folds[parameter].outputs, folds[parameter].rows = rotation, rows


def _view(skeleton: Skeleton, folds: Folds, dtype: torch.dtype | None = None) -> Skeleton:
    """`dtype` is that of the tensors that change, if it is not their stored one."""

    def is_stored_transposed(parameter: str) -> bool:
        module = skeleton.model.get_submodule(parameter.rpartition(".")[0])
        return is_transposed(module) and parameter.endswith("weight")

    @lru_cache(2)
    def whole(parameter: str) -> torch.Tensor:
        stored, fold = skeleton.tensor(parameter), folds[parameter]
        values = stored.rows(0, stored.height) if fold.values is None else fold.values[:, None]
        folded = _folded(values.T, fold).T if is_stored_transposed(parameter) else _folded(values, fold)
        return folded.to(dtype or stored.dtype).contiguous()

    def rows(parameter: str, start: int, stop: int) -> torch.Tensor:
        stored, fold = skeleton.tensor(parameter), folds[parameter]
        if (
            fold.inputs and not fold.outputs and not is_stored_transposed(parameter)
        ):  # An embedding is never held whole.
            return _folded(stored.rows(start, stop), fold).to(dtype or stored.dtype)
        return whole(parameter)[start:stop]

    changed = {}
    for parameter in folds:
        stored = skeleton.tensor(parameter)
        changed[skeleton.keys[parameter]] = LazyTensor(stored.shape, dtype or stored.dtype, partial(rows, parameter))
    ties = {key: shared for key, shared in skeleton.ties.items() if key not in changed}
    return replace(fresh(skeleton), weights=skeleton.weights | changed, ties=ties)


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
