"""Reading a `quantization_config`, in one spelling whichever version of compressed-tensors wrote it."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch

from workbench.errors import CheckpointError, some
from workbench.storage.lazy import LazyTensor, Tensors, rows_of
from workbench.storage.source import Checkpoint

# Experts that are not quantized, in a checkpoint that has a `quantization_config`.
#
# transformers decodes experts by the first config group that has "experts" in a pattern, and fails on plain weights
# unless that group is FP8. So such a checkpoint gets an FP8 group whose pattern matches nothing, in any reader.


PLAIN_EXPERTS = "experts_are_not_quantized"
_GROUP = {
    "targets": ["re:no experts$"],
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "format": "float-quantized",
}
_OF_AN_EXPERT = re.compile(r"experts\.\d+\.[\w.]+\.(weight|weight_scale)$")


def with_plain_experts(quantization: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """`keys` are those of the checkpoint's tensors."""
    parts = {found[1] for key in keys if "experts." in key and (found := _OF_AN_EXPERT.search(key))}
    if parts != {"weight"}:
        return quantization
    return {**quantization, "config_groups": {PLAIN_EXPERTS: dict(_GROUP), **quantization["config_groups"]}}


Config = dict[str, Any]

TIES = "tied_tensors"
"""The entry of a plain module's config.json that gives, for each name that is not stored, the one that is."""

_KEYS = ("quantization_config", "compression_config")
_METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
_WIDE_FLOATS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_REMEDY = "Use the model that it was made from."


def quantization_config(config: Mapping[str, Any]) -> Config | None:
    """A copy of the compressed-tensors section, with `config_groups` always there and presets written out."""
    found = next((part[key] for part in _parts(config) for key in _KEYS if part.get(key)), None)
    if found is None:
        return None
    if not isinstance(found, dict):
        raise malformed("it is not an object")
    found = copy.deepcopy(found)
    if isinstance(found.get("quantization_config"), dict):
        found |= found.pop("quantization_config")
    is_ours = "config_groups" in found or "sparsity_config" in found
    method = found.get("quant_method", _METHODS[0] if is_ours else "an unnamed method")
    if method not in _METHODS:
        raise CheckpointError(f"This model is quantized with {method}; only compressed-tensors can be read. {_REMEDY}")
    try:
        groups = {name: _group(name, group) for name, group in (found.get("config_groups") or {}).items()}
        groups.pop(PLAIN_EXPERTS, None)
        found |= {"quant_method": _METHODS[0], "config_groups": groups}
        _refuse_unreadable(found)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise malformed(f"{type(error).__name__}: {error}") from None
    return found


def dense_config(config: Mapping[str, Any]) -> Config:
    """A copy of the config without compression."""
    plain = copy.deepcopy(dict(config))
    for part in _parts(plain):
        for key in (*_KEYS, "sparsity_config"):
            part.pop(key, None)
    return plain


def model_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The dtype that transformers would load the model in."""
    named = (str(part.get(key)) for part in _parts(checkpoint.config) for key in ("dtype", "torch_dtype"))
    declared = [_WIDE_FLOATS[name] for name in named if name in _WIDE_FLOATS]
    stored = [tensor.dtype for tensor in checkpoint.tensors.values() if is_wide_float(tensor.dtype)]
    return [*declared, *stored, torch.float32][0]


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype in _WIDE_FLOATS.values()


def is_tied(config: Mapping[str, Any]) -> bool | None:
    """Whether the head is the embedding table; None if that is left to the model class."""
    return next((bool(part["tie_word_embeddings"]) for part in _parts(config) if "tie_word_embeddings" in part), None)


def is_settled(quantization: Config) -> bool:
    """Whether readers take float weights as they are, rather than round them to their grid on every use."""
    return quantization.get("quantization_status") in ("compressed", "decompressed")


def malformed(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The quantization_config in config.json is malformed ({reason}). Restore the original file."
    )


def _parts(config: Any) -> list[Any]:
    return [config, config["text_config"]] if isinstance(config.get("text_config"), dict) else [config]


def _group(name: str, group: Any) -> Config:
    if isinstance(group, list):
        from compressed_tensors.quantization import preset_name_to_scheme

        group = preset_name_to_scheme(name, group).model_dump(mode="json")
    _require_names(group["targets"], f"the targets of {name}")
    if weights := group.get("weights"):
        size = weights.get("group_size") or 0
        weights["strategy"] = weights.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
        if isinstance(weights.get("block_structure"), str):
            weights["block_structure"] = [int(side) for side in weights["block_structure"].split("x")]
        group["weights"] = weights = {"num_bits": 8, "type": "int", "symmetric": True, **weights}
        sizes = {"group": [size], "tensor_group": [size], "block": weights.get("block_structure") or [0]}
        if not all(type(n) is int and n > 0 for n in (weights["num_bits"], *sizes.get(weights["strategy"], ()))):
            raise ValueError(f"the bits, group size or block of {name} are not positive whole numbers")
    return dict(group)


def _require_names(names: Any, what: str) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{what} are not a list of names")


def _refuse_unreadable(found: Config) -> None:
    sparsity = found.get("sparsity_config") or {}
    for names in (found.get("ignore"), sparsity.get("targets"), sparsity.get("ignore")):
        _require_names(names or [], "ignore or targets")
    if "marlin-24" in (part.get("format") for part in (found, *found["config_groups"].values())):
        raise CheckpointError(f"This model is stored as marlin-24, a kernel's layout that has no reader. {_REMEDY}")
    for name, transform in ((found.get("transform_config") or {}).get("config_groups") or {}).items():
        if any(place["location"] not in ("weight_input", "weight_output") for place in transform["apply"]):
            raise CheckpointError(
                f"This model applies the transform {name!r} to its activations as it runs (an online transform), "
                f"so its weights mean nothing alone. {_REMEDY}"
            )


_TABLE = re.compile(r"(^|\.)(\w*embed_(tokens|in|positions)\w*|\w*embeddings?|wte|wpe|shared)$")


class Distance(IntEnum):
    """compressed-tensors gives a layer to the closest target, and among equals to the first in the alphabet."""

    NAME = 0
    REGEX = 1
    CLASS = 2
    NONE = 3


def is_table(key: str) -> bool:
    """Whether a layer's name is that of an embedding table. Files do not record classes."""
    return bool(_TABLE.search(key))


def closest(key: str, targets: Iterable[str] | None, kind: str | None = None) -> tuple[Distance, str]:
    """`kind` is the layer's class, where that is known."""
    kind = kind or ("Embedding" if is_table(key) else "Linear")
    return min(((_closeness(key, kind, target), target) for target in targets or ()), default=(Distance.NONE, ""))


def is_named(key: str, targets: Iterable[str] | None) -> bool:
    return closest(key, targets)[0] < Distance.CLASS


def groups_for(key: str, quantization: Config) -> list[str]:
    """All config groups that quantize weights, the likeliest for this layer first.

    Those that do not match come last, because transformers renames some layers as it loads them.
    """
    groups = {name: group for name, group in quantization["config_groups"].items() if group.get("weights")}
    # Of two groups with the same target, the later one wins.
    latest_first = list(groups)[::-1]
    return sorted(latest_first, key=lambda name: closest(key, groups[name]["targets"]))


def _closeness(key: str, kind: str, target: str) -> Distance:
    if not target.startswith("re:"):
        return Distance.NAME if target == key else Distance.CLASS if target == kind else Distance.NONE
    import regex

    from workbench.recipe.matching import matches_regex

    try:
        return Distance.REGEX if matches_regex(target, key) else Distance.NONE
    except regex.error as error:
        raise malformed(f"{target!r} is not a regular expression: {error}") from None


# Weights that a model holds in another shape than a Linear's: transposed, or stacked for all its experts.
#
# The packed formats hold matrices of outputs by inputs. Such weights are packed as those, and the quantization_config
# lists them, so that reading puts them back into the model's shape.


RESHAPED = "reshaped_weights"


@dataclass(frozen=True)
class Reshaping:
    transposed: bool
    """The model holds each matrix as inputs by outputs."""
    experts: int = 0
    """How many matrices it stacks; 0 for a single one."""

    def matrices(self, key: str) -> list[str]:
        """The keys of the matrices that stand for the model's tensor `key`."""
        return [f"{key.removesuffix('.weight')}.{index}.weight" for index in range(self.experts)] or [key]


def reshapings(quantization: Config | None) -> dict[str, Reshaping]:
    """By the key of the model's tensor."""
    try:
        listed = (quantization or {}).get(RESHAPED) or {}
        found = {key: Reshaping(bool(entry["transposed"]), int(entry["experts"])) for key, entry in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise malformed(f"{RESHAPED} does not give 'transposed' and 'experts' for each tensor") from None
    if not all(0 <= shape.experts < 1 << 16 for shape in found.values()):
        raise malformed(f"{RESHAPED} has an impossible number of experts")
    return found


def as_matrices(tensors: Tensors, shapes: Mapping[str, Reshaping]) -> Tensors:
    """The same tensors in the same order, with those in `shapes` as matrices of outputs by inputs."""
    found = {}
    for key, tensor in tensors.items():
        if shape := shapes.get(key):
            keys = shape.matrices(key)
            for name, part in zip(keys, split_rows(tensor, len(keys)), strict=True):
                found[name] = transposed(part) if shape.transposed else part
        else:
            found[key] = tensor
    return found


def as_held(tensors: Tensors, shapes: Mapping[str, Reshaping]) -> Tensors:
    """The reverse of `as_matrices`."""
    owners = {name: key for key, shape in shapes.items() for name in shape.matrices(key)}
    if lost := [name for name in owners if name not in tensors or len(tensors[name].shape) != 2]:
        raise CheckpointError(f"config.json lists {some(lost)} under {RESHAPED}, but the files have no such matrix.")
    found = {}
    for name, tensor in tensors.items():
        if (key := owners.get(name)) is None:
            found[name] = tensor
        elif key not in found:
            shape = shapes[key]
            parts = [transposed(tensors[part]) if shape.transposed else tensors[part] for part in shape.matrices(key)]
            found[key] = _stacked(key, parts) if shape.experts else parts[0]
    return found


def split_rows(tensor: LazyTensor, count: int) -> list[LazyTensor]:
    """Matrices of equal height."""
    height = tensor.height // count
    return [rows_of(tensor, range(index * height, (index + 1) * height)) for index in range(count)]


def transposed(matrix: LazyTensor) -> LazyTensor:
    """The whole matrix is kept from the first slice that is read until the last."""
    kept: list[torch.Tensor] = []

    def rows(start: int, stop: int) -> torch.Tensor:
        whole = kept.pop() if kept else matrix.read()
        if stop < matrix.width:
            kept.append(whole)
        return whole[:, start:stop].T.contiguous()

    return LazyTensor(matrix.shape[::-1], matrix.dtype, rows)


def _stacked(key: str, parts: Sequence[LazyTensor]) -> LazyTensor:
    first, height = parts[0], parts[0].height
    if any(part.shape != first.shape for part in parts):
        raise CheckpointError(f"The experts of {key} differ in shape. Restore the original weights.")

    def rows(start: int, stop: int) -> torch.Tensor:
        pieces = [
            parts[index].rows(max(start - index * height, 0), min(stop - index * height, height)).to(first.dtype)
            for index in range(start // height, -(-stop // height))
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return LazyTensor((len(parts), *first.shape), first.dtype, rows)
